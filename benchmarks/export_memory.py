"""The peak memory of merging an adapter into two models of one shard each. It needs Linux and 7 GB of disk."""

import multiprocessing
import resource
import tempfile
import time
from pathlib import Path

import torch
from peft import get_peft_model
from tokenizers import Tokenizer, models
from transformers import AutoModelForCausalLM, TokenizersBackend

import polyvlm
from polyvlm.configs.minicpm_v import MiniCPMVConfig

DECODER = {"vocab_size": 32768, "hidden_size": 2048, "intermediate_size": 5632, "num_attention_heads": 16}


def build(folder: Path, layers: int) -> None:
    sizes = DECODER | {"num_hidden_layers": layers, "num_key_value_heads": 4, "vision_config": {"num_hidden_layers": 2}}
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(MiniCPMVConfig.from_dict(sizes | {"version": 2.6}), dtype="bfloat16")
    for weight in model.to_empty(device="cpu").parameters():
        weight.data.fill_(0.01)
    model.save_pretrained(folder / "base")
    tags = [f"<{slash}{name}>" for name in ("image", "slice", "image_id") for slash in ("", "/")]
    tokenizer = TokenizersBackend(tokenizer_object=Tokenizer(models.BPE()), extra_special_tokens=["<unk>", *tags])
    tokenizer.save_pretrained(folder / "base")
    get_peft_model(model, polyvlm.lora_config(model)).save_pretrained(folder / "adapter")


def measure(folder: Path) -> None:
    size = (folder / "base/model.safetensors").stat().st_size
    imports, started = peak(), time.process_time()
    polyvlm.export(folder / "adapter", folder / "out", base_model=folder / "base", check=False)
    print(
        f"{size / 1e9:.2f} GB of weights: peak {peak():.2f} GB, of which imports "
        f"{imports:.2f} GB; {time.process_time() - started:.0f} s of CPU"
    )


def peak() -> float:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9


def main() -> None:
    fresh = multiprocessing.get_context("spawn").Process
    for layers in (4, 32):
        with tempfile.TemporaryDirectory() as name:
            for process in (fresh(target=build, args=(Path(name), layers)), fresh(target=measure, args=(Path(name),))):
                process.start()
                process.join()


if __name__ == "__main__":
    main()
