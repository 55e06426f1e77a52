"""Notice when tensors change, without reading them on each call.

A tensor's version misses writes through `.data`, and batch normalisation's to its statistics. So
its storage is marked copy-on-write instead. PyTorch clears that mark whenever it hands out a
pointer for writing, and since no copy exists, nothing is copied. A storage without the mark is
read again. That is every time for borrowed or shared memory, which cannot be marked, and for as
long as anything else holds the storage, since that may be an array which has its pointer already.
"""

from __future__ import annotations

import contextlib
import ctypes
import weakref
from collections import defaultdict
from collections.abc import Collection, Sequence

import torch
import xxhash
from torch import Tensor, UntypedStorage

from convolt.locks import new_lock

_is_marked = torch._C._is_cow_tensor  # type: ignore[attr-defined]
_use_count = Tensor._use_count  # type: ignore[attr-defined]
_digests: weakref.WeakKeyDictionary[UntypedStorage, int] = weakref.WeakKeyDictionary()
"""Those of the storages that were marked here."""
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
    owners: defaultdict[UntypedStorage, dict[int, Tensor]] = defaultdict(dict)
    for tensor in tensors:
        owners[tensor.untyped_storage()][id(tensor)] = tensor
    with _lock:
        return [_digest(storage, known.values()) for storage, known in owners.items()], _markings


def _digest(storage: UntypedStorage, owners: Collection[Tensor]) -> int:
    global _markings
    tensor, *_ = owners
    if _is_marked(tensor) and storage in _digests:
        return _digests[storage]
    _digests.pop(storage, None)
    contents = (ctypes.c_char * storage.nbytes()).from_address(storage.data_ptr())
    is_private = _has_only(storage, owners)  # asked first, in case a view is written and dropped
    digest = xxhash.xxh3_128_intdigest(memoryview(contents))
    if is_private:
        with contextlib.suppress(RuntimeError):  # the memory is not PyTorch's own
            torch._lazy_clone(tensor.detach())
            _digests[storage] = digest
            _markings += 1
    return digest


def _has_only(storage: UntypedStorage, owners: Collection[Tensor]) -> bool:
    """A NumPy or DLPack array holds one of these tensors, or another on the same storage."""
    holders = torch._C._storage_Use_Count(storage._cdata) - 1  # less its Python object
    return holders == len(owners) and all(_use_count(tensor) == 1 for tensor in owners)
