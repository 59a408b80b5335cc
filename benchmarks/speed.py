"""polyvlm beside its peers, on the same random weights at real widths: `python -m benchmarks.speed`."""

import argparse
import json
import os
import tempfile
from collections.abc import Iterator
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any
from unittest import mock

import torch
import transformers
from transformers import Trainer, TrainingArguments

from polyvlm import Chat
from polyvlm.modeling.optimizations.registry import OPTIMIZATIONS
from tests.helpers import encode, image, read_json, reply, user, without
from tests.tiny.qwen2_5_omni import audio_part

from . import models
from .growth import growth
from .harness import HEADER, Work, compare, profiles
from .models import Setup
from .works import (
    DECODED,
    Inputs,
    arithmetic_of,
    decoding,
    first_token,
    follow_up,
    lora_step,
    reading_of,
    trainer_step,
    with_lora,
)

QUESTION = "What is this?"
REPLY_TOKENS = 20
LENGTHS = (1535, 800, 120, 60)
PROJECTIONS = [f"{name}_proj" for name in ("q", "k", "v", "o", "gate", "up", "down")]


def labelled(inputs: Inputs, tokens: int = REPLY_TOKENS) -> dict[str, Any]:
    """`inputs`, padded on the right, with labels on each sequence's last `tokens`."""
    to_go = inputs["attention_mask"].flip(1).cumsum(1).flip(1)
    return {**inputs, "labels": inputs["input_ids"].masked_fill((to_go == 0) | (to_go > tokens), -100)}


def onevision(setup: Setup, options: Any) -> Iterator[Work]:
    ours, processor = models.onevision(setup)
    if not options.without:
        stock = setup.load(transformers.LlavaOnevisionForConditionalGeneration)
        yield from onevision_works(setup, options, ours, processor, stock)
    for name in options.without:
        with mock.patch.dict(os.environ, POLYVLM_OPTIMIZATIONS=",".join(ours.optimizations - {name})):
            peer = setup.load(transformers.AutoModelForCausalLM)
        for work in onevision_works(setup, options, ours, processor, peer):
            yield replace(work, peer_name=f"without `{name}`", target=None)


def onevision_works(setup: Setup, options: Any, ours: Any, processor: Any, stock: Any) -> Iterator[Work]:
    photo, square = image(384, 380), image(384, 384)  # 1,485 tokens each. The square's two tiles are the same.

    def both(chats: list[Any], **kwargs: Any) -> tuple[Inputs, Inputs]:
        inputs = encode(processor, chats, **kwargs).to(setup.device)
        shared = {name: inputs[name] for name in ("input_ids", "attention_mask", "image_sizes") if name in inputs}
        if "pixel_values" in inputs:
            shared["pixel_values"] = inputs["pixel_values"][None].to(setup.dtype)
        return inputs, inputs if options.without else shared

    mine, theirs = both([user(photo, QUESTION)])
    yield Work("Decoding, per token", decoding(ours, mine), decoding(stock, theirs), units=DECODED)
    for name, target, copies in (
        ("First token", 1.2, {}),
        ("First token, 4 beams", 2, {"num_beams": 4}),
        ("First token, 4 samples", 2, {"num_return_sequences": 4, "do_sample": True}),
    ):
        yield Work(name, first_token(ours, mine, **copies), first_token(stock, theirs, **copies), target=target)
    mine, theirs = both([user(square, QUESTION)])
    yield Work("First token, square image", first_token(ours, mine), first_token(stock, theirs))

    if options.wanted("First token of a follow-up"):
        chat = Chat(ours, processor)
        letter = processor.tokenizer.convert_tokens_to_ids("a")  # Random ids would not come back from their text.
        chat.send([photo, QUESTION], max_new_tokens=REPLY_TOKENS, sequence_bias=[[[letter], 1000.0]])
        whole = both([*chat.messages, user("Why?")])[1]
        yield Work("First token of a follow-up", follow_up(chat, "Why?"), first_token(stock, whole), target=10)

    def example(tokens: int, *media: Any) -> list[Any]:
        bare = encode(processor, [user(*media, ""), reply("")], add_generation_prompt=False).input_ids.shape[1]
        return [user(*media, ""), reply(("0123456789" * tokens)[: tokens - bare])]

    def batches(examples: list[Any], tokens: int = REPLY_TOKENS) -> list[Inputs]:
        return [
            labelled(inputs, tokens) for inputs in both(examples, add_generation_prompt=False, padding_side="right")
        ]

    four = batches([example(LENGTHS[0], photo), *map(example, LENGTHS[1:])])
    with with_lora(ours, PROJECTIONS) as ours, with_lora(stock, PROJECTIONS) as stock:
        for name, target, (mine, theirs) in (
            ("LoRA step, 1 example", 2, batches([example(LENGTHS[0], photo)])),
            ("LoRA step, square image", None, batches([example(LENGTHS[0], square)])),
            ("LoRA step, long reply", None, batches([example(LENGTHS[0])], LENGTHS[0])),
            ("LoRA step, 4 unequal examples", 4, four),
        ):
            yield Work(name, lora_step(ours, mine), lora_step(stock, theirs), target=target)
        from trl import SFTConfig, SFTTrainer

        tokenizer, ready = processor.tokenizer, {"dataset_kwargs": {"skip_prepare_dataset": True}}
        yield Work(
            "Trainer step, 4 unequal examples",
            trainer_step(Trainer, TrainingArguments, ours, four[0], tokenizer=tokenizer),
            trainer_step(SFTTrainer, SFTConfig, stock, four[1], tokenizer=tokenizer, settings=ready),
            "TRL",
        )


def side_by_side(
    family: str, peer_name: str, ours: Any, stock: Any, mine: Inputs, theirs: Inputs, targets: list[str]
) -> Iterator[Work]:
    common = {"peer_name": peer_name, "target": 1}
    yield Work(f"{family}: first token", first_token(ours, mine), first_token(stock, theirs), **common)
    yield Work(f"{family}: decoding", decoding(ours, mine), decoding(stock, theirs), units=DECODED, **common)
    with with_lora(ours, targets) as ours, with_lora(stock, targets) as stock:
        yield Work(
            f"{family}: LoRA step", lora_step(ours, labelled(mine)), lora_step(stock, labelled(theirs)), **common
        )


def intern(setup: Setup, options: Any) -> Iterator[Work]:
    ours, processor = models.intern(setup)
    values = without(read_json(setup.folder / "config.json"), "model_type")
    values["vision_config"].pop("model_type")
    config = transformers.InternVLConfig(**values | {"tie_word_embeddings": False})
    stock = setup.load(transformers.InternVLForConditionalGeneration, config=config)
    mine = encode(processor, [user(image(448, 448), QUESTION)]).to(setup.device)
    theirs = {name: mine[name] for name in ("input_ids", "attention_mask", "pixel_values")}
    yield from side_by_side("Intern-S1-mini", "InternVL", ours, stock, mine, theirs, PROJECTIONS)


def omni(setup: Setup, options: Any) -> Iterator[Work]:
    ours, processor = models.omni(setup)
    stock = setup.load(transformers.Qwen2_5OmniThinkerForConditionalGeneration)
    parts = [image(448, 448), audio_part(10)]
    messages = [user(*parts, QUESTION)]
    theirs = transformers.Qwen2_5OmniProcessor.from_pretrained(setup.folder)(
        text=processor.apply_chat_template(messages, add_generation_prompt=True),
        images=[parts[0]["image"]],
        audio=[parts[1]["audio"]],
        return_tensors="pt",
    ).to(setup.device, setup.dtype)
    mine = encode(processor, messages).to(setup.device)
    yield from side_by_side("Qwen2.5-Omni", "thinker", ours, stock, mine, theirs, PROJECTIONS)


def deepseek(setup: Setup, options: Any) -> Iterator[Work]:
    ours, processor = models.deepseek(setup)
    stock = setup.load(transformers.DeepseekV4ForCausalLM)
    mine = without(encode(processor, [user("0123456789" * 40)]).to(setup.device), "mm_token_type_ids")
    yield from side_by_side("DeepSeek-V4", "text model", ours, stock, mine, mine, ["q_a_proj", "o_b_proj"])


def minicpm(setup: Setup, options: Any) -> Iterator[Work]:
    ours, processor = models.minicpm(setup)
    mine = encode(processor, [user(image(896, 448), QUESTION)]).to(setup.device)
    prompt = first_token(ours, mine)
    yield Work("MiniCPM-V: first token", prompt, arithmetic_of(prompt, ours.lm_head.weight), "limit")
    yield Work("MiniCPM-V: decoding", decoding(ours, mine), reading_of(ours), "limit", units=DECODED)


GROUPS = {group.__name__: group for group in (onevision, intern, omni, deepseek, minicpm, growth)}


def main() -> None:
    gpu = torch.cuda.is_available()
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("groups", nargs="*", default=list(GROUPS), help=f"any of {', '.join(GROUPS)}; default: all")
    parser.add_argument("--only", nargs="+", default=[""], help="run the works whose names hold one of these")
    parser.add_argument(
        "--without", nargs="+", default=[], choices=OPTIMIZATIONS, help="OneVision's peers lack one each"
    )
    parser.add_argument(
        "--seconds", type=float, default=45, help="short works get rounds until they have run this long"
    )
    parser.add_argument("--device", default="cuda" if gpu else "cpu")
    parser.add_argument("--dtype", default="bfloat16", choices=["bfloat16", "float16", "float32"])
    parser.add_argument("--size", default="7b" if gpu else "0.5b", choices=["0.5b", "7b"], help="OneVision's")
    parser.add_argument("--scale", type=float, default=1, help="the share of OneVision's layers and vocabulary")
    parser.add_argument("--depth", type=int, default=2, help="the other families' layers")
    parser.add_argument("--rounds", type=int, default=3, help="the least number; short works get more")
    parser.add_argument("--profile", action="store_true", help="also print where each side's time goes")
    parser.add_argument("--json", type=Path, help="where to write the time of each round")
    options = parser.parse_args()
    options.wanted = lambda name: any(part in name for part in options.only)
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()

    dtype, results = getattr(torch, options.dtype), []
    cpu = f"{torch.backends.cpu.get_cpu_capability()}, {torch.get_num_threads()} threads"
    print(f"{options.dtype} on {options.device} ({cpu})")
    print(HEADER)
    for group in options.groups:
        with tempfile.TemporaryDirectory() as folder:
            setup = Setup(Path(folder), options.device, dtype, options.size, options.scale, options.depth)
            for work in GROUPS[group](setup, options):
                if options.wanted(work.name):
                    results.append(
                        compare(work, options.rounds, options.seconds, tolerance=1e-3 if dtype.itemsize == 4 else 0.1)
                    )
                    print(results[-1].row(), flush=True)
                    if options.profile:
                        print(profiles(work), flush=True)
                    if options.json:
                        options.json.write_text(json.dumps([asdict(result) for result in results]))


if __name__ == "__main__":
    main()
