"""Applying PEFT's `adapter_names`, one adapter per sequence, to encoders, whose batches are made of tiles."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import nn
from transformers.modeling_outputs import BaseModelOutputWithPooling

from ...utils.errors import InputError
from .spans import encoder_output


def _hooks(model: nn.Module) -> Iterator[tuple[nn.Module, int, Sequence[str]]]:
    """PEFT hands the names to each adapted layer through a hook, and not to the model."""
    for module in () if torch.compiler.is_compiling() else model.modules():
        for key, hook in list(module._forward_pre_hooks.items()):
            if isinstance(hook, partial) and "adapter_names" in hook.keywords:
                yield module, key, hook.keywords["adapter_names"]


def has_adapter_names(model: nn.Module) -> bool:
    return any(_hooks(model))


def forget_adapter_names(model: nn.Module) -> None:
    """After an exception PEFT leaves its hooks in place, and they would decide every later call."""
    for module, key, _ in _hooks(model):
        del module._forward_pre_hooks[key]


def encode_per_adapter(
    encode: Callable[[], BaseModelOutputWithPooling], parts: Sequence[nn.Module], counts: torch.Tensor | None
) -> BaseModelOutputWithPooling:
    """The result of `encode`, with each item from its sequence's adapter. `counts` has each sequence's items."""
    hooks = [hook for part in parts for hook in _hooks(part)]
    if not hooks:
        return encode()
    names, outputs = hooks[0][2], {}
    for name in dict.fromkeys(names):
        with ExitStack() as stack:
            for module, *_ in hooks:
                stack.enter_context(module.register_forward_pre_hook(partial(_for_all_rows, name), with_kwargs=True))
            outputs[name] = encode()
    if len(outputs) == 1:
        return outputs[names[0]]
    owners = [] if counts is None else [index for index, count in enumerate(counts) for _ in range(int(count))]
    if counts is None or len(names) % len(counts) or len(owners) != len(outputs[names[0]].pooler_output or ()):
        raise InputError("`adapter_names` needs to know each sequence's media. Pass the whole output of our processor.")
    beams = len(names) // len(counts)
    features: dict[str, Any] = {name: output.pooler_output for name, output in outputs.items()}
    return encoder_output([features[names[owner * beams]][item] for item, owner in enumerate(owners)])


def _for_all_rows(name: str, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, Any]:
    return args, kwargs | {"adapter_names": [name] * len(args[0])}
