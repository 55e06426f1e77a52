"""How a plan uses its target."""

from __future__ import annotations

from dataclasses import dataclass

from convolt.codegen import FLOAT32, DType, Target
from convolt.errors import InputError


@dataclass(frozen=True)
class Schedule:
    """Choices that override the derived ones. They affect speed, and never a result's bits."""

    tile_rows: int | None = None
    """The pixels of a register tile, as far as the registers allow."""
    tile_vectors: int | None = None
    """Its vectors of output channels."""
    claims: int | None = None
    """How many pieces each thread takes its share of a step in."""

    def __post_init__(self) -> None:
        for name, most in (("tile_rows", 16), ("tile_vectors", 4), ("claims", 4096)):
            value = getattr(self, name)
            if value is not None and not (isinstance(value, int) and 1 <= value <= most):
                raise InputError(f"{name} must be None or 1 to {most}, got {value!r}")


@dataclass(frozen=True)
class Setup:
    """All that a kernel's schedule is derived from, besides its tensors."""

    target: Target
    dtype: DType = FLOAT32
    """What sums and other arithmetic are in, unless a tensor says otherwise."""
    schedule: Schedule = Schedule()
    fits_tiles: bool = True
    """Whether a small map is worth a kernel whose tile fits it. The results are the same."""
    threads: int = 2
    """For how many threads work is divided evenly. The results are the same."""
    is_fast: bool = False
    """Whether products of floats may be rounded to 16 bits."""

    @property
    def itemsize(self) -> int:
        return self.dtype.itemsize

    def lanes(self, itemsize: int | None = None) -> int:
        """Return how many elements one vector holds."""
        return self.target.vector_bytes // (itemsize or self.dtype.itemsize)
