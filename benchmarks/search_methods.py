"""Simulated sweeps: the budgeted search and the methods that it is compared with."""

import functools
import heapq
import itertools
import math
from collections import deque

import numpy as np
import optuna
from optuna.study import StudyDirection
from optuna.trial import TrialState

from sweeper.config.loading import settings_from
from sweeper.scheduler import messages as m
from sweeper.scheduler.core import RECEIPT, SchedulerSettings
from sweeper.scheduler.costs import Costs
from sweeper.scheduler.ledger import Ledger
from sweeper.scheduler.policies.budgeted import BudgetedSearch
from sweeper.scheduler.policies.enqueued import ListedTrials
from sweeper.scheduler.policies.limits import SearchLimits
from sweeper.scheduler.policies.pruning import Pruning
from sweeper.scheduler.policies.sampling import SampledTrials
from sweeper.scheduler.scheduler import Scheduler
from sweeper.scheduler.specs import SEARCH, TrialSpec
from sweeper.search.sampler import CurveSampler
from sweeper.search.warm_start import first_to_try
from sweeper.study.record import DEFAULTS, RECORD_KEY
from sweeper_workers.protocol import messages as wire
from sweeper_workers.protocol.orders import Ended, Freeze, NotFrozen, NowFrozen, Thaw


class Training:
    """One trial's way along its learning curve."""

    def __init__(self, number, curve):
        self.number = number
        self.step = 0
        self.best = math.inf
        self._rest, self._whole = itertools.tee(curve)
        self.upcoming = next(self._rest)

    def advance(self):
        """Train up to the next report. Returns its value."""
        (self.step, value), self.upcoming = self.upcoming, next(self._rest, None)
        self.best = min(self.best, value)
        return value

    def start_over(self):
        self.step = 0
        self._rest, self._whole = itertools.tee(self._whole)
        self.upcoming = next(self._rest)


class Method:
    """A way to run a sweep. Time is counted in steps, and starting a trial takes none."""

    def __init__(self, task):
        self.task = task
        self._used = set()

    def start(self, now):
        """The `Training` that a free slot works on, or None to leave the slot idle."""
        raise NotImplementedError

    def should_stop(self, training, value, now):
        return False

    def end(self, training, how, now):
        """`how` is "complete", "stopped" or "diverged"."""

    def new_training(self, number, params):
        return Training(number, self.task.curve(params, self._used))


def simulate(method, trainings, slots):
    """Run a sweep. Returns (trainings spent, result) for each trial that ends within the budget."""
    budget = trainings * method.task.max_step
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
            results.append((spent / method.task.max_step, training.best))


class RandomSearch(Method):
    """Whole trainings of random parameters."""

    def __init__(self, task, seed):
        super().__init__(task)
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
        self._left = (trainings - self.TOP) * task.max_step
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
    """Optuna's default sampler, with its default pruner or with ASHA."""

    def __init__(self, task, seed, asha=False, defaults=None):
        super().__init__(task)
        self._study = optuna.create_study(
            sampler=optuna.samplers.TPESampler(seed=seed),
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
            self._study.tell(trial, training.best)
        else:
            self._study.tell(trial, state=TrialState.PRUNED)


class Budgeted(Method):
    """Sweeper's own scheduler and sampler. This class stands in for the processes and study."""

    direction = StudyDirection.MINIMIZE

    def __init__(self, task, seed, trainings, slots, freezes=True, defaults=None, earlier=()):
        super().__init__(task)
        self._sampler = CurveSampler(seed)
        self._freezes = freezes
        """If not, a paused trial starts over."""
        self._frozen, self._thawed = {}, None
        self._trials, self._trainings, self._tokens = [], [], {}
        self._attempts = itertools.count()
        settings = settings_from({"budget": f"{trainings}x", "max_failures": 0}, in_python=True)
        limits, costs = SearchLimits(settings, [], 0), Costs(Ledger(), "trainings", task.max_step)
        first = [TrialSpec("warm start", each) for each in first_to_try(earlier, task.space)]
        if defaults:
            first.insert(0, TrialSpec(DEFAULTS, defaults, may_pause=False, may_prune=False))
        search = BudgetedSearch(trainings, costs, limits, minimize=True, slots=slots)
        policies = [limits, ListedTrials(first), Pruning(False), search, SampledTrials()]
        self._scheduler = Scheduler(SchedulerSettings(), policies)
        self._tell(0, m.Opened(SEARCH, "", costs.ledger))

    def get_trials(self, deepcopy=False):
        return self._trials

    def start(self, now):
        if not self._scheduler.demand():
            return None
        token, self._thawed = str(next(self._attempts)), None
        self._tell(now, m.SlotFree(token, seed=0, thawable=self._frozen))
        if self._thawed:
            return self._thawed
        training = self._trainings[self._ask(now, token, wire.Ready()).number]
        self._tokens[training] = token
        training.start_over()
        return training

    def should_stop(self, training, value, now):
        self._trials[training.number].intermediate_values[training.step] = value
        token = self._tokens[training]
        self._ask(now, token, wire.Report(step=training.step, value=value))
        reply = self._ask(now, token, wire.ShouldPrune(rank=None))
        return reply is None or reply.value

    def end(self, training, how, now):
        if how == "diverged":
            self.should_stop(training, math.nan, now)
        if (token := self._tokens[training]) in self._frozen:
            return
        values = (training.best,) if how == "complete" else None
        self._ask(now, token, wire.Result(values=values, pruned=not values))
        self._tell(now, m.Exited(Ended(token=token, statuses=(0,))))

    def _ask(self, now, token, message):
        return self._tell(now, m.IncomingRequest(token, message))

    def _tell(self, now, *events):
        """Carry out all that follows from the events. Returns the reply to a trial, if any."""
        events, asked, reply = deque(events), events[0], None
        while events:
            for action in self._scheduler.handle(events.popleft(), now):
                if isinstance(action, m.Respond) and action.request is asked:
                    reply = action.reply
                elif isinstance(action, Freeze | Thaw):
                    events += self._freeze_or_thaw(action)
                elif isinstance(action, m.AssignTrial):
                    events += self._assign(action)
                elif isinstance(action, m.FinishTrial):
                    trial, record = self._trials[action.number], action.record
                    trial.state, trial.values = record.outcome.state, record.values
                if isinstance(action, m.Task):
                    events.append(m.TaskDone(action, RECEIPT))
        return reply

    def _freeze_or_thaw(self, order):
        token = order.token
        if isinstance(order, Freeze) and not self._freezes:
            yield NotFrozen(token=token, why="")
        elif isinstance(order, Freeze):
            self._frozen[token] = next(t for t, each in self._tokens.items() if each == token)
            yield NowFrozen(token=token, memory=0)
        elif order.takes_slot:
            self._thawed = self._frozen.pop(token)
        elif self._frozen.pop(token, None):
            yield m.Exited(Ended(token=token, statuses=(0,)))

    def _assign(self, task):
        number, token = task.trial, task.launched.token
        if isinstance(number, TrialSpec):
            trial = optuna.trial.create_trial(state=TrialState.RUNNING)
            number = trial.number = len(self._trials)
            fixed = task.trial.params
            draw = functools.partial(self._sampler.sample_independent, self, trial)
            trial.distributions = space = self.task.space
            for name in space:  # The sampler sees each value before it draws the next.
                trial.params[name] = fixed[name] if name in fixed else draw(name, space[name])
            self._trials.append(trial)
            self._trainings.append(self.new_training(number, trial.params))
            trial.system_attrs[RECORD_KEY] = task.before.to_stored()
            yield m.Created(token, number, task.before)
        yield m.Assigned(token, wire.Assignment.model_construct(number=number), task.record)
