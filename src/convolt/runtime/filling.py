"""Tensors that calls will fill when they are first needed, such as packed weights."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from numpy.typing import NDArray

from convolt.runtime.blueprint import Blueprint
from convolt.runtime.executable import Executable, Workspace
from convolt.runtime.kernel import Call
from convolt.runtime.tensor import Tensor, aligned_empty


@dataclass(frozen=True)
class Filling:
    """A buffer's recipe. That of a constant runs once. Any other becomes a step of its plan."""

    tensor: Tensor
    calls: Sequence[Call]

    def __call__(self) -> NDArray[Any]:
        array = aligned_empty(self.tensor.shape, self.tensor.dtype)
        Executable(Blueprint.of(self.calls, [self.tensor.buffer], 1)).run(Workspace(), [array])
        return array


def filled_by(tensor: Tensor, *calls: Call) -> Tensor:
    """Give a new, contiguous tensor its calls. It is a constant if all that they read are."""
    own = tensor.buffer
    own.is_constant = all([b.is_constant or b is own for call in calls for _, b in call.buffers])
    own.recipe = Filling(tensor, calls)
    return tensor
