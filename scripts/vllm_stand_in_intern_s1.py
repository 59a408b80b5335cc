"""transformers' InternVL classes under the names of Intern-S1's own, for vLLM on a golden."""

from typing import Any

from tokenizers.models import BPE
from transformers import InternVLConfig, InternVLProcessor, InternVLVideoProcessor, Qwen2Tokenizer


class InternS1Config(InternVLConfig):
    model_type = "interns1"


class InternS1Tokenizer(Qwen2Tokenizer):
    """Ordinary text only. The added tokens keep their ids, which lie beyond the scientific vocabularies."""

    def __init__(self, vocab: Any = None, merges: Any = None, **kwargs: Any) -> None:
        if isinstance(vocab, str):
            vocab, merges = BPE.read_file(vocab, merges)
        added = {str(token): index for index, token in kwargs.get("added_tokens_decoder", {}).items()}
        super().__init__(vocab=vocab and vocab | added, merges=merges, **kwargs)


class InternS1VideoProcessor(InternVLVideoProcessor):
    pass


class InternS1Processor(InternVLProcessor):
    pass
