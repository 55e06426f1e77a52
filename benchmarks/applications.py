"""Time convolt inside a real application, and on a stream of images in which no size repeats.

Needs `pip install rapidocr-onnxruntime==1.4.4`.
"""

from __future__ import annotations

import itertools
import resource
import time
from collections.abc import Iterator

import numpy as np
import workloads

import convolt
from convolt.bench.model_engines import Feeds
from convolt.bench.models import installed_engines
from convolt.bench.timing import race

THREADS = 2
WARM_UP, TIMED, TOTAL = 5, 60, 1000


def read_a_page() -> None:
    from rapidocr_onnxruntime import RapidOCR, utils

    page = str(workloads.CACHE / "photos" / "page.png")
    readers = {"onnxruntime": RapidOCR(intra_op_num_threads=THREADS)}
    # To hold both engines in one process, swap the class where RapidOCR keeps it.
    utils.infer_engine.InferenceSession = convolt.InferenceSession
    readers["convolt"] = RapidOCR(intra_op_num_threads=THREADS)
    theirs, ours = ([text for _, text, _ in read(page)[0]] for read in readers.values())
    if ours != theirs:
        raise SystemExit(f"the texts differ: {ours} and {theirs}")
    timings = race({name: lambda _, read=read: read(page) for name, read in readers.items()})
    times = ", ".join(f"{name} {timing.ms:.0f} ms" for name, timing in timings.items())
    print(f"RapidOCR reads the same {len(ours)} lines: {times}")


def new_sizes() -> Iterator[Feeds]:
    """Yield images whose sides are multiples of 32, as the detector needs, each size once."""
    rng = np.random.default_rng(0)
    sizes = rng.permutation(list(itertools.product(range(96, 1120, 32), repeat=2)))
    for height, width in sizes:
        yield {"x": rng.standard_normal((1, 3, height, width), np.float32)}


def stream_of_sizes() -> None:
    engines, model = installed_engines(), workloads.path_of("ppocr4_det")
    for name in ("convolt", "onnxruntime"):
        run, stream, seconds = engines[name](model, {}, THREADS), new_sizes(), []
        for feeds in itertools.islice(stream, WARM_UP + TIMED):
            start = time.perf_counter()
            run(feeds)
            seconds.append(time.perf_counter() - start)
        print(f"{name}: {1e3 * np.mean(seconds[WARM_UP:]):.1f} ms per new size")
        if name == "convolt":
            for count, feeds in zip(range(len(seconds) + 1, TOTAL + 1), stream, strict=False):
                run(feeds)
                if count % 200 == 0:
                    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss // 1024
                    print(f"  peak memory after {count} sizes: {peak} MiB")


if __name__ == "__main__":
    workloads.fetch(["ppocr4_det"])
    stream_of_sizes()
    read_a_page()
