"""What direct convolution, Winograd and matrix products ask of a way to multiply."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import ClassVar, NamedTuple, Self

from convolt.codegen import Bool, DType, Index, Int, Pointer
from convolt.kernels.products.dots import Dot
from convolt.kernels.products.tile import Panels, Prefetcher, Tile
from convolt.runtime import KernelBuilder, Setup, Tensor


class Problem(NamedTuple):
    """Pixels times a matrix of [depth, channels], as far as the choice of product depends on it."""

    depth: int
    channels: int
    pixels: int
    is_fixed: bool
    """Whether all pixels meet the same weights, which are known when planning."""
    unit: int = 1
    """A number that divides every run of adjacent inputs."""
    is_gathered: bool = False
    """Whether a pixel's inputs lie in several places."""
    inside: float = 1
    """The share of those that are not padding."""
    is_plane: bool = False
    """Whether it is one of Winograd's, whose inputs are written straight into their strips."""
    is_ragged: bool = False
    """Whether those are written in pieces that are not whole vectors."""
    integers: DType | None = None
    """The type that holds the weights, if they are integers and the inputs bytes."""
    uses: int = 0
    """If the weights come with each run, which has to pack them, how many pixels repay that."""

    def in_words(self, dot: Dot) -> Problem:
        """Return the same work on floats, one for each word."""
        depth, unit = self.depth // dot.value, self.unit // dot.value
        return self._replace(depth=depth, unit=unit, inside=1, integers=None)


class Packed(NamedTuple):
    """Weights as a product reads them."""

    panels: Tensor
    """[groups, panels, matrices, rows, width]"""
    extras: tuple[Tensor, ...] = ()
    """What `Strip.prepare` needs, each with the matrices as its first axis."""


class Segment(NamedTuple):
    """Some adjacent channels of each row of a tile."""

    rows: Sequence[Pointer]
    channels: Index
    spread: int
    """How far apart their vectors lie."""
    is_inside: Bool | None = None
    """False if they are padding in every row."""


@dataclass(frozen=True)
class Product(ABC):
    """A way to multiply, fitted to a number of channels. It is a constant of its kernels."""

    form: ClassVar[str | None] = None
    """If it rounds unlike direct arithmetic, the name under which it is switched off."""
    label: ClassVar[str] = ""
    """What it adds to the name of an algorithm."""
    copies_inputs: ClassVar[bool] = False
    """Whether `Strip.prepare` copies them. Otherwise they are multiplied where they lie."""
    rounds: ClassVar[int] = 1
    """How many rows of weights one step of its loop takes."""
    depth_per_row: ClassVar[int] = 1
    """How much of the depth a row of packed weights covers."""
    precision: ClassVar[str | None] = None
    """The type to which it rounds floats."""
    dot: ClassVar[Dot | None] = None
    """How it multiplies integers. Once its weights are packed, its depth counts words."""

    panels: Panels

    @classmethod
    @abstractmethod
    def estimate(cls, setup: Setup, problem: Problem) -> float:
        """Return the cycles per pixel, or infinity if the problem or the CPU does not suit."""

    @classmethod
    @abstractmethod
    def fitted(cls, setup: Setup, problem: Problem) -> Self: ...

    @abstractmethod
    def rows(self, setup: Setup, pixels: int, *, is_plane: bool = False) -> int:
        """Return the height of its register tile."""

    @abstractmethod
    def channel_cycles(self, rows: int) -> float:
        """Estimate a tile's time per input channel."""

    def staging(self, channels: int) -> Panels:
        """Return the panels in which `pack` takes its weights."""
        return self.panels

    @abstractmethod
    def pack(self, setup: Setup, staged: Tensor) -> Packed:
        """Pack [groups, panels, matrices, depth, pitch]. Its recipes may find them unfit."""

    def gated(self, setup: Setup, weights: Packed, gate: Tensor) -> Packed:
        """Return weights that also multiply each input channel by a factor."""
        raise TypeError("only products of floats take a gate")

    @abstractmethod
    def strip_size(self, depth: int, rows: int) -> int:
        """Return the elements of scratch that hold a tile's inputs."""

    def prepared_size(self, depth: int, rows: int) -> int:
        """Return how many of those are still in use after `Strip.finish`."""
        return self.strip_size(depth, rows)

    @abstractmethod
    def strip(self, k: KernelBuilder, start: Pointer, rows: int, depth: Index) -> Strip: ...


class Strip(ABC):
    """The inputs of one register tile, inside a kernel. Segments are iterated at most once."""

    @abstractmethod
    def at(self, channel: Int, row: Index = 0) -> Pointer:
        """Return where a vector of inputs may be written, to be read as `written`."""

    @abstractmethod
    def written(self, last_row: Int | None = None) -> Iterable[Segment]:
        """Return what was written. Rows after the last repeat it."""

    @abstractmethod
    def prepare(self, inputs: Iterable[Segment], extras: Sequence[Pointer]) -> None:
        """Do what all panels share. Of the segments, all but the last have whole vectors."""

    def finish(self, extras: Sequence[Pointer]) -> None:  # noqa: B027
        """Do the part of that which must wait for each row's sums."""

    @abstractmethod
    def multiply(
        self,
        tile: Tile,
        inputs: Iterable[Segment],
        weights: Pointer,
        row_stride: Int,
        prefetchers: Sequence[Prefetcher],
    ) -> None:
        """Put into a new tile the products of the prepared inputs with one panel."""
