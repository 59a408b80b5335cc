"""What each of two processes runs for `test_distributed.py`, and one process for comparison."""

import sys
from datetime import timedelta
from os import environ
from pathlib import Path

import torch
from torch import distributed
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.nn.parallel import DistributedDataParallel
from trl.trainer.utils import add_fused_lm_head

from polyvlm import ChatCollator

from ..helpers import Checkpoint
from ..tiny import NAMES, TINY_MODELS
from .common import train, tuned

# With a frozen decoder, a rank that has only text must still go back through it, as the other does.
CASES = (("ddp", "full"), ("ddp", "lora"), ("fsdp", "full"), ("fsdp", "lora"), ("fsdp", "vision-lora"))


def steps(tiny):
    """Per step, each rank's examples: text against every kind of media, then an image against video or audio."""
    examples = tiny.training_examples()
    return [
        ([examples[3]], [examples[4], examples[-1]]),
        ([examples[0]], [examples[-2] if "audio" in tiny.modalities else examples[1]]),
    ]


def accumulate(model, tiny, ranks, packing=False, **options):
    """The gradients of the summed loss over all steps, on the examples of `ranks`."""
    for step in steps(tiny):
        batch = ChatCollator(tiny.processor, packing=packing)([example for rank in ranks for example in step[rank]])
        model(**batch, num_items_in_batch=10 * len(ranks), **options).loss.backward()


def gradients(model):
    """With zeros for a parameter that has none."""
    trained = {name: parameter for name, parameter in model.named_parameters() if parameter.requires_grad}
    found = {name: torch.zeros(p.shape) if p.grad is None else p.grad for name, p in trained.items()}
    return {name: value.full_tensor() if hasattr(value, "full_tensor") else value for name, value in found.items()}


def shard(model, **options):
    """As accelerate does: each block, the embeddings with a head that is tied to them, and the rest."""
    options["mesh"] = init_device_mesh("cpu", (2,))
    for module in reversed(list(model.modules())):
        if type(module).__name__ in model._no_split_modules:
            fully_shard(module, **options)
    ends = [model.get_input_embeddings(), model.get_output_embeddings()]
    for group in [ends] if ends[0].weight is ends[1].weight else ends:
        fully_shard(group, **options)
    return fully_shard(model, **options)


def run(tiny, rank):
    results = {}
    for strategy, tuning in CASES:
        model = tuned(tiny, tuning)
        if tuning == "lora":
            model.activation_checkpointing_enable()
        wrapped = shard(model) if strategy == "fsdp" else DistributedDataParallel(model)
        accumulate(wrapped, tiny, [rank], packing=tuning == "full")
        results[strategy, tuning] = gradients(model)

    batch = ChatCollator(tiny.processor)(steps(tiny)[0][rank])
    with torch.no_grad():
        results["evaluation"] = shard(tiny.load())(**batch).loss
    return results


def run_special_cases(checkpoints, rank, folder):
    tiny = checkpoints["llava-onevision"]
    model = tuned(tiny, "lora")
    accumulate(DistributedDataParallel(model, find_unused_parameters=True), tiny, [rank])
    results = {"find_unused_parameters": gradients(model)}

    model = tuned(tiny, "full")
    model.activation_checkpointing_enable({"use_reentrant": True})
    wrapped = DistributedDataParallel(model)
    batch = ChatCollator(tiny.processor)([tiny.training_examples()[3 * rank]])
    for _ in range(2):  # DDP reports a missing gradient in the next step.
        wrapped(**batch, num_items_in_batch=10).loss.backward()
    results["reentrant"] = gradients(model)

    tiny = checkpoints["qwen2.5-omni"]
    model = tuned(tiny, "full")
    add_fused_lm_head(model)
    accumulate(shard(model), tiny, [rank], fused_lm_head=True)
    results["trl"] = gradients(model)

    results["trainer"] = train(tiny.load(), tiny, folder, examples=1, parts=2, steps=2, activation_checkpointing=True)
    model = shard(tiny.load(), mp_policy=MixedPrecisionPolicy(torch.bfloat16))
    with torch.no_grad():
        results["bfloat16"] = model(**ChatCollator(tiny.processor)(steps(tiny)[0][rank])).logits
    return results


def main(out, *folders):
    rank, out = int(environ["RANK"]), Path(out)
    store = (out / "store").as_uri()
    distributed.init_process_group("gloo", store, timedelta(seconds=120), world_size=2, rank=rank)
    checkpoints = {name: Checkpoint(TINY_MODELS[name], Path(f)) for name, f in zip(NAMES, folders, strict=True)}
    results = run_special_cases(checkpoints, rank, out)
    for name, tiny in checkpoints.items():
        print(f"rank {rank} begins {name}", file=sys.stderr)
        results[name] = run(tiny, rank)
    torch.save(results, out / f"{rank}.pt")
    distributed.destroy_process_group()


if __name__ == "__main__":
    main(*sys.argv[1:])
