"""The instruction sets. Each is one file here, which defines an `ISA` and is found by that."""

from __future__ import annotations

import importlib
import pkgutil

from convolt.codegen.isa.base import Isa

__all__ = ["Isa", "known_isas"]


def known_isas() -> list[Isa]:
    """Return them all, widest and richest first."""
    names = (f"{__name__}.{found.name}" for found in pkgutil.iter_modules(__path__))
    isas = [module.ISA for module in map(importlib.import_module, names) if hasattr(module, "ISA")]
    return sorted(isas, key=lambda isa: (-isa.vector_bytes, -len(isa.required)))
