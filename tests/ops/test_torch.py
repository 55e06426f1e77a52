"""convolt.torch against torch.nn.functional, forward and backward."""

import io
import random

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch._subclasses import FakeTensorMode
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils._python_dispatch import TorchDispatchMode

import convolt.torch as C
from convolt.compat import mxnet, paddle
from convolt.torch import operators


def numbers(draw, count, low, high):
    return tuple(draw(st.lists(st.integers(low, high), min_size=count, max_size=count)))


def draw_image(draw, channels, sizes):
    torch.manual_seed(0)
    x = torch.randn(
        draw(st.integers(1, 2)),
        channels,
        *sizes,
        dtype=draw(st.sampled_from([torch.float32, torch.float64])),
    )
    return x.movedim(1, -1).contiguous().movedim(-1, 1) if draw(st.booleans()) else x


def agree(name, tensors, *arguments, **options):
    """Compare results. Gradients must be the exact adjoint, and match PyTorch's."""
    results = []
    for module in (F, C):
        leaves = [x.detach().requires_grad_() for x in tensors]
        y = getattr(module, name)(*leaves, *arguments, **options)
        dy = torch.randn(y.shape, dtype=y.dtype, generator=torch.Generator().manual_seed(1))
        results.append((y, *torch.autograd.grad(y, leaves, dy)))
    tolerance = 1e-4 if tensors[0].dtype == torch.float32 else 1e-10
    for theirs, ours in zip(*results, strict=True):
        torch.testing.assert_close(
            ours, theirs, rtol=0, atol=tolerance * max(1, theirs.abs().max().item())
        )
    return results[1][0]


@settings(max_examples=max(200, settings.default.max_examples))
@given(st.data())
def test_interpolate(data):
    draw, rank = data.draw, data.draw(st.integers(1, 3))
    smooth = {1: ["linear"], 2: ["bilinear", "bicubic"], 3: ["trilinear"]}[rank]
    options = {"mode": draw(st.sampled_from(["nearest", "nearest-exact", "area", *smooth * 2]))}
    if options["mode"] in smooth:
        options |= {
            "align_corners": draw(st.booleans()),
            "antialias": rank == 2 and draw(st.booleans()),
        }
    x = draw_image(draw, draw(st.sampled_from([1, 3, 20])), numbers(draw, rank, 4, 30 // rank + 10))
    if draw(st.booleans()):
        options["size"] = numbers(draw, rank, 2, 40 // rank + 10)
    else:
        options["scale_factor"] = tuple(
            draw(st.sampled_from([0.5, 0.6, 1.0, 1.3, 2.0, 2.7])) for _ in range(rank)
        )
        options["recompute_scale_factor"] = draw(st.booleans())
    y = agree("interpolate", [x], **options)
    assert y.is_contiguous() if x.is_contiguous() else y.movedim(1, -1).is_contiguous()


def test_nearest_repeats_pytorchs_rounding():
    x = torch.arange(26.0)[None, None]
    assert torch.equal(C.interpolate(x, 22), F.interpolate(x, 22))
    assert not torch.equal(C.interpolate(x, 22)[0, 0], (torch.arange(22) * 26 // 22).float())


def draw_window(draw, rank):
    kernel, dilation = numbers(draw, rank, 1, 3), numbers(draw, rank, 1, 2)
    sizes = [d * (k - 1) + draw(st.integers(1, 9)) for k, d in zip(kernel, dilation, strict=True)]
    return (
        kernel,
        sizes,
        {
            "dilation": dilation,
            "stride": numbers(draw, rank, 1, 3),
            "padding": numbers(draw, rank, 0, 3),
        },
    )


@given(st.data())
def test_unfold_and_fold(data):
    kernel, sizes, options = draw_window(data.draw, 2)
    columns = agree(
        "unfold",
        [draw_image(data.draw, data.draw(st.sampled_from([1, 5])), sizes)],
        kernel,
        **options,
    )
    agree("fold", [columns], sizes, kernel, **options)


@settings(max_examples=max(80, settings.default.max_examples))
@given(st.data())
def test_conv(data):
    draw, rank = data.draw, data.draw(st.integers(1, 3))
    kernel, sizes, options = draw_window(draw, rank)
    if draw(st.integers(0, 4)) == 4:
        options |= {"stride": 1, "padding": draw(st.sampled_from(["same", "valid"]))}
    groups, inputs, outputs = (
        draw(st.sampled_from(counts)) for counts in ([1, 1, 3], [1, 4, 20], [1, 4, 20])
    )
    x = draw_image(draw, groups * inputs, sizes)
    weights = [
        torch.randn(groups * outputs, inputs, *kernel, dtype=x.dtype),
        torch.randn(groups * outputs, dtype=x.dtype),
    ]
    agree(f"conv{rank}d", [x, *weights[: draw(st.integers(1, 2))]], groups=groups, **options)


@pytest.mark.parametrize("memory_format", [torch.contiguous_format, torch.channels_last])
@pytest.mark.parametrize(
    ("kernel", "stride", "groups"),
    [(3, 1, 1), (1, 1, 1), (3, 2, 1), (5, 2, 48), (3, 1, 48), (2, 3, 1)],
)
def test_large_images_go_band_by_band(memory_format, kernel, stride, groups):
    x = torch.randn(2, 48, 101, 90).contiguous(memory_format=memory_format)
    y = agree(
        "conv2d",
        [x, torch.randn(48, 48 // groups, kernel, kernel), torch.randn(48)],
        stride,
        kernel // 2,
        1,
        groups,
    )
    assert y.is_contiguous(memory_format=memory_format)
    agree("unfold", [x], kernel, 1, kernel // 2, stride)


@given(st.data())
def test_channel_shuffle(data):
    groups, members = numbers(data.draw, 2, 1, 9)
    agree("channel_shuffle", [draw_image(data.draw, groups * members, (3, 5))], groups)


def everything(x, w, module=C):
    y = module.conv2d(
        module.interpolate(x, scale_factor=1.5, mode="bilinear"), w, padding=1, groups=2
    )
    y = module.channel_shuffle(y, 2)
    return module.fold(module.unfold(y, 2, padding=1), y.shape[2:], 2, padding=1)


def leaves(dtype=torch.float32, side=4):
    return [
        torch.randn(shape, dtype=dtype, requires_grad=True)
        for shape in ((1, 4, side, 3), (4, 2, 3, 3))
    ]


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


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_narrow_floats(dtype):
    x, w = (tensor.detach().to(dtype) for tensor in leaves())
    result = everything(x, w)
    assert result.dtype == dtype
    torch.testing.assert_close(
        result.float(), everything(x.float(), w.float(), F), rtol=0.03, atol=0.2
    )


def test_without_a_batch_and_with_an_empty_one():
    agree("conv2d", [torch.randn(3, 6, 6), torch.randn(4, 3, 3, 3)])
    x, w = torch.zeros(0, 4, 4, 3, requires_grad=True), leaves()[1]
    everything(x, w).sum().backward()
    assert torch.equal(w.grad, torch.zeros_like(w))


@pytest.mark.parametrize(
    ("mode", "antialias", "sizes"),
    [
        *[
            (m, False, s)
            for m in ("nearest", "nearest-exact")
            for s in ([5], [5, 5], [5, 130], [5] * 3)
        ],
        ("linear", False, [5]),
        ("trilinear", False, [5] * 3),
        *[(m, antialias, [5, 5]) for m in ("bilinear", "bicubic") for antialias in (False, True)],
    ],
)
def test_scales_that_keep_or_double_a_size(mode, antialias, sizes):
    """PyTorch's own gradient is not always that of its result here, so ours must be the adjoint."""
    last = torch.randn(1, *sizes, 8, dtype=torch.float64).movedim(-1, 1)
    for x in (last, last.contiguous(), last[:, :4], last[:, :3].clone()):
        for scale in (1.19, 2.19):
            options = {"scale_factor": scale, "mode": mode, "antialias": antialias}
            y = C.interpolate(leaf := x.detach().requires_grad_(), **options)
            torch.testing.assert_close(y, F.interpolate(x, **options))
            dy, direction = torch.randn_like(y), torch.randn_like(x)
            (dx,) = torch.autograd.grad(y, leaf, dy)
            direction = torch.empty_strided(x.shape, x.stride(), dtype=x.dtype).copy_(direction)
            expected = (F.interpolate(direction, **options) * dy).sum()
            torch.testing.assert_close((dx * direction).sum(), expected)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("mode", ["nearest", "nearest-exact"])
def test_nearest_breaks_ties_as_each_of_pytorchs_kernels_does(mode, dtype):
    dice = random.Random(0)
    for _ in range(300):
        sizes = [*[2] * dice.randint(0, 2), dice.choice([2, 4, 6, 26, 71, 90])]
        x = torch.randn(1, *sizes, dice.choice([1, 4]), dtype=dtype).movedim(-1, 1)
        by_size = {"size": [*sizes[:-1], dice.randint(1, 200)]}
        options = dice.choice([by_size, {"scale_factor": dice.randint(6, 30) / 10}])
        results = [f.interpolate(x, mode=mode, **options) for f in (C, F)]
        assert torch.equal(*results), (x.shape, options)


@pytest.mark.parametrize(
    "form", [torch.tensor, np.array, lambda s: tuple(torch.tensor(s)), lambda s: list(np.array(s))]
)
def test_sizes_as_tensors_and_arrays(form):
    x, w = leaves(side=6)
    for call in (
        lambda f, n: f.interpolate(x, n([5, 6]), mode="bilinear"),
        lambda f, n: f.interpolate(x, scale_factor=n([1.5, 2.0])),
        lambda f, n: f.conv2d(x, w, None, n([2, 1]), n([1, 2]), groups=n([2])[0]),
        lambda f, n: f.fold(f.unfold(x, n([2, 2])), n([6, 3]), n([2, 2])),
        lambda f, n: f.channel_shuffle(x, n([2])[0]),
    ):
        torch.testing.assert_close(call(C, form), call(F, list), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("antialias", [False, True])
@pytest.mark.parametrize("size", [(31, 13), (9, 50)])
def test_bicubic_bytes_are_clipped_after_each_axis(size, antialias):
    x = 255 * (torch.rand(1, 3, 20, 20, generator=torch.Generator().manual_seed(0)) > 0.5).byte()
    ours, theirs = (f.interpolate(x, size, mode="bicubic", antialias=antialias) for f in (C, F))
    assert (ours.int() - theirs).abs().max() <= 2


def test_a_size_that_is_changed_in_place():
    x, size = leaves()[0], torch.tensor(5)
    assert [C.interpolate(x, size.add_(1)).shape[-1] for _ in range(2)] == [6, 7]


def test_a_float_is_no_size_even_after_the_same_whole_number():
    x, w = leaves()
    for call in (
        lambda n: C.interpolate(x, n),
        lambda n: C.unfold(x, 2, stride=n),
        lambda n: C.conv2d(x, w, groups=n),
        lambda n: C.channel_shuffle(x, n),
    ):
        call(2)
        with pytest.raises(TypeError, match="whole numbers"):
            call(2.0)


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
