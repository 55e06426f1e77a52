"""Judge a whole model's results against a peer's, each kind of model by what is fair for it."""

from convolt.verdicts.judge import Judge, Verdict
from convolt.verdicts.kinds import Arithmetic, Kind, kind_of
from convolt.verdicts.witnesses import Witnesses

__all__ = ["Arithmetic", "Judge", "Kind", "Verdict", "Witnesses", "kind_of"]
