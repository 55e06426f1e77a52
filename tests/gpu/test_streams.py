"""Repeatability, streams and CUDA graphs. All but the first test need a GPU."""

import contextlib

import pytest
import torch
import torch.nn.functional as F

import convolt.torch as C
from convolt import gpu
from convolt.torch.gpu import launch as gpu_launch
from tests.support.devices import DEVICE, agree, both_formats, image, needs_gpu


def network(x, module=gpu):
    y = module.channel_shuffle(module.interpolate(x, scale_factor=2.5, mode="bilinear"), 2)
    return module.unfold(y, 3, padding=1)


def gradient(x):
    leaf = x.detach().requires_grad_()
    y = network(leaf)
    return torch.autograd.grad(y, leaf, y.detach())[0]


@pytest.mark.parametrize("is_capturing", [False, True])
def test_tables_are_protected_on_the_inputs_device(monkeypatch, is_capturing):
    x, events = image(1, 2, 3, 3).to(DEVICE), []

    @contextlib.contextmanager
    def on_device(device):
        events.append(device)
        yield

    monkeypatch.setattr(gpu_launch, "_captured", set())
    monkeypatch.setattr(gpu_launch, "_run", lambda plan, x: events.append("run"))
    monkeypatch.setattr(torch.cuda, "device", on_device)
    monkeypatch.setattr(torch.cuda, "current_stream", lambda: "stream")
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: is_capturing)
    monkeypatch.setattr(torch.Tensor, "is_cuda", True)
    monkeypatch.setattr(torch.Tensor, "record_stream", lambda _, stream: events.append(stream))
    C.interpolate(x, 5, mode="bilinear")
    assert events == [x.device, *["stream"] * 4, "run"]
    assert len(gpu_launch._captured) == is_capturing


@needs_gpu
@both_formats
@pytest.mark.parametrize("module", [gpu, C], ids=["gpu", "torch"])
def test_a_full_gpu_agrees_with_pytorch(module, is_last):
    x = image(4, 24, 45, 50, is_last=is_last)
    agree(lambda x: network(x, module), lambda x: network(x, F), x)


@needs_gpu
@both_formats
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str)
def test_gradients_are_identical_over_100_runs(dtype, is_last):
    x = image(4, 24, 45, 50, is_last=is_last, dtype=dtype).cuda()
    first = gradient(x)
    assert all(torch.equal(gradient(x), first) for _ in range(100))


@needs_gpu
def test_a_warm_call_does_not_synchronise():
    x = image(2, 4, 9, 9).cuda()
    expected = gradient(x)
    torch.cuda.set_sync_debug_mode("error")
    try:
        result = gradient(x)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert torch.equal(result, expected)


@needs_gpu
def test_work_follows_the_current_stream():
    source = image(2, 4, 9, 9).cuda()
    expected, x = gradient(source), torch.zeros_like(source)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(10**8)  # a kernel on another stream would find x still zero
        result = gradient(x.copy_(source))
    torch.cuda.synchronize()
    assert torch.equal(result, expected)


@needs_gpu
def test_a_cuda_graph_outlives_the_cache_of_plans():
    x, other = image(2, 2, 4, 9, 9).cuda()
    expected, graph = network(other), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        y = network(x)
    gpu_launch._plan.cache_clear()
    litter = [torch.zeros(128, device="cuda") for _ in range(1000)]  # takes any freed table's place
    x.copy_(other)
    graph.replay()
    assert torch.equal(y, expected)
    del litter


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_a_device_that_is_not_the_current_one():
    x = image(2, 4, 9, 9)
    assert torch.equal(gradient(x.to("cuda:1")).cpu(), gradient(x.to("cuda:0")).cpu())
