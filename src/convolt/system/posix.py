"""Linux and macOS."""

from __future__ import annotations

import contextlib
import ctypes
import mmap
import os
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import BinaryIO

HAS_JIT_LINK = True
"""Whether llvmlite offers LLVM's newer linker, which keeps code and its constants close."""
YIELD_FUNCTION = "sched_yield"
"""The C function that lets another thread have this core."""
CLOCK_CALL = "clock_gettime", (time.CLOCK_MONOTONIC,), (10**9, 1)
"""The C function that reads the clock, its arguments, and the ticks per word that it writes."""
TICK_SECONDS = 1e-9

_ACTION_BYTES = 512  # more than any system's struct sigaction
_LINUX_L2_SIZE = Path("/sys/devices/system/cpu/cpu0/cache/index2/size")
_sigaction = ctypes.CDLL(None).sigaction


def physical_memory() -> int:
    return os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")


def l2_bytes() -> int | None:
    """Return the size of a core's second cache, if the system tells."""
    if not _LINUX_L2_SIZE.exists():
        return None
    return int(_LINUX_L2_SIZE.read_text().strip().removesuffix("K")) * 1024


def around_fork(**hooks: Callable[[], None]) -> None:
    """Take the hooks of `os.register_at_fork`."""
    os.register_at_fork(**hooks)


def make_private(file: BinaryIO) -> None:
    """Keep other users from reading or writing a file."""
    os.fchmod(file.fileno(), 0o600)


def is_trusted(file: BinaryIO) -> bool:
    """Return whether only this user, or an administrator, can have written a file."""
    status = os.fstat(file.fileno())
    return status.st_uid in (os.geteuid(), 0) and not status.st_mode & 0o022


def private_mapping(nbytes: int) -> mmap.mmap:
    """Return fresh pages, which a forked child does not share."""
    block = mmap.mmap(-1, nbytes, mmap.MAP_PRIVATE)
    _advise(block, "MADV_HUGEPAGE")
    return block


def mark_reclaimable(block: mmap.mmap) -> None:
    """Let the system discard the contents, until they are written again."""
    _advise(block, "MADV_FREE")


@contextlib.contextmanager
def keeping_signal_action(number: int) -> Iterator[None]:
    """Restore the system's handler afterwards: it may have flags, or be another library's."""
    action = ctypes.create_string_buffer(_ACTION_BYTES)
    _sigaction(number, None, action)
    try:
        yield
    finally:
        _sigaction(number, action, None)


def _advise(block: mmap.mmap, advice: str) -> None:
    with contextlib.suppress(AttributeError, OSError):  # not every system takes every advice
        block.madvise(getattr(mmap, advice))
