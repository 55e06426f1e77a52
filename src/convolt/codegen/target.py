"""The CPU that code is generated for."""

from __future__ import annotations

import functools
import os
from collections.abc import Collection, Iterable
from dataclasses import dataclass

import llvmlite.binding as llvm

from convolt import system
from convolt.codegen.isa import Isa, known_isas
from convolt.errors import ConvoltError, InputError

_DEFAULT_L2_BYTES = 512 * 1024


@dataclass(frozen=True)
class Target:
    """A CPU, held to one of its instruction sets."""

    isa: Isa
    cpu: str
    features: str
    l2_bytes: int
    has_spare_adders: bool
    """Whether vector additions have units of their own, with enough registers to feed them."""

    @property
    def name(self) -> str:
        return self.isa.name

    @property
    def vector_bytes(self) -> int:
        return self.isa.vector_bytes

    @property
    def registers(self) -> int:
        return self.isa.registers

    def has(self, feature: str) -> bool:
        """Return whether code may use one of the instruction set's `optional` features."""
        return f"+{feature}" in self.features.split(",")

    def __str__(self) -> str:
        return self.name


@functools.cache
def runnable_targets() -> tuple[Target, ...]:
    """Return the targets that this CPU can run, widest first."""
    cpu, reported = llvm.get_host_cpu_name(), llvm.get_host_cpu_features()
    triple = llvm.get_process_triple()
    features = {name for name, is_there in reported.items() if is_there}
    targets = tuple(
        Target(
            isa,
            isa.cpu or cpu,
            _spelled(isa.optional, features) if isa.cpu else reported.flatten(),
            system.l2_bytes() or _DEFAULT_L2_BYTES,
            isa.has_spare_adders(features),
        )
        for isa in known_isas()
        if triple.startswith(isa.triples) and features.issuperset(isa.required)
    )
    if not targets:
        names = ", ".join(isa.name for isa in known_isas())
        raise ConvoltError(
            f"this CPU, {cpu} on {triple}, has none of the instruction sets {names}; "
            "convolt needs 64-bit ARM, or x86-64 with SSE 4.2"
        )
    return targets


def current_target(name: str | None = None) -> Target:
    """Return the target of that name, else the one in CONVOLT_TARGET, else the widest."""
    targets = runnable_targets()
    wanted = (name or os.environ.get("CONVOLT_TARGET", "")).strip().lower()
    for target in targets:
        if wanted in ("", target.name, str(8 * target.vector_bytes)):
            return target
    choices = ", ".join(f"{target.name} ({8 * target.vector_bytes})" for target in targets)
    raise InputError(
        f"{'the target' if name else 'CONVOLT_TARGET'} is {wanted!r}, but "
        f"this CPU runs only: {choices}"
    )


def _spelled(names: Iterable[str], present: Collection[str]) -> str:
    """Switch each feature on or off, as LLVM writes that."""
    return ",".join(("+" if name in present else "-") + name for name in names)
