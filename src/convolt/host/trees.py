"""Ensembles of decision trees. All rows descend all trees at once, a level at a time."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

import numpy as np

from convolt.errors import ShapeError
from convolt.host.arrays import Array, check_range, expect_rank, filled
from convolt.host.classical import ML_DOMAIN, Transform, as_labels, transformed
from convolt.host.registry import host_operator

_MODES = [f"BRANCH_{name}" for name in ("LEQ", "LT", "GTE", "GT", "EQ", "NEQ")]
_TESTS = (np.less_equal, np.less, np.greater_equal, np.greater, np.equal, np.not_equal)
_MEMBER = len(_TESTS)
_AGGREGATES = ("AVERAGE", "SUM", "MIN", "MAX")
_TRANSFORMS = ("NONE", "SOFTMAX", "LOGISTIC", "SOFTMAX_ZERO", "PROBIT")

_Ints = Sequence[int]
_Floats = Sequence[float]


class _Forest(NamedTuple):
    """Each array but roots has an entry per branch. A place below 0 is the leaf `~place`."""

    roots: Array
    features: Array
    modes: Array
    splits: Array
    if_true: Array
    if_false: Array
    is_missing_true: Array
    members: Array | None = None
    """The sets of the membership tests, in their order, each ending in NaN."""

    def leaves(self, x: Array) -> Array:
        """Return the leaf that each row reaches in each tree."""
        expect_rank("the input", x, 1, 2)
        x = np.atleast_2d(x)
        if len({len(column) for column in self[1:7]}) > 1:
            raise ShapeError("the attributes that describe the nodes differ in length")
        places = filled((len(x), len(self.roots)), self.roots, np.int64)
        for _ in range(len(self.modes) + 1):
            rows, trees = np.nonzero(places >= 0)
            if not len(rows):
                return ~places
            nodes = places[rows, trees]
            check_range("a node", nodes, 0, len(self.modes) - 1)
            check_range("a feature", self.features[nodes], 0, x.shape[1] - 1)
            is_true = self._passes(nodes, x[rows, self.features[nodes]])
            places[rows, trees] = np.where(is_true, self.if_true[nodes], self.if_false[nodes])
        raise ShapeError("the nodes form a cycle")

    def _passes(self, nodes: Array, values: Array) -> Array:
        modes, splits = self.modes[nodes], self.splits[nodes]
        check_range("a mode", modes, 0, _MEMBER)
        outcomes = [test(values, splits) for test in _TESTS]
        members = np.empty(0) if self.members is None else self.members
        # A set's number and a value make one complex key.
        keys = np.cumsum(np.isnan(members)) + 1j * members
        outcomes.append(np.isin(np.cumsum(self.modes == _MEMBER)[nodes] - 1 + 1j * values, keys))
        return np.choose(modes, outcomes) | (np.isnan(values) & self.is_missing_true[nodes])


@host_operator("TreeEnsemble", domain=ML_DOMAIN)
def tree_ensemble(
    x: Array,
    *,
    leaf_targetids: _Ints,
    leaf_weights: Array,
    n_targets: int,
    nodes_falseleafs: _Ints,
    nodes_falsenodeids: _Ints,
    nodes_featureids: _Ints,
    nodes_modes: Array,
    nodes_splits: Array,
    nodes_trueleafs: _Ints,
    nodes_truenodeids: _Ints,
    tree_roots: _Ints,
    aggregate_function: Literal[0, 1, 2, 3] = 1,
    membership_values: Array | None = None,
    nodes_hitrates: Any = None,  # a hint for speed
    nodes_missing_value_tracks_true: _Ints = (),
    post_transform: Literal[0, 1, 2, 3, 4] = 0,
) -> Array:
    if_true, if_false = np.array(nodes_truenodeids), np.array(nodes_falsenodeids)
    forest = _Forest(
        np.array(tree_roots),
        np.array(nodes_featureids),
        nodes_modes,
        nodes_splits,
        np.where(nodes_trueleafs, ~if_true, if_true),
        np.where(nodes_falseleafs, ~if_false, if_false),
        np.array(nodes_missing_value_tracks_true or [0] * len(if_true), bool),
        membership_values,
    )
    votes = np.arange(len(leaf_targetids)), np.array(leaf_targetids), leaf_weights
    scores = _tally(forest.leaves(x), *votes, n_targets, _AGGREGATES[aggregate_function])
    return transformed(scores, _TRANSFORMS[post_transform])


def _numbered_scores(
    x: Array,
    voters: Sequence[tuple[int, int]],
    targets: _Ints,
    weights: Array,
    count: int,
    aggregate: str,
    *,
    nodes_falsenodeids: _Ints,
    nodes_featureids: _Ints,
    nodes_modes: Sequence[str],
    nodes_nodeids: _Ints,
    nodes_treeids: _Ints,
    nodes_truenodeids: _Ints,
    base_values: _Floats = (),
    base_values_as_tensor: Array | None = None,
    nodes_hitrates: Any = None,  # a hint for speed
    nodes_hitrates_as_tensor: Any = None,
    nodes_missing_value_tracks_true: _Ints = (),
    nodes_values: _Floats = (),
    nodes_values_as_tensor: Array | None = None,
) -> Array:
    """Score by trees whose nodes, leaves too, are known by a tree's and a node's number."""
    if unknown := set(nodes_modes) - {*_MODES, "LEAF"}:
        raise ShapeError(f"nodes_modes must be among {', '.join(_MODES)}, LEAF, got {unknown}")
    names = list(zip(nodes_treeids, nodes_nodeids, strict=True))
    places = {name: ~i if nodes_modes[i] == "LEAF" else i for i, name in enumerate(names)}

    def found(wanted: Any) -> Array:
        return np.array([places.get(name, len(names)) for name in wanted], np.int64)

    firsts = {name[0]: name for name in reversed(names)}
    forest = _Forest(
        found(firsts.values()),
        np.array(nodes_featureids),
        np.array([0 if mode == "LEAF" else _MODES.index(mode) for mode in nodes_modes]),
        _either(nodes_values, nodes_values_as_tensor),
        found(zip(nodes_treeids, nodes_truenodeids, strict=True)),
        found(zip(nodes_treeids, nodes_falsenodeids, strict=True)),
        np.array(nodes_missing_value_tracks_true or [0] * len(names), bool),
    )
    scores = _tally(forest.leaves(x), ~found(voters), np.array(targets), weights, count, aggregate)
    base = _either(base_values, base_values_as_tensor)
    if base.size not in (0, 1, count):
        raise ShapeError(f"base_values must have {count} values, got {base.size}")
    return scores + base if base.size else scores


@host_operator("TreeEnsembleRegressor", domain=ML_DOMAIN, forwards_to=_numbered_scores)
def regress(
    x: Array,
    *,
    n_targets: int,
    target_ids: _Ints,
    target_nodeids: _Ints,
    target_treeids: _Ints,
    aggregate_function: Literal["AVERAGE", "SUM", "MIN", "MAX"] = "SUM",
    post_transform: Transform = "NONE",
    target_weights: _Floats = (),
    target_weights_as_tensor: Array | None = None,
    **nodes: Any,
) -> Array:
    weights = _either(target_weights, target_weights_as_tensor)
    voters = list(zip(target_treeids, target_nodeids, strict=True))
    scores = _numbered_scores(
        x, voters, target_ids, weights, n_targets, aggregate_function, **nodes
    )
    return transformed(scores, post_transform)


@host_operator("TreeEnsembleClassifier", domain=ML_DOMAIN, forwards_to=_numbered_scores)
def classify(
    x: Array,
    *,
    class_ids: _Ints,
    class_nodeids: _Ints,
    class_treeids: _Ints,
    class_weights: _Floats = (),
    class_weights_as_tensor: Array | None = None,
    classlabels_int64s: _Ints = (),
    classlabels_strings: Sequence[str] = (),
    post_transform: Transform = "NONE",
    **nodes: Any,
) -> tuple[Array, Array]:
    labels = as_labels(classlabels_int64s, classlabels_strings)
    weights = _either(class_weights, class_weights_as_tensor)
    voters = list(zip(class_treeids, class_nodeids, strict=True))
    scores = _numbered_scores(x, voters, class_ids, weights, len(labels), "SUM", **nodes)
    if len(labels) != 2 or len(set(class_ids)) != 1:
        return labels[scores.argmax(1)], transformed(scores, post_transform)
    # Converters give two classes one score: the second's probability, or else its margin.
    score, is_probability = scores[:, class_ids[0]], bool((weights >= 0).all())
    is_margin = not is_probability or post_transform == "LOGISTIC"
    scores = np.stack([-score if is_margin else 1 - score, score], 1)
    picks = (score > (0.5 if is_probability else 0)).astype(np.intp)
    return labels[picks], transformed(scores, post_transform)


def _tally(
    leaves: Array, voters: Array, targets: Array, weights: Array, count: int, aggregate: str
) -> Array:
    """Combine the votes of the leaves that each row reached. A target without any scores 0."""
    check_range("a target", targets, 0, count - 1)
    order = np.argsort(voters, kind="stable")
    first, stop = (np.searchsorted(voters[order], leaves, side) for side in ("left", "right"))
    combine = {"MIN": np.fmin, "MAX": np.fmax}.get(aggregate, np.add)
    scores = filled((len(leaves), count), 0 if combine is np.add else math.nan, np.float64)
    for turn in range((stop - first).max(initial=0)):
        rows, trees = np.nonzero(first + turn < stop)
        votes = order[first[rows, trees] + turn]
        combine.at(scores, (rows, targets[votes]), weights[votes])
    if combine is not np.add:
        return np.where(np.isnan(scores), 0, scores)
    return scores / leaves.shape[1] if aggregate == "AVERAGE" else scores


def _either(numbers: _Floats, tensor: Array | None) -> Array:
    return np.array(numbers) if tensor is None else tensor
