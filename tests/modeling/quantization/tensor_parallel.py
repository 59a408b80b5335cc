"""What each of the two processes runs: every checkpoint, split by transformers' plan."""

import json
import sys
from pathlib import Path

import torch
from torch.distributed.tensor import DTensor
from transformers.distributed import DistributedConfig

import polyvlm  # noqa: F401 (registers the families)

from ...helpers import GREEDY, Checkpoint
from ...tiny import TINY_MODELS
from .common import logits_of

folders, out = json.loads(sys.argv[1]), Path(sys.argv[2])
for name, folder in folders.items():
    tiny = Checkpoint(TINY_MODELS[name], Path(folder))
    model = tiny.load(distributed_config=DistributedConfig(tp_plan="auto", tp_size=2))
    batch = tiny.inputs(tiny.conversations())
    result = {
        "split": sum(isinstance(w, DTensor) and w.to_local().numel() < w.numel() for w in model.parameters()),
        "logits": logits_of(model, batch),
        "generated": model.generate(**batch, **GREEDY),
    }
    model.save_pretrained(out / name)
    if torch.distributed.get_rank() == 0:
        torch.save(result, out / f"{name}.pt")
torch.distributed.destroy_process_group()
