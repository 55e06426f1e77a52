"""Evaluate one node outside the kernels: on constants, on shapes, or for want of a kernel."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir

from convolt.errors import ConvoltError, LimitError, ModelError
from convolt.graph.borrowed import BORROWED, borrow
from convolt.graph.infer import infer_outputs
from convolt.graph.nodes import (
    NUMBERS,
    OWN_DOMAIN,
    attributes,
    blaming,
    contents,
    describe,
    is_op,
    reads,
)
from convolt.host import HostOperator, find_host_operator
from convolt.host.arrays import filled
from convolt.host.random import unseeded_state
from convolt.limits import check_memory
from convolt.signals import interruptible

_FASTER_IN_KERNELS = ("AveragePool", "Conv", "ConvTranspose", "MaxPool", "Resize", "Upsample")
_HALVES = (ir.DataType.FLOAT16, ir.DataType.BFLOAT16)
_SMALL = 2**20

_Conversion = Callable[[Any], Any]


def prefers_kernel(node: ir.Node) -> bool:
    """Return whether a node should go to its kernel even when all its inputs are known."""
    return is_op(node, *_FASTER_IN_KERNELS)


def host_operator_of(node: ir.Node, opsets: Mapping[str, int]) -> HostOperator | None:
    domain = "" if node.domain == OWN_DOMAIN else node.domain
    return find_host_operator(domain, node.op_type, opsets.get(domain, 1))


def can_evaluate(node: ir.Node, opsets: Mapping[str, int]) -> bool:
    return host_operator_of(node, opsets) is not None or (node.domain, node.op_type) in BORROWED


def check_kernel_node(node: ir.Node, opsets: Mapping[str, int]) -> None:
    """Refuse at load what the host operator would, though a kernel is to compute the node."""
    if (operator := host_operator_of(node, opsets)) is not None:
        with blaming(node):
            operator.check(attributes(node))


class HostNode:
    """A node that can be called on the values that it `reads`, and gives one result per output.

    A float16 value may come as float16 or float32, and is returned as float32. Results may be views
    of the arguments.
    """

    def __init__(self, node: ir.Node, opsets: Mapping[str, int]) -> None:
        self.node, self.inputs, self._opsets = node, reads(node), opsets
        self.outputs = [value for value in node.outputs if value.name]
        operator = host_operator_of(node, opsets)
        self.is_borrowed = operator is None
        """Whether `onnx.reference` computes it."""
        self._grows = operator is None or operator.grows
        with blaming(node):
            self._compute = borrow(node, opsets) if operator is None else _bound(operator, node)
        self._sources = [None if v is None else self.inputs.index(v) for v in node.inputs]
        self._halves = [i for i, value in enumerate(self.inputs) if value.dtype in _HALVES]
        self._results = [(i, _storing(v)) for i, v in enumerate(node.outputs) if v.name]

    def result_bytes(self, arguments: Sequence[Any]) -> int:
        """Foresee the size of the results. Those that cannot be large, or be foreseen, count 0."""
        # Only some operators outgrow the product of their inputs, and asking takes time.
        if not self._grows and math.prod(getattr(x, "size", 1) or 1 for x in arguments) < _SMALL:
            return 0
        return sum(
            math.prod(size.dim_value for size in result.shape.dim)
            * onnx.helper.tensor_dtype_to_np_dtype(result.elem_type).itemsize
            for result in self._foreseen(arguments).values()
        )

    def blank_results(self, arguments: Sequence[Any]) -> list[Any] | None:
        """Return zeros in place of the results, if inference gives their shapes."""
        foreseen, blanks = self._foreseen(arguments), []
        for value, (_, store) in zip(self.outputs, self._results, strict=True):
            result = foreseen.get(str(value.name))
            if result is None or not result.HasField("shape") or value.dtype not in NUMBERS:
                return None
            if not all(size.HasField("dim_value") for size in result.shape.dim):
                return None
            blanks.append(store(filled([size.dim_value for size in result.shape.dim], 0, bool)))
        return blanks

    def _foreseen(self, arguments: Sequence[Any]) -> dict[str, onnx.TypeProto.Tensor]:
        """Return what inference can say of the results that are tensors, by name."""
        if not all(isinstance(x, np.ndarray) for x in arguments):
            return {}
        helper, arrays, types = onnx.helper, {}, {}
        for value, x in zip(self.inputs, arguments, strict=True):
            # Exporters give Range vectors of one element, which inference does not accept.
            array = x.reshape(()) if is_op(self.node, "Range") and x.size == 1 else x
            kind = value.dtype or helper.np_dtype_to_tensor_dtype(x.dtype)
            arrays[str(value.name)] = array
            types[str(value.name)] = helper.make_tensor_type_proto(kind, array.shape)
        with interruptible():
            try:
                inferred = infer_outputs(
                    ir.serde.serialize_node(self.node), self._opsets, types, arrays
                )
            except ModelError:
                return {}  # the operator says better what is wrong, and checks its own memory
        return {
            name: kind.tensor_type for name, kind in inferred.items() if kind.tensor_type.elem_type
        }

    def __call__(self, arguments: Sequence[Any]) -> list[Any]:
        try:
            with np.errstate(all="ignore"):
                return self._evaluate(list(arguments))
        except ConvoltError as error:
            raise type(error)(f"{describe(self.node)}: {error}") from error
        except MemoryError as error:
            raise LimitError(f"{describe(self.node)}: {error}") from error
        except (ValueError, TypeError, IndexError, ArithmeticError, AttributeError) as error:
            # Inference cannot check the types that it does not know, nor what a sequence holds.
            raise ModelError(f"{describe(self.node)} cannot take its inputs: {error}") from error

    def _evaluate(self, values: list[Any]) -> list[Any]:
        for position in self._halves:
            values[position] = _each_tensor(_widened, values[position])
        if self.is_borrowed:
            check_memory("its result", self.result_bytes(values))
        computed = self._compute(*[None if i is None else values[i] for i in self._sources])
        results = computed if isinstance(computed, tuple) else (computed,)
        if self._results and self._results[-1][0] >= len(results):
            raise ModelError(f"it has {len(self.node.outputs)} outputs, but gives {len(results)}")
        return [store(results[position]) for position, store in self._results]


def _bound(operator: HostOperator, node: ir.Node) -> Callable[..., Any]:
    """Give an operator the node's attributes, and what else it asks for."""
    options: dict[str, Any] = {
        name: contents(value) if isinstance(value, ir.TensorProtocol) else value
        for name, value in attributes(node).items()
    }
    context: dict[str, Any] = {
        "output_count": len(node.outputs),
        "input_type": _numpy_type(node.inputs[0]) if node.inputs else None,
        "result_type": _numpy_type(node.outputs[0]),
    }
    if "rng" in operator.keywords:
        seed = options.pop("seed", None)
        context["rng"] = unseeded_state() if seed is None else np.random.RandomState(_as_seed(seed))
    operator.check(options)
    options.update({name: value for name, value in context.items() if name in operator.keywords})
    return functools.partial(operator.compute, **options)


def _as_seed(seed: float) -> int:
    return int(np.nan_to_num(seed)) % 2**32


def _numpy_type(value: ir.Value | None) -> np.dtype[Any] | None:
    return None if value is None or not value.dtype else value.dtype.numpy()


def _widened(x: Any) -> Any:
    return np.asarray(x, np.float32)


def _storing(value: ir.Value) -> _Conversion:
    """Return what undoes NumPy's promotions and scalars: kernels rely on the inferred type."""
    dtype = np.float32 if value.dtype == ir.DataType.FLOAT16 else _numpy_type(value)
    convert = functools.partial(np.asarray, dtype=dtype)
    if isinstance(value.type, ir.TensorType):
        return convert
    if value.type is None or value.dtype in _HALVES:
        return functools.partial(_each_tensor, convert)
    # Visiting each item of a sequence would make a loop that appends quadratic.
    return lambda x: x


def _each_tensor(convert: _Conversion, x: Any) -> Any:
    if isinstance(x, list):
        return [_each_tensor(convert, item) for item in x]
    return x if x is None else convert(x)
