"""Measures how good an answer the budgeted search finds, on published learning curves.

    python benchmarks/search.py --data FOLDER [--cache FOLDER] [--peers] [--plot FILE]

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
from search_own import Budgeted
from search_peers import PEERS

import sweeper

SWEEPS = {"lcbench": 44, "taskset": 40, "opda": 40, "nmt": 40, "arlbench": 168}
"""For each cell. The dearer cells have half as many, but for arlbench, which is cheap and noisy."""
PEER_SWEEPS = {"lcbench": 18, "taskset": 18, "opda": 18, "nmt": 16, "arlbench": 34}
BUDGETS = (5, 10, 25)
LONGEST = 40
"""Optuna does not know its budget, so one sweep of so many trainings serves for all budgets."""


class Family:
    """The sweeps over one family's tasks. Sweep `seed` searches task `seed` modulo their number."""

    def __init__(self, name, tasks, sweeps):
        self.name, self.tasks, self.sweeps = name, tasks, sweeps

    def regrets(self, kind, trainings, slots=1, budgets=None, sweeps=None):
        """A row for each sweep, and a column for each budget."""

        def row(seed):
            task = self.tasks[seed % len(self.tasks)]
            key = f"{kind.__name__}-{task.name}-{slots}-{trainings}-{seed}"
            options = {Budgeted: (trainings, slots), methods.OneEpoch: (trainings,)}.get(kind, ())
            results = search_tasks.cached(
                f"{product_version()}-{key}" if kind is Budgeted else key,
                lambda: methods.simulate(kind(task, seed, *options), trainings, slots),
            )
            for budget in [trainings] if budgets is None else budgets:
                ended = [each for each in results if each[0] <= budget]
                _, _, truth = min(ended, key=lambda each: each[1], default=[np.inf] * 3)
                yield task.regret(truth)

        return np.array([list(row(seed)) for seed in range(sweeps or self.sweeps)])

    def own(self, trainings, slots=1):
        is_dear = self.name != "arlbench" and (trainings > 10 or slots > 1)
        return self.regrets(Budgeted, trainings, slots, sweeps=self.sweeps // (1 + is_dear))[:, 0]

    def optuna(self, budgets):
        return self.regrets(methods.Optuna, LONGEST, budgets=budgets)

    def mean(self, regrets):
        """The mean and its standard error, within tasks if each has several sweeps."""
        count = len(self.tasks) if len(regrets) >= 2 * len(self.tasks) else 1
        groups = [regrets[index::count] for index in range(count)]
        variance = sum(len(each) * each.var(ddof=1) for each in groups)
        return regrets.mean(), np.sqrt(variance) / len(regrets)

    def shown(self, regrets):
        return "{:.3f} ± {:.3f}".format(*self.mean(regrets.ravel()))

    def savings(self, trainings):
        """The saving, followed by 200 bootstrap samples of it.

        Where Optuna never gets as good, its longest budget is used, which understates the saving.
        """
        budgets = np.arange(1, LONGEST + 0.01, 0.25)
        ours, theirs = self.own(trainings), self.optuna(budgets)
        generator = np.random.default_rng(list(self.name.encode()))

        def resampled(rows):
            count = len(self.tasks) if len(rows) >= 2 * len(self.tasks) else 1
            places = np.arange(len(rows))
            return rows[[generator.choice(places[place % count :: count]) for place in places]]

        def saving(ours, theirs):
            return min(budgets[theirs.mean(axis=0) <= ours.mean()], default=LONGEST) / trainings

        samples = (saving(resampled(ours), resampled(theirs)) for _ in range(200))
        return np.array([saving(ours, theirs), *samples])


@functools.cache
def product_version():
    """Changes whenever the search does, so that the cache never answers for an older one."""
    root = Path(sweeper.__file__).parent
    files = sorted([*root.glob("scheduler/**/*.py"), *root.glob("search/*.py")])
    return hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()[:8]


def print_table(title, families, rows):
    """`rows` has, for each label, the function that gives a family's cell."""
    lines = [[title, *(each.name for each in families)], ["---"] * (len(families) + 1)]
    print("", *(f"| {' | '.join(line)} |" for line in lines), sep="\n")
    for label, cell in rows.items():
        print(f"| {' | '.join([label, *map(cell, families)])} |", flush=True)


def print_savings(families):
    def cell(trainings, family):
        saving, *samples = family.savings(trainings)
        is_bound = saving == LONGEST / trainings
        return f"over {saving:g}" if is_bound else f"{saving:.1f} ± {np.std(samples):.1f}"

    for trainings in (10, 25):
        print_table("saving", families, {f"`{trainings}x`": functools.partial(cell, trainings)})
        means = np.exp(np.log([each.savings(trainings) for each in families]).mean(axis=0))
        print(f"geometric mean: {means[0]:.2f} ± {means[1:].std():.2f}")


def print_regrets(families):
    for budget in BUDGETS:
        rows = {
            "Sweeper": lambda f, b=budget: f.own(b),
            "Optuna": lambda f, b=budget: f.optuna([b]),
            "random search": lambda f, b=budget: f.regrets(methods.RandomSearch, 25, budgets=[b]),
        }
        if budget == 10:
            rows["one epoch, then the top 3"] = lambda f: f.regrets(methods.OneEpoch, 10)
            rows["Sweeper, 4 slots"] = lambda f: f.own(10, 4)
            rows["Optuna, 4 slots"] = lambda f: f.regrets(methods.Optuna, 10, 4)
        cells = {label: lambda f, row=row: f.shown(row(f)) for label, row in rows.items()}
        print_table(f"mean regret at `{budget}x`", families, cells)


def print_peers(families):
    def cell(kind, family):
        return family.shown(family.regrets(kind, 10, sweeps=PEER_SWEEPS[family.name]))

    kinds = {"Sweeper": Budgeted, **PEERS}
    rows = {label: functools.partial(cell, kind) for label, kind in kinds.items()}
    print_table("mean regret at `10x`", families, rows)


def plot(families, path):
    from matplotlib import pyplot

    figure, axes = pyplot.subplots(1, len(families), figsize=(13, 3), squeeze=False)
    for family, axis in zip(families, axes[0], strict=True):
        columns = {
            "Sweeper": map(family.own, BUDGETS),
            "Optuna": family.optuna(BUDGETS).T,
            "random search": family.regrets(methods.RandomSearch, 25, budgets=BUDGETS).T,
        }
        for label, regrets in columns.items():
            means, errors = zip(*map(family.mean, regrets), strict=True)
            width = 2.5 if label == "Sweeper" else 1
            axis.errorbar(BUDGETS, means, errors, label=label, marker=".", linewidth=width)
        axis.set(title=family.name, xlabel="budget, in trainings", xscale="log")
        axis.set_xticks(BUDGETS, map(str, BUDGETS))
        axis.set_ylim(bottom=0)
        axis.minorticks_off()
    axes[0, 0].set_ylabel("mean regret (lower is better)")
    figure.legend(*axis.get_legend_handles_labels(), loc="upper center", ncols=3, frameon=False)
    figure.tight_layout(rect=(0, 0, 1, 0.92))
    figure.savefig(path, dpi=90)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--data", type=Path, required=True, help="the folder of learning curves")
    parser.add_argument("--sweeps", type=int, help="for each cell")
    parser.add_argument("--families", nargs="+", choices=search_tasks.FAMILIES)
    parser.add_argument("--peers", action="store_true", help="run Syne Tune, NePS and Optuna's GP")
    parser.add_argument("--tuning", action="store_true", help="use the tasks meant for tuning")
    parser.add_argument("--cache", type=Path, help="keeps each sweep's results for later runs")
    parser.add_argument("--plot", type=Path, help="an image of regret against budget to write")
    arguments = parser.parse_args()

    optuna.logging.set_verbosity(optuna.logging.ERROR)
    if arguments.cache:
        search_tasks.cache = arguments.cache / ("tuning" if arguments.tuning else "")
        search_tasks.cache.mkdir(parents=True, exist_ok=True)
    load = functools.partial(search_tasks.load, arguments.data, tuning=arguments.tuning)
    families = [
        Family(name, load(name), arguments.sweeps or SWEEPS[name])
        for name in arguments.families or search_tasks.FAMILIES
    ]
    if arguments.peers:
        print_peers(families)
    print_savings(families)
    print_regrets(families)
    if arguments.plot:
        plot(families, arguments.plot)


if __name__ == "__main__":
    main()
