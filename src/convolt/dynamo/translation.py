"""Spell a region in ONNX, by PyTorch's own translation. It lacks only the few rules below."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Sequence
from typing import Any

import onnx_ir as ir
from onnxscript import opset18
from onnxscript.function_libs.torch_lib.ops.nn import aten_scaled_dot_product_attention
from torch import Tensor, fx
from torch.fx.experimental.symbolic_shapes import optimization_hint
from torch.onnx._internal.exporter import _core, _ir_passes, _registration

from convolt.dynamo.admission import INTERPOLATE, aten, value_of

op: Any = opset18
_OPSET = 20  # the first with Gelu
_IR_VERSION = 10

Order = tuple[int, ...] | None


def memory_order(node: fx.Node) -> Order:
    """Return a tensor's axes from the outermost in memory, unless that is their own order."""
    value = value_of(node)
    if not isinstance(value, Tensor):
        return None
    strides = [optimization_hint(stride) for stride in value.stride()]
    # Of two axes with one stride, the longer is the outer.
    keys = [
        (-stride, optimization_hint(size) == 1)
        for stride, size in zip(strides, value.shape, strict=True)
    ]
    order = tuple(sorted(range(value.dim()), key=keys.__getitem__))
    long = [axis for axis in order if not keys[axis][1]]
    return None if long == sorted(long) else order


def inverse(order: Sequence[int]) -> list[int]:
    return [order.index(axis) for axis in range(len(order))]


def translate(body: fx.GraphModule, constants: Sequence[Tensor]) -> bytes:
    """Return a model whose inputs and outputs have their axes in `memory_order`."""
    graph = ir.Graph([], [], nodes=[], name="region", opset_imports={"": _OPSET})
    model = ir.Model(graph, ir_version=_IR_VERSION)
    _core._translate_fx_graph(
        body.graph,
        model,
        graph_like=graph,
        owned_graphs={},
        lower="at_conversion",
        registry=_registry(),
    )
    _ir_passes.add_opset_imports(model)
    for function in model.functions.values():  # written for 18, in operators that did not change
        function.opset_imports[""] = _OPSET
    ports = zip(body.graph.find_nodes(op="placeholder"), list(graph.inputs), strict=True)
    graph.inputs.clear()
    for position, (node, value) in enumerate(ports):
        if position < len(constants):
            value.const_value = ir.Tensor(constants[position].detach().clone().numpy(force=True))
            graph.register_initializer(value)
        else:
            graph.inputs.append(_stored_input(graph, value, memory_order(node)))
    results: Any = body.graph.output_node().args[0]
    for position, node in enumerate(results):
        if order := memory_order(node):
            stored = ir.node("Transpose", [graph.outputs[position]], {"perm": order})
            graph.append(stored)
            graph.outputs[position] = stored.outputs[0]
    return ir.to_proto(model).SerializeToString()


def _stored_input(graph: ir.Graph, value: ir.Value, order: Order) -> ir.Value:
    if order is None:
        return value
    assert value.shape is not None
    shape = ir.Shape([value.shape[axis] for axis in order])
    stored = ir.Value(name=f"{value.name}_stored", type=value.type, shape=shape)
    restore = ir.node("Transpose", [stored], {"perm": inverse(order)})
    graph.insert_before(graph[0], restore)
    value.replace_all_uses_with(restore.outputs[0])
    return stored


@functools.cache
def _registry() -> _registration.ONNXRegistry:
    registry = _registration.ONNXRegistry.from_torchlib(_OPSET)
    rules: dict[Any, Any] = {
        INTERPOLATE: _interpolate,
        aten._scaled_dot_product_flash_attention_for_cpu.default: _attention,
        aten._safe_softmax.default: _safe_softmax,
        aten.rsub.Scalar: _subtract_from,
        aten.as_strided.default: _restrided,
        aten.split.Tensor: _split,
        aten.split_with_sizes.default: _split_with_sizes,
    }
    for target, rule in rules.items():
        registry.register_op(target, rule)
    return registry


def _interpolate(x: Any, sizes: Any, scales: Any, mode: str, coordinates: str, *_: Any) -> Any:
    options = {"mode": mode, "coordinate_transformation_mode": coordinates}
    if mode == "nearest":
        options |= {"coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"}
    if all(scales):
        return op.Resize(x, None, op.Constant(value_floats=[1.0, 1.0, *scales]), **options)
    spatial = [op.Reshape(op.Cast(size, to=ir.DataType.INT64), [1]) for size in sizes]
    return op.Resize(x, None, None, op.Concat(op.Shape(x, end=2), *spatial, axis=0), **options)


def _attention(
    query: Any,
    key: Any,
    value: Any,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    attn_mask: Any = None,
    scale: float | None = None,
) -> list[Any]:
    result = aten_scaled_dot_product_attention(
        query, key, value, attn_mask, dropout_p, is_causal, scale
    )
    return [result if attn_mask is None else _zero_masked_rows(result, attn_mask, -1)]


def _safe_softmax(x: Any, dim: int, dtype: Any = None) -> Any:
    return _zero_masked_rows(op.Softmax(x, axis=dim), x, dim)


def _zero_masked_rows(result: Any, scores: Any, axis: int) -> Any:
    """Where all scores are minus infinity, PyTorch gives zero, and ONNX NaN."""
    return op.Where(op.Equal(op.ReduceMax(scores, [axis]), -math.inf), 0.0, result)


def _subtract_from(x: Any, other: float, alpha: float = 1.0) -> Any:
    return op.Sub(float(other), x if alpha == 1 else op.Mul(x, float(alpha)))


def _restrided(x: Any, *_: Any) -> Any:
    return op.Identity(x)


def _split(x: Any, split_size: int, dim: int = 0) -> list[Any]:
    return _split_with_sizes(x, [split_size] * -(-x.shape[dim] // split_size), dim)


def _split_with_sizes(x: Any, split_sizes: Sequence[int], dim: int = 0) -> list[Any]:
    """PyTorch's rule makes a sequence, which has no kernel."""
    edges = itertools.pairwise(itertools.accumulate(split_sizes, initial=0))
    return [op.Slice(x, [start], [stop], [dim]) for start, stop in edges]
