"""How exactly a float model or layer is computed."""

from __future__ import annotations

import os

from convolt.errors import InputError

FULL, FAST = PRECISIONS = ("float32", "fast")


def chosen_precision(name: str | None = None) -> str:
    """Return the precision of that name, else the one in CONVOLT_PRECISION, else float32."""
    wanted = (
        os.environ.get("CONVOLT_PRECISION", "").strip().lower() or FULL if name is None else name
    )
    if wanted not in PRECISIONS:
        source = "CONVOLT_PRECISION" if name is None else "precision"
        raise InputError(f"{source} must be {FULL!r} or {FAST!r}, got {wanted!r}")
    return wanted
