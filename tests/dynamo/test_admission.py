"""Each admitted operator against eager PyTorch, and the arguments that keep one there."""

import functools
import math

import torch
import torch.nn.functional as F

from convolt.dynamo import admission, backend, partition

aten = torch.ops.aten


def masked(y):
    """Minus infinity at some places, and in all of one row."""
    rows = torch.arange(y.shape[2])[:, None]
    return torch.where((rows == 2) | (rows == rows.T + 1), -math.inf, 0.5)


def admitted(y, gain):
    rows, cube, positive = y[0, 0], y[:, None], y.abs() + 1
    attend = functools.partial(F.scaled_dot_product_attention, *[y.contiguous()] * 3)
    left, right = y.split([1, 3], 1)
    return {
        "products": (rows @ rows.T, torch.addmm(rows[:, 0], rows, rows.t(), beta=2, alpha=3)),
        "batched": y[0] @ y[1].transpose(1, 2),
        "transposed": F.conv_transpose2d(y, gain.expand(4, 2, 3, 4), None, 2, 1, 1),
        "attention": (attend(), attend(masked(y), scale=0.3), attend(is_causal=True)),
        "safe_softmax": aten._safe_softmax(y[..., :6] + masked(y), -1),
        "sums": (y.add(y[0], alpha=2), y.sub(gain[0], alpha=3), 2 - y, torch.rsub(y, 1, alpha=2)),
        "scalars": [f.Scalar(y, 3) for f in (aten.add, aten.sub, aten.mul, aten.div)],
        "factors": (y * y, y / positive, y**3, positive**-0.5, y.addcmul(y, y[0], value=2), -y),
        "curves": (y.exp(), y.erf(), positive.log(), positive.sqrt(), positive.rsqrt()),
        "bounds": (y.maximum(-y), y.minimum(-y), y.clamp(-1, 0.5), y.clamp_min(0), y.clamp_max(0)),
        "choices": (y.where(gain[0] > 0, -y), y.masked_fill(gain[1] > 0, 2), 1 / positive),
        "kinks": (y.relu(), F.leaky_relu(y, 0.2), F.prelu(y, gain), F.relu6(y * 9), F.hardswish(y)),
        "smooth": (F.elu(y, 2), F.selu(y), F.gelu(y), F.gelu(y, approximate="tanh"), F.silu(y)),
        "bounded": (F.mish(y), y.sigmoid(), y.tanh(), F.hardsigmoid(y), F.softplus(y, 2, 1)),
        "softmax": (y.softmax(1), y.log_softmax(-1)),
        "reductions": (y.mean((0, 2)), y.sum(-1, True), y.amax(1), y.norm(2, 1), y.norm(1, (2, 3))),
        "averages": (F.avg_pool2d(y, 3, 2, 1, True), F.avg_pool2d(y, 2, 3, 1, True, False)),
        "maxima": (F.max_pool2d(y, 3, 2, 1, ceil_mode=True), F.max_pool2d(y[0], 2, dilation=2)),
        "pools": (F.avg_pool3d(cube, 2), F.max_pool3d(cube, 2), F.adaptive_avg_pool2d(y, 1) + 1),
        "batch_norm": F.batch_norm(y, gain, gain.abs(), gain, gain, eps=0.1),
        "norms": (F.layer_norm(y, (6, 8)), F.group_norm(y, 2, gain, gain), F.group_norm(y, 4)),
        "views": (y.permute(3, 0, 2, 1).flatten(1) + 1, left.squeeze(1).expand(3, -1, -1, -1) + 1),
        "parts": (y[:, -3:, 1::2] + 1, y[..., -1] + 1, right.detach() + 1, aten.alias(y) + 1),
        "joins": (torch.cat(y.split(3, 1)[::-1], 1), torch.stack(y.unbind(-2), 1)),
        "shifts": (
            y.roll((-2, 9), (2, 3)),
            F.pixel_shuffle(y, 2),
            F.pad(y, (1, -2, 0, 3), value=2),
        ),
        "borders": [F.pad(y, (1, 2, 3, 0), mode) for mode in ("reflect", "replicate")],
        "doubled": [F.interpolate(y, None, 2, mode) for mode in ("nearest", "nearest-exact")],
        "resized": [
            F.interpolate(y, size, mode=mode, align_corners=aligns)
            for size, mode, aligns in (
                ((1, 13), "bilinear", False),
                ((11, 1), "bilinear", True),
                ((4, 19), "bicubic", False),
            )
        ],
        "scaled": [F.interpolate(y, None, 0.5, "bilinear", aligns) for aligns in (False, True)],
    }


def refused(y, gain):
    rows, dense = y[0, 0], y.contiguous()
    return {
        "it overrides the divisor": F.avg_pool2d(y, 2, divisor_override=3),
        "more than its first result is used": F.max_pool2d(y, 2, return_indices=True),
        "it ignores an operand": torch.addmm(rows[:, 0] * math.nan, rows, rows.T, beta=0),
        "it scales its input": aten.elu(y, 1, 1, 2),
        "the norm is neither L1 nor L2": y.norm(3, 1),
        "its scale is negative": F.scaled_dot_product_attention(dense, dense, dense, scale=-1.0),
        "its scale is not the ratio of its sizes": F.interpolate(y, None, 1.3, "bilinear"),
        "its scale is not known to be a power of two": F.interpolate(y, (7, 9)),
        "ONNX has no such mode": F.interpolate(y, (3, 3), mode="bilinear", antialias=True),
        "result is torch.float64": y + gain.double()[:1],
        "other is torch.int64": y * torch.arange(8),
        "the engine does not take this operator": y.cumsum(1),
    }


class AfterConvolution(torch.nn.Module):
    def __init__(self, rest):
        super().__init__()
        self.conv, self.rest = torch.nn.Conv2d(3, 4, 3), rest
        self.gain = torch.nn.Parameter(torch.tensor([0.5, -1.0, 2.0, 0.25]))

    def forward(self, x):
        return self.rest(self.conv(x), self.gain)


def leftovers_of(rest, layout=torch.contiguous_format):
    model = AfterConvolution(rest).to(memory_format=layout)
    x, leftovers = torch.randn(2, 3, 8, 10).contiguous(memory_format=layout), []
    compiled = torch.compile(model, backend=functools.partial(backend, report=leftovers.append))
    torch.testing.assert_close(compiled(x), model(x), rtol=1e-4, atol=1e-5)
    return leftovers


def test_every_admitted_operator_matches_pytorch(monkeypatch, sessions):
    seen, extract = set(), partition.extract

    def recording(module, run, *rest):
        seen.update(node.target for node in run)
        return extract(module, run, *rest)

    monkeypatch.setattr(partition, "extract", recording)
    assert leftovers_of(admitted, torch.channels_last) == []
    assert sessions == [1]
    assert admission.TENSOR_OPERATORS - seen == set()


def test_what_the_translation_would_get_wrong_stays_in_pytorch():
    reasons = {leftover.reason for leftover in leftovers_of(refused)}
    assert reasons >= set(refused(torch.ones(2, 4, 6, 8), torch.ones(4)))
