"""The list of an export's files, which tells a later export what it may replace."""

import hashlib
from dataclasses import asdict, dataclass, field, fields
from pathlib import Path
from typing import Self

from ..loading.run_record import RECORD
from ..utils.errors import InputError
from .flatten import PACKAGE
from .json_files import read_object, write_object
from .model_files import ADAPTER_CONFIG, EDITABLE, LOADED, SPEECH, find_code, find_files, matching
from .source import has_tag, read_card_data

MANIFEST = f"{PACKAGE}_export.json"


@dataclass(frozen=True)
class Manifest:
    """What one export wrote.

    Attributes:
        files: The paths of its files within its folder.
        checksums: The SHA-256 of the card and the licence files as they were written, which shows a later edit.
        uploaded_edits: The SHA-256 of those of them that had been edited when they were last uploaded.
        media: The modalities of the media in the card's snippet.
    """

    files: list[str] = field(default_factory=list)
    checksums: dict[str, str] = field(default_factory=dict)
    uploaded_edits: dict[str, str] = field(default_factory=dict)
    media: list[str] | None = None

    @classmethod
    def of_new_export(cls, folder: Path, media: list[str]) -> Self:
        names = {path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file()}
        checksums = {name: checksum(folder / name) for name in sorted(matching(names, EDITABLE))}
        return cls(sorted({*names, MANIFEST}), checksums, media=media)

    @classmethod
    def find(cls, folder: Path) -> Self | None:
        """The manifest of the export in `folder`, or None if the folder is no export."""
        if (folder / RECORD).exists() or (folder / ADAPTER_CONFIG).exists():
            return None  # A run has since been saved there.
        if (folder / MANIFEST).is_file():
            return cls.read(folder / MANIFEST)
        if has_tag(read_card_data(folder), PACKAGE):  # An export of an earlier release.
            return cls(sorted(find_files(folder, LOADED, SPEECH, EDITABLE) | find_code(folder)))
        return None

    @classmethod
    def read(cls, path: Path) -> Self:
        content = read_object(path)
        manifest = cls(**{entry.name: content[entry.name] for entry in fields(cls) if entry.name in content})
        if not isinstance(manifest.files, list) or not all(map(_is_inside, manifest.files)):
            raise InputError(f"{path} lists something that is not a file of its folder. Delete it, or get a new copy.")
        return manifest

    def write(self, folder: Path) -> None:
        write_object(folder / MANIFEST, asdict(self))

    def is_edited(self, folder: Path, name: str) -> bool:
        """Whether the card or licence file `name` is in `folder`, and is not known to be as the export wrote it."""
        return (folder / name).is_file() and checksum(folder / name) != self.checksums.get(name)


def checksum(path: Path) -> str:
    return hashlib.sha256(path.read_bytes()).hexdigest()


def _is_inside(name: object) -> bool:
    return isinstance(name, str) and not {"", ".", ".."} & set(name.split("/")) and not {"\\", ":"} & set(name)
