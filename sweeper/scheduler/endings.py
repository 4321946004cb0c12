"""Works out how an attempt has ended, and what then becomes of its trial."""

from __future__ import annotations

from sweeper.diagnosis import Evidence, Verdict, diagnose
from sweeper.errors import ConfigError, StorageError
from sweeper.launchers.base import Lost
from sweeper.scheduler import messages as m
from sweeper.scheduler import policy as p
from sweeper.scheduler.pauses import Pauses
from sweeper.scheduler.run_state import RunState
from sweeper.scheduler.states import Attempt, AttemptPhase, Cut, ScheduledTrial, with_verdict
from sweeper.study.record import Outcome, Record
from sweeper.views.events import Notice
from sweeper_workers.protocol.orders import Ended

_SIGNAL_DELAY = 2.0
"""Slurm signals every process of a job, and a trial may get the signal this long before we do."""


class Endings:
    """An attempt is concluded once its processes are gone and its tasks are done."""

    def __init__(self, run: RunState, pauses: Pauses) -> None:
        self._run, self._sweep, self._pauses = run, run.sweep, pauses

    def rule_out(self, trial: ScheduledTrial, verdict: Verdict) -> None:
        if (attempt := trial.attempt) and attempt.token in self._sweep.paused:
            self._pauses.rule_out(trial, attempt, verdict)
            return
        if attempt and attempt.assignment:
            attempt.forced = attempt.forced if isinstance(attempt.forced, Verdict) else verdict
            self._run.dismiss(attempt)
            # A skipped trial learns of it at the `suggest` that it is waiting in.
            if verdict.outcome is not Outcome.SKIPPED:
                self._run.stop(attempt)
            return
        if attempt:
            attempt.trial = trial.attempt = None
            # Only the process of a new trial, with no seed of its own, can serve another trial.
            is_free = attempt.last_spec and attempt.last_spec.seed is None
            if not is_free or verdict.outcome is Outcome.CANCELLED:
                self._run.dismiss(attempt)
        self._sweep.ledgers[trial.id.study].ended(trial.id.number, verdict.outcome)
        self._run.finish(trial, with_verdict(trial.record, verdict))

    def on_exit(self, attempt: Attempt, exited: m.Exited) -> None:
        if attempt.phase is AttemptPhase.DISMISSED and not attempt.forced:
            attempt.forced = Cut.INTERRUPTED
        attempt.move(AttemptPhase.EXITED)
        self._run.dismiss(attempt)
        attempt.exited, attempt.exit_time = exited, self._sweep.now

    def can_conclude(self, attempt: Attempt) -> bool:
        if not attempt.exited or attempt.tasks:
            return False
        how = attempt.exited.how
        signalled = isinstance(how, Ended) and attempt.got_stop_signal(how)
        is_settled = attempt.forced or attempt.token in self._sweep.paused
        may_be_early = signalled and not (is_settled or self._run.shutdown.is_halting)
        return not may_be_early or self._sweep.now >= attempt.exit_time + _SIGNAL_DELAY

    def ending_of(self, attempt: Attempt, how: Ended | Lost) -> Verdict | Cut:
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
        if self._run.shutdown.signal and attempt.got_stop_signal(how):
            return Cut.INTERRUPTED
        return diagnose(
            Evidence(
                results=tuple(attempt.results),
                ended=how.model_copy(update={"stop": None}) if how.stop == "order" else how,
                limits=attempt.limits,
                command=self._run.settings.command,
                ranks=self._run.settings.ranks,
                last_report=attempt.progress.last_value,
            )
        )

    def conclude(self, attempt: Attempt) -> None:
        assert attempt.exited
        self._run.do(m.CloseAttempt(attempt.token))
        how, trial, record = attempt.exited.how, attempt.trial, None
        ending = self.ending_of(attempt, how)
        self._sweep.attempts.pop(attempt.token, None)
        was_paused = self._sweep.paused.pop(attempt.token, None)
        if isinstance(ending, Verdict) and ending.was_out_of_disk(attempt.exited.free_disk):
            self._run.abort(
                StorageError(f"the disk that holds {self._run.settings.folder} is full")
            )
        if self._run.shutdown.storage_is_lost:
            return
        if trial and attempt.assignment:
            host = max((how.peak_memory or 0) if isinstance(how, Ended) else 0, attempt.peak_memory)
            peaks = {"peak_host_memory": host or None, "peak_gpu_memory": attempt.gpu_peak(how)}
            record = trial.record.but(**peaks)
            if attempt.checkpointed:
                trial.note_checkpoint(attempt.progress)
            if was_paused:
                self._pauses.conclude(attempt, trial, record)
                return
        end = p.AttemptEnd(attempt, ending, how, record)
        step = self._run.first_answer(lambda policy: policy.review(end, self._sweep))
        if trial and record:
            if isinstance(ending, Verdict) and (attempt.forced or not step):
                step = with_verdict(record, ending)
            trial.restarts += isinstance(ending, Cut)
            self._settle(attempt, trial, step or p.Rerun(record, Cut.INTERRUPTED.value))
            return
        if trial:
            self._sweep.ledgers[attempt.study].ended(trial.id.number, Outcome.INTERRUPTED)
            self._run.store(trial, trial.record.but(outcome=Outcome.INTERRUPTED))
            self._run.requeue(trial)
        if not (self._run.shutdown.is_draining or step):
            why = how.why if isinstance(how, Lost) else ""
            others = len(self._sweep.attempts)
            match self._run.false_starts.count(ending, why, others, self._sweep.now):
                case ConfigError() as error:  # The running trials still finish.
                    self._run.shutdown.error = error
                case Notice() as notice:
                    self._run.do(notice)

    def _settle(self, attempt: Attempt, trial: ScheduledTrial, step: p.Rerun | Record) -> None:
        """Finish the trial, or put it back into the queue."""
        record, why, is_free = step, None, False
        if isinstance(step, p.Rerun):
            outcome = Outcome.INTERRUPTED if self._run.shutdown.is_halting else Outcome.RUNNING
            record = (step.record or trial.record).but(outcome=outcome)
            why, is_free = step.why, step.is_free
        assert isinstance(record, Record)
        record = self._run.summed_up(attempt, record, is_free=is_free)
        ledger, seconds = self._sweep.ledgers[attempt.study], self._run.age_of(attempt)
        ledger.ended(
            trial.id.number, record.outcome, seconds, is_feasible=trial.is_feasible, is_free=is_free
        )
        if record.outcome.has_ended:
            self._run.finish(trial, record, None if attempt.forced else attempt.result)
            return
        self._run.store(trial, record, why)
        self._run.tell(p.TrialChanged(trial))
        self._run.requeue(trial)
