"""Random functions of known truth, and simulated sweeps of the real search over them."""

import copy
import functools
import math
import pickle
from dataclasses import dataclass

import numpy as np
from optuna.distributions import CategoricalDistribution, FloatDistribution, IntDistribution
from search_methods import simulate
from search_own import Budgeted
from search_tasks import Run, Task

from sweeper.config.loading import settings_from
from sweeper.scheduler.messages import Steered
from sweeper.search.points import count_choices, position_of, value_at

RANGES = [
    FloatDistribution(1e-5, 1e-1, log=True),
    FloatDistribution(0.5, 8),
    IntDistribution(16, 512, step=16),
]


class Synthetic(Task):
    """Three to seven parameters. `x0` dominates, some matter a little, and the last never does.

    A range has a lopsided valley, perhaps rippled, whose floor may lie beyond its ends. Two
    parameters may interact, the sum may be bent, and the worst settings may diverge. Curves cross,
    because a parameter and the seed set how fast a trial learns.
    """

    length = longest = 10

    def __init__(self, seed, is_noise=False):
        random = np.random.default_rng([seed, 29])
        count = int(random.integers(3, 8))
        self.space, self._effects = {}, []
        for index in range(count):
            if random.random() < 0.22:
                levels = random.permutation(np.linspace(0, 1, random.integers(2, 5)))
                distribution = CategoricalDistribution("abcd"[: len(levels)])
                effect = functools.partial(_level, levels)
            else:
                distribution = RANGES[random.choice(3, p=[0.45, 0.4, 0.15])]
                shape = random.uniform([-0.15, 1, -1, 0], [1.15, 2.5, 1, 6])
                effect = functools.partial(_valley, *shape, 0.06 * (random.random() < 0.3))
            self.space[f"x{index}"] = distribution
            self._effects.append(effect)
        active = 0 if is_noise else int(random.integers(1, count))
        self.idle = list(self.space)[active:]
        self._weights = np.append(1, random.uniform(0.1, 0.55, count - 1))
        self._weights[active:] = 0
        self._weights /= [each(np.linspace(0, 0.999, 200)).std() for each in self._effects]
        self._interaction = random.choice([0, 0.2, 0.4]) * (active > 1)
        self._bend = random.choice([-0.25, 0, 0, 0.35])
        self._drift = random.normal(0, 0.5) * (active > 0), random.integers(max(active, 1))
        self._slowness, self._returns = random.uniform(1, 5), random.choice(["last", "best", "own"])
        self._sample = random.random((20_000, count))
        losses = self._loss(self._sample)
        self._noise = 1.0 if is_noise else losses.std() * math.exp(random.uniform(-4.6, -1.6))
        diverges = active and random.random() < 0.2
        self._diverges_above = np.quantile(losses, 0.9) if diverges else math.inf

    def _loss(self, rows):
        parts = [w * e(x) for w, e, x in zip(self._weights, self._effects, rows.T, strict=True)]
        total = sum(parts) + self._interaction * parts[0] * (2 * rows[:, 1] - 1)
        return 1 + (np.expm1(self._bend * total) / self._bend if self._bend else total)

    def _result(self, loss):
        """What the objective returns, which need not be in the units that it reports."""
        return 20 * loss - 100 if self._returns == "own" else loss

    def _row(self, params):
        return np.array([[position_of(each, params[name]) for name, each in self.space.items()]])

    def truth(self, params):
        return float(self._result(self._loss(self._row(params))[0]))

    @functools.cached_property
    def best(self):
        """The parameters with the best true result."""
        row = self._sample[self._loss(self._sample).argmin()].copy()
        for column, each in 3 * list(enumerate(self.space.values())):
            rows = np.tile(row, (201, 1))
            values = (value_at(each, position) for position in np.linspace(0, 1, 201))
            rows[:, column] = [position_of(each, value) for value in values]
            row = rows[self._loss(rows).argmin()]
        return {n: value_at(d, x) for (n, d), x in zip(self.space.items(), row, strict=True)}

    @functools.cached_property
    def shares(self):
        """The share of the results' variance over the space that each parameter has alone."""
        losses, shares = self._loss(self._sample), {}
        for column, (name, each) in zip(self._sample.T, self.space.items(), strict=True):
            bins = (column * (count_choices(each) or 30)).astype(int)
            means = np.bincount(bins, losses) / np.bincount(bins)
            shares[name] = means[bins].var() / (losses.var() + self._noise**2)
        return shares

    def run(self, params, used, generator):
        row, steps = self._row(params), np.arange(2, self.length + 1)
        loss, (drift, column) = self._loss(row)[0], self._drift
        gap = self._slowness * math.exp(drift * (row[0, column] - 0.5) + generator.normal(0, 0.08))
        noise = self._noise * (0.85 * generator.normal() + 0.5 * generator.normal(size=len(steps)))
        curve = loss + gap * (1 / steps - 1 / self.length) + noise
        if loss > self._diverges_above:
            return Run([(2, math.nan)], math.inf, math.inf)
        result = self._result(curve.min() if self._returns == "best" else curve[-1])
        reports = list(zip(steps.tolist(), curve.tolist(), strict=True))
        return Run(reports, float(result), self.truth(params))


def _level(levels, positions):
    return levels[(positions * len(levels)).astype(int)]


def _valley(floor, power, lean, phase, ripple, positions):
    away = positions - floor
    depth = np.abs(away) ** power * np.exp(lean * np.sign(away))
    return depth + ripple * np.abs(away) * (1 + np.sin(18 * positions + phase))


@dataclass(frozen=True)
class Sweep:
    trials: list
    doubled: list | None
    """The trials after the budget was doubled and the same sweep went on."""


class _Resumable(Budgeted):
    """Its clock runs on from one simulation to the next."""

    _earlier = _now = 0

    def _tell(self, now, *events):
        self._now = self._earlier + now
        return super()._tell(self._now, *events)

    def raise_budget(self, trainings):
        self._earlier = self._now
        settings = settings_from({"budget": f"{trainings}x", "max_failures": 0}, in_python=True)
        self._tell(0, Steered(settings))


def sweep(seed, trainings, is_noise, doubles, cache):
    """One sweep over `Synthetic(seed)`, from the cache folder if it has run before."""
    path = cache and cache / f"{seed}-{trainings}-{is_noise:d}-{doubles:d}.pickle"
    if path and path.exists():
        return pickle.loads(path.read_bytes())
    method = _Resumable(Synthetic(seed, is_noise), seed, trainings, slots=1)
    simulate(method, math.inf, 1)
    trials = copy.deepcopy(method.get_trials())
    if doubles:
        method.raise_budget(2 * trainings)
        simulate(method, math.inf, 1)
    done = Sweep(trials, method.get_trials() if doubles else None)
    if path:
        path.write_bytes(pickle.dumps(done))
    return done
