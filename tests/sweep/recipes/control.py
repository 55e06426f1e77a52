"""Operators with subgraphs. Those read the outer scope, and may nest."""

import re

import numpy as np
import onnx.parser
from onnx import TensorProto

from tests.sweep.draw import Value, recipe
from tests.sweep.recipes.sequences import sequence
from tests.sweep.values import between, code_of


def _dtype(d):
    """Draw a type that ONNX Runtime has arithmetic for, since subgraphs cannot be widened."""
    d.can_widen = False
    return np.dtype(d.pick(np.float32, np.float32, np.float64, np.int64))


def _graph(dtype, inputs, outputs, nodes):
    """Parse a graph, in whose text T stands for the element type."""
    text = f"body ({', '.join(inputs)}) => ({', '.join(outputs)}) {{ {' '.join(nodes)} }}"
    name = TensorProto.DataType.Name(code_of(dtype)).lower()
    return onnx.parser.parse_graph(re.sub(r"\bT\b", name, text))


def _step(d, source, target, shape, dtype):
    """Return nodes that compute target from source and the outer scope, in the same shape."""
    other = d.capture(d.array(d.broadcastable(shape), dtype))
    plain = f"{target} = {d.pick('Add', 'Sub', 'Mul')}({source}, {other})"
    if d.chance(0.6):
        return plain
    if d.chance():
        first, second = (_step(d, source, f"{target}_{k}", shape, dtype) for k in "ab")
        return f"""{target} = If({d.capture(np.array(d.chance()))}) <
            then_branch = a () => (T[] {target}_a) {{ {first} }},
            else_branch = b () => (T[] {target}_b) {{ {second} }}>"""
    trips, always = d.capture(np.array(d.integer(0, 2))), d.capture(np.array(True))
    return f"""{target} = Loop({trips}, {always}, {source}) <body = inner
        (int64 {target}_i, bool {target}_c, T[] {target}_x) => (bool {target}_d, T[] {target}_y)
        {{ {target}_d = Identity({target}_c) {target}_y = Add({target}_x, {other}) }}>"""


@recipe("If")
def branch(d):
    dtype, shape = _dtype(d), d.shape(1, 3)
    d.data(d.pick((), (1,)))
    count, has_sequence = d.integer(1, 2), d.version >= 13 and d.chance(0.3)
    for name in ("then", "else"):
        shape = d.shape(0, 3) if d.version >= 11 else shape
        x = d.capture(d.array(shape, dtype))
        nodes = [_step(d, x, f"{name}{k}", shape, dtype) for k in range(count)]
        outputs = [f"T[] {name}{k}" for k in range(count)]
        if d.chance(0.3):
            nodes[-1] = f"{name}{count - 1} = Identity({x})"
        if has_sequence:
            nodes.append(f"{name}_all = SequenceConstruct({x}, {name}0)")
            outputs.append(f"seq(T[]) {name}_all")
        d.set(**{f"{name}_branch": _graph(dtype, [], outputs, nodes)})
    d.outputs = [True] * len(outputs)


@recipe("Loop")
def loop(d):
    dtype, shape = _dtype(d), d.shape(1, 3)
    d.maybe((), between(0, 4))
    if d.wants(1 if d["M"] is None else 0.6):
        d.give(d.chance(0.85))
    if d["cond"] is not None and (d["M"] is None or d.chance()):
        # Less takes integers only from opset 9.
        last = d.capture(np.array(d.integer(0, 3), np.float32))
        nodes = [f"trip_f = Cast<to = 1>(i) go = Less(trip_f, {last})"]
    else:
        nodes = ["go = Identity(c)"]
    inputs, outputs = ["int64 i", "bool c"], ["bool go"]

    def carry(value, kind, name, text):
        d.inputs.append(Value(value, dtype))
        inputs.append(f"{kind} {name}")
        outputs.append(f"{kind} {name}_next")
        nodes.append(text)

    carry(d.array(shape, dtype), "T[]", "a", _step(d, "a", "a_next", shape, dtype))
    if d.chance(0.4):
        carry(d.array(shape, dtype), "T[]", "grown", "grown_next = Concat<axis = 0>(grown, a)")
    if d.chance(0.3):
        carry(d.array(shape, dtype), "T[]", "lagging", "lagging_next = Identity(a)")
    if d.version >= 13 and d.chance(0.4):
        start = [d.array(shape, dtype) for _ in range(d.integer(0, 1))]
        carry(start, "seq(T[])", "kept", "kept_next = SequenceInsert(kept, a_next)")
    if d.chance(0.6):
        nodes.append(_step(d, "a_next", "stacked", shape, dtype))
        outputs.append(f"T{list(shape)} stacked")
    if d.chance(0.3):
        nodes.append("counted = Identity(i)")
        outputs.append("int64 counted")
    d.set(body=_graph(dtype, inputs, outputs, nodes))
    d.outputs = [True] * (len(outputs) - 1)


@recipe("Scan")
def scan(d):
    dtype, shape, steps = _dtype(d), d.shape(0, 2), d.integer(1, 4)
    states, scanned, stacked = d.integer(0, 2), d.integer(1, 2), d.integer(1, 2)
    batch = [d.integer(1, 3)] if d.version == 8 else []
    if batch:
        d.maybe(batch, between(1, steps))

    def axes(count):
        return [d.signed(d.integer(0, len(shape)), len(shape) + 1) for _ in range(count)]

    for _ in range(states):
        d.give(d.array([*batch, *shape], dtype), dtype)
    for axis in d.option("scan_input_axes", axes(scanned)) or [0] * scanned:
        sizes = list(shape)
        sizes.insert(axis % (len(shape) + 1), steps)
        d.give(d.array(batch + sizes, dtype), dtype)
    d.option("scan_output_axes", axes(stacked))
    d.option("directions", d.integers(scanned, 0, 1))
    d.option("scan_input_directions", d.integers(scanned, 0, 1))
    d.option("scan_output_directions", d.integers(stacked, 0, 1))

    inputs = [*(f"s{k}" for k in range(states)), *(f"e{k}" for k in range(scanned))]
    outputs = [*(f"t{k}" for k in range(states)), *(f"o{k}" for k in range(stacked))]
    nodes = [f"mixed = Sub({inputs[0]}, {inputs[-1]}) both = Add(mixed, e0)"]
    nodes += [_step(d, d.pick("both", *inputs), name, shape, dtype) for name in outputs]
    kind = f"T{list(shape) or ''}"
    declared = ([f"{kind} {name}" for name in names] for names in (inputs, outputs))
    d.set(body=_graph(dtype, *declared, nodes), num_scan_inputs=scanned)
    d.outputs = [True] * len(outputs)


@recipe("SequenceMap")
def sequence_map(d):
    dtype = d.types["S"] = d.types["V"] = _dtype(d)
    shapes = [d.shape(0, 2) for _ in range(d.count())]
    sequence(d, shapes, between(-3, 3))
    inputs, outputs, nodes = ["T[] a"], ["T[] b"], [_step(d, "a", "b", (), dtype)]
    if d.chance(0.7):
        if d.chance():
            sequence(d, shapes, between(-3, 3))
        else:
            d.data(())
        inputs.append("T[] c")
        outputs.append("T[] e")
        nodes.append("e = Mul(b, c)")
    d.set(body=_graph(dtype, inputs, outputs, nodes))
    d.outputs = [True] * len(outputs)
