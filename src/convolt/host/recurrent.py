"""LSTM, GRU and RNN, with all their options."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple

import numpy as np

from convolt.errors import ShapeError
from convolt.host import activations as functions
from convolt.host.arrays import Array, check_range, expect_rank, expect_shape, filled
from convolt.host.registry import host_operator

_Function = Callable[[Array], Array]

# Each function, and the defaults of the parameters that it takes from the node's lists.
_ACTIVATIONS: dict[str, tuple[Callable[..., Array], dict[str, float]]] = {
    "relu": (functions.relu, {}),
    "tanh": (np.tanh, {}),
    "sigmoid": (functions.sigmoid, {}),
    "softsign": (functions.softsign, {}),
    "softplus": (functions.softplus, {}),
    "leakyrelu": (functions.leaky_relu, {"alpha": 0.01}),
    "thresholdedrelu": (functions.thresholded_relu, {"alpha": 1.0}),
    "elu": (functions.elu, {"alpha": 1.0}),
    "hardsigmoid": (functions.hard_sigmoid, {"alpha": 0.2, "beta": 0.5}),
    "affine": (lambda x, alpha, beta: x * alpha + beta, {"alpha": 1.0, "beta": 0.0}),
    "scaledtanh": (lambda x, alpha, beta: np.tanh(x * beta) * alpha, {"alpha": 0.0, "beta": 0.0}),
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


def _register(
    op_type: str, step: Callable[..., list[Array]], gates: int, usual: tuple[str, ...]
) -> None:
    @host_operator(op_type)
    def layer(
        x: Array,
        input_weights: Array,
        state_weights: Array,
        bias: Array | None = None,
        lengths: Array | None = None,
        initial_h: Array | None = None,
        initial_c: Array | None = None,
        peepholes: Array | None = None,
        *,
        activation_alpha: Sequence[float] = (),
        activation_beta: Sequence[float] = (),
        activations: Sequence[str] = (),
        clip: float = np.inf,
        direction: Literal["forward", "reverse", "bidirectional"] = "forward",
        hidden_size: int | None = None,
        input_forget: int = 0,
        layout: Literal[0, 1] = 0,
        linear_before_reset: int = 0,
    ) -> tuple[Array, ...]:
        expect_rank("X", x, 3, 3)
        expect_rank("R", state_weights, 3, 3)
        x = x.swapaxes(0, layout)
        (steps, batch, features), hidden = x.shape, hidden_size or state_weights.shape[2]
        count = 2 if direction == "bidirectional" else 1
        expect_shape("W", input_weights, (count, gates * hidden, features))
        expect_shape("R", state_weights, (count, gates * hidden, hidden))
        expect_shape("B", bias, (count, 2 * gates * hidden))
        expect_shape("P", peepholes, (count, 3 * hidden))
        expect_shape("sequence_lens", lengths, [batch])
        lengths = np.full(batch, steps) if lengths is None else lengths
        check_range("sequence_lens", lengths, 0, steps)
        if not clip > 0:
            raise ShapeError(f"clip must be positive, got {clip}")
        names = activations or usual * count
        if len(names) not in (len(usual) * count, len(usual) * 2):
            raise ShapeError(f"there must be {len(usual) * count} activations, got {list(names)}")
        chosen = _activations(names, activation_alpha, activation_beta)
        states = [
            _initial(given, (count, batch, hidden), layout, x)
            for given in (initial_h, initial_c)[: 2 if step is _lstm else 1]
        ]
        biases = np.zeros((count, 2 * gates * hidden), x.dtype) if bias is None else bias
        y = filled((steps, count, batch, hidden), 0, x.dtype)
        for d in range(count):
            input_bias, state_bias = biases[d].reshape(2, gates, 1, hidden)
            cell = _Cell(
                state_weights[d].reshape(gates, hidden, hidden).mT,
                state_bias,
                None if peepholes is None else peepholes[d].reshape(3, hidden),
                chosen[d * len(usual) :],
                clip,
                bool(input_forget or linear_before_reset),
            )
            drives = (x @ input_weights[d].T).reshape(steps, batch, gates, hidden).swapaxes(1, 2)
            for t in range(steps)[:: -1 if d or direction == "reverse" else 1]:
                is_running = (t < lengths)[:, None]
                after = step(cell, drives[t] + input_bias, *(state[d] for state in states))
                for state, new in zip((y[t], *states), (after[0], *after), strict=True):
                    np.copyto(state[d], new, where=is_running)
        for state in states:
            state[:, lengths == 0] = 0  # as in ONNX Runtime
        return np.moveaxis(y, 2, 0) if layout else y, *(s.swapaxes(0, layout) for s in states)


_register("RNN", _rnn, 1, ("Tanh",))
_register("GRU", _gru, 3, ("Sigmoid", "Tanh"))
_register("LSTM", _lstm, 4, ("Sigmoid", "Tanh", "Tanh"))


def _initial(given: Array | None, shape: tuple[int, int, int], layout: int, x: Array) -> Array:
    expect_shape("the initial state", given, (shape[layout], shape[1 - layout], shape[2]))
    return filled(shape, 0 if given is None else given.swapaxes(0, layout), x.dtype)


def _activations(
    names: Sequence[str], alphas: Sequence[float], betas: Sequence[float]
) -> list[_Function]:
    """Only the functions that have a parameter take the next from its list."""
    given: dict[str, Any] = {"alpha": iter(alphas), "beta": iter(betas)}
    chosen: list[_Function] = []
    for name in names:
        if name.lower() not in _ACTIVATIONS:
            raise ShapeError(f"activations must be among {', '.join(_ACTIVATIONS)}, got {name!r}")
        function, defaults = _ACTIVATIONS[name.lower()]
        parameters = {key: next(given[key], default) for key, default in defaults.items()}
        chosen.append(functools.partial(function, **parameters))
    return chosen
