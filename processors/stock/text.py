"""Acting on the marks in the ids that a stock processor made of a marked prompt."""

import re
from collections.abc import Collection, Sequence
from itertools import pairwise
from typing import NamedTuple

from ...utils.errors import InputError
from ..core.marks import ESCAPE, REPLY_END, REPLY_START, any_of
from ..core.text import TextEncoder
from .check import Check

_MARK = re.compile(f"[{ESCAPE}{REPLY_START}{REPLY_END}]")
_TAG = re.compile(r"<\S+>|\[\S+\]")
_TILE_TOKEN = r"\W*(img_)?row_\d+_col_\d+\W*"


class Tokens(NamedTuple):
    """For each token its id, whether it is in a reply, and the position in the stock ids that it stems from."""

    ids: list[int]
    in_reply: list[bool]
    origins: list[int]


class StockTextEncoder(TextEncoder):
    """`stop_ids` are those at which `generate` stops. If they are unknown, the template's end of a turn is taken."""

    reply_tag = re.compile(r'(?i)think(?!\|)|channel|tool_call|\[ARGS\]|"')
    reasoning_end = re.compile(r"(?i)[<\[]/think[>\]]|<channel\|>")

    def __init__(self, check: Check, template: str, stop_ids: Collection[int]) -> None:
        tokenizer = check.stock.tokenizer
        added = tokenizer.added_tokens_decoder
        attributes = vars(check.stock) | tokenizer.special_tokens_map
        named = {str(token) for name, token in attributes.items() if name.endswith("_token") and token}
        stops = [added[index].content for index in stop_ids if index in added]
        structure = {*check.markers.values(), *stops, *filter(_TAG.fullmatch, named)}
        # A tag within the trained vocabulary, such as Gemma's `<table>`, is a word unless it structures a chat.
        words = tokenizer.vocab_size
        tags = {token.content: index for index, token in added.items() if _TAG.fullmatch(token.content)}
        control = structure | {tag for tag, index in tags.items() if index >= words or tag in template}
        control |= {tag for tag in tags if "|" in tag or self.reply_tag.search(tag)}
        super().__init__(tokenizer, control, structure, _TILE_TOKEN, template, check.reply_prefix)

        # A template that closes no turn may have a stop token at the start of the next, as GLM's has `<|user|>`.
        matches = map(self.control.match, check.after_reply)
        self.end_of_turn, after_earlier = (match[0] if match else None for match in matches)
        self.stop_tokens = stops or list(filter(None, (after_earlier, tokenizer.eos_token)))
        preferred = (after_earlier, tokenizer.eos_token, *self.stop_tokens)
        self._stop_token = next((token for token in preferred if token and token in self.stop_tokens), "")
        self._stop = any_of(self.stop_tokens)
        self._reply = re.compile(f"{REPLY_START}(.*?){REPLY_END}((?:{self.control.pattern})*)", re.DOTALL)
        self._shown_ids = {index for index, token in added.items() if token.special} - self._hidden_ids

    def decode_reply(self, ids: Sequence[int]) -> str:
        stray = self._stray_tag(ids)
        return super().decode_reply([index for index in ids if index != stray])

    def is_settled(self, ids: Sequence[int], text: str) -> bool:
        return self._stray_tag(ids) is None and super().is_settled(ids, text)

    def _stray_tag(self, ids: Sequence[int]) -> int | None:
        """Special tokens are shown where they enclose reasoning, a tool call or a box. One alone encloses nothing."""
        tags = [index for index in ids if index in self._shown_ids]
        if len(tags) != 1 or ids[0] == tags[0] or self.tokenizer.convert_ids_to_tokens(tags[0]) == "</think>":
            return None
        return tags[0]

    def end_replies(self, prompt: str, add_stop_token: bool) -> str:
        """The marked `prompt` with each reply ending at its first stop token. One that lacks it may get one."""
        last = prompt.rfind(REPLY_START)

        def ended(match: re.Match[str]) -> str:
            reply, following = match[1], match[2]
            if stop := self._stop.search(whole := reply + following):
                reply, following = whole[: stop.end()], whole[stop.end() :]
            elif add_stop_token and (match.start() == last or not reply.endswith(self.end_of_turn or REPLY_END)):
                reply += self._stop_token
            return f"{REPLY_START}{reply}{REPLY_END}{following}"

        return self._reply.sub(ended, prompt)

    def resolve(self, ids: list[int], prompt: str) -> Tokens:
        """The tokens for the marked `prompt`, of which the stock processor made `ids`.

        No token reaches across a control token. So only the stretches between those that hold a mark are tokenized
        again, and all others keep the stock processor's ids.
        """
        if not (marks := len(_MARK.findall(prompt))):
            return Tokens(ids, [False] * len(ids), list(range(len(ids))))
        tokens, in_reply = Tokens([], [], []), False
        starts = (position for position, index in enumerate(ids) if index in self.control_ids and position)
        for start, stop in pairwise([0, *starts, len(ids)]):
            stretch = ids[start:stop]
            text = self._decode(stretch) if len(stretch) > 1 else ""
            flags, origins = [in_reply] * len(stretch), list(range(start, stop))
            if found := _MARK.findall(text):
                encoded = self.encode([REPLY_START * in_reply + self._source_of(stretch, text)], _no_span, False, False)
                stretch, flags, marks = encoded.ids, encoded.in_reply, marks - len(found)
                origins = [start, *[stop - 1] * len(stretch)][: len(stretch)]
                in_reply = next((mark == REPLY_START for mark in reversed(found) if mark != ESCAPE), in_reply)
            tokens.ids.extend(stretch)
            tokens.in_reply.extend(flags)
            tokens.origins.extend(origins)
        if marks:
            raise self._unsupported()
        return tokens

    def _decode(self, ids: list[int]) -> str:
        return str(self.tokenizer.decode(ids, clean_up_tokenization_spaces=False))

    def _source_of(self, ids: list[int], decoded: str) -> str:
        """The text that gives `ids`. Some tokenizers add a space after a control token, and decoding keeps that."""
        control = self.control.match(decoded)
        end = control.end() if control else 0
        for text in (decoded, decoded[:end] + decoded[end:].removeprefix(" "), f"{decoded[:end]} {decoded[end:]}"):
            if self._ids(text) == ids:
                return text
        raise self._unsupported()

    def _unsupported(self) -> InputError:
        return InputError(
            f"the {type(self.tokenizer).__name__} of this model does not decode to the text that it was given, so "
            "replies and typed control tokens cannot be told apart from the rest. Use another model."
        )


def _no_span(*_: object) -> list[int]:
    return []
