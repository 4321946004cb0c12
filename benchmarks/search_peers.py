"""Other libraries' search methods, with their own defaults, as methods for `simulate`.

`SyneTune` needs syne-tune, `PriorBand` needs neural-pipeline-search, and `OptunaGP` needs torch.
The first two draw from global random generators, so run one sweep at a time in a process.
"""

import datetime
import functools
import math

import numpy as np
import optuna
from optuna.distributions import IntDistribution
from search_methods import Method, Optuna


class SyneTune(Method):
    """Syne Tune's ASHA, with conformal quantile regression as its searcher."""

    def __init__(self, task, seed):
        from syne_tune import config_space
        from syne_tune.optimizer.baselines import ASHACQR

        def domain(each):
            if isinstance(each, IntDistribution):
                kind = config_space.lograndint if each.log else config_space.randint
            else:
                kind = config_space.loguniform if each.log else config_space.uniform
            return kind(each.low, each.high)

        super().__init__(task, seed)
        np.random.seed(seed)
        self._scheduler = ASHACQR(
            {name: domain(each) for name, each in task.space.items()},
            metric="loss",
            time_attr="resource",
            max_t=top_resource(task),
            random_seed=seed,
        )
        self._trials, self._worst = [], -math.inf

    def start(self, now):
        from syne_tune.backend.trial_status import Trial

        params = self._scheduler.suggest().config
        trial = Trial(len(self._trials), params, datetime.datetime.now())
        self._trials.append(trial)
        self._scheduler.on_trial_add(trial)
        return self.new_training(trial.trial_id, params)

    def should_stop(self, training, value, now):
        self._worst = max(self._worst, value)
        # After the last report there is nothing to save, and `end` tells the result instead.
        return bool(training.upcoming) and self._report(training, value) == "STOP"

    def end(self, training, how, now):
        trial = self._trials[training.number]
        if how == "complete":
            self._scheduler.on_trial_complete(trial, self._result(training, training.run.result))
        elif how == "stopped":
            self._scheduler.on_trial_remove(trial)
        else:
            # The searcher learns nothing from an error, and its model accepts only finite values.
            if math.isfinite(self._worst):
                self._report(training, self._worst)
            self._scheduler.on_trial_error(trial)

    def _report(self, training, value):
        trial = self._trials[training.number]
        return self._scheduler.on_trial_result(trial, self._result(training, value))

    def _result(self, training, value):
        return {"loss": value, "resource": resource(self.task, training)}


class PriorBand(Method):
    """NePS's PriorBand, with the middle of each range as a prior of low confidence.

    A promoted training goes on from where it stopped.
    """

    def __init__(self, task, seed):
        import neps
        import torch

        def parameter(each):
            middle = math.sqrt(each.low * each.high) if each.log else (each.low + each.high) / 2
            is_integer = isinstance(each, IntDistribution)
            return (neps.HPOInteger if is_integer else neps.HPOFloat)(
                each.low,
                each.high,
                log=each.log,
                prior=round(middle) if is_integer else middle,
                prior_confidence="low",
            )

        super().__init__(task, seed)
        np.random.seed(seed)
        torch.manual_seed(seed)
        space = {name: parameter(each) for name, each in task.space.items()}
        space["resource"] = neps.HPOInteger(1, top_resource(task), is_fidelity=True)
        self._optimizer = neps.AskAndTell(neps.algorithms.priorband(neps.SearchSpace(space)))
        self._trainings = {}  # By the id of the last NePS trial, of which each rung has its own.
        self._trials, self._values = {}, {}  # The last of each, by training.

    def start(self, now):
        while True:
            trial = self._optimizer.ask()
            if previous := trial.metadata.previous_trial_id:
                training = self._trainings.pop(previous)
            else:
                params = {name: trial.config[name] for name in self.task.space}
                training = self.new_training(len(self._trials), params)
            self._trainings[trial.id], self._trials[training] = training, trial
            if training.upcoming and not self._has_reached_rung(training):
                return training
            # The training has ended, or its last report was already past this rung.
            self._optimizer.tell(trial, self._values[training])

    def should_stop(self, training, value, now):
        self._values[training] = value
        return bool(training.upcoming) and self._has_reached_rung(training)

    def end(self, training, how, now):
        if how == "complete":
            self._values[training] = training.run.result
        elif how == "diverged":
            self._values[training] = FloatingPointError("The training diverged.")
        self._optimizer.tell(self._trials[training], self._values[training])

    def _has_reached_rung(self, training):
        return resource(self.task, training) >= self._trials[training].config["resource"]


class OptunaGP(Optuna):
    """Optuna's Gaussian process sampler, with its default pruner."""

    def __init__(self, task, seed):
        super().__init__(task, seed, sampler=optuna.samplers.GPSampler)


def resource(task, training):
    """How far a training has come. No training reaches `top_resource` before its own end."""
    if training.run.max_step is None:
        return training.step
    return top_resource(task) * training.step / training.run.max_step


@functools.cache
def top_resource(task):
    """The resource that means "to the end". The lowest is 1, which is about one report.

    Where runs know their own length, the resource is the share of that length, scaled to the mean
    number of reports in a training. Elsewhere it is the step.
    """
    generator = np.random.default_rng(0)
    if task.run(task.points[0], set(), generator).max_step is None:
        return task.longest
    runs = [task.run(params, set(), generator) for params in task.points]
    return round(np.mean([len(run.curve) for run in runs if run.result < math.inf]))


PEERS = {
    "Syne Tune's ASHA with CQR": SyneTune,
    "NePS's PriorBand": PriorBand,
    "Optuna's GP sampler": OptunaGP,
}
