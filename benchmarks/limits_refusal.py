"""What each limit's refusal costs at its default, under a cap on memory and time. Needs Linux.

    python benchmarks/limits_refusal.py CHECKPOINT

CHECKPOINT is a model that takes pictures and video. Only its processor is loaded.
"""

import contextlib
import http.server
import multiprocessing
import resource
import signal
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterable
from fractions import Fraction
from functools import partial
from pathlib import Path
from typing import Any

import av
import numpy as np
from PIL import Image
from transformers import AutoProcessor
from video_seeking import memory

import polyvlm

MEMORY_CAP = 1024  # MiB of address space beyond what the process has.
TIME_CAP = 90  # Seconds. The download's timeout alone is 60.
CASES: dict[str, Callable[[], Any]] = {}


class Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self) -> None:
        if self.path == "/stall":
            time.sleep(TIME_CAP)
            return
        self.send_response(200)
        if self.path == "/huge":
            self.send_header("Content-Length", str(10**11))
        self.end_headers()
        with contextlib.suppress(ConnectionError):
            while True:
                self.wfile.write(bytes(2**20))

    def log_message(self, *arguments: Any) -> None:
        pass


def write_video(path: Path, width: int, height: int, rate: Fraction, frames: int) -> None:
    """Copies of one black keyframe."""
    with av.open(str(path), "w") as container:
        stream = container.add_stream("libx264", rate, options={"preset": "ultrafast"}, width=width, height=height)
        frame = av.VideoFrame.from_ndarray(np.zeros((height * 3 // 2, width), np.uint8), format="yuv420p")
        [first] = [*stream.encode(frame), *stream.encode()]
        container.mux(copies(first, frames))


def write_silence(path: Path, hours: int) -> None:
    with av.open(str(path), "w") as container:
        stream = container.add_stream("libmp3lame", 8000, layout="mono", bit_rate=8000)
        frame = av.AudioFrame.from_ndarray(np.zeros((1, 8000), np.float32), format="flt", layout="mono")
        frame.sample_rate = 8000
        packet = stream.encode(frame)[-1]
        container.mux(copies(packet, hours * 3600 * 8000 // (packet.duration or 1)))


def copies(original: av.Packet, count: int) -> Any:
    for number in range(count):
        packet = av.Packet(bytes(original))
        packet.stream, packet.time_base, packet.is_keyframe = original.stream, original.time_base, True
        packet.duration = original.duration or 1
        packet.pts = packet.dts = number * packet.duration
        yield packet


def write_files(folder: Path) -> None:
    Image.new("1", (40000, 40000)).save(folder / "huge.png")
    Image.new("RGB", (64, 64)).save(folder / "small.png")
    write_video(folder / "huge.mp4", 16000, 16000, Fraction(1), 2)
    write_video(folder / "1080p.mp4", 1920, 1080, Fraction(30), 18000)
    write_video(folder / "days.mp4", 64, 64, Fraction(1), 3 * 24 * 3600)
    write_video(folder / "small.mp4", 64, 64, Fraction(30), 9000)
    write_silence(folder / "long.mp3", 10)


def list_cases(folder: Path, url: str, processor: Any) -> dict[str, Callable[[], Any]]:
    def prompt(parts: Iterable[Any]) -> Any:
        return processor.apply_chat_template([{"role": "user", "content": list(parts)}], tokenize=True)

    every_frame = {"type": "video", "path": folder / "small.mp4", "do_sample_frames": False}
    return {
        "`pixels`: a PNG of 40,000 x 40,000": partial(polyvlm.load_image, folder / "huge.png"),
        "`pixels`: a video of 16,000 x 16,000": partial(polyvlm.load_video, folder / "huge.mp4"),
        "`file_bytes`: a download that states 100 GB": partial(polyvlm.load_video, f"{url}/huge"),
        "`file_bytes`: a download without an end": partial(polyvlm.load_video, f"{url}/endless"),
        "`decoded_bytes`: every frame of 10 minutes of 1080p": partial(polyvlm.load_video, folder / "1080p.mp4"),
        "`video_seconds`: three days": partial(polyvlm.load_video, folder / "days.mp4", 16),
        "`audio_seconds`: a 10-hour MP3": partial(polyvlm.load_audio, folder / "long.mp3"),
        "`download_timeout`: a server that never answers": partial(polyvlm.load_image, f"{url}/stall"),
        "`media_per_prompt`: 100,000 pictures": partial(
            prompt, [{"type": "image", "path": folder / "small.png"}] * 10**5
        ),
        "`prompt_tokens`: 100 MB of text": partial(prompt, ["word " * 20_000_000]),
        "`prompt_tokens`: all 9,000 frames of a small video": partial(prompt, [every_frame]),
    }


def refuse(name: str) -> tuple[float, float]:
    """Seconds and added MiB until the case is refused, in a process of its own."""
    cap = int(memory("VmSize") + MEMORY_CAP) * 2**20
    resource.setrlimit(resource.RLIMIT_AS, (cap, cap))
    signal.alarm(TIME_CAP)
    before, start = memory("VmRSS"), time.monotonic()
    try:
        CASES[name]()
    except polyvlm.InputError as error:
        if f"limits.{name.split('`')[1]}" not in str(error):
            raise
        return time.monotonic() - start, memory("VmHWM") - before
    raise AssertionError(f"{name} was not refused")


def main(checkpoint: str) -> None:
    with tempfile.TemporaryDirectory() as folder, http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        url = f"http://127.0.0.1:{server.server_port}"
        CASES.update(list_cases(Path(folder), url, AutoProcessor.from_pretrained(checkpoint)))
        threading.Thread(target=server.serve_forever, daemon=True).start()
        with multiprocessing.get_context("fork").Pool(1, maxtasksperchild=1) as pool:
            pool.apply(write_files, (Path(folder),))
            print("| Limit and input | Refused after | Added memory |\n|---|---|---|")
            for name in CASES:
                seconds, mebibytes = pool.apply_async(refuse, (name,)).get(TIME_CAP + 5)
                print(f"| {name} | {seconds:.2f} s | {mebibytes:.0f} MiB |", flush=True)


if __name__ == "__main__":
    main(sys.argv[1])
