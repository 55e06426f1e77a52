"""`convolt verify`."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import onnx_ir as ir
import typer

from convolt.bench.model_engines import (
    Model,
    Runner,
    is_installed,
    open_onnxruntime,
    open_reference,
    witnesses_of,
)
from convolt.cli.batch import files_in
from convolt.cli.feeds import FeedReader, Feeds, given_or_random
from convolt.cli.gain import Gain
from convolt.cli.image_options import ImageOptions, taking_images
from convolt.cli.options import ModelPath, Precision, Shapes, Threads, open_session
from convolt.cli.results import class_count
from convolt.cli.terminal import notice, progress, say, show_table
from convolt.errors import InputError, ModelError
from convolt.graph import load
from convolt.graph.borrowed import BORROWED
from convolt.graph.nodes import describe
from convolt.inference import InferenceSession
from convolt.precision import FULL
from convolt.verdicts import Judge, Verdict, Witnesses, kind_of

_REFERENCE = "onnx.reference"


@taking_images
def verify(
    model: ModelPath,
    inputs: Annotated[
        list[Path] | None,
        typer.Argument(
            metavar="[INPUT]...",
            help="Images, .npy or .npz files, or folders of them. Default: seeded random input.",
        ),
    ] = None,
    shape: Shapes = None,
    tolerance: Annotated[
        float | None,
        typer.Option(
            min=0,
            help="The largest error, as a share of an output's largest value. "
            "Default: what is fair for the kind of model.",
        ),
    ] = None,
    top: Annotated[int, typer.Option(min=1, help="How many best classes to compare.")] = 5,
    threads: Threads = None,
    precision: Precision = None,
    *,
    images: ImageOptions,
) -> None:
    """Compare convolt with ONNX Runtime, or else onnx.reference, by a rule fair to the model."""
    paths = [
        f for path in inputs or () for f in (files_in(path, None) if path.is_dir() else [path])
    ]
    session = open_session(model, threads, precision)
    reader = FeedReader(session, images)
    samples: Iterable[Feeds]
    if paths and not shape:
        files = reader.samples(paths)
        reader.describe(files, notice)
        # A folder may hold more than memory does.
        samples, names = map(reader.read, files), [str(sample[0]) for sample in files]
    else:
        samples, names = given_or_random(session, paths, shape, images), []
    use_onnxruntime = is_installed("onnxruntime")
    check(
        session,
        model,
        samples,
        use_onnxruntime=use_onnxruntime,
        names=names,
        tolerance=tolerance,
        top=top,
    )


def check(
    session: InferenceSession,
    model: Model,
    samples: Iterable[Feeds],
    *,
    use_onnxruntime: bool,
    names: Sequence[str] = (),
    tolerance: float | None = None,
    top: int = 5,
) -> None:
    """Print how each output compares, and exit with status 1 if any fails its rule."""
    loaded = load(model)
    kind, borrowed = kind_of(loaded, session.precision), _borrowed_nodes(loaded)
    del loaded  # it holds the weights once more
    outputs = [port.name for port in session.get_outputs()]
    oracle, judge = "", None
    rows, verdicts = [], []
    gain = None if session.precision == FULL else Gain(session, model)
    with progress("Checking"):
        for number, feeds in enumerate(samples):
            actual = session.run(None, feeds)
            if gain is not None:
                gain.take(feeds, actual)
            if judge is None:
                oracle, peer, witnesses, expected = _open_oracle(
                    model, feeds, session.threads, use_onnxruntime
                )
                judge = Judge(kind, witnesses, tolerance)
            else:
                expected = _asking(oracle, peer, feeds, names[number : number + 1])
            found = judge.verdicts(feeds, actual, expected)
            verdicts += found
            source = names[number : number + 1] if len(names) > 1 else []
            for index, (name, verdict) in enumerate(zip(outputs, found, strict=True)):
                is_scores = index not in kind.selected
                agreement = _top_agreement(actual[index], expected[index], top) if is_scores else ""
                rows.append((*source, name, *_figures(verdict), agreement, *_outcome(verdict)))
    headers = ("output", ">largest error", ">share of bound", "best classes", "rule", "verdict")
    show_table(("input", *headers) if len(names) > 1 else headers, rows)
    if gain is not None:
        say(gain.summary())
    _conclude(oracle, verdicts, borrowed if oracle == _REFERENCE else [])


def _conclude(oracle: str, verdicts: Sequence[Verdict], unchecked: Sequence[str]) -> None:
    if unchecked:
        say(
            f"NOT CHECKED: there is no independent oracle for {', '.join(unchecked)}, "
            f"which convolt itself runs through {oracle}."
        )
    if failures := [verdict for verdict in verdicts if verdict.problem]:
        if oracle == _REFERENCE:
            notice(
                f"{oracle} has known faults, as in pooling, Resize, recurrent layers and older "
                "opsets, so a difference may be its own. ONNX Runtime is the better oracle."
            )
        say(
            f"FAILED: {len(failures)} of {len(verdicts)} results differ from {oracle}'s by more "
            f"than {_rules(failures)} allows."
        )
        raise typer.Exit(1)
    opening = "In the other nodes," if unchecked else "OK:"
    say(f"{opening} convolt matches {oracle} within {_rules(verdicts)}.")


def _rules(verdicts: Sequence[Verdict]) -> str:
    return " or ".join(dict.fromkeys(verdict.rule.phrase for verdict in verdicts))


def _figures(verdict: Verdict) -> tuple[str, str]:
    error, share = verdict.comparison.largest_error, verdict.comparison.share_of_bound
    return "" if math.isnan(error) else f"{error:.2g}", "" if math.isnan(share) else f"{share:.1%}"


def _outcome(verdict: Verdict) -> tuple[str, str]:
    return verdict.rule.name, verdict.problem or "ok"


def _top_agreement(actual: Any, expected: Any, top: int) -> str:
    """Say how many of the peer's best classes are among convolt's, if an output scores classes."""
    if not class_count(expected) or np.shape(actual) != expected.shape or not expected.size:
        return ""
    ours, theirs = (
        np.argsort(-scores.reshape(scores.shape[:2]), kind="stable")
        for scores in (actual, expected)
    )
    counts = dict.fromkeys((1, min(top, expected.shape[1])))
    shared = [(ours[:, :k, None] == theirs[:, None, :k]).sum() for k in counts]
    return ", ".join(f"top-{k} {n}/{k * len(ours)}" for k, n in zip(counts, shared, strict=True))


def _borrowed_nodes(model: ir.Model) -> list[str]:
    """Look in the file, since folding leaves no trace of a node in the session's steps."""
    nodes = model.graph.all_nodes()
    return [describe(node) for node in nodes if (node.domain, node.op_type) in BORROWED]


def _open_oracle(
    model: Model, feeds: Feeds, threads: int, use_onnxruntime: bool
) -> tuple[str, Runner, Witnesses, Sequence[Any]]:
    """Return the first oracle that can run the feeds: its name, itself, and its results."""
    oracles = {"ONNX Runtime": open_onnxruntime} if use_onnxruntime else {}
    for name, opener in (oracles | {_REFERENCE: open_reference}).items():
        try:
            peer = opener(model, feeds, threads)
            return name, peer, witnesses_of(opener, peer, model, threads), peer(feeds)
        except Exception as error:
            notice(f"{name} cannot run this model: {error}")
    raise ModelError("there is nothing to compare with")


def _asking(oracle: str, peer: Runner, feeds: Feeds, source: Sequence[str]) -> Sequence[Any]:
    try:
        return peer(feeds)
    except Exception as error:
        raise InputError(f"{oracle} cannot run {''.join(source) or 'an input'}: {error}") from error
