"""Text and classical machine learning: what is borrowed from `onnx.reference`, and what is ours."""

import io
import signal

import numpy as np
import pytest
from onnx.numpy_helper import from_array
from onnx.reference import ReferenceEvaluator
from PIL import Image

from convolt.graph.borrowed import BORROWED
from convolt.testing import floats, ints
from tests.support.nodes import ML, Node, each, normal, whole, words

ROWS, COUNTS = normal(6, 3), whole(0, 3, 6, 3)
GAPS = np.where(COUNTS == 2, np.float32("nan"), COUNTS.astype(np.float32))
TRANSFORMS = ("NONE", "SOFTMAX", "LOGISTIC", "SOFTMAX_ZERO")
KERNELS = ("LINEAR", "POLY", "RBF", "SIGMOID")
TRAINING = "ai.onnx.preview.training"


def numbers(count):
    return normal(count).tolist()


def svm(name, x, **options):
    options |= {"support_vectors": numbers(12), "kernel_params": [0.25, 0.5, 2.0]}
    return Node(f"{ML}.{name}-1", x, **options)


def svc(classes, x=ROWS, **options):
    options.setdefault("classlabels_ints", [5, 1, 3][:classes])
    options |= {"coefficients": numbers(4 * (classes - 1)), "rho": numbers(2 * classes - 3)}
    return svm(
        "SVMClassifier",
        x,
        outputs=2,
        vectors_per_class=[2, 2] if classes == 2 else [1, 2, 1],
        **options,
    )


def svr(x=ROWS, **options):
    return svm("SVMRegressor", x, n_supports=4, coefficients=numbers(4), rho=[0.1], **options)


def trees(name, prefix, targets, weights, **options):
    """Two trees, each with the branches 0 and 1 and the leaves 2, 3 and 4."""
    columns = np.indices((2, 3, targets)).reshape(3, -1) + np.array([[0], [2], [0]])
    for key, column in zip(("treeids", "nodeids", "ids"), columns.tolist(), strict=True):
        options[f"{prefix}_{key}"] = column
    leaves = ["LEAF"] * 3
    return Node(
        f"{ML}.{name}-3",
        GAPS,
        nodes_modes=["BRANCH_LEQ", "BRANCH_EQ", *leaves, "BRANCH_GT", "BRANCH_LT", *leaves],
        nodes_treeids=[0] * 5 + [1] * 5,
        nodes_nodeids=[*range(5)] * 2,
        nodes_truenodeids=[1, 3, 0, 0, 0] * 2,
        nodes_falsenodeids=[2, 4, 0, 0, 0] * 2,
        nodes_featureids=[0, 1, 0, 0, 0, 2, 1, 0, 0, 0],
        nodes_values=[0.0, 1.0, 0.0, 0.0, 0.0] * 2,
        nodes_missing_value_tracks_true=[1, 0, 0, 0, 0] * 2,
        **options | {f"{prefix}_weights": weights},
    )


def classifier(classes, targets, weights, **options):
    options |= {"classlabels_strings": list("abc")[:classes], "outputs": 2}
    return trees("TreeEnsembleClassifier", "class", targets, weights, **options)


AGAINST_ONNXRUNTIME = (
    Node("MelWeightMatrix", *ints(6, 32, 8000), *floats(100, 3500)),
    Node("MelWeightMatrix", *ints(4, 16, 8192), *floats(0, 4000), output_datatype=11),
    Node("RegexFullMatch", words("a1", "a", "", "b22"), pattern=r"[ab]\d+"),
    Node("StringConcat", words("a", "é")[:, None], words("", "b c")),
    Node(f"{ML}.ArrayFeatureExtractor-1", ROWS, ints(2, 0)),
    Node(f"{ML}.Binarizer-1", ROWS, threshold=0.5),
    Node(f"{ML}.FeatureVectorizer-1", COUNTS, COUNTS, inputdimensions=[2, 4]),
    Node(f"{ML}.Imputer-1", GAPS, imputed_value_floats=numbers(3), replaced_value_float=np.nan),
    Node(f"{ML}.Imputer-1", COUNTS, imputed_value_int64s=[7], replaced_value_int64=1),
)
_PIXELS, _FILE = whole(0, 256, 2, 3, 3, dtype=np.uint8), io.BytesIO()
Image.fromarray(_PIXELS).save(_FILE, "PNG")
_PNG = np.frombuffer(_FILE.getvalue(), np.uint8)
_BLOCK = np.concatenate([np.float16([0.5]).view(np.uint8), np.arange(-16, 16).astype(np.uint8)])
_STEP = (np.float32(0.5), np.int64(0), floats(1), floats(2))  # rate, count, weight and gradient

# ONNX Runtime lacks these, so the values are worked out from their definitions.
AGAINST_DEFINITIONS = (
    (Node("ImageDecoder", _PNG), [_PIXELS]),
    (Node("ImageDecoder", _PNG, pixel_format="BGR"), [_PIXELS[..., ::-1]]),
    (
        Node("DequantizePacked-29", _BLOCK, format="gguf:q8_0", shape=[32], output_dtype=11),
        [np.arange(-16, 16) / 2],
    ),
    (
        Node(
            f"{TRAINING}.Adagrad-1",
            *_STEP,
            floats(7),
            outputs=2,
            norm_coefficient=1.0,
            epsilon=2.0,
            decay_factor=0.1,
        ),
        [floats(0.75), floats(16)],
    ),
    (
        Node(
            f"{TRAINING}.Adam-1",
            *_STEP,
            floats(1),
            floats(23),
            outputs=3,
            alpha=0.5,
            beta=0.5,
            epsilon=1.0,
            norm_coefficient=1.0,
            norm_coefficient_post=0.5,
        ),
        [floats(0.4), floats(2), floats(16)],
    ),
    (
        Node(
            f"{TRAINING}.Momentum-1",
            *_STEP,
            floats(4),
            outputs=2,
            alpha=0.5,
            beta=0.1,
            mode="standard",
            norm_coefficient=1.0,
        ),
        [floats(-1.5), floats(5)],
    ),
    (
        Node(
            f"{TRAINING}.Momentum-1",
            *_STEP,
            floats(4),
            outputs=2,
            alpha=0.5,
            beta=0.1,
            mode="nesterov",
            norm_coefficient=1.0,
        ),
        [floats(-1.75), floats(5)],
    ),
)


@each(*((node, None) for node in AGAINST_ONNXRUNTIME), *AGAINST_DEFINITIONS, names="node, expected")
def test_borrowed(node, expected):
    assert node.host_node().is_borrowed
    node.check(expected, tolerance=1e-4)


def test_each_borrowed_opset_and_attribute_is_admitted_by_a_test():
    nodes = [*AGAINST_ONNXRUNTIME, *(node for node, _ in AGAINST_DEFINITIONS)]
    assert {(node.domain, node.op_type) for node in nodes} == set(BORROWED)
    for key, version in BORROWED.items():
        own = [node for node in nodes if (node.domain, node.op_type) == key]
        assert {node.schema.since_version for node in own} == {version}
        tested = {attribute.name for node in own for attribute in node.proto.attribute}
        assert tested == set(own[0].schema.attributes)


def test_a_regressor_is_transformed_as_specified():
    """ONNX Runtime ignores the attribute."""
    options = {"coefficients": [1.0, -2.0], "rho": [0.5], "post_transform": "LOGISTIC"}
    node = Node(f"{ML}.SVMRegressor-1", np.float32([[1, 2]]), **options)
    node.check([1 / (1 + np.exp(np.float32([[2.5]])))])


def test_the_evaluator_does_not_hide_what_a_signal_handler_raises(monkeypatch):
    def handler(*_):
        raise TimeoutError("time is up")

    host = Node(f"{ML}.Binarizer-1", ROWS).host_node()
    monkeypatch.setattr(ReferenceEvaluator, "run", lambda *_: signal.raise_signal(signal.SIGUSR1))
    before = signal.signal(signal.SIGUSR1, handler)
    try:
        with pytest.raises(TimeoutError, match=r"^time is up$"):
            host([ROWS])
    finally:
        signal.signal(signal.SIGUSR1, before)


@each(
    *(svc(classes, kernel_type=kernel) for classes in (2, 3) for kernel in KERNELS),
    *(svc(3, COUNTS, post_transform=transform) for transform in TRANSFORMS),
    svc(2, prob_a=[-1.5], prob_b=[0.1]),
    svc(3, prob_a=numbers(3), prob_b=numbers(3)),
    *(svr(kernel_type=kernel, post_transform="NONE") for kernel in KERNELS),
    svr(one_class=1),
    Node("StringSplit", words(" a b ", "", "c"), outputs=2),
    Node("StringSplit", np.array("a,,b,c", object), outputs=2, delimiter=",", maxsplit=2),
    Node(
        "StringNormalizer",
        words("The", "the end", "é"),
        stopwords=["the"],
        case_change_action="UPPER",
        locale="C.UTF-8",
    ),
    *(
        Node(
            "TfIdfVectorizer",
            COUNTS.reshape(2, 9),
            mode=mode,
            pool_int64s=[0, 2, 0, 1, 1, 1],
            ngram_counts=[0, 2],
            ngram_indexes=[2, 0, 3, 1],
            weights=numbers(4),
            min_gram_length=1,
            max_gram_length=2,
            max_skip_count=2,
        )
        for mode in ("TF", "IDF", "TFIDF")
    ),
    Node(f"{ML}.OneHotEncoder-1", COUNTS, cats_int64s=[2, 0], zeros=1),
    Node(f"{ML}.OneHotEncoder-1", words(*"aba"), cats_strings=["b", "a"], zeros=0),
    Node(f"{ML}.Scaler-1", COUNTS, offset=numbers(3), scale=numbers(3)),
    *(Node(f"{ML}.Normalizer-1", COUNTS - 1, norm=norm) for norm in ("MAX", "L1", "L2")),
    Node(f"{ML}.CategoryMapper-1", COUNTS, cats_int64s=[2, 0], cats_strings=["a", "b"]),
    Node(f"{ML}.LabelEncoder-1", words(*"abc"), classes_strings=["c", "a"], default_int64=7),
    Node(f"{ML}.LabelEncoder-4", GAPS, keys_floats=[np.nan, 1.0], values_strings=["none", "one"]),
    Node(f"{ML}.LinearRegressor-1", ROWS, coefficients=numbers(6), targets=2),
    Node(
        f"{ML}.LinearRegressor-1",
        ROWS / 20,
        coefficients=numbers(3),
        intercepts=[0.5],
        post_transform="PROBIT",
    ),
    *(
        Node(
            f"{ML}.LinearClassifier-1",
            ROWS,
            outputs=2,
            coefficients=numbers(9),
            intercepts=numbers(3),
            classlabels_ints=[5, 1, 3],
            post_transform=transform,
        )
        for transform in TRANSFORMS
    ),
    Node(
        f"{ML}.LinearClassifier-1",
        ROWS,
        outputs=2,
        coefficients=numbers(3),
        intercepts=[0.1],
        classlabels_strings=["a", "b"],
        post_transform="LOGISTIC",
    ),
    *(
        trees(
            "TreeEnsembleRegressor",
            "target",
            2,
            numbers(12),
            n_targets=2,
            aggregate_function=aggregate,
            base_values=numbers(2),
        )
        for aggregate in ("SUM", "AVERAGE", "MIN", "MAX")
    ),
    classifier(3, 3, numbers(18), post_transform="SOFTMAX"),
    classifier(2, 1, [0.1, 0.4, 0.3, 0.05, 0.45, 0.25]),
    classifier(2, 1, [-1.0, 0.4, 0.3, 0.5, -0.2, 0.25]),
    classifier(
        2, 1, [-1.0, 0.4, 0.3, 0.5, -0.2, 0.25], post_transform="LOGISTIC", base_values=[0.1]
    ),
    Node(
        f"{ML}.TreeEnsemble-5",
        GAPS,
        n_targets=2,
        tree_roots=[0],
        nodes_modes=from_array(np.uint8([6, 6])),
        membership_values=from_array(floats(0, 7, np.nan, 1, np.nan)),
        nodes_splits=from_array(floats(0, 0)),
        nodes_featureids=[0, 1],
        nodes_truenodeids=[1, 0],
        nodes_trueleafs=[0, 1],
        nodes_falsenodeids=[1, 2],
        nodes_falseleafs=[1, 1],
        leaf_targetids=[0, 1, 1],
        leaf_weights=from_array(normal(3)),
        aggregate_function=2,
    ),
)
def test_ours(node):
    assert not node.host_node().is_borrowed
    node.check(tolerance=1e-4)
