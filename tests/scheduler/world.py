"""Stands in for the launcher and the study, so that a test can drive the scheduler in any order.

For whole sweeps on a real study, see in_memory.py.
"""

import functools
import itertools
from collections import Counter, defaultdict, deque
from types import SimpleNamespace

import pytest

from sweeper.access.snapshot import count_spent
from sweeper.config.loading import settings_from
from sweeper.launchers.base import Crowded
from sweeper.scheduler import messages as m
from sweeper.scheduler.costs import Costs
from sweeper.scheduler.ledger import Ledger
from sweeper.scheduler.policies.budgeted import BudgetedSearch
from sweeper.scheduler.policies.deadline import Deadline
from sweeper.scheduler.policies.gpu_health import GpuHealth
from sweeper.scheduler.policies.limits import SearchLimits
from sweeper.scheduler.policies.pruning import Pruning
from sweeper.scheduler.policies.retries import Retries
from sweeper.scheduler.policies.sampling import SampledTrials
from sweeper.scheduler.run_state import DISMISSAL, RECEIPT, SchedulerSettings
from sweeper.scheduler.scheduler import Scheduler
from sweeper.scheduler.specs import SEARCH, TrialSpec
from sweeper.study.record import Outcome
from sweeper.views.events import Notice
from sweeper_workers.protocol import messages as wire
from sweeper_workers.protocol.orders import Ended, Freeze, NotFrozen, NowFrozen, Stop, Thaw


def in_ci(*case):
    """A further case of a parametrized test, which the everyday run leaves out."""
    return pytest.param(*case, marks=pytest.mark.ci)


@functools.cache
def settings_with(n_trials=None, max_failures=0):
    return settings_from({}, in_python=True).but(n_trials=n_trials, max_failures=max_failures)


class Stored:
    """What outlives a run."""

    def __init__(self):
        self.records, self.reports, self.spending = {}, defaultdict(dict), {}

    def trials(self):
        return [
            SimpleNamespace(
                number=number,
                record=record,
                outcome=record.outcome,
                values=record.values,
                reports=self.reports[number],
                folder=True,
                feasible=True,
                seconds=None,
                drawn={},
                stored=SimpleNamespace(distributions={}),
            )
            for number, record in self.records.items()
        ]

    @property
    def spent(self):
        return count_spent(self.trials())


class World:
    """Checks each action as it comes. Tasks wait in `tasks` until `work` does the next.

    `budget` is a total, a unit and `max_step`. With `stored`, it is a study's next run.
    """

    ledger_class = Ledger
    most_frozen = 1000
    """With 0, nothing can be frozen."""

    def __init__(
        self, n_trials=None, slots=1, stored=None, *, budget=None, retries=0, sign=1, **rules
    ):
        self.slots, self.stored = slots, stored or Stored()
        self.records = self.stored.records
        self.now = 0.0
        self.tokens, self.alive, self.stopped = [], [], set()
        self.frozen, self.leaving, self.woken = [], [], deque()
        """The tokens of attempts that have no slot, and of those that have just been thawed."""
        self.tasks = deque()
        self.requests, self.replies = [], {}
        self.running = {}
        self.finished = Counter()
        self.notices, self.notice_keys = [], []
        self.verdicts = itertools.cycle([False, False, True])

        for number, record in self.records.items():
            if record.outcome is Outcome.RUNNING:
                self.records[number] = record.but(outcome=Outcome.INTERRUPTED)
        trials = self.stored.trials()
        self.ledger = self.ledger_class.of(trials)
        self.limits = SearchLimits(settings_with(n_trials), trials, self.now)
        self.gpus = GpuHealth()
        policies = [self.gpus, Retries(retries), self.limits, Pruning(has_pruner=not budget)]
        if budget:
            total, costs = budget[0], Costs(self.ledger, *budget[1:])
            options = {"minimize": sign == 1, "slots": slots, "stored": self.stored.spending}
            self.search = BudgetedSearch(total, costs, self.limits, **options)
            policies += [self.search, Deadline(self.search)][: 1 + (costs.unit == "seconds")]
        policies.append(SampledTrials(self.limits))
        self.scheduler = Scheduler(SchedulerSettings(**rules), policies)
        self.tell(m.Opened(SEARCH, "me", self.ledger, trials))

    def tell(self, *events):
        for event in events:
            actions = self.scheduler.handle(event, self.now)
            self.tell(*[later for action in actions for later in self._carry_out(action)])

    def fill_slots(self):
        self.tell(m.Tick())
        while self.fill_a_slot():
            pass

    def fill_a_slot(self):
        """Returns the token of the attempt, if one has started or been thawed."""
        token = f"attempt-{len(self.tokens)}"
        if len(self.alive) < self.slots and self.scheduler.demand():
            before = set(self.alive)
            self.tell(m.SlotFree(token, seed=len(self.tokens), thawable=self.frozen))
            return next((each for each in self.alive if each not in before), None)
        return None

    def ask(self, token, message):
        """Returns the request's place in `replies`."""
        self.requests.append(m.IncomingRequest(token, message, len(self.requests)))
        self.tell(self.requests[-1])
        return len(self.requests) - 1

    def should_prune(self, token):
        """None if it has been frozen."""
        reply = self.replies.get(self.ask(token, wire.ShouldPrune(rank=None)))
        return reply and getattr(reply, "value", False)

    def exit(self, how):
        for tokens in (self.alive, self.frozen, self.leaving):
            if how.token in tokens:
                tokens.remove(how.token)
                self.tell(m.Exited(how), *self._crowding())

    def _crowding(self):
        return [Crowded(tuple(self.frozen))] * (len(self.frozen) > self.most_frozen)

    def work(self):
        task, reply = self.tasks.popleft(), None
        match task:
            case m.AssignTrial():
                self._assign(task)
            case m.ServeRequest():
                reply = wire.Answer(value="served")
            case m.StoreSpending():
                self.stored.spending = task.spent
            case m.StoreResult():
                self.records[task.number], reply = task.record, RECEIPT
            case m.StorePause():
                assert not self.finished[task.number]
                self.records[task.number] = task.record
            case m.StoreRecord() | m.FinishTrial():
                assert not self.finished[task.number]
                self.records[task.number] = task.record
                self.running.pop(task.number, None)
                self.finished[task.number] += isinstance(task, m.FinishTrial)
                assert task.record.outcome.has_ended == isinstance(task, m.FinishTrial)
        self.tell(m.TaskDone(task, reply))

    def work_all(self):
        while self.tasks:
            self.work()

    def run_to_the_end(self, behave=None, limit=2000):
        for _ in range(limit):
            self.fill_slots()
            self.work_all()
            if self.scheduler.is_done:
                assert sorted(self.replies) == list(range(len(self.requests)))
                return
            for token in list(self.alive):
                (behave or self.succeed)(token)
            for token in [*self.leaving, *self.stopped.intersection(self.frozen)]:
                self.end(token, wire.Result(pruned=True))
            self.now += 5
        raise AssertionError("the sweep never ends")

    def begin(self, token):
        """Returns the assignment, or None."""
        asked = self.ask(token, wire.Ready())
        self.work_all()
        return None if self.replies[asked] == DISMISSAL else self.replies[asked]

    def end(self, token, result):
        self.ask(token, result)
        self.work_all()
        self.exit(Ended(token=token, statuses=(int(bool(result.failure)),)))
        self.work_all()

    def succeed(self, token):
        if self.begin(token):
            for rank in range(self.scheduler.settings.ranks):
                self.ask(token, wire.Result(rank=rank, values=None if rank else (1.0,)))
            self.work_all()
        self.exit(Ended(token=token, statuses=(0,)))

    def _assign(self, task):
        number, token, record = task.trial, task.launched.token, task.record
        if isinstance(number, TrialSpec):
            number = len(self.records)
            self.records[number] = task.before
            self.tell(m.Created(token, number, task.before))
        assert not self.finished[number]
        assert number not in self.running, "two attempts work on one trial"
        assert record.seed == self.records[number].seed == self.scheduler.attempts[token].seed
        assert record.attempts == self.records[number].attempts + 1
        self.running[number], self.records[number] = token, record
        assignment = wire.Assignment(
            number=number,
            trial_id=number,
            attempt=record.attempts,
            seed=record.seed,
            started=None,
            files="",
            checkpoints="",
            log="",
            params={},
            study_name="",
            directions=("minimize",),
        )
        self.tell(m.Assigned(token, assignment, record))

    def _carry_out(self, action):
        match action:
            case m.StartAttempt(token):
                self.tokens.append(token)
                self.alive.append(token)
            case m.Respond(request, reply):
                assert request.sender not in self.replies, "a request is answered twice"
                self.replies[request.sender] = reply
            case m.SaveMeasurement(assignment=assignment, message=wire.Report() as report):
                self.stored.reports[assignment.number][report.step] = report.value
            case m.AskPruner(request):
                return [m.PrunerAnswered(request, wire.Answer(value=next(self.verdicts)))]
            case m.Task():
                self.tasks.append(action)
            case Stop(token=token):
                assert token in (*self.alive, *self.frozen, *self.leaving)
                self.stopped.add(token)
            case Freeze(token=token) if not self.most_frozen:
                return [NotFrozen(token=token, why="it holds a GPU")]
            case Freeze(token=token):
                self.alive.remove(token)
                self.frozen.append(token)
                return [NowFrozen(token=token, memory=1), *self._crowding()]
            case Thaw(token=token, takes_slot=takes_slot):
                self.woken.append(token)
                if token in self.frozen:
                    self.frozen.remove(token)
                    (self.alive if takes_slot else self.leaving).append(token)
                assert len(self.alive) <= self.slots
            case Notice(text, key=key):
                self.notices.append(text)
                self.notice_keys.append(key)
        return []
