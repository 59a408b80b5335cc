"""MiniCPM-V's processor, for every version."""

from collections.abc import Sequence
from itertools import islice
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image

from ..configs.errors import InputError, require_integer
from ..configs.minicpm_v import NO_TIME, PLACEHOLDER, MiniCPMOConfig, MiniCPMVConfig, Release, View, find_release
from .base import MultimodalProcessor
from .marks import SPAN
from .media.sampling import Timeline, check_sampling
from .media.video import Video, holds_frames, read_video
from .messages import Media, Message
from .minicpm_v_slicing import Slicer
from .minicpm_v_video import check_temporal_ids, frames_for_groups, one_per_second, temporal_groups
from .options import VIDEO_OPTIONS, item_options
from .rows import Item, Span
from .template import Template

IMAGE_MARKER = "(<image>./</image>)"
VIDEO_MARKER = "(<video>./</video>)"  # A whole video. The authors write one image marker per frame.

# 2.0 ships no template.
_TEMPLATE_2_0 = (
    "{% for message in messages %}"
    "{% if message.role not in ('user', 'assistant') %}"
    "{{ raise_exception('MiniCPM-V 2.0 has no ' + message.role + ' role; put that text into a user message') }}"
    "{% endif %}"
    "{{ ('<用户>' if message.role == 'user' else '<AI>') + message.content }}"
    "{% endfor %}"
    "{% if add_generation_prompt %}<AI>{% endif %}"
)
_SETTINGS = ("max_slice_nums", "scale_resolution", "patch_size", "slice_mode", "use_image_id", "norm_mean", "norm_std")
_PICTURE_OPTIONS = ("max_slice_nums", "use_image_id")
_GROUP_OPTIONS = ("temporal_ids", "group_size", "max_group_size")


class Group(NamedTuple):
    """Frames that are resampled together. A picture is a group of one."""

    number: int  # Of its first frame, among all pictures and frames of the conversation.
    frames: list[np.ndarray]
    times: list[int]


class MiniCPMVProcessor(MultimodalProcessor):
    """Cuts pictures and frames into views, and writes each version's tags around their spans."""

    _config_class = MiniCPMVConfig
    _media_options = {"image": _PICTURE_OPTIONS, "video": (*_PICTURE_OPTIONS, *VIDEO_OPTIONS, *_GROUP_OPTIONS)}

    def __init__(
        self,
        tokenizer: Any,
        model_version: str,
        image_feature_size: int = 64,
        max_slice_nums: int = 9,
        scale_resolution: int = 448,
        patch_size: int = 14,
        slice_mode: bool = True,
        use_image_id: bool = True,
        norm_mean: Sequence[float] = (0.5, 0.5, 0.5),
        norm_std: Sequence[float] = (0.5, 0.5, 0.5),
        chat_template: str | None = None,
    ) -> None:
        self.model_version = find_release(model_version).name
        self.image_feature_size = image_feature_size
        self.max_slice_nums, self.scale_resolution, self.patch_size = max_slice_nums, scale_resolution, patch_size
        self.slice_mode, self.use_image_id = slice_mode, use_image_id
        self.norm_mean, self.norm_std = list(norm_mean), list(norm_std)
        fallback = _TEMPLATE_2_0 if self.model_version == "2.0" else None
        super().__init__(tokenizer, chat_template=chat_template or tokenizer.chat_template or fallback)

    @classmethod
    def _settings(cls, config: MiniCPMVConfig, preprocessor: dict[str, Any]) -> dict[str, Any]:
        # 2.0 has no preprocessor file, and the `version` in 4.0's is wrong.
        found = (getattr(config, "slice_config", None) or {}) | config.to_dict() | preprocessor
        settings = {name: found[name] for name in _SETTINGS if name in found}
        return settings | {"model_version": config.release.name, "image_feature_size": config.query_num}

    @property
    def _release(self) -> Release:
        return find_release(self.model_version)

    # Prompts.

    @property
    def _markers(self) -> dict[str, str]:
        markers = {"image": IMAGE_MARKER, "video": VIDEO_MARKER}
        return {modality: markers[modality] for modality in self._release.modalities}

    def _template_content(self, parts: list[str | Media]) -> str:
        return "\n".join(self._markers[part.modality] if isinstance(part, Media) else part for part in parts)

    def _template_defaults(self) -> dict[str, Any]:
        return {"enable_thinking": False}

    def _show(self, messages: list[Message], template: Template) -> str:
        def spell(part: str | Media) -> str | Media:
            if not (isinstance(part, Media) and part.modality == "video" and holds_frames(part.source)):
                return part
            return _frame_markers(part.source)

        return template.render([message | {"content": list(map(spell, message["content"]))} for message in messages])

    def _locate(self, prompt: str, media: list[Media]) -> list[str | Media]:
        videos = [item for item in media if item.modality == "video"]
        if len(videos) > prompt.count(VIDEO_MARKER) and IMAGE_MARKER in prompt:
            if len(videos) < len(media):
                raise InputError(
                    "pictures and frames have the same marker here, so their order is unknown. Write "
                    f"`{VIDEO_MARKER}` for each video, or let `apply_chat_template` tokenize the messages."
                )
            for video in filter(lambda item: holds_frames(item.source), videos):
                prompt = prompt.replace(_frame_markers(video.source), VIDEO_MARKER, 1)
        return super()._locate(prompt, media)

    # Video.

    def _options_per_row(self, options: dict[str, Any], rows: int) -> list[dict[str, Any]]:
        ids = options.get("temporal_ids")
        if ids is None or not _is_per_row(ids):
            return [options] * rows
        if len(ids) != rows:
            raise InputError(f"`temporal_ids` is given for {len(ids)} conversations, but there are {rows}.")
        rest = {name: value for name, value in options.items() if name != "temporal_ids"}
        return [rest | {"temporal_ids": row} if row is not None and len(row) else rest for row in ids]

    def _pick_frames(self, timeline: Timeline, options: dict[str, Any]) -> list[int]:
        return frames_for_groups(timeline, options) if self._release.groups_frames else one_per_second(timeline)

    def _follows_recipe(self, media: Media, options: dict[str, Any]) -> bool:
        sampled_here = not holds_frames(media.source) and options.get("do_sample_frames", True)
        return media.modality == "video" and sampled_here and "num_frames" not in options

    def _load(self, media: Media, options: dict[str, Any]) -> Any:
        if not (self._release.groups_frames and self._follows_recipe(media, options)):
            return super()._load(media, options)
        check_sampling(None, options.get("fps"))  # Here `fps` is an argument of the recipe.
        return read_video(media.source, None, None, lambda timeline: self._pick_frames(timeline, options))

    def _group(self, media: list[Media], options: dict[str, Any]) -> list[list[Group]]:
        """For each of `media`, the groups that begin in it."""
        asked = [name for name in _GROUP_OPTIONS if name in options or any(name in item.options for item in media)]
        if asked and not self._release.groups_frames:
            raise InputError(
                f"`{asked[0]}` is an option of MiniCPM-V 4.5, and this is {self.model_version}. Leave it out."
            )

        clips = [item.loaded if item.modality == "video" else Video(np.asarray(item.loaded)[None]) for item in media]
        frames = [(owner, frame) for owner, clip in enumerate(clips) for frame in clip.frames]
        if media and "temporal_ids" in options:
            ids = check_temporal_ids(options["temporal_ids"], len(frames))
        else:
            ids = [times for item, clip in zip(media, clips, strict=True) for times in self._times(item, clip, options)]

        groups: list[list[Group]] = [[] for _ in media]
        numbered = enumerate(frames)
        for times in ids:
            members = list(islice(numbered, len(times)))
            number, (owner, _) = members[0]
            groups[owner].append(Group(number, [frame for _, (_, frame) in members], times))
        return groups

    def _times(self, media: Media, clip: Video, options: dict[str, Any]) -> list[list[int]]:
        options = item_options(options, media.options)
        if "temporal_ids" in options:
            return check_temporal_ids(options["temporal_ids"], len(clip.frames))
        if media.modality == "video" and self._release.groups_frames:
            return temporal_groups(clip, options, self._follows_recipe(media, options))
        return [[NO_TIME]] * len(clip.frames)

    # Views.

    def _expand(self, parts: list[str | Media], options: dict[str, Any]) -> list[str | Item]:
        groups = iter(self._group([part for part in parts if isinstance(part, Media)], options))
        expanded: list[Any] = []
        for part in parts:
            if isinstance(part, str):
                expanded.append(part)
            elif own := next(groups):
                expanded.append(self._item(part.modality, own, item_options(options, part.options)))
            else:  # It joined an earlier group, and its marker goes together with the line break before it.
                expanded[-1] = expanded[-1].strip()

        if self.model_version == "2.5":  # Its tower sees the padding, up to the conversation's longest view.
            tables = [part.tensors["image_views"] for part in expanded if isinstance(part, Item)]
            column = View._fields.index("padded_length")
            for table in tables:
                table[:, column] = max(int(other[:, column].max()) for other in tables)
        return expanded

    def _item(self, modality: str, groups: list[Group], options: dict[str, Any]) -> Item:
        max_slices, numbered = self.max_slice_nums, self.use_image_id
        if modality == "video":
            max_slices, numbered = min(max_slices, 1 if self._release.groups_frames else 2), False
        slicer = Slicer(self.scale_resolution, self.patch_size, options.get("max_slice_nums", max_slices))
        require_integer("max_slice_nums", slicer.max_slices)
        numbered = options.get("use_image_id", numbered) and self._release.numbers_images

        texts, views, pixels, spans = [], [], [], 0
        for group in groups:
            images = [Image.fromarray(frame) for frame in group.frames]
            grids = {slicer.grid(*image.size) if self.slice_mode else None for image in images}
            if len(grids) > 1:
                raise InputError("the frames of one group are sliced differently. Give them one size.")
            texts.append((f"<image_id>{group.number}</image_id>" if numbered else "") + self._tags(grids.pop()))
            for same_view in zip(
                *(slicer.views(image) if self.slice_mode else [image] for image in images), strict=True
            ):
                for view, time in zip(same_view, group.times, strict=True):
                    pixels.append(self._patches(view))
                    rows, columns = view.height // self.patch_size, view.width // self.patch_size
                    views.append(View(rows, columns, spans, time, rows * columns))
                spans += 1

        tensors = {
            "pixel_values" if modality == "image" else "pixel_values_videos": torch.cat(pixels),
            f"{modality}_views": torch.tensor(views),
            f"{modality}_num_views": torch.tensor([len(views)]),
        }
        return Item(modality, "\n".join(texts), [Span(modality, PLACEHOLDER, self.image_feature_size)] * spans, tensors)

    def _tags(self, grid: tuple[int, int] | None) -> str:
        overview = f"<image>{SPAN}</image>"
        if grid is None:
            return overview
        columns, rows = grid
        if self._release.numbers_images:
            return overview + "\n".join([f"<slice>{SPAN}</slice>" * columns] * rows)
        return overview + "<slice>" + "\n".join([overview * columns] * rows) + "</slice>"

    def _patches(self, view: Image.Image) -> torch.Tensor:
        """Normalised patches in reading order, (patches, 3 * patch_size ** 2)."""
        size = self.patch_size
        if min(view.size) < size:
            raise InputError(
                f"a picture of {view.size} is smaller than one patch. Enlarge it, or turn `slice_mode` on."
            )
        pixels = (torch.from_numpy(np.array(view)) / 255 - torch.tensor(self.norm_mean)) / torch.tensor(self.norm_std)
        return pixels.unfold(0, size, size).unfold(1, size, size).reshape(-1, 3 * size * size)


class MiniCPMOProcessor(MiniCPMVProcessor):
    """The same processor, under the name in MiniCPM-o's files."""

    _config_class = MiniCPMOConfig


def _frame_markers(source: Any) -> str:
    return "\n".join([IMAGE_MARKER] * len(source.frames if isinstance(source, Video) else source))


def _is_per_row(ids: Any) -> bool:
    """Whether `temporal_ids` is a list of groups for each conversation, and not one list of groups."""
    return isinstance(ids, list | tuple) and any(
        row is None or (isinstance(row, list | tuple) and any(np.ndim(group) for group in row)) for row in ids
    )
