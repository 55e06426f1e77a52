"""LSTM, GRU and RNN."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from convolt.geometry.recurrent import named_shapes, recurrence, sequence_lengths
from convolt.kernels.epilogue.mapped import Formula
from convolt.kernels.products.packing import pack_panels
from convolt.kernels.products.tile import Panels
from convolt.kernels.recurrent import Cell, Rule, recurrent
from convolt.lower.operators.matmul import multiply
from convolt.lower.registry import Constant, lowering
from convolt.plan.builder import PlanBuilder
from convolt.plan.values import Planned, Static
from convolt.runtime import Setup, Shape, Tensor


class _Weights(NamedTuple):
    states: Tensor
    bias: Tensor
    reset_bias: Tensor


def _register(op_type: str, plain: Cell) -> None:
    @lowering(op_type, condition=lambda _: True, forwards_to=recurrence)
    def lower(
        b: PlanBuilder,
        x: Planned,
        input_weights: Constant,
        state_weights: Constant,
        bias: Constant | None = None,
        lengths: Static | None = None,
        initial_hidden: Planned | None = None,
        initial_memory: Planned | None = None,
        peepholes: Planned | None = None,
        **attributes: Any,
    ) -> list[Planned]:
        rule, initial = recurrence(op_type, **attributes), (initial_hidden, initial_memory)
        shapes = named_shapes(x, input_weights, state_weights, bias, lengths, *initial, peepholes)
        steps, batch, hidden = rule.sizes(shapes)
        cell: Cell = "gru_linear_before_reset" if plain == "gru" and rule.is_variant else plain
        directions, gates, features = rule.directions, rule.gates, x.shape[2]
        swap = (1, 0, 2) if rule.layout else (0, 1, 2)
        sequences, counts = b.tensor(x).permute(swap), sequence_lengths(lengths, steps, batch)
        panels = Panels.derive(b.setup, hidden)
        weights = b.packed(_prepare, cell, panels, state_weights, bias)

        drive = Tensor.empty((steps, batch, directions * gates * hidden))
        matrix = b.reshape(input_weights, (drive.shape[2], features)).permute((1, 0))
        multiply(b, sequences, matrix, Formula().then("Add", weights.bias).over(drive))
        states = []
        for given in initial[: 2 if cell == "lstm" else 1]:
            shape = (directions, batch, hidden)
            start = b.scalar(0) if given is None else b.tensor(given).permute(swap)
            states.append(_initial_state(b, start, shape, counts))
        out = Tensor.empty((steps, directions, batch, hidden))
        if lengths is not None:
            b.copy(b.scalar(0), out)  # steps past a sequence's end stay zero
        call = recurrent(
            b.setup,
            Rule(cell, rule.activations, rule.clip, cell == "lstm" and rule.is_variant),
            panels,
            drive=b.reshape(drive, (steps, batch, directions, gates, hidden)),
            weights=weights.states,
            reset_bias=weights.reset_bias,
            peepholes=[]
            if peepholes is None
            else _by_gate(b.floats(peepholes, adjacent=1), hidden),
            lengths=b.tensor(counts),
            states=states,
            out=out,
            first_reversed=rule.first_reversed,
        )
        b.emit(
            plain,
            [drive, state_weights],
            Formula().over(out),
            call,
            flops=2 * out.size * gates * hidden,
        )
        return [
            out.move_axis(2, 0) if rule.layout else out,
            *(state.permute(swap) for state in states),
        ]


_register("LSTM", "lstm")
_register("GRU", "gru")
_register("RNN", "rnn")


def _initial_state(b: PlanBuilder, start: Tensor, shape: Shape, lengths: Static) -> Tensor:
    """Return a copy to update. As in ONNX Runtime, a sequence of no steps ends in zeros."""
    if lengths.all():
        return b.copy(start, Tensor.empty(shape))
    cleared = Formula().then("Replace", b.tensor(lengths[:, None] == 0), b.scalar(0))
    return b.map([start], cleared.over(Tensor.empty(shape)))


def _by_gate(peepholes: Tensor, hidden: int) -> list[Tensor]:
    return [peepholes.slice(1, gate * hidden, hidden) for gate in range(3)]


def _prepare(
    setup: Setup, cell: Cell, panels: Panels, states: Tensor, bias: Tensor | None
) -> _Weights:
    directions, rows, hidden = states.shape
    gates = rows // hidden
    biases = np.zeros((directions, 2, gates, hidden), np.float32)
    if bias is not None:
        biases[...] = bias.contents().reshape(biases.shape)
    reset_bias = biases[:, 1, -1].copy()
    if cell.startswith("gru"):
        biases[:, 1, -1] = 0
    by_gate = states.view((directions * gates, hidden, hidden), (hidden**2, 1, hidden))
    return _Weights(
        pack_panels(setup, panels, [by_gate]),
        Tensor.wrap(biases.sum(axis=1).ravel()),
        Tensor.wrap(reset_bias),
    )
