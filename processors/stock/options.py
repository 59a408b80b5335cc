"""Which options a stock processor takes, and a copy of it that has them as its defaults."""

import copy
import inspect
import re
from collections.abc import Mapping
from typing import Any

from huggingface_hub.dataclasses import validate_typed_dict
from transformers import ProcessorMixin
from transformers.processing_utils import ImagesKwargs, VideosKwargs

from ...utils.errors import InputError
from ..core.messages import Options
from ..core.options import MEDIA_GROUPS, PIXEL_OPTIONS

Settings = dict[str, Options]  # For each modality, the attributes of its preprocessor that are replaced.

PREPROCESSORS = {"image": "image_processor", "video": "video_processor"}
# Every preprocessor accepts these, whether or not it reads them.
_COMMON = {*ImagesKwargs.__annotations__, *VideosKwargs.__annotations__}
# These describe the model's encoder. With another value, the processor's output would no longer fit it.
_GEOMETRY = re.compile(r"(\w+_)?(patch|merge|kernel|tile)_size|downsample_\w+|max_image_size|image_grid_pinpoints")
_RATES = ("num_frames", "fps")


def option_names(stock: ProcessorMixin, modality: str) -> tuple[str, ...]:
    """The options that have an effect on `modality`, and that the model can follow."""
    if (preprocessor := getattr(stock, PREPROCESSORS[modality], None)) is None:
        return ()
    declared = preprocessor.valid_kwargs.__annotations__.keys() - _COMMON
    names = sorted(name for name in declared if not _GEOMETRY.fullmatch(name) and not name.startswith("return_"))
    size, crop_size = (getattr(preprocessor, name, None) for name in ("size", "crop_size"))
    if size and not size.get("height") and not crop_size:  # Otherwise the encoder takes only this one size.
        names.append("size")
    if modality == "video":
        sampling = inspect.signature(preprocessor.sample_frames).parameters
        names += [*(name for name in _RATES if name in sampling), "do_sample_frames"]
    return *names, "resample", *PIXEL_OPTIONS


def settings_of(stock: ProcessorMixin, modality: str, options: Options) -> Options:
    """The attributes of the preprocessor for `modality` that `options`, which are all among its names, replace."""
    if not options:
        return {}
    preprocessor = getattr(stock, PREPROCESSORS[modality])
    validate_typed_dict(preprocessor.valid_kwargs, options)
    if options.keys().isdisjoint(_RATES):
        return options
    # A rate replaces a default number of frames, and the reverse. A preprocessor that has both also reads both.
    has_both = all(getattr(preprocessor, name, None) is not None for name in _RATES)
    return {"do_sample_frames": True} | ({} if has_both else dict.fromkeys(_RATES)) | options


def configure(stock: ProcessorMixin, settings: Mapping[str, Options]) -> ProcessorMixin:
    """A copy of `stock` with `settings`, in the places from which it also reads them after saving and loading."""
    configured = copy.copy(stock)
    for modality, changes in settings.items():
        if not changes:
            continue
        preprocessor = getattr(stock, PREPROCESSORS[modality])
        changed = type(preprocessor).from_dict(preprocessor.to_dict() | changes)
        setattr(configured, PREPROCESSORS[modality], changed)
        for name, value in changes.items():
            if isinstance(value, int | float) and changed.to_dict().get(name, value) != value:
                raise InputError(f"another setting of this checkpoint overrides `{name}`. Leave it out.")
        for name in changes.keys() & stock.valid_processor_kwargs.__annotations__.keys():
            setattr(configured, name, changes[name])
        # The defaults of the processor's class outrank the preprocessor's, and the tokenizer's settings outrank those.
        if overruled := {name: changes[name] for name in changes.keys() & _class_defaults(stock, modality).keys()}:
            configured.tokenizer = copy.copy(configured.tokenizer)
            configured.tokenizer.init_kwargs = configured.tokenizer.init_kwargs | overruled
    return configured


def replaced_settings(stock: ProcessorMixin, configured: ProcessorMixin) -> Settings:
    """The settings with which `configure` turns `configured` back into `stock`."""
    replaced = {}
    for modality in (modality for modality, name in PREPROCESSORS.items() if getattr(stock, name, None)):
        before, after = _in_effect(stock, modality), _in_effect(configured, modality)
        if changes := {name: before.get(name) for name in after | before if before.get(name) != after.get(name)}:
            replaced[modality] = changes
    return replaced


def _class_defaults(stock: ProcessorMixin, modality: str) -> dict[str, Any]:
    group = MEDIA_GROUPS[modality]
    return getattr(stock, group, {}) | getattr(stock.valid_processor_kwargs, "_defaults", {}).get(group, {})


def _in_effect(stock: ProcessorMixin, modality: str) -> Options:
    saved, defaults = getattr(stock, PREPROCESSORS[modality]).to_dict(), _class_defaults(stock, modality)
    return saved | {name: stock.tokenizer.init_kwargs.get(name, value) for name, value in defaults.items()}
