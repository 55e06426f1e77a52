"""Generated code on disk. It is disposable: whatever goes wrong here costs only a recompile."""

from __future__ import annotations

import contextlib
import functools
import hashlib
import os
from pathlib import Path

import platformdirs

from convolt import system
from convolt.files import writing

MOST_BYTES = 256 * 2**20

_SUFFIX = ".convolt-code"
_CHECKSUM_BYTES = 32
_WRITES_BETWEEN_TRIMS = 256
_writes = 0


def folder() -> Path:
    return Path(
        os.environ.get("CONVOLT_CACHE") or platformdirs.user_cache_path("convolt")
    ).expanduser()


def entries() -> list[Path]:
    return list(folder().glob(f"*{_SUFFIX}"))


def clear() -> int:
    """Delete all entries, and nothing else. Return how many there were."""
    found = entries()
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
        folder().mkdir(mode=0o700, parents=True, exist_ok=True)
        with writing(_path(key)) as file:
            system.make_private(file)
            file.write(_checksum(key, code) + code)
        if _writes % _WRITES_BETWEEN_TRIMS == 0:
            _trim()
    _writes += 1


def _trim() -> None:
    """Keep the newest entries that fit."""
    total = 0
    for status, path in sorted(((p.stat(), p) for p in entries()), key=lambda e: -e[0].st_mtime):
        total += status.st_size
        if total > MOST_BYTES:
            path.unlink(missing_ok=True)


def _path(key: str) -> Path:
    return folder() / f"{hashlib.sha256(_generator_digest() + key.encode()).hexdigest()}{_SUFFIX}"


def _checksum(key: str, code: bytes) -> bytes:
    return hashlib.sha256(_generator_digest() + key.encode() + code).digest()


@functools.cache
def _generator_digest() -> bytes:
    """Hash all the source that can affect generated code."""
    package = Path(__file__).parents[1]
    digest = hashlib.sha256()
    for layer in ("system", "geometry", "codegen", "runtime", "kernels"):
        for path in sorted((package / layer).rglob("*.py")):
            digest.update(path.read_bytes())
    return digest.digest()
