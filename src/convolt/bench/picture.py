"""Draw records as a roofline and bars."""

from __future__ import annotations

import io
from collections.abc import Sequence

import numpy as np
from matplotlib.figure import Figure

from convolt.bench.records import Record
from convolt.bench.roofline import Roofline
from convolt.text import printable

_COLOURS = {
    "convolt": "C3",
    "torch": "C1",
    "onnxruntime": "C0",
    "openvino": "C4",
    "opencv": "C2",
    "paddle": "C9",
}


def draw(records: Sequence[Record], roofline: Roofline, kind: str) -> bytes:
    """Return the picture in a format such as png or svg."""
    cases = list(dict.fromkeys((record["case"], record["op"]) for record in records))
    engines = list(dict.fromkeys(record["engine"] for record in records))
    figure = Figure(
        (12, max(4.5, 1 + 0.11 * len(cases) * (len(engines) + 1))), layout="constrained"
    )
    roof, bars = figure.subplots(1, 2)

    intensities = [record["flops"] / record["bytes"] for record in records if record["flops"]] or [
        1.0
    ]
    span = np.geomspace(min(*intensities, 0.5) / 2, max(*intensities, 50) * 2, 200)
    for size, name, style in ((2**20, "cache", ":"), (2**29, "memory", "-")):
        gbs = roofline.gbs(size)
        roof.loglog(
            span,
            np.minimum(roofline.gflops, span * gbs),
            f"k{style}",
            lw=1,
            label=f"{name}, {gbs:.0f} GB/s",
        )
    for number, engine in enumerate(engines):
        own = [record for record in records if record["engine"] == engine]
        working = [record for record in own if record["flops"]]
        points = [r["flops"] / r["bytes"] for r in working], [r["gflops"] for r in working]
        roof.scatter(*points, s=22, color=_COLOURS[engine], label=engine, zorder=3)
        rows = [
            cases.index((r["case"], r["op"]))
            + (number - (len(engines) - 1) / 2) * 0.8 / len(engines)
            for r in own
        ]
        bars.barh(
            rows, [100 * r["roofline"] for r in own], 0.8 / len(engines), color=_COLOURS[engine]
        )
    roof.set(
        xlabel="FLOPs per byte",
        ylabel="GFLOP/s",
        title=f"Roofline: FMA peak {roofline.gflops:.0f} GFLOP/s",
    )
    roof.legend(loc="lower right")
    bars.set_yticks(
        range(len(cases)), [printable(f"{case} {op}") for case, op in cases], parse_math=False
    )
    bars.axvline(100, color="k", lw=1)
    bars.set(xlabel="% of the roofline", title="Longer is faster")
    bars.invert_yaxis()
    picture = io.BytesIO()
    figure.savefig(picture, format=kind, dpi=80)
    return picture.getvalue()
