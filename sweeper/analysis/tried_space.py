"""A study's trials on one common space, although its ranges and choices may have changed."""

from __future__ import annotations

import copy
import math
import warnings
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from optuna.distributions import (
    BaseDistribution,
    CategoricalDistribution,
    FloatDistribution,
    IntDistribution,
)
from optuna.trial import FrozenTrial

from sweeper.access.snapshot import StudySnapshot
from sweeper.analysis.results import is_number
from sweeper.config.readers import Invalid
from sweeper.config.space import Dimension
from sweeper.config.space_readers import read_dimension
from sweeper.config.wandb_parameters import Weighted, read_any_dimension
from sweeper.search.points import position_of
from sweeper.study.record import Outcome

_LOG_SPAN = 50


class TriedSpace:
    """The trials that say something about their parameters, with their real values."""

    def __init__(self, study: StudySnapshot) -> None:
        declared = study.settings.get("space") or {}
        self._declared = {name: read_any_dimension(each) for name, each in declared.items()}
        self._trials = [
            trial
            for trial in study.trials
            if trial.drawn and not trial.outcome.is_fault and trial.outcome is not Outcome.DOUBTED
        ]
        self._drawn_from: dict[str, list[BaseDistribution]] = defaultdict(list)
        values: dict[str, list[Any]] = {name: [] for name in self._declared}
        computed = {name for name, each in self._declared.items() if each.is_derived}
        for trial in self._trials:
            computed.update(trial.record.real_values)
            for name, distribution in trial.stored.distributions.items():
                self._drawn_from[name].append(distribution)
                values.setdefault(name, []).append(trial.params[name])
        self.distributions: dict[str, BaseDistribution] = {}
        """For each parameter, one that covers all that it has been."""
        for name, seen in values.items():
            dimension = self._declared.get(name)
            if name not in computed:
                present = [dimension.distribution] if dimension else []
                self.distributions[name] = _covering([*self._drawn_from[name], *present], seen)
            elif seen:
                self.distributions[name] = _spanned_by(seen, isinstance(dimension, Weighted))

    def trials(self, objective: int) -> list[FrozenTrial]:
        """With their real parameters, and the value of that objective alone."""
        trials = []
        for trial in self._trials:
            params = {name: trial.params[name] for name in trial.drawn}
            # A value that was enqueued may have no place, such as 0 on a log scale.
            if all(0 <= position_of(self.distributions[n], v) <= 1 for n, v in params.items()):
                own = copy.copy(trial.stored)
                own.params, own.distributions = params, self.distributions
                own.values = trial.values and [trial.values[objective]]
                trials.append(own)
        return trials

    def dimensions(self) -> dict[str, Dimension]:
        """The declared space, and what the objective suggests to every trial in the same way."""
        complete = [trial for trial in self._trials if trial.values]
        dimensions = dict(self._declared)
        for name, each in self._drawn_from.items():
            is_same = each and each.count(each[0]) == len(each)
            if name not in dimensions and is_same and all(name in t.drawn for t in complete):
                with suppress(Invalid):
                    dimensions[name] = read_dimension(each[0])
        return dimensions


def _covering(distributions: Sequence[Any], values: Sequence[Any]) -> BaseDistribution:
    """Of the kind of the last of the distributions."""
    last = distributions[-1]
    alike = [each for each in distributions if type(each) is type(last)]
    if isinstance(last, CategoricalDistribution):
        return _choices([choice for each in reversed(alike) for choice in each.choices])
    ends = {end for each in alike for end in (each.low, each.high)} | {*filter(is_number, values)}
    ends = {end for end in ends if end > 0 or not last.log}
    low, high, step = min(ends), max(ends), last.step
    if step and any(abs(math.remainder(end - low, step)) > 1e-6 * step for end in ends):
        step = None
    if isinstance(last, IntDistribution):
        return IntDistribution(int(low), int(high), last.log, step or 1)
    return (
        FloatDistribution(round(low, 12), round(high, 12), step=step)
        if step
        else (FloatDistribution(low, high, last.log))
    )


def _spanned_by(values: Sequence[Any], are_choices: bool) -> BaseDistribution:
    """For a parameter whose values are computed from what the sampler draws."""
    if are_choices or not all(map(is_number, values)):
        return _choices(values)
    low, high = min(values), max(values)
    kind = IntDistribution if all(type(each) is int for each in values) else FloatDistribution
    return kind(low, high, log=0 < low < high / _LOG_SPAN)


def _choices(values: Sequence[Any]) -> CategoricalDistribution:
    distinct = {repr(value): value for value in values}
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # Optuna warns of lists and mappings.
        return CategoricalDistribution(list(distinct.values()))
