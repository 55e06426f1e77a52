"""The element-wise functions. Their names, arguments and keywords are those of ONNX."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable

from convolt.codegen import Mask, Vec, elementary

Function = Callable[..., Vec]

FUNCTIONS: dict[str, Function] = {}

_BOOL = 9  # in ONNX's list of types


def function(name: str) -> Callable[[Function], Function]:
    """Register a function of vectors. Its keywords are compile-time constants."""

    def register(emit: Function) -> Function:
        FUNCTIONS[name] = emit
        return emit

    return register


function("Add")(lambda x, y: x + y)
function("Sub")(lambda x, y: x - y)
function("Mul")(lambda x, y: x * y)
function("Div")(lambda x, y: x / y)
function("Neg")(lambda x: -x)
function("Abs")(lambda x: abs(x))
function("Reciprocal")(lambda x: 1 / x)
function("Sqrt")(lambda x: x.intrinsic("sqrt"))
function("Floor")(lambda x: x.intrinsic("floor"))
function("Ceil")(lambda x: x.intrinsic("ceil"))
function("Round")(lambda x: x.intrinsic("roundeven"))
function("Sign")(lambda x: (x > 0).select(1.0, (x < 0).select(-1.0, x)))
function("Max")(lambda *values: functools.reduce(Vec.maximum, values))
function("Min")(lambda *values: functools.reduce(Vec.minimum, values))
function("Sum")(lambda *values: functools.reduce(operator.add, values))
function("Mean")(lambda *values: FUNCTIONS["Sum"](*values) / len(values))
function("Exp")(elementary.exp)
function("Log")(elementary.log)
function("Log1p")(elementary.log1p)
function("Erf")(elementary.erf)
function("Tanh")(elementary.tanh)
function("Sigmoid")(elementary.sigmoid)
function("Relu")(lambda x: x.at_least(0))
function("PRelu")(lambda x, slope: (x < 0).select(x * slope, x))
function("Softsign")(lambda x: x / (1 + abs(x)))
function("Mish")(lambda x: x * elementary.tanh(softplus(x)))

# Rare in vision models, so these call the C library lane by lane.
for _name in (
    "Sin",
    "Cos",
    "Tan",
    "Sinh",
    "Cosh",
    "Asin",
    "Acos",
    "Atan",
    "Asinh",
    "Acosh",
    "Atanh",
    "Expm1",
):
    function(_name)(functools.partial(Vec.from_library, name=_name.lower()))

# Truth values travel as 0 and 1.
function("Equal")(lambda x, y: _number(x.equals(y)))
function("Less")(lambda x, y: _number(x < y))
function("LessOrEqual")(lambda x, y: _number(x <= y))
function("Greater")(lambda x, y: _number(x > y))
function("GreaterOrEqual")(lambda x, y: _number(x >= y))
function("IsNaN")(lambda x: _number(x.is_nan()))
function("Not")(lambda x: 1 - x)
function("And")(lambda x, y: x * y)
function("Or")(lambda x, y: x.at_least(y))
function("Xor")(lambda x, y: abs(x - y))
function("Where")(lambda condition, x, y: condition.equals(0).select(y, x))

# The store converts to other types.
function("Cast")(
    lambda x, *, to, saturate=1, round_mode="": 1 - _number(x.equals(0)) if to == _BOOL else x
)

# Not operators of ONNX, but parts of them.
function("MulAdd")(lambda x, factor, addend: x.fma(factor, addend))
function("AddMul")(lambda x, addend, factor: addend.fma(factor, x))
function("Replace")(lambda x, condition, y: condition.equals(0).select(x, y))
function("IndexOf")(lambda x, best, index: (x.equals(best) | x.is_nan()).select(index, math.inf))
function("Finite")(lambda x: (abs(x) < math.inf).select(x, 0.0))
function("DivOrZero")(lambda x, y: y.equals(0).select(0.0, x / y))
function("ExpUnlessZero")(lambda x: x.equals(0).select(0.0, elementary.exp(x)))
function("ToByte")(lambda x: (x + 0.5).at_least(0).at_most(255))  # the store truncates
function("Square")(lambda x: x * x)
function("Cube")(lambda x: x * x * x)


@function("Affine")
def affine(x: Vec, *, alpha: float = 1.0, beta: float = 0.0) -> Vec:
    return x.fma(alpha, beta)


@function("ScaledTanh")
def scaled_tanh(x: Vec, *, alpha: float = 0.0, beta: float = 0.0) -> Vec:
    # ONNX gives no defaults. These are ONNX Runtime's.
    return elementary.tanh(x * beta) * alpha


@function("Clip")
def clip(
    x: Vec,
    low: Vec | None = None,
    high: Vec | None = None,
    *,
    min: float | None = None,  # noqa: A002 (attributes before opset 11)
    max: float | None = None,  # noqa: A002
) -> Vec:
    for limit, clamp in (
        (low, Vec.at_least),
        (min, Vec.at_least),
        (high, Vec.at_most),
        (max, Vec.at_most),
    ):
        if limit is not None:
            x = clamp(x, limit)
    return x


@function("HardSigmoid")
def hard_sigmoid(x: Vec, *, alpha: float = 0.2, beta: float = 0.5) -> Vec:
    return x.fma(alpha, beta).at_least(0).at_most(1)


@function("HardSwish")
def hard_swish(x: Vec) -> Vec:
    # In this order LLVM keeps both clamps as they are, and does not multiply before it selects.
    return x * x.fma(1 / 6, 0.5).at_most(1).at_least(0)


@function("Swish")
def swish(x: Vec, *, alpha: float = 1.0) -> Vec:
    return x / (1 + elementary.quick_exp2(x * (-alpha * math.log2(math.e))))


@function("LeakyRelu")
def leaky_relu(x: Vec, *, alpha: float = 0.01) -> Vec:
    return (x < 0).select(x * alpha, x)


@function("ThresholdedRelu")
def thresholded_relu(x: Vec, *, alpha: float = 1.0) -> Vec:
    return (x > alpha).select(x, 0.0)


@function("Shrink")
def shrink(x: Vec, *, bias: float = 0.0, lambd: float = 0.5) -> Vec:
    return (x < -lambd).select(x + bias, (x > lambd).select(x - bias, 0.0))


@function("IsInf")
def is_inf(x: Vec, *, detect_negative: int = 1, detect_positive: int = 1) -> Vec:
    negative = x.equals(-math.inf).select(float(bool(detect_negative)), 0.0)
    return x.equals(math.inf).select(float(bool(detect_positive)), negative)


@function("Elu")
def elu(x: Vec, *, alpha: float = 1.0) -> Vec:
    return (x < 0).select((elementary.exp(x) - 1) * alpha, x)


@function("Selu")
def selu(x: Vec, *, alpha: float = 1.67326319217681884, gamma: float = 1.05070102214813232) -> Vec:
    return elu(x, alpha=alpha) * gamma


@function("Celu")
def celu(x: Vec, *, alpha: float = 1.0) -> Vec:
    return x.at_least(0) + ((elementary.exp(x / alpha) - 1) * alpha).at_most(0)


@function("Softplus")
def softplus(x: Vec) -> Vec:
    return x.at_least(0) + elementary.log1p(elementary.exp(-abs(x)))


@function("Gelu")
def gelu(x: Vec, *, approximate: str = "none") -> Vec:
    if approximate == "tanh":
        inner = (x * x).fma(0.044715, 1.0) * x * math.sqrt(2 / math.pi)
        return x * elementary.sigmoid(inner + inner)
    return x * elementary.normal_cdf(x)


@function("Pow")
def power(x: Vec, y: Vec) -> Vec:
    return _signed_power(elementary.power(abs(x), y), x, y)


@function("QuickPow")
def quick_power(x: Vec, y: Vec) -> Vec:
    """Pow to within a few roundings, for a result that only scales another."""
    return _signed_power(elementary.exp(y * elementary.log(abs(x))), x, y)


def _signed_power(size: Vec, x: Vec, y: Vec) -> Vec:
    """Return x ** y, given abs(x) ** y."""
    is_whole = y.intrinsic("floor").equals(y)
    is_odd = abs(y - 2 * (y * 0.5).intrinsic("floor")).equals(1)
    size = (abs(x).equals(1) | y.equals(0)).select(1.0, size)
    signed = is_odd.select(size.intrinsic("copysign", x), size)
    return ((x < 0) & (x > -math.inf)).select(is_whole.select(signed, math.nan), signed)


def _number(truth: Mask) -> Vec:
    return truth.select(1.0, 0.0)
