"""The operators on strings that `onnx.reference` gets wrong."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from typing import Any, Literal

import numpy as np

from convolt.errors import ShapeError
from convolt.host.arrays import Array, expect_rank, filled
from convolt.host.registry import host_operator


@host_operator("StringSplit")
def split(x: Array, *, delimiter: str = "", maxsplit: int = -1) -> tuple[Array, Array]:
    texts = [text if delimiter else text.strip() for text in x.ravel().tolist()]
    pieces: list[list[str]] = [t.split(delimiter or None, maxsplit) if t else [] for t in texts]
    counts = np.array(list(map(len, pieces)), np.int64).reshape(x.shape)
    result = filled((*x.shape, counts.max(initial=0)), "", object)
    is_used = np.arange(result.shape[-1]) < counts[..., None]
    result[is_used] = np.array(list(itertools.chain(*pieces)), object)
    return result, counts


@host_operator("StringNormalizer")
def normalize(
    x: Array,
    *,
    case_change_action: Literal["LOWER", "UPPER", "NONE"] = "NONE",
    is_case_sensitive: int = 0,
    locale: str = "",
    stopwords: Sequence[str] = (),
) -> Array:
    if x.shape[:-1] not in ((), (1,)) or not x.ndim:
        raise ShapeError(f"the input must have shape [C] or [1, C], got {list(x.shape)}")
    if locale.startswith(("tr", "az", "lt")):
        raise ShapeError(f"the locale {locale!r} has rules of its own for case, which are lacking")
    key = str if is_case_sensitive else str.lower
    changes: dict[str, Callable[[str], str]] = {"LOWER": str.lower, "UPPER": str.upper}
    change = changes.get(case_change_action, str)
    stops = set(map(key, stopwords))
    kept = [change(word) for word in x.flat if key(word) not in stops]
    return np.array(kept or [""], object, ndmin=x.ndim)


@host_operator("TfIdfVectorizer", grows=True)
def count_n_grams(
    x: Array,
    *,
    max_gram_length: int,
    max_skip_count: int,
    min_gram_length: int,
    mode: Literal["TF", "IDF", "TFIDF"],
    ngram_counts: Sequence[int],
    ngram_indexes: Sequence[int],
    pool_int64s: Sequence[int] = (),
    pool_strings: Sequence[str] = (),
    weights: Sequence[float] = (),
) -> Array:
    expect_rank("the input", x, 1, 2)
    pool: Sequence[Any] = pool_strings or pool_int64s
    grams = [
        tuple(pool[first : first + length])
        for length, edges in enumerate(itertools.pairwise((*ngram_counts, len(pool))), 1)
        for first in range(*edges, length)
    ]
    if len(grams) != len(ngram_indexes) or min(ngram_indexes, default=-1) < 0:
        raise ShapeError(f"ngram_indexes must give a place to each of {len(grams)} n-grams")
    places = dict(zip(grams, ngram_indexes, strict=True))
    counts = filled((*x.shape[:-1], max(ngram_indexes) + 1), 0, np.float32)
    for row, totals in zip(np.atleast_2d(x).tolist(), np.atleast_2d(counts), strict=True):
        for length in range(max(1, min_gram_length), min(max_gram_length, len(row)) + 1):
            for step in range(1, 2 if length == 1 else min(max_skip_count, len(row)) + 2):
                for gram in zip(*(row[i * step :] for i in range(length)), strict=False):
                    if gram in places:
                        totals[places[gram]] += 1
    counts = np.minimum(counts, 1) if mode == "IDF" else counts
    if weights and mode != "TF":
        counts[..., ngram_indexes] *= np.array(weights, np.float32)
    return counts
