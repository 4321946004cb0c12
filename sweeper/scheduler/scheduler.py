"""The scheduler: it takes one event at a time, and returns the actions that follow from it.

It owns the state of every trial and attempt, and asks its policies what to run and how to go on.
It touches no socket, file, clock, process or storage, so tests and benchmarks can drive it at full
speed. The coordinator carries its actions out.
"""

from __future__ import annotations

import itertools
import signal
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Literal, TypeVar

from sweeper.diagnosis import Evidence, Verdict, diagnose
from sweeper.errors import ConfigError, Doubt, FolderLost, StorageError
from sweeper.launchers.base import Lost
from sweeper.scheduler import messages as m
from sweeper.scheduler import policy as p
from sweeper.scheduler.false_starts import FalseStarts
from sweeper.scheduler.specs import Continue, TrialId, TrialSpec, Upcoming, Work
from sweeper.scheduler.states import (
    Attempt,
    AttemptPhase,
    Cut,
    ScheduledTrial,
    Shutdown,
    with_verdict,
)
from sweeper.study.record import Outcome, Record
from sweeper.views.events import Notice
from sweeper_workers.protocol import messages as wire
from sweeper_workers.protocol.job import Limits
from sweeper_workers.protocol.orders import Ended, Freeze, NotFrozen, NowFrozen, Stop, Thaw
from sweeper_workers.system import signals

DISMISSAL = wire.Refusal(error="Dismissed", message="the coordinator has no use for this attempt")
RECEIPT = wire.Answer()

_SIGNAL_DELAY = 2.0
"""Slurm signals every process of a job, and a trial may get the signal this long before we do."""
_RELEASED_AT_ONCE = 4
_TIME_TO_SAVE = 600.0

T = TypeVar("T")


@dataclass(frozen=True)
class SchedulerSettings:
    """The settings that the scheduler's own decisions depend on."""

    limits: Limits = field(default_factory=Limits)
    command: bool = False
    ranks: int = 1
    objectives: int = 1
    max_step: int | None = None
    folder: str = "the study"


class Scheduler:
    """Holds the queue of trials that are to run again, and takes all other work from policies."""

    def __init__(self, rules: SchedulerSettings, policies: Sequence[p.Policy] = ()) -> None:
        self.rules = rules
        self.policies = list(policies)
        self.sweep = p.Sweep()
        self.trials = self.sweep.trials
        self.attempts: dict[str, Attempt] = {}
        """All, whether they work or are paused."""
        self.shutdown = Shutdown()
        self.is_done = False
        self._queue: list[ScheduledTrial] = []
        self._owners: dict[str, str] = {}
        self._false_starts = FalseStarts()
        self._tasks = 0
        self._shown: set[str] = set()
        self._actions: list[m.Action] = []
        self._orders: list[p.Order] = []

    def handle(self, event: m.Event, now: float) -> list[m.Action]:
        self.sweep.now, self._actions = now, []
        self._tell(event)
        match event:
            case m.IncomingRequest():
                self._on_request(event)
            case m.PrunerAnswered(request, reply):
                self._answer_pruning(request, reply)
            case m.SlotFree() if self.demand():
                self._fill(event)
            case m.Launched(token):
                self.attempts[token].launched = event
            case m.Exited(how) if (attempt := self.attempts.get(how.token)) and not attempt.exited:
                self._on_exit(attempt, event)
            case NowFrozen() | NotFrozen() if attempt := self.sweep.paused.get(event.token):
                self._on_frozen(attempt, event)
            case m.Opened():
                self._on_opened(event)
            case m.Created(token):
                self._on_created(self.attempts[token], event)
            case m.Assigned(token):
                self._on_assigned(self.attempts[token], event)
            case m.RungChosen(id, rung) if id in self.trials:
                self._store(self.trials[id], self.trials[id].record.but(rung=rung))
            case m.Steered(settings):
                self.rules = replace(self.rules, limits=settings.limits)
                self._do(m.FollowSteering(settings))
            case m.TaskDone():
                self._on_task_done(event)
            case m.Signalled(number):
                self._on_signal(number)
            case m.RuledOut() | m.Failed():
                self._orders.append(event)
            case m.Tick(stop_requested=True) if not self.shutdown.is_draining:
                self.shutdown.stop_requested = True
                self._do(Notice("asked to stop: running trials finish, and no more start", False))
        self._follow_orders()
        for attempt in [each for each in self.attempts.values() if self._can_conclude(each)]:
            self._conclude(self.attempts.pop(attempt.token))
            self._follow_orders()
        if isinstance(event, m.Tick):
            self._release_what_is_due()
            self._end_if_idle()
        return self._actions

    # The policies.

    def _tell(self, news: p.News) -> None:
        for policy in self.policies:
            self._orders += policy.hear(news, self.sweep)

    def _first_answer(self, ask: Callable[[p.Policy], T | None]) -> T | None:
        return next((each for each in map(ask, self.policies) if each is not None), None)

    def _follow_orders(self) -> None:
        while self._orders:
            match order := self._orders.pop(0):
                case Notice(text, key=key):
                    if (key or text) not in self._shown:
                        self._shown.add(key or text)
                        self._do(order)
                case m.RuledOut(id, verdict) if id in self.trials:
                    self._rule_out(self.trials[id], verdict)
                case p.Release(attempt):
                    self._release(attempt)
                case m.Failed(error):
                    self._abort(error)
                case p.GiveUp(why, halts) if self.has_work_left and not self.shutdown.is_halting:
                    self.shutdown.gave_up = why
                    if halts:
                        self._halt()
                case m.Task() if not self.shutdown.storage_is_lost:
                    self._do(order)

    def _end_if_idle(self) -> None:
        """Each policy in turn may find something more to do."""
        for policy in self.policies:
            if self.is_idle and not self.shutdown.is_draining:
                self._orders += policy.hear(p.Idle(), self.sweep)
                self._follow_orders()
        self.is_done = self.is_idle

    # What runs next.

    def demand(self) -> bool:
        """Whether there is work for a free slot now."""
        return not self._must_wait and _first_work(self._wanted()) is not None

    def new_slots_wanted(self, at_most: int) -> int:
        """For how much work a cluster should give slots. A frozen trial cannot move to one."""
        wanted = (work for work in self._wanted() if not self._paused_attempt(work))
        return 0 if self._must_wait else len(list(itertools.islice(wanted, at_most)))

    @property
    def _must_wait(self) -> bool:
        # An attempt that has exited may be about to put its trial at the head of the queue.
        undecided = any(attempt.exited and attempt.tasks for attempt in self.attempts.values())
        return undecided or self.sweep.now < self._false_starts.not_before

    @property
    def is_idle(self) -> bool:
        return not (self.attempts or self._tasks or _first_work(self._wanted()))

    @property
    def has_work_left(self) -> bool:
        """Whether another run would find something to do."""
        is_due = any(each.record.outcome is not Outcome.PAUSED for each in self.trials.values())
        return bool(is_due or _first_work(self._proposed([])))

    def _wanted(self) -> Iterator[Work | Upcoming]:
        """All that could start now, most urgent first."""
        yield from self._queued()
        if not self.shutdown.is_draining:
            yield from self._proposed(
                [each.spec for each in self.sweep.attempts.values() if each.spec]
            )

    def _queued(self) -> Iterator[Continue]:
        for trial in () if self.shutdown.is_halting else self._queue:
            # A trial that was running is seen to its end, whatever else has stopped.
            is_under_way, work = trial.record.outcome is Outcome.RUNNING, Continue(trial.id)
            if is_under_way or (not self.shutdown.is_draining and self._admits(work, [])):
                yield work

    def _proposed(self, reserved: list[TrialSpec]) -> Iterator[Work | Upcoming]:
        """The policies' proposals, less the specs that attempts have `reserved`."""
        ahead, reserved = list(reserved), list(reserved)
        for policy in self.policies:
            for work in policy.propose(self.sweep):
                if isinstance(work, TrialSpec) and work in reserved:
                    reserved.remove(work)
                    continue
                if not (isinstance(work, Upcoming) or self._admits(work, ahead)):
                    break
                ahead += [work] if isinstance(work, TrialSpec) else []
                yield work

    def _admits(self, work: Work, ahead: Sequence[TrialSpec]) -> bool:
        return all(policy.admits(work, ahead, self.sweep) for policy in self.policies)

    def _fill(self, free: m.SlotFree) -> None:
        """Start the first piece of work that one of the vacancies suits."""
        paused = self.sweep.paused.values()
        # An attempt that is saving has the memory, and perhaps the GPU, that the next one needs.
        saving = [each for each in paused if each.released is not None and each.has_left_slot]
        vacancies = [v for v in free.vacancies if not any(each.is_beside(v) for each in saving)]
        wanted = (work for work in self._wanted() if not isinstance(work, Upcoming))
        stranded = []
        for work in itertools.islice(wanted, len(self._queue) + len(paused) + 1):
            trial = self.trials[work.trial] if isinstance(work, Continue) else None
            offers = [p.Offer(vacancy) for vacancy in vacancies]
            if frozen := self._paused_attempt(work):
                own = frozen.launched.allocation
                fits = frozen.phase is AttemptPhase.FROZEN and frozen.token in free.thawable
                same = (o for o in offers if frozen.is_beside(o.allocation))
                offers = [each for each in same if fits and each.allocation.gpus == own.gpus]
                stranded += [frozen] * frozen.has_left_slot
            for policy in self.policies:
                offers = policy.place(trial, offers, self.sweep)
            if offers:
                self._thaw(frozen) if frozen else self._start(free, work, offers[0])
                return
            if frozen and not (frozen.phase is AttemptPhase.FROZEN and frozen.has_left_slot):
                return  # It can go on in a moment, and must not lose its turn.
        if stranded and not self.sweep.attempts and all(a.released is None for a in paused):
            self._release(stranded[0])  # No slot that it could use will come free.

    def _paused_attempt(self, work: Work | Upcoming) -> Attempt | None:
        return self.trials[work.trial].attempt if isinstance(work, Continue) else None

    def _start(self, free: m.SlotFree, work: Work, offer: p.Offer) -> None:
        launched, limits = m.Launched(free.token, allocation=offer.allocation), self.rules.limits
        now, trial = self.sweep.now, None
        if isinstance(work, Continue):
            trial = self.trials[work.trial]
            attempt = Attempt(launched, trial.record.seed, now, limits, trial.id.study)
            self._join(attempt, trial)
        else:
            seed = free.seed if work.seed is None else work.seed
            attempt = Attempt(launched, seed, now, limits, work.study, work)
        self.attempts[free.token] = self.sweep.attempts[free.token] = attempt
        self._tell(p.AttemptStarted(attempt))
        id, share = trial.id if trial else None, offer.share if offer.share < 1 else None
        self._do(m.StartAttempt(free.token, attempt.seed, id, limits, offer.allocation, share))

    def _join(self, attempt: Attempt, trial: ScheduledTrial) -> None:
        self._queue = [each for each in self._queue if each is not trial]
        attempt.trial, attempt.spec, trial.attempt = trial, None, attempt
        ledger = self.sweep.ledgers[trial.id.study]
        attempt.progress = ledger.began(trial.id.number, may_pause=trial.record.may_pause)

    def _choose_spec(self, attempt: Attempt) -> TrialSpec | None:
        """The attempt has loaded the objective, so it gets the spec that is most urgent by now."""
        own = attempt.spec
        if self.shutdown.is_draining or not own or own.seed is not None:
            return None if self.shutdown.is_draining else own
        others = [each for each in self.attempts.values() if each is not attempt and each.spec]
        settled = [each.spec for each in others if each.is_creating and each.spec]
        for spec in self._proposed(settled):
            if isinstance(spec, TrialSpec) and spec.seed is None and spec.study == own.study:
                waiting = (each for each in others if each.spec == spec and not each.is_creating)
                for other in itertools.islice(waiting, 1):
                    other.spec = own
                return spec
        return None

    def _assign(self, attempt: Attempt) -> None:
        trial, launched = attempt.trial, attempt.launched
        spec = attempt.spec = self._choose_spec(attempt)
        if attempt.forced or self.shutdown.is_halting or not (trial or spec):
            self._dismiss(attempt)
            return
        which: int | TrialSpec
        if trial:
            which, before = trial.id.number, trial.record
        else:
            assert spec
            which, before = spec, spec.record(self._owners[spec.study], attempt.seed)
        record = before.but(
            outcome=Outcome.RUNNING,
            attempts=before.attempts + 1,
            starts_over=False,
            source=launched.source,
            place=launched.allocation.place,
            gpus=launched.allocation.gpus,
            gpu_capacity=launched.allocation.capacity,
        )
        attempt.is_creating = not trial
        final = self.sweep.ledgers[attempt.study].final_step(self.rules.max_step)
        task = m.AssignTrial(attempt.study, which, before, record, launched, attempt.room, final)
        self._do_for(attempt, task)

    def _on_opened(self, opened: m.Opened) -> None:
        self._owners[opened.study] = opened.owner
        for stored in opened.trials:
            if not stored.outcome.has_ended:
                trial = ScheduledTrial(TrialId(opened.study, stored.number), stored.record)
                self.trials[trial.id] = trial
                self._queue += [trial] * (stored.outcome is not Outcome.PAUSED)
        self.sweep.ledgers[opened.study] = opened.ledger

    def _on_created(self, attempt: Attempt, created: m.Created) -> None:
        assert attempt.spec
        trial = ScheduledTrial(TrialId(attempt.study, created.number), created.record)
        self.trials[trial.id] = trial
        self._tell(p.TrialCreated(trial, spec := attempt.spec))
        self._join(attempt, trial)
        attempt.last_spec = spec

    def _on_assigned(self, attempt: Attempt, assigned: m.Assigned) -> None:
        attempt.assignment = assigned.assignment
        if attempt.trial:
            attempt.trial.record = assigned.record
        if attempt.phase is AttemptPhase.ASSIGNING and not attempt.forced:
            attempt.move(AttemptPhase.RUNNING)
            while attempt.ready:
                self._do(m.Respond(attempt.ready.pop(), assigned.assignment))

    def _on_task_done(self, done: m.TaskDone) -> None:
        self._tasks -= 1
        match done.task:
            case m.Survey(token=token) | m.AssignTrial(launched=m.Launched(token=token)):
                attempt = self.attempts[token]
                attempt.tasks -= 1
                attempt.is_creating = False
                if attempt.phase is AttemptPhase.ASSIGNING:  # It has no trial to run yet.
                    attempt.spec = attempt.spec or attempt.last_spec
                    self._assign(attempt)
            case m.ServeRequest(request=request) | m.StoreResult(request=request):
                attempt = self.attempts[request.token]
                attempt.tasks -= 1
                self._do(
                    m.Respond(request, DISMISSAL if attempt.is_over else done.reply or DISMISSAL)
                )

    def _rule_out(self, trial: ScheduledTrial, verdict: Verdict) -> None:
        if (attempt := trial.attempt) and attempt.token in self.sweep.paused:
            self._rule_out_paused(trial, attempt, verdict)
            return
        if attempt and attempt.assignment:
            attempt.forced = attempt.forced if isinstance(attempt.forced, Verdict) else verdict
            self._dismiss(attempt)
            # A skipped trial learns of it at the `suggest` that it is waiting in.
            if verdict.outcome is not Outcome.SKIPPED:
                self._stop(attempt)
            return
        if attempt:
            attempt.trial = trial.attempt = None
            # Only the process of a new trial, with no seed of its own, can serve another trial.
            is_free = attempt.last_spec and attempt.last_spec.seed is None
            if not is_free or verdict.outcome is Outcome.CANCELLED:
                self._dismiss(attempt)
        self.sweep.ledgers[trial.id.study].ended(trial.id.number, verdict.outcome)
        self._finish(trial, with_verdict(trial.record, verdict))

    # The requests of attempts.

    def _on_request(self, request: m.IncomingRequest) -> None:
        attempt, message = self.attempts.get(request.token), request.message
        if not attempt or attempt.is_over or self.shutdown.storage_is_lost:
            self._do(m.Respond(request, DISMISSAL))
            return
        if attempt.phase is AttemptPhase.FROZEN:
            attempt.held.append(request)
            return
        if attempt.phase is AttemptPhase.RELEASED and isinstance(message, wire.Measure):
            self._do(m.Respond(request, RECEIPT))
            if isinstance(message, wire.Report):  # It trains on, though it has no slot.
                self._stop(attempt)
            return
        if isinstance(message, wire.Result):
            self._on_result(attempt, request, message)
        elif attempt.phase in (AttemptPhase.RUNNING, AttemptPhase.RELEASED):
            self._serve(attempt, request)
        elif isinstance(message, wire.Ready):
            self._on_ready(attempt, request)
        else:
            self._do(m.Respond(request, DISMISSAL))
            return
        self._tell(p.Asked(attempt, message))

    def _on_ready(self, attempt: Attempt, request: m.IncomingRequest) -> None:
        attempt.ready.append(request)
        if attempt.phase is AttemptPhase.LOADING:
            if self._false_starts.broken_since is not None:
                self._do(Notice("the objective loads again", warning=False))
            self._false_starts.note_load()
            attempt.move(AttemptPhase.ASSIGNING)
            self._do_for(attempt, m.Survey(attempt.study, attempt.token))

    def _serve(self, attempt: Attempt, request: m.IncomingRequest) -> None:
        trial, assignment = attempt.trial, attempt.assignment
        assert trial and assignment
        match message := request.message:
            case wire.Report() | wire.Log():
                self._do(m.Respond(request, RECEIPT))
                self._do(m.SaveMeasurement(attempt.token, attempt.study, assignment, message))
                attempt.peak_memory = max(attempt.peak_memory, message.host_memory or 0)
                if isinstance(message, wire.Report):
                    ledger, seconds = self.sweep.ledgers[attempt.study], self._age_of(attempt)
                    ledger.reported(trial.id.number, message.step, message.value, seconds)
            case wire.ShouldPrune(rank=rank) if rank:
                attempt.ranks.follow(rank, request)
                self._answer_other_ranks(attempt)
            case wire.ShouldPrune():
                judgement = self._judge(attempt, trial.record)
                if judgement is p.Judgement.ASK_PRUNER:
                    self._do(m.AskPruner(request, trial.id))
                elif judgement is p.Judgement.PAUSE and not attempt.forced:
                    self._freeze(attempt, trial, request)
                else:
                    stops = judgement is p.Judgement.PRUNE
                    self._answer_pruning(request, wire.Answer(value=stops))
            case wire.Ready():
                self._do(m.Respond(request, assignment))
            case wire.Warn(text=text, key=key):
                self._orders.append(Notice(f"{trial.id}: {text}", key=key))
                self._do(m.Respond(request, RECEIPT))
            case wire.RaiseDoubt(text=text):
                self._abort(Doubt(f"{trial.id}: {text}", [trial.id]))
                self._do(m.Respond(request, DISMISSAL))
            case wire.StartOver(why=why):
                self._orders.append(Notice(f"{trial.id} starts over: {why}", warning=False))
                attempt.forced = attempt.forced or Cut.STARTS_OVER
                self._do(m.Respond(request, DISMISSAL))
                self._stop(attempt, kill=True)
            case wire.Remark():
                attempt.checkpointed |= isinstance(message, wire.Checkpointed)
                self._do(m.Respond(request, RECEIPT))
            case _:
                if isinstance(message, wire.SetConstraint) and message.value > 0:
                    trial.is_feasible = False
                self._do_for(
                    attempt, m.ServeRequest(*trial.id, trial.record, request, attempt.room)
                )

    def _judge(self, attempt: Attempt, record: Record) -> p.Judgement:
        if attempt.phase is AttemptPhase.RELEASED:
            return p.Judgement.PRUNE
        if not record.may_prune or attempt.progress.is_catching_up:
            return p.Judgement.GO_ON
        return self._first_answer(lambda each: each.judge(attempt, self.sweep)) or p.Judgement.GO_ON

    def _answer_pruning(self, request: m.IncomingRequest, reply: wire.Reply) -> None:
        self._do(m.Respond(request, reply))
        attempt, message = self.attempts.get(request.token), request.message
        leads = isinstance(message, wire.ShouldPrune) and message.rank is not None
        if attempt and leads and isinstance(reply, wire.Answer):
            attempt.ranks.lead(reply.value)
            self._answer_other_ranks(attempt)

    def _answer_other_ranks(self, attempt: Attempt) -> None:
        for request, answer in attempt.ranks.take_answered():
            self._do(m.Respond(request, wire.Answer(value=answer)))

    def _on_result(self, attempt: Attempt, request: m.IncomingRequest, result: wire.Result) -> None:
        if result.values is not None and len(result.values) != self.rules.objectives:
            refusal = wire.Refusal(error="ValueError", message="a result has a value for each goal")
            self._do(m.Respond(request, refusal))
            return
        if all(result.rank != other.rank for other in attempt.results):
            attempt.results.append(result)
        if result is attempt.result:
            attempt.ranks.conclude(result.pruned)
            self._answer_other_ranks(attempt)
        is_clean = not any(each.failure or each.signals for each in attempt.results)
        is_running = attempt.phase is AttemptPhase.RUNNING
        if result is attempt.result and is_clean and is_running and (trial := attempt.trial):
            ending = self._ending_of(attempt, Ended(token=attempt.token))
            # What a thawed attempt gives before the final step, the policies must review first.
            ledger = self.sweep.ledgers[attempt.study]
            is_sure = not attempt.progress.is_thawed or ledger.is_at_end(
                trial.id.number, self.rules.max_step
            )
            if isinstance(ending, Verdict) and is_sure and not ending.outcome.is_fault:
                # The process exits on the receipt, so that is sent only once the result is stored.
                record = self._summed_up(attempt, with_verdict(trial.record, ending))
                self._do_for(attempt, m.StoreResult(*trial.id, record, request, result.carried))
                return
        self._do(m.Respond(request, RECEIPT))

    def _dismiss(self, attempt: Attempt) -> None:
        if not attempt.is_over:
            attempt.move(AttemptPhase.DISMISSED)
        followers = (request for _, request in attempt.ranks.waiting)
        for request in (*attempt.ready, *attempt.held, *followers):
            self._do(m.Respond(request, DISMISSAL))
        attempt.ready, attempt.held, attempt.ranks.waiting = [], [], []

    # Pauses.

    def _freeze(self, attempt: Attempt, trial: ScheduledTrial, request: m.IncomingRequest) -> None:
        attempt.move(AttemptPhase.FROZEN)
        attempt.held = [request]
        self.sweep.paused[attempt.token] = self.sweep.attempts.pop(attempt.token)
        self._do(Freeze(token=attempt.token))
        ledger, number = self.sweep.ledgers[attempt.study], trial.id.number
        ledger.ended(number, Outcome.PAUSED, self._age_of(attempt), is_feasible=trial.is_feasible)
        ledger.trainings[number].is_frozen = True
        record = trial.record.but(outcome=Outcome.PAUSED)
        self._store(trial, self._summed_up(attempt, record), "paused")
        self._tell(p.TrialChanged(trial))

    def _on_frozen(self, attempt: Attempt, answer: NowFrozen | NotFrozen) -> None:
        if isinstance(answer, NotFrozen):
            told = f"a paused trial cannot be frozen, because {answer.why}; it goes on from its"
            self._orders.append(Notice(f"{told} `trial.checkpoint()`, or starts over", False))
            self._release(attempt)
        elif attempt.phase is AttemptPhase.FROZEN and (trial := attempt.trial):
            attempt.has_left_slot = True
            self._store_pause(trial, "frozen", frozen_memory=answer.memory)

    def _thaw(self, attempt: Attempt) -> None:
        trial, before, now = attempt.trial, attempt.progress, self.sweep.now
        assert trial
        self.sweep.attempts[attempt.token] = self.sweep.paused.pop(attempt.token)
        attempt.earlier_seconds += now - attempt.started
        attempt.started, attempt.has_left_slot = now, False
        attempt.progress = self.sweep.ledgers[attempt.study].began(trial.id.number, is_thawed=True)
        attempt.progress.last_value = before.last_value
        attempt.progress.non_finite_in_a_row = before.non_finite_in_a_row
        self._store_pause(trial, "thawed", outcome=Outcome.RUNNING, frozen_memory=None)
        self._tell(p.AttemptStarted(attempt))
        self._wake(attempt, AttemptPhase.RUNNING)

    def _release(self, attempt: Attempt) -> None:
        if attempt.phase is not AttemptPhase.FROZEN or not (trial := attempt.trial):
            return
        attempt.released = self.sweep.now
        self.sweep.ledgers[attempt.study].trainings[trial.id.number].is_frozen = False
        others = (a for a in self.attempts.values() if a.phase is not AttemptPhase.FROZEN)
        has_no_use = attempt.forced and attempt.launched.allocation.gpus
        if attempt.has_left_slot and (has_no_use or any(map(attempt.uses_gpu_of, others))):
            self._dismiss(attempt)  # To run at all, it would need its GPU back.
            self._stop(attempt, kill=True)
        else:
            self._wake(attempt, AttemptPhase.RELEASED)

    def _wake(self, attempt: Attempt, phase: AttemptPhase) -> None:
        attempt.move(phase)
        (asked, *later), attempt.held = attempt.held, []
        self._do(Thaw(token=attempt.token, takes_slot=phase is AttemptPhase.RUNNING))
        self._answer_pruning(asked, wire.Answer(value=phase is AttemptPhase.RELEASED))
        for request in later:
            self._on_request(request)

    def _release_what_is_due(self) -> None:
        """Release the frozen attempts once nothing else is left to do, and end slow ones."""
        paused = self.sweep.paused.values()
        patience = self.rules.limits.grace if self.shutdown.signal else _TIME_TO_SAVE
        for attempt in paused:
            if attempt.released is not None and self.sweep.now > attempt.released + patience:
                self._stop(attempt, kill=True)
        if not paused or self.sweep.attempts or self._tasks or _first_work(self._wanted()):
            return
        for attempt in paused:
            leaving = [each for each in paused if each.phase is not AttemptPhase.FROZEN]
            if len(leaving) < _RELEASED_AT_ONCE and not any(map(attempt.uses_gpu_of, leaving)):
                self._release(attempt)

    def _rule_out_paused(self, trial: ScheduledTrial, attempt: Attempt, verdict: Verdict) -> None:
        """The trial is finished only when its processes are gone, and write no more files."""
        if isinstance(attempt.forced, Verdict):
            return
        attempt.forced = verdict
        self.sweep.ledgers[attempt.study].ended(trial.id.number, verdict.outcome)
        if verdict.outcome is Outcome.PRUNED:
            self._release(attempt)
        else:
            self._dismiss(attempt)
            self._stop(attempt, kill=bool(attempt.launched.allocation.gpus))

    def _conclude_paused(self, attempt: Attempt, trial: ScheduledTrial, record: Record) -> None:
        """However its attempt has ended, the trial has not got to its end."""
        trial.attempt, trial.record = None, record.but(frozen_memory=None)
        self.sweep.ledgers[attempt.study].trainings[trial.id.number].is_frozen = False
        if isinstance(attempt.forced, Verdict):
            self._finish(trial, with_verdict(trial.record, attempt.forced))
            return
        self._store_pause(trial, "gone")
        if (result := attempt.result) and result.failure and not result.signals:
            error = result.failure.chain[0]
            told = f"{trial.id} failed as it stopped for a pause: {error.types[0]}: {error.message}"
            self._orders.append(Notice(told, key="failed in a pause"))

    def _store_pause(
        self, trial: ScheduledTrial, change: Literal["frozen", "thawed", "gone"], **fields: object
    ) -> None:
        trial.record = trial.record.but(**fields)
        if not self.shutdown.storage_is_lost:
            self._do(m.StorePause(*trial.id, trial.record, change))

    # The end of an attempt.

    def _on_exit(self, attempt: Attempt, exited: m.Exited) -> None:
        if attempt.phase is AttemptPhase.DISMISSED and not attempt.forced:
            attempt.forced = Cut.INTERRUPTED
        attempt.move(AttemptPhase.EXITED)
        self._dismiss(attempt)
        attempt.exited, attempt.exit_time = exited, self.sweep.now

    def _can_conclude(self, attempt: Attempt) -> bool:
        if not attempt.exited or attempt.tasks:
            return False
        how = attempt.exited.how
        signalled = isinstance(how, Ended) and attempt.got_stop_signal(how)
        may_be_early = signalled and not (attempt.forced or self.shutdown.is_halting)
        return not may_be_early or self.sweep.now >= attempt.exit_time + _SIGNAL_DELAY

    def _ending_of(self, attempt: Attempt, how: Ended | Lost) -> Verdict | Cut:
        if attempt.forced:
            return attempt.forced
        if isinstance(how, Lost):
            if how.routine and (not attempt.result or attempt.result.signals):
                return Cut.OUTLASTED if how.outlasted else Cut.PREEMPTED
            if not attempt.result:
                return Cut.LOST
            how = Ended(token=how.token)  # A result that was delivered stands.
        if how.stop == "stale":
            return Cut.STALE
        if self.shutdown.signal and attempt.got_stop_signal(how):
            return Cut.INTERRUPTED
        return diagnose(
            Evidence(
                results=tuple(attempt.results),
                ended=how.model_copy(update={"stop": None}) if how.stop == "order" else how,
                limits=attempt.limits,
                command=self.rules.command,
                ranks=self.rules.ranks,
                last_report=attempt.progress.last_value,
            )
        )

    def _conclude(self, attempt: Attempt) -> None:
        assert attempt.exited
        self._do(m.CloseAttempt(attempt.token))
        how, trial, record = attempt.exited.how, attempt.trial, None
        ending = self._ending_of(attempt, how)
        self.sweep.attempts.pop(attempt.token, None)
        was_paused = self.sweep.paused.pop(attempt.token, None)
        if isinstance(ending, Verdict) and ending.was_out_of_disk(attempt.exited.free_disk):
            self._abort(StorageError(f"the disk that holds {self.rules.folder} is full"))
        if self.shutdown.storage_is_lost:
            return
        if trial and attempt.assignment:
            host = max((how.peak_memory or 0) if isinstance(how, Ended) else 0, attempt.peak_memory)
            peaks = {"peak_host_memory": host or None, "peak_gpu_memory": attempt.gpu_peak(how)}
            record = trial.record.but(**peaks)
            if attempt.checkpointed:
                trial.note_checkpoint(attempt.progress)
            if was_paused:
                self._conclude_paused(attempt, trial, record)
                return
        end = p.AttemptEnd(attempt, ending, how, record)
        step = self._first_answer(lambda policy: policy.review(end, self.sweep))
        if trial and record:
            if isinstance(ending, Verdict) and (attempt.forced or not step):
                step = with_verdict(record, ending)
            trial.restarts += isinstance(ending, Cut)
            self._settle(attempt, trial, step or p.Rerun(record, Cut.INTERRUPTED.value))
            return
        if trial:
            self.sweep.ledgers[attempt.study].ended(trial.id.number, Outcome.INTERRUPTED)
            self._store(trial, trial.record.but(outcome=Outcome.INTERRUPTED))
            self._requeue(trial)
        if not (self.shutdown.is_draining or step):
            why = how.why if isinstance(how, Lost) else ""
            match self._false_starts.count(ending, why, len(self.sweep.attempts), self.sweep.now):
                case ConfigError() as error:  # The running trials still finish.
                    self.shutdown.error = error
                case Notice() as notice:
                    self._do(notice)

    def _settle(self, attempt: Attempt, trial: ScheduledTrial, step: p.Rerun | Record) -> None:
        """Finish the trial, or put it back into the queue."""
        record, why, is_free = step, None, False
        if isinstance(step, p.Rerun):
            outcome = Outcome.INTERRUPTED if self.shutdown.is_halting else Outcome.RUNNING
            record = (step.record or trial.record).but(outcome=outcome)
            why, is_free = step.why, step.is_free
        assert isinstance(record, Record)
        record = self._summed_up(attempt, record, is_free=is_free)
        ledger, seconds = self.sweep.ledgers[attempt.study], self._age_of(attempt)
        ledger.ended(
            trial.id.number, record.outcome, seconds, is_feasible=trial.is_feasible, is_free=is_free
        )
        if record.outcome.has_ended:
            self._finish(trial, record, None if attempt.forced else attempt.result)
            return
        self._store(trial, record, why)
        self._tell(p.TrialChanged(trial))
        self._requeue(trial)

    def _summed_up(self, attempt: Attempt, record: Record, *, is_free: bool = False) -> Record:
        """The record with the attempt in its history."""
        summary = attempt.progress.summary(record.outcome, self._age_of(attempt), is_free=is_free)
        return record.but(history=(*record.history, summary))

    def _age_of(self, attempt: Attempt) -> float:
        return self.sweep.now - attempt.started

    def _requeue(self, trial: ScheduledTrial) -> None:
        """Put the trial at the head of the queue, behind those that wait to run again."""
        trial.attempt = None
        reruns = sum(each.record.outcome is Outcome.RUNNING for each in self._queue)
        self._queue.insert(reruns, trial)

    def _store(self, trial: ScheduledTrial, record: Record, why: str | None = None) -> None:
        trial.record = record
        self._do(m.StoreRecord(*trial.id, record, why))

    def _finish(
        self, trial: ScheduledTrial, record: Record, result: wire.Result | None = None
    ) -> None:
        self._queue = [each for each in self._queue if each is not trial]
        del self.trials[trial.id]
        trial.record = record
        self._do(m.FinishTrial(*trial.id, record, result.carried if result else {}))
        self._tell(p.TrialChanged(trial))

    # The end of the run.

    def _on_signal(self, number: int) -> None:
        """The first stop signal interrupts the trials, and a second Ctrl-C kills them."""
        if self.shutdown.signal:
            self._halt(kill=number == signal.SIGINT)
            return
        self.shutdown.signal = number
        again = " (Ctrl-C again kills them at once)" * (number == signal.SIGINT)
        self._do(Notice(f"{signals.name_of(number)}: stopping the trials{again}", warning=False))
        self._halt()

    def _abort(self, error: BaseException) -> None:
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
        self._halt(kill=isinstance(error, FolderLost))

    def _discard_doubtful(self, doubt: Doubt) -> None:
        """What the running trials have reported so far may be wrong in the same way."""
        verdict = Verdict(Outcome.DOUBTED, reason=doubt.headline)
        for trial in self.trials.values():
            attempt = trial.attempt
            is_exposed = attempt and not (doubt.spares_running or attempt.result)
            if not (is_exposed or trial.id in doubt.trials):
                continue
            if attempt and attempt.assignment and attempt.token in self.sweep.attempts:
                attempt.forced = verdict
            elif trial.id in doubt.trials or (attempt and attempt.token in self.sweep.paused):
                self._orders.append(m.RuledOut(trial.id, verdict))

    def _halt(self, *, kill: bool = False) -> None:
        self.shutdown.is_halting = True
        for trial in () if self.shutdown.storage_is_lost else self._queue:
            if trial.record.outcome is Outcome.RUNNING:
                self._store(trial, trial.record.but(outcome=Outcome.INTERRUPTED))
        for attempt in self.sweep.paused.values() if kill else ():
            self._dismiss(attempt)
            self._stop(attempt, kill=True)
        for attempt in self.sweep.attempts.values():
            if attempt.phase is AttemptPhase.EXITED:
                continue
            # Trainers catch a stop signal and return, so what comes after it does not count.
            if not (attempt.result or any(result.failure for result in attempt.results)):
                attempt.forced = attempt.forced or Cut.INTERRUPTED
            if kill or len(attempt.results) < self.rules.ranks:
                self._stop(attempt, kill=kill)

    def _stop(self, attempt: Attempt, *, kill: bool = False) -> None:
        if attempt.phase is not AttemptPhase.EXITED:
            self._do(Stop(token=attempt.token, kill=kill))

    def _do_for(self, attempt: Attempt, task: m.Task) -> None:
        attempt.tasks += 1
        self._do(task)

    def _do(self, action: m.Action) -> None:
        self._tasks += isinstance(action, m.Task)
        self._actions.append(action)


def _first_work(wanted: Iterable[Work | Upcoming]) -> Work | None:
    return next((work for work in wanted if not isinstance(work, Upcoming)), None)
