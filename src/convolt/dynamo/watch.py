"""Notice when tensors change, without reading them on each call.

A tensor's version misses writes through `.data`, and batch normalisation's to its statistics. So
its storage is marked copy-on-write instead. PyTorch clears that mark whenever it hands out a
pointer for writing, and since no copy exists, nothing is copied. A storage without the mark is
read again, which for borrowed or shared memory, that cannot be marked, is every time.
"""

from __future__ import annotations

import contextlib
import ctypes
import weakref
from collections.abc import Sequence

import torch
import xxhash
from torch import Tensor, UntypedStorage

from convolt.locks import new_lock

_is_marked = torch._C._is_cow_tensor  # type: ignore[attr-defined]
_digests: weakref.WeakKeyDictionary[UntypedStorage, int] = weakref.WeakKeyDictionary()
_lock = new_lock()
_markings = 0  # one watch may put back a mark that another has yet to miss


class Watch:
    """Follows the contents of tensors that keep their places in memory."""

    def __init__(self, tensors: Sequence[Tensor]) -> None:
        self._seen, self._markings = _read(tensors)

    def has_changed(self, tensors: Sequence[Tensor]) -> bool:
        """Return whether they differ from when they were last seen."""
        if all(map(_is_marked, tensors)) and self._markings == _markings:
            return False
        before = self._seen
        self._seen, self._markings = _read(tensors)
        return self._seen != before


def _read(tensors: Sequence[Tensor]) -> tuple[list[int], int]:
    with _lock:
        return [_digest(tensor) for tensor in tensors], _markings


def _digest(tensor: Tensor) -> int:
    global _markings
    storage = tensor.untyped_storage()
    if not (_is_marked(tensor) and storage in _digests):
        contents = (ctypes.c_char * storage.nbytes()).from_address(storage.data_ptr())
        _digests[storage] = xxhash.xxh3_128_intdigest(memoryview(contents))
        with contextlib.suppress(RuntimeError):  # the memory is not PyTorch's own
            torch._lazy_clone(tensor.detach())
            _markings += 1
    return _digests[storage]
