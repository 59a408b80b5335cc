"""llguidance's view of a tokenizer, which knows the bytes of each token."""

import json
from collections.abc import Sequence
from functools import lru_cache

from llguidance import LLTokenizer
from transformers import PreTrainedTokenizerBase

from ..processors.core.text import TextEncoder


def vocabulary_of(tokenizer: PreTrainedTokenizerBase, size: int, stop_ids: Sequence[int]) -> LLTokenizer:
    """`size` is the width of the model's logits. Building it takes about a second, so the last two are kept."""
    # The length is in the key because tokens may have been added since.
    return _vocabulary(tokenizer, len(tokenizer), size, tuple(stop_ids))


def drops_first_space(decoder: TextEncoder, vocabulary: LLTokenizer) -> bool:
    """Some families begin a reply with a space that is no part of its text."""
    return decoder.decode_reply(vocabulary.tokenize_str(" a")) == "a"


@lru_cache(maxsize=2)
def _vocabulary(tokenizer: PreTrainedTokenizerBase, length: int, size: int, stop_ids: tuple[int, ...]) -> LLTokenizer:
    backend = getattr(tokenizer, "text_tokenizer", None) or tokenizer.backend_tokenizer
    content = json.loads(backend.to_str()) | {"padding": None, "truncation": None}
    flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False) | {"special": True}
    lacking = range(backend.get_vocab_size(), max(stop_ids) + 1)
    content["added_tokens"] += [{"id": index, "content": f"<|token {index}|>", **flags} for index in lacking]
    size = max(size, max(backend.get_vocab().values()) + 1)
    return LLTokenizer(json.dumps(content), n_vocab=size, eos_token=list(stop_ids))
