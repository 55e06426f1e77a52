"""Results as plain records, which are what `--json` prints and `--baseline` reads."""

from __future__ import annotations

import json
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from convolt.bench.timing import Timing
from convolt.errors import InputError

Record = dict[str, Any]

_IDENTITY = ("op", "config", "engine", "backward", "threads", "device")
_LEAST_NOISE = 0.15  # between two runs on one machine


def records_of(
    timings: Mapping[str, Timing],
    problems: Mapping[str, str | None],
    flops: int,
    nbytes: int,
    least_seconds: float,
) -> list[Record]:
    """Return a record per engine. Speed-up is over the fastest other engine that is consistent."""
    records = []
    for engine, timing in timings.items():
        rivals = [
            other.ms for name, other in timings.items() if name != engine and not problems[name]
        ]
        records.append(
            {
                "engine": engine,
                "ms": timing.ms,
                "spread": timing.spread,
                "gflops": flops / timing.ms / 1e6,
                "gbs": nbytes / timing.ms / 1e6,
                "speedup": min(rivals) / timing.ms if rivals else None,
                "roofline": 1e3 * least_seconds / timing.ms,
                "consistent": problems[engine] is None,
                "problem": problems[engine],
                "flops": flops,
                "bytes": nbytes,
            }
        )
    return records


def read_records(path: Path) -> list[Record]:
    try:
        records = [
            json.loads(line) for line in path.read_text("utf-8-sig").splitlines() if line.strip()
        ]
        for record in records:
            float(record["ms"] + record.get("spread", 0))
    except (ValueError, TypeError, KeyError, RecursionError) as error:
        raise InputError(f"{path} is not UTF-8 output of convolt bench --json") from error
    return [{"device": "cpu"} | record for record in records]  # older files do not say


def compared_times(
    records: Sequence[Record], baseline: Sequence[Record]
) -> Iterator[tuple[Record, float, bool]]:
    """Yield convolt's records that the baseline has, with the old time and if they regressed."""
    for record in records:
        for old in baseline:
            if record["engine"] == "convolt" and all(
                old.get(key) == record[key] for key in _IDENTITY
            ):
                noise = max(_LEAST_NOISE, 3 * (record["spread"] + old.get("spread", 0)))
                yield record, old["ms"], record["ms"] > old["ms"] * (1 + noise)
                break
