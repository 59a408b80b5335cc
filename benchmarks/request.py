"""A whole request on a CPU, from a file to the last token, beside transformers, llama.cpp and the matmuls' limit.

    python -m benchmarks.request --receipt FILE --video FILE --llama-source DIR --llama-cli FILE

The photo is scikit-learn's flower. All sides encode the same number of tiles and write 33 tokens. No cache is used.
"""

import argparse
import os
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from fnmatch import fnmatch
from functools import partial
from pathlib import Path
from typing import Any
from unittest import mock

import torch
import transformers
from PIL import Image
from sklearn.datasets import load_sample_images

import polyvlm
from polyvlm.inference.prompts import override_task
from polyvlm.loading.devices import cpu_has_bfloat16
from polyvlm.loading.load import load_config, load_model, load_processor
from polyvlm.modeling.optimizations.cpu_layers import linear
from polyvlm.modeling.optimizations.registry import OPTIMIZATIONS, apply_optimizations
from polyvlm.modeling.quantization.w8a8 import has_int8_instructions
from polyvlm.utils.defaults import DEFAULT_MODEL

from . import mtmd
from .mtmd import Reply

VIDEO_MODEL = "HuggingFaceTB/SmolVLM2-256M-Video-Instruct"
TOKENS, FRAMES, TILE, LONGEST_EDGE = 33, 8, 512, 2048
GENERATE: dict[str, Any] = {"max_new_tokens": TOKENS, "min_new_tokens": TOKENS, "do_sample": False}
LLAMA_TYPES = (("bf16", "bf16"), ("q8_0", "bf16"), ("f16", "f16"), ("q8_0", "q8_0"))  # The decoder's and the tower's.
Side = Callable[[], Reply]


@dataclass(frozen=True)
class Case:
    model: str
    kind: str
    path: str
    question: str
    options: dict[str, int] = field(default_factory=dict)

    @property
    def content(self) -> list[dict[str, str]]:
        return [{"type": self.kind, "path": self.path}, {"type": "text", "text": self.question}]

    def count(self) -> tuple[int, int]:
        """The tiles and the prompt's tokens."""
        messages = [{"role": "user", "content": self.content}]
        prompt = load_processor(self.model).encode_conversation(messages, add_generation_prompt=True, **self.options)
        [tiles] = (len(tensor) for name, tensor in prompt.items[0].tensors.items() if name.startswith("pixel_values"))
        return tiles, len(prompt.ids)


def timed(generate: Callable[..., str], tiles: int) -> Reply:
    """`generate` takes the keywords of transformers' own."""
    times: list[float] = []

    def watch(_: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        times.append(time.perf_counter())
        return scores

    start = time.perf_counter()
    text = generate(**GENERATE, logits_processor=[watch])
    assert len(times) == TOKENS
    return Reply(times[0] - start, time.perf_counter() - start, tiles, text)


def ours(case: Case, quantize: str | None = None, is_plain: bool = False) -> Side:
    """As the commands run it. `is_plain` leaves out the compiled step and `onednn_attention`."""
    names = OPTIMIZATIONS.keys() - {"onednn_attention"} if is_plain else OPTIMIZATIONS
    dtype = "bfloat16" if cpu_has_bfloat16() else "auto"  # SmolVLM2 is stored in float32.
    with mock.patch.dict(os.environ, POLYVLM_OPTIMIZATIONS=",".join(names)):
        model = load_model(case.model, dtype, quantize, "cpu", compile=False if is_plain else None)
    processor, (tiles, _) = load_processor(case.model), case.count()
    polyvlm.Chat(model, processor).send("Hi", max_new_tokens=2, min_new_tokens=2)  # The step checks itself once.
    processor = override_task(processor, processor_kwargs=case.options)
    return lambda: timed(partial(polyvlm.Chat(model, processor).send, case.content), tiles)


def stock(case: Case, dtype: str) -> Side:
    """It gets a video's frames from polyvlm, since its own decoder needs further packages."""
    model = transformers.AutoModelForImageTextToText.from_pretrained(case.model, dtype=dtype)
    processor, tiles = transformers.AutoProcessor.from_pretrained(case.model), []

    def generate(**kwargs: object) -> str:
        content, options = case.content, {}
        if case.kind == "video":
            content[0] = {"type": "video", "video": polyvlm.load_video(case.path, num_frames=FRAMES).frames}
            metadata = {"total_num_frames": FRAMES, "fps": 1, "duration": FRAMES, "frames_indices": [*range(FRAMES)]}
            options = {"video_metadata": [metadata], "do_sample_frames": False}
        messages = [{"role": "user", "content": content}]
        inputs = processor.apply_chat_template(
            messages,
            add_generation_prompt=True,
            tokenize=True,
            return_dict=True,
            return_tensors="pt",
            processor_kwargs=options,
        )
        tiles.append(inputs.pixel_values.shape[1])
        return processor.decode(model.generate(**inputs.to(model.dtype), **kwargs)[0, -TOKENS:])

    return lambda: replace(timed(generate, 0), tiles=tiles[-1])


def llama(case: Case, types: tuple[str, str], options: argparse.Namespace, stack: ExitStack) -> Side:
    """It encodes an unsplit image twice, so it gets every second frame of a video, as a file."""
    images, edge = [Path(case.path)], LONGEST_EDGE
    if case.kind == "video":
        images, edge = [options.folder / f"{index}.png" for index in range(FRAMES // 2)], TILE
        for path, frame in zip(images, polyvlm.load_video(case.path, num_frames=FRAMES).frames[::2], strict=True):
            Image.fromarray(frame).save(path)
    convert = partial(mtmd.convert, options.llama_source, case.model, folder=options.folder)
    peer = stack.enter_context(
        mtmd.running(options.llama_cli, convert(types[0], None), convert(types[1], edge), TOKENS)
    )
    return partial(peer.ask, images, case.question)


def sides(case: Case, options: argparse.Namespace, stack: ExitStack) -> Iterator[tuple[str, Callable[[], Side]]]:
    for types in LLAMA_TYPES if options.llama_cli else ():
        yield f"llama.cpp {'/'.join(types)}", partial(llama, case, types, options, stack)
    for dtype in ("bfloat16", "float32"):
        yield f"transformers {dtype}", partial(stock, case, dtype)
    yield "polyvlm plain", partial(ours, case, is_plain=True)
    yield "polyvlm", partial(ours, case)
    if has_int8_instructions():
        yield "polyvlm w8a8", partial(ours, case, "w8a8")
    for budget in options.image_tokens if case.kind == "image" else ():
        yield f"polyvlm image_tokens={budget}", partial(ours, replace(case, options={"image_tokens": budget}))


def operations(case: Case) -> float:
    """Those in the matmuls before the first token: the tower's, the connector's and the prompt's."""
    config, (tiles, tokens) = load_config(case.model), case.count()
    tower, text = config.vision_config, config.get_text_config()
    patches, width = (tower.image_size // tower.patch_size) ** 2, tower.hidden_size
    per_patch = tower.num_hidden_layers * width * (4 * width + 2 * tower.intermediate_size + 2 * patches)
    per_patch += width * (3 * tower.patch_size**2 + text.hidden_size)
    keys = text.num_key_value_heads * text.head_dim
    per_token = text.hidden_size * (2 * text.hidden_size + 2 * keys + 3 * text.intermediate_size + tokens)
    return 2 * (tiles * patches * per_patch + tokens * text.num_hidden_layers * per_token)


def matmul_rate(dtype: torch.dtype) -> float:
    """The operations per second of the best of several large matmuls, by the best kernel that torch has."""
    apply_optimizations(module := torch.nn.Module())
    matrix, seconds = torch.randn(2048, 2048, dtype=dtype), []
    for _ in range(8):
        start = time.perf_counter()
        linear(module, matrix, matrix)
        seconds.append(time.perf_counter() - start)
    return 2 * len(matrix) ** 3 / min(seconds)


def compare(case: Case, options: argparse.Namespace) -> None:
    """The sides take turns, and a ratio is the median of the rounds' ratios to the first side's total."""
    with ExitStack() as stack:
        wanted = (side for side in sides(case, options, stack) if any(map(partial(fnmatch, side[0]), options.sides)))
        ready = {name: prepare() for name, prepare in wanted}
        rounds = [{name: side() for name, side in ready.items()} for _ in range(options.rounds)]
    print("| Side | Tiles | First token | Total | Times as fast (range) | Reply |\n" + "|---" * 6 + "|")
    for name in ready if rounds else ():
        replies = [results[name] for results in rounds]
        if "image_tokens" not in name and replies[0].tiles != case.count()[0]:
            raise SystemExit(f"{name} has encoded {replies[0].tiles} tiles, and not {case.count()[0]}.")
        first, total = (statistics.median(getattr(reply, key) for reply in replies) for key in ("first_token", "total"))
        ratios = [next(iter(results.values())).total / results[name].total for results in rounds]
        ratio = f"{statistics.median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})"
        text = " ".join(replies[0].text.split())
        print(f"| {name} | {replies[0].tiles} | {first:.1f} s | {total:.1f} s | {ratio} | {text} |")
    for dtype in (torch.bfloat16, torch.float32):
        rate = matmul_rate(dtype)
        print(
            f"| The limit in {dtype}, at {rate / 1e9:.0f} GFLOP/s | | {operations(case) / rate:.1f} s | | | |",
            flush=True,
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", help="any of photo, receipt and video; default: all that have a file")
    parser.add_argument("--receipt", help="a scan")
    parser.add_argument("--video", help=f"a clip of {FRAMES} seconds or more")
    parser.add_argument("--llama-source", type=Path, help="llama.cpp's folder, with convert_hf_to_gguf.py")
    parser.add_argument("--llama-cli", type=Path, help="llama-mtmd-cli, built for this machine")
    parser.add_argument("--folder", type=Path, help="where the GGUF files are kept; default: a temporary one")
    parser.add_argument("--image-tokens", type=int, nargs="*", default=[], help="also time polyvlm with these budgets")
    parser.add_argument("--sides", nargs="*", default=["*"], help="patterns for the names of the sides to time")
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    cases = {
        "photo": Case(DEFAULT_MODEL, "image", load_sample_images().filenames[1], "Describe this image in detail."),
        "receipt": Case(DEFAULT_MODEL, "image", options.receipt, "Transcribe this receipt."),
        "video": Case(VIDEO_MODEL, "video", options.video, "Describe this video in detail.", {"num_frames": FRAMES}),
    }
    with tempfile.TemporaryDirectory() as folder:
        options.folder = options.folder or Path(folder)
        for name in options.cases or [name for name, case in cases.items() if case.path]:
            print(f"{name} ({torch.backends.cpu.get_cpu_capability()}, {torch.get_num_threads()} threads)")
            compare(cases[name], options)


if __name__ == "__main__":
    main()
