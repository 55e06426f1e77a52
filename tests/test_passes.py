"""A scan of every rewrite, with the near misses that it must leave alone, and of whole networks."""

import os

import numpy as np
import pytest
from hypothesis import strategies as st
from onnx import TensorProto, helper

from convolt.codegen import runnable_targets
from convolt.graph import RULES
from convolt.testing import floats, ints, networks, on_convolt, on_onnxruntime, scan
from tests.support.graphs import Graph

SIDES = st.integers(3, 7)


def near_miss(draw, *kinds):
    """Draw one way to spoil a pattern or, half of the time, None."""
    return draw(st.none() | st.sampled_from(kinds))


def operators(program):
    return [node.op_type for node in program.nodes]


def expecting(program, after):
    """Note the operators that a rewrite leaves. None stands for those that are there now."""
    program.notes["after"] = operators(program) if after is None else after
    return program


@st.composite
def shuffles(draw):
    miss = near_miss(draw, "reader", "output", "permutation", "batch", "pixels", "ending")
    n, groups, members, h, w = (
        2,
        draw(st.integers(2, 4)),
        draw(st.integers(2, 5)),
        draw(SIDES),
        draw(st.integers(8, 9)),
    )
    spelling = draw(st.sampled_from(["constant", "wildcards", "computed"]))
    g = Graph(opset=draw(st.sampled_from([11, 19])))
    x = g.input(
        n,
        groups * members,
        h,
        w,
        dynamic={"constant": (), "wildcards": (0,), "computed": (0, 2, 3)}[spelling],
    )
    split, merge = ints(n, groups, members, h, w), ints(n, groups * members, h, w)
    if spelling == "wildcards":
        split, merge = ints(0, groups, -1, h, w), ints(-1, groups * members, h, w)
    if spelling == "computed":
        shape = g.op("Shape", x)
        batch, pixels = g.op("Gather", shape, ints(0)), g.op("Slice", shape, ints(2), ints(4))
        split = g.op("Concat", batch, ints(groups, members), pixels, axis=0)
        merge = g.op("Concat", batch, ints(-1), pixels, axis=0)
    split = {
        "batch": ints(1, n * groups, members, h, w),
        "pixels": ints(n, groups, h, members, w),
    }.get(miss, split)
    grouped = g.op("Reshape", x, split)
    swapped = g.op(
        "Transpose", grouped, perm=(0, 2, 1, 4, 3) if miss == "permutation" else (0, 2, 1, 3, 4)
    )
    g.outputs = [g.op("Reshape", swapped, ints(n, -1, w, h) if miss == "ending" else merge)]
    g.outputs += {
        "output": [swapped],
        "reader": [g.op("Relu", grouped)] if miss == "reader" else [],
    }.get(miss, [])
    if miss and spelling == "computed":
        g.outputs += [name for node in g.nodes if node.op_type == "Concat" for name in node.output]
    return expecting(g, None if miss else ["ChannelShuffle"])


@st.composite
def normalised_convolutions(draw):
    miss = near_miss(draw, "reader", "output", "fed filters")
    g, kind = Graph(), draw(st.sampled_from(["Conv", "ConvTranspose"]))
    groups, inputs, outputs = (draw(st.integers(1, 4)) for _ in range(3))
    filters = g.weight(
        *((groups * outputs, inputs) if kind == "Conv" else (groups * inputs, outputs)), 2, 3
    )
    x, bias = (
        g.input(1, groups * inputs, draw(SIDES), 5),
        [g.random(groups * outputs)] * draw(st.booleans()),
    )
    y = g.op(kind, x, g.feed(filters) if miss == "fed filters" else filters, *bias, group=groups)
    g.outputs = [g.batch_norm(y, groups * outputs)]
    g.outputs += [y] if miss == "output" else [g.op("Relu", y)] if miss == "reader" else []
    return expecting(g, None if miss else [kind])


@st.composite
def padded_convolutions(draw):
    miss = near_miss(draw, "edge", "value", "crop", "batch", "pool", "same")
    g, (top, left, bottom, right) = (
        Graph(),
        draw(st.lists(st.integers(0, 2), min_size=4, max_size=4)),
    )
    pads = ints(miss == "batch", 0, -1 if miss == "crop" else top, left, 0, 0, bottom, right)
    fill = [floats(miss == "value").reshape(())] * (miss == "value" or draw(st.booleans()))
    x = g.op(
        "Pad",
        g.input(1, 3, 6, draw(SIDES)),
        pads,
        *fill,
        mode="edge" if miss == "edge" else "constant",
    )
    if miss == "pool":
        g.op("MaxPool", x, kernel_shape=(2, 2))
    else:
        own = (
            {"auto_pad": "SAME_UPPER"}
            if miss == "same"
            else draw(st.sampled_from([{}, {"pads": (1, 0, 0, 2)}, {"auto_pad": "VALID"}]))
        )
        g.conv(x, 4, 3, 3, 3, **own)
    return expecting(g, None if miss else ["Conv"])


@st.composite
def identities(draw):
    miss, g = near_miss(draw, "other type", "mask", "input to output"), Graph()
    x = g.input(draw(SIDES), draw(SIDES))
    kind = {"other type": "Cast", "mask": "Dropout", "input to output": "Identity"}.get(
        miss
    ) or draw(st.sampled_from(["Identity", "Cast", "Dropout"]))
    options = {"to": 11 if miss else 1} if kind == "Cast" else {}
    g.outputs = g.ops(kind, 1 + (miss == "mask"), x if miss else g.op("Relu", x), **options)
    return expecting(g, None if miss else ["Relu"])


@st.composite
def shape_arithmetic(draw):
    miss, g = near_miss(draw, "dynamic"), Graph()
    shape, axis = [draw(SIDES) for _ in range(3)], draw(st.integers(-3, 2))
    x = g.input(*shape, dynamic=[(axis + (not miss)) % 3])
    size = g.op("Gather", g.op("Shape", x), ints(axis))
    size = g.op(
        draw(st.sampled_from(["Add", "Mul", "Div", "Sub"])), size, ints(draw(st.integers(1, 2)))
    )
    g.op("Slice", x, ints(0), size, ints(1))
    return expecting(g, None if miss else ["Slice"])


@st.composite
def constants(draw):
    miss, g = near_miss(draw, "default", "resize"), Graph()
    weights = g.const(g.random(1, 1, draw(SIDES), draw(SIDES)))
    if miss == "default":
        g.feed(g.random(*g.initializers[0].dims), name=weights)
    if miss == "resize":
        value = g.op("Resize", weights, "", floats(1, 1, 2, 2))
    else:
        value = g.op(draw(st.sampled_from(["Exp", "Transpose", "ReduceMean", "Softmax"])), weights)
    g.op("Add", g.input(1), value)
    return expecting(g, None if miss else ["Add"])


@st.composite
def dequantisations(draw):
    miss, g = near_miss(draw, "half floats"), Graph()
    dtype, axis, shape = (
        draw(st.sampled_from([np.uint8, np.int8])),
        draw(st.integers(-2, 1)),
        (draw(SIDES), draw(SIDES)),
    )
    per_axis = draw(st.booleans())
    whole = lambda rng, shape: np.asarray(rng.integers(0, 128, shape), dtype)  # noqa: E731
    size = (shape[axis],) if per_axis else ()
    scale = np.asarray(g.rng.uniform(0.1, 1, size), np.float16 if miss else np.float32)
    g.op("DequantizeLinear", g.input(*shape, generate=whole), scale, whole(g.rng, size), axis=axis)
    parameter = ["Cast", "Reshape"] if per_axis else ["Cast"]
    return expecting(g, None if miss else ["Cast", *parameter, "Sub", *parameter, "Mul"])


@st.composite
def scaled_convolutions(draw):
    miss = near_miss(draw, "reader", "zero", "per column", "more axes")
    g, kind = Graph(), draw(st.sampled_from(["Conv", "ConvTranspose"]))
    groups = draw(st.sampled_from([1, 2]))
    bias = [g.random(4)] * draw(st.booleans())
    y = g.op(kind, g.input(1, 4, 4, 4), g.weight(4, 4 // groups, 1, 1), *bias, group=groups)
    shape = draw(st.sampled_from([(), (1,), (4, 1, 1), (1, 4, 1, 1)]))
    numbers = g.random(*{"per column": (4,), "more axes": (1, 1, 4, 1, 1)}.get(miss, shape))
    operator = "Mul" if miss == "zero" else draw(st.sampled_from(["Mul", "Add"]))
    operands = draw(
        st.permutations(
            [
                y,
                np.asarray(
                    numbers * (draw(st.sampled_from([0, 1e-36])) if miss == "zero" else 1),
                    np.float32,
                ),
            ]
        )
    )
    g.outputs = [g.op(operator, *operands)]
    g.outputs += [g.op("Relu", y)] if miss == "reader" else []
    return expecting(g, None if miss else [kind])


@st.composite
def activations(draw):
    miss = near_miss(draw, "offset", "factor", "inner", "other input", "reader", "more axes")
    g, name = Graph(), draw(st.sampled_from(["HardSwish", "Gelu", "Swish"]))
    x, other = (
        g.input(draw(SIDES), 1, generate=lambda r, s: r.normal(0, 3, s).astype("f")),
        g.input(1),
    )

    def number(value, spoiler):
        return floats(value + 0.01 * (miss == spoiler)).reshape(())

    def commuted(operator, *operands):
        return g.op(operator, *draw(st.permutations(operands)))

    def divided(value, divisor):
        if miss == "more axes":
            divisor = divisor.reshape(1, 1, 1)
        is_spelled = draw(st.booleans())
        return (
            g.op("Div", value, divisor)
            if is_spelled
            else commuted("Mul", value, np.asarray(1 / divisor))
        )

    if name == "Swish":
        gate = g.op("Sigmoid", other if miss and miss != "reader" else x)
        g.outputs = [commuted("Mul", x, gate), *[gate] * (miss == "reader")]
        return expecting(g, None if miss else [name])
    if name == "HardSwish":
        shifted = commuted("Add", x, number(3, "offset"))
        gate, divisor = g.op("Clip", shifted, number(0, "-"), number(6, "inner")), 6
    else:
        erf = g.op("Erf", divided(x, number(2**0.5, "inner")))
        gate, divisor = commuted("Add", erf, number(1, "offset")), 2
    factors = draw(st.permutations([other if miss == "other input" else x, gate]))
    if draw(st.booleans()):
        y = divided(g.op("Mul", *factors), number(divisor, "factor"))
    else:
        y = commuted("Mul", divided(factors[0], number(divisor, "factor")), factors[1])
    g.outputs = [y, gate] if miss == "reader" else [y]
    return expecting(g, None if miss else [name])


@st.composite
def upsampled_convolutions(draw):
    miss, g = (
        near_miss(draw, "shrinks", "crop", "window", "norm", "channels", "wide", "unsure"),
        Graph(),
    )
    x, scale = g.input(2, 4, 4, 6), 0.5 if miss == "shrinks" else 2
    depth, sides = 8 if miss == "channels" else 4, (int(4 * scale), int(6 * scale))
    target = draw(
        st.sampled_from([{"scales": (1, depth / 4, scale, scale)}, {"sizes": (2, depth, *sides)}])
    )
    mode = (
        "nearest" if miss == "channels" else draw(st.sampled_from(["nearest", "linear", "cubic"]))
    )
    if miss == "crop":
        y = g.resize(
            x, "linear", "tf_crop_and_resize", roi=(0, 0, -0.3, 0, 1, 1, 1, 1), sizes=(2, 4, *sides)
        )
    else:
        y = g.resize(x, mode, "asymmetric", **target)
    before, after = (
        [g.input(2, 3, *sides) for _ in range(draw(st.integers(0, 1)))] for _ in range(2)
    )
    after += [g.input(2, 3, *sides, dynamic=(0,))] if miss == "unsure" else []
    others = len(before + after)
    y = g.op("Concat", *before, y, *after, axis=1) if others else y
    filters, side = 9 if miss == "wide" else 5, 2 if miss == "window" else 1
    y = g.conv(y, filters, depth + 3 * others, side, side)
    if miss == "norm":
        g.batch_norm(y, filters)
    rest = [[], ["Conv", "Add"], ["Concat", "Conv", "Add"]][min(others, 2)]
    return expecting(g, None if miss else ["Conv", "Resize", *rest])


@st.composite
def pooled_convolutions(draw):
    miss, g = near_miss(draw, "narrows", "stride", "padding", "groups"), Graph()
    options = {"stride": {"strides": (2, 2)}, "padding": {"pads": (1,) * 4}, "groups": {"group": 2}}
    x, depth = g.input(2, 4, draw(SIDES), draw(SIDES)), 2 if miss == "groups" else 4
    y = g.conv(x, 2 if miss == "narrows" else 6, depth, 1, 1, **options.get(miss, {}))
    g.outputs = [g.op("GlobalAveragePool", y), y]
    return expecting(g, None if miss else ["Conv", "GlobalAveragePool", "Conv"])


@st.composite
def pruned_convolutions(draw):
    miss, g = near_miss(draw, "output", "few", "tiny"), Graph()
    x = g.conv(g.input(1, 3, draw(SIDES), 5), 40, 3, 1, 1)
    x = g.op(draw(st.sampled_from(["Relu", "Sigmoid", "HardSwish"])), x)
    filters = g.weight(4, 40, *[draw(st.sampled_from([1, 3]))] * 2)
    dead = g.rng.permutation(40)[: 5 if miss == "few" else draw(st.integers(16, 40))]
    filters[:, dead] = 1e-30 if miss == "tiny" else draw(st.sampled_from([0, 1e-40]))
    g.outputs = [g.op("Conv", x, filters), *[x] * (miss == "output")]
    return expecting(g, None)


@st.composite
def branches(draw):
    g, is_fed, is_taken = Graph(), draw(st.booleans()), np.array(draw(st.booleans()))
    x, graphs = g.input(draw(SIDES)), {}
    for name, kind in (("then_branch", "Relu"), ("else_branch", "Neg")):
        result = helper.make_tensor_value_info(name, TensorProto.FLOAT, None)
        graphs[name] = helper.make_graph([helper.make_node(kind, [x], [name])], name, [], [result])
    g.op("If", g.feed(is_taken) if is_fed else is_taken, **graphs)
    return expecting(g, None if is_fed else ["Relu" if is_taken else "Neg", "Identity"])


STRATEGIES = {
    "inline_branch": branches,
    "convolve_before_upsampling": upsampled_convolutions,
    "pool_before_widening": pooled_convolutions,
    "drop_dead_channels": pruned_convolutions,
    "fold_scale": scaled_convolutions,
    "detect_activation": activations,
    "detect_channel_shuffle": shuffles,
    "fold_batch_norm": normalised_convolutions,
    "fold_pad": padded_convolutions,
    "remove_identity": identities,
    "fold_shapes": shape_arithmetic,
    "fold_constants": constants,
    "expand_quantized": dequantisations,
}


@pytest.mark.filterwarnings("ignore::convolt.SlowOperatorWarning")
@pytest.mark.parametrize("name", [rule.__name__ for rule in RULES])
def test_rewrite(name):
    report = scan(
        STRATEGIES[name](),
        [name],
        expected_ops=lambda program: program.notes["after"],
        rtol=1e-5,
        atol=1e-5,
        engines=[on_onnxruntime(), on_convolt()],
        examples=60,
    )
    assert report.invalid == 0
    assert report.rewritten >= 5
    assert report.declined >= 5


def test_random_networks():
    """For a long scan, set CONVOLT_SCAN_EXAMPLES and perhaps CONVOLT_SCAN_SEED."""
    examples, seed = (
        int(os.environ.get("CONVOLT_SCAN_EXAMPLES", "60")),
        int(os.environ.get("CONVOLT_SCAN_SEED", "0")),
    )
    targets = runnable_targets()
    engine = on_convolt(threads=2, target=targets[seed % len(targets)].name, rewrites=True)
    scan(
        networks(),
        [],
        engines=[engine],
        baseline=on_onnxruntime(),
        examples=examples,
        min_valid=examples * 9 // 10,
        seed=seed,
    )
