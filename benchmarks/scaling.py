"""Measures the settings that are predicted for a larger size, on simulated studies.

    python benchmarks/scaling.py [--cache FOLDER] [--studies 200] [--budgeted 100] [--first-seed 0]

Each study tunes three or four sizes, and predicts for 2 to 8 times the largest. The constants of
the fit were chosen on the seeds from 10000.
"""

import argparse
import math
from pathlib import Path

import numpy as np
import optuna
import search_methods as methods
import search_tasks
from optuna.distributions import CategoricalDistribution, FloatDistribution
from optuna.trial import TrialState
from search_own import Budgeted

from sweeper.access.snapshot import StudySnapshot, snapshot_trial
from sweeper.analysis.scaling import predict_at, trends
from sweeper.study.layout import StudyFolder

N_TRIALS, BUDGET = 25, 10
"""For each size."""


class Truth:
    """A loss over sizes and the logarithms of two to four parameters. `idle` has no effect.

    It is steep on one side and flattens on the other, and it jumps or diverges at high rates. Its
    optima are correlated, and follow a power law only roughly.
    """

    def __init__(self, seed):
        random = np.random.default_rng([seed, 30])
        self.sizes = [128 * 2**index for index in range(random.integers(3, 5))]
        self.target = self.sizes[-1] * 2 ** int(random.integers(1, 4))
        self.names = ["lr", "batch", "decay"][: random.choice([1, 2, 2, 2, 3])]
        count = len(self.names)
        slopes = [random.uniform(-1.1, -0.1), random.uniform(0, 0.7), random.uniform(-0.4, 0.4)]
        slopes = np.array(slopes[:count]) * (random.random(count) > 0.2)
        bends, middle = random.normal(0, 0.03, count), np.log(self.sizes).mean()
        self.best = {}
        for size in (*self.sizes, self.target):
            away = math.log(size) - middle
            self.best[size] = slopes * away + bends * away**2 + random.normal(0, 0.07, count)
        self._curvature = np.array([0.02, 0.008, 0.003][:count]) * random.lognormal(0, 0.6, count)
        self._sharpening = random.uniform(-0.3, 0.4)
        self._skew = random.uniform([0.1, -0.7, -0.3], [1.2, 0.7, 1.0])[:count]
        self._is_pointed = random.random() < 0.3
        self._coupling = random.uniform(-0.2, 0.8), random.uniform(-0.5, 0.1)
        self._cliff, self._beyond = random.uniform(0.8, 3), random.choice([math.nan, 0.2, 1.5])
        self.noise = math.exp(random.uniform(math.log(0.0004), math.log(0.004)))
        self.haste = random.uniform(-0.3, 0.8)
        """Early in a training, the best rate is higher by this much."""
        self.grid = random.choice([0, math.log(2) / 2, math.log(2)])
        self.space = {}
        for name in (*self.names, *["idle"] * (count == 1 or random.random() < 0.4)):
            centre, half = random.uniform(-1, 1), random.uniform(2, 3.5)
            low, high = 100 * math.exp(centre - half), 100 * math.exp(centre + half)
            self.space[name] = FloatDistribution(low, high, log=True)

    def place(self, params):
        return np.log([params[name] / 100 for name in self.names])

    def excess(self, size, place):
        """By what share the loss is above the best of its size."""
        away = place - self.best[size]
        away[0] -= sum(c * each for c, each in zip(self._coupling, away[1:], strict=False))
        bent = self._skew * away
        rises = 2 * (np.expm1(bent) - bent) / self._skew**2
        if self._is_pointed:
            rises = np.sqrt(1 + 6 * rises) - 1
        total = self._curvature @ rises * (size / 256) ** self._sharpening
        return total / (1 + total) + (self._beyond if away[0] > self._cliff else 0)


class Size(search_tasks.Task):
    length = longest = 10

    def __init__(self, truth, size):
        self.space, self._truth, self._size = truth.space, truth, size

    def run(self, params, used, generator):
        truth, curve = self._truth, []
        place, level = truth.place(params), 2 + 8 * self._size**-0.35
        if truth.grid:
            place = np.round(place / truth.grid) * truth.grid
        luck = generator.standard_t(5) * truth.noise
        for step in range(1, self.length + 1):
            left = 1 - step / self.length
            excess = truth.excess(self._size, place - truth.haste * left * np.eye(len(place))[0])
            noise = (luck + generator.normal(0, truth.noise * (0.3 + left))) * (1 + 10 * excess)
            curve.append((step, level * (1 + excess + noise) * (0.7 + step**-0.7 * 1.5)))
            if math.isnan(excess):
                return search_tasks.Run(curve, math.inf, math.inf)
        return search_tasks.Run(curve, curve[-1][1], level * (1 + excess))


def whole_trainings(task, seed):
    study = optuna.create_study(sampler=optuna.samplers.TPESampler(seed=seed))
    generator = np.random.default_rng(seed)
    for _ in range(N_TRIALS):
        trial = study.ask(task.space)
        if (result := task.run(trial.params, set(), generator).result) < math.inf:
            study.tell(trial, result)
        else:
            study.tell(trial, state=TrialState.PRUNED)
    return study.get_trials(deepcopy=False)


def budgeted(task, seed):
    method = Budgeted(task, seed, BUDGET, 1)
    methods.simulate(method, BUDGET, 1)
    return method.get_trials()


def study_of(truth, search, seed):
    """One study with the trials of each size's search."""

    def sweep():
        return [
            (t.params | {"size": size}, t.state, t.values, [*t.intermediate_values.values()])
            for index, size in enumerate(truth.sizes)
            for t in search(Size(truth, size), seed * 10 + index)
        ]

    folder, trials = StudyFolder(Path("unused")), []
    space = truth.space | {"size": CategoricalDistribution(truth.sizes)}
    for params, state, values, curve in search_tasks.cached(f"{search.__name__}-{seed}", sweep):
        trial = optuna.trial.create_trial(
            state=TrialState(state),
            values=values or None,
            params=params,
            distributions=space,
            intermediate_values=dict(enumerate(curve, 1)),
        )
        trial.number = len(trials)
        trials.append(snapshot_trial(trial, folder, "nobody"))
    settings, stored = {"compare": "size", "max_step": Size.length}, optuna.create_study()
    return StudySnapshot(
        "scaling", folder, "finished", None, 0, ("minimize",), tuple(trials), settings, stored
    )


def measure(truth, study):
    prediction = predict_at(study, "size", truth.target)
    low, high = np.log([prediction.intervals[name] for name in truth.names]).T - math.log(100)
    best = truth.best[truth.target]
    complete = sorted((t for t in study.trials if t.values), key=lambda t: t.values, reverse=True)
    bests = {trial.params["size"]: truth.place(trial.params) for trial in complete}
    slope, intercept = np.polyfit(np.log(list(bests)), list(bests.values()), 1)
    places = {
        "joint fit": truth.place(prediction.params),
        "line through the best runs": intercept + slope * math.log(truth.target),
        "copy of the largest size's best": bests[max(bests)],
    }
    idle = trends(study, "size").parameters["idle"] if "idle" in truth.space else None
    return {
        "holds": (low <= best) & (best <= high),
        "factor": np.exp((high - low) / 2),
        "losses": {name: truth.excess(truth.target, place) for name, place in places.items()},
        "false trend": [idle.is_clear] if idle else [],
    }


def print_figures(title, rows):
    holds, false = (np.concatenate([row[key] for row in rows]) for key in ("holds", "false trend"))
    print(f"{title}, {len(rows)} studies")
    print(f"  intervals that hold the optimum: {holds.mean():.1%} of {len(holds)}", end="")
    print(f", and of lr's {np.mean([row['holds'][0] for row in rows]):.1%}")
    print(f"  lr's median interval: a factor of {np.median([r['factor'][0] for r in rows]):.2f}")
    print(f"  trends claimed for a parameter without effect: {false.mean():.1%} of {len(false)}")
    for name in rows[0]["losses"]:
        losses = np.nan_to_num([row["losses"][name] for row in rows], nan=1.0)
        median, high = np.percentile(losses, [50, 75])
        print(f"  {name}: {median:.2%} above the best loss, upper quartile {high:.2%}", end="")
        print(f", over 5% or diverged in {np.mean(losses > 0.05):.1%}")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--cache", type=Path, help="where the simulated sweeps are kept")
    parser.add_argument("--studies", type=int, default=200)
    parser.add_argument("--budgeted", type=int, default=100)
    parser.add_argument("--first-seed", type=int, default=0)
    options = parser.parse_args()
    search_tasks.cache = options.cache
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    for title, search, count in (
        (f"{N_TRIALS} trials a size", whole_trainings, options.studies),
        (f"a budget of {BUDGET}x a size", budgeted, options.budgeted),
    ):
        truths = {
            seed: Truth(seed) for seed in range(options.first_seed, options.first_seed + count)
        }
        if rows := [measure(truth, study_of(truth, search, s)) for s, truth in truths.items()]:
            print_figures(title, rows)


if __name__ == "__main__":
    main()
