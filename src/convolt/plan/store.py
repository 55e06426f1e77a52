"""What is derived from weights, such as their packed forms, named and shared by all plans."""

from __future__ import annotations

import hashlib
from collections import deque
from collections.abc import Callable, Hashable, Iterator
from typing import Any

from convolt.kernels.products.packing import UnfitWeightsError
from convolt.runtime import Setup, Tensor

Derivation = tuple[Callable[..., Any], tuple[Hashable, ...]]
"""A function `(setup, *arguments)` that describes tensors, and its arguments."""


class WeightStore:
    """Describing an entry is quick. Its contents are made later, by `pack`."""

    def __init__(self, setup: Setup) -> None:
        self.setup = setup
        self.entries: dict[Derivation, Any] = {}
        """None stands for what was found unfit."""
        self._unpacked: deque[Derivation] = deque()

    def add(self, derivation: Derivation, *, is_shared: bool) -> None:
        """Describe an entry. One that plans share is named after all that it is derived from."""
        function, arguments = derivation
        self.entries[derivation] = entry = function(self.setup, *arguments)
        self._unpacked.append(derivation)
        if is_shared:
            digest = hashlib.sha256(repr((self.setup, arguments)).encode()).hexdigest()[:32]
            for number, tensor in enumerate(tensors_in(entry)):
                tensor.buffer.name = tensor.buffer.name or f"{function.__name__}:{digest}:{number}"

    def pack(self) -> bool:
        """Make the new entries' constants, and return whether all were fit for their forms."""
        are_fit = True
        while self._unpacked:
            try:
                for tensor in tensors_in(self.entries[self._unpacked[0]]):
                    if tensor.is_constant:
                        tensor.buffer.contents()
            except UnfitWeightsError:
                self.entries[self._unpacked[0]], are_fit = None, False
            self._unpacked.popleft()  # only now, so that Ctrl-C loses nothing
        return are_fit


def tensors_in(nested: object) -> Iterator[Tensor]:
    if isinstance(nested, Tensor):
        yield nested
    elif isinstance(nested, tuple):
        for item in nested:
            yield from tensors_in(item)
