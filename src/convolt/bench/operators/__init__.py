"""The operators that can be benchmarked. A definition's keywords are the fields of its cases.

A definition gets x channels-first, whatever the case's format, and is told `channels_last`.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable
from functools import partial

from convolt.bench.config import Case
from convolt.bench.operators.columns import unfold
from convolt.bench.operators.convolution import conv
from convolt.bench.operators.resizing import KINDS, interp
from convolt.bench.operators.shuffle import channel_shuffle
from convolt.bench.problem import Problem
from convolt.errors import InputError

_PLAIN = ("conv1d", "conv2d", "conv3d", "depthwise_conv2d")
_TRANSPOSED = ("conv2d_transpose", "conv3d_transpose", "depthwise_conv2d_transpose")
_FORMATS = ("NCW", "NCL", "NCHW", "NCDHW", "NWC", "NLC", "NHWC", "NDHWC")

OPERATORS: dict[str, Callable[..., Problem]] = {
    **{f"interp_{mode}": partial(interp, mode) for mode in KINDS},
    **dict.fromkeys(_PLAIN, partial(conv, False)),
    **dict.fromkeys(_TRANSPOSED, partial(conv, True)),
    "unfold": partial(unfold, False),
    "unfold_fractal": partial(unfold, True),
    "channel_shuffle": channel_shuffle,
}


def define(case: Case) -> Problem:
    """Return a case's problem, or raise an error that names the field at fault."""
    if case.op not in OPERATORS:
        raise InputError(f"field 'op': expected one of {', '.join(OPERATORS)}, got {case.op!r}")
    fields = dict(case.fields)
    if fields.get("mode") == case.op.removeprefix("interp_"):  # Paddle's files say it twice
        del fields["mode"]
    _check_names(case.op, set(fields))
    layout, x = fields.get("data_format", "NCHW"), fields["x"]
    if layout not in _FORMATS:
        raise InputError(
            f"field 'data_format': expected one of {', '.join(_FORMATS)}, got {layout!r}"
        )
    if not 3 <= len(x) <= 5:
        raise InputError(f"field 'x': expected rank 3 to 5, got {list(x)}")
    channels_last = layout.endswith("C") and case.op != "unfold_fractal"
    if channels_last:
        fields["x"] = (x[0], x[-1], *x[1:-1])
    return OPERATORS[case.op](channels_last=channels_last, **fields)


def _check_names(op: str, given: set[str]) -> None:
    known = dict(inspect.signature(OPERATORS[op]).parameters)
    del known["channels_last"]
    if unknown := given - set(known):
        raise InputError(f"field {min(unknown)!r}: {op} takes only {', '.join(known)}")
    for name, parameter in known.items():
        if parameter.default is parameter.empty and name not in given:
            raise InputError(f"field {name!r} is missing")
