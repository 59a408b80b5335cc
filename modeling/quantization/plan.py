"""Which modules bitsandbytes takes: as a user's settings say, or as a quantized checkpoint has them."""

import re
import warnings
from collections.abc import Collection, Iterable

from torch import nn
from transformers import PreTrainedModel

from ..layers.names import renamer
from ..layers.parts import backbone_of, part_paths
from .fp8 import method_of

# Half a byte, a byte per block of 64 weights, and four bytes per 256 blocks: NF4 with double quantization.
_BYTES_IN_4_BIT = 1 / 2 + 1 / 64 + 4 / (64 * 256)
_STATE_KEY = re.compile(r"(.+?)(\.\d+\.\w+)?\.(?:weight\.absmax|SCB)")


def is_fused_experts(module: nn.Module) -> bool:
    return getattr(module._parameters.get("gate_up_proj"), "ndim", 0) == 3


def needs_family_quantizers(model: PreTrainedModel) -> bool:
    """Whether transformers' own quantizers would not do for `model`, so that its export must hold ours."""
    is_stored_quantized = method_of(getattr(model.config, "quantization_config", None)) == "bitsandbytes"
    return is_stored_quantized or any(map(is_fused_experts, model.modules()))


def quantizable(model: nn.Module) -> dict[str, nn.Module]:
    """Plain linear layers and fused experts. Routers and grouped projections are neither."""
    modules = model.named_modules()
    return {name: module for name, module in modules if _is_plain_linear(module) or is_fused_experts(module)}


def _is_plain_linear(module: nn.Module) -> bool:
    return getattr(module, "stock_class", type(module)) is nn.Linear  # An optimization may have subclassed it.


def modules_to_quantize(model: PreTrainedModel, skip: Collection[str] | None) -> list[str]:
    """The decoder's modules, or with a `skip` list all modules that it does not name. The head is never included."""
    paths, to_disk = part_paths(model), renamer(model, reverse=True)
    exact = [*backbone_of(model).never_quantized, "lm_head"]
    names = [name for name in quantizable(model) if not any(_matches(entry, name) for entry in exact)]
    if skip is None:
        return [name for name in names if _matches(paths["language"][0], name)]
    spellings = {name: (name, to_disk(f"{name}.").removesuffix(".")) for name, _ in model.named_modules()}
    for entry in skip:
        patterns = paths.get(entry, [entry])
        named = {name for name, forms in spellings.items() if any(_matches(p, s) for p in patterns for s in forms)}
        if not named:
            warnings.warn(f"`llm_int8_skip_modules` has {entry!r}, which names no module of this model.", stacklevel=2)
        names = [name for name in names if name not in named]
    return names


def _matches(entry: str, module: str) -> bool:
    """Whether the pattern `entry` matches whole components of the path `module`, and so that module or a parent."""
    return re.search(rf"(?:^|\.)(?:{entry.strip('.')})(?:\.|$)", module) is not None


def skip_list(model: PreTrainedModel, quantized: Collection[str], user_entries: Iterable[str]) -> list[str]:
    """`llm_int8_skip_modules` for a saved config: other programs learn from it what was left out.

    They match it against names of their own, so each module is listed as in memory and as in the checkpoint.
    """
    paths, to_disk = part_paths(model), renamer(model, reverse=True)
    roots = ["lm_head", *(path for group in paths.values() for path in group)]
    present = quantizable(model)
    whole = [r for r in roots if any(_matches(r, n) for n in present) and not any(_matches(r, n) for n in quantized)]
    prefix = f"{model.base_model_prefix}."
    spellings = [s for root in whole for s in (root, root.removeprefix(prefix), to_disk(f"{root}.").removesuffix("."))]
    return sorted({*spellings, *backbone_of(model).never_quantized, *(set(user_entries) - paths.keys())})


def stored_modules(model: PreTrainedModel, keys: Iterable[str]) -> list[str]:
    """The modules that a checkpoint with the tensors `keys` holds quantized. Its own skip list is not reliable."""
    rename, prefix = renamer(model), f"{model.base_model_prefix}."
    found = set()
    for state in filter(None, map(_STATE_KEY.fullmatch, keys)):
        # A numbered component may be one expert, which stands for all the experts of its layer.
        found |= {state[1], state[1] + (state[2] or "")}
    found = {rename(f"{name}.").removesuffix(".").removeprefix(prefix) for name in found}
    return [name for name in quantizable(model) if name.removeprefix(prefix) in found]


def memory(model: PreTrainedModel, width: int = 2, quantized: list[str] | None = None) -> dict[str, float]:
    """The bytes of a bfloat16 `model`, and of what `--quantize` makes of it. A `width` of 4 gives float32's."""
    whole = sum(tensor.nbytes for tensor in (*model.parameters(), *model.buffers())) * width // 2
    modules = map(model.get_submodule, modules_to_quantize(model, None) if quantized is None else quantized)
    matrices = [weight for module in modules for weight in module.parameters() if weight.ndim > 1]
    count, rows = sum(w.numel() for w in matrices), sum(w.shape[:-1].numel() for w in matrices)
    unquantized = whole - width * count
    return {"bfloat16": whole, "8-bit": unquantized + count + 4 * rows, "4-bit": unquantized + count * _BYTES_IN_4_BIT}
