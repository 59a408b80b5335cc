"""Time and memory for reading and checking 10,000 and 100,000 rows: `python benchmarks/dataset_scaling.py MODEL`.

Only the processor of MODEL is loaded. Of ten rows, one names a picture's file, one holds a picture, and eight are text.
"""

import base64
import json
import random
import sys
import tempfile
import time
from pathlib import Path

import psutil  # type: ignore[import-untyped]
from PIL import Image
from transformers import AutoProcessor

import polyvlm
from polyvlm.data.checks import Selection, check_rows
from polyvlm.data.dataset import Rows

MIB = 2**20


def write_examples(folder: Path, count: int) -> Path:
    Image.frombytes("RGB", (96, 96), random.randbytes(96 * 96 * 3)).save(folder / "noise.png")
    inline = "data:image/png;base64," + base64.b64encode((folder / "noise.png").read_bytes()).decode()
    with (path := folder / f"{count}.jsonl").open("w") as file:
        for index in range(count):
            images = {0: ["noise.png"], 1: [inline]}.get(index % 10, [])
            question = {"role": "user", "content": "<image>" * len(images) + f"What is in row {index}?"}
            answer = {"role": "assistant", "content": "Nothing but noise."}
            file.write(json.dumps({"messages": [question, answer], "images": images}) + "\n")
    return path


def measure(path: Path, collator: polyvlm.ChatCollator) -> str:
    memory, start = psutil.Process().memory_info().rss, time.process_time()
    rows = polyvlm.read_dataset(path)
    read = time.process_time()
    assert isinstance(rows, Rows)
    findings = list(check_rows(Selection(rows, range(len(rows)), {}), collator, workers=0))
    checked = time.process_time()
    assert not any(finding.fault for finding in findings)
    return (
        f"{len(rows):,} rows, {path.stat().st_size / MIB:.0f} MiB: read in {read - start:.1f} s of CPU, checked in "
        f"{checked - read:.1f} s; the process grew by {(psutil.Process().memory_info().rss - memory) / MIB:.0f} MiB"
    )


if __name__ == "__main__":
    collator = polyvlm.ChatCollator(AutoProcessor.from_pretrained(sys.argv[1]))
    with tempfile.TemporaryDirectory() as scratch:
        measure(write_examples(Path(scratch), 100), collator)  # Warms up the templates and the decoders.
        for count in (10_000, 100_000):
            print(measure(write_examples(Path(scratch), count), collator), flush=True)
