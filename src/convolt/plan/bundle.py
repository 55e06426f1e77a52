"""Images whose channels lie in several tensors: concat, split and shuffle that move nothing."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import dataclass

from convolt.codegen import DType
from convolt.runtime import Shape, Tensor


@dataclass(frozen=True)
class Bundle:
    """Channel i of the image is channel `order[i]` of the parts joined along axis 1."""

    parts: tuple[Tensor, ...]
    order: tuple[int, ...] | range

    @staticmethod
    def of(image: Tensor | Bundle) -> Bundle:
        return image if isinstance(image, Bundle) else Bundle((image,), range(image.shape[1]))

    @staticmethod
    def joined(images: Sequence[Tensor | Bundle]) -> Bundle:
        bundles = [Bundle.of(image) for image in images]
        parts = tuple(part for bundle in bundles for part in bundle.parts)
        *starts, total = itertools.accumulate((len(b.order) for b in bundles), initial=0)
        if all(bundle.is_in_order for bundle in bundles):
            return Bundle(parts, range(total))
        pairs = zip(starts, bundles, strict=True)
        return Bundle(parts, tuple(start + i for start, bundle in pairs for i in bundle.order))

    @property
    def dtype(self) -> DType:
        return self.parts[0].dtype

    @property
    def shape(self) -> Shape:
        batch, _, *spatial = self.parts[0].shape
        return (batch, len(self.order), *spatial)

    @property
    def is_in_order(self) -> bool:
        return isinstance(self.order, range)

    @property
    def starts(self) -> list[int]:
        """Where each part begins among the joined channels."""
        return list(itertools.accumulate((part.shape[1] for part in self.parts[:-1]), initial=0))

    def select(self, channels: Sequence[int]) -> Tensor | Bundle:
        """Return one or more distinct channels, keeping only the runs of memory that they need."""
        picked = [self.order[channel] for channel in channels]
        ranks = {channel: rank for rank, channel in enumerate(sorted(picked))}
        parts = []
        for start, part in zip(self.starts, self.parts, strict=True):
            span = range(start, start + part.shape[1])
            for is_needed, run in itertools.groupby(span, ranks.__contains__):
                if is_needed:
                    first, *rest = run
                    parts.append(part.slice(1, first - start, 1 + len(rest)))
        if picked != sorted(picked):
            return Bundle(tuple(parts), tuple(ranks[channel] for channel in picked))
        return parts[0] if len(parts) == 1 else Bundle(tuple(parts), range(len(picked)))
