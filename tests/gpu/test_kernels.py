"""convolt.gpu against PyTorch, forward and backward."""

import functools
import math

import pytest
import torch
import torch.nn.functional as F

from convolt import gpu
from convolt.kernels.triton import Launch
from convolt.torch.gpu import launch as gpu_launch
from tests.support.devices import DEVICE, agree, both_formats, image

NARROW_AND_WIDE = pytest.mark.parametrize(
    "dtype", [torch.float16, torch.bfloat16, torch.float64], ids=str
)


@pytest.fixture(autouse=True)
def _guarded_results(monkeypatch, full_tiles):
    """Make each launch write between margins, into memory where a missed store shows."""
    launch, margin, filler = Launch.__call__, 4096, 255

    def checked(self, x, out):
        assert (out.numel(), out.dtype) == (self.size, self.dtype)
        memory = torch.full((out.nbytes + 2 * margin,), filler, dtype=torch.uint8, device=DEVICE)
        inside = memory[margin:-margin].view(out.dtype)
        launch(self, x, inside)
        assert (memory[:margin] == filler).all()
        assert (memory[-margin:] == filler).all()
        out.as_strided([out.numel()], [1]).copy_(inside)

    monkeypatch.setattr(Launch, "__call__", checked)


def same(name, x, *arguments, is_exact=False, **options):
    def call(module, tensor):
        return getattr(module, name)(tensor, *arguments, **options)

    return agree(functools.partial(call, gpu), functools.partial(call, F), x, is_exact=is_exact)


RESIZES = [
    ((2, 3, 7, 9), {"size": (15, 20), "mode": "bilinear"}),
    ((1, 19, 5, 5), {"size": 17, "mode": "bilinear", "align_corners": True}),
    ((1, 8, 23, 31), {"size": (5, 7), "mode": "bilinear"}),
    ((2, 4, 6, 30), {"size": (13, 11), "mode": "bilinear"}),
    ((1, 64, 5, 9), {"scale_factor": 2, "mode": "bilinear"}),
    ((1, 3, 5, 258), {"size": (9, 258), "mode": "bilinear"}),
    ((2, 2, 9, 6), {"size": (9, 14), "mode": "bilinear"}),
    ((3, 5, 1, 1), {"size": 33, "mode": "bilinear", "align_corners": True}),
    ((3, 5, 6, 7), {"size": 1, "mode": "bilinear"}),
    ((2, 3, 6, 7), {"size": (6, 7), "mode": "bilinear"}),
    ((1, 4, 8, 9), {"scale_factor": (1.3, 2.7), "mode": "bicubic"}),
    ((1, 3, 12, 9), {"size": (7, 11), "mode": "bicubic", "align_corners": True}),
    ((1, 4, 40, 33), {"size": (9, 5), "mode": "bilinear", "antialias": True}),
    ((1, 3, 45, 8), {"size": (7, 13), "mode": "bicubic", "antialias": True}),
    ((2, 4, 5, 6), {"scale_factor": 2, "mode": "nearest"}),
    ((1, 3, 26, 26), {"size": (22, 7), "mode": "nearest"}),
    ((1, 3, 9, 10), {"scale_factor": (0.6, 2.7), "mode": "nearest-exact"}),
    ((1, 3, 17, 10), {"size": (5, 4), "mode": "area"}),
    ((2, 6, 37), {"size": 300, "mode": "linear"}),
    ((1, 4, 3, 4, 5), {"size": (7, 6, 4), "mode": "trilinear"}),
    ((1, 2, 3, 4, 5), {"size": (7, 4, 9), "mode": "nearest"}),
]


@both_formats
@pytest.mark.parametrize(("shape", "options"), RESIZES, ids=str)
def test_interpolate(shape, options, is_last):
    x = image(*shape, is_last=is_last)
    y = same("interpolate", x, is_exact="nearest" in options["mode"], **options)
    assert y.is_contiguous() if x.is_contiguous() else y.movedim(1, -1).is_contiguous()


@both_formats
@NARROW_AND_WIDE
@pytest.mark.parametrize(
    "options",
    [{"size": (30, 9), "mode": "bilinear"}, {"size": 3, "mode": "bicubic", "antialias": True}],
    ids=str,
)
def test_interpolate_types(options, dtype, is_last):
    same("interpolate", image(1, 8, 10, 16, is_last=is_last, dtype=dtype), **options)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_sums_are_float32(dtype):
    """A float16 sum of ones stops growing at 2048, and a bfloat16 one at 256."""
    x = torch.zeros(1, 1, 1, 1, dtype=dtype, device=DEVICE, requires_grad=True)
    gpu.interpolate(x, (16, 256), mode="bilinear").sum().backward()
    assert x.grad.item() == pytest.approx(4096, rel=2**-7)
    columns = torch.ones(1, 9, 9, dtype=dtype, device=DEVICE)
    columns[:, 0], columns[:, 8] = 4096, -4096
    assert gpu.fold(columns, 3, 3, padding=1)[0, 0, 1, 1].item() == 7


@pytest.mark.parametrize("mode", ["nearest", "bilinear", "bicubic"])
def test_infinity_stays_local(mode):
    x = image(1, 1, 12, 12)
    x[0, 0, 6, 6] = math.inf
    reach = F.interpolate(x.isinf().double(), 17, mode=mode) != 0
    assert torch.equal(~gpu.interpolate(x.to(DEVICE), 17, mode=mode).isfinite().cpu(), reach)


def test_pixels_that_nothing_reads_get_no_gradient():
    x = image(1, 2, 20, 20).to(DEVICE).requires_grad_()
    y = gpu.interpolate(x, 4, mode="bilinear", align_corners=True)
    y.backward(torch.full_like(y, math.inf))
    assert x.grad.isinf().sum() == 2 * 6 * 6
    assert (x.grad == 0).sum() == 2 * (20 * 20 - 6 * 6)


WINDOWS = [
    ((2, 5, 13, 11), {"kernel_size": 3, "padding": 1}),
    ((1, 48, 6, 6), {"kernel_size": (1, 2), "padding": (0, 1)}),
    ((2, 3, 12, 15), {"kernel_size": (2, 3), "stride": (3, 2), "padding": (3, 1)}),
    ((1, 2, 14, 15), {"kernel_size": 3, "stride": 2, "dilation": (2, 3), "padding": 2}),
    ((1, 3, 16, 19), {"kernel_size": 8, "stride": 8}),
    ((3, 1, 1, 1), {"kernel_size": 1}),
]


@both_formats
@pytest.mark.parametrize(("shape", "options"), WINDOWS, ids=str)
def test_unfold(shape, options, is_last):
    assert same("unfold", image(*shape, is_last=is_last), is_exact=True, **options).is_contiguous()


@pytest.mark.parametrize(("shape", "options"), WINDOWS, ids=str)
def test_fold(shape, options):
    same("fold", image(*F.unfold(image(*shape), **options).shape), shape[2:], **options)


@both_formats
@NARROW_AND_WIDE
def test_unfold_and_shuffle_types(dtype, is_last):
    x = image(1, 16, 4, 6, is_last=is_last, dtype=dtype)
    same("unfold", x, 3, padding=1, is_exact=True)
    same("channel_shuffle", x, 2, is_exact=True)


def fractal_by_unfold(x, kernel, padding, **options):
    batch, groups, height, width, lanes = x.shape
    planes = x.movedim(-1, 2).reshape(batch, groups * lanes, height, width)
    columns = F.unfold(F.pad(planes, (*padding[2:], *padding[:2])), kernel, **options)
    columns = F.pad(columns, (0, -columns.shape[-1] % 16))
    blocks = columns.reshape(batch, groups, lanes, math.prod(kernel), -1, 16)
    return blocks.permute(0, 4, 1, 3, 5, 2).flatten(2, 3)


@pytest.mark.parametrize(
    ("shape", "dtype", "options"),
    [
        ((2, 3, 7, 6, 16), torch.float16, {"kernel": (3, 3), "padding": (1, 1, 1, 1)}),
        ((1, 2, 5, 5, 16), torch.float32, {"kernel": (2, 2), "padding": (0, 0, 0, 0)}),
        ((1, 1, 9, 8, 3), torch.bfloat16, {"kernel": (3, 2), "padding": (0, 2, 1, 0), "stride": 2}),
        (
            (2, 1, 6, 9, 1),
            torch.float32,
            {"kernel": (2, 3), "padding": (1, 0, 0, 1), "dilation": 2},
        ),
    ],
    ids=str,
)
def test_fractal(shape, dtype, options):
    ours, theirs = (
        functools.partial(f, **options) for f in (gpu.im2col_fractal, fractal_by_unfold)
    )
    x = image(*shape, dtype=dtype)
    columns = agree(ours, theirs, x, is_exact=True)

    def adjoint(dy):
        zeros = torch.zeros(shape, requires_grad=True)
        return torch.autograd.grad(theirs(zeros), zeros, dy, create_graph=True)[0]

    back = functools.partial(gpu.col2im_fractal, size=shape[2:4], **options)
    agree(back, adjoint, torch.randn_like(columns))


@both_formats
@pytest.mark.parametrize(
    ("shape", "groups"),
    [((3, 116, 4, 4), 2), ((2, 6, 5, 3), 3), ((1, 130, 3), 10), ((2, 4, 2, 3, 2), 4)],
    ids=str,
)
def test_channel_shuffle(shape, groups, is_last):
    y = same("channel_shuffle", image(*shape, is_last=is_last), groups, is_exact=True)
    assert y.movedim(1, -1).is_contiguous() if is_last else y.is_contiguous()


@pytest.mark.parametrize("dtype", [torch.bool, torch.uint8, torch.int64], ids=str)
def test_whole_numbers_move_unchanged(dtype):
    x = torch.randint(2 if dtype == torch.bool else 200, (1, 4, 4, 4))
    for name, argument in [("channel_shuffle", 2), ("unfold", 2), ("interpolate", 7)]:
        if name != "interpolate" or dtype == torch.uint8:
            y = getattr(gpu, name)(x.to(DEVICE, dtype), argument)
            assert torch.equal(y.cpu(), getattr(F, name)(x.float(), argument).to(dtype))


def everything(x):
    """Use each kernel, forward and backward."""
    leaf = x.to(DEVICE).requires_grad_()
    y = gpu.channel_shuffle(gpu.interpolate(leaf, (8, 15), mode="bilinear"), 2)
    y = gpu.col2im_fractal(gpu.im2col_fractal(y[..., None], 2), (8, 15), 2)[..., 0]
    y = gpu.unfold(y.contiguous(memory_format=torch.channels_last), 2, padding=1)
    return y, torch.autograd.grad(y, leaf, y.detach())[0]


@pytest.mark.parametrize(
    ("setting", "value"), [("_BUSY_THREADS", 2**40), ("_MOST_NARROW", 0), ("_MOST_BLOCKS", 2)]
)
def test_bits_depend_on_neither_tile_nor_index_type_nor_grid(monkeypatch, setting, value):
    x = image(5, 2, 3, 4)
    expected = everything(x)
    monkeypatch.setattr(f"convolt.kernels.triton.tiles.{setting}", value)
    gpu_launch._plan.cache_clear()
    assert all(map(torch.equal, everything(x), expected))
