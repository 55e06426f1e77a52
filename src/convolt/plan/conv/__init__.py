"""Plans for convolutions."""

from convolt.plan.conv.choice import convolve
from convolt.plan.conv.layer import Layer
from convolt.plan.conv.transposed import convolve_transposed

__all__ = ["Layer", "convolve", "convolve_transposed"]
