"""MiniCPM-V's tokenizer, under the names that the checkpoints give their remote code."""

from typing import Any

from transformers import TokenizersBackend


class _MiniCPMBackend(TokenizersBackend):
    """Exactly what `tokenizer.json` describes."""

    # Flagged as special, but part of what users ask and the model answers.
    content_tags = tuple(f"<{slash}{name}>" for name in ("ref", "box", "quad", "point") for slash in ("", "/"))

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        # 4.0 has no pad token. 2.5's is "!", which as a special token would vanish from every answer.
        if len(str(kwargs.get("pad_token") or "")) <= 1:
            kwargs["pad_token"] = kwargs.get("eos_token")
        super().__init__(*args, **kwargs)

    # Every decoding method ends in this private one.
    def _decode(self, token_ids: Any, skip_special_tokens: bool = False, *args: Any, **kwargs: Any) -> str:
        if not skip_special_tokens or isinstance(token_ids, dict):
            return super()._decode(token_ids, skip_special_tokens, *args, **kwargs)
        added = self.added_tokens_decoder.items()
        skipped = {index for index, token in added if token.special and token.content not in self.content_tags}
        token_ids = [token_ids] if isinstance(token_ids, int) else token_ids
        return super()._decode([index for index in token_ids if index not in skipped], False, *args, **kwargs)


# transformers rebuilds the tokenizer of a class with an `__init__` of its own, and loses tokens in doing so.
class MiniCPMVTokenizer(_MiniCPMBackend):
    """From 2.5 on."""


class MiniCPMOTokenizer(_MiniCPMBackend):
    """MiniCPM-o."""


class LlamaTokenizerWrapper(_MiniCPMBackend):
    """2.0."""
