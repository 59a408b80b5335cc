"""Checking a prompt against the limits before its memory is allocated."""

from collections.abc import Sequence

from PIL import Image
from transformers import PreTrainedTokenizerBase

from .limits import enforce, is_set, limits

_PIECE = 2**14  # Characters. Tokenizing takes hundreds of bytes for each, so a long text is counted in pieces.
_SEAM = 8  # The tokens that a cut between two pieces may add.
_NO_CONTEXT = 10**12  # A tokenizer without a `model_max_length` reports more than this.


class Budget:
    """The tokens and the bytes of images that a prompt has used so far."""

    def __init__(self, tokenizer: PreTrainedTokenizerBase) -> None:
        self.tokenizer, self.tokens, self.image_bytes = tokenizer, 0, 0
        self.max_tokens = limits.prompt_tokens
        if not is_set("prompt_tokens") and tokenizer.model_max_length < _NO_CONTEXT:
            self.max_tokens = max(self.max_tokens, tokenizer.model_max_length)

    def check_tokens(self, tokens: int) -> None:
        remedy = "Shorten the text, use fewer or smaller images and frames"
        enforce("prompt_tokens", tokens, "the prompt has at least", remedy, self.max_tokens)

    def check_texts(self, texts: Sequence[str]) -> None:
        """Refuse texts that are too long. Tokenizing stops as soon as the limit is passed."""
        if sum(map(len, texts)) <= self.max_tokens:
            return
        tokens = 0
        for piece in (text[start : start + _PIECE] for text in texts for start in range(0, len(text), _PIECE)):
            ids = self.tokenizer(piece, add_special_tokens=False, verbose=False)["input_ids"]
            tokens += len(ids) - _SEAM * (len(piece) == _PIECE)
            self.check_tokens(tokens)

    def check_count(self, items: int) -> None:
        enforce("media_per_prompt", items, "the prompt has", "Split it")

    def add(self, loaded: object, tokens: int) -> None:
        """Count an item that was just read."""
        self.tokens += tokens
        self.check_tokens(self.tokens)
        if isinstance(loaded, Image.Image):
            self.image_bytes += 3 * loaded.width * loaded.height
            enforce("decoded_bytes", self.image_bytes, "the prompt's images take at least", "Scale them down")
