"""Sweeper's own budgeted search, as a method of the simulation."""

import functools
import itertools
import math
from collections import deque

import optuna
from optuna.study import StudyDirection
from optuna.trial import TrialState
from search_methods import Method

from sweeper.config.loading import settings_from
from sweeper.scheduler import messages as m
from sweeper.scheduler.costs import Costs
from sweeper.scheduler.ledger import Ledger
from sweeper.scheduler.policies.budgeted import BudgetedSearch
from sweeper.scheduler.policies.enqueued import ListedTrials
from sweeper.scheduler.policies.limits import SearchLimits
from sweeper.scheduler.policies.pruning import Pruning
from sweeper.scheduler.policies.sampling import SampledTrials
from sweeper.scheduler.run_state import RECEIPT, SchedulerSettings
from sweeper.scheduler.scheduler import Scheduler
from sweeper.scheduler.specs import SEARCH, TrialId, TrialSpec
from sweeper.search.sampler import CurveSampler
from sweeper.search.warm_start import first_to_try
from sweeper.study.record import DEFAULTS, RECORD_KEY
from sweeper_workers.protocol import messages as wire
from sweeper_workers.protocol.orders import Ended, Freeze, NotFrozen, NowFrozen, Thaw


class Budgeted(Method):
    """Sweeper's own scheduler and sampler. This class stands in for the processes and study."""

    direction = StudyDirection.MINIMIZE

    def __init__(self, task, seed, trainings, slots, freezes=True, defaults=None, earlier=()):
        super().__init__(task, seed)
        self._sampler = CurveSampler(seed, task.length)
        self._freezes = freezes
        """If not, a paused trial starts over."""
        self._frozen, self._thawed = {}, None
        self._trials, self._trainings, self._tokens = [], [], {}
        self._attempts = itertools.count()
        settings = settings_from({"budget": f"{trainings}x", "max_failures": 0}, in_python=True)
        limits, costs = SearchLimits(settings, [], 0), Costs(Ledger(), "trainings", task.length)
        first = [TrialSpec("warm start", each) for each in first_to_try(earlier, task.space)]
        if defaults:
            first.insert(0, TrialSpec(DEFAULTS, defaults, may_pause=False, may_prune=False))
        search = BudgetedSearch(trainings, costs, limits, minimize=True, slots=slots)
        policies = [limits, ListedTrials(first), Pruning(False), search, SampledTrials(limits)]
        self._scheduler = Scheduler(SchedulerSettings(max_step=task.length), policies)
        self._tell(0, m.Opened(SEARCH, "", costs.ledger))

    def get_trials(self, deepcopy=False):
        return self._trials

    @property
    def runs(self):
        return [training.run for training in self._trainings]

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
        values = (training.run.result,) if how == "complete" else None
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
            yield m.Created(token, number, task.before)
            yield m.Drawn(TrialId(SEARCH, number), trial.params, space)
        record = task.record.but(max_step=self._trainings[number].run.max_step)
        self._trials[number].system_attrs[RECORD_KEY] = record.to_stored()
        yield m.Assigned(token, wire.Assignment.model_construct(number=number), record)
