"""Arguments that several commands share."""

from __future__ import annotations

import re
from pathlib import Path
from typing import Annotated

import typer

from convolt.cli.terminal import progress
from convolt.errors import InputError
from convolt.execute import REWRITES
from convolt.inference import InferenceSession

ModelPath = Annotated[Path, typer.Argument(metavar="MODEL", help="An ONNX file.")]
Threads = Annotated[int | None, typer.Option(min=1, help="Threads to use. Default: one per core.")]
Precision = Annotated[
    str | None,
    typer.Option(
        help="float32, or fast for 16-bit products. Default: CONVOLT_PRECISION, else float32."
    ),
]
Shapes = Annotated[
    list[str] | None,
    typer.Option(
        "--shape", help="An input's shape: 1,3,224,224 or NAME=1x3x224x224. May be repeated."
    ),
]
Samples = Annotated[
    list[Path] | None,
    typer.Argument(
        metavar="[INPUT]...", help="Images, .npy or .npz files. Default: seeded random input."
    ),
]
Disabled = Annotated[
    list[str] | None, typer.Option("--disable", help="A rewrite to skip, by name. May be repeated.")
]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON instead of a table.")]


def open_session(
    model: Path | bytes,
    threads: int | None,
    precision: str | None,
    disable: list[str] | None = None,
) -> InferenceSession:
    with progress("Compiling"):
        return InferenceSession(
            model, threads=threads, precision=precision, disabled_optimizers=checked_names(disable)
        )


def checked_names(names: list[str] | None) -> list[str]:
    for name in names or ():
        if name not in REWRITES:
            raise InputError(f"no rewrite is named {name!r}; there are {', '.join(REWRITES)}")
    return names or []


def parse_sizes(option: str, text: str) -> tuple[int, ...]:
    try:
        sizes = tuple(int(part) for part in re.split(r"\s*[,xX×]\s*|\s+", text.strip("[]() ")))  # noqa: RUF001
    except ValueError:
        sizes = (0,)
    if min(sizes) < 1:
        raise InputError(f"{option} must be positive whole numbers, as in 224x224, got {text!r}")
    return sizes


def parse_size(text: str | None) -> tuple[int, int] | None:
    if text is None:
        return None
    sizes = parse_sizes("--size", text)
    if len(sizes) > 2:
        raise InputError(f"--size must be HEIGHTxWIDTH or one number, got {text!r}")
    return sizes[0], sizes[-1]


def parse_numbers(option: str, text: str | None) -> tuple[float, ...] | None:
    try:
        return (
            None
            if text is None
            else tuple(map(float, re.split(r"\s*,\s*|\s+", text.strip("[]() "))))
        )
    except ValueError as error:
        raise InputError(f"{option} must be numbers, as in 0.5,0.5,0.5, got {text!r}") from error
