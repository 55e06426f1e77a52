"""Fourier transforms. The last axis holds a real number, or a real and an imaginary part."""

from __future__ import annotations

import numpy as np

from convolt.errors import InputError, ShapeError
from convolt.geometry import resolve_axis
from convolt.host.arrays import Array, check_size, expect_shape, scalar
from convolt.host.registry import host_operator


@host_operator("DFT", before=20, grows=True)
def dft(
    x: Array, length: Array | None = None, *, axis: int = 1, inverse: int = 0, onesided: int = 0
) -> Array:
    signal, axis = _joined(x), resolve_axis(axis, x.ndim)
    if axis == signal.ndim:
        raise ShapeError(f"axis {axis} of {list(x.shape)} holds the parts of each number")
    usual = 2 * (x.shape[axis] - 1) if inverse and onesided else x.shape[axis]
    count = usual if length is None else _positive("dft_length", length)
    check_size((*x.shape[:axis], count, *signal.shape[axis + 1 :]), np.complex128)
    if count < 1:
        raise ShapeError(f"axis {axis} of {list(x.shape)} is too short to transform")
    if inverse and onesided:
        return np.fft.irfft(signal, count, axis)[..., None].astype(x.dtype)
    if inverse:
        return _parted(np.fft.ifft(signal, count, axis), x)
    return _parted(_forward(signal, count, axis, onesided), x)


@host_operator("DFT", since=20, grows=True)
def dft_along_input(
    x: Array,
    length: Array | None = None,
    axis: Array | None = None,
    *,
    inverse: int = 0,
    onesided: int = 0,
) -> Array:
    chosen = -2 if axis is None else scalar("axis", axis)
    return dft(x, length, axis=chosen, inverse=inverse, onesided=onesided)


@host_operator("STFT", grows=True)
def short_time_dft(
    x: Array,
    step: Array,
    window: Array | None = None,
    length: Array | None = None,
    *,
    onesided: int = 1,
) -> Array:
    signal = x if x.ndim == 2 else _joined(x)
    usual = signal.shape[-1] if window is None else window.size
    count = usual if length is None else _positive("frame_length", length)
    expect_shape("the window", window, [count])
    if signal.ndim != 2 or not 0 < count <= signal.shape[1]:
        raise ShapeError(f"a signal of shape {list(x.shape)} has no frames of {count} samples")
    frames = np.lib.stride_tricks.sliding_window_view(signal, count, 1)
    frames = frames[:, :: _positive("frame_step", step)]
    check_size(frames.shape, np.complex128)
    return _parted(_forward(frames if window is None else frames * window, count, 2, onesided), x)


def _forward(signal: Array, count: int, axis: int, onesided: int) -> Array:
    if onesided and signal.dtype.kind == "c":
        raise ShapeError("onesided needs a real signal, got a complex one")
    return np.fft.rfft(signal, count, axis) if onesided else np.fft.fft(signal, count, axis)


def _joined(x: Array) -> Array:
    if x.ndim < 2 or x.shape[-1] not in (1, 2):
        raise ShapeError(f"a signal's last axis must have size 1 or 2, got shape {list(x.shape)}")
    if x.shape[-1] == 2:
        x = np.ascontiguousarray(x).view(np.result_type(x, np.complex64))
    return x[..., 0]


def _parted(spectrum: Array, like: Array) -> Array:
    return np.stack([spectrum.real, spectrum.imag], -1, dtype=like.dtype)


def _positive(name: str, given: Array) -> int:
    if (number := scalar(name, given)) < 1:
        raise InputError(f"{name} must be at least 1, got {number}")
    return number
