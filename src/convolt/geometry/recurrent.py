"""The options and shapes of LSTM, GRU and RNN."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from convolt.errors import ShapeError

Direction = Literal["forward", "reverse", "bidirectional"]
Shape = tuple[int, ...]

_GATES = {"RNN": 1, "GRU": 3, "LSTM": 4}
_USUAL = {"RNN": ("Tanh",), "GRU": ("Sigmoid", "Tanh"), "LSTM": ("Sigmoid", "Tanh", "Tanh")}
# The parameters of each function, with their defaults. ScaledTanh's are ONNX Runtime's.
_PARAMETERS: dict[str, dict[str, float]] = {
    "Affine": {"alpha": 1.0, "beta": 0.0},
    "Elu": {"alpha": 1.0},
    "HardSigmoid": {"alpha": 0.2, "beta": 0.5},
    "LeakyRelu": {"alpha": 0.01},
    "Relu": {},
    "ScaledTanh": {"alpha": 0.0, "beta": 0.0},
    "Sigmoid": {},
    "Softplus": {},
    "Softsign": {},
    "Tanh": {},
    "ThresholdedRelu": {"alpha": 1.0},
}


class Activation(NamedTuple):
    """An element-wise function, by its name in ONNX, and its keywords."""

    function: str
    attributes: tuple[tuple[str, float], ...] = ()


class Recurrence(NamedTuple):
    """A layer's attributes, checked."""

    gates: int
    activations: tuple[tuple[Activation, ...], ...]
    """For each direction: of the gates, of the candidate, and of an LSTM's memory."""
    first_reversed: int
    """The directions from this one on run backwards."""
    clip: float | None
    hidden_size: int | None
    layout: int
    is_variant: bool
    """Whether input_forget or linear_before_reset is set."""

    @property
    def directions(self) -> int:
        return len(self.activations)

    def sizes(self, shapes: Mapping[str, Shape]) -> tuple[int, int, int]:
        """Check the inputs that are given, by their names. Return steps, batch and hidden size."""
        x, r = shapes["X"], shapes["R"]
        if len(x) != 3 or len(r) != 3:
            raise ShapeError(f"X and R must have rank 3, got {list(x)} and {list(r)}")
        steps, batch = x[self.layout], x[1 - self.layout]
        count, hidden = self.directions, self.hidden_size or r[2]
        state = (batch, count, hidden) if self.layout else (count, batch, hidden)
        expected = {
            "X": x,
            "W": (count, self.gates * hidden, x[2]),
            "R": (count, self.gates * hidden, hidden),
            "B": (count, 2 * self.gates * hidden),
            "sequence_lens": (batch,),
            "initial_h": state,
            "initial_c": state,
            "P": (count, 3 * hidden),
        }
        for name, shape in shapes.items():
            if shape != expected[name]:
                raise ShapeError(
                    f"{name} must have shape {list(expected[name])}, got {list(shape)}"
                )
        if not hidden or not x[2]:
            raise ShapeError(f"X and R must have features, got {list(x)} and {list(r)}")
        return steps, batch, hidden


def recurrence(
    op_type: str,
    *,
    activation_alpha: Sequence[float] = (),
    activation_beta: Sequence[float] = (),
    activations: Sequence[str] = (),
    clip: float | None = None,
    direction: Direction = "forward",
    hidden_size: int | None = None,
    input_forget: int = 0,
    layout: Literal[0, 1] = 0,
    linear_before_reset: int = 0,
) -> Recurrence:
    if clip is not None and not clip > 0:
        raise ShapeError(f"clip must be positive, got {clip}")
    directions, count = 2 if direction == "bidirectional" else 1, len(_USUAL[op_type])
    names = activations or _USUAL[op_type] * directions
    # RNN's default lists two, whatever the direction.
    if len(names) not in (count * directions, count * 2):
        raise ShapeError(f"activations must have {count * directions} names, got {list(names)}")
    chosen = _activations(names[: count * directions], activation_alpha, activation_beta)
    return Recurrence(
        _GATES[op_type],
        tuple(tuple(chosen[first : first + count]) for first in range(0, len(chosen), count)),
        int(direction != "reverse"),
        clip,
        hidden_size,
        layout,
        bool(input_forget or linear_before_reset),
    )


def named_shapes(*inputs: Any) -> dict[str, Shape]:
    """Return the shapes of a layer's inputs, which are in ONNX's order and may be None."""
    names = ("X", "W", "R", "B", "sequence_lens", "initial_h", "initial_c", "P")
    return {name: x.shape for name, x in zip(names, inputs, strict=True) if x is not None}


def sequence_lengths(given: NDArray[Any] | None, steps: int, batch: int) -> NDArray[Any]:
    if given is None:
        return np.full(batch, steps)
    if not np.all((given >= 0) & (given <= steps)):
        raise ShapeError(f"sequence_lens must be in [0, {steps}], got {given.tolist()}")
    return given


def _activations(
    names: Sequence[str], alphas: Sequence[float], betas: Sequence[float]
) -> list[Activation]:
    """Only the functions that have a parameter take the next from its list."""
    spellings = {name.lower(): name for name in _PARAMETERS}
    queues = {"alpha": iter(alphas), "beta": iter(betas)}
    chosen = []
    for given in names:
        name = spellings.get(given.lower())
        if name is None:
            raise ShapeError(f"activations must be among {', '.join(_PARAMETERS)}, got {given!r}")
        used = [(key, next(queues[key], usual)) for key, usual in _PARAMETERS[name].items()]
        chosen.append(Activation(name, tuple(used)))
    return chosen
