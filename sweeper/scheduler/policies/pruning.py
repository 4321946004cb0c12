"""Prunes a trial that has diverged, and leaves the others to Optuna's pruner if there is one."""

from __future__ import annotations

from dataclasses import dataclass

from sweeper.scheduler import policy as p
from sweeper.scheduler.states import Attempt


@dataclass
class Pruning(p.Policy):
    has_pruner: bool

    def judge(self, attempt: Attempt, sweep: p.Sweep) -> p.Judgement | None:
        if attempt.progress.has_diverged:
            return p.Judgement.PRUNE
        return p.Judgement.ASK_PRUNER if self.has_pruner else None
