"""ONNX's schemas, and one random node of a schema together with its inputs."""

from __future__ import annotations

import functools
import math
import zlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper
from onnx.defs import OpSchema

from tests.sweep.judges import Judge, contract
from tests.sweep.values import Fill, Shape, code_of, dtype_of, is_exotic, normal

ML = "ai.onnx.ml"
OPSETS = {
    "": range(7, onnx.defs.onnx_opset_version() + 1),
    ML: range(1, onnx.defs.onnx_ml_opset_version() + 1),
}
RECIPES: dict[str, tuple[Callable[[Draw], None], Judge]] = {}

_OPTIONAL = OpSchema.FormalParameterOption.Optional


@dataclass(frozen=True)
class Version:
    """A schema, and the opsets in which it is in effect."""

    schema: OpSchema
    opsets: tuple[int, ...]

    def __str__(self) -> str:
        return f"{self.schema.name}-{self.schema.since_version}"


@functools.cache
def versions() -> list[Version]:
    found = []
    for schema in onnx.defs.get_all_schemas_with_history():
        name, since, domain = schema.name, schema.since_version, schema.domain
        later = [opset for opset in OPSETS.get(domain, ()) if opset >= since]
        opsets = [o for o in later if onnx.defs.get_schema(name, o, domain).since_version == since]
        # A deprecated schema marks a removal. Only this one was withdrawn after exporters used it.
        if opsets and (not schema.deprecated or name == "GroupNormalization"):
            found.append(Version(schema, tuple(opsets)))
    return sorted(found, key=lambda version: (version.schema.name, version.opsets))


def recipe(names: str, judge: Judge = contract):
    """Register a function that fills in a draw of any of these operators."""

    def register(function):
        RECIPES.update(dict.fromkeys(names.split(), (function, judge)))
        return function

    return register


@dataclass(frozen=True)
class Value:
    """An array, a list of arrays, a dict or None, with the type that it cannot always tell."""

    data: Any
    dtype: np.dtype
    is_optional: bool = False


class Draw:
    """A node that its recipe fills in, input by input. Its three arguments decide everything.

    What a schema lacks is passed over, so that one recipe serves all versions of an operator.
    """

    def __init__(self, version: Version, seed: int, index: int) -> None:
        self.schema = schema = version.schema
        self.op, self.version = schema.name, schema.since_version
        self.command = f"python -m tests.sweep --seed {seed} --only {index} {version}"
        self.rng = np.random.default_rng([seed, index, zlib.crc32(str(version).encode())])
        self.opset = self.pick(*version.opsets)
        self.is_empty = self.chance(0.12)
        """Whether `shape` gives an axis of size zero."""
        self._fits_float32 = self.chance(0.75)  # ONNX Runtime often has no kernel for float64
        self.types: dict[str, np.dtype] = {}
        self.inputs: list[Value | None] = []
        self.captured: dict[str, Value] = {}
        """What the node's subgraphs read from the outer scope."""
        self.attributes: dict[str, Any] = {}
        self.outputs = [formal.option != _OPTIONAL or self.chance() for formal in schema.outputs]
        """Whether each output is asked for."""
        self.outputs[0] |= not any(self.outputs)
        self.can_widen = True
        """Whether wider inputs give the same results, but for rounding."""
        self.restated: dict[str, Any] = {}
        """Attributes that mean the same as those drawn, which ONNX Runtime gets instead."""
        self.formula: Callable[..., np.ndarray] | None = None
        """The one result, from the inputs, where ONNX Runtime cannot be asked."""
        fill_in, self.judge = RECIPES[self.op]
        fill_in(self)

    # Chance

    def chance(self, probability: float = 0.5) -> bool:
        return bool(self.rng.random() < probability)

    def pick(self, *choices):
        return choices[self.rng.integers(len(choices))]

    def integer(self, low: int, high: int) -> int:
        """Return an integer from low to high, both included."""
        return int(self.rng.integers(low, high + 1))

    def integers(self, count: int, low: int, high: int) -> list[int]:
        return [self.integer(low, high) for _ in range(count)]

    def floats(self, count: int) -> list[float]:
        return self.rng.standard_normal(count).astype(np.float32).tolist()

    def size(self) -> int:
        """Return a size of at least one. A few are longer than a vector."""
        return self.pick(1, 1, 2, 2, 3, 3, 4, 5, 7, 19)

    def count(self) -> int:
        """Return a small size, such as that of a batch, which may be zero."""
        return 0 if self.is_empty and self.chance(0.7) else self.integer(1, 3)

    def shape(self, lowest_rank: int = 0, highest_rank: int = 4) -> Shape:
        sizes = [self.size() for _ in range(self.integer(lowest_rank, highest_rank))]
        while math.prod(sizes) > 600:
            sizes[sizes.index(max(sizes))] = 2
        if self.is_empty and sizes:
            sizes[self.rng.integers(len(sizes))] = 0
        return tuple(sizes)

    def broadcastable(self, shape: Shape) -> Shape:
        """Return a shape that broadcasts to this one."""
        kept = shape[self.pick(0, self.integer(0, len(shape))) :]
        return tuple(1 if self.chance(0.25) else size for size in kept)

    def signed(self, index: int, size: int) -> int:
        """Return an index, or the same counted from the end, as opset 11 began to allow."""
        return index - size if self.opset >= 11 and index < size and self.chance(0.4) else index

    def axes(self, rank: int, fewest: int = 1) -> list[int]:
        chosen = self.rng.permutation(rank)[: self.integer(fewest, rank)]
        return [self.signed(int(axis), rank) for axis in chosen]

    # Types

    def allowed(self, parameter: str) -> list[np.dtype]:
        """Return the element types that the schema allows for a parameter, such as "T"."""
        return _allowed(self.schema, parameter)

    def dtype(self, parameter: str = "", where: Callable[[np.dtype], bool] = lambda _: True):
        """Return the type of a parameter, by default the next input's. Choose it if need be."""
        parameter = parameter or self.formal(len(self.inputs)).type_str
        if parameter not in self.types:
            allowed = [dtype for dtype in self.allowed(parameter) if where(dtype)]
            # Kernels take float32, and models seldom hold the exotic types.
            single = [dtype for dtype in allowed if dtype == np.float32]
            plain = [dtype for dtype in allowed if not is_exotic(dtype) and dtype.kind != "c"]
            self.types[parameter] = self.pick(*(self.pick(single, plain, allowed) or allowed))
        return self.types[parameter]

    def formal(self, position: int):
        return self.schema.inputs[min(position, len(self.schema.inputs) - 1)]

    # Inputs

    def array(self, shape: Shape, dtype: np.dtype, *fills: Fill) -> np.ndarray:
        """Return an array that one of the fills has filled."""
        fill = self.pick(*fills or [normal])
        return np.asarray(fill(self.rng, tuple(shape), np.dtype(dtype))).astype(dtype)

    def data(self, shape: Shape, *fills: Fill) -> np.ndarray:
        """Add a random tensor as the next input."""
        return self.give(self.array(shape, self.dtype(), *fills))

    def give(self, values, dtype=None) -> np.ndarray:
        """Add these values as the next input."""
        array = np.asarray(values).astype(self.dtype() if dtype is None else dtype)
        if array.dtype == np.float64 and self._fits_float32:
            array = array.astype(np.float32).astype(np.float64)
        self.inputs.append(Value(array, array.dtype))
        return array

    def wants(self, probability: float = 0.6) -> bool:
        """Tell whether the next input is to be given. If not, omit it."""
        if len(self.inputs) >= len(self.schema.inputs):
            return False
        if self.formal(len(self.inputs)).option != _OPTIONAL or self.chance(probability):
            return True
        self.inputs.append(None)
        return False

    def maybe(self, shape: Shape, *fills: Fill) -> None:
        if self.wants():
            self.data(shape, *fills)

    def capture(self, array: np.ndarray) -> str:
        """Return the name under which a subgraph finds this array in the outer scope."""
        name = f"outer{len(self.captured)}"
        self.captured[name] = Value(array, array.dtype)
        return name

    # Attributes

    def has(self, attribute: str) -> bool:
        return attribute in _attributes(self.schema)

    def set(self, **attributes) -> None:
        self.attributes |= {name: value for name, value in attributes.items() if self.has(name)}

    def option(self, name: str, *choices):
        """Set an attribute to one of the choices, or leave its default. Return what holds."""
        if self.has(name) and (_attributes(self.schema)[name].required or self.chance(0.7)):
            self.attributes[name] = self.pick(*choices)
        return self[name]

    def flags(self, *names: str) -> None:
        for name in names:
            self.option(name, 0, 1, 1)

    def axis(self, rank: int) -> int:
        """Draw the attribute "axis", and return it counted from the front."""
        axis = self.signed(self.integer(0, rank - 1), rank)
        if self.option("axis", axis) not in range(-rank, rank):
            self.set(axis=axis)
        return self["axis"] % rank

    def parameter(self, name: str, values) -> None:
        """Give what older versions take as an attribute, and newer ones as the next input."""
        if self.has(name):
            self.set(**{name: values})
        else:
            self.give(values)

    # The finished draw

    def __getitem__(self, name: str):
        """Return the input or attribute of this name, or its default, or None."""
        for formal, value in zip(self.schema.inputs, self.inputs, strict=False):
            if formal.name == name and value is not None:
                return value.data
        if name in self.attributes or not self.has(name):
            return self.attributes.get(name)
        default = _attributes(self.schema)[name].default_value
        value = helper.get_attribute_value(default) if default.type else None
        return value.decode() if isinstance(value, bytes) else value

    @property
    def x(self):
        """The first input."""
        return self.inputs[0].data

    def named_values(self) -> dict[str, Value]:
        return {f"x{i}": value for i, value in enumerate(self.inputs) if value} | self.captured

    def node(self, **replaced) -> onnx.NodeProto:
        inputs = [f"x{i}" if value else "" for i, value in enumerate(self.inputs)]
        outputs = [f"y{i}" if is_asked else "" for i, is_asked in enumerate(self.outputs)]
        for names in (inputs, outputs):
            while names and not names[-1]:
                names.pop()
        node = helper.make_node(self.op, inputs, outputs, domain=self.schema.domain)
        for name, value in (self.attributes | replaced).items():
            if isinstance(value, np.ndarray):
                value = numpy_helper.from_array(value)
            elif isinstance(value, np.dtype):
                value = code_of(value)
            kind = _attributes(self.schema)[name].type.value
            node.attribute.append(helper.make_attribute(name, value, attr_type=kind))
        return node


@functools.cache
def _attributes(schema: OpSchema) -> dict[str, OpSchema.Attribute]:
    return schema.attributes


@functools.cache
def _allowed(schema: OpSchema, parameter: str) -> list[np.dtype]:
    constraints = {c.type_param_str: c.allowed_type_strs for c in schema.type_constraints}
    return sorted({dtype_of(name) for name in constraints.get(parameter, [parameter])}, key=str)
