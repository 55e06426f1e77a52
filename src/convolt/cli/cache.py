"""`convolt cache` and `convolt warm`."""

from __future__ import annotations

import typer

from convolt.cli.feeds import random_feeds
from convolt.cli.options import ModelPath, Precision, Shapes, Threads, open_session
from convolt.cli.terminal import progress, say
from convolt.codegen import cache
from convolt.errors import InputError

cache_app = typer.Typer(help="Look after the cache of generated code.", no_args_is_help=True)


@cache_app.command()
def info() -> None:
    """Show where the cache is, and how large."""
    sizes = [path.stat().st_size for path in cache.entries()]
    used, limit = sum(sizes) / 2**20, cache.MOST_BYTES // 2**20
    say(f"{cache.folder()}: {len(sizes)} kernels, {used:.1f} of at most {limit} MiB")


@cache_app.command()
def clear() -> None:
    """Delete the cached code."""
    say(f"Deleted {cache.clear()} kernels from {cache.folder()}")


def warm(
    model: ModelPath, shape: Shapes = None, threads: Threads = None, precision: Precision = None
) -> None:
    """Compile a model into the cache, so that later processes on this kind of CPU start quickly."""
    session = open_session(model, threads, precision)
    with progress("Compiling"):
        session.run(None, random_feeds(session, shape))
    if not cache.entries():
        raise InputError(f"nothing could be written to {cache.folder()}; set CONVOLT_CACHE")
    info()
