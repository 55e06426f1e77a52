"""GPU kernels. Each output is gathered and summed by one thread, so none needs atomics."""

from convolt.kernels.triton.columns import Columns, fold, unfold
from convolt.kernels.triton.launch import IS_INTERPRETED, Launch, sum_type
from convolt.kernels.triton.resample import MOST_UNROLLED_TAPS, resample

__all__ = [
    "IS_INTERPRETED",
    "MOST_UNROLLED_TAPS",
    "Columns",
    "Launch",
    "fold",
    "resample",
    "sum_type",
    "unfold",
]
