"""The scheduler: it takes one event at a time, and returns the actions that follow from it.

It owns the state of every trial and attempt, and asks its policies what to run and how to go on.
It touches no socket, file, clock, process or storage, so tests and benchmarks can drive it at full
speed. The coordinator carries its actions out.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

from sweeper.scheduler import messages as m
from sweeper.scheduler import policy as p
from sweeper.scheduler.endings import Endings
from sweeper.scheduler.pauses import Pauses
from sweeper.scheduler.requests import Requests
from sweeper.scheduler.run_state import DISMISSAL, RunState, SchedulerSettings
from sweeper.scheduler.specs import Continue, TrialId, TrialSpec, Upcoming, Work
from sweeper.scheduler.states import Attempt, AttemptPhase, ScheduledTrial
from sweeper.study.record import Outcome
from sweeper.views.events import Notice
from sweeper_workers.protocol.orders import NotFrozen, NowFrozen


class Scheduler:
    """Hands each event to the part that deals with it, and chooses the work for free slots."""

    def __init__(self, settings: SchedulerSettings, policies: Sequence[p.Policy] = ()) -> None:
        self.policies = list(policies)
        self._run = run = RunState(settings, self.policies)
        self.sweep, self.shutdown = run.sweep, run.shutdown
        self.trials, self.attempts = run.sweep.trials, run.attempts
        self.is_done = False
        self._pauses = Pauses(run)
        self._endings = Endings(run, self._pauses)
        self._requests = Requests(run, self._pauses, self._endings)
        self._owners: dict[str, str] = {}
        self._shown: set[str] = set()

    @property
    def settings(self) -> SchedulerSettings:
        return self._run.settings

    def handle(self, event: m.Event, now: float, wall_time: float = 0.0) -> list[m.Action]:
        self.sweep.now, self.sweep.wall_time, self._run.actions = now, wall_time, []
        self._run.tell(event)
        match event:
            case m.IncomingRequest():
                self._requests.take(event)
            case m.PrunerAnswered(request, reply):
                self._run.answer_pruning(request, reply)
            case m.SlotFree() if self.demand():
                self._fill(event)
            case m.Launched(token):
                self.attempts[token].launched = event
            case m.Exited(how) if (attempt := self.attempts.get(how.token)) and not attempt.exited:
                self._endings.on_exit(attempt, event)
            case NowFrozen() | NotFrozen() if attempt := self.sweep.paused.get(event.token):
                self._pauses.on_frozen(attempt, event)
            case m.Opened():
                self._on_opened(event)
            case m.Created(token):
                self._on_created(self.attempts[token], event)
            case m.Assigned(token):
                self._on_assigned(self.attempts[token], event)
            case m.RungChosen(id, rung) if id in self.trials:
                self._run.store(self.trials[id], self.trials[id].record.but(rung=rung))
            case m.Steered(settings):
                self._run.settings = replace(self._run.settings, limits=settings.limits)
                self._run.do(m.FollowSteering(settings))
            case m.TaskDone():
                self._on_task_done(event)
            case m.Signalled(number):
                self._run.on_signal(number)
            case m.RuledOut() | m.Failed():
                self._run.orders.append(event)
            case m.Tick(stop_requested=True) if not self.shutdown.is_draining:
                self.shutdown.stop_requested = True
                told = "asked to stop: running trials finish, and no more start"
                self._run.do(Notice(told, warning=False))
        self._follow_orders()
        for attempt in list(filter(self._endings.can_conclude, self.attempts.values())):
            self._endings.conclude(self.attempts.pop(attempt.token))
            self._follow_orders()
        if isinstance(event, m.Tick):
            may_end = self.sweep.paused and not (self.sweep.attempts or self._run.tasks)
            self._pauses.release_what_is_due(
                has_nothing_to_do=bool(may_end and not _first_work(self._wanted()))
            )
            self._end_if_idle()
        return self._run.actions

    def _follow_orders(self) -> None:
        while self._run.orders:
            match order := self._run.orders.pop(0):
                case Notice(text, key=key):
                    if (key or text) not in self._shown:
                        self._shown.add(key or text)
                        self._run.do(order)
                case m.RuledOut(id, verdict) if id in self.trials:
                    self._endings.rule_out(self.trials[id], verdict)
                case m.IncomingRequest():  # It was held while its attempt was frozen.
                    self._requests.take(order)
                case p.Release(attempt):
                    self._pauses.release(attempt)
                case m.Failed(error):
                    self._run.abort(error)
                case p.GiveUp(why, halts) if self.has_work_left and not self.shutdown.is_halting:
                    self.shutdown.gave_up = why
                    if halts:
                        self._run.halt()
                case m.Task() if not self.shutdown.storage_is_lost:
                    self._run.do(order)

    def _end_if_idle(self) -> None:
        """Each policy in turn may find something more to do."""
        for policy in self.policies:
            if self.is_idle and not self.shutdown.is_draining:
                self._run.orders += policy.hear(p.Idle(), self.sweep)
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
        return undecided or self.sweep.now < self._run.false_starts.not_before

    @property
    def is_idle(self) -> bool:
        return not (self.attempts or self._run.tasks or _first_work(self._wanted()))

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
        for trial in () if self.shutdown.is_halting else self._run.queue:
            # A trial that was running is seen to its end, whatever else has stopped.
            is_under_way, work = trial.record.outcome is Outcome.RUNNING, Continue(trial.id)
            if is_under_way or (not self.shutdown.is_draining and self._admits(work, [])):
                yield work

    def _proposed(
        self, reserved: list[TrialSpec], only: str | None = None
    ) -> Iterator[Work | Upcoming]:
        """The policies' proposals, less the specs that attempts have `reserved`.

        Of the queues that have a name, the one that `only` names leaves the others out.
        """
        ahead, reserved = list(reserved), list(reserved)
        for queue in (queue for policy in self.policies for queue in policy.queues(self.sweep)):
            for work in queue:
                if only and isinstance(work, TrialSpec) and work.queue not in (None, only):
                    break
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
        for work in itertools.islice(wanted, len(self._run.queue) + len(paused) + 1):
            trial = self.trials[work.trial] if isinstance(work, Continue) else None
            offers = [p.Offer(vacancy) for vacancy in vacancies]
            if frozen := self._paused_attempt(work):
                own = frozen.allocation
                fits = frozen.phase is AttemptPhase.FROZEN and frozen.token in free.thawable
                same = (o for o in offers if frozen.is_beside(o.allocation))
                offers = [each for each in same if fits and each.allocation.gpus == own.gpus]
                stranded += [frozen] * frozen.has_left_slot
            for policy in self.policies:
                offers = policy.place(trial, offers, self.sweep)
            if offers:
                if frozen:
                    self._pauses.thaw(frozen)
                else:
                    self._start(free, work, offers[0])
                return
            if frozen and not (frozen.phase is AttemptPhase.FROZEN and frozen.has_left_slot):
                return  # It can go on in a moment, and must not lose its turn.
        is_settled = all(each.has_left_slot and each.released is None for each in paused)
        if stranded and is_settled and not self.sweep.attempts:
            self._pauses.release(stranded[0])  # No slot that it could use will come free.

    def _paused_attempt(self, work: Work | Upcoming) -> Attempt | None:
        return self.trials[work.trial].attempt if isinstance(work, Continue) else None

    def _start(self, free: m.SlotFree, work: Work, offer: p.Offer) -> None:
        launched = m.Launched(free.token, allocation=offer.allocation)
        now, limits, trial = self.sweep.now, self.settings.limits, None
        if isinstance(work, Continue):
            trial = self.trials[work.trial]
            attempt = Attempt(launched, trial.record.seed, now, limits, trial.id.study)
            self._join(attempt, trial)
        else:
            seed = free.seed if work.seed is None else work.seed
            attempt = Attempt(launched, seed, now, limits, work.study, work)
        self.attempts[free.token] = self.sweep.attempts[free.token] = attempt
        self._run.tell(p.AttemptStarted(attempt))
        id, share = trial.id if trial else None, offer.share if offer.share < 1 else None
        self._run.do(m.StartAttempt(free.token, attempt.seed, id, limits, offer.allocation, share))

    def _join(self, attempt: Attempt, trial: ScheduledTrial) -> None:
        self._run.queue = [each for each in self._run.queue if each is not trial]
        attempt.trial, attempt.spec, trial.attempt = trial, None, attempt
        ledger = self.sweep.ledgers[trial.id.study]
        attempt.progress = ledger.began(trial.id.number, may_pause=trial.record.may_pause)

    def _choose_spec(self, attempt: Attempt) -> TrialSpec | None:
        """The attempt has loaded the objective, so it gets the spec that is most urgent by now."""
        own = attempt.spec
        if self.shutdown.is_draining or not own:
            return None
        others = [each for each in self.attempts.values() if each is not attempt and each.spec]
        settled = [each.spec for each in others if each.is_creating and each.spec]
        for spec in self._proposed(settled, own.queue):
            if isinstance(spec, TrialSpec) and spec.seed == own.seed and spec.study == own.study:
                waiting = (each for each in others if each.spec == spec and not each.is_creating)
                for other in itertools.islice(waiting, 1):
                    other.spec = own
                return spec
        return None if own.seed is None else own

    def _assign(self, attempt: Attempt) -> None:
        trial, launched = attempt.trial, attempt.launched
        spec = attempt.spec = self._choose_spec(attempt)
        if attempt.forced or self.shutdown.is_halting or not (trial or spec):
            self._run.dismiss(attempt)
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
        final = self.sweep.ledgers[attempt.study].final_step(
            before.max_step, self.settings.max_step
        )
        task = m.AssignTrial(attempt.study, which, before, record, launched, attempt.room, final)
        self._run.do_for(attempt, task)

    def _on_opened(self, opened: m.Opened) -> None:
        self._owners[opened.study] = opened.owner
        for stored in opened.trials:
            if not stored.outcome.has_ended:
                trial = ScheduledTrial(TrialId(opened.study, stored.number), stored.record)
                self.trials[trial.id] = trial
                self._run.queue += [trial] * (stored.outcome is not Outcome.PAUSED)
        self.sweep.ledgers[opened.study] = opened.ledger

    def _on_created(self, attempt: Attempt, created: m.Created) -> None:
        assert attempt.spec
        trial = ScheduledTrial(TrialId(attempt.study, created.number), created.record)
        self.trials[trial.id] = trial
        self._run.tell(p.TrialCreated(trial, spec := attempt.spec))
        self._join(attempt, trial)
        attempt.last_spec = spec

    def _on_assigned(self, attempt: Attempt, assigned: m.Assigned) -> None:
        attempt.assignment = assigned.assignment
        if attempt.trial:
            attempt.trial.record = assigned.record
            ledger = self.sweep.ledgers[attempt.study]
            ledger.set_max_step(attempt.trial.id.number, assigned.record.max_step)
        if attempt.phase is AttemptPhase.ASSIGNING and not attempt.forced:
            attempt.move(AttemptPhase.RUNNING)
            while attempt.ready:
                self._run.respond(attempt.ready.pop(), assigned.assignment)

    def _on_task_done(self, done: m.TaskDone) -> None:
        self._run.tasks -= 1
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
                reply = None if attempt.is_over else done.reply
                self._run.respond(request, reply or DISMISSAL)


def _first_work(wanted: Iterable[Work | Upcoming]) -> Work | None:
    return next((work for work in wanted if not isinstance(work, Upcoming)), None)
