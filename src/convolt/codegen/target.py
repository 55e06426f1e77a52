"""The CPU that code is generated for."""

from __future__ import annotations

import functools
import os
from dataclasses import dataclass
from pathlib import Path

import llvmlite.binding as llvm

from convolt.codegen.isa import Isa, known_isas
from convolt.errors import ConvoltError, InputError

_DEFAULT_L2_BYTES = 512 * 1024
_LINUX_L2_SIZE = Path("/sys/devices/system/cpu/cpu0/cache/index2/size")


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

    def __str__(self) -> str:
        return self.name


@functools.cache
def runnable_targets() -> tuple[Target, ...]:
    """Return the targets that this CPU can run, widest first."""
    cpu, reported = llvm.get_host_cpu_name(), llvm.get_host_cpu_features()
    features = {name for name, is_there in reported.items() if is_there}
    targets = tuple(
        Target(
            isa,
            isa.cpu or cpu,
            "" if isa.cpu else reported.flatten(),
            _l2_bytes(),
            isa.has_spare_adders(features),
        )
        for isa in known_isas()
        if llvm.get_process_triple().startswith(isa.triples) and features.issuperset(isa.required)
    )
    if not targets:
        names = ", ".join(isa.name for isa in known_isas())
        raise ConvoltError(f"this CPU, {cpu}, has none of the instruction sets {names}")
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


def _l2_bytes() -> int:
    if not _LINUX_L2_SIZE.exists():
        return _DEFAULT_L2_BYTES
    return int(_LINUX_L2_SIZE.read_text().strip().removesuffix("K")) * 1024
