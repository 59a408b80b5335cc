"""The roles that a column can have, the names that stand for each, and the caller's `--columns`."""

import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from os import PathLike
from typing import Literal

from ..configs.base import TOKEN_TYPES
from ..processors.core.fields import field_keys
from ..processors.core.messages import LISTED_KEYS, PART_TYPES
from ..processors.core.task import Task
from ..processors.media.document import Pages, parse_pages
from ..utils.errors import InputError
from .answers import ANSWER_FORMATS
from .values import as_list, keyword, leaves

ColumnNames = str | list[str] | Mapping[str, str | Sequence[str]]
Roles = dict[str, list[str]]  # The columns of each role, under their lower-case names.
Purpose = Literal["train", "eval", "predict", "dpo"]

CONVERSATION_KEYS = ("messages", "conversations")
QUESTION_KEYS = ("prompt", "instruction", "query", "question", "input")
PAIR_ROLES = ("chosen", "rejected")
MEDIA_ROLES = ("file", *PART_TYPES)  # Each row of a `file` column may name any kind of media.
CLASS_NAME = r"(labels?|class(es)?|category|categories)(_names?)?"
_ROLES = ("prompt", "response", *PAIR_ROLES, "messages", "system", "choices", *MEDIA_ROLES, "ignore")
_SYNONYMS = {"question": "prompt", "answer": "response", "completion": "response", "options": "choices", **LISTED_KEYS}
_LONGEST_NAME = 200
_PATH = r"(_?(path|file|file_?name|file_?path|url|name)s?)?(_?\d+)?"
# For each role, the keys of the known layouts, and then other usual names. Underscores stand for spaces and hyphens.
NAMES = {
    "messages": ("|".join(CONVERSATION_KEYS), "texts"),
    "prompt": ("|".join(QUESTION_KEYS), r"questions|problem|user|(question|prompt|input)_text"),
    "response": (
        r"completion|output|response|answer",
        rf"answers|responses|reply|assistant|{CLASS_NAME}|target|ground_?truth|gt|references?|captions?|solution"
        r"|transcript(ion)?|sentences?|expected(_answer|_output)?|(correct|gold)_answer|answer_?(key|index|idx)"
        r"|(answer|response|output|target)_text",
    ),
    "system": (r"sys(tem)?(_?(prompt|message|msg|instruction|content|text)s?)?",),
    "history": (r"((chat|conversation|dialog|dialogue|message)_?)?history",),
    "choices": (r"choices|options",),
    "image": (r"images?", rf"(image|img|picture|photo)s?{_PATH}"),
    "video": (r"videos?", rf"videos?{_PATH}"),
    "audio": (r"audios?", rf"(audio|sound|wav|recording)s?{_PATH}"),
    "document": (r"documents?",),
    "file": (r"(\w+_)?file_?names?|(file|path|file_?path|url|media|pdf|(pdf|document)_?(path|file|url))s?",),
    **{key: (key,) for key in ("tools", "chat_template_kwargs")},
    **{role: (rf"{role}(_?(response|reply|answer|completion|output|messages))?",) for role in PAIR_ROLES},
    **{f"rejected_{modality}": (rf"rejected_{modality}s?",) for modality in TOKEN_TYPES},
}


@dataclass(frozen=True)
class ReadOptions:
    """How the caller asks for a dataset to be read. The `task` gives defaults for `columns` and `prompt`."""

    purpose: Purpose = "train"
    columns: Roles = field(default_factory=dict)
    prompt: str | None = None
    task: Task = field(default_factory=Task)
    media_root: str | PathLike[str] | None = None
    encoding: str | None = None
    sheet: str | None = None
    answer_format: str | None = None
    pages: Pages = None

    def __post_init__(self) -> None:
        if self.prompt is not None and not self.prompt.strip():
            raise InputError("`--prompt` is empty. Give a question, or leave it out.")
        if self.purpose == "dpo" and "response" in self.columns:
            self.columns.setdefault("chosen", self.columns.pop("response"))
        if self.purpose != "dpo" and (role := next(filter(self.columns.get, PAIR_ROLES), None)):
            raise InputError(f"`columns` names the {role} reply, which only `--method dpo` reads. Leave it out.")
        if self.answer_format not in (None, *ANSWER_FORMATS):
            raise InputError(f"`--answer-format` is {self.answer_format!r}. Use one of: {', '.join(ANSWER_FORMATS)}.")
        try:
            "".encode(self.encoding or "utf-8")
        except LookupError:
            raise InputError(f"`--encoding` is {self.encoding!r}. Use a name such as cp1252 or shift_jis.") from None
        if self.pages is not None:
            parse_pages(self.pages)

    @property
    def task_prompt(self) -> str | None:
        """The question for a table that has none."""
        return self.task.prompt or self.task.prompt_prefix

    def is_known(self, name: str) -> bool:
        """Whether a column called `name` could get a role, which shows where a table's header is."""
        if len(name) > _LONGEST_NAME:
            return False
        is_named = keyword(name) in ("text", *leaves([self.columns, parse_columns(self.task.columns)]))
        is_named |= field_keys([name])[0] in field_keys(self.task.fields or ())
        return is_named or any(matching(pattern, [keyword(name)]) for pattern in leaves(NAMES))

    def roles_among(self, names: Collection[str]) -> Roles:
        """The roles that the caller names, or else the task, for those of their columns that exist."""
        taken, defaults = set(leaves(self.columns)), parse_columns(self.task.columns)
        roles = {role: [name for name in listed if name not in taken] for role, listed in defaults.items()}
        roles |= self.columns | {"ignore": [*roles.get("ignore", ()), *self.columns.get("ignore", ())]}
        roles = {role: [name for name in listed if name in names] for role, listed in roles.items()}
        return {
            role: found for role, found in roles.items() if found and (role not in PAIR_ROLES or self.purpose == "dpo")
        }


def parse_columns(columns: ColumnNames | None) -> Roles:
    """`columns` is a dict, or a text such as "prompt=q,response=a". A role may be given several columns."""
    pairs: Iterable[tuple[str, object]]
    if isinstance(columns, str | list):
        pairs = (entry.partition("=")[::2] for entry in ",".join(as_list(columns)).split(",") if entry.strip())
    else:
        pairs = (columns or {}).items()
    roles: Roles = {}
    for key, value in pairs:
        role, names = _SYNONYMS.get(keyword(key), keyword(key)), list(map(keyword, as_list(value)))
        if role not in _ROLES or not all(names):
            raise InputError(
                f"`columns` has {key.strip()!r} with {value!r}. Write a role and then its column, as in "
                f"prompt=q,response=a. The roles are: {', '.join(_ROLES)}."
            )
        roles[role] = list(dict.fromkeys([*roles.get(role, ()), *names]))
        if len(roles[role]) > 1 and role in ("response", "system", "messages", *PAIR_ROLES):
            raise InputError(f"`columns` names {roles[role]} as the {role}. Name one.")
    return roles


def matching(pattern: str, names: Iterable[str]) -> list[str]:
    return [name for name in names if re.fullmatch(pattern, re.sub(r"[\s-]+", "_", name))]
