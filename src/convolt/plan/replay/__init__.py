"""Plan a new size by replaying the arithmetic that earlier sizes have recorded."""

from convolt.plan.replay.emitted import Replayed
from convolt.plan.replay.recorder import Recorder

__all__ = ["Recorder", "Replayed"]
