"""What a `budget` has spent, and what further training would cost, as the ledger shows it."""

from __future__ import annotations

import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from sweeper.scheduler.ledger import Ledger, Training

FREE_START = 2.0
"""The seconds of start-up that a budget in trainings ignores."""


@dataclass
class Costs:
    """All amounts are in the budget's unit, unless their names say otherwise."""

    ledger: Ledger
    unit: Literal["trainings", "seconds"]
    setting_of_max_step: int | None
    elapsed: float = 0.0
    """The seconds for which the search has run, over all runs."""

    @property
    def given_max_step(self) -> int | None:
        """It says nothing if trials give one value, at their end, which is then step 0."""
        reports_once = self.ledger.complete and not self.ledger.furthest
        return None if reports_once else self.setting_of_max_step

    @property
    def max_step(self) -> int | None:
        """As given, or else the furthest step, once a trial has run to its end."""
        if self.given_max_step is None and self.ledger.complete:
            return self.ledger.furthest
        return self.given_max_step

    @property
    def last_step(self) -> int:
        """The step to plan for, which trials may show to differ from `max_step`."""
        ledger = self.ledger
        if len(ledger.complete) >= 3 and ledger.last_steps == {ledger.furthest}:
            return ledger.furthest
        return max(self.given_max_step or 0, ledger.furthest)

    @property
    def length(self) -> int:
        """The steps of a training that reaches `last_step`."""
        return self.last_step + self.ledger.offset

    @property
    def spent(self) -> float:
        """Until `max_step` is known, this is an upper bound."""
        if self.unit == "seconds":
            return self.elapsed
        ledger = self.ledger
        spent = ledger.steps / self._steps_per_training + len(ledger.silent_complete)
        if not ledger.starts and (whole := self._silent_seconds):
            spent += sum(min(seconds / whole, 1) for seconds in ledger.silent_failed)
        return spent

    def to_finish(self, training: Training | None = None) -> float:
        """What the rest of a trial will cost, or all of a new one."""
        ledger = self.ledger
        if not ledger.starts:
            return 1.0 if self.unit == "trainings" else self._silent_seconds
        progress = ledger.running.get(training.number) if training else None
        steps, start_up = self.length, self._start_up_seconds
        if progress and progress.last_step is not None:
            steps, start_up = self.last_step - progress.last_step, 0.0
        elif (
            training
            and training.steps
            and (training.is_frozen or (progress and progress.is_thawed))
        ):
            steps, start_up = self.last_step - training.steps[-1], 0.0
        elif training and training.steps and ledger.resumes:
            # Until a paused trial has been seen to use a checkpoint, none is trusted to.
            steps = min(steps, self.last_step - training.steps[-1] + ledger.most_redone)
        if self.unit == "trainings":
            return steps / self._steps_per_training
        return steps * self._seconds_per_step(training) + start_up

    @property
    def to_first_report(self) -> float:
        """In trainings."""
        return _median(self.ledger.first_steps) / self._steps_per_training

    def to_next_report(self, training: Training) -> float:
        """In trainings."""
        rest, steps = self.to_finish(training), training.steps
        if not steps:
            return min(rest, self.to_first_report)
        stride = steps[-1] - (steps[-2] if len(steps) > 1 else -self.ledger.offset)
        return rest - max(self.last_step - steps[-1] - stride, 0) / self._steps_per_training

    def start_up_steps(self, slots: int) -> float:
        """How many steps could be trained in the time that it takes to start an attempt."""
        # The first attempts import libraries that later ones inherit, and a busy machine slows any.
        start_ups = self.ledger.start_ups
        is_quick = len(start_ups) <= slots + 1 or start_ups[0] <= FREE_START
        if self.unit == "trainings" and (is_quick or self._start_up_seconds <= FREE_START):
            return 0.0
        return self._start_up_seconds / max(self._seconds_per_step(), 1e-9)

    @property
    def _steps_per_training(self) -> int:
        return max((self.given_max_step or self.ledger.furthest) + self.ledger.offset, 1)

    @property
    def _silent_seconds(self) -> float:
        return statistics.fmean(self.ledger.silent_complete or [0.0])

    def _seconds_per_step(self, training: Training | None = None) -> float:
        ledger = self.ledger
        timed = training if training and training.timed_steps else ledger
        if timed.timed_steps:
            return timed.timed_seconds / timed.timed_steps
        return _median(ledger.start_ups) / max(_median(ledger.first_steps), 1)

    @property
    def _start_up_seconds(self) -> float:
        """What an attempt takes beyond its steps: starting and loading."""
        steps = _median(self.ledger.first_steps) * self._seconds_per_step()
        return max(_median(self.ledger.start_ups) - steps, 0.0)


def _median(ordered: Sequence[float]) -> float:
    return ordered[len(ordered) // 2] if ordered else 0.0
