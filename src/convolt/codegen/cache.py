"""The cache on disk. It is disposable: whatever goes wrong here costs only a recompile."""

from __future__ import annotations

import contextlib
import functools
import hashlib
import os
import time
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

import platformdirs

from convolt import system
from convolt.files import DRAFTS, writing

MOST_BYTES = 256 * 2**20

_SUFFIX = ".convolt-code"
_CHECKSUM_BYTES = 32
_WRITES_BETWEEN_TRIMS = 256
_OLDEST_DRAFT_SECONDS = 3600
_writes = 0


def folder() -> Path:
    return Path(
        os.environ.get("CONVOLT_CACHE") or platformdirs.user_cache_path("convolt")
    ).expanduser()


def entries(suffix: str = _SUFFIX) -> list[Path]:
    return list(folder().glob(f"*{suffix}"))


def clear(suffix: str = _SUFFIX) -> int:
    """Delete all entries of a kind, and nothing else. Return how many there were."""
    found = entries(suffix)
    for path in found:
        path.unlink(missing_ok=True)
    return len(found)


def read(key: str) -> bytes | None:
    """Return the code stored under a key, if it is whole and nobody else could have written it."""
    try:
        with _path(key).open("rb") as file:
            is_trusted, data = system.is_trusted(file), file.read()
    except OSError:
        return None
    checksum, code = data[:_CHECKSUM_BYTES], data[_CHECKSUM_BYTES:]
    return code if is_trusted and checksum == _checksum(key, code) else None


def write(key: str, code: bytes) -> None:
    global _writes
    with contextlib.suppress(OSError):
        with new_entry(_path(key)) as file:
            file.write(_checksum(key, code) + code)
        if _writes % _WRITES_BETWEEN_TRIMS == 0:
            trim(_SUFFIX, MOST_BYTES)
    _writes += 1


@contextlib.contextmanager
def new_entry(path: Path) -> Iterator[BinaryIO]:
    """Give a private file that appears in the folder once it is complete."""
    folder().mkdir(mode=0o700, parents=True, exist_ok=True)
    with writing(path) as file:
        system.make_private(file)
        yield file


def trim(suffix: str, most_bytes: int) -> None:
    """Keep the newest entries of a kind that fit, and no draft that a killed writer left."""
    for draft in folder().glob(DRAFTS):
        if time.time() - draft.stat().st_mtime > _OLDEST_DRAFT_SECONDS:
            draft.unlink(missing_ok=True)
    total, found = 0, [(path.stat(), path) for path in entries(suffix)]
    for status, path in sorted(found, key=lambda e: -e[0].st_mtime):
        total += status.st_size
        if total > most_bytes:
            path.unlink(missing_ok=True)


def _path(key: str) -> Path:
    return folder() / f"{hashlib.sha256(_generator_digest() + key.encode()).hexdigest()}{_SUFFIX}"


def _checksum(key: str, code: bytes) -> bytes:
    return hashlib.sha256(_generator_digest() + key.encode() + code).digest()


@functools.cache
def _generator_digest() -> bytes:
    """Hash all the source that can affect generated code."""
    return source_digest("system", "geometry", "codegen", "runtime", "kernels")


def source_digest(*layers: str) -> bytes:
    """Hash the source of some packages of convolt. "." stands for all."""
    digest = hashlib.sha256()
    for layer in layers:
        # Every process does this, and pathlib is slower.
        for parent, children, names in os.walk(Path(__file__).parents[1] / layer):
            children[:] = sorted(set(children) - {"__pycache__"})
            for name in sorted(name for name in names if name.endswith(".py")):
                with open(f"{parent}/{name}", "rb", buffering=0) as file:  # noqa: PTH123
                    digest.update(file.readall())
    return digest.digest()
