"""What a kernel can report of its run."""

from enum import IntFlag


class Status(IntFlag):
    """The reports of all calls are joined. Without any, the results stand."""

    OK = 0
    OUT_OF_RANGE = 1
    """A fast form met NaN, infinity or a huge number, which only direct arithmetic keeps local."""
    UNFIT_WEIGHTS = 2
    """Weights that came with the run rule out the fast form that was planned."""
    BAD_INDEX = 4
    """An index lay outside its axis, and was skipped."""
