"""The task: how a tuned model is asked. It is saved beside the processor, which applies it."""

import json
import unicodedata
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from os import PathLike
from pathlib import Path
from typing import Any, Self

from ...utils.checkpoint_files import read_optional_json, without_nones
from ...utils.errors import InputError, printable
from .fields import field_keys, field_names, fields_prompt, fields_schema
from .messages import Media, Message, media_of, texts_of
from .options import merge_options

TASK_FILE = "task.json"
_TEXT_FIELDS = ("prompt", "prompt_prefix", "system")
_LONGEST_SHOWN = 100  # Characters of one value in `describe`.


@dataclass(frozen=True)
class Task:
    """What `polyvlm train` saves with a model, so that every later use asks it in the same way.

    Attributes:
        prompt: The text for a message that has media and no text.
        prompt_prefix: A line that goes before each question.
        system: The system prompt for a conversation that has none.
        processor_kwargs: The defaults of `apply_chat_template`, such as `fps` or `enable_thinking`.
        schema: The JSON schema that replies follow.
        choices: The texts of which a reply is one.
        fields: The columns whose cells are the reply, as JSON. They decide `schema`, and give a default prompt.
        columns: The roles of a table's columns, as in `["prompt=q", "response=a"]`.
        checkpoint_options: The checkpoint's own values of the preprocessor settings that `processor_kwargs` replaced.
    """

    prompt: str | None = None
    prompt_prefix: str | None = None
    system: str | None = None
    processor_kwargs: dict[str, Any] = field(default_factory=dict)
    schema: dict[str, Any] | None = None
    choices: list[str] | None = None
    fields: list[str] | None = None
    columns: list[str] | None = None
    checkpoint_options: dict[str, Any] = field(default_factory=dict, compare=False)

    def __post_init__(self) -> None:
        for name in _TEXT_FIELDS:
            text = getattr(self, name)
            if not isinstance(text, str | None):
                raise InputError(f"`{name}` is a {type(text).__name__}. Give a text.")
            # The texts of a dataset are in this normal form too.
            object.__setattr__(self, name, unicodedata.normalize("NFC", text) if text else None)
        if self.fields is not None:
            object.__setattr__(self, "fields", names := field_names(self.fields))
            object.__setattr__(self, "schema", fields_schema(names))
            if not (self.prompt or self.prompt_prefix):
                object.__setattr__(self, "prompt_prefix", fields_prompt(names))

    def __bool__(self) -> bool:
        return self != Task()

    @classmethod
    def from_pretrained(cls, checkpoint: str | PathLike[str], options: Mapping[str, Any] | None = None) -> Self:
        """The task that is saved with `checkpoint`, or an empty one. `options` say where its files are."""
        try:
            content = read_optional_json(checkpoint, TASK_FILE, options or {})
            if unknown := content.keys() - asdict(cls()).keys():
                raise InputError(f"this version does not know its key `{min(unknown)}`")
            return cls(**without_nones(content))
        except (ValueError, AttributeError) as error:
            raise InputError(f"the {TASK_FILE} of {str(checkpoint)!r} cannot be read ({error}). Correct it.") from None

    def save_pretrained(self, folder: str | PathLike[str]) -> None:
        """An empty task has no file, so it also removes that of an earlier model in `folder`."""
        path = Path(folder, TASK_FILE)
        if not self:
            path.unlink(missing_ok=True)
            return
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps(self._set_fields(), indent=2, ensure_ascii=False) + "\n", encoding="utf-8")

    def override(self, **arguments: Any) -> Self:
        """This task with those `arguments` that are not None. An empty text removes the task's own."""
        changes = without_nones(arguments)
        changes["processor_kwargs"] = merge_options(self.processor_kwargs, changes.get("processor_kwargs", {}))
        if "fields" in changes:
            if changes.keys() & {"schema", "choices"}:
                raise InputError("fields do not go with a schema or choices, since they make the schema. Keep one.")
            if field_keys(field_names(changes["fields"])) == field_keys(self.fields or ()):
                del changes["fields"]  # The model goes on being asked in the spelling that it has learned.
            else:
                changes.setdefault("prompt", None)
        for alternatives in (("prompt", "prompt_prefix"), ("schema", "choices", "fields")):
            if changes.keys() & set(alternatives):
                changes = dict.fromkeys(alternatives) | changes
        return replace(self, **changes)

    def complete(self, messages: Sequence[Message]) -> list[Message]:
        """The parsed `messages` with the task's system prompt, and with its prompt where they lack one."""
        completed, is_first_question = list(messages), True
        for index, message in enumerate(messages):
            if message["role"] != "user":
                continue
            has_media, has_text = bool(media_of([message])), any(map(str.strip, texts_of([message])))
            text_may_follow = index + 1 < len(messages) and messages[index + 1]["role"] == "user"
            if has_media and not has_text and not text_may_follow and (prompt := self.prompt or self.prompt_prefix):
                completed[index] = message | {"content": [*media_of([message]), prompt]}
            elif self.prompt_prefix and has_text and (is_first_question or has_media):
                completed[index] = message | {"content": with_prefix(message["content"], self.prompt_prefix)}
            is_first_question &= not has_text and text_may_follow
        if self.system and all(message["role"] not in ("system", "developer") for message in messages):
            completed.insert(0, {"role": "system", "content": [self.system]})
        return completed

    def describe(self) -> str:
        """The line in which a command says how it asks the model."""
        values = self._set_fields()
        values.pop("checkpoint_options", None)
        if self.fields:
            del values["schema"]
        options = values.pop("processor_kwargs", {})
        entries = [f"{name.replace('_', ' ')} {_shortened(value)}" for name, value in values.items()]
        entries += [f"{name}={_shortened(value)}" for name, value in options.items() if value != {}]
        return printable(f"Task: {'; '.join(entries) or 'none, so the checkpoint is asked with its own defaults'}.")

    def _set_fields(self) -> dict[str, Any]:
        empty = asdict(Task())
        return {name: value for name, value in asdict(self).items() if value != empty[name]}


def with_prefix(parts: Sequence[str | Media], prefix: str) -> list[str | Media]:
    """The `parts` of a message with the line `prefix` before their first text, unless it stands there already."""
    for index, part in enumerate(parts):
        if isinstance(part, str) and part.strip():
            text = part if f"{part}\n".startswith(f"{prefix}\n") else f"{prefix}\n{part}"
            return [*parts[:index], text, *parts[index + 1 :]]
    return [*parts, prefix]


def _shortened(value: object) -> str:
    text = json.dumps(value, ensure_ascii=False, default=str)
    return text if len(text) <= _LONGEST_SHOWN else f"{text[:_LONGEST_SHOWN]}..."
