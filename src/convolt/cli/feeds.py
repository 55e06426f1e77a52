"""Make a model's feeds from files, or from random numbers."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir

from convolt.cli import ultralytics
from convolt.cli.image_options import ImageOptions
from convolt.cli.options import parse_numbers, parse_size, parse_sizes
from convolt.cli.terminal import notice
from convolt.errors import InputError
from convolt.images import Framed, Preparation
from convolt.inference import InferenceSession, NodeArg

Feeds = dict[str, Any]
Sample = Sequence[Path]
"""The files of one run: one for each input, or one .npz file for all."""

_USUAL_SIDE = 224


class Reading(NamedTuple):
    feeds: Feeds
    framed: Framed | None
    """The first input that came from an image."""

    @property
    def sides(self) -> tuple[int, int] | None:
        """The height and width of the first input that has an image's shape."""
        if self.framed is not None:
            return int(self.framed.sides[1]), int(self.framed.sides[0])
        shape = next((feed.shape for feed in self.feeds.values() if feed.ndim == 4), None)
        return shape and (shape[1:3] if shape[3] < shape[1] else shape[2:])


class FeedReader:
    """Reads samples for one model. A plain one takes pixels in 0..1, unless options say else."""

    def __init__(
        self, session: InferenceSession, options: ImageOptions, *, is_plain: bool = False
    ) -> None:
        metadata = session.get_modelmeta().custom_metadata_map
        self._ports, self._options = session.get_inputs(), options
        self._size, self._usual_size = parse_size(options.size), ultralytics.image_size(metadata)
        self._mean = parse_numbers("--mean", options.mean)
        self._std = parse_numbers("--std", options.std)
        self._switches = {
            "is_plain": is_plain or ultralytics.is_export(metadata),
            "is_bgr": options.bgr,
            "is_letterboxed": ultralytics.is_letterboxed(metadata)
            if options.letterbox is None
            else options.letterbox,
        }

    @property
    def settings(self) -> dict[str, object]:
        """All that decides the feeds. Without switches, it is what convolt 0.1 recorded."""
        size, mean, std, *_ = self._options
        switches = {name: True for name, is_on in self._switches.items() if is_on}
        return {"size": size, "mean": mean, "std": std, **switches}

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
                show(f"Images for {port.name!r}: {self._preparation(port)}")

    def read(self, sample: Sample) -> Feeds:
        return self.reading(sample).feeds

    def reading(self, sample: Sample) -> Reading:
        feeds: Feeds = {}
        images = []
        for port, path in zip(self._ports, sample, strict=False):
            if _is_image(path):
                images.append(self._preparation(port).framed(path))
                feeds[port.name] = images[-1].tensor
            else:
                arrays = read_arrays(path)
                # np.savez names an unnamed array arr_0.
                feeds |= {port.name: arrays["arr_0"]} if list(arrays) == ["arr_0"] else arrays
        return Reading(feeds, images[0] if images else None)

    def _preparation(self, port: NodeArg) -> Preparation:
        is_free = not any(isinstance(size, int) for size in port.shape[2:])
        size = self._size or (self._usual_size if is_free else None)
        return Preparation.derive(port, size, self._mean, self._std, **self._switches)


def given_or_random(
    session: InferenceSession,
    paths: Sequence[Path] | None,
    shapes: Sequence[str] | None,
    images: ImageOptions,
) -> list[Feeds]:
    """Return the feeds in some files or, without files, one set of seeded random feeds."""
    if not paths:
        if images != ImageOptions():
            raise InputError("options for images need some files; random input takes --shape")
        return [random_feeds(session, shapes)]
    if shapes:
        raise InputError("--shape is for random input; with files, use --size")
    reader = FeedReader(session, images)
    samples = reader.samples(paths)
    reader.describe(samples, notice)
    return [reader.read(sample) for sample in samples]


def random_feeds(session: InferenceSession, shapes: Sequence[str] | None) -> Feeds:
    return feeds_for(session.get_inputs(), shapes)


def feeds_for(ports: Sequence[NodeArg], shapes: Sequence[str] | None) -> Feeds:
    """Return normal floats and random bytes. Other types may be sizes or indices, and get ones."""
    given, rng = _named_shapes(ports, shapes or ()), np.random.default_rng(0)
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
