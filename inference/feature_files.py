"""The commands' cache of features on disk, which has a bounded size and belongs to one user."""

import math
import os
import sys
import time
from contextlib import suppress
from pathlib import Path
from typing import Self
from uuid import uuid4

import torch
from huggingface_hub import cached_assets_path
from transformers.utils import ModelOutput

from ..modeling.backends.features import ItemFeatures
from ..utils.errors import InputError

SIZE_VARIABLE, DEFAULT_GIB = "POLYVLM_FEATURE_CACHE_GIB", 4


class FeatureFiles:
    """A file for each entry. The cache only saves time, so a file that cannot be read or written is a miss.

    A full cache evicts the entries that have gone unused the longest, but none that this command has used. Otherwise
    a dataset that is larger than the cache would find each entry gone just before its use.
    """

    def __init__(self, folder: Path, budget: int) -> None:
        self.folder, self.budget = folder, budget
        self._started = time.time_ns()
        self._size, self._unused = 0, list[tuple[int, int, Path]]()
        self._written = math.inf  # The bytes since the folder was last measured. Other commands write to it too.

    @classmethod
    def default(cls) -> Self | None:
        """The cache of the commands, or None if it is turned off or has no place."""
        text, size = os.environ.get(SIZE_VARIABLE) or str(DEFAULT_GIB), math.nan
        with suppress(ValueError):
            size = float(text)
        if not 0 <= size < math.inf:
            raise InputError(f"{SIZE_VARIABLE} is {text!r}. Give a number of GiB, or 0 to keep no features on disk.")
        with suppress(OSError):
            if size:
                (folder := cached_assets_path("polyvlm", "features")).chmod(0o700)  # Features reveal their image.
                return cls(folder, int(size * 2**30))
        return None

    def read(self, name: str) -> ItemFeatures | None:
        path = self.folder / f"{name}.pt"
        with suppress(Exception):  # A damaged file can fail in many ways.
            content = torch.load(path, weights_only=True)
            classes = {modality: getattr(sys.modules[module], kind) for modality, module, kind in content["classes"]}
            if all(issubclass(kind, ModelOutput) for kind in classes.values()):
                _touch(path)
                return ItemFeatures(classes, content["fields"])
        return None

    def write(self, name: str, features: ItemFeatures) -> None:
        classes = [(modality, kind.__module__, kind.__name__) for modality, kind in features.classes.items()]
        draft = self.folder / f"{uuid4().hex}.pt"
        with suppress(OSError, RuntimeError):  # torch reports a full disk as the second.
            try:
                if self._make_room(features.nbytes):
                    torch.save({"classes": classes, "fields": features.to("cpu", copy=True).fields}, draft)
                    if self._make_room(size := draft.stat().st_size):
                        _touch(draft.replace(self.folder / f"{name}.pt"))
                        self._size, self._written = self._size + size, self._written + size
            finally:
                draft.unlink(missing_ok=True)

    def _make_room(self, size: int) -> bool:
        if size > self.budget:
            return False
        if self._written > self.budget / 100:
            self._measure()
        while self._unused and self._size + size > self.budget:
            used, freed, path = self._unused.pop()
            with suppress(FileNotFoundError):
                if path.stat().st_mtime_ns != used:
                    continue
                path.unlink()
            self._size -= freed
        return self._size + size <= self.budget

    def _measure(self) -> None:
        entries = []
        for path in self.folder.glob("*.pt"):
            with suppress(FileNotFoundError):
                entries.append(((status := path.stat()).st_mtime_ns, status.st_size, path))
        self._size, self._written = sum(size for _, size, _ in entries), 0
        self._unused = sorted((entry for entry in entries if entry[0] < self._started), reverse=True)


def _touch(path: Path) -> None:
    """The file system's own clock is coarser, and may lag behind the start of the command."""
    os.utime(path, ns=(time.time_ns(),) * 2)
