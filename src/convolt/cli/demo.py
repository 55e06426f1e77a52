"""`convolt demo`."""

from __future__ import annotations

import statistics
import time

import numpy as np
import onnx_ir as ir

from convolt.cli.feeds import random_feeds
from convolt.cli.inspect import shapes
from convolt.cli.options import Threads, open_session
from convolt.cli.terminal import say, show_table
from convolt.cli.verify import check

_SIDE, _CLASSES, _RUNS = 96, 4, 51


def demo(threads: Threads = None) -> None:
    """Build a small segmentation network, compile it, check it and time it. Needs no files."""
    say(
        f"A small segmentation network for {_SIDE}x{_SIDE} images. Its weights are "
        "seeded random numbers, not trained."
    )
    model = _network()
    start = time.perf_counter()
    session = open_session(model, threads)
    say(f"Compiled for {session.target} in {time.perf_counter() - start:.2f} s.")
    feeds = random_feeds(session, None)
    check(session, model, [feeds], use_onnxruntime=False)

    runs = [session.trace(feeds).steps for _ in range(_RUNS)]
    times = [statistics.median(step.seconds for step in same) for same in zip(*runs, strict=True)]
    rows = [
        (
            step.algorithm,
            " + ".join(step.operators),
            shapes([step.shape]),
            f"{1e6 * seconds:.1f}",
            f"{step.flops / seconds / 1e9:.0f}",
        )
        for step, seconds in zip(runs[0], times, strict=True)
    ]
    show_table(("step", "operators", "output", ">microseconds", ">GFLOP/s"), rows)
    say(f"{len(rows)} steps in {1e3 * sum(times):.2f} ms on {session.threads} thread(s).")


def _network() -> bytes:
    """Return an encoder, a shuffle unit, and a decoder with a skip connection."""
    tape, rng = ir.tape.Tape(), np.random.default_rng(0)

    def fixed(array: np.ndarray) -> ir.Value:
        return tape.initializer(ir.tensor(array), name=f"constant{len(tape.initializers)}")

    def conv(
        x: ir.Value, inputs: int, outputs: int, side: int, stride: int = 1, group: int = 1
    ) -> ir.Value:
        filters = rng.standard_normal((outputs, inputs // group, side, side), np.float32)
        filters *= (2 / filters[0].size) ** 0.5
        bias = rng.standard_normal(outputs, np.float32) / 10
        options: dict[str, int | list[int]] = {
            "pads": [side // 2] * 4,
            "strides": [stride] * 2,
            "group": group,
        }
        return tape.op("Conv", [x, fixed(filters), fixed(bias)], options)

    def relu(x: ir.Value) -> ir.Value:
        return tape.op("Relu", [x])

    def shuffle(x: ir.Value, channels: int, side: int) -> ir.Value:
        groups = tape.op("Reshape", [x, fixed(np.array([1, 2, channels // 2, side, side]))])
        swapped = tape.op("Transpose", [groups], {"perm": [0, 2, 1, 3, 4]})
        return tape.op("Reshape", [swapped, fixed(np.array([1, channels, side, side]))])

    def doubled(x: ir.Value) -> ir.Value:
        return tape.op(
            "Resize", [x, None, fixed(np.array([1, 1, 2, 2], np.float32))], {"mode": "linear"}
        )

    image = ir.val("image", ir.DataType.FLOAT, [1, 3, _SIDE, _SIDE])
    skip = relu(conv(image, 3, 16, 3, stride=2))
    deep = relu(conv(skip, 16, 32, 3, stride=2))
    branch = relu(conv(conv(deep, 32, 32, 3, group=32), 32, 32, 1))
    mixed = shuffle(tape.op("Concat", [deep, branch], {"axis": 1}), 64, _SIDE // 4)
    joined = tape.op("Concat", [skip, doubled(relu(conv(mixed, 64, 16, 1)))], {"axis": 1})
    scores = doubled(conv(relu(conv(joined, 32, 32, 3)), 32, _CLASSES, 1))
    scores.name = "scores"
    graph = ir.Graph(
        [image],
        [scores],
        nodes=tape.nodes,
        initializers=tape.initializers,
        opset_imports={"": 19},
        name="demo",
    )
    return bytes(ir.to_proto(ir.Model(graph, ir_version=10)).SerializeToString())
