"""Window functions and Fourier transforms."""

from tests.sweep.draw import recipe
from tests.sweep.values import is_float


@recipe("BlackmanWindow HammingWindow HannWindow")
def window_function(d):
    d.give(d.integer(2, 20))
    d.flags("periodic")
    d.option("output_datatype", d.dtype("T2", is_float))
    d.option("alpha", 0.5, 0.6)
    d.option("beta", 0.4, 0.5)


@recipe("MelWeightMatrix")
def mel_weight_matrix(d):
    for value in (d.integer(1, 8), d.pick(16, 31, 64), 8000, d.pick(0, 100), d.pick(3000, 3900)):
        d.give(value)
    d.option("output_datatype", d.dtype("T3", is_float))


@recipe("DFT")
def fourier(d):
    sizes = d.integers(d.integer(1, 2), 2, 9)
    is_inverse, is_onesided = d.option("inverse", 0, 1), d.option("onesided", 0, 1)
    parts = 1 + is_inverse if is_onesided else d.integer(1, 2)
    x = d.data((d.integer(1, 2), *sizes, parts))
    axis = d.signed(d.integer(1, len(sizes)), x.ndim)
    axis = d.option("axis", axis) or axis
    if d.wants():
        # Half a spectrum has only two lengths that it can stand for.
        is_half = is_inverse and is_onesided
        d.give(2 * x.shape[axis] - d.integer(1, 2) if is_half else d.integer(2, 10))
    if d.wants(0.5 if axis % x.ndim == len(sizes) else 1):
        d.give(axis)


@recipe("STFT")
def short_time_fourier(d):
    length = d.integer(2, 9)
    parts = 1 if d.option("onesided", 0, 1) else d.integer(1, 2)
    d.data((d.integer(1, 2), length + d.integer(0, 12), parts))
    d.give(d.integer(1, 4))
    d.maybe([length])
    if d.wants(1 if d["window"] is None else 0.5):
        d.give(length)
