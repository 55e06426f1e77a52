"""ZipMap, with which classifiers return a dictionary of scores for each row.

The graph has no type for maps. So the engine returns the scores, and they are labelled afterwards.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import onnx
from numpy.typing import NDArray

from convolt.errors import ModelError, ShapeError
from convolt.graph.external_data import proto_nodes
from convolt.inference.signature import NodeArg

_DOMAIN = "ai.onnx.ml"


@dataclass(frozen=True)
class ZipMap:
    output: str
    labels: tuple[int, ...] | tuple[str, ...]

    def describe(self) -> NodeArg:
        key = "string" if isinstance(self.labels[0], str) else "int64"
        return NodeArg(self.output, f"seq(map({key},tensor(float)))", [])

    def __call__(self, scores: NDArray[Any]) -> list[dict[Any, float]]:
        if scores.ndim not in (1, 2) or scores.shape[-1] != len(self.labels):
            raise ShapeError(
                f"ZipMap of output {self.output!r}: expected rows of {len(self.labels)} scores, "
                f"got shape {list(scores.shape)}"
            )
        rows = scores.reshape(-1, len(self.labels)).tolist()
        return [dict(zip(self.labels, row, strict=True)) for row in rows]

    def attach(self, graph: onnx.GraphProto) -> None:
        """Undo `detach_zipmaps`."""
        scores, is_text = f"{self.output}/scores", isinstance(self.labels[0], str)
        for names in (names for node in graph.node for names in (node.input, node.output)):
            names[:] = [scores if name == self.output else name for name in names]
        for tensor in graph.initializer:
            tensor.name = scores if tensor.name == self.output else tensor.name
        helper = onnx.helper
        node = helper.make_node("ZipMap", [scores], [self.output], domain=_DOMAIN)
        kind = "classlabels_strings" if is_text else "classlabels_int64s"
        node.attribute.append(helper.make_attribute(kind, list(self.labels)))
        graph.node.append(node)
        key = onnx.TensorProto.STRING if is_text else onnx.TensorProto.INT64
        row = helper.make_map_type_proto(
            key, helper.make_tensor_type_proto(onnx.TensorProto.FLOAT, None)
        )
        for output in graph.output:
            if output.name == self.output:
                output.type.CopyFrom(helper.make_sequence_type_proto(row))


def detach_zipmaps(proto: onnx.ModelProto) -> list[ZipMap]:
    """Make each output that comes from a ZipMap give that node's input instead."""
    graph, found, relabelled = proto.graph, [], set[str]()
    makers = {name: node for node in graph.node for name in node.output}
    nodes = []
    for output in graph.output:
        names = [output.name]
        while (node := makers.get(names[-1])) and node.op_type == "Identity" and node.input:
            if node.input[0] in names:
                break  # a cycle, which loading reports
            names.append(node.input[0])
        if node and (node.domain, node.op_type) == (_DOMAIN, "ZipMap"):
            found.append(ZipMap(output.name, _labels(node)))
            relabelled.update(names)
            nodes.append(node)
    for node in nodes:
        node.domain, node.op_type = "", "Identity"
        del node.attribute[:]
    for declared in (*graph.output, *graph.value_info):
        if declared.name in relabelled:
            declared.ClearField("type")
    if found and not any(opset.domain == "" for opset in proto.opset_import):
        proto.opset_import.add(domain="", version=onnx.defs.onnx_opset_version())
    for node in proto_nodes(proto):
        is_reader = node.op_type != "Identity" and relabelled.intersection(node.input)
        if is_reader or (node.domain, node.op_type) == (_DOMAIN, "ZipMap"):
            raise ModelError("convolt runs ZipMap only where it gives an output of the model")
    return found


def _labels(node: onnx.NodeProto) -> tuple[int, ...] | tuple[str, ...]:
    given = {a.name: a for a in node.attribute if a.ints or a.strings}
    if given.keys() == {"classlabels_int64s"} and given["classlabels_int64s"].ints:
        return tuple(given["classlabels_int64s"].ints)
    if given.keys() == {"classlabels_strings"} and given["classlabels_strings"].strings:
        return tuple(text.decode(errors="replace") for text in given["classlabels_strings"].strings)
    raise ModelError(
        f"ZipMap node {node.name!r} must have either classlabels_int64s or classlabels_strings, "
        f"got {sorted(given)}"
    )
