"""How soon the command answers, beside importing torch: `python -m benchmarks.start_up`."""

import subprocess
import sys
import timeit
from functools import partial
from statistics import median

COMMANDS = {
    "import torch": ["-c", "import torch"],
    "import polyvlm": ["-c", "import polyvlm"],
    "polyvlm --help": ["-m", "polyvlm", "--help"],
    "polyvlm train --help": ["-m", "polyvlm", "train", "--help"],
    "A mistyped flag": ["-m", "polyvlm", "train", "--bach-size", "2"],
}

if __name__ == "__main__":
    for name, arguments in COMMANDS.items():
        run = partial(subprocess.run, [sys.executable, *arguments], capture_output=True)
        print(f"| {name} | {median(timeit.repeat(run, number=1, repeat=5)):.2f} s |", flush=True)
