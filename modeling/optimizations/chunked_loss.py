"""The causal loss through a frozen head, holding the logits of only one chunk of tokens at a time."""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from transformers import PreTrainedModel
from transformers.loss.loss_utils import ForCausalLMLoss

from ..core.causal_lm import ItemCount, MultimodalForCausalLM
from ..layers.chunks import count_chunks
from ..layers.parallel import is_sharded
from .switches import has_user_hooks, is_on
from .trim_heap import trim_if_grown

Score = Callable[[torch.Tensor], torch.Tensor]
HEAD_SHARE = 8  # A chunk has an eighth of an encoder's tokens, since a token's logits are far larger than its states.
_GAIN = 2.0**10  # Keeps small gradients of the logits from vanishing in float16, as a trainer's loss scale would.


class ChunkedLoss(MultimodalForCausalLM):
    def loss_from_states(self, hidden: torch.Tensor, targets: torch.Tensor, num_items: ItemCount) -> torch.Tensor:
        if not (is_on(self, "chunked_loss") and _should_chunk(self, hidden)):
            return super().loss_from_states(hidden, targets, num_items)
        total = _SummedLoss.apply(hidden, targets, self._score, is_on(self, "trim_heap"))
        return total / torch.as_tensor(len(targets) if num_items is None else num_items, device=total.device)


def _should_chunk(model: PreTrainedModel, hidden: torch.Tensor) -> bool:
    """Whether chunks give the same loss for `hidden` (tokens, width) with less memory, and no more slowly."""
    if torch.compiler.is_compiling() or count_chunks(hidden, HEAD_SHARE) <= 1 or not hidden.requires_grad:
        return False
    if model.loss_function is not ForCausalLMLoss or torch._C._are_functorch_transforms_active():
        return False
    head = model.get_output_embeddings()
    is_frozen = not any(weight.requires_grad or weight.is_meta for weight in head.parameters())
    return is_frozen and not is_sharded(model) and not has_user_hooks([head])


def _summed(score: Score, hidden: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
    logits = score(hidden).float()
    return nn.functional.cross_entropy(logits, targets.to(logits.device), reduction="sum")


class _SummedLoss(torch.autograd.Function):
    """Takes each chunk's gradient at once, so that its logits need neither be kept nor be computed again."""

    @staticmethod
    def forward(context: Any, hidden: torch.Tensor, targets: torch.Tensor, score: Score, trims: bool) -> torch.Tensor:
        count, losses, gradients = count_chunks(hidden, HEAD_SHARE), [], []
        for chunk, chunk_targets in zip(hidden.detach().chunk(count), targets.chunk(count), strict=True):
            chunk.requires_grad_()
            if trims:
                trim_if_grown(chunk)
            # A caller's hooks, which offload or recompute saved tensors, expect no backward pass this early.
            with torch.enable_grad(), torch.autograd.graph.saved_tensors_hooks(torch.detach, torch.detach):
                loss = _summed(score, chunk, chunk_targets)
                gradients.append(torch.autograd.grad(loss * _GAIN, chunk)[0])
            losses.append(loss.detach())
        context.score = score
        context.save_for_backward(hidden, targets, torch.cat(gradients))
        return torch.stack(losses).sum()

    @staticmethod
    def backward(context: Any, outer: torch.Tensor) -> tuple[torch.Tensor, None, None, None]:
        hidden, targets, gradient = context.saved_tensors
        if torch.is_grad_enabled():  # A second derivative is wanted, which takes the whole graph.
            loss = _summed(context.score, hidden, targets)
            return torch.autograd.grad(loss, hidden, outer, create_graph=True)[0], None, None, None
        return (gradient.float() * (outer.to(gradient.device) / _GAIN)).to(gradient.dtype), None, None, None
