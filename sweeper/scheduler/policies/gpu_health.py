"""Tells a faulty GPU from a faulty kernel, by running the trial again on another GPU.

A fault counts against a GPU only once the same trial has got past that point elsewhere. A fault
that comes again is the trial's own, and counts against no GPU.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from sweeper.diagnosis import Verdict
from sweeper.launchers.base import GpuAllocation
from sweeper.scheduler.specs import TrialId
from sweeper.study.record import Outcome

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


class GpuHealth:
    """Says where a trial may run, and whether its fault earns it another try.

    A trial is named by its id. None stands for the loading of the objective, which may use the
    GPU too, before any trial is drawn.
    """

    def __init__(self) -> None:
        self.moves_trials = True
        self.set_aside: set[str] = set()
        self.notices: dict[str, str] = {}
        """All that there is to say so far, each under a key that lets it be said once."""
        self._present: Sequence[GpuAllocation] = ()
        self._expects_more = False
        self._waiting_since = math.inf
        self._open: dict[TrialId | None, list[_Fault]] = {}
        """The faults that no later attempt has yet explained."""
        self._unmoved: set[TrialId | None] = set()
        """Those trials among them that have not yet started again."""
        self._own_faults: set[TrialId] = set()
        self._attempts, self._faults = Counter[str](), Counter[str]()
        self._hardware_faults, self._in_a_row = Counter[str](), Counter[str]()

    def survey(self, present: Sequence[GpuAllocation], *, expects_more: bool) -> None:
        """`present` is every place that is vacant or in use. A cluster may be about to add some."""
        self._present, self._expects_more = present, expects_more

    def allowed(self, trial: TrialId | None, now: float) -> list[GpuAllocation]:
        """Where the trial may start, best first. It is empty only while something else can run."""
        if not (self._open or self.set_aside):
            return list(self._present)
        others = self._elsewhere(trial)
        if not others and not self._may_wait(now):
            if usable := [p for p in self._present if self.set_aside.isdisjoint(p.names)]:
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
        return sorted(unsuspected or others, key=lambda p: sum(self._faults[g] for g in p.names))

    def started(self, trial: TrialId | None) -> None:
        self._unmoved.discard(trial)

    def loaded(self, place: GpuAllocation) -> None:
        """Take note that an attempt has loaded the objective in that place."""
        self._explain(None, place)

    def ended(
        self,
        trial: TrialId | None,
        place: GpuAllocation,
        verdict: Verdict,
        step: int | None,
        now: float,
    ) -> bool:
        """Returns whether the trial is to run again elsewhere, at no cost."""
        gpus = place.names
        self._attempts.update(gpus)
        # An assertion in a kernel is always about the user's data.
        is_assertion = "device-side assert" in str(verdict.reason)
        if verdict.outcome is Outcome.DEVICE_FAULT and not is_assertion:
            return bool(gpus) and self._on_fault(trial, place, _Fault(gpus, verdict, step), now)
        if verdict.outcome is Outcome.COMPLETE:
            for gpu in gpus:
                del self._in_a_row[gpu]
        if trial is not None and (faults := self._open.get(trial)):
            reached = faults[-1].step
            got_further = step is not None and (reached is None or step > reached)
            if verdict.outcome is Outcome.COMPLETE or got_further or faults[-1].verdict.broken_gpu:
                self._explain(trial, place)
        return False

    def forget(self, trial: TrialId) -> None:
        """The trial has ended."""
        self._open.pop(trial, None)
        self._unmoved.discard(trial)

    def _on_fault(
        self, trial: TrialId | None, place: GpuAllocation, fault: _Fault, now: float
    ) -> bool:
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
        del self._open[trial]
        self._unmoved.discard(trial)
        if trial is not None:
            self._own_faults.add(trial)
        return False

    def _explain(self, trial: TrialId | None, place: GpuAllocation) -> None:
        """The trial has worked in that place, so its earlier faults count against their GPUs."""
        self._unmoved.discard(trial)
        for fault in self._open.pop(trial, ()):
            if not fault.gpus.isdisjoint(place.names) or fault.gpus <= self.set_aside:
                continue
            self._in_a_row.update(fault.gpus)
            # A GPU that takes one process at a time is "busy" now and then, and still sound.
            if fault.verdict.broken_gpu and "busy" not in str(fault.verdict.reason):
                self._hardware_faults.update(fault.gpus)
            if faulty := sorted(filter(self._is_faulty, fault.gpus - self.set_aside)):
                self.set_aside.update(faulty)
                self.notices[f"aside {faulty}"] = (
                    f"no longer using GPU {' and '.join(faulty)}: trials that failed there ran "
                    f"well elsewhere ({fault.verdict.reason}); check it with `sweep doctor`"
                )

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
        self.notices["last"] = (
            f"GPU {' and '.join(sorted(place.names))} {what}, but the sweep has no other and goes "
            "on using it; check it with `sweep doctor`"
        )
