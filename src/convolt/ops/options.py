"""Options as the key of a plan."""

from __future__ import annotations

import marshal
import numbers
from collections.abc import Sequence
from typing import Any

_PLAIN = frozenset({int, float, bool, str, type(None)})
_WITHOUT_REFERENCES = 2  # later versions of the format also depend on which objects are shared


def plain(value: Any) -> Any:
    """Return options as Python's own numbers, text and tuples, which nothing can change later.

    Anything else is left for the operator to refuse by name.
    """
    if type(value) in _PLAIN:
        return value
    if isinstance(value, str):
        return str.__str__(value)
    if isinstance(value, (tuple, list, Sequence)):
        return tuple([item if type(item) in _PLAIN else plain(item) for item in value])
    if hasattr(value, "tolist"):
        return plain(value.tolist()) if value.ndim else value.tolist()
    if isinstance(value, numbers.Real):
        return int(value) if isinstance(value, numbers.Integral) else float(value)
    return value


def is_plain(value: Any) -> bool:
    """Return whether options are all Python's own. Of an array, a key would hold just the bytes."""
    return all(map(is_plain, value)) if type(value) in (tuple, list) else type(value) in _PLAIN


def exact_key(options: tuple[Any, ...]) -> bytes | None:
    """Return what equals the key of plain options only if values and types are the same.

    Options cannot be their own key: 1, 1.0 and True are equal, but not equally valid.
    """
    try:
        return marshal.dumps(options, _WITHOUT_REFERENCES)
    except ValueError:
        return None
