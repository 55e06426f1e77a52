"""Run a model over many files into a folder, in a way that survives being killed."""

from __future__ import annotations

import errno
import itertools
import json
import os
from collections import Counter, deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from enum import Enum, auto
from pathlib import Path
from typing import NamedTuple

import typer
from PIL import Image

from convolt.cli import results
from convolt.cli.feeds import FeedReader, Reading, Sample
from convolt.cli.meaning import Meaning
from convolt.cli.sources import Journal, Source, digest_of
from convolt.cli.terminal import notice, progress, say
from convolt.errors import ConvoltError, InputError
from convolt.files import writing
from convolt.graph.external_data import external_files
from convolt.inference import InferenceSession

FAILURES = (ConvoltError, OSError, MemoryError)
"""What one bad sample can raise."""

_RECORD = ".convolt-run.json"
_READ_AHEAD = 4
_ENDS_A_RUN = (
    errno.ENOSPC,
    errno.EDQUOT,
    errno.EROFS,
    errno.EPIPE,
)  # no later file would do better


class _Found(Enum):
    """What stands in the place of a sample's result."""

    NOTHING = auto()
    DONE = auto()
    OUTDATED = auto()
    UNKNOWN = auto()
    """A file that is not in the journal, as are all that convolt 0.1 wrote."""


class _Job(NamedTuple):
    found: _Found
    source: Source
    reading: Reading | None
    """None if the result is there already."""


def files_in(folder: Path, skipping: Path | None) -> list[Path]:
    """Return the images and arrays below a folder, except hidden ones and earlier results."""
    suffixes = {".npy", ".npz"} | {
        suffix for suffix, kind in Image.registered_extensions().items() if kind in Image.OPEN
    }

    def report(error: OSError) -> None:
        notice(f"warning: cannot list {error.filename}: {error.strerror}")

    def is_entered(path: Path) -> bool:
        if path.name.startswith(".") or (skipping and path.resolve() == skipping.resolve()):
            return False
        if path.is_symlink():
            notice(f"warning: {path} is a link to a folder, and is not followed")
        return True

    files = []
    for parent, folders, names in os.walk(folder, onerror=report):
        folders[:] = [name for name in folders if is_entered(Path(parent, name))]
        files += [
            path
            for path in (Path(parent, name) for name in names if not name.startswith("."))
            # A broken link stays, to be reported. Reading a pipe would wait for ever.
            if path.suffix.lower() in suffixes
            and (os.path.isfile(path) or not os.path.exists(path))  # noqa: PTH110, PTH113 (never raise)
        ]
    if not files:
        raise InputError(f"{folder} holds no images or arrays")
    return sorted(files)


def pass_over(sample: Sample, error: Exception) -> None:
    """Report why a sample failed, or raise that if the others would fail too."""
    if isinstance(error, OSError) and error.errno in _ENDS_A_RUN:
        raise error
    notice(f"skipped {sample[0]}: {error}")


def run_batch(
    session: InferenceSession,
    model: Path,
    reader: FeedReader,
    meaning: Meaning,
    samples: Sequence[Sample],
    given: Sequence[Path],
    out: Path,
    suffix: str,
    settings: Mapping[str, object],
) -> None:
    """Save a result for each sample that has none yet. Report and pass over files that fail."""
    targets = [out / f"{_relative_name(sample[0], given)}{suffix}" for sample in samples]
    if clashes := [target for target, count in Counter(targets).items() if count > 1]:
        raise InputError(
            f"several inputs would be saved as {clashes[0]}; give their common folder instead"
        )
    if any(path.is_dir() and path.resolve() == out.resolve() for path in given):
        raise InputError(f"--out {out} is an input folder; choose another")
    journal = _claim(out, model, settings)

    def prepare(sample: Sample, target: Path) -> _Job:
        source = journal.describe(sample)
        found = _look_at(target, source, journal)
        return _Job(found, source, None if found is _Found.DONE else reader.reading(sample))

    pairs = list(zip(samples, targets, strict=True))
    saved = failed = 0
    with progress("Running", len(pairs)) as advance:
        for (sample, target), job in zip(pairs, _read_ahead(prepare, pairs), strict=True):
            try:
                saved += _finish(job.result(), session, meaning, sample, target, journal)
            except FAILURES as error:
                pass_over(sample, error)
                failed += 1
            advance()
    say(f"{saved} saved in {out}, {len(pairs) - saved - failed} already there, {failed} failed")
    if failed:
        raise typer.Exit(1)


def _claim(out: Path, model: Path, settings: Mapping[str, object]) -> Journal:
    """Record what the folder's results come from, so that a later run never mixes in others."""
    record = json.dumps({"model": digest_of([model]), **settings}).encode()
    if not (out / _RECORD).exists():
        out.mkdir(parents=True, exist_ok=True)
        with writing(out / _RECORD) as file:
            file.write(record)
    journal = Journal(out, digest_of(external_files(model)))
    if (out / _RECORD).read_bytes() != record or journal.has_other_weights():
        raise InputError(
            f"{out} holds results of another model or other options; choose another folder"
        )
    return journal


def _look_at(target: Path, source: Source, journal: Journal) -> _Found:
    if not target.exists():
        return _Found.NOTHING
    earlier = journal.source_of(target)
    if earlier is None:
        return _Found.UNKNOWN
    if earlier.digest == source.digest:
        return _Found.DONE
    if earlier.paths == source.paths:
        return _Found.OUTDATED
    raise _taken(target, f"another file, {earlier.paths[0]}")


def _finish(
    job: _Job,
    session: InferenceSession,
    meaning: Meaning,
    sample: Sample,
    target: Path,
    journal: Journal,
) -> bool:
    """Return whether a result had to be saved."""
    if job.reading is None:
        return False
    names = [port.name for port in session.get_outputs()]
    outputs = dict(zip(names, session.run(None, job.reading.feeds), strict=True))
    result = results.as_saved(outputs, job.reading, meaning, target)
    if job.found is _Found.UNKNOWN:
        if results.is_in(result, target):
            journal.note(target, job.source)
            return False
        if all(path.stat().st_mtime <= target.stat().st_mtime for path in sample):
            raise _taken(target, "something else")
        # Either the input has changed, or this is the result of a namesake.
        notice(f"{target} differs from the new result, and is kept as {_set_aside(target)}")
    target.parent.mkdir(parents=True, exist_ok=True)
    results.save(result, target)
    journal.note(target, job.source)
    if job.found is _Found.OUTDATED:
        notice(f"replaced {target}, because {sample[0]} has changed")
    return True


def _taken(target: Path, origin: str) -> InputError:
    return InputError(f"{target} is the result of {origin}; delete it, or choose another folder")


def _set_aside(path: Path) -> Path:
    names = (path.with_name(f"{path.name}.old{number or ''}") for number in itertools.count())
    return path.rename(next(name for name in names if not name.exists()))


def _relative_name(path: Path, given: Sequence[Path]) -> Path:
    folder = next((folder for folder in given if folder in path.parents), path.parent)
    return path.relative_to(folder)


def _read_ahead(
    prepare: Callable[[Sample, Path], _Job], pairs: Sequence[tuple[Sample, Path]]
) -> Iterator[Future[_Job]]:
    """Decode the next few samples on another thread while the model runs."""
    with ThreadPoolExecutor(2) as decoders:
        queue: deque[Future[_Job]] = deque()
        for pair in pairs:
            queue.append(decoders.submit(prepare, *pair))
            if len(queue) > _READ_AHEAD:
                yield queue.popleft()
        yield from queue
