"""MiniCPM-V's image and video processors. They cut an image into views: an overview, and slices on a grid."""

import math
from collections.abc import Sequence
from itertools import count
from typing import Any, NamedTuple, TypedDict

import numpy as np
import torch
from PIL import Image
from transformers import BatchFeature, ImageProcessingMixin

from ...configs.minicpm_v import NO_TIME, View
from ...utils.errors import InputError, require_integer
from ..core.messages import Options
from ..core.options import check_names, pixel_options
from ..core.pairing import flatten_media
from ..media.image import load_image
from ..media.video import read_video
from .video import one_per_second

SCALING = ("do_rescale", "rescale_factor", "do_normalize")
INPUT_NAMES: dict[str, tuple[str, ...]] = {
    "image": ("pixel_values", "image_views", "image_num_views"),
    "video": ("pixel_values_videos", "video_views", "video_num_views"),
}
MAX_FRAME_SLICES = 2

Grid = tuple[int, int] | None  # The columns and rows of an image's slices, if it has any.


class MiniCPMVImageProcessorKwargs(TypedDict, total=False):
    max_slice_nums: int
    scale_resolution: int
    patch_size: int
    slice_mode: bool
    use_image_id: bool
    norm_mean: Sequence[float]
    norm_std: Sequence[float]
    do_rescale: bool
    rescale_factor: float
    do_normalize: bool


SETTINGS = tuple(MiniCPMVImageProcessorKwargs.__annotations__)


class Group(NamedTuple):
    """Frames that are resampled together. An image is a group of one."""

    number: int  # Of its first frame, among all images and frames of the conversation.
    frames: list[np.ndarray | Image.Image]
    times: list[int]


class MiniCPMVImageProcessor(ImageProcessingMixin):
    """Turns images into the inputs of `get_image_features`, with the settings of `preprocessor_config.json`."""

    model_input_names = list(INPUT_NAMES["image"])
    valid_kwargs = MiniCPMVImageProcessorKwargs
    # The checkpoints' files do not have these settings.
    do_rescale, rescale_factor, do_normalize = True, 1 / 255, True

    def __init__(
        self,
        image_feature_size: int = 64,
        max_slice_nums: int = 9,
        scale_resolution: int = 448,
        patch_size: int = 14,
        slice_mode: bool = True,
        use_image_id: bool = True,
        norm_mean: Sequence[float] = (0.5, 0.5, 0.5),
        norm_std: Sequence[float] = (0.5, 0.5, 0.5),
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.image_feature_size = image_feature_size
        self.max_slice_nums, self.scale_resolution, self.patch_size = max_slice_nums, scale_resolution, patch_size
        self.slice_mode, self.use_image_id = slice_mode, use_image_id
        self.norm_mean, self.norm_std = list(norm_mean), list(norm_std)

    def __call__(self, images: object, return_tensors: str | None = None, **options: Any) -> BatchFeature:
        """The views of an image, a list of images or one list per prompt."""
        items = [[Group(0, [load_image(image)], [NO_TIME])] for image in flatten_media("image", images)]
        return self._batch("image", items, options, return_tensors)

    def preprocess(self, *args: Any, **kwargs: Any) -> BatchFeature:
        return self(*args, **kwargs)

    def _batch(self, modality: str, items: list[list[Group]], options: Options, kind: str | None) -> BatchFeature:
        check_names(options, ("max_slice_nums", *SCALING))
        tensors = [self.views(modality, groups, options)[0] for groups in items]
        if modality == "image" and getattr(self, "version", None) == 2.5:
            pad_to_longest_view(tensors)
        return BatchFeature({name: torch.cat([item[name] for item in tensors]) for name in INPUT_NAMES[modality]}, kind)

    def views(
        self, modality: str, groups: Sequence[Group], options: Options
    ) -> tuple[dict[str, torch.Tensor], list[Grid]]:
        """The model inputs for one image or video, and the grid of each of its `groups`."""
        max_slices, spans = options.get("max_slice_nums", self.max_slice_nums), count()
        grids, views, pixels = [], [], []
        for group in groups:
            frames = (Image.fromarray(np.asarray(frame)) for frame in group.frames)
            sliced, frame_grids = zip(*(self.slice(frame, max_slices) for frame in frames), strict=True)
            if len(set(frame_grids)) > 1:
                raise InputError("the frames of one group are sliced differently. Give them one size.")
            grids.append(frame_grids[0])
            for same_view, span in zip(zip(*sliced, strict=True), spans, strict=False):
                for view, time in zip(same_view, group.times, strict=True):
                    patches = self.patches(view, **pixel_options(options))
                    rows, columns, _ = patches.shape
                    pixels.append(patches.flatten(0, 1))
                    views.append(View(rows, columns, span, time, rows * columns))
        tensors = torch.cat(pixels), torch.tensor(views), torch.tensor([len(views)])
        return dict(zip(INPUT_NAMES[modality], tensors, strict=True)), grids

    def grid(self, width: int, height: int, max_slices: int) -> Grid:
        require_integer("max_slice_nums", max_slices)
        ideal = min(math.ceil(width * height / self.scale_resolution**2), max_slices)
        if ideal <= 1 or not self.slice_mode:
            return None
        counts = [count for count in (ideal - 1, ideal, ideal + 1) if 2 <= count <= max_slices]
        grids = [(columns, n // columns) for n in counts for columns in range(1, n + 1) if n % columns == 0]
        return min(grids, key=lambda grid: abs(math.log(width / height) - math.log(grid[0] / grid[1])))

    def fit(self, width: float, height: float) -> tuple[int, int]:
        """The size of about `scale_resolution` squared pixels, in whole patches, that keeps the shape."""
        ratio = width / height
        new_height = int(self.scale_resolution / math.sqrt(ratio))
        return _snap(int(new_height * ratio), self.patch_size), _snap(new_height, self.patch_size)

    def slice(self, image: Image.Image, max_slices: int) -> tuple[list[Image.Image], Grid]:
        """The overview and then the slices row by row, with their `grid`. The rounding is the authors'."""
        grid = self.grid(*image.size, max_slices)
        if not self.slice_mode and min(image.size) < self.patch_size:
            raise InputError(f"an image of {image.size} is less than one patch. Enlarge it, or turn `slice_mode` on.")
        # Pillow's filter is part of the format: torchvision's bicubic gives other pixels.
        overview = image.resize(self.fit(*image.size), Image.Resampling.BICUBIC) if self.slice_mode else image
        if grid is None:
            return [overview], None
        columns, rows = grid
        width, height = self.fit(_snap(image.width, columns) / columns, _snap(image.height, rows) / rows)
        canvas = image.resize((columns * width, rows * height), Image.Resampling.BICUBIC)
        corners = [(column * width, row * height) for row in range(rows) for column in range(columns)]
        return [overview, *(canvas.crop((left, top, left + width, top + height)) for left, top in corners)], grid

    def patches(self, view: Image.Image, **scaling: float) -> torch.Tensor:
        """Normalised patches, (rows, columns, 3 * patch_size ** 2)."""
        do_rescale, factor, do_normalize = (scaling.get(name, getattr(self, name)) for name in SCALING)
        pixels = torch.from_numpy(np.array(view)) / (1 / factor if do_rescale else 1)
        if do_normalize:
            pixels = (pixels - torch.tensor(self.norm_mean)) / torch.tensor(self.norm_std)
        return pixels.unfold(0, self.patch_size, self.patch_size).unfold(1, self.patch_size, self.patch_size).flatten(2)


class MiniCPMVVideoProcessor(MiniCPMVImageProcessor):
    """Turns videos into the inputs of `get_video_features`. Only the processor makes 4.5's groups and temporal ids."""

    model_input_names = list(INPUT_NAMES["video"])

    def __call__(self, videos: object, return_tensors: str | None = None, **options: Any) -> BatchFeature:  # type: ignore[override]
        """The views of a video or a list of videos. Without `num_frames` or `fps`, a file gives a frame a second."""
        num_frames, fps = options.pop("num_frames", None), options.pop("fps", None)
        sampler = one_per_second if options.pop("do_sample_frames", True) and fps is None else None
        clips = (read_video(video, num_frames, fps, sampler) for video in flatten_media("video", videos))
        items = [[Group(0, [frame], [NO_TIME]) for frame in clip.frames] for clip in clips]
        options.setdefault("max_slice_nums", min(self.max_slice_nums, MAX_FRAME_SLICES))
        return self._batch("video", items, options, return_tensors)

    def to_dict(self) -> dict[str, Any]:
        """Both classes are saved in the same file."""
        return super().to_dict() | {"image_processor_type": MiniCPMVImageProcessor.__name__}


def pad_to_longest_view(items: Sequence[dict[str, torch.Tensor]]) -> None:
    """Give the views of `items` one padded length. The tower of MiniCPM-V 2.5 sees that padding."""
    column = View._fields.index("padded_length")
    longest = max((int(tensors["image_views"][:, column].max()) for tensors in items), default=0)
    for tensors in items:
        tensors["image_views"] = tensors["image_views"].index_fill(1, torch.tensor(column), longest)


def _snap(length: float, unit: int) -> int:
    return max(unit, unit * round(length / unit))
