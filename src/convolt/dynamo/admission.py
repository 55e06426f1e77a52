"""Which of ATen's operators go to the engine.

PyTorch's translation to ONNX drops some arguments silently, and assumes that types are promoted
already. So an operator is admitted by name, on float32, and each is tested against PyTorch.
"""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import SymInt, Tensor, fx
from torch._prims_common import is_non_overlapping_and_dense_or_false
from torch.fx.experimental.symbolic_shapes import statically_known_true, sym_eq

import convolt.torch  # noqa: F401 (registers convolt::interpolate)
from convolt.geometry.conventions import TORCH_NEAREST

aten = torch.ops.aten


class Leftover(NamedTuple):
    """Something that runs in PyTorch."""

    node: str
    operator: str
    reason: str


Report = Callable[[Leftover], None]


def value_of(node: Any) -> Any:
    """Return what stands for a node's result: fake tensors, or a symbolic size."""
    return node.meta.get("val") if isinstance(node, fx.Node) else node


def _operators(names: str) -> frozenset[Any]:
    return frozenset(
        operator.attrgetter(name if "." in name else f"{name}.default")(aten)
        for name in names.split()
    )


PRODUCTS = _operators("convolution addmm mm bmm _scaled_dot_product_flash_attention_for_cpu")
"""The operators that make a region worth its call."""
_ARITHMETIC = _operators(
    "add.Tensor sub.Tensor mul.Tensor div.Tensor add.Scalar sub.Scalar mul.Scalar div.Scalar "
    "rsub.Scalar pow.Tensor_Scalar addcmul neg abs exp log sqrt rsqrt reciprocal erf maximum "
    "minimum clamp clamp_min clamp_max where.self masked_fill.Scalar"
)
_ACTIVATIONS = _operators(
    "relu leaky_relu _prelu_kernel elu gelu silu mish sigmoid tanh hardtanh hardsigmoid hardswish "
    "softplus _softmax _safe_softmax _log_softmax"
)
_REDUCTIONS = _operators(
    "mean.dim sum.dim_IntList amax linalg_vector_norm avg_pool2d avg_pool3d "
    "max_pool2d_with_indices max_pool3d_with_indices _native_batch_norm_legit_no_training "
    "native_layer_norm native_group_norm"
)
_MOVEMENT = _operators(
    "view _unsafe_view permute transpose.int t unsqueeze squeeze.dim expand slice.Tensor "
    "select.int split.Tensor split_with_sizes unbind.int as_strided alias detach clone cat stack "
    "roll constant_pad_nd reflection_pad2d replication_pad2d pixel_shuffle"
)
INTERPOLATE = torch.ops.convolt.interpolate.default
TENSOR_OPERATORS = PRODUCTS | _ARITHMETIC | _ACTIVATIONS | _REDUCTIONS | _MOVEMENT | {INTERPOLATE}
_FREE_SIZES = ("size", "sizes", "start", "end", "index", "pad", "N", "HxW")
_SIZE_OPERATORS = {aten.sym_size.int, operator.add, operator.sub, operator.mul, operator.floordiv}


def is_view(node: fx.Node) -> bool:
    source: Any = node.args[0] if node.target is operator.getitem else node
    return bool(getattr(source.target, "is_view", False))


def is_size_arithmetic(node: fx.Node) -> bool:
    """ONNX's division rounds toward zero, and Python's down."""
    values = [value_of(node), *map(value_of, node.args)]
    return (
        node.target in _SIZE_OPERATORS
        and all(isinstance(value, int | SymInt | Tensor) for value in values)
        and (node.target is not operator.floordiv or all(_known(n >= 0) for n in values[1:]))
    )


def objection(node: fx.Node) -> str | None:
    """Return why the engine cannot compute a node, if it cannot."""
    if node.target not in TENSOR_OPERATORS:
        return "the engine does not take this operator"
    result = value_of(node)
    if isinstance(result, list | tuple):
        if not is_view(node) and any(user.args[1] != 0 for user in node.users):
            return "more than its first result is used"
        result = result[0]
    arguments = _arguments(node)
    for name, argument in {"result": result, **arguments}.items():
        for value in argument if isinstance(argument, list | tuple) else [argument]:
            if problem := _objection_to_value(node, name, value):
                return problem
    if not is_view(node) and not is_non_overlapping_and_dense_or_false(result):
        return "its result has gaps in memory"
    condition = _CONDITIONS.get(node.target)
    return None if condition is None else condition(result, **arguments)


def _arguments(node: Any) -> dict[str, Any]:
    """Return all by their names in the schema, with the image as x."""
    given = dict(zip((a.name for a in node.target._schema.arguments), node.args, strict=False))
    defaults = {a.name: a.default_value for a in node.target._schema.arguments}
    named: Any = fx.node.map_arg(defaults | given | node.kwargs, value_of)
    return {"x" if name == "self" else name: value for name, value in named.items()}


def _objection_to_value(node: fx.Node, name: str, value: Any) -> str | None:
    if isinstance(value, Tensor):
        is_mask = name in ("condition", "mask")
        if value.device.type != "cpu" or value.layout != torch.strided:
            return f"{name} is not a dense tensor on the CPU"
        if value.dtype != (torch.bool if is_mask else torch.float32):
            return f"{name} is {value.dtype}"
        if _known(value.numel() == 0):
            return f"{name} is empty"
    elif isinstance(value, SymInt | torch.SymFloat | torch.SymBool) and name not in _FREE_SIZES:
        return f"{name} changes from call to call"
    return None


def _known(fact: Any) -> bool:
    return statically_known_true(fact)


def _attention(
    _: Tensor, query: Tensor, key: Tensor, scale: Any, is_causal: bool, attn_mask: Any, **rest: Any
) -> str | None:
    if not _known(sym_eq(query.shape[:2], key.shape[:2])):
        return "heads share their keys"
    if is_causal and attn_mask is not None:
        return "it has two masks"
    return "its scale is negative" if scale is not None and scale < 0 else None


def _pool(result: Tensor, x: Tensor, kernel_size: Any, stride: Any, **rest: Any) -> str | None:
    if rest.get("divisor_override") is not None:
        return "it overrides the divisor"
    lengths = {len(option) for option in (kernel_size, stride, rest.get("dilation")) if option}
    return "one number stands for all axes" if 1 in lengths else None


def _interpolate(
    result: Tensor, x: Tensor, scales: Any, mode: str, antialias: bool, **rest: Any
) -> str | None:
    """ONNX has exact coordinates. PyTorch's are rounded, which can pick another pixel."""
    axes = list(zip(x.shape[2:], result.shape[2:], scales, strict=True))
    if rest["is_gradient"] or rest["coordinates"] not in _COORDINATES_OF.get(mode, ()) or antialias:
        return "ONNX has no such mode"
    if any(scale and not _known(new == old * _exact(scale)) for old, new, scale in axes):
        return "its scale is not the ratio of its sizes"
    if mode == "nearest" and not all(
        any(_known(new == old * 2**power) for power in range(6)) for old, new, _ in axes
    ):
        return "its scale is not known to be a power of two"
    return None


def _exact(scale: float) -> float:
    return int(scale) if scale.is_integer() else scale


_COORDINATES_OF = {
    "nearest": tuple(TORCH_NEAREST.values()),
    "linear": ("half_pixel", "align_corners"),
    "cubic": ("half_pixel", "align_corners"),
}


def _restrided(result: Tensor, x: Tensor, **_: Any) -> str | None:
    """PyTorch marks a pooled image as channels-last by the strides of its axes of one."""
    is_same = _known(sym_eq(result.shape, x.shape)) and all(
        _known(size == 1) or _known(old == new)
        for size, old, new in zip(x.shape, x.stride(), result.stride(), strict=True)
    )
    is_in_place = _known(result.storage_offset() == x.storage_offset())
    return None if is_same and is_in_place else "it depends on the layout in memory"


def _pieces(_: Tensor, x: Tensor, dim: int, **rest: Any) -> str | None:
    return None if isinstance(x.shape[dim], int) else "the axis changes from call to call"


def _reduction(_: Tensor, x: Tensor, dim: Any, **rest: Any) -> str | None:
    if rest.get("ord", 2) not in (1, 2):
        return "the norm is neither L1 nor L2"
    return None if dim and x.dim() else "it names no axis"


def _unless(test: Callable[..., Any], reason: str) -> Callable[..., str | None]:
    return lambda result, **arguments: reason if test(result, **arguments) else None


_CONDITIONS: dict[Any, Callable[..., str | None]] = {
    aten._scaled_dot_product_flash_attention_for_cpu.default: _attention,
    **dict.fromkeys(_operators("avg_pool2d avg_pool3d"), _pool),
    **dict.fromkeys(_operators("max_pool2d_with_indices max_pool3d_with_indices"), _pool),
    **dict.fromkeys(_operators("split.Tensor split_with_sizes unbind.int"), _pieces),
    **dict.fromkeys(_operators("mean.dim sum.dim_IntList amax linalg_vector_norm"), _reduction),
    INTERPOLATE: _interpolate,
    aten.as_strided.default: _restrided,
    aten.addmm.default: _unless(
        lambda _, alpha, beta, **rest: 0 in (alpha, beta), "it ignores an operand"
    ),
    aten.elu.default: _unless(
        lambda _, input_scale, **rest: input_scale != 1, "it scales its input"
    ),
    aten.squeeze.dim: _unless(
        lambda result, x, dim: result.dim() == x.dim(), "the axis is longer than one"
    ),
}
