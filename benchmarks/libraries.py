"""Run popular libraries, unmodified, on ONNX Runtime and on convolt. Compare answers and times.

Usage: libraries.py [--rounds N] [--no-timing] [CASE ...]

Install ONNX Runtime and the libraries of interest first; the others are skipped. Stand-in models
need PyTorch. Each engine has a process of its own, in which nothing may reach the network.
"""

from __future__ import annotations

import argparse
import contextlib
import multiprocessing
import os
import platform
import sys
import tempfile
import time
import traceback
from collections.abc import Iterator
from importlib import metadata
from importlib.util import find_spec
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import numpy as np
import workloads
from library_cases import CASES, Case
from library_models import folder_of

import convolt
from convolt.bench.timing import race
from convolt.codegen import current_target
from convolt.runtime import thread_count

ENGINES = ("onnxruntime", "convolt")
WARM_UP = 12  # a size that has been kept for eight runs is planned once more
OFFLINE = {
    "HF_HUB_OFFLINE": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "NO_ALBUMENTATIONS_UPDATE": "1",
    "ORT_DISABLE_TELEMETRY": "1",
    "YOLO_AUTOINSTALL": "false",
    "YOLO_OFFLINE": "true",
}


class CaseError(Exception):
    pass


def serve(name: str, engine: str, arguments: list[Path], scratch: str, pipe: Connection) -> None:
    """Send the case's answer, and then the seconds of one more call whenever asked."""
    os.chdir(scratch)
    os.environ.update(OFFLINE, YOLO_CONFIG_DIR=scratch)
    sys.addaudithook(refuse_network)
    with Path("log").open("w") as log:
        for stream in (1, 2):
            os.dup2(log.fileno(), stream)
    try:
        if engine == "convolt":
            convolt.replace_onnxruntime(fallback=False)
        call = CASES[name].start(*arguments)
        pipe.send(call())
        while pipe.recv():
            start = time.perf_counter()
            call()
            pipe.send(time.perf_counter() - start)
    except Exception:
        pipe.send(CaseError(f"on {engine}: {traceback.format_exc()}"))


def refuse_network(event: str, arguments: tuple[Any, ...]) -> None:
    if event in ("socket.connect", "socket.getaddrinfo", "socket.gethostbyname"):
        raise OSError("the benchmark is offline")


@contextlib.contextmanager
def started(name: str, engine: str, arguments: list[Path]) -> Iterator[Connection]:
    context = multiprocessing.get_context("spawn")
    ours, theirs = context.Pipe()
    with tempfile.TemporaryDirectory() as scratch:
        process = context.Process(target=serve, args=(name, engine, arguments, scratch, theirs))
        process.start()
        theirs.close()
        try:
            yield ours
        finally:
            with contextlib.suppress(OSError):
                ours.send(False)
            process.join(10)
            process.kill()


def received(pipe: Connection) -> Any:
    try:
        message = pipe.recv()
    except EOFError:
        raise CaseError("its process died") from None
    if isinstance(message, CaseError):
        raise message
    return message


def seconds_of_a_call(pipe: Connection) -> float:
    pipe.send(True)
    return received(pipe)


def leaves(answer: Any) -> list[np.ndarray]:
    if isinstance(answer, dict):
        answer = sorted(answer.items())
    if isinstance(answer, list | tuple):
        return [leaf for item in answer for leaf in leaves(item)]
    return [] if answer is None else [np.asarray(answer)]


def difference(case: Case, reference: Any, answer: Any) -> str | None:
    wanted, got = leaves(reference), leaves(answer)
    if not any(leaf.size and leaf.any() for leaf in wanted):
        return "the answer is empty, which proves nothing"
    if [leaf.shape for leaf in wanted] != [leaf.shape for leaf in got]:
        return f"other shapes: {sum(x.size for x in got)} values for {sum(x.size for x in wanted)}"
    for theirs, ours in zip(wanted, got, strict=True):
        if theirs.dtype.kind not in "fiu":
            if not np.array_equal(theirs, ours):
                return f"{ours} for {theirs}"
        elif theirs.size:
            error = np.abs(ours.astype(float) - theirs).max()
            if not error <= 1e-3 * np.abs(theirs).max() + case.slack:
                return f"off by {error:.2g} in values up to {np.abs(theirs).max():.2g}"
    return None


def measure(name: str, rounds: int) -> tuple[str | None, list[str]]:
    """Return how the answers differ, if they do, and the cells of the times."""
    case = CASES[name]
    arguments = [folder_of(case.folder)] if case.folder else []
    with contextlib.ExitStack() as stack:
        pipes = {e: stack.enter_context(started(name, e, arguments)) for e in ENGINES}
        fault = difference(case, *map(received, pipes.values()))
        if not rounds:
            return fault, [""] * 4
        for pipe in [*pipes.values()] * WARM_UP:
            seconds_of_a_call(pipe)
        runners = {e: lambda _, pipe=pipe: seconds_of_a_call(pipe) for e, pipe in pipes.items()}
        theirs, ours = race(runners, rounds=rounds, stopwatch=lambda run, n: run(n)).values()
    spread = max(theirs.spread, ours.spread)
    return fault, [
        f"{theirs.ms:.1f}",
        f"{ours.ms:.1f}",
        f"{theirs.ms / ours.ms:.2f}",
        f"{spread:.0%}",
    ]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", metavar="CASE", help=", ".join(CASES))
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--no-timing", dest="rounds", action="store_const", const=0)
    options = parser.parse_args()
    if unknown := set(options.cases) - set(CASES):
        parser.error(f"unknown cases: {', '.join(sorted(unknown))}")
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    workloads.fetch([])
    print(
        f"convolt {convolt.__version__} and ONNX Runtime {metadata.version('onnxruntime')}, on "
        f"{thread_count(None)} cores of {platform.machine()} with {current_target(None)}.\n"
        "Times are medians of a whole warm call, with the library's own work and its threads.\n\n"
        "| library | version | model | answers "
        "| ONNX Runtime, ms | convolt, ms | speed-up | spread |\n"
        "| --- | --- | --- | --- | ---: | ---: | ---: | ---: |"
    )
    faults = 0
    for name in options.cases or CASES:
        case = CASES[name]
        if missing := [package for package in case.packages if find_spec(package) is None]:
            print(f"skipped {name}: {missing[0]} is not installed", file=sys.stderr)
            continue
        try:
            fault, times = measure(name, options.rounds)
        except CaseError as error:
            print(error, file=sys.stderr)
            fault, times = "failed", [""] * 4
        except (ImportError, OSError) as error:
            print(f"skipped {name}: its model cannot be had: {error}", file=sys.stderr)
            continue
        faults += fault is not None
        version = metadata.version({"piper": "piper-tts"}.get(case.packages[0], case.packages[0]))
        cells = [name, version, case.model, fault or "same", *times]
        print(f"| {' | '.join(cells)} |", flush=True)
    return int(faults > 0)


if __name__ == "__main__":
    sys.exit(main())
