"""The rewrites, one per file, in the order in which each node meets them."""

from collections.abc import Collection

from convolt.errors import InputError
from convolt.graph.passes.activate_before_views import activate_before_views
from convolt.graph.passes.compose_layers import compose_layers
from convolt.graph.passes.convolve_before_upsampling import convolve_before_upsampling
from convolt.graph.passes.detect_activation import detect_activation
from convolt.graph.passes.detect_channel_shuffle import detect_channel_shuffle
from convolt.graph.passes.detect_normalization import detect_normalization
from convolt.graph.passes.detect_rotation import detect_rotation
from convolt.graph.passes.drop_dead_channels import drop_dead_channels
from convolt.graph.passes.expand_attention import expand_attention
from convolt.graph.passes.expand_composites import expand_composites
from convolt.graph.passes.expand_quantized import expand_quantized
from convolt.graph.passes.fold_batch_norm import fold_batch_norm
from convolt.graph.passes.fold_constants import fold_constants
from convolt.graph.passes.fold_pad import fold_pad
from convolt.graph.passes.fold_scale import fold_scale
from convolt.graph.passes.fold_shapes import fold_shapes
from convolt.graph.passes.inline_branch import inline_branch
from convolt.graph.passes.limit_suppression import limit_suppression
from convolt.graph.passes.merge_branches import merge_branches
from convolt.graph.passes.merge_transposes import merge_transposes
from convolt.graph.passes.move_bytes import move_bytes
from convolt.graph.passes.multiply_integers import dequantize_weights, multiply_integers
from convolt.graph.passes.pool_before_widening import pool_before_widening
from convolt.graph.passes.remove_identity import remove_identity
from convolt.graph.passes.requantize import requantize
from convolt.graph.passes.restore_matmul import restore_matmul
from convolt.graph.passes.tabulate import tabulate
from convolt.graph.rules import Rule

_QUANTIZED = (multiply_integers, dequantize_weights, move_bytes, tabulate, requantize)

RULES: tuple[Rule, ...] = (
    inline_branch,
    remove_identity,
    fold_shapes,
    expand_quantized,
    fold_constants,
    *_QUANTIZED,
    fold_batch_norm,
    fold_scale,
    fold_pad,
    merge_branches,
    restore_matmul,
    detect_activation,
    detect_normalization,
    detect_channel_shuffle,
    detect_rotation,
    merge_transposes,
    activate_before_views,
    drop_dead_channels,
    convolve_before_upsampling,
    compose_layers,
    pool_before_widening,
    limit_suppression,
)

_FOR_OUR_KERNELS = (
    expand_quantized,
    *_QUANTIZED,
    detect_activation,
    detect_normalization,
    detect_rotation,
    merge_transposes,
    restore_matmul,
)
PORTABLE_RULES = tuple(rule for rule in RULES if rule not in _FOR_OUR_KERNELS)
"""The rules that help any engine. Others have integer kernels, find activations and prefer Gemm."""


def rules_without(disabled: Collection[str]) -> list[Rule]:
    """Return the rules that prepare a model for the engine, less the named ones.

    The engine cannot run a composite operator as it is, so its expansion is never left out.
    """
    chosen = [rule for rule in RULES if rule.__name__ not in disabled]
    return [expand_attention, expand_composites, *chosen]


def find_rule(name: str) -> Rule:
    rules = {rule.__name__: rule for rule in RULES}
    if name not in rules:
        raise InputError(f"no rewrite is named {name!r}; there are {', '.join(rules)}")
    return rules[name]
