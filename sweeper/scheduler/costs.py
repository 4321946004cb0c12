"""What a `budget` has spent, and what further training would cost, as the ledger shows it.

A *length* is a number of steps, so it is one more than the last step if steps count from 0.
"""

from __future__ import annotations

import itertools
import statistics
from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from sweeper.scheduler.ledger import Ledger, Training

FREE_START = 2.0
"""The seconds of start-up that a budget in trainings ignores."""
_ABOUT_EQUAL = 1.05


class Plan(NamedTuple):
    """What it would take to finish a trial."""

    cost: float
    end: float
    """The length that it is expected to have."""
    length: int
    """The length that it is planned to have, which sets its milestones."""
    first: float
    """The steps that a trial trains before it can first be paused."""
    per_step: float


@dataclass
class Costs:
    """All amounts are in the budget's unit, unless their names say otherwise."""

    ledger: Ledger
    unit: Literal["trainings", "seconds"]
    setting_of_max_step: int | None
    """None unless `max_step` is a plain number."""
    fixed_length: int | None = None
    """The length of one training if that is None: from an expression, or from the first trial."""
    elapsed: float = 0.0
    """The seconds for which the search has run, over all runs."""
    slots: int = 1
    _shares: list[float] = field(default_factory=list)

    @property
    def reports_once(self) -> bool:
        """Whether trials give one value, at their end, which is then step 0."""
        return bool(self.ledger.complete) and not self.ledger.furthest

    @property
    def given_max_step(self) -> int | None:
        return None if self.reports_once else self.setting_of_max_step

    @property
    def unit_length(self) -> int | None:
        """The length of one training, which does not change once it is known."""
        ledger = self.ledger
        if self.reports_once:
            return 1
        if self.setting_of_max_step is not None:
            return self.setting_of_max_step + ledger.offset
        if self.fixed_length is None and ledger.complete:
            first = min(ledger.complete, key=lambda training: training.number)
            if first.number < min(ledger.running, default=first.number + 1):
                self.fixed_length = first.steps[-1] + ledger.offset
        return self.fixed_length

    @property
    def usual_length(self) -> int:
        """`unit_length`, or the least that it can be."""
        return self.unit_length or max(self.ledger.furthest + self.ledger.offset, 1)

    @property
    def spent(self) -> float:
        """Until `unit_length` is known, this is an upper bound."""
        if self.unit == "seconds":
            return self.elapsed
        ledger = self.ledger
        spent = ledger.steps / self.usual_length + len(ledger.silent_complete)
        if not ledger.starts and (whole := _median(sorted(ledger.silent_complete))):
            spent += sum(min(seconds / whole, 1) for seconds in ledger.silent_failed)
        return spent

    @property
    def lengths_vary(self) -> bool:
        """Whether trials stop themselves, so that the cost of finishing one is a guess."""
        shares = self._shares_trained()
        if not shares or self._agree(shares):
            return False
        return max(shares[-1], 1) > _ABOUT_EQUAL * min(shares[0], 1)

    def to_finish(self, training: Training | None = None) -> float:
        """What the rest of a trial will cost, or all of a new one."""
        ledger = self.ledger
        if not ledger.starts:
            return 1.0 if self.unit == "trainings" else _median(sorted(ledger.silent_complete))
        progress = ledger.running.get(training.number) if training else None
        steps, start_up = self._expected_length(training), self._start_up_seconds
        if progress and progress.last_step is not None:
            steps, start_up = steps - progress.last_step - ledger.offset, 0.0
        elif training and training.steps:
            rest = steps - training.steps[-1] - ledger.offset
            if training.is_frozen or (progress and progress.is_thawed):
                steps, start_up = rest, 0.0
            elif ledger.resumes:
                # Until a paused trial has been seen to use a checkpoint, none is trusted to.
                steps = min(steps, rest + ledger.most_redone)
        return steps * self._per_step(training) + start_up * (self.unit == "seconds")

    def plan_of(self, training: Training | None) -> Plan:
        first = max(_median(self.ledger.first_steps), self.fewest_steps)
        lengths = self._expected_length(training), self._length(training)
        return Plan(self.to_finish(training), *lengths, first, self._per_step(training))

    @property
    def fewest_steps(self) -> float:
        """A budget in trainings does not count start-up, so a slow one sets how long trials run."""
        # The first attempts import libraries that later ones inherit, and a busy machine slows any.
        start_ups = self.ledger.start_ups
        if self.unit == "seconds" or not start_ups or start_ups[0] <= FREE_START:
            return 0.0
        start_up = self._start_up_seconds
        return start_up / max(self._seconds_per_step(), 1e-9) / 2 * (start_up > FREE_START)

    @property
    def to_first_report(self) -> float:
        """In trainings."""
        return statistics.median_high(self.ledger.first_steps or [0]) / self.usual_length

    def to_next_report(self, training: Training) -> float:
        """In trainings."""
        rest, steps = self.to_finish(training), training.steps
        if not steps:
            return min(rest, self.to_first_report)
        left = self._expected_length(training) - steps[-1] - self.ledger.offset
        return rest - max(left - self._stride(training), 0) / self.usual_length

    def seconds_per_training(self) -> float | None:
        ledger = self.ledger
        if not ledger.starts:
            return _median(sorted(ledger.silent_complete)) or None
        if not (self.unit_length and (ledger.timed_steps or ledger.complete)):
            return None
        return self.unit_length * self._seconds_per_step() + self._start_up_seconds

    def seconds_per_repeat(self) -> float:
        """What it takes to run a typical complete trial again."""
        ledger = self.ledger
        steps = ((t.steps[-1] + ledger.offset) * self._seconds_per_step(t) for t in ledger.complete)
        seconds = [each + self._start_up_seconds for each in steps] + ledger.silent_complete
        return statistics.median_low(seconds or [0.0])

    def share_of_next_report(self, training: Training) -> float:
        """How much of its training lies between two reports, or 1 if that is not known."""
        steps = self._stride(training) if training.steps else _median(self.ledger.first_steps)
        return steps / (training.max_step or self.usual_length) or 1

    def _length(self, training: Training | None) -> int:
        """As planned. A new trial is taken to be like the latest ones."""
        ledger = self.ledger
        if self.reports_once:
            return 1
        if training and training.max_step:
            return (ledger.planned_step(training.number, None) or 0) + ledger.offset
        latest = itertools.islice(reversed(ledger.trainings.values()), 10)
        own = [] if training and training.steps else [t.max_step for t in latest if t.max_step]
        return round(statistics.fmean(own)) if own else self.usual_length

    def _expected_length(self, training: Training | None) -> float:
        """From its plan, and from the complete trials that got further along theirs."""
        length, shares = self._length(training), self._shares_trained()
        done = (training.steps[-1] + self.ledger.offset) if training and training.steps else 0
        longer = shares[bisect_right(shares, done / length) :]
        if self._agree(shares) and done <= round(shares[-1] * length):
            return round(shares[-1] * length)
        planned = length if done <= length else 1.5 * done
        if not self.lengths_vary:
            return planned
        return (planned + sum(longer) * length) / (1 + len(longer))

    def _shares_trained(self) -> list[float]:
        """In order, how much of its planned length each complete trial trained."""
        ledger = self.ledger
        if len(self._shares) == len(ledger.complete):
            return self._shares
        shares = sorted((t.steps[-1] + ledger.offset) / self._length(t) for t in ledger.complete)
        self._shares = shares if self.unit_length else []
        return shares

    @staticmethod
    def _agree(shares: Sequence[float]) -> bool:
        return len(shares) >= 3 and shares[0] == shares[-1]

    def _stride(self, training: Training) -> int:
        *_, before, last = [-self.ledger.offset, *training.steps]
        return last - before

    def _per_step(self, training: Training | None) -> float:
        return self._seconds_per_step(training) if self.unit == "seconds" else 1 / self.usual_length

    def _seconds_per_step(self, training: Training | None = None) -> float:
        ledger = self.ledger
        timed = training if training and training.timed_steps else ledger
        if timed.timed_steps:
            return timed.timed_seconds / timed.timed_steps
        return _median(ledger.start_ups) / max(_median(ledger.first_steps), 1)

    @property
    def _start_up_seconds(self) -> float:
        """What an attempt takes beyond its steps: starting and loading."""
        if len(self.ledger.start_ups) <= self.slots and self.ledger.timed_steps:
            return 0.0  # The first attempts may have waited for a download that no other needs.
        steps = _median(self.ledger.first_steps) * self._seconds_per_step()
        return max(_median(self.ledger.start_ups) - steps, 0.0)


def _median(ordered: Sequence[float]) -> float:
    """The lower median, since the first trial may have been slowed by a download."""
    return ordered[(len(ordered) - 1) // 2] if ordered else 0.0
