"""Decoding on a CPU, beside transformers, vLLM, llama.cpp and the memory's limit: `python -m benchmarks.decoding`."""

import argparse
import copy
import functools
import logging
import statistics
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch
import transformers

import polyvlm
from polyvlm.modeling.compiled.choice import use_torch_compile
from polyvlm.utils.defaults import DEFAULT_MODEL
from tests.helpers import ROOT

from . import models
from .peers import Decoder, save_decoder, worker

CONTEXT, STEPS, LONG_REPLY = 1000, 64, 512
STOCK = {
    "smolvlm": transformers.Idefics3ForConditionalGeneration,
    "onevision": transformers.LlavaOnevisionForConditionalGeneration,
}
BITS = {16: (None, "BF16"), 8: ("8bit", "Q8_0"), 4: ("4bit", "Q4_0")}  # Our name and llama.cpp's.
LARGEST_DIFFERENCE = 0.3  # Of log-probabilities in 16 bits. A wrong conversion exceeds it.


def generate(model: Any, ids: list[int], tokens: int, **options: Any) -> Any:
    """As on the other sides, no token ends the reply."""
    model.generation_config.eos_token_id, prompt = None, torch.tensor([ids])
    return model.generate(input_ids=prompt, attention_mask=torch.ones_like(prompt), max_new_tokens=tokens, **options)


def generating(model: Any) -> Decoder:
    """The time from the first token of `generate` to its last. The first is made the prompt's last."""
    cache = functools.cache(lambda ids: generate(model, ids, 1, return_dict_in_generate=True).cache)

    def decode(ids: list[int], tokens: int) -> tuple[float, dict[int, float]]:
        seen = []

        def watch(_: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
            seen.append((time.perf_counter(), scores[0] if len(seen) == 1 else None))
            return scores if len(seen) > 1 else scores.index_fill(1, torch.tensor(ids[-1:]), torch.inf)

        start = {} if getattr(model, "compile_options", None) else {"cache": copy.deepcopy(cache(tuple(ids[:-2])))}
        generate(model, ids[:-1], 1 + tokens, logits_processor=[watch], **start)
        return seen[-1][0] - seen[0][0], dict(enumerate(seen[1][1].log_softmax(0).tolist()))

    return decode


def reading(model: Any, bits: int) -> Decoder:
    """A sum of as many bytes as a step must read: the layers, the head in at least 8 bits, and the cache."""
    config, layers = model.config.get_text_config(), model.get_decoder().layers
    cache = 2 * len(layers) * CONTEXT * config.num_key_value_heads * layers[0].self_attn.head_dim
    weights = bits * sum(map(torch.numel, layers.parameters())) + max(bits, 8) * model.lm_head.weight.numel()
    data = torch.ones((weights + 16 * cache) // 32)

    def read(_: list[int], tokens: int) -> tuple[float, dict[int, float]]:
        start = time.perf_counter()
        for _ in range(tokens):
            data.sum()
        return time.perf_counter() - start, {}

    return read


def sides(source: str, stock: Any, folder: Path, options: Any, stack: ExitStack) -> Iterator[tuple[str, Decoder]]:
    def load(**settings: Any) -> Any:
        return polyvlm.load(source, dtype="bfloat16", device_map="cpu", **settings)[0]

    yield "transformers, 16 bits", generating(stock)
    yield "transformers, 32 bits", generating(copy.deepcopy(stock).float())
    if options.vllm or options.llama:
        save_decoder(load(), folder)
    if options.vllm:
        yield "vLLM, 16 bits", stack.enter_context(worker(options.vllm, "vllm", folder))
    if options.torch_compile:
        use_torch_compile(model := load())
        yield "polyvlm under torch.compile, 16 bits", generating(model)
    for bits, (quantize, kind) in BITS.items():
        yield f"polyvlm, {bits} bits", generating(load(quantize=quantize))
        yield f"polyvlm, compiled, {bits} bits", generating(load(quantize=quantize, compile=True))
        if options.llama:
            peer = worker(options.llama, "llama", folder, kind, torch.get_num_threads())
            yield f"llama.cpp, {kind}", stack.enter_context(peer)
        yield f"Memory limit, {bits} bits", reading(stock, bits)


def show(seconds: dict[str, list[float]], unit: str, differences: dict[str, str]) -> None:
    """The first side is the one that all are compared with, round by round."""
    print(f"| Side | {unit} | Times as fast (range) | Difference in log-probability |\n|---|---|---|---|")
    for name, times in seconds.items():
        ratios = [first / own for first, own in zip(next(iter(seconds.values())), times, strict=True)]
        ratio = f"{statistics.median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})"
        print(f"| {name} | {statistics.median(times):.1f} | {ratio} | {differences.get(name, '')} |", flush=True)


def compare(case: str, folder: Path, options: Any) -> None:
    source = DEFAULT_MODEL if case == "smolvlm" else str(folder)
    if case == "onevision":
        models.onevision(models.Setup(folder, "cpu", torch.bfloat16, "0.5b", 1, 0))
    stock = STOCK[case].from_pretrained(source, dtype=torch.bfloat16)
    ours, processor = polyvlm.load(source, dtype="bfloat16", device_map="cpu", compile=True)
    ids = processor.tokenizer.encode(10 * (ROOT / "LICENSE").read_text())[:CONTEXT]
    with ExitStack() as stack:
        decoders, differences, expected = {}, {}, {}
        for name, decode in sides(source, stock, folder / "decoder", options, stack):
            decoders[name], found = decode, decode(ids, 2)[1]  # Also compiles, and fills its cache.
            expected = expected or found
            if likeliest := sorted(found, key=found.__getitem__)[-5:]:
                difference = statistics.mean(abs(found[token] - expected[int(token)]) for token in likeliest)
                if "16" in name and not difference < LARGEST_DIFFERENCE:
                    raise SystemExit(f"{name}: its log-probabilities differ by {difference:.2g}.")
                differences[name] = f"{difference:.3f}"
        seconds: dict[str, list[float]] = {name: [] for name in decoders}
        for _ in range(options.rounds):
            for name, decode in decoders.items():
                steps = STEPS // 8 if name in ("polyvlm, 8 bits", "polyvlm, 4 bits") else STEPS  # These take long.
                seconds[name].append(1000 * decode(ids, steps)[0] / steps)
        show(seconds, "ms per token", differences)

    seconds = {"transformers": [], "polyvlm, compiled": []}
    for _ in range(options.long_rounds):
        for times, model in zip(seconds.values(), (stock, ours), strict=True):
            start = time.perf_counter()
            generate(model, ids, LONG_REPLY)
            times.append(time.perf_counter() - start)
    if options.long_rounds:
        show(seconds, f"Seconds for the prompt and {LONG_REPLY} tokens", {})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", default=list(STOCK), help=f"any of {', '.join(STOCK)}; default: both")
    parser.add_argument("--vllm", metavar="PYTHON", help="the Python of an environment with vLLM")
    parser.add_argument("--llama", metavar="PYTHON", help="that of one with llama-cpp-python, gguf and safetensors")
    parser.add_argument("--torch-compile", action="store_true", help="also time what a model without a C++ step gets")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--long-rounds", type=int, default=2, help="the rounds of the long reply")
    options = parser.parse_args()
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    logging.getLogger("bitsandbytes").setLevel("ERROR")
    for case in options.cases:
        print(f"{case} ({torch.backends.cpu.get_cpu_capability()}, {torch.get_num_threads()} threads)")
        with tempfile.TemporaryDirectory() as folder:
            compare(case, Path(folder), options)


if __name__ == "__main__":
    main()
