"""How the groups of a convolution share a vector, when each has few inputs."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from convolt.codegen import Builder, Int, Mask, Vec
from convolt.kernels.products.tile import Panels


class Span(NamedTuple):
    """The channels that one vector covers, inside a kernel."""

    output: Int
    output_mask: Mask | None
    input: Int
    input_mask: Mask | None


class Groups(NamedTuple):
    """A vector holds the outputs of as many whole groups as fit, and its other lanes are idle.

    Or else each group's outputs are several whole vectors.
    """

    inputs: int = 1
    outputs: int = 1

    def per_vector(self, lanes: int) -> int:
        """Return how many groups a vector serves, which is 0 if they do not suit it."""
        is_spread = self.outputs % lanes == 0 and self.inputs <= lanes
        return 1 if is_spread else lanes // max(self)

    def width(self, lanes: int) -> int:
        """Return the outputs in one vector."""
        return min(lanes, self.per_vector(lanes) * self.outputs)

    def panels(self, lanes: int) -> Panels:
        """Return the layout of the weights: a panel for each vector."""
        return Panels.single(self.width(lanes))

    def spans(self, k: Builder, channels: Int, *, is_ragged: bool) -> Iterator[Span]:
        """Loop over some output channels. Unless ragged, they are whole vectors."""
        count, width = self.per_vector(k.lanes), self.width(k.lanes)
        if width == k.lanes:
            for channel, mask in k.vectors(channels, ragged=is_ragged):
                if self.inputs == self.outputs:
                    yield Span(channel, mask, channel, mask)
                else:
                    groups = count if mask is None else (channels - channel) // self.outputs
                    start = channel // self.outputs * self.inputs
                    yield Span(channel, mask, start, k.lanes_below(groups * self.inputs))
            return
        total = channels // self.outputs
        for group in k.range(0, total, count):
            groups = (total - group).at_most(count)
            masks = [k.lanes_below(groups * size) for size in self]
            yield Span(group * self.outputs, masks[1], group * self.inputs, masks[0])

    def members(self, vector: Vec) -> list[Vec]:
        """Return, for each input of a group, a vector that has it in all its outputs' lanes."""
        if self == (1, 1):
            return [vector]
        lanes = vector.emitter.lanes
        last = self.per_vector(lanes) - 1
        starts = [min(last, lane // self.outputs) * self.inputs for lane in range(lanes)]
        return [vector.shuffle([start + i for start in starts]) for i in range(self.inputs)]
