"""How often the verdict of `compare` is right, in simulated studies whose truth is known.

Run it as `python benchmarks/compare.py [STUDIES [FIRST_SEED]]`. Each of two values has a bowl of
losses with its optimum in another place, and every run has noise with a standard deviation of 1.
The values' searches are independent, so each is simulated alone, by the policies and the sampler
that real sweeps use. No search minds a constant that is added to its losses, so one pair of
searches serves for every true gain.
"""

import math
import sys
from dataclasses import dataclass

import numpy as np
import optuna
from optuna.distributions import CategoricalDistribution, FloatDistribution
from search_methods import simulate
from search_own import Budgeted
from search_tasks import Run

from sweeper.config.algorithms import Choice, make_sampler

STEPS, SEEDS, GAIN = 8, 5, 3.0
TRAININGS, TRIALS = 15, 20
"""Each value's share, of a `budget` or of `n_trials`."""
WEIGHTS = (1, 0.5, 0.2, 0.1)


@dataclass(frozen=True)
class World:
    parameters: int
    depth: float
    """The loss of missing the first parameter's optimum by its whole range."""
    has_budget: bool


class Bowls:
    """A task with a bowl for each value. With several, the value is one more parameter."""

    length = STEPS

    def __init__(self, world, optima, gain=0.0):
        self._world, self._optima, self._gain = world, optima, gain
        self.space = {f"x{i}": FloatDistribution(1, 2) for i in range(world.parameters)}
        if len(optima) > 1:
            self.space = {"value": CategoricalDistribution((0, 1)), **self.space}

    def truth(self, params):
        value = params.get("value", 0)
        misses = (params[f"x{i}"] - best for i, best in enumerate(self._optima[value]))
        miss = sum(weight * each**2 for weight, each in zip(WEIGHTS, misses, strict=False))
        return self._world.depth * miss - self._gain * value

    def run(self, params, used, generator):
        """Early values mislead by a few times the noise, and by more for a poor setting."""
        truth = self.truth(params)
        result = truth + generator.normal()
        early = generator.normal(0, 2 + 0.3 * abs(truth))
        steps = range(1, STEPS + 1)
        curve = [(s, result + (30 + early) * (1 / s - 1 / STEPS)) for s in steps]
        return Run(curve, result, truth)


def search(world, task, seed, shares=1):
    """Optuna's trials of one search."""
    if world.has_budget:
        method = Budgeted(task, seed, shares * TRAININGS, slots=1)
        simulate(method, shares * TRAININGS, slots=1)
        return method.get_trials()
    sampler = make_sampler(Choice("tpe"), seed=seed, run=0, objectives=1)
    study, generator = optuna.create_study(sampler=sampler), np.random.default_rng([seed, 1])
    for _ in range(shares * TRIALS):
        trial = study.ask(task.space)
        study.tell(trial, task.run(trial.params, None, generator).result)
    return study.trials
