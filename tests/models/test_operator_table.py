"""The table of operators in docs/models.md. Run this module to refresh it."""

import re
from collections import defaultdict
from pathlib import Path

import onnx

import convolt.execute  # noqa: F401 (fills the registry)
from convolt.graph.passes.expand_quantized import _EXPANSIONS
from convolt.kernels.functions import FUNCTIONS
from convolt.plan.registry import FLOATS, LOWERINGS, NUMBERS

PAGE = Path(__file__).parents[2] / "docs" / "models.md"


def refreshed_page():
    rows = defaultdict(list)
    for name, (entry, *_) in LOWERINGS.items():
        kind = entry.lower.__module__.rpartition(".")[2].replace("_", " ")
        types = {FLOATS: "float32, float16", NUMBERS: "any number"}
        rows[kind, types.get(entry.dtypes, "float32, float16, int8, uint8")].append(name)
    rows["element-wise", "float32, float16, bool"] = list(FUNCTIONS)
    rows["quantised", "8- and 16-bit integers"] = list(_EXPANSIONS)
    lines = ["| kind | types | operators |", "| --- | --- | --- |"]
    lines += [
        f"| {kind} | {types} | {', '.join(sorted(filter(onnx.defs.has, names)))} |"
        for (kind, types), names in sorted(rows.items())
    ]
    return re.sub(
        r"(?s)(?<=<!-- operators -->\n).*(?=<!-- end -->)",
        "\n".join(lines) + "\n",
        PAGE.read_text(),
    )


def test_the_table_is_current():
    assert PAGE.read_text() == refreshed_page()


if __name__ == "__main__":
    PAGE.write_text(refreshed_page())
