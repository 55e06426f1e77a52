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
from convolt.cli.image_options import ImageOptions, taking_images
from convolt.cli.labels import read_labels, stored_labels
from convolt.cli.meaning import USUAL_THRESHOLD, Meaning, Task
from convolt.cli.options import ModelPath, Precision, Threads, open_session
from convolt.cli.terminal import say
from convolt.errors import InputError
from convolt.inference import InferenceSession
from convolt.precision import FAST, FULL


@taking_images
def run(
    model: ModelPath,
    inputs: Annotated[
        list[Path],
        typer.Argument(metavar="INPUT...", help="Images, .npy or .npz files, or folders of them."),
    ],
    labels: Annotated[
        Path | None,
        typer.Option(
            help="Class names: one per line, JSON, or a Hugging Face config.json. "
            "Default: the model's metadata."
        ),
    ] = None,
    task: Annotated[
        Task | None, typer.Option(help="What the output is, where its shape does not tell.")
    ] = None,
    threshold: Annotated[
        float, typer.Option(min=0, max=1, help="The least score of a box.")
    ] = USUAL_THRESHOLD,
    top: Annotated[int, typer.Option(min=1, help="How many classes to show.")] = 5,
    out: Annotated[
        Path | None,
        typer.Option(help="A .npz or .npy file, a .png picture, .json boxes, or a folder."),
    ] = None,
    pictures: Annotated[
        bool,
        typer.Option(
            "--pictures", help="Fill the --out folder with .png pictures, not .npz files."
        ),
    ] = False,
    boxes: Annotated[
        bool, typer.Option("--boxes", help="Fill the --out folder with boxes, as .json files.")
    ] = False,
    threads: Threads = None,
    precision: Precision = None,
    *,
    images: ImageOptions,
) -> None:
    """Run a model on images or arrays."""
    if pictures and boxes:
        raise InputError("give --pictures or --boxes; a second run can add the other")
    names = read_labels(labels) if labels else None
    paths = [
        file
        for path in inputs
        for file in (files_in(path, skipping=out) if path.is_dir() else [path])
    ]
    is_one_file = out is not None and out.suffix != "" and not out.is_dir()
    if out is not None and is_one_file:
        _check_output_file(out, [model, *paths, *filter(None, [labels])])
    session = open_session(model, threads, precision)
    metadata = session.get_modelmeta().custom_metadata_map
    meaning = Meaning(metadata, names or stored_labels(metadata), bool(names), task, threshold)
    reader = FeedReader(session, images, is_plain=task is Task.image)
    samples = reader.samples(paths)
    reader.describe(samples, say)
    if out is not None and not is_one_file:
        suffix = ".png" if pictures else ".json" if boxes else ".npz"
        drawing = {} if suffix == ".npz" else _drawing_settings(session, meaning)
        settings = (
            reader.settings | drawing | ({} if session.precision == FULL else {"precision": FAST})
        )
        run_batch(session, model, reader, meaning, samples, inputs, out, suffix, settings)
        return
    if out is not None and len(samples) > 1:
        raise InputError(f"{len(samples)} inputs cannot be saved in {out}; give --out a folder")
    has_failed = False
    for sample in samples:
        try:
            _run_one(session, reader, meaning, sample, top, out)
        except FAILURES as error:
            if len(samples) == 1:
                raise
            pass_over(sample, error)
            has_failed = True
    if has_failed:
        raise typer.Exit(1)


def _drawing_settings(session: InferenceSession, meaning: Meaning) -> dict[str, object]:
    """Return what pictures and boxes depend on, less what convolt 0.1 would not have recorded."""
    is_map = len(session.get_outputs()[0].shape) == 4  # whose picture shows no names
    chosen = {
        "task": None if meaning.task is Task.segment else meaning.task,
        "threshold": None if meaning.threshold == USUAL_THRESHOLD else meaning.threshold,
        "labels": meaning.labels if meaning.are_labels_given and not is_map else None,
    }
    return {name: value for name, value in chosen.items() if value is not None}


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
    meaning: Meaning,
    sample: Sample,
    top: int,
    out: Path | None,
) -> None:
    reading = reader.reading(sample)
    feeds = reading.feeds
    start = time.perf_counter()
    outputs = dict(
        zip((port.name for port in session.get_outputs()), session.run(None, feeds), strict=True)
    )
    shapes = ", ".join(str(list(feed.shape)) for feed in feeds.values())
    say(f"{', '.join(map(str, sample))}: {shapes} in {1e3 * (time.perf_counter() - start):.1f} ms")
    if (boxes := meaning.boxes(outputs, reading)) is not None:
        results.show_boxes(boxes, meaning.threshold)
    else:
        meaning.check_labels(list(filter(None, map(results.class_count, outputs.values()))))
        results.show(outputs, meaning.labels, top)
    if out is not None:
        results.save(results.as_saved(outputs, reading, meaning, out), out)
        say(f"Saved {out}")
