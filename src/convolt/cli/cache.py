"""`convolt cache` and `convolt warm`."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

import typer

from convolt.cli.feeds import feeds_for
from convolt.cli.options import ModelPath, Precision, Shapes, Threads
from convolt.cli.terminal import notice, progress, say
from convolt.codegen import cache
from convolt.errors import InputError
from convolt.inference import SessionOptions, archive
from convolt.inference.opening import Recipe, store_model
from convolt.precision import chosen_precision

cache_app = typer.Typer(
    help="Look after the cache of code and stored models.", no_args_is_help=True
)


@cache_app.command()
def info() -> None:
    """Show where the cache is, and how large."""
    kernels = _usage("kernels", cache.entries(), cache.MOST_BYTES)
    models = _usage("models", cache.entries(archive.SUFFIX), archive.MOST_BYTES)
    say(f"{cache.folder()}: {kernels}; {models}")


@cache_app.command()
def clear() -> None:
    """Delete the cached code and the stored models."""
    kernels, models = cache.clear(), cache.clear(archive.SUFFIX)
    say(f"Deleted {kernels} kernels and {models} models from {cache.folder()}")


def warm(
    model: ModelPath, shape: Shapes = None, threads: Threads = None, precision: Precision = None
) -> None:
    """Store a model's code, plans and weights, so that later processes start quickly."""
    recipe = Recipe(
        model, SessionOptions(), threads, None, frozenset(), chosen_precision(precision)
    )
    with progress("Compiling"):
        is_stored = store_model(recipe, lambda ports: feeds_for(ports, shape))
    if not is_stored:
        if not cache.entries():
            raise InputError(f"nothing could be written to {cache.folder()}; set CONVOLT_CACHE")
        notice("only the code is cached: a stored model must run in kernels alone, as one plan")
    info()


def _usage(kind: str, entries: Sequence[Path], most_bytes: int) -> str:
    used = sum(path.stat().st_size for path in entries) / 2**20
    return f"{len(entries)} {kind}, {used:.1f} of at most {most_bytes // 2**20} MiB"
