"""A kernel with all its arguments but the two that change from call to call."""

from __future__ import annotations

from typing import Any

import torch
import triton
from numpy.typing import NDArray
from torch import Tensor

from convolt.errors import MissingError

TRITON_VERSION = tuple(map(int, triton.__version__.split(".")[:2]))
if TRITON_VERSION < (3, 6):  # as comes with an older PyTorch
    raise MissingError(f"the GPU kernels need Triton 3.6 or later, found {triton.__version__}")

# Triton decides this as it defines a kernel, so a later change of the variable has no effect.
IS_INTERPRETED: bool = triton.knobs.runtime.interpret


class Launch:
    """Reads one dense tensor, and writes all of another, whose size and type result gives."""

    def __init__(
        self, kernel: Any, grid: tuple[int, ...], result: tuple[int, torch.dtype], **arguments: Any
    ) -> None:
        self.kernel, self.grid = kernel, grid
        # Kernels spell out their FMAs, so their bits depend on neither tile nor Triton's default.
        self.arguments = arguments | {"enable_fp_fusion": False}
        self.size, self.dtype = result
        self.tables = [value for value in arguments.values() if isinstance(value, Tensor)]

    def __call__(self, x: Tensor, out: Tensor) -> None:
        """Queue the kernel on the current stream of the current device."""
        self.kernel[self.grid](x, out, **self.arguments)


def upload(table: NDArray[Any], dtype: torch.dtype, device: torch.device) -> Tensor:
    """Copy a table to a device. This waits for the copy, so any stream may then read it."""
    return torch.from_numpy(table).to(dtype).contiguous().to(device)


def sum_type(dtype: torch.dtype) -> torch.dtype:
    return torch.promote_types(dtype, torch.float32)
