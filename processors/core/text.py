"""Tokenizing a marked prompt, so that a user's text stays text and replies fall on token boundaries."""

import re
from collections.abc import Callable, Iterable, Sequence
from itertools import pairwise
from threading import RLock
from typing import NamedTuple

from transformers import PreTrainedTokenizerBase

from ...configs.base import TOKEN_TYPES
from .marks import ESCAPE, REPLY_END, REPLY_START, SPAN, any_of, reveal
from .sequences import Item, Span, TokenSequence

# A role's own token, and the turn and media markers of Qwen's vocabulary, which four of the families have.
_RESERVED = r"\W+(?i:system|user|assistant|tool)\W+|<\|(endoftext|im_start|im_end)\|>"
_RESERVED += r"|<\|(vision|image|video|audio)_(start|end|bos|eos|pad)\|>"
_EMPTY_REASONING = re.compile(r"\A\s*(<think>\s*)?</think>\s*")
_STRUCTURE = re.compile(f"([{SPAN}{REPLY_START}{REPLY_END}])")

# A call stores its options, such as padding, in the tokenizer. So one in another thread could change them midway.
TOKENIZER_LOCK = RLock()


class _Context(NamedTuple):
    """The text since the last span or reply, and its ids."""

    text: str
    ids: list[int]


class TextEncoder:
    """A tokenizer together with what is known about its control tokens.

    The control tokens are its special tokens and the family's `markers`. In a reply, only turn markers and media
    placeholders count: the `placeholders`, the tokens that `template` writes, and those that `reserved` matches.
    """

    # The tags that a model writes itself, and that templates look for in a reply.
    reply_tag = re.compile(r"think|tool_call|execute_|action_|plugin")
    reasoning_end = re.compile("</think>")

    def __init__(
        self,
        tokenizer: PreTrainedTokenizerBase,
        markers: Iterable[str],
        placeholders: Iterable[str],
        reserved: str,
        template: str,
        reply_prefix: str,
    ) -> None:
        self.tokenizer, self.reply_prefix = tokenizer, reply_prefix
        added = tokenizer.added_tokens_decoder
        self.added_ids = {token.content: index for index, token in added.items()}
        self.added = any_of(self.added_ids)

        special = {token.content for token in added.values() if token.special}
        control = {token for token in special if len(token) > 1} - set(getattr(tokenizer, "content_tags", ()))
        control |= {*markers, *(tokenizer.chat_control_tokens or ())}
        self.control_ids = self._ids_of(control)
        self.control = any_of(control)

        named = (getattr(tokenizer, f"{name}_token") for name in ("bos", "eos", "pad", "unk"))
        written = {*self.control.findall(template), *(tokenizer.chat_control_tokens or ())}
        in_reply = {*named, *placeholders, *(token for token in written if not self.reply_tag.search(token))}
        in_reply = control & in_reply.union(filter(re.compile(f"{_RESERVED}|{reserved}").fullmatch, control))
        self.control_in_reply = any_of(in_reply)
        self._closing_ids, self._hidden_ids = self._ids_of(in_reply), self._ids_of(in_reply & special)

    def _ids_of(self, tokens: Iterable[str]) -> set[int]:
        return {self.added_ids[token] for token in tokens if token in self.added_ids}

    def decode_reply(self, ids: Sequence[int]) -> str:
        """The text of a generated reply, without turn markers, placeholders and an empty reasoning block."""
        shown = [index for index in ids if index not in self._hidden_ids]
        text = str(self.tokenizer.decode(shown, clean_up_tokenization_spaces=False))
        return _EMPTY_REASONING.sub("", text.removeprefix(self.reply_prefix))

    def is_settled(self, ids: Sequence[int], text: str) -> bool:
        """Whether no further token can change the `text` of `ids`. SentencePiece decodes a run of bytes as a whole."""
        if "<think></think>".startswith(start := "".join(text.split())) or "</think>".startswith(start):
            return False  # It may become an empty reasoning block.
        token = str(self.tokenizer.convert_ids_to_tokens(ids[-1]) or "<0x")
        return not (ids[-1] in self._hidden_ids or token.startswith("<0x") or text.endswith("\ufffd"))

    def encode(
        self,
        parts: Sequence[str | Item],
        span_ids: Callable[[Span, int], list[int]],
        add_special_tokens: bool,
        close_replies: bool,
    ) -> TokenSequence:
        """The sequence for a prompt's texts and items. `close_replies` adds the end tokens that a template lacks."""
        sequence = TokenSequence(items=[part for part in parts if isinstance(part, Item)])
        prompt = "".join(part.text if isinstance(part, Item) else part for part in parts)
        start = self.tokenizer.bos_token
        if add_special_tokens and start and not prompt.startswith(start) and self._adds_start_token():
            sequence.extend([self.tokenizer.bos_token_id])

        spans = (span for item in sequence.items for span in item.spans)
        places: list[range] = []
        in_reply, after_reply, context = False, False, _Context("", [])
        for piece in filter(None, _STRUCTURE.split(prompt)):
            if piece == SPAN:
                span = next(spans)
                ids = span_ids(span, len(sequence.ids))
                places.append(range(len(sequence.ids), len(sequence.ids) + len(ids)))
                sequence.extend(ids, TOKEN_TYPES[span.modality])
                context = self._start_again(context, span.token)
            elif piece in (REPLY_START, REPLY_END):
                if in_reply and close_replies and sequence.ids[-1] not in self._closing_ids:
                    sequence.extend([self.tokenizer.eos_token_id], in_reply=True)
                in_reply, after_reply = piece == REPLY_START, piece == REPLY_END
            else:
                ids, whole = self._encode_after(context, piece)
                sequence.extend(ids, in_reply=in_reply)
                context, after_reply = self._start_again(context, piece) if after_reply else whole, False

        for item in sequence.items:
            item_places, places = places[: len(item.spans)], places[len(item.spans) :]
            sequence.extents.append(range(item_places[0].start, item_places[-1].stop))
        return sequence

    def _start_again(self, before: _Context, text: str) -> _Context:
        """A context of `text` alone, so that the earlier turns are not tokenized once more for each later one."""
        text = self._open_tags(before.text) + text
        return _Context(text, self._encode(text))

    def _open_tags(self, text: str) -> str:
        """The tags in `text` that still affect the tokens after the next control token. Most tokenizers have none."""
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
        with TOKENIZER_LOCK:
            return self.tokenizer(text, **options)["input_ids"]

    def _encode(self, text: str) -> list[int]:
        if ESCAPE not in text:
            return self._ids(text)
        ids: list[int] = []
        open_tags = ""
        for index, stretch in enumerate(self.added.split(text)):
            if index % 2:
                ids.append(self.added_ids[stretch])
            elif stretch:
                ids += self._spell_out(open_tags + reveal(stretch))[len(self._ids(open_tags)) :]
            open_tags = self._open_tags(open_tags + stretch)
        return ids

    def _spell_out(self, text: str) -> list[int]:
        """Ids for `text` with no control token among them."""
        ids = self._ids(text, split_special_tokens=True)
        if self.control_ids.isdisjoint(ids) or not self.control.search(text):
            return ids
        # The token is not flagged as special, or it is an ordinary word of the vocabulary too. Cut it in two.
        cuts = [0, *(match.start() + 1 for match in self.control.finditer(text)), len(text)]
        first, *later = (text[start:end] for start, end in pairwise(cuts))
        return self._ids(first) + [index for part in later for index in self._continue(part)]

    def _continue(self, text: str) -> list[int]:
        """Ids for `text` without the space that SentencePiece puts at the start of a string."""
        line_break, ids = self._ids("\n"), self._encode("\n" + text)
        return ids[len(line_break) :] if ids[: len(line_break)] == line_break else self._encode(text)
