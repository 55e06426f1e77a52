"""What an operator's definition says about one case, for every engine to run."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from convolt.runtime import Shape


@dataclass(frozen=True)
class Problem:
    """Shapes are channels-first. Each engine stores images as `channels_last` says."""

    inputs: Sequence[Shape]
    output: Shape
    channels_last: bool
    flops: int
    convolt: Callable[..., Any]
    """Takes the input arrays, and `threads` and `schedule` as keywords."""
    gradients: Sequence[Callable[..., Any]]
    """One for each input. Each takes the result's gradient and then the same."""
    torch: Callable[..., Any] | None = None
    """Takes `torch.nn.functional` and the tensors."""
    gpu: Callable[..., Any] | None = None
    """Takes `convolt.gpu` and the tensor."""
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

    def counts(self, itemsize: int, *, backward: bool) -> tuple[int, int]:
        """Return the FLOPs and compulsory bytes of the forward pass, or of it and the backward."""
        elements = sum(map(math.prod, self.inputs)) + math.prod(self.output)
        if not backward:
            return self.flops, itemsize * elements
        # With two inputs, each one's gradient reads the other.
        again = sum(map(math.prod, self.inputs)) if len(self.inputs) > 1 else 0
        return self.flops * (1 + len(self.inputs)), itemsize * (2 * elements + again)
