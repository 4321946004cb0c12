"""Simulated sweeps, and the methods that the budgeted search is compared with."""

import heapq
import itertools
import math

import numpy as np
import optuna
from optuna.trial import TrialState


class Training:
    """One trial's way along its learning curve."""

    def __init__(self, number, run):
        self.number, self.run = number, run
        self.start_over()

    def advance(self):
        """Train up to the next report. Returns its value."""
        (self.step, value), self.upcoming = self.upcoming, next(self._rest, None)
        self.best = min(self.best, value)
        return value

    def start_over(self):
        self.step, self.best = 0, math.inf
        self._rest = iter(self.run.curve)
        self.upcoming = next(self._rest)


class Method:
    """A way to run a sweep. Time is counted in steps, and starting a trial takes none."""

    def __init__(self, task, seed):
        self.task = task
        self._used, self._seeds = set(), np.random.default_rng([seed, 1])

    def start(self, now):
        """The `Training` that a free slot works on, or None to leave the slot idle."""
        raise NotImplementedError

    def should_stop(self, training, value, now):
        return False

    def end(self, training, how, now):
        """`how` is "complete", "stopped" or "diverged"."""

    def new_training(self, number, params):
        return Training(number, self.task.run(params, self._used, self._seeds))


def simulate(method, trainings, slots):
    """Run a sweep. Each trial that ends within the budget gives a row: the trainings spent by then,
    its result, and the truth."""
    budget = trainings * method.task.length
    now = spent = 0
    results, running, order = [], [], itertools.count()

    def go_on(training):
        steps = training.upcoming[0] - training.step if training.upcoming else 0
        heapq.heappush(running, (now + steps, next(order), steps, training))

    while True:
        while len(running) < slots and (training := method.start(now)):
            go_on(training)
        if not running:
            return results
        now, _, steps, training = heapq.heappop(running)
        spent += steps
        if spent > budget:
            return results
        # Like a real objective, a trial asks whether to stop after its last report too.
        value = training.advance() if steps else training.best
        if math.isnan(value):
            method.end(training, "diverged", now)
        elif steps and method.should_stop(training, value, now):
            method.end(training, "stopped", now)
        elif training.upcoming:
            go_on(training)
        else:
            method.end(training, "complete", now)
            results.append((spent / method.task.length, training.run.result, training.run.truth))


class RandomSearch(Method):
    """Whole trainings of random parameters."""

    def __init__(self, task, seed):
        super().__init__(task, seed)
        self._generator = np.random.default_rng(seed)
        self._drawn = 0

    def start(self, now):
        self._drawn += 1
        return self.new_training(self._drawn, self.task.random_params(self._generator))


class OneEpoch(RandomSearch):
    """Random trials up to their first report, and then the best three to their end."""

    TOP = 3

    def __init__(self, task, seed, trainings):
        super().__init__(task, seed)
        self._left = (trainings - self.TOP) * task.length
        self._screening, self._screened, self._finalists = set(), [], None

    def start(self, now):
        if self._left > 0:
            training = super().start(now)
            self._left -= training.upcoming[0]
            self._screening.add(training)
            return training
        if self._finalists is None and not self._screening:
            self._finalists = sorted(self._screened, key=lambda each: each.best)[: self.TOP]
        return self._finalists.pop(0) if self._finalists else None

    def should_stop(self, training, value, now):
        return training in self._screening

    def end(self, training, how, now):
        self._screening.discard(training)
        if how == "stopped":
            self._screened.append(training)


class Optuna(Method):
    """Optuna's default sampler or another, with its default pruner or with ASHA."""

    def __init__(self, task, seed, asha=False, defaults=None, sampler=optuna.samplers.TPESampler):
        super().__init__(task, seed)
        self._study = optuna.create_study(
            sampler=sampler(seed=seed),
            pruner=optuna.pruners.SuccessiveHalvingPruner() if asha else None,
        )
        self._trials = {}
        if defaults:
            self._study.enqueue_trial(defaults)

    def start(self, now):
        trial = self._study.ask(self.task.space)
        self._trials[trial.number] = trial
        return self.new_training(trial.number, trial.params)

    def should_stop(self, training, value, now):
        trial = self._trials[training.number]
        trial.report(value, training.step)
        return trial.should_prune()

    def end(self, training, how, now):
        trial = self._trials.pop(training.number)
        if how == "diverged":
            trial.report(math.nan, training.step)
        if how == "complete":
            self._study.tell(trial, training.run.result)
        else:
            self._study.tell(trial, state=TrialState.PRUNED)
