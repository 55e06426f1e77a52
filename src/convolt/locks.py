"""Locks that a fork waits for, so that a child inherits nothing half done."""

from __future__ import annotations

import threading
import weakref
from contextlib import AbstractContextManager

from convolt import system

_locks: weakref.WeakKeyDictionary[threading.RLock, bool] = weakref.WeakKeyDictionary()
_registering = threading.RLock()
_held: list[threading.RLock] = []


def new_lock(*, is_innermost: bool = False) -> AbstractContextManager[object]:
    """Return a reentrant lock. While it is held, only an innermost one may be taken."""
    lock = threading.RLock()
    with _registering:
        _locks[lock] = is_innermost
    return lock


def _take_all() -> None:
    _registering.acquire()
    for lock in sorted(_locks, key=_locks.__getitem__):
        lock.acquire()
        _held.append(lock)


def _release_all() -> None:
    while _held:
        _held.pop().release()
    _registering.release()


system.around_fork(before=_take_all, after_in_parent=_release_all, after_in_child=_release_all)
