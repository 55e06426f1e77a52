"""Race `convolt.torch` against PyTorch on a seeded draw of shapes, and print Markdown tables.

Each shape runs in both memory formats, forward and with backward. Every result is checked first.
The two take turns, and each is judged by its best round. Cases near or below the floor are timed
again at the end, for longer. That settles which side they are on, but does not enter the means.
"""

from __future__ import annotations

import argparse
import functools
import itertools
import math
import random
import statistics
from collections.abc import Callable, Iterator
from typing import NamedTuple

import tables
import torch
import torch.nn.functional as F

import convolt.torch as C
from convolt.bench import timing

SIDES = (7, 10, 14, 16, 20, 28, 30, 33, 40, 56, 64, 65, 80, 112, 128)
PHOTO_SIDES = (32, 64, 96, 128, 160, 224, 256, 320, 384, 512)
WIDTHS = (16, 24, 32, 40, 48, 64, 80, 96, 112, 128, 160, 192, 256, 320, 384, 512, 672, 960, 1024)
MOST_ELEMENTS = 4_000_000
MOST_PRODUCTS = 1_000_000_000
FLOOR = 0.95
CLOSE_CALL = 1.15
ROUNDS, ROUNDS_AGAIN = 3, 9
SETTINGS = {
    "NCHW": (torch.contiguous_format, False),
    "NCHW with backward": (torch.contiguous_format, True),
    "NHWC": (torch.channels_last, False),
    "NHWC with backward": (torch.channels_last, True),
}


class Case(NamedTuple):
    kind: str
    shapes: list[tuple[int, ...]]
    """Of the image, and of any weights and bias."""
    options: dict

    def __str__(self) -> str:
        shapes = ["x".join(map(str, shape)) for shape in self.shapes[:2]]
        bias = ["bias"] * (len(self.shapes) == 3)
        return " ".join([*shapes, *bias, *(f"{k}={v}" for k, v in self.options.items())])

    def tensors(self, layout: torch.memory_format) -> list[torch.Tensor]:
        tensors = map(torch.randn, self.shapes)
        return [x.contiguous(memory_format=layout) if x.dim() == 4 else x for x in tensors]


class Result(NamedTuple):
    settled: float
    first: float
    case: Case
    setting: str


def image(rng: random.Random, channels: int) -> tuple[int, ...]:
    height = rng.choice(PHOTO_SIDES if channels <= 4 else SIDES)
    return rng.choice((1, 1, 2, 4, 8, 16)), channels, height, rng.choice((1, 1, 1, 4 / 3)) * height


def whole(shape: tuple[float, ...]) -> tuple[int, ...]:
    return tuple(map(round, shape))


def convolution(rng: random.Random, kind: str) -> Case:
    inputs = rng.choice(WIDTHS)
    outputs = rng.choice([n for n in WIDTHS if inputs / 6 <= n <= inputs * 6])
    kernel, stride, dilation, groups = 3, rng.choice((1, 1, 1, 2)), 1, 1
    if kind == "pointwise":
        kernel, stride = 1, rng.choice((1,) * 7 + (2,))
    elif kind == "first layer":
        inputs, outputs = rng.choice((1, 3, 3, 3)), rng.choice((16, 32, 64, 96))
        kernel, stride = rng.choice(((3, 1), (3, 2), (3, 2), (7, 2), (4, 4), (16, 16)))
    elif kind == "depthwise":
        outputs, groups, kernel = inputs, inputs, rng.choice((3, 3, 3, 5, 5, 7))
    elif kind == "grouped":
        inputs = outputs = rng.choice([n for n in WIDTHS if n % 32 == 0 and n >= 64])
        groups = inputs // rng.choice((4, 8, 16, 32))
    if kernel == 3 and stride == 1 and kind in ("dense", "depthwise"):
        dilation = rng.choice((1, 1, 1, 1, 2, 6))
    padding = dilation * (kernel - 1) // 2 if kernel % 2 else 0
    options = {"stride": stride, "padding": padding, "dilation": dilation, "groups": groups}
    usual = {"stride": 1, "padding": 0, "dilation": 1, "groups": 1}
    shapes = [whole(image(rng, inputs)), (outputs, inputs // groups, kernel, kernel)]
    shapes += [(outputs,)] * (rng.random() < 0.3)
    return Case(kind, shapes, {k: v for k, v in options.items() if v != usual[k]})


def resize(rng: random.Random, kind: str) -> Case:
    shape = whole(image(rng, rng.choice((1, 3, 3, 19, 21, *WIDTHS[:13]))))
    options: dict = {"mode": kind.removeprefix("antialiased ")}
    if kind.startswith("antialiased"):
        ratio = rng.uniform(0.25, 0.9)
        options["antialias"] = True
    else:
        ratio = rng.choice((2, 2, 2, 4, 0.5, rng.uniform(0.4, 3), rng.uniform(0.4, 3)))
    if ratio in (2, 4, 0.5):
        options["scale_factor"] = ratio
    else:
        options["size"] = tuple(max(2, round(side * ratio)) for side in shape[2:])
    if kind == "bilinear" and rng.random() < 0.3:
        options["align_corners"] = True
    return Case(kind, [shape], options)


def unfold(rng: random.Random, kind: str) -> Case:
    if kind == "patches":
        shape, kernel = whole(image(rng, 3)), rng.choice((4, 8, 16))
        return Case(kind, [shape], {"kernel_size": kernel, "stride": kernel})
    kernel, dilation = rng.choice((3, 3, 3, 5, 7)), rng.choice((1, 1, 1, 2))
    options = {"kernel_size": kernel, "padding": dilation * (kernel // 2), "dilation": dilation}
    options["stride"] = 2 if kind == "strided windows" else 1
    return Case(kind, [whole(image(rng, rng.choice((3, *WIDTHS[:13]))))], options)


# What draws a case, and how often each kind comes.
OPERATORS: dict[str, tuple[Callable[[random.Random, str], Case], dict[str, int]]] = {
    "conv2d": (
        convolution,
        {"dense": 7, "pointwise": 6, "depthwise": 4, "first layer": 2, "grouped": 1},
    ),
    "interpolate": (resize, {"bilinear": 5, "nearest": 3, "bicubic": 1, "antialiased bilinear": 1}),
    "unfold": (unfold, {"windows": 5, "strided windows": 3, "patches": 2}),
}


def draw(function: str, seed: int) -> Iterator[Case]:
    """Yield cases without end. One that is too large is drawn again, as the same kind."""
    rng, (make, kinds) = random.Random(seed), OPERATORS[function]
    while True:
        (kind,) = rng.choices(list(kinds), list(kinds.values()))
        yield next(case for case in iter(lambda k=kind: make(rng, k), None) if fits(function, case))


def fits(function: str, case: Case) -> bool:
    hollow = [torch.empty(shape, device="meta") for shape in case.shapes]
    result = getattr(F, function)(*hollow, **case.options).numel()
    depth = math.prod(case.shapes[1][1:]) if function == "conv2d" else 1
    return max(result, hollow[0].numel()) <= MOST_ELEMENTS and result * depth <= MOST_PRODUCTS


def speed_up(function: str, case: Case, setting: str, rounds: int, seconds: float) -> float:
    layout, backward = SETTINGS[setting]
    tensors, options = case.tensors(layout), case.options
    return race(function, tensors, options, backward=backward, rounds=rounds, seconds=seconds)


def race(
    function: str,
    tensors: list[torch.Tensor],
    options: dict,
    *,
    backward: bool,
    seconds: float,
    rounds: int = ROUNDS,
) -> float:
    """Return the speed-up over PyTorch on some tensors."""
    leaves = [x.detach().requires_grad_(backward) for x in tensors]
    dy = torch.randn_like(getattr(F, function)(*tensors, **options)) if backward else None

    def step(module: object, _: int = 0) -> list[torch.Tensor]:
        y = getattr(module, function)(*leaves, **options)
        return [y, *torch.autograd.grad(y, leaves, dy)] if backward else [y]

    for ours, theirs in zip(step(C), step(F), strict=True):
        assert ours.shape == theirs.shape
        assert (ours - theirs).abs().max() <= 2e-4 * theirs.abs().max(), (function, options)
    runners = {"torch": functools.partial(step, F), "convolt": functools.partial(step, C)}
    times = timing.race(runners, rounds=rounds, seconds=seconds)
    return times["torch"].least_ms / times["convolt"].least_ms


def survey(function: str, seed: int, count: int, seconds: float, slowest: int) -> None:
    cases = itertools.islice(draw(function, seed), count)
    results = [
        Result(ratio := speed_up(function, case, setting, ROUNDS, seconds), ratio, case, setting)
        for case, setting in itertools.product(cases, SETTINGS)
    ]
    for number, (_, first, case, setting) in enumerate(results):
        if first < CLOSE_CALL:
            settled = speed_up(function, case, setting, ROUNDS_AGAIN, seconds)
            results[number] = Result(settled, first, case, setting)
    threads = tables.on_threads(torch.get_num_threads())
    caption = (
        f"Mean speed-up of `{function}` over PyTorch, {count} shapes of seed {seed}, {threads}"
    )
    tables.start(caption, "kind", *SETTINGS, f"at {FLOOR}x or better", "lowest")
    for kind in (*OPERATORS[function][1], "all"):
        if own := [result for result in results if kind in (result.case.kind, "all")]:
            means = [mean([result for result in own if result.setting == s]) for s in SETTINGS]
            share = statistics.mean(result.settled >= FLOOR for result in own)
            tables.row(kind, *means, f"{share:.1%}", f"{min(r.settled for r in own):.2f}x")
    print(f"\nGeometric mean {mean(results)}.")
    if slowest:
        tables.start(f"The slowest cases of `{function}`", "case", "setting", "speed-up")
        for ratio, _, case, setting in sorted(results, key=lambda r: r.settled)[:slowest]:
            tables.row(str(case), setting, f"{ratio:.2f}x")


def mean(results: list[Result]) -> str:
    return f"{statistics.geometric_mean(result.first for result in results):.2f}x"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("operators", nargs="*", default=list(OPERATORS), help=", ".join(OPERATORS))
    parser.add_argument("--seed", type=int, default=2)
    parser.add_argument("--count", type=int, default=200, help="shapes per operator")
    parser.add_argument("--seconds", type=float, default=0.002, help="the least time of a round")
    parser.add_argument("--slowest", type=int, default=5, help="how many cases to list")
    parser.add_argument("--threads", type=int, default=2)
    arguments = parser.parse_args()
    torch.set_num_threads(arguments.threads)
    for name in arguments.operators:
        survey(name, arguments.seed, arguments.count, arguments.seconds, arguments.slowest)
