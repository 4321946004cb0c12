"""How well each value of `compare` was tuned: its best trial, and what a better search might gain.

benchmarks/compare.py measures the verdicts that rest on this, and docs/comparing.md explains it.
"""

from __future__ import annotations

import json
import math
import statistics
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Literal

import numpy as np
from optuna.distributions import BaseDistribution

from sweeper.access.snapshot import StudySnapshot, TrialSnapshot, count_spent, spending_key
from sweeper.analysis.headroom import DRAWS, Bowl
from sweeper.analysis.results import is_number, ranked_trials
from sweeper.config.readers import Invalid
from sweeper.config.script_values import seeds_among
from sweeper.config.space import Cases, Choices, Dimension, Floats, Integers, Space
from sweeper.config.space_readers import read_dimension
from sweeper.config.wandb_parameters import read_any_dimension
from sweeper.formatting import one_line, show_value
from sweeper.search.curves import Array
from sweeper.search.points import count_values
from sweeper.storage.internals import choice_of, system_attrs
from sweeper.study.record import Outcome, spelled

Unit = Literal["trials", "trainings", "seconds"]

EDGE, NEAR_EDGE, FAR_FROM_EDGE = 0.05, 0.15, 0.2
"""As shares of a range. The best is also at an edge if it is near it, and no result is nearer."""
AS_GOOD = 2.0
"""A result is as good as the best within this many standard deviations."""
LATE = 0.25
"""The share of a search in which a clear gain shows that it was still improving."""
CLEAR_GAIN = 3.0
"""In standard deviations."""


@dataclass(frozen=True)
class Edge:
    """A parameter whose best value lies at an end of its range."""

    name: str
    value: float
    is_high: bool
    dimension: Dimension

    @property
    def wider(self) -> str:
        """Its line of `space`, with the range made half as wide again at that end."""
        dimension, end = self.dimension, "high" if self.is_high else "low"
        if isinstance(dimension, Floats | Integers):
            start, edge = sorted((dimension.low, dimension.high), reverse=not self.is_high)
            moved: dict[str, Any] = {end: _beyond(start, edge, dimension)}
            wider: Dimension = replace(dimension, **moved)
        else:
            assert isinstance(dimension, Choices)
            *_, inner, outer = sorted(dimension.values, reverse=not self.is_high)
            further = outer * outer / inner if inner * outer > 0 else 2 * outer - inner
            whole = all(type(each) is int for each in dimension.values)
            further = round(further) if whole else float(f"{further:.2g}")
            wider = replace(dimension, values=(*dimension.values, further))
        return one_line(f"{self.name}: {json.dumps(wider.to_plain())}".replace('"', ""))

    def __str__(self) -> str:
        end = "upper" if self.is_high else "lower"
        return f"its best {one_line(self.name)}, {show_value(self.value)}, is at the {end} edge"


@dataclass(frozen=True)
class Tuning:
    """The search for one value. Its losses are the results, negated if the study maximizes."""

    value: Any
    trials: Sequence[TrialSnapshot]
    ranked: Sequence[TrialSnapshot]
    """Those with a result, in the order of their single runs."""
    sign: int
    spent: float
    fixed: frozenset[str] = frozenset()
    """The compared parameter and the seeds, which are not tuned."""
    space: Space | None = None
    is_grid: bool = False
    unit: Unit = "trials"
    """That of `spent`."""
    ranges: Mapping[str, BaseDistribution] = field(default_factory=dict)
    """As in `StudySnapshot.present_ranges`."""

    @cached_property
    def best(self) -> TrialSnapshot | None:
        """By a fit to all the trials, since the best single run is often only the luckiest."""
        if not self.ranked or self.is_exhaustive:
            return next(iter(self.ranked), None)
        losses = self._bowl(None).losses
        return min(self.ranked, key=lambda trial: losses.get(trial.number, math.inf))

    @property
    def has_failed(self) -> bool:
        """Whether it was tried, and no trial gave a result or is still on its way to one."""
        ended = [trial.outcome.has_ended for trial in self.trials]
        return bool(ended) and all(ended) and not self.ranked

    @cached_property
    def is_exhaustive(self) -> bool:
        """Whether every setting has been tried."""
        present = {name: self.ranges.get(name, each) for name, each in self._distributions.items()}
        sizes = map(count_values, present.values())
        ended = (
            trial
            for trial in self.trials
            if not trial.outcome.is_fault
            # A setting from an earlier range may lie outside the present one.
            and all(present.get(n, each) == each for n, each in trial.stored.distributions.items())
        )
        return len({self._setting(trial) for trial in ended}) >= math.prod(sizes)

    def headroom(self, noise: float) -> Array:
        """Draws of how much better than its best trial this value is with its best settings.

        `noise` is the deviation of one run.
        """
        if self.is_exhaustive or not self.best:
            return np.zeros(DRAWS)
        return self._bowl(noise).headroom(self.best)

    @property
    def has_too_few_results(self) -> bool:
        """Whether nothing shows how good its best is."""
        return len(self._losses) < 2 and not self.is_exhaustive

    def edges(self, noise: float) -> Iterator[Edge]:
        """Unless a result far from that edge is as good, so that the parameter matters little."""
        if not (best := self.best):
            return
        good = self._loss(self.ranked[0]) + max(AS_GOOD * noise, 0.02 * self._spread)
        for name in self._distributions:
            if not (dimension := self._range_of(name, best)):
                continue
            places = [(_place(dimension, t.params.get(name)), self._loss(t)) for t in self.ranked]
            if (own := _place(dimension, best.params.get(name))) is None:
                continue
            is_high = own > 0.5
            gaps = [(abs(is_high - at), loss) for at, loss in places if at is not None]
            is_at_edge = abs(is_high - own) <= max(EDGE, min(NEAR_EDGE, min(gaps)[0]))
            is_flat = any(gap > FAR_FROM_EDGE and loss <= good for gap, loss in gaps)
            if is_at_edge and not is_flat and _can_pass(dimension, is_high):
                yield Edge(name, best.params[name], is_high, dimension)

    def was_improving(self, noise: float, behind: float) -> bool:
        """Whether its last trials made a gain that counts beside how far it is `behind`."""
        if self.is_exhaustive or self.is_grid or not self.best:
            return False
        late = self.trials[-math.ceil(LATE * len(self.trials))].number
        before = [trial for trial in self.ranked if trial.number < late]
        least = max(CLEAR_GAIN * noise, behind / 4, 0.05 * self._spread)
        if not (before and self._loss(before[0]) - self._loss(self.ranked[0]) > least):
            return False
        # One lucky run is no improvement, so the fit must show such a gain too.
        fitted = self._bowl(noise).losses
        then = min(fitted.get(trial.number, math.inf) for trial in before)
        return then - min(fitted.values(), default=0) > least

    def progress(self) -> list[tuple[float, TrialSnapshot]]:
        """Each result that was the best so far, with about how much was spent by then."""
        ended = sorted(((t.ended, t) for t in self.ranked if t.ended), key=lambda each: each[0])
        whole, found = sum(map(self._work, self.trials)), list[tuple[float, TrialSnapshot]]()
        for place, (time, trial) in enumerate(ended):
            if not found or self._loss(trial) < self._loss(found[-1][1]):
                later = {each.number for _, each in ended[place + 1 :]}
                begun = (t for t in self.trials if t.started and t.started <= time)
                done = sum(self._work(each) for each in begun if each.number not in later)
                found.append((self.spent * done / (whole or 1), trial))
        return found

    def _bowl(self, noise: float | None) -> Bowl:
        return Bowl(self.trials, self.ranked[0], self.sign, self.fixed, self.ranges, noise)

    def _work(self, trial: TrialSnapshot) -> float:
        if self.unit == "seconds":
            return trial.seconds or 0.0
        return (trial.last_step or 1) if self.unit == "trainings" else trial.outcome.is_counted

    def _loss(self, trial: TrialSnapshot) -> float:
        assert trial.values
        return self.sign * trial.values[0]

    def _setting(self, trial: TrialSnapshot) -> str:
        return spelled({n: v for n, v in trial.params.items() if n not in self.fixed})

    @cached_property
    def _losses(self) -> list[float]:
        """The best of each setting, in order."""
        best: dict[str, float] = {}
        for trial in self.ranked:
            best.setdefault(self._setting(trial), self._loss(trial))
        return list(filter(math.isfinite, best.values()))

    @property
    def _spread(self) -> float:
        return statistics.median_low(self._losses) - self._losses[0] if self._losses else 0.0

    @cached_property
    def _distributions(self) -> dict[str, BaseDistribution]:
        """The latest of each tuned parameter."""
        pairs = (pair for trial in self.trials for pair in trial.stored.distributions.items())
        return {name: each for name, each in pairs if name not in self.fixed}

    def _range_of(self, name: str, trial: TrialSnapshot) -> Dimension | None:
        """The range, or the list of numbers, that the search last drew from."""
        declared = (self.space or {}).get(name)
        if isinstance(declared, Cases):
            given = declared.given(trial.params)
            return given.chosen if isinstance(given, Cases) else None
        try:
            drawn = read_dimension(self._distributions[name])
        except Invalid:
            return None
        if declared and declared.is_derived:
            return None
        return replace(drawn, when=declared.when) if declared else drawn


def tunings_of(study: StudySnapshot) -> list[Tuning]:
    """One for each value of `compare`, in the order of the choices. Empty without `compare`."""
    if not (name := study.settings.get("compare")):
        return []
    space = {key: read_any_dimension(each) for key, each in study.settings["space"].items()}
    ranked = list(filter(study.has_present_parameters, ranked_trials(study)))
    kept = [trial for trial in study.trials if trial.outcome is not Outcome.DOUBTED]
    seeds = (seeds_among(trial.params, study.settings.get("command")) for trial in kept)
    fixed = frozenset({name}.union(*seeds))
    sign = 1 if study.directions[0] == "minimize" else -1
    unit: Unit = study.budget.unit if study.budget else "trials"
    is_grid = study.settings.get("sampler") == "grid"
    ranges, tunings = study.present_ranges, []
    for value in space[name].points() or ():
        key = spelled(value)
        trials = [trial for trial in kept if choice_of(trial.stored, name) == key]
        own = [trial for trial in ranked if choice_of(trial.stored, name) == key]
        spent = _spent(study, trials, key, unit)
        tunings.append(Tuning(value, trials, own, sign, spent, fixed, space, is_grid, unit, ranges))
    return tunings


def _spent(study: StudySnapshot, trials: Sequence[TrialSnapshot], key: str, unit: Unit) -> float:
    own = [trial for trial in trials if trial.folder]
    if unit == "trials" or not own:
        return count_spent(own)
    if unit == "seconds":
        return round(sum(trial.seconds or 0.0 for trial in own), 3)
    stored: Mapping[str, float] = system_attrs(study.study).get(
        spending_key(own[0].record.owner), {}
    )
    return stored.get(f"trainings {key}", 0.0)


def _place(dimension: Dimension, value: Any) -> float | None:
    """From 0 to 1. Of only two or three values, the best is at an end more often than not."""
    points = dimension.points()
    if not is_number(value) or (points is not None and len(points) < 4):
        return None
    if isinstance(dimension, Floats | Integers) and dimension.low <= value <= dimension.high:
        scale = math.log if dimension.log else float
        low, high = scale(dimension.low), scale(dimension.high)
        return (scale(value) - low) / (high - low)
    if isinstance(dimension, Choices) and all(map(is_number, dimension.values)):
        ordered = sorted(dimension.values)
        return ordered.index(value) / (len(ordered) - 1) if value in ordered else None
    return None


def _can_pass(dimension: Dimension, is_high: bool) -> bool:
    """A range that starts at 0, as dropout's does, seldom can go lower. Nor can a count from 1."""
    if isinstance(dimension, Floats | Integers):
        return is_high or _steps_below(dimension) > 0
    low = min(dimension.points() or ())
    return is_high or not (low == 0 or (type(low) is int and low == 1))


def _steps_below(dimension: Floats | Integers) -> float:
    """How many steps lower the range can begin without passing 0, or for a count 1."""
    if dimension.low == 0:
        return 0
    if dimension.low < 0 or not dimension.step:
        return math.inf
    return int((dimension.low - isinstance(dimension, Integers)) / dimension.step + 1e-9)


def _beyond(start: float, end: float, dimension: Floats | Integers) -> float:
    if dimension.log:
        further = end * math.sqrt(end / start)
    else:
        further = end + (end - start) / 2
        further = max(further, 0.0) if end > 0 else further
        further = min(further, (1 + end) / 2) if 0 <= start < end < 1 else further  # A rate.
    if step := dimension.step:
        steps: float = max(int(abs(further - end) / step), 1)
        steps = steps if end > start else -min(steps, _steps_below(dimension))
        return round(end + steps * step, 12)
    return float(f"{further:.2g}") if abs(further - end) > abs(end) / 10 else round(further, 6)
