"""Draw the speed-ups that suite.py printed, as the README's chart.

It reads the first table of speed-ups in a file, and those right after it that have the same models.
The file may be suite.py's output, or docs/performance.md.
"""

from __future__ import annotations

import argparse
import itertools
import re
from pathlib import Path

from matplotlib.figure import Figure

_TABLE = re.compile(r"^(.+):\n\n\|.*speed-up \|\n.*\n((?:\|.*\n?)+)", re.MULTILINE)
_ROW = re.compile(r"^\| \**(.+?)\** \|.* \**([\d.]+)x\** \|$", re.MULTILINE)
_COLOURS = ("#1f5fa8", "#8db8e6", "#555555", "#aaaaaa")


def read_speedups(text: str) -> dict[str, dict[str, float]]:
    """Return each model's speed-up, by the threads that a table's caption names."""
    tables = [
        (re.search(r"\w+ threads?|$", caption)[0].lower(), dict(_ROW.findall(rows)))
        for caption, rows in _TABLE.findall(text)
    ]
    alike = itertools.takewhile(lambda table: table[1].keys() == tables[0][1].keys(), tables)
    series: dict[str, dict[str, float]] = {}
    for label, rows in alike:
        series.setdefault(label, {name: float(ratio) for name, ratio in rows.items()})
    return series


def draw(series: dict[str, dict[str, float]], title: str) -> Figure:
    first = next(iter(series.values()))
    *models, mean = first
    names = [*sorted(models, key=first.__getitem__, reverse=True), mean]
    figure = Figure(figsize=(9, 3.4), dpi=110, layout="constrained")
    axes, width = figure.subplots(), 0.8 / len(series)
    for number, (label, ratios) in enumerate(series.items()):
        places = [index + (number + 0.5) * width - 0.4 for index in range(len(names))]
        heights, colour = [ratios[name] for name in names], _COLOURS[number % len(_COLOURS)]
        bars = axes.bar(places, heights, width, color=colour, label=label)
        axes.bar_label(bars, fmt="%.1f", fontsize=7)
    axes.axhline(1, color="black", linewidth=0.8, linestyle="--", label="the faster peer")
    axes.set_xticks(range(len(names)), names, rotation=30, ha="right", fontsize=8)
    axes.get_xticklabels()[-1].set_fontweight("bold")
    axes.set_title(title, loc="left", fontsize=11)
    axes.yaxis.set_major_formatter("{x:g}x")
    axes.margins(x=0.01, y=0.1)
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False, ncols=len(series) + 1, fontsize=8, loc="upper right")
    return figure


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tables", type=Path)
    parser.add_argument("picture", type=Path, help="a .png or .svg file")
    parser.add_argument("--title", default="Speed-up over the faster of ONNX Runtime and OpenVINO")
    options = parser.parse_args()
    series = read_speedups(options.tables.read_text("utf-8"))
    if not series:
        parser.error(f"{options.tables} has no table of speed-ups")
    draw(series, options.title).savefig(options.picture)


if __name__ == "__main__":
    main()
