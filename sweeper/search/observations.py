"""Reads stored trials into the model of the results."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence

import numpy as np
from optuna.distributions import BaseDistribution
from optuna.trial import FrozenTrial, TrialState

from sweeper.access.snapshot import StudySnapshot, TrialSnapshot
from sweeper.search.curves import Curve
from sweeper.search.forecast import Forecast
from sweeper.search.points import Point, Points
from sweeper.study.record import Outcome, is_doubted, stored_record


class Observation:
    """What one trial says about its parameters."""

    def __init__(
        self,
        trial: FrozenTrial,
        minimize: bool,
        length: int,
        ranges: Mapping[str, BaseDistribution] = {},
    ) -> None:
        """`length` is the steps of a training, for a trial that has no length of its own."""
        sign, record = 1 if minimize else -1, stored_record(trial)
        self.trial, self.number = trial, trial.number
        self.point = Point.of(trial.params, trial.distributions, ranges)
        self.is_defaults = bool(record.get("is_defaults"))
        steps = sorted(trial.intermediate_values)
        losses = [sign * trial.intermediate_values[step] for step in steps]
        has_failed = _has_failed(trial, losses, record.get("outcome"))
        is_complete = trial.state is TrialState.COMPLETE and not has_failed
        result = sign * trial.values[0] if is_complete else None
        own = record.get("max_step") or length
        self.curve = Curve.of(steps, losses, own, result=result, has_failed=has_failed)
        self.is_whole = bool(steps) or is_complete
        """Whether it has got far enough to have asked for all its parameters."""
        self._progress = _progress(trial, length)

    def describes(self, trial: FrozenTrial, length: int) -> bool:
        """Whether the trial is still as it was. Some storages change a trial in place."""
        return trial is self.trial and _progress(trial, length) == self._progress


def usual_length(trials: Sequence[FrozenTrial], max_step: int | None = None) -> int:
    """The steps of the first complete trial, or else `max_step`, or the most that any has done."""
    reported = [trial for trial in trials if trial.intermediate_values]
    first = next((trial for trial in reported if trial.state is TrialState.COMPLETE), None)
    steps = first.intermediate_values if first else {0: 0.0}
    if first and not (max_step and max(steps)):
        return max(steps) + (0 in steps)
    if max_step:
        return max_step + any(0 in trial.intermediate_values for trial in reported[:1])
    return max([1, *(trial.last_step or 0 for trial in reported)])


def observe(
    trials: Sequence[FrozenTrial],
    minimize: bool,
    max_step: int | None = None,
    ranges: Mapping[str, BaseDistribution] = {},
) -> list[Observation]:
    """Those of the trials that have parameters, and were not doubted."""
    length = usual_length(trials, max_step)
    return [Observation(each, minimize, length, ranges) for each in trials if says_something(each)]


def observe_in(study: StudySnapshot, trials: Iterable[TrialSnapshot]) -> list[Observation]:
    stored = [trial.stored for trial in trials]
    return observe(stored, study.directions[0] == "minimize", study.max_step, study.present_ranges)


def says_something(trial: FrozenTrial) -> bool:
    return bool(trial.params) and not is_doubted(trial)


def forecast_of(observations: Sequence[Observation]) -> Forecast:
    points = Points([each.point for each in observations])
    return Forecast([each.curve for each in observations], points.features())


def best_first(observations: Sequence[Observation]) -> list[Observation]:
    """The trials that have got to a milestone and not failed, by their predicted results."""
    if not observations:
        return []
    forecast = forecast_of(observations)
    order = np.argsort(forecast.cautious, kind="stable")
    known = (observations[row] for row in order if forecast.is_known[row])
    return [each for each in known if not each.curve.has_failed]


def _progress(trial: FrozenTrial, length: int) -> tuple[object, ...]:
    return trial.state, len(trial.params), len(trial.intermediate_values), length


def _has_failed(trial: FrozenTrial, losses: Sequence[float], outcome: str | None) -> bool:
    # Running out of memory and diverging are stored as a broken constraint.
    if trial.state is TrialState.FAIL or any(value > 0 for value in trial.constraints.values()):
        return True
    if trial.state is TrialState.COMPLETE:
        return not math.isfinite(trial.values[0])
    if losses:
        return not math.isfinite(losses[-1])
    return trial.state is TrialState.PRUNED and outcome != Outcome.CANCELLED
