"""convolt.torch under PyTorch's compilers, tracers and transforms."""

import io

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch._subclasses import FakeTensorMode
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils._python_dispatch import TorchDispatchMode

import convolt.torch as C
from convolt.compat import mxnet, paddle
from convolt.torch import operators
from tests.support.networks import everything, leaves


def test_gradcheck_to_second_order():
    assert torch.autograd.gradcheck(everything, leaves(torch.float64))
    assert torch.autograd.gradgradcheck(everything, leaves(torch.float64), fast_mode=True)


@pytest.mark.parametrize("dynamic", [False, True])
def test_compile_traces_one_graph(dynamic):
    torch.compiler.reset()
    compiled = torch.compile(everything, fullgraph=True, dynamic=dynamic, backend="aot_eager")
    for side in (6, 10):
        inputs = leaves(side=side)
        results = [
            (y, *torch.autograd.grad(y.square().sum(), inputs))
            for y in (compiled(*inputs), everything(*inputs, F))
        ]
        torch.testing.assert_close(*results, rtol=1e-4, atol=1e-2)


@pytest.mark.parametrize("memory_format", [torch.contiguous_format, torch.channels_last])
def test_opcheck(memory_format):
    def tensor(*shape):
        x = torch.randn(shape)
        return (
            x.contiguous(memory_format=memory_format) if len(shape) == 4 else x
        ).requires_grad_()

    window, x, w, dy = (
        ([1, 1], [1, 1, 0, 0], [1, 1]),
        tensor(2, 4, 5, 5),
        tensor(6, 4, 3, 3),
        tensor(2, 6, 5, 3),
    )
    for operator, arguments in (
        (operators.interpolate, (x, [7, 3], [0.0, 0.0], "linear", "half_pixel", False, False)),
        (operators.unfold, (x, [3, 3], *window)),
        (operators.fold, (tensor(2, 36, 15), [5, 5], [3, 3], *window)),
        (operators.im2col_fractal, (tensor(2, 2, 5, 5, 4), [3, 3], *window)),
        (operators.col2im_fractal, (tensor(2, 1, 18, 16, 4), [5, 5], [3, 3], *window)),
        (operators.channel_shuffle, (x, 2)),
        (operators.conv, (x, w, tensor(6), *window, 1)),
        (operators.conv_grad_input, (dy, w, [2, 4, 5, 5], *window, 1)),
        (operators.conv_grad_weights, (dy, x, [6, 4, 3, 3], *window, 1)),
    ):
        assert set(torch.library.opcheck(operator.registered, arguments).values()) == {"SUCCESS"}


def whole(module):
    def function(x, w):
        y = everything(x, w, module)
        return module.conv2d(y.sin(), w, w[:, 0, 0, 0], stride=2, groups=2)

    return function


def detached(side=4):
    return [x.detach() for x in leaves(torch.float64, side)]


def forward_mode(f, x, w, duals=(0, 1)):
    with forward_ad.dual_level():
        pair = [forward_ad.make_dual(t, t.cos()) if i in duals else t for i, t in enumerate((x, w))]
        return forward_ad.unpack_dual(f(*pair)).tangent


def loss(f):
    return lambda x, w: f(x, w).square().sum()


def gradients(f, x, w):
    inputs = [t.detach().requires_grad_() for t in (x, w)]
    return torch.autograd.grad(loss(f)(*inputs), inputs)


def exported(f, x, w):
    class Module(torch.nn.Module):
        def forward(self, x, w):
            return f(x, w)

    free = {2: torch.export.Dim.DYNAMIC}
    program = torch.export.export(Module(), (x, w), dynamic_shapes=(free, None))
    return program.module()(torch.cat([x, -x], 2), w)


def reloaded(traced):
    file = io.BytesIO()
    torch.jit.save(traced, file)
    return torch.jit.load(io.BytesIO(file.getvalue()))


class Marked(torch.Tensor):
    pass


func = torch.func
USES = {
    "make_fx": lambda f, x, w: make_fx(f)(x, w)(x + 1, -w),
    "pre_dispatch": lambda f, x, w: make_fx(f, pre_dispatch=True)(x, w)(x + 1, -w),
    "symbolic": lambda f, x, w: make_fx(f, tracing_mode="symbolic")(x, w)(x.repeat(1, 1, 2, 1), w),
    "make_fx_backward": lambda f, x, w: make_fx(lambda *a: gradients(f, *a))(x, w)(x + 1, -w),
    "jit": lambda f, x, w: reloaded(torch.jit.trace(f, (x, w)))(x.repeat(2, 1, 2, 3), -w),
    "jit_backward": lambda f, x, w: gradients(torch.jit.trace(f, (x, w)), x.repeat(1, 1, 2, 1), w),
    "export": exported,
    "forward_mode": forward_mode,
    "tangent_of_x": lambda f, x, w: forward_mode(f, x, w, [0]),
    "tangent_of_w": lambda f, x, w: forward_mode(f, x.requires_grad_(), w, [1]),
    "jvp": lambda f, x, w: func.jvp(f, (x, w), (x.cos(), w.cos())),
    "compiled_jvp": lambda f, x, w: torch.compile(
        lambda *a: func.jvp(f, a, (x.cos(), w.cos())), backend="aot_eager"
    )(x, w),
    "compiled_vmap": lambda f, x, w: torch.compile(
        func.vmap(f, (0, None)), backend="aot_eager", fullgraph=True
    )(torch.stack([x, -x]), w),
    "compiled_grad": lambda f, x, w: torch.compile(func.grad(loss(f)), backend="aot_eager")(x, w),
    "grad": lambda f, x, w: func.grad(loss(f), (0, 1))(x, w),
    "vmap": lambda f, x, w: func.vmap(f, (2, None))(torch.stack([x, -x], 2), w),
    "vmap_weights": lambda f, x, w: func.vmap(f, (None, 0))(x, torch.stack([w, w + 1])),
    "per_sample": lambda f, x, w: func.vmap(func.grad(loss(f), (0, 1)), (0, None))(
        torch.stack([x, -x]), w
    ),
    "hessian": lambda f, x, w: func.hessian(lambda a: loss(f)(x * a[0], w * a[1]))(x.flatten()[:2]),
    "forward_over_forward": lambda f, x, w: func.jacfwd(
        func.jacfwd(lambda a: loss(f)(x * a[0], w * a[1]))
    )(x.flatten()[:2]),
    "reverse_over_forward": lambda f, x, w: gradients(lambda *a: forward_mode(f, *a), x, w),
    "batched_gradients": lambda f, x, w: torch.autograd.functional.jacobian(
        f, (x, w), vectorize=True
    ),
    "subclass": lambda f, x, w: f(x.as_subclass(Marked), w),
    "negated": lambda f, x, w: f(torch.complex(x, x).conj().imag, w),
}


@pytest.mark.parametrize("use", USES)
def test_tracers_and_transforms(use):
    torch.compiler.reset()
    x, w = detached(6)
    whole(C)(x, w)  # which leaves shortcuts that must not be taken
    ours, theirs = (USES[use](whole(module), x.clone(), w.clone()) for module in (C, F))
    assert type(ours) is type(theirs)
    torch.testing.assert_close(ours, theirs)


@pytest.mark.parametrize(
    "call",
    [
        lambda x: C.interpolate(x, scale_factor=2.0),
        lambda x: C.interpolate(x, (x.shape[2] * 2, x.shape[3] - 1), mode="bicubic"),
        lambda x: C.channel_shuffle(x, x.shape[1] // 2),
        lambda x: C.unfold(x, x.shape[2:]),
        lambda x: C.conv1d(x[0], x[0, :1, :, :3].repeat(2, 1, 1), padding="same"),
        lambda x: C.conv3d(x, x[None, :, :2, 2:, 2:], padding="same"),
        lambda x: C.col2im_fractal(
            C.im2col_fractal(x[None], 3, stride=2, padding="same"),
            x.shape[1:3],
            3,
            stride=2,
            padding="same",
        ),
        lambda x: paddle.interpolate(x, scale_factor=1.5, mode="bilinear"),
        lambda x: paddle.conv2d(x, x[:, :, :3, :3], stride=2, padding="SAME"),
        lambda x: mxnet.BilinearResize2D(x, like=x[:, :, 1:], mode="like"),
    ],
)
def test_a_jit_trace_keeps_sizes_free(call):
    traced, x = torch.jit.trace(call, torch.randn(1, 4, 6, 8)), torch.randn(1, 6, 7, 5)
    assert torch.equal(traced(x), call(x))


def test_a_recorded_graph_refuses_tangents():
    x, w = detached()
    with pytest.raises(NotImplementedError, match="forward-mode"):
        forward_mode(make_fx(whole(C))(x, w), x, w)


def test_a_dispatch_mode_sees_the_operator():
    class Watching(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            seen.append(function.name())
            return function(*args, **kwargs or {})

    seen, x = [], detached()[0]
    C.channel_shuffle(x, 2)
    with Watching():
        C.channel_shuffle(x, 2)
    assert seen == ["convolt::channel_shuffle"]


@pytest.mark.parametrize("hollow", [lambda x: x.to("meta"), FakeTensorMode().from_tensor])
def test_tensors_without_data_get_shapes_and_errors(hollow):
    real = detached()
    x, w = map(hollow, real)
    assert whole(C)(x, w).shape == whole(F)(*real).shape
    for call, words in (
        (lambda: C.conv2d(x, w), "channels"),
        (lambda: C.unfold(x, 4), "spans 4 pixels"),
        (lambda: C.fold(x[0], 9, 2), "64 windows"),
        (lambda: C.channel_shuffle(x, 3), "groups must divide"),
        (lambda: C.conv2d(real[0], real[1].to("meta"), groups=2), "share a device"),
    ):
        with pytest.raises(ValueError, match=words):
            call()


@pytest.mark.parametrize("lower", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("given", [torch.float32, torch.float64, torch.bfloat16])
@pytest.mark.parametrize("is_compiled", [False, True])
def test_autocast_gives_pytorchs_types_and_values(lower, given, is_compiled):
    def layers(module, x, w, bias):
        y = module.conv2d(x, w, bias, padding=1)
        return y, module.interpolate(x, scale_factor=2), module.unfold(x, 2)

    def run(module, function):
        torch.manual_seed(0)
        kept = torch.float64 if given == torch.float64 else torch.float32
        x = torch.randn(1, 3, 6, 6).to(given).requires_grad_()
        w, bias = (torch.randn(s, dtype=kept, requires_grad=True) for s in ((4, 3, 3, 3), 4))
        with torch.autocast("cpu", lower):
            results = function(module, x, w, bias)
        return *results, *torch.autograd.grad(results[0].sum(), (x, w, bias))

    torch.compiler.reset()
    ours = torch.compile(layers, backend="eager", fullgraph=True) if is_compiled else layers
    torch.testing.assert_close(run(C, ours), run(F, layers), rtol=2e-2, atol=2e-2)


def test_repeated_calls_follow_their_options_and_modes():
    x, w = torch.randn(1, 4, 6, 6).bfloat16(), torch.randn(4, 4, 1, 1).bfloat16()
    leaf, size = torch.randn(1, 4, 6, 6, requires_grad=True), np.array([3, 4])

    def calls(module):
        for lower in (torch.bfloat16, torch.float16):
            with torch.autocast("cpu", lower):
                yield module.conv2d(x, w)
        yield module.conv2d(x, w), module.conv2d(x, w, w[:, 0, 0, 0]), module.conv2d(x, w, None)
        yield module.conv2d(x, w, stride=2), module.conv2d(x, w, padding=2)
        yield module.conv2d(w, w), module.conv2d(w, w.clone()), module.conv2d(w, -w)
        yield module.unfold(leaf[0], 2), module.unfold(leaf, 2), module.unfold(leaf, 2, 2)
        for shape in (x.shape[2:], w.shape[1:3], size, size[::-1]):
            yield module.interpolate(leaf, shape if module is C else list(map(int, shape)))
        for mode in (torch.no_grad, torch.enable_grad, torch.inference_mode):
            with mode():
                y = module.interpolate(leaf, 5)
            yield y, y.requires_grad, y.is_inference()

    for _ in range(3):
        torch.testing.assert_close(list(calls(C)), list(calls(F)), rtol=0.02, atol=0.05)
    C.interpolate(leaf, (2, 1))
    with pytest.raises((TypeError, ValueError), match="size"):
        C.interpolate(leaf, (2.0, 1))


def test_a_repeated_call_is_not_checked_again(monkeypatch):
    x = torch.randn(1, 4, 6, 6, requires_grad=True)
    C.interpolate(x, size=x.shape[1:3]).sum().backward()
    monkeypatch.setattr(operators, "interpolate", None)
    monkeypatch.setattr(torch.Tensor, "numpy", None)
    other = torch.randn_like(x).requires_grad_()
    assert torch.equal(C.interpolate(other, size=x.shape[1:3]), F.interpolate(other, (4, 6)))


def test_a_gradient_of_zeros_without_memory():
    """PyTorch gives such a gradient for `sgn`."""
    x, w = torch.randn(1, 2, 6, 6, requires_grad=True), torch.randn(3, 2, 3, 3, requires_grad=True)
    for _ in range(2):
        for gradient in torch.autograd.grad(C.conv2d(x, w).sgn().sum(), (x, w)):
            assert not gradient.any()


def test_repeated_calls_follow_their_tensors():
    """The second call with the same shapes and strides takes a shortcut."""
    x, w = torch.randn(2, 1, 32, 12, 12), torch.randn(2, 32, 32, 3, 3)
    bad = x[1].clone()
    bad[0, 0, 5, 5] = torch.nan  # which makes a fast form give up
    negated = torch.complex(x[0], x[1]).conj().imag
    for image, weights in (
        (x[0], w[0]),
        (x[1], w[1]),
        (bad, w[1]),
        (x[1].mT, w[0]),
        (negated, w[0]),
        (negated, w[1]),
        (torch._neg_view(negated), w[1]),
        (x[1].double(), w[1].double()),
    ):
        expected = F.conv2d(image.double(), weights.double()).to(image.dtype)
        torch.testing.assert_close(
            C.conv2d(image, weights), expected, rtol=0, atol=1e-3, equal_nan=True
        )
