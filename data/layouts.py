"""From a record in any of the known layouts to an example in transformers' chat format."""

import json
import unicodedata
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NotRequired, TypedDict, cast

from ..configs.base import TOKEN_TYPES
from ..processors.core.messages import (
    LISTED_KEYS,
    ChatMessage,
    Media,
    Message,
    as_flag,
    media_of,
    parse_messages,
    texts_of,
)
from ..processors.core.task import with_prefix
from ..processors.media.kind import find_modality
from ..utils.errors import InputError, located
from .answers import Options, find_answer_format, read_options, right_answers, right_choices, with_options
from .columns import Columns
from .fields import fields_reply
from .media_files import is_file, media_part, modality_of
from .roles import CLASS_NAME, CONVERSATION_KEYS, MEDIA_ROLES, QUESTION_KEYS, Purpose, ReadOptions, matching
from .tags import PATH_IN_TAGS, TAG, FileList, place_media
from .turns import read_messages, role_of, turns_of, unlearned, with_weight
from .values import BadCell, Fields, as_list, as_text, fields_of, is_filled, leaves, parse_list

Cells = defaultdict[str, Fields]  # The filled cells of a row, by role and by column.
_EXTRAS = {"tools": list, "chat_template_kwargs": dict, "_references": list}


class Example(TypedDict):
    """One conversation to train on or to answer."""

    messages: list[ChatMessage]
    tools: NotRequired[list[dict[str, Any]]]
    chat_template_kwargs: NotRequired[dict[str, Any]]  # Keywords of `apply_chat_template`.
    rejected_messages: NotRequired[list[ChatMessage]]  # For DPO, the conversation with the worse reply.
    _references: NotRequired[list[str]]  # All right answers, where there are more than the last reply.


@dataclass
class RowReader:
    """Makes examples of a table's rows, with what has been decided for the whole table."""

    columns: Columns
    options: ReadOptions
    root: Path  # Where relative media paths start.
    class_columns: Collection[str] = ()  # Those that are declared to hold class labels.
    answer_format: str | None = None
    without_fields: Sequence[int] = ()  # The positions of the rows in which every field is empty.
    is_unfinished: bool = False  # Whether those rows are so many that they cannot have been filled in yet.

    @classmethod
    def of_record(cls, record: object, options: ReadOptions, root: Path) -> "RowReader":
        """The reader of a record that comes without its table, as from a stream or in a trainer's batch."""
        reader = cls(Columns([record], options, root), options, root)
        if choice := reader.choice(reader.cells(record)):
            reader.answer_format = find_answer_format([choice])
        return reader

    def cells(self, record: object) -> Cells:
        roles = {role: names for role, names in self.columns.roles.items() if role != "ignore"}
        row, cells = fields_of(record, "an example", set(leaves(roles))), Cells(dict)
        if name := next((name for name in row if isinstance(row[name], BadCell)), None):
            raise InputError(f"its `{name}` is {row[name]}. Put a plain text there.")
        cells.update({role: {name: row[name] for name in roles[role] if is_filled(row.get(name))} for role in roles})
        if not cells["prompt"]:  # An empty question may be meant. A missing one is an error.
            cells["empty prompt"] = {name: "" for name in roles.get("prompt", ()) if name in row}
        return cells

    def answers(self, cells: Cells) -> list[str]:
        """The row's right answers, unless its reply is given as messages."""
        if cells["prediction error"]:
            raise InputError(
                "its `error` says that it has no whole prediction. Predict it again, or leave the example out."
            )
        if fields := self.columns.fields:
            if self.is_unfinished and not self.has_field(cells):
                raise InputError("all its fields are empty, as in most rows. Fill them in, or leave the example out.")
            return [fields_reply({field: cells["field"].get(column) for field, column in fields.items()})]
        column, cell = only_cell(cells["response"])
        if not column or all(map(role_of, as_list(cell))):
            return []
        return right_answers(column, cell, self.is_class(column), is_scored=self.options.purpose == "eval")

    def has_field(self, cells: Cells) -> bool:
        return any(str(cell).strip() for cell in cells["field"].values())

    def choice(self, cells: Cells) -> tuple[str, Options] | None:
        """The answer and the options of a multiple-choice question."""
        options = self._options(cells)
        return (answers[0], options) if options and (answers := self.answers(cells)) else None

    def is_class(self, column: str) -> bool:
        return column in self.class_columns or bool(matching(CLASS_NAME, [column]))

    def read(self, cells: Cells) -> Example:
        layout, conversation = only_cell(cells["messages"])
        references = self.answers(cells)
        if self.answer_format and (choice := self.choice(cells)):
            references = right_choices(*choice, self.answer_format)
        reply = [{"role": "assistant", "content": references[0]}] if references else None
        reply = reply or [turn for cell in cells["response"].values() for turn in as_list(cell)]
        if layout:
            turns = turns_of(parse_list(conversation), layout)
            is_named = "response" in self.columns.named or self.columns.fields
            replaces_reply = self.options.purpose == "predict" or (reply and is_named)
            if turns and role_of(turns[-1]) == "assistant":
                turns, reply, references = (turns[:-1], reply, references) if replaces_reply else (turns, [], [])
            messages = read_messages([*turns, *reply])
        else:
            messages = [*unlearned(read_messages(self._question(cells))), *read_messages(reply)]
            if not reply and self.options.purpose != "predict":
                raise InputError("its reply is empty. Write it, or leave the example out.")
        messages = self._with_media(_with_context(messages, cells), cells)
        if self.options.purpose != "predict":
            _refuse_marked(cells)
        _check_conversation(messages, needs_reply=self.options.purpose != "predict")
        for message in messages:
            message["content"] = list(map(self._part, message["content"]))
        extras = _extras(cells) | ({"_references": references} if len(references) > 1 else {})
        return cast(Example, {"messages": messages} | extras)

    def files(self, cells: Cells) -> dict[str, FileList]:
        lists = {modality: FileList(modality) for modality in TOKEN_TYPES}
        listed = [(role, parse_list(cell)) for role in MEDIA_ROLES for cell in cells[role].values()]
        for role, cell in listed:
            is_by_tag = isinstance(cell, Mapping) and all(str(key).startswith("<") for key in cell)
            for tag, source in cell.items() if is_by_tag else ((None, source) for source in as_list(cell)):
                modality = self._modality(source) if role == "file" else role
                files = lists.get(modality, lists["image"]).files
                if source is not None or not tag:  # `datasets` gives every row the tags of all rows.
                    files[tag or len(files)] = Media(modality, source)
        return lists

    def _modality(self, source: object) -> str:
        """A file that is not media is refused as what it is. A missing one is reported later, as an image."""
        found = next(filter(None, (modality_of(leaf, self.root) for leaf in leaves(source))), None)
        return found or (find_modality(self.root / str(source)) if is_file(source, self.root) else "image")

    def _options(self, cells: Cells) -> Options:
        return read_options(self.columns.roles["choices"], cells["choices"]) if cells["choices"] else {}

    def _question(self, cells: Cells) -> list[object]:
        texts, options = list(map(as_text, cells["prompt"].values())), self._options(cells)
        if len(texts) == 1 and not isinstance(texts[0], str) and not options and all(map(role_of, as_list(texts[0]))):
            return as_list(texts[0])
        if not all(isinstance(text, str) for text in texts):
            raise InputError("its question is not a text. Give one text, or else a list of messages without options.")
        if not texts and not any(cells[role] for role in MEDIA_ROLES):
            raise InputError("it has no conversation, no question and no media. Fill it in, or leave the example out.")
        if not (texts or cells["empty prompt"] or self.options.prompt or self.options.task_prompt):
            raise InputError("it has no conversation and no question. Give it one, or leave the example out.")
        prompt = self.options.prompt or (self.options.task_prompt if "prompt" not in self.columns.roles else None)
        question = "\n".join([prompt, *texts] if prompt and (not texts or TAG.search(prompt)) else texts)
        return [{"role": "user", "content": with_options(question, options) if options else question}]

    def _with_media(self, turns: list[Message], cells: Cells) -> list[Message]:
        lists, (layout, conversation) = self.files(cells), only_cell(cells["messages"])
        needs_tags = layout not in ("", "texts")
        if layout == "conversations":
            if lists["video"].files and not lists["image"].files:
                lists["image"] = lists["video"]  # LLaVA has one tag for both.
            elif len(lists["image"].files) == 1 and "role" in fields_of(parse_list(conversation)[0], "a message"):
                needs_tags = False  # MiniCPM-V puts a single image first.
        messages = place_media(turns, lists, self.root, needs_tags)
        if (prompt := self.options.prompt) and cells["prompt"] and not TAG.search(prompt):
            question = [message for message in messages if message["role"] == "user"][-1]
            question["content"] = with_prefix(question["content"], prompt)
        return messages

    def _part(self, part: str | Media) -> dict[str, Any]:
        if isinstance(part, Media):
            return media_part(part, self.root, self.options.pages)
        return {"type": "text", "text": unicodedata.normalize("NFC", part)}


def read_example(record: object, root: Path, needs_reply: bool = True) -> Example:
    """An example whose content is typed parts. Relative media paths start at `root`."""
    purpose: Purpose = "train" if needs_reply else "predict"
    reader = RowReader.of_record(record, ReadOptions(purpose), root)
    return reader.read(reader.cells(record))


def complete_example(example: Mapping[str, Any]) -> Mapping[str, Any]:
    """`example` with all that the model is to get in its `messages`. If it is complete, its content stays as it is."""
    if not fields_of(example, "an example", (*CONVERSATION_KEYS, "texts", *QUESTION_KEYS)):
        return example
    reader = RowReader.of_record(example, ReadOptions(), Path.cwd())
    cells, turns = reader.cells(example), example.get("messages")
    is_spread = any(cells[role] for role in ("response", "system", "history", "document", "file"))
    if is_spread or not isinstance(turns, list | tuple) or not all(map(_is_plain, turns)):
        return reader.read(cells)
    messages = parse_messages(read_messages(list(turns), with_weight))
    for modality, listed in reader.files(cells).items():  # TRL copies a column's media into the messages.
        used = [item.source for item in media_of(messages) if item.modality == modality and item.source is not None]
        paths = {Path(source).resolve() for source in used if is_file(source)}
        named = {Path(file.source).resolve() for file in listed.files.values() if is_file(file.source)}
        if len(listed.files) > len(used) or not named <= paths:
            return reader.read(cells)
    _refuse_marked(cells)
    return {"messages": messages} | _extras(cells)


def question_of(example: Example) -> list[ChatMessage]:
    """The messages without the reply at their end."""
    messages = list(example["messages"])
    while messages and messages[-1]["role"] == "assistant":
        messages.pop()
    return messages


def options_of(example: Mapping[str, Any], defaults: Mapping[str, Any] | None = None) -> dict[str, Any]:
    """The keywords of `apply_chat_template` for `example`, which override `defaults`."""
    return {"tools": example.get("tools"), **(defaults or {}), **(example.get("chat_template_kwargs") or {})}


def all_messages(example: Example) -> list[ChatMessage]:
    return [*example["messages"], *example.get("rejected_messages", ())]


def references_of(example: Example) -> list[str]:
    """The right answers. There are none if the conversation does not end with a reply."""
    [last] = parse_messages(example["messages"][-1:])
    text = "".join(texts_of([last])) if last["role"] == "assistant" and last.get("weight") != 0 else ""
    return example.get("_references") or ([text] if text.strip() else [])


def only_cell(cells: Fields) -> tuple[str, Any]:
    """The column and the value of a role's one filled cell, or "" and None."""
    if len(cells) > 1 and len(set(map(str, cells.values()))) > 1:
        raise InputError(f"it has both `{'` and `'.join(cells)}`. Keep one.")
    return next(iter(cells.items()), ("", None))


def _is_plain(turn: object) -> bool:
    """Whether the processor reads `turn` as `RowReader` would."""
    if not isinstance(turn, Mapping) or "role" not in turn or any(is_filled(turn.get(key)) for key in LISTED_KEYS):
        return False
    content = turn.get("content")
    return not PATH_IN_TAGS.search(content) if isinstance(content, str) else isinstance(content, list | tuple | None)


def _with_context(messages: list[Message], cells: Cells) -> list[Message]:
    """`messages` with the row's history and system prompt in front, unless they begin with those already."""
    if not messages:
        raise InputError("it has no message. Give it a question.")
    has_system = messages[0]["role"] == "system"
    for column, cell in cells["history"].items():
        with located(f"`{column}`"):
            history = read_messages(turns_of(parse_list(cell), column))
        following = messages[has_system : has_system + len(history)]
        if [turn.get("content") for turn in history] != [turn.get("content") for turn in following]:
            messages[has_system:has_system] = unlearned(history) if "completion" in cells["response"] else history
    column, system = only_cell(cells["system"])
    if column and messages[0]["role"] != "system":
        messages.insert(0, {"role": "system", "content": as_text(system)})
    elif column and messages[0].get("content") != system:
        raise InputError(f"it has both `{column}` and a system message, and they differ. Keep one.")
    return messages


def _refuse_marked(cells: Cells) -> None:
    for column, mark in cells["loss mark"].items():
        if as_flag(mark) is False:
            raise InputError(
                f"its `{column}` is {mark!r}, which marks the reply as not to be learned. Leave the example out, or "
                f"pass `--columns ignore={column}` if it means something else."
            )


def _check_conversation(messages: list[Message], needs_reply: bool) -> None:
    learned = [needs_reply and message["role"] == "assistant" and message.get("weight") != 0 for message in messages]
    if needs_reply and not any(learned):
        raise InputError("it has no reply to learn. Add an assistant message whose `weight` is not 0.")
    for index, message in enumerate(messages):
        if message.get("tool_calls") or any(isinstance(part, Media) or part.strip() for part in message["content"]):
            continue
        if learned[index]:
            raise InputError(
                f"message {index} is empty, so there is nothing to learn. Write it, or give it `weight` 0."
            )
        if message["role"] == "user":
            raise InputError(f"message {index} is empty. Give it a text or media.")


def _extras(cells: Cells) -> Fields:
    """The fields that go beside the messages. ms-swift and LLaMA-Factory store them as JSON text."""
    extras = {}
    for name in filter(cells.get, _EXTRAS):
        _, value = only_cell(cells[name])
        try:
            extras[name] = json.loads(value) if isinstance(value, str) else value
        except ValueError as error:
            raise InputError(f"`{name}` is not valid JSON ({error}). Give a {_EXTRAS[name].__name__}.") from None
        if not isinstance(extras[name], _EXTRAS[name]):
            raise InputError(f"`{name}` is a {type(extras[name]).__name__}. Give a {_EXTRAS[name].__name__}.")
    return {name: value for name, value in extras.items() if value}
