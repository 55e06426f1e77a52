"""convolt.torch against torch.nn.functional, forward and backward."""

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st

import convolt.torch as C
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
