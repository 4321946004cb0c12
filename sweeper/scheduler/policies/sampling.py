"""Proposes trials without end, and leaves their parameters to the sampler."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from dataclasses import dataclass

from sweeper.scheduler import policy as p
from sweeper.scheduler.policies.limits import SearchLimits
from sweeper.scheduler.specs import TrialSpec
from sweeper.study.record import SAMPLED

RANDOM_AFTER_SKIPS = 10


@dataclass
class SampledTrials(p.Policy):
    """Draws at random for as long as the sampler keeps to what is known not to fit in memory."""

    limits: SearchLimits

    def propose(self, sweep: p.Sweep) -> Iterator[TrialSpec]:
        is_stuck = self.limits.skips_in_a_row >= RANDOM_AFTER_SKIPS
        return itertools.repeat(TrialSpec(SAMPLED, at_random=is_stuck))
