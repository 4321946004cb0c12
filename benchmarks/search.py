"""Measures how good a model the budgeted search finds, on published learning curves.

    python benchmarks/search.py --data FOLDER [--cache FOLDER] [--plot FILE]

docs/search.md says what is measured and where the curves come from.
"""

import argparse
import functools
import hashlib
from pathlib import Path

import numpy as np
import optuna
import search_methods as methods
import search_tasks

import sweeper
from sweeper.search.points import position_of, value_at
from sweeper.search.warm_start import best_params

BUDGETS = (5, 10, 20)
GOOD, POOR = 15, 70
"""The percentiles of good and of poor defaults among the reference runs."""


class Family:
    """The sweeps over one family's tasks. Sweep `seed` searches task `seed` modulo their number."""

    def __init__(self, name, tasks, sweeps):
        self.name, self.tasks, self.seeds = name, tasks, range(sweeps)

    def task(self, seed):
        return self.tasks[seed % len(self.tasks)]

    def regrets(self, sweep, budgets):
        """A row for each seed, and a column for each budget. `sweep(seed)` gives the results."""

        def row(seed):
            results = [(0, np.inf), *sweep(seed)]
            bests = [min(value for spent, value in results if spent <= each) for each in budgets]
            return [self.task(seed).regret(best) for best in bests]

        return np.array([row(seed) for seed in self.seeds])

    def other(self, name, slots, trainings, seed):
        """The results of one sweep of another method."""
        task = self.task(seed)
        make = {
            "optuna": lambda: methods.Optuna(task, seed),
            "optuna-defaults": lambda: methods.Optuna(task, seed, False, task.defaults(GOOD, seed)),
            "asha": lambda: methods.Optuna(task, seed, asha=True),
            "random": lambda: methods.RandomSearch(task, seed),
            "one-epoch": lambda: methods.OneEpoch(task, seed, trainings),
        }[name]
        key = f"{name}-{task.name}-{slots}-{trainings}-{seed}"
        return search_tasks.cached(key, lambda: methods.simulate(make(), trainings, slots))

    def own(self, case, slots, trainings, seed):
        """One budgeted sweep: its results, and what a later sweep can learn from it."""
        task = self.task(seed)

        def run():
            options = {
                "plain": dict,
                "starting over": lambda: {"freezes": False},
                "good defaults": lambda: {"defaults": task.defaults(GOOD, seed)},
                "poor defaults": lambda: {"defaults": task.defaults(POOR, seed)},
                "warm start": lambda: {"earlier": [self.sister(seed)]},
                "misleading warm start": lambda: {"earlier": [mirrored(self.sister(seed), task)]},
            }[case]()
            method = methods.Budgeted(task, seed, trainings, slots, **options)
            results = methods.simulate(method, trainings, slots)
            return results, best_params(method.get_trials(), True)

        key = f"{product_version()}-{case}-{task.name}-{slots}-{trainings}-{seed}"
        return search_tasks.cached(key, run)

    def sister(self, seed):
        """The best parameters of a sweep of 10 trainings on the family's next task."""
        return self.own("plain", 1, 10, seed + 1)[1]

    def budgeted(self, case="plain", slots=1, trainings=10):
        """The regret of each budgeted sweep."""
        return self.regrets(lambda s: self.own(case, slots, trainings, s)[0], [trainings])[:, 0]

    def baseline(self, name, slots, budgets):
        """The regret of each sweep of another method, at each budget."""
        if name == "one-epoch":
            sweeps = [functools.partial(self.other, name, slots, each) for each in budgets]
            return np.hstack([self.regrets(sweep, [np.inf]) for sweep in sweeps])
        # The others do not know their budget, so one long sweep serves for all.
        sweep = functools.partial(self.other, name, slots, longest(name, slots))
        return self.regrets(sweep, budgets)

    def resampled(self, generator):
        """Seeds drawn with replacement, each from the sweeps of its own task."""
        count = len(self.tasks)
        return [generator.choice(self.seeds[seed % count :: count]) for seed in self.seeds]

    def mean(self, regrets):
        """The mean and its standard error. The tasks are fixed, so only sweeps vary."""
        groups = [regrets[index :: len(self.tasks)] for index in range(len(self.tasks))]
        variance = sum(len(each) * each.var(ddof=1) for each in groups if len(each) > 1)
        return regrets.mean(), np.sqrt(variance) / len(regrets)

    def savings(self, regrets, against="optuna"):
        """The saving at 10 trainings, followed by 200 bootstrap samples of it.

        Where Optuna never gets as good, its longest budget is used, which understates the saving.
        """
        budgets = np.arange(1, longest(against, 1) + 0.01, 0.25)
        theirs = self.baseline(against, 1, budgets)
        generator = np.random.default_rng(list(self.name.encode()))

        def saving(seeds):
            reached = budgets[theirs[seeds].mean(axis=0) <= regrets[seeds].mean()]
            return min(reached, default=budgets[-1]) / 10

        samples = [list(self.seeds), *(self.resampled(generator) for _ in range(200))]
        return np.array([saving(seeds) for seeds in samples])


def longest(name, slots):
    """How many trainings another method's sweeps run for."""
    return {("optuna", 1): 30, ("optuna-defaults", 1): 25}.get((name, slots), max(BUDGETS))


def mirrored(earlier, task):
    """The study with each range reversed, so that it points away from the best parameters."""
    return [
        {name: value_at(d, 1 - position_of(d, each[name])) for name, d in task.space.items()}
        for each in earlier
    ]


@functools.cache
def product_version():
    """Changes whenever the search does, so that the cache never answers for an older one."""
    root = Path(sweeper.__file__).parent
    files = sorted([*root.glob("scheduler/**/*.py"), *root.glob("search/*.py")])
    return hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()[:8]


def print_row(*cells):
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def print_head(*cells):
    print()
    print_row(*cells)
    print_row(*["---"] * len(cells))


def shown_mean(family, regrets):
    return "{:.3f} ± {:.3f}".format(*family.mean(regrets))


OTHERS = {
    "optuna": "Optuna's defaults",
    "asha": "Optuna with ASHA",
    "one-epoch": "one epoch, then the top 3",
    "random": "random search",
}


def all_regrets(family, slots):
    """For each method, a row for each sweep and a column for each budget."""
    own = np.column_stack([family.budgeted("plain", slots, each) for each in BUDGETS])
    others = {label: family.baseline(name, slots, BUDGETS) for name, label in OTHERS.items()}
    return {"Sweeper": own, **others}


def print_regrets(families):
    for slots in (1, 4):
        print_head(f"mean regret, `n_jobs: {slots}`", "", *(f"{each}x" for each in BUDGETS))
        for family in families:
            for label, regrets in all_regrets(family, slots).items():
                print_row(family.name, label, *(shown_mean(family, each) for each in regrets.T))


def print_savings(families):
    print_head("saving at 10x", *(family.name for family in families), "geometric mean")
    for case in ("plain", "starting over", "good defaults", "warm start"):
        against = "optuna-defaults" if case == "good defaults" else "optuna"
        cells, savings, capped = [], [], False
        for family in families:
            if "warm" in case and not has_sisters(family):
                cells.append("")
                continue
            regrets = family.budgeted(case)
            savings.append(samples := family.savings(regrets, against))
            is_bound = samples[0] == longest(against, 1) / 10
            capped |= is_bound
            saving = f"{samples[0]:.2f} ± {samples[1:].std():.2f}"
            saving = f"over {samples[0]:g}" if is_bound else saving
            cells.append(f"{saving} (regret {shown_mean(family, regrets)})")
        means = np.exp(np.log(savings).mean(axis=0))
        mean = f"at least {means[0]:.2f}" if capped else f"{means[0]:.2f} ± {means[1:].std():.2f}"
        print_row(case, *cells, mean)


def print_bad_advice(families):
    print_head("mean regret", *(family.name for family in families))
    for case, trainings in [("plain", 9), ("poor defaults", 10), ("misleading warm start", 10)]:
        cells = [
            shown_mean(family, family.budgeted(case, 1, trainings))
            if "warm" not in case or has_sisters(family)
            else ""
            for family in families
        ]
        print_row(f"{case}, {trainings}x", *cells)


def has_sisters(family):
    return all(task.space.keys() == family.tasks[0].space.keys() for task in family.tasks)


def plot(families, path):
    from matplotlib import pyplot

    figure, axes = pyplot.subplots(1, len(families), figsize=(11, 3.6), squeeze=False)
    for family, axis in zip(families, axes[0], strict=True):
        for label, regrets in all_regrets(family, 1).items():
            means, errors = zip(*map(family.mean, regrets.T), strict=True)
            width = 2.5 if label == "Sweeper" else 1
            axis.errorbar(BUDGETS, means, errors, label=label, marker=".", linewidth=width)
        axis.set(title=family.name, xlabel="budget, in full trainings", xscale="log")
        axis.set_xticks(BUDGETS, map(str, BUDGETS))
        axis.set_ylim(bottom=0)
        axis.minorticks_off()
    axes[0, 0].set_ylabel("mean regret (lower is better)")
    figure.legend(*axis.get_legend_handles_labels(), loc="upper center", ncols=5, frameon=False)
    figure.tight_layout(rect=(0, 0, 1, 0.93))
    figure.savefig(path, dpi=100)


def main():
    tables = {"savings": print_savings, "advice": print_bad_advice, "regrets": print_regrets}
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--data", type=Path, required=True, help="the folder of learning curves")
    parser.add_argument("--sweeps", type=int, default=100, help="for each cell")
    parser.add_argument("--families", nargs="+", choices=search_tasks.FAMILIES)
    parser.add_argument("--tables", nargs="*", choices=tables, default=list(tables))
    parser.add_argument("--tuning", action="store_true", help="use the tasks meant for tuning")
    parser.add_argument("--cache", type=Path, help="keeps each sweep's results for later runs")
    parser.add_argument("--plot", type=Path, help="an image of regret against budget to write")
    arguments = parser.parse_args()

    optuna.logging.set_verbosity(optuna.logging.ERROR)
    if arguments.cache:
        search_tasks.cache = arguments.cache / ("tuning" if arguments.tuning else "")
        search_tasks.cache.mkdir(parents=True, exist_ok=True)
    families = [
        Family(name, search_tasks.load(arguments.data, name, arguments.tuning), arguments.sweeps)
        for name in arguments.families or search_tasks.FAMILIES
    ]
    for name in arguments.tables:
        tables[name](families)
    if arguments.plot:
        plot(families, arguments.plot)


if __name__ == "__main__":
    main()
