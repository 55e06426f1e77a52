"""Make a model's feeds from files, or from random numbers."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir

from convolt.cli.options import parse_numbers, parse_size, parse_sizes
from convolt.cli.terminal import notice
from convolt.errors import InputError
from convolt.images import Preparation
from convolt.inference import InferenceSession, NodeArg

Feeds = dict[str, Any]
Sample = Sequence[Path]
"""The files of one run: one for each input, or one .npz file for all."""

_USUAL_SIDE = 224


class FeedReader:
    """Reads samples for one model."""

    def __init__(
        self,
        session: InferenceSession,
        size: str | None = None,
        mean: str | None = None,
        std: str | None = None,
    ) -> None:
        self._ports = session.get_inputs()
        self._settings = (
            parse_size(size),
            parse_numbers("--mean", mean),
            parse_numbers("--std", std),
        )

    def samples(self, paths: Sequence[Path]) -> list[Sample]:
        """Divide files into runs."""
        if len(self._ports) == 1 or all(_suffix(path) == ".npz" for path in paths):
            return [[path] for path in paths]
        if len(paths) != len(self._ports):
            names = [port.name for port in self._ports]
            raise InputError(
                f"the model takes {names}: give one file for each, in that order, or "
                f"a .npz file; got {len(paths)}"
            )
        return [paths]

    def describe(self, samples: Sequence[Sample], show: Callable[[str], None]) -> None:
        """Say how images will be prepared."""
        for position, port in enumerate(self._ports):
            if any(position < len(sample) and _is_image(sample[position]) for sample in samples):
                show(f"Images for {port.name!r}: {Preparation.derive(port, *self._settings)}")

    def read(self, sample: Sample) -> Feeds:
        feeds: Feeds = {}
        for port, path in zip(self._ports, sample, strict=False):
            if _is_image(path):
                feeds[port.name] = Preparation.derive(port, *self._settings).tensor(path)
            else:
                arrays = read_arrays(path)
                # np.savez names an unnamed array arr_0.
                feeds |= {port.name: arrays["arr_0"]} if list(arrays) == ["arr_0"] else arrays
        return feeds


def given_or_random(
    session: InferenceSession,
    paths: Sequence[Path] | None,
    shapes: Sequence[str] | None,
    reader: FeedReader | None = None,
) -> list[Feeds]:
    """Return the feeds in some files or, without files, one set of seeded random feeds."""
    if not paths:
        return [random_feeds(session, shapes)]
    if shapes:
        raise InputError("--shape is for random input; with files, use --size")
    reader = reader or FeedReader(session)
    samples = reader.samples(paths)
    reader.describe(samples, notice)
    return [reader.read(sample) for sample in samples]


def random_feeds(session: InferenceSession, shapes: Sequence[str] | None) -> Feeds:
    """Return normal floats and random bytes. Other types may be sizes or indices, and get ones."""
    ports, rng = session.get_inputs(), np.random.default_rng(0)
    given = _named_shapes(ports, shapes or ())
    feeds = {}
    for port in ports:
        if not port.type.startswith("tensor(") or port.type == "tensor(string)":
            raise InputError(f"cannot make up input {port.name!r} of type {port.type}")
        shape = given.get(port.name) or _guessed_shape(port)
        dtype = ir.DataType[port.type.removeprefix("tensor(").removesuffix(")").upper()].numpy()
        numbers = (
            rng.standard_normal(shape)
            if dtype.kind == "f"
            else rng.integers(0, 256, shape)
            if dtype == np.uint8
            else np.ones(shape)
        )
        feeds[port.name] = np.asarray(numbers).astype(dtype)
    return feeds


def _named_shapes(ports: Sequence[NodeArg], shapes: Sequence[str]) -> dict[str, tuple[int, ...]]:
    names, given = [port.name for port in ports], {}
    for position, text in enumerate(shapes):
        name, _, sizes = text.rpartition("=")
        name = name or "".join(names[position : position + 1])
        if name not in names:
            raise InputError(f"--shape {text} matches none of the inputs {names}")
        given[name] = parse_sizes("--shape", sizes)
    return given


def _guessed_shape(port: NodeArg) -> tuple[int, ...]:
    usual = [1, 3 if len(port.shape) > 3 and port.shape[-1] != 3 else _USUAL_SIDE] + [
        _USUAL_SIDE
    ] * len(port.shape)
    shape = tuple(
        size if isinstance(size, int) else guess
        for size, guess in zip(port.shape, usual, strict=False)
    )
    if list(shape) != port.shape:
        notice(
            f"Input {port.name!r} is {port.shape}: using {list(shape)}. "
            "Choose another with --shape."
        )
    return shape


def read_arrays(path: Path) -> Feeds:
    with path.open("rb") as file:
        try:
            loaded = np.load(file, allow_pickle=False)
            return {"arr_0": loaded} if isinstance(loaded, np.ndarray) else dict(loaded)
        except MemoryError as error:
            raise InputError(f"cannot read {path}: {error}") from error
        except Exception as error:  # the header's parser and each decompressor have their own
            raise InputError(f"{path} is not a whole NumPy file of numbers") from error


def _suffix(path: Path) -> str:
    return path.suffix.lower()


def _is_image(path: Path) -> bool:
    return _suffix(path) not in (".npy", ".npz")
