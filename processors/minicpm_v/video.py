"""The authors' recipes for sampling a video, and MiniCPM-V 4.5's groups of frames with their temporal ids."""

import math
from collections.abc import Iterable

import numpy as np

from ...configs.minicpm_v import NO_TIME
from ...utils.errors import InputError, require_integer
from ..core.messages import Options
from ..media.sampling import Timeline, spread
from ..media.video import Video

MAX_FRAMES = 64  # In 2.6 and 4.0.
MAX_GROUPS = 180  # In 4.5, as are the values below.
DEFAULT_FPS = 3
DEFAULT_MAX_GROUP_SIZE = 3
LARGEST_GROUP = 6
TIME_STEP = 0.1


def one_per_second(timeline: Timeline) -> list[int]:
    """The frames for 2.6 and 4.0."""
    positions = list(range(0, len(timeline), max(1, round(timeline.rate))))
    if len(positions) > MAX_FRAMES:
        positions = [positions[index] for index in spread(len(positions), MAX_FRAMES)]
    return timeline.at_even_pace(positions)


def frames_for_groups(timeline: Timeline, options: Options) -> list[int]:
    """The frames for 4.5: `fps` a second, for as long as they fit into the groups."""
    fps, duration = options.get("fps", DEFAULT_FPS), timeline.duration
    if fps * int(duration) <= MAX_GROUPS:
        count = round(min(fps, max(1, round(timeline.rate))) * min(MAX_GROUPS, duration))
    else:
        count = min(round(duration * fps), MAX_GROUPS * _group_option(options, "max_group_size"))
    return timeline.at_even_pace(spread(len(timeline), max(1, count)))


def temporal_groups(video: Video, options: Options, by_recipe: bool) -> list[list[int]]:
    """4.5's temporal ids for the frames of `video`, in groups. `by_recipe` says that `frames_for_groups` chose them."""
    count = len(video.frames)
    if video.times is None or video.duration is None:
        if "group_size" in options:
            raise InputError("`group_size` needs the frames' times. Pass a video file, or give `temporal_ids`.")
        return [[NO_TIME]] * count

    wanted = count
    if by_recipe:
        fps = options.get("fps", DEFAULT_FPS)
        wanted = 1 if fps * int(video.duration) <= MAX_GROUPS else video.duration * fps
    size = min(math.ceil(wanted / MAX_GROUPS), _group_option(options, "max_group_size"))
    if "group_size" in options:
        size = _group_option(options, "group_size")

    # The nearest step of `np.arange(0, duration, TIME_STEP)`, without making them all.
    near = (np.floor(video.times / TIME_STEP)[:, None] + (0, 1)).clip(0, math.ceil(video.duration / TIME_STEP) - 1)
    steps = near[np.arange(count), np.abs(near * TIME_STEP - video.times[:, None]).argmin(1)] * TIME_STEP
    # Truncating the quotient makes some ids one too low (4.3 s gives 42). The authors' recipe does the same.
    ids = [int(step / TIME_STEP) for step in steps]
    return [ids[start : start + size] for start in range(0, count, size)]


def check_temporal_ids(groups: Iterable[Iterable[int]], frames: int) -> list[list[int]]:
    """A caller's `temporal_ids` as lists of ints, if they fit `frames` frames."""
    try:
        lists = [list(group) for group in groups]
    except TypeError:
        raise InputError("`temporal_ids` must be a list of groups of integers, such as [[0, 3], [6]].") from None
    for time in (time for group in lists for time in group):
        require_integer("temporal_ids", time, least=NO_TIME)
    if not all(lists) or sum(map(len, lists)) != frames:
        raise InputError(
            f"`temporal_ids` has groups of {list(map(len, lists))} ids for {frames} frames and images. "
            "Give one id for each, and no empty group."
        )
    return [list(map(int, group)) for group in lists]


def _group_option(options: Options, name: str) -> int:
    value = options.get(name, DEFAULT_MAX_GROUP_SIZE)
    require_integer(name, value)
    if value > LARGEST_GROUP:
        raise InputError(f"`{name}` is {value}, but the model takes groups of 1 to {LARGEST_GROUP} frames.")
    return value
