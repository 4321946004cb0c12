"""How much a sweep may still do, and when it should give up."""

from __future__ import annotations

import math
from bisect import bisect_left, bisect_right
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal

from sweeper.scheduler.messages import Supply
from sweeper.scheduler.policies.budgeted import BudgetedSearch, Continue, Draw
from sweeper.study.record import AttemptSummary, Outcome
from sweeper.study.snapshot import TrialSnapshot

RANDOM_AFTER_SKIPS = 10
MAX_SKIPS = 300

_AS_SEARCHED: dict[Outcome, Literal["paused", "complete", "pruned", "interrupted", "cancelled"]] = {
    Outcome.PAUSED: "paused",
    Outcome.COMPLETE: "complete",
    Outcome.PRUNED: "pruned",
    Outcome.CANCELLED: "cancelled",
    Outcome.RUNNING: "interrupted",
    Outcome.INTERRUPTED: "interrupted",
}


@dataclass
class Budget:
    """What is spent of `n_trials`, `budget` and `max_failures`, and what that leaves to do."""

    n_trials: int | None = None
    max_failures: int = 0
    spent: int = 0
    """The ended trials that count against `n_trials`, over all runs."""
    has_success: bool = False
    supply: Supply = field(default_factory=Supply)
    search: BudgetedSearch | None = None
    """With the setting `budget`, it keeps count of that and chooses the work."""
    seconds: float = 0.0
    """How long the sweep has run under a `budget`, over all runs."""
    # These three count within this run.
    faults_in_a_row: int = 0
    failures: int = 0
    skips_in_a_row: int = 0

    def count(self, outcome: Outcome) -> None:
        """Take note of a trial that has ended."""
        if not outcome.is_counted:
            self.skips_in_a_row += outcome is Outcome.SKIPPED
            return
        self.spent += 1
        self.has_success |= outcome is Outcome.COMPLETE
        self.faults_in_a_row = self.faults_in_a_row + 1 if outcome.is_fault else 0
        self.failures += outcome.is_failure
        self.skips_in_a_row = 0

    def note_pause(self) -> None:
        """A trial that pauses has trained, so the sweep is not failing."""
        self.faults_in_a_row = self.failures = 0

    def draws_left(self, unfinished: int) -> float:
        """How many new trials are still to be started, beside the unfinished ones."""
        supply = self.supply
        left = math.inf if self.n_trials is None else self.n_trials - self.spent - unfinished
        if supply.points is not None:
            left = min(left, supply.points + supply.enqueued + supply.added)
        return supply.repeats + max(supply.added, 0 if supply.stopped else left)

    def next_work(self, unfinished: int, promised: int) -> Continue | Draw | None:
        """What a free slot is to do, beside the `promised` new trials that are not yet drawn."""
        search, supply = self.search, self.supply
        may_draw = self.draws_left(unfinished) > promised
        if not search or supply.stopped or supply.added > promised:
            return Draw() if may_draw else None
        is_asked_for = supply.enqueued + supply.repeats > promised
        if may_draw and is_asked_for and search.spent < search.total:
            return Draw()
        search.may_draw = may_draw
        return search.next_work(promised)

    def elapse(self, seconds: float) -> None:
        if self.search:
            self.seconds += seconds
            self.search.elapse(seconds)

    def spending(self) -> dict[str, float]:
        """What is spent, by unit, as it is stored."""
        search = self.search
        assert search
        if search.unit == "trainings":
            return {"trainings": round(search.spent, 4), "seconds": self.seconds}
        # A resume knows the attempts' times less exactly than their own run did, so it might
        # find room for one more trial in a sweep that has finished.
        return {"seconds": self.seconds} | ({"used_up": search.total} if search.is_used_up else {})

    def restore_spending(self, stored: Mapping[str, float]) -> None:
        """Take up what `spending` returned in an earlier run."""
        assert self.search
        self.elapse(stored.get("seconds", 0.0))
        if self.search.unit == "seconds":
            self.search.used_up_total = stored.get("used_up", 0.0)

    def replay(self, trial: TrialSnapshot, reports: Mapping[int, float]) -> None:
        """Tell the search of a trial from an earlier run, as if it had happened in this one."""
        assert self.search
        history = trial.record.history or (_guess_attempt(trial, reports),)
        steps = sorted(reports)
        for attempt in history:
            self.search.began(trial.number, protected=trial.record.is_users_choice)
            first, last = attempt.first_step, attempt.last_step
            if first is not None and last is not None:
                pace = (attempt.last_report - attempt.first_report) / max(1, last - first)
                for step in steps[bisect_left(steps, first) : bisect_right(steps, last)]:
                    seconds = attempt.first_report + pace * (step - first)
                    self.search.reported(trial.number, step, reports[step], seconds)
            if attempt.is_free:
                self.search.refund(trial.number)
            self.note_end(trial.number, attempt.outcome, attempt.seconds, feasible=trial.feasible)
        if trial.outcome is not history[-1].outcome and not history[-1].outcome.has_ended:
            self.note_end(trial.number, trial.outcome)

    def note_end(
        self, number: int, outcome: Outcome, seconds: float = 0.0, *, feasible: bool = True
    ) -> None:
        """Tell the search how an attempt, or a trial that was waiting, has ended."""
        if self.search:
            is_void = outcome is Outcome.COMPLETE and not feasible
            self.search.ended(
                number, "bad" if is_void else _AS_SEARCHED.get(outcome, "bad"), seconds
            )

    @property
    def sampler_is_stuck(self) -> bool:
        return self.skips_in_a_row >= RANDOM_AFTER_SKIPS

    def why_give_up(self) -> str | None:
        # Skipping through the points of a grid ends by itself.
        if self.skips_in_a_row >= MAX_SKIPS and self.supply.points is None:
            return (
                f"nothing fits in memory: {MAX_SKIPS} draws in a row were each known or "
                "predicted to be too large; allow smaller values in the space, or add a fallback"
            )
        if 0 < self.max_failures <= self.faults_in_a_row:
            return f"gave up after {self.faults_in_a_row} failures in a row (see `max_failures`)"
        if 0 < 4 * self.max_failures <= self.failures and not self.has_success:
            return f"gave up after {self.failures} failures and no success (see `max_failures`)"
        return None


def _guess_attempt(trial: TrialSnapshot, reports: Mapping[int, float]) -> AttemptSummary:
    """Estimate what a trial spent that ran before the study had a `budget`."""
    started, ended = trial.started, trial.ended
    seconds = (ended - started).total_seconds() if started and ended else 0.0
    return AttemptSummary(
        outcome=trial.outcome,
        seconds=seconds,
        first_step=min(reports, default=None),
        last_step=max(reports, default=None),
        first_report=seconds / max(1, len(reports)),
        last_report=seconds,
    )
