"""Time convolt inside a real application, and on a stream of images in which no size repeats.

Needs `pip install rapidocr-onnxruntime==1.4.4`.
"""

from __future__ import annotations

import itertools
import resource
import time
from collections.abc import Iterator

import numpy as np
import tables
import workloads

import convolt
from convolt.bench.model_engines import Feeds
from convolt.bench.models import installed_engines
from convolt.bench.timing import race

THREADS = 2
WARM_UP, TIMED, TOTAL = 5, 60, 1000


def read_a_page() -> tuple[int, dict[str, float]]:
    """Return the number of lines, on which the engines agree, and each one's milliseconds."""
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
    return len(ours), {name: timing.ms for name, timing in timings.items()}


def new_sizes() -> Iterator[Feeds]:
    """Yield images whose sides are multiples of 32, as the detector needs, each size once."""
    rng = np.random.default_rng(0)
    sizes = rng.permutation(list(itertools.product(range(96, 1120, 32), repeat=2)))
    for height, width in sizes:
        yield {"x": rng.standard_normal((1, 3, height, width), np.float32)}


def stream_of_sizes() -> tuple[dict[str, float], dict[int, int]]:
    """Return each engine's milliseconds per size, and convolt's peak MiB by the sizes seen."""
    times, peaks = {}, {}
    engines, model = installed_engines(), workloads.path_of("ppocr4_det")
    for name in ("convolt", "onnxruntime"):
        run, stream, seconds = engines[name](model, {}, THREADS), new_sizes(), []
        for feeds in itertools.islice(stream, WARM_UP + TIMED):
            start = time.perf_counter()
            run(feeds)
            seconds.append(time.perf_counter() - start)
        times[name] = 1e3 * np.mean(seconds[WARM_UP:])
        if name == "convolt":
            for count, feeds in zip(range(len(seconds) + 1, TOTAL + 1), stream, strict=False):
                run(feeds)
                if count % 200 == 0:
                    peaks[count] = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss // 1024
    return times, peaks


def main() -> None:
    workloads.fetch(["ppocr4_det"])
    per_size, peaks = stream_of_sizes()
    lines, per_page = read_a_page()
    caption = f"Applications, {tables.on_threads(THREADS)}"
    tables.start(caption, "task", "ONNX Runtime, ms", "convolt, ms")
    for task, times in (
        ("ppocr4_det, when no image size repeats", per_size),
        (f"RapidOCR reading the same {lines} lines of a page, warm", per_page),
    ):
        tables.row(task, f"{times['onnxruntime']:.1f}", f"{times['convolt']:.1f}")
    tables.start("convolt's memory on that stream of sizes", "sizes seen", "peak, MiB")
    for count, peak in peaks.items():
        tables.row(f"{count:,}", peak)


if __name__ == "__main__":
    main()
