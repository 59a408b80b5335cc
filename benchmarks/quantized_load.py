"""The peak of anonymous memory while a checkpoint with experts loads in 4 bits. It needs Linux and 3 GB of disk."""

import multiprocessing
import re
import tempfile
import time
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM

from polyvlm.configs.intern_s1 import InternS1Config
from polyvlm.loading.load import load_model
from polyvlm.utils.defaults import Quantization

DECODER = {
    "model_type": "qwen3_moe",
    "vocab_size": 16384,
    "hidden_size": 1024,
    "num_hidden_layers": 12,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "num_experts": 64,
    "moe_intermediate_size": 512,
}


def build(folder: str) -> None:
    config = InternS1Config(text_config=DECODER, vision_config={"num_hidden_layers": 2})
    AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder, max_shard_size="500MB")


def load(folder: str) -> None:
    load_model(folder, "bfloat16", Quantization.four_bit, device_map="cpu")


def peak_of(process: multiprocessing.process.BaseProcess) -> int:
    """Run `process`, and return the most anonymous memory that it held, sampled every 5 ms."""
    process.start()
    peak = 0
    while process.is_alive():
        if held := re.search(r"RssAnon:\s+(\d+)", Path(f"/proc/{process.pid}/status").read_text()):
            peak = max(peak, 1024 * int(held[1]))
        time.sleep(0.005)
    if process.exitcode:
        raise SystemExit(process.exitcode)
    return peak


def main() -> None:
    fresh = multiprocessing.get_context("spawn").Process
    with tempfile.TemporaryDirectory() as folder:
        peak_of(fresh(target=build, args=(folder,)))
        size = sum(file.stat().st_size for file in Path(folder).glob("*.safetensors"))
        imports, peak = peak_of(fresh(target=int)), peak_of(fresh(target=load, args=(folder,)))
    print(f"The checkpoint in bfloat16: {size / 1e9:.2f} GB")
    print(
        f"Peak during a 4-bit load:   {peak / 1e9:.2f} GB ({peak / size:.0%}), of which imports {imports / 1e9:.2f} GB"
    )


if __name__ == "__main__":
    main()
