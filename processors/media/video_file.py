"""Decoding the chosen frames of a video file, and as few others as the file allows."""

import heapq
from collections.abc import Collection, Iterable, Iterator
from itertools import chain, dropwhile, islice
from typing import TYPE_CHECKING, Any

import numpy as np

from ...utils.errors import InputError
from .container import CUT_OFF, open_stream
from .sampling import Sampler
from .sources import SourceFile
from .truncation import missing_bytes
from .video_frames import Decoded, FrameStore
from .video_index import Frames, Index, Place, can_seek, guess_grid, packets_from, packets_of

if TYPE_CHECKING:
    from av import Packet, VideoFrame, VideoStream
    from av.container import InputContainer

_SEEK_COST = 8  # Skipping fewer frames than this saves nothing.
_NEIGHBOURS = 2  # A packet may show no frame of its own. One at most this many frames away then takes its place.


def decode_video(file: SourceFile, sampler: Sampler, may_shrink: bool) -> Decoded:
    """The frames that `sampler` picks, read in the cheapest way that works for the file.

    The ways are seeking by a constant frame rate, seeking by an index of all packets, and decoding from the start.
    """
    with open_stream(file, "video") as (container, stream):
        if missing_bytes(file, container):
            raise InputError(CUT_OFF)
        store = FrameStore(stream, may_shrink)
        if grid := guess_grid(container, stream):
            indices = sampler(grid.timeline)
            store.start(len(indices))
            places = grid.find(indices)
            if places and _seek_and_decode(container, stream, grid, places, store):
                return store.frames, grid.seconds(store.stamps), grid.timeline.duration

    with open_stream(file, "video") as (container, stream):
        index = Index(container, stream)
        places = index.find(sampler(index.timeline))
        store.start(len(places))
        done = can_seek(container) and not index.numbered and _seek_and_decode(container, stream, index, places, store)

    if not done:
        with open_stream(file, "video") as (container, stream):
            store.start(len(places))
            _decode_from_start(container, stream, index, [place.stamp for place in places], store)
    return store.frames, index.seconds(store.stamps), index.timeline.duration


def _seek_and_decode(
    container: "InputContainer", stream: "VideoStream", frames: Frames, places: list[Place], store: FrameStore
) -> bool:
    """Fill `store` from the keyframe before each frame. False if the file's keyframes or stamps prove unreliable."""
    import av

    gap = _SEEK_COST / frames.timeline.rate / frames.unit
    runs = [[places[0]]]
    for place in places[1:]:
        if place.key > runs[-1][-1].stamp + gap:
            runs.append([])
        runs[-1].append(place)

    stream.thread_type = "AUTO"
    try:
        for run in runs:
            key, wanted = run[0].key, [place.stamp for place in reversed(run)]
            packets = _from_keyframe(packets_from(container, stream, key, frames.first), key)
            for number, (stamp, frame) in enumerate(_decode(container, stream, packets, set(wanted))):
                if number == 0 and stamp == key and not frame.key_frame:
                    return False
                while wanted and wanted[-1] == stamp:
                    store.add(frame, wanted.pop())
                if not wanted or wanted[-1] < stamp:
                    break
            if wanted:
                return False
    except av.FFmpegError:
        return False
    return True


def _from_keyframe(packets: Iterable["Packet"], key: int) -> Iterator["Packet"]:
    """Skip to the keyframe at `key`, since seeking may have landed on an earlier keyframe."""
    return dropwhile(lambda packet: packet.pts != key, packets)


def _decode_from_start(
    container: "InputContainer", stream: "VideoStream", index: Index, stamps: list[int], store: FrameStore
) -> None:
    def take(stamp: int, frame: "VideoFrame") -> None:
        if np.ptp(np.searchsorted(index.stamps, [stamp, wanted.pop()])) <= _NEIGHBOURS:
            store.add(frame, stamp)

    stream.thread_type = "AUTO"
    wanted, last = stamps[::-1], None
    packets = islice(packets_of(container, stream), index.skipped, None)
    for last in _decode(container, stream, packets, None, index.numbered):
        while wanted and wanted[-1] <= last[0]:
            take(*last)
        if not wanted:
            break
    while wanted and last:
        take(*last)
    if lost := len(stamps) - len(store.stamps):
        raise InputError(f"{lost} of the chosen frames cannot be decoded. The file is damaged; encode it again.")


def _decode(
    container: "InputContainer",
    stream: "VideoStream",
    packets: Iterable["Packet"],
    wanted: Collection[int] | None,
    numbered: bool = False,
) -> Iterator[tuple[Any, "VideoFrame"]]:
    """The stamps and frames from a keyframe on. Those not `wanted` may be left out if no other frame needs them.

    A decoder gives frames in presentation order. Where stamps merely count the packets, as in AVI or in a raw stream
    that was put into a container, they come out shuffled, so they are sorted and assigned again.
    """
    codec, is_avi = stream.codec_context, container.format.name == "avi"
    trusted = not (numbered or is_avi or codec.has_b_frames)
    pending: list[int] = []
    first = latest = None
    for number, packet in enumerate(chain(packets, [None])):
        stamp = None if packet is None else number if numbered else packet.pts
        if packet is not None and stamp is not None:
            first = stamp if first is None else first
            trusted |= not is_avi and latest is not None and stamp < latest
            latest = stamp
            if not trusted and stamp >= first and not packet.is_discard:
                heapq.heappush(pending, stamp)
        if wanted is not None and codec.name == "h264":  # Other codecs' frames can be needed despite this mark.
            codec.skip_frame = "NONREF" if trusted and stamp not in wanted else "DEFAULT"
        for frame in codec.decode(packet):
            if not numbered and (frame.pts is None or first is None or frame.pts < first):
                continue
            if trusted or pending:
                yield frame.pts if trusted else heapq.heappop(pending), frame
