"""Random chains of element-wise nodes that change type on the way, fused, against NumPy."""

import os

import numpy as np
import pytest
from onnx.helper import np_dtype_to_tensor_dtype

from tests.support.graphs import Graph

CHAINS = int(os.environ.get("CONVOLT_SCAN_EXAMPLES", "12"))
INTEGERS = [np.dtype(f"{kind}{size}") for kind in "iu" for size in (1, 2, 4, 8)]
TYPES = [*INTEGERS, np.dtype("f4"), np.dtype("f8"), np.dtype("f8"), np.dtype(bool)]
WIDTHS = (1, 3, 7, 8, 17, 33, 70)


def truncated_quotient(x, y):
    return (x - np.fmod(x, y)) // y


NUMERIC = {"Add": np.add, "Sub": np.subtract, "Max": np.maximum, "Min": np.minimum}
NUMERIC |= {"Less": np.less, "GreaterOrEqual": np.greater_equal, "Equal": np.equal}
BITWISE = {"And": np.bitwise_and, "Or": np.bitwise_or, "Xor": np.bitwise_xor}
INTEGRAL = NUMERIC | {f"Bitwise{name}": compute for name, compute in BITWISE.items()}
INTEGRAL |= {"Mul": np.multiply, "Div": truncated_quotient, "Mod": np.mod}
BINARY = {"b": BITWISE, "f": NUMERIC, "i": INTEGRAL, "u": INTEGRAL}
UNARY = {
    "b": {"Not": np.invert},
    "f": {"Floor": np.floor, "Round": np.rint, "Neg": np.negative, "Sign": np.sign},
    "i": {"Abs": np.abs, "Neg": np.negative, "Sign": np.sign, "Relu": lambda x: np.maximum(x, 0)},
    "u": {"Abs": np.abs, "Sign": np.sign, "BitwiseNot": np.invert},
}
REDUCTIONS = {"ReduceMax": np.max, "ReduceMin": np.min, "ArgMax": np.argmax, "ArgMin": np.argmin}


class Chain(Graph):
    """Name is the last result, and value what it must hold."""

    def __init__(self, seed):
        super().__init__(opset=18)
        self.rng = np.random.default_rng(seed)
        self.value = self.drawn(self.pick(TYPES), (self.pick(WIDTHS[:3]), self.pick(WIDTHS)))
        self.name = self.feed(self.value)
        for _ in range(8):
            steps = [self.cast, self.cast, self.unary, self.binary, self.binary, self.where]
            self.pick([*steps, self.reduce])()

    def pick(self, choices):
        return list(choices)[self.rng.integers(len(choices))]

    def drawn(self, dtype, shape):
        if dtype.kind in "iu" and self.rng.random() < 0.6:
            limits = np.iinfo(dtype)
            values = self.rng.integers(limits.min, limits.max, shape, dtype, endpoint=True)
            edges = self.rng.choice(np.array([limits.min, limits.max, 0], dtype), shape)
            return np.where(self.rng.random(shape) < 0.3, edges, values)
        if dtype.kind == "f":
            return np.asarray(self.rng.standard_normal(shape) * 40, dtype)
        return np.asarray(self.rng.integers(0, 2 if dtype.kind == "b" else 9, shape), dtype)

    def operand(self, dtype):
        rows, columns = self.value.shape
        array = self.drawn(dtype, self.pick([(), (columns,), (rows, 1), (rows, columns)]))
        return array, self.feed(array) if self.rng.random() < 0.5 else array

    def then(self, kind, value, *others, **attributes):
        self.name, self.value = self.op(kind, self.name, *others, **attributes), value

    def cast(self):
        dtype = self.pick(TYPES)
        if self.value.dtype.kind == "f" and dtype in INTEGERS:  # out of range it is undefined
            limits = np.iinfo(dtype)
            bounds = np.array([limits.min // 2, limits.max // 4 * 3], self.value.dtype)
            self.then("Clip", self.value.clip(*bounds), *map(np.asarray, bounds))
        self.then("Cast", self.value.astype(dtype), to=np_dtype_to_tensor_dtype(dtype))

    def unary(self):
        kind, compute = self.pick(UNARY[self.value.dtype.kind].items())
        self.then(kind, compute(self.value))

    def binary(self):
        kind, compute = self.pick(BINARY[self.value.dtype.kind].items())
        array, operand = self.operand(self.value.dtype)
        if kind in ("Div", "Mod"):
            operand = array = np.where(array == 0, array.dtype.type(3), array)
        self.then(kind, compute(self.value, array), operand)

    def where(self):
        (flags, condition), (array, other) = map(self.operand, (np.dtype(bool), self.value.dtype))
        self.name = self.op("Where", condition, self.name, other)
        self.value = np.where(flags, self.value, array)

    def reduce(self):
        if self.value.itemsize >= 4:
            is_whole = self.value.dtype in INTEGERS
            choices = REDUCTIONS | {"ReduceSum": np.sum, "ReduceProd": np.prod}
            kind, compute = self.pick((choices if is_whole else REDUCTIONS).items())
            axis = self.pick([0, 1])
            value = compute(self.value, axis, keepdims=True)
            if kind.startswith("Arg"):
                self.then(kind, value, axis=axis)
            else:
                self.then(kind, value.astype(self.value.dtype), np.int64([axis]))


@pytest.mark.filterwarnings("ignore::convolt.SlowOperatorWarning")
@np.errstate(all="ignore")
def test_chains(target):
    for seed in range(CHAINS):
        chain = Chain(seed)
        (result,) = chain.session(chain.name).run(None, chain.feeds)
        story = f"seed {seed}: {[node.op_type for node in chain.nodes]}"
        np.testing.assert_array_equal(result, chain.value, story, strict=True)
