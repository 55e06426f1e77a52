"""The time loop of LSTM, GRU and plain RNN layers. The inputs' products are computed beforehand.

A task takes a few sequences in one direction through all their steps.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

from convolt.codegen import Array, Int, Mask, Pointer, Vec, ceil_div
from convolt.geometry.recurrent import Activation
from convolt.kernels.epilogue.functions import FUNCTIONS
from convolt.kernels.products.tile import Panels, Tile, tile_cycles, tile_rows
from convolt.runtime import Call, Kernel, KernelBuilder, Setup, Tensor, Work

Cell = Literal["lstm", "gru", "gru_linear_before_reset", "rnn"]


class Rule(NamedTuple):
    """How a step turns its sums into the next state."""

    cell: Cell
    activations: tuple[tuple[Activation, ...], ...]
    """For each direction: of the gates, of the candidate, and of an LSTM's memory."""
    clip: float | None = None
    """The bound on what enters the gates and the candidate."""
    is_coupled: bool = False
    """Whether an LSTM forgets as much as it admits."""


def recurrent(
    setup: Setup,
    rule: Rule,
    panels: Panels,
    *,
    drive: Tensor,
    weights: Tensor,
    reset_bias: Tensor,
    peepholes: Sequence[Tensor],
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
    | peepholes: none, or those of an LSTM's three gates | [directions, hidden] |
    | states: hidden, and for an LSTM the cell | [directions, batch, hidden] |
    | out | [time, directions, batch, hidden] |
    """
    steps, batch, directions, gates, hidden = drive.shape
    rows = tile_rows(setup, panels, batch, most=6)
    tasks = directions * ceil_div(batch, rows)
    cycles = tasks * steps * gates * panels.count(hidden) * hidden * tile_cycles(rows, panels)
    scratch = setup.itemsize * (gates + 1) * rows * panels.count(hidden) * panels.width
    return _recurrent.call(
        setup,
        Work(tasks, cycles, scratch),
        rule,
        panels,
        rows,
        gates,
        drive=drive,
        weights=weights,
        reset_bias=reset_bias,
        peepholes=tuple(peepholes),
        lengths=lengths,
        states=tuple(states),
        out=out,
        first_reversed=first_reversed,
    )


@Kernel
def _recurrent(
    k: KernelBuilder,
    rule: Rule,
    panels: Panels,
    rows: int,
    gates: int,
    /,
    *,
    drive: Array,
    weights: Array,
    reset_bias: Array,
    peepholes: Sequence[Array],
    lengths: Array,
    states: Sequence[Array],
    out: Array,
    first_reversed: Int,
) -> None:
    steps, batch, directions, _, hidden = drive.shape
    cell, pitch = rule.cell, weights.shape[1] * panels.width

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

    def activations_of(direction: Int) -> Iterator[Sequence[Activation]]:
        """Emit the body once for each distinct set."""
        if len(set(rule.activations)) == 1:
            yield rule.activations[0]
            return
        for is_second in k.either(direction > 0):
            yield rule.activations[is_second]

    def each_vector(direction: Int, first: Int, step: Int, update: Callable[[_Unit], None]) -> None:
        for row in k.range((batch - first).at_most(rows)):
            sequence = first + row
            length = lengths.at(sequence).read()
            with k.when(step < length):
                time = (direction < first_reversed).select(step, length - 1 - step)
                for activations in activations_of(direction):
                    for offset, mask in k.vectors(hidden, ragged=panels.is_ragged):
                        unit = _Unit(
                            rule,
                            activations,
                            drives=[
                                drive.at(time, sequence, direction, gate) + offset
                                for gate in range(gates)
                            ],
                            sums=[sums(gate, row) + offset for gate in range(gates + 1)],
                            states=[state.at(direction, sequence) + offset for state in states],
                            reset_bias=reset_bias.at(direction) + offset,
                            peepholes=[peephole.at(direction) + offset for peephole in peepholes],
                            out=out.at(time, direction, sequence) + offset,
                            mask=mask,
                        )
                        update(unit)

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

    rule: Rule
    activations: Sequence[Activation]
    drives: Sequence[Pointer]
    sums: Sequence[Pointer]
    """The state's product for each gate, and then a spare row."""
    states: Sequence[Pointer]
    reset_bias: Pointer
    peepholes: Sequence[Pointer]
    out: Pointer
    mask: Mask | None

    def rnn(self) -> None:
        self._emit(self._gate(0))

    def lstm(self) -> None:
        before = self.states[1].load(self.mask)
        admit = self._gate(0, before)
        keep = 1 - admit if self.rule.is_coupled else self._gate(2, before)
        memory = keep.fma(before, admit * self._candidate(self._input(3)))
        self.states[1].store(memory, self.mask)
        # As in ONNX Runtime, the memory is not clipped.
        self._emit(self._gate(1, memory) * self._activated(2, memory))

    def reset(self) -> None:
        self.sums[-1].store(self._gate(1) * self.states[0].load(self.mask))

    def gru(self) -> None:
        self._blend(self._input(2) + self.reset_bias.load(self.mask))

    def gru_linear_before_reset(self) -> None:
        recalled = self.sums[2].load() + self.reset_bias.load(self.mask)
        self._blend(self._gate(1).fma(recalled, self.drives[2].load(self.mask)))

    def _blend(self, total: Vec) -> None:
        keep = self._gate(0)
        self._emit(keep.fma(self.states[0].load(self.mask), (1 - keep) * self._candidate(total)))

    def _input(self, number: int) -> Vec:
        return self.drives[number].load(self.mask) + self.sums[number].load()

    def _gate(self, number: int, memory: Vec | None = None) -> Vec:
        total = self._input(number)
        if self.peepholes and memory is not None:
            total = memory.fma(self.peepholes[number].load(self.mask), total)
        return self._activated(0, self._clipped(total))

    def _candidate(self, total: Vec) -> Vec:
        return self._activated(1, self._clipped(total))

    def _activated(self, which: int, x: Vec) -> Vec:
        function, attributes = self.activations[which]
        return FUNCTIONS[function].emit(x, **dict(attributes))

    def _clipped(self, total: Vec) -> Vec:
        limit = self.rule.clip
        return total if limit is None else total.at_least(-limit).at_most(limit)

    def _emit(self, hidden: Vec) -> None:
        self.states[0].store(hidden, self.mask)
        self.out.store(hidden, self.mask)
