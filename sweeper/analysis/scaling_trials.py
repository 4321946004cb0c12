"""Reads a study that compares sizes into the numbers that are fitted."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from optuna.distributions import FloatDistribution, IntDistribution

from sweeper.access.snapshot import StudySnapshot, TrialSnapshot
from sweeper.analysis.results import is_number
from sweeper.analysis.scaling_fit import Runs
from sweeper.search.observations import forecast_of, observe_in
from sweeper.study.record import Outcome, spelled

_ENOUGH = 200


@dataclass(frozen=True)
class Result:
    """A trial's final loss. That of a paused or pruned trial is predicted, and has an error."""

    trial: TrialSnapshot
    size: float
    loss: float
    error: float = 0.0


def results_of(study: StudySnapshot, name: str, size: float) -> list[Result]:
    """Those of one size. A trial that failed through its parameters has an infinite loss."""
    trials = {
        trial.number: trial
        for trial in study.trials
        if trial.params.get(name) == size
        and not (trial.outcome.is_fault or trial.record.omitted)
        and study.has_present_parameters(trial)
    }
    observations = observe_in(study, trials.values())
    losses = np.array([each.curve.result for each in observations], float)
    errors, is_open = np.zeros(len(losses)), np.isnan(losses)
    has_failed = np.array([each.curve.has_failed for each in observations], bool)
    if is_open.all():
        return []
    if (is_open & ~has_failed).any():
        forecast = forecast_of(observations)
        if (is_open & ~has_failed & forecast.is_known).any():
            deviation = np.sqrt(forecast.variance)
            low, middle, high = (
                forecast.loss_at(forecast.mean + z * deviation) for z in (-1, 0, 1)
            )
            losses, errors = np.where(forecast.is_known, middle, math.nan), (high - low) / 2
    losses[has_failed], errors[has_failed] = math.inf, 0
    results = [
        Result(trials[each.number], size, loss, error)
        for each, loss, error in zip(observations, losses.tolist(), errors.tolist(), strict=True)
        if not math.isnan(loss) and trials[each.number].outcome is not Outcome.SKIPPED
    ]
    # Of very many trials, an even sample is fitted. It begins with the best complete one.
    results.sort(key=lambda each: (not each.trial.values, each.loss))
    return results[:: len(results) // _ENOUGH + 1]


@dataclass(frozen=True)
class Axis:
    """A parameter whose values have an order. Positions from 0 to 1 span what was searched."""

    name: str
    low: float
    high: float
    log: bool
    step: float | None = None
    listed: tuple[float, ...] = ()
    """The only values that it may have, if it is no range."""

    @property
    def width(self) -> float:
        return math.log(self.high / self.low) if self.log else 4.0

    def position(self, value: float) -> float:
        if self.log:
            return math.log(value / self.low) / self.width
        return (value - self.low) / (self.high - self.low)

    def number(self, position: float) -> float:
        """The value at a position. Beyond the range it keeps its sign, and a fraction stays one."""
        if self.log:
            value = self.low * math.exp(min(max(position * self.width, -100), 100))
        else:
            value = max(self.low + position * (self.high - self.low), min(self.low, self.low / 2))
        if self.step and self.low >= self.step:
            value = max(value, self.step)
        if self.high <= 1:
            value = min(value, (1 + self.high) / 2 if self.high > 0 else self.high)
        return float(value)

    def allowed(self, position: float) -> float:
        """The nearest value that a trial could be given."""
        if self.listed:
            return min(self.listed, key=lambda value: abs(self.position(value) - position))
        value = self.number(position)
        if not self.step:
            return value
        # Rounding toward the range keeps within the limits of `number`.
        steps = round((value - self.low) / self.step, 9)
        whole = round(steps) if self.low <= value <= self.high else math.trunc(steps)
        return round(self.low + whole * self.step, 12)


def _axis_of(name: str, trials: Sequence[TrialSnapshot]) -> Axis | None:
    """None for a parameter whose values are only choices."""
    having = [trial for trial in trials if name in trial.params]
    values = [trial.params[name] for trial in having]
    if not all(map(is_number, values)):
        return None
    drawn = having[-1].stored.distributions.get(name)
    is_derived = any(name in trial.record.real_values for trial in having)
    if isinstance(drawn, FloatDistribution | IntDistribution) and not is_derived:
        low, high = min(drawn.low, *values), max(drawn.high, *values)
        # A setting with so wide a range moves by factors, however it was drawn.
        log = low > 0 and (drawn.log or high >= 10 * low)
        return None if drawn.single() else Axis(name, low, high, log, drawn.step)
    choices = () if is_derived else getattr(drawn, "choices", ())
    listed = sorted({*values, *filter(is_number, choices)})
    if len(listed) < 3:
        return None
    low, middle, high = listed[0], float(np.median(listed)), listed[-1]
    log = low > 0 and middle < (math.sqrt(low * high) + (low + high) / 2) / 2
    return Axis(name, low, high, log, listed=tuple(listed))


def _decides_others(name: str, trials: Sequence[TrialSnapshot], names: Iterable[str]) -> bool:
    """Whether some of its values bring another parameter with them, and the rest do not."""
    having = [trial.params for trial in trials if name in trial.params]
    if 2 * len({spelled(params[name]) for params in having}) > len(having):
        return False
    for other in names:
        on = {spelled(params[name]) for params in having if other in params}
        off = {spelled(params[name]) for params in having if other not in params}
        if on and off and on.isdisjoint(off):
            return True
    return False


class Parameters:
    """The tuned parameters: the best of each choice, and the axes that exist with those choices."""

    def __init__(self, results: Sequence[Result], compared: str) -> None:
        self._results = results
        complete = [each.trial for each in results if each.trial.values]
        trials = [each.trial for each in results]
        names = [n for n in dict.fromkeys(n for t in complete for n in t.params) if n != compared]
        whole = [each.trial for each in results if each.loss < math.inf]
        axes: dict[str, Axis] = {}
        self.choices: dict[str, Any] = {}
        self.rivals: dict[str, list[Any]] = {}
        """The other choices that some size's best trial had."""
        self.matching = sorted((r for r in results if r.trial.values), key=lambda r: r.loss)
        """The complete trials with the best choices, best first."""
        for name in names:
            if (axis := _axis_of(name, trials)) and not _decides_others(name, whole, names):
                axes[name] = axis
            elif having := [each for each in self.matching if name in each.trial.params]:
                self._choose(name, having)
        present = {name for each in self.matching for name in each.trial.params}
        self.axes = [axis for name, axis in axes.items() if name in present]

    def _choose(self, name: str, having: Sequence[Result]) -> None:
        """Take the choice whose best trials rank highest, summed over the sizes."""
        values = {spelled(each.trial.params[name]): each.trial.params[name] for each in having}
        sizes = sorted({each.size for each in having}, reverse=True)
        orders = [[spelled(r.trial.params[name]) for r in having if r.size == s] for s in sizes]

        def ranks(key: str) -> tuple[float, list[int]]:
            each = [[*order, key].index(key) for order in orders]
            return sum(map(math.log1p, each)), each

        best = min(values, key=ranks)
        self.choices[name] = values[best]
        self.rivals[name] = [values[key] for key in sorted({order[0] for order in orders} - {best})]
        self.matching = [
            r for r in self.matching if spelled(r.trial.params.get(name, values[best])) == best
        ]

    def runs(self, sizes: Mapping[float, float]) -> Runs:
        """`sizes` gives each size's place on the scale of the trend."""
        results, rows = self._results, [each.trial.params for each in self._results]
        had = [{(n, spelled(row[n])) for n in self.choices if n in row} for row in rows]
        others = sorted(set().union(*had) - {(n, spelled(v)) for n, v in self.choices.items()})
        positions = [
            [axis.position(row[axis.name]) if axis.name in row else math.nan for axis in self.axes]
            for row in rows
        ]
        return Runs(
            group=np.array([[each.size == size for size in sizes] for each in results], float),
            positions=np.array(positions, float),
            other_choices=np.array([[other in each for other in others] for each in had], float),
            losses=np.array([each.loss for each in results]),
            errors=np.array([each.error for each in results]),
            sizes=np.array(list(sizes.values())),
            widths=np.array([axis.width for axis in self.axes]),
        )
