"""How the best settings move with a compared size, and what they would be at another size."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from sweeper.access.snapshot import StudySnapshot
from sweeper.analysis.results import is_number, jsonable
from sweeper.analysis.scaling_fit import Fit
from sweeper.analysis.scaling_trials import Axis, Parameters, results_of
from sweeper.config.expressions import Requirements, read_expression
from sweeper.errors import ConfigError
from sweeper.formatting import show_value

FEWEST_SIZES = 3
"""A line goes through any two sizes, so only a third can show that there is a trend."""
FEWEST_RESULTS = 5
_DEVIATIONS = 1.645
"""Half the width of a 90% interval."""

Interval = tuple[float, float]


@dataclass(frozen=True)
class Trend:
    """How one parameter's best value moves."""

    slope: float
    """The exponent, if the parameter and the size are both logarithmic. A linear parameter's slope
    is in its own units, and that over a linear size is for each unit of the size."""
    margin: float
    """Half the width of the slope's 90% interval."""

    @property
    def is_clear(self) -> bool:
        return abs(self.slope) > self.margin


@dataclass(frozen=True)
class Trends:
    """The trends of a study. There are none if its `compare` has no numbers, or too few."""

    parameters: Mapping[str, Trend]
    sentences: Sequence[str]


@dataclass(frozen=True)
class Prediction:
    """The settings for one size. Those with an order have a 90% interval for their best value."""

    params: Mapping[str, Any]
    intervals: Mapping[str, Interval]
    sentences: Sequence[str]

    def to_json(self) -> Any:
        return jsonable({"params": self.params, "intervals": self.intervals})


def trends(study: StudySnapshot, name: str) -> Trends:
    """Says nothing where `name` is no compared size, and says why where the trials are too few."""
    try:
        sizes = _sizes_of(study, name)
    except ConfigError:
        return Trends({}, [])
    try:
        return _Scaling(study, name, sizes).trends()
    except ConfigError as error:
        return Trends({}, [f"No trend can be given: {error}."])


def predict_at(study: StudySnapshot, name: str, value: float) -> Prediction:
    """The best settings where `name` is `value`. Raises `ConfigError` if the study cannot tell."""
    sizes = _sizes_of(study, name)
    if not is_number(value) or value <= 0 < sizes[0]:
        kind = "a number above 0" if sizes[0] > 0 else "a finite number"
        raise ConfigError(f"cannot predict for {_shown(name)}={_shown(value)}; give {kind}")
    return _Scaling(study, name, sizes).predict(value)


def _sizes_of(study: StudySnapshot, name: str) -> list[float]:
    compared, shown = study.settings.get("compare"), _shown(name)
    if not compared:
        raise ConfigError(
            f"this study compares no sizes; run a sweep with `compare: {shown}`, and list at least"
            f" {FEWEST_SIZES} numbers for `{shown}` in `space`"
        )
    if name != compared:
        raise ConfigError(
            f"this study compares `{_shown(compared)}`, not `{shown}`; give a value of that"
        )
    values = [trial.params[name] for trial in study.trials if name in trial.params]
    if others := [value for value in values if not is_number(value)]:
        raise ConfigError(
            f"`{shown}` has values that are no numbers, such as {_shown(others[0])}, so they have"
            " no trend; compare a size, such as a width or a number of tokens"
        )
    if not values:
        raise ConfigError(f"no trial has a value of `{shown}` yet; run the sweep first")
    return sorted(set(values))


class _Scaling:
    """The fit of a study, in the parameters' own values."""

    def __init__(self, study: StudySnapshot, name: str, sizes: Sequence[float]) -> None:
        if len(study.directions) > 1:
            raise ConfigError("with several objectives no setting is the best; sweep for one")
        if study.doubts_direction:
            raise ConfigError("the study's direction is in doubt; set `direction` and run it again")
        results = {size: results_of(study, name, size) for size in sizes}
        self._sizes = [
            size
            for size, own in results.items()
            if sum(each.loss < math.inf for each in own) >= FEWEST_RESULTS
        ]
        self._left_out = [size for size in sizes if size not in self._sizes]
        if len(self._sizes) < FEWEST_SIZES:
            fix = "add values to it in `space`" if len(sizes) < FEWEST_SIZES else "run more trials"
            raise ConfigError(
                f"too few sizes: a trend needs {FEWEST_SIZES} values of `{_shown(name)}` with at"
                f" least {FEWEST_RESULTS} results each, and the study has {len(self._sizes)}; {fix}"
            )
        self._name, self._settings, self._log = name, study.settings, sizes[0] > 0
        scaled = [self._scaled(size) for size in self._sizes]
        # Sizes that are linear, or close together, are taken to be as far apart as 1 and 4.
        unit = (scaled[-1] - scaled[0]) / math.log(4)
        self._middle, self._unit = float(np.mean(scaled)), min(unit, 1) if self._log else unit
        self._parameters = Parameters([r for size in self._sizes for r in results[size]], name)
        self._fit = Fit(self._parameters.runs({size: self._place(size) for size in self._sizes}))

    def _scaled(self, size: float) -> float:
        return math.log(size) if self._log else size

    def _place(self, size: float) -> float:
        return (self._scaled(size) - self._middle) / self._unit

    def trends(self) -> Trends:
        found, lines = {}, []
        for column, (slope, deviation) in enumerate(zip(*self._fit.slopes(), strict=True)):
            axis = self._parameters.axes[column]
            scale = (axis.width if axis.log else axis.high - axis.low) / self._unit
            found[axis.name] = Trend(float(slope * scale), float(_DEVIATIONS * deviation * scale))
            lines.append(self._describe(column, found[axis.name]))
        if self._left_out:
            left_out = ", ".join(map(_shown, self._left_out))
            lines.append(f"Left out for too few results: {_shown(self._name)} {left_out}.")
        return Trends(found, lines)

    def _describe(self, column: int, trend: Trend) -> str:
        axis = self._parameters.axes[column]
        name, by = _shown(axis.name), _shown(self._name)
        if axis.log and self._log:
            low, high = trend.slope - trend.margin, trend.slope + trend.margin
            if not trend.is_clear:
                return f"{name} has no clear trend with {by} (exponent {low:.2f} to {high:.2f})."
            how = f"as {by}^{trend.slope:.2f} ({low:.2f} to {high:.2f})"
        elif not trend.is_clear:
            return f"{name} has no clear trend with {by}."
        else:
            ends = []
            for size in float(self._sizes[0]), float(self._sizes[-1]):
                means, _ = self._fit.at(self._place(size))
                ends.append(f"{_shown(axis.number(means[column]))} at {_shown(size)}")
            how = f"with {by}, from {' to '.join(ends)}"
        return f"{name} {'rises' if trend.slope > 0 else 'falls'} {how}."

    def predict(self, size: float) -> Prediction:
        parameters, (means, deviations) = self._parameters, self._fit.at(self._place(size))
        # A parameter may exist only at some sizes. The nearest size decides which do.
        nearest = min(
            parameters.matching, key=lambda r: abs(self._place(r.size) - self._place(size))
        )
        names = [name for name in nearest.trial.params if name != self._name]
        params = self._meeting_requirements(size, names, means, deviations)
        intervals, lines = {}, [f"Predicted for {_shown(self._name)}={_shown(size)}:"]
        notes = dict.fromkeys(names, "the best choice")
        for name, rivals in parameters.rivals.items():
            if rivals:
                notes[name] = f"at some sizes the best trial had {' or '.join(map(_shown, rivals))}"
        for axis, mean, deviation in zip(parameters.axes, means, deviations, strict=True):
            if (value := params.get(axis.name)) is not None:
                low, high = _interval(axis, mean, deviation)
                low, high = intervals[axis.name] = min(low, value), max(high, value)
                notes[axis.name] = f"90% interval {_shown(low)} to {_shown(high)}"
                if not axis.low <= axis.number(mean) <= axis.high:
                    notes[axis.name] += "; the trend leads beyond the values that were searched"
        lines += [f"{_shown(name)} = {_shown(params[name])} ({notes[name]})" for name in names]
        return Prediction(params, intervals, [*lines, *self.trends().sentences])

    def _meeting_requirements(
        self, size: float, names: Sequence[str], means: Any, deviations: Any
    ) -> dict[str, Any]:
        """The predicted values, or the most probable of many near them that `require` allows."""
        axes, derived = self._parameters.axes, self._settings.get("derived") or {}
        required = Requirements(
            tuple(map(read_expression, self._settings.get("require") or ())),
            {name: read_expression(text) for name, text in derived.items()},
        )
        moves = np.random.default_rng(0).normal(size=(2000, len(axes)))
        for move in moves * np.linspace(0, 1, len(moves))[:, None]:
            positions = zip(axes, means + move * (3 * deviations + 0.3), strict=True)
            values = self._parameters.choices | {a.name: a.allowed(at) for a, at in positions}
            params = {name: values[name] for name in names}
            if not (unmet := required.first_unmet(params | {self._name: size})):
                return params
        assert unmet
        raise ConfigError(
            f"at {_shown(self._name)}={_shown(size)}, no settings near the best meet"
            f" `{_shown(unmet.text)}` of `require`; give a value that suits it"
        )


def _interval(axis: Axis, mean: float, deviation: float) -> Interval:
    # A line that has run past a parameter's limit must not squeeze the interval against it.
    mean = axis.position(axis.number(mean))
    low, high = (axis.number(mean + sign * _DEVIATIONS * deviation) for sign in (-1, 1))
    return (round(low), round(high)) if isinstance(axis.step, int) else (low, high)


def _shown(value: Any) -> str:
    return show_value(value, 3)
