"""Windows. The names are those of `posix`, which describes them."""

from __future__ import annotations

import contextlib
import ctypes
import mmap
import struct
import sys
import time
from collections.abc import Callable, Iterator
from ctypes import byref, c_size_t, c_uint32, c_void_p
from typing import BinaryIO

from convolt.system import access_lists

assert sys.platform == "win32"

HAS_JIT_LINK = False
YIELD_FUNCTION = "SwitchToThread"
CLOCK_CALL = "QueryPerformanceCounter", (), (1,)
TICK_SECONDS = time.get_clock_info("perf_counter").resolution  # that same counter
is_trusted, make_private = access_lists.is_trusted, access_lists.make_private

_MEM_RESET, _PAGE_READWRITE = 0x80000, 4
_RELATION_CACHE = 2
_SIG_GET = 2
_MEMORY_STATUS = struct.Struct("IIQ48x")  # MEMORYSTATUSEX: its size, the load, the total
_PROCESSOR_INFORMATION = struct.Struct("8xI4xB3xI8x")  # a relation, a cache's level and size
_kernel32, _ucrt = ctypes.WinDLL("kernel32"), ctypes.CDLL("ucrtbase")
_ucrt.signal.restype = c_void_p


def physical_memory() -> int:
    status = ctypes.create_string_buffer(_MEMORY_STATUS.size)
    _MEMORY_STATUS.pack_into(status, 0, _MEMORY_STATUS.size, 0, 0)
    _kernel32.GlobalMemoryStatusEx(status)
    return int(_MEMORY_STATUS.unpack(status)[2])


def l2_bytes() -> int | None:
    length = c_uint32()
    _kernel32.GetLogicalProcessorInformation(None, byref(length))
    table = ctypes.create_string_buffer(length.value)
    _kernel32.GetLogicalProcessorInformation(table, byref(length))
    rows = _PROCESSOR_INFORMATION.iter_unpack(table)
    return next((size for *kind, size in rows if kind == [_RELATION_CACHE, 2]), None)


def around_fork(**hooks: Callable[[], None]) -> None:
    """Do nothing: there is no fork."""


def make_read_only(file: BinaryIO) -> None:
    """Do nothing: it could then not be removed. A file that is mapped cannot be truncated."""


@contextlib.contextmanager
def delaying_writers(descriptor: int) -> Iterator[bool]:
    yield False


def read_at(descriptor: int, start: int, stop: int) -> bytes:
    with mmap.mmap(descriptor, 0, access=mmap.ACCESS_READ) as data:
        return data[start:stop]


def private_mapping(nbytes: int) -> mmap.mmap:
    return mmap.mmap(-1, nbytes)


def mark_reclaimable(block: mmap.mmap) -> None:
    start = byref(ctypes.c_char.from_buffer(block))
    _kernel32.VirtualAlloc(start, c_size_t(len(block)), _MEM_RESET, _PAGE_READWRITE)


@contextlib.contextmanager
def keeping_signal_action(number: int) -> Iterator[None]:
    action = _ucrt.signal(number, c_void_p(_SIG_GET))
    try:
        yield
    finally:
        _ucrt.signal(number, c_void_p(action))
