"""The base processor: the steps from messages to a batch that polyvlm's families and transformers' models share."""

import copy
import math
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from typing import Any, ClassVar, Self

from transformers import BatchFeature, ProcessorMixin

from ...utils.errors import InputError, located, require_flag, require_integer
from .budget import Budget
from .documents import expand_documents
from .messages import Media, Message, Options, is_batch, media_of, parse_messages, refuse_lost_media, texts_of
from .options import (
    BUDGET_OPTIONS,
    MEDIA_GROUPS,
    TEXT_OPTIONS,
    TextOptions,
    check_names,
    merge_options,
    options_for,
    split_options,
    tiling_names,
)
from .sequences import TokenSequence
from .task import Task
from .template import Content, Template, as_typed_parts, choose_template
from .text import TextEncoder

MAX_FRAMES = 32  # From a video file, unless the model or an option says otherwise.
_LARGE_SIDE = 4096  # Pixels.


class MultimodalProcessor(ProcessorMixin):
    """Loads media, renders and expands prompts, finds replies and pads."""

    task: Task = Task()

    # What a subclass supplies.

    @property
    def markers(self) -> dict[str, str]:
        """For each modality that the model takes, the text that stands for an item in a rendered prompt."""
        raise NotImplementedError

    @property
    def token_input_names(self) -> tuple[str, ...]:
        """The model's inputs that have a value for each token, besides `input_ids` and `attention_mask`."""
        raise NotImplementedError

    def option_names(self) -> tuple[str, ...]:
        """The media options that a call may set."""
        raise NotImplementedError

    def part_options(self, modality: str) -> tuple[str, ...]:
        """The options that a message part of `modality` may set."""
        raise NotImplementedError

    def text_encoder(self, template: str | None = None) -> TextEncoder:
        raise NotImplementedError

    def load_media(self, media: Media, options: Options) -> object:
        """What `media.loaded` is to hold."""
        raise NotImplementedError

    def tokenize_prompt(
        self, prompt: str, media: list[Media], options: Options, text: TextEncoder, add_bos: bool, close_replies: bool
    ) -> TokenSequence:
        """The sequence for a marked prompt and its loaded media. `close_replies` adds end tokens that it lacks."""
        raise NotImplementedError

    def pad(
        self, sequences: Sequence[TokenSequence], length: int, side: str, return_tensors: str | None, with_replies: bool
    ) -> BatchFeature:
        """The model's inputs for `sequences`, of which those shorter than `length` are padded."""
        raise NotImplementedError

    def least_image_tokens(self, options: Options) -> int:
        """The smallest `image_tokens` within which every image fits."""
        raise NotImplementedError

    def fit_image(self, size: tuple[int, int], options: Options, budget: float, enlarge: bool) -> Options:
        """The model's own options that give an image of `size` the most detail in at most `budget` placeholders.

        That is never more than `options` give it. Without `enlarge`, it is no more than the image's own pixels fill.
        """
        raise NotImplementedError

    # What a subclass may override.

    # transformers' own class, if `AutoProcessor` still returns that for this family.
    stock_class: ClassVar[type[ProcessorMixin] | None] = None

    def count_tokens(self, media: Media, options: Options) -> int:
        """A lower bound on the placeholders of loaded `media`, computed without preparing its tensors."""
        return 0

    def untiled_image_tokens(self, options: Options) -> int:
        """For a model that has no tiles, the most placeholders that an image takes."""
        return 0

    @classmethod
    def read_settings(cls, config: Any) -> dict[str, Any]:
        """The constructor's arguments that follow from the model's config."""
        return {}

    def template_content(self, parts: list[str | Media]) -> Content:
        """A message's content in the form that the chat template takes."""
        return as_typed_parts(parts)

    def system_content(self, text: str) -> Content:
        """The content that the chat template gets for the task's system prompt."""
        return self.template_content([text])

    def make_template(self, source: str, defaults: Options, variables: Options) -> Template:
        return Template(source, self.template_content, defaults, variables)

    def template_defaults(self) -> Options:
        return {}

    def show_prompt(self, messages: list[Message], template: Template) -> str:
        """The prompt for `tokenize=False`."""
        return template.render(messages)

    def options_per_sequence(self, options: Options, sequences: int) -> list[Options]:
        return [options] * sequences

    def with_soundtracks(self, messages: list[Message], options: Options) -> list[Message]:
        """`messages` with a part for the audio of each video, for a model that takes that as a separate item."""
        return messages

    def with_task(self, task: Task) -> Self:
        """A copy of this processor with `task` as its task. It shares the tokenizer."""
        changed = copy.copy(self)
        changed.task = replace(task, processor_kwargs=merge_options({}, task.processor_kwargs), checkpoint_options={})
        changed.image_budget(changed.image_options())  # Refuse a wrong option now, and not once for every example.
        return changed

    # The interface of transformers' processors.

    @property
    def pad_token_id(self) -> int | None:
        """`Seq2SeqTrainer` pads its predictions with this."""
        return self.tokenizer.pad_token_id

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
        kwargs = merge_options(self.text_defaults(), kwargs)
        template, text_options, options = self.sort_arguments(chat_template=chat_template, **kwargs)
        sanitize, with_replies = sanitize_control_tokens is not False, return_assistant_tokens_mask
        conversations = conversation if is_batch(conversation) else [conversation]
        results: list[Any] = []
        text = self.text_encoder(template.source)
        for index, sequence_options in enumerate(self.options_per_sequence(options, len(conversations))):
            with located_in_batch(index, len(conversations)):
                messages = self.parse(conversations[index])
                if tokenize:
                    self._check_length(texts_of(messages), text_options)
                    messages = self.task.complete(messages)
                    if sanitize_control_tokens is None and not kwargs.get("continue_final_message"):
                        refuse_lost_media(messages)
                    messages = self.with_soundtracks(messages, sequence_options)
                    prompt = template.render_marked(messages, text, sanitize, with_replies)
                    results.append(self.encode_prompt(prompt, media_of(messages), sequence_options, text_options, text))
                else:
                    messages = self.task.complete(messages)
                    template.check_roles(messages)
                    results.append(self.show_prompt(messages, template))
        if not tokenize:
            return results if is_batch(conversation) else results[0]
        batch = self._batch(results, text_options, with_replies)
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
        [options] = self.options_per_sequence(options, 1)
        messages = self.with_soundtracks(self.task.complete(messages), options)
        prompt = template.render_marked(messages, text, sanitize=True, with_replies=for_training)
        if match_inference:
            prompt = template.open_as_in_inference(prompt, messages, text)
        return self.encode_prompt(prompt, media_of(messages), options, text_options, text, close_replies=for_training)

    def collate(
        self,
        sequences: Sequence[TokenSequence],
        padding_side: str,
        length: int | None = None,
        with_replies: bool = False,
    ) -> BatchFeature:
        """The model's inputs as tensors, padded to `length` or the longest. `with_replies` adds `assistant_masks`.

        A tensor that was removed from the items, such as pixels whose features are cached, is left out.
        """
        length = length or max(len(sequence.ids) for sequence in sequences)
        return self.pad(sequences, length, padding_side, "pt", with_replies)

    def _batch(self, sequences: list[TokenSequence], options: TextOptions, with_replies: bool = False) -> BatchFeature:
        side = options.padding_side or self.tokenizer.padding_side
        batch = self.pad(sequences, options.padded_length(sequences), side, options.return_tensors, with_replies)
        if not options.return_attention_mask:
            del batch["attention_mask"]
        if not options.return_mm_token_type_ids:
            batch.pop("mm_token_type_ids", None)
        return batch

    @property
    def padding_id(self) -> int:
        return self.tokenizer.eos_token_id if self.pad_token_id is None else self.pad_token_id

    def text_defaults(self) -> Options:
        """The padding and truncation that the tokenizer was loaded with, unless the task sets them."""
        names = {"padding", "pad_to_multiple_of", "truncation", "max_length"} - self.task.processor_kwargs.keys()
        return {name: value for name, value in self.tokenizer.init_kwargs.items() if name in names}

    def _without_template_variables(self, kwargs: Options) -> Options:
        names = (*TEXT_OPTIONS, *MEDIA_GROUPS.values(), *self.option_names())
        return {name: value for name, value in kwargs.items() if name in names}

    def takes(self, name: str) -> bool:
        """Whether `name` is an option of this processor or a variable of its chat template."""
        return bool(self._without_template_variables({name: None})) or self.sort_arguments()[0].reads(name)

    def sort_arguments(self, **kwargs: Any) -> tuple[Template, TextOptions, Options]:
        """The template with its variables, the text options and the media options, with the task's as defaults."""
        kwargs = merge_options(self.task.processor_kwargs, kwargs)
        options = self._without_template_variables(kwargs)
        variables = {name: value for name, value in kwargs.items() if name not in options}
        stored = self.chat_template or self.tokenizer.chat_template
        source = choose_template(stored, variables.pop("chat_template", None))
        # An export's template adds the task itself for other programs, unless `task_applied` is defined.
        defaults = self.tokenizer.special_tokens_map | self.template_defaults() | {"task_applied": True}
        template = self.make_template(source, defaults, variables)
        template.check()
        return template.with_readable_content(self.markers), *split_options(options, self.option_names())

    def image_options(self) -> Options:
        """The task's options for an image."""
        return options_for(Media("image", None), self.sort_arguments()[2])

    def low_detail_tokens(self) -> int:
        """The `image_tokens` for a quick look: one tile, or without tiles a quarter of the most, and at most 256."""
        options = self.image_options()
        tokens = max(self.least_image_tokens(options), min(self.untiled_image_tokens(options) // 4, 256))
        return min(tokens, options.get("image_tokens", tokens))

    def fixed_image_options(self) -> Options:
        """The task's options for a program that has only the model's own, and the same for every image.

        They are those of a large square image, and keep every image within `image_tokens`.
        """
        options = self.image_options()
        own = {name: value for name, value in options.items() if name not in BUDGET_OPTIONS}
        if "image_tokens" not in options:
            return own
        return own | self.fit_image((_LARGE_SIDE, _LARGE_SIDE), own, options["image_tokens"], enlarge=True)

    def image_budget(self, options: Options) -> tuple[float, bool]:
        """The checked values of `image_tokens` and `enlarge_images` in an image's `options`."""
        require_flag("enlarge_images", enlarge := options.get("enlarge_images", True))
        if "image_tokens" not in options:
            return math.inf, enlarge
        require_integer("image_tokens", budget := options["image_tokens"])
        if names := tiling_names(options):
            raise InputError(f"`image_tokens` and `{names[0]}` both set how an image is tiled. Keep one.")
        if budget < (least := self.least_image_tokens(options)):
            raise InputError(f"`image_tokens` is {budget}, and this model needs at least {least}. Pass that or more.")
        return budget, enlarge

    def item_options(self, media: Media, options: Options) -> Options:
        """The options for loaded `media`, with the model's own in the place of `image_tokens` and `enlarge_images`."""
        merged = options_for(media, options)
        own = {name: value for name, value in merged.items() if name not in BUDGET_OPTIONS}
        if media.modality != "image" or (budget := self.image_budget(merged)) == (math.inf, True):
            return own
        return own | self.fit_image(media.loaded.size, own, *budget)

    def parse(self, conversation: object) -> list[Message]:
        messages = expand_documents(parse_messages(conversation))
        self._check_modalities(media_of(messages))
        return messages

    def _check_modalities(self, media: Sequence[Media]) -> None:
        if lacking := sorted({item.modality for item in media} - self.markers.keys()):
            takes = ", ".join(("text", *self.markers))
            raise InputError(f"this model takes no {lacking[0]}. Leave it out; it takes {takes}.")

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
        self.read_media(media, options)
        sequence = self.tokenize_prompt(prompt, media, options, text, text_options.add_special_tokens, close_replies)
        sequence = text_options.truncate(sequence, self.tokenizer)
        Budget(self.tokenizer).check_tokens(len(sequence.ids))
        return sequence

    def read_media(self, media: Sequence[Media], options: Options) -> None:
        """Load those of a prompt's `media` that are not loaded yet, within the limits."""
        budget = Budget(self.tokenizer)
        budget.check_count(len(media))
        for item in media:
            with located(f"{item.modality} part"):
                if item.source is None:
                    raise InputError(f"it has no source. Give it a `path`, a `url` or the `{item.modality}` itself.")
                check_names(item.options, self.part_options(item.modality))
        for number, item in enumerate(media, 1):
            with located(f"item {number} of {len(media)}") if len(media) > 1 else nullcontext():
                if item.loaded is None:
                    item.loaded = self.load_media(item, options_for(item, options))
                tokens = self.count_tokens(item, self.item_options(item, options))
            budget.add(item.loaded, tokens)


def located_in_batch(index: int, sequences: int) -> AbstractContextManager[None]:
    return located(f"sequence {index}") if sequences > 1 else nullcontext()
