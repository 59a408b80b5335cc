"""Tokenizing a marked prompt, so that a user's text stays text and replies fall on token boundaries."""

import re
from collections.abc import Callable, Iterable, Sequence
from itertools import pairwise
from typing import NamedTuple

from transformers import PreTrainedTokenizerBase

from ..configs.base import TOKEN_TYPES
from .marks import ESCAPE, REPLY_END, REPLY_START, SPAN, any_of, reveal
from .rows import Item, Row, Span

# What a model writes itself, and what templates look for in a reply.
_REPLY_TAG = re.compile(r"think|tool_call|execute_|action_|plugin")
_STRUCTURE = re.compile(f"([{SPAN}{REPLY_START}{REPLY_END}])")


class _Context(NamedTuple):
    """The text since the last span, and its ids."""

    text: str
    ids: list[int]


class TextEncoder:
    """A tokenizer together with what is known about its control tokens and a family's markers."""

    def __init__(self, tokenizer: PreTrainedTokenizerBase, markers: Iterable[str]) -> None:
        self.tokenizer = tokenizer
        added = tokenizer.added_tokens_decoder
        self.added_ids = {token.content: index for index, token in added.items()}
        self.added = any_of(self.added_ids)

        control = {token.content for token in added.values() if token.special and len(token.content) > 1}
        control -= set(getattr(tokenizer, "content_tags", ()))
        control |= {*markers, *(tokenizer.chat_control_tokens or ())}
        self.control_ids = {self.added_ids[token] for token in control if token in self.added_ids}
        self.control = any_of(control)
        self.control_in_reply = any_of(token for token in control if not _REPLY_TAG.search(token))

    def encode(
        self,
        parts: Sequence[str | Item],
        span_ids: Callable[[Span, int], list[int]],
        add_special_tokens: bool,
        close_replies: bool,
    ) -> Row:
        """The row for a prompt's texts and items. `close_replies` adds an end token where the template has none."""
        row = Row(items=[part for part in parts if isinstance(part, Item)])
        prompt = "".join(part.text if isinstance(part, Item) else part for part in parts)
        start = self.tokenizer.bos_token
        if add_special_tokens and start and not prompt.startswith(start) and self._adds_start_token():
            row.extend([self.tokenizer.bos_token_id])

        spans = (span for item in row.items for span in item.spans)
        places: list[range] = []
        in_reply, context = False, _Context("", [])
        for piece in filter(None, _STRUCTURE.split(prompt)):
            if piece == SPAN:
                span = next(spans)
                ids = span_ids(span, len(row.ids))
                places.append(range(len(row.ids), len(row.ids) + len(ids)))
                row.extend(ids, TOKEN_TYPES[span.modality])
                carried = self._carried(context.text) + span.token
                context = _Context(carried, self._ids(carried))
            elif piece in (REPLY_START, REPLY_END):
                if in_reply and close_replies and row.ids[-1] not in self.control_ids:
                    row.extend([self.tokenizer.eos_token_id], in_reply=True)
                in_reply = piece == REPLY_START
            else:
                ids, context = self._encode_after(context, piece)
                row.extend(ids, in_reply=in_reply)

        for item in row.items:
            own, places = places[: len(item.spans)], places[len(item.spans) :]
            row.extents.append(range(own[0].start, own[-1].stop))
        return row

    def _carried(self, text: str) -> str:
        """What of `text` still bears on the tokens after the next control token. With most tokenizers nothing does."""
        return self.tokenizer.open_tags(text) if hasattr(self.tokenizer, "open_tags") else ""

    def _adds_start_token(self) -> bool:
        return self.tokenizer("")["input_ids"][:1] == [self.tokenizer.bos_token_id]

    def _encode_after(self, context: _Context, text: str) -> tuple[list[int], _Context]:
        """The ids that `text` has within the whole prompt.

        The exception is a token that would straddle a reply's edge. It is split, as when the model writes the reply.
        """
        whole = _Context(context.text + text, self._encode(context.text + text))
        known = len(context.ids)
        return whole.ids[known:] if whole.ids[:known] == context.ids else self._continue(text), whole

    def _ids(self, text: str, split_special_tokens: bool = False) -> list[int]:
        options = {"add_special_tokens": False, "split_special_tokens": split_special_tokens, "verbose": False}
        return self.tokenizer(text, **options)["input_ids"]

    def _encode(self, text: str) -> list[int]:
        if ESCAPE not in text:
            return self._ids(text)
        ids: list[int] = []
        carried = ""
        for index, stretch in enumerate(self.added.split(text)):
            if index % 2:
                ids.append(self.added_ids[stretch])
            elif stretch:
                ids += self._spell_out(carried + reveal(stretch))[len(self._ids(carried)) :]
            carried = self._carried(carried + stretch)
        return ids

    def _spell_out(self, text: str) -> list[int]:
        """Ids for `text` with no control token among them."""
        ids = self._ids(text, split_special_tokens=True)
        if self.control_ids.isdisjoint(ids) or not self.control.search(text):
            return ids
        # The token is not flagged as special, or it is an ordinary word of the vocabulary too. Cut it in two.
        cuts = [0, *(match.start() + 1 for match in self.control.finditer(text)), len(text)]
        first, *rest = (text[start:end] for start, end in pairwise(cuts))
        return self._ids(first) + [index for part in rest for index in self._continue(part)]

    def _continue(self, text: str) -> list[int]:
        """Ids for `text` without the space that SentencePiece puts at the start of a string."""
        line_break, ids = self._ids("\n"), self._encode("\n" + text)
        return ids[len(line_break) :] if ids[: len(line_break)] == line_break else self._encode(text)
