"""Timing polyvlm and a peer in turn, after checking that they give the same."""

import gc
import re
import statistics
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import torch

from polyvlm.modeling.layers.heap import trim

# It prepares, untimed, and returns the work to time. That returns what must agree, or None if nothing can.
Side = Callable[[], Callable[[], torch.Tensor | None]]

ENOUGH_ROUNDS = 15  # A short work gets up to so many rounds, since its single times say little.
PROFILED_OPERATIONS = 6


@dataclass
class Work:
    name: str
    ours: Side
    peer: Side
    peer_name: str = "transformers"
    target: float | None = None
    units: int = 1  # The times are per unit, such as a token.


@dataclass
class Result:
    work: str
    peer_name: str
    target: float | None
    seconds: tuple[list[float], list[float]]  # Ours and the peer's, round by round.
    peaks: tuple[int, int]  # Bytes, above what was held before.

    @property
    def ratios(self) -> list[float]:
        return [peer / ours for ours, peer in zip(*self.seconds, strict=True)]

    def row(self) -> str:
        times = [_duration(statistics.median(own)) for own in self.seconds]
        ratio = f"{statistics.median(self.ratios):.2f} ({min(self.ratios):.2f} to {max(self.ratios):.2f})"
        memory = " / ".join(f"{peak / 1e6:,.0f}" for peak in self.peaks)
        target = "" if self.target is None else f"{self.target:g}"
        return f"| {' | '.join((self.work, self.peer_name, *times, ratio, str(len(self.ratios)), target, memory))} |"


HEADER = (
    "| Work | Peer | polyvlm | Peer's time | Times as fast (range) | Rounds | Target | Peak MB, ours / peer's |\n"
    + "|---" * 8
    + "|"
)


def compare(work: Work, rounds: int, enough_seconds: float, tolerance: float) -> Result:
    """The first round's outputs must agree. The sides swap places after each round."""
    seconds: tuple[list[float], list[float]] = ([], [])
    peaks, outputs = [0, 0], {}
    for number in range(max(rounds, ENOUGH_ROUNDS)):
        if number >= rounds and sum(map(sum, seconds)) * work.units >= enough_seconds:
            break
        for side in (0, 1) if number % 2 else (1, 0):
            outputs[side], taken, peak = measure((work.ours, work.peer)[side]())
            seconds[side].append(taken / work.units)
            peaks[side] = peak if number == 0 else min(peaks[side], peak)  # The first also maps the weights' file.
        ours, peer = outputs[0], outputs[1]
        if number == 0 and ours is not None and peer is not None:
            error = float((ours.float() - peer.float().to(ours.device)).norm() / peer.float().norm())
            if not error <= tolerance:
                raise SystemExit(f"{work.name}: the outputs differ by {error:.2g}, which is more than {tolerance:g}.")
    return Result(work.name, work.peer_name, work.target, seconds, (peaks[0], peaks[1]))


def profiles(work: Work) -> str:
    """Per side, the operations of torch that take most of one more run. The profiler slows small operations."""
    lines = []
    for name, side in (("polyvlm", work.ours), (work.peer_name, work.peer)):
        function = side()
        with torch.profiler.profile() as profile:
            total = measure(function)[1]
        clock = "self_device_time_total" if torch.cuda.is_initialized() else "self_cpu_time_total"
        events = (event for event in profile.key_averages() if event.key.startswith("aten::"))
        top = Counter({event.key[6:]: getattr(event, clock) / 1e6 for event in events}).most_common(PROFILED_OPERATIONS)
        top.append(("the rest", total - sum(taken for _, taken in top)))
        lines.append(f"  {name}: " + ", ".join(f"{key} {_duration(taken / work.units)}" for key, taken in top))
    return "\n".join(lines)


def measure(function: Callable[[], torch.Tensor | None]) -> tuple[torch.Tensor | None, float, int]:
    """The output, the seconds, and the peak of memory above the start: the GPU's if it is in use, else Linux's."""
    gc.collect()
    on_gpu = torch.cuda.is_initialized()
    if on_gpu:
        torch.cuda.synchronize()
        torch.cuda.reset_peak_memory_stats()
    else:
        trim()
        Path("/proc/self/clear_refs").write_text("5")  # Resets the peak.
    held, start = torch.cuda.memory_allocated() if on_gpu else _status("VmRSS"), time.perf_counter()
    output = function()
    if on_gpu:
        torch.cuda.synchronize()
    taken = time.perf_counter() - start
    return output, taken, (torch.cuda.max_memory_allocated() if on_gpu else _status("VmHWM")) - held


def _status(name: str) -> int:
    return 1024 * int(re.findall(rf"{name}:\s+(\d+)", Path("/proc/self/status").read_text())[0])


def _duration(seconds: float) -> str:
    return f"{seconds:.1f} s" if seconds >= 1 else f"{1000 * seconds:.0f} ms"
