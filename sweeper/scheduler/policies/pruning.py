"""Spares a trial until `min_step`, prunes one that has diverged, and asks Optuna's pruner."""

from __future__ import annotations

from dataclasses import dataclass

from sweeper.scheduler import policy as p
from sweeper.scheduler.states import Attempt


@dataclass
class MinStep(p.Policy):
    """It comes before the policies that pause or prune, which are then not asked."""

    step: int

    def judge(self, attempt: Attempt, sweep: p.Sweep) -> p.Judgement | None:
        progress = attempt.progress
        is_early = (progress.last_step or progress.stored_step or 0) < self.step
        return p.Judgement.GO_ON if is_early and not progress.has_diverged else None


@dataclass
class Pruning(p.Policy):
    has_pruner: bool

    def judge(self, attempt: Attempt, sweep: p.Sweep) -> p.Judgement | None:
        if attempt.progress.has_diverged:
            return p.Judgement.PRUNE
        return p.Judgement.ASK_PRUNER if self.has_pruner else None
