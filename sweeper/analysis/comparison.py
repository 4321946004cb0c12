"""The statistics of confirmation: is one setting better than another, over the same seeds?

All values here are losses, so less is better. docs/confirming.md explains the method.
"""

from __future__ import annotations

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from itertools import pairwise
from typing import Literal

Conclusion = Literal["better", "worse", "unclear"]

ERROR_RATE = 0.05
MOST_MORE_SEEDS = 100
_POWER = 0.8
_FEWEST_TO_DROP = 3
_DROP_ERROR_RATE = 0.005
"""Low, because the question is asked again after every seed."""


@dataclass(frozen=True)
class Estimate:
    mean: float
    margin: float | None
    """Half the width of the 95% interval. None if the values say nothing about their noise."""

    @property
    def interval(self) -> tuple[float, float] | None:
        return None if self.margin is None else (self.mean - self.margin, self.mean + self.margin)


@dataclass(frozen=True)
class Comparison:
    verdict: Conclusion
    gain: Estimate | None = None
    """None if a run failed, since a mean over the others would hide that failure."""
    more_seeds: int | None = None
    """About how many more would settle an unclear verdict. None if over `MOST_MORE_SEEDS`."""


def estimate(values: Sequence[float]) -> Estimate:
    """The mean, with Student's interval."""
    if is_constant(values):
        return Estimate(values[0], None)
    margin = _margin(_spread(values), len(values), ERROR_RATE / 2)
    return Estimate(statistics.fmean(values), margin)


def is_constant(values: Sequence[float | None]) -> bool:
    return len(set(values)) == 1


def compare(
    winner: Sequence[float | None], other: Sequence[float | None], *, picked_from: int
) -> Comparison:
    """Compares two settings seed by seed. None stands for a run that failed.

    The winner is the best of `picked_from` on these very seeds, which gave it that many chances to
    be lucky. So each end of the interval may be wrong only that share of the time (Bonferroni).
    One end is enough to count, as a pick is much more often too good than too bad.
    """
    tail = ERROR_RATE / max(picked_from, 2)
    ours, theirs = ([loss for loss in side if loss is not None] for side in (winner, other))
    if None in (*winner, *other):
        return Comparison(_verdict_by_rank(winner, other, tail))
    mean, spread = _differences(theirs, ours)
    if is_constant(winner) and is_constant(other):
        return Comparison("unclear", Estimate(mean, None))
    gain = Estimate(mean, margin := _margin(spread, len(ours), tail))
    if abs(mean) > margin:
        return Comparison("better" if mean > 0 else "worse", gain)
    return Comparison("unclear", gain, _more_seeds(abs(mean), spread, len(ours), tail))


def is_clearly_behind(losses: Sequence[float], leader: Sequence[float]) -> bool:
    """A one-sided paired t-test, on as many seeds as both have."""
    count = min(len(losses), len(leader))
    losses, leader = losses[:count], leader[:count]
    if count < _FEWEST_TO_DROP or (is_constant(losses) and is_constant(leader)):
        return False
    mean, spread = _differences(losses, leader)
    return mean > _margin(spread, count, _DROP_ERROR_RATE)


def _differences(first: Sequence[float], second: Sequence[float]) -> tuple[float, float]:
    """The mean and the standard deviation of the first minus the second, seed by seed."""
    gaps = [a - b for a, b in zip(first, second, strict=True)]
    spread = _spread(gaps)
    if not is_constant(first) and spread < 1e-6 * _spread(first):
        # A metric that moves in steps, as an accuracy does, can give equal gaps by chance. They
        # are then no more exact than the difference of two values that are rounded to such steps.
        step = min(high - low for low, high in pairwise(sorted(set(first))))
        spread = step / math.sqrt(6)
    return statistics.fmean(gaps), spread


def _spread(values: Sequence[float]) -> float:
    """The sample's standard deviation. `statistics.stdev` is exact, and slow."""
    return math.dist(values, [statistics.fmean(values)] * len(values)) / math.sqrt(len(values) - 1)


def _margin(spread: float, count: int, tail: float) -> float:
    return _quantile(count - 1, tail) * spread / math.sqrt(count)


@cache
def _quantile(degrees_of_freedom: int, tail: float) -> float:
    # Imported late, and not from scipy.stats, which would add a second to `sweep status`.
    from scipy.special import stdtrit

    return float(stdtrit(degrees_of_freedom, 1 - tail))


def _more_seeds(gap: float, spread: float, count: int, tail: float) -> int | None:
    """How many more would show a true gap of this size four times out of five."""
    for total in range(count + 1, count + MOST_MORE_SEEDS + 1):
        if gap > _margin(spread, total, tail) + _margin(spread, total, 1 - _POWER):
            return total - count
    return None


def _verdict_by_rank(
    winner: Sequence[float | None], other: Sequence[float | None], tail: float
) -> Conclusion:
    """A failed run has no value, but it has a rank: the last. This is Mann and Whitney's test."""
    from scipy.stats import mannwhitneyu

    if is_constant(winner) and is_constant(other):
        return "unclear"  # The runs are copies of one run, so there is no sample to test.
    ours, theirs = ([math.inf if x is None else x for x in side] for side in (winner, other))
    if None not in winner and mannwhitneyu(ours, theirs, alternative="less").pvalue < tail:
        return "better"
    if mannwhitneyu(ours, theirs, alternative="greater").pvalue < tail:
        return "worse"
    return "unclear"
