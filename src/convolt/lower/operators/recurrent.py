"""LSTM, GRU and RNN."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from convolt.errors import ShapeError
from convolt.kernels.epilogue.mapped import Formula
from convolt.kernels.products.packing import pack_panels
from convolt.kernels.products.tile import Panels
from convolt.kernels.recurrent import Activation, Cell, Rule, recurrent
from convolt.lower.operators.matmul import multiply
from convolt.lower.registry import Constant, lowering
from convolt.plan.builder import PlanBuilder
from convolt.plan.values import Planned, Static
from convolt.runtime import Setup, Shape, Tensor

_DEFAULT_ACTIVATIONS = {
    "LSTM": ("Sigmoid", "Tanh", "Tanh"),
    "GRU": ("Sigmoid", "Tanh"),
    "RNN": ("Tanh",),
}
_PARAMETERS = {
    "Affine": ("alpha", "beta"),
    "Elu": ("alpha",),
    "HardSigmoid": ("alpha", "beta"),
    "LeakyRelu": ("alpha",),
    "Relu": (),
    "ScaledTanh": ("alpha", "beta"),
    "Sigmoid": (),
    "Softplus": (),
    "Softsign": (),
    "Tanh": (),
    "ThresholdedRelu": ("alpha",),
}
_GATES: dict[Cell, int] = {"lstm": 4, "gru": 3, "gru_linear_before_reset": 3, "rnn": 1}
_DIRECTIONS = {
    "forward": (1, 1),
    "reverse": (1, 0),
    "bidirectional": (2, 1),
}  # count, first reversed


class _Weights(NamedTuple):
    states: Tensor
    bias: Tensor
    reset_bias: Tensor


def _register(op_type: str, plain: Cell) -> None:
    @lowering(op_type, condition=lambda _: True)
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
        *,
        activation_alpha: Sequence[float] = (),
        activation_beta: Sequence[float] = (),
        activations: Sequence[str] = (),
        clip: float | None = None,
        direction: str = "forward",
        hidden_size: int | None = None,
        input_forget: int = 0,
        layout: int = 0,
        linear_before_reset: int = 0,
        output_sequence: int = 0,  # before opset 7, it says only whether Y may be omitted
    ) -> list[Planned]:
        cell: Cell = "gru_linear_before_reset" if linear_before_reset else plain
        if direction not in _DIRECTIONS or len(x.shape) != 3 or state_weights.rank != 3:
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
        _expect("P", peepholes, (directions, 3 * hidden))
        if clip is not None and not clip > 0:
            raise ShapeError(f"clip must be positive, got {clip}")
        functions = _activations(
            op_type, directions, activations, activation_alpha, activation_beta
        )
        counts = _checked_lengths(lengths, steps, batch)
        panels = Panels.derive(b.setup, hidden)
        weights = b.packed(_prepare, cell, panels, state_weights, bias)

        drive = Tensor.empty((steps, batch, directions * gates * hidden))
        matrix = b.reshape(input_weights, (drive.shape[2], features)).permute((1, 0))
        multiply(b, sequences, matrix, Formula().then("Add", weights.bias).over(drive))
        states = []
        for given in (initial_hidden, initial_memory)[: 2 if cell == "lstm" else 1]:
            shape = (directions, batch, hidden)
            _expect("the initial state", given, tuple(shape[axis] for axis in swap))
            start = b.scalar(0) if given is None else b.tensor(given).permute(swap)
            states.append(_initial_state(b, start, shape, counts))
        out = Tensor.empty((steps, directions, batch, hidden))
        if lengths is not None:
            b.copy(b.scalar(0), out)  # steps past a sequence's end stay zero
        call = recurrent(
            b.setup,
            Rule(cell, functions, clip, bool(input_forget)),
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


def _activations(
    op_type: str,
    directions: int,
    names: Sequence[str],
    alphas: Sequence[float],
    betas: Sequence[float],
) -> tuple[tuple[Activation, ...], ...]:
    """Return each direction's functions. Each takes the next alpha and beta, if it has a use."""
    usual = _DEFAULT_ACTIVATIONS[op_type]
    names, count = names or usual * directions, len(usual)
    # RNN's default lists two, whatever the direction.
    if len(names) not in (count * directions, count * 2):
        raise ShapeError(f"activations must have {count * directions} names, got {list(names)}")
    spellings = {name.lower(): name for name in _PARAMETERS}
    queues = {"alpha": list(alphas), "beta": list(betas)}
    functions = []
    for given in names[: count * directions]:
        name = spellings.get(given.lower())
        if name is None:
            raise ShapeError(f"activations must be among {', '.join(_PARAMETERS)}, got {given!r}")
        used = [(key, queues[key].pop(0)) for key in _PARAMETERS[name] if queues[key]]
        functions.append(Activation(name, tuple(used)))
    return tuple(tuple(functions[i : i + count]) for i in range(0, len(functions), count))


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
    directions, _, hidden = states.shape
    biases = np.zeros((directions, 2, _GATES[cell], hidden), np.float32)
    if bias is not None:
        biases[...] = bias.contents().reshape(biases.shape)
    reset_bias = biases[:, 1, -1].copy()
    if cell.startswith("gru"):
        biases[:, 1, -1] = 0
    by_gate = states.view((directions * _GATES[cell], hidden, hidden), (hidden**2, 1, hidden))
    return _Weights(
        pack_panels(setup, panels, [by_gate]),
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


def _expect(name: str, value: Planned | None, shape: Shape) -> None:
    if value is not None and (value.shape != shape or 0 in shape[2:]):
        raise ShapeError(f"{name} must have shape {list(shape)}, got {list(value.shape)}")
