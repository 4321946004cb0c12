"""Answers the requests of attempts, or hands them on as tasks."""

from __future__ import annotations

from sweeper.diagnosis import Verdict
from sweeper.errors import Doubt
from sweeper.scheduler import messages as m
from sweeper.scheduler import policy as p
from sweeper.scheduler.endings import Endings
from sweeper.scheduler.pauses import Pauses
from sweeper.scheduler.run_state import DISMISSAL, RECEIPT, RunState
from sweeper.scheduler.states import Attempt, AttemptPhase, Cut, with_verdict
from sweeper.study.record import Record
from sweeper.views.events import Notice
from sweeper_workers.protocol import messages as wire
from sweeper_workers.protocol.orders import Ended


class Requests:
    """Sees to it that each request gets exactly one reply, whatever its attempt's phase."""

    def __init__(self, run: RunState, pauses: Pauses, endings: Endings) -> None:
        self._run, self._sweep, self._pauses, self._endings = run, run.sweep, pauses, endings

    def take(self, request: m.IncomingRequest) -> None:
        attempt, message = self._run.attempts.get(request.token), request.message
        if not attempt or attempt.is_over or self._run.shutdown.storage_is_lost:
            self._run.respond(request, DISMISSAL)
            return
        if attempt.phase is AttemptPhase.FROZEN:
            attempt.held.append(request)
            return
        if attempt.phase is AttemptPhase.RELEASED and isinstance(message, wire.Measure):
            self._run.respond(request, RECEIPT)
            if isinstance(message, wire.Report):  # It trains on, though it has no slot.
                self._run.stop(attempt)
            return
        if isinstance(message, wire.Result):
            self._on_result(attempt, request, message)
        elif attempt.phase in (AttemptPhase.RUNNING, AttemptPhase.RELEASED):
            self._serve(attempt, request)
        elif isinstance(message, wire.Ready):
            self._on_ready(attempt, request)
        else:
            self._run.respond(request, DISMISSAL)
            return
        self._run.tell(p.Asked(attempt, message))

    def _on_ready(self, attempt: Attempt, request: m.IncomingRequest) -> None:
        attempt.ready.append(request)
        if attempt.phase is AttemptPhase.LOADING:
            if self._run.false_starts.broken_since is not None:
                self._run.do(Notice("the objective loads again", warning=False))
            self._run.false_starts.note_load()
            attempt.move(AttemptPhase.ASSIGNING)
            self._run.do_for(attempt, m.Survey(attempt.study, attempt.token))

    def _serve(self, attempt: Attempt, request: m.IncomingRequest) -> None:
        trial, assignment = attempt.trial, attempt.assignment
        assert trial and assignment
        ledger = self._sweep.ledgers[attempt.study]
        match message := request.message:
            case wire.Report() | wire.Log():
                self._run.respond(request, RECEIPT)
                self._run.do(m.SaveMeasurement(attempt.token, attempt.study, assignment, message))
                attempt.peak_memory = max(attempt.peak_memory, message.host_memory or 0)
                attempt.peak_gpu_memory = max(attempt.peak_gpu_memory, message.peak_gpu_memory or 0)
                if isinstance(message, wire.Report):
                    seconds = self._run.age_of(attempt)
                    ledger.reported(trial.id.number, message.step, message.value, seconds)
            case wire.ShouldPrune(rank=rank) if rank:
                attempt.ranks.follow(rank, request)
                self._run.answer_other_ranks(attempt)
            case wire.ShouldPrune():
                judgement = self._judge(attempt, trial.record)
                if judgement is p.Judgement.ASK_PRUNER:
                    self._run.do(m.AskPruner(request, trial.id))
                elif judgement is p.Judgement.PAUSE and not attempt.forced:
                    self._pauses.freeze(attempt, trial, request)
                else:
                    stops = judgement is p.Judgement.PRUNE
                    self._run.answer_pruning(request, wire.Answer(value=stops))
            case wire.SetMaxStep(step=step):
                # Once there is a result, the stored record has it, and must not be written over.
                if step != trial.record.max_step and not attempt.result:
                    ledger.set_max_step(trial.id.number, step)
                    self._run.store(trial, trial.record.but(max_step=step))
                self._run.respond(request, RECEIPT)
            case wire.Ready():
                self._run.respond(request, assignment)
            case wire.Warn(text=text, key=key):
                self._run.orders.append(Notice(f"{trial.id}: {text}", key=key))
                self._run.respond(request, RECEIPT)
            case wire.RaiseDoubt(text=text):
                self._run.abort(Doubt(f"{trial.id}: {text}", [trial.id]))
                self._run.respond(request, DISMISSAL)
            case wire.StartOver(why=why):
                self._run.orders.append(Notice(f"{trial.id} starts over: {why}", warning=False))
                attempt.forced = attempt.forced or Cut.STARTS_OVER
                self._run.respond(request, DISMISSAL)
                self._run.stop(attempt, kill=True)
            case wire.TrainedOn(step=step):
                steps = max(step - (attempt.progress.last_step or 0), 0)
                ledger.charge_unreported(trial.id.number, steps)
                in_all = trial.record.unreported_steps + steps
                trial.record = trial.record.but(unreported_steps=in_all)
                self._run.respond(request, RECEIPT)
            case wire.Remark():
                attempt.checkpointed |= isinstance(message, wire.Checkpointed)
                self._run.respond(request, RECEIPT)
            case _:
                if isinstance(message, wire.SetConstraint) and message.value > 0:
                    trial.is_feasible = False
                self._run.do_for(
                    attempt, m.ServeRequest(*trial.id, trial.record, request, attempt.room)
                )

    def _judge(self, attempt: Attempt, record: Record) -> p.Judgement:
        if attempt.phase is AttemptPhase.RELEASED:
            return p.Judgement.PRUNE
        if not record.may_prune or attempt.progress.is_catching_up:
            return p.Judgement.GO_ON
        judgement = self._run.first_answer(lambda policy: policy.judge(attempt, self._sweep))
        return judgement or p.Judgement.GO_ON

    def _on_result(self, attempt: Attempt, request: m.IncomingRequest, result: wire.Result) -> None:
        if result.values is not None and len(result.values) != self._run.settings.objectives:
            refusal = wire.Refusal(error="ValueError", message="a result has a value for each goal")
            self._run.respond(request, refusal)
            return
        if all(result.rank != other.rank for other in attempt.results):
            attempt.results.append(result)
        if result is attempt.result:
            attempt.ranks.conclude(result.pruned)
            self._run.answer_other_ranks(attempt)
        is_clean = not any(each.failure or each.signals for each in attempt.results)
        is_running = attempt.phase is AttemptPhase.RUNNING
        if result is attempt.result and is_clean and is_running and (trial := attempt.trial):
            ending = self._endings.ending_of(attempt, Ended(token=attempt.token))
            # What a thawed attempt gives before the final step, the policies must review first.
            ledger = self._sweep.ledgers[attempt.study]
            is_sure = not attempt.progress.is_thawed or ledger.is_at_end(
                trial.id.number, self._run.settings.max_step
            )
            if isinstance(ending, Verdict) and is_sure and not ending.outcome.is_fault:
                # The process exits on the receipt, so that is sent only once the result is stored.
                record = self._run.summed_up(attempt, with_verdict(trial.record, ending))
                self._run.do_for(attempt, m.StoreResult(*trial.id, record, request, result.carried))
                return
        self._run.respond(request, RECEIPT)
