"""The base processor: from messages or prompts with media to model inputs, for every family."""

from collections.abc import Collection, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from os import PathLike
from typing import Any, ClassVar

from transformers import BatchFeature, ProcessorMixin

from ..configs.base import MultimodalConfig
from ..configs.errors import InputError, located
from ..configs.files import read_json
from .budget import Budget
from .marks import protect
from .media.image import load_image
from .media.sampling import Timeline, check_sampling, every_frame
from .media.video import holds_frames, read_video
from .messages import Media, Message, check_text, is_batch, media_of, parse_messages, texts_of, warn_of_lost_media
from .options import OPTION_GROUPS, TEXT_OPTIONS, VIDEO_OPTIONS, TextOptions, check_names, item_options, split_options
from .pairing import distribute, locate
from .reply_opening import open_as_in_inference
from .rows import Item, Row, Span
from .template import Template, choose_template
from .text import TextEncoder
from .vocabulary import REMEDY, check_vocabulary


class MultimodalProcessor(ProcessorMixin):
    """Loads media, renders and expands prompts, finds replies and pads."""

    # What a family supplies.

    _config_class: ClassVar[type[MultimodalConfig]]
    # Per modality, the options that a call or a single message part may set.
    _media_options: ClassVar[dict[str, tuple[str, ...]]] = {"image": (), "video": VIDEO_OPTIONS}

    @property
    def _markers(self) -> dict[str, str]:
        """For each modality that the model takes, what stands for one item in a rendered prompt."""
        raise NotImplementedError

    def _expand(self, parts: list[str | Media], options: dict[str, Any]) -> list[str | Item]:
        """One prompt's texts and loaded media, in order, with the media prepared for the model."""
        raise NotImplementedError

    def _pick_frames(self, timeline: Timeline, options: dict[str, Any]) -> list[int]:
        """The frames to take from a video file when no sampling is asked for. They must be bounded in number."""
        raise NotImplementedError

    # What a family may override.

    # The options that ask for more of a frame's detail than the defaults use. With one, no frame is scaled down early.
    _detail_options: ClassVar[tuple[str, ...]] = ()

    @property
    def _placeholders(self) -> Collection[str]:
        """The tokens without which the tokenizer cannot write a prompt with media."""
        return self._markers.values()

    def _count_tokens(self, media: Media, options: dict[str, Any]) -> int:
        """The placeholders that loaded `media` will take at least, found without preparing its tensors."""
        return 0

    @property
    def _picks_frames_by_rate(self) -> bool:
        """Whether `_pick_frames` also decides what `fps` means for a file."""
        return False

    @classmethod
    def _settings(cls, config: Any, checkpoint: str | PathLike[str], kwargs: dict[str, Any]) -> dict[str, Any]:
        """Constructor arguments that the official files keep outside `processor_config.json`.

        `config` is None for a folder without a model. `kwargs` are those of `from_pretrained`.
        """
        return {}

    def _template_content(self, parts: list[str | Media]) -> Any:
        """A message's content in the form that the chat template takes."""
        return [
            {"type": part.modality} if isinstance(part, Media) else {"type": "text", "text": part} for part in parts
        ]

    def _template_defaults(self) -> dict[str, Any]:
        return {}

    def _show(self, messages: list[Message], template: Template) -> str:
        """The prompt for `tokenize=False`."""
        return template.render(messages)

    def _locate(self, prompt: str, media: list[Media]) -> list[str | Media]:
        return locate(prompt, media, self._markers)

    def _options_per_row(self, options: dict[str, Any], rows: int) -> list[dict[str, Any]]:
        return [options] * rows

    def _span_ids(self, span: Span, start: int) -> list[int]:
        """The ids of a span that begins at position `start` of its row."""
        return [self.tokenizer.convert_tokens_to_ids(span.token)] * span.length

    def _load(self, media: Media, options: dict[str, Any]) -> Any:
        if media.modality == "image":
            return load_image(media.source)
        read = partial(read_video, media.source, may_shrink=options.keys().isdisjoint(self._detail_options))
        if not options.get("do_sample_frames", True):
            return read(None, None, every_frame)
        num_frames, fps = options.get("num_frames"), options.get("fps")
        if self._picks_frames_by_rate and not holds_frames(media.source):
            check_sampling(num_frames, fps)
            fps = None
        return read(num_frames, fps, lambda timeline: self._pick_frames(timeline, options))

    # The interface of transformers' processors.

    @classmethod
    def from_pretrained(cls, pretrained_model_name_or_path: str | PathLike[str], *args: Any, **kwargs: Any) -> Any:
        # `generate` continues from the last column. As a keyword, the side would also reach the sound's preprocessor.
        side = kwargs.pop("padding_side", "left" if kwargs.get("tokenizer") is None else None)
        processor = super().from_pretrained(pretrained_model_name_or_path, *args, **kwargs)
        if side is not None:
            processor.tokenizer.padding_side = processor.tokenizer.init_kwargs["padding_side"] = side
        with located(f"checkpoint {str(pretrained_model_name_or_path)!r}"):
            try:
                tokens = processor._placeholders
            except AttributeError as error:
                raise InputError(f"the tokenizer names no placeholder token ({error}). {REMEDY}") from error
            check_vocabulary(processor.tokenizer, tokens, cls._read_config(pretrained_model_name_or_path, kwargs))
        return processor

    @classmethod
    def _read_config(cls, checkpoint: str | PathLike[str], kwargs: dict[str, Any]) -> Any:
        config = read_json(checkpoint, "config.json", kwargs)
        return cls._config_class.from_dict(config) if config else None

    @classmethod
    def get_processor_dict(
        cls, pretrained_model_name_or_path: str | PathLike[str], **kwargs: Any
    ) -> tuple[dict[str, Any], dict[str, Any]]:
        saved, unused = super().get_processor_dict(pretrained_model_name_or_path, **kwargs)
        config = cls._read_config(pretrained_model_name_or_path, kwargs)
        settings = cls._settings(config, pretrained_model_name_or_path, kwargs)
        return settings | {name: value for name, value in saved.items() if value is not None}, unused

    def __call__(
        self, images: Any = None, text: Any = None, videos: Any = None, audio: Any = None, **kwargs: Any
    ) -> BatchFeature:
        """Model inputs for prompts that are already rendered, and the media that their markers stand for.

        Each modality's items come as one list per prompt, or as a flat list that is dealt out in order.
        """
        prompts = [text] if isinstance(text, str) else text
        if not isinstance(prompts, list | tuple) or not prompts or not all(isinstance(p, str) for p in prompts):
            raise InputError("`text` must be a prompt or a list of prompts. For messages, use `apply_chat_template`.")
        text_options, options = split_options(kwargs, self._option_names())
        media = distribute(prompts, {"image": images, "video": videos, "audio": audio}, self._markers)
        rows = []
        for index, row_options in enumerate(self._options_per_row(options, len(prompts))):
            with _row(index, len(prompts)):
                self._check_modalities(media[index])
                check_text(prompts[index])
                self._check_length([prompts[index]], text_options)
                rows.append(self._encode(protect(prompts[index]), media[index], row_options, text_options))
        return text_options.batch(rows, self.tokenizer)

    def apply_chat_template(
        self,
        conversation: Any,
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
        template, text_options, options = self._sort_arguments(chat_template=chat_template, **kwargs)
        sanitize = sanitize_control_tokens is not False
        conversations = conversation if is_batch(conversation) else [conversation]
        results: list[Any] = []
        for index, row_options in enumerate(self._options_per_row(options, len(conversations))):
            with _row(index, len(conversations)):
                messages = self._parse(conversations[index])
                if tokenize:
                    if not kwargs.get("continue_final_message"):
                        warn_of_lost_media(messages)
                    self._check_length(texts_of(messages), text_options)
                    prompt = template.render_marked(messages, self._text(), sanitize, return_assistant_tokens_mask)
                    results.append(self._encode(prompt, media_of(messages), row_options, text_options))
                else:
                    results.append(self._show(messages, template))
        if not tokenize:
            return results if is_batch(conversation) else results[0]
        batch = text_options.batch(results, self.tokenizer, return_assistant_tokens_mask)
        return batch if return_dict else batch["input_ids"]

    # The steps.

    def _encode_conversation(
        self, conversation: Any, for_training: bool = False, match_inference: bool = False, **kwargs: Any
    ) -> Row:
        """One conversation as a row, for `Chat` and `ChatCollator`. `kwargs` are those of `apply_chat_template`."""
        template, text_options, options = self._sort_arguments(**kwargs)
        messages = self._parse(conversation)
        self._check_length(texts_of(messages), text_options)
        prompt = template.render_marked(messages, self._text(), sanitize=True, with_replies=for_training)
        if match_inference:
            prompt = open_as_in_inference(prompt, messages, template, self._text())
        [options] = self._options_per_row(options, 1)
        return self._encode(prompt, media_of(messages), options, text_options, close_replies=for_training)

    def _text(self) -> TextEncoder:
        return TextEncoder(self.tokenizer, self._markers.values())

    def _option_names(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(name for names in self._media_options.values() for name in names))

    def _sort_arguments(
        self, chat_template: str | None = None, processor_kwargs: Mapping[str, Any] | None = None, **kwargs: Any
    ) -> tuple[Template, TextOptions, dict[str, Any]]:
        """The template with its variables, the text options and the media options."""
        names = (*TEXT_OPTIONS, *OPTION_GROUPS, *self._option_names())
        variables = {
            name: value for name, value in (kwargs | dict(processor_kwargs or {})).items() if value is not None
        }
        options = {name: variables.pop(name) for name in names if name in variables}
        source = choose_template(self.chat_template or self.tokenizer.chat_template, chat_template)
        defaults = self.tokenizer.special_tokens_map | self._template_defaults()
        template = Template(source, self._template_content, defaults, variables)
        template.check()
        return template, *split_options(options, self._option_names())

    def _parse(self, conversation: Any) -> list[Message]:
        messages = parse_messages(conversation)
        self._check_modalities(media_of(messages))
        return messages

    def _check_modalities(self, media: Sequence[Media]) -> None:
        if lacking := sorted({item.modality for item in media} - self._markers.keys()):
            raise InputError(
                f"this model takes no {lacking[0]}. Leave it out; it takes text, {', '.join(self._markers)}."
            )

    def _check_length(self, texts: Sequence[str], text_options: TextOptions) -> None:
        if not text_options.truncates:
            Budget(self.tokenizer).check_texts(texts)

    def _encode(
        self,
        prompt: str,
        media: list[Media],
        options: dict[str, Any],
        text_options: TextOptions,
        close_replies: bool = False,
    ) -> Row:
        """The row for a marked prompt and its media."""
        budget = Budget(self.tokenizer)
        budget.check_count(len(media))
        for item in media:
            with located(f"{item.modality} part"):
                if item.source is None:
                    raise InputError(f"it has no source. Give it a `path`, a `url` or the `{item.modality}` itself.")
                check_names(item.options, self._media_options[item.modality])
        for number, item in enumerate(media, 1):
            own_options = item_options(options, item.options)
            with located(f"item {number} of {len(media)}") if len(media) > 1 else nullcontext():
                if item.loaded is None:
                    item.loaded = self._load(item, own_options)
                tokens = self._count_tokens(item, own_options)
            budget.add(item.loaded, tokens)
        parts = self._expand(self._locate(prompt, media), options)
        row = self._text().encode(parts, self._span_ids, text_options.add_special_tokens, close_replies)
        row = text_options.truncate(row, self.tokenizer)
        budget.check_tokens(len(row.ids))
        return row


def _row(index: int, rows: int) -> AbstractContextManager[None]:
    return located(f"row {index}") if rows > 1 else nullcontext()


def require_processor(processor: object) -> None:
    if not isinstance(processor, MultimodalProcessor):
        raise InputError(
            f"a {type(processor).__name__} is not one of polyvlm's processors. Import polyvlm first, then load a "
            "checkpoint of a supported family with `AutoProcessor`."
        )
