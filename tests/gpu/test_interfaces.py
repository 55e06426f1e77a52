"""How tensors reach the Triton kernels: adapters, autograd, tracing and errors."""

import inspect
import pickle
import runpy
import subprocess
import sys

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch._subclasses import FakeTensorMode

import convolt.torch as C
from convolt import InputError, MissingError, ShapeError, gpu
from convolt.compat import paddle
from convolt.kernels.triton import Launch
from convolt.torch import cudnn, operators
from convolt.torch.gpu import plans as gpu_plans
from tests.support.devices import (
    DEVICE,
    agree,
    assert_accurate,
    both_formats,
    image,
    needs_gpu,
    needs_interpreter,
    on_triton,
)
from tests.support.recordings import CALLS


@pytest.fixture
def launches(monkeypatch):
    """The list of launches so far."""
    found, launch = [], Launch.__call__
    monkeypatch.setattr(Launch, "__call__", lambda *call: found.append(call[0]) or launch(*call))
    return found


@pytest.mark.parametrize("call", [c for c in CALLS if DEVICE == "cuda" or "conv" not in c.id])
def test_recorded_call(call, monkeypatch, full_tiles):
    monkeypatch.setattr("convolt.torch.bridge.team", None)  # which any CPU kernel would call
    with on_triton(), torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        call.check_tensors(DEVICE)


def network(x, module=gpu):
    y = module.channel_shuffle(module.interpolate(x, scale_factor=1.5, mode="bilinear"), 2)
    return module.fold(module.unfold(y, 2, padding=1), y.shape[2:], 2, padding=1)


@needs_interpreter
def test_gradients_use_the_kernels_of_their_operator(launches):
    x = image(1, 4, 4, 3).requires_grad_()
    network(x, C).sum().backward()
    assert not launches
    network(x.to(DEVICE)).sum().backward()
    assert len(launches) == 8


def test_a_warm_call_neither_plans_nor_copies_tables(monkeypatch):
    x = image(1, 4, 4, 3).to(DEVICE).requires_grad_()
    (expected,) = torch.autograd.grad(network(x).sum(), x)
    for planner in ("interpolate", "channel_shuffle", "unfold", "fold"):
        monkeypatch.delattr(gpu_plans, planner)
    assert torch.equal(torch.autograd.grad(network(x).sum(), x)[0], expected)


def test_plans_from_inference_mode_serve_training():
    x = image(1, 4, 4, 3)
    with torch.inference_mode():
        network(x.to(DEVICE))
    agree(network, lambda x: network(x, F), x)


def test_gradcheck_to_second_order():
    x = image(1, 4, 3, 2, dtype=torch.float64).to(DEVICE).requires_grad_()
    assert torch.autograd.gradcheck(network, x, fast_mode=True)
    assert torch.autograd.gradgradcheck(network, x, fast_mode=True)


@both_formats
@pytest.mark.parametrize(
    "view",
    [
        lambda x: x[:, :, 1::2, :5],
        lambda x: x[:, 1:5],
        lambda x: x.transpose(2, 3),
        lambda x: x[:1, :, :1].expand(2, 6, 3, 7),
        lambda x: x[1:],  # dense, but not aligned to 16 bytes
        lambda x: torch.complex(x, x).conj().imag,
    ],
    ids=["strided", "sliced", "transposed", "expanded", "offset", "negated"],
)
def test_views(view, is_last):
    x = image(2, 6, 5, 7, is_last=is_last)
    for name, argument in [("interpolate", 6), ("unfold", 2), ("channel_shuffle", 2)]:
        y = getattr(gpu, name)(view(x.to(DEVICE)), argument)
        assert torch.equal(y.cpu(), getattr(F, name)(view(x).clone(), argument))


def test_a_result_is_never_the_input():
    x = image(1, 2, 3, 3).to(DEVICE)
    assert gpu.interpolate(x, 3).data_ptr() != x.data_ptr()


def test_without_a_batch_and_with_an_empty_one():
    agree(lambda x: gpu.unfold(x, 2), lambda x: F.unfold(x, 2), image(3, 4, 4))
    x = torch.zeros(0, 4, 4, 2, device=DEVICE, requires_grad=True)
    y = network(x)
    y.sum().backward()
    assert (y.shape, x.grad.shape) == ((0, 4, 6, 3), x.shape)


@needs_interpreter
def test_fractal_columns_equal_those_of_the_cpu():
    x, options = image(2, 2, 6, 5, 4), {"stride": (2, 1), "padding": "same"}
    agree(
        lambda x: gpu.im2col_fractal(x, (3, 2), **options),
        lambda x: C.im2col_fractal(x, (3, 2), **options),
        x,
        is_exact=True,
    )


def test_compile_traces_one_graph(launches):
    torch.compiler.reset()
    module = gpu if DEVICE == "cuda" else C  # which the interpreter's switch would interrupt
    compiled = torch.compile(network, fullgraph=True, dynamic=True, backend="aot_eager")
    with on_triton():
        agree(lambda x: compiled(x, module), lambda x: network(x, F), image(2, 4, 6, 8))
    assert len(launches) == 8


@both_formats
def test_opcheck(is_last):
    x = image(2, 4, 3, 3, is_last=is_last).to(DEVICE).requires_grad_()
    for operator, options in (
        (operators.interpolate, ([5, 2], [0.0, 0.0], "linear", "half_pixel", False, False)),
        (operators.unfold, ([2, 2], [1, 1], [1, 1, 0, 0], [1, 1])),
        (operators.channel_shuffle, (2,)),
    ):
        with on_triton():
            results = torch.library.opcheck(operator.registered, (x, *options))
        assert set(results.values()) == {"SUCCESS"}


@pytest.mark.parametrize("name", gpu.__all__)
def test_every_function_has_a_cuda_kernel_and_a_signature(name):
    assert torch._C._dispatch_has_kernel_for_dispatch_key(f"convolt::{name}", "CUDA")
    ours = getattr(gpu, name)
    assert pickle.loads(pickle.dumps(ours)) is ours
    if inspect.isfunction(getattr(F, name, None)):
        signatures = [inspect.signature(f).parameters.values() for f in (ours, getattr(F, name))]
        assert [(p.name, p.default) for p in signatures[0]] == [
            (p.name, p.default) for p in signatures[1]
        ]


@pytest.mark.parametrize("padding", [(1, 2), (1, 1, 0, 0), (0, 1, 3, 2), (2, 0, 1, 1, 0, 1)])
def test_padding_for_cudnn(padding):
    rank = len(padding) // 2
    x, w, b = (image(*shape).double() for shape in ((2, 4, *[6] * rank), (6, 2, *[2] * rank), (6,)))
    y = cudnn.conv(x.to(DEVICE), w.to(DEVICE), b.to(DEVICE), [2] * rank, padding, [1] * rank, 2)
    padded = np.pad(x, [(0, 0), (0, 0), *np.reshape(padding, (rank, 2))])
    expected = getattr(F, f"conv{rank}d")(torch.from_numpy(padded), w, b, stride=2, groups=2)
    torch.testing.assert_close(y.cpu(), expected)


def test_convolution_of_cuda_tensors_goes_to_pytorch(monkeypatch):
    calls = []
    monkeypatch.setattr(cudnn, "conv", lambda x, w, *rest: calls.append(rest) or x)
    with FakeTensorMode():
        x, w = torch.empty(1, 3, 8, 8, device="cuda"), torch.empty(4, 3, 2, 3, device="cuda")
        C.conv2d(x, w, padding="same")
        paddle.conv2d(x, w, stride=2, padding="SAME")
    assert calls == [
        (None, [1, 1], [0, 1, 1, 1], [1, 1], 1),
        (None, (2, 2), [0, 0, 0, 1], (1, 1), 1),
    ]


@needs_gpu
def test_array_weights_follow_a_cuda_image():
    x, w = image(1, 3, 8, 8).double(), image(4, 3, 2, 3).double()
    y = paddle.conv2d(x.cuda(), w.numpy(), padding="SAME")
    assert_accurate(y, F.conv2d(F.pad(x, (1, 1, 0, 1)), w))


@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        (lambda x: gpu.interpolate(x, 3, mode="cubic"), ShapeError, "mode must be one of"),
        (lambda x: gpu.interpolate(x, 2.5), TypeError, "size must be whole numbers"),
        (lambda x: gpu.interpolate(x[:, :, :0], 3), ShapeError, "an axis of 0 pixels"),
        (lambda x: gpu.interpolate(x.byte(), 3, mode="bilinear"), TypeError, "got torch.uint8"),
        (lambda x: gpu.interpolate(x.cpu().numpy(), 3), TypeError, "got ndarray"),
        (lambda x: gpu.unfold(x, 6), ShapeError, "spans 6 pixels"),
        (lambda x: gpu.unfold(x, 2, stride=0), ShapeError, "strides must be at least 1"),
        (lambda x: gpu.unfold(x, 2, padding=-1), ShapeError, "must not be negative"),
        (lambda x: gpu.unfold(x.cfloat(), 2), TypeError, "got torch.complex64"),
        (lambda x: gpu.fold(x[0], 4, 2), ShapeError, "must hold 9 windows"),
        (lambda x: gpu.channel_shuffle(x, 3), ShapeError, "groups must divide"),
        (lambda x: gpu.channel_shuffle(x, 0), ShapeError, "groups must divide"),
        (lambda x: gpu.im2col_fractal(x, 2), ShapeError, r"must be \[N, C1, H, W, C0\]"),
        (lambda x: gpu.col2im_fractal(x, 4, 2), ShapeError, r"must be \[N, blocks"),
        (lambda x: gpu.col2im_fractal(x[None], 4, 2), ShapeError, r"must be \[N, 1, C1 \* 4"),
    ],
)
def test_bad_arguments(call, error, words):
    with pytest.raises(error, match=words):
        call(image(1, 4, 5, 5).to(DEVICE))


@pytest.mark.parametrize(
    ("has_gpu", "cuda", "error", "words"),
    [
        (False, None, MissingError, "was built without CUDA"),
        (False, "13.0", MissingError, "finds no CUDA GPU"),
        (True, "13.0", InputError, "input is on cpu; move it"),
    ],
)
def test_a_cpu_tensor_without_the_interpreter(monkeypatch, has_gpu, cuda, error, words):
    monkeypatch.setattr(gpu, "IS_INTERPRETED", False)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: has_gpu)
    monkeypatch.setattr(torch.version, "cuda", cuda)
    with pytest.raises(error, match=words):
        gpu.unfold(image(1, 1, 3, 3), 2)


def test_an_old_triton_is_named(monkeypatch):
    monkeypatch.setattr("triton.__version__", "3.2.0")
    with pytest.raises(MissingError, match=r"need Triton 3\.6 or later, found 3\.2\.0"):
        runpy.run_path(inspect.getfile(Launch))


WITHOUT_TRITON = """
import torch, convolt.torch
print("imported")
with convolt.torch.bridge.interpreting():
    convolt.torch.unfold(torch.ones(1, 1, 2, 2), 2)
"""


@pytest.mark.parametrize(
    ("package", "code"),
    [("torch", "import convolt.gpu"), ("triton", "import convolt.gpu"), ("triton", WITHOUT_TRITON)],
    ids=["torch", "triton", "triton on demand"],
)
def test_a_missing_package_is_named(package, code):
    script = f"import sys; sys.modules[{package!r}] = None\n{code}"
    run = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert f"{package} is not installed; it comes with: pip install 'convolt[gpu]'" in run.stderr
    assert ("imported" in run.stdout) == (code is WITHOUT_TRITON)
