"""What an operator's definition says about one case, for every engine to run."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from convolt.runtime import Shape


@dataclass(frozen=True)
class Problem:
    """Shapes are channels-first. Each engine stores images as `channels_last` says."""

    inputs: Sequence[Shape]
    output: Shape
    channels_last: bool
    convolt: Callable[..., Any]
    """Takes the input arrays, and `threads` and `schedule` as keywords."""
    gradients: Sequence[Callable[..., Any]]
    """One for each input. Each takes the result's gradient and then the same."""
    flops: int = 0
    functional: Callable[..., Any] | None = None
    """Takes `torch.nn.functional` or `convolt.gpu`, and the tensors."""
    offered_by: Sequence[str] = ("torch", "gpu")
    """Which of those two have the operator."""
    paddle: Callable[..., Any] | None = None
    """Takes `paddle.nn.functional` and the tensors, in the case's own format."""
    opencv: Callable[..., Any] | None = None
    """Takes `cv2`, one image of [height, width] or [height, width, channels], and the result."""
    onnx: Callable[..., Any] | None = None
    """Takes a `Program` and the inputs' names, and adds the nodes."""
    fixing_weights: Callable[..., Callable[..., Any]] | None = None
    """Takes the weights, and returns convolt's operator with them prepared, as in inference."""
    nominal: dict[str, int] = field(default_factory=dict)
    """Other people's counts of the work."""

    def call_of(self, library: str) -> Callable[..., Any] | None:
        """Return `functional`, if the library offers it."""
        return self.functional if library in self.offered_by else None

    def stored(self, shape: Shape) -> Shape:
        """Return an image's shape in the case's own layout."""
        return (shape[0], *shape[2:], shape[1]) if self.channels_last else shape

    def counts(self, itemsize: int, *, backward: bool) -> tuple[int, int]:
        """Return the FLOPs and compulsory bytes of the forward pass, or of it and the backward."""
        elements = sum(map(math.prod, self.inputs)) + math.prod(self.output)
        if not backward:
            return self.flops, itemsize * elements
        # With two inputs, each one's gradient reads the other.
        again = sum(map(math.prod, self.inputs)) if len(self.inputs) > 1 else 0
        return self.flops * (1 + len(self.inputs)), itemsize * (2 * elements + again)


def as_first(image: Any, channels_last: bool) -> Any:
    return np.moveaxis(image, -1, 1) if channels_last else image


def as_given(image: Any, channels_last: bool) -> Any:
    return np.moveaxis(image, 1, -1) if channels_last else image
