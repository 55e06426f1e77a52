"""Run a model over many files into a folder, in a way that survives being killed."""

from __future__ import annotations

import hashlib
import json
from collections import Counter, deque
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

import typer
from PIL import Image

from convolt.cli import results
from convolt.cli.feeds import FeedReader, Feeds, Sample
from convolt.cli.terminal import notice, progress, say
from convolt.errors import ConvoltError, InputError
from convolt.files import writing
from convolt.inference import InferenceSession

_RECORD = ".convolt-run.json"
_READ_AHEAD = 4


def files_in(folder: Path, skipping: Path | None) -> list[Path]:
    """Return the images and arrays below a folder, except hidden ones and earlier results."""
    readable = {
        suffix for suffix, kind in Image.registered_extensions().items() if kind in Image.OPEN
    }
    files = [
        path
        for path in sorted(folder.rglob("*"))
        if path.suffix.lower() in readable | {".npy", ".npz"}
        and path.is_file()
        and not any(part.startswith(".") for part in path.relative_to(folder).parts)
        and not (
            skipping
            and skipping.resolve() in path.resolve().parents
            and folder.resolve() in skipping.resolve().parents
        )
    ]
    if not files:
        raise InputError(f"{folder} holds no images or arrays")
    return files


def run_batch(
    session: InferenceSession,
    model: Path,
    reader: FeedReader,
    samples: Sequence[Sample],
    given: Sequence[Path],
    out: Path,
    suffix: str,
    settings: Mapping[str, str | None],
) -> None:
    """Save a result for each sample that has none yet. Report and pass over files that fail."""
    targets = [out / f"{_relative_name(sample[0], given)}{suffix}" for sample in samples]
    if clashes := [target for target, count in Counter(targets).items() if count > 1]:
        raise InputError(
            f"several inputs would be saved as {clashes[0]}; give their common folder instead"
        )
    if any(path.is_dir() and path.resolve() == out.resolve() for path in given):
        raise InputError(f"--out {out} is an input folder; choose another")
    _claim(out, model, settings)
    pending = [
        (sample, target)
        for sample, target in zip(samples, targets, strict=True)
        if not _is_done(sample, target)
    ]
    names, failures = [port.name for port in session.get_outputs()], 0
    with progress("Running", len(pending)) as advance:
        for (sample, target), feeds in zip(
            pending, _read_ahead(reader, [s for s, _ in pending]), strict=True
        ):
            try:
                outputs = session.run(None, feeds.result())
            except (ConvoltError, OSError) as error:
                notice(f"skipped {sample[0]}: {error}")
                failures += 1
            else:
                target.parent.mkdir(parents=True, exist_ok=True)
                results.save(dict(zip(names, outputs, strict=True)), target)
            advance()
    say(
        f"{len(pending) - failures} saved in {out}, {len(samples) - len(pending)} "
        f"already there, {failures} failed"
    )
    if failures:
        raise typer.Exit(1)


def _claim(out: Path, model: Path, settings: Mapping[str, str | None]) -> None:
    """Record what the folder's results come from, so that a later run never mixes in others."""
    with model.open("rb") as file:
        digest = hashlib.file_digest(file, "sha256").hexdigest()
    record = json.dumps({"model": digest, **settings}).encode()
    if not (out / _RECORD).exists():
        out.mkdir(parents=True, exist_ok=True)
        with writing(out / _RECORD) as file:
            file.write(record)
    elif (out / _RECORD).read_bytes() != record:
        raise InputError(
            f"{out} holds results of another model or other options; choose another folder"
        )


def _is_done(sample: Sample, target: Path) -> bool:
    return target.exists() and all(
        path.exists() and path.stat().st_mtime <= target.stat().st_mtime for path in sample
    )


def _relative_name(path: Path, given: Sequence[Path]) -> Path:
    folder = next((folder for folder in given if folder in path.parents), path.parent)
    return path.relative_to(folder)


def _read_ahead(reader: FeedReader, samples: Sequence[Sample]) -> Iterator[Future[Feeds]]:
    """Decode the next few samples on another thread while the model runs."""
    with ThreadPoolExecutor(2) as decoders:
        queue: deque[Future[Feeds]] = deque()
        for sample in samples:
            queue.append(decoders.submit(reader.read, sample))
            if len(queue) > _READ_AHEAD:
                yield queue.popleft()
        yield from queue
