"""`convolt verify`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import typer

from convolt.accuracy import compare
from convolt.bench.model_engines import Model, is_installed, open_onnxruntime, open_reference
from convolt.cli.feeds import FeedReader, Feeds, given_or_random
from convolt.cli.options import Mean, ModelPath, Samples, Shapes, Size, Std, Threads, open_session
from convolt.cli.terminal import notice, progress, say, show_table
from convolt.errors import ModelError
from convolt.graph import load
from convolt.graph.borrowed import BORROWED
from convolt.graph.nodes import describe
from convolt.inference import InferenceSession

_REFERENCE = "onnx.reference"


def verify(
    model: ModelPath,
    inputs: Samples = None,
    shape: Shapes = None,
    size: Size = None,
    mean: Mean = None,
    std: Std = None,
    threads: Threads = None,
) -> None:
    """Compare convolt with ONNX Runtime, or else onnx.reference, under the accuracy contract."""
    session = open_session(model, threads)
    samples = given_or_random(session, inputs, shape, FeedReader(session, size, mean, std))
    check(session, model, samples, use_onnxruntime=is_installed("onnxruntime"))


def check(
    session: InferenceSession, model: Model, samples: Sequence[Feeds], *, use_onnxruntime: bool
) -> None:
    """Print how each output compares, and exit with status 1 if any breaks the contract."""
    with progress("Checking"):
        actual = [session.run(None, feeds) for feeds in samples]
        oracle, expected = _expected(model, samples, session.threads, use_onnxruntime)
    rows, failures = [], 0
    for results, references in zip(actual, expected, strict=True):
        for port, result, reference in zip(session.get_outputs(), results, references, strict=True):
            found = compare(result, reference)
            failures += found.problem is not None
            rows.append(
                (
                    port.name,
                    f"{found.largest_error:.2g}",
                    f"{found.share_of_bound:.1%}",
                    found.problem or "ok",
                )
            )
    show_table(("output", ">largest error", ">share of bound", "verdict"), rows)
    unchecked = _borrowed_nodes(model) if oracle == _REFERENCE else []
    if oracle == _REFERENCE:
        notice(
            f"{oracle} has known faults, as in pooling, Resize, recurrent layers and older opsets, "
            "so a difference may be its own. ONNX Runtime is the better oracle."
        )
    if unchecked:
        say(
            f"NOT CHECKED: there is no independent oracle for {', '.join(unchecked)}, "
            f"which convolt itself runs through {oracle}."
        )
    if failures:
        say(
            f"FAILED: {failures} of {len(rows)} results differ from {oracle}'s by more "
            "than the accuracy contract allows."
        )
        raise typer.Exit(1)
    verdict = "In the other nodes," if unchecked else "OK:"
    say(f"{verdict} convolt matches {oracle} within the accuracy contract.")


def _borrowed_nodes(model: Model) -> list[str]:
    """Look in the file, since folding leaves no trace of a node in the session's steps."""
    nodes = load(model).graph.all_nodes()
    return [describe(node) for node in nodes if (node.domain, node.op_type) in BORROWED]


def _expected(
    model: Model, samples: Sequence[Feeds], threads: int, use_onnxruntime: bool
) -> tuple[str, list[Sequence[Any]]]:
    oracles = {"ONNX Runtime": open_onnxruntime} if use_onnxruntime else {}
    for name, opener in (oracles | {_REFERENCE: open_reference}).items():
        try:
            return name, list(map(opener(model, samples[0], threads), samples))
        except Exception as error:
            notice(f"{name} cannot run this model: {error}")
    raise ModelError("there is nothing to compare with")
