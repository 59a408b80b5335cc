"""Short trials that show how a stock processor and its template treat a chat."""

from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch
from PIL import Image
from transformers import ProcessorMixin
from transformers.video_utils import VideoMetadata

from ...configs.base import TOKEN_TYPES
from ...utils.errors import InputError
from ..core.marks import PROBE
from ..core.messages import Options
from ..core.text import TOKENIZER_LOCK
from .calls import Source, audio_preprocessor, call, has_preprocessor, refusals_of
from .video import Clip

TEXT = "x"  # The prompt of a sequence without media, where only the media's inputs are wanted.
TEXT_INPUTS = ("input_ids", "attention_mask")


@dataclass(frozen=True)
class Layout:
    """What a stock processor returns for one modality."""

    placeholder_id: int
    token_input_names: tuple[str, ...]
    media_input_names: tuple[str, ...]


class Check:
    """Each finding is made when it is first needed, so a chat about images never runs the video processor."""

    def __init__(self, stock: ProcessorMixin) -> None:
        self.stock = stock
        self._layouts: dict[str, Layout] = {}
        self._joins: dict[str, bool] = {}

    # The template.

    @cached_property
    def markers(self) -> dict[str, str]:
        """For each modality that both the processor and the template take, what the template writes for an item."""
        tokens = {modality: getattr(self.stock, f"{modality}_token", None) for modality in TOKEN_TYPES}
        return {
            modality: str(token)
            for modality, token in tokens.items()
            if token and has_preprocessor(self.stock, modality) and self._question(modality).count(str(token)) == 1
        }

    @cached_property
    def reply_prefix(self) -> str:
        """The space that some templates write before a finished reply, but not in the generation prompt."""
        opening = self._render(_message("user", TEXT), _message("assistant", PROBE)).partition(PROBE)[0]
        return " " if opening == self._render(_message("user", TEXT), add_generation_prompt=True) + " " else ""

    @cached_property
    def after_reply(self) -> tuple[str, str]:
        """What the template writes after the last reply, and after one that a question follows."""
        chat = (_message("user", TEXT), _message("assistant", PROBE))
        last, earlier = self._render(*chat), self._render(*chat, _message("user", TEXT))
        return last.partition(PROBE)[2].lstrip(), earlier.partition(PROBE)[2].lstrip()

    @cached_property
    def takes_system_as_text(self) -> bool:
        """Whether a system message's content may be a string."""
        return PROBE in self._render({"role": "system", "content": PROBE}, _message("user", TEXT))

    @cached_property
    def takes_system_as_parts(self) -> bool:
        return PROBE in self._render(_message("system", PROBE), _message("user", TEXT))

    def _render(self, *messages: Mapping[str, Any], **kwargs: Any) -> str:
        """The prompt, which is empty if the template refuses the messages."""
        with suppress(InputError), refusals_of(self.stock):
            conversation: Any = list(messages)
            return self.stock.apply_chat_template(conversation, **kwargs)
        return ""

    def _question(self, modality: str) -> str:
        content = [{"type": modality}, {"type": "text", "text": TEXT}]
        return self._render({"role": "user", "content": content}, add_generation_prompt=True)

    # The processor.

    @cached_property
    def text_values(self) -> dict[str, torch.Tensor]:
        """The value that a token of text has in each per-token input, besides the ids and the mask."""
        output = call(self.stock, [" ".join([TEXT] * 8)], [[]])
        names = [name for name in output if name not in TEXT_INPUTS]
        for name in names:
            if not _is_per_token(output, name) or (output[name][0, -4:] != output[name][0, -1]).any():
                raise InputError(
                    f"transformers' {type(self.stock).__name__} returns `{name}`, which polyvlm cannot extend to the "
                    "tokens of a reply. Use another model."
                )
        return {name: output[name][0, -1] for name in names}

    def layout(self, modality: str) -> Layout:
        if modality not in self._layouts:
            self._layouts[modality] = self._find_layout(modality)
        return self._layouts[modality]

    def _find_layout(self, modality: str) -> Layout:
        prompt, tokenizer = self._question(modality), self.stock.tokenizer
        short, long = (call(self.stock, [prompt + end], [[self.example(modality)]]) for end in ("", f" {TEXT}" * 8))
        names = [name for name in short if name not in TEXT_INPUTS]
        per_token = [name for name in names if _is_per_token(short, name) and _is_per_token(long, name)]
        gained = Counter(short["input_ids"][0].tolist()) - Counter(self._ids(prompt))
        added = tokenizer.added_tokens_decoder
        repeated = (index for index, count in gained.most_common() if count > 1 and index in added)
        placeholder = next(repeated, tokenizer.convert_tokens_to_ids(self.markers[modality]))
        return Layout(placeholder, tuple(per_token), tuple(name for name in names if name not in per_token))

    def joins_on_first_axis(self, modality: str) -> bool:
        """Whether a batch's inputs for `modality` are those of its items, one after the other."""
        if modality not in self._joins:
            self._joins[modality] = False
            with suppress(InputError, RuntimeError, TypeError):  # The items' shapes differ, or they are no tensors.
                self._joins[modality] = self._try_joining(modality)
        return self._joins[modality]

    def _try_joining(self, modality: str) -> bool:
        first, second = self.example(modality), self.example(modality, is_large=True)
        batch = self.media_inputs([[first], [], [second, first]])
        alone = [self.media_inputs([[source]]) for source in (first, second)]
        return batch.keys() == alone[0].keys() and all(
            torch.cat([alone[index][name] for index in (0, 1, 0)]).equal(value) for name, value in batch.items()
        )

    def prompt_for(self, sources: Sequence[Source]) -> str:
        return " ".join(self.markers[source.modality] for source in sources) or TEXT

    def media_inputs(self, sources: Sequence[Sequence[Source]]) -> dict[str, Any]:
        """The inputs for the media of a batch whose sequences have `sources`."""
        output = call(self.stock, [self.prompt_for(row) for row in sources], sources)
        return self.split(output, [source for row in sources for source in row])[1]

    def split(self, output: dict[str, Any], sources: Sequence[Source]) -> tuple[dict[str, Any], dict[str, Any]]:
        """The inputs in a call's `output` that have a value for each token, and those that belong to the media."""
        layouts = [self.layout(modality) for modality in {source.modality for source in sources}]
        per_token = {*self.text_values, *(name for layout in layouts for name in layout.token_input_names)}
        media = {name: value for name, value in output.items() if name not in (*TEXT_INPUTS, *per_token)}
        return {name: value for name, value in output.items() if name in per_token}, media

    def example(self, modality: str, settings: Options | None = None, is_large: bool = False) -> Source:
        """Noise of `modality`. The large one has another shape, so that padding shows."""
        random, (height, width) = np.random.default_rng(is_large), (448, 168) if is_large else (112, 140)
        frames = random.integers(0, 256, (4, height, width, 3), dtype=np.uint8)
        loaded: object = Image.fromarray(frames[0])
        if modality == "video":
            loaded = Clip(frames, VideoMetadata(4, 2, width, height, 2, frames_indices=[0, 1, 2, 3]))
        elif modality == "audio":
            length = audio_preprocessor(self.stock).sampling_rate * (1 + is_large)
            loaded = random.uniform(-0.5, 0.5, length).astype(np.float32)
        return Source(modality, loaded, settings or {})

    def _ids(self, text: str) -> list[int]:
        with TOKENIZER_LOCK:
            return self.stock.tokenizer(text)["input_ids"]


def _message(role: str, text: str) -> dict[str, Any]:
    return {"role": role, "content": [{"type": "text", "text": text}]}


def _is_per_token(output: Mapping[str, Any], name: str) -> bool:
    return isinstance(output[name], torch.Tensor) and output[name].shape[:2] == output["input_ids"].shape
