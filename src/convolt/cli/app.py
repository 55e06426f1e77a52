"""The list of commands, and the one place where errors become messages."""

from __future__ import annotations

import io
import sys
import warnings
from typing import Annotated

import typer

from convolt import __version__
from convolt.cli.bench import bench, tune
from convolt.cli.cache import cache_app, warm
from convolt.cli.demo import demo
from convolt.cli.inspect import inspect
from convolt.cli.optimize import optimize
from convolt.cli.plot import plot
from convolt.cli.profile import profile
from convolt.cli.run import run
from convolt.cli.terminal import notice, say
from convolt.cli.verify import verify
from convolt.errors import ConvoltError

app = typer.Typer(
    help="Run vision models on generated SIMD code.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
for command in (run, verify, demo, inspect, optimize, plot, bench, profile, tune, warm):
    app.command()(command)
app.add_typer(cache_app, name="cache")


def _show_version(is_asked: bool) -> None:
    if is_asked:
        say(f"convolt {__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, help="Show the version.")
    ] = False,
) -> None:
    pass


def main(arguments: list[str] | None = None) -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a name may not fit the encoding
    with warnings.catch_warnings():
        warnings.showwarning = lambda message, *_: notice(f"warning: {message}")
        try:
            app(arguments, prog_name="convolt")
        except OSError as error:
            _fail(f"{error.filename}: {error.strerror}" if error.filename else error)
        except (ConvoltError, MemoryError) as error:
            _fail(error)


def _fail(cause: object) -> None:
    notice(f"error: {cause}")
    sys.exit(1)
