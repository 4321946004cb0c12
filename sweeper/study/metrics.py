"""A trial's metrics.jsonl: one line for each `report` or `log`."""

from __future__ import annotations

import json
import os
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache
from itertools import filterfalse
from pathlib import Path

from sweeper_workers.system import files

REPORTED = "value"
"""The name under which `trial.report` is stored among the metrics."""

_ONLY_A_REPORT = re.compile(rb'"metrics": \{"value": [^,]*\}')


@dataclass(frozen=True)
class Measurement:
    """One line of metrics.jsonl: what a trial gave to one call of `report` or `log`."""

    attempt: int
    step: int | None
    time: float
    metrics: Mapping[str, float]
    host_memory: int | None = None
    gpu_memory: int | None = None
    reported: bool = False
    """It came from `report`, and not from `log`. Format 1 does not say."""

    @property
    def value(self) -> float:
        """Of a report."""
        return self.metrics[REPORTED]

    @staticmethod
    def from_line(line: bytes) -> Measurement | None:
        """Returns None for a line that a kill has cut short."""
        try:
            return Measurement(**json.loads(line))
        except (ValueError, TypeError):
            return None

    def to_line(self) -> bytes:
        return json.dumps(vars(self)).encode() + b"\n"


class MetricsFile:
    """A metrics.jsonl that is open for an attempt to add to."""

    def __init__(self, path: Path) -> None:
        path.parent.mkdir(parents=True, exist_ok=True)  # A trial may have removed its folder.
        self._descriptor = files.open_to_append(path)
        if os.fstat(self._descriptor).st_size:
            os.lseek(self._descriptor, -1, os.SEEK_END)
            if os.read(self._descriptor, 1) != b"\n":  # A kill tore the last line.
                os.write(self._descriptor, b"\n")

    def append(self, measurement: Measurement) -> None:
        os.write(self._descriptor, measurement.to_line())

    def close(self) -> None:
        os.close(self._descriptor)


def read_measurements(path: Path, *, last_bytes: int | None = None) -> Iterator[Measurement]:
    """The whole lines of the file, or of its end. A line that a kill tore is passed over."""
    try:
        file = path.open("rb")
    except FileNotFoundError:
        return
    with file:
        if last_bytes is not None:
            file.seek(max(0, path.stat().st_size - last_bytes))
        yield from filter(None, map(Measurement.from_line, file))


def latest_reports(path: Path) -> dict[int, Measurement]:
    """By step. An attempt's reports replace all that earlier ones gave from its first step on."""
    reports: dict[int, Measurement] = {}
    attempt = 0
    for line in read_measurements(path):
        if line.reported and (first := line.step) is not None:
            if line.attempt != attempt:
                attempt, reports = line.attempt, {s: r for s, r in reports.items() if s < first}
            reports.setdefault(first, line)
    return reports


def last_logged(path: Path) -> Mapping[str, float]:
    """The last value of each metric that the trial gave to `trial.log`."""
    try:
        status = path.stat()
        return _last_logged(path, (status.st_size, status.st_mtime_ns))
    except OSError:
        return {}


@lru_cache(maxsize=2**15)
def _last_logged(path: Path, version: object) -> Mapping[str, float]:
    last: dict[str, float] = {}
    with path.open("rb") as file:
        # Most lines are reports, and parsing those would take most of the time.
        for line in filterfalse(_ONLY_A_REPORT.search, file):
            with suppress(ValueError, TypeError, KeyError):
                last |= json.loads(line)["metrics"]
    last.pop(REPORTED, None)
    return last
