"""What holds for every host operator: coverage, refusals, limits and half floats."""

import numpy as np
import onnx
import pytest
from onnx import TensorProto as T

from convolt import InferenceSession
from convolt.errors import InputError, LimitError, ModelError, ShapeError
from convolt.graph.borrowed import BORROWED
from convolt.graph.nodes import has_body
from convolt.host import find_host_operator
from convolt.kernels.epilogue.functions import FUNCTIONS
from convolt.lower.registry import LOWERINGS
from convolt.testing import floats, ints
from tests.support.graphs import Graph, parsed
from tests.support.nodes import Node, assert_same, each, normal, whole

pytestmark = pytest.mark.filterwarnings("ignore::convolt.SlowOperatorWarning")

HUGE = 2**20


def test_every_operator_and_attribute_of_every_opset_is_covered():
    lacking = set()
    for name in {schema.name for schema in onnx.defs.get_all_schemas() if not schema.domain}:
        for opset in range(7, onnx.defs.onnx_opset_version() + 1):
            if not onnx.defs.has(name, opset) or name in ("If", "Loop", "Scan"):
                continue
            schema, operator = (
                onnx.defs.get_schema(name, opset),
                find_host_operator("", name, opset),
            )
            if (name, schema.deprecated) == ("Upsample", True):
                continue  # onnx itself refuses it
            if operator is not None:
                unknown = set(schema.attributes) - set(operator.keywords) - {"seed"}
                lacking |= {f"{name}.{attribute}" for attribute in unknown}
            elif name in LOWERINGS | FUNCTIONS or not (has_body(schema) or ("", name) in BORROWED):
                lacking.add(name)
    assert lacking == {"Constant.sparse_value"}


@each(
    (
        Node("GridSample", normal(1, 1, 2, 2), normal(1, 1, 1, 2), mode="area"),
        "mode must be one of",
    ),
    (Node("ScatterND", normal(2), ints(0), normal(), reduction="xor"), "reduction .* got 'xor'"),
    (Node("Det", normal(2, 2), strict=1), "strict"),
    *(
        (Node("Resize", normal(2), None, floats(2), **{name: "area"}), f"{name} must .* 'area'")
        for name in ("mode", "nearest_mode", "coordinate_transformation_mode")
    ),
    (Node("Gelu", normal(2), approximate="fast"), "approximate must be one of"),
    (Node("RNN", *normal(3, 1, 2, 2), activations=["Gelu"]), "activations must be .* 'Gelu'"),
    (Node("RNN", *normal(3, 1, 2, 2), direction="up"), "direction must be one of"),
    names="node, cause",
)
def test_an_attribute_is_refused_by_name_at_load(node, cause):
    with pytest.raises(ModelError, match=f"{node.op_type} node 'y0'.*{cause}"):
        node.session()


def test_a_map_is_refused_by_name():
    text = """g (map(int64, float[]) m) => (float[] y) { y = ai.onnx.ml.CastMap(m) }"""
    with pytest.raises(ModelError, match="does not support maps, such as 'm' of CastMap"):
        InferenceSession(parsed(text, '"ai.onnx.ml": 1'))


@pytest.mark.parametrize(
    ("opset", "dtype", "highest"),
    [
        (21, np.float16, 65504),
        (21, np.float32, np.finfo("f4").max),
        (21, np.float64, np.finfo("f8").max),
        (10, np.float64, np.finfo("f4").max),
    ],
)
def test_an_omitted_bound_of_clip_is_finite(opset, dtype, highest):
    node = Node(f"Clip-{opset}", np.array([-np.inf, np.nan, np.inf], dtype))
    for constant in (False, True):
        assert_same(
            node.in_session(constant=constant), [np.array([-highest, np.nan, highest], dtype)]
        )


def test_a_cast_to_four_bits_rounds():
    g = Graph(opset=21)
    x = g.feed(floats(-2.5, -0.5, 0.4, 0.49999997, 0.7, 2.5))
    g.check(g.op("Cast", g.op("Cast", x, to=T.INT4), to=T.FLOAT), native=False)


def test_an_attribute_that_the_signature_lacks_is_refused():
    with pytest.raises(ModelError, match="the attribute 'strict' is not supported"):
        find_host_operator("", "Det", 21).check({"strict": 1})


@each(
    (Node("Div", ints(1), ints(0)), InputError, "divided by 0"),
    (Node("Add", ints(1, 2), ints(1, 2, 3)), ShapeError, r"\[2\] and \[3\] do not broadcast"),
    (Node("GatherElements", normal(3), ints(0, 3)), InputError, r"in \[-3, 2\], got 3"),
    (Node("GatherND", normal(2, 3), ints(1, -4)), InputError, r"in \[-3, 2\], got -4"),
    (
        Node("ScatterND", normal(4, 3), ints(0, 2)[:, None], normal(1, 3)),
        ShapeError,
        r"shape \[2, 3\]",
    ),
    (Node("TopK", normal(3), ints(4), outputs=2), InputError, r"k must be in \[0, 3\], got 4"),
    (Node("CumSum", normal(3), ints(0, 0)), ShapeError, "axis must be one number"),
    (Node("Range", *floats(0, 1, 0)), InputError, "steps of 0"),
    (Node("Einsum", normal(2, 3), normal(4), equation="ij,j"), ShapeError, "do not fit"),
    (Node("RoiAlign", normal(1, 1, 2, 2), normal(1, 4), ints(1)), InputError, "batch index"),
    (Node("Cast", np.array(["one"], object), to=T.FLOAT), InputError, "'one' is not a number"),
    names="node, kind, cause",
)
def test_bad_input_names_the_node_the_value_and_the_rule(node, kind, cause):
    with pytest.raises(kind, match=f"^{node.op_type} node 'y0': [^']*{cause}"):
        node.in_session()
    with pytest.raises(ModelError, match=f"^{node.op_type} node 'y0'"):
        node.session(constant=True)


@each(
    Node("ConstantOfShape", ints(HUGE, HUGE)),
    Node("Expand", ints(1), ints(HUGE, HUGE)),
    Node("Tile", ints(1), ints(HUGE**2)),
    Node("Pad", ints(1), ints(0, HUGE**2), mode="edge"),
    Node("Range", *ints(0, HUGE**2, 1)),
    Node("OneHot", ints(0), ints(HUGE**2), ints(0, 1)),
    Node("Add", whole(0, 2, 2000, 1), whole(0, 2, 2000)),
    Node("MatMul", normal(2000, 1), normal(1, 2000)),
    Node("Einsum", normal(2000), normal(2000), equation="i,j"),
    Node("Gather", normal(1, 2000), whole(0, 1, 2000)),
    Node("RoiAlign", normal(1, 1, 2, 2), floats(0, 0, 1e9, 1e9)[None], ints(0)),
    Node("DFT", normal(1, 4, 1), np.int64(HUGE**2)),
    Node("MelWeightMatrix", *ints(HUGE, HUGE, 8000), *floats(0, 4000)),
)
def test_a_result_is_refused_before_it_outgrows_the_memory(node, monkeypatch):
    monkeypatch.setenv("CONVOLT_MAX_MEMORY", str(HUGE))
    with pytest.raises(LimitError, match="above the memory limit"):
        node.on_host()


@pytest.mark.parametrize("stored", [np.float16, np.float32])
def test_half_floats_come_in_either_width_and_leave_wide(stored):
    x = np.float16([300, 2049])
    host = Node("Mul", x, x).host_node()
    assert_same(host([x.astype(stored)] * 2), [floats(300**2, 2048**2)], 0)
    assert_same(
        Node("SplitToSequence", x).host_node()([x.astype(stored)]), [[floats(300), floats(2048)]], 0
    )
    assert_same(
        Node("BitCast-26", x, to=T.INT16).host_node()([x.astype(stored)]), [x.view(np.int16)]
    )


def test_a_cast_to_half_floats_rounds():
    assert_same(Node("Cast", ints(2049, 70_000), to=T.FLOAT16).on_host(), [floats(2048, np.inf)], 0)


@pytest.mark.parametrize(("value", "is_folded"), [(3, True), (300, False)])
def test_folding_narrows_half_floats_unless_they_overflow(value, is_folded):
    g, half = Graph(), np.float16([value])
    session = g.session(g.op("Div", g.op("Mul", half, half), g.feed(half)))
    assert_same(session.run(None, g.feeds), [half])
    assert [not made.reason for made in session.decisions if made.rule == "fold_constants"] == [
        is_folded
    ]


def test_views_made_while_planning_reach_the_kernels():
    g = Graph()
    x = g.input(3, 2, dynamic=[0, 1])
    sizes = g.op("Cast", g.op("Shape", x), to=T.FLOAT)
    backwards = g.op("Slice", sizes, ints(-1), ints(-9), ints(0), ints(-1))
    spread = g.op("Expand", backwards, g.op("Shape", x))
    g.check(g.op("Add", x, spread), g.op("MatMul", x, g.op("Transpose", spread)), spread)


def test_sizes_that_onnx_infers_wrongly():
    g = Graph(10)
    squeezed = g.op("Squeeze", g.input(1, 7, 1), axes=(2, 0))
    sliced = g.op("Slice", g.input(9), ints(1), ints(8), ints(0), g.feed(ints(3), dynamic=[0]))
    g.inputs[-1].type.tensor_type.ClearField("shape")
    shapes = g.session(g.op("Shape", squeezed), g.op("Shape", sliced)).run(None, g.feeds)
    assert_same(shapes, [ints(7), ints(3)])


def test_an_inlined_branch_of_opset_13_returns_a_sequence():
    branch = "b () => (seq(float[2]) s) { s = SequenceConstruct(x) }"
    text = f"""g (float[2] x) => (seq(float[2]) y) <bool c = {{1}}> {{
        y = If<then_branch = {branch}, else_branch = {branch}>(c)
    }}"""
    x = normal(2)
    assert_same(InferenceSession(parsed(text, '"": 13')).run(None, {"x": x}), [[x]])


def test_sequences_and_optionals():
    g = Graph()
    items = g.op("SequenceConstruct", g.input(2, 3), g.input(1, 3))
    items = g.op(
        "SequenceErase", g.op("SequenceInsert", items, g.input(4, 3), np.array(-1)), np.array(0)
    )
    kept = g.op("OptionalGetElement", g.op("Optional", items))
    ends = g.op("SequenceAt", kept, np.array(-1)), g.op("SequenceLength", kept)
    g.check(g.op("ConcatFromSequence", kept, axis=0), *ends, native=False)


def test_a_sequence_names_the_position_that_it_lacks():
    g = Graph()
    y = g.op("SequenceAt", g.op("SequenceConstruct", g.input(2)), np.array(1))
    with pytest.raises(InputError, match="a sequence of 1 has no position 1"):
        g.session(y).run(None, g.feeds)
