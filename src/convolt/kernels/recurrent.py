"""The time loop of LSTM, GRU and plain RNN layers. The inputs' products are computed beforehand.

A task takes a few sequences in one direction through all their steps.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal

from convolt.codegen import Array, Int, Mask, Pointer, Target, Vec, ceil_div
from convolt.codegen.elementary import sigmoid, tanh
from convolt.kernels.tile import Panels, Tile, tile_cycles, tile_rows
from convolt.runtime import Call, Kernel, KernelBuilder, Tensor, Work

Cell = Literal["lstm", "gru", "gru_linear_before_reset", "rnn"]


def recurrent(
    target: Target,
    cell: Cell,
    panels: Panels,
    *,
    drive: Tensor,
    weights: Tensor,
    reset_bias: Tensor,
    lengths: Tensor,
    states: Sequence[Tensor],
    out: Tensor,
    first_reversed: int,
) -> Call:
    """Run a layer, updating the states in place. Directions from first_reversed on run backwards.

    | argument | shape |
    | --- | --- |
    | drive: inputs times their weights, plus biases | [time, batch, directions, gates, hidden] |
    | weights | `pack_panels` of [directions * gates, hidden, hidden] |
    | reset_bias: the bias that a GRU's reset gate scales | [directions, hidden] |
    | states: hidden, and for an LSTM the cell | [directions, batch, hidden] |
    | out | [time, directions, batch, hidden] |
    """
    steps, batch, directions, gates, hidden = drive.shape
    rows = tile_rows(target, panels, batch, most=6)
    tasks = directions * ceil_div(batch, rows)
    cycles = tasks * steps * gates * panels.count(hidden) * hidden * tile_cycles(rows, panels)
    scratch = 4 * (gates + 1) * rows * panels.count(hidden) * panels.width
    return _recurrent.call(
        target,
        Work(tasks, cycles, scratch),
        cell,
        panels,
        rows,
        gates,
        drive=drive,
        weights=weights,
        reset_bias=reset_bias,
        lengths=lengths,
        states=tuple(states),
        out=out,
        first_reversed=first_reversed,
    )


@Kernel
def _recurrent(
    k: KernelBuilder,
    cell: Cell,
    panels: Panels,
    rows: int,
    gates: int,
    /,
    *,
    drive: Array,
    weights: Array,
    reset_bias: Array,
    lengths: Array,
    states: Sequence[Array],
    out: Array,
    first_reversed: Int,
) -> None:
    steps, batch, directions, _, hidden = drive.shape
    pitch = weights.shape[1] * panels.width

    def sums(gate: Int | int, row: Int | int) -> Pointer:
        return k.scratch + (gate * rows + row) * pitch

    def project(direction: Int, first: int, stop: int, inputs: Sequence[Pointer]) -> None:
        """Multiply each row's input by the weights of some gates."""
        for gate in k.range(first, stop):
            for panel in k.range(weights.shape[1]):
                filters = weights.at(direction * gates + gate, panel)
                tile = Tile(k, rows, panels, [None] * panels.vectors)
                tile.accumulate(inputs, filters, hidden, panels.width)
                tile.spill(sums(gate, 0) + panel * panels.width, pitch)

    def each_vector(direction: Int, first: Int, step: Int, update: Callable[[_Unit], None]) -> None:
        for row in k.range((batch - first).at_most(rows)):
            length = lengths.at(first + row).read()
            with k.when(step < length):
                time = (direction < first_reversed).select(step, length - 1 - step)
                for offset, mask in k.vectors(hidden, ragged=panels.is_ragged):
                    update(
                        _Unit(
                            drives=[
                                drive.at(time, first + row, direction, g) + offset
                                for g in range(gates)
                            ],
                            sums=[sums(gate, row) + offset for gate in range(gates + 1)],
                            states=[state.at(direction, first + row) + offset for state in states],
                            reset_bias=reset_bias.at(direction) + offset,
                            out=out.at(time, direction, first + row) + offset,
                            mask=mask,
                        )
                    )

    for direction, block in k.tasks(directions, ceil_div(batch, rows)):
        first = block * rows
        previous = [
            states[0].at(direction, (first + row).at_most(batch - 1)) for row in range(rows)
        ]
        for step in k.range(steps):
            project(direction, 0, gates - (cell == "gru"), previous)
            if cell == "gru":
                each_vector(direction, first, step, _Unit.reset)
                project(direction, gates - 1, gates, [sums(gates, row) for row in range(rows)])
            each_vector(direction, first, step, getattr(_Unit, cell))


@dataclass(frozen=True)
class _Unit:
    """One vector of hidden units of one sequence at one step. Gates are in ONNX's order."""

    drives: Sequence[Pointer]
    sums: Sequence[Pointer]
    """The state's product for each gate, and then a spare row."""
    states: Sequence[Pointer]
    reset_bias: Pointer
    out: Pointer
    mask: Mask | None

    def rnn(self) -> None:
        self._emit(tanh(self._gate(0)))

    def lstm(self) -> None:
        admit, show, keep = (sigmoid(self._gate(number)) for number in range(3))
        memory = keep.fma(self.states[1].load(self.mask), admit * tanh(self._gate(3)))
        self.states[1].store(memory, self.mask)
        self._emit(show * tanh(memory))

    def reset(self) -> None:
        self.sums[-1].store(sigmoid(self._gate(1)) * self.states[0].load(self.mask))

    def gru(self) -> None:
        self._blend(self._gate(2) + self.reset_bias.load(self.mask))

    def gru_linear_before_reset(self) -> None:
        recalled = self.sums[2].load() + self.reset_bias.load(self.mask)
        self._blend(sigmoid(self._gate(1)).fma(recalled, self.drives[2].load(self.mask)))

    def _blend(self, candidate: Vec) -> None:
        keep = sigmoid(self._gate(0))
        self._emit(keep.fma(self.states[0].load(self.mask), (1 - keep) * tanh(candidate)))

    def _gate(self, number: int) -> Vec:
        return self.drives[number].load(self.mask) + self.sums[number].load()

    def _emit(self, hidden: Vec) -> None:
        self.states[0].store(hidden, self.mask)
        self.out.store(hidden, self.mask)
