"""A trial's metrics.jsonl: one line for each `report` or `log`."""

from __future__ import annotations

import json
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

REPORTED = "value"
"""The name under which `trial.report` is stored among the metrics."""


@dataclass(frozen=True)
class Measurement:
    attempt: int
    step: int | None
    time: float
    metrics: Mapping[str, float]
    host_memory: int | None = None
    gpu_memory: int | None = None

    def to_line(self) -> bytes:
        return json.dumps(vars(self)).encode() + b"\n"


def read_measurements(path: Path, *, last_bytes: int | None = None) -> Iterator[Measurement]:
    """The whole lines of the file, or of its end. A line that a kill tore is passed over."""
    try:
        file = path.open("rb")
    except FileNotFoundError:
        return
    with file:
        if last_bytes is not None:
            file.seek(max(0, path.stat().st_size - last_bytes))
        for line in file:
            try:
                yield Measurement(**json.loads(line))
            except (ValueError, TypeError):
                continue
