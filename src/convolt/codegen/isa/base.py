"""What an instruction set must say, and the portable code that it may improve on."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import TYPE_CHECKING, ClassVar

from llvmlite import ir

from convolt.codegen.types import FLOAT16, FLOAT32, I32, INT32

if TYPE_CHECKING:
    from convolt.codegen.builder import Builder
    from convolt.codegen.memory import Pointer
    from convolt.codegen.target import Target
    from convolt.codegen.vectors import Vec


@dataclass(frozen=True)
class Isa(ABC):
    triples: ClassVar[tuple[str, ...]]
    """How LLVM's names for the systems that may have it begin."""
    register_class: ClassVar[str]
    """The letter for a vector register in inline assembly."""
    byte_offset: ClassVar[int] = 0
    """What `dot_bytes` takes from each unsigned byte before it multiplies."""
    broadcast_registers: ClassVar[int] = 1
    """The registers that a product's broadcast inputs need, so that its sums are not spilled."""
    has_masked_moves: ClassVar[bool] = True
    """Without them, a masked load or store takes a branch for each lane."""

    name: str
    required: tuple[str, ...]
    """The features, as LLVM names them, that a CPU must report."""
    vector_bytes: int
    registers: int
    cpu: str | None = None
    """The CPU to generate code for, if not the host with all its features."""
    optional: tuple[str, ...] = ()
    """Features that code for that CPU uses if the host reports them, and otherwise never."""

    def has_spare_adders(self, features: Collection[str]) -> bool:
        """Return whether vector additions have units of their own, and registers to feed them."""
        return False

    @abstractmethod
    def pause(self, k: Builder) -> None:
        """Tell the core that this is a spin loop."""

    @abstractmethod
    def flushing_denormals(self, k: Builder) -> AbstractContextManager[None]:
        """Treat denormals as zero, which is far faster, and then restore the caller's mode."""

    def permute(self, x: Vec, lanes: Vec) -> Vec:
        """Pick lanes by 32-bit indices, each below the lane count."""
        code, result = x.emitter.ir, x.value
        for lane in map(I32, range(x.emitter.lanes)):
            picked = code.extract_element(x.value, code.extract_element(lanes.value, lane))
            result = code.insert_element(result, picked, lane)
        return x.rebound(result)

    def pick(self, vectors: Sequence[Vec], lanes: Vec) -> Vec:
        """Pick lanes by 32-bit indices, from vectors that count as adjacent."""
        count = lanes.emitter.lanes
        within = lanes & count - 1 if vectors[1:] else lanes
        return self._chosen([x.permute(within) for x in vectors], lanes, count)

    @staticmethod
    def _chosen(candidates: Sequence[Vec], lanes: Vec, reach: int) -> Vec:
        result, *others = candidates
        for number, other in enumerate(others, 1):
            result = (lanes >= number * reach).select(other, result)
        return result

    def exp2(self, x: Vec, of_fraction: Callable[[Vec], Vec]) -> Vec:
        """Return 2 ** x in float32, given what computes that from 0 to 1."""
        clamped = x.at_least(-127).at_most(128)
        whole = clamped.intrinsic("floor")
        return of_fraction(clamped - whole) * whole.power_of_two()

    def dots_bytes(self, target: Target) -> bool:
        """Return whether `dot_bytes` can be used."""
        return False

    def dot_bytes(self, total: Vec, unsigned: Vec, signed: Vec) -> Vec:
        """Add to each lane of total the four products of the bytes in that lane of the others."""
        raise TypeError(f"{self.name} has no dot product of bytes")

    def dot_shorts(self, total: Vec, left: Vec, right: Vec) -> Vec:
        """Add to each lane of total the two products of the int16 in that lane of the others."""
        code, lanes = total.emitter.ir, total.emitter.lanes
        wide = ir.VectorType(I32, 2 * lanes)
        products = code.mul(*(code.sext(x.parts(16), wide) for x in (left, right)))
        picks = (ir.VectorType(I32, lanes)(list(range(first, 2 * lanes, 2))) for first in (0, 1))
        halves = (code.shuffle_vector(products, products, pick) for pick in picks)
        return total + total.rebound(code.add(*halves))

    def look_up(self, table: Pointer, indices: Vec) -> Vec:
        """Read each lane from a table of 256 bytes, by an unsigned byte."""
        return table.gather(indices.cast(INT32))

    def widen_half(self, x: Vec) -> Vec:
        code, lanes = x.emitter.ir, x.emitter.lanes
        halves = code.bitcast(x.value, ir.VectorType(ir.HalfType(), lanes))
        return x.retyped(code.fpext(halves, x.emitter.vector_type(FLOAT32)), FLOAT32)

    def narrow_to_half(self, x: Vec) -> Vec:
        """Round float32 to even."""
        code, lanes = x.emitter.ir, x.emitter.lanes
        halves = code.fptrunc(x.value, ir.VectorType(ir.HalfType(), lanes))
        return x.retyped(code.bitcast(halves, x.emitter.vector_type(FLOAT16)), FLOAT16)
