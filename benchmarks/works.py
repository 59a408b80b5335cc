"""The kinds of work that are timed. Each takes a model with its inputs, and gives one side of a comparison."""

import copy
import functools
import tempfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from peft import LoraConfig, get_peft_model
from torch.utils.flop_counter import FlopCounterMode
from transformers import PrinterCallback

from polyvlm import Chat
from polyvlm.modeling.optimizations.cpu_layers import linear
from polyvlm.modeling.optimizations.registry import apply_optimizations

from .harness import Side

Inputs = Mapping[str, Any]
DECODED = 32
_WITH_LOGITS = {"return_dict_in_generate": True, "output_logits": True}


def first_token(model: Any, inputs: Inputs, **options: Any) -> Side:
    return lambda: lambda: model.generate(**inputs, max_new_tokens=1, **_WITH_LOGITS, **options).logits[0]


def decoding(model: Any, inputs: Inputs) -> Side:
    """`DECODED` steps of `generate`, from a cache that holds the prompt."""
    start = functools.cache(lambda: model.generate(**inputs, max_new_tokens=1, return_dict_in_generate=True))
    ids = torch.cat([inputs["input_ids"], inputs["input_ids"][:, -1:]], dim=1)
    options = {"attention_mask": torch.ones_like(ids), "max_new_tokens": DECODED, "min_new_tokens": DECODED}

    def prepare() -> Callable[[], torch.Tensor]:
        cache = copy.deepcopy(start().cache)
        return lambda: model.generate(input_ids=ids, cache=cache, **options, **_WITH_LOGITS).logits[0]

    return prepare


def follow_up(chat: Chat, question: str) -> Side:
    def prepare() -> Callable[[], torch.Tensor]:
        twin = copy.deepcopy(chat, {id(shared): shared for shared in (chat._model, chat._processor)})
        seen: list[torch.Tensor] = []

        def watch(ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
            seen.append(scores)
            return scores

        def ask() -> torch.Tensor:
            twin.send(question, max_new_tokens=1, logits_processor=[watch])
            return seen[0]

        return ask

    return prepare


@contextmanager
def with_lora(model: Any, targets: list[str]) -> Iterator[Any]:
    """`model` in training, with checkpointing and with adapters whose values depend only on their names."""
    adapted = get_peft_model(model, LoraConfig(r=16, target_modules=rf"(?!.*(vis|vpm|audio)).*({'|'.join(targets)})"))
    for number, weight in enumerate(_trained(adapted)):
        weight.data.copy_(0.02 * torch.randn(weight.shape, generator=torch.Generator().manual_seed(number)))
    adapted.train().activation_checkpointing_enable({"use_reentrant": False})
    yield adapted
    adapted.unload().eval()


def _trained(model: Any) -> list[torch.Tensor]:
    named = {name.partition("layers.")[2]: weight for name, weight in model.named_parameters() if weight.requires_grad}
    return [named[name] for name in sorted(named)]


def lora_step(model: Any, batch: Inputs) -> Side:
    """Forwards and backwards. The gradients must agree."""

    def step() -> torch.Tensor:
        model.zero_grad()
        model(**batch, use_cache=False).loss.backward()
        return torch.cat([weight.grad.flatten() for weight in _trained(model)])

    return lambda: step


def trainer_step(trainer_class: Any, arguments_class: Any, model: Any, batch: Inputs, **options: Any) -> Side:
    """One step of a trainer on a ready batch, at a learning rate of zero. The loss must agree."""
    import datasets

    def prepare() -> Callable[[], torch.Tensor]:
        settings = {"max_steps": 1, "learning_rate": 0, "save_strategy": "no", "disable_tqdm": True, "bf16": False}
        settings |= {"use_cpu": model.device.type == "cpu", "dataloader_pin_memory": False, "report_to": "none"}
        arguments = arguments_class(tempfile.gettempdir(), **settings, **options.get("settings", {}))
        rows = datasets.Dataset.from_dict({"input_ids": [[0]]})
        trainer = trainer_class(model, arguments, lambda _: dict(batch), rows, processing_class=options["tokenizer"])
        trainer.remove_callback(PrinterCallback)
        return lambda: torch.tensor(trainer.train().training_loss)

    return prepare


def arithmetic_of(side: Side, like: torch.Tensor) -> Side:
    """The limit for `side`: as many operations as its linear layers take, in nothing but large products."""
    onednn = {torch.ops.mkldnn._linear_pointwise: lambda rows, weight, *_, **__: 2 * rows[0] * weight.numel()}
    with FlopCounterMode(display=False, custom_mapping=onednn) as counter:
        side()()
    square = torch.randn(2048, 2048, device=like.device, dtype=torch.float32 if like.is_cpu else like.dtype)
    products = round(counter.get_total_flops() / (2 * len(square) ** 3))
    apply_optimizations(module := torch.nn.Module())

    def multiply() -> None:
        for _ in range(products):
            linear(module, square, square)

    return lambda: multiply


def reading_of(model: Any) -> Side:
    """The limit for `decoding`: reading the decoder's layers and the head once per step."""
    weights = [
        weight.data.view(torch.float32) for weight in (*model.get_decoder().layers.parameters(), model.lm_head.weight)
    ]

    def read() -> None:
        for weight in weights * DECODED:
            weight.sum()

    return lambda: read
