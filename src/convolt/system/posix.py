"""Linux and macOS."""

from __future__ import annotations

import contextlib
import ctypes
import fcntl
import mmap
import os
import signal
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
_LONGEST_READ = 2**30  # systems refuse 2 GiB, or stop short of it
_sigaction = ctypes.CDLL(None).sigaction
_quick = ctypes.PyDLL(None)  # these calls keep the GIL: winning it back can take milliseconds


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


def make_read_only(file: BinaryIO) -> None:
    """Let a private file be removed or replaced, but written in place only by an administrator."""
    os.fchmod(file.fileno(), 0o400)


@contextlib.contextmanager
def delaying_writers(descriptor: int) -> Iterator[bool]:
    """Make whoever truncates a file, or opens it to write, wait until the block ends.

    This is Linux's lease, which delays them for 45 seconds by default. Give whether it was granted.
    It is not if the file has a writer or another owner, nor on other systems and on NFS.
    """
    # A lease belongs to an open file, which other threads and forks must not share.
    own = _quick.open(b"/proc/self/fd/%d" % descriptor, os.O_RDONLY | os.O_CLOEXEC)
    if own < 0:
        yield False
        return
    try:
        # A writer sets off a signal. This one is ignored, where SIGIO would end the process.
        is_quiet = _quick.fcntl(own, fcntl.F_SETSIG, signal.SIGURG) == 0
        yield is_quiet and _quick.fcntl(own, fcntl.F_SETLEASE, fcntl.F_RDLCK) == 0
    finally:
        _quick.fcntl(own, fcntl.F_SETLEASE, fcntl.F_UNLCK)  # a fork may keep it open
        _quick.close(own)


def read_at(descriptor: int, start: int, stop: int) -> bytes:
    """Return what there is of a part of a mapped file. Threads and forks may do so at once."""
    firsts = range(start, stop, _LONGEST_READ)
    return b"".join(os.pread(descriptor, min(stop - at, _LONGEST_READ), at) for at in firsts)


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
