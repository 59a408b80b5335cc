"""Experts as separate linear layers, which bitsandbytes can quantize and which take the fused experts' adapters.

PEFT adapts fused experts by parametrizing their two tensors. For an adapter to fit both kinds of model, the separate
layers answer to the same names with a `FusedView`, which has the shape of such a tensor and none of its memory.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import nn
from torch.nn.utils import parametrize

# Each fused tensor's layers. PEFT would fuse an adapter on layers that are named as on disk, and lose it.
LAYERS = {"gate_up_proj": ("w_gate", "w_up"), "down_proj": ("w_down",)}


def _read_weight(layer: Any) -> torch.Tensor:
    from transformers.integrations.bitsandbytes import dequantize_bnb_weight

    return dequantize_bnb_weight(layer.weight, getattr(layer, "state", None))


def _write_weight(layer: Any, values: torch.Tensor) -> None:
    old = layer.weight
    if hasattr(old, "quant_state"):
        settings = vars(old) | {"quant_state": None, "bnb_quantized": False, "module": layer}
        new = type(old)(values.to(old.quant_state.dtype), False, **settings)
    else:
        new = type(old)(values.cpu(), False, old.has_fp16_weights)
        layer.state.reset_grads()
    layer.weight = new.to(old.device)


class FusedView(torch.Tensor):
    """Zeros in the shape (experts, out, in), to which an adapter adds its update. `data` is the real weights."""

    layers: list[list[Any]]
    factors: tuple[torch.Tensor, torch.Tensor] | None = None

    @classmethod
    def of(cls, layers: list[list[Any]]) -> "FusedView":
        first = layers[0][0]
        zero = torch.zeros((), dtype=torch.float32, device=first.weight.device)
        view = zero.expand(len(layers), len(layers[0]) * first.out_features, first.in_features).as_subclass(cls)
        view.layers = layers
        return view

    @classmethod
    def __torch_function__(
        cls,
        func: Callable[..., Any],
        types: Iterable[type],
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        kwargs = kwargs or {}
        if func is torch.baddbmm:  # One adapter's update stays in its two factors.
            view = cls.of(args[0].layers)
            view.factors = (args[1] * kwargs.get("alpha", 1), args[2])
            return view
        with torch._C.DisableTorchFunctionSubclass():
            return func(*args, **kwargs)

    @property
    def data(self) -> torch.Tensor:
        return torch.stack([torch.cat([_read_weight(layer) for layer in expert]) for expert in self.layers]).float()

    @data.setter
    def data(self, values: torch.Tensor) -> None:
        for expert_layers, matrix in zip(self.layers, values, strict=True):
            for layer, rows in zip(expert_layers, matrix.chunk(len(expert_layers)), strict=True):
                _write_weight(layer, rows)


class _Views(dict[str, Any]):
    """Replaces a module's buffers. It returns the views by name, but lists none, so they are never saved or moved."""

    def __init__(self, experts: nn.ModuleList | None = None) -> None:
        super().__init__()
        self.experts: Any = experts
        self.names = set(LAYERS)  # Parametrizing takes a name away for a while.

    def __contains__(self, name: object) -> bool:
        return name in self.names

    def __getitem__(self, name: str) -> FusedView:
        layers = [[expert[key] for key in LAYERS[name]] for expert in self.experts]
        return FusedView.of([[getattr(layer, "base_layer", layer) for layer in expert] for expert in layers])

    def __setitem__(self, name: str, value: object) -> None:
        self.names.add(name)

    def __delitem__(self, name: str) -> None:
        self.names.remove(name)


class SeparateExperts(nn.Module):
    """Takes the place of transformers' `fused` experts, which are on the meta device, and computes the same."""

    def __init__(self, fused: Any) -> None:
        super().__init__()
        count, width, inner = fused.down_proj.shape
        sizes = {"w_gate": (width, inner), "w_up": (width, inner), "w_down": (inner, width)}
        self.each: Any = nn.ModuleList(
            nn.ModuleDict({name: nn.Linear(*size, bias=False, device="meta") for name, size in sizes.items()})
            for _ in range(count)
        )
        self.__dict__["fused"] = fused  # Not a submodule. It has the activation, and `fuse` reuses it.
        self._buffers = _Views(self.each)

    def named_parameters(self, prefix: str = "", recurse: bool = True, *args: Any, **kwargs: Any) -> Iterator[Any]:
        """PEFT looks for its targets among a module's own parameters."""
        if recurse:
            return super().named_parameters(prefix, recurse, *args, **kwargs)
        return ((f"{prefix}.{name}".lstrip("."), self._buffers[name]) for name in LAYERS)

    def forward(self, hidden: torch.Tensor, top_k_index: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
        """(tokens, width) through the experts of `top_k_index`, mixed by `weights`. Both are (tokens, top k)."""
        order = top_k_index.flatten().argsort(stable=True)
        tokens = order // top_k_index.shape[1]
        batches = hidden[tokens].split(top_k_index.flatten().bincount(minlength=len(self.each)).tolist())
        adapt_first, adapt_second = (self._update(name) for name in LAYERS)
        outputs = []
        for number, (expert, states) in enumerate(zip(self.each, batches, strict=True)):
            if len(states):
                both = adapt_first(number, states, torch.cat([expert.w_gate(states), expert.w_up(states)], dim=-1))
                inner = self.__dict__["fused"]._apply_gate(both)
                outputs.append(adapt_second(number, inner, expert.w_down(inner)))
        mixed = torch.cat(outputs) * weights.flatten()[order, None]
        return torch.zeros_like(hidden).index_add(0, tokens, mixed.to(hidden.dtype))

    def _update(self, name: str) -> Callable[[int, torch.Tensor, torch.Tensor], torch.Tensor]:
        """A function of an expert's number, input and output that adds what the active adapters give."""
        if not parametrize.is_parametrized(self, name):
            return lambda number, inputs, outputs: outputs
        update = getattr(self, name)
        factors = [factor.unbind() for factor in reversed(getattr(update, "factors", None) or (update,))]

        def adapt(number: int, inputs: torch.Tensor, outputs: torch.Tensor) -> torch.Tensor:
            for factor in factors:
                inputs = nn.functional.linear(inputs.to(update.dtype), factor[number])
            return outputs + inputs.to(outputs.dtype)

        return adapt

    def fuse(self) -> nn.Module:
        """transformers' module again, with the weights of the layers, which must be dequantized."""
        fused = self.__dict__["fused"]
        for name, keys in LAYERS.items():
            matrices = [torch.cat([expert[key].weight.data for key in keys]) for expert in self.each]
            setattr(fused, name, nn.Parameter(torch.stack(matrices)))
        return fused.train(self.training)
