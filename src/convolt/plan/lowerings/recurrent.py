"""LSTM, GRU and RNN with their default activations."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from convolt.codegen import Target
from convolt.errors import ShapeError
from convolt.graph.nodes import attributes
from convolt.kernels.mapped import Formula
from convolt.kernels.packing import pack_panels
from convolt.kernels.recurrent import Cell, recurrent
from convolt.kernels.tile import Panels
from convolt.plan.builder import PlanBuilder, Static, Value
from convolt.plan.lowerings.matmul import multiply
from convolt.plan.registry import lowering
from convolt.runtime import Shape, Tensor

_DEFAULT_ACTIVATIONS = {
    "LSTM": ("sigmoid", "tanh", "tanh"),
    "GRU": ("sigmoid", "tanh"),
    "RNN": ("tanh",),
}
_GATES: dict[Cell, int] = {"lstm": 4, "gru": 3, "gru_linear_before_reset": 3, "rnn": 1}
_DIRECTIONS = {
    "forward": (1, 1),
    "reverse": (1, 0),
    "bidirectional": (2, 1),
}  # count, first reversed


class _Weights(NamedTuple):
    inputs: Tensor
    states: Tensor
    bias: Tensor
    reset_bias: Tensor


def _is_standard(node: ir.Node) -> bool:
    options, usual = attributes(node), _DEFAULT_ACTIVATIONS[node.op_type]
    activations = tuple(name.lower() for name in options.get("activations", usual))
    has_peepholes = len(node.inputs) > 7
    return (
        activations in (usual, usual * 2) and not options.get("input_forget") and not has_peepholes
    )


def _register(op_type: str, plain: Cell) -> None:
    @lowering(op_type, condition=_is_standard)
    def lower(
        b: PlanBuilder,
        x: Value,
        input_weights: Static,
        state_weights: Static,
        bias: Static | None = None,
        lengths: Static | None = None,
        *initial: Value | None,
        activations: Sequence[str] = (),
        direction: str = "forward",
        hidden_size: int | None = None,
        input_forget: int = 0,
        layout: int = 0,
        linear_before_reset: int = 0,
    ) -> list[Value]:
        cell: Cell = "gru_linear_before_reset" if linear_before_reset else plain
        if direction not in _DIRECTIONS or len(x.shape) != 3 or state_weights.ndim != 3:
            raise ShapeError(
                f"expected X and R of rank 3, and a direction among {', '.join(_DIRECTIONS)}"
            )
        (directions, first_reversed), gates = _DIRECTIONS[direction], _GATES[cell]
        hidden = hidden_size or state_weights.shape[2]
        swap = (1, 0, 2) if layout else (0, 1, 2)
        sequences = b.tensor(x).permute(swap)
        steps, batch, features = sequences.shape
        _expect("W", input_weights, (directions, gates * hidden, features))
        _expect("R", state_weights, (directions, gates * hidden, hidden))
        _expect("B", bias, (directions, 2 * gates * hidden))
        panels = Panels.derive(b.target, hidden)
        weights = b.cached(
            "weights", lambda: _prepare(b.target, cell, panels, input_weights, state_weights, bias)
        )

        drive = Tensor.empty((steps, batch, directions * gates * hidden))
        multiply(
            b,
            sequences,
            weights.inputs,
            Formula().then("Add", weights.bias).over(drive),
            is_fixed=True,
        )
        states = []
        for given in (*initial, None, None)[: 2 if cell == "lstm" else 1]:
            start = None if given is None else b.tensor(given)
            _expect(
                "the initial state",
                start,
                tuple((directions, batch, hidden)[axis] for axis in swap),
            )
            states.append(
                b.copy(
                    b.scalar(0) if start is None else start.permute(swap),
                    Tensor.empty((directions, batch, hidden)),
                )
            )
        out = Tensor.empty((steps, directions, batch, hidden))
        if lengths is not None:
            b.copy(b.scalar(0), out)  # steps past a sequence's end stay zero
        call = recurrent(
            b.target,
            cell,
            panels,
            drive=b.reshape(drive, (steps, batch, directions, gates, hidden)),
            weights=weights.states,
            reset_bias=weights.reset_bias,
            lengths=b.tensor(_checked_lengths(lengths, steps, batch)),
            states=states,
            out=out,
            first_reversed=first_reversed,
        )
        b.emit(
            plain,
            [drive, state_weights],
            Formula().over(out),
            call,
            flops=2 * out.size * gates * hidden,
        )
        return [out.move_axis(2, 0) if layout else out, *(state.permute(swap) for state in states)]


_register("LSTM", "lstm")
_register("GRU", "gru")
_register("RNN", "rnn")


def _prepare(
    target: Target, cell: Cell, panels: Panels, inputs: Static, states: Static, bias: Static | None
) -> _Weights:
    directions, _, hidden = states.shape
    biases = np.zeros((directions, 2, _GATES[cell], hidden), np.float32)
    if bias is not None:
        biases[...] = bias.reshape(biases.shape)
    reset_bias = biases[:, 1, -1].copy()
    if cell.startswith("gru"):
        biases[:, 1, -1] = 0
    return _Weights(
        Tensor.wrap(np.ascontiguousarray(inputs.reshape(-1, inputs.shape[2]))).permute((1, 0)),
        pack_panels(
            target, panels, [Tensor.wrap(states.reshape(-1, hidden, hidden).swapaxes(1, 2))]
        ).now(),
        Tensor.wrap(biases.sum(axis=1).ravel()),
        Tensor.wrap(reset_bias),
    )


def _checked_lengths(lengths: Static | None, steps: int, batch: int) -> Static:
    if lengths is None:
        return np.full(batch, steps)
    _expect("sequence_lens", lengths, (batch,))
    if not np.all((lengths >= 0) & (lengths <= steps)):
        raise ShapeError(f"sequence_lens must be in [0, {steps}], got {lengths.tolist()}")
    return lengths


def _expect(name: str, value: Value | None, shape: Shape) -> None:
    if value is not None and (value.shape != shape or 0 in shape[2:]):
        raise ShapeError(f"{name} must have shape {list(shape)}, got {list(value.shape)}")
