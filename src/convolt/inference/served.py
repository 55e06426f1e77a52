"""What a session runs: a model's signature and the checks of a call, whatever computes it."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from convolt.codegen import Target
from convolt.errors import InputError
from convolt.inference.signature import ModelMetadata, NodeArg, Port

if TYPE_CHECKING:
    from convolt.inference.compiled import CompiledModel
    from convolt.inference.zipmap import ZipMap
    from convolt.plan import Trace


class Signature(NamedTuple):
    metadata: ModelMetadata
    inputs: dict[str, Port]
    defaults: frozenset[str]
    """The inputs that need not be fed."""
    outputs: list[Port]
    zipmaps: Sequence[ZipMap]


class ServedModel(ABC):
    """Any number of threads may run it at once."""

    threads: int
    target: Target
    slow_operators: Sequence[str] = ()
    """That of each node which has no kernel and will matter."""

    def __init__(self, signature: Signature) -> None:
        self.signature = signature
        self.metadata, self._inputs, self._defaults, self._outputs, zipmaps = signature
        self._positions = {port.name: index for index, port in enumerate(self._outputs)}
        self._zipmaps = {self._positions[zipmap.output]: zipmap for zipmap in zipmaps}

    @abstractmethod
    def compute(
        self, feeds: Mapping[str, Any], trace: Trace | None, poll: Callable[[], None] | None
    ) -> list[Any]:
        """Return all the graph's outputs, for feeds that are checked."""

    @abstractmethod
    def whole(self) -> CompiledModel:
        """Return the model with its graph, which is loaded now if it has not been."""

    def inputs(self, *, with_default: bool) -> list[NodeArg]:
        ports = self._inputs.items()
        return [port.describe() for name, port in ports if (name in self._defaults) == with_default]

    def outputs(self) -> list[NodeArg]:
        ports = enumerate(self._outputs)
        return [(self._zipmaps.get(position) or port).describe() for position, port in ports]

    def run(
        self,
        names: Sequence[str],
        input_feed: Mapping[str, Any],
        trace: Trace | None = None,
        poll: Callable[[], None] | None = None,
    ) -> list[Any]:
        """Return the named outputs, or all of them if there are no names."""
        for name in names:
            if name not in self._positions:
                raise InputError(f"unknown output {name!r}; the model has {list(self._positions)}")
        results = self.compute(self.checked(input_feed), trace, poll)
        for position, zipmap in self._zipmaps.items():
            results[position] = zipmap(results[position])
        return [results[self._positions[name]] for name in names] if names else results

    def checked(self, input_feed: Mapping[str, Any]) -> dict[str, Any]:
        """Return the feeds as the engine takes them."""
        feeds = {}
        for name, feed in input_feed.items():
            if feed is None:
                continue
            if name not in self._inputs:
                raise InputError(f"unknown input {name!r}; the model takes {list(self._inputs)}")
            feeds[name] = self._inputs[name].checked(feed)
        if len(feeds) == len(self._inputs):
            return feeds
        for name, port in self._inputs.items():
            if port.is_optional:
                feeds.setdefault(name, None)
            elif name not in feeds and name not in self._defaults:
                raise InputError(
                    f"input {name!r} is missing: expected {port.describe().type} of shape "
                    f"{port.shape}, got feeds for {list(feeds)}"
                )
        return feeds
