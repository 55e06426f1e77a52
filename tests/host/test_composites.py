"""Operators that are expanded from ONNX's function bodies."""

import ml_dtypes
import numpy as np
import onnx
import onnx.parser
import pytest

import convolt
from convolt.execute import REWRITES
from convolt.graph.export import optimize
from convolt.testing import floats, ints, on_onnxruntime
from tests.support.graphs import parsed
from tests.support.nodes import Node, assert_same, each, normal, whole

HEADS = normal(3, 2, 2, 5, 4)
ROTARY = Node("RotaryEmbedding-23", HEADS[0], *normal(2, 9, 2), whole(0, 9, 2, 5), interleaved=1)
COMPOSITES = (
    Node("Attention-23", *HEADS, is_causal=1),
    Node("RMSNormalization-23", normal(3, 8), normal(8), epsilon=0.1),
    ROTARY,
    Node("CastLike-15", floats(1.7, -2), ints(0)),
    Node("SoftmaxCrossEntropyLoss-12", normal(4, 3), ints(0, 2, 1, 1), outputs=2, ignore_index=2),
    Node("NegativeLogLikelihoodLoss-12", normal(4, 3), ints(0, 2, 1, 1), normal(3)),
    Node("HannWindow-17", np.int64(7), periodic=0),
)


@each(*COMPOSITES)
def test_a_body_holds_in_every_later_opset(node, monkeypatch):
    expected = node.on_onnxruntime()
    for opset in range(node.opset, onnx.defs.onnx_opset_version() + 1):
        monkeypatch.setattr(node, "opset", opset)
        assert_same(node.in_session(), expected)


@each(*COMPOSITES)
def test_expansion_cannot_be_disabled(node):
    disabled = [*REWRITES, "expand_composites"]
    assert_same(node.in_session(disabled_optimizers=disabled), node.on_onnxruntime())
    assert_same(node.in_session(constant=True), node.on_onnxruntime())


@each(*COMPOSITES[:3])
def test_the_parts_run_in_kernels(node):
    assert all(step.native for step in node.session().trace(node.feeds).steps)


def test_attention_gives_its_scores_beside_a_count_of_keys():
    node = Node("Attention-24", *HEADS, None, None, None, ints(5, 3), outputs=4)
    node.proto.output[1:3] = "", ""
    model = onnx.load_from_string(node.model())
    del model.graph.output[1:3]
    expected = on_onnxruntime().run(model.SerializeToString(), node.feeds)
    model.opset_import[0].version = 25
    session = convolt.InferenceSession(model.SerializeToString())
    assert_same(session.run(None, node.feeds), expected)


def test_a_loss_in_bfloat16():
    scores = normal(4, 3).astype(ml_dtypes.bfloat16)
    node, wide = (
        Node("SoftmaxCrossEntropyLoss-13", x, ints(0, 2, 1, 1))
        for x in (scores, scores.astype(np.float32))
    )
    assert_same([node.in_session()[0].astype(np.float32)], wide.on_onnxruntime(), 0.02)


@pytest.mark.parametrize(
    ("codes", "words", "options"),
    [
        ([[1, 2, 3], [31, 0, 16]], np.uint8([[65, 12], [31, 64]]), {"bits": 5}),
        ([[1], [2], [3]], np.uint32([[3137]]), {"bits": 5, "axis": 0}),
        ([0, 1, 2, 0, 1, 1, 2], np.uint8([102, 7]), {"radix": 3, "group_size": 5}),
    ],
)
def test_packing_at_an_unknown_rank(codes, words, options):
    """The values are the specification's examples."""
    codes, word = np.uint8(codes), onnx.helper.np_dtype_to_tensor_dtype(words.dtype)
    pack = Node("Pack-29", codes, output_type=word, **options)
    assert_same(pack.in_session(ranked=False), [words])
    unpack = Node("Unpack-29", words, np.int64(codes.shape[options.get("axis", -1)]), **options)
    assert_same(unpack.in_session(ranked=False), [codes])


def test_an_optimised_file_keeps_its_composites():
    model, _ = optimize(COMPOSITES[0].model())
    assert [node.op_type for node in model.graph.node] == ["Attention"]


@each(
    ROTARY,
    Node(
        "RotaryEmbedding-23",
        normal(2, 5, 12),
        *normal(2, 2, 5, 2),
        num_heads=2,
        rotary_embedding_dim=4,
    ),
    Node(
        "CausalConvWithState-29",
        normal(2, 3, 5),
        normal(3, 1, 3),
        normal(3),
        outputs=2,
        dilation=2,
        activation="silu",
    ),
)
def test_without_ranks_a_host_operator_gives_what_the_body_does(node):
    assert_same(node.in_session(ranked=False), node.in_session())


@pytest.mark.filterwarnings("ignore::convolt.SlowOperatorWarning")
def test_a_mapped_graph_reads_the_outer_scope():
    model = parsed("""g (float[3,2] x, float[2] k) => (float[3,2] y) {
        rows = SplitToSequence(x)
        mapped = SequenceMap<body = b (float[1,2] r, float[2] c) => (float[1,2] s) {
            t = Mul(r, k)
            s = Add(t, c)
        }>(rows, k)
        y = ConcatFromSequence<axis = 0>(mapped)
    }""")
    feeds = {"x": normal(3, 2), "k": normal(2)}
    assert_same(
        convolt.InferenceSession(model).run(None, feeds), on_onnxruntime().run(model, feeds)
    )
