"""The base of the families' processors, which expand and tokenize a prompt themselves."""

from collections.abc import Collection, Iterable, Sequence
from functools import partial
from os import PathLike
from pathlib import Path
from typing import Any, ClassVar, Self

from transformers import BatchFeature

from ...configs.base import MultimodalConfig, count_name
from ...utils.checkpoint_files import read_json, without_nones
from ...utils.errors import InputError, located
from ..media.image import load_image
from ..media.sampling import Timeline
from ..media.video import Video, read_video
from .marks import protect
from .messages import Media, Options, check_text
from .options import PIXEL_OPTIONS, merge_options, split_options
from .pairing import distribute, locate
from .processor import MAX_FRAMES, MultimodalProcessor, located_in_batch
from .sequences import Item, Span, TokenSequence, pad_sequences
from .task import Task
from .text import TextEncoder
from .vocabulary import REMEDY, check_vocabulary


class FamilyProcessor(MultimodalProcessor):
    """A family gives its `markers`, and turns each loaded image, video or audio clip into an `Item`."""

    # What a family supplies.

    config_class: ClassVar[type[MultimodalConfig]]
    # Per modality, the options that a call or a single message part may set.
    media_options: ClassVar[dict[str, tuple[str, ...]]]
    # Per modality, the names of an item's tensors.
    media_input_names: ClassVar[dict[str, tuple[str, ...]]]

    def prepare(self, media: Media, options: Options) -> Item:
        """The text, the spans and the tensors for loaded `media`."""
        raise NotImplementedError

    # What a family may override.

    # What the template writes before a finished reply, but the model must write itself after the generation prompt.
    reply_prefix: ClassVar[str] = ""
    # A pattern for the turn and media markers that are neither in the template nor among the `placeholders`.
    reserved_tokens: ClassVar[str] = "(?!)"
    # The options that ask for more detail than the default. If one is set, frames are not scaled down while decoding.
    detail_options: ClassVar[tuple[str, ...]] = ()
    # The options that `from_pretrained` leaves to the image processor or its like. The others become the task's.
    preprocessor_options: ClassVar[tuple[str, ...]] = PIXEL_OPTIONS

    @property
    def placeholders(self) -> Collection[str]:
        """The tokens without which the tokenizer cannot write a prompt with media."""
        return self.markers.values()

    def expand(self, parts: list[str | Media], options: Options) -> list[str | Item]:
        """A prompt's texts and prepared media, in order. Override this if one item affects how another is prepared."""

        def prepared(media: Media) -> Item:
            merged = self.item_options(media, options)
            return media.prepare_once(merged, partial(self.prepare, media, merged))

        return [part if isinstance(part, str) else prepared(part) for part in parts]

    def pick_frames(self, timeline: Timeline, options: Options) -> list[int]:
        """The frames to take from a video file unless `num_frames` is given. Without `fps`, bound their number."""
        return timeline.every(options["fps"]) if "fps" in options else timeline.spread(MAX_FRAMES)

    def control_markers(self) -> Iterable[str]:
        """The markers that are escaped in a message's text, besides the tokenizer's special tokens."""
        return self.markers.values()

    def distribute_media(
        self, prompts: Sequence[str], inputs: dict[str, object], options: Options
    ) -> list[list[Media]]:
        return distribute(prompts, inputs, self.markers)

    def locate_media(self, prompt: str, media: list[Media]) -> list[str | Media]:
        return locate(prompt, media, self.markers)

    def span_ids(self, span: Span, start: int) -> list[int]:
        """The ids of a span that begins at position `start` of its sequence."""
        return [self.tokenizer.convert_tokens_to_ids(span.token)] * span.length

    def load_media(self, media: Media, options: Options) -> object:
        return load_image(media.source) if media.modality == "image" else self.load_frames(media, options)

    def load_frames(self, media: Media, options: Options) -> Video:
        read = partial(read_video, media.source, may_shrink=options.keys().isdisjoint(self.detail_options))
        if not options.get("do_sample_frames", True):
            return read(None, None)
        return read(options.get("num_frames"), options.get("fps"), partial(self.pick_frames, options=options))

    # The interface of transformers' processors.

    @property
    def model_input_names(self) -> list[str]:
        media = (
            name for modality in self.markers for name in (*self.media_input_names[modality], count_name(modality))
        )
        return ["input_ids", "attention_mask", "mm_token_type_ids", *media]

    @classmethod
    def from_pretrained(cls, pretrained_model_name_or_path: str | PathLike[str], *args: Any, **kwargs: Any) -> Self:
        # `generate` needs left padding. It is set afterwards, since the keyword would also reach the feature extractor.
        side = kwargs.pop("padding_side", "left" if kwargs.get("tokenizer") is None else None)
        names = [name for name in cls.option_names() if name in kwargs and name not in cls.preprocessor_options]
        options = {name: kwargs.pop(name) for name in names}
        processor = super().from_pretrained(pretrained_model_name_or_path, *args, **kwargs)
        if side is not None:
            processor.tokenizer.padding_side = processor.tokenizer.init_kwargs["padding_side"] = side
        with located(f"checkpoint {str(pretrained_model_name_or_path)!r}"):
            try:
                tokens = processor.placeholders
            except AttributeError as error:
                raise InputError(f"the tokenizer names no placeholder token ({error}). {REMEDY}") from error
            check_vocabulary(processor.tokenizer, tokens, cls.read_config(pretrained_model_name_or_path, kwargs))
        processor.task = Task.from_pretrained(pretrained_model_name_or_path, kwargs)
        return processor.with_task(processor.task.override(processor_kwargs=options)) if options else processor

    def to_json_file(self, json_file_path: str | PathLike[str]) -> None:
        """`save_pretrained` calls this before it uploads, so the task goes along."""
        super().to_json_file(json_file_path)
        self.task.save_pretrained(Path(json_file_path).parent)

    @classmethod
    def read_config(cls, checkpoint: str | PathLike[str], kwargs: Options) -> MultimodalConfig | None:
        config = read_json(checkpoint, "config.json", kwargs)
        return cls.config_class.from_dict(config) if config else None

    @classmethod
    def get_processor_dict(
        cls, pretrained_model_name_or_path: str | PathLike[str], **kwargs: Any
    ) -> tuple[dict[str, Any], dict[str, Any]]:
        saved, unused = super().get_processor_dict(pretrained_model_name_or_path, **kwargs)
        config = cls.read_config(pretrained_model_name_or_path, kwargs)
        settings = {} if config is None else cls.read_settings(config)
        return settings | without_nones(saved), unused

    def __call__(
        self, images: object = None, text: object = None, videos: object = None, audio: object = None, **kwargs: Any
    ) -> BatchFeature:
        """Model inputs for prompts that are already rendered, and the media that their markers stand for.

        Each modality's items come as one list per prompt, or as a flat list that fills the markers in order.
        """
        prompts = [text] if isinstance(text, str) else text
        if not isinstance(prompts, list | tuple) or not prompts or not all(isinstance(p, str) for p in prompts):
            raise InputError("`text` must be a prompt or a list of prompts. For messages, use `apply_chat_template`.")
        defaults = self.text_defaults() | self._without_template_variables(self.task.processor_kwargs)
        text_options, options = split_options(merge_options(defaults, kwargs), self.option_names())
        media = self.distribute_media(prompts, {"image": images, "video": videos, "audio": audio}, options)
        sequences, encoder = [], self.text_encoder()
        for index, sequence_options in enumerate(self.options_per_sequence(options, len(prompts))):
            with located_in_batch(index, len(prompts)):
                self._check_modalities(media[index])
                check_text(prompts[index])
                self._check_length([prompts[index]], text_options)
                prompt = protect(prompts[index])
                sequences.append(self.encode_prompt(prompt, media[index], sequence_options, text_options, encoder))
        return self._batch(sequences, text_options)

    # The steps.

    @property
    def token_input_names(self) -> tuple[str, ...]:
        return ("mm_token_type_ids",)

    def text_encoder(self, template: str | None = None) -> TextEncoder:
        template = str(self.chat_template or self.tokenizer.chat_template) if template is None else template
        media = (*self.markers.values(), *self.placeholders)
        return TextEncoder(
            self.tokenizer, self.control_markers(), media, self.reserved_tokens, template, self.reply_prefix
        )

    @classmethod
    def option_names(cls) -> tuple[str, ...]:
        return tuple(dict.fromkeys(name for names in cls.media_options.values() for name in names))

    def part_options(self, modality: str) -> tuple[str, ...]:
        return self.media_options[modality]

    def tokenize_prompt(
        self, prompt: str, media: list[Media], options: Options, text: TextEncoder, add_bos: bool, close_replies: bool
    ) -> TokenSequence:
        parts = self.expand(self.locate_media(prompt, media), options)
        return text.encode(parts, self.span_ids, add_bos, close_replies)

    def pad(
        self, sequences: Sequence[TokenSequence], length: int, side: str, return_tensors: str | None, with_replies: bool
    ) -> BatchFeature:
        return pad_sequences(sequences, self.padding_id, length, side, return_tensors, with_replies)
