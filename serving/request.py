"""The body of a request to `/v1/chat/completions`. A field that would change the reply is used or refused."""

from collections.abc import Collection
from difflib import get_close_matches
from functools import lru_cache
from logging import getLogger
from typing import Annotated, ClassVar, Literal, Self

from pydantic import BaseModel, Field, ValidationError, field_validator, model_validator

from ..processors.core.messages import LISTED_KEYS
from ..utils.errors import InputError
from .settings import Refusal

_MOST_FIELDS = 100  # In one object.
_MOST_LABEL_CHARACTERS = 20_000
# OpenAI's fields that do not bear on the reply. Others that the server does not know are left out with a warning.
_IGNORED = ("user", "metadata", "store", "service_tier", "safety_identifier", "prompt_cache_key", "prediction")
_IGNORED_IN_MESSAGES = ("name", "parsed", "refusal", "annotations", "id")
# These are taken only with a value that asks for nothing.
_NEUTRAL = {"n": 1, "best_of": 1, "modalities": ["text"], "repeat_penalty": 1, "length_penalty": 1, "num_beams": 1}
# The fields of OpenAI, vLLM, llama.cpp and transformers that would change the reply. They must be empty, 0 or false.
_UNSUPPORTED = (
    *("logit_bias", "audio", "functions", "function_call", "web_search_options", "documents", "chat_template"),
    *("guided_json", "guided_choice", "guided_regex", "guided_grammar", "grammar", "json_schema", "format"),
    *("use_beam_search", "min_tokens", "ignore_eos", "stop_token_ids", "bad_words", "allowed_token_ids", "echo"),
    *("continue_final_message", "truncate_prompt_tokens", "prompt_logprobs", "mirostat", "dry_multiplier", "top_a"),
    *("max_new_tokens", "max_output_tokens", "n_predict", "generation_config", "options", "system", "prompt"),
    *LISTED_KEYS,
)


class _Url(BaseModel):
    url: str


class _ImageUrl(_Url):
    detail: Literal["auto", "low", "high", "original"] | None = None


class _Audio(BaseModel):
    data: str  # The content says what its `format` is.


class _File(BaseModel):
    file_data: str
    pages: str | int | None = None


class TextPart(BaseModel):
    type: Literal["text"]
    text: str


class ImagePart(BaseModel):
    type: Literal["image_url"]
    image_url: _ImageUrl


class VideoPart(BaseModel):
    type: Literal["video_url"]
    video_url: _Url


class AudioPart(BaseModel):
    type: Literal["input_audio"]
    input_audio: _Audio


class FilePart(BaseModel):
    type: Literal["file"]
    file: _File


Part = Annotated[TextPart | ImagePart | VideoPart | AudioPart | FilePart, Field(discriminator="type")]


class _Body(BaseModel, extra="forbid", allow_inf_nan=False):
    """A field that is null counts as absent."""

    @model_validator(mode="before")
    @classmethod
    def _without_unset(cls, fields: object) -> object:
        if not isinstance(fields, dict):
            return fields
        if len(fields) > _MOST_FIELDS:
            raise ValueError(f"it has more than {_MOST_FIELDS} fields")
        return {key: value for key, value in fields.items() if value is not None and cls._matters(key, value)}

    @classmethod
    def _matters(cls, key: str, value: object) -> bool:
        return True


class _OpenBody(_Body):
    """Clients send fields of their own. Only one that would change the reply, or that is misspelled, is refused."""

    ignored: ClassVar[Collection[str]] = ()

    @classmethod
    def _matters(cls, key: str, value: object) -> bool:
        if key in cls.model_fields or key in cls.ignored:
            return key in cls.model_fields
        if key in _NEUTRAL or key in _UNSUPPORTED:
            return value != _NEUTRAL[key] if key in _NEUTRAL else bool(value)
        if known := get_close_matches(key[:100].lower(), cls.model_fields, 1, cutoff=0.85):
            raise ValueError(f"the field `{key[:100]}` is unknown, and looks like `{known[0]}`")
        _warn_once(key[:100])
        return False


@lru_cache(maxsize=1024)
def _warn_once(field: str) -> None:
    getLogger("polyvlm").warning("A request has the unknown field %r, which is ignored.", field)


class CalledFunction(BaseModel):
    name: str
    arguments: str = "{}"  # JSON, as the model wrote it.


class ToolCall(BaseModel):
    id: str = ""
    type: Literal["function"] = "function"
    function: CalledFunction


class RequestMessage(_OpenBody):
    ignored = _IGNORED_IN_MESSAGES

    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: list[Part] = Field([], fail_fast=True)
    reasoning_content: str | None = None
    tool_calls: list[ToolCall] = Field([], fail_fast=True)
    tool_call_id: str | None = None

    @field_validator("content", mode="before")
    @classmethod
    def _as_parts(cls, content: object) -> object:
        return [{"type": "text", "text": content}] if isinstance(content, str) else content

    @model_validator(mode="after")
    def _check_role(self) -> Self:
        if not self.content and self.role not in ("assistant", "tool"):
            raise ValueError("it has no `content`")
        if self.tool_calls and self.role != "assistant":
            raise ValueError("only the assistant's messages have `tool_calls`")
        return self


class _FunctionName(BaseModel):
    name: str = Field(pattern=r"^[\w.:-]{1,128}$")


class Function(_FunctionName):
    description: str | None = None
    parameters: dict[str, object] | None = None


class Tool(BaseModel):
    type: Literal["function"]
    function: Function


class NamedChoice(BaseModel):
    type: Literal["function"]
    function: _FunctionName


class _StructuredOutputs(_Body):
    """This is vLLM's field, since OpenAI's API cannot keep a reply to one of some labels."""

    choice: list[Annotated[str, Field(min_length=1, max_length=200)]] = Field(
        min_length=1, max_length=1000, fail_fast=True
    )

    @field_validator("choice")
    @classmethod
    def _check_length(cls, labels: list[str]) -> list[str]:
        if sum(map(len, labels)) > _MOST_LABEL_CHARACTERS:  # The model scores every token of every label.
            raise ValueError(f"the labels have more than {_MOST_LABEL_CHARACTERS:,} characters in all")
        return labels


class _JsonSchema(BaseModel):
    content: dict[str, object] = Field(alias="schema")


class _ResponseFormat(_Body):
    type: Literal["text", "json_object", "json_schema"] = "text"
    json_schema: _JsonSchema | None = None

    def reply_schema(self) -> dict[str, object] | None:
        if (self.type == "json_schema") != (self.json_schema is not None):
            raise InputError("`response_format` needs both the type `json_schema` and a `json_schema`, or neither.")
        if self.json_schema:
            return self.json_schema.content
        return {"type": "object"} if self.type == "json_object" else None


class _StreamOptions(BaseModel):
    include_usage: bool | None = False


class _TemplateOptions(_Body):
    enable_thinking: bool | None = None


class ChatRequest(_OpenBody):
    ignored = _IGNORED

    messages: list[RequestMessage] = Field(min_length=1, fail_fast=True)
    model: str = ""
    stream: bool = False
    stream_options: _StreamOptions = _StreamOptions()
    max_tokens: int | None = Field(None, ge=1)
    max_completion_tokens: int | None = Field(None, ge=1)
    stop: list[Annotated[str, Field(min_length=1, max_length=256)]] = Field([], max_length=16)
    temperature: float | None = Field(None, ge=0, le=2)
    top_p: float | None = Field(None, ge=0, le=1)
    top_k: int | None = Field(None, ge=-1)
    min_p: float | None = Field(None, ge=0, le=1)
    seed: int | None = None
    presence_penalty: float = Field(0, ge=-2, le=2)
    frequency_penalty: float = Field(0, ge=-2, le=2)
    repetition_penalty: float | None = Field(None, ge=0.1, le=10)
    response_format: _ResponseFormat | None = None  # None leaves it to the task.
    structured_outputs: _StructuredOutputs | None = None
    tools: list[Tool] = Field([], max_length=128)
    tool_choice: NamedChoice | Literal["auto", "none", "required"] = "auto"
    parallel_tool_calls: bool = True
    logprobs: bool = False
    top_logprobs: int = Field(0, ge=0, le=20)
    reasoning_effort: str | None = None
    chat_template_kwargs: _TemplateOptions = _TemplateOptions()
    task: Literal["none"] | None = None  # As `--task none`, for a client that applies a task itself.
    mm_processor_kwargs: dict[str, object] = {}  # vLLM's name for the processor's options.

    @field_validator("stop", mode="before")
    @classmethod
    def _as_list(cls, stop: object) -> object:
        return [stop] if isinstance(stop, str) else stop

    @model_validator(mode="after")
    def _check_pairs(self) -> Self:
        if self.top_logprobs and not self.logprobs:
            raise ValueError("`top_logprobs` needs `logprobs` to be true")
        if self.structured_outputs and self.response_format and self.response_format.type != "text":
            raise ValueError("`structured_outputs` does not go with `response_format`")
        return self

    @classmethod
    def parse(cls, body: bytes | dict[str, object]) -> Self:
        try:
            return cls.model_validate_json(body) if isinstance(body, bytes) else cls.model_validate(body)
        except ValidationError as error:
            first = error.errors(include_input=False)[0]
            place = ".".join(map(str, first["loc"]))[:200]
            cause = first["msg"].removeprefix("Value error, ")[:300]
            cause = "this server does not support it" if first["type"] == "extra_forbidden" else cause
            raise Refusal(400, f"{f'`{place}`' if place else 'the body'}: {cause}.", param=place or None) from None
