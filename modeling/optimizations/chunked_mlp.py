"""Running a decoder's MLP on a chunk of tokens at a time.

Its inner tensors are the largest of a layer. On a CPU the system must map new pages for each large tensor, and the
allocator leaves holes of that size, which add up to many times the memory in use.
"""

from typing import Any

import torch
from torch import nn

from ..layers.chunks import count_chunks
from .overrides import set_override
from .switches import has_user_hooks, is_on
from .trim_heap import trim_if_grown

_PROJECTIONS = {"gate_proj", "up_proj", "down_proj"}
_TRAINING_SHARE = 4  # With a graph, and with adapters in float32, a token takes about four times the memory.


class _InChunks(nn.Module):
    had_user_hooks = False

    def forward(self, *args: Any, **kwargs: Any) -> torch.Tensor:
        run = super().forward
        if torch.compiler.is_compiling() or len(args) != 1 or kwargs or not args[0].is_cpu:
            return run(*args, **kwargs)
        hidden = args[0]
        if is_on(self, "trim_heap"):
            trim_if_grown(hidden)
        if (chunks := self._count_chunks(hidden)) == 1:
            return run(hidden)
        outputs = [run(chunk) for chunk in hidden.reshape(1, -1, hidden.shape[-1]).chunk(chunks, dim=1)]
        return torch.cat(outputs, dim=1).view(*hidden.shape[:-1], -1)

    def _count_chunks(self, hidden: torch.Tensor) -> int:
        """Checkpointing must recompute the same chunks, though the gradient mode or the hooks have changed by then."""
        if (chunks := count_chunks(hidden, _TRAINING_SHARE if self.training else 1)) <= 1:
            return 1
        if torch._C._current_graph_task_id() == -1:  # No backward pass is running.
            self.had_user_hooks = has_user_hooks(self.children())
        # Each chunk would fetch offloaded, sharded or quantized weights again, and add to a trained one's gradient.
        weights = [getattr(getattr(self, name), "weight", None) for name in _PROJECTIONS]
        in_memory = all(
            type(weight) is nn.Parameter and weight.is_cpu and not (weight.requires_grad and self.training)
            for weight in weights
        )
        return chunks if in_memory and not self.had_user_hooks else 1


def chunk_mlp(module: nn.Module) -> None:
    """Make a gated MLP of transformers work in chunks."""
    if type(module).__module__.startswith("transformers.") and module._modules.keys() >= _PROJECTIONS:
        set_override(module, _InChunks)
