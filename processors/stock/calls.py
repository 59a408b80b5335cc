"""Calling a stock processor with media that polyvlm has read."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from copy import copy
from typing import Any, NamedTuple

from transformers import ProcessorMixin

from ...utils.checkpoint_files import without_nones
from ...utils.errors import InputError
from ..core.messages import Options
from ..core.text import TOKENIZER_LOCK
from .options import PREPROCESSORS, Settings, configure


class Source(NamedTuple):
    """An image, a `Clip` or audio samples, and the settings of the preprocessor for it."""

    modality: str
    loaded: Any
    settings: Options


def audio_preprocessor(stock: ProcessorMixin) -> Any:
    """transformers has two names for it. It is None for a processor that takes no audio."""
    return getattr(stock, "audio_processor", None) or getattr(stock, "feature_extractor", None)


def has_preprocessor(stock: ProcessorMixin, modality: str) -> bool:
    return bool(audio_preprocessor(stock) if modality == "audio" else getattr(stock, PREPROCESSORS[modality], None))


@contextmanager
def refusals_of(stock: ProcessorMixin) -> Iterator[None]:
    """Report an error of `stock` as bad input, for which it and its validators raise errors of many kinds."""
    try:
        yield
    except (InputError, MemoryError):
        raise
    except Exception as error:
        cause = " ".join(str(error).split()).rstrip(".") or type(error).__name__
        raise InputError(f"transformers' {type(stock).__name__} refuses this ({cause}). Correct that.") from error


def call(
    stock: ProcessorMixin, prompts: Sequence[str], sources: Sequence[Sequence[Source]], add_special_tokens: bool = True
) -> dict[str, Any]:
    """The output of `stock` for rendered `prompts`, each with its `sources`, as its `apply_chat_template` gets it."""
    loaded = {
        modality: [[source.loaded for source in row if source.modality == modality] for row in sources]
        for modality in ("image", "video", "audio")
    }
    text_kwargs = {"padding": len(prompts) > 1, "truncation": False, "verbose": False}
    start = stock.tokenizer.bos_token
    if not add_special_tokens or (start and prompts[0].startswith(start)):
        text_kwargs["add_special_tokens"] = False
    arguments: Options = {"text": list(prompts), "text_kwargs": text_kwargs, "return_tensors": "pt"}
    if any(loaded["image"]):
        arguments["images"] = loaded["image"]
    if clips := [clip for row in loaded["video"] for clip in row]:
        arguments["videos"] = [[clip.frames for clip in row] for row in loaded["video"]]
        arguments["videos_kwargs"] = {
            "do_sample_frames": False,
            "input_data_format": "channels_last",
            "video_metadata": [copy(clip.metadata) for clip in clips],
        }
        if "return_metadata" not in getattr(stock, "videos_kwargs", {}):
            arguments["videos_kwargs"]["return_metadata"] = True  # Without it, some cannot write the frames' times.
    if audio := [samples for row in loaded["audio"] for samples in row]:
        arguments |= {"audio": audio, "audio_kwargs": {"sampling_rate": audio_preprocessor(stock).sampling_rate}}
    settings = _shared_settings([source for row in sources for source in row])
    with refusals_of(stock), TOKENIZER_LOCK:
        output: Mapping[str, Any] = configure(stock, settings)(**arguments)
        if hasattr(stock.tokenizer, "backend_tokenizer"):
            # It keeps the padding, which saving would make a default of the whole processor, audio included.
            stock.tokenizer.backend_tokenizer.no_padding()
    return without_nones({**output, "video_metadata": None})


def _shared_settings(sources: Sequence[Source]) -> Settings:
    settings: Settings = {}
    for modality, _, options in sources:
        if settings.setdefault(modality, options) != options:
            raise InputError(
                f"this model's {modality}s are processed together, but they have different options "
                f"({settings[modality]} and {options}). Give all of them the same."
            )
    return settings
