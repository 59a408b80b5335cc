"""The cost of 16 frames from a 1-minute and a 10-minute video, in CPU time and peak memory. Needs Linux.

python benchmarks/video_seeking.py
"""

import multiprocessing
import statistics
import tempfile
import time
from fractions import Fraction
from pathlib import Path

import av
import numpy as np

import polyvlm

FRAMES, RUNS, RATE = 16, 5, 30
# File name: codec, height, frames from one keyframe to the next, and whether the rate varies.
CASES = {
    "h264-720p.mp4": ("libx264", 720, 60, False),
    "h264-240p.mp4": ("libx264", 240, 30, False),
    "h264-240p-rare-keyframes.mp4": ("libx264", 240, 250, False),
    "vp9-240p.webm": ("libvpx-vp9", 240, 60, False),
    "h264-720p-variable-rate.mp4": ("libx264", 720, 60, True),
}
FAST = {"libx264": {"preset": "superfast"}, "libvpx-vp9": {"deadline": "realtime", "cpu-used": "8"}}


def write_piece(path: Path, codec: str, height: int, group: int, varies: bool) -> None:
    """One group of frames, in which a texture moves."""
    texture = np.random.default_rng(0).integers(0, 256, (height // 8, height * 2 // 9 // 2 * 2, 3), dtype=np.uint8)
    texture = texture.repeat(8, axis=0).repeat(8, axis=1)
    with av.open(str(path), "w") as container:
        stream = container.add_stream(codec, RATE, options=FAST[codec] | {"g": str(group), "sc_threshold": "0"})
        assert isinstance(stream, av.VideoStream)
        stream.height, stream.width = texture.shape[:2]
        for number in range(group):
            if not (varies and number % 7 == 3):
                frame = av.VideoFrame.from_ndarray(np.roll(texture, 3 * number, axis=1), format="rgb24")
                frame.pts, frame.time_base = number, Fraction(1, RATE)
                container.mux(stream.encode(frame))
        container.mux(stream.encode())


def repeat_piece(piece: Path, group: int, path: Path, minutes: int) -> None:
    with av.open(str(path), "w") as container:
        with av.open(str(piece)) as source:
            stream = container.add_stream_from_template(source.streams.video[0])
        for start in range(0, 60 * minutes * RATE, group):
            with av.open(str(piece)) as source:
                for packet in source.demux():
                    if packet.pts is not None and packet.dts is not None and packet.time_base:
                        shift = round(Fraction(start, RATE) / packet.time_base)
                        packet.pts, packet.dts, packet.stream = packet.pts + shift, packet.dts + shift, stream
                        container.mux(packet)


def memory(field: str) -> float:
    """In MiB."""
    return int(Path("/proc/self/status").read_text().split(f"{field}:")[1].split()[0]) / 1024


def measure(path: Path) -> tuple[float, float]:
    """Milliseconds and added MiB, in a process of its own."""
    before, start = memory("VmRSS"), time.process_time()
    video = polyvlm.load_video(path, num_frames=FRAMES)
    assert len(video.frames) == FRAMES
    return 1000 * (time.process_time() - start), memory("VmHWM") - before


def main() -> None:
    print("| File | 1 minute | 10 minutes | Time ratio |\n|---|---|---|---|")
    # Each task gets a fresh fork, so that none inherits another's peak.
    with (
        tempfile.TemporaryDirectory() as folder,
        multiprocessing.get_context("fork").Pool(1, maxtasksperchild=1) as pool,
    ):
        for name, (codec, height, group, varies) in CASES.items():
            piece, paths = Path(folder, name), [Path(folder, f"{minutes}-{name}") for minutes in (1, 10)]
            pool.apply(write_piece, (piece, codec, height, group, varies))
            for path, minutes in zip(paths, (1, 10), strict=True):
                pool.apply(repeat_piece, (piece, group, path, minutes))
            runs = [[pool.apply(measure, (path,)) for path in paths] for _ in range(RUNS)]
            short, long = ([statistics.median(run[file][part] for run in runs) for part in (0, 1)] for file in (0, 1))
            cells = " | ".join(
                f"{milliseconds:.0f} ms, {mebibytes:.0f} MiB" for milliseconds, mebibytes in (short, long)
            )
            print(f"| {name} | {cells} | {long[0] / short[0]:.2f} |", flush=True)


if __name__ == "__main__":
    main()
