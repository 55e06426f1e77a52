"""The operators of ai.onnx.ml."""

import math

import numpy as np

from tests.sweep.draw import Value, recipe
from tests.sweep.judges import exact
from tests.sweep.values import among, between, is_float, non_finite, normal

_TRANSFORMS = ("NONE", "SOFTMAX", "LOGISTIC", "SOFTMAX_ZERO")
_COMPARISONS = ("LEQ", "LT", "GTE", "GT", "EQ", "NEQ")
_KEYS = {"string": ["a", "b", "c"], "int64": [5, 1, 3], "float": [0.5, 1.0, 3.0]}
_STRANGERS = {"string": "z", "int64": 2, "float": 2.0}
_DTYPES = {"string": np.dtype(object), "int64": np.dtype(np.int64), "float": np.dtype(np.float32)}


def _features(d, *fills):
    """Add rows of features, and return how many each has."""
    return d.data((d.integer(1, 5), d.integer(1, 4)), *fills).shape[1]


def _keys(d, kind):
    """Add keys of this kind, among which is an unknown one."""
    d.give(
        d.array(d.shape(1, 2), _DTYPES[kind], among(*_KEYS[kind], _STRANGERS[kind])), _DTYPES[kind]
    )


def _labels(d, count):
    if d.chance():
        d.set(classlabels_strings=_KEYS["string"][:count])
    else:
        d.set(classlabels_ints=_KEYS["int64"][:count], classlabels_int64s=_KEYS["int64"][:count])


@recipe("ArrayFeatureExtractor", exact)
def array_feature_extractor(d):
    d.data([d.integer(1, 3)], between(0, _features(d) - 1))


@recipe("Binarizer Normalizer Scaler")
def per_feature(d):
    count = d.pick(1, _features(d))
    d.option("threshold", -1.0, 0.5)
    d.option("norm", "MAX", "L1", "L2")
    d.set(scale=d.floats(count), offset=d.floats(count))


@recipe("Imputer", exact)
def imputer(d):
    count = d.pick(1, _features(d, among(0, 1, 2), non_finite))
    if is_float(d.x.dtype):
        d.set(imputed_value_floats=d.floats(count))
        d.option("replaced_value_float", 1.0, math.nan)
    else:
        d.set(imputed_value_int64s=d.integers(count, 5, 9))
        d.option("replaced_value_int64", 1, 2)


@recipe("FeatureVectorizer")
def feature_vectorizer(d):
    rows, widths = d.integer(1, 3), d.integers(d.integer(1, 3), 1, 3)
    for width in widths:
        d.data((rows, width))
    d.set(inputdimensions=widths)


@recipe("OneHotEncoder", exact)
def one_hot_encoder(d):
    kind = "string" if d.dtype().kind == "O" else "int64"
    strangers = [_STRANGERS[kind]] * d.option("zeros", 0, 1)
    d.data(d.shape(1, 2), among(*_KEYS[kind], *strangers))
    d.set(**{f"cats_{kind}s": _KEYS[kind]})


@recipe("CategoryMapper LabelEncoder", exact)
def mapper(d):
    if d.version == 1:
        source, target = d.rng.permutation(["string", "int64"])
        d.set(cats_strings=_KEYS["string"], cats_int64s=_KEYS["int64"])
        d.set(classes_strings=_KEYS["string"])
    else:
        source, target = d.pick(*_KEYS), d.pick(*_KEYS)
    _keys(d, source)
    default = {"string": "none", "int64": -7, "float": 9.0}[target]
    if d.has("keys_tensor") and d.chance():
        d.set(keys_tensor=np.array(_KEYS[source], _DTYPES[source]))
        d.set(values_tensor=np.array(_KEYS[target][::-1], _DTYPES[target]))
        d.set(default_tensor=np.array([default], _DTYPES[target]))
    else:
        d.set(**{f"keys_{source}s": _KEYS[source], f"values_{target}s": _KEYS[target][::-1]})
        d.option(f"default_{target}", default)
    d.can_widen = False


def _map(d, keys, dtype, *fills):
    values = d.array([len(keys)], dtype, *fills).tolist()
    d.inputs.append(Value(dict(zip(keys, values, strict=True)), dtype))
    d.can_widen = False


@recipe("CastMap", exact)
def cast_map(d):
    _map(d, _KEYS["int64"], _DTYPES["float"])
    d.set(cast_to=d.pick("TO_FLOAT", "TO_INT64"))
    if d.option("map_form", "DENSE", "SPARSE") == "SPARSE":
        d.set(max_map=d.integer(6, 8))


@recipe("DictVectorizer", exact)
def dict_vectorizer(d):
    kind = d.pick("string", "int64")
    _map(d, _KEYS[kind][1:], _DTYPES["float"])
    d.set(**{f"{kind}_vocabulary": _KEYS[kind]})


@recipe("ZipMap", exact)
def zip_map(d):
    _labels(d, d.data(d.integers(2, 1, 3)).shape[1])


@recipe("LinearClassifier LinearRegressor")
def linear(d):
    features = _features(d)
    count = d.integer(2, 3) if d.op == "LinearClassifier" else d.option("targets", 1, 2, 3)
    d.set(coefficients=d.floats(count * features), intercepts=d.floats(count))
    _labels(d, count)
    d.flags("multi_class")
    d.option("post_transform", *_TRANSFORMS[: 4 if count > 1 else 1])


@recipe("SVMClassifier SVMRegressor")
def support_vectors(d):
    features = _features(d)
    classes = d.integer(2, 3) if d.op == "SVMClassifier" else 2
    per_class, pairs = d.integers(classes, 1, 2), math.comb(classes, 2)
    d.set(vectors_per_class=per_class, n_supports=sum(per_class), rho=d.floats(pairs))
    d.set(support_vectors=d.floats(sum(per_class) * features), kernel_params=[0.25, 0.5, 2.0])
    d.set(coefficients=d.floats(sum(per_class) * (classes - 1)))
    if d.chance(0.2):  # a linear machine
        del d.attributes["support_vectors"]
        d.set(vectors_per_class=[0] * classes, n_supports=0)
        d.set(coefficients=d.floats(features * (classes if d.op == "SVMClassifier" else 1)))
    if d.chance():
        d.set(prob_a=d.floats(pairs), prob_b=d.floats(pairs))
    _labels(d, classes)
    d.flags("one_class")
    d.option("kernel_type", "LINEAR", "POLY", "RBF", "SIGMOID")
    d.option("post_transform", *_TRANSFORMS[: 4 if classes > 2 else 1])


def _tree_features(d):
    """Add features that often equal a threshold, and sometimes are missing."""
    return _features(d, normal, among(0, 1, 2, math.nan if is_float(d.dtype()) else 3))


@recipe("TreeEnsembleClassifier TreeEnsembleRegressor")
def old_trees(d):
    """Each tree has the branches 0 and 1, and the leaves 2, 3 and 4."""
    features, trees = _tree_features(d), d.integer(1, 3)
    is_classifier = d.op == "TreeEnsembleClassifier"
    prefix, count = ("class", d.integer(2, 3)) if is_classifier else ("target", d.integer(1, 3))
    branches = [[f"BRANCH_{d.pick(*_COMPARISONS)}" for _ in range(2)] for _ in range(trees)]
    d.set(nodes_modes=[mode for pair in branches for mode in (*pair, "LEAF", "LEAF", "LEAF")])
    d.set(nodes_treeids=np.repeat(range(trees), 5).tolist(), nodes_nodeids=[*range(5)] * trees)
    d.set(nodes_truenodeids=[1, 3, 0, 0, 0] * trees, nodes_falsenodeids=[2, 4, 0, 0, 0] * trees)
    d.set(nodes_featureids=d.integers(5 * trees, 0, features - 1), n_targets=count)
    d.option("nodes_missing_value_tracks_true", d.integers(5 * trees, 0, 1))
    # Exporters give the leaves of a binary classifier one weight, not two.
    weighted = 1 if is_classifier and count == 2 and d.chance(0.7) else count
    columns = np.indices((trees, 3, weighted)).reshape(3, -1) + np.array([[0], [2], [0]])
    for name, column in zip(("treeids", "nodeids", "ids"), columns, strict=True):
        d.set(**{f"{prefix}_{name}": column.tolist()})
    numbers = {
        "nodes_values": d.rng.integers(0, 3, 5 * trees).astype(float),
        f"{prefix}_weights": d.rng.random(3 * trees * weighted) - d.pick(0, 0.5),
    }
    if d.chance():
        numbers |= {"nodes_hitrates": np.ones(5 * trees), "base_values": d.rng.random(weighted)}
    as_tensors = d.version >= 3 and d.x.dtype == np.float64
    for name, values in numbers.items():
        d.set(**{f"{name}_as_tensor": values} if as_tensors else {name: values.tolist()})
    _labels(d, count)
    d.option("aggregate_function", "SUM", "AVERAGE", "MIN", "MAX")
    d.option("post_transform", *_TRANSFORMS[: 4 if count > 1 else 1])
    d.can_widen = False


@recipe("TreeEnsemble")
def trees(d):
    """Each tree has two branches and three leaves."""
    features, count, targets = _tree_features(d), d.integer(1, 3), d.integer(1, 3)
    dtype, member = d.x.dtype, len(_COMPARISONS)
    modes = d.array([2 * count], np.uint8, between(0, member))
    d.set(tree_roots=[2 * k for k in range(count)], nodes_modes=modes, n_targets=targets)
    d.set(nodes_truenodeids=[node for k in range(count) for node in (2 * k + 1, 3 * k)])
    d.set(nodes_falsenodeids=[3 * k + leaf for k in range(count) for leaf in (1, 2)])
    d.set(nodes_trueleafs=[0, 1] * count, nodes_falseleafs=[1, 1] * count)
    d.set(nodes_featureids=d.integers(2 * count, 0, features - 1))
    d.set(nodes_splits=d.array([2 * count], dtype, among(0, 1, 2)))
    d.set(leaf_targetids=d.integers(3 * count, 0, targets - 1))
    d.set(leaf_weights=d.array([3 * count], dtype))
    if sets := np.count_nonzero(modes == member):
        d.set(membership_values=np.array([1, 2, np.nan] * sets, dtype))
    if dtype == np.float32:
        d.option("nodes_hitrates", np.ones(2 * count, dtype))
    d.option("nodes_missing_value_tracks_true", d.integers(2 * count, 0, 1))
    d.option("aggregate_function", 0, 1, 2, 3)
    if (transform := d.option("post_transform", *range(4 if targets > 1 else 1))) in (1, 2):
        d.restated = {"post_transform": 3 - transform}  # ONNX Runtime swaps softmax and logistic
    d.can_widen = False
