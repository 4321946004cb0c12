"""Published learning curves, as tasks that a sweep can search without training anything.

docs/search.md says where the files come from. Every value is a loss: scores are negated.
"""

import functools
import json
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from optuna.distributions import FloatDistribution, IntDistribution
from scipy.stats import rankdata

FAMILIES = ("lcbench", "taskset", "opda", "nmt", "arlbench")
REGRET_CAP = 1.5

cache: Path | None = None


@dataclass(frozen=True)
class Run:
    """One training. If it diverged, its curve ends with NaN and it has no result."""

    curve: list  # Pairs of a step and a value.
    result: float  # What the objective returns.
    truth: float  # The mean of that over all seeds, which no method sees.
    max_step: int | None = None  # Its own last step, where runs differ and it is known ahead.


class Task:
    """A search space, and the training that each point in it gives."""

    name: str
    space: dict
    length: int  # The mean number of steps, which is the unit of cost.
    longest: int
    points: list  # The parameters of the reference runs, which set the scale of regret.
    truths: np.ndarray  # The true result of each reference run.

    def run(self, params, used, generator):
        """A new trial's training. `used` is a set that lasts for one sweep."""
        raise NotImplementedError

    def random_params(self, generator):
        def draw(distribution):
            forth, back = (np.log, np.exp) if distribution.log else (float, float)
            low, high = forth(distribution.low), forth(distribution.high)
            value = float(back(generator.uniform(low, high)))
            return round(value) if isinstance(distribution, IntDistribution) else value

        return {name: draw(each) for name, each in self.space.items()}

    @functools.cached_property
    def _scale(self):
        return self.truths.min(), np.median(self.truths) - self.truths.min()

    def regret(self, truth):
        """0 for the best reference run and 1 for the median one. No result is the worst."""
        best, unit = self._scale
        return float(np.clip((truth - best) / unit, 0, REGRET_CAP))

    def defaults(self, percentile, seed):
        """The parameters of a reference run within 2 points of `percentile`, where 0 is best."""
        share = (percentile + np.random.default_rng(seed).uniform(-2, 2)) / 100
        return self.points[np.argsort(self.truths)[int(share * len(self.truths))]]


class Table(Task):
    """Real runs. Parameters are ranks from 0 to 1, and a draw gets the nearest unused run."""

    def __init__(self, name, rows, returns):
        """A row has the parameters, a curve for each seed, and the planned last step or None."""
        self.name = name
        names = [name for name in rows[0][0] if len({row[0][name] for row in rows}) > 1]
        self.space = {name: FloatDistribution(0, 1) for name in names}
        raw = np.array([[row[0][name] for name in names] for row in rows], float)
        self._ranks = (rankdata(raw, axis=0) - 0.5) / len(rows)
        self.points = [dict(zip(names, row, strict=True)) for row in self._ranks.tolist()]
        self._runs = [_runs(curves, returns, max_step) for _, curves, max_step in rows]
        self.truths = np.array([seeds[0].truth for seeds in self._runs])
        lengths = [seeds[0].curve[-1][0] for seeds in self._runs if seeds[0].result < np.inf]
        self.length, self.longest = round(np.mean(lengths)), max(lengths)

    def run(self, params, used, generator):
        distances = ((self._ranks - [params[name] for name in self.space]) ** 2).sum(axis=1)
        if len(used) == len(distances):
            used.clear()
        distances[list(used)] = np.inf
        used.add(nearest := int(distances.argmin()))
        seeds = self._runs[nearest]
        return seeds[generator.integers(len(seeds))]


class Surrogate(Task):
    """One LCBench task, answered by YAHPO Gym's network. Its first epoch is noise and left out."""

    length = longest = 51
    space = {
        "batch_size": IntDistribution(16, 512, log=True),
        "learning_rate": FloatDistribution(1e-4, 0.1, log=True),
        "momentum": FloatDistribution(0.1, 0.99),
        "weight_decay": FloatDistribution(1e-5, 0.1),
        "num_layers": IntDistribution(1, 5),
        "max_units": IntDistribution(64, 1024, log=True),
        "max_dropout": FloatDistribution(0, 1),
    }

    def __init__(self, name, code, model):
        self.name, self._code, self._model = name, code, model

    @functools.cached_property
    def points(self):
        generator = np.random.default_rng(0)
        return [self.random_params(generator) for _ in range(1000)]

    @functools.cached_property
    def truths(self):
        def compute():
            return [self.run(params, set(), None).truth for params in self.points]

        return np.array(cached(f"reference-{self.name}", compute))

    def run(self, params, used, generator):
        steps = range(1, self.length + 1)
        inputs = np.empty((len(steps), 8), np.float32)
        inputs[:, 0] = np.array(steps) + 1
        inputs[:, 1:] = [params[name] for name in self.space]
        codes = np.full((len(steps), 1), self._code, np.int32)
        (outputs,) = _session(self._model).run(None, {"x_cat": codes, "x_cont": inputs})
        values = (-outputs[:, 1]).tolist()
        return Run(list(zip(steps, values, strict=True)), min(values), min(values))


def cached(name, compute):
    """What `compute` returns, kept in the cache folder if there is one."""
    if cache is None:
        return compute()
    path = cache / f"{name}.json"
    if not path.exists():
        path.write_text(json.dumps(compute()))
    return json.loads(path.read_text())


def load(data, family, tuning=False):
    """The tasks of a family that are reported on, or those on which constants are chosen."""
    loaders = [_lcbench, _taskset, _opda, _nmt, _arlbench]
    return loaders[FAMILIES.index(family)](Path(data) / family, tuning)


def _lcbench(folder, tuning):
    codes = json.loads((folder / "encoding.json").read_text())["OpenML_task_id"]
    names = sorted(codes.keys() - {"#na#", "167083"})
    return [
        Surrogate(name, codes[name], str(folder / "model.onnx"))
        for index, name in enumerate(names)
        if (index % 3 == 0) == tuning
    ]


def _tables(folder, part, row, returns):
    return [
        Table(path.stem.split("_imdb_")[-1], list(map(row, json.loads(path.read_text()))), returns)
        for path in sorted(folder.glob("*.json"))[part]
    ]


def _taskset(folder, tuning):
    def row(run):  # The first loss is measured before training.
        return run["hp"], [_curve(run["valid"]["loss"][1:])], None

    return _tables(folder, slice(int(tuning), None, 2), row, min)


def _nmt(folder, tuning):
    def row(run):
        return run["params"], [_curve(run["perplexity"])], None

    # Either part has models that are trained from scratch, and one that is fine-tuned.
    return _tables(folder, slice(3) if tuning else slice(3, None), row, min)


def _arlbench(folder, tuning):
    def row(run):
        return run["params"], [_curve(-np.array(seed, float)) for seed in run["returns"]], None

    return _tables(folder, slice(int(tuning), None, 2), row, _last)


def _opda(folder, tuning):
    def rows(name):
        lines = (folder / f"{name}_tuning.results.jsonl").read_text().splitlines()
        return map(json.loads, lines[::2] if tuning else lines)

    def alexnet(row):
        names = "epochs batch_size lr lr_peak_epoch momentum weight_decay label_smoothing"
        curve = _curve(-point["top_1"] for point in row["learning_curve"])
        if row["nan_train_loss"]:
            curve[-1:] = [(max(len(curve), 1), np.nan)]
        return {name: row[name] for name in names.split()}, [curve], row["epochs"]

    def deberta(row):
        # A step is a hundredth of an epoch, so that steps cost the same at every batch size.
        names = "num_train_epochs train_batch_size learning_rate cls_drop_out"
        params = {name: row[name] for name in names.split()}
        params["warmup"] = row["warmup_steps"] / row["total_model_steps"]
        scale = 100 * row["num_train_epochs"] / row["total_model_steps"]
        curve = {round(step * scale): -value for step, value in row["learning_curves"]["matched"]}
        return params, [list(curve.items())], max(curve)

    return [
        Table("alexnet", [alexnet(row) for row in rows("alexnet")], _last),
        Table("deberta", [deberta(row) for row in rows("deberta-base")], _last),
    ]


def _curve(values):
    """The values from step 1 on, up to the first that is not finite."""
    curve = []
    for step, value in enumerate(map(float, values), start=1):
        curve.append((step, value if np.isfinite(value) else np.nan))
        if not np.isfinite(value):
            break
    return curve


def _last(values):
    return values[-1]


def _runs(curves, returns, max_step):
    results = [
        np.inf if np.isnan(curve[-1][1]) else returns([value for _, value in curve])
        for curve in curves
    ]
    truth = float(np.mean([each for each in results if each < np.inf] or np.inf))
    return [Run(*each, truth, max_step) for each in zip(curves, results, strict=True)]


@functools.cache
def _session(model):
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = options.inter_op_num_threads = 1
    return onnxruntime.InferenceSession(model, options)
