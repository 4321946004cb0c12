"""Ranks trials by the best value that each had at the milestones: 1, 2, 4, 8, ... steps."""

from __future__ import annotations

import itertools
import math
from bisect import bisect_left, bisect_right, insort
from collections.abc import Iterator
from dataclasses import dataclass, field

from sweeper.scheduler.costs import Costs
from sweeper.scheduler.ledger import Training
from sweeper.study.record import Outcome

PACE_FROM = 0.05
"""The share of a training that a slow starter gets before its pace counts against it."""
PACE_FACTOR = 1.5
"""A trial is given up if this many times its recent pace would not reach the best result."""


@dataclass
class _Curve:
    """A trial's values as losses: those that are maximized have been negated."""

    bests: list[float] = field(default_factory=list)
    """The best loss up to each report."""
    scores: list[float] = field(default_factory=list)
    """The best loss at each milestone that it has reached."""
    has_ended: bool = False


def level_of(training: Training, reports: int | None = None) -> int:
    """Its latest milestone, after so many reports, stands at 2 to this power."""
    steps = training.steps
    if not (count := len(steps) if reports is None else reports) or not training.may_pause:
        return -1
    return (steps[count - 1] + (steps[0] == 0)).bit_length() - 1


class Milestones:
    """A trial that may not pause stands at no milestone, as a poor one would let any trial past."""

    def __init__(self, costs: Costs, *, minimize: bool) -> None:
        self.levels: list[list[tuple[float, int]]] = []
        """For each level, the score and the number of every trial that got there, best first."""
        self._costs, self._trainings = costs, costs.ledger.trainings
        self._sign = 1 if minimize else -1
        self._curves: dict[int, _Curve] = {}
        self._results: list[tuple[float, int]] = []
        self._best_result = math.inf
        for training in self._trainings.values():
            self.update(training)

    def update(self, training: Training) -> None:
        """Take in what the ledger has gained on this trial."""
        curve, number = self._curves.setdefault(training.number, _Curve()), training.number
        for index in range(len(curve.bests), len(training.steps)):
            value = training.values[index]
            loss = self._sign * value if math.isfinite(value) else math.inf
            curve.bests.append(min([loss, *curve.bests[-1:]]))
            while (level := len(curve.scores)) <= level_of(training, index + 1):
                curve.scores.append(curve.bests[-1] if loss < math.inf else loss)
                if level == len(self.levels):
                    self.levels.append(sorted(self._results))
                insort(self.levels[level], (curve.scores[-1], number))
        if curve.has_ended or not (training.outcome.has_ended and curve.bests):
            return
        curve.has_ended = True
        if training.has_result:
            self._best_result = min(self._best_result, curve.bests[-1])
            if training.may_pause:  # A short training still competes with those that run longer.
                self._results.append((curve.bests[-1], number))
                for standings in self.levels[len(curve.scores) :]:
                    insort(standings, self._results[-1])
        elif training.outcome not in (Outcome.PRUNED, Outcome.CANCELLED):
            for standings, score in zip(self.levels, curve.scores, strict=False):
                standings.remove((score, number))
                insort(standings, (math.inf, number))

    def rank(self, training: Training) -> int:
        """How many trials were better at its latest milestone."""
        entry = self._curves[training.number].scores[-1], training.number
        return bisect_left(self.levels[level_of(training)], entry)

    def keeps_pace(self, training: Training) -> bool:
        """Whether it could reach the best result, if each doubling of steps gained what the last
        did, and a good deal more."""
        length, offset = self._costs.length, self._costs.ledger.offset
        steps, bests = training.steps, self._curves[training.number].bests
        at = bisect_left(steps, 2 ** level_of(training) - (steps[0] == 0))
        now = steps[at] + offset
        if at == 0 or now < PACE_FROM * length or self._best_result == math.inf:
            return True
        before = max(bisect_right(steps, now / 2 - offset) - 1, 0)
        doublings = math.log(length / now) / math.log(now / (steps[before] + offset))
        return bests[at] - PACE_FACTOR * (bests[before] - bests[at]) * doublings < self._best_result

    def paused_at(self, level: int, places: int | None = None) -> Iterator[Training]:
        """The paused trials whose latest milestone this is, best first."""
        for _, number in itertools.islice(self.levels[level], places):
            if (training := self._trainings[number]).can_continue and level_of(training) == level:
                yield training
