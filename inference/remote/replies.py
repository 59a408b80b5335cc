"""Reading a server's answer. Only a whole reply becomes a prediction."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Annotated, cast

from pydantic import BaseModel, Field, ValidationError

from ..confidence import IMPOSSIBLE, Confidence, TokenLogprob, confidence_of
from ..request import FinishReason
from .endpoint import Failed, Refused
from .server import Engine

_STOPS = ("stop", "eos", "eos_token", "stop_sequence", "end_turn")
_Probability = Annotated[float, Field(ge=0, le=1)]


class _Token(BaseModel):
    token: str = ""
    logprob: float | None = None
    content: list[Annotated[int, Field(ge=0, le=255)]] | None = Field(None, alias="bytes")
    top_logprobs: list["_Token"] | None = None

    def converted(self) -> TokenLogprob:
        content = bytes(self.content) if self.content else self.token.encode(errors="replace")
        others = [other.converted() for other in self.top_logprobs or ()]
        return TokenLogprob(content, IMPOSSIBLE if self.logprob is None else self.logprob, others)


class _Logprobs(BaseModel):
    content: list[_Token] | None = None


class _Message(BaseModel):
    content: str | None = None
    refusal: str | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None


class _Choice(BaseModel):
    message: _Message
    finish_reason: str
    logprobs: _Logprobs | None = None
    # Only `polyvlm serve` has these.
    confidence: _Probability | None = None
    probabilities: dict[str, _Probability] | None = None
    field_confidence: dict[str, _Probability] | None = None


class _Completion(BaseModel):
    choices: list[_Choice] = Field(min_length=1)


@dataclass(frozen=True)
class Reply:
    text: str
    finish_reason: FinishReason
    confidence: Confidence


def read_reply(answer: bytes, schema: Mapping[str, object] | None, engine: Engine) -> Reply:
    """A known engine's empty reply is the model's own. A hosted service also gives one for a fault."""
    try:
        choice = _Completion.model_validate_json(answer).choices[0]
    except ValidationError:
        raise Failed("the server's answer was cut, or is no chat completion") from None
    message, reason = choice.message, choice.finish_reason
    if message.refusal or reason == "content_filter":
        raise Refused(f"the model refused to answer ({message.refusal or reason}).")
    if reason not in (*_STOPS, "length"):
        raise Failed("the server broke its reply off")
    may_be_empty = engine != Engine.other and not (message.reasoning_content or message.reasoning)
    if message.content is None or not (message.content.strip() or may_be_empty):
        if reason == "length":
            raise Refused("the model used up `--max-new-tokens` before its reply began. Raise that.")
        raise Failed("the server's reply was empty")
    confidence = cast(Confidence, choice.model_dump(include=set(Confidence.__annotations__), exclude_none=True))
    if not confidence and choice.logprobs and choice.logprobs.content:
        tokens = _tokens_of(message.content, [token.converted() for token in choice.logprobs.content])
        confidence = confidence_of(tokens, schema) if tokens else Confidence()
    # Some models begin each reply with a space, which is no part of its text.
    text = message.content if engine == Engine.polyvlm else message.content.removeprefix(" ")
    return Reply(text, "length" if reason == "length" else "stop", confidence)


def _tokens_of(text: str, tokens: Sequence[TokenLogprob]) -> list[TokenLogprob]:
    """Those that spell `text`, and the stop token without its bytes. Some servers also list those of the reasoning.

    There are none if the tokens spell something else, since a confidence would then be wrong.
    """
    content = text.strip().encode(errors="replace")
    spelled = b"".join(token.bytes for token in tokens)
    # The last token may be the stop token, whose name can hold a short reply, as "<end>" holds "n".
    first = spelled.rfind(content, 0, len(spelled) - len(tokens[-1].bytes))
    if (tokens[-1].bytes.strip() and content.endswith(tokens[-1].bytes.strip())) or first < 0:
        first = spelled.rfind(content)
    kept, start = [], 0
    for token in tokens if first >= 0 else ():
        if start >= first + len(content):
            kept.append(token._replace(bytes=b""))
        elif start + len(token.bytes) > first:
            kept.append(token)
        start += len(token.bytes)
    return kept
