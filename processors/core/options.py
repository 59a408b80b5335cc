"""Merging and checking the options of a processor call, and applying the text options to a batch."""

import math
import sys
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, fields

from transformers import PreTrainedTokenizerBase

from ...utils.checkpoint_files import without_nones
from ...utils.errors import InputError, require_integer
from .messages import Media, Options
from .sequences import TokenSequence

VIDEO_OPTIONS = ("num_frames", "fps", "do_sample_frames")
AUDIO_FLAGS = ("use_audio_in_video", "load_audio_from_video")  # Qwen's name, and transformers'.
THINKING_OPTIONS = ("enable_thinking", "thinking_mode", "thinking")
PIXEL_OPTIONS = ("do_rescale", "rescale_factor", "do_normalize", "image_mean", "image_std")
BUDGET_OPTIONS = ("image_tokens", "enlarge_images")
# The models' own options for how many placeholders an image takes. `image_tokens` is their alternative.
TILING_OPTIONS: tuple[str, ...] = ("size", "min_pixels", "max_pixels", "max_soft_tokens", "max_slice_nums")
TILING_OPTIONS += ("do_image_splitting", "crop_to_patches", "min_patches", "max_patches")
TILING_OPTIONS += ("min_tiles", "max_tiles", "min_image_tokens", "max_image_tokens")
MEDIA_GROUPS = {"image": "images_kwargs", "video": "videos_kwargs"}
# Images and videos both take these, so one that is given in a group stays in it.
_SHARED_OPTIONS: tuple[str, ...] = (*PIXEL_OPTIONS, "size", "resample", "min_pixels", "max_pixels", "max_soft_tokens")
_SHARED_OPTIONS += ("use_image_id", "max_slice_nums", "scale_resolution", "slice_mode")


@dataclass
class TextOptions:
    """The tokenizer arguments that a processor takes, with the meaning that transformers gives them."""

    add_special_tokens: bool = True
    padding: bool | str | None = None  # None pads whenever tensors are asked for.
    padding_side: str | None = None
    pad_to_multiple_of: int | None = None
    truncation: bool | str = False
    max_length: int | None = None
    return_tensors: str | None = None
    return_attention_mask: bool = True
    return_mm_token_type_ids: bool = True

    def __post_init__(self) -> None:
        if self.padding not in (None, True, False, "longest", "max_length", "do_not_pad"):
            raise InputError(f"`padding` is {self.padding!r}. Use True, False, 'longest' or 'max_length'.")
        for name in ("max_length", "pad_to_multiple_of"):
            if getattr(self, name) is not None:
                require_integer(name, getattr(self, name))
        if self.padding == "max_length" and self.max_length is None:
            raise InputError("`padding='max_length'` needs `max_length`.")

    @property
    def truncates(self) -> bool:
        return self.truncation not in (False, "do_not_truncate")

    def truncate(self, sequence: TokenSequence, tokenizer: PreTrainedTokenizerBase) -> TokenSequence:
        limit = self.max_length or tokenizer.model_max_length
        if not self.truncates or len(sequence.ids) <= limit:
            return sequence
        start = len(sequence.ids) - limit if tokenizer.truncation_side == "left" else 0
        short = sequence.cut(start, start + limit)
        if len(short.items) < len(sequence.items):
            raise InputError(
                f"cutting the prompt from {len(sequence.ids)} to {limit} tokens would cut its media. "
                "Raise `max_length`, or use fewer or smaller images and frames."
            )
        return short

    def padded_length(self, sequences: Sequence[TokenSequence]) -> int:
        """The length to which `sequences` are padded, or 0 if they are not."""
        padding = self.return_tensors is not None if self.padding is None else self.padding
        if padding in (False, "do_not_pad"):
            return 0
        length = (padding == "max_length" and self.max_length) or max(len(sequence.ids) for sequence in sequences)
        return length + -length % (self.pad_to_multiple_of or 1)


TEXT_OPTIONS = tuple(field.name for field in fields(TextOptions))


def check_names(names: Iterable[str], known: Collection[str]) -> None:
    if unknown := sorted(set(names) - set(known), key=str):
        raise InputError(f"the option `{unknown[0]}` is unknown here. The options are: {', '.join(known) or 'none'}.")


def merge_options(defaults: Options, overrides: Options) -> Options:
    """`defaults` with `overrides`. An override such as `fps` also replaces its alternatives, such as `num_frames`."""
    defaults, overrides = flatten_options(defaults), flatten_options(overrides)
    if "image_tokens" in overrides:
        defaults = _without_tiling(defaults)
    elif tiling_names(overrides):
        defaults.pop("image_tokens", None)
    alternatives = (VIDEO_OPTIONS, AUDIO_FLAGS, THINKING_OPTIONS)
    replaced = {name for names in alternatives if overrides.keys() & set(names) for name in names}
    merged = {name: value for name, value in defaults.items() if name not in replaced} | overrides
    if merged.keys().isdisjoint(MEDIA_GROUPS.values()):
        return merged
    groups = {
        group: _shared_options(defaults, group) | _shared_options(overrides, group) for group in MEDIA_GROUPS.values()
    }
    return {name: value for name, value in merged.items() if name not in _SHARED_OPTIONS} | groups


def tiling_names(options: Options) -> list[str]:
    """The model's own options with which `options` set how an image is tiled."""
    return [name for name in TILING_OPTIONS if name in options or name in options.get("images_kwargs", {})]


def _without_tiling(options: Options) -> Options:
    """`options` without those that tile an image. One that videos also take stays in force for them."""
    groups = {group: _shared_options(options, group) for group in MEDIA_GROUPS.values()}
    groups["images_kwargs"] = {k: value for k, value in groups["images_kwargs"].items() if k not in TILING_OPTIONS}
    others = {name: options[name] for name in options if name not in (*TILING_OPTIONS, *_SHARED_OPTIONS, *groups)}
    return others | {group: values for group, values in groups.items() if values} if tiling_names(options) else options


def _shared_options(options: Options, group: str) -> Options:
    return {name: options[name] for name in _SHARED_OPTIONS if name in options} | options.get(group, {})


def options_for(media: Media, options: Options) -> Options:
    """The options for one item: those of the call, then those of its modality's group, then those of its part."""
    ungrouped = {name: value for name, value in options.items() if name not in MEDIA_GROUPS.values()}
    return merge_options(ungrouped | options.get(MEDIA_GROUPS.get(media.modality, ""), {}), media.options)


def most_tiles(size: tuple[int, int], side: int, tokens: int, budget: float, enlarge: bool) -> int:
    """How many tiles, each of `side` pixels and `tokens` placeholders, an image may take beside its overview.

    One tile is its own overview. Without `enlarge`, they are no more than cover an image of `size`.
    """
    covering = math.inf if enlarge else math.prod(math.ceil(length / side) for length in size)
    return max(1, int(min(budget / tokens - 1, covering, sys.maxsize)))


def pixel_options(options: Options) -> Options:
    """Those of `options` that go to the image or video processor as they are."""
    if not options.get("do_rescale", True):
        raise InputError("`do_rescale` is False, but pixels from 0 to 1 are recognised without it. Leave it out.")
    return {name: options[name] for name in PIXEL_OPTIONS if name in options}


def flatten_options(kwargs: Options) -> Options:
    """The options that are set in `kwargs`, which may be nested in groups as in transformers."""
    options = without_nones(kwargs)
    for group in ("processor_kwargs", "text_kwargs", "audio_kwargs", *MEDIA_GROUPS.values(), "common_kwargs"):
        if not isinstance(nested := options.pop(group, {}), Mapping):
            raise InputError(f"`{group}` is a {type(nested).__name__}. Pass a dict of options.")
        for name, value in without_nones(nested).items():
            is_shared = group in MEDIA_GROUPS.values() and name in _SHARED_OPTIONS
            if name in options and group != "common_kwargs" and (is_shared or repr(options[name]) != repr(value)):
                raise InputError(f"`{name}` is given twice, in `{group}` and outside it. Keep one.")
            (options.setdefault(group, {}) if is_shared else options).setdefault(name, value)
    return options


def split_options(kwargs: Options, media_names: Collection[str]) -> tuple[TextOptions, Options]:
    """The text options and the media options among `kwargs`."""
    options = flatten_options(kwargs)
    pixel_options(options)  # This refuses a wrong one also in a call without pixels.
    for group in options.keys() & MEDIA_GROUPS.values():
        check_names(options[group], media_names)
    check_names(options.keys() - MEDIA_GROUPS.values(), (*TEXT_OPTIONS, *media_names))
    text = TextOptions(**{name: options.pop(name) for name in TEXT_OPTIONS if name in options})
    return text, options
