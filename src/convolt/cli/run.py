"""`convolt run`."""

from __future__ import annotations

import time
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

import typer

from convolt.cli import results
from convolt.cli.batch import FAILURES, files_in, pass_over, run_batch
from convolt.cli.feeds import FeedReader, Sample
from convolt.cli.labels import read_labels, stored_labels
from convolt.cli.options import Mean, ModelPath, Size, Std, Threads, open_session
from convolt.cli.terminal import say
from convolt.errors import InputError
from convolt.inference import InferenceSession


def run(
    model: ModelPath,
    inputs: Annotated[
        list[Path],
        typer.Argument(metavar="INPUT...", help="Images, .npy or .npz files, or folders of them."),
    ],
    size: Size = None,
    mean: Mean = None,
    std: Std = None,
    labels: Annotated[
        Path | None,
        typer.Option(help="Class names, one per line or as JSON. Default: the model's metadata."),
    ] = None,
    top: Annotated[int, typer.Option(min=1, help="How many classes to show.")] = 5,
    out: Annotated[
        Path | None,
        typer.Option(help="A .npz or .npy file, a .png picture of a segmentation, or a folder."),
    ] = None,
    pictures: Annotated[
        bool,
        typer.Option(
            "--pictures", help="Fill the --out folder with .png pictures, not .npz files."
        ),
    ] = False,
    threads: Threads = None,
) -> None:
    """Run a model on images or arrays."""
    names = read_labels(labels) if labels else None
    paths = [
        file
        for path in inputs
        for file in (files_in(path, skipping=out) if path.is_dir() else [path])
    ]
    is_one_file = out is not None and out.suffix != "" and not out.is_dir()
    if out is not None and is_one_file:
        _check_output_file(out, [model, *paths])
    session = open_session(model, threads)
    reader = FeedReader(session, size, mean, std)
    samples = reader.samples(paths)
    reader.describe(samples, say)
    if out is not None and not is_one_file:
        settings = {"size": size, "mean": mean, "std": std}
        run_batch(
            session, model, reader, samples, inputs, out, ".png" if pictures else ".npz", settings
        )
        return
    if out is not None and len(samples) > 1:
        raise InputError(f"{len(samples)} inputs cannot be saved in {out}; give --out a folder")
    has_failed = False
    for sample in samples:
        try:
            _run_one(session, reader, sample, names, top, out)
        except FAILURES as error:
            if len(samples) == 1:
                raise
            pass_over(sample, error)
            has_failed = True
    if has_failed:
        raise typer.Exit(1)


def _check_output_file(out: Path, sources: Sequence[Path]) -> None:
    if out.suffix.lower() not in results.SUFFIXES:
        raise InputError(
            f"--out must be a folder, or end in {', '.join(results.SUFFIXES)}; got {out}"
        )
    if out.resolve() in [source.resolve() for source in sources]:
        raise InputError(f"--out {out} would overwrite an input")


def _run_one(
    session: InferenceSession,
    reader: FeedReader,
    sample: Sample,
    labels: Sequence[str] | None,
    top: int,
    out: Path | None,
) -> None:
    feeds = reader.read(sample)
    start = time.perf_counter()
    outputs = dict(
        zip((port.name for port in session.get_outputs()), session.run(None, feeds), strict=True)
    )
    shapes = ", ".join(str(list(feed.shape)) for feed in feeds.values())
    say(f"{', '.join(map(str, sample))}: {shapes} in {1e3 * (time.perf_counter() - start):.1f} ms")
    counts = [count for count in map(results.class_count, outputs.values()) if count]
    if labels is not None and counts and len(labels) not in counts:
        raise InputError(
            f"--labels has {len(labels)} names, but the model scores {counts[0]} classes"
        )
    results.show(outputs, labels or stored_labels(session.get_modelmeta().custom_metadata_map), top)
    if out is not None:
        results.save(results.as_saved(outputs, feeds, out), out)
        say(f"Saved {out}")
