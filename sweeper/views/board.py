"""How a sweep stands: what the display draws, kept up at a fixed cost for each event."""

from __future__ import annotations

import time
from collections import Counter, deque
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from statistics import fmean
from typing import Any

from sweeper.study.metrics import REPORTED, Measurement
from sweeper.study.record import Outcome
from sweeper.study.snapshot import StudySnapshot, TrialSnapshot
from sweeper.views import events
from sweeper.views.ranking import Leaders


@dataclass
class Row:
    """A running trial. Times are seconds since the epoch."""

    trial: TrialSnapshot
    params: Mapping[str, Any]
    began: float
    heard: float
    step: int | None = None
    metric: str | None = None
    curve: deque[float] = field(default_factory=lambda: deque(maxlen=24))
    host_memory: int | None = None
    gpu_memory: int | None = None

    def measure(self, measurement: Measurement) -> None:
        """Follows what the trial reports or, until it does, the first metric that it logs."""
        metrics = measurement.metrics
        if REPORTED in metrics and self.metric != REPORTED:
            self.metric = REPORTED
            self.curve.clear()
        self.metric = self.metric or next(iter(metrics), None)
        if self.metric is not None and self.metric in metrics:
            self.curve.append(metrics[self.metric])
            self.step = measurement.step
        self.gpu_memory = measurement.gpu_memory or self.gpu_memory

    def notice_output(self) -> None:
        if self.trial.folder:
            with suppress(OSError):
                self.heard = max(self.heard, self.trial.folder.log.stat().st_mtime)


class Board:
    def __init__(self, study: StudySnapshot, began: float | None = None) -> None:
        """`began` is when this run of the study did, where that is known."""
        self.name = study.name
        self.study = study
        """As it was when the board was made."""
        self.n_trials = study.n_trials
        self.spent = study.spent
        self.began = began
        self.timeout: float | None = study.settings.get("timeout")
        self.leaders = Leaders(study.directions)
        self.outcomes: Counter[Outcome] = Counter()
        self.rows: dict[int, Row] = {}
        self.longest_curve = 0
        self._durations: deque[float] = deque(maxlen=50)
        self._jobs = 1
        for trial in study.trials:
            if trial.outcome.has_ended:
                self._count(trial)

    def apply(self, event: events.Event) -> None:
        match event:
            case events.Measured(number, measurement) if row := self.rows.get(number):
                self.measure(row, measurement, time.time())
            case events.ParamsDrawn(number, params) if row := self.rows.get(number):
                row.params = dict(params)
            case events.MemoryUsed(number, size) if row := self.rows.get(number):
                row.host_memory = size
            case events.AttemptBegan(trial):
                self.add_row(trial, time.time())
            case events.AttemptEnded(trial):
                self.rows.pop(trial.number, None)
            case events.TrialEnded(trial, spent):
                self.rows.pop(trial.number, None)
                self.spent = spent
                self._count(trial)

    def add_row(self, trial: TrialSnapshot, began: float) -> Row:
        row = self.rows[trial.number] = Row(trial, trial.params, began, heard=began)
        self._jobs = max(self._jobs, len(self.rows))
        return row

    def measure(self, row: Row, measurement: Measurement, heard: float) -> None:
        row.measure(measurement)
        row.heard = heard
        self.longest_curve = max(self.longest_curve, len(row.curve))

    def time_left(self, now: float) -> float | None:
        """Until the budget or the timeout is spent, if trials go on as the latest ones went."""
        estimates = []
        if self.timeout is not None and self.began is not None:
            estimates.append(self.began + self.timeout - now)
        if self.n_trials is not None and self._durations and self.spent < self.n_trials:
            usual, remaining = fmean(self._durations), self.n_trials - self.spent
            done = sum(min(now - row.began, usual) for row in self.rows.values())
            estimates.append((remaining * usual - done) / min(self._jobs, remaining))
        return min(estimates, default=None)

    def _count(self, trial: TrialSnapshot) -> None:
        self.outcomes[trial.outcome] += 1
        self.leaders.add(trial)
        # The dates of a trial with several attempts may span the time between two runs.
        timed = trial.record.attempts == 1 and trial.outcome is not Outcome.SKIPPED
        if timed and trial.started and trial.ended:
            self._durations.append((trial.ended - trial.started).total_seconds())
