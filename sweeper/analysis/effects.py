"""What each parameter does to the result, and what more trials would gain, with the doubt in both.

benchmarks/explain.py measures how often these statements are right.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np
from optuna.distributions import BaseDistribution
from optuna.trial import FrozenTrial, TrialState
from threadpoolctl import threadpool_limits

from sweeper.search.curves import Array
from sweeper.search.estimates import estimate_losses
from sweeper.search.observations import observe
from sweeper.search.points import (
    Point,
    Points,
    count_choices,
    count_values,
    position_of,
    value_at,
)
from sweeper.search.posterior import Posterior

FEWEST_TRIALS = 8
SURE = 0.95
"""A parameter is said to matter once it has an effect with this probability."""
LIKELY = 0.7
"""With this probability it is given an importance, if it is sure that some parameter matters."""
SMALL = 0.25
"""Short of that, its importance is given only if that is likely to be below this."""
TOLERANCE = 0.1
"""A value is as good as the best within this many standard deviations of the trials' results."""
PLAUSIBLE = 0.08
"""It is good if it has this chance of being as good as the best."""
AT_EDGE = 0.7
"""A range is too narrow if the best is in its outermost twentieth with this probability."""
FOUND = -0.3, 1.0
"""Twice the budget finds a share of the possible gain from this range. Below 0 it finds none."""
WITHIN_REACH = 0.6
"""The possible gain is cut off at this quantile. Larger ones lie where no trial points to them."""
INTERVAL = 0.05, 0.5, 0.95
_ONE = 1.00001
"""A mean of 32-bit floats may put a perfect score just above 1."""
_GRID = 41
_REFERENCES = 8


@dataclass(frozen=True)
class Quantiles:
    """The median of an uncertain number, between the ends of its 90% interval."""

    low: float
    middle: float
    high: float


@dataclass(frozen=True)
class Effect:
    """What one parameter does. As it stands by default, the trials cannot tell."""

    distribution: BaseDistribution
    good: tuple[Any, ...]
    """The good choices, or the two ends of the good range."""
    importance: Quantiles | None = None
    matters: bool = False
    at_edge: Literal["low", "high"] | None = None
    curve: Sequence[tuple[Any, Quantiles]] = ()
    """The result along the parameter, with the others as in the best trial."""

    @classmethod
    def unknown(cls, distribution: Any) -> Effect:
        is_choice = count_choices(distribution)
        whole = distribution.choices if is_choice else (distribution.low, distribution.high)
        return cls(distribution, tuple(whole))


@dataclass(frozen=True)
class Effects:
    parameters: Mapping[str, Effect]
    gain: Quantiles | None = None
    """From doubling the budget. It is positive, whichever way the study goes."""
    results: Mapping[int, float] = field(default_factory=dict)
    """By number, the result or predicted result of each trial that counts. Failed is infinite."""


_latest: dict[str, Effects] = {}
"""The last fit, by all that it depends on. The report and then the summary ask for the same."""


def effects_of(
    trials: Sequence[FrozenTrial],
    space: Mapping[str, BaseDistribution],
    *,
    minimize: bool,
    max_step: int | None = None,
    best: int | None = None,
    mean: float | None = None,
    failed: Sequence[Mapping[str, Any]] = (),
) -> Effects:
    """The trials' parameters lie within `space`.

    `best` is the number of the study's answer, and `mean` its value on fresh seeds, if it has one.
    `failed` has the parameters of the trials that ended in a fault, which have no result.
    """
    unknown = {name: Effect.unknown(each) for name, each in space.items() if count_values(each) > 1}
    if len(trials) < FEWEST_TRIALS or not unknown:
        seen = (each for each in trials if each.values or each.intermediate_values)
        return Effects(unknown, results={each.number: math.nan for each in seen})
    observations, sign = observe(trials, minimize, max_step), 1 if minimize else -1
    losses = estimate_losses(observations)
    counts = ~np.isnan(losses[0])
    used = [each.trial for each, kept in zip(observations, counts, strict=True) if kept]
    losses, numbers = losses[:, counts], [each.number for each in used]
    results = dict(zip(numbers, (sign * losses[0]).tolist(), strict=True))
    if len(used) < FEWEST_TRIALS or len(set(losses[0])) < 2:
        return Effects(unknown, results=results)
    key = repr(
        (space, best, mean, failed, sign, numbers, [each.params for each in used], losses.tolist())
    )
    if known := _latest.get(key):
        return known
    points = Points([Point.of(each.params, space) for each in used])
    # While trials keep the cores busy, the threads of BLAS mostly wait for each other.
    with threadpool_limits(limits=1, user_api="blas"):
        posterior = Posterior(points, losses)
        order = np.argsort(posterior.levels_at(points.tried).mean(axis=1)).tolist()
        if best in numbers:
            order.sort(key=lambda row: numbers[row] != best)
        slices = _Slices(posterior, points, [(used[row], points.tried[row]) for row in order], sign)
        found = {name: slices.effect(column, failed) for column, name in enumerate(points.names)}
        gain = None
        if best in numbers and posterior.any_has_effect >= SURE:
            complete = losses[0, [each.state is TrialState.COMPLETE for each in used]]
            gain = slices.gain(complete, sign * (results[best] if mean is None else mean))
    effects = Effects(unknown | {n: each for n, each in found.items() if each}, gain, results)
    _latest.clear()
    _latest[key] = effects
    return effects


class _Slices:
    """Looks along one parameter at a time, from the best trials."""

    def __init__(
        self,
        posterior: Posterior,
        points: Points,
        ranked: Sequence[tuple[FrozenTrial, Array]],
        sign: int,
    ) -> None:
        self._posterior, self._points, self._ranked, self._sign = posterior, points, ranked, sign
        self._shares = posterior.shares()

    def effect(self, column: int, failed: Sequence[Mapping[str, Any]]) -> Effect | None:
        """None for a parameter that has had only one value."""
        name, distribution = self._points.names[column], self._points.distributions[column]
        having = [(trial, row) for trial, row in self._ranked if name in trial.params]
        if len({row[column] for _, row in having}) < 2:
            return None
        rows = np.array([row for _, row in having])
        values, positions = _grid(distribution)
        losses = self._posterior.losses_of(self._along(column, rows[:1]))
        bands = np.quantile(self._sign * losses, INTERVAL, axis=1).T.tolist()
        curve = [(value, Quantiles(*band)) for value, band in zip(values, bands, strict=True)]
        importance, whole = _quantiles(self._shares[column]), Effect.unknown(distribution).good
        if (chance := self._posterior.has_effect[column]) < SURE:
            is_likely = chance >= LIKELY and self._posterior.any_has_effect >= SURE
            known = importance if is_likely or importance.high < SMALL else None
            return Effect(distribution, whole, known, curve=curve)

        behind = self._behind(column, rows)
        is_good = (behind <= TOLERANCE).mean(axis=1) >= PLAUSIBLE
        is_good[likeliest := behind.mean(axis=1).argmin()] = True
        own = having[0][0].params[name]
        if count_choices(distribution):
            # A choice without a result cannot be ruled out, unless it has failed again and again.
            failures = [params[name] for params in failed if name in params]
            may_work = [failures.count(value) < 2 for value in values]
            is_good = np.where(np.isin(positions, rows[:, column]), is_good, may_work)
            is_good |= positions == rows[0, column]
            good = tuple(value for value, kept in zip(values, is_good, strict=True) if kept)
            return Effect(distribution, good, importance, True, curve=curve)
        # Far from the better trials the curve is so unsure that any value might be good. Where poor
        # values lie between, such a stretch would pull them all into the range, so it is left out.
        tried = np.abs(positions[:, None] - rows[: len(rows) // 2, column]).argmin(axis=0)
        stretches = np.where(is_good, np.cumsum(~is_good), -1)
        is_good &= np.isin(stretches, stretches[[likeliest, *tried]])
        inside, gaps = np.flatnonzero(is_good), count_values(distribution) > len(values)
        first, last = max(inside[0] - gaps, 0), min(inside[-1] + gaps, len(values) - 1)
        bests, margin = behind.argmin(axis=0), len(values) // 20
        edge: Literal["low", "high"] | None = None
        if (bests <= margin).mean() >= AT_EDGE:
            edge = "low"
        elif (bests >= len(values) - 1 - margin).mean() >= AT_EDGE:
            edge = "high"
        good = min(values[first], own), max(values[last], own)
        return Effect(distribution, good, importance, True, edge, curve)

    def gain(self, seen: Array, reached: float) -> Quantiles:
        """Part of what the best trial, whose loss is `reached`, lacks to the best settings."""
        posterior, row = self._posterior, self._ranked[0][1][None]
        level = posterior.levels_at(row)[0]
        columns = np.flatnonzero(~np.isnan(row[0])).tolist()
        lacking = sum((level - self._along(c, row).min(axis=0)).clip(0) for c in columns)
        now, possible = posterior.losses_of(np.array([level, level - lacking]))
        # A loss stays above 0, and a score that has stayed within 0 and 1 goes on doing so.
        finite, gap = seen[np.isfinite(seen)], now - possible
        if finite.min() >= 0:
            gap = np.minimum(gap, max(reached, 0))
        elif self._sign < 0 and finite.min() >= -_ONE and finite.max() <= 0:
            gap = np.minimum(gap, max(reached + 1, 0))
        gap[gap < 1e-9 * np.abs(now)] = 0  # That much is rounding.
        found = np.random.default_rng(0).uniform(*FOUND, len(now)).clip(0)
        return _quantiles(found * np.minimum(gap, np.quantile(gap, WITHIN_REACH)))

    def _behind(self, column: int, rows: Array) -> Array:
        """How far each value's level is from the best value's. The rows are trials, best first."""
        # Each value is judged with the settings that suit it, such as an optimizer's own rate.
        firsts = np.unique(rows[:, column], return_index=True)[1]
        spread = firsts[:: math.ceil(len(firsts) / _REFERENCES)]
        levels = self._along(column, rows[np.union1d(spread, range(min(len(rows), _REFERENCES)))])
        behind: Array = levels - levels.min(axis=0)
        return behind

    def _along(self, column: int, references: Array) -> Array:
        """For each value of the grid, the best level that any of the references has with it."""
        positions = _grid(self._points.distributions[column])[1]
        rows = np.repeat(references, len(positions), axis=0)
        rows[:, column] = np.tile(positions, len(references))
        rows = np.where(np.isnan(self._points.as_run(np.nan_to_num(rows))), math.nan, rows)
        levels = self._posterior.levels_at(rows).reshape(len(references), len(positions), -1)
        lowest: Array = levels.min(axis=0)
        return lowest


def _grid(distribution: Any) -> tuple[list[Any], Array]:
    """Values all along a parameter, and their positions."""
    if count_choices(distribution):
        values = list(distribution.choices)
    else:
        inner = (value_at(distribution, each) for each in np.linspace(0, 1, _GRID)[1:-1].tolist())
        values = sorted({distribution.low, *inner, distribution.high})
    return values, np.array([position_of(distribution, value) for value in values])


def _quantiles(samples: Array) -> Quantiles:
    return Quantiles(*np.quantile(samples, INTERVAL).tolist())
