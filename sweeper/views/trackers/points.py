"""Follows a trial's metrics.jsonl as it grows."""

from __future__ import annotations

import json
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from sweeper.study.metrics import Measurement
from sweeper.views.trackers.messages import TrialNews


class Point(NamedTuple):
    name: str
    value: float
    step: int
    time: float


class PointReader:
    """Gives the same points in the same order each time that a file is read from its start."""

    def __init__(self, trial: TrialNews) -> None:
        self._path = Path(trial.metrics_file)
        self._offset = 0
        self._counts: Counter[str] = Counter()
        self._latest: dict[str, tuple[int, int]] = {}

    def new_points(self) -> Iterator[Point]:
        for measured in self._new_measurements():
            for name, value in measured.metrics.items():
                step = self._counts[name] if measured.step is None else measured.step
                self._counts[name] += 1
                # As in Optuna, a step that a later attempt goes over again keeps its first value.
                attempt, reached = self._latest.get(name, (measured.attempt, step))
                if attempt < measured.attempt and step <= reached:
                    continue
                self._latest[name] = measured.attempt, step
                yield Point(name, value, step, measured.time)

    def _new_measurements(self) -> Iterator[Measurement]:
        if not self._path.exists():
            return
        # Stopping at the present end gives the other trials their turn, however fast this one logs.
        end = self._path.stat().st_size
        with self._path.open("rb") as file:
            file.seek(self._offset)
            while self._offset < end and (line := file.readline()).endswith(b"\n"):
                self._offset += len(line)
                try:
                    yield Measurement(**json.loads(line))
                except (ValueError, TypeError):
                    continue


def result_points(trial: TrialNews) -> list[Point]:
    time = trial.ended or trial.started
    return [Point(name, value, 0, time) for name, value in trial.results.items()]
