"""The sampler of the budgeted search, which learns from trials that have not finished.

Each trial is scored by the rank of its best value so far, so a paused trial counts as soon as it
has reported. A Gaussian process is fitted to those scores, and the next trial is the candidate that
could plausibly be best. Some draws stay random, because early values favour fast starters.
"""

from __future__ import annotations

import functools
import itertools
import math
import zlib
from bisect import bisect_right
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray
from optuna import Study
from optuna.distributions import (
    BaseDistribution,
    CategoricalDistribution,
    FloatDistribution,
    IntDistribution,
)
from optuna.samplers import BaseSampler
from optuna.study import StudyDirection
from optuna.trial import FrozenTrial, TrialState
from scipy.linalg import lapack
from scipy.special import ndtri
from threadpoolctl import ThreadpoolController

from sweeper.study.record import RECORD_KEY

Array = NDArray[np.float64]

RANDOM_FIRST = 10
"""This many trials are drawn at random before the model is used."""
RANDOM_SHARE = 0.2
"""And this share of the later ones."""
NEAR_DEFAULTS = 0.15
"""How far a random draw strays from good defaults, as a share of each range."""
OPTIMISM = 2.5
"""Candidates are compared by their predicted score less this many standard deviations."""
EDGE_PENALTY = 0.5
"""Keeps a parameter near the middle of its range until the scores give a reason to move it."""
CANDIDATES = 128
NEARBY_SHARE = 0.4
"""The share of the candidates that lie near one of the best trials."""
NEARBY = 0.25
"""How near that is, as a share of each range."""
LENGTH_SCALE = 0.6
"""Over this share of a range the score is expected to change, in a space of seven parameters."""
LINEAR = 0.5
"""The variance of the score's slope across a range."""
NOISE = 0.05
MOST_TRIALS = 200
"""The model sees the best and the latest trials, up to this many, which keeps a draw quick."""


class Observation:
    """What one trial says about its parameters. Losses are values, negated if maximized."""

    def __init__(self, trial: FrozenTrial, minimize: bool) -> None:
        sign = 1 if minimize else -1
        self.trial, self.number, self.sign = trial, trial.number, sign
        self.loss = _best_loss(trial, sign)
        self.result = sign * trial.values[0] if trial.state is TrialState.COMPLETE else None
        self.is_whole = bool(trial.intermediate_values) or self.result is not None
        """Whether it has got far enough to have asked for all its parameters."""
        self.is_defaults = bool(trial.system_attrs.get(RECORD_KEY, {}).get("is_defaults"))
        self.distributions = dict(trial.distributions)
        # A range may depend on other parameters, so each trial is placed within its own.
        self.positions = {
            name: position_of(self.distributions[name], value)
            for name, value in trial.params.items()
        }
        self._progress = trial.state, len(trial.params), len(trial.intermediate_values)

    def describes(self, trial: FrozenTrial) -> bool:
        """Whether the trial is still as it was. Some storages change a trial in place."""
        progress = trial.state, len(trial.params), len(trial.intermediate_values)
        return trial is self.trial and progress == self._progress


class CurveSampler(BaseSampler):
    """Draws all of a trial's parameters together, as positions within their ranges.

    A draw depends only on the seed, the trial's number and the other trials.
    """

    def __init__(self, seed: int | None = None) -> None:
        self._seed = np.random.SeedSequence(None if seed is None else seed % 2**64).entropy
        self._plans: dict[int, dict[str, tuple[BaseDistribution, float]]] = {}
        """For each trial that is being drawn, the position chosen for each known parameter."""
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
        if not trial.params and trial.number in self._plans:  # The last draw broke `require`.
            del self._plans[trial.number]
            self._seed = int(self._generator(trial.number).integers(2**63))
        if trial.number not in self._plans:
            self._plans[trial.number] = self._plan(study, trial.number)
        planned, position = self._plans[trial.number].get(param_name, (None, 0.0))
        if planned is None or _choices(planned) != _choices(param_distribution):
            generator = self._generator(trial.number, zlib.crc32(ascii(param_name).encode()))
            position = float(_at_random(generator, [param_distribution], 1)[0, 0])
        return value_at(param_distribution, position)

    def after_trial(
        self, study: Study, trial: FrozenTrial, state: TrialState, values: Sequence[float] | None
    ) -> None:
        self._plans.pop(trial.number, None)

    def _generator(self, *key: int) -> np.random.Generator:
        return np.random.default_rng(np.random.SeedSequence(self._seed, spawn_key=key))

    def _observe(self, study: Study) -> list[Observation]:
        minimize, seen = study.direction is StudyDirection.MINIMIZE, self._observations
        for trial in study.get_trials(deepcopy=False):
            if trial.number not in seen or not seen[trial.number].describes(trial):
                seen[trial.number] = Observation(trial, minimize)
        return [each for _, each in sorted(seen.items()) if each.positions]

    def _plan(self, study: Study, number: int) -> dict[str, tuple[BaseDistribution, float]]:
        ranked, scores = rank([each for each in self._observe(study) if each.number != number])
        if len(ranked) > MOST_TRIALS:
            half = MOST_TRIALS // 2
            latest = sorted(range(half, len(ranked)), key=lambda i: -ranked[i].number)[:half]
            kept = [*range(half), *sorted(latest)]
            ranked, scores = [ranked[i] for i in kept], scores[[i for i in kept if i < len(scores)]]
        space = _Space(ranked)
        if not space.names:
            return {}
        generator = self._generator(number)
        if len(scores) < RANDOM_FIRST or generator.random() < RANDOM_SHARE:
            candidates = _at_random(generator, space.distributions, CANDIDATES)
            defaults = next((row for row, each in enumerate(ranked) if each.is_defaults), None)
            if defaults is not None and generator.random() < _trust(ranked[defaults], ranked):
                centres = space.tried[[defaults] * CANDIDATES]
                candidates = _near(generator, space, centres, NEAR_DEFAULTS)
            merit = np.zeros(CANDIDATES)
        else:
            candidates = _candidates(generator, space)
            rows = space.as_run(candidates)
            # While trials keep the cores busy, the threads of BLAS mostly wait for each other.
            with _thread_pools().limit(limits=1, user_api="blas"):
                mean, deviation = _GaussianProcess(space, scores).predict(rows)
            merit = OPTIMISM * deviation - mean - EDGE_PENALTY * (space.centred(rows) ** 2).sum(1)
        best = space.first_untried(candidates[np.argsort(-merit, kind="stable")]).tolist()
        return dict(zip(space.names, zip(space.distributions, best, strict=True), strict=True))


@functools.cache
def _thread_pools() -> ThreadpoolController:
    return ThreadpoolController()


def rank(observations: Sequence[Observation]) -> tuple[list[Observation], Array]:
    """Sort trials, best first, and score their ranks on a normal curve, where lower is better.

    Trials of which nothing is known yet come last and have no score.
    """
    losses = {each: each.loss for each in observations if not math.isnan(each.loss)}
    # What complete trials returned decides their order, since it may differ from what they report.
    complete = [each for each in losses if each.result is not None and each.loss < math.inf]
    complete.sort(key=lambda each: each.result or 0.0)
    losses.update(zip(complete, sorted(each.loss for each in complete), strict=True))
    known = sorted(losses, key=losses.__getitem__)
    ordered = np.array(sorted(losses.values()))
    ranks = (ordered.searchsorted(ordered, "left") + ordered.searchsorted(ordered, "right")) / 2
    unknown = [each for each in observations if each not in losses]
    return known + unknown, ndtri(ranks / max(len(known), 1))


def _best_loss(trial: FrozenTrial, sign: int) -> float:
    """The best value so far, negated if maximized. Infinite if the trial failed, NaN if unknown."""
    reports = trial.intermediate_values.values()
    # Running out of memory and diverging are stored as a broken constraint.
    if trial.state is TrialState.FAIL or any(value > 0 for value in trial.constraints.values()):
        return math.inf
    if trial.state is TrialState.COMPLETE:
        reports = reports or trial.values
    elif not reports:
        cancelled = trial.system_attrs.get(RECORD_KEY, {}).get("outcome") == "cancelled"
        return math.inf if trial.state is TrialState.PRUNED and not cancelled else math.nan
    elif not math.isfinite(next(reversed(reports))):
        return math.inf
    best = min if sign > 0 else max
    return sign * best(filter(math.isfinite, reports), default=sign * math.inf)


def _trust(defaults: Observation, observations: Sequence[Observation]) -> float:
    """From 0 for defaults that beat half of the other trials or fewer, to 1 if they beat all.

    They always run to their end, so each comparison is made at the step that the other reached.
    """
    if not math.isfinite(defaults.loss):
        return 0.0
    reports = sorted(defaults.trial.intermediate_values.items())
    steps = [step for step, _ in reports]
    bests = list(itertools.accumulate((defaults.sign * value for _, value in reports), min))

    def beats(other: Observation) -> bool:
        step = other.trial.last_step
        if step is None or not steps or other.result is not None:
            return defaults.loss < other.loss
        return bests[max(bisect_right(steps, step) - 1, 0)] < other.loss

    others = [each for each in observations if each is not defaults and not math.isnan(each.loss)]
    return max(2 * (sum(map(beats, others)) + 1) / (len(others) + 2) - 1, 0.0)


def _choices(distribution: BaseDistribution) -> int:
    """How many choices there are, or 0 for a range."""
    return len(distribution.choices) if isinstance(distribution, CategoricalDistribution) else 0


def _bounds(distribution: FloatDistribution | IntDistribution) -> tuple[float, float]:
    """The ends of a range on its own scale, wide enough to give the outer steps their share."""
    margin = (distribution.step or 0) / 2
    low, high = distribution.low - margin, distribution.high + margin
    return (math.log(low), math.log(high)) if distribution.log else (low, high)


def position_of(distribution: BaseDistribution, value: Any) -> float:
    """Where a value lies in its range or among its choices, from 0 to 1. NaN if it cannot."""
    try:
        if not isinstance(distribution, FloatDistribution | IntDistribution):
            return (distribution.to_internal_repr(value) + 0.5) / _choices(distribution)
        low, high = _bounds(distribution)
        scaled = math.log(value) if distribution.log else float(value)
    except (ValueError, TypeError):
        return math.nan
    return (scaled - low) / (high - low) if high > low else 0.5


def value_at(distribution: BaseDistribution, position: float) -> Any:
    """The allowed value nearest to a position."""
    if not isinstance(distribution, FloatDistribution | IntDistribution):
        count = _choices(distribution)
        return distribution.to_external_repr(min(int(position * count), count - 1))
    low, high = _bounds(distribution)
    value = low + position * (high - low)
    value = math.exp(value) if distribution.log else value
    if step := distribution.step:
        value = distribution.low + round((value - distribution.low) / step) * step
    return min(max(value, distribution.low), distribution.high)


def _levels(distribution: BaseDistribution) -> float:
    """How many values there are."""
    if isinstance(distribution, FloatDistribution | IntDistribution):
        width, step = distribution.high - distribution.low, distribution.step
        return round(width / step) + 1 if step else math.inf if width else 1
    return _choices(distribution)


def _at_random(
    generator: np.random.Generator, distributions: Sequence[BaseDistribution], count: int
) -> Array:
    """Random positions that favour the middle of a range, where its author expects the best."""
    first, second = generator.random((2, count, len(distributions)))
    is_range = [_levels(each) > 4 and not _choices(each) for each in distributions]
    positions: Array = np.where(is_range, (first + second) / 2, first)
    return positions


def _near(generator: np.random.Generator, space: _Space, centres: Array, spread: float) -> Array:
    """Positions around the centres. A choice is drawn anew with a chance of `spread`."""
    moved = centres + spread * generator.standard_normal(centres.shape) * ~space.is_choice
    redrawn = np.isnan(centres) | (space.is_choice & (generator.random(centres.shape) < spread))
    return np.where(redrawn, generator.random(centres.shape), moved.clip(0, 1))


def _candidates(generator: np.random.Generator, space: _Space) -> Array:
    """Positions from near the five best trials, and from all over the space."""
    count = int(NEARBY_SHARE * CANDIDATES)
    leaders = space.tried[generator.integers(min(5, len(space.tried)), size=count)]
    anywhere = generator.random((CANDIDATES - count, len(space.names)))
    return np.vstack([_near(generator, space, leaders, NEARBY), anywhere])


class _Space:
    """The parameters that trials have had. A trial is a row of positions, NaN for one it lacks."""

    def __init__(self, observations: Sequence[Observation]) -> None:
        latest: dict[str, BaseDistribution] = {}
        for each in sorted(observations, key=lambda each: each.number):
            latest.update(each.distributions)
        self.names = [name for name, each in latest.items() if _levels(each) > 1]
        self.distributions = [latest[name] for name in self.names]
        self.is_choice = np.array([_choices(each) > 0 for each in self.distributions], bool)
        rows = [[each.positions.get(n, math.nan) for n in self.names] for each in observations]
        self.tried = np.array(rows).reshape(len(rows), len(self.names))
        self._discrete = [
            column
            for column, each in enumerate(self.distributions)
            if _choices(each) or _levels(each) <= 32
        ]
        self._conditions = self._find_conditions(self.tried[[o.is_whole for o in observations]])

    def _find_conditions(self, rows: Array) -> list[tuple[int, int, Array]]:
        """Each parameter that some trials lack, one that decides it, and its values for "lacks"."""
        conditions = []
        lacks, values = np.isnan(rows), _filled(rows, -1)
        for column in np.flatnonzero(lacks.any(axis=0)).tolist():
            deciding = [
                (len(off) + len(on), parent, off)
                for parent in self._discrete
                if parent < column
                and (on := set(values[~lacks[:, column], parent]))
                and (off := set(values[lacks[:, column], parent])).isdisjoint(on)
            ]
            if deciding:
                _, parent, off = min(deciding)
                conditions.append((column, parent, np.array(list(off)).round(9)))
        return conditions

    def as_run(self, candidates: Array) -> Array:
        """The rows that trials would have: on the steps, and without inactive parameters."""
        rows = candidates.copy()
        for column in self._discrete:
            each = self.distributions[column]
            if getattr(each, "log", False):
                rows[:, column] = [position_of(each, value_at(each, p)) for p in rows[:, column]]
            else:
                levels = _levels(each)
                rows[:, column] = (
                    (rows[:, column] * levels // 1).clip(0, levels - 1) + 0.5
                ) / levels
        for column, parent, off in self._conditions:
            rows[np.isin(_filled(rows[:, parent], -1).round(9), off), column] = math.nan
        return rows

    def first_untried(self, candidates: Array) -> Array:
        """The first candidate that repeats no trial, or the first of all if each does.

        Ranges can repeat too, since candidates beyond a range's end are moved onto it.
        """
        tried = set(map(tuple, _filled(self.tried, -1).round(9).tolist()))
        for index, row in enumerate(self.as_run(candidates)):
            exact = [
                -1 if math.isnan(position) else position_of(each, value_at(each, position))
                for each, position in zip(self.distributions, row, strict=True)
            ]
            if tuple(np.round(exact, 9).tolist()) not in tried:
                return np.asarray(candidates[index])
        return np.asarray(candidates[0])

    def distances(self, rows: Array, others: Array) -> Array:
        """For each parameter, the squared distance from each row to each of the others."""
        first, second = _filled(rows, 0.5).T.copy(), _filled(others, 0.5).T.copy()
        squares = (first[:, :, None] - second[:, None, :]) ** 2
        # Two different choices are as far apart as the middle and the end of a range.
        squares[self.is_choice] = (squares[self.is_choice] > 0) / 4
        return squares

    def centred(self, rows: Array) -> Array:
        """The positions within ranges, from the middle."""
        return _filled(rows[:, ~self.is_choice] - 0.5, 0)


def _filled(rows: Array, lacking: float) -> Array:
    return np.where(np.isnan(rows), lacking, rows)


class _GaussianProcess:
    """Predicts scores, with a Matérn 5/2 kernel on top of a linear trend.

    Trials beyond the scores are still running. They are taken to turn out as predicted, which
    removes the uncertainty that would draw other slots to the same place.
    """

    def __init__(self, space: _Space, scores: Array) -> None:
        self._space = space
        count, known = len(space.tried), len(scores)
        squares = space.distances(space.tried, space.tried).reshape(len(space.names), -1)
        centred = space.centred(space.tried)
        fixed = LINEAR * centred @ centred.T + NOISE * np.eye(count)
        usual = math.log(LENGTH_SCALE * math.sqrt(len(space.names) / 7))
        scales = np.full(len(space.names), usual)
        # A few steps up the likelihood shorten the length scales of the parameters that matter.
        for steps_left in range(3, -1, -1):
            self._weights = np.exp(-2 * scales)
            kernel, slope = _matern((self._weights @ squares).reshape(count, count))
            self._inverse = lapack.dtrtri(np.linalg.cholesky(kernel + fixed), lower=True)[0]
            inverse = self._inverse[:known]
            self._alpha = inverse.T @ (inverse[:, :known] @ scores)
            if steps_left:
                fit = np.outer(self._alpha, self._alpha) - inverse.T @ inverse
                gradient = self._weights * (squares @ (fit * slope).ravel()) / 2
                scales += ((gradient - 2 * (scales - usual)) / (2 + known / 12)).clip(-0.4, 0.4)

    def predict(self, rows: Array) -> tuple[Array, Array]:
        """The mean and the standard deviation of each row's score."""
        space, centred = self._space, self._space.centred(rows)
        kernel, _ = _matern(np.tensordot(self._weights, space.distances(space.tried, rows), 1))
        kernel += LINEAR * space.centred(space.tried) @ centred.T
        explained = ((self._inverse @ kernel) ** 2).sum(axis=0)
        variance = 1 + LINEAR * (centred**2).sum(axis=1) - explained
        return self._alpha @ kernel, np.sqrt(variance.clip(0))


def _matern(squares: Array) -> tuple[Array, Array]:
    """The kernel at these squared distances, and the factor that its derivatives share."""
    scaled = np.sqrt(5 * squares)
    decay = np.exp(-scaled)
    near = (1 + scaled) * decay
    return near + 5 / 3 * squares * decay, 5 / 3 * near
