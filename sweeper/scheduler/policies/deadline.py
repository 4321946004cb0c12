"""Keeps a `budget` of time when trials do not come to a report at which they could be paused."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from sweeper.diagnosis import Verdict
from sweeper.formatting import show_duration
from sweeper.scheduler import messages as m
from sweeper.scheduler import policy as p
from sweeper.scheduler.policies.budgeted import BudgetedSearch
from sweeper.scheduler.specs import SEARCH
from sweeper.scheduler.states import Attempt, AttemptPhase
from sweeper.study.record import Outcome

LONGEST_SILENCE = 2
"""A trial hangs if it is silent for as long as this many whole trainings take."""
FIRST_SILENCE = 1 / 4
"""Before the first result, the share of the budget that counts as that. Each stop doubles it."""
SLACK = 0.03
"""The share of the budget for which a trial may always be silent, or run past the end."""


@dataclass
class Deadline(p.Policy):
    """Stops a trial that hangs, and at the end of the time any that is still running."""

    budget: BudgetedSearch
    _stopped: int = 0

    def hear(self, news: p.News, sweep: p.Sweep) -> Iterator[m.RuledOut]:
        for attempt in sweep.attempts.values() if isinstance(news, m.Tick) else ():
            is_training = attempt.phase is AttemptPhase.RUNNING and not attempt.results
            if not (attempt.trial and is_training) or attempt.forced:
                continue
            if verdict := self._if_hanging(attempt, sweep) or self._if_late(attempt):
                yield m.RuledOut(attempt.trial.id, verdict)

    def _if_hanging(self, attempt: Attempt, sweep: p.Sweep) -> Verdict | None:
        assert attempt.trial
        budget, ledger = self.budget, sweep.ledgers[attempt.study]
        silence = sweep.now - attempt.started - attempt.progress.last_time
        if silence < SLACK * budget.total:
            return None
        training = ledger.trainings[attempt.trial.id.number]
        # After its last report, a trial may evaluate or save for any length of time.
        if training.steps and ledger.is_at_end(training.number, budget.costs.given_max_step):
            return None
        share = budget.costs.share_of_next_report(training)
        longest = FIRST_SILENCE * budget.total * 2**self._stopped
        if budget.has_result:
            longest = LONGEST_SILENCE * budget.costs.seconds_per_repeat()
        elif not training.timed_steps or silence < LONGEST_SILENCE * training.timed_seconds:
            return None  # It may be downloading its data, or report only at its end.
        # A trial that is only slow may still finish.
        if silence < longest or silence < share * budget.total:
            return None
        self._stopped += 1
        cause = "at this pace it cannot finish within `budget`"
        told = f"no report for {show_duration(round(silence))}; {cause}"
        return Verdict(Outcome.TIMEOUT, reason=told, cause=cause)

    def _if_late(self, attempt: Attempt) -> Verdict | None:
        """Without any result, going over the budget is better than ending with no model."""
        assert attempt.trial
        budget = self.budget
        is_late = budget.time_left < -SLACK * budget.total
        is_optional = attempt.study == SEARCH and attempt.trial.record.may_pause
        if is_late and is_optional and budget.has_result:
            return Verdict(Outcome.CANCELLED, reason="the time of `budget` was over")
        return None
