"""Runs whole sweeps on a real study folder, with no process, no socket and an imagined clock.

    def objective(trial):
        yield 5  # It may be a generator, which takes this many seconds while others run.
        return trial.params["x"]

    trials = sweeps.run(objective, space={"x": [1, 2]}, n_trials=2)

A second call resumes the study. The fixture is `sweeps`.
"""

import base64
import heapq
import inspect
import itertools
import os
import pickle
import time
from pathlib import Path
from types import SimpleNamespace

import optuna
import pytest
from optuna import distributions

from sweeper import ConfigError, Sweeper
from sweeper.access.reading import read_study
from sweeper.coordinator.coordinator import Coordinator
from sweeper.launchers.base import Crowded, GpuAllocation
from sweeper.running import assembly, confirm, sweep
from sweeper.scheduler import messages as m
from sweeper.scheduler.run_state import DISMISSAL
from sweeper.study.steering import SteeringCommand
from sweeper.views.events import Notice
from sweeper_workers.protocol import messages as wire
from sweeper_workers.protocol.job import Endpoint
from sweeper_workers.protocol.orders import Ended, Freeze, NowFrozen, Stop, Thaw
from tests.diagnosis.clues import failed, link

FROZEN = object()


class Killed(BaseException):
    """An objective raises this to end the whole run at once, as `kill -9` would."""


class Dismissed(BaseException):
    pass


class Trial:
    """What an objective gets. `ask` sends any other request."""

    def __init__(self, coordinator, token):
        self._coordinator, self._token = coordinator, token
        self.assignment = assignment = self.ask(wire.Ready())
        self.number, self.seed, self.dir = assignment.number, assignment.seed, assignment.files
        self.arguments = assignment.params
        """The parameters as a command gets them, which is without asking."""

    def ask(self, message):
        replies = self._send(message)
        while not replies:
            self._coordinator.do_a_task()
        return self._value_of(replies[0])

    def _send(self, message):
        replies = []
        self._coordinator._handle([m.IncomingRequest(self._token, message, replies)])
        return replies

    def _value_of(self, reply):
        if reply == DISMISSAL:
            raise Dismissed
        if isinstance(reply, wire.Refusal):
            raise ValueError(reply.message)
        return getattr(reply, "value", reply)

    @property
    def clock(self):
        return self._coordinator.launcher.time

    @property
    def params(self):
        return pickle.loads(base64.b64decode(self.ask(wire.Read(what="params"))))

    @property
    def max_step(self):
        return pickle.loads(base64.b64decode(self.ask(wire.Read(what="max_step"))))

    @max_step.setter
    def max_step(self, step):
        self.ask(wire.SetMaxStep(step=step))

    def suggest_float(self, name, low, high):
        return self._suggest(name, distributions.FloatDistribution(low, high))

    def suggest_int(self, name, low, high):
        return self._suggest(name, distributions.IntDistribution(low, high))

    def suggest_categorical(self, name, choices):
        return choices[self._suggest(name, distributions.CategoricalDistribution(choices))]

    def report(self, value, step):
        self.ask(wire.Report(step=step, value=value))

    def should_prune(self):
        return self.ask(wire.ShouldPrune(rank=None))

    def wait_for_verdict(self):
        """`should_prune` for a trial that may be frozen in it. Use it with `yield from`."""
        replies = self._send(wire.ShouldPrune(rank=None))
        if self._token in self._coordinator.launcher.slotless:
            yield FROZEN
        while not replies:
            self._coordinator.do_a_task()
        return self._value_of(replies[0])

    def train(self, curve):
        """Report a value each second from step 1 on, with no checkpoint. Returns the last value."""
        for step, value in enumerate(curve, 1):
            yield 1
            self.report(value, step)
            if (yield from self.wait_for_verdict()):
                raise optuna.TrialPruned
        return curve[-1]

    def _suggest(self, name, distribution):
        spelled = distributions.distribution_to_json(distribution)
        return self.ask(wire.Suggest(name=name, distribution=spelled))


class FakeLauncher:
    """Its attempts are generators, which take turns in the order of the imagined clock."""

    def __init__(self, sweeps, jobs):
        self.sweeps, self.host = sweeps, "cluster" if sweeps.on_cluster else None
        self.time, self.turns, self._order = time.monotonic(), [], itertools.count()
        self.alive, self.stopped = set(), set()
        self.slotless, self.frozen = set(), {}
        self.resize(jobs)

    def now(self):
        return self.time

    def has_room(self):
        return len(self.alive) < self.jobs

    def vacancies(self):
        return [GpuAllocation()]

    def expect(self, attempts):
        self.sweeps.slots_wanted.append(len(self.alive) + attempts)

    def resize(self, jobs):
        if jobs != "auto" and jobs > self.sweeps.most_jobs:
            raise ConfigError("n_jobs: too many for this machine")
        self.jobs = 1 if jobs == "auto" else jobs

    def start(self, order, allocation):
        self.alive.add(order.token)
        self._wait(self.sweeps.start_up, order.token, self._attempt(order.token))

    def thawable(self):
        return self.frozen

    def send(self, order):
        token = order.token
        match order:
            case Freeze():
                self.alive.remove(token)
                self.slotless.add(token)
            case Thaw(takes_slot=True):
                self.slotless.remove(token)
                self.alive.add(token)
            case Stop():
                self.stopped.add(token)
        if token in self.frozen:
            self._wait(0, token, self.frozen.pop(token))

    def close(self):
        pass

    def take_a_turn(self):
        _, _, token, attempt = heapq.heappop(self.turns)
        tell = self.sweeps.coordinator._on_launcher_event
        seconds = None if token in self.stopped else next(attempt, None)
        if seconds is None:
            self.alive.discard(token)
            self.slotless.discard(token)
            is_stopped = token in self.stopped
            how = {"statuses": (-15,), "stop": "order"} if is_stopped else {"statuses": (0,)}
            tell(Ended(token=token, **how))
        elif seconds is not FROZEN:
            self._wait(seconds, token, attempt)
        elif self.sweeps.coordinator.scheduler.attempts[token].held:
            self.frozen[token] = attempt
            tell(NowFrozen(token=token, memory=2**20))
        else:  # It was thawed at once.
            self._wait(0, token, attempt)
        if len(self.frozen) > self.sweeps.most_frozen:
            tell(Crowded(tuple(self.frozen)))

    def _wait(self, seconds, token, attempt):
        heapq.heappush(self.turns, (self.time + seconds, next(self._order), token, attempt))

    def _attempt(self, token):
        try:
            trial = Trial(self.sweeps.coordinator, token)
            try:
                value = self.sweeps.objective(trial)
                value = (yield from value) if inspect.isgenerator(value) else value
                result = wire.Result(values=value if isinstance(value, tuple) else (value,))
            except optuna.TrialPruned:
                result = wire.Result(pruned=True)
            except AssertionError:
                raise
            except Exception as error:
                result = failed(link(type(error).__name__, str(error)))
            trial.ask(result)
        except Dismissed:
            pass


class FakeServer:
    endpoint, private_folder = Endpoint(address="none"), None

    def reply(self, request, reply):
        request.sender.append(reply)

    def repair(self):
        pass

    close = repair


class OneThreadCoordinator(Coordinator):
    """The real coordinator, but for its loop."""

    def run(self, job, context, on_begun):
        launcher = self._clock = self.launcher
        launcher.sweeps.coordinator = self
        self._signals = SimpleNamespace(interrupt_draw=lambda: None)
        self.control._apply = self._on_command
        self._handle(self.tasks.begin())
        on_begun()
        try:
            for _ in range(20_000):
                while self._new_tasks:
                    self.do_a_task()
                self._tick()
                if self.scheduler.is_done:
                    return
                if launcher.turns:
                    if launcher.turns[0][0] > launcher.time:
                        launcher.time = launcher.turns[0][0]
                        self._tick()
                    launcher.take_a_turn()
            raise AssertionError("the sweep never ends")
        finally:
            for token in list(self._files):
                self._close(token)

    def do_a_task(self):
        self._handle(self.tasks.perform(self._new_tasks.pop(0)))

    def _tick(self):
        self._next_check = 0.0
        self._advance()


class Sweeps:
    """Runs the study `demo` through `Sweeper`. Editing train.py changes the code's version."""

    folder = Path("sweeps/demo")

    def __init__(self):
        self.policies = lambda store: []
        """Makes further policies, which go before the sampler's."""
        self.start_up, self.most_jobs, self.on_cluster = 0.0, 64, False
        self.most_frozen = 1000
        self.notices, self.slots_wanted = [], []
        self.edit("")

    def sweeper(self, objective, **settings):
        self.objective = objective
        named = None if "command" in settings else "train.py:objective"
        return Sweeper(named, **{"name": "demo", "seed": 0, "quiet": True, **settings})

    def run(self, objective, **settings):
        """Returns the stored trials."""
        self.sweeper(objective, **settings).run()
        return self.study.trials

    def doubt(self, objective, **settings):
        """Returns the message with which the sweep must stop."""
        with pytest.raises(ConfigError) as caught:
            self.run(objective, **settings)
        assert self.study.doubt
        return str(caught.value)

    def steer(self, kind, *assignments, trial=None):
        """For an objective or a callback to call while the sweep runs."""
        command = SteeringCommand(kind=kind, assignments=assignments, trial=trial)
        return self.coordinator.control._carry_out(command)

    def edit(self, comment):
        Path("train.py").write_text(f"def objective(trial): ...  # {comment}\n")

    @property
    def study(self):
        return read_study(self.folder)

    @property
    def runs(self):
        """The trials of the confirmation."""
        return read_study(self.folder / "confirmation").trials

    def show(self, event):
        self.notices += [event.text] if isinstance(event, Notice) else []

    def close(self):
        pass


@pytest.fixture
def sweeps(tmp_path, monkeypatch, request):
    if not Path.cwd().is_relative_to(tmp_path):  # A test may have asked for `project` first.
        monkeypatch.chdir(tmp_path)
    sweeps, make_search = Sweeps(), sweep.make_search

    def with_further_policies(store, *arguments, **options):
        search = make_search(store, *arguments, **options)
        search.policies[-1:-1] = sweeps.policies(store)
        return search

    for module in sweep, confirm:
        monkeypatch.setattr(
            module, "make_launcher", lambda program: FakeLauncher(sweeps, program.settings.n_jobs)
        )
        monkeypatch.setattr(module, "progress_view", lambda **_: sweeps)
    monkeypatch.setattr(sweep, "make_search", with_further_policies)
    monkeypatch.setattr(assembly, "Coordinator", OneThreadCoordinator)
    monkeypatch.setattr(assembly, "RpcServer", lambda host: FakeServer())
    # These take much of the time, and decide nothing.
    if not {"capsys", "capfd"}.intersection(request.fixturenames):
        monkeypatch.setattr(sweep, "SummaryView", lambda: _NO_VIEW)
    monkeypatch.setattr(sweep, "ReportView", lambda: _NO_VIEW)
    monkeypatch.setattr(os, "fsync", lambda descriptor: None)
    return sweeps


_NO_VIEW = SimpleNamespace(show=lambda event: None, close=lambda: None)
