"""Checking that a checkpoint's tokenizer has the tokens that its model needs."""

from collections.abc import Collection

from transformers import PreTrainedTokenizerBase

from ...configs.base import MultimodalConfig
from ...utils.errors import InputError

REMEDY = "Use the tokenizer files that came with the model."


def check_vocabulary(
    tokenizer: PreTrainedTokenizerBase, tokens: Collection[str], config: MultimodalConfig | None
) -> None:
    """Refuse a tokenizer that lacks one of `tokens`, or gives them other ids than `config`, which may be None."""
    ids = {token: tokenizer.convert_tokens_to_ids(token) for token in tokens}
    for token, index in ids.items():
        if index is None or tokenizer.convert_ids_to_tokens(index) != token:
            raise InputError(f"the tokenizer lacks the placeholder token `{token}`. {REMEDY}")
        # A tokenizer appends a special token that its settings name and its vocabulary lacks.
        if config is not None and index >= config.get_text_config().vocab_size:
            raise InputError(f"the tokenizer puts the placeholder token `{token}` beyond the model's ids. {REMEDY}")
    for modality in () if config is None else config.supported_modalities:
        expected = getattr(config, f"{modality}_token_id", None)
        if expected is not None and expected not in ids.values():
            raise InputError(
                f"the config gives the {modality} placeholder the id {expected}, but the tokenizer has {ids}. {REMEDY}"
            )
