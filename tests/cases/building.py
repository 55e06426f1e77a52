"""The registry of cases, and the graph pieces and float64 oracles that they share."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from onnx import TensorProto as T
from onnx import helper

from tests.support.graphs import Case, Graph

CASES: dict[str, Callable[[], Case]] = {}


def case(build: Callable[[], Case]) -> Callable[[], Case]:
    """Register a case under its function name."""
    assert build.__name__ not in CASES
    CASES[build.__name__] = build
    return build


def sample_linear(x: np.ndarray, rows: np.ndarray, cols: np.ndarray) -> np.ndarray:
    """Bilinear samples of an NCHW array at the given coordinates, clamped to the edges."""
    y = x.astype(np.float64)
    for axis, coords in ((2, rows), (3, cols)):
        grid = np.arange(x.shape[axis])
        y = np.apply_along_axis(lambda line, c=coords, g=grid: np.interp(c, g, line), axis, y)
    return y


def spread_stride2(x: np.ndarray, w: np.ndarray) -> np.ndarray:
    """Uncropped, ungrouped 2-D transposed convolution with stride 2."""
    (batch, _, rows, cols), (_, channels, kh, kw) = x.shape, w.shape
    y = np.zeros((batch, channels, 2 * (rows - 1) + kh, 2 * (cols - 1) + kw))
    for i, j in np.ndindex(kh, kw):
        y[:, :, i : i + 2 * rows : 2, j : j + 2 * cols : 2] += np.einsum(
            "nchw,cm->nmhw", x, w[:, :, i, j]
        )
    return y


F32, I64 = np.float32, np.iinfo(np.int64)


def scalar(value: Any, dtype: Any = F32) -> np.ndarray:
    return np.array(value, dtype)


def real(g: Graph, x: str) -> str:
    return g.op("Cast", x, to=T.FLOAT)


def several(g: Graph, count: int, kind: str, *inputs: Any, **attrs: Any) -> list[str]:
    """A node with more than one output."""
    first = g.op(kind, *inputs, **attrs)
    g.nodes[-1].output.extend(f"{first}_{i}" for i in range(1, count))
    return list(g.nodes[-1].output)


def free(g: Graph, value: np.ndarray, *axes: int) -> str:
    """A feed whose sizes on some axes are not declared."""
    name = g.feed(value)
    for axis in axes:
        g.inputs[-1].type.tensor_type.shape.dim[axis].dim_param = f"{name}_{axis}"
    return name


def nested(
    g: Graph,
    build: Callable[[], Sequence[str]],
    inputs: Sequence[Any] = (),
    types: Sequence[Any] = (),
) -> Any:
    """Move the nodes that build makes into a subgraph. Constants stay in the outer scope."""
    start = len(g.nodes)
    outputs = build()
    nodes = g.nodes[start:]
    g.nodes[start:] = [
        helper.make_node("Identity", [g.const(scalar(0))], [f"gap{start + i}"])
        for i in range(len(nodes))
    ]
    kinds = types or [(T.FLOAT, None)] * len(outputs)
    infos = [
        helper.make_tensor_value_info(n, *kind) for n, kind in zip(outputs, kinds, strict=True)
    ]
    return helper.make_graph(
        nodes, f"body{start}", [helper.make_tensor_value_info(*i) for i in inputs], infos
    )


def inside_if(g: Graph, build: Callable[[], str]) -> str:
    """The same nodes in both branches of an If whose condition is fed."""
    then, other = nested(g, lambda: [build()]), nested(g, lambda: [build()])
    return g.op("If", g.feed(scalar(True, bool)), then_branch=then, else_branch=other)


def windows(
    x: np.ndarray, k: int, pads: Sequence[int], fill: float = 0, stride: int = 1
) -> np.ndarray:
    padded = np.pad(x.astype(np.float64), ((0, 0), (0, 0), pads, pads), constant_values=fill)
    return np.lib.stride_tricks.sliding_window_view(padded, (k, k), (2, 3))[
        :, :, ::stride, ::stride
    ]


def conv64(x: np.ndarray, w: np.ndarray, pad: int = 0) -> np.ndarray:
    return np.einsum(
        "nchwij,mcij->nmhw", windows(x, w.shape[2], (pad, pad)), w.astype(np.float64), optimize=True
    )


def column(x: np.ndarray, trailing: int = 2) -> np.ndarray:
    return x.astype(np.float64).reshape(-1, *[1] * trailing)


def whole(g: Graph, dtype: Any, *shape: int) -> np.ndarray:
    return g.rng.integers(np.iinfo(dtype).min, np.iinfo(dtype).max + 1, shape).astype(dtype)


def softmax64(x: np.ndarray) -> np.ndarray:
    with np.errstate(invalid="ignore"):
        powers = np.exp(x - x.max(-1, keepdims=True))
        return powers / powers.sum(-1, keepdims=True)


def within_if(built: Case) -> Case:
    """Any case, with its whole graph moved into both branches of an If."""
    model, feeds, expected = built
    graph = model.graph
    branch = helper.make_graph(graph.node, "branch", [], graph.output)
    outputs = [helper.make_value_info(f"outer_{v.name}", v.type) for v in graph.output]
    node = helper.make_node(
        "If", ["taken"], [v.name for v in outputs], then_branch=branch, else_branch=branch
    )
    inputs = [*graph.input, helper.make_tensor_value_info("taken", T.BOOL, [])]
    outer = helper.make_graph([node], "case", inputs, outputs, graph.initializer)
    return (
        helper.make_model(outer, opset_imports=model.opset_import, ir_version=10),
        feeds | {"taken": scalar(True, bool)},
        expected,
    )
