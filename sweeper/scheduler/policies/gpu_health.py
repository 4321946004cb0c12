"""Tells a faulty GPU from a faulty kernel, by running the trial again on another GPU.

A fault counts against a GPU only once the same trial has got past that point elsewhere. A fault
that comes again is the trial's own, and counts against no GPU.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass

from sweeper.diagnosis import Verdict
from sweeper.launchers.base import GpuAllocation
from sweeper.scheduler import messages as m
from sweeper.scheduler import policy as p
from sweeper.scheduler.specs import TrialId
from sweeper.scheduler.states import ScheduledTrial
from sweeper.study.record import Outcome
from sweeper.views.events import Notice
from sweeper_workers.protocol.messages import Ready

PATIENCE_WITH_CLUSTER = 600.0
"""The seconds for which a run waits for a cluster to give it another GPU."""

_HARDWARE_FAULTS = 2
_KERNEL_FAULTS = 3
_BY_CHANCE = 0.001
"""A GPU is set aside for kernel faults only if a bug that strikes at random would do that as rarely
as this."""


@dataclass(frozen=True)
class _Fault:
    gpus: frozenset[str]
    verdict: Verdict
    step: int | None
    """The last step that the attempt reported."""


def may_be_gpus_doing(verdict: Verdict) -> bool:
    """An assertion in a kernel is always about the user's data."""
    is_assertion = "device-side assert" in str(verdict.reason)
    return verdict.outcome is Outcome.DEVICE_FAULT and not is_assertion


class GpuHealth(p.Policy):
    """Says where a trial may run, and whether its fault earns it another try.

    A trial is named by its id. None stands for the loading of the objective, which may use the
    GPU too, before any trial is drawn.
    """

    def __init__(self) -> None:
        self.moves_trials = True
        self.set_aside: set[str] = set()
        self._notices: list[Notice] = []
        self._present: list[GpuAllocation] = []
        """Every place that is vacant or in use."""
        self._expects_more = False
        self._waiting_since = math.inf
        self._open: dict[TrialId | None, list[_Fault]] = {}
        """The faults that no later attempt has yet explained."""
        self._unmoved: set[TrialId | None] = set()
        """Those trials among them that have not yet started again."""
        self._own_faults: set[TrialId] = set()
        self._attempts, self._faults = Counter[str](), Counter[str]()
        self._hardware_faults, self._in_a_row = Counter[str](), Counter[str]()

    def place(
        self, trial: ScheduledTrial | None, offers: list[p.Offer], sweep: p.Sweep
    ) -> list[p.Offer]:
        allowed = self.allowed(trial.id if trial else None, sweep.now)
        return [offer for place in allowed for offer in offers if offer.allocation == place]

    def review(self, end: p.AttemptEnd, sweep: p.Sweep) -> p.Rerun | None:
        attempt, verdict = end.attempt, end.ending
        if attempt.forced or not isinstance(verdict, Verdict):
            return None
        trial = attempt.trial if end.record else None
        id, place = trial.id if trial else None, attempt.allocation
        step = attempt.progress.last_step
        self._attempts.update(place.names)
        if not may_be_gpus_doing(verdict):
            self._on_other_ending(id, place, verdict, step)
        elif place.names and self._moves(id, place, _Fault(place.names, verdict, step), sweep.now):
            why = f"{verdict.outcome}: {verdict.reason}; again on another GPU"
            return p.Rerun(trial.record if trial else None, why, is_free=True)
        return None

    def hear(self, news: p.News, sweep: p.Sweep) -> Iterable[Notice]:
        match news:
            case m.SlotFree(vacancies=vacancies, expects_more=expects_more):
                in_use = (attempt.allocation for attempt in sweep.attempts.values())
                self._present, self._expects_more = [*vacancies, *in_use], expects_more
            case p.AttemptStarted(attempt):
                self._unmoved.discard(attempt.trial.id if attempt.trial else None)
            case p.Asked(attempt, Ready()) if not attempt.assignment:
                self._explain(None, attempt.allocation)
            case p.TrialChanged(trial) if trial.record.outcome.has_ended:
                self._take_faults(trial.id)
        notices, self._notices = self._notices, []
        return notices

    def allowed(self, trial: TrialId | None, now: float) -> list[GpuAllocation]:
        """Where the trial may start, best first. It is empty only while something else can run."""
        if not (self._open or self.set_aside):
            return list(self._present)
        others = self._elsewhere(trial)
        if not others and not self._may_wait(now):
            if usable := [each for each in self._present if self.set_aside.isdisjoint(each.names)]:
                return usable
            self._warn_of_last(self._present[0], "was set aside as faulty")
            return list(self._present)
        if trial is None or trial not in self._open:
            # A GPU that fails fast must not take all the new trials while its last ones wait.
            waiting = [self._open[n][-1] for n in self._unmoved if n is not None]
            held = Counter(g for f in waiting for g in [*f.gpus] * (1 + f.verdict.broken_gpu))
            return [place for place in others if all(held[gpu] < 2 for gpu in place.names)]
        suspects = {gpu for faults in self._open.values() for f in faults for gpu in f.gpus}
        unsuspected = [place for place in others if suspects.isdisjoint(place.names)]
        return sorted(unsuspected or others, key=lambda at: sum(self._faults[g] for g in at.names))

    def _on_other_ending(
        self, trial: TrialId | None, place: GpuAllocation, verdict: Verdict, step: int | None
    ) -> None:
        if verdict.outcome is Outcome.COMPLETE:
            for gpu in place.names:
                del self._in_a_row[gpu]
        if trial is not None and (faults := self._open.get(trial)):
            reached = faults[-1].step
            got_further = step is not None and (reached is None or step > reached)
            if verdict.outcome is Outcome.COMPLETE or got_further or faults[-1].verdict.broken_gpu:
                self._explain(trial, place)

    def _take_faults(self, trial: TrialId | None) -> list[_Fault]:
        self._unmoved.discard(trial)
        return self._open.pop(trial, [])

    def _moves(
        self, trial: TrialId | None, place: GpuAllocation, fault: _Fault, now: float
    ) -> bool:
        """Count the fault. Returns whether the trial is to run again elsewhere."""
        self._faults.update(fault.gpus)
        faults = self._open.setdefault(trial, [])
        faults.append(fault)
        # Two GPUs may well be broken at once, but the same kernel fault on two is a bug.
        is_broken = fault.verdict.broken_gpu
        may_move = self.moves_trials and trial not in self._own_faults
        if may_move and len({each.gpus for each in faults}) < 2 + is_broken:
            if self._elsewhere(trial) or (is_broken and self._may_wait(now)):
                self._unmoved.add(trial)
                return True
            if is_broken and all(self._faults[gpu] >= _HARDWARE_FAULTS for gpu in fault.gpus):
                self._warn_of_last(place, f"keeps failing ({fault.verdict.reason})")
        self._take_faults(trial)
        if trial is not None:
            self._own_faults.add(trial)
        return False

    def _explain(self, trial: TrialId | None, place: GpuAllocation) -> None:
        """The trial has worked in that place, so its earlier faults count against their GPUs."""
        for fault in self._take_faults(trial):
            if not fault.gpus.isdisjoint(place.names) or fault.gpus <= self.set_aside:
                continue
            self._in_a_row.update(fault.gpus)
            # A GPU that takes one process at a time is "busy" now and then, and still sound.
            if fault.verdict.broken_gpu and "busy" not in str(fault.verdict.reason):
                self._hardware_faults.update(fault.gpus)
            if faulty := sorted(filter(self._is_faulty, fault.gpus - self.set_aside)):
                self.set_aside.update(faulty)
                told = (
                    f"no longer using GPU {' and '.join(faulty)}: trials that failed there ran "
                    f"well elsewhere ({fault.verdict.reason}); check it with `sweep doctor`"
                )
                self._notices.append(Notice(told))

    def _is_faulty(self, gpu: str) -> bool:
        faults = self._faults.total() - self._faults[gpu]
        attempts = self._attempts.total() - self._attempts[gpu]
        # By Laplace's rule of succession, from the rate of faults on the other GPUs.
        streak = range(self._in_a_row[gpu])
        chance = math.prod((faults + 1 + n) / (attempts + 2 + n) for n in streak)
        is_unlucky = len(streak) < _KERNEL_FAULTS or chance > _BY_CHANCE
        return self._hardware_faults[gpu] >= _HARDWARE_FAULTS or not is_unlucky

    def _elsewhere(self, trial: TrialId | None) -> list[GpuAllocation]:
        faults = (*self._open.get(trial, ()), *self._open.get(None, ()))
        avoided = self.set_aside.union(*(fault.gpus for fault in faults))
        return [place for place in self._present if avoided.isdisjoint(place.names)]

    def _may_wait(self, now: float) -> bool:
        if self._expects_more:
            self._waiting_since = min(self._waiting_since, now)
        return self._expects_more and now < self._waiting_since + PATIENCE_WITH_CLUSTER

    def _warn_of_last(self, place: GpuAllocation, what: str) -> None:
        told = (
            f"GPU {' and '.join(sorted(place.names))} {what}, but the sweep has no other and goes "
            "on using it; check it with `sweep doctor`"
        )
        self._notices.append(Notice(told, key="gpu:last"))
