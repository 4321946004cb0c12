"""Chooses each attempt's GPU, and runs a trial again for nothing if its GPU made it fail."""

from __future__ import annotations

from collections.abc import Iterator

from sweeper.diagnosis import Verdict
from sweeper.launchers.base import GpuAllocation, Lost
from sweeper.scheduler import messages as m
from sweeper.scheduler import policy as p
from sweeper.scheduler.policies.gpu_health import GpuHealth
from sweeper.scheduler.policies.gpu_sharing import GpuSharing
from sweeper.scheduler.states import ScheduledTrial
from sweeper.study.record import Outcome
from sweeper.views.events import Notice
from sweeper_workers.protocol import messages as wire
from sweeper_workers.protocol.orders import Ended, NowFrozen, Usage


class GpuChoice(p.Policy):
    """Tells `GpuHealth` and, for `gpus_per_trial: auto`, `GpuSharing` what happens."""

    def __init__(self, sharing: GpuSharing | None = None) -> None:
        self.health, self.sharing = GpuHealth(), sharing
        self._kept: set[tuple[str, ...]] = set()
        """While one slot is filled: the GPUs that are kept for more urgent trials that wait."""

    def place(
        self, trial: ScheduledTrial | None, offers: list[p.Offer], sweep: p.Sweep
    ) -> list[p.Offer]:
        id, peak = (trial.id, trial.record.peak_gpu_memory) if trial else (None, None)
        allowed, vacant = self.health.allowed(id, sweep.now), {each.allocation for each in offers}
        for place in (each for each in allowed if each in vacant and each.gpus not in self._kept):
            if share := self.sharing.share_for(id, peak, place) if self.sharing else 1:
                return [p.Offer(place, share)]
        if self.sharing and allowed:
            self._kept.add(self.sharing.emptiest(allowed).gpus)
        return []

    def review(self, end: p.AttemptEnd, sweep: p.Sweep) -> p.Rerun | None:
        attempt, progress = end.attempt, end.attempt.progress
        verdict = end.ending if isinstance(end.ending, Verdict) and not attempt.forced else None
        trial = attempt.trial if end.record else None
        id, place, again = trial.id if trial else None, attempt.launched.allocation, ""
        if self.sharing:
            self.sharing.measured(attempt.token, attempt.gpu_peak(end.how))
            steps = 1 + (progress.last_step or 0) - (progress.first_step or 0)
            if self.sharing.ended(attempt.token, id, verdict, steps, sweep.now):
                again = "again with a GPU to itself"
        if (
            verdict
            and not again
            and self.health.ended(id, place, verdict, progress.last_step, sweep.now)
        ):
            again = "again on another GPU"
        if not (verdict and again):
            return None
        why = f"{verdict.outcome}: {verdict.reason}; {again}"
        return p.Rerun(trial.record if trial else None, why, is_free=True)

    def hear(self, news: p.News, sweep: p.Sweep) -> Iterator[Notice]:
        match news:
            case m.SlotFree(vacancies=vacancies, expects_more=expects_more):
                if GpuAllocation() in vacancies:
                    self.sharing = None  # This machine has no GPU.
                in_use = [attempt.launched.allocation for attempt in sweep.attempts.values()]
                self.health.survey([*vacancies, *in_use], expects_more=expects_more)
                self._kept = set()
            case p.AttemptStarted(attempt):
                self.health.started(attempt.trial.id if attempt.trial else None)
            case p.Asked(attempt, wire.Ready()) if not attempt.assignment:
                self.health.loaded(attempt.launched.allocation)
            case p.TrialChanged(trial) if trial.record.outcome.has_ended:
                self.health.forget(trial.id)
        for key, text in self.health.notices.items():
            yield Notice(text, key=f"gpu:{key}")
        if self.sharing:
            _tell(self.sharing, news, sweep)
            for key, text in self.sharing.notices.items():
                yield Notice(text, warning=False, key=f"sharing:{key}")


def _tell(sharing: GpuSharing, news: p.News, sweep: p.Sweep) -> None:
    match news:
        case p.AttemptStarted(attempt):
            trial, place = attempt.trial, attempt.launched.allocation
            id, peak = (trial.id, trial.record.peak_gpu_memory) if trial else (None, None)
            sharing.started(attempt.token, id, peak, place, sweep.now)
            if attempt.assignment:  # It was frozen.
                sharing.assigned(attempt.token, sweep.now)
        case NowFrozen(token=token) | m.Exited(how=Ended(token=token) | Lost(token)) if (
            paused := sweep.paused.get(token)
        ) and token in sharing:
            steps = 1 + (paused.progress.last_step or 0) - (paused.progress.first_step or 0)
            sharing.ended(token, None, Verdict(Outcome.PRUNED), steps, sweep.now)
        case m.Assigned(token):
            sharing.assigned(token, sweep.now)
        case Usage(token=token, peak_gpu_memory=peak) if token in sweep.attempts:
            sharing.measured(token, peak)
        case p.Asked(attempt, wire.Measure(step=int(step)) as message):
            sharing.measured(attempt.token, message.peak_gpu_memory)
            is_report = isinstance(message, wire.Report)
            sharing.stepped(attempt.token, step, sweep.now, is_report=is_report)
