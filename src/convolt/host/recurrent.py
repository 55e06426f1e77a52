"""LSTM, GRU and RNN, with all their options."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from convolt.geometry.recurrent import Activation, named_shapes, recurrence, sequence_lengths
from convolt.host import activations as functions
from convolt.host.arrays import Array, filled
from convolt.host.registry import host_operator

_Function = Callable[[Array], Array]

_ACTIVATIONS: dict[str, Callable[..., Array]] = {
    "Affine": lambda x, alpha, beta: x * alpha + beta,
    "Elu": functions.elu,
    "HardSigmoid": functions.hard_sigmoid,
    "LeakyRelu": functions.leaky_relu,
    "Relu": functions.relu,
    "ScaledTanh": lambda x, alpha, beta: np.tanh(x * beta) * alpha,
    "Sigmoid": functions.sigmoid,
    "Softplus": functions.softplus,
    "Softsign": functions.softsign,
    "Tanh": np.tanh,
    "ThresholdedRelu": functions.thresholded_relu,
}


class _Cell(NamedTuple):
    """One direction of a layer. Its arrays have the gates on their first axis."""

    weights: Array
    """For the state, as [gates, hidden, hidden], to be multiplied from the left."""
    bias: Array
    peepholes: Array | None
    activations: Sequence[_Function]
    limit: float
    is_variant: bool
    """Whether input_forget or linear_before_reset is set."""

    def activated(self, which: int, x: Array) -> Array:
        return self.activations[which](np.clip(x, -self.limit, self.limit))


def _rnn(cell: _Cell, drive: Array, h: Array) -> list[Array]:
    return [cell.activated(0, (drive + h @ cell.weights + cell.bias)[0])]


def _gru(cell: _Cell, drive: Array, h: Array) -> list[Array]:
    update, reset = cell.activated(0, drive[:2] + h @ cell.weights[:2] + cell.bias[:2])
    if cell.is_variant:
        recalled = reset * (h @ cell.weights[2] + cell.bias[2])
    else:
        recalled = (reset * h) @ cell.weights[2] + cell.bias[2]
    return [(1 - update) * cell.activated(1, drive[2] + recalled) + update * h]


def _lstm(cell: _Cell, drive: Array, h: Array, c: Array) -> list[Array]:
    sums = drive + h @ cell.weights + cell.bias

    def gate(number: int, memory: Array) -> Array:
        peeped = 0 if cell.peepholes is None else cell.peepholes[number] * memory
        return cell.activated(0, sums[number] + peeped)

    opened = gate(0, c)
    c = (1 - opened if cell.is_variant else gate(2, c)) * c + opened * cell.activated(1, sums[3])
    return [gate(1, c) * cell.activations[2](c), c]


def _register(op_type: str, step: Callable[..., list[Array]]) -> None:
    read = functools.partial(recurrence, op_type)

    @host_operator(op_type, forwards_to=recurrence, checked_by=read)
    def layer(
        x: Array,
        input_weights: Array,
        state_weights: Array,
        bias: Array | None = None,
        lengths: Array | None = None,
        initial_h: Array | None = None,
        initial_c: Array | None = None,
        peepholes: Array | None = None,
        **attributes: Any,
    ) -> tuple[Array, ...]:
        rule, initial = read(**attributes), (initial_h, initial_c)
        shapes = named_shapes(x, input_weights, state_weights, bias, lengths, *initial, peepholes)
        steps, batch, hidden = rule.sizes(shapes)
        count, gates, layout = rule.directions, rule.gates, rule.layout
        x, lengths = x.swapaxes(0, layout), sequence_lengths(lengths, steps, batch)
        states = [
            filled(
                (count, batch, hidden), 0 if given is None else given.swapaxes(0, layout), x.dtype
            )
            for given in initial[: 2 if step is _lstm else 1]
        ]
        biases = np.zeros((count, 2 * gates * hidden), x.dtype) if bias is None else bias
        y = filled((steps, count, batch, hidden), 0, x.dtype)
        for d in range(count):
            input_bias, state_bias = biases[d].reshape(2, gates, 1, hidden)
            cell = _Cell(
                state_weights[d].reshape(gates, hidden, hidden).mT,
                state_bias,
                None if peepholes is None else peepholes[d].reshape(3, hidden),
                [_bound(activation) for activation in rule.activations[d]],
                rule.clip or np.inf,
                rule.is_variant,
            )
            drives = (x @ input_weights[d].T).reshape(steps, batch, gates, hidden).swapaxes(1, 2)
            for t in range(steps)[:: -1 if d >= rule.first_reversed else 1]:
                is_running = (t < lengths)[:, None]
                after = step(cell, drives[t] + input_bias, *(state[d] for state in states))
                for state, new in zip((y[t], *states), (after[0], *after), strict=True):
                    np.copyto(state[d], new, where=is_running)
        for state in states:
            state[:, lengths == 0] = 0  # as in ONNX Runtime
        return np.moveaxis(y, 2, 0) if layout else y, *(s.swapaxes(0, layout) for s in states)


_register("RNN", _rnn)
_register("GRU", _gru)
_register("LSTM", _lstm)


def _bound(activation: Activation) -> _Function:
    return functools.partial(_ACTIVATIONS[activation.function], **dict(activation.attributes))
