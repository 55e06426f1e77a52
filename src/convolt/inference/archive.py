"""A large entry of the cache: an object whose arrays are mapped from its file, and so shared.

The file holds the arrays, each on a cache line, the object's pickle, the length of each of those
parts, an appendix that is read only on demand, and a `_Trailer`.
"""

from __future__ import annotations

import itertools
import mmap
import os
import pickle
import struct
import weakref
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple, TypeVar

from convolt import system
from convolt.codegen import CACHE_LINE, cache
from convolt.limits import check_limit

SUFFIX = ".convolt-model"
MOST_BYTES = 4 * 2**30

_TRAILER = struct.Struct("<4Q")
_T = TypeVar("_T")


class _Trailer(NamedTuple):
    body_bytes: int
    parts: int
    body_checksum: int
    appendix_checksum: int


class Archive:
    """An open entry. Removing or replacing its file does not affect it.

    Writing to it in place would change the arrays, and truncating it would kill whoever reads them.
    So they are read only through `using`.
    """

    def __init__(self, file: BinaryIO, path: Path) -> None:
        """Raise ValueError unless the file is whole, and nobody else could have written it."""
        self._descriptor = os.dup(file.fileno())
        weakref.finalize(self, os.close, self._descriptor).atexit = False
        with system.delaying_writers(self._descriptor) as self._can_delay_writers:
            self._stamp = size, _ = _stamp(self._descriptor)
            if not system.is_trusted(file) or size < _TRAILER.size:
                raise ValueError(f"{path} is not private, or is truncated")
            data = memoryview(mmap.mmap(self._descriptor, size, access=mmap.ACCESS_READ))
            self._trailer = trailer = _Trailer(*_TRAILER.unpack(data[-_TRAILER.size :]))
            body = data[: trailer.body_bytes]
            if zlib.crc32(body, _seed(path, trailer.parts)) != trailer.body_checksum:
                raise ValueError(f"{path} is damaged")
            *arrays, pickled = _parts(body, trailer.parts)
            self.contents: Any = pickle.loads(pickled, buffers=arrays)

    def using(self, read_arrays: Callable[[], _T]) -> _T | None:
        """Return what a function does, or None if the file has changed or is about to."""
        if not self._can_delay_writers:
            result = read_arrays() if self._is_intact() else None
            return result if self._is_intact() else None
        with system.delaying_writers(self._descriptor) as are_delayed:
            return read_arrays() if are_delayed and self._is_intact() else None

    def appendix(self) -> Any:
        """Return the second object, or None if it is damaged."""
        end = self._stamp[0] - _TRAILER.size
        data = system.read_at(self._descriptor, self._trailer.body_bytes, end)
        return pickle.loads(data) if zlib.crc32(data) == self._trailer.appendix_checksum else None

    def _is_intact(self) -> bool:
        return _stamp(self._descriptor) == self._stamp


def read(path: Path) -> Archive | None:
    try:
        with path.open("rb") as file:
            return Archive(file, path)
    except (OSError, ValueError):
        return None


def write(path: Path, contents: object, appendix: object) -> None:
    """Store two objects, and drop the oldest entries that then no longer fit."""
    arrays: list[pickle.PickleBuffer] = []
    pickled = pickle.dumps(contents, protocol=5, buffer_callback=arrays.append)
    parts = [*(array.raw() for array in arrays), memoryview(pickled)]
    body = [piece for part in parts for piece in (part, bytes(-len(part) % CACHE_LINE))]
    body.append(struct.pack(f"<{len(parts)}Q", *map(len, parts)))
    rest, body_bytes = pickle.dumps(appendix), sum(map(len, body))
    check_limit("the stored model's size", body_bytes + len(rest) + _TRAILER.size, MOST_BYTES)
    checksum = _seed(path, len(parts))
    with cache.new_entry(path) as file:
        for piece in body:
            checksum = zlib.crc32(piece, checksum)
            file.write(piece)
        file.write(rest)
        file.write(_TRAILER.pack(*_Trailer(body_bytes, len(parts), checksum, zlib.crc32(rest))))
        system.make_read_only(file)
    cache.trim(SUFFIX, MOST_BYTES)


def _parts(body: memoryview, count: int) -> list[memoryview]:
    lengths = struct.unpack(f"<{count}Q", body[-8 * count :])
    starts = itertools.accumulate((n + -n % CACHE_LINE for n in lengths), initial=0)
    return [body[start : start + length] for start, length in zip(starts, lengths, strict=False)]


def _seed(path: Path, parts: int) -> int:
    """Tie the checksum to the entry's key, and to the one number that it does not cover."""
    return zlib.crc32(f"{path.name} {parts}".encode())


def _stamp(descriptor: int) -> tuple[int, int]:
    status = os.fstat(descriptor)
    return status.st_size, status.st_mtime_ns
