"""llama.cpp's `llama-mtmd-cli` as a peer. It stays in its chat mode, so that loading is not timed."""

import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import torch
from huggingface_hub import snapshot_download

_READY = b"\n> "
_ENCODED = re.compile(r"encoding mtmd batch, n_chunks = (\d+)")


@dataclass
class Reply:
    first_token: float  # Seconds.
    total: float
    tiles: int
    text: str


def convert(source: Path, model: str, outtype: str, longest_edge: int | None, folder: Path) -> Path:
    """The decoder's file, or with `longest_edge` the projector's. A file that `folder` has already is kept."""
    path = folder / f"{Path(model).name}-{outtype}-{longest_edge or 'decoder'}.gguf"
    if not path.exists():
        with tempfile.TemporaryDirectory() as scratch:
            files = snapshot_download(model, allow_patterns=["*.json", "*.txt", "*.safetensors"])
            copy = shutil.copytree(files, Path(scratch, "model"))
            if longest_edge:
                settings = json.loads((file := copy / "preprocessor_config.json").read_text())
                file.write_text(json.dumps(settings | {"size": {"longest_edge": longest_edge}}))
            command = [sys.executable, source / "convert_hf_to_gguf.py", copy, "--outtype", outtype, "--outfile", path]
            subprocess.run([*command, *["--mmproj"] * bool(longest_edge)], check=True, capture_output=True)
    return path


class Mtmd:
    def __init__(self, process: subprocess.Popen[bytes], log: Path) -> None:
        self.process, self.log = process, log
        self._read()

    def ask(self, images: Sequence[Path], question: str) -> Reply:
        self._send("/clear")
        earlier, start = self._count_tiles(), time.perf_counter()
        for image in images:
            self._send(f"/image {image}")
        text, first = self._send(question)
        return Reply(first - start, time.perf_counter() - start, self._count_tiles() - earlier, text)

    def _send(self, line: str) -> tuple[str, float]:
        assert self.process.stdin
        os.write(self.process.stdin.fileno(), f"{line}\n".encode())
        return self._read(echo=line.encode())

    def _read(self, echo: bytes = b"") -> tuple[str, float]:
        """What it prints between the `echo` of its input and its next prompt, and the time of the first of that."""
        assert self.process.stdout
        printed, first = b"", 0.0
        while not printed.endswith(_READY):
            if not (piece := os.read(self.process.stdout.fileno(), 4096)):
                raise SystemExit(f"{self.log.read_text()[-3000:]}\nllama.cpp has stopped.")
            printed += piece
            first = first or (time.perf_counter() if printed[len(echo) :].strip() else 0)
        return printed.removeprefix(echo).removesuffix(_READY).decode(errors="replace"), first

    def _count_tiles(self) -> int:
        return sum(map(int, _ENCODED.findall(self.log.read_text())))


@contextmanager
def running(program: Path, decoder: Path, projector: Path, tokens: int) -> Iterator[Mtmd]:
    """Each reply is greedy and has exactly `tokens` tokens."""
    command = [program, "--model", decoder, "--mmproj", projector, "--threads", torch.get_num_threads()]
    command += f"--predict {tokens} --ignore-eos --temp 0 --flash-attn on --ctx-size 2048".split()
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with tempfile.NamedTemporaryFile() as log, subprocess.Popen(map(str, command), stderr=log, **pipes) as process:
        try:
            yield Mtmd(process, Path(log.name))
        finally:
            process.kill()
