"""Tensors beyond 2^31 elements. Only their ends are filled and checked.

The interpreter runs only the last programs, so nearly all of the memory is never touched.
"""

import pytest
import torch
import torch.nn.functional as F

from convolt import gpu
from convolt.kernels.triton import Launch
from tests.support.devices import DEVICE, assert_accurate

pytestmark = [
    pytest.mark.xdist_group("huge"),  # one at a time
    pytest.mark.skipif(
        DEVICE == "cuda" and torch.cuda.get_device_properties(0).total_memory < 20 * 2**30,
        reason="needs 20 GB of GPU memory",
    ),
]

PLANES = 2**22 + 64  # of 512 elements or more
ROWS = 2**16 + 64  # of 2^15 elements
CASES = {
    "resize of many planes": (
        (PLANES, 1, 16, 32),
        "interpolate",
        {"size": (18, 32), "mode": "bilinear"},
    ),
    "resize of one plane": (
        (1, 1, ROWS, 2**15),
        "interpolate",
        {"scale_factor": (1.125, 1), "mode": "bilinear"},
    ),
    "shuffle": ((PLANES, 4, 8, 16), "channel_shuffle", {"groups": 2}),
    "unfold of many images": ((PLANES, 1, 16, 32), "unfold", {"kernel_size": 1, "padding": (0, 1)}),
    "unfold of one image": ((1, PLANES, 16, 32), "unfold", {"kernel_size": 1, "padding": (0, 1)}),
    "fold of many images": (
        (PLANES, 2, 256),
        "fold",
        {"output_size": (16, 32), "kernel_size": (1, 2), "stride": (1, 2)},
    ),
    "fold of one image": (
        (1, 2 * PLANES, 256),
        "fold",
        {"output_size": (16, 32), "kernel_size": (1, 2), "stride": (1, 2)},
    ),
}


@pytest.fixture(autouse=True)
def _only_the_last_programs(monkeypatch):
    if DEVICE == "cuda":
        yield
        torch.cuda.empty_cache()
        return
    from triton.runtime.interpreter import interpreter_builder as builder

    def launch(self, x, out):
        across, down, layers = self.grid
        # The last layer may end in as many spare line blocks as there are layers.
        part = (min(across, 5), min(down, layers + 1), 1)

        def place(*indices):
            builder.grid_dim = self.grid
            builder.grid_idx = tuple(
                i + n - m for i, n, m in zip(indices, self.grid, part, strict=True)
            )

        monkeypatch.setattr(builder, "set_grid_idx", place)
        self.kernel[part](x, out, **self.arguments)

    monkeypatch.setattr(Launch, "__call__", launch)
    yield


@pytest.mark.parametrize(("shape", "name", "options"), CASES.values(), ids=CASES)
def test_the_end_of_a_huge_tensor(shape, name, options):
    x = torch.empty(shape, dtype=torch.float16, device=DEVICE)
    axis = shape.index(max(shape))
    end = x.narrow(axis, shape[axis] - 8, 8).normal_()
    y = getattr(gpu, name)(x, **options)
    assert min(x.numel(), y.numel()) > 2**31
    expected = getattr(F, name)(end.cpu().float(), **options)
    assert_accurate(y.flatten()[-512:], expected.flatten()[-512:])
