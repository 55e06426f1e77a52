"""Read benchmark cases, from Paddle's operator benchmark files or from plain JSON."""

from __future__ import annotations

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from convolt.errors import InputError

_WORDS = {"True": True, "False": False, "None": None}
_NUMBER = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?L?")
_BRACKETS = {"[": "]", "(": ")"}
_DTYPES = {
    "cpu": ("float16", "float32", "float64"),
    "cuda": ("bfloat16", "float16", "float32", "float64"),
}


@dataclass(frozen=True)
class Case:
    op: str
    fields: Mapping[str, Any]
    """Shapes and options, under Paddle's names."""
    dtype: str
    atol: float | None


def read_entries(path: Path) -> list[Any]:
    """Return the file's cases, not yet looked into, so that a bad one spoils no other."""
    try:
        entries = json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is not valid JSON: {error}") from error
    entries = [entries] if isinstance(entries, dict) else entries
    if not isinstance(entries, list) or not entries:
        raise InputError(f"{path} must hold a list of cases")
    return entries


def parse_case(entry: Any, unknown_dim: int, device: str = "cpu") -> Case:
    if not isinstance(entry, dict) or not isinstance(entry.get("op"), str):
        raise InputError("field 'op': a case must be an object that names its operator")
    atol, dtype = entry.get("atol"), entry.get("dtype", "float32")
    if not isinstance(atol, int | float | None):
        raise InputError(f"field 'atol': expected a number, got {atol!r}")
    if "param_info" not in entry:
        fields = {
            name: value
            for name, value in entry.items()
            if name not in ("op", "atol", "dtype", "config_id")
        }
    elif isinstance(entry["param_info"], dict):
        fields = {name: _paddle_field(name, info) for name, info in entry["param_info"].items()}
        dtype = entry["param_info"].get("x", {}).get("dtype", dtype)
    else:
        raise InputError("field 'param_info': expected an object")
    if dtype not in _DTYPES[device]:
        raise InputError(
            f"field 'dtype': expected one of {', '.join(_DTYPES[device])}, got {dtype!r}"
        )
    for name in {"x", "weight"} & set(fields):
        shape = fields[name]
        if not isinstance(shape, list) or not all(
            type(n) is int and (n > 0 or n == -1) for n in shape
        ):
            raise InputError(f"field {name!r}: expected a shape, got {shape!r}")
        fields[name] = tuple(unknown_dim if size == -1 else size for size in shape)
    return Case(
        entry["op"],
        {name: value for name, value in sorted(fields.items()) if value is not None},
        dtype,
        atol,
    )


def _paddle_field(name: str, info: Any) -> Any:
    if not isinstance(info, dict) or not {"shape", "value"} & set(info):
        raise InputError(f"field {name!r}: expected an object with a shape or a value")
    text = info.get("shape", info.get("value"))
    try:
        return _literal(text) if isinstance(text, str) else text
    except (ValueError, RecursionError) as error:
        raise InputError(f"field {name!r}: cannot read {text!r}") from error


def _literal(text: str) -> Any:
    """Read a value as Python 2 printed it. Nothing is evaluated."""
    text = text.strip()
    if text[:1] in _BRACKETS:
        if text[-1] != _BRACKETS[text[0]]:
            raise ValueError("a bracket is not closed")
        plain = re.sub(r"(?<=\d)L", "", text).replace("(", "[").replace(")", "]")
        return json.loads(re.sub(r",\s*]", "]", plain))
    if _NUMBER.fullmatch(text):
        number = text.removesuffix("L")
        return int(number) if number.lstrip("+-").isdigit() else float(number)
    return _WORDS.get(text, text)
