"""Deciding, once for a whole table, which role each of its columns has."""

import re
from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from itertools import takewhile
from pathlib import Path

from ..configs.base import MEDIA_KEYS, TOKEN_TYPES
from ..processors.core.messages import as_flag
from ..processors.media.sources import describe
from ..utils.errors import InputError
from .fields import field_columns
from .media_files import is_file, modality_of
from .roles import MEDIA_ROLES, NAMES, PAIR_ROLES, QUESTION_KEYS, ReadOptions, matching
from .turns import role_of
from .values import Fields, as_list, is_filled, is_within, keyword, leaves, parse_list

_PREDICTED = "predicted_"
_SAMPLED = 10  # Filled cells of each column.


class Columns:
    """A table's `names` as they are written, their `roles`, and those of the roles that `--columns` has `named`.

    If the reply is made of the task's fields, `fields` has the column of each.
    """

    def __init__(self, records: Iterable[object], options: ReadOptions, root: Path, is_table: bool = False) -> None:
        self.names: dict[str, str] = {}
        self._sample: list[Fields] = []
        counts: Counter[str] = Counter()
        for record in (record for record in records if isinstance(record, Mapping)):
            self.names |= {keyword(key): key for key in record}
            row = {keyword(key): value for key, value in record.items() if is_filled(value)}
            if any(counts[name] < _SAMPLED for name in row):
                self._sample.append(row)
                counts.update(row.keys())
        # `predict` reads no field, so a column with such a name is free for the role that the caller gives it.
        named = set(leaves(options.columns)) if options.purpose == "predict" else set()
        self.fields = field_columns(options.task.fields or (), [name for name in self.names if name not in named])
        # A table that `predict` wrote can be trained on. Its predictions stand in for the answers that it lacks.
        self._has_predictions = options.purpose == "train" and {"confidence", "error"} <= self.names.keys()
        if self._has_predictions and options.task.fields:
            predicted = [name.removeprefix(_PREDICTED) for name in self.names if name.startswith(_PREDICTED)]
            columns = {key: _PREDICTED + name for key, name in field_columns(options.task.fields, predicted).items()}
            columns |= self.fields
            self.fields = {field: columns[field] for field in options.task.fields if field in columns}
        self.roles = options.roles_among([name for name in self.names if name not in self.fields.values()])
        self.named = dict(self.roles)
        self._take_fields(options)
        self._find_question(options)
        self._find_reply(options)
        self._find_media(root, is_table)
        if self._sample:
            self._require_roles(options, is_table)
            self._refuse_misreadings()
            ignored = {*self.roles.get("ignore", ()), *(key for key in MEDIA_KEYS if MEDIA_KEYS[key] in self.named)}
            rows = [{name: cell for name, cell in row.items() if name not in ignored} for row in self._sample]
            refuse_unused_media(rows, self.free, root)
        self._sample = []  # It may hold whole files.

    @property
    def free(self) -> list[str]:
        """The columns that have no role. A name that begins with an underscore asks for none."""
        taken = set(leaves(self.roles))
        return [name for name in self.names if name not in taken and name[:1] != "_"]

    def _take_fields(self, options: ReadOptions) -> None:
        """The fields' columns have no other role, whatever they are called."""
        columns = list(self.fields.values())
        for role, names in options.columns.items():
            if name := next((name for name in names if name in columns), None):
                raise InputError(f"its `{name}` is a field, and `--columns` names it for `{role}`. Keep one.")
        if options.purpose in ("predict", "dpo") or "response" in options.columns:
            self.roles["ignore"], self.fields = [*self.roles.get("ignore", ()), *columns], {}
        elif columns:
            self.roles["field"] = columns
            for roles in (self.roles, self.named):
                roles.pop("response", None)  # It comes from an earlier task.

    def _find_question(self, options: ReadOptions) -> None:
        has_question = options.prompt or "prompt" in self.roles or self._candidates("prompt")
        self._assign("messages", [name for name in self._candidates("messages") if name != "texts" or not has_question])
        rows = [row for row in self._sample if row.keys().isdisjoint(self.roles.get("messages", ()))]
        questions = self._candidates("prompt", rows)
        self._assign("prompt", sorted(questions, key=[*QUESTION_KEYS, *questions].index))
        lettered = self._lettered() if self._are_options(self._lettered()) else []
        if rows and (choices := self._candidates("choices", rows)[:1] or lettered):
            self.roles.setdefault("choices", choices)
        for role in ("system", "chat_template_kwargs"):
            self._assign(role, self._candidates(role))
        for role in ("history", "tools"):  # These hold lists. A column of text with such a name means something else.
            self._assign(role, [name for name in self._candidates(role) if not any(map(_is_prose, self._cells(name)))])

    def _find_reply(self, options: ReadOptions) -> None:
        for role in (role for role in NAMES if role.startswith(PAIR_ROLES) and options.purpose == "dpo"):
            self._assign(role, self._candidates(role))
        conversations = self.roles.get("messages", [])
        replies = self._candidates("response", [row for row in self._sample if not _is_answered(row, conversations)])
        if "text" in self.free and not conversations and "prompt" not in self.roles:
            replies.append("text")
        if self._has_predictions and not replies and not conversations and "prediction" in self.free:
            replies.append("prediction")
        if options.purpose == "predict" or "chosen" in self.roles:
            self.roles["ignore"] = [*self.roles.get("ignore", ()), *self.roles.pop("response", replies)]
        elif not self.fields:
            self._assign("response", replies)
            self._assign("_references", ["_references"] if "_references" in self.names else [])
        answers = [*self.fields.values(), *self.roles.get("response", ())]
        if self._has_predictions and any(name == "prediction" or name.startswith(_PREDICTED) for name in answers):
            self._assign("prediction error", ["error"] if "error" in self.free else [])
        if options.purpose != "predict" and (marks := list(filter(self._is_loss_mark, self.free))):
            self.roles["loss mark"] = marks

    def _find_media(self, root: Path, is_table: bool) -> None:
        # Conversations in JSON have their media under their layout's keys. Any other name for it is a description.
        has_usual_names = is_table or "messages" not in self.roles
        for modality in TOKEN_TYPES:
            keys, usual = (matching(pattern, self.free) for pattern in NAMES[modality])
            self._assign(modality, list(dict.fromkeys(keys + usual)) if has_usual_names else keys)

        def holds_files(name: str) -> bool:
            """A column such as `url`, `path` or `document` often holds something else."""
            cells = leaves(list(map(parse_list, self._cells(name))))
            return any(modality_of(cell, root) or (name == "file" and is_file(cell, root)) for cell in cells)

        self._assign("document", list(filter(holds_files, self._candidates("document"))))
        if has_usual_names and self.roles.keys().isdisjoint(MEDIA_ROLES):
            stored = [name for name in self.free if any(isinstance(leaf, bytes) for leaf in leaves(self._cells(name)))]
            self._assign("file", list(filter(holds_files, [*stored, *self._candidates("file")]))[:1])

    def _candidates(self, role: str, rows: Sequence[Fields] | None = None) -> list[str]:
        """The free columns that are named for `role`, except for those that are filled only outside `rows`."""
        rows = self._sample if rows is None else rows
        names = [name for name in self.free if any(name in row for row in rows) or not self._cells(name)]
        return next(filter(None, (matching(pattern, names) for pattern in NAMES[role][: 2 if rows else 1])), [])

    def _assign(self, role: str, names: list[str]) -> None:
        """Give `role` to the first of `names`, and to others that are filled in other rows, as layouts may be mixed."""
        for name in () if role in self.roles else names:
            earlier = self.roles.setdefault(role, [])
            overlaps = [(row[name], row[other]) for other in earlier for row in self._sample if {name, other} <= {*row}]
            is_addition = name[-1].isdigit() or (name == "input" and "instruction" in earlier)  # Alpaca's layout.
            repeats = all(is_within(new, old) if role == "prompt" else str(new) == str(old) for new, old in overlaps)
            if is_addition or not overlaps:
                earlier.append(name)
            elif role not in TOKEN_TYPES and not repeats:
                raise InputError(f"each of its columns {names} could hold the {role}. Pass `--columns {role}=NAME`.")

    def _cells(self, name: str) -> list[object]:
        return [row[name] for row in self._sample if name in row]

    def _lettered(self) -> list[str]:
        """The columns `a`, `b` and so on, or `option_a` or `choice_1` and so on."""
        by_label = {name[-1]: name for name in matching(r"(option|choice)_?[a-j1-9]|[a-j]", self.free)}
        labels = list(takewhile(by_label.get, "abcdefghij" if "a" in by_label else "123456789"))
        return [by_label[label] for label in labels] if len(labels) > 1 else []

    def _are_options(self, lettered: list[str]) -> bool:
        """Two or three small letters are as likely to be the names of variables."""
        return len(lettered) > 3 or any(self.names[name] not in ("a", "b", "c") for name in lettered)

    def _is_loss_mark(self, name: str) -> bool:
        """Whether the column says which examples are bad, as in the KTO layouts of TRL, ms-swift and LLaMA-Factory."""
        is_conversation = "messages" in self.roles
        if name != "label":
            return name == "kto_tag" or (is_conversation and name in ("weight", "loss", "loss_scale", "train"))
        labels = self._cells(name)
        if "completion" in self.roles.get("response", ()):
            is_class = list(map(str, labels)) == list(map(str, self._cells("completion")))
            return not is_class and None not in map(as_flag, labels)
        return is_conversation and set(map(keyword, labels)) <= {"true", "false"}

    def _require_roles(self, options: ReadOptions, is_table: bool) -> None:
        roles, columns = self.roles, list(self.names.values())
        is_conversation, is_pairs = "messages" in roles, options.purpose == "dpo"
        optional = ("ignore", "response") if options.purpose == "predict" else ("ignore",)
        named = leaves([names for role, names in options.columns.items() if role not in optional])
        if (missing := [name for name in named if name not in self.names]) and (is_table or not is_conversation):
            raise InputError(f"it has no column `{missing[0]}`. Its columns are {columns}.")
        needs_reply = options.purpose in ("train", "eval")
        # Conversations have their replies, and `--columns response=NAME` names a column with the JSON.
        needs_fields = needs_reply and (self.fields or not (is_conversation or "response" in options.columns))
        if needs_fields and (absent := [field for field in options.task.fields or () if field not in self.fields]):
            raise InputError(
                f"it has no column for the field `{absent[0]}`. Its columns are {columns}. Rename one, or pass other "
                "`--fields`, or `--task none` if the fields come from the model's task."
            )
        if options.prompt and is_conversation:
            raise InputError("it holds whole conversations, so `--prompt` has no place in them. Leave it out.")
        if options.prompt and "prompt" in roles and "prompt" not in self.named:
            name = roles["prompt"][0]
            raise InputError(
                f"it has questions in `{name}`, and `--prompt` gives another. Leave out `--prompt`, or pass "
                f"`--columns ignore={name}`, or `--columns prompt={name}` to ask both."
            )
        unknown = f"none of its columns {columns} is known to hold"
        if not (is_conversation or "prompt" in roles):
            if not (options.prompt or options.task_prompt or is_pairs):
                raise InputError(f"{unknown} the question. Pass `--columns prompt=NAME`, or `--prompt` for all rows.")
            if (options.prompt or not is_pairs) and roles.keys().isdisjoint(MEDIA_ROLES):
                raise InputError(f"{unknown} a question, or media for the prompt. Pass `--columns file=NAME`.")
        if needs_reply and not (is_conversation or self.fields or "response" in roles):
            hint = " To learn from `chosen` and `rejected`, pass `--method dpo`." * ("rejected" in self.names)
            raise InputError(f"{unknown} the reply. Pass `--columns response=NAME`.{hint}")

    def _refuse_misreadings(self) -> None:
        """Refuse unused columns without which the replies would mean something else."""
        roles = self.roles
        answers = {keyword(cell) for name in roles.get("response", ()) for cell in self._cells(name)}
        if answers and "choices" not in roles and answers <= set(lettered := self._lettered()):
            choices = ",".join(f"choices={name}" for name in lettered)
            raise InputError(f"its columns {lettered} may be options. Pass `--columns {choices}`, or `ignore` them.")
        texts = leaves([self._cells(name) for name in leaves([roles.get("prompt"), roles.get("response")])])
        has_tags = "messages" in roles or any(re.search("<bbox>|<ref-object>", str(text)) for text in texts)
        if "objects" in self.free and self._cells("objects") and has_tags:
            raise InputError(
                "its `objects` are ms-swift's boxes for the tags <ref-object> and <bbox>, which are not filled in. "
                "Write the names and the boxes into the text, or pass `--columns ignore=objects`."
            )


def refuse_unused_media(rows: Sequence[Mapping[str, object]], unused: Collection[str], root: Path = Path()) -> None:
    """Refuse any `unused` column in which most cells hold media that the rest of their row does not."""
    for name in (name for name in unused if name[:1] != "_"):
        lost = [_lost_media(name, row, unused, root) for row in rows if is_filled(row.get(name))]
        if 2 * lost.count(None) < len(lost):
            modality, source = next(filter(None, lost))
            raise InputError(
                f"its `{name}` would be ignored, and holds the {modality} {source}. Name each {modality} column that "
                f"the model is to get, as in `--columns {modality}={name}`. To leave this one out, pass "
                f"`--columns ignore={name}` or rename it to `_{name}`."
            )


def _lost_media(name: str, row: Mapping[str, object], unused: Collection[str], root: Path) -> tuple[str, str] | None:
    """The modality and the name of media that the cell `name` holds and that no used cell of the row does."""
    for value in leaves(parse_list(row[name])):
        if not (modality := modality_of(value, root)):
            continue
        cells = leaves([parse_list(cell) for key, cell in row.items() if key not in unused and key[:1] != "_"])
        used = [piece for cell in cells for piece in (re.split("[<>]", cell) if isinstance(cell, str) else [cell])]
        has_media = any(modality_of(source, root) for source in used)
        if is_file(value, root):
            is_lost = not any(is_file(file, root) and (root / file).samefile(root / value) for file in used)
        elif isinstance(value, str) and "." in value and not value.startswith("data:"):
            # A URL, or the name of a missing file. Beside other media it only says where that came from.
            is_lost = not has_media and modality != "document" and " " not in value.strip()
        else:
            is_lost = not any(value is source or (isinstance(source, bytes) and source == value) for source in used)
        if is_lost and not (name == "metadata" and has_media):
            return modality, describe(value)
    return None


def _is_answered(row: Fields, conversations: list[str]) -> bool:
    last_turns = [turn for name in conversations if name in row for turn in as_list(parse_list(row[name]))[-1:]]
    return any(role_of(turn) in ("assistant", None) for turn in last_turns)


def _is_prose(cell: object) -> bool:
    return isinstance(cell, str) and not cell.lstrip().startswith("[")
