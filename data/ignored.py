"""Refusing a record of which the model would not get all: media, a part of the question, or a mark on the reply."""

import re
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

from ..configs.base import MEDIA_KEYS
from ..processors.core.messages import Message, sources_of, texts_of
from ..processors.core.unread import is_among, is_file, leaves, modality_of, refuse_unread_media
from ..processors.core.weights import bad_mark
from ..utils.errors import InputError
from .turns import CONVERSATION_KEYS, QUESTION_KEYS

_ALWAYS_READ = {"tools", "chat_template_kwargs", *MEDIA_KEYS}
# For a value that does not give itself away, such as the number of an image.
_MEDIA_KEY = re.compile(r"(image|img|picture|photo|video|audio|sound)s?[_ -]?((path|file|filename|url|name|id)s?)?")
_CONTEXT_KEY = re.compile(r"context|(\w+_)?instructions?")
_QUESTION_KEY = re.compile("|".join(("choices|options|passage|hint", *QUESTION_KEYS)))
_WORD = re.compile(r"""[^\s<>"'()\[\]=|]+""")


def refuse_ignored(
    fields: Mapping[str, Any], read: Collection[str], layout: str, messages: Sequence[Message], root: Path
) -> None:
    """Refuse any of a record's `fields`, besides those that were `read`, that the parsed `messages` would lack."""
    others = {key: value for key, value in fields.items() if key not in {*read, *_ALWAYS_READ} and key[:1] != "_"}
    used = sources_of(messages)
    refuse_unread_media(others, used, root)
    if not used and (key := next(filter(_MEDIA_KEY.fullmatch, others), None)):
        raise _ignored(key, "List media under `images`, `videos` or `audios`")

    lacks_question = layout not in CONVERSATION_KEYS or all(message["role"] != "user" for message in messages)
    for key, value in others.items():
        asks = _CONTEXT_KEY.fullmatch(key) or (lacks_question and _QUESTION_KEY.fullmatch(key))
        texts = leaves(value) if asks else () if key.startswith(("chosen", "rejected")) else _texts_of_turns(value)
        if not all(is_said(text, " ".join(texts_of(messages))) for text in texts if isinstance(text, str)):
            raise _ignored(key, "Write its text into the conversation")


def refuse_marked(fields: Mapping[str, Any], layout: str, messages: Sequence[Message]) -> None:
    """Refuse a record that says that its reply is bad."""
    others = {key: value for key, value in fields.items() if key[:1] != "_"}
    # A `label` of 0 may be a class. Only TRL's layout has it for a bad reply.
    is_class = str(others.get("label")).lower() != "false" and (
        layout != "completion" or texts_of(messages[-1:]) == ["0"]
    )
    if key := bad_mark({key: value for key, value in others.items() if key != "label" or not is_class}):
        raise InputError(
            f"its `{key}` is {others[key]!r}, which marks the reply as not to be learned. Leave the example out, or "
            f"rename the key to `_{key}` if it means something else."
        )


def refuse_named_files(turns: Sequence[Mapping[str, Any]], messages: Sequence[Message], root: Path) -> None:
    """Refuse a question that names a media file, in whatever markup, without the model getting that file."""
    for index, turn in enumerate(turns):
        content = turn.get("content") if turn["role"] == "user" else None
        texts = [
            part for part in (content if isinstance(content, list | tuple) else [content]) if isinstance(part, str)
        ]
        for name in (word.rstrip(".,:;!?") for text in texts for word in _WORD.findall(text) if "." in word[:-1]):
            modality = modality_of(name, root) if is_file(name, root) else None
            if modality and not is_among(name, modality, sources_of(messages), root):
                raise InputError(
                    f"message {index} names the file {name!r}, which the model would not get. Write <{modality}> there "
                    f"and list it under `{modality}s`. To keep the name as text, write the content as a text part."
                )


def _texts_of_turns(value: object) -> list[object]:
    """What is said in `value`, if that is a list of messages or of pairs of texts."""
    texts: list[object] = []
    for turn in value if isinstance(value, list | tuple) else ():
        if isinstance(turn, Mapping) and turn.keys() & {"role", "from"}:
            content = turn.get("content", turn.get("value"))
            texts += (
                [part.get("text") for part in content if isinstance(part, Mapping)]
                if isinstance(content, list)
                else [content]
            )
        elif isinstance(turn, list | tuple) and len(turn) == 2:
            texts += turn
    return texts


def is_said(text: str, conversation: str) -> bool:
    return _plain(text) in _plain(conversation)


def _plain(text: str) -> str:
    return "".join(re.sub(r"<\w+>", "", text).split())


def _ignored(key: str, remedy: str) -> InputError:
    return InputError(
        f"its `{key}` would be ignored. {remedy}. If that is meant, rename the key to `_{key}` or pass "
        f"`--columns ignore={key}`."
    )
