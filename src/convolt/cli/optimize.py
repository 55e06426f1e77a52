"""`convolt optimize`."""

from __future__ import annotations

from collections import Counter
from pathlib import Path
from typing import Annotated

import onnx
import typer

from convolt.cli.inspect import show_decisions
from convolt.cli.options import Disabled, checked_names
from convolt.cli.terminal import progress, say, show_table
from convolt.errors import ModelError
from convolt.files import writing
from convolt.graph import PORTABLE_RULES, export


def optimize(
    source: Annotated[Path, typer.Argument(metavar="IN", help="An ONNX file.")],
    out: Annotated[Path, typer.Argument(metavar="OUT", help="Where to write the result.")],
    disable: Disabled = None,
) -> None:
    """Rewrite a model into a standard ONNX file, and report what changed."""
    disabled = checked_names(disable)
    with progress("Rewriting"):
        model, decisions = export.optimize(
            source, [rule for rule in PORTABLE_RULES if rule.__name__ not in disabled]
        )
    if model.ByteSize() > onnx.checker.MAXIMUM_PROTOBUF:
        raise ModelError("the result is above 2 GiB, which one ONNX file cannot hold")
    original = onnx.load_model_from_string(source.read_bytes())
    before, after = (Counter(node.op_type for node in m.graph.node) for m in (original, model))
    with writing(out) as file:
        file.write(model.SerializeToString())
    changed = [
        (name, before[name], after[name])
        for name in sorted(before | after)
        if before[name] != after[name]
    ]
    if changed:
        show_table(("operator", ">before", ">after"), changed)
    show_decisions(decisions)
    say(f"Wrote {out}: {before.total()} nodes became {after.total()}.")
