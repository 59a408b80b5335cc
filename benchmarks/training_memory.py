"""The estimate of `polyvlm train` beside its measured peak, on SmolVLM: `python -m benchmarks.training_memory`."""

import json
import re
import subprocess
import sys
import tempfile
from pathlib import Path

from polyvlm.utils.defaults import DEFAULT_MODEL
from tests.helpers import pil_image

RUNS = ("", "--quantize 4bit", "--full", "--gradient-checkpointing", "--full --gradient-checkpointing")
# The peak is the allocator's on a GPU, and otherwise that of the whole process.
_MEASURED = """
import resource, sys, torch
from polyvlm.cli.main import main
assert main(sys.argv[1:]) == 0
resident = 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
print("Peak", torch.cuda.max_memory_reserved() if torch.cuda.is_initialized() else resident)
"""


def main(runs: list[str]) -> None:
    """Two steps of two examples, each with one tile and about 400 tokens."""
    with tempfile.TemporaryDirectory() as name:
        data = Path(name, "data.jsonl")
        with data.open("w") as file:
            for index in range(4):
                pil_image(400, 400, index).save(Path(name, f"{index}.png"))
                texts = {"prompt": "What do you see in this? " * 35, "completion": "A few colours. " * 20}
                print(json.dumps({"image": f"{index}.png", **texts}), file=file)
        command = [sys.executable, "-c", _MEASURED, "train", DEFAULT_MODEL, str(data), "--out", f"{name}/out"]
        command += ["--overwrite", "--max-steps", "2", "--save-steps", "2", "--accumulate", "1"]
        command += ["--processor-kwargs", '{"do_image_splitting": false}']
        for options in runs:
            output = subprocess.run([*command, *options.split()], stdout=subprocess.PIPE, text=True, check=True).stdout
            [estimate], [peak] = re.findall(r"needs about ([\d.]+) GB", output), re.findall(r"Peak (\d+)", output)
            error = float(estimate) * 1e9 / int(peak) - 1
            print(f"| `{options}` | {estimate} GB | {int(peak) / 1e9:.2f} GB | {error:+.0%} |", flush=True)


if __name__ == "__main__":
    main(sys.argv[1:] or list(RUNS))
