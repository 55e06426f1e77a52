"""Time streams of inputs whose sizes change, and print Markdown tables.

A stream first runs untimed, in a session of its own, so that the code cache is warm.
"""

from __future__ import annotations

import argparse
import itertools
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import tables
import workloads

from convolt.bench.model_engines import Feeds, Runner, open_convolt, open_onnxruntime

ENGINES = {"ONNX Runtime": open_onnxruntime, "convolt": open_convolt}
READER, NEIGHBOUR = "ppocr6_rec", "shufflenet_v2_x1_0"
UNTIMED = 10
PIXELS = np.random.default_rng(0).standard_normal(3 * 768 * 768, np.float32)


def image(height: int, width: int) -> Feeds:
    return {"x": PIXELS[: 3 * height * width].reshape(1, 3, height, width)}


def lines(seed: int) -> Iterator[Feeds]:
    rng = np.random.default_rng(seed)
    while True:
        yield image(48, rng.integers(40, 641))


def pages(seed: int) -> Iterator[Feeds]:
    rng = np.random.default_rng(seed)
    while True:
        yield image(*32 * rng.integers(3, 25, 2))


STREAMS: dict[str, tuple[str, Callable[[int], Iterator[Feeds]]]] = {
    READER: ("widths from 40 to 640", lines),
    "ppocr4_det": ("sides from 96 to 768", pages),
}


def started(engine: str, model: str, seed: int) -> Runner:
    """Return a new session on one thread, which has seen the first sizes of a stream."""
    run = ENGINES[engine](workloads.path_of(model), {}, 1)
    for feeds in itertools.islice(STREAMS[model][1](seed), UNTIMED):
        run(feeds)
    return run


def later_sizes(model: str, seed: int, count: int) -> list[Feeds]:
    return list(itertools.islice(STREAMS[model][1](seed), UNTIMED, UNTIMED + count))


def milliseconds(run: Runner, stream: Iterable[Feeds]) -> list[float]:
    times = []
    for feeds in stream:
        start = time.perf_counter()
        run(feeds)
        times.append(1e3 * (time.perf_counter() - start))
    return times


def one_caller(model: str, seed: int, count: int) -> None:
    """The engines take turns on twenty sizes each, so that both meet the same noise."""
    stream = later_sizes(model, seed, count)
    milliseconds(started("convolt", model, seed), stream)
    runners = {engine: started(engine, model, seed) for engine in ENGINES}
    times: dict[str, list[float]] = {engine: [] for engine in ENGINES}
    for start, (engine, run) in itertools.product(range(0, count, 20), runners.items()):
        times[engine] += milliseconds(run, stream[start : start + 20])
    theirs, ours = times.values()
    means = [f"{np.mean(each):.1f}" for each in (theirs, ours)]
    tails = [f"{np.percentile(each, 99):.1f}" for each in (theirs, ours)]
    tables.row(f"{model}, {STREAMS[model][0]}", *means, f"{sum(theirs) / sum(ours):.2f}x", *tails)


def lines_per_second(engine: str, seed: int, count: int, callers: int) -> float:
    run, stream = started(engine, READER, seed), iter(later_sizes(READER, seed, count))
    start = time.perf_counter()
    with ThreadPoolExecutor(callers) as pool:
        list(pool.map(milliseconds, [run] * callers, [stream] * callers))
    return count / (time.perf_counter() - start)


def neighbour_tails(engine: str, seed: int, count: int) -> list[float]:
    """Return a fixed-size model's p99 alone, and beside the stream in another thread."""
    (feeds, *_), is_over = workloads.samples(NEIGHBOUR), threading.Event()
    fixed = ENGINES[engine](workloads.path_of(NEIGHBOUR), feeds, 1)
    run, stream = started(engine, READER, seed), later_sizes(READER, seed, count)
    alone = milliseconds(fixed, [feeds] * 1100)[100:]
    with ThreadPoolExecutor(1) as pool:
        pool.submit(milliseconds, run, stream).add_done_callback(lambda _: is_over.set())
        beside = milliseconds(fixed, (feeds for _ in iter(is_over.is_set, True)))
    return [float(np.percentile(each, 99)) for each in (alone, beside)]


def main(models: list[str], seed: int, count: int) -> None:
    workloads.fetch([*models, NEIGHBOUR])
    caption = f"{count} random sizes after the first {UNTIMED}, in ms, {tables.on_threads(1)}"
    columns = ("mean, ONNX Runtime", "mean, convolt", "speed-up", "p99, ONNX Runtime")
    tables.start(caption, "stream", *columns, "p99, convolt")
    for model in models:
        one_caller(model, seed, count)
    if READER not in models:
        return
    tables.start(
        f"The stream of {READER} beside other work in its process",
        "engine",
        *("lines a second, one caller", "two callers", "gain"),
        *(f"p99 of {NEIGHBOUR} alone, ms", "beside the stream", "ratio"),
    )
    for engine in ENGINES:
        one, two = (lines_per_second(engine, seed, count, callers) for callers in (1, 2))
        alone, beside = neighbour_tails(engine, seed, count)
        callers = f"{one:.0f}", f"{two:.0f}", f"{two / one:.2f}x"
        tables.row(engine, *callers, f"{alone:.2f}", f"{beside:.2f}", f"{beside / alone:.2f}x")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=list(STREAMS), help=", ".join(STREAMS))
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--count", type=int, default=500, help="how many sizes are timed")
    main(**vars(parser.parse_args()))
