"""How work is divided. A program computes a tile of lines x slots x vector outputs.

Neighbouring threads take neighbouring slots, which makes a warp's accesses adjacent. A vector is
up to 16 adjacent bytes that move as one. Each thread takes its slot on several lines, so it works
out its indices once, and has several loads in flight.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

import torch
import triton
import triton.language as tl

from convolt.kernels.triton.launch import TRITON_VERSION

THREADS = 128  # Triton's default of four warps

_VECTOR_BYTES = 16
_BUSY_THREADS = 2**17  # about 1,000 on each multiprocessor of a large GPU
_MOST_SLOTS_PER_THREAD = 4
_MOST_BLOCKS = 65_535  # along the grid's second axis
_MOST_NARROW = 2**30  # leaves room in 32 bits for the tiles that overhang

# Where the compiler sees no adjacency, as in any gather, it spreads a warp along a tensor's first
# axis in Triton 3.6, and along its last from 3.7 on. The slots must lie there, not the lines.
_SLOTS_COME_FIRST = tl.constexpr(TRITON_VERSION < (3, 7))


@dataclass(frozen=True)
class Tile:
    lines: int
    slots: int
    vector: int

    def grid(self, line_blocks: int, slots: int) -> tuple[int, int, int]:
        """Return the programs to start. There may be a few line blocks too many."""
        layers = triton.cdiv(line_blocks, _MOST_BLOCKS)
        return triton.cdiv(slots, self.slots), triton.cdiv(line_blocks, layers), layers

    def arguments(self) -> dict[str, int]:
        return {"tile_lines": self.lines, "tile_slots": self.slots, "vector": self.vector}


def vector_length(adjacent: int, dtype: torch.dtype) -> int:
    """Return the longest vector that divides a run of adjacent elements."""
    return math.gcd(adjacent, _VECTOR_BYTES // dtype.itemsize)


def choose_tile(lines: int, slots: int, vector: int, *, elements: int, repeats: int = 1) -> Tile:
    """Give each thread about so many elements, if all repeats of the work then fill the GPU."""
    affordable = _power_below(max(1, repeats * lines * slots // _BUSY_THREADS))
    per_thread = min(max(2, elements // vector), affordable)
    across = min(THREADS, triton.next_power_of_2(slots))
    down = per_thread * THREADS // across
    while down > 1 and 3 * triton.cdiv(lines, down) * down > 4 * lines:  # a quarter would idle
        down //= 2
    # With few lines, a thread takes several slots instead.
    most = min(per_thread * THREADS // down, _MOST_SLOTS_PER_THREAD * THREADS)
    return Tile(down, min(most, triton.next_power_of_2(slots)), vector)


def index_types(*counts: int) -> tuple[Any, torch.dtype]:
    """Return Triton's and PyTorch's names for a type that can index all these counts."""
    return (tl.int32, torch.int32) if max(counts) <= _MOST_NARROW else (tl.int64, torch.int64)


def _power_below(count: int) -> int:
    return 1 << (count.bit_length() - 1)


@triton.jit
def line_block(index: tl.constexpr) -> tl.tensor:
    return tl.program_id(2).to(index) * tl.num_programs(1) + tl.program_id(1)


@triton.jit
def lines_of(block: tl.tensor, tile_lines: tl.constexpr) -> tl.tensor:
    return block * tile_lines + _count_along(tile_lines, not _SLOTS_COME_FIRST)


@triton.jit
def own_slots(tile_slots: tl.constexpr, index: tl.constexpr) -> tl.tensor:
    return tl.program_id(0).to(index) * tile_slots + _count_along(tile_slots, _SLOTS_COME_FIRST)


@triton.jit
def _count_along(count: tl.constexpr, is_first_axis: tl.constexpr) -> tl.tensor:
    numbers = tl.arange(0, count)
    return numbers[:, None, None] if is_first_axis else numbers[None, :, None]


@triton.jit
def elements_of(offset: tl.tensor, vector: tl.constexpr) -> tl.tensor:
    """Offsets count vectors, which proves to the compiler that each is aligned."""
    return offset * vector + tl.arange(0, vector)[None, None, :]
