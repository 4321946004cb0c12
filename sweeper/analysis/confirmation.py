"""Confirmation: which finalist runs on which seed next, who is dropped, and who has won.

Everything follows from the plan and from the results of the runs that have ended, so a
confirmation that was killed goes on by reading those again.
"""

from __future__ import annotations

import itertools
import math
import random
import statistics
from collections.abc import Container, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from sweeper.analysis.comparison import (
    Comparison,
    Estimate,
    compare,
    estimate,
    is_clearly_behind,
    is_constant,
)

_SEEDS_FOR_EARLY_LEAD = 3
_LARGEST_LOSS = 1e150
"""Anything larger is a stand-in for infinity, and its square would overflow."""


class Run(NamedTuple):
    candidate: int
    """The number of the search's trial whose parameters it has."""
    seed: int


@dataclass(frozen=True)
class ConfirmationPlan:
    """What is to be compared. The search's own values play no part from here on."""

    finalists: tuple[int, ...]
    defaults: int | None
    seeds: tuple[int, ...]
    minimize: bool

    @property
    def candidates(self) -> tuple[int, ...]:
        return self.finalists if self.defaults is None else (*self.finalists, self.defaults)


@dataclass(frozen=True)
class Candidate:
    number: int
    values: tuple[float | None, ...]
    """In the order of the seeds, with None for a run that failed. Fewer if it was dropped."""
    estimate: Estimate | None
    """None for an unstable candidate, which is one with a failed run."""
    dropped: bool


@dataclass(frozen=True)
class Standings:
    winner: Candidate
    against: Candidate | None
    comparison: Comparison
    candidates: tuple[Candidate, ...]
    """The finalists from best to worst, and then the defaults."""
    is_against_defaults: bool = False

    @property
    def to_use(self) -> Candidate:
        """The winner, unless what it was compared with did better, clearly or not."""
        against, comparison = self.against, self.comparison
        if not against or comparison.verdict == "better":
            return self.winner
        is_behind = comparison.gain.mean <= 0 if comparison.gain else not self.winner.estimate
        keeps = comparison.verdict == "worse" or (is_behind and against.estimate)
        return against if keeps and self.is_against_defaults else self.winner

    @property
    def ignores_seed(self) -> bool:
        """Whether the seed made no difference to the two that are compared."""
        pair = filter(None, (self.winner, self.against))
        return None not in self.winner.values and all(is_constant(one.values) for one in pair)


def fresh_seeds(key: object, count: int, used: Container[int]) -> tuple[int, ...]:
    """The first `count` of an endless series that `key` fixes, without the `used` ones.

    They are far apart, because training scripts add the rank or the epoch to a seed.
    """
    generator, seeds = random.Random(f"confirmation {key}"), dict[int, None]()
    while len(seeds) < count:
        if (seed := int(generator.random() * 10**8)) not in used:
            seeds[seed] = None
    return tuple(seeds)


class Confirmation:
    """The state of a confirmation. `ended` has each ended run's value, or None if it failed."""

    def __init__(self, plan: ConfirmationPlan, ended: Mapping[Run, float | None]) -> None:
        self._plan, self._ended = plan, ended
        self._sign = 1 if plan.minimize else -1
        self._losses = {number: self._losses_of(number) for number in plan.candidates}
        self._dropped = self._clearly_behind()

    def missing(self) -> list[Run]:
        """The runs that are still needed, in the order in which to start them."""
        wanted = [number for number in self._plan.candidates if number not in self._dropped]
        runs = (Run(number, seed) for seed in self._plan.seeds for number in wanted)
        return [run for run in runs if run not in self._ended]

    def result(self) -> Standings | None:
        """None until no run is missing: a verdict read early would be wrong more often."""
        if self.missing():
            return None
        plan = self._plan
        ranked = sorted(plan.finalists, key=self._rank)
        order = [*ranked, *plan.candidates[len(ranked) :]]
        candidates = {number: self._candidate(number) for number in order}
        winner, against = ranked[0], plan.defaults
        # Against the runner-up, the interval's two ends already allow for either having won.
        picked_from = 1 if against is None else len(ranked)
        if against is None and len(ranked) > 1:
            against = ranked[1]
        everyone = tuple(candidates.values())
        if against is None:
            return Standings(candidates[winner], None, Comparison("unclear"), everyone)
        comparison = compare(self._losses[winner], self._losses[against], picked_from=picked_from)
        return Standings(
            candidates[winner], candidates[against], comparison, everyone, plan.defaults is not None
        )

    def _losses_of(self, number: int) -> list[float | None]:
        """Up to the first seed whose run has not ended."""
        runs = (Run(number, seed) for seed in self._plan.seeds)
        values = map(self._ended.get, itertools.takewhile(self._ended.__contains__, runs))
        return [
            self._sign * value if value is not None and abs(value) < _LARGEST_LOSS else None
            for value in values
        ]

    def _finished(self, number: int) -> list[float]:
        return [loss for loss in self._losses[number] if loss is not None]

    def _clearly_behind(self) -> set[int]:
        """Only a stable finalist can put another out, so one that fails later brings it back."""
        stable = {
            number: self._finished(number)
            for number in self._plan.finalists
            if len(losses := self._losses[number]) >= _SEEDS_FOR_EARLY_LEAD and None not in losses
        }
        by_early_lead = sorted(stable, key=lambda n: sum(stable[n][:_SEEDS_FOR_EARLY_LEAD]))
        # The winner needs every seed, and so does the runner-up if it is the one to beat.
        needed = 2 if self._plan.defaults is None else 1
        return {
            number
            for number in by_early_lead[needed:]
            if len(stable[number]) < len(self._plan.seeds)
            and any(is_clearly_behind(stable[number], other) for other in stable.values())
        }

    def _rank(self, number: int) -> tuple[int, bool, float]:
        finished = self._finished(number)
        failures = len(self._losses[number]) - len(finished)
        mean = statistics.fmean(finished) if finished else math.inf
        return failures, number in self._dropped, mean

    def _candidate(self, number: int) -> Candidate:
        values = tuple(None if loss is None else self._sign * loss for loss in self._losses[number])
        finished = [value for value in values if value is not None]
        stable = len(finished) == len(values)
        return Candidate(
            number, values, estimate(finished) if stable else None, number in self._dropped
        )
