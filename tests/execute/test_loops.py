"""Loops as exporters write them: nested, on growing values, and reading outer scopes."""

import numpy as np
import pytest

from tests.execute.test_control_flow import built, check, normal

pytestmark = pytest.mark.filterwarnings("ignore:these nodes have no kernel")

LOOPS = {
    "nested_and_growing": """(float[n, 3] x, int64 m) => (float[] y, float[] z) {
        y, z = Loop(m, , x) <body = b (int64 i, bool c, float[] a) => (bool c, float[] o, float s) {
            e = Loop(i, , a) <body = b2 (int64 j, bool d, float[] p) => (bool d, float[] q) {
                f = Cast<to = 1>(j)  g = Mul(x, f)  q = Concat<axis = 0>(p, g) }>
            o = Tanh(e)  s = ReduceSum<keepdims = 0>(o) }> }""",
    "values_of_two_shapes_swap": """(float[2, 3] x, int64 m) => (float[] y, int64[] s) {
        t = Transpose(x)
        y, z = Loop(m, , x, t) <body = b (int64 i, bool c, float[] a, float[] e)
            => (bool c, float[] p, float[] q) { p = Identity(e)  q = Neg(a) }>
        s = Shape(z) }""",
    "a_slice_up_to_the_counter": """(float[2, 3] x, int64 m) => (float[] y)
        <int64[1] one = {1}, int64[1] zero = {0}> {
        y = Loop(m, , x) <body = b (int64 i, bool c, float[] a) => (bool c, float[] o) {
            end = Add(i, one)  w = Slice(a, zero, end, one)  s = ReduceSum(w, one)
            o = Add(a, s) }> }""",
    "weights_that_start_as_a_constant": """(float[2, 3] x, int64 m) => (float[] y)
        <float[3, 3] w = {0.1, 0.2, -0.3, 0.4, 0.5, 0.6, -0.7, 0.8, 0.9}> {
        y, last = Loop(m, , x, w) <body = b (int64 i, bool c, float[] a, float[] k)
            => (bool c, float[] o, float[] next) {
            t = MatMul(a, k)  u = MatMul(x, w)  o = Add(t, u)  next = Mul(k, w) }> }""",
    "a_scan_inside": """(float[2, 3] x, int64 m) => (float[] y, float[] all)
        <float[3] h = {1, 2, 3}> {
        y, all = Loop(m, , h) <body = b (int64 i, bool c, float[3] a)
            => (bool c, float[3] o, float[3, 2] rows) {
            f = Cast<to = 1>(i)
            o, rows = Scan(a, x) <num_scan_inputs = 1, scan_output_axes = [1],
                body = s (float[3] state, float[3] row) => (float[3] next, float[3] out) {
                    p = Mul(state, row)  next = Add(p, f)  out = Sub(state, h) }> }> }""",
    "a_scatter_into_what_is_also_kept": """(float[2, 3] x, int64 m) => (float[] y, float[] all)
        <float[3] w = {0, 0, 0}, int64[1] one = {1}> {
        y, all = Loop(m, , w) <body = b (int64 i, bool c, float[3] a)
            => (bool c, float[3] o, float[3] before) {
            at = Reshape(i, one)  s = ReduceSum(x)  v = Reshape(s, one)
            o = ScatterElements(a, at, v)  before = Identity(a) }> }""",
}


@pytest.mark.parametrize("name", LOOPS)
@pytest.mark.parametrize("trips", [0, 3])
def test_against_onnxruntime(name, trips):
    check(built(LOOPS[name]), x=normal(2, 3), m=np.array(trips))
