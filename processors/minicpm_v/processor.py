"""MiniCPM-V's processor, for every version."""

from collections.abc import Sequence
from functools import partial
from itertools import islice
from os import PathLike
from typing import Any

import numpy as np
from PIL import Image
from transformers import PreTrainedTokenizerBase

from ...configs.minicpm_v import NO_TIME, PLACEHOLDER, MiniCPMOConfig, MiniCPMVConfig, Release, find_release
from ...utils.checkpoint_files import read_json
from ...utils.errors import InputError
from ..core.family import FamilyProcessor
from ..core.marks import SPAN
from ..core.messages import Media, Message, Options
from ..core.options import BUDGET_OPTIONS, VIDEO_OPTIONS, most_tiles, options_for
from ..core.sequences import Item, Span
from ..core.template import Template, as_text
from ..media.sampling import Timeline
from ..media.video import count_frames, holds_frames
from .slicing import (
    INPUT_NAMES,
    MAX_FRAME_SLICES,
    SCALING,
    SETTINGS,
    Group,
    MiniCPMVImageProcessor,
    pad_to_longest_view,
)
from .video import check_temporal_ids, frames_for_groups, one_per_second, temporal_groups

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
_IMAGE_OPTIONS = ("max_slice_nums", "use_image_id", *SCALING)
_GROUP_OPTIONS = ("temporal_ids", "group_size", "max_group_size")


class MiniCPMVProcessor(FamilyProcessor):
    """Cuts images and frames into views, and writes each version's tags around their spans."""

    config_class = MiniCPMVConfig
    media_options = {
        "image": (*BUDGET_OPTIONS, *_IMAGE_OPTIONS),
        "video": (*_IMAGE_OPTIONS, *VIDEO_OPTIONS, *_GROUP_OPTIONS),
    }
    media_input_names = INPUT_NAMES
    preprocessor_options = _IMAGE_OPTIONS
    detail_options = ("max_slice_nums",)
    reserved_tokens = r"</?image_id>|</s>|<\|(end_of_text|eot_id)\|>"

    def __init__(
        self,
        image_processor: MiniCPMVImageProcessor,
        tokenizer: PreTrainedTokenizerBase,
        model_version: str,
        chat_template: str | None = None,
    ) -> None:
        self.model_version = find_release(model_version).name
        fallback = _TEMPLATE_2_0 if self.model_version == "2.0" else None
        super().__init__(image_processor, tokenizer, chat_template=chat_template or tokenizer.chat_template or fallback)

    @classmethod
    def get_processor_dict(
        cls, pretrained_model_name_or_path: str | PathLike[str], **kwargs: Any
    ) -> tuple[dict[str, Any], dict[str, Any]]:
        def pick(values: dict[str, Any]) -> dict[str, Any]:
            return {name: values[name] for name in SETTINGS if name in values}

        images = read_json(pretrained_model_name_or_path, "preprocessor_config.json", kwargs) | pick(kwargs)
        if (config := cls.read_config(pretrained_model_name_or_path, kwargs)) is not None:
            # 2.0 has no preprocessor file, and the `version` in 4.0's is wrong.
            fallback = pick(getattr(config, "slice_config", None) or {}) | pick(config.to_dict())
            images = fallback | images | {"image_feature_size": config.query_num}
        settings, unused = super().get_processor_dict(pretrained_model_name_or_path, **kwargs)
        return {"image_processor": MiniCPMVImageProcessor(**images)} | settings, unused

    @classmethod
    def read_settings(cls, config: MiniCPMVConfig) -> dict[str, Any]:
        return {"model_version": config.release.name}

    def to_dict(self) -> dict[str, Any]:
        return {name: value for name, value in super().to_dict().items() if name != "image_processor"}

    def save_pretrained(self, save_directory: str | PathLike[str], *args: Any, **kwargs: Any) -> list[str]:
        """Save the processor, with the image settings in the official `preprocessor_config.json`."""
        files = self.image_processor.save_pretrained(save_directory, *args, **kwargs)
        return files + super().save_pretrained(save_directory, *args, **kwargs)

    @property
    def _release(self) -> Release:
        return find_release(self.model_version)

    # Prompts.

    @property
    def markers(self) -> dict[str, str]:
        markers = {"image": IMAGE_MARKER, "video": VIDEO_MARKER}
        return {modality: markers[modality] for modality in self._release.modalities}

    @property
    def placeholders(self) -> tuple[str, ...]:
        return (PLACEHOLDER, "<image>", "</image>", "<slice>", "</slice>")

    def template_content(self, parts: list[str | Media]) -> str:
        return as_text(parts, self.markers)

    def template_defaults(self) -> Options:
        return {"enable_thinking": False}

    def show_prompt(self, messages: list[Message], template: Template) -> str:
        def spell(part: str | Media) -> str | Media:
            if not (isinstance(part, Media) and part.modality == "video" and holds_frames(part.source)):
                return part
            return _frame_markers(part.source)

        return template.render([message | {"content": list(map(spell, message["content"]))} for message in messages])

    def locate_media(self, prompt: str, media: list[Media]) -> list[str | Media]:
        videos = [item for item in media if item.modality == "video"]
        if len(videos) > prompt.count(VIDEO_MARKER) and IMAGE_MARKER in prompt:
            if len(videos) < len(media):
                raise InputError(
                    "images and frames have the same marker here, so their order is unknown. Write "
                    f"`{VIDEO_MARKER}` for each video, or let `apply_chat_template` tokenize the messages."
                )
            for video in filter(lambda item: holds_frames(item.source), videos):
                prompt = prompt.replace(_frame_markers(video.source), VIDEO_MARKER, 1)
        return super().locate_media(prompt, media)

    # Video.

    def options_per_sequence(self, options: Options, sequences: int) -> list[Options]:
        ids = options.get("temporal_ids")
        if ids is None or not _is_per_sequence(ids):
            return [options] * sequences
        if len(ids) != sequences:
            raise InputError(f"`temporal_ids` is given for {len(ids)} conversations, but there are {sequences}.")
        shared = {name: value for name, value in options.items() if name != "temporal_ids"}
        return [shared | {"temporal_ids": groups} if groups is not None and len(groups) else shared for groups in ids]

    def pick_frames(self, timeline: Timeline, options: Options) -> list[int]:
        if self._release.groups_frames:
            return frames_for_groups(timeline, options)
        return super().pick_frames(timeline, options) if "fps" in options else one_per_second(timeline)

    def _follows_recipe(self, media: Media, options: Options) -> bool:
        sampled_here = not holds_frames(media.source) and options.get("do_sample_frames", True)
        return media.modality == "video" and sampled_here and "num_frames" not in options

    def _group(self, media: list[Media], options: Options) -> list[list[Group]]:
        """For each of `media`, the groups that begin in it."""
        used = [name for name in _GROUP_OPTIONS if name in options or any(name in item.options for item in media)]
        if used and not self._release.groups_frames:
            raise InputError(f"`{used[0]}` is for MiniCPM-V 4.5, and this is {self.model_version}. Leave it out.")

        frames = [(owner, frame) for owner, item in enumerate(media) for frame in _frames(item)]
        if media and "temporal_ids" in options:
            ids = check_temporal_ids(options["temporal_ids"], len(frames))
        else:
            ids = [times for item in media for times in self._times(item, options)]

        groups: list[list[Group]] = [[] for _ in media]
        numbered = enumerate(frames)
        for times in ids:
            members = list(islice(numbered, len(times)))
            number, (owner, _) = members[0]
            groups[owner].append(Group(number, [frame for _, (_, frame) in members], times))
        return groups

    def _times(self, media: Media, options: Options) -> list[list[int]]:
        options = options_for(media, options)
        if "temporal_ids" in options:
            return check_temporal_ids(options["temporal_ids"], len(_frames(media)))
        if media.modality == "video" and self._release.groups_frames:
            return temporal_groups(media.loaded, options, self._follows_recipe(media, options))
        return [[NO_TIME]] * len(_frames(media))

    # Views.

    def count_tokens(self, media: Media, options: Options) -> int:
        if "temporal_ids" in options:  # These may join frames of several items.
            return 0
        if media.modality == "image":
            groups, (width, height) = 1, media.loaded.size
        else:
            groups, (height, width) = len(self._times(media, options)), media.loaded.frames.shape[1:3]
        columns, rows = self.image_processor.grid(width, height, self._max_slices(media.modality, options)) or (0, 0)
        return groups * (1 + columns * rows) * self.image_processor.image_feature_size

    def least_image_tokens(self, options: Options) -> int:
        return self.image_processor.image_feature_size

    def fit_image(self, size: tuple[int, int], options: Options, budget: float, enlarge: bool) -> Options:
        images = self.image_processor
        slices = most_tiles(size, images.scale_resolution, images.image_feature_size, budget, enlarge)
        return {} if slices >= self._max_slices("image", options) else {"max_slice_nums": slices}

    def _max_slices(self, modality: str, options: Options) -> int:
        max_slices = self.image_processor.max_slice_nums
        if modality == "video":
            per_frame = 1 if self._release.groups_frames else MAX_FRAME_SLICES
            # An export writes `image_tokens` into the image processor's setting, which must not change the frames.
            max_slices = per_frame if "image_tokens" in self.task.processor_kwargs else min(max_slices, per_frame)
        return options.get("max_slice_nums", max_slices)

    def expand(self, parts: list[str | Media], options: Options) -> list[str | Item]:
        groups = iter(self._group([part for part in parts if isinstance(part, Media)], options))
        expanded: list[Any] = []
        for part in parts:
            if isinstance(part, str):
                expanded.append(part)
            elif item_groups := next(groups):
                merged = self.item_options(part, options)
                settings = merged, [(group.number, group.times) for group in item_groups]
                expanded.append(part.prepare_once(settings, partial(self._item, part.modality, item_groups, merged)))
            else:  # It joined an earlier group, and its marker goes together with the line break before it.
                expanded[-1] = expanded[-1].strip()

        if self.model_version == "2.5":
            pad_to_longest_view([part.tensors for part in expanded if isinstance(part, Item)])
        return expanded

    def _item(self, modality: str, groups: list[Group], options: Options) -> Item:
        images = self.image_processor
        numbered = options.get("use_image_id", images.use_image_id and modality == "image")
        numbered = numbered and self._release.numbers_images
        tensors, grids = images.views(
            modality, groups, options | {"max_slice_nums": self._max_slices(modality, options)}
        )
        text = "\n".join(
            (f"<image_id>{group.number}</image_id>" if numbered else "") + self._tags(grid)
            for group, grid in zip(groups, grids, strict=True)
        )
        return Item(text, [Span(modality, PLACEHOLDER, images.image_feature_size)] * text.count(SPAN), tensors)

    def _tags(self, grid: tuple[int, int] | None) -> str:
        overview = f"<image>{SPAN}</image>"
        if grid is None:
            return overview
        columns, rows = grid
        if self._release.numbers_images:
            return overview + "\n".join([f"<slice>{SPAN}</slice>" * columns] * rows)
        return overview + "<slice>" + "\n".join([overview * columns] * rows) + "</slice>"


class MiniCPMOProcessor(MiniCPMVProcessor):
    """The same processor, under the name in MiniCPM-o's files."""

    config_class = MiniCPMOConfig


def _frames(media: Media) -> Sequence[np.ndarray | Image.Image]:
    return media.loaded.frames if media.modality == "video" else [media.loaded]


def _frame_markers(source: object) -> str:
    return "\n".join([IMAGE_MARKER] * count_frames(source))


def _is_per_sequence(ids: object) -> bool:
    """Whether `temporal_ids` is a list of groups for each conversation, and not one list of groups."""
    return isinstance(ids, list | tuple) and any(
        sequence is None or (isinstance(sequence, list | tuple) and any(np.ndim(group) for group in sequence))
        for sequence in ids
    )
