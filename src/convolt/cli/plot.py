"""`convolt plot`."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated

import typer

from convolt.cli.options import Disabled, ModelPath, checked_names
from convolt.cli.terminal import progress, say
from convolt.errors import InputError
from convolt.files import writing
from convolt.graph import PORTABLE_RULES, freeze_defaults, load, rewrite

_FORMATS = ("svg", "png", "dot")


def plot(
    model: ModelPath,
    out: Annotated[Path, typer.Option("--out", "-o", help="A .svg, .png or .dot file.")],
    before: Annotated[
        bool, typer.Option("--before/--after", help="Draw the graph before or after the rewrites.")
    ] = False,
    disable: Disabled = None,
) -> None:
    """Draw a model's graph, with shapes on the edges and weights hidden."""
    kind, disabled = out.suffix.lower().lstrip("."), checked_names(disable)
    if kind not in _FORMATS:
        raise InputError(f"the picture must end in .svg, .png or .dot, got {out}")
    try:
        from convolt.drawing import draw, render
    except ModuleNotFoundError as error:
        raise InputError(f"drawing needs {error.name}: install convolt's plot extra") from error
    with progress("Drawing"):
        loaded = load(model)
        freeze_defaults(loaded, frozenset())
        rewrite(
            loaded,
            [rule for rule in PORTABLE_RULES if not before and rule.__name__ not in disabled],
        )
        picture = render(draw(loaded.graph), kind)
    with writing(out) as file:
        file.write(picture)
    say(f"Wrote {out}")
