"""Checking chat messages, and parsing their content into a list of texts and `Media`."""

import dataclasses
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from types import UnionType
from typing import Any, NotRequired, TypedDict

from ...configs.base import MEDIA_KEYS, TOKEN_TYPES
from ...utils.checkpoint_files import without_nones
from ...utils.errors import InputError, located
from ..media.video import Video
from .sequences import Item


class ChatMessage(TypedDict):
    """A message in transformers' chat format. A template may read further keys."""

    role: str
    content: str | list[str | dict[str, Any]]
    weight: NotRequired[int]  # 0 for a reply that is not learned.
    reasoning_content: NotRequired[str]
    tool_calls: NotRequired[list[dict[str, Any]]]
    tool_call_id: NotRequired[str]


Message = dict[str, Any]  # A parsed message, whose `content` is a list of strings and `Media`.
Options = dict[str, Any]  # Keywords of a processor's call, or of one message part.

PART_TYPES = (*TOKEN_TYPES, "document")  # The processor turns a document into an image for each page.
# The keys under which a message lists media beside its content, with the type of part for each.
LISTED_KEYS = MEDIA_KEYS | {"document": "document", "documents": "document"}

# The parts of OpenAI's API and vLLM's two additions, each with its modality and the key that holds its source.
_NESTED_PARTS = {
    "image_url": ("image", "url"),
    "video_url": ("video", "url"),
    "audio_url": ("audio", "url"),
    "input_audio": ("audio", "data"),
    "file": ("document", "file_data"),
}
# The other fields of a message that code or templates rely on.
_FIELD_TYPES: dict[str, tuple[type | UnionType, str]] = {
    "tool_calls": (list | tuple, "a list"),
    "tool_call_id": (str | int, "a string"),
    "reasoning_content": (str, "a string"),
}
# Keys whose name says that they hold media. Beside other media, a key such as `image_id` only describes it.
_MEDIA_NOUN = r"(image|img|picture|photo|video|audio|sound|document|pdf|file|attachment)s?[_ -]?"
_MEDIA_KEY = re.compile(_MEDIA_NOUN + r"((path|file|url|data|base64)s?)?", re.IGNORECASE)
_MEDIA_NAME_KEY = re.compile(_MEDIA_NOUN + r"(id|name|file_?name)s?", re.IGNORECASE)
# The keys with which other tools keep a reply out of the loss. The dataset readers translate them to `weight`.
LOSS_MARKS = ("loss", "loss_scale", "train", "label", "correct", "skip", "mask")
_MEDIA_TAG = re.compile(f"<({'|'.join(TOKEN_TYPES)})>")
_SURROGATE = re.compile("[\ud800-\udfff]")


@dataclass(eq=False)
class Media:
    """An image, video, audio clip or document. `loaded` keeps what was read, so that `source` is read once."""

    modality: str
    source: Any
    options: Options = field(default_factory=dict)
    loaded: Any = None
    _prepared: tuple[object, Item] | None = None

    def prepare_once(self, settings: object, prepare: Callable[[], Item]) -> Item:
        """The result of `prepare`. It is cached for later turns, as long as `settings` do not change."""
        if self._prepared is None or self._prepared[0] != settings:
            self._prepared = settings, prepare()
        return replace(self._prepared[1], tensors=dict(self._prepared[1].tensors))


def is_batch(conversation: object) -> bool:
    first = conversation[0] if isinstance(conversation, list | tuple) and conversation else None
    return isinstance(getattr(first, "messages", first), list | tuple)


def parse_messages(messages: object) -> list[Message]:
    """Copies of `messages` whose content is a list of strings and `Media`."""
    messages = getattr(messages, "messages", messages)  # As in a pipeline's `Chat`.
    if not isinstance(messages, list | tuple) or not messages:
        raise InputError("a conversation must be a list of at least one message, each with `role` and `content`.")
    parsed = []
    for index, message in enumerate(messages):
        with located(f"message {index}"):
            parsed.append(_parse_message(_as_mapping(message)))
    return parsed


def media_of(messages: Sequence[Message]) -> list[Media]:
    return [part for message in messages for part in message["content"] if isinstance(part, Media)]


def sources_of(messages: Sequence[Message]) -> list[tuple[str, object]]:
    """The modality and the source of everything that the model gets to see or hear."""
    media = media_of(messages)
    tracks = [("audio", item.options["audio_track"]) for item in media if "audio_track" in item.options]
    return [(item.modality, item.source) for item in media] + tracks


def texts_of(messages: Sequence[Message]) -> list[str]:
    return [part for message in messages for part in message["content"] if isinstance(part, str)]


def refuse_lost_media(messages: Sequence[Message]) -> None:
    """Refuse a finished conversation that has a tag without its media, as a trainer that drops a column leaves it."""
    questions = texts_of([message for message in messages if message["role"] == "user"])
    tagged = {modality for text in questions for modality in _MEDIA_TAG.findall(text)}
    if messages[-1]["role"] == "assistant" and (lost := tagged - {item.modality for item in media_of(messages)}):
        raise InputError(
            f"a message has the tag <{min(lost)}>, but no {min(lost)}. If the files are in a column of the dataset, "
            "train with `polyvlm.ChatCollator`, `polyvlm.DPOTrainer` or `polyvlm.GRPOTrainer`. If the tag is ordinary "
            "text, pass `sanitize_control_tokens=True`."
        )


def find_loss_mark(fields: Mapping[str, object], keys: Iterable[str] = LOSS_MARKS) -> str | None:
    """The first of `keys` whose value in `fields` asks for anything other than learning the reply in full."""
    for key in (key for key in keys if fields.get(key) is not None):
        flag = as_flag(fields[key])
        if key in ("weight", "loss", "loss_scale", "train") and flag is not True:
            return key
        if flag is not None and (key == "mask" or flag == (key == "skip")):  # Tools disagree on what `mask` means.
            return key
    return None


def as_flag(value: object) -> bool | None:
    """True for 1 and "true", False for 0 and "false", and None for any other value."""
    return {"1": True, "true": True, "0": False, "false": False}.get(str(value).strip().lower().removesuffix(".0"))


def check_text(text: str) -> str:
    """Return `text`, or refuse it if it is not valid Unicode."""
    if found := _SURROGATE.search(text):
        raise InputError(
            f"its text has the lone surrogate {found[0]!r} at position {found.start()}. Decode it with the encoding "
            "that it was saved in."
        )
    return text


def _as_mapping(value: object) -> object:
    """A pydantic model or a dataclass as a dict, as transformers takes them for messages. Any other value stays."""
    if hasattr(value, "model_dump"):
        return value.model_dump()
    if dataclasses.is_dataclass(value) and not isinstance(value, Media | Video):
        return {entry.name: _as_mapping(getattr(value, entry.name)) for entry in dataclasses.fields(value)}
    return value


def _parse_message(message: object) -> Message:
    if not isinstance(message, Mapping) or not isinstance(message.get("role"), str) or not message["role"]:
        raise InputError("it has no `role`. Write it as {'role': 'user', 'content': ...}.")
    fields = without_nones(message)
    if "content" not in fields and "tool_calls" not in fields:
        raise InputError("it has no `content`. Give it a string or a list of parts.")
    for name, (types, wanted) in _FIELD_TYPES.items():
        if name in fields and not isinstance(fields[name], types):
            raise InputError(f"its `{name}` is a {type(fields[name]).__name__}. Give {wanted}.")
    content = fields.get("content", "")
    if isinstance(content, str):
        content = [content]
    if not isinstance(content, list | tuple):
        raise InputError(f"its `content` is a {type(content).__name__}. Give a string or a list of parts.")
    if "tool_calls" in fields:
        fields["tool_calls"] = [_as_mapping(call) for call in fields["tool_calls"]]
    content = [_as_mapping(part) for part in content]
    parts = [_parse_part(part) for part in content]
    for key in reversed([key for key in LISTED_KEYS if key in fields]):
        _add_listed(parts, key, fields.pop(key))

    unread = list(fields.items())
    for part in (part for part in content if isinstance(part, Mapping)):
        if fields["role"] == "assistant" and (mark := find_loss_mark(part, ("weight", *LOSS_MARKS))):
            raise InputError(f"a part's `{mark}` would be ignored. A reply is learned whole, or not with `weight` 0.")
        if part["type"] not in PART_TYPES:  # The processor checks every key of a media part.
            unread += [(key, value) for key, value in part.items() if key != part["type"]]
    _refuse_unread_media(unread, has_media=any(isinstance(part, Media) for part in parts))
    return fields | {"role": check_text(fields["role"]), "content": parts}


def _refuse_unread_media(fields: Iterable[tuple[object, object]], has_media: bool) -> None:
    for key, value in fields:
        is_blank = value is None or (isinstance(value, str | list | tuple) and not value)
        if not is_blank and (_MEDIA_KEY.fullmatch(str(key)) or (_MEDIA_NAME_KEY.fullmatch(str(key)) and not has_media)):
            raise InputError(
                f"its `{key}` would be ignored. Write the media into `content`, or rename the key to `_{key}` if the "
                "model is not meant to get it."
            )


def _add_listed(parts: list[str | Media], key: str, value: object) -> None:
    """Add media that is listed beside the content, as in Ollama. It fills empty parts, or else goes first."""
    sources = (
        list(value) if isinstance(value, list | tuple) else [] if isinstance(value, str) and not value else [value]
    )
    places = [part for part in parts if isinstance(part, Media) and part.modality == LISTED_KEYS[key]]
    empty = [place for place in places if place.source is None]
    if not places:
        parts[:0] = [Media(LISTED_KEYS[key], source) for source in sources]
    elif len(empty) == len(sources):
        for place, source in zip(empty, sources, strict=True):
            place.source = source
    elif sources:
        raise InputError(
            f"it has {len(sources)} file(s) in `{key}`, but {len(empty)} tag(s) or empty part(s) for them. Give each "
            "file a tag or a part, or write all media into `content`."
        )


def _parse_part(part: object) -> str | Media:
    if isinstance(part, str | Media):
        return check_text(part) if isinstance(part, str) else part
    if not isinstance(part, Mapping):
        raise InputError(f"a part is a {type(part).__name__}. Write it as {{'type': 'image', 'image': ...}}.")
    fields = without_nones(part)
    kind = fields.pop("type", None)
    if not isinstance(kind, str) or kind not in ("text", *_NESTED_PARTS, *PART_TYPES):
        raise InputError(f"a part has the type {kind!r}. Use one of: text, {', '.join(PART_TYPES)}.")
    if kind == "text":
        if not isinstance(fields.get("text"), str):
            raise InputError("a text part has no string under `text`. Write it as {'type': 'text', 'text': ...}.")
        return check_text(fields["text"])
    if kind in _NESTED_PARTS:
        return _parse_nested_part(kind, fields)
    sources = [fields.pop(key) for key in (kind, "path", "url", "base64") if key in fields]
    if len(sources) > 1:
        raise InputError(f"one {kind} part names {len(sources)} sources. Write a separate part for each.")
    return Media(kind, sources[0] if sources else None, fields)


def _parse_nested_part(kind: str, fields: dict[str, Any]) -> Media:
    (modality, key), nested = _NESTED_PARTS[kind], fields.get(kind)
    nested = without_nones(nested) if isinstance(nested, Mapping) else {key: nested}
    if kind != "file":
        return Media(modality, nested.get(key))
    if nested.get(key) is None:
        raise InputError("a file part has no `file_data`. Send the file itself there; a `file_id` cannot be read.")
    return Media(modality, nested[key], without_nones({"pages": nested.get("pages", fields.get("pages"))}))
