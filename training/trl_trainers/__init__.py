"""TRL's `DPOTrainer` and `GRPOTrainer` with all media. The losses are TRL's own."""

from importlib.util import find_spec

if find_spec("trl") is None:
    raise ImportError('DPO and GRPO need TRL. Install polyvlm with its extra: pip install ".[trl]".')
