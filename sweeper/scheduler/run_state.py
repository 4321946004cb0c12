"""The state of a run, the smallest changes of it, and the stopping of the whole run."""

from __future__ import annotations

import signal
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TypeVar

from sweeper.diagnosis import Verdict
from sweeper.errors import ConfigError, Doubt, FolderLost, StorageError
from sweeper.scheduler import messages as m
from sweeper.scheduler import policy as p
from sweeper.scheduler.false_starts import FalseStarts
from sweeper.scheduler.states import Attempt, AttemptPhase, Cut, ScheduledTrial, Shutdown
from sweeper.study.record import Outcome, Record
from sweeper.views.events import Notice
from sweeper_workers.protocol import messages as wire
from sweeper_workers.protocol.job import Limits
from sweeper_workers.protocol.orders import Stop
from sweeper_workers.system import signals

DISMISSAL = wire.Refusal(error="Dismissed", message="the coordinator has no use for this attempt")
RECEIPT = wire.Answer()

T = TypeVar("T")


@dataclass(frozen=True)
class SchedulerSettings:
    """The settings that the scheduler's own decisions depend on."""

    limits: Limits = field(default_factory=Limits)
    command: bool = False
    ranks: int = 1
    objectives: int = 1
    max_step: int | None = None
    """The setting if it is a number. The ledger has each trial's own length."""
    folder: str = "the study"


class RunState:
    """What the parts of the scheduler share. Each change leaves its actions in `actions`."""

    def __init__(self, settings: SchedulerSettings, policies: list[p.Policy]) -> None:
        self.settings, self.policies = settings, policies
        self.sweep = p.Sweep()
        self.attempts: dict[str, Attempt] = {}
        """All, whether they work or are paused."""
        self.queue: list[ScheduledTrial] = []
        """The trials that are to run again."""
        self.shutdown = Shutdown()
        self.false_starts = FalseStarts()
        self.tasks = 0
        """How many are under way."""
        self.actions: list[m.Action] = []
        self.orders: list[p.Order | m.IncomingRequest] = []
        """What the scheduler has yet to follow up before it returns the actions."""

    def tell(self, news: p.News) -> None:
        for policy in self.policies:
            self.orders += policy.hear(news, self.sweep)

    def first_answer(self, ask: Callable[[p.Policy], T | None]) -> T | None:
        return next((each for each in map(ask, self.policies) if each is not None), None)

    def do(self, action: m.Action) -> None:
        self.tasks += isinstance(action, m.Task)
        self.actions.append(action)

    def do_for(self, attempt: Attempt, task: m.Task) -> None:
        attempt.tasks += 1
        self.do(task)

    def respond(self, request: m.IncomingRequest, reply: wire.Reply) -> None:
        self.do(m.Respond(request, reply))

    def stop(self, attempt: Attempt, *, kill: bool = False) -> None:
        if attempt.phase is not AttemptPhase.EXITED:
            self.do(Stop(token=attempt.token, kill=kill))

    def dismiss(self, attempt: Attempt) -> None:
        if not attempt.is_over:
            attempt.move(AttemptPhase.DISMISSED)
        followers = (request for _, request in attempt.ranks.waiting)
        for request in (*attempt.ready, *attempt.held, *followers):
            self.respond(request, DISMISSAL)
        attempt.ready, attempt.held, attempt.ranks.waiting = [], [], []

    def answer_pruning(self, request: m.IncomingRequest, reply: wire.Reply) -> None:
        self.respond(request, reply)
        attempt, message = self.attempts.get(request.token), request.message
        leads = isinstance(message, wire.ShouldPrune) and message.rank is not None
        if attempt and leads and isinstance(reply, wire.Answer):
            attempt.ranks.lead(reply.value)
            self.answer_other_ranks(attempt)

    def answer_other_ranks(self, attempt: Attempt) -> None:
        for request, answer in attempt.ranks.take_answered():
            self.respond(request, wire.Answer(value=answer))

    def summed_up(self, attempt: Attempt, record: Record, *, is_free: bool = False) -> Record:
        """The record with the attempt in its history."""
        summary = attempt.progress.summary(record.outcome, self.age_of(attempt), is_free=is_free)
        return record.but(history=(*record.history, summary))

    def age_of(self, attempt: Attempt) -> float:
        return self.sweep.now - attempt.started

    def requeue(self, trial: ScheduledTrial) -> None:
        """Put the trial at the head of the queue, behind those that wait to run again."""
        trial.attempt = None
        reruns = sum(each.record.outcome is Outcome.RUNNING for each in self.queue)
        self.queue.insert(reruns, trial)

    def store(self, trial: ScheduledTrial, record: Record, why: str | None = None) -> None:
        trial.record = record
        self.do(m.StoreRecord(*trial.id, record, why))

    def finish(
        self, trial: ScheduledTrial, record: Record, result: wire.Result | None = None
    ) -> None:
        self.queue = [each for each in self.queue if each is not trial]
        del self.sweep.trials[trial.id]
        trial.record = record
        self.do(m.FinishTrial(*trial.id, record, result.carried if result else {}))
        self.tell(p.TrialChanged(trial))

    def on_signal(self, number: int) -> None:
        """The first stop signal interrupts the trials, and a second Ctrl-C kills them."""
        if self.shutdown.signal:
            self.halt(kill=number == signal.SIGINT)
            return
        self.shutdown.signal = number
        again = " (Ctrl-C again kills them at once)" * (number == signal.SIGINT)
        self.do(Notice(f"{signals.name_of(number)}: stopping the trials{again}", warning=False))
        self.halt()

    def abort(self, error: BaseException) -> None:
        shutdown = self.shutdown
        if isinstance(error, Doubt) and isinstance(shutdown.error, Doubt):
            shutdown.error.trials |= error.trials  # Only the first is shown, but both hold.
        elif isinstance(error, Doubt) and isinstance(shutdown.error, ConfigError):
            shutdown.error = error
        # A signal to a whole job also ends the launcher's processes, which is no error.
        if isinstance(error, Doubt) or not (shutdown.signal and isinstance(error, ConfigError)):
            shutdown.error = shutdown.error or error
        shutdown.storage_is_lost |= isinstance(error, StorageError)
        if isinstance(error, Doubt):
            self._discard_doubtful(error)
        # What a trial saves on its way out could land in the study that has taken the path.
        self.halt(kill=isinstance(error, FolderLost))

    def _discard_doubtful(self, doubt: Doubt) -> None:
        """What the running trials have reported so far may be wrong in the same way."""
        verdict = Verdict(Outcome.DOUBTED, reason=doubt.headline)
        for trial in self.sweep.trials.values():
            attempt = trial.attempt
            is_exposed = attempt and not (doubt.spares_running or attempt.result)
            if not (is_exposed or trial.id in doubt.trials):
                continue
            if attempt and attempt.assignment and attempt.token in self.sweep.attempts:
                attempt.forced = verdict
            elif trial.id in doubt.trials or (attempt and attempt.token in self.sweep.paused):
                self.orders.append(m.RuledOut(trial.id, verdict))

    def halt(self, *, kill: bool = False) -> None:
        self.shutdown.is_halting = True
        for trial in () if self.shutdown.storage_is_lost else self.queue:
            if trial.record.outcome is Outcome.RUNNING:
                self.store(trial, trial.record.but(outcome=Outcome.INTERRUPTED))
        for attempt in self.sweep.paused.values() if kill else ():
            self.dismiss(attempt)
            self.stop(attempt, kill=True)
        for attempt in self.sweep.attempts.values():
            if attempt.phase is AttemptPhase.EXITED:
                continue
            # Trainers catch a stop signal and return, so what comes after it does not count.
            if not (attempt.result or any(result.failure for result in attempt.results)):
                attempt.forced = attempt.forced or Cut.INTERRUPTED
            if kill or len(attempt.results) < self.settings.ranks:
                self.stop(attempt, kill=kill)
