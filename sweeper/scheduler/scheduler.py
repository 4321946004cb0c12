"""The scheduler: it takes one event at a time, and returns the actions that follow from it.

It touches no socket, file, clock, process or storage, so tests and benchmarks can drive it at full
speed. The coordinator carries its actions out.
"""

from __future__ import annotations

import math
import signal
from collections import deque
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace

from sweeper.diagnosis import Evidence, Verdict, diagnose
from sweeper.errors import ConfigError, Doubt, FolderLost, StorageError
from sweeper.launchers.base import GpuAllocation, Lost
from sweeper.resources.oom_history import MemoryLimits
from sweeper.scheduler import messages as m
from sweeper.scheduler.budget import Budget
from sweeper.scheduler.policies import retries
from sweeper.scheduler.policies.budgeted import Continue, Draw
from sweeper.scheduler.policies.gpu_health import GpuHealth
from sweeper.scheduler.policies.gpu_sharing import GpuSharing
from sweeper.scheduler.policies.retries import Cut
from sweeper.scheduler.states import Attempt, AttemptPhase, ScheduledTrial, Shutdown, TrialPhase
from sweeper.study.record import Outcome, Record
from sweeper.views.events import Notice
from sweeper_workers.protocol import messages as wire
from sweeper_workers.protocol.job import Limits
from sweeper_workers.protocol.orders import Ended, Stop, Usage
from sweeper_workers.system import signals

DISMISSAL = wire.Refusal(error="Dismissed", message="the coordinator has no use for this attempt")
RECEIPT = wire.Answer()

_UNDRAWN = AttemptPhase.LOADING, AttemptPhase.ASSIGNING
_SPENDING_INTERVAL = 5.0
_SIGNAL_DELAY = 2.0
"""Slurm signals every process of a job, and a trial may get the signal this long before we do."""


@dataclass(frozen=True)
class SchedulerSettings:
    """The settings that the scheduler's decisions depend on."""

    limits: Limits = field(default_factory=Limits)
    command: bool = False
    ranks: int = 1
    objectives: int = 1
    retries: int = 0
    prunes: bool = True
    began: float = 0.0
    """When this run began, on the clock that comes with the events."""
    deadline: float = math.inf
    """When `timeout` passes, on the same clock."""
    folder: str = "the study"


class Scheduler:
    """Holds the queue of work, the state of each trial and attempt, and the budget."""

    def __init__(
        self, rules: SchedulerSettings, budget: Budget, unfinished: Mapping[int, Record]
    ) -> None:
        """`unfinished` are the trials that earlier runs left."""
        self.rules = rules
        self.budget = budget
        self.shutdown = Shutdown()
        self.gpu_health = GpuHealth()
        self.gpu_sharing: GpuSharing | None = None
        """Set before the first event, for `gpus_per_trial: auto`."""
        self.trials = {n: ScheduledTrial(n, record) for n, record in unfinished.items()}
        self.attempts: dict[str, Attempt] = {}
        for trial in self.trials.values():
            if budget.search and trial.record.outcome is Outcome.PAUSED:
                trial.phase = TrialPhase.PAUSED
        self._queue = deque(t for t in self.trials.values() if t.phase is TrialPhase.QUEUED)
        self._exited: dict[str, tuple[m.Exited, float]] = {}
        """For each attempt in the phase EXITED, how and when it exited."""
        self._false_starts = retries.FalseStarts()
        self._tasks = 0
        self._has_assigned = False
        self._warned: set[str] = set()
        self._now = self._next_spending = 0.0
        self._last_tick: float | None = None
        self._actions: list[m.Action] = []

    def handle(self, event: m.Event, now: float) -> list[m.Action]:
        self._now, self._actions = now, []
        match event:
            case m.IncomingRequest():
                self._on_request(event)
            case m.PrunerAnswered(request, reply):
                self._answer_pruning(request, reply)
            case m.SlotFree() if self.demand:
                self._fill(event)
            case Usage() if self.gpu_sharing and event.token in self.attempts:
                self.gpu_sharing.measured(event.token, event.peak_gpu_memory)
            case m.Launched(token):
                self.attempts[token].launched = event
            case m.Exited(how) if how.token in self.attempts and how.token not in self._exited:
                self._on_exit(self.attempts[how.token], event)
            case m.TrialAdded():
                self._on_new_trial(event)
            case m.RecordChanged(number, record) if number in self.trials:
                self.trials[number].record = record
            case m.RuledOut(number, verdict) if number in self.trials:
                self._rule_out(self.trials[number], verdict)
            case m.Assigned(token):
                self._on_assigned(self.attempts[token], event)
            case m.Supply():
                self.budget.supply = event
            case m.Steered():
                self._on_steered(event)
            case m.TaskDone():
                self._on_task_done(event)
            case m.Signalled(number):
                self._on_signal(number)
            case m.Failed(error):
                self._abort(error)
            case m.Tick():
                self._on_tick(event)
        for token in [token for token in self._exited if self._can_conclude(token)]:
            self._conclude(self.attempts.pop(token), self._exited.pop(token)[0])
        for key, text in self.gpu_health.notices.items():
            self._warn_once(f"gpu:{key}", text)
        for key, text in self.gpu_sharing.notices.items() if self.gpu_sharing else ():
            self._warn_once(f"sharing:{key}", text, warning=False)
        if self.budget.search and self.is_done and not self.shutdown.is_draining:
            for trial in list(self.trials.values()):  # Only paused trials are left.
                self._prune_paused(trial)
        return self._actions

    # What runs next.

    @property
    def demand(self) -> float:
        """How many more attempts would be started now, if there were room for all."""
        # An attempt that has exited may be about to put its trial at the head of the queue.
        undecided = any(self.attempts[token].tasks for token in self._exited)
        return 0 if undecided or self._now < self._false_starts.not_before else self._startable()

    @property
    def is_done(self) -> bool:
        return not (self.attempts or self._tasks or self._startable())

    @property
    def has_work_left(self) -> bool:
        """Whether another run would find something to do."""
        return bool(self.trials or self.budget.next_work(0, 0))

    def _startable(self) -> float:
        if self.shutdown.is_halting:
            return 0
        if self.shutdown.is_draining:  # Only the trials that were running are seen to their end.
            return int(bool(self._queue) and self._queue[0].record.outcome is Outcome.RUNNING)
        if search := self.budget.search:  # It chooses one piece of work at a time.
            free = max(1, search.slots - len(self.attempts))
            return max(len(self._queue), free) if self._queue or self._next_work() else 0
        draws = self.budget.draws_left(len(self.trials)) - self._count_undrawn(*_UNDRAWN)
        return len(self._queue) + max(0, draws)

    def _next_work(self) -> Continue | Draw | None:
        return self.budget.next_work(len(self.trials), self._count_undrawn(*_UNDRAWN))

    def _count_undrawn(self, *phases: AttemptPhase) -> int:
        return sum(not each.trial and each.phase in phases for each in self.attempts.values())

    def _work_in_order(self) -> Iterator[ScheduledTrial | None]:
        """The trials that could start now, most urgent first. None stands for a new trial."""
        if self.shutdown.is_draining:
            yield from (trial for trial in self._queue if trial.record.outcome is Outcome.RUNNING)
            return
        yield from self._queue
        if work := self._next_work():
            yield self.trials[work.number] if isinstance(work, Continue) else None

    def _fill(self, free: m.SlotFree) -> None:
        """Start the first piece of work that one of the vacancies suits."""
        if GpuAllocation() in free.vacancies:
            self.gpu_sharing = None  # This machine has no GPU.
        health, sharing, vacant = self.gpu_health, self.gpu_sharing, set(free.vacancies)
        in_use = [attempt.launched.allocation for attempt in self.attempts.values()]
        health.survey([*free.vacancies, *in_use], expects_more=free.expects_more)
        for trial in self._work_in_order():
            number, peak = (trial.number, trial.record.peak_gpu_memory) if trial else (None, None)
            allowed = health.allowed(number, self._now)
            for place in (each for each in allowed if each in vacant):
                if share := sharing.share_for(number, peak, place) if sharing else 1:
                    health.started(number)
                    if sharing:
                        sharing.started(free.token, number, peak, place, self._now)
                    self._start(free.token, free.seed, trial, place, share)
                    return
            if sharing and allowed:
                kept = sharing.emptiest(allowed)
                vacant = {place for place in vacant if place.gpus != kept.gpus}

    def _start(
        self,
        token: str,
        seed: int,
        trial: ScheduledTrial | None,
        place: GpuAllocation,
        share: float,
    ) -> None:
        if trial:
            if trial.phase is TrialPhase.QUEUED:
                self._queue.remove(trial)
            self._run(trial)
            seed = trial.record.seed
        launched = m.Launched(token, allocation=place)
        self.attempts[token] = Attempt(launched, seed, self._now, trial, self.rules.limits)
        if search := self.budget.search:  # A cluster may turn out to have more slots.
            search.slots = max(search.slots, len(self.attempts))
        number, held_to = trial.number if trial else None, share if share < 1 else None
        self._do(m.StartAttempt(token, seed, number, self.rules.limits, place, held_to))

    def _run(self, trial: ScheduledTrial) -> None:
        trial.move(TrialPhase.RUNNING)
        if search := self.budget.search:
            search.began(trial.number, protected=trial.record.is_users_choice)

    def _assign(self, attempt: Attempt) -> None:
        """The attempt has loaded the objective. Only now is a new trial drawn for it."""
        trial = attempt.trial
        # The count includes this attempt, and those that will be served before it.
        drawing = self._count_undrawn(AttemptPhase.ASSIGNING)
        may_draw = self.budget.draws_left(len(self.trials)) >= drawing
        may_draw = may_draw and not self.shutdown.is_draining
        if attempt.forced or self.shutdown.is_halting or not (trial or may_draw):
            self._dismiss(attempt)
            return
        number, stuck = trial.number if trial else None, self.budget.sampler_is_stuck
        task = m.AssignTrial(attempt.launched, self._room(attempt), attempt.seed, number, stuck)
        self._do_for(attempt, task)

    def _on_new_trial(self, added: m.TrialAdded) -> None:
        trial = self.trials[added.number] = ScheduledTrial(added.number, added.record)
        self.budget.spent -= added.record.replaces is not None
        if added.token is None:
            self._queue.append(trial)
        else:
            self._run(trial)
            self.attempts[added.token].trial = trial

    def _on_assigned(self, attempt: Attempt, assigned: m.Assigned) -> None:
        self._has_assigned = True
        if self.gpu_sharing:
            self.gpu_sharing.assigned(attempt.token, self._now)
        attempt.assignment, attempt.reports.stored_step = assigned.assignment, assigned.stored_step
        if attempt.phase is AttemptPhase.ASSIGNING and not attempt.forced:
            attempt.move(AttemptPhase.RUNNING)
            while attempt.ready:
                self._do(m.Respond(attempt.ready.pop(), assigned.assignment))

    def _on_task_done(self, done: m.TaskDone) -> None:
        self._tasks -= 1
        match done.task:
            case m.AssignTrial(launched):
                attempt = self.attempts[launched.token]
                attempt.tasks -= 1
                if attempt.phase is AttemptPhase.ASSIGNING:  # It has got no trial to run.
                    self._assign(attempt)
            case m.ServeRequest(request=request) | m.StoreResult(request=request):
                attempt = self.attempts[request.token]
                attempt.tasks -= 1
                is_running = attempt.phase is AttemptPhase.RUNNING
                self._do(m.Respond(request, done.reply if done.reply and is_running else DISMISSAL))

    def _rule_out(self, trial: ScheduledTrial, verdict: Verdict) -> None:
        attempt = next((each for each in self.attempts.values() if each.trial is trial), None)
        if attempt and attempt.assignment:
            attempt.forced = attempt.forced if isinstance(attempt.forced, Verdict) else verdict
            self._dismiss(attempt)
            # A skipped trial learns of it at the `suggest` that it is waiting in.
            if verdict.outcome is not Outcome.SKIPPED:
                self._stop(attempt)
            return
        if attempt:
            attempt.trial = None
            is_its_own = trial.record.attempts or attempt.phase is AttemptPhase.LOADING
            if is_its_own or verdict.outcome is Outcome.CANCELLED:
                self._dismiss(attempt)  # Its process has that trial's seed and log.
        self.budget.note_end(trial.number, verdict.outcome)
        self._finish(trial, retries.with_verdict(trial.record, verdict))

    def _on_steered(self, steered: m.Steered) -> None:
        settings, budget = steered.settings, self.budget
        deadline = self.rules.began + (settings.timeout or math.inf)
        self.rules = replace(
            self.rules, limits=settings.limits, retries=settings.retries, deadline=deadline
        )
        self.shutdown.timed_out &= self._now >= deadline
        budget.n_trials, budget.max_failures = settings.n_trials, settings.max_failures
        if budget.search and settings.budget:
            budget.search.total = settings.budget.total
            budget.search.slots = steered.slots or budget.search.slots
        self._do(m.FollowSteering(steered))

    # The requests of attempts.

    def _on_request(self, request: m.IncomingRequest) -> None:
        attempt, message = self.attempts.get(request.token), request.message
        is_over = not attempt or attempt.phase in (AttemptPhase.DISMISSED, AttemptPhase.EXITED)
        if not attempt or is_over or self.shutdown.storage_is_lost:
            self._do(m.Respond(request, DISMISSAL))
        elif isinstance(message, wire.Result):
            self._on_result(attempt, request, message)
        elif attempt.phase is AttemptPhase.RUNNING:
            self._serve(attempt, request)
        elif isinstance(message, wire.Ready):
            attempt.ready.append(request)
            if attempt.phase is AttemptPhase.LOADING:
                if self._false_starts.broken_since is not None:
                    self._do(Notice("the objective loads again", warning=False))
                self._false_starts.note_load()
                self.gpu_health.loaded(attempt.launched.allocation)
                attempt.move(AttemptPhase.ASSIGNING)
                self._assign(attempt)
        else:
            self._do(m.Respond(request, DISMISSAL))

    def _serve(self, attempt: Attempt, request: m.IncomingRequest) -> None:
        assert attempt.trial
        assert attempt.assignment
        match message := request.message:
            case wire.Report() | wire.Log():
                self._do(m.Respond(request, RECEIPT))
                self._do(m.SaveMeasurement(attempt.token, attempt.assignment, message))
                attempt.peak_memory = max(attempt.peak_memory, message.host_memory or 0)
                if (sharing := self.gpu_sharing) and message.step is not None:
                    sharing.measured(attempt.token, message.peak_gpu_memory)
                    is_report = isinstance(message, wire.Report)
                    sharing.stepped(attempt.token, message.step, self._now, is_report=is_report)
                if isinstance(message, wire.Report):
                    seconds = self._now - attempt.started
                    attempt.reports.add(message.step, message.value, seconds)
                    if search := self.budget.search:
                        search.reported(attempt.trial.number, message.step, message.value, seconds)
            case wire.ShouldPrune(rank=rank) if rank:
                attempt.ranks.follow(rank, request)
                self._answer_other_ranks(attempt)
            case wire.ShouldPrune():
                if (answer := self._should_prune(attempt, attempt.trial)) is None:
                    self._do(m.AskPruner(request, attempt.trial.number))
                else:
                    self._answer_pruning(request, wire.Answer(value=answer))
            case wire.Ready():
                self._do(m.Respond(request, attempt.assignment))
            case wire.Checkpointed():
                attempt.checkpointed = True
                self._do(m.Respond(request, RECEIPT))
            case wire.Warn(text=text, key=key):
                self._warn_once(key, f"trial {attempt.trial.number}: {text}")
                self._do(m.Respond(request, RECEIPT))
            case wire.RaiseDoubt(text=text):
                number = attempt.trial.number
                self._abort(Doubt(f"trial {number}: {text}", [number]))
                self._do(m.Respond(request, DISMISSAL))
            case _:
                if isinstance(message, wire.SetConstraint) and message.value > 0:
                    attempt.trial.is_feasible = False
                task = m.ServeRequest(attempt.trial.number, request, self._room(attempt))
                self._do_for(attempt, task)

    def _should_prune(self, attempt: Attempt, trial: ScheduledTrial) -> bool | None:
        """Answer the attempt's `should_prune`. Returns None if the pruner must be asked."""
        search, reports = self.budget.search, attempt.reports
        if trial.record.is_defaults or reports.is_catching_up or not (search or self.rules.prunes):
            return False
        if reports.has_diverged:
            return True
        if not search:
            return None
        attempt.is_pausing = attempt.is_pausing or search.should_pause(trial.number)
        return attempt.is_pausing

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
        if result is attempt.result and is_clean and attempt.assignment and attempt.trial:
            ending = self._ending_of(attempt, Ended(token=attempt.token))
            if isinstance(ending, Verdict) and not ending.outcome.is_fault:
                # The process exits on the receipt, so that is sent only once the result is stored.
                record = self._summed_up(
                    attempt, retries.with_verdict(attempt.trial.record, ending)
                )
                task = m.StoreResult(attempt.trial.number, request, record, result.carried)
                self._do_for(attempt, task)
                return
        self._do(m.Respond(request, RECEIPT))

    def _dismiss(self, attempt: Attempt) -> None:
        if attempt.phase not in (AttemptPhase.DISMISSED, AttemptPhase.EXITED):
            attempt.move(AttemptPhase.DISMISSED)
        for request in (*attempt.ready, *(request for _, request in attempt.ranks.waiting)):
            self._do(m.Respond(request, DISMISSAL))
        attempt.ready, attempt.ranks.waiting = [], []

    # The end of an attempt.

    def _on_exit(self, attempt: Attempt, exited: m.Exited) -> None:
        if attempt.phase is AttemptPhase.DISMISSED and not attempt.forced:
            attempt.forced = Cut.INTERRUPTED
        attempt.move(AttemptPhase.EXITED)
        self._dismiss(attempt)
        self._exited[attempt.token] = exited, self._now

    def _can_conclude(self, token: str) -> bool:
        attempt, (exited, when) = self.attempts[token], self._exited[token]
        signalled = isinstance(exited.how, Ended) and attempt.got_stop_signal(exited.how)
        may_be_early = signalled and not (attempt.forced or self.shutdown.is_halting)
        return not attempt.tasks and not (may_be_early and self._now < when + _SIGNAL_DELAY)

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
                last_report=attempt.reports.last_value,
            )
        )

    def _conclude(self, attempt: Attempt, exited: m.Exited) -> None:
        self._do(m.CloseAttempt(attempt.token))
        ending = self._ending_of(attempt, exited.how)
        if isinstance(ending, Verdict) and _was_out_of_disk(ending, exited.free_disk):
            self._abort(StorageError(f"the disk that holds {self.rules.folder} is full"))
        if self.shutdown.storage_is_lost:
            return
        free_rerun = self._free_rerun_for(attempt, ending, exited.how)
        if attempt.assignment and attempt.trial:
            self._settle(attempt, attempt.trial, ending, exited.how, free_rerun)
            self._review_search()
            return
        if trial := attempt.trial:
            trial.record = trial.record.but(outcome=Outcome.INTERRUPTED)
            self.budget.note_end(trial.number, Outcome.INTERRUPTED)
            self._requeue(trial)
        if not (self.shutdown.is_draining or free_rerun):
            self._on_false_start(ending, exited.how.why if isinstance(exited.how, Lost) else "")

    def _free_rerun_for(
        self, attempt: Attempt, ending: Verdict | Cut, how: Ended | Lost
    ) -> str | None:
        """How the trial runs again at no cost, if its GPU or a neighbour may have made it fail."""
        verdict = ending if isinstance(ending, Verdict) and not attempt.forced else None
        number = attempt.trial.number if attempt.trial and attempt.assignment else None
        place, reports = attempt.launched.allocation, attempt.reports
        if sharing := self.gpu_sharing:
            sharing.measured(attempt.token, attempt.gpu_peak(how))
            steps = 1 + (reports.last_step or 0) - (reports.first_step or 0)
            if sharing.ended(attempt.token, number, verdict, steps, self._now):
                return "again with a GPU to itself"
        if verdict and self.gpu_health.ended(number, place, verdict, reports.last_step, self._now):
            return "again on another GPU"
        return None

    def _on_false_start(self, ending: Verdict | Cut, why: str) -> None:
        starts, was_whole = self._false_starts, self._false_starts.broken_since is None
        if told := starts.why_give_up(ending, why, len(self.attempts), self._now):
            self.shutdown.error = ConfigError(told)
        elif was_whole and starts.broken_since is not None and isinstance(ending, Verdict):
            minutes = f"{retries.PATIENCE_WITH_BROKEN_OBJECTIVE / 60:g} minutes"
            told = f"the objective no longer loads: {ending.reason}; trying again for {minutes}"
            self._do(Notice(told))

    def _settle(
        self,
        attempt: Attempt,
        trial: ScheduledTrial,
        ending: Verdict | Cut,
        how: Ended | Lost,
        free_rerun: str | None,
    ) -> None:
        """Finish the trial, pause it, or put it back into the queue."""
        host = max((how.peak_memory or 0) if isinstance(how, Ended) else 0, attempt.peak_memory)
        record = trial.record.but(
            peak_host_memory=host or None, peak_gpu_memory=attempt.gpu_peak(how)
        )
        reports = attempt.reports
        if attempt.checkpointed:
            trial.note_checkpoint(reports)
        progress = retries.AttemptProgress(
            self._room(attempt), reports.last_step, attempt.checkpointed, trial.restarts
        )
        step = retries.next_step(record, ending, progress, self.rules.retries)
        if free_rerun and isinstance(ending, Verdict):
            step = retries.Rerun(trial.record, f"{ending.outcome}: {ending.reason}; {free_rerun}")
            attempt.is_free = True
            if self.budget.search:
                self.budget.search.refund(trial.number)
        if isinstance(attempt.forced, Verdict):
            step = retries.Finish(retries.with_verdict(record, attempt.forced))
        record = step.record
        if isinstance(step, retries.Rerun) and self.shutdown.is_halting:
            record = record.but(outcome=Outcome.INTERRUPTED)
        trial.record = record = self._summed_up(attempt, record)
        seconds = self._now - attempt.started
        self.budget.note_end(trial.number, record.outcome, seconds, feasible=trial.is_feasible)
        if isinstance(step, retries.Rerun):
            trial.restarts += isinstance(ending, Cut)
            self._do(m.SuspendTrial(trial.number, record, step.why))
            self._requeue(trial)
        elif record.outcome is Outcome.PAUSED:
            trial.move(TrialPhase.PAUSED)
            self.budget.note_pause()
            self._do(m.SuspendTrial(trial.number, record, "paused"))
        else:
            self._finish(trial, record, None if attempt.forced else attempt.result)

    def _summed_up(self, attempt: Attempt, record: Record) -> Record:
        """The record with what the attempt spent of a `budget`, and paused if it was told to."""
        if not self.budget.search:
            return record
        if record.outcome is Outcome.PRUNED and attempt.is_pausing and not attempt.forced:
            record = record.but(outcome=Outcome.PAUSED)
        return record.but(history=(*record.history, attempt.summary(record.outcome, self._now)))

    def _review_search(self) -> None:
        """End the paused trials that will never go on, and say what is spent."""
        if not (search := self.budget.search) or self.shutdown.storage_is_lost:
            return
        for number in () if self.shutdown.is_halting else search.hopeless():
            self._prune_paused(self.trials[number])
        for key, text in search.warnings().items():
            self._warn_once(f"budget:{key}", text)
        self._next_spending = self._now + _SPENDING_INTERVAL
        self._do(m.StoreSpending(self.budget.spending()))

    def _prune_paused(self, trial: ScheduledTrial) -> None:
        self.budget.note_end(trial.number, Outcome.PRUNED)
        self._finish(trial, trial.record.but(outcome=Outcome.PRUNED))

    def _requeue(self, trial: ScheduledTrial) -> None:
        """Put the trial at the head of the queue, behind those that wait to run again."""
        trial.move(TrialPhase.QUEUED)
        reruns = (each.record.outcome is Outcome.RUNNING for each in self._queue)
        place = next((n for n, is_rerun in enumerate(reruns) if not is_rerun), len(self._queue))
        self._queue.insert(place, trial)

    def _finish(
        self, trial: ScheduledTrial, record: Record, result: wire.Result | None = None
    ) -> None:
        if trial.phase is TrialPhase.QUEUED:
            self._queue.remove(trial)
        trial.move(TrialPhase.FINISHED)
        del self.trials[trial.number]
        self.gpu_health.forget(trial.number)
        self.budget.count(record.outcome)
        carried = result.carried if result else {}
        self._do(m.FinishTrial(trial.number, record, self.budget.spent, carried))
        why = self.budget.why_give_up()
        if why and self.has_work_left and not self.shutdown.is_halting:
            self.shutdown.gave_up = why
            if not self.budget.skips_in_a_row:  # If no draw fits, the running trials still may.
                self._halt()

    # The end of the run.

    def _on_tick(self, tick: m.Tick) -> None:
        last, self._last_tick = self._last_tick, self._now
        if last is not None and not tick.all_pending:
            self.budget.elapse(self._now - last)
        if self._now >= self._next_spending and not self._tasks:
            self._review_search()
        shutdown = self.shutdown
        if shutdown.is_draining:
            return
        # As in Optuna, even the shortest `timeout` lets one trial run.
        shutdown.timed_out = self._has_assigned and self._now >= self.rules.deadline
        shutdown.stop_requested = tick.stop_requested
        if shutdown.is_draining:
            why = "`timeout` has passed" if shutdown.timed_out else "asked to stop"
            self._do(Notice(f"{why}: running trials finish, and no more start", warning=False))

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
        # A signal to a whole job also ends the launcher's processes, which is no error.
        if not (shutdown.signal and isinstance(error, ConfigError)):
            shutdown.error = shutdown.error or error
        shutdown.storage_is_lost |= isinstance(error, StorageError)
        if isinstance(error, Doubt):
            self._discard_doubtful(error)
        # What a trial saves on its way out could land in the study that has taken the path.
        self._halt(kill=isinstance(error, FolderLost))

    def _discard_doubtful(self, doubt: Doubt) -> None:
        """What the running trials have reported so far may be wrong in the same way."""
        verdict = Verdict(Outcome.DOUBTED, reason=doubt.headline)
        for attempt in self.attempts.values():
            if attempt.trial and attempt.assignment:
                is_spared = doubt.spares_running or attempt.result
                if attempt.trial.number in doubt.trials or not is_spared:
                    attempt.forced = verdict

    def _halt(self, *, kill: bool = False) -> None:
        self.shutdown.is_halting = True
        for attempt in self.attempts.values():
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

    def _room(self, attempt: Attempt) -> MemoryLimits:
        return MemoryLimits(attempt.launched.allocation.allowance, attempt.limits.memory)

    def _warn_once(self, key: str, text: str, *, warning: bool = True) -> None:
        if key not in self._warned:
            self._warned.add(key)
            self._do(Notice(text, warning))

    def _do_for(self, attempt: Attempt, task: m.Task) -> None:
        attempt.tasks += 1
        self._do(task)

    def _do(self, action: m.Action) -> None:
        self._tasks += isinstance(action, m.Task)
        self._actions.append(action)


def _was_out_of_disk(verdict: Verdict, free: float) -> bool:
    """Whether a full disk made the attempt fail. `free` is the bytes that are left now.

    A trial that names a full disk may have removed its partial file since, so more may be free.
    On a disk that is quite full, a trial may have had no room to write its error.
    """
    return verdict.outcome.is_fault and free < (2**30 if verdict.disk_full else 2**16)
