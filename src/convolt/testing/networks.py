"""A strategy for whole random networks, made of the blocks that vision models use.

All operators are continuous, so that rounding cannot flip a result.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np
from hypothesis import strategies as st

from convolt.geometry import Window, place_transposed, place_windows
from convolt.graph.program import Program, floats, ints

_T = TypeVar("_T")
_CHANNELS = (8, 16, 3, 1, 6, 24, 34, 64, 72)
_ACTIVATIONS = ("Relu", "Sigmoid", "Tanh", "HardSwish", "LeakyRelu", "Erf", "Softplus", "Abs")
_LARGEST_SIDE, _MOST_CHANNELS = 48, 160


class _Image(NamedTuple):
    name: str
    channels: int
    sides: tuple[int, ...]


@st.composite
def networks(draw: st.DrawFn, most_blocks: int = 8) -> Program:
    """Draw a network with branches, several outputs, and fixed or dynamic input sizes."""
    grower = _Grower(draw, Program(seed=draw(st.integers(0, 2**16))))
    blocks: list[Callable[[_Image], _Image]] = [
        *[grower.conv] * 4,
        *[grower.activation] * 2,
        *(
            grower.batch_norm,
            grower.affine,
            grower.residual,
            grower.gate,
            grower.concat,
            grower.split,
        ),
        *(
            grower.shuffle,
            grower.pool,
            grower.resize,
            grower.pad,
            grower.conv_transpose,
            grower.mix,
        ),
    ]
    images = grower.images
    for _ in range(draw(st.integers(1, most_blocks))):
        images.append(grower.pick(blocks)(images[-grower.pick([1, 1, 1, min(2, len(images))])]))
    extra = draw(st.lists(st.sampled_from(images[1:]), max_size=2))
    grower.program.outputs = list(dict.fromkeys(image.name for image in (images[-1], *extra)))
    return grower.program


class _Grower:
    """Adds one block at a time to a program."""

    def __init__(self, draw: st.DrawFn, program: Program) -> None:
        self.draw, self.program, self.op = draw, program, program.op
        channels, sides = self.pick(_CHANNELS), self.pair(1, 24)
        dynamic = self.pick([(), (0,), (0, 2, 3)])
        self.images = [
            _Image(
                program.input(self.pick([1, 2]), channels, *sides, dynamic=dynamic), channels, sides
            )
        ]

    def pick(self, choices: Sequence[_T]) -> _T:
        return self.draw(st.sampled_from(choices))

    def pair(self, low: int, high: int) -> tuple[int, ...]:
        return tuple(self.draw(st.integers(low, high)) for _ in range(2))

    def divisor(self, number: int) -> int:
        return self.pick([d for d in range(1, number + 1) if number % d == 0])

    def conv(self, x: _Image) -> _Image:
        groups = self.pick([1, 1, x.channels, self.divisor(x.channels)])
        channels = self.pick(_CHANNELS) if groups == 1 else x.channels
        window = Window(
            self.pick([(1, 1), (3, 3), (3, 3), (5, 5), (1, 3), (7, 7), (4, 4)]),
            self.pick([(1, 1), (1, 1), (2, 2)]),
            self.pick([(1, 1), (1, 1), (1, 1), (2, 2), (7, 9)]),
        )
        pads = [span // 2 for span in window.spans] * 2
        filters = self.program.weight(channels, x.channels // groups, *window.kernel)
        bias = [self.program.random(channels)] * self.pick([1, 0])
        name = self.op(
            "Conv",
            x.name,
            filters,
            *bias,
            group=groups,
            pads=pads,
            strides=window.strides,
            dilations=window.dilations,
        )
        return _Image(name, channels, place_windows(x.sides, window, pads).output)

    def conv_transpose(self, x: _Image) -> _Image:
        window = Window.checked(
            self.pair(1, 4), [2 if side < _LARGEST_SIDE // 2 else 1 for side in x.sides]
        )
        channels = self.pick(_CHANNELS)
        filters = self.program.weight(channels, x.channels, *window.kernel).swapaxes(0, 1)
        name = self.op(
            "ConvTranspose", x.name, filters, self.program.random(channels), strides=window.strides
        )
        return _Image(name, channels, place_transposed(x.sides, window).output)

    def activation(self, x: _Image) -> _Image:
        return x._replace(name=self.op(self.pick(_ACTIVATIONS), x.name))

    def batch_norm(self, x: _Image) -> _Image:
        gain, offset, mean, spread = self.program.random(4, x.channels)
        return x._replace(
            name=self.op("BatchNormalization", x.name, gain, offset, mean, 0.5 + abs(spread))
        )

    def affine(self, x: _Image) -> _Image:
        operand = self.program.random(
            *self.pick([(), (x.channels, 1, 1), x.sides[1:], (x.channels, *x.sides)])
        )
        return x._replace(name=self.op(self.pick(["Add", "Mul", "Sub", "Max"]), x.name, operand))

    def residual(self, x: _Image) -> _Image:
        other = self.pick([image for image in self.images if image[1:] == x[1:]])
        return x._replace(name=self.op(self.pick(["Add", "Mul"]), x.name, other.name))

    def gate(self, x: _Image) -> _Image:
        means = self.op("GlobalAveragePool", x.name)
        shares = self.op(
            "HardSigmoid", self.op("Conv", means, self.program.weight(x.channels, x.channels, 1, 1))
        )
        return x._replace(name=self.op("Mul", x.name, shares))

    def concat(self, x: _Image) -> _Image:
        other = self.pick([image for image in self.images if image.sides == x.sides])
        parts = [other, x] if other.channels + x.channels <= _MOST_CHANNELS else [x]
        name = self.op("Concat", *(part.name for part in parts), axis=1)
        return _Image(name, sum(part.channels for part in parts), x.sides)

    def split(self, x: _Image) -> _Image:
        start = self.draw(st.integers(0, x.channels - 1))
        stop = self.draw(st.integers(start + 1, x.channels))
        return _Image(
            self.op("Slice", x.name, ints(start), ints(stop), ints(1)), stop - start, x.sides
        )

    def shuffle(self, x: _Image) -> _Image:
        groups, shape = self.divisor(x.channels), self.op("Shape", x.name)
        sizes = self.op(
            "Concat",
            ints(0, groups, x.channels // groups),
            self.op("Slice", shape, ints(2), ints(4)),
            axis=0,
        )
        swapped = self.op("Transpose", self.op("Reshape", x.name, sizes), perm=(0, 2, 1, 3, 4))
        return x._replace(name=self.op("Reshape", swapped, shape))

    def pool(self, x: _Image) -> _Image:
        window = Window.checked(
            [min(size, side) for size, side in zip(self.pair(1, 3), x.sides, strict=True)],
            self.pair(1, 2),
        )
        pads, ceil_mode = (
            [self.pick([0, size // 2]) for size in window.kernel * 2],
            self.pick([0, 1]),
        )
        kind = self.pick(["MaxPool", "AveragePool"])
        name = self.op(
            kind,
            x.name,
            kernel_shape=window.kernel,
            strides=window.strides,
            pads=pads,
            ceil_mode=ceil_mode,
        )
        return x._replace(
            name=name, sides=place_windows(x.sides, window, pads, ceil_mode=bool(ceil_mode)).output
        )

    def resize(self, x: _Image) -> _Image:
        scale = self.pick(
            [2, 1.5] if max(x.sides) < _LARGEST_SIDE // 2 else [0.5 if min(x.sides) > 1 else 1]
        )
        options: dict[str, Any] = {
            "mode": self.pick(["nearest", "linear"]),
            "coordinate_transformation_mode": self.pick(["asymmetric", "half_pixel"]),
            "nearest_mode": self.pick(["floor", "round_prefer_floor"]),
        }
        name = self.op("Resize", x.name, "", floats(1, 1, scale, scale), **options)
        return x._replace(name=name, sides=tuple(math.floor(side * scale) for side in x.sides))

    def pad(self, x: _Image) -> _Image:
        before, after = self.pair(0, 2), self.pair(0, 2)
        name = self.op(
            "Pad", x.name, ints(0, 0, *before, 0, 0, *after), mode=self.pick(["constant", "edge"])
        )
        return x._replace(name=name, sides=tuple(np.sum([x.sides, before, after], axis=0).tolist()))

    def mix(self, x: _Image) -> _Image:
        """Work on the channels as transformers and ConvNeXt do."""
        channels = self.pick(_CHANNELS)
        rows = self.op("Transpose", x.name, perm=(0, 2, 3, 1))
        rows = self.op("MatMul", rows, self.program.weight(channels, x.channels).T)
        rows = self.op(self.pick(["Identity", "Softmax"]), rows)
        return _Image(self.op("Transpose", rows, perm=(0, 3, 1, 2)), channels, x.sides)
