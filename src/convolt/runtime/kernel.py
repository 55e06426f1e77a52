"""Kernels, and calls of them with their arguments laid out in words.

A kernel is a function `(k, *constants, **arguments)` that emits code. It is compiled once per
target, constants and structure of the arguments, which reach it as run-time values:

| passed as | seen as |
| --- | --- |
| int | Int |
| Tensor | Array |
| tuple | tuple of the same length |
| list | Table, whose length is a run-time value |
| Variant | Int, the address of its code |
| Composite | what its `build` returns |
"""

from __future__ import annotations

import operator
import re
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from convolt.codegen import (
    CACHE_LINE,
    Array,
    Bool,
    Builder,
    DType,
    Index,
    Int,
    Pointer,
    Table,
    Target,
    Variable,
    compile_function,
    unravel,
)
from convolt.runtime.setup import Setup
from convolt.runtime.status import Status
from convolt.runtime.sweep import Sweep
from convolt.runtime.tensor import Buffer, Tensor
from convolt.symbols import Symbol


class Work(NamedTuple):
    """How a call divides into independent tasks, and roughly what all of them cost."""

    tasks: int
    cycles: float
    scratch_bytes: int = 0
    sweep: Callable[[], Sweep] | None = None
    """If the tasks move through their tensors in order, what says how."""
    claims: int | None = None
    """In how many pieces a thread takes its share, if it matters that tasks follow each other."""


class Composite(NamedTuple):
    """An argument that the kernel sees as `build(*constants, *arguments)`."""

    build: Callable[..., object]
    constants: tuple[Hashable, ...]
    arguments: tuple[object, ...]


class Variant(NamedTuple):
    """One compilation of a kernel. It says all that the code depends on, and holds none."""

    kernel: Kernel
    target: Target
    dtype: DType
    constants: tuple[Hashable, ...]
    names: tuple[str, ...]
    layout: _Layout

    @property
    def key(self) -> Hashable:
        """What tells it from the other variants of its kernel."""
        return self.target.name, self.dtype, self.constants, self.layout

    def address(self) -> int:
        """Return that of its code, which is compiled or read from the cache on first use."""
        key = self.key
        address = self.kernel.addresses.get(key)
        if address is None:
            name = f"{self.kernel.__module__}.{self.kernel.name}{_spelled(key)}"
            address = self.kernel.addresses[key] = compile_function(name, self.target, self._build)
        return address

    def _build(self) -> KernelBuilder:
        k = KernelBuilder(self.target, self.dtype)
        values = _unpack(k, k.words, self.layout)
        self.kernel.emit(k, *self.constants, **dict(zip(self.names, values, strict=True)))
        k.finish(k.status.get())
        return k


class Call(NamedTuple):
    """A kernel and its arguments."""

    kernel: Variant
    words: list[int]
    buffers: list[tuple[int, Buffer]]
    """Where in `words` each buffer's base number stands. Its byte offset follows that."""
    callees: list[tuple[int, Variant]]
    """Where the address of another kernel stands."""
    work: Work
    overwritable: tuple[int, ...] = ()
    """The places in `buffers` of a result, and of an operand whose memory it may take."""

    def overwriting(self, pair: Sequence[Buffer]) -> Call:
        buffers = [buffer for _, buffer in self.buffers]
        return self._replace(overwritable=tuple(map(buffers.index, pair)))


class KernelBuilder(Builder):
    """Builds a function that runs the tasks from `first` up to `last` of one call."""

    def __init__(self, target: Target, dtype: DType) -> None:
        super().__init__(target, dtype, parameters=5)
        words, bases, scratch, self.first, self.last = self.parameters
        self.words, self.bases = self.pointer(words), self.pointer(bases)
        self.memo = self.pointer(scratch)
        """A word that is -1 when this thread begins a call: it can say what scratch holds."""
        self.scratch = self.pointer(scratch + CACHE_LINE, dtype)
        """This thread's own memory, which lasts until the call ends."""
        self.status = Variable(self.integer(int(Status.OK)))

    def runs(self, *shape: Index) -> Iterator[tuple[list[Int], Int, Int]]:
        """Loop over the tasks, seen as a grid, in runs along its last axis.

        Gives the other coordinates, and the start and stop of the run.
        """
        task = Variable(self.first)
        with self.while_(lambda: task.get() < self.last):
            *outer, start = unravel(task.get(), shape)
            stop = (start + self.last - task.get()).at_most(shape[-1])
            yield outer, start, stop
            task.set(task.get() + stop - start)

    def tasks(self, *shape: Index) -> Iterator[list[Int]]:
        """Loop over the tasks, seen as a grid, and give their coordinates."""
        for outer, start, stop in self.runs(*shape):
            for inner in self.range(start, stop):
                yield [*outer, inner]

    def report(self, status: Status, condition: Bool) -> None:
        self.status.set(condition.select(self.status.get() | int(status), self.status.get()))


class Kernel:
    """Decorates a function, at the top level of its module, that emits a kernel."""

    def __init__(self, emit: Callable[..., None]) -> None:
        self.emit, self.name, self.__module__ = emit, emit.__name__, emit.__module__
        self.addresses: dict[Hashable, int] = {}

    def __reduce__(self) -> str:
        return self.name

    def call(
        self,
        setup: Setup,
        work: Work,
        /,
        *constants: Hashable,
        dtype: DType | None = None,
        **arguments: object,
    ) -> Call:
        """Bind arguments. A vector of dtype, or else of the setup's, fills a register."""
        dtype = setup.dtype if dtype is None else dtype
        packer = _Packer()
        layout = packer.pack(arguments.values())
        variant = Variant(self, setup.target, dtype, constants, tuple(arguments), layout)
        return Call(variant, packer.finish(), packer.buffers, packer.callees, work)


def _spelled(key: Hashable) -> str:
    """NumPy prints float32 as '<f4' if its byte order was given, as in weights from a file."""
    return re.sub(r"dtype\('<(\w+)'\)", lambda match: repr(np.dtype(match[1])), repr(key))


_Layout = tuple[type, int, Any]
"""The structure of an argument: its kind, how many words it takes, and details."""

_INT_LAYOUT = (int, 1, None)


class _Packer:
    """Writes arguments as words. Every new input size comes through here, so it is kept lean."""

    def __init__(self) -> None:
        self.words: list[int] = []
        self.buffers: list[tuple[int, Buffer]] = []
        self.callees: list[tuple[int, Variant]] = []
        self._tables: list[tuple[int, Sequence[object]]] = []

    def pack(self, values: Iterable[Any]) -> _Layout:
        """Write the fields of a tuple."""
        words, start = self.words, len(self.words)
        fields: list[_Layout] = []
        for value in values:
            kind = type(value)
            if kind is Tensor:
                buffer, dtype, shape, strides, offset = value
                self.buffers.append((len(words), buffer))
                words += (0, offset * dtype.itemsize, *shape, *strides)
                fields.append((Tensor, 2 + 2 * len(shape), dtype))
            elif kind is Composite:
                inner = self.pack(value.arguments)
                fields.append((Composite, inner[1], (value.build, value.constants, inner)))
            elif kind is tuple:
                fields.append(self.pack(value))
            elif kind is list:
                self._tables.append((len(words), value))
                words += (0, len(value))
                fields.append((list, 2, _Packer().pack(value[:1])))
            elif kind is Variant:
                self.callees.append((len(words), value))
                words.append(0)
                fields.append(_INT_LAYOUT)
            else:
                words.append(value if kind is Symbol else operator.index(value))
                fields.append(_INT_LAYOUT)
        return tuple, len(words) - start, tuple(fields)

    def finish(self) -> list[int]:
        """Append the rows of tables, which follow the arguments of fixed size."""
        for position, rows in self._tables:
            self.words[position] = len(self.words)
            self.pack(rows)
        return self.words


def _unpack(k: KernelBuilder, words: Pointer, layout: _Layout) -> Any:
    kind, size, detail = layout
    if kind is int:
        return words.read()
    if kind is Tensor:
        base, offset, *sizes = ((words + index).read() for index in range(size))
        rank = len(sizes) // 2
        pointer = k.pointer((k.bases + base).read() + offset, detail)
        return Array(pointer, tuple(sizes[:rank]), tuple(sizes[rank:]))
    if kind is list:
        first, row_size = k.words + words.read(), detail[1]
        return Table((words + 1).read(), lambda i: _unpack(k, first + i * row_size, detail)[0])
    if kind is Composite:
        build, constants, inner = detail
        return build(*constants, *_unpack(k, words, inner))
    fields = []
    for field in detail:
        fields.append(_unpack(k, words, field))
        words += field[1]
    return tuple(fields)
