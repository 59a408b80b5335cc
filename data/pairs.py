"""From a row with a chosen and a rejected reply to one example with both conversations."""

from collections.abc import Mapping
from itertools import takewhile
from pathlib import Path

from ..configs.base import TOKEN_TYPES
from ..processors.core.messages import ChatMessage, Media, Message, media_of, parse_messages, texts_of
from ..utils.errors import InputError, located
from .layouts import Cells, Example, RowReader, only_cell
from .roles import ReadOptions
from .turns import role_of, turns_of
from .values import as_list, is_within, parse_list


def read_pair(reader: RowReader, cells: Cells) -> Example:
    """An example with the chosen conversation in `messages`. What both have before their replies is not learned."""
    other_media = {modality: cells[f"rejected_{modality}"] for modality in TOKEN_TYPES if cells[f"rejected_{modality}"]}
    # ms-swift keeps the chosen reply where an ordinary example has its reply.
    has_chosen = cells["chosen"] if "chosen" in reader.columns.roles else cells["messages"] or cells["response"]
    for role, is_there in (("chosen", has_chosen), ("rejected", cells["rejected"] or other_media)):
        if not is_there:
            raise InputError(f"it has no {role} reply. Give it `{role}`, or pass `--columns {role}=NAME`.")
    chosen = reader.read(_side(cells, "chosen"))
    with located("the rejected reply"):
        rejected = reader.read(_side(cells | other_media, "rejected" if cells["rejected"] else "chosen"))["messages"]
    sides = parse_messages(chosen["messages"]), parse_messages(rejected)
    if any(side[-1]["role"] != "assistant" for side in sides):
        raise InputError("its chosen and its rejected conversation must each end with a reply. Remove what follows.")
    common = len(list(takewhile(_say_the_same, zip(*sides, strict=False))))
    if common == len(sides[0]) == len(sides[1]) and all(map(is_same_media, *map(media_of, sides))):
        raise InputError("its chosen and its rejected reply are the same. Correct one, or leave the example out.")
    start = min(common, *(len(side) - 1 for side in sides))
    return chosen | {
        "messages": _learned_from(chosen["messages"], start),
        "rejected_messages": _learned_from(rejected, start),
    }


def complete_pair(record: object) -> Example:
    """`read_pair` for a row that a trainer gets. Relative paths start at the working directory."""
    reader = RowReader.of_record(record, ReadOptions("dpo"), Path.cwd())
    return read_pair(reader, reader.cells(record))


def is_same_media(first: Media, second: Media) -> bool:
    """Whether both certainly give the model the same input."""
    return _equal([first.modality, first.source, first.options], [second.modality, second.source, second.options])


def _equal(first: object, second: object) -> bool:
    if isinstance(first, Mapping) and isinstance(second, Mapping):
        return first.keys() == second.keys() and all(_equal(first[key], second[key]) for key in first)
    if isinstance(first, list | tuple) and isinstance(second, list | tuple):
        return len(first) == len(second) and all(map(_equal, first, second))
    return first is second or (type(first) is type(second) and not hasattr(first, "shape") and first == second)


def _side(cells: Cells, role: str) -> Cells:
    """The cells of an ordinary example that has the chosen or the rejected reply."""
    column, reply = only_cell(cells[role])
    if not column:
        return cells
    turns = as_list(parse_list(reply))
    are_messages = bool(turns) and all(map(role_of, turns))
    if are_messages and role_of(turns[0]) != "assistant":  # A whole conversation.
        if name := next((name for name, question in cells["prompt"].items() if not is_within(question, turns)), None):
            raise InputError(f"its `{name}` would be ignored, since the replies come with another question. Keep one.")
        return cells | {"messages": {"messages": turns}, "response": {}}
    side = cells | {"response": {column: turns if are_messages else reply}}
    layout, conversation = only_cell(cells["messages"])
    if layout and (earlier := turns_of(parse_list(conversation), layout)) and role_of(earlier[-1]) == "assistant":
        side["messages"] = {layout: earlier[:-1]}
    return side


def _say_the_same(messages: tuple[Message, Message]) -> bool:
    first, second = (message | {"content": texts_of([message]), "weight": None} for message in messages)
    return first == second and len(media_of(messages[:1])) == len(media_of(messages[1:]))


def _learned_from(messages: list[ChatMessage], start: int) -> list[ChatMessage]:
    return [
        message | {"weight": 0} if index < start and message["role"] == "assistant" else message
        for index, message in enumerate(messages)
    ]
