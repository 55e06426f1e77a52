"""The tables of operators in docs/models.md. Run this module to refresh them."""

import re
from collections import defaultdict
from pathlib import Path

import numpy as np
import onnx

import convolt.execute  # noqa: F401 (fills the registry)
from convolt.graph import microsoft
from convolt.graph.borrowed import BORROWED
from convolt.graph.nodes import has_body
from convolt.graph.passes.expand_quantized import _EXPANSIONS
from convolt.host import HOST_OPERATORS
from convolt.kernels.epilogue.functions import FUNCTIONS
from convolt.lower.registry import FLOATS, LOWERINGS, NUMBERS

PAGE = Path(__file__).parents[2] / "docs" / "models.md"


def type_names(dtypes):
    if dtypes == NUMBERS:
        return "any number"
    names = [dtype.numpy().name for dtype in dtypes]
    return ", ".join(
        sorted(names, key=lambda name: (name.lstrip("u")[0], np.dtype(name).itemsize, name))
    )


def kernel_table():
    rows = defaultdict(list)
    for name, (entry, *_) in LOWERINGS.items():
        kind = entry.lower.__module__.rpartition(".")[2].replace("_", " ")
        rows[kind, type_names(entry.dtypes)].append(name)
    for name, function in FUNCTIONS.items():
        rows["element-wise", type_names(NUMBERS if function.is_generic else FLOATS)].append(name)
    rows["quantised", "8- and 16-bit integers"] = list(_EXPANSIONS)
    lines = ["| kind | types | operators |", "| --- | --- | --- |"]
    lines += [
        f"| {kind} | {types} | {', '.join(sorted(filter(onnx.defs.has, names)))} |"
        for (kind, types), names in sorted(rows.items())
    ]
    return lines


def other_table():
    in_kernels = {("", name) for name in (*LOWERINGS, *FUNCTIONS, *_EXPANSIONS)}
    on_host = {key for key, (entry, *_) in HOST_OPERATORS.items() if not entry.prefers_body}
    composite = {(s.domain, s.name) for s in onnx.defs.get_all_schemas() if has_body(s)}
    rows = {
        "expanded": (composite | set(microsoft.EXPANSIONS)) - on_host,
        "host": on_host - in_kernels,
        "borrowed": BORROWED,
    }
    lines = ["| how | domain | operators |", "| --- | --- | --- |"]
    for how, keys in rows.items():
        for domain in sorted({domain for domain, _ in keys}):
            names = sorted(name for own, name in keys if own == domain)
            lines.append(f"| {how} | {domain or 'standard'} | {', '.join(names)} |")
    return lines


def refreshed_page():
    page = PAGE.read_text()
    for name, lines in (("operators", kernel_table()), ("other operators", other_table())):
        pattern = rf"(?s)(?<=<!-- {name} -->\n).*?(?=<!-- end -->)"
        page = re.sub(pattern, "\n".join(lines) + "\n", page)
    return page


def test_the_table_is_current():
    assert PAGE.read_text() == refreshed_page()


if __name__ == "__main__":
    PAGE.write_text(refreshed_page())
