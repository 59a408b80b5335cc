"""Keeping a reply to a JSON schema, or to one of some labels, with llguidance."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from llguidance import LLMatcher
from transformers import LogitsProcessor

from ..processors.core.processor import MultimodalProcessor
from ..processors.core.replies import common_length
from ..utils.errors import InputError
from .schema_trial import find_problem
from .vocabulary import drops_first_space, vocabulary_of

Schema = Mapping[str, object] | type  # The second is a pydantic model.

# With unlimited white space, a small model may never write anything else.
_WHITE_SPACE = {"whitespace_pattern": r"[ \n\t]{1,40}"}
_KEYWORDS = {"type", "properties", "items", "prefixItems", "enum", "const", "anyOf", "oneOf", "allOf", "$ref"}


def schema_dict(schema: Schema | None) -> Any:
    """The JSON schema of a pydantic model. Any other value stays as it is."""
    return schema.model_json_schema() if schema is not None and hasattr(schema, "model_json_schema") else schema


def grammar_of(schema: Schema | None, choices: Sequence[str] | None) -> str | None:
    """The right-hand side of a Lark rule for all replies that are allowed, or None if every reply is."""
    if schema is not None and choices is not None:
        raise InputError("a schema does not go with choices. Leave one of them out.")
    if choices is not None:
        if not isinstance(choices, list | tuple) or not choices or not all(isinstance(c, str) and c for c in choices):
            raise InputError(f"`choices` is {choices!r}. Give a list of texts, none of them empty.")
        return f"({' | '.join(json.dumps(choice, ensure_ascii=False) for choice in choices)})"
    if schema is None:
        return None
    content = schema_dict(schema)
    return checked(json_rule(content), {"": content})


def json_rule(schema: object) -> str:
    """The part of a Lark rule for the JSON that follows `schema`. It is not `checked` yet."""
    if not isinstance(schema, Mapping) or (schema and _KEYWORDS.isdisjoint(schema)):
        raise InputError(
            "the schema has no `type`, so it would allow any reply. Give a pydantic model, or a JSON schema such as "
            '{"type": "object", "properties": {"total": {"type": "number"}}}.'
        )
    try:
        return f"%json {json.dumps({'x-guidance': _WHITE_SPACE, **schema}, allow_nan=False)}"
    except (TypeError, ValueError) as error:
        raise InputError(f"the schema is not JSON ({error}). Write types as text, such as 'string'.") from None
    except RecursionError:
        raise InputError("the schema is nested too deeply. Simplify it.") from None


def checked(grammar: str, schemas: Mapping[str, Mapping[str, object]]) -> str:
    """Return `grammar`, or refuse it if it cannot be enforced. `schemas` are those of its `json_rule`s, by name."""
    if problem := find_problem(grammar, {name: dict(schema) for name, schema in schemas.items()}):
        raise InputError(f"the schema cannot be enforced ({problem}). Correct that, or leave it out.")
    return grammar


class GrammarProcessor(LogitsProcessor):
    """Forbids the tokens that `grammar` does not allow next, after the first `start` ids of each sequence."""

    def __init__(self, grammar: str, processor: MultimodalProcessor, stop_ids: Sequence[int], start: int = 0) -> None:
        if not stop_ids:
            raise InputError("a constrained reply needs a token that ends it. Pass `eos_token_id`.")
        self.grammar, self.processor, self.stop_ids = grammar, processor, tuple(stop_ids)
        self.start = start
        self.matchers: list[tuple[LLMatcher, list[int]]] = []  # Per sequence, with the ids that it has read.

    def __call__(self, input_ids: torch.Tensor, scores: torch.Tensor) -> Any:
        if not self.matchers:
            first = self._matcher(scores.shape[1])
            self.matchers = [(first.deep_copy(), []) for _ in input_ids]
        replies = input_ids[:, self.start :].tolist()
        masks = [self._allowed(*state, ids, scores.shape[1]) for state, ids in zip(self.matchers, replies, strict=True)]
        allowed = torch.stack(masks).to(scores.device)
        scores = scores.masked_fill(~allowed, -torch.inf)
        # Where another option, such as `min_new_tokens`, forbids all that is allowed, the grammar wins.
        return scores.masked_fill(allowed & scores.isneginf().all(-1, keepdim=True), 0)

    def _matcher(self, vocabulary_size: int) -> LLMatcher:
        vocabulary = vocabulary_of(self.processor.tokenizer, vocabulary_size, self.stop_ids)
        start = 'start: " "?' if drops_first_space(self.processor.text_encoder(), vocabulary) else "start:"
        return LLMatcher(vocabulary, f"{start} {self.grammar}", log_level=0)

    def _allowed(self, matcher: LLMatcher, read: list[int], ids: list[int], size: int) -> torch.Tensor:
        """The mask of allowed tokens. Beams swap places and drafts are rejected, so the matcher may first roll back."""
        if set(ids).isdisjoint(self.stop_ids):
            kept = common_length(read, ids)
            if kept < len(read):
                matcher.rollback(len(read) - kept)
            read[:] = ids[: kept + matcher.try_consume_tokens(ids[kept:])]
        is_open = read == ids
        mask = bytearray(matcher.compute_logit_bias() if is_open else b"")
        if matcher.is_error():
            raise InputError(f"the schema cannot be enforced ({matcher.get_error().splitlines()[0]}). Simplify it.")
        if is_open:
            return torch.frombuffer(mask, dtype=torch.uint8)[:size] > 0
        return torch.isin(torch.arange(size), torch.tensor(self.stop_ids))
