"""`convolt bench` and `convolt tune`."""

from __future__ import annotations

import enum
import functools
import json
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Annotated

import numpy as np
import typer

from convolt.bench import cases
from convolt.bench.config import Case, parse_case, read_entries
from convolt.bench.model_engines import is_installed
from convolt.bench.models import installed_engines, race_model
from convolt.bench.operator_engines import ENGINES
from convolt.bench.records import Record, compared_times, read_records, records_of
from convolt.bench.roofline import Roofline
from convolt.cli.feeds import given_or_random
from convolt.cli.image_options import ImageOptions, taking_images
from convolt.cli.options import AsJson, Precision, Samples, Shapes, Threads, open_session
from convolt.cli.terminal import notice, progress, say, show_table
from convolt.errors import InputError
from convolt.files import writing
from convolt.inference import InferenceSession
from convolt.runtime import thread_count

ConfigId = Annotated[int | None, typer.Option(help="Run only this case, counted from 0.")]
UnknownDim = Annotated[int, typer.Option(min=1, help="The size that -1 stands for.")]
Backward = Annotated[
    bool, typer.Option("--backward", help="Time the forward and backward passes together.")
]
Rounds = Annotated[int, typer.Option(min=1, help="How often each engine has its turn.")]
Seconds = Annotated[float, typer.Option(min=0, help="The length of a turn.")]

_PICTURES = (".png", ".svg", ".pdf")


class Device(enum.StrEnum):
    cpu = "cpu"
    cuda = "cuda"


@taking_images
def bench(
    source: Annotated[Path, typer.Argument(metavar="CONFIG.json|MODEL.onnx")],
    inputs: Samples = None,
    config_id: ConfigId = None,
    unknown_dim: UnknownDim = 16,
    backward: Backward = False,
    device: Annotated[Device, typer.Option(help="Where operator cases run.")] = Device.cpu,
    shape: Shapes = None,
    engine: Annotated[
        list[str] | None,
        typer.Option(help="A peer to race. May be repeated. Default: all installed."),
    ] = None,
    threads: Threads = None,
    precision: Precision = None,
    rounds: Rounds = 5,
    seconds: Seconds = 0.1,
    as_json: AsJson = False,
    plot: Annotated[
        Path | None, typer.Option(help="Draw a roofline and bars, as .png, .svg or .pdf.")
    ] = None,
    baseline: Annotated[
        Path | None, typer.Option(help="Earlier --json output. Slower cases fail the run.")
    ] = None,
    *,
    images: ImageOptions,
) -> None:
    """Race the installed engines on operator cases, or on a model."""
    is_model = source.suffix.lower() != ".json"
    if (
        (backward or config_id is not None)
        if is_model
        else (inputs or shape or precision or any(images))
    ):
        raise InputError(
            "--backward and --config-id are for a .json file; "
            "inputs, their options and --precision are for a model"
        )
    if device is Device.cuda and (is_model or engine or threads or plot):
        raise InputError("--device cuda takes a .json file, and no --engine, --threads or --plot")
    if plot is not None and (
        plot.suffix.lower() not in _PICTURES or not is_installed("matplotlib")
    ):
        raise InputError(
            f"--plot needs convolt's plot extra, and a file ending in {', '.join(_PICTURES)}"
        )
    old, names, count = (
        read_records(baseline) if baseline else [],
        _chosen_engines(engine),
        thread_count(threads),
    )
    failures, records = list[int](), list[Record]()
    roofline = Roofline(count) if device is Device.cpu else None
    if device is Device.cuda:
        _check_gpu()

    def measure(case: Case, number: int) -> list[Record]:
        skip = functools.partial(_report_skip, f"case {number}")
        if roofline:
            trial = cases.make_trial(case, count, backward=backward)
            found = cases.measure(
                case, trial, names, roofline, rounds=rounds, seconds=seconds, on_skip=skip
            )
        else:
            from convolt.bench import cuda  # needs the gpu extra

            found = cuda.measure(
                case, backward=backward, rounds=rounds, seconds=seconds, on_skip=skip
            )
        return [
            {"case": number, "op": case.op, "config": {**case.fields, "dtype": case.dtype}} | r
            for r in found
        ]

    if is_model and roofline:
        results = iter(
            [
                _race_model(
                    source,
                    open_session(source, count, precision),
                    inputs,
                    shape,
                    images,
                    names,
                    roofline,
                    rounds,
                    seconds,
                )
            ]
        )
    else:
        results = _each_case(source, config_id, unknown_dim, device, measure, failures)
    for record in (record for result in results for record in result):
        line = json.dumps(record | {"backward": backward, "threads": count, "device": device})
        records.append(json.loads(line))
        if record["problem"]:
            notice(
                f"case {record['case']}: {record['engine']} is inconsistent: {record['problem']}"
            )
        if as_json:
            print(line, flush=True)
    if not as_json and records:
        _show(records, roofline)
    if plot is not None and records and roofline:
        from convolt.bench.picture import draw  # needs matplotlib

        with writing(plot) as file:
            file.write(draw(records, roofline, plot.suffix.lower()[1:]))
    is_slower = baseline is not None and _report_regressions(records, old)
    if failures or is_slower or any(r["engine"] == "convolt" and r["problem"] for r in records):
        raise typer.Exit(1)


def tune(
    config: Annotated[Path, typer.Argument(metavar="CONFIG.json")],
    config_id: ConfigId = None,
    unknown_dim: UnknownDim = 16,
    backward: Backward = False,
    threads: Threads = None,
    rounds: Rounds = 3,
    seconds: Seconds = 0.02,
) -> None:
    """Search each case's schedules, and print the best beside the derived one."""
    count = thread_count(threads)

    def search(case: Case, number: int) -> list[Record]:
        trial = cases.make_trial(case, count, backward=backward)
        derived, schedule, best = cases.tune(trial, rounds=rounds, seconds=seconds)
        fields = ", ".join(f"{name}={value}" for name, value in vars(schedule).items() if value)
        row = (
            number,
            case.op,
            f"{derived.ms:.3f}",
            f"{best.ms:.3f}",
            f"{derived.ms / best.ms:.2f}x",
            f"Schedule({fields})",
        )
        return [{"row": row}]

    failures: list[int] = []
    found = _each_case(config, config_id, unknown_dim, Device.cpu, search, failures)
    show_table(
        (">case", "operator", ">derived ms", ">best ms", ">gain", "best schedule"),
        [result[0]["row"] for result in found],
    )
    if failures:
        raise typer.Exit(1)


def _each_case(
    path: Path,
    only: int | None,
    unknown_dim: int,
    device: Device,
    act: Callable[[Case, int], list[Record]],
    failures: list[int],
) -> Iterator[list[Record]]:
    """Act on each case. One that fails is reported, and noted in failures."""
    entries = read_entries(path)
    if only is not None and not 0 <= only < len(entries):
        raise InputError(f"--config-id must be 0 to {len(entries) - 1}, got {only}")
    numbers = range(len(entries)) if only is None else [only]
    with progress("Measuring", len(numbers)) as advance:
        for number in numbers:
            try:
                yield act(parse_case(entries[number], unknown_dim, device), number)
            except (ValueError, TypeError, MemoryError) as error:
                notice(f"error: case {number}: {error}")
                failures.append(number)
            advance()


def _race_model(
    model: Path,
    session: InferenceSession,
    inputs: list[Path] | None,
    shape: list[str] | None,
    images: ImageOptions,
    names: Sequence[str],
    roofline: Roofline,
    rounds: int,
    seconds: float,
) -> list[Record]:
    samples = given_or_random(session, inputs, shape, images)
    shapes = {name: feed.shape for name, feed in samples[0].items()}
    if any({name: feed.shape for name, feed in feeds.items()} != shapes for feeds in samples):
        raise InputError("all inputs of a race must have one shape")
    steps = session.trace(samples[0]).steps
    engines = {
        name: opener
        for name, opener in installed_engines(session.precision).items()
        if name in names
    }
    with progress("Measuring", rounds * len(engines)) as advance:
        skip = functools.partial(_report_skip, model.name)
        results = race_model(
            model,
            samples,
            session.threads,
            engines,
            precision=session.precision,
            rounds=rounds,
            seconds=seconds,
            on_skip=skip,
            on_turn=advance,
        )
    timings, problems = (
        {r.engine: r.timing for r in results},
        {r.engine: r.problem for r in results},
    )
    flops, nbytes = sum(s.flops for s in steps), sum(s.bytes for s in steps)
    work = Counter[str]()
    for step in steps:
        work[step.precision] += step.flops
    roof = max(
        sum(roofline.seconds(n, 0, kind) for kind, n in work.items()), roofline.seconds(0, nbytes)
    )
    shares = (
        f"{n / flops:.0%} in {kind}" for kind, n in work.most_common() if kind and 200 * n > flops
    )
    notice(f"arithmetic: {', '.join(shares) or 'none'}")
    records = records_of(timings, problems, flops, nbytes, roof)
    return [{"case": 0, "op": model.name, "config": shapes} | record for record in records]


def _check_gpu() -> None:
    from convolt import gpu  # raises if a package is missing

    gpu.check_available()


def _chosen_engines(wanted: Sequence[str] | None) -> list[str]:
    installed = [name for name, (module, _) in ENGINES.items() if is_installed(module)]
    for name in set(wanted or ()) - set(installed):
        raise InputError(f"--engine {name} is not one of those installed: {', '.join(installed)}")
    return [name for name in installed if not wanted or name in (*wanted, "convolt")]


def _report_skip(subject: str, engine: str, reason: str) -> None:
    notice(f"{subject}: skipped {engine}: {' '.join(reason.split())[:200]}")


def _report_regressions(records: Sequence[Record], baseline: Sequence[Record]) -> bool:
    compared = list(compared_times(records, baseline))
    for record, old_ms, is_slower in compared:
        if is_slower:
            notice(
                f"regression: case {record['case']} took {record['ms']:.3g} "
                f"ms, against {old_ms:.3g} ms"
            )
    if not compared:
        raise InputError("the baseline has none of these cases with these options and threads")
    notice(f"{len(compared)} case(s) compared with the baseline")
    return any(is_slower for *_, is_slower in compared)


def _show(records: Sequence[Record], roofline: Roofline | None) -> None:
    rows = [
        (
            *(
                r["case"],
                r["op"],
                r["engine"],
                f"{r['ms']:.{3 if roofline else 4}f}",
                f"{r['spread']:.0%}",
                f"{r['gflops']:.1f}",
                f"{r['gbs']:.1f}",
            ),
            *(
                "" if r["speedup"] is None else f"{r['speedup']:.2f}x",
                f"{r['roofline']:.0%}",
                "yes" if r["consistent"] else "NO",
            ),
        )
        for r in records
    ]
    show_table(
        (
            ">case",
            "operator",
            "engine",
            ">ms",
            ">spread",
            ">GFLOP/s",
            ">GB/s",
            ">speed-up",
            ">roofline",
            "consistent",
        ),
        rows,
    )
    for r in records:
        if r["engine"] == "convolt" and "paddle_nominal_flops" in r:
            moved = r["paddle_nominal_elements_moved"] * np.dtype(r["config"]["dtype"]).itemsize
            rates = (
                f"{r['paddle_nominal_flops'] / r['ms'] / 1e6:.1f} GFLOP/s, "
                f"{moved / r['ms'] / 1e6:.1f} GB/s"
            )
            say(f"case {r['case']}: by Paddle's nominal counts, convolt does {rates}")
    if roofline is None:
        say("Times are the GPU's. The roofline is a copy of as many bytes.")
    else:
        say(f"FMA peak {roofline.gflops:.0f} GFLOP/s on {records[0]['threads']} thread(s).")
