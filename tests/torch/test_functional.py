"""convolt.torch against torch.nn.functional, forward and backward."""

import random

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st

import convolt.torch as C
from tests.support.networks import everything, leaves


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
