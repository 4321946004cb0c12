"""Which is the better use of a budget: going on with a trial, or drawing a new one?

Each has a *priority*, which is a Gittins index: the result that one would have to hold already for
training it up to a later milestone to be just worth the cost. So a trial gains from a good
prediction, from an uncertain one, and from being cheap to find out about. Lower is better.
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from optuna.distributions import BaseDistribution
from scipy.special import ndtr

from sweeper.scheduler.costs import Costs
from sweeper.scheduler.ledger import Training
from sweeper.search.curves import SHARES, Curve, milestones_passed
from sweeper.search.forecast import Forecast
from sweeper.search.points import Point, Points, count_values

PRICE = 0.5
"""What all that is left of the budget is worth, as a score."""
LATER_COSTS = 0.1
"""The chance that a trial goes on from a milestone to its end, at which that cost is counted."""
HANDICAP = 0.22
"""A new trial counts as this much worse, since the model learns more from the later milestones."""
HOPE = 2.6
"""A trial is out of the race if it is this many standard deviations behind the best result."""
OPTIMISM = 0.3
"""The leaders have the best predicted results, less so many standard deviations."""
MOST_TRIALS = 160
"""The model sees the furthest and the latest trials, which keeps a decision quick."""

_MARGINS = np.linspace(6, -6, 241)
_GAINS = np.exp(-(_MARGINS**2) / 2) / math.sqrt(2 * math.pi) - _MARGINS * ndtr(-_MARGINS)
"""How much a normal variable is expected to exceed each of the margins by."""


class Prospect(NamedTuple):
    """What the model expects of an unfinished trial."""

    level: int
    """Its latest milestone, or -1 before the first."""
    mean: float
    deviation: float


class Priorities:
    """Keeps the forecast of a study's results up to date with its ledger."""

    def __init__(self, costs: Costs, *, minimize: bool) -> None:
        self._costs, self._trainings = costs, costs.ledger.trainings
        self._sign = 1 if minimize else -1
        self._points: dict[int, Point] = {}
        self._results: dict[int, float] = {}
        self._curves: dict[int, Curve] = {}
        self._states: dict[int, object] = {}
        """What each curve was made from. It is made again only if that has changed."""
        self._unfinished: set[int] = set()
        self._changed, self._usual_length = set(self._trainings), 0
        self._forecast: Forecast | None = None
        self._prospects: dict[int, Prospect] = {}
        self._best, self._is_exhausted = math.inf, False

    def place(
        self, number: int, params: Mapping[str, Any], space: Mapping[str, BaseDistribution]
    ) -> None:
        self._points[number] = Point.of(params, space)

    def update(self, number: int, result: float | None = None) -> None:
        """The ledger has gained something on this trial."""
        self._changed.add(number)
        if result is not None:
            self._results[number] = self._sign * result

    @property
    def prospects(self) -> Mapping[int, Prospect]:
        """The leaders come first."""
        self._fit()
        return self._prospects

    @property
    def best(self) -> float:
        """The score of the best complete trial."""
        self._fit()
        return self._best

    @property
    def is_exhausted(self) -> bool:
        """Whether every point of the space has been tried, so that a new trial is a repeat."""
        self._fit()
        return self._is_exhausted

    def has_hope(self, number: int) -> bool:
        prospect = self.prospects[number]
        return self._is_exhausted or prospect.mean - HOPE * prospect.deviation <= self._best

    def has_passed_a_milestone(self, training: Training, reports_before: int) -> bool:
        """Whether the trial has reached a milestone since it had `reports_before` reports."""
        now = self._passed(training, len(training.steps))
        return now > self._passed(training, reports_before) and now > self._fit().milestones.start

    def of(self, trainings: list[Training], left: float) -> list[float]:
        """The priorities of these trials, and last that of a new one. `left` is their budget."""
        forecast, costs = self._fit(), self._costs
        prospects = [self._prospects[each.number] for each in trainings]
        prospects.append(
            Prospect(-1, forecast.new_mean + HANDICAP, math.sqrt(forecast.new_variance))
        )
        level, mean, deviation = np.array(prospects).T[:, :, None]
        plans = np.array([costs.plan_of(each) for each in [*trainings, None]])
        rest, end, length, first, per_step = plans.T[:, :, None]

        # There is a column for training up to each milestone, and one for training to the end.
        steps = np.append([SHARES[index] for index in forecast.milestones], math.inf) * length
        later = np.maximum(end - np.maximum(steps, first), 0) * per_step
        now = np.maximum(rest - later, 1e-3 * plans[-1, 0] + 1e-12)
        unseen = np.append(forecast.unseen, forecast.new_variance)
        seen = 1 - forecast.unseen / unseen[level.astype(int)]
        news = np.sqrt(np.maximum(seen * deviation**2, 1e-12))

        price = PRICE / max(left, 1e-9)
        cost = price * now / news
        margin = np.where(cost < _GAINS[-1], np.interp(cost, _GAINS, _MARGINS), -cost)
        priority = mean + price * LATER_COSTS * later - news * margin
        found: list[float] = np.where(seen > 0, priority, math.inf).min(axis=1).tolist()
        return found

    def _passed(self, training: Training, reports: int) -> int:
        if not reports:
            return 0
        done = training.steps[reports - 1] + (training.steps[0] == 0)
        return milestones_passed(done, training.max_step or self._costs.usual_length)

    def _fit(self) -> Forecast:
        if (length := self._costs.usual_length) != self._usual_length:
            self._changed, self._usual_length = set(self._trainings), length
        if self._forecast and not self._changed:
            return self._forecast
        is_outdated = [self._read(self._trainings[number]) for number in self._changed]
        self._unfinished, self._changed = self._unfinished | self._changed, set()
        if self._forecast and not any(is_outdated):
            return self._forecast
        self._unfinished = {n for n in self._unfinished if not self._trainings[n].outcome.has_ended}
        numbers = sorted(self._curves)
        if len(numbers) > MOST_TRIALS:
            furthest = sorted(numbers, key=lambda number: self._curves[number].share)
            half = MOST_TRIALS // 2
            numbers = sorted({*numbers[-half:], *furthest[-half:], *self._unfinished})
        curves = [self._curves[number] for number in numbers]
        points = Points([self._points.get(number) or Point({}, {}) for number in numbers])
        self._forecast = forecast = Forecast(curves, points.features())
        self._prospects, self._best = {}, math.inf
        deviations = np.sqrt(forecast.variance)
        hopes = np.where(forecast.is_known, forecast.mean - OPTIMISM * deviations, math.inf)
        rows = np.array([forecast.level, forecast.mean, deviations]).T.tolist()
        for row in np.argsort(hopes, kind="stable").tolist():
            level, mean, deviation = rows[row]
            if curves[row].result is not None:
                self._best = min(self._best, mean)
            elif numbers[row] in self._unfinished:
                self._prospects[numbers[row]] = Prospect(int(level), mean, deviation)
        size = math.prod(map(count_values, points.distributions)) if points.names else math.inf
        self._is_exhausted = len(self._points) >= size
        return forecast

    def _read(self, training: Training) -> bool:
        """Take in a trial's curve. Returns whether the model would see a difference."""
        number, outcome = training.number, training.outcome
        length = training.max_step or self._usual_length
        has_diverged = bool(training.values) and not math.isfinite(training.values[-1])
        has_failed = outcome.is_failure or not training.is_feasible
        has_failed |= has_diverged and number not in self._costs.ledger.running
        result = self._results.get(number) if training.has_result else None
        has_failed &= result is None
        state = self._passed(training, len(training.steps)), length, has_failed, result
        if self._states.get(number) == state:
            return False
        losses = [self._sign * value for value in training.values]
        curve = Curve.of(training.steps, losses, length, result=result, has_failed=has_failed)
        self._states[number], self._curves[number] = state, curve
        return True
