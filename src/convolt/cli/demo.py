"""`convolt demo`."""

from __future__ import annotations

import time

from convolt.cli.feeds import random_feeds
from convolt.cli.inspect import shapes
from convolt.cli.options import Precision, Threads, open_session
from convolt.cli.profile import median_steps
from convolt.cli.terminal import say, show_table
from convolt.cli.verify import check
from convolt.graph.program import Program, ints

_SIDE, _CLASSES, _RUNS = 96, 4, 51


def demo(threads: Threads = None, precision: Precision = None) -> None:
    """Build a small segmentation network, compile it, check it and time it. Needs no files."""
    say(
        f"A small segmentation network for {_SIDE}x{_SIDE} images. Its weights are "
        "seeded random numbers, not trained."
    )
    model = _network()
    start = time.perf_counter()
    session = open_session(model, threads, precision)
    say(f"Compiled for {session.target} in {time.perf_counter() - start:.2f} s.")
    feeds = random_feeds(session, None)
    check(session, model, [feeds], use_onnxruntime=False)

    steps = median_steps(session, feeds, _RUNS)
    times = [step.seconds for step in steps]
    rows = [
        (
            step.algorithm,
            " + ".join(step.operators),
            shapes([step.shape]),
            f"{1e6 * step.seconds:.1f}",
            f"{step.flops / step.seconds / 1e9:.0f}",
        )
        for step in steps
    ]
    show_table(("step", "operators", "output", ">microseconds", ">GFLOP/s"), rows)
    say(f"{len(rows)} steps in {1e3 * sum(times):.2f} ms on {session.threads} thread(s).")


def _network() -> bytes:
    """Return an encoder, a shuffle unit, and a decoder with a skip connection."""
    net = Program()

    def conv(x: str, inputs: int, outputs: int, side: int, stride: int = 1, group: int = 1) -> str:
        weights = net.weight(outputs, inputs // group, side, side), net.random(outputs) / 10
        return net.op("Conv", x, *weights, pads=[side // 2] * 4, strides=[stride] * 2, group=group)

    def relu(x: str) -> str:
        return net.op("Relu", x)

    def shuffle(x: str, channels: int, side: int) -> str:
        groups = net.op("Reshape", x, ints(1, 2, channels // 2, side, side))
        return net.op(
            "Reshape",
            net.op("Transpose", groups, perm=[0, 2, 1, 3, 4]),
            ints(1, channels, side, side),
        )

    def doubled(x: str) -> str:
        # Not Resize, over which the reference of an older onnx takes minutes.
        return net.op("DepthToSpace", x, blocksize=2)

    skip = relu(conv(net.input(1, 3, _SIDE, _SIDE), 3, 16, 3, stride=2))
    deep = relu(conv(skip, 16, 32, 3, stride=2))
    branch = relu(conv(conv(deep, 32, 32, 3, group=32), 32, 32, 1))
    mixed = shuffle(net.op("Concat", deep, branch, axis=1), 64, _SIDE // 4)
    joined = net.op("Concat", skip, doubled(relu(conv(mixed, 64, 4 * 16, 1))), axis=1)
    scores = doubled(conv(relu(conv(joined, 32, 32, 3)), 32, 4 * _CLASSES, 1))
    return bytes(net.model(scores).SerializeToString())
