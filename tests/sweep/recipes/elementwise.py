"""Operators that compute each element alone, and casts."""

import ml_dtypes
import numpy as np

from tests.sweep.draw import recipe
from tests.sweep.judges import exact, pointwise
from tests.sweep.values import (
    ANY,
    among,
    between,
    extreme,
    is_exotic,
    is_float,
    is_integer,
    large,
    non_finite,
    non_zero,
    normal,
    positive,
    ties,
)


@recipe("Abs Neg Sign Ceil Floor Round Not BitwiseNot IsNaN IsInf Relu", exact)
@recipe("Acos Acosh Asin Asinh Atan Atanh Cos Cosh Sin Sinh Tan Tanh", pointwise)
@recipe("Exp Expm1 Log Log1p Reciprocal Sqrt Sigmoid Softplus", pointwise)
def function(d):
    d.data(d.shape(), *ANY)
    d.flags("detect_negative", "detect_positive")
    formulas = {"Expm1": np.expm1, "Log1p": np.log1p}
    if d.x.dtype == np.float64:  # ONNX Runtime would be asked in float32, and overflow
        formulas |= {"Cosh": np.cosh, "Sinh": np.sinh}
    if formula := formulas.get(d.op):
        d.formula = lambda x: formula(x.astype(np.float64))


@recipe("Celu Elu Erf Gelu HardSigmoid HardSwish LeakyRelu Mish Selu Shrink", pointwise)
@recipe("Softsign Swish ThresholdedRelu SwiGLU GeGLU", pointwise)
def activation(d):
    if d.op == "Erf":
        d.dtype("T", is_float)  # integers were allowed by mistake, which opset 13 corrects
    fills = (normal, extreme, non_finite) if is_float(d.dtype()) else (normal,)
    shape = d.shape()
    for _ in d.schema.inputs:
        d.data(shape, *fills)
    for name in ("alpha", "beta", "gamma", "lambd"):
        d.option(name, 0.25, 0.5, 1.0, 2.5)
    d.option("bias", 0.0, 1.0, 2.0)
    d.option("approximate", "none", "tanh")
    if d.op == "SwiGLU":
        d.formula = lambda a, b: a / (1 + np.exp(-d["alpha"] * a.astype(np.float64))) * b


def operands(d, *fills):
    """Add an input for each tuple of fills. Their shapes broadcast."""
    shape = d.shape()
    return [d.data(d.broadcastable(shape), *choices) for choices in fills]


@recipe("And Or Xor BitwiseAnd BitwiseOr BitwiseXor StringConcat", exact)
@recipe("Equal Greater GreaterOrEqual Less LessOrEqual", exact)
def logical(d):
    fill = d.pick(*ANY, among(0, 1) if d.dtype().kind != "O" else ties)
    operands(d, [fill], [fill])


@recipe("Add Sub", pointwise)
def additive(d):
    operands(d, (normal, large, non_finite), (normal, large, non_finite))


@recipe("Mul Div", pointwise)
def multiplicative(d):
    if is_integer(d.dtype()):
        operands(d, (normal, large), [non_zero(normal)])
    else:
        operands(d, ANY, ANY)


@recipe("Mod", pointwise)
def mod(d):
    operands(d, (normal, large), (non_zero(normal), large))
    d.flags("fmod")
    if is_float(d.x.dtype) and d.version < 28:
        d.set(fmod=1)


@recipe("Pow", pointwise)
def power(d):
    base, exponent = (d.dtype(formal.type_str) for formal in d.schema.inputs)
    if base == np.int64 and is_integer(exponent):
        # 9,999 to the fourth is above 2^53, where ONNX Runtime's float64 arithmetic rounds.
        operands(d, (normal, among(-9999, 9999)), [between(0, 4)])
        d.formula = lambda x, y: x ** y.astype(np.int64)
    elif is_integer(base):
        operands(d, (normal, between(-300, 300)), [among(0, 1, 2, 3)])
    elif is_integer(exponent):
        operands(d, ANY, [normal])
    else:
        operands(d, (*ANY, positive), (normal, non_finite, *map(among, (0, 0.5, 1, 2, 3, -1))))


@recipe("BitShift", exact)
def bit_shift(d):
    bits = 8 * d.dtype().itemsize
    lowest = -2 if d.dtype().kind == "i" else 0
    operands(d, [extreme], [between(lowest, bits + 2 if d.version >= 28 else bits - 1)])
    d.option("direction", "LEFT", "RIGHT")
    d.can_widen = False


@recipe("Max Min", exact)
@recipe("Sum Mean", pointwise)
def variadic(d):
    shape = d.shape()
    for _ in range(d.integer(1, 4)):
        d.data(d.broadcastable(shape) if d.version >= 8 else shape, normal, large, non_finite)


@recipe("Where", exact)
def where(d):
    operands(d, [normal], ANY, ANY)


@recipe("PRelu", pointwise)
def prelu(d):
    x = d.data(d.shape(), normal, large, non_finite)
    d.data(d.broadcastable(x.shape))


@recipe("Clip", exact)
def clip(d):
    fill = d.pick(normal, large)
    d.data(d.shape(), fill, non_finite)
    for name in ("min", "max"):
        d.option(name, -1.0, 0.0, 0.5, 6.0)
        d.maybe((), fill)
    # In another type, an omitted bound is another number.
    d.can_widen = d.version < 11 or None not in d.inputs or not (abs(d.x) == np.inf).any()


@recipe("Cast CastLike", exact)
def cast(d):
    if d.has("saturate") and d.chance(0.3):
        d.dtype("T2", lambda dtype: dtype.name.startswith("float8"))
    source, target = (d.dtype(name, lambda dtype: dtype.kind != "c") for name in ("T1", "T2"))
    shape = d.shape()
    if source.kind == "O":
        numbers = ["0", "-1.5", "1e-2", "3E2", "NaN", "INF", "-INF"]
        d.data(shape, among("1", *numbers * (is_float(target) and target.itemsize > 1)))
    elif target.kind == "O" and is_float(source):
        d.data(shape, among(0.5, 1.25, 1.5))  # the specification leaves the digits open
    elif target.name == "float8_e8m0fnu":
        d.data(shape, between(1, 1 if is_exotic(source) else 100))
    elif is_float(source) and is_integer(target):
        limits = ml_dtypes.iinfo(target)  # beyond them the result is undefined
        lowest = max(limits.min, -100) if float(ml_dtypes.finfo(source).min) < 0 else 0
        d.data(shape, between(lowest / 2, min(limits.max, 100) / 2))
    else:
        d.data(shape, *ANY)
    if d.op == "CastLike":
        d.data(d.shape(0, 1))
    d.set(to=target)
    if target.name.startswith("float8"):
        d.flags("saturate")
    if target.name == "float8_e8m0fnu":
        d.option("round_mode", "up", "down", "nearest")
    d.can_widen = False


@recipe("BitCast", exact)
def bit_cast(d):
    source = d.dtype("T1", lambda dtype: not is_exotic(dtype) or dtype.itemsize == 2)

    def is_as_wide(dtype):
        is_whole = not is_exotic(dtype) or dtype.itemsize == 2
        return dtype.itemsize == source.itemsize and is_whole and dtype.kind != "b"

    d.data(d.shape(), normal, extreme)
    d.set(to=d.dtype("T2", is_as_wide))
    d.formula = lambda x: x.view(d["to"])
