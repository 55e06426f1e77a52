"""These tests run the Triton kernels on a GPU or, without one, in Triton's interpreter."""

import os

import pytest
import torch

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # Triton reads it on import


@pytest.fixture(autouse=True)
def _fresh_plans_and_numbers():
    from convolt.torch.gpu import launch as gpu_launch

    gpu_launch._plan.cache_clear()
    torch.manual_seed(0)


@pytest.fixture
def full_tiles(monkeypatch):
    """Give small tensors the tiles of large ones."""
    monkeypatch.setattr("convolt.kernels.triton.tiles._BUSY_THREADS", 1)
