"""The back end of `torch.compile(model, backend="convolt")`. It needs the `compile` extra."""

from convolt.errors import needing_extra

with needing_extra("compile"):
    from convolt.dynamo.admission import Leftover
    from convolt.dynamo.compiler import backend, explain

__all__ = ["Leftover", "backend", "explain"]
