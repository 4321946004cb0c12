"""Stops a sweep whose command never gives the metric."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from sweeper.access.snapshot import TrialSnapshot
from sweeper.config.settings import Settings
from sweeper.errors import Doubt
from sweeper.scheduler import messages as m
from sweeper.scheduler import policy as p
from sweeper.scheduler.specs import SEARCH, TrialId
from sweeper.scheduler.states import Attempt
from sweeper.study.record import Outcome
from sweeper_workers.protocol.messages import MetricMissing, Report

_TRIALS_WITHOUT = 3
"""A training that diverges may skip its evaluation, so one trial is not enough to tell."""


class MissingMetric(p.Policy):
    """Once any trial has given the metric, a trial that ends without it is only an error."""

    def __init__(self, settings: Settings, trials: Sequence[TrialSnapshot]) -> None:
        self._is_reported = not any(metric.file for metric in settings.metric)
        """Whether a report shows that the metric is given."""
        self._was_given = any(map(self._gave_it, trials))
        self._offers: dict[TrialId, str | None] = {}
        self._without: list[TrialId] = []

    def hear(self, news: p.News, sweep: p.Sweep) -> Iterator[m.Failed]:
        match news:
            case p.Asked(message=Report()):
                self._was_given |= self._is_reported
            case p.Asked(Attempt(trial=trial), MetricMissing(offer=offer)) if trial:
                self._offers[trial.id] = offer
            case m.TrialStored(id, stored) if id.study == SEARCH and not self._was_given:
                self._was_given = self._gave_it(stored)
                if id in self._offers and stored.outcome is Outcome.ERROR:
                    self._without = sorted([*self._without, id])
                    yield from map(m.Failed, self._check(id, stored, sweep))

    def _gave_it(self, trial: TrialSnapshot) -> bool:
        is_reported = self._is_reported and bool(trial.reports)
        return bool(trial.values) or is_reported or trial.outcome is Outcome.DIVERGED

    def _check(self, id: TrialId, trial: TrialSnapshot, sweep: p.Sweep) -> Iterator[Doubt]:
        fix, seen = self._offers[id], f"{id}: {trial.record.reason}"
        if not fix:
            first = self._without[:_TRIALS_WITHOUT]
            # Trials that give up end sooner than the sound ones that began before them.
            is_open = any(each < first[-1] and each not in self._offers for each in sweep.trials)
            if len(first) < _TRIALS_WITHOUT or is_open:
                return
            seen = f"{len(self._without)} trials ended, and none gave the metric:\n  {seen}"
            fix = (
                "Set `metric` to a name that the script gives, or have the script give this one. If"
                " these trials only gave up early, add parameters that work to `enqueue`."
            )
        yield Doubt(f"{seen}\n{fix}", self._without)
