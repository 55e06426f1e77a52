"""Race the operator library against PyTorch and OpenCV, and print Markdown tables."""

from __future__ import annotations

import argparse
import functools
import itertools
import resource
import statistics
from collections.abc import Callable

import cv2
import numpy as np
import tables
import torch
from shapes import race as race_torch

import convolt
from convolt.bench import timing

race = functools.partial(timing.race, rounds=3, seconds=0.04)

# Input shape, weight shape or None, and options.
CASES = {
    "interpolate": [
        ((1, 3, 32, 32), None, {"scale_factor": 2, "mode": "bilinear"}),
        ((2, 19, 129, 129), None, {"size": 513, "mode": "bilinear", "align_corners": True}),
        ((4, 128, 32, 32), None, {"scale_factor": 2, "mode": "bilinear"}),
        ((4, 64, 57, 75), None, {"size": (40, 101), "mode": "bilinear"}),
        ((4, 64, 40, 40), None, {"scale_factor": 2, "mode": "nearest"}),
        ((1, 3, 720, 1280), None, {"size": (360, 640), "mode": "bilinear"}),
        ((1, 3, 720, 1280), None, {"size": 224, "mode": "bilinear", "antialias": True}),
        ((2, 3, 200, 300), None, {"size": (333, 517), "mode": "bicubic"}),
    ],
    "unfold": [
        ((1, 8, 16, 16), None, {"kernel_size": 3}),
        ((1, 64, 56, 56), None, {"kernel_size": 3, "padding": 1}),
        ((4, 32, 64, 64), None, {"kernel_size": 3, "stride": 2, "padding": 1}),
        ((2, 16, 50, 70), None, {"kernel_size": 5, "dilation": 2}),
        ((4, 3, 224, 224), None, {"kernel_size": 16, "stride": 16}),
    ],
    "conv2d": [
        ((1, 16, 16, 16), (16, 16, 3, 3), {"padding": 1}),
        ((4, 3, 128, 128), (32, 3, 3, 3), {"padding": 1, "stride": 2}),
        ((4, 64, 56, 56), (64, 64, 3, 3), {"padding": 1}),
        ((1, 32, 200, 150), (32, 32, 3, 3), {"padding": 1}),
        ((4, 256, 14, 14), (256, 256, 3, 3), {"padding": 1}),
        ((4, 64, 56, 56), (128, 64, 3, 3), {"padding": 1, "stride": 2}),
        ((2, 160, 30, 30), (320, 160, 1, 1), {}),
        ((2, 960, 33, 33), (960, 1, 3, 3), {"padding": 6, "dilation": 6, "groups": 960}),
        ((4, 256, 28, 28), (128, 256, 1, 1), {}),
        ((4, 96, 56, 56), (96, 1, 3, 3), {"padding": 1, "groups": 96}),
        ((2, 128, 33, 33), (128, 128, 3, 3), {"padding": 2, "dilation": 2}),
    ],
}


def start_table(caption: str, *columns: str) -> None:
    tables.start(f"{caption}, {tables.on_threads(torch.get_num_threads())}", *columns)


def against_torch(function: str) -> None:
    columns = ("NCHW", "NCHW with backward", "NHWC", "NHWC with backward")
    start_table(f"Speed-up of `{function}` over PyTorch", "case", *columns)
    ratios = []
    for shape, weights, options in CASES[function]:
        row = []
        for layout, backward in itertools.product(
            (torch.contiguous_format, torch.channels_last), (False, True)
        ):
            tensors = [
                torch.randn(s).contiguous(memory_format=layout) for s in (shape, weights) if s
            ]
            row.append(race_torch(function, tensors, options, backward=backward, seconds=0.04))
        ratios += row
        name = " ".join(
            ["x".join(map(str, s)) for s in (shape, weights) if s]
            + [f"{k}={v}" for k, v in options.items()]
        )
        tables.row(name, *(f"{ratio:.2f}x" for ratio in row))
    print(f"\nGeometric mean {statistics.geometric_mean(ratios):.2f}x, lowest {min(ratios):.2f}x.")


def against_opencv() -> None:
    start_table("Speed-up of an RGB `resize` over OpenCV", "case", "float32", "uint8")
    for before, after, mode in (
        ((480, 640), (1080, 1440), "linear"),
        ((1080, 1920), (540, 960), "linear"),
        ((1080, 1920), (224, 224), "linear"),
        ((375, 500), (600, 800), "cubic"),
    ):
        cells = []
        for dtype in (np.float32, np.uint8):
            photo = np.random.default_rng(0).integers(0, 256, (*before, 3)).astype(dtype)
            runners = {
                "opencv": functools.partial(
                    cv2.resize,
                    photo,
                    after[::-1],
                    interpolation=getattr(cv2, f"INTER_{mode.upper()}"),
                ),
                "convolt": functools.partial(
                    convolt.resize,
                    photo,
                    after,
                    mode=mode,
                    channels_last=True,
                    threads=cv2.getNumThreads(),
                ),
            }
            np.testing.assert_allclose(
                runners["convolt"]().astype(float), runners["opencv"](), atol=1.01
            )
            times = race({name: lambda _, run=run: run() for name, run in runners.items()})
            cells.append(f"{times['opencv'].ms / times['convolt'].ms:.2f}x")
        tables.row("{}x{} to {}x{}, {}".format(*before, *after, mode), *cells)


def shuffle_against_a_copy() -> None:
    start_table("`channel_shuffle` of 8x116x28x28", "layout", "share of a copy's speed")
    threads, x = torch.get_num_threads(), np.ones((8, 116, 28, 28), np.float32)
    for name, is_last in (("NCHW", False), ("NHWC", True)):
        image = np.moveaxis(x, 1, -1).copy() if is_last else x
        shuffle = functools.partial(
            convolt.channel_shuffle, image, 2, channels_last=is_last, threads=threads
        )
        times = race(
            {
                "copy": lambda _, image=image: torch.from_numpy(image).clone(),
                "shuffle": lambda _, run=shuffle: run(),
            }
        )
        tables.row(name, f"{times['copy'].ms / times['shuffle'].ms:.0%}")


def tiny_calls() -> None:
    tiny, weights = np.ones((1, 4, 4, 4), np.float32), np.ones((4, 4, 3, 3), np.float32)
    calls = {
        "resize": lambda _: convolt.resize(tiny, (8, 8)),
        "conv": lambda _: convolt.conv(tiny, weights),
        "im2col": lambda _: convolt.im2col(tiny, 3),
        "channel_shuffle": lambda _: convolt.channel_shuffle(tiny, 2),
    }
    tables.start("A call on a 1x4x4x4 array, which is all overhead", "operator", "time, µs")
    for name, time in race(calls).items():
        tables.row(f"`{name}`", f"{1e3 * time.ms:.1f}")


def large_result() -> None:
    threads = torch.get_num_threads()
    large = np.ones((4, 19, 129, 129), np.float32)
    resize = functools.partial(convolt.resize, large, (513, 513), threads=threads)
    out = resize()
    calls = {"newly allocated": lambda _: resize(), "given as `out`": lambda _: resize(out=out)}
    faults = {name: page_faults(call) for name, call in calls.items()}
    start_table("A `resize` with a result of 80 MB", "result", "time, ms", "page faults")
    for name, time in race(calls).items():
        tables.row(name, f"{time.ms:.1f}", faults[name])


def page_faults(call: Callable[[int], object]) -> int:
    before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
    call(0)
    return resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before


def overheads() -> None:
    shuffle_against_a_copy()
    tiny_calls()
    large_result()


if __name__ == "__main__":
    parts = {name: functools.partial(against_torch, name) for name in CASES}
    parts |= {"opencv": against_opencv, "overheads": overheads}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=list(parts), help=", ".join(parts))
    parser.add_argument("--threads", type=int, default=2)
    arguments = parser.parse_args()
    torch.set_num_threads(arguments.threads)
    cv2.setNumThreads(arguments.threads)
    for part in arguments.parts:
        parts[part]()
