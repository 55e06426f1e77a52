"""Sweep the shapes of convolution against the faster of ONNX Runtime and OpenVINO.

A case adds up a few layers of one shape. As in a network, they share the cost of the call and of
each engine's changes of layout. A wrong result fails the run, and so does a case below the limit.
"""

from __future__ import annotations

import argparse
import functools
import statistics
import sys
from typing import NamedTuple

import numpy as np
import tables
from onnx import TensorProto, helper, numpy_helper

from convolt import InferenceSession
from convolt.bench.model_engines import PEERS, Feeds, Model, Runner
from convolt.bench.models import installed_engines, race_model


class Layer(NamedTuple):
    inputs: int
    outputs: int
    size: tuple[int, ...]
    kernel: tuple[int, ...]
    groups: int = 1
    stride: int = 1
    dilation: int = 1
    is_transposed: bool = False

    def __str__(self) -> str:
        size, kernel = ("x".join(map(str, sides)) for sides in (self.size, self.kernel))
        options = {"groups": self.groups, "stride": self.stride, "dilation": self.dilation}
        given = "".join(f", {name} {number}" for name, number in options.items() if number > 1)
        return f"{self.inputs} to {self.outputs} on {size}, kernel {kernel}{given}"

    def model(self, count: int) -> tuple[bytes, Feeds]:
        """Return the ReLU of the sum of some such layers, which share their input."""
        rng, rank = np.random.default_rng(0), len(self.size)
        first, second = (self.inputs, self.outputs)[:: 1 if self.is_transposed else -1]
        shapes = {"w": (first, second // self.groups, *self.kernel), "b": (self.outputs,)}
        spare = [self.dilation * (taps - 1) + 1 - self.stride for taps in self.kernel]
        nodes, weights = [], {}
        for n in range(count):
            own = {f"{name}{n}": rng.standard_normal(s, np.float32) for name, s in shapes.items()}
            weights |= own
            layer = helper.make_node(
                "ConvTranspose" if self.is_transposed else "Conv",
                ["x", *own],
                [f"term{n}" if n else "sum0"],
                group=self.groups,
                strides=[self.stride] * rank,
                dilations=[self.dilation] * rank,
                pads=[max(0, pixels + 1) // 2 for pixels in spare] * 2,
            )
            total = helper.make_node("Add", [f"term{n}", f"sum{n - 1}"], [f"sum{n}"])
            nodes += [layer, total] if n else [layer]
        x = rng.standard_normal((1, self.inputs, *self.size), np.float32)
        graph = helper.make_graph(
            [*nodes, helper.make_node("Relu", [f"sum{count - 1}"], ["y"])],
            "layers",
            [helper.make_tensor_value_info("x", TensorProto.FLOAT, x.shape)],
            [helper.make_tensor_value_info("y", TensorProto.FLOAT, None)],
            [numpy_helper.from_array(array, name) for name, array in weights.items()],
        )
        model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)
        return model.SerializeToString(), {"x": x}


_MAP, _THREE = (40, 40), (3, 3)
_up = functools.partial(Layer, stride=2, is_transposed=True)
REGIONS = {
    "multipliers": [
        *(Layer(48, 48 * times, _MAP, _THREE, 48) for times in (1, 2, 3, 4, 8)),
        *(Layer(8, 8 * times, _MAP, _THREE, 8) for times in (12, 16, 32)),
        Layer(48, 96, (64, 64), (7, 7), 48, stride=2),
    ],
    "groups": [
        *(Layer(96, 96, _MAP, _THREE, 96 // width) for width in (2, 3, 4, 6, 8, 12, 16, 24)),
        *(Layer(96, 96 // width, _MAP, _THREE, 96 // width) for width in (2, 4)),
        Layer(64, 128, _MAP, _THREE, 16),
        *(Layer(240, 240, (28, 28), (1, 1), groups) for groups in (3, 8, 60)),
    ],
    "large kernels": [
        *(Layer(64, 64, _MAP, (taps, taps), 64) for taps in (5, 9, 13, 21, 31)),
        Layer(256, 256, (14, 14), (31, 31), 256),
        *(Layer(32, 32, _MAP, (taps, taps)) for taps in (5, 7, 11)),
        Layer(3, 32, (96, 96), (31, 31), stride=4),
        Layer(1, 1, (128, 128), (15, 15)),
        Layer(3, 3, (128, 128), (11, 11), 3),
        Layer(2, 1, (56, 56), (7, 7)),
    ],
    "lines": [
        *(Layer(64, 64, _MAP, kernel) for kernel in ((1, 3), (3, 1), (1, 7), (7, 1))),
        *(Layer(64, 64, _MAP, kernel, 64) for kernel in ((1, 21), (21, 1), (5, 51))),
    ],
    "odd channels": [
        *(Layer(n, n, _MAP, _THREE) for n in (1, 3, 5, 7, 17, 33)),
        *(Layer(n, m, _MAP, (1, 1)) for n, m in ((5, 7), (67, 35), (255, 1), (1, 255))),
        *(Layer(n, n, _MAP, _THREE, n) for n in (3, 17)),
        Layer(64, 1, _MAP, _THREE),
        Layer(64, 3, _MAP, (9, 9)),
    ],
    "tiny maps": [
        *(Layer(256, 256, (side, side), _THREE) for side in (1, 2, 4)),
        *(Layer(512, 512, (side, side), (1, 1)) for side in (1, 2, 3)),
        *(Layer(512, 512, (side, side), (5, 5), 512) for side in (2, 4)),
    ],
    "dilated": [
        *(Layer(64, 64, _MAP, _THREE, dilation=step) for step in (2, 12)),
        Layer(64, 64, _MAP, (7, 7), 64, dilation=3),
    ],
    "transposed": [
        *(_up(64, 32, (20, 20), (taps, taps)) for taps in (2, 3, 4)),
        _up(64, 3, _MAP, (4, 4)),
        _up(64, 64, (20, 20), (4, 4), 64),
        _up(21, 21, (16, 16), (16, 16), stride=8),
        _up(128, 64, (200,), (16,), stride=8),
        _up(32, 16, (8, 8, 8), (2, 2, 2)),
    ],
    "1-D": [
        *(Layer(128, 128, (500,), (taps,)) for taps in (1, 3, 11)),
        Layer(64, 64, (500,), (7,), dilation=5),
        Layer(256, 256, (500,), (31,), 256),
        Layer(1, 128, (16000,), (10,), stride=5),
        Layer(1, 128, (16000,), (400,), stride=160),
        Layer(32, 1, (4000,), (7,)),
    ],
    "3-D": [
        *(Layer(32, 32, (8, 20, 20), kernel) for kernel in ((3, 3, 3), (3, 1, 1), (1, 3, 3))),
        Layer(1, 16, (24, 24, 24), (3, 3, 3)),
        Layer(48, 48, (8, 20, 20), (3, 3, 3), 48),
        Layer(32, 64, (8, 20, 20), (3, 3, 3), stride=2),
    ],
}


def open_unmerged(model: Model, feeds: Feeds, threads: int) -> Runner:
    """Keep the layers apart, which a rewrite would otherwise make one."""
    session = InferenceSession(model, threads=threads, disabled_optimizers=["merge_branches"])
    return lambda feeds: session.run(None, feeds)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("regions", nargs="*", help=f"by default all: {', '.join(REGIONS)}")
    parser.add_argument("--layers", type=int, default=4, help="in each case")
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--seconds", type=float, default=0.01, help="of each engine's turn")
    parser.add_argument("--limit", type=float, default=0.9, help="on the speed-up")
    options = parser.parse_args()
    if unknown := set(options.regions) - set(REGIONS):
        parser.error(f"there is no region named {', '.join(sorted(unknown))}")
    engines, status, ratios = installed_engines() | {"convolt": open_unmerged}, 0, {}
    caption = f"Microseconds {tables.on_threads(options.threads)}"
    tables.start(caption, "layer", *engines, "speed-up")
    for region in options.regions or REGIONS:
        for layer in REGIONS[region]:
            (model, feeds), label = layer.model(options.layers), f"{region}: {layer}"
            results = race_model(
                model,
                [feeds],
                options.threads,
                engines,
                rounds=options.rounds,
                seconds=options.seconds,
                on_skip=functools.partial(print, label, file=sys.stderr),
            )
            times = {result.engine: 1e3 * result.timing.ms for result in results}
            ratio = min(times[peer] for peer in PEERS if peer in times) / times["convolt"]
            ratios.setdefault(region, []).append(ratio)
            cells = [f"{times[engine]:.0f}" if engine in times else "-" for engine in engines]
            tables.row(label, *cells, f"{ratio:.2f}x")
            if problem := results[-1].problem:
                print(f"{label}: {problem}", file=sys.stderr)
            status |= bool(problem) or ratio < options.limit
    tables.start("Speed-up by region", "region", "layers", "lowest", "geometric mean")
    for region, found in ratios.items():
        mean = statistics.geometric_mean(found)
        tables.row(region, len(found), f"{min(found):.2f}x", f"{mean:.2f}x")
    return status


if __name__ == "__main__":
    sys.exit(main())
