"""Calls recorded from MXNet 1.9.1 and Paddle 3.3.1, on random inputs."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch

from convolt.compat import mxnet, paddle

RECORDINGS = {
    module: np.load(Path(__file__).with_name("recorded") / f"{name}.npz")
    for name, module in (("mxnet", mxnet), ("paddle", paddle))
}
CALLS = [
    (module, number, call)
    for module, data in RECORDINGS.items()
    for number, call in enumerate(json.loads(str(data["calls"])))
]


@pytest.mark.parametrize(
    ("module", "number", "call"),
    CALLS,
    ids=[f"{call['function']}-{number}" for _, number, call in CALLS],
)
def test_recorded_call(module, number, call):
    data, function = RECORDINGS[module], getattr(module, call["function"])
    arrays = [data[f"{number}.x{index}"] for index in range(call["inputs"])]
    close = {"rtol": 1e-4, "atol": 1e-4, "strict": True}
    np.testing.assert_allclose(function(*arrays, **call["options"]), data[f"{number}.y"], **close)
    tensors = [torch.tensor(array, requires_grad=True) for array in arrays]
    result = function(*tensors, **call["options"])
    np.testing.assert_allclose(result.detach(), data[f"{number}.y"], **close)
    result.backward(torch.tensor(data[f"{number}.dy"]))
    for index, tensor in enumerate(tensors):
        np.testing.assert_allclose(tensor.grad, data[f"{number}.dx{index}"], **close)


def test_mxnet_sizes():
    x = np.arange(20, dtype=np.float32).reshape(1, 1, 2, 10)
    assert mxnet.BilinearResize2D(x, height=5, width=3, scale_width=0.7).shape == (1, 1, 5, 7)
    assert mxnet.BilinearResize2D(x, height=1, width=40_000)[0, 0, 0, [0, -1]] == pytest.approx(
        [0, 9], abs=1e-5
    )
    assert mxnet.BilinearResize2D(x, align_corners=False).item() == 0
