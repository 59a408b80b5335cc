"""The checksums with which a file of predictions shows that a line still answers its example."""

import hashlib
import json
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Protocol

from ..data.checks import media_checksum
from ..data.layouts import Example, options_of, question_of
from ..loading.identity import config_checksum, config_time, weights_identity
from ..processors.core.messages import media_of, parse_messages
from ..processors.core.options import AUDIO_FLAGS
from ..processors.core.processor import MultimodalProcessor
from ..processors.core.task import Task
from ..utils.defaults import Quantization
from .constraints import grammar_of


class Checksums(Protocol):
    @property
    def config(self) -> str:
        """A line's key of this name."""

    def of(self, example: Example) -> str:
        """A line's `checksum`. It leaves the reference out, so that one can be corrected without predicting again."""

    def matches(self, example: Example, checksum: str, config: str | None, written: int) -> bool:
        """Whether a line with these keys is what this run would write. Its file last changed at the time `written`."""


@dataclass
class ModelChecksums:
    """Everything besides the example that decides a local model's reply."""

    model: str
    processor: MultimodalProcessor
    dtype: str
    quantize: str | None
    compile: bool | None
    generate_kwargs: dict[str, float]

    def __post_init__(self) -> None:
        self.config, self._weights = config_checksum(self.model), weights_identity(self.model)

    def of(self, example: Example) -> str:
        return self._checksum(example, self.processor.task.processor_kwargs)

    def matches(self, example: Example, checksum: str, config: str | None, written: int) -> bool:
        if config is not None:
            return (checksum, config) == (self.of(example), self.config)
        # Earlier releases hashed no config, and left a video's audio out without recording that.
        options = self.processor.task.processor_kwargs
        unrecorded = {name: value for name, value in options.items() if (name, value) != (AUDIO_FLAGS[0], False)}
        is_same = checksum in (self.of(example), self._checksum(example, unrecorded))
        return is_same and self._config_time <= written and not self._hears_by_default(example)

    @cached_property
    def _config_time(self) -> int:
        return config_time(self.model)

    @cached_property
    def _grammar(self) -> str | None:
        return grammar_of(self.processor.task.schema, self.processor.task.choices)

    def _checksum(self, example: Example, options: dict[str, object]) -> str:
        settings = [self._weights, self.dtype, self.quantize, self._grammar, options, self.generate_kwargs]
        # Only `--compile` puts a quantized decoder's head in 8 bits. Otherwise compiling changes only the rounding.
        if self.compile and self.quantize in list(Quantization):
            settings.append("compile")
        return example_checksum(settings, self.processor.task, example)

    def _hears_by_default(self, example: Example) -> bool:
        options = options_of(example, self.processor.task.processor_kwargs)
        videos = [media for media in media_of(parse_messages(question_of(example))) if media.modality == "video"]
        is_open = any({*options, *video.options}.isdisjoint(AUDIO_FLAGS) for video in videos)
        return is_open and "audio" in self.processor.markers


def example_checksum(settings: Sequence[object], task: Task, example: Example) -> str:
    """A hash of `settings` and of the question that `task` makes of `example`, with its media."""
    question = question_of(example)
    asked: list[object] = [question, example.get("tools"), example.get("chat_template_kwargs")]
    if task.complete(parsed := parse_messages(question)) != parsed:
        asked += [task.system, task.prompt, task.prompt_prefix]
    text = json.dumps([settings, asked, media_checksum(example)], sort_keys=True, default=_stand_in)
    return hashlib.sha256(text.encode()).hexdigest()[:16]


def _stand_in(value: object) -> str:
    return hashlib.sha256(value).hexdigest() if isinstance(value, bytes) else str(value)
