"""Ends the search at `n_trials`, `timeout`, `target` or `study.stop()`, or after many failures."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence

from sweeper.access.snapshot import TrialSnapshot, count_spent
from sweeper.config.settings import Settings
from sweeper.scheduler import messages as m
from sweeper.scheduler import policy as p
from sweeper.scheduler.specs import SEARCH, Continue, TrialSpec, Work
from sweeper.study.record import Outcome
from sweeper.views.events import Notice

MAX_SKIPS = 300


class SearchLimits(p.Policy):
    """Keeps count of the search's trials, and admits no work beyond its limits."""

    def __init__(self, settings: Settings, trials: Sequence[TrialSnapshot], began: float) -> None:
        self.is_timed_out = False
        self._settings, self._began = settings, began
        own = sum(not trial.outcome.has_ended for trial in trials if trial.folder)
        self.taken = count_spent(trials) + own
        """The trials that have a place in `n_trials`, whether they have ended or not."""
        self._sign = 1 if settings.direction[0] == "minimize" else -1
        self._best = min(map(self._loss, trials), default=math.inf)
        self._has_success = any(trial.values for trial in trials)
        self._is_stopped = self._has_assigned = False
        self._faults_in_a_row = self._failures = self.skips_in_a_row = 0

    def has_room(self, ahead: int) -> bool:
        """Whether a new trial may start, after this many others."""
        return not self._has_enough and self.taken + ahead < (self._settings.n_trials or math.inf)

    def admits(self, work: Work, ahead: Sequence[TrialSpec], sweep: p.Sweep) -> bool:
        if (work.trial if isinstance(work, Continue) else work).study != SEARCH:
            return True
        if self.is_timed_out:
            return False
        if isinstance(work, Continue):
            is_paused = sweep.trials[work.trial].record.outcome is Outcome.PAUSED
            return not (is_paused and self._settings.budget and self._has_enough)
        others = sum(spec.study == SEARCH and spec.replaces is None for spec in ahead)
        return work.is_owed or work.replaces is not None or self.has_room(others)

    def hear(self, news: p.News, sweep: p.Sweep) -> Iterator[p.Order]:
        match news:
            case p.TrialCreated(spec=spec) if spec.study == SEARCH:
                self.taken += spec.replaces is None
            case p.TrialChanged(trial) if trial.id.study == SEARCH:
                yield from self._count(trial.record.outcome)
            case m.TrialStored(id, trial) if id.study == SEARCH:
                self._best = min(self._best, self._loss(trial))
            case m.Surveyed(study, is_stopped=is_stopped) if study == SEARCH:
                self._is_stopped = is_stopped
            case m.Assigned():
                self._has_assigned = True
            case m.Steered(settings):
                self._settings = settings
                self.is_timed_out &= self._is_late(sweep)
            # As in Optuna, even the shortest `timeout` lets one trial run.
            case m.Tick() if self._has_assigned and not self.is_timed_out and self._is_late(sweep):
                self.is_timed_out = True
                if all(attempt.study == SEARCH for attempt in sweep.attempts.values()):
                    told = "`timeout` has passed: running trials finish, and no more start"
                    yield Notice(told, warning=False)

    @property
    def _has_enough(self) -> bool:
        target = self._settings.target
        return self._is_stopped or (target is not None and self._best <= self._sign * target)

    def _is_late(self, sweep: p.Sweep) -> bool:
        return sweep.now >= self._began + (self._settings.timeout or math.inf)

    def _loss(self, trial: TrialSnapshot) -> float:
        return self._sign * trial.values[0] if trial.values and trial.feasible else math.inf

    def _count(self, outcome: Outcome) -> Iterator[p.GiveUp]:
        if outcome is Outcome.PAUSED:  # It has trained, so the sweep is not failing.
            self._faults_in_a_row = self._failures = 0
        elif outcome.is_counted:
            self._has_success |= outcome is Outcome.COMPLETE
            self._faults_in_a_row = self._faults_in_a_row + 1 if outcome.is_fault else 0
            self._failures += outcome.is_failure
            self.skips_in_a_row = 0
        elif outcome.has_ended:
            self.taken -= 1
            self.skips_in_a_row += outcome is Outcome.SKIPPED
        most, see = self._settings.max_failures, "(see `max_failures`)"
        # Skipping through the points of a grid ends by itself.
        if self.skips_in_a_row >= MAX_SKIPS and not self._settings.is_grid:
            why = (
                f"nothing fits in memory: {MAX_SKIPS} draws in a row were each known or "
                "predicted to be too large; allow smaller values in the space, or add a fallback"
            )
            yield p.GiveUp(why, halts=False)
        elif 0 < most <= self._faults_in_a_row:
            yield p.GiveUp(f"gave up after {self._faults_in_a_row} failures in a row {see}", True)
        elif 0 < 4 * most <= self._failures and not self._has_success:
            yield p.GiveUp(f"gave up after {self._failures} failures and no success {see}", True)
