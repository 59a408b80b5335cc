"""The base processor: from messages or prompts with media to model inputs, for every family."""

import copy
import inspect
from collections.abc import Collection, Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from functools import partial
from os import PathLike
from pathlib import Path
from typing import Any, ClassVar, Self

from transformers import BatchFeature, ProcessorMixin

from ...configs.base import MultimodalConfig, count_name
from ...utils.checkpoint_files import read_json, without_nones
from ...utils.errors import InputError, located
from ..media.image import load_image
from ..media.sampling import Timeline
from ..media.video import Video, read_video
from .budget import Budget
from .documents import expand_documents
from .marks import protect
from .messages import (
    Media,
    Message,
    Options,
    check_text,
    is_batch,
    media_of,
    parse_messages,
    refuse_lost_media,
    texts_of,
)
from .options import (
    MEDIA_GROUPS,
    PIXEL_OPTIONS,
    TEXT_OPTIONS,
    TextOptions,
    check_names,
    merge_options,
    options_for,
    split_options,
)
from .pairing import distribute, locate
from .sequences import Item, Span, TokenSequence
from .task import Task
from .template import Content, Template, as_typed_parts, choose_template
from .text import TextEncoder
from .vocabulary import REMEDY, check_vocabulary

MAX_FRAMES = 32


class MultimodalProcessor(ProcessorMixin):
    """Loads media, renders and expands prompts, finds replies and pads."""

    task: Task = Task()

    # What a family supplies.

    config_class: ClassVar[type[MultimodalConfig]]
    # Per modality, the options that a call or a single message part may set.
    media_options: ClassVar[dict[str, tuple[str, ...]]]
    # Per modality, the names of an item's tensors.
    media_input_names: ClassVar[dict[str, tuple[str, ...]]]

    @property
    def markers(self) -> dict[str, str]:
        """For each modality that the model takes, the text that stands for an item in a rendered prompt."""
        raise NotImplementedError

    def prepare(self, media: Media, options: Options) -> Item:
        """The text, the spans and the tensors for loaded `media`."""
        raise NotImplementedError

    # What a family may override.

    # transformers' own class, if `AutoProcessor` still returns that for this family.
    stock_class: ClassVar[type[ProcessorMixin] | None] = None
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
            merged = options_for(media, options)
            return media.prepare_once(merged, partial(self.prepare, media, merged))

        return [part if isinstance(part, str) else prepared(part) for part in parts]

    def pick_frames(self, timeline: Timeline, options: Options) -> list[int]:
        """The frames to take from a video file unless `num_frames` is given. Without `fps`, bound their number."""
        return timeline.every(options["fps"]) if "fps" in options else timeline.spread(MAX_FRAMES)

    def count_tokens(self, media: Media, options: Options) -> int:
        """A lower bound on the placeholders of loaded `media`, computed without preparing its tensors."""
        return 0

    @classmethod
    def read_settings(cls, config: Any) -> dict[str, Any]:
        """The constructor's arguments that follow from the model's config."""
        return {}

    def with_task(self, task: Task) -> Self:
        """A copy of this processor with `task` as its task. It shares the tokenizer."""
        changed = copy.copy(self)
        changed.task = replace(task, processor_kwargs=merge_options({}, task.processor_kwargs), checkpoint_options={})
        changed.sort_arguments()  # Refuse an unknown option now, and not once for every example.
        return changed

    def template_content(self, parts: list[str | Media]) -> Content:
        """A message's content in the form that the chat template takes."""
        return as_typed_parts(parts)

    def template_defaults(self) -> Options:
        return {}

    def show_prompt(self, messages: list[Message], template: Template) -> str:
        """The prompt for `tokenize=False`."""
        return template.render(messages)

    def control_markers(self) -> Iterable[str]:
        """The markers that are escaped in a message's text, besides the tokenizer's special tokens."""
        return self.markers.values()

    def distribute_media(
        self, prompts: Sequence[str], inputs: dict[str, object], options: Options
    ) -> list[list[Media]]:
        return distribute(prompts, inputs, self.markers)

    def locate_media(self, prompt: str, media: list[Media]) -> list[str | Media]:
        return locate(prompt, media, self.markers)

    def options_per_sequence(self, options: Options, sequences: int) -> list[Options]:
        return [options] * sequences

    def span_ids(self, span: Span, start: int) -> list[int]:
        """The ids of a span that begins at position `start` of its sequence."""
        return [self.tokenizer.convert_tokens_to_ids(span.token)] * span.length

    def load_media(self, media: Media, options: Options) -> object:
        """What `prepare` finds in `media.loaded`."""
        return load_image(media.source) if media.modality == "image" else self.load_frames(media, options)

    def load_frames(self, media: Media, options: Options) -> Video:
        read = partial(read_video, media.source, may_shrink=options.keys().isdisjoint(self.detail_options))
        if not options.get("do_sample_frames", True):
            return read(None, None)
        return read(options.get("num_frames"), options.get("fps"), partial(self.pick_frames, options=options))

    # The interface of transformers' processors.

    @property
    def pad_token_id(self) -> int | None:
        """`Seq2SeqTrainer` pads its predictions with this."""
        return self.tokenizer.pad_token_id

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
        defaults = self._tokenizer_defaults() | self._without_template_variables(self.task.processor_kwargs)
        text_options, options = split_options(merge_options(defaults, kwargs), self.option_names())
        media = self.distribute_media(prompts, {"image": images, "video": videos, "audio": audio}, options)
        sequences, encoder = [], self.text_encoder()
        for index, sequence_options in enumerate(self.options_per_sequence(options, len(prompts))):
            with _located_in_batch(index, len(prompts)):
                self._check_modalities(media[index])
                check_text(prompts[index])
                self._check_length([prompts[index]], text_options)
                prompt = protect(prompts[index])
                sequences.append(self.encode_prompt(prompt, media[index], sequence_options, text_options, encoder))
        return text_options.batch(sequences, self.tokenizer)

    def apply_chat_template(  # type: ignore[override]
        self,
        conversation: Sequence[Any],
        chat_template: str | None = None,
        *,
        tokenize: bool = False,
        return_dict: bool = False,
        return_assistant_tokens_mask: bool = False,
        sanitize_control_tokens: bool | None = None,
        **kwargs: Any,
    ) -> Any:
        """Render one conversation or a list of them; with `tokenize`, load the media and return model inputs.

        The arguments are transformers': `add_generation_prompt`, `continue_final_message`, `tools`, `return_tensors`,
        `processor_kwargs`, the template's own variables and so on. Control tokens in a message are ordinary text
        unless `sanitize_control_tokens` is False, and assistant masks need no markers in the template.
        """
        if sanitize_control_tokens and not tokenize:
            raise InputError("`sanitize_control_tokens` acts on token ids. Pass `tokenize=True` with it.")
        kwargs = merge_options(self._tokenizer_defaults(), kwargs)
        template, text_options, options = self.sort_arguments(chat_template=chat_template, **kwargs)
        sanitize, with_replies = sanitize_control_tokens is not False, return_assistant_tokens_mask
        conversations = conversation if is_batch(conversation) else [conversation]
        results: list[Any] = []
        text = self.text_encoder(template.source)
        for index, sequence_options in enumerate(self.options_per_sequence(options, len(conversations))):
            with _located_in_batch(index, len(conversations)):
                messages = self.parse(conversations[index])
                if tokenize:
                    self._check_length(texts_of(messages), text_options)
                    messages = self.task.complete(messages)
                    if sanitize_control_tokens is None and not kwargs.get("continue_final_message"):
                        refuse_lost_media(messages)
                    prompt = template.render_marked(messages, text, sanitize, with_replies)
                    results.append(self.encode_prompt(prompt, media_of(messages), sequence_options, text_options, text))
                else:
                    messages = self.task.complete(messages)
                    template.check_roles(messages)
                    results.append(self.show_prompt(messages, template))
        if not tokenize:
            return results if is_batch(conversation) else results[0]
        batch = text_options.batch(results, self.tokenizer, with_replies)
        return batch if return_dict else batch["input_ids"]

    # The steps.

    def encode_conversation(
        self, conversation: object, for_training: bool = False, match_inference: bool = False, **kwargs: Any
    ) -> TokenSequence:
        """One conversation as a sequence, for inference and training. `kwargs` are `apply_chat_template`'s.

        Unlike there, a model that hears gets a video's audio unless an option says otherwise.
        """
        template, text_options, options = self.sort_arguments(**kwargs)
        if "audio" in self.markers:
            options = merge_options({"use_audio_in_video": True}, options)
        messages, text = self.parse(conversation), self.text_encoder(template.source)
        self._check_length(texts_of(messages), text_options)
        messages = self.task.complete(messages)
        prompt = template.render_marked(messages, text, sanitize=True, with_replies=for_training)
        if match_inference:
            prompt = template.open_as_in_inference(prompt, messages, text)
        [options] = self.options_per_sequence(options, 1)
        return self.encode_prompt(prompt, media_of(messages), options, text_options, text, close_replies=for_training)

    def text_encoder(self, template: str | None = None) -> TextEncoder:
        template = str(self.chat_template or self.tokenizer.chat_template) if template is None else template
        media = (*self.markers.values(), *self.placeholders)
        return TextEncoder(
            self.tokenizer, self.control_markers(), media, self.reserved_tokens, template, self.reply_prefix
        )

    @classmethod
    def option_names(cls) -> tuple[str, ...]:
        return tuple(dict.fromkeys(name for names in cls.media_options.values() for name in names))

    def _tokenizer_defaults(self) -> Options:
        """The padding and truncation that the tokenizer was loaded with, unless the task sets them."""
        names = {"padding", "pad_to_multiple_of", "truncation", "max_length"} - self.task.processor_kwargs.keys()
        return {name: value for name, value in self.tokenizer.init_kwargs.items() if name in names}

    def _without_template_variables(self, kwargs: Options) -> Options:
        names = (*TEXT_OPTIONS, *MEDIA_GROUPS.values(), *self.option_names())
        return {name: value for name, value in kwargs.items() if name in names}

    def takes(self, name: str) -> bool:
        """Whether `name` is an option of this processor or a variable of its chat template."""
        return name in (*TEXT_OPTIONS, *self.option_names()) or self.sort_arguments()[0].reads(name)

    def sort_arguments(self, **kwargs: Any) -> tuple[Template, TextOptions, Options]:
        """The template with its variables, the text options and the media options, with the task's as defaults."""
        kwargs = merge_options(self.task.processor_kwargs, kwargs)
        options = self._without_template_variables(kwargs)
        variables = {name: value for name, value in kwargs.items() if name not in options}
        stored = self.chat_template or self.tokenizer.chat_template
        source = choose_template(stored, variables.pop("chat_template", None))
        # An export's template adds the task itself for other programs, unless `task_applied` is defined.
        defaults = self.tokenizer.special_tokens_map | self.template_defaults() | {"task_applied": True}
        template = Template(source, self.template_content, defaults, variables)
        template.check()
        return template.with_readable_content(self.markers), *split_options(options, self.option_names())

    def parse(self, conversation: object) -> list[Message]:
        messages = expand_documents(parse_messages(conversation))
        self._check_modalities(media_of(messages))
        return messages

    def _check_modalities(self, media: Sequence[Media]) -> None:
        if lacking := sorted({item.modality for item in media} - self.markers.keys()):
            takes = ", ".join(self.markers)
            raise InputError(f"this model takes no {lacking[0]}. Leave it out; it takes text, {takes}.")

    def _check_length(self, texts: Sequence[str], text_options: TextOptions) -> None:
        if not text_options.truncates:
            Budget(self.tokenizer).check_texts(texts)

    def encode_prompt(
        self,
        prompt: str,
        media: list[Media],
        options: Options,
        text_options: TextOptions,
        text: TextEncoder,
        close_replies: bool = False,
    ) -> TokenSequence:
        """The sequence for a marked prompt and its media."""
        budget = Budget(self.tokenizer)
        budget.check_count(len(media))
        for item in media:
            with located(f"{item.modality} part"):
                if item.source is None:
                    raise InputError(f"it has no source. Give it a `path`, a `url` or the `{item.modality}` itself.")
                check_names(item.options, self.media_options[item.modality])
        for number, item in enumerate(media, 1):
            merged = options_for(item, options)
            with located(f"item {number} of {len(media)}") if len(media) > 1 else nullcontext():
                if item.loaded is None:
                    item.loaded = self.load_media(item, merged)
                tokens = self.count_tokens(item, merged)
            budget.add(item.loaded, tokens)
        parts = self.expand(self.locate_media(prompt, media), options)
        sequence = text.encode(parts, self.span_ids, text_options.add_special_tokens, close_replies)
        sequence = text_options.truncate(sequence, self.tokenizer)
        budget.check_tokens(len(sequence.ids))
        return sequence


def _located_in_batch(index: int, sequences: int) -> AbstractContextManager[None]:
    return located(f"sequence {index}") if sequences > 1 else nullcontext()


def as_multimodal(processor: ProcessorMixin) -> MultimodalProcessor:
    """`processor` as one of polyvlm's. transformers' own class, as for SmolVLM, is rebuilt from its parts."""
    for family in MultimodalProcessor.__subclasses__():
        if type(processor) is family.stock_class:
            names = list(inspect.signature(family.__init__).parameters)[1:]
            converted = family(**{name: getattr(processor, name) for name in names})
            if checkpoint := processor.tokenizer.name_or_path:
                converted.task = Task.from_pretrained(checkpoint)
            return converted
    if not isinstance(processor, MultimodalProcessor):
        raise InputError(
            f"a {type(processor).__name__} is not one of polyvlm's processors. Get one from `polyvlm.load`, or import "
            "polyvlm first and load a checkpoint of a supported family with `AutoProcessor`."
        )
    return processor
