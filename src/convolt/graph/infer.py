"""Infer types and shapes node by node, following the arithmetic that exporters do on shapes.

Only the inputs' declarations are trusted, since feeds are checked against them. Real files declare
wrong shapes elsewhere.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir
from numpy.typing import NDArray

from convolt.errors import LimitError, ModelError
from convolt.geometry import Window, count_offsets, resolve_axes, resolve_slice
from convolt.graph.extents import Extent, Size, Symbols
from convolt.graph.nodes import OWN_DOMAIN, attributes, blaming, constant, is_op, reads
from convolt.limits import HIGHEST_RANK, check_limit

_LONGEST_SHAPE = 64  # larger constants are weights, whose contents do not affect shapes
_OPTIONAL = onnx.defs.OpSchema.FormalParameterOption.Optional
_OWN_TYPES = {
    "Quantize": ir.DataType.UINT8,
    "Requantize": ir.DataType.UINT8,
    "Dequantize": ir.DataType.FLOAT,
    "ConvTransposeInteger": ir.DataType.INT32,
}
_SHAPED_LIKE = {
    "MulAdd": ("Sum", 3),
    "Requantize": ("Sum", 3),
    "ConvTransposeInteger": ("ConvTranspose", 2),
}
_WINDOWED = ("Conv", "ConvInteger", "MaxPool", "AveragePool", "LpPool")
# Engines take inputs of these that onnx's inference refuses: a scalar k, axes of 32 bits, empty
# sizes or words, and windows of open size. The operators check for themselves.
_LAX = ("TopK", "Pad", "Resize", "StringNormalizer", "STFT")
_INTEGERS = (ir.DataType.INT32, ir.DataType.INT64)


class Facts:
    """What is known about a graph's values before any input is."""

    def __init__(self, model: ir.Model) -> None:
        self.opsets = dict(model.opset_imports)
        self.folded_bytes = 0
        self._symbols = Symbols()
        self._contents: dict[ir.Value, list[Size]] = {}
        for value in model.graph.inputs:
            if value.shape is not None:
                # A shared name promises nothing: ONNX Runtime does not enforce it either.
                sizes = [
                    self._symbols.size(d)
                    if isinstance(d, int)
                    else self._symbols.fresh(d.value or "n")
                    for d in value.shape
                ]
                value.shape = self._symbols.shape(sizes)
        for value in (value for graph in model.graphs() for value in graph.initializers.values()):
            if value.const_value is not None and not value.is_graph_input():
                value.type = ir.TensorType(value.const_value.dtype)
                value.shape = ir.Shape(value.const_value.shape.numpy())
        for value in (value for node in model.graph.all_nodes() for value in node.outputs):
            value.shape = None

    def sizes(self, value: ir.Value | None) -> list[Size] | None:
        """Return a value's shape, if its rank is known."""
        if value is None or value.shape is None:
            return None
        return [self._symbols.size(dimension) for dimension in value.shape]

    def contents(self, value: ir.Value | None) -> list[Size] | None:
        """Return the elements of a short vector or scalar of integers, if they are known."""
        array = constant(value)
        if array is None:
            return None if value is None else self._contents.get(value)
        is_short = array.dtype.kind == "i" and array.ndim <= 1 and array.size <= _LONGEST_SHAPE
        return [int(number) for number in array.flat] if is_short else None

    def array(self, value: ir.Value) -> NDArray[Any] | None:
        """Return a value's contents, if it is a constant or follows from fixed sizes."""
        contents = self._contents.get(value)
        if contents is None or value.dtype is None or not all(isinstance(n, int) for n in contents):
            return constant(value)
        array = np.array(contents, value.dtype.numpy())
        return array if value.shape else array.reshape(())

    def describe(
        self, value: ir.Value, kind: ir.TypeProtocol | None, sizes: Sequence[Size | None] | None
    ) -> None:
        """Give a value its type and shape. Each size of None equals no other."""
        check_limit("the rank", len(sizes or ()), HIGHEST_RANK)
        known = [self._symbols.fresh() if size is None else size for size in sizes or ()]
        value.type = kind or value.type
        value.shape = None if sizes is None else self._symbols.shape(known)

    def twin(self, value: ir.Value) -> ir.Value:
        """Return a value of no graph, of which all the same is known."""
        twin = ir.Value(name=value.name, type=value.type, shape=value.shape)
        if value in self._contents:
            self._contents[twin] = self._contents[value]
        return twin

    def infer(self, node: ir.Node, *, may_not_run: bool = False) -> None:
        """Give a node's outputs their types and shapes, or raise if the node is invalid.

        In a branch or body, sizes that do not fit are no fault until the node runs.
        """
        for value in node.outputs:
            value.shape = None
            self._contents.pop(value, None)
        try:
            self._infer(node)
        except ModelError as error:
            if not (may_not_run or is_op(node, *_LAX)) or isinstance(error, LimitError):
                raise
            with blaming(node):
                self._infer_by_schema(node, has_sizes=False)
            for value in node.outputs:
                value.shape = None

    def _infer(self, node: ir.Node) -> None:
        with blaming(node):
            if node.domain == OWN_DOMAIN:
                self._infer_own(node)
                return
            self._infer_by_schema(node, has_sizes=True)
            for value in node.outputs:
                self.describe(value, None, self._refined(node, self.sizes(value)))
            result = node.outputs[0]
            if result.dtype in _INTEGERS and result.shape is not None and len(result.shape) <= 1:
                contents = self._computed(node)
                limits = np.iinfo(result.dtype.numpy())
                # Arithmetic that overflows is left to wrap around as it would in a run.
                if contents is not None and all(
                    limits.min <= n <= limits.max for n in contents if isinstance(n, int)
                ):
                    self._contents[result] = contents

    def _infer_own(self, node: ir.Node) -> None:
        """The result has the first input's shape, or that of a standard operator on floats."""
        model, result = reads(node)[0], node.outputs[0]
        dtype = attributes(node).get("to") or _OWN_TYPES.get(node.op_type, model.dtype)
        if node.op_type in _SHAPED_LIKE:
            op_type, count = _SHAPED_LIKE[node.op_type]
            floats = ir.TensorType(ir.DataType.FLOAT)
            inputs = [
                ir.Value(name=x.name, type=floats, shape=x.shape) for x in node.inputs[:count] if x
            ]
            standard = ir.node(op_type, inputs, dict(node.attributes), name=node.name)
            model = standard.outputs[0]
            model.name = result.name
            self._infer_by_schema(standard, has_sizes=True)
            self.describe(model, None, self._refined(standard, self.sizes(model)))
        result.type, result.shape = (
            ir.TensorType(ir.DataType(dtype)) if dtype else None,
            model.shape,
        )

    def _infer_by_schema(self, node: ir.Node, *, has_sizes: bool) -> None:
        inputs = reads(node)
        schema = onnx.defs.get_schema(node.op_type, self.opsets[node.domain], node.domain)
        for position, value in enumerate(node.inputs):
            formal = schema.inputs[min(position, len(schema.inputs) - 1)] if schema.inputs else None
            if value is None and formal is not None and formal.option != _OPTIONAL:
                raise ModelError(f"its input {position} ({formal.name}) is missing")
        if any(value.type is None for value in inputs):
            return
        # onnx refuses the first GroupNormalization, which was withdrawn after exporters had used
        # it, and before opset 14 the Identity through which an inlined branch returns a sequence.
        is_withdrawn = is_op(node, "GroupNormalization") and schema.deprecated and len(inputs) == 3
        kinds = [type(value.type) for value in inputs]
        if is_withdrawn or (is_op(node, "Identity") and kinds == [ir.SequenceType]):
            node.outputs[0].type, node.outputs[0].shape = inputs[0].type, inputs[0].shape
            return
        seen = inputs if has_sizes else [ir.Value(name=v.name, type=v.type) for v in inputs]
        # ir.to_proto would spend most of a load on finding out what it was given.
        types = {str(value.name): ir.serde.serialize_value(value).type for value in seen}
        arrays = {str(value.name): self.array(value) for value in seen}
        # The body of SoftmaxCrossEntropyLoss gives this bfloat16, which it allows only later.
        later = {"": 22} if is_op(node, "NegativeLogLikelihoodLoss") else {}
        inferred = infer_outputs(ir.serde.serialize_node(node), self.opsets | later, types, arrays)
        for value in node.outputs:
            proto = inferred.get(str(value.name), onnx.TypeProto())
            if proto.WhichOneof("value") and proto != onnx.TypeProto(tensor_type={}):
                value.type = ir.serde.deserialize_type_proto_for_type(proto) or value.type
                value.shape = ir.serde.deserialize_type_proto_for_shape(proto)
            elif inputs and schema.outputs[0].type_str == schema.inputs[0].type_str:
                value.type = inputs[0].type  # a few schemas have no inference function

    def _refined(self, node: ir.Node, inferred: list[Size] | None) -> list[Size] | None:
        """Return the output's shape by convolt's own rules, where it has some."""
        given = self.sizes(node.inputs[0]) if node.inputs else None
        if is_op(node, "Reshape"):
            return self._reshaped(node, given, inferred)
        if _reduces_to_a_scalar(node):
            return []  # onnx asks for the input's rank first
        if inferred is None or given is None:
            return inferred
        if is_op(node, "Squeeze") and (axes := attributes(node).get("axes")):
            # Before opset 11, onnx misses the axes that are out of order.
            dropped = resolve_axes(axes, len(given))
            return [size for axis, size in enumerate(given) if axis not in dropped]
        if is_op(node, "Slice") and any(v and self.array(v) is None for v in node.inputs[3:]):
            return [self._symbols.fresh() for _ in given]  # onnx may assume their defaults
        if is_op(node, *_WINDOWED):
            options = attributes(node)
            kernel = options.get("kernel_shape") or (self.sizes(node.inputs[1]) or [])[2:]
            if len(kernel) == len(given) - 2 and all(isinstance(size, int) for size in kernel):
                return inferred[:2] + _window_counts(given[2:], kernel, options)
        if is_op(node, "Resize", "Upsample", "ConvTranspose"):
            return self._where_certain(node, given, inferred)
        return inferred

    def _reshaped(
        self, node: ir.Node, given: list[Size] | None, inferred: list[Size] | None
    ) -> list[Size] | None:
        wanted = self.contents(node.inputs[1])
        match self.sizes(node.inputs[1]):
            case [int(rank)] if inferred is None and rank <= HIGHEST_RANK:
                inferred = [self._symbols.fresh() for _ in range(rank)]  # onnx leaves it open
        if wanted is None or given is None or (attributes(node).get("allowzero") and 0 in wanted):
            return inferred
        sizes = [
            given[i] if size == 0 and i < len(given) else size for i, size in enumerate(wanted)
        ]
        if -1 in sizes:
            position = sizes.index(-1)
            rest = sizes[:position] + sizes[position + 1 :]
            sizes[position] = _quotient(given, rest) or self._symbols.fresh()
        return sizes

    def _where_certain(self, node: ir.Node, given: list[Size], inferred: list[Size]) -> list[Size]:
        """Keep the sizes on which onnx's inference cannot disagree with the kernels."""
        options = attributes(node)
        if node.op_type == "ConvTranspose":
            is_plain = (
                options.get("auto_pad", "NOTSET") == "NOTSET" and "output_shape" not in options
            )
            return (
                inferred if is_plain else inferred[:2] + [self._symbols.fresh() for _ in given[2:]]
            )
        if (
            "axes" not in options
            and options.get("keep_aspect_ratio_policy", "stretch") == "stretch"
        ):
            sizes = self.contents(node.inputs[3]) if len(node.inputs) == 4 else None
            scales = constant(node.inputs[min(2, len(node.inputs) - 1)])
            if sizes and len(sizes) == len(given):
                return sizes
            if scales is not None and scales.shape == (len(given),):
                return [
                    before if scale == 1 else after if scale % 1 == 0 else self._symbols.fresh()
                    for before, after, scale in zip(given, inferred, scales, strict=True)
                ]
        return [self._symbols.fresh() for _ in given]

    def _computed(self, node: ir.Node) -> list[Size] | None:
        """Return the contents of a node's output, if it is arithmetic on shapes."""
        if is_op(node, "Shape"):
            sizes, options = self.sizes(node.inputs[0]), attributes(node)
            return None if sizes is None else sizes[options.get("start") : options.get("end")]
        inputs = [self.contents(value) for value in node.inputs if value is not None]
        known = [contents for contents in inputs if contents is not None]
        if node.domain or not known or len(known) < len(inputs):
            return None
        first, *others = known
        numbers = [number for contents in others for number in contents if isinstance(number, int)]
        has_numbers = len(numbers) == sum(map(len, others))
        match node.op_type, numbers if has_numbers else None:
            case "Cast" | "Reshape" | "Squeeze" | "Unsqueeze", _:
                return first
            case "Concat", _:
                return [size for contents in known for size in contents]
            case "Gather", [*picks] if all(-len(first) <= pick < len(first) for pick in picks):
                return [first[pick] for pick in picks]
            case "Slice", [start, stop] | [start, stop, _] | [start, stop, _, 1] if (
                None not in node.inputs
            ):
                return [first[index] for index in resolve_slice(len(first), start, stop, 1)]
            case "Add", [number]:
                return [size + number for size in first]
            case "Add", _ if len(first) == 1 and isinstance(first[0], int):
                return [size + first[0] for size in others[0]]
            case "Mul", [number] if all(isinstance(size, int) for size in first):
                return [size * number for size in first if isinstance(size, int)]
            case "Sub", [number]:
                return [size + -number for size in first]
            case "Div", [number] if number > 0 and all(map(_is_never_negative, first)):
                return [size // number for size in first]  # Div truncates, where // floors
        return None


def infer_outputs(
    node: onnx.NodeProto,
    opsets: Mapping[str, int],
    types: dict[str, onnx.TypeProto],
    arrays: Mapping[str, Any],
) -> dict[str, onnx.TypeProto]:
    """Check a node and infer its outputs by onnx's rules. Arrays holds the known inputs."""
    data = {
        name: onnx.numpy_helper.from_array(array)
        for name, array in arrays.items()
        if array is not None and array.size <= _LONGEST_SHAPE and array.dtype.kind in "if"
    }
    imports = [onnx.helper.make_opsetid(*opset) for opset in opsets.items()]
    schema = onnx.defs.get_schema(node.op_type, opsets[node.domain], node.domain)
    try:
        return onnx.shape_inference.infer_node_outputs(
            schema, node, types, data, opset_imports=imports
        )
    except Exception as error:  # C++ exceptions arrive as many types
        raise ModelError(str(error).partition("\n")[0]) from error


def _reduces_to_a_scalar(node: ir.Node) -> bool:
    if node.domain or not node.op_type.startswith("Reduce") or any(node.inputs[1:]):
        return False
    return attributes(node) == {"keepdims": 0}


def _window_counts(
    sizes: Sequence[Size], kernel: Sequence[Any], options: dict[str, Any]
) -> list[Size]:
    window = Window.checked(kernel, options.get("strides"), options.get("dilations"))
    offsets = count_offsets(
        window,
        options.get("pads"),
        options.get("auto_pad", "NOTSET"),
        ceil_mode=bool(options.get("ceil_mode")),
    )
    return [
        (size + c) // stride for size, c, stride in zip(sizes, offsets, window.strides, strict=True)
    ]


def _quotient(dividend: Sequence[Size], divisor: Sequence[Size]) -> Size | None:
    """Divide two products of sizes, if the result is a number or a single extent."""
    left = [size for size in dividend if isinstance(size, Extent)]
    for size in divisor:
        if isinstance(size, Extent):
            if size not in left:
                return None
            left.remove(size)
    top, bottom = (
        int(np.prod([size for size in sizes if isinstance(size, int)], dtype=object))
        for sizes in (dividend, divisor)
    )
    if not left and bottom > 0 and top % bottom == 0:
        return top // bottom
    return left[0] if len(left) == 1 and top == bottom else None


def _is_never_negative(size: Size) -> bool:
    # An image has at least one pixel.
    return size >= 0 if isinstance(size, int) else size.offset >= -1
