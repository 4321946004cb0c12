"""The standings of a confirmation: which finalist runs next, who is dropped, and who has won.

Everything follows from the plan and from the results of the runs that have ended, so a
confirmation that was killed goes on by reading those again. docs/confirming.md has the method, and
benchmarks/confirmation.py measures its error rates.
"""

from __future__ import annotations

import itertools
import math
import random
import statistics
from collections.abc import Container, Iterable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from sweeper.analysis.paired_statistics import (
    ERROR_RATE,
    Comparison,
    Estimate,
    compare,
    estimate,
    finished,
    is_behind,
    is_constant,
)

_FEWEST_TO_DROP = 3
_DROP_RATE = 0.1
"""Shared by all the looks. A wrong drop loses one of several like finalists, and claims nothing."""
_EARLY_VERDICT_RATE = 0.01
"""Shared by all the looks at which the leader could be called worse than the defaults."""
_LOWEST_DROP_RATE = 0.005
_SHARE_OF_A_LOOK = 0.75
"""The verdict is read before and after the further seeds. Most runs count in both, so two looks at
this share of an error rate together keep that rate, as the benchmark shows."""
_LARGEST_LOSS = 1e150
"""Anything larger is a stand-in for infinity, and its square would overflow."""


class Run(NamedTuple):
    candidate: int
    """The number of the search's trial whose parameters it has."""
    seed: int


@dataclass(frozen=True)
class ConfirmationPlan:
    """What is to be compared, and on which seeds."""

    finalists: tuple[int, ...]
    defaults: int | None
    """The baseline, with which the best finalist is compared."""
    seeds: tuple[int, ...]
    minimize: bool
    further_seeds: tuple[int, ...] = ()
    """For the close candidates of an unclear verdict, as far as dropping others has saved runs."""
    compare: str | None = None
    """The parameter whose values the candidates stand for. Each then runs every seed."""
    earlier_winner: int | None = None
    """A finalist only because it won the last verdict. Luckier single runs must not displace it."""

    @property
    def of_the_search(self) -> tuple[int, ...]:
        """The finalists that the search's own results have chosen."""
        return tuple(number for number in self.finalists if number != self.earlier_winner)

    @property
    def candidates(self) -> tuple[int, ...]:
        return self.finalists if self.defaults is None else (*self.finalists, self.defaults)

    @property
    def most_runs(self) -> int:
        return len(self.candidates) * len(self.seeds)


def most_further_seeds(candidates: int, seeds: int) -> int:
    """What two candidates gain if all the others are dropped as early as can be."""
    return min(seeds, max(0, candidates - 2) * max(0, seeds - _FEWEST_TO_DROP) // 2)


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
    is_against_defaults: bool
    seeds: tuple[int, ...]
    """Those that were run."""

    @property
    def to_use(self) -> Candidate:
        """The winner, unless it is worse, or the defaults did at least as well on these seeds."""
        against, comparison = self.against, self.comparison
        if not against or comparison.verdict == "better":
            return self.winner
        is_behind = comparison.gain.mean <= 0 if comparison.gain else not self.winner.estimate
        keeps_defaults = self.is_against_defaults and against.estimate and is_behind
        return against if comparison.verdict == "worse" or keeps_defaults else self.winner

    @property
    def may_ignore_seed(self) -> bool:
        """Whether no candidate's value changed with the seed. Coarse values can do so by chance."""
        return None not in self.winner.values and all(
            is_constant(each.values) for each in self.candidates
        )


def fresh_seeds(key: object, count: int, used: Container[int]) -> tuple[int, ...]:
    """The first `count` of an endless series that `key` fixes, without the `used` ones.

    They are far apart, because training scripts add the rank or the epoch to a seed.
    """
    generator, seeds = random.Random(f"confirmation {key}"), dict[int, None]()
    while len(seeds) < count:
        if (seed := int(generator.random() * 10**8)) not in used:
            seeds[seed] = None
    return tuple(seeds)


class ConfirmationState:
    """The state of a confirmation, which has one stage or two.

    In the first, each candidate runs the plan's seeds, unless it is dropped for being behind. If
    the verdict is then unclear, the runs that were saved go to the candidates that are left.
    """

    def __init__(
        self,
        plan: ConfirmationPlan,
        ended: Mapping[Run, float | None],
        under_way: Iterable[Run] = (),
    ) -> None:
        """`ended` has each ended run's value, or None if it failed."""
        self._plan, self._ended = plan, ended
        self._sign = 1 if plan.minimize else -1
        self._looks = max(2, len(plan.seeds) - _FEWEST_TO_DROP)
        self._seeds: tuple[int, ...]
        self._take_seeds(plan.seeds)
        self._dropped = set[int]() if plan.compare else self._behind()
        begun = {*ended, *under_way}
        used = sum(Run(number, seed) in begun for number in plan.candidates for seed in plan.seeds)
        self._add_further_seeds(saved=plan.most_runs - used)

    def missing(self) -> list[Run]:
        """The runs that are needed as things stand, in the order in which to start them."""
        wanted = [number for number in self._plan.candidates if number not in self._dropped]
        runs = (Run(number, seed) for seed in self._seeds for number in wanted)
        return [run for run in runs if run not in self._ended]

    def result(self) -> Standings | None:
        """None until no run is missing: a verdict read early would be wrong more often."""
        if self.missing():
            return None
        plan, ranked = self._plan, self._ranked()
        candidates = {n: self._candidate(n) for n in (*ranked, *plan.candidates[len(ranked) :])}
        winner, against = self._pair()
        return Standings(
            winner=candidates[winner],
            against=None if against is None else candidates[against],
            comparison=self.comparison(winner, against),
            candidates=tuple(candidates.values()),
            is_against_defaults=plan.defaults is not None,
            seeds=(*plan.seeds, *plan.further_seeds)[: max(map(len, self._losses.values()))],
        )

    def comparison(self, finalist: int, against: int | None) -> Comparison:
        """A finalist against another candidate, allowing for its having been picked as the best.

        Each of the finalists had a chance to be lucky, so they share the error rate (Bonferroni).
        Against the runner-up, the interval's two ends already allow for either having won.
        """
        if against is None:
            return Comparison("unclear")
        plan, losses = self._plan, self._losses
        tail = ERROR_RATE / 2
        if plan.defaults is not None:
            tail = min(ERROR_RATE / len(plan.finalists), tail - _EARLY_VERDICT_RATE / 2)
        tail *= _SHARE_OF_A_LOOK if plan.further_seeds else 1
        if finalist in self._dropped:
            return compare(losses[finalist], losses[against], min(tail, self._early_verdict_tail))
        rivals = [losses[number] for number in plan.finalists if number not in (finalist, against)]
        return compare(losses[finalist], losses[against], tail, rivals)

    @property
    def _early_verdict_tail(self) -> float:
        return _EARLY_VERDICT_RATE / self._looks

    def _take_seeds(self, seeds: tuple[int, ...]) -> None:
        """Each candidate's losses go up to the first seed whose run has not ended."""
        self._seeds, self._losses = seeds, dict[int, list[float | None]]()
        for number in self._plan.candidates:
            runs = itertools.takewhile(self._ended.__contains__, (Run(number, s) for s in seeds))
            self._losses[number] = [
                self._sign * value if value is not None and abs(value) < _LARGEST_LOSS else None
                for value in map(self._ended.get, runs)
            ]

    def _behind(self) -> set[int]:
        """Only a stable candidate can put another out, so one that fails later brings it back."""
        plan = self._plan
        judged = {n: each for n, each in self._losses.items() if len(each) >= _FEWEST_TO_DROP}
        stable = {number: finished(each) for number, each in judged.items() if None not in each}
        by_early_lead = sorted(filter(stable.__contains__, plan.finalists), key=self._early_loss)
        # The leader goes on, and so does the runner-up if it is the one to beat.
        needed = 2 if plan.defaults is None else 1
        tail = max(_DROP_RATE / self._looks, _LOWEST_DROP_RATE)
        behind = {
            number
            for number in by_early_lead[needed:]
            if any(is_behind(stable[number], other, tail) for other in stable.values())
        }
        if len(by_early_lead) >= needed:
            behind |= judged.keys() - stable.keys() - {plan.defaults}
            leader, tail = by_early_lead[0], self._early_verdict_tail
            if plan.defaults in stable and is_behind(stable[leader], stable[plan.defaults], tail):
                behind.add(leader)
        return {number for number in behind if len(judged[number]) < len(plan.seeds)}

    def _add_further_seeds(self, saved: int) -> None:
        plan = self._plan
        if saved < 2 or not plan.further_seeds or self.missing():
            return
        winner, against = self._pair()
        found = self.comparison(winner, against)
        if found.verdict != "unclear" or not (found.gain and found.gain.interval):
            return
        left = [n for n in self._ranked() if n not in self._dropped and None not in self._losses[n]]
        close = list(dict.fromkeys([winner, against, *left]))[:saved]
        self._dropped = {number for number in plan.candidates if number not in close}
        self._take_seeds((*plan.seeds, *plan.further_seeds[: saved // len(close)]))

    def _pair(self) -> tuple[int, int | None]:
        """The best finalist, and the defaults or else the runner-up."""
        winner, *others = self._ranked()
        defaults = self._plan.defaults
        return winner, next(iter(others), None) if defaults is None else defaults

    def _ranked(self) -> list[int]:
        return sorted(self._plan.finalists, key=self._rank)

    def _rank(self, number: int) -> tuple[int, bool, float]:
        """Dropped finalists are ranked on the seeds that they all have."""
        losses, is_dropped = finished(self._losses[number]), number in self._dropped
        mean = statistics.fmean(losses) if losses else math.inf
        failures = len(self._losses[number]) - len(losses)
        return failures, is_dropped, self._early_loss(number) if is_dropped else mean

    def _early_loss(self, number: int) -> float:
        return sum(finished(self._losses[number][:_FEWEST_TO_DROP]))

    def _candidate(self, number: int) -> Candidate:
        values = tuple(None if loss is None else self._sign * loss for loss in self._losses[number])
        found = None if None in values else estimate(finished(values))
        return Candidate(number, values, found, number in self._dropped)
