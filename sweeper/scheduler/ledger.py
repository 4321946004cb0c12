"""The ledger: what each attempt of a study has reported, and the steps and seconds that it took.

A resume replays the stored attempts, so nothing here depends on the order of different trials.
"""

from __future__ import annotations

import math
from bisect import bisect_left, bisect_right, insort
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

from sweeper.access.snapshot import TrialSnapshot
from sweeper.study.record import AttemptSummary, Outcome

_NON_FINITE_TO_PRUNE = 3


@dataclass
class Progress:
    """How far a running attempt has got. Times are seconds since it was started."""

    after_pause: bool = False
    """It is a new process for a paused trial."""
    reports_before: int = 0
    stored_step: int | None = None
    """The last step that earlier attempts reported."""
    origin: int = 0
    """The step from which it took up its training."""
    first_step: int | None = None
    last_step: int | None = None
    first_time: float = 0.0
    last_time: float = 0.0
    last_value: float | None = None
    non_finite_in_a_row: int = 0
    is_thawed: bool = False
    """The attempt was frozen before, and all of this is since its thaw."""

    @property
    def is_catching_up(self) -> bool:
        stored, step = self.stored_step, self.last_step
        return stored is not None and (step is None or step <= stored)

    @property
    def has_diverged(self) -> bool:
        return self.non_finite_in_a_row >= _NON_FINITE_TO_PRUNE

    def summary(self, outcome: Outcome, seconds: float, *, is_free: bool = False) -> AttemptSummary:
        return AttemptSummary(
            outcome=outcome,
            seconds=round(seconds, 3),
            first_step=self.first_step,
            last_step=self.last_step,
            first_report=round(self.first_time, 3),
            last_report=round(self.last_time, 3),
            is_free=is_free,
            is_thawed=self.is_thawed,
        )


@dataclass(eq=False)
class Training:
    """One trial's learning curve, over all its attempts."""

    number: int
    may_pause: bool = True
    max_step: int | None = None
    """Its own length, if it has one. Steps that count from 0 may end one short of it."""
    outcome: Outcome = Outcome.RUNNING
    is_feasible: bool = True
    is_frozen: bool = False
    is_stuck: bool = False
    """It paused without getting any further, and might do so for ever."""
    steps: list[int] = field(default_factory=list)
    values: list[float] = field(default_factory=list)
    timed_steps: int = 0
    timed_seconds: float = 0.0

    @property
    def has_result(self) -> bool:
        return self.outcome is Outcome.COMPLETE and self.is_feasible

    @property
    def can_continue(self) -> bool:
        return self.outcome is Outcome.PAUSED and not self.is_stuck


@dataclass
class Ledger:
    """The attempts of one study, with the totals that costs are worked out from."""

    trainings: dict[int, Training] = field(default_factory=dict)
    running: dict[int, Progress] = field(default_factory=dict)
    complete: list[Training] = field(default_factory=list)
    """The trials that have a result, and reported on their way."""
    last_steps: set[int] = field(default_factory=set)
    """The steps at which the `complete` trials ended."""
    shortfalls: Counter[int] = field(default_factory=Counter)
    """How many of them ended so many steps short of a length of their own."""
    furthest: int = 0
    offset: int = 0
    """1 if steps count from 0, so that step 9 ends the tenth."""
    starts: int = 0
    """The attempts that reported from the first step on."""
    pauses: int = 0
    failures: int = 0
    timed_steps: int = 0
    timed_seconds: float = 0.0
    start_ups: list[float] = field(default_factory=list)
    """In order, the seconds that attempts took until their first report, and to save."""
    first_steps: list[int] = field(default_factory=list)
    """In order, the steps that attempts took until their first report."""
    silent_complete: list[float] = field(default_factory=list)
    silent_failed: list[float] = field(default_factory=list)
    """These two lists have the seconds of each trial that never reported."""
    restarts: int = 0
    resumes: int = 0
    """After a pause, how many attempts began again, and how many used a checkpoint."""
    redone: int = 0
    most_redone: int = 0
    _steps: int = 0
    _copies: dict[int, Ledger] = field(default_factory=dict)
    """With `compare`, by trial: the ledger of its value, which gets each of its entries too."""

    @classmethod
    def of(cls, trials: Iterable[TrialSnapshot]) -> Ledger:
        """The ledger of the trials that this folder's earlier runs have stored."""
        ledger = cls()
        for trial in trials:
            if trial.folder and trial.outcome not in (Outcome.SKIPPED, Outcome.DOUBTED):
                ledger._replay(trial)
        return ledger

    @property
    def steps(self) -> int:
        """All that have been trained."""
        return self._steps + self.offset * self.starts

    # In these methods, `max_step` is the setting if that is a number. A trial's own length wins.

    def final_step(self, own: int | None, max_step: int | None) -> int | None:
        """The step at which a trial of this `own` length is sure to end, if that is known."""
        if own is not None:
            is_one_short = self.offset and self.shortfalls[1] == self.shortfalls.total() >= 2
            return own - 1 if is_one_short else own
        is_agreed = len(self.complete) >= 2 and len(self.last_steps) == 1
        is_agreed &= all(copy.complete for copy in self._copies.values())
        return self.furthest if is_agreed and self.furthest in self.last_steps else max_step

    def planned_step(self, number: int, max_step: int | None) -> int | None:
        """The last step that the trial is expected to report, unless it stops early.

        `range(epochs)` ends at `epochs - 1`. So steps that count from 0 are taken to end one short
        of the length, until a trial has ended at its very length.
        """
        if (own := self.trainings[number].max_step) is not None:
            return own - (0 if self.shortfalls[0] else self.offset)
        return max_step and max_step - (0 if max_step in self.last_steps else self.offset)

    def is_at_end(self, number: int, max_step: int | None) -> bool:
        """Whether the trial has got as far as it can be expected to, or further."""
        if copy := self._copies.get(number):  # Each value of `compare` may have its own length.
            return copy.is_at_end(number, max_step)
        training, planned = self.trainings[number], self.planned_step(number, max_step)
        *_, before, last = [-self.offset, -self.offset, *training.steps]
        if planned is not None and 2 * last - before > planned:
            return True
        return training.max_step is None and self._all_ended_at(last)

    def is_last_report(self, number: int, max_step: int | None) -> bool:
        """Whether no report is expected after its latest, so that a pause would save nothing.

        Nothing is known of the end of a trial that has passed its length.
        """
        training = self.trainings[number]
        if not (training.steps and self.is_at_end(number, max_step)):
            return False
        last, length = training.steps[-1], training.max_step or max_step
        return length is None or last <= length or self._all_ended_at(last)

    def _all_ended_at(self, step: int) -> bool:
        return self.last_steps == {step} and step == self.furthest

    def copy_to(self, other: Ledger, number: int) -> None:
        """From now on, all that this trial does is also entered in the other ledger."""
        self._copies[number] = other
        if number in self.running:
            other.began(number, may_pause=self.trainings[number].may_pause)

    def set_max_step(self, number: int, max_step: int | None) -> None:
        self.trainings[number].max_step = max_step
        if copy := self._copies.get(number):
            copy.set_max_step(number, max_step)

    def set_frozen(self, number: int, *, is_frozen: bool) -> None:
        self.trainings[number].is_frozen = is_frozen
        if copy := self._copies.get(number):
            copy.set_frozen(number, is_frozen=is_frozen)

    def began(self, number: int, *, may_pause: bool = True, is_thawed: bool = False) -> Progress:
        if copy := self._copies.get(number):
            copy.began(number, may_pause=may_pause, is_thawed=is_thawed)
        training = self.trainings.setdefault(number, Training(number, may_pause))
        steps, after_pause = training.steps, training.can_continue and not is_thawed
        self.running[number] = progress = Progress(
            after_pause, len(steps), steps[-1] if steps else None, is_thawed=is_thawed
        )
        training.outcome, training.is_frozen = Outcome.RUNNING, False
        return progress

    def reported(self, number: int, step: int, value: float, seconds: float) -> None:
        if copy := self._copies.get(number):
            copy.reported(number, step, value, seconds)
        training, progress = self.trainings[number], self.running[number]
        progress.last_value, is_finite = value, math.isfinite(value)
        progress.non_finite_in_a_row = 0 if is_finite else progress.non_finite_in_a_row + 1
        if progress.last_step is None:
            progress.first_step, progress.first_time = step, seconds
            self._find_origin(training, progress, step)
        elif step > progress.last_step:
            steps, gap = step - progress.last_step, seconds - progress.last_time
            self._steps += steps
            for timed in (self, training):
                timed.timed_steps += steps
                timed.timed_seconds += gap
        else:
            return
        progress.last_step, progress.last_time = step, seconds
        self._extend(training, step, value)

    def charge_unreported(self, number: int, steps: int) -> None:
        """A command trains on until the signal that stops it arrives."""
        if copy := self._copies.get(number):
            copy.charge_unreported(number, steps)
        self._steps += steps

    def ended(
        self,
        number: int,
        outcome: Outcome,
        seconds: float = 0.0,
        *,
        is_feasible: bool = True,
        is_free: bool = False,
    ) -> None:
        """An attempt ends, or a trial that has none."""
        if copy := self._copies.get(number):
            copy.ended(number, outcome, seconds, is_feasible=is_feasible, is_free=is_free)
        training = self.trainings.setdefault(number, Training(number))
        progress = self.running.pop(number, None)
        training.outcome, training.is_feasible = outcome, is_feasible
        if progress and progress.first_step is not None and progress.last_step is not None:
            if not progress.is_thawed:
                insort(self.start_ups, progress.first_time)
                insort(self.first_steps, max(progress.first_step - max(progress.origin, 0), 1))
            self._steps -= (progress.last_step - progress.origin) * is_free
        if outcome is Outcome.PAUSED:
            self.pauses += 1
            if progress and len(training.steps) == progress.reports_before:
                training.is_stuck = True
                self.silent_failed.append(0.0)  # So a budget does not draw such trials for ever.
        elif training.has_result and training.steps:
            self.complete.append(training)
            self.last_steps.add(training.steps[-1])
            if training.max_step is not None:
                self.shortfalls[training.max_step - training.steps[-1]] += 1
        elif training.has_result:
            self.silent_complete.append(seconds)
        elif outcome.is_counted:
            self.failures += 1
            self.silent_failed += [] if training.steps else [seconds]

    def _replay(self, trial: TrialSnapshot) -> None:
        number, reports = trial.number, trial.reports
        history, steps = trial.record.history or (_estimated(trial, reports),), sorted(reports)
        self.trainings[number] = Training(number, trial.record.may_pause, trial.record.max_step)
        self.charge_unreported(number, trial.record.unreported_steps)
        for attempt in history:
            self.began(number, is_thawed=attempt.is_thawed)
            first, last = attempt.first_step, attempt.last_step
            if first is not None and last is not None:
                self.reported(number, first, reports.get(first, math.nan), attempt.first_report)
                for step in steps[bisect_left(steps, first) : bisect_left(steps, last)]:
                    self._extend(self.trainings[number], step, reports[step])
                self.reported(number, last, reports.get(last, math.nan), attempt.last_report)
            outcome, seconds = attempt.outcome, attempt.seconds
            self.ended(
                number, outcome, seconds, is_feasible=trial.feasible, is_free=attempt.is_free
            )
        training = self.trainings[number]
        for step in steps[bisect_right(steps, max(training.steps[-1:], default=-1)) :]:
            self._extend(training, step, reports[step])
        if trial.outcome is not training.outcome and not training.outcome.has_ended:
            self.ended(number, trial.outcome)

    def _extend(self, training: Training, step: int, value: float) -> None:
        """Like Optuna, this keeps a step's first value."""
        if not training.steps or step > training.steps[-1]:
            training.steps.append(step)
            training.values.append(value)
            self.furthest = max(self.furthest, step)

    def _find_origin(self, training: Training, progress: Progress, step: int) -> None:
        """An attempt's first report shows where it took up its training."""
        earlier = bisect_left(training.steps, step)
        origin = training.steps[earlier - 1] if earlier else 0
        self._steps += step - origin
        progress.origin = origin - (step == 0)
        self.starts += not earlier
        self.offset |= step == 0
        if progress.after_pause and training.steps:
            self.restarts += not earlier
            self.resumes += bool(earlier)
            redone = training.steps[-1] - progress.origin
            self.redone += redone
            self.most_redone = max(self.most_redone, redone)


def _estimated(trial: TrialSnapshot, reports: Mapping[int, float]) -> AttemptSummary:
    """Before format 3, attempts were stored only under a `budget`."""
    seconds = trial.seconds or 0.0
    return AttemptSummary(
        outcome=trial.outcome,
        seconds=seconds,
        first_step=min(reports, default=None),
        last_step=max(reports, default=None),
        first_report=seconds / max(1, len(reports)),
        last_report=seconds,
    )
