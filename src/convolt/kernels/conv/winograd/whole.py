"""Winograd's algorithm on bytes: the planes are int16, and the sums wrap around in int32.

With whole matrices the outputs come out as a multiple of the true sums, modulo 2 ** 32. The odd
part of that factor has an inverse there. Its powers of two cost bits, which the sums must spare.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from convolt.codegen import INT8, DType, Vec
from convolt.kernels.conv.winograd.form import Form

OFFSET = 128
"""What is taken from each input, to keep the planes and the sums small."""


def fits_planes(form: Form, weights: DType) -> bool:
    """Return whether any input plus any weight of a plane fits int16, as pairing needs."""
    down, across = form.matrices
    inputs = np.outer(abs(down.inputs).sum(1), abs(across.inputs).sum(1))
    filters = np.outer(abs(down.filters).sum(1), abs(across.filters).sum(1))
    return bool((inputs * OFFSET + filters * (128 if weights == INT8 else 255)).max() < 2**15)


def fits_sums(form: Form, filters: NDArray[Any]) -> bool:
    """Return whether no input can overflow a sum of [groups, outputs, inputs, *kernel]."""
    sizes = abs(filters.astype(np.int16)).sum(tuple(range(2, filters.ndim)), np.int64)
    return int(sizes.max()) * OFFSET < 2**31 >> _lost_bits(form)


def centred(form: Form, planes: Sequence[Vec]) -> list[Vec]:
    """Take the offset's share from each plane. In most it has cancelled."""
    shares = OFFSET * np.outer(*(m.inputs.sum(1) for m in form.matrices)).ravel()
    return [x - share if share else x for x, share in zip(planes, shares.tolist(), strict=True)]


def divided(form: Form, output: Vec) -> Vec:
    bits = _lost_bits(form)
    inverse = pow(_multiple(form) >> bits, -1, 2**32)
    return output * inverse >> bits


def _multiple(form: Form) -> int:
    return math.prod(m.multiple for m in form.matrices)


def _lost_bits(form: Form) -> int:
    multiple = _multiple(form)
    return (multiple & -multiple).bit_length() - 1
