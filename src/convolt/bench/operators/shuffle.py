"""Channel shuffle."""

from __future__ import annotations

from typing import Any

import numpy as np

from convolt import ops
from convolt.bench.problem import Problem
from convolt.runtime import Shape


def channel_shuffle(
    *, x: Shape, channels_last: bool, groups: int, data_format: str = ""
) -> Problem:
    options: dict[str, Any] = {"groups": groups, "channels_last": channels_last}

    def in_onnx(program: Any, image: str) -> Any:
        split = program.op("Reshape", image, np.array([x[0], groups, x[1] // groups, -1], np.int64))
        swapped = program.op("Transpose", split, perm=(0, 2, 1, 3))
        return program.op("Reshape", swapped, np.array(x, np.int64))

    return Problem(
        inputs=[x],
        output=x,
        channels_last=channels_last,
        convolt=lambda image, **how: ops.channel_shuffle(image, **options, **how),
        gradients=[lambda dy, image, **how: ops.channel_shuffle_grad(dy, **options, **how)],
        functional=lambda f, image: f.channel_shuffle(image, groups),
        paddle=lambda f, image: f.channel_shuffle(image, groups, data_format or "NCHW"),
        onnx=in_onnx,
    )
