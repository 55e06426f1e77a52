"""What each result in a folder was made from. Names and dates cannot tell that.

The journal has one line of JSON for each result, and the last for a name counts. A line holds only
while the result's size and date are those in it, so losing or tearing one misleads nobody.
"""

from __future__ import annotations

import contextlib
import hashlib
import json
import os
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

_JOURNAL = ".convolt-sources.jsonl"


class Source(NamedTuple):
    paths: list[str]
    """Relative to the folder of results, so that both can move together."""
    digest: str


class _Entry(NamedTuple):
    result: str
    size: int
    modified: int
    paths: list[str]
    digest: str
    weights: str
    """The digest of the model's external data."""


class Journal:
    def __init__(self, folder: Path, weights: str) -> None:
        self._folder, self._weights = folder, weights
        self._entries: dict[str, _Entry] = {}
        with contextlib.suppress(FileNotFoundError), (folder / _JOURNAL).open("rb") as file:
            for line in file:
                with contextlib.suppress(ValueError, TypeError):  # torn by a kill
                    entry = _Entry(**json.loads(line))
                    self._entries[entry.result] = entry

    def has_other_weights(self) -> bool:
        return any(entry.weights != self._weights for entry in self._entries.values())

    def describe(self, sample: Sequence[Path]) -> Source:
        folder = self._folder.resolve()
        return Source([_seen_from(folder, path) for path in sample], digest_of(sample))

    def source_of(self, result: Path) -> Source | None:
        entry = self._entries.get(self._name(result))
        if entry is None or (entry.size, entry.modified) != _stamp(result):
            return None
        return Source(entry.paths, entry.digest)

    def note(self, result: Path, source: Source) -> None:
        entry = _Entry(self._name(result), *_stamp(result), *source, self._weights)
        with (self._folder / _JOURNAL).open("a", encoding="ascii") as file:
            file.write("\n" + json.dumps(entry._asdict()))  # which ends any torn line

    def _name(self, result: Path) -> str:
        return result.relative_to(self._folder).as_posix()


def digest_of(paths: Iterable[Path]) -> str:
    """Return the SHA-256 of each file's contents."""
    digests = []
    for path in paths:
        with path.open("rb") as file:
            digests.append(hashlib.file_digest(file, "sha256").hexdigest())
    return " ".join(digests)


def _seen_from(folder: Path, path: Path) -> str:
    real = Path(os.path.realpath(path))
    has_way = real.drive == folder.drive  # on Windows, none leads from one drive to another
    return Path(os.path.relpath(real, folder) if has_way else real).as_posix()


def _stamp(path: Path) -> tuple[int, int]:
    status = path.stat()
    return status.st_size, status.st_mtime_ns
