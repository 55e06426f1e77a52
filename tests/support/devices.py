"""What the tests of the Triton kernels share. Their oracle is PyTorch on the CPU."""

import contextlib
import os

import pytest
import torch

from convolt.accuracy import compare
from convolt.torch.bridge import interpreting

DEVICE = "cpu" if os.environ.get("TRITON_INTERPRET") == "1" else "cuda"

needs_gpu = pytest.mark.skipif(DEVICE != "cuda", reason="needs a GPU")
# A GPU machine's llvmlite may be too old for the CPU's kernels.
needs_interpreter = pytest.mark.skipif(DEVICE != "cpu", reason="needs Triton's interpreter")
both_formats = pytest.mark.parametrize("is_last", [False, True], ids=["first", "last"])


def on_triton():
    """Return a context in which convolt.torch and convolt.compat use the Triton kernels."""
    return interpreting() if DEVICE == "cpu" else contextlib.nullcontext()


def image(*shape, is_last=False, dtype=torch.float32):
    x = torch.randn(shape).to(dtype)
    return x.movedim(1, -1).contiguous().movedim(-1, 1) if is_last else x


def guarded(x):
    """Return a dense tensor on the device, between NaNs that a stray read would pick up."""
    margin = 4096
    memory = torch.full((x.numel() + 2 * margin,), torch.nan, dtype=x.dtype, device=DEVICE)
    return memory.as_strided(x.shape, x.stride(), margin).copy_(x)


def assert_accurate(actual, expected):
    """Check the accuracy contract, against a wider reference."""
    actual, expected = actual.detach().cpu(), expected.detach().to(actual.dtype)
    if actual.dtype == torch.bfloat16:  # which NumPy lacks
        torch.testing.assert_close(actual, expected, rtol=2**-7, atol=1e-5)
    else:
        assert compare(actual.numpy(), expected.numpy()).problem is None


def agree(ours, theirs, x, *, is_exact=False):
    """Compare two functions of x, and their gradients. Return our result."""
    wide = x.detach().to(torch.promote_types(x.dtype, torch.float32)).requires_grad_()
    leaf = guarded(x).requires_grad_()
    y, expected = ours(leaf), theirs(wide)
    assert (y.dtype, y.device) == (leaf.dtype, leaf.device)
    assert_accurate(y, expected)
    assert not is_exact or torch.equal(y.cpu(), expected.to(x.dtype))
    dy = torch.randn_like(y, device="cpu")
    (dx,), (expected_dx,) = (
        torch.autograd.grad(y, leaf, guarded(dy)),
        torch.autograd.grad(expected, wide, dy.to(wide.dtype)),
    )
    assert_accurate(dx, expected_dx)
    return y.detach().cpu()
