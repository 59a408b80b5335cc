"""CPU time and memory for datasets of 10,000 and 100,000 rows: `python benchmarks/dataset_scaling.py [MODEL]`.

It reads a JSONL file and a workbook. With MODEL, whose processor alone is loaded, it also checks the JSONL file as
`polyvlm train` does. It needs Linux, where a process can reset its peak memory.
"""

import base64
import json
import multiprocessing
import random
import re
import sys
import tempfile
import time
from datetime import date
from pathlib import Path

import openpyxl
from openpyxl.cell import WriteOnlyCell
from PIL import Image

import polyvlm
from polyvlm.data.checks import Selection, check_examples
from polyvlm.data.dataset import Examples
from polyvlm.loading.load import load_processor


def write_jsonl(folder: Path, count: int) -> Path:
    """Of ten rows, one names an image file, one holds an image, and eight are text."""
    inline = "data:image/png;base64," + base64.b64encode((folder / "noise.png").read_bytes()).decode()
    with (path := folder / f"{count}.jsonl").open("w") as file:
        for index in range(count):
            images = {0: ["noise.png"], 1: [inline]}.get(index % 10, [])
            question = {"role": "user", "content": "<image>" * len(images) + f"What is in row {index}?"}
            answer = {"role": "assistant", "content": "Nothing but noise."}
            file.write(json.dumps({"messages": [question, answer], "images": images}) + "\n")
    return path


def write_workbook(folder: Path, count: int) -> Path:
    """Each row has an image's path, a question, an amount in a number format, and a date."""
    book = openpyxl.Workbook(write_only=True)
    sheet = book.create_sheet()
    sheet.append(["image", "question", "answer", "_date"])
    for index in range(count):
        amount = WriteOnlyCell(sheet, index / 4)
        amount.number_format = "#,##0.00"
        sheet.append(["noise.png", f"What is the total of receipt {index}?", amount, date(2024, 1, 1 + index % 31)])
    book.save(path := folder / f"{count}.xlsx")
    return path


def memory(field: str) -> float:
    return int(re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[0]) / 1024


def measure(path: Path, model: str | None) -> None:
    Path("/proc/self/clear_refs").write_text("5")
    before, start = memory("VmRSS"), time.process_time()
    examples = polyvlm.read_dataset(path)
    line = f"{path.name}, {path.stat().st_size / 2**20:.1f} MiB: read in {time.process_time() - start:.1f} s"
    line += f", with a peak of {memory('VmHWM') - before:.0f} MiB"
    if model and path.suffix == ".jsonl":
        assert isinstance(examples, Examples)
        collator, start = polyvlm.ChatCollator(load_processor(model)), time.process_time()
        selection = Selection(examples, range(len(examples)))
        findings = check_examples(selection, lambda example: [collator.encode(example)], None, workers=0)
        assert not any(finding.error for finding in findings)
        line += f"; checked in {time.process_time() - start:.0f} s"
    print(line, flush=True)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        Image.frombytes("RGB", (96, 96), random.randbytes(96 * 96 * 3)).save(Path(scratch, "noise.png"))
        for write in (write_jsonl, write_workbook):
            for count in (10_000, 100_000):
                # A process of its own, so that no measurement reuses the memory that an earlier one freed.
                arguments = (write(Path(scratch), count), sys.argv[1] if sys.argv[1:] else None)
                process = multiprocessing.get_context("fork").Process(target=measure, args=arguments)
                process.start()
                process.join()
