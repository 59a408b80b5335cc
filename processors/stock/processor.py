"""polyvlm's processor around the one that `AutoProcessor` gives.

The stock processor expands and tokenizes every prompt itself, so an ordinary chat gets exactly its inputs. polyvlm
reads the media, applies the task, escapes typed control tokens and finds the replies.
"""

import copy
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from functools import partial
from os import PathLike
from pathlib import Path
from typing import Any, Self

import torch
from transformers import AutoProcessor, BatchFeature, PreTrainedTokenizerBase, ProcessorMixin

from ...configs.base import TOKEN_TYPES
from ...utils.checkpoint_files import hub_options, read_optional_json
from ...utils.errors import InputError, located
from ..core.budget import Budget
from ..core.messages import Media, Message, Options, media_of, parse_messages
from ..core.options import (
    AUDIO_FLAGS,
    BUDGET_OPTIONS,
    MEDIA_GROUPS,
    TILING_OPTIONS,
    VIDEO_OPTIONS,
    TextOptions,
    check_names,
    options_for,
    tiling_names,
)
from ..core.pairing import locate
from ..core.processor import MultimodalProcessor
from ..core.sequences import TokenSequence, pad_tokens
from ..core.task import Task
from ..core.template import Content, Template
from ..core.text import TextEncoder
from ..media.audio import read_audio, read_track
from ..media.image import load_image
from ..media.sources import holds_samples
from ..media.video import holds_frames
from .calls import Source, audio_preprocessor, call, refusals_of
from .check import TEXT_INPUTS, Check
from .image_tokens import Rule, find_rule
from .items import (
    StockItem,
    are_independent,
    item_alone,
    item_of,
    media_inputs,
    refuse_cut_audio,
    refuse_lost_inputs,
    token_inputs,
)
from .options import PREPROCESSORS, Settings, configure, option_names, replaced_settings, settings_of
from .template import HAS_TYPED_PARTS, StockTemplate
from .text import StockTextEncoder
from .video import read_clip


class StockProcessor(MultimodalProcessor):
    """`stock` is transformers' processor, without the task's options. Attributes that this class lacks are its.

    Args:
        stock: A processor with a tokenizer and a chat template.
        eos_token_ids: The ids at which the model's `generate` stops, if they are known.
        without: The modalities that `stock` takes, but for which the model has no encoder.
    """

    def __init__(self, stock: ProcessorMixin, eos_token_ids: Sequence[int] = (), without: Collection[str] = ()) -> None:
        if not isinstance(stock, ProcessorMixin) or not hasattr(stock, "tokenizer"):
            raise InputError(f"a {type(stock).__name__} is no processor for text and media. Use `AutoProcessor`'s.")
        self._eos_token_ids, self._without = tuple(eos_token_ids), frozenset(without)
        self._use(stock, chat_template=stock.chat_template or stock.tokenizer.chat_template)
        if not self.chat_template:
            raise InputError("it has no chat template, so it is no chat model. Use its instruction-tuned version.")

    def _use(self, stock: ProcessorMixin, **attributes: object) -> None:
        """Work with a copy of `stock` that has `attributes`, and forget what was found out about an earlier one."""
        self.stock = copy.copy(stock)
        vars(self.stock).update(attributes)
        self._check = Check(self.stock)
        self._encoders: dict[tuple[str, int], StockTextEncoder] = {}
        self._image_rules: list[Rule] = []  # Found when it is first needed, and shared with this processor's copies.
        self._preprocessor_options = {modality: option_names(stock, modality) for modality in PREPROCESSORS}

    @classmethod
    def from_pretrained(cls, pretrained_model_name_or_path: str | PathLike[str], *args: Any, **kwargs: Any) -> Self:
        """The checkpoint's processor with its task. No code of the repository runs."""
        side = kwargs.pop("padding_side", "left")  # `generate` needs that, whatever the tokenizer's files say.
        stock = AutoProcessor.from_pretrained(pretrained_model_name_or_path, **kwargs | {"trust_remote_code": False})
        with located(f"checkpoint {str(pretrained_model_name_or_path)!r}"):
            processor = cls.from_stock(stock, str(pretrained_model_name_or_path), hub_options(kwargs))
        processor.tokenizer.padding_side = processor.tokenizer.init_kwargs["padding_side"] = side
        return processor

    @classmethod
    def from_stock(cls, stock: ProcessorMixin, checkpoint: str = "", options: Options | None = None) -> Self:
        """Wrap `stock`. The files of its `checkpoint` give the task, the stop tokens and the model's modalities."""
        if not checkpoint:
            return cls(stock)
        read = partial(read_optional_json, options=options or {})
        config, model = read(checkpoint, "config.json"), checkpoint
        if not config and (base := read(checkpoint, "adapter_config.json").get("base_model_name_or_path")):
            is_gone = not Path(base).is_dir() and (Path(base).is_absolute() or base.startswith("."))
            read = partial(read_optional_json, options={})
            config, model = ({}, checkpoint) if is_gone else (read(base, "config.json"), base)
        places = (read(checkpoint, "generation_config.json"), read(model, "generation_config.json"), config)
        stated = (place.get("eos_token_id") for place in (*places, config.get("text_config") or {}))
        ids: int | list[int] = next((ids for ids in stated if ids is not None), [])
        without = [modality for modality in TOKEN_TYPES if config.get(f"{modality}_config", True) is None]

        task = Task.from_pretrained(checkpoint, options)
        replaced = {name: value for name, value in task.checkpoint_options.items() if name in PREPROCESSORS}
        # One of polyvlm's families lists single options there. It has written them into the files, where they stay.
        written = task.checkpoint_options.keys() - replaced.keys()
        task = replace(
            task, processor_kwargs={name: value for name, value in task.processor_kwargs.items() if name not in written}
        )
        original = configure(stock, replaced)
        return cls(original, [ids] if isinstance(ids, int) else ids, without).with_task(task)

    def save_pretrained(self, save_directory: str | PathLike[str], push_to_hub: bool = False, **kwargs: Any) -> Any:
        """Write the stock processor's files with the task's options in them, and the task."""
        configured = self.configured()
        replace(self.task, checkpoint_options=replaced_settings(self.stock, configured)).save_pretrained(save_directory)
        return configured.save_pretrained(save_directory, push_to_hub, **kwargs)

    def configured(self) -> ProcessorMixin:
        """transformers' processor with the task's options for images and videos as its defaults."""
        return configure(self.stock, self._task_settings())

    def with_task(self, task: Task) -> Self:
        changed = super().with_task(task)
        if changed.task.processor_kwargs != self.task.processor_kwargs:
            for modality, settings in changed._task_settings().items():  # Refuse a wrong value now.
                with located(f"the {modality} options {settings}"):
                    item_alone(self._check, self._check.example(modality, settings))
        return changed

    # The interface of transformers' processors.

    def __getattr__(self, name: str) -> Any:
        if name == "stock" or name.startswith("_"):  # As while it is copied or unpickled.
            raise AttributeError(name)
        return getattr(self.stock, name)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        """The stock processor's own call, for prompts that are already rendered."""
        return self.configured()(*args, **kwargs)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.stock!r})"

    def to_dict(self) -> dict[str, Any]:
        return self.configured().to_dict()

    @property
    def tokenizer(self) -> Any:
        return self.stock.tokenizer

    @tokenizer.setter
    def tokenizer(self, tokenizer: PreTrainedTokenizerBase) -> None:
        self._use(self.stock, tokenizer=tokenizer)

    @property
    def chat_template(self) -> str | dict[str, str] | None:
        return self.stock.chat_template

    @chat_template.setter
    def chat_template(self, template: str | dict[str, str] | None) -> None:
        self._use(self.stock, chat_template=template)

    @property
    def model_input_names(self) -> list[str]:
        media = (name for modality in self.markers for name in self._check.layout(modality).media_input_names)
        return list(dict.fromkeys([*TEXT_INPUTS, *self.token_input_names, *media]))

    # What the model takes.

    @property
    def markers(self) -> dict[str, str]:
        return {modality: marker for modality, marker in self._check.markers.items() if modality not in self._without}

    @property
    def token_input_names(self) -> tuple[str, ...]:
        with_image = self._check.layout("image").token_input_names if "image" in self.markers else ()
        return tuple(dict.fromkeys([*self._check.text_values, *with_image]))

    @property
    def stop_ids(self) -> list[int]:
        """The ids that end a reply: those of the generation config, and the one with which the template ends a turn."""
        text = self.text_encoder()
        tokens = filter(None, (*text.stop_tokens, text.end_of_turn))
        return list(dict.fromkeys([*self._eos_token_ids, *map(self.tokenizer.convert_tokens_to_ids, tokens)]))

    @property
    def placeholder_ids(self) -> list[int]:
        """A model counts these in its input, so a reply that is fed back to it, as in GRPO, must not hold one."""
        return sorted({self._check.layout(modality).placeholder_id for modality in self.markers})

    def part_options(self, modality: str) -> tuple[str, ...]:
        if modality == "audio":
            return ("sampling_rate",)
        for_video = ("video_metadata", *((*AUDIO_FLAGS, "audio_track") if "audio" in self.markers else ()))
        return *self._preprocessor_options[modality], *(for_video if modality == "video" else BUDGET_OPTIONS)

    def option_names(self) -> tuple[str, ...]:
        names = (name for modality in self.markers for name in self.part_options(modality))
        return tuple(name for name in dict.fromkeys(names) if name != "audio_track")  # That belongs to one video.

    @property
    def _image_rule(self) -> Rule:
        if not self._image_rules:
            self._image_rules.append(find_rule(self._check))
        return self._image_rules[0]

    def least_image_tokens(self, options: Options) -> int:
        return self._image_rule.least

    def image_budget(self, options: Options) -> tuple[float, bool]:
        if options.get("enlarge_images") is False:
            raise InputError(
                "`enlarge_images=False` gives each image its own options, and transformers' "
                f"{type(self.stock).__name__} takes one set for a batch. Use `image_tokens`."
            )
        return super().image_budget(options)

    def untiled_image_tokens(self, options: Options) -> int:
        return self._image_rule.untiled_tokens

    def fit_image(self, size: tuple[int, int], options: Options, budget: float, enlarge: bool) -> Options:
        return {} if tiling_names(options) else self._image_rule.options(size, budget, enlarge)

    def _settings(self, modality: str, options: Options) -> Options:
        chosen = {
            name: value for name, value in options.items() if name in self._preprocessor_options.get(modality, ())
        }
        with refusals_of(self.stock):
            return settings_of(self.stock, modality, chosen)

    def _task_settings(self) -> Settings:
        options = self.sort_arguments()[2]
        chosen = {name: options_for(Media(name, None), options) for name in self.markers}
        found = {
            name: self._settings(name, self.fixed_image_options() if name == "image" else chosen[name])
            for name in chosen
        }
        return {modality: settings for modality, settings in found.items() if settings}

    # The steps.

    def sort_arguments(self, **kwargs: Any) -> tuple[Template, TextOptions, Options]:
        template, text_options, options = super().sort_arguments(**kwargs)
        for modality, group in MEDIA_GROUPS.items():
            # An option that is given once for both groups need not apply to both.
            others = [options.get(other, {}) for other in MEDIA_GROUPS.values() if other != group]
            names = [name for name in options.get(group, {}) if not any(name in other for other in others)]
            if "image_tokens" in options:  # It moved the options that it replaces to the videos, which may lack them.
                names = [name for name in names if name not in TILING_OPTIONS]
            check_names(names, self.part_options(modality) if modality in self.markers else ())
        return template, text_options, options

    def system_content(self, text: str) -> Content:
        return text if self._check.takes_system_as_text else super().system_content(text)

    def make_template(self, source: str, defaults: Options, variables: Options) -> Template:
        return StockTemplate(source, self.template_content, defaults, variables, self._check)

    def text_encoder(self, template: str | None = None) -> StockTextEncoder:
        key = (str(self.chat_template) if template is None else template, len(self.tokenizer))
        if (encoder := self._encoders.get(key)) is None:  # With thousands of added tokens, building one is slow.
            self._encoders.clear()
            encoder = self._encoders[key] = StockTextEncoder(self._check, key[0], self._eos_token_ids)
        return encoder

    def encode_conversation(self, conversation: object, *args: Any, **kwargs: Any) -> TokenSequence:
        """Parsing first makes a system prompt a string, so that training, scoring and the saved task all agree."""
        return super().encode_conversation(parse_messages(conversation), *args, **kwargs)

    def parse(self, conversation: object) -> list[Message]:
        messages = super().parse(conversation)
        written: Any = getattr(conversation, "messages", conversation)
        for message, original in zip(messages, written, strict=True):
            content = original.get("content") if isinstance(original, Mapping) else getattr(original, "content", None)
            if message["role"] == "system" and any(not isinstance(part, str) for part in content or ()):
                message[HAS_TYPED_PARTS] = True
        return messages

    def load_media(self, media: Media, options: Options) -> object:
        if media.modality == "image":
            return load_image(media.source)
        if media.modality == "audio":
            return self._read_audio(media.source, options)
        preprocessor = configure(self.stock, {"video": self._settings("video", options)}).video_processor
        clip = read_clip(media.source, preprocessor, options)
        if "audio" in self.markers and any(map(options.get, AUDIO_FLAGS)):
            if "audio_track" in options:
                clip.soundtrack = Media("audio", options["audio_track"])
            elif not holds_frames(media.source):
                samples = read_track(media.source, audio_preprocessor(self.stock).sampling_rate)
                clip.soundtrack = None if samples is None else Media("audio", media.source, {}, self._whole(samples))
        return clip

    def _read_audio(self, source: object, options: Options) -> object:
        if "sampling_rate" in options and holds_samples(source):
            source = {"array": source, "sampling_rate": options["sampling_rate"]}
        return self._whole(read_audio(source, audio_preprocessor(self.stock).sampling_rate))

    def _whole(self, samples: Any) -> object:
        refuse_cut_audio(self._check, samples)
        return samples

    def with_soundtracks(self, messages: list[Message], options: Options) -> list[Message]:
        """As with transformers' `load_audio_from_video`, a video's audio follows it as an item of its own."""
        if not {"audio", "video"} <= self.markers.keys():
            return messages
        self.read_media(media_of(messages), options)

        def heard(part: str | Media) -> list[str | Media]:
            soundtrack = isinstance(part, Media) and part.modality == "video" and part.loaded.soundtrack
            return [part, soundtrack] if soundtrack else [part]

        return [
            message | {"content": [new for part in message["content"] for new in heard(part)]} for message in messages
        ]

    def tokenize_prompt(
        self, prompt: str, media: list[Media], options: Options, text: TextEncoder, add_bos: bool, close_replies: bool
    ) -> TokenSequence:
        assert isinstance(text, StockTextEncoder)
        prompt, media = text.end_replies(prompt, close_replies), self._in_prompt_order(prompt, media)
        sources = [self._source(item, options) for item in media]
        items = self._items_alone(media, sources) if len(media) > 1 else []
        output = call(self.stock, [prompt], [sources], add_bos)
        if media:
            together = item_of(self._check, sources, output)
            self._check_image_tokens(media, items or [together], options)
            if are_independent(items, together):
                refuse_lost_inputs(items, together.inputs)
            else:
                items = [together]

        ids, in_reply, origins = text.resolve(output["input_ids"][0].tolist(), prompt)
        per_token = {name: values[0, origins] for name, values in self._check.split(output, sources)[0].items()}
        sequence = TokenSequence(ids, [0] * len(ids), in_reply, list(items), token_inputs=per_token)
        self._place_items(sequence)
        return sequence

    def _check_image_tokens(self, media: list[Media], items: list[StockItem], options: Options) -> None:
        for part, item in zip(media, items, strict=True):
            budget = options_for(part, options).get("image_tokens") if part.modality == "image" else None
            if budget and item.length > budget:
                raise InputError(
                    f"`image_tokens` is {budget}, but transformers' {type(self.stock).__name__} gives an image of "
                    f"{part.loaded.width} x {part.loaded.height} pixels {item.length} placeholders, and polyvlm knows "
                    "no option that gives it fewer. Raise `image_tokens`, or crop the image."
                )

    def _in_prompt_order(self, prompt: str, media: list[Media]) -> list[Media]:
        for modality, marker in self.markers.items():
            count = sum(item.modality == modality for item in media)
            if prompt.count(marker) != count:
                raise InputError(
                    f"the messages have {count} {modality}(s), but the chat template writes {prompt.count(marker)} "
                    f"marker(s) `{marker}`. Put all media into user messages."
                )
        return [part for part in locate(prompt, media, self.markers) if isinstance(part, Media)]

    def _source(self, media: Media, options: Options) -> Source:
        """The frames are chosen already, so videos that differ only in that can be processed together."""
        merged = {name: value for name, value in self.item_options(media, options).items() if name not in VIDEO_OPTIONS}
        return Source(media.modality, media.loaded, self._settings(media.modality, merged))

    def _items_alone(self, media: list[Media], sources: list[Source]) -> list[StockItem]:
        """One at a time, so that too many are refused before all their tensors exist."""
        budget, items = Budget(self.tokenizer), []
        for number, (part, source) in enumerate(zip(media, sources, strict=True), 1):
            with located(f"item {number} of {len(media)}"):
                item: Any = part.prepare_once(source.settings, partial(item_alone, self._check, source))
            budget.add(None, item.length)
            items.append(item)
        return items

    def _place_items(self, sequence: TokenSequence) -> None:
        """Fill in the extents and the token types. Each item takes the next of the placeholders."""
        spans = [span for item in sequence.items for span in item.spans]
        placeholders = {self._check.layout(span.modality).placeholder_id for span in spans}
        positions = [position for position, index in enumerate(sequence.ids) if index in placeholders]
        for item in sequence.items:
            length = sum(span.length for span in item.spans)
            taken, positions = positions[:length], positions[length:]
            sequence.extents.append(range(taken[0], taken[-1] + 1))
            types = {self._check.layout(span.modality).placeholder_id: span.modality for span in item.spans}
            for position in taken:
                sequence.token_types[position] = TOKEN_TYPES[types.get(sequence.ids[position], item.spans[0].modality)]

    def pad(
        self, sequences: Sequence[TokenSequence], length: int, side: str, return_tensors: str | None, with_replies: bool
    ) -> BatchFeature:
        data: dict[str, Any] = pad_tokens(sequences, self.padding_id, length, side, return_tensors, with_replies)
        for name, rows in token_inputs(self._check, sequences, length, side).items():
            data[name] = torch.stack(rows) if return_tensors else [row.tolist() for row in rows]
        return BatchFeature(data | media_inputs(self._check, sequences), tensor_type=return_tensors)
