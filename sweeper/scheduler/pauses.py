"""Freezes, thaws and releases the attempts of paused trials. See docs/pausing.md."""

from __future__ import annotations

from typing import Literal

from sweeper.diagnosis import Verdict
from sweeper.scheduler import messages as m
from sweeper.scheduler import policy as p
from sweeper.scheduler.run_state import RunState
from sweeper.scheduler.states import Attempt, AttemptPhase, ScheduledTrial, with_verdict
from sweeper.study.record import Outcome, Record
from sweeper.views.events import Notice
from sweeper_workers.protocol import messages as wire
from sweeper_workers.protocol.orders import Freeze, NotFrozen, NowFrozen, Thaw

_RELEASED_AT_ONCE = 4
_TIME_TO_SAVE = 600.0


class Pauses:
    """Moves attempts between `Sweep.attempts`, which have a slot, and `Sweep.paused`."""

    def __init__(self, run: RunState) -> None:
        self._run, self._sweep = run, run.sweep

    def freeze(self, attempt: Attempt, trial: ScheduledTrial, request: m.IncomingRequest) -> None:
        attempt.move(AttemptPhase.FROZEN)
        attempt.held = [request]
        self._sweep.paused[attempt.token] = self._sweep.attempts.pop(attempt.token)
        self._run.do(Freeze(token=attempt.token, gpu_memory=attempt.peak_gpu_memory))
        ledger, number = self._sweep.ledgers[attempt.study], trial.id.number
        ledger.ended(
            number, Outcome.PAUSED, self._run.age_of(attempt), is_feasible=trial.is_feasible
        )
        ledger.set_frozen(number, is_frozen=True)
        record = trial.record.but(outcome=Outcome.PAUSED)
        self._run.store(trial, self._run.summed_up(attempt, record), "paused")
        self._run.tell(p.TrialChanged(trial))

    def on_frozen(self, attempt: Attempt, answer: NowFrozen | NotFrozen) -> None:
        if isinstance(answer, NotFrozen):
            told = f"a paused trial cannot be frozen, because {answer.why}; it goes on from its"
            self._run.orders.append(Notice(f"{told} `trial.checkpoint()`, or starts over", False))
            self.release(attempt)
        elif attempt.phase is AttemptPhase.FROZEN and (trial := attempt.trial):
            attempt.has_left_slot = True
            self._store_pause(trial, "frozen", frozen_memory=answer.memory)

    def thaw(self, attempt: Attempt) -> None:
        trial, before, now = attempt.trial, attempt.progress, self._sweep.now
        assert trial
        self._sweep.attempts[attempt.token] = self._sweep.paused.pop(attempt.token)
        attempt.earlier_seconds += now - attempt.started
        attempt.started, attempt.has_left_slot = now, False
        attempt.progress = self._sweep.ledgers[attempt.study].began(trial.id.number, is_thawed=True)
        attempt.progress.last_value = before.last_value
        attempt.progress.non_finite_in_a_row = before.non_finite_in_a_row
        self._store_pause(trial, "thawed", outcome=Outcome.RUNNING, frozen_memory=None)
        self._run.tell(p.AttemptStarted(attempt))
        self._wake(attempt, AttemptPhase.RUNNING)

    def release(self, attempt: Attempt) -> None:
        if attempt.phase is not AttemptPhase.FROZEN or not (trial := attempt.trial):
            return
        attempt.released = self._sweep.now
        self._sweep.ledgers[attempt.study].set_frozen(trial.id.number, is_frozen=False)
        others = (a for a in self._run.attempts.values() if a.phase is not AttemptPhase.FROZEN)
        has_no_use = attempt.forced and attempt.allocation.gpus
        if attempt.has_left_slot and (has_no_use or any(map(attempt.uses_gpu_of, others))):
            self._run.dismiss(attempt)  # To run at all, it would need its GPU back.
            self._run.stop(attempt, kill=True)
        else:
            self._wake(attempt, AttemptPhase.RELEASED)

    def _wake(self, attempt: Attempt, phase: AttemptPhase) -> None:
        attempt.move(phase)
        (asked, *later), attempt.held = attempt.held, []
        self._run.do(Thaw(token=attempt.token, takes_slot=phase is AttemptPhase.RUNNING))
        self._run.answer_pruning(asked, wire.Answer(value=phase is AttemptPhase.RELEASED))
        self._run.orders += later

    def release_what_is_due(self, *, has_nothing_to_do: bool) -> None:
        """Release the frozen attempts once nothing else is left to do, and end slow ones."""
        paused = self._sweep.paused.values()
        patience = self._run.settings.limits.grace if self._run.shutdown.signal else _TIME_TO_SAVE
        for attempt in paused:
            if attempt.released is not None and self._sweep.now > attempt.released + patience:
                self._run.stop(attempt, kill=True)
        for attempt in paused if has_nothing_to_do else ():
            leaving = [each for each in paused if each.phase is not AttemptPhase.FROZEN]
            if len(leaving) < _RELEASED_AT_ONCE and not any(map(attempt.uses_gpu_of, leaving)):
                self.release(attempt)

    def rule_out(self, trial: ScheduledTrial, attempt: Attempt, verdict: Verdict) -> None:
        """The trial is finished only when its processes are gone, and write no more files."""
        if isinstance(attempt.forced, Verdict):
            return
        attempt.forced = verdict
        self._sweep.ledgers[attempt.study].ended(trial.id.number, verdict.outcome)
        if verdict.outcome is Outcome.PRUNED:
            self.release(attempt)
        else:
            self._run.dismiss(attempt)
            self._run.stop(attempt, kill=bool(attempt.allocation.gpus))

    def conclude(self, attempt: Attempt, trial: ScheduledTrial, record: Record) -> None:
        """However its attempt has ended, the trial has not got to its end."""
        trial.attempt, trial.record = None, record.but(frozen_memory=None)
        self._sweep.ledgers[attempt.study].set_frozen(trial.id.number, is_frozen=False)
        if isinstance(attempt.forced, Verdict):
            self._run.finish(trial, with_verdict(trial.record, attempt.forced))
            return
        self._store_pause(trial, "gone")
        if (result := attempt.result) and result.failure and not result.signals:
            error = result.failure.chain[0]
            told = f"{trial.id} failed as it stopped for a pause: {error.types[0]}: {error.message}"
            self._run.orders.append(Notice(told, key="failed in a pause"))

    def _store_pause(
        self, trial: ScheduledTrial, change: Literal["frozen", "thawed", "gone"], **fields: object
    ) -> None:
        trial.record = trial.record.but(**fields)
        if not self._run.shutdown.storage_is_lost:
            self._run.do(m.StorePause(*trial.id, trial.record, change))
