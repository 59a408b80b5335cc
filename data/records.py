"""The records of a JSON or JSONL file. Its content decides which of the two it is, whatever its name."""

import gzip
import hashlib
import io
import json
import re
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any, NamedTuple

from ..utils.errors import InputError
from .values import WrittenNumber

_BLOCK = 2**16  # Characters read at a time.
# What may stand between records: white space, commas, byte-order marks, comment lines and Markdown's fences.
_GAP = re.compile(r"(?:[\s,\ufeff]+|(?://|#|```)[^\r\n]*)*")
_BASE64 = re.compile(r"[A-Za-z0-9+/]{72}")
_DECODER = json.JSONDecoder()
_NAME_IT = 'Name its encoding, as in `--encoding cp1252`, or save it as UTF-8 ("CSV UTF-8" in Excel).'


class _ByteRange(NamedTuple):
    """Where a record that is not kept in memory lies in its file."""

    start: int
    size: int
    checksum: int


class _Record(NamedTuple):
    line: int
    in_list: bool
    text: str | _ByteRange
    error: str | None = None


def open_text(stored: "io.BufferedReader[Any]", encoding: str | None, **options: Any) -> io.TextIOWrapper:
    """The text of a file that may be gzipped. A file in UTF-16, or with a byte-order mark, states its own encoding."""
    file: Any = gzip.GzipFile(fileobj=stored) if stored.peek(2).startswith(b"\x1f\x8b") else stored
    stated = json.detect_encoding(file.peek(4))
    return io.TextIOWrapper(file, (encoding or stated) if stated == "utf-8" else stated.removesuffix("-sig"), **options)


@contextmanager
def reading(path: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, EOFError, zlib.error) as error:
        cause = getattr(error, "strerror", None) or error
        raise InputError(f"{path} cannot be read ({cause}). Pass a whole file, a folder or a hub id.") from error
    except UnicodeError as error:
        raise InputError(
            f"{path} is broken {getattr(error, 'encoding', 'text')}, or in another encoding. {_NAME_IT}"
        ) from error


class JsonRecords(Sequence[Any]):
    """Keeps each record's text, except for records of a plain UTF-8 file that hold media, which are read again."""

    def __init__(self, path: Path, encoding: str | None = None) -> None:
        self.name, self._path = str(path), path.absolute()
        with reading(path):
            piped = None if path.is_file() else io.BytesIO(path.read_bytes())
            with io.BufferedReader(piped) if piped else path.open("rb") as stored:
                self.sha256 = hashlib.file_digest(piped or stored, "sha256").hexdigest()
                stored.seek(0)
                text = open_text(stored, encoding, errors="surrogateescape", newline="")
                can_read_again = text.encoding == "utf-8" and text.buffer is stored and not piped
                self._records = list(_Scanner(text, self.name, can_read_again).records())

    def __len__(self) -> int:
        return len(self._records)

    def __getitem__(self, index: Any) -> Any:
        record = self._records[index]
        if record.error:
            raise InputError(record.error)
        text = record.text if isinstance(record.text, str) else self._read_again(record.text)
        return json.loads(text, parse_float=WrittenNumber, object_pairs_hook=_without_repeats)

    def place(self, index: int) -> str:
        record = self._records[index]
        return f"{self.name}, " + (f"example {index} (line {record.line})" if record.in_list else f"line {record.line}")

    def _read_again(self, place: _ByteRange) -> str:
        try:
            with self._path.open("rb") as file:
                file.seek(place.start)
                content = file.read(place.size)
        except OSError:
            content = b""
        if zlib.crc32(content) != place.checksum:
            raise InputError("the file has changed since it was read. Leave a file with inline media as it is.")
        return content.decode()


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    fields: dict[str, Any] = {}
    for key, value in pairs:
        if fields.setdefault(key, value) is not value and fields[key] != value:
            raise InputError(f"one object has the key `{key}` twice. Keep one.")
    return fields


class _Scanner:
    """Reads a file once. `text` always ends with a whole line, so a value is cut off only where `text` ends."""

    def __init__(self, file: IO[str], name: str, can_read_again: bool) -> None:
        self.file, self.name, self.can_read_again = file, name, can_read_again
        self.text, self.position = "", 0
        self.line, self.offset, self.indent = 1, 0, 0

    def records(self) -> Iterator[_Record]:
        in_list = False
        while self._skip_gap():
            if self.text[self.position] == "[]"[in_list]:
                in_list = not in_list
                self._advance(self.position + 1)
                continue
            line, start = self.line, self.offset
            try:
                content = self._advance(self._end_of_value())
            except json.JSONDecodeError as error:
                yield _Record(line, in_list, "", self._skip_broken(error, in_list))
                continue
            text = content.decode()
            inline = self.can_read_again and _BASE64.search(text)
            yield _Record(line, in_list, _ByteRange(start, len(content), zlib.crc32(content)) if inline else text)
        if in_list:
            raise InputError(f"{self.name}, line {self.line}: the list has no `]`. The file may be cut off.")

    def _read_more(self) -> bool:
        unread = self.text[self.position :]
        if more := self.file.read(max(_BLOCK, len(unread))) + self.file.readline():
            self.text, self.position = unread + more, 0
        return bool(more)

    def _advance(self, end: int) -> bytes:
        """Move on to `end`, and return the bytes that were passed."""
        passed = self.text[self.position : end]
        try:
            content = passed.encode()
        except UnicodeEncodeError as error:
            line = self.line + _line_ends(passed[: error.start])
            raise InputError(f"{self.name}, line {line}: this is not text in UTF-8 or UTF-16. {_NAME_IT}") from None
        self.position, self.line, self.offset = end, self.line + _line_ends(passed), self.offset + len(content)
        last_end = max(passed.rfind("\n"), passed.rfind("\r"))
        self.indent = len(passed) - last_end - 1 + (self.indent if last_end < 0 else 0)
        return content

    def _skip_gap(self) -> bool:
        """Move to the next value, and return whether there is one."""
        while True:
            gap = _GAP.match(self.text, self.position)
            self._advance(gap.end() if gap else self.position)
            if self.position < len(self.text):
                return True
            if not self._read_more():
                return False

    def _end_of_value(self) -> int:
        while True:
            try:
                return _DECODER.raw_decode(self.text, self.position)[1]
            except json.JSONDecodeError as error:
                if error.pos < len(self.text) or not self._read_more():
                    raise

    def _skip_broken(self, error: json.JSONDecodeError, in_list: bool) -> str:
        """Move to the next line that starts a record, and return the error. Inside a list that line cannot be found."""
        line = self.line + _line_ends(self.text[self.position : error.pos])
        cause = f"this is not valid JSON ({error.msg.removesuffix(' at')} at column {error.colno}"
        if in_list:
            raise InputError(f"{self.name}, line {line}: {cause}). Correct it; the file may also be cut off.")
        cause += "" if line == self.line else f" of line {line}"
        next_record = re.compile(rf"[\r\n][ \t]{{0,{self.indent}}}\{{")
        while not (found := next_record.search(self.text, self.position)) and self._read_more():
            pass
        self._advance(found.end() - 1 if found else len(self.text))
        return f"{cause}). Write each example as one JSON object. A table's name ends in .csv, .tsv or .xlsx."


def _line_ends(text: str) -> int:
    return text.count("\n") + text.count("\r") - text.count("\r\n")
