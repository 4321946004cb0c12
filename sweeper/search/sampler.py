"""The sampler of the budgeted search, which learns from trials that have not finished.

Each trial is scored by the rank of its predicted result, so a paused trial counts as soon as it has
reported. A Gaussian process is fitted to those scores, and the next trial is the candidate that
could plausibly be best. Some draws stay random, because early values may mislead.
"""

from __future__ import annotations

import functools
import zlib
from collections.abc import Sequence
from typing import Any

import numpy as np
from optuna import Study
from optuna.distributions import BaseDistribution
from optuna.samplers import BaseSampler
from optuna.study import StudyDirection
from optuna.trial import FrozenTrial, TrialState
from threadpoolctl import ThreadpoolController

from sweeper.search.curves import Array
from sweeper.search.forecast import Forecast
from sweeper.search.observations import Observation, says_something, usual_length
from sweeper.search.points import Points, count_choices, count_values, value_at
from sweeper.search.surface import fit_to_forecast

RANDOM_FIRST = 10
"""This many trials are drawn at random before the model is used."""
RANDOM_SHARE = 0.2
"""And this share of the later ones."""
NEAR_DEFAULTS = 0.15
"""How far a random draw strays from good defaults, as a share of each range."""
OPTIMISM = 3.0
"""Candidates are compared by their predicted score less this many standard deviations."""
EDGE_PENALTY = 0.3
"""Keeps a parameter near the middle of its range until the scores give a reason to move it."""
CANDIDATES = 128
NEARBY_SHARE = 0.4
"""The share of the candidates that lie near one of the best trials."""
NEARBY = 0.25
"""How near that is, as a share of each range."""
_MOST_REFUSED = 1000

_Plan = dict[str, tuple[BaseDistribution, float]]


class CurveSampler(BaseSampler):
    """Draws all of a trial's parameters together, as positions within their ranges.

    A draw depends only on the seed, the trial's number and the other trials.
    """

    def __init__(
        self, seed: int | None = None, max_step: int | None = None, compare: str | None = None
    ) -> None:
        self._compare = compare
        self._seed = np.random.SeedSequence(None if seed is None else seed % 2**64).entropy
        self._max_step = max_step
        self._plans: dict[int, _Plan] = {}
        """For each trial that is being drawn, the position chosen for each known parameter."""
        self._refused: list[_Plan] = []
        """The plans that broke `require`."""
        self._observations: dict[int, Observation] = {}

    def reseed_rng(self) -> None:
        self._seed = np.random.SeedSequence().entropy

    def infer_relative_search_space(
        self, study: Study, trial: FrozenTrial
    ) -> dict[str, BaseDistribution]:
        # Which parameters a trial has, and in what ranges, shows only as it asks for them.
        return {}

    def sample_relative(
        self, study: Study, trial: FrozenTrial, search_space: dict[str, BaseDistribution]
    ) -> dict[str, Any]:
        return {}

    def sample_independent(
        self,
        study: Study,
        trial: FrozenTrial,
        param_name: str,
        param_distribution: BaseDistribution,
    ) -> Any:
        if trial.params.keys() <= {self._compare} and trial.number in self._plans:
            self._refused.append(self._plans.pop(trial.number))
            self._seed = int(self._generator(trial.number).integers(2**63))
        if trial.number not in self._plans:
            self._plans[trial.number] = self._plan(study, trial.number)
        planned, position = self._plans[trial.number].get(param_name, (None, 0.0))
        is_first = not self._plans[trial.number] if self._compare else trial.number == 0
        sets_the_unit = is_first and not self._max_step
        if sets_the_unit and not (self._refused or count_choices(param_distribution)):
            position = 0.5
        elif planned is None or count_choices(planned) != count_choices(param_distribution):
            generator = self._generator(trial.number, zlib.crc32(ascii(param_name).encode()))
            position = float(_at_random(generator, [param_distribution], 1)[0, 0])
        return value_at(param_distribution, position)

    def after_trial(
        self, study: Study, trial: FrozenTrial, state: TrialState, values: Sequence[float] | None
    ) -> None:
        self._plans.pop(trial.number, None)

    def _generator(self, *key: int) -> np.random.Generator:
        return np.random.default_rng(np.random.SeedSequence(self._seed, spawn_key=key))

    def _observe(self, study: Study, number: int) -> list[Observation]:
        minimize, seen = study.direction is StudyDirection.MINIMIZE, self._observations
        trials = study.get_trials(deepcopy=False)
        length = usual_length(trials, self._max_step)
        others = [each for each in trials if each.number != number and says_something(each)]
        for trial in others:
            if trial.number not in seen or not seen[trial.number].describes(trial, length):
                seen[trial.number] = Observation(trial, minimize, length)
        return [seen[trial.number] for trial in others]

    def _plan(self, study: Study, number: int) -> _Plan:
        observations = self._observe(study, number)
        space = Points([o.point for o in observations], [o.is_whole for o in observations])
        if not space.names:
            return {}
        generator = self._generator(number)
        # While trials keep the cores busy, the threads of BLAS mostly wait for each other.
        with _thread_pools().limit(limits=1, user_api="blas"):
            candidates = _propose(generator, space, observations)
        refused = [
            np.array([plan.get(name, (None, 0.5))[1] for name in space.names])
            for plan in self._refused[-_MOST_REFUSED:]
        ]
        best = space.first_untried(candidates, refused)
        if best is None and (points := space.every_point()) is not None:
            best = space.first_untried(generator.permutation(points), refused)
        positions = (candidates[0] if best is None else best).tolist()
        return dict(zip(space.names, zip(space.distributions, positions, strict=True), strict=True))


@functools.cache
def _thread_pools() -> ThreadpoolController:
    return ThreadpoolController()


def _propose(
    generator: np.random.Generator, space: Points, observations: Sequence[Observation]
) -> Array:
    """Candidates for the next trial, best first."""
    forecast = Forecast([each.curve for each in observations], space.features())
    if forecast.is_known.sum() < RANDOM_FIRST or generator.random() < RANDOM_SHARE:
        defaults = next((row for row, each in enumerate(observations) if each.is_defaults), None)
        if defaults is not None and generator.random() < _trust(forecast, defaults):
            return _near(generator, space, space.tried[[defaults] * CANDIDATES], NEAR_DEFAULTS)
        return _at_random(generator, space.distributions, CANDIDATES)
    surface = fit_to_forecast(space, forecast)
    candidates = _candidates(generator, surface.points)
    rows = space.as_run(candidates)
    mean, deviation = surface.predict(rows)
    merit = OPTIMISM * deviation - mean - EDGE_PENALTY * (space.centred(rows) ** 2).sum(axis=1)
    return candidates[np.argsort(-merit, kind="stable")]


def _trust(forecast: Forecast, defaults: int) -> float:
    """From 0 for defaults that beat half of the other trials or fewer, to 1 if they beat all."""
    others = np.delete(forecast.mean, defaults)[np.delete(forecast.is_known, defaults)]
    beaten = int((forecast.mean[defaults] < others).sum()) * bool(forecast.is_known[defaults])
    return max(2 * (beaten + 1) / (len(others) + 2) - 1, 0.0)


def _at_random(
    generator: np.random.Generator, distributions: Sequence[BaseDistribution], count: int
) -> Array:
    """Random positions that favour the middle of a range, where its author expects the best."""
    first, second = generator.random((2, count, len(distributions)))
    is_range = [count_values(each) > 4 and not count_choices(each) for each in distributions]
    positions: Array = np.where(is_range, (first + second) / 2, first)
    return positions


def _near(generator: np.random.Generator, space: Points, centres: Array, spread: float) -> Array:
    """Positions around the centres. A choice is drawn anew with a chance of `spread`."""
    moved = centres + spread * generator.standard_normal(centres.shape) * ~space.is_choice
    redrawn = np.isnan(centres) | (space.is_choice & (generator.random(centres.shape) < spread))
    return np.where(redrawn, generator.random(centres.shape), moved.clip(0, 1))


def _candidates(generator: np.random.Generator, space: Points) -> Array:
    """Positions from near the five best trials, and from all over the space."""
    count = int(NEARBY_SHARE * CANDIDATES)
    leaders = space.tried[generator.integers(min(5, len(space.tried)), size=count)]
    anywhere = generator.random((CANDIDATES - count, len(space.names)))
    return np.vstack([_near(generator, space, leaders, NEARBY), anywhere])
