"""A loaded graph, ready to run: its stages, their plans, and control flow."""

from convolt.execute.engine import REWRITES, Engine

__all__ = ["REWRITES", "Engine"]
