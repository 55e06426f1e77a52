"""What a drawn node should give, according to ONNX Runtime with its optimisations off."""

from collections.abc import Iterator

import numpy as np
import onnx
from onnx import TensorProto, helper

from tests.sweep.draw import Draw, Value
from tests.sweep.engines import RunError, on_onnxruntime
from tests.sweep.judges import exact
from tests.sweep.placements import Builder, Types, innermost, type_of
from tests.sweep.values import is_exotic, is_float, is_integer

NEWEST_OPSET = 28
"""The last that ONNX Runtime loads."""
_LAST_COMPLETE_OPSET = 26
"""The last for which it has all the kernels that definitions use."""
_FIRST_OPSET_FOR_TYPES = 22
"""From here on, a new version of an operator with the same attributes only adds types."""

_WIDER = [
    (np.float64, np.int64),
    (np.float32, np.int64),
    (np.float32, np.int32),
    (np.float64, np.float64),
    (np.float32, np.float32),
]
"""Types to try for the floats and for the integers of a node."""


def answers(d: Draw, results: Types, refusals: list[str]) -> Iterator[list]:
    """Yield the results in the node's own types or, without a kernel for those, in wider ones.

    Then yield those in wider floats, which arbitrate. Note each refusal of ONNX Runtime.
    """
    if d.formula:
        inputs = (value and value.data for value in d.inputs)
        yield _converted([np.asarray(d.formula(*inputs))], results)
        return
    is_answered = False
    for values in _variants(d):
        pairs = zip(values.values(), d.named_values().values(), strict=True)
        if is_answered and not any(_is_finer(new.dtype, old.dtype) for new, old in pairs):
            continue
        for opset, is_defined in _spellings(d):
            try:
                answer = on_onnxruntime(*_model(d, values, results, opset, is_defined))
            except RunError as error:
                refusals.append(str(error))
            else:
                is_answered = True
                yield _converted(answer, results)
                break


def _is_finer(new: np.dtype, old: np.dtype) -> bool:
    return is_float(old) and new.itemsize > old.itemsize


def _spellings(d: Draw) -> Iterator[tuple[int, bool]]:
    """Yield opsets in which to ask, and whether to ask for ONNX's definition of the node."""
    if d.version <= NEWEST_OPSET:
        yield min(d.opset, NEWEST_OPSET), False
    if d.version >= _FIRST_OPSET_FOR_TYPES and onnx.defs.has(d.op, d.version - 1):
        older = onnx.defs.get_schema(d.op, d.version - 1)
        if set(older.attributes) == set(d.schema.attributes):
            yield d.version - 1, False
    if d.schema.has_function or d.schema.has_context_dependent_function:
        yield min(d.opset, _LAST_COMPLETE_OPSET), True


def _variants(d: Draw) -> Iterator[dict[str, Value]]:
    """Yield the inputs as drawn, then in each wider set of types that holds the same values."""
    values = d.named_values()
    yield values
    seen = [[value.dtype for value in values.values()]]
    for floats, integers in _WIDER if d.can_widen else ():
        wider = dict(values)
        for position, value in enumerate(d.inputs):
            if value and _counts_as_number(d, value.dtype):
                dtype = np.dtype(floats if is_float(value.dtype) else integers)
                if dtype != value.dtype and dtype in d.allowed(d.formal(position).type_str):
                    wider[f"x{position}"] = Value(
                        _cast(value.data, dtype), dtype, value.is_optional
                    )
        dtypes = [value.dtype for value in wider.values()]
        if dtypes not in seen and all(map(_is_same, wider.values(), values.values())):
            seen.append(dtypes)
            yield wider


def _counts_as_number(d: Draw, dtype: np.dtype) -> bool:
    """Booleans do where data is only moved or compared. As masks, numbers mean something else."""
    return is_float(dtype) or is_integer(dtype) or (dtype.kind == "b" and d.judge is exact)


def _is_same(new: Value, old: Value) -> bool:
    if new is old or old.data is None:
        return True
    news, olds = (v.data if isinstance(v.data, list) else [v.data] for v in (new, old))
    # Python compares integers with floats exactly.
    pairs = (
        zip(a.ravel().tolist(), b.ravel().tolist(), strict=True)
        for a, b in zip(news, olds, strict=True)
    )
    return all(a == b or b != b for pair in pairs for a, b in pair)


def _model(d: Draw, values: dict[str, Value], results: Types, opset: int, is_defined: bool):
    """Return a model that ONNX Runtime may be able to run, and its feeds."""
    b, node = Builder(d), d.node(**d.restated)
    b.opsets[d.schema.domain] = opset
    for name, value in values.items():
        # Python cannot pass the exotic types in or out.
        if isinstance(value.data, np.ndarray) and not is_exotic(value.dtype):
            b.feed(name, value, value.data.shape)
        else:
            b.constant(name, value)
    functions = [_define(d, node, values, b)] if is_defined else []
    if d["layout"]:
        _add_sequence_first(node, b)
    else:
        b.nodes.append(node)
    outputs = []
    for name, kind in results.items():
        if kind.HasField("tensor_type") and is_exotic(_dtype(kind)):
            b.add("Cast", [name], [name := f"{name}_float"], to=TensorProto.FLOAT)
        outputs.append(name)
    model = b.model(dict.fromkeys(outputs, onnx.TypeProto()))
    model.functions.extend(functions)
    return model, b.feeds


def _define(d: Draw, node: onnx.NodeProto, values: dict[str, Value], b: Builder):
    """Make the node into a call of ONNX's own definition of it, and return that function."""
    if d.schema.has_context_dependent_function:
        types = [
            type_of(values[name], values[name].data.shape) if name else onnx.TypeProto()
            for name in node.input
        ]
        serialized = d.schema.get_context_dependent_function(
            node.SerializeToString(), [kind.SerializeToString() for kind in types]
        )
        function = onnx.FunctionProto.FromString(serialized)
    else:
        function = d.schema.function_body
    for name, attribute in d.schema.attributes.items():
        if name not in d.attributes and attribute.default_value.type:
            node.attribute.append(attribute.default_value)
    function.name, function.domain = d.op, "definition"
    node.domain, b.opsets[function.domain] = function.domain, 1
    del function.opset_import[:]
    function.opset_import.append(helper.make_opsetid("", b.opsets[""]))
    return function


def _add_sequence_first(node: onnx.NodeProto, b: Builder) -> None:
    """Add a recurrent node of layout 1, which ONNX Runtime lacks, as one of layout 0."""
    for position, name in enumerate(node.input):
        if name and position in (0, 5, 6):
            node.input[position] = f"{name}_swapped"
            b.add("Transpose", [name], [node.input[position]], perm=[1, 0, 2])
    b.nodes.append(node)
    for position, name in enumerate(node.output):
        if name:
            node.output[position] = f"{name}_swapped"
            perm = [1, 0, 2] if position else [2, 0, 1, 3]
            b.add("Transpose", [node.output[position]], [name], perm=perm)


def _converted(values: list, results: Types) -> list:
    return [_cast(v, _dtype(kind)) for v, kind in zip(values, results.values(), strict=True)]


def _cast(value, dtype: np.dtype):
    if isinstance(value, list):
        return [_cast(part, dtype) for part in value]
    return value.astype(dtype) if isinstance(value, np.ndarray) else value


def _dtype(kind: onnx.TypeProto) -> np.dtype:
    return helper.tensor_dtype_to_np_dtype(innermost(kind).elem_type)
