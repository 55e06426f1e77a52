"""Load, check, infer and rewrite ONNX graphs."""

from convolt.graph.load import Source, freeze_defaults, load
from convolt.graph.passes import PORTABLE_RULES, RULES, find_rule, rules_without
from convolt.graph.rewrite import Decision, rewrite

__all__ = [
    "PORTABLE_RULES",
    "RULES",
    "Decision",
    "Source",
    "find_rule",
    "freeze_defaults",
    "load",
    "rewrite",
    "rules_without",
]
