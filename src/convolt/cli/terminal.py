"""Printing. Results go to standard output; notices and progress go to standard error.

Names from models and files are shown as they are, never read as markup or escape codes.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager

from rich import box
from rich.console import Console
from rich.progress import Progress
from rich.table import Column, Table

from convolt.text import printable

_WIDTH_IN_A_PIPE = 200


def _console(*, stderr: bool = False) -> Console:
    console = Console(stderr=stderr, markup=False, highlight=False, emoji=False)
    if not console.is_terminal:
        console.width = _WIDTH_IN_A_PIPE
    return console


def say(text: str) -> None:
    _console().print(printable(text), soft_wrap=True)


def notice(text: str) -> None:
    _console(stderr=True).print(printable(text), soft_wrap=True)


def show_table(headers: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Print a table. A header that starts with ">" is aligned right."""
    columns = [
        Column(
            header.lstrip(">"),
            justify="right" if header.startswith(">") else "left",
            overflow="fold",
        )
        for header in headers
    ]
    table = Table(*columns, box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for row in rows:
        table.add_row(*(printable(str(cell)) for cell in row))
    _console().print(table)


@contextmanager
def progress(description: str, total: int | None = None) -> Iterator[Callable[[], None]]:
    """Show a bar on a terminal, and give the function that advances it."""
    console = _console(stderr=True)
    redirects = _console().is_terminal
    with Progress(
        console=console,
        transient=True,
        disable=not console.is_terminal,
        redirect_stdout=redirects,
        refresh_per_second=4,
    ) as bar:
        task = bar.add_task(description, total=total)
        yield lambda: bar.advance(task)
