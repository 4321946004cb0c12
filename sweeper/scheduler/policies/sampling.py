"""Proposes trials without end, and leaves their parameters to the sampler."""

from __future__ import annotations

import itertools
from collections.abc import Iterator

from sweeper.scheduler import policy as p
from sweeper.scheduler.specs import TrialSpec
from sweeper.study.record import SAMPLED, Outcome

RANDOM_AFTER_SKIPS = 10


class SampledTrials(p.Policy):
    """Draws at random for as long as the sampler keeps to what is known not to fit in memory."""

    def __init__(self) -> None:
        self._skips_in_a_row = 0

    def propose(self, sweep: p.Sweep) -> Iterator[TrialSpec]:
        is_stuck = self._skips_in_a_row >= RANDOM_AFTER_SKIPS
        return itertools.repeat(TrialSpec(SAMPLED, at_random=is_stuck))

    def hear(self, news: p.News, sweep: p.Sweep) -> tuple[()]:
        if isinstance(news, p.TrialChanged) and (outcome := news.trial.record.outcome).has_ended:
            self._skips_in_a_row = self._skips_in_a_row + 1 if outcome is Outcome.SKIPPED else 0
        return ()
