"""Calls recorded from MXNet 1.9.1 and Paddle 3.3.1, on random inputs."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch

from convolt.compat import mxnet, paddle

_FOLDER = Path(__file__).parents[1] / "compat" / "recorded"


class Recorded:
    def __init__(self, module, data, number, call):
        self._data, self._number = data, number
        self._function, self._options = getattr(module, call["function"]), call["options"]
        self._arrays = [data[f"{number}.x{index}"] for index in range(call["inputs"])]

    def check_arrays(self):
        self._check(self._function(*self._arrays, **self._options), "y")

    def check_tensors(self, device):
        tensors = [torch.tensor(x, requires_grad=True, device=device) for x in self._arrays]
        result = self._function(*tensors, **self._options)
        self._check(result.numpy(force=True), "y")
        result.backward(torch.tensor(self._data[f"{self._number}.dy"], device=device))
        for index, tensor in enumerate(tensors):
            self._check(tensor.grad.numpy(force=True), f"dx{index}")

    def _check(self, actual, name):
        expected = self._data[f"{self._number}.{name}"]
        np.testing.assert_allclose(actual, expected, rtol=1e-4, atol=1e-4, strict=True)


def _calls():
    for name, module in (("mxnet", mxnet), ("paddle", paddle)):
        data = np.load(_FOLDER / f"{name}.npz")
        for number, call in enumerate(json.loads(str(data["calls"]))):
            recorded = Recorded(module, data, number, call)
            yield pytest.param(recorded, id=f"{call['function']}-{number}")


CALLS = list(_calls())
