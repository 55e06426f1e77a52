"""Recurrent layers with options."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from tests.cases.building import case, inside_if
from tests.support.graphs import Case, Graph

ACTIVATIONS: dict[str, Any] = {
    "Sigmoid": lambda v: 1 / (1 + np.exp(-v)),
    "HardSigmoid": lambda v: np.clip(0.2 * v + 0.5, 0, 1),
    "Tanh": np.tanh,
    "Relu": lambda v: np.maximum(v, 0),
}


def recurrent(
    kind: str,
    lengths: Sequence[int] = (),
    *,
    peepholes: bool = False,
    in_if: bool = False,
    blanks: int = 0,
    **attrs: Any,
) -> Case:
    g, steps, batch, size = Graph(14), 6, 3, 20
    backwards = {"forward": [False], "reverse": [True], "bidirectional": [False, True]}[
        attrs.get("direction", "forward")
    ]
    rows, count = {"LSTM": 4, "GRU": 3, "RNN": 1}[kind] * size, len(backwards)
    x, w, r = (
        g.random(steps, batch, 7),
        g.random(count, rows, 7) / 3,
        g.random(count, rows, size) / 5,
    )
    b, p = g.random(count, 2 * rows) / 2, g.random(count, 3 * size) * peepholes
    f = [
        ACTIVATIONS[n]
        for n in attrs.get(
            "activations", ["Tanh"] if kind == "RNN" else ["Sigmoid", "Tanh", "Tanh"]
        )
    ]
    limit = attrs.get("clip", np.inf)
    exact = np.zeros((steps, count, batch, size))
    for d, n in np.ndindex(count, batch):
        h = c = np.zeros(size)
        for t in range(lengths[n] if lengths else steps)[:: -1 if backwards[d] else 1]:
            u, v = (
                (w[d] @ x[t, n].astype(float) + b[d, :rows]).reshape(-1, size),
                (r[d] @ h + b[d, rows:]).reshape(-1, size),
            )
            s, (pi, po, pf) = (u + v).clip(-limit, limit), p[d].reshape(3, size)
            if kind == "LSTM":
                opened = f[0](s[0] + pi * c)
                c = (
                    1 - opened if attrs.get("input_forget") else f[0](s[2] + pf * c)
                ) * c + opened * f[1](s[3])
                h = f[0](s[1] + po * c) * f[2](c)
            elif kind == "GRU":
                z, reset = f[0](s[0]), f[0](s[1])
                inner = (
                    reset * v[2]
                    if attrs.get("linear_before_reset")
                    else r[d, 2 * size :] @ (reset * h) + b[d, -size:]
                )
                h = (1 - z) * f[1]((u[2] + inner).clip(-limit, limit)) + z * h
            else:
                h = f[0](s[0])
            exact[t, d, n] = h
    inputs = [g.feed(x), w, r, b, g.feed(np.array(lengths, np.int32)) if lengths else ""]
    inputs += ["", "", p] if peepholes else [""] * blanks
    build = lambda: g.op(kind, *inputs, hidden_size=size, **attrs)  # noqa: E731
    return g.done(inside_if(g, build) if in_if else build(), expected=[exact])


@case
def gru_reverse_with_lengths() -> Case:
    """Going backwards starts at each sequence's own end."""
    return recurrent("GRU", (6, 2, 4), direction="reverse", linear_before_reset=1)


@case
def lstm_bidirectional_with_lengths() -> Case:
    return recurrent("LSTM", (6, 1, 4), direction="bidirectional", blanks=3)


@case
def lstm_peepholes_with_lengths() -> Case:
    return recurrent("LSTM", (6, 1, 4), direction="bidirectional", peepholes=True)


@case
def lstm_hard_sigmoid() -> Case:
    """The gates of older Keras models."""
    return recurrent(
        "LSTM",
        activations=["HardSigmoid", "Tanh", "Tanh"],
        activation_alpha=[0.2],
        activation_beta=[0.5],
    )


@case
def lstm_relu() -> Case:
    return recurrent("LSTM", activations=["Sigmoid", "Relu", "Relu"])


@case
def gru_clip() -> Case:
    return recurrent("GRU", clip=0.5)


@case
def rnn_relu() -> Case:
    return recurrent("RNN", activations=["Relu"])
