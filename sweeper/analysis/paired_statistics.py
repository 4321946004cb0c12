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

from sweeper.formatting import show_value

Conclusion = Literal["better", "worse", "unclear"]
Losses = Sequence[float | None]
"""A setting's loss on each seed in turn, with None for a run that failed."""

ERROR_RATE = 0.05
MOST_MORE_SEEDS = 100
_POWER = 0.8
_MOST_WIDENING = 3
"""The spread of other finalists widens an interval by at most this factor."""


@dataclass(frozen=True)
class Estimate:
    mean: float
    margin: float | None
    """Half the width of the 95% interval. None if the values say nothing about their noise."""
    ends: tuple[float, float] | None = None
    """Those of an interval that is longer on one side. `margin` is then that side's."""

    @property
    def interval(self) -> tuple[float, float] | None:
        if self.margin is None:
            return None
        return self.ends or (self.mean - self.margin, self.mean + self.margin)

    def negated(self) -> Estimate:
        return Estimate(-self.mean, self.margin, self.ends and (-self.ends[1], -self.ends[0]))

    def with_margin(self) -> str:
        """As in "0.150 ± 0.009"."""
        if self.margin is None:
            return show_value(self.mean, 6)
        return f"{self._rounded(self.mean)} ± {self._rounded(self.margin)}"

    def with_interval(self) -> str:
        """As in "0.021 (0.006 to 0.036)"."""
        if not (ends := self.interval):
            return show_value(self.mean, 6)
        return f"{self._rounded(self.mean)} ({' to '.join(map(self._rounded, ends))})"

    def _rounded(self, value: float) -> str:
        """With the digits that the margin leaves any meaning, and two for a mean of its size."""
        unit, size = (self.margin or 0) / 3, abs(self.mean)
        unit = max(min(unit, size / 10) if size > unit else unit, size * 1e-6) or 1
        decimals = -math.floor(math.log10(unit))
        value = round(value, decimals) + 0.0  # Adding zero turns -0.0 into 0.0.
        return f"{value:.{decimals}f}" if 0 <= decimals <= 8 else f"{value:.7g}"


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
    winner: Losses, other: Losses, tail: float, rivals: Sequence[Losses] = ()
) -> Comparison:
    """Compares two settings on the seeds that both have.

    Each end of the interval may be wrong a share `tail` of the time. `rivals` are the other
    finalists, from among which the winner was picked.
    """
    winner, other = winner[: len(other)], other[: len(winner)]
    if None in (*winner, *other):
        return Comparison(_verdict_by_rank(winner, other, tail))
    ours, theirs = finished(winner), finished(other)
    if is_constant(ours) and is_constant(theirs):
        return Comparison("unclear", Estimate(theirs[0] - ours[0], None))
    mean, spread = _differences(theirs, ours)
    spread = _widened(spread, ours, theirs, rivals)
    gain = Estimate(mean, margin := _margin(spread, len(ours), tail))
    if abs(mean) > margin:
        return Comparison("better" if mean > 0 else "worse", gain)
    return Comparison("unclear", gain, _more_seeds(abs(mean), spread, len(ours), tail))


def is_behind(losses: Sequence[float], leader: Sequence[float], tail: float) -> bool:
    """A one-sided paired t-test, on the seeds that both have."""
    losses, leader = losses[: len(leader)], leader[: len(losses)]
    if is_constant(losses) and is_constant(leader):
        return False
    mean, spread = _differences(losses, leader)
    return mean > _margin(spread, len(losses), tail)


def finished(losses: Losses) -> list[float]:
    return [loss for loss in losses if loss is not None]


def _widened(
    spread: float, ours: Sequence[float], theirs: Sequence[float], rivals: Sequence[Losses]
) -> float:
    """The winner's spread, or the mean spread of it and of the rivals that are like it if larger.

    Where a setting has an occasional bad run, the finalist that happened to have none looks both
    the best and the steadiest. A rival whose runs overlap the winner's shows the true spread.
    """
    squares = [spread**2] * (len(ours) - 1)
    for rival in rivals:
        losses = finished(rival := rival[: len(ours)])
        if len(losses) == len(rival) > 1 and min(losses) <= max(ours):
            squares += [_differences(theirs[: len(losses)], losses)[1] ** 2] * (len(losses) - 1)
    return min(max(spread, math.sqrt(statistics.fmean(squares))), _MOST_WIDENING * spread)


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


def _verdict_by_rank(winner: Losses, other: Losses, tail: float) -> Conclusion:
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
