"""Who may write a file on Windows, where that is a list of accounts and not a mode."""

from __future__ import annotations

import ctypes
import functools
import msvcrt
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from ctypes import byref, c_uint32, c_void_p, c_wchar_p
from typing import BinaryIO

assert sys.platform == "win32"

_ADMINISTRATORS = ("S-1-5-18", "S-1-5-32-544")  # the system, and the group
_OWNER, _ACCESS_LIST, _NOT_INHERITED = 1, 4, 0x80000000  # parts of a security descriptor
_FILE_OBJECT, _TOKEN_USER, _TOKEN_QUERY, _THIS_PROCESS = 1, 1, 8, c_void_p(-1)
_DENIES = 1
_CHANGING = 0x500C0006  # the rights to write, append, or change the list or the owner
_kernel32, _advapi32 = ctypes.WinDLL("kernel32"), ctypes.WinDLL("advapi32", use_last_error=True)


class _Entry(ctypes.Structure):
    """The start of an ACE. The account follows it."""

    _fields_ = (
        ("kind", ctypes.c_uint8),
        ("flags", ctypes.c_uint8),
        ("size", ctypes.c_uint16),
        ("rights", c_uint32),
    )


def make_private(file: BinaryIO) -> None:
    grant(file.name, _user())


def grant(path: str, *accounts: str) -> None:
    """Give these accounts all rights to a file, and others none."""
    text = "D:P" + "".join(f"(A;;FA;;;{account})" for account in accounts)
    with _allocated() as descriptor:
        parse = _advapi32.ConvertStringSecurityDescriptorToSecurityDescriptorW
        _check(parse(text, 1, byref(descriptor), None))
        _check(_advapi32.SetFileSecurityW(path, _ACCESS_LIST | _NOT_INHERITED, descriptor))


def is_trusted(file: BinaryIO) -> bool:
    handle, owner, entries = c_void_p(msvcrt.get_osfhandle(file.fileno())), c_void_p(), c_void_p()
    with _allocated() as descriptor:
        parts = byref(owner), None, byref(entries), None, byref(descriptor)
        error = _advapi32.GetSecurityInfo(handle, _FILE_OBJECT, _OWNER | _ACCESS_LIST, *parts)
        if error or not entries:  # without a list, as on FAT, everybody has all rights
            return False
        return {_named(owner), *_writers(entries)} <= {_user(), *_ADMINISTRATORS}


def _writers(entries: c_void_p) -> Iterator[str]:
    found, index = c_void_p(), 0
    while _advapi32.GetAce(entries, index, byref(found)):
        entry = _Entry.from_address(found.value or 0)
        if entry.kind != _DENIES and entry.rights & _CHANGING:
            yield _named(c_void_p(ctypes.addressof(entry) + ctypes.sizeof(entry)))
        index += 1


@functools.cache
def _user() -> str:
    token, found = c_void_p(), (c_void_p * 32)()  # a TOKEN_USER, and the account that it points to
    _check(_advapi32.OpenProcessToken(_THIS_PROCESS, _TOKEN_QUERY, byref(token)))
    try:
        size = c_uint32(ctypes.sizeof(found))
        _check(_advapi32.GetTokenInformation(token, _TOKEN_USER, found, size, byref(size)))
        return _named(c_void_p(found[0]))
    finally:
        _kernel32.CloseHandle(token)


def _named(account: c_void_p) -> str:
    with _allocated() as text:
        _check(_advapi32.ConvertSidToStringSidW(account, byref(text)))
        return c_wchar_p(text.value).value or ""


@contextmanager
def _allocated() -> Iterator[c_void_p]:
    """Give a pointer for Windows to fill, and free what it then points to."""
    pointer = c_void_p()
    try:
        yield pointer
    finally:
        _kernel32.LocalFree(pointer)


def _check(has_succeeded: int) -> None:
    if not has_succeeded:
        raise ctypes.WinError(ctypes.get_last_error())
