"""The body of a request to `/v1/chat/completions`. A field that would change the reply is used or refused."""

from typing import Annotated, Literal, Self

from pydantic import BaseModel, Field, ValidationError, field_validator, model_validator

from ..utils.errors import InputError
from .settings import Refusal

# These do not bear on the reply.
_IGNORED = {"user", "metadata", "store", "service_tier", "safety_identifier", "prompt_cache_key", "parallel_tool_calls"}
# These are taken only with a value that asks for nothing.
_NEUTRAL = {"n": 1, "logprobs": False, "top_logprobs": 0, "logit_bias": {}, "tools": [], "modalities": ["text"]}


class _Url(BaseModel):
    url: str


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
    image_url: _Url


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
    @model_validator(mode="before")
    @classmethod
    def _without_unset(cls, fields: object) -> object:
        if not isinstance(fields, dict):
            return fields
        return {key: value for key, value in fields.items() if value is not None and cls._matters(key, value)}

    @staticmethod
    def _matters(key: str, value: object) -> bool:
        return True


class RequestMessage(_Body):
    role: Literal["system", "developer", "user", "assistant"]
    content: list[Part] = Field(min_length=1, fail_fast=True)

    @field_validator("content", mode="before")
    @classmethod
    def _as_parts(cls, content: object) -> object:
        return [{"type": "text", "text": content}] if isinstance(content, str) else content

    @staticmethod
    def _matters(key: str, value: object) -> bool:
        # `parsed` repeats the content, in the message that the `openai` client's `parse` returns.
        return key not in ("name", "parsed") and (key == "content" or value != [])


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


class ChatRequest(_Body):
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
    seed: int | None = None
    presence_penalty: float = Field(0, ge=-2, le=2)
    frequency_penalty: float = Field(0, ge=-2, le=2)
    repetition_penalty: float | None = Field(None, ge=0.1, le=10)
    response_format: _ResponseFormat | None = None  # None leaves it to the task.
    chat_template_kwargs: _TemplateOptions = _TemplateOptions()

    @field_validator("stop", mode="before")
    @classmethod
    def _as_list(cls, stop: object) -> object:
        return [stop] if isinstance(stop, str) else stop

    @staticmethod
    def _matters(key: str, value: object) -> bool:
        is_neutral = (key in _NEUTRAL and value == _NEUTRAL[key]) or (
            key == "tool_choice" and value in ("none", "auto")
        )
        return key not in _IGNORED and not is_neutral

    @classmethod
    def parse(cls, body: bytes | dict[str, object]) -> Self:
        try:
            return cls.model_validate_json(body) if isinstance(body, bytes) else cls.model_validate(body)
        except ValidationError as error:
            first = error.errors(include_input=False)[0]
            place = ".".join(map(str, first["loc"]))[:200]
            cause = "this server does not support it" if first["type"] == "extra_forbidden" else first["msg"][:300]
            raise Refusal(400, f"{f'`{place}`' if place else 'the body'}: {cause}.", param=place or None) from None
