"""The rewrites, one per file, in the order in which each node meets them."""

from convolt.graph.passes.detect_channel_shuffle import detect_channel_shuffle
from convolt.graph.passes.expand_quantized import expand_quantized
from convolt.graph.passes.fold_batch_norm import fold_batch_norm
from convolt.graph.passes.fold_constants import fold_constants
from convolt.graph.passes.fold_pad import fold_pad
from convolt.graph.passes.fold_shapes import fold_shapes
from convolt.graph.passes.remove_identity import remove_identity

RULES = (
    remove_identity,
    fold_shapes,
    expand_quantized,
    fold_constants,
    fold_batch_norm,
    fold_pad,
    detect_channel_shuffle,
)
