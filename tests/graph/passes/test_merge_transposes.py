import numpy as np
import pytest

from tests.support.graphs import Graph
from tests.support.rewrites import Trial

RULE = "merge_transposes"
TO_PATCHES = (1, 6, 4, 6), (12, 2, 3, 2), (0, 2, 1, 3), (1, 6, 6, 4), (0, 3, 2, 1), (4, 6, 6)
TO_IMAGE = (4, 6, 5), (1, 4, 6, 5), (0, 3, 2, 1), (10, 3, 2, 2), (0, 2, 1, 3), (1, 5, 4, 6)


def trial(shape, first, turn, second, other_turn, last, outputs="float[] y"):
    nodes = (
        f"p = Reshape(x, a) q = Transpose<perm = {list(turn)}>(p) r = Reshape(q, b)"
        f" s = Transpose<perm = {list(other_turn)}>(r) y = Reshape(s, c)"
    )
    text = f"(float[{', '.join(map(str, shape))}] x) => ({outputs}) {{ {nodes} }}"
    return Trial(text, a=np.array(first), b=np.array(second), c=np.array(last))


@pytest.mark.parametrize("sizes", [TO_PATCHES, TO_IMAGE])
def test_patches_take_one_transpose(sizes):
    trial(*sizes).assert_becomes(RULE, ["Reshape", "Transpose", "Reshape"])


def test_near_misses():
    trial((2, 3), (3, 2), (1, 0), (3, 2), (1, 0), (6,)).assert_left(RULE, "cuts across")
    trial(("n", 6, 4, 6), *TO_PATCHES[1:]).assert_left(RULE, "not fixed")
    trial(*TO_PATCHES, outputs="float[] y, float[] r").assert_left(RULE, "graph output")


def test_patches_become_a_channels_last_image_in_one_copy():
    g, (shape, first, turn, second, other_turn, last) = Graph(), TO_IMAGE
    x = g.op("Transpose", g.regroup(g.input(*shape), first, turn, second), perm=other_turn)
    image = g.op("Reshape", x, np.array(last))
    assert g.check(g.op("MaxPool", image, kernel_shape=(4, 6))).count("copy") == 1


@pytest.mark.parametrize("wrong", [(4, 4), (2, 2)])
def test_a_reshape_to_another_size_is_left_to_be_refused(wrong):
    trial((2, 4), (2, 4), (1, 0), wrong, (1, 0), (-1,)).assert_left(RULE, "number of elements")


def test_the_rank_stays_within_the_limit():
    shape, fours, turn = (2, *[4] * 8, 2), (4,) * 9, range(9)[::-1]
    trial(shape, fours, turn, fours, turn, (-1,)).assert_left(RULE, "18 axes")
