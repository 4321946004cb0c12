"""How often the verdict of `compare` is right, in simulated studies whose truth is known.

Run it as `python benchmarks/compare.py [STUDIES [ROW...]]`. Each of two values has a bowl of
losses with its optimum in another place, and every run has noise with a standard deviation of 1.
The values' searches are independent, so each is simulated alone, by the policies and the sampler
that real sweeps use. No search minds a constant that is added to its losses, so one pair of
searches serves for every true gain. The verdict's constants were chosen on seeds from 100,000 on.
"""

import math
import sys
from collections import Counter
from dataclasses import dataclass, replace

import numpy as np
import optuna
from optuna.distributions import CategoricalDistribution, FloatDistribution
from search_methods import simulate
from search_own import Budgeted
from search_tasks import Run

from sweeper.access.snapshot import snapshot_trial
from sweeper.analysis.compared_values import judge
from sweeper.analysis.paired_statistics import estimate
from sweeper.analysis.standings import Candidate
from sweeper.analysis.tuning import Tuning
from sweeper.config.algorithms import Choice, make_sampler

STEPS, SEEDS, GAIN = 4, 5, 3.0
TRAININGS, TRIALS = 12, 30
"""Each value's share, of a `budget` or of `n_trials`."""
WEIGHTS = (1, 0.5, 0.2, 0.1)


@dataclass(frozen=True)
class World:
    parameters: int
    depth: float
    """The loss of missing the first parameter's optimum by its whole range."""
    has_budget: bool
    is_skewed: bool = False
    """The bowl is then steeper on one side, and levels off far from its floor."""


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
        if self._world.is_skewed:
            misses = (each * (1.6 if each > 0 else 0.7) for each in misses)
        miss = sum(weight * each**2 for weight, each in zip(WEIGHTS, misses, strict=False))
        miss = math.log1p(5 * miss) / 5 if self._world.is_skewed else miss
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


def verdict(searches, gain, generator):
    """What `compare` says of the second value, given each one's task and trials."""
    tunings, candidates = [], {}
    for value, (task, trials) in enumerate(searches):
        shift, first = -gain * value, 10_000 * value
        snapshots = [snapshot_trial(trial, None, "none") for trial in trials]
        snapshots = [
            replace(t, number=t.number + first, values=t.values and (t.values[0] + shift,))
            for t in snapshots
        ]
        ranked = sorted((t for t in snapshots if t.values), key=lambda trial: trial.values)
        tunings.append(Tuning(value, snapshots, ranked, sign=1, spent=1))
        best = tunings[-1].best
        runs = (task.truth(best.params) + shift + generator.normal(size=SEEDS)).tolist()
        candidates[best.number] = Candidate(best.number, runs, estimate(runs), False)
    return judge(tunings, candidates)[1].comparison


def plain_verdict(world, optima, gain, seed):
    """The value is in `space`, and a reader who knows the noise compares each one's best run."""
    best = [math.inf, math.inf]
    for trial in search(world, Bowls(world, optima, gain), seed, shares=2):
        value = trial.params["value"]
        best[value] = min([best[value], *(trial.values or ())])
    lead, margin = best[0] - best[1], 1.96 * math.sqrt(2)
    return "better" if lead > margin else "worse" if lead < -margin else "unclear"


def measure(world, seeds):
    counts = Counter()
    for seed in seeds:
        generator = np.random.default_rng([seed, 2])
        optima = generator.uniform(1.2, 1.8, (2, world.parameters))
        tasks = [Bowls(world, [optimum]) for optimum in optima]
        searches = [(task, search(world, task, 2 * seed + i)) for i, task in enumerate(tasks)]
        equal, ahead = (verdict(searches, gain, generator) for gain in (0, GAIN))
        low, high = ahead.gain.interval
        counts["equal values told apart"] += equal.verdict != "unclear"
        counts["gain found"] += ahead.verdict == "better"
        counts["interval holds the gain"] += low <= GAIN <= high
    return counts


def measure_plain(world, seeds):
    counts = Counter()
    for seed in seeds:
        optima = np.random.default_rng([seed, 2]).uniform(1.2, 1.8, (2, world.parameters))
        counts["equal values told apart"] += plain_verdict(world, optima, 0, seed) != "unclear"
        counts["gain found"] += plain_verdict(world, optima, GAIN, seed) == "better"
    return counts


ROWS = {
    "parabola": (measure, World(2, 100, False)),
    "skewed": (measure, World(2, 100, False, is_skewed=True)),
    "plain": (measure_plain, World(2, 100, False)),
    "quiet": (measure, World(3, 1000, False)),
    "budget": (measure, World(2, 100, True)),
}

if __name__ == "__main__":
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    studies = int(sys.argv[1]) if sys.argv[1:] else 200
    for name in sys.argv[2:] or ROWS:
        method, world = ROWS[name]
        shares = (f"{what} {n / studies:.1%}" for what, n in method(world, range(studies)).items())
        print(f"{name}: {', '.join(shares)}", flush=True)
