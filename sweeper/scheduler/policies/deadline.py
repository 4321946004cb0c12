"""Keeps a `budget` of time when trials do not come to a report at which they could be paused."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from sweeper.diagnosis import Verdict
from sweeper.formatting import show_duration
from sweeper.scheduler import messages as m
from sweeper.scheduler import policy as p
from sweeper.scheduler.ledger import Training
from sweeper.scheduler.policies.budgeted import BudgetedSearch
from sweeper.scheduler.specs import SEARCH
from sweeper.scheduler.states import Attempt, AttemptPhase
from sweeper.study.record import Outcome
from sweeper.views.events import Notice

LONGEST_SILENCE = 2
"""A trial hangs if it is silent for as long as this many whole trainings take."""
FIRST_SILENCE = 1 / 4
"""Before the first result, the share of the budget that counts as that. Each stop doubles it."""
SLACK = 0.03
"""The share of the budget for which a trial may always be silent, or run past the end."""

_UNCLEAR = (
    "It may be loading or in a long first epoch, so it goes on; if it hangs, end it with"
    " `sweep cancel`, and set `stall_timeout`"
)


@dataclass
class Deadline(p.Policy):
    """Stops a trial that hangs, and at the end of the time any that is still running."""

    budget: BudgetedSearch
    _stopped: int = 0

    def hear(self, news: p.News, sweep: p.Sweep) -> Iterator[p.Order]:
        for attempt in sweep.attempts.values() if isinstance(news, m.Tick) else ():
            is_training = attempt.phase is AttemptPhase.RUNNING and not attempt.results
            if not (attempt.trial and is_training) or attempt.forced:
                continue
            match self._if_silent(attempt, sweep) or self._if_late(attempt):
                case Verdict() as verdict:
                    yield m.RuledOut(attempt.trial.id, verdict)
                case Notice() as notice:
                    yield notice

    def _if_silent(self, attempt: Attempt, sweep: p.Sweep) -> Verdict | Notice | None:
        assert attempt.trial
        budget, costs, ledger = self.budget, self.budget.costs, sweep.ledgers[attempt.study]
        silence = sweep.now - attempt.started - attempt.progress.last_time
        longest = FIRST_SILENCE * budget.total * 2**self._stopped
        if silence < (SLACK * budget.total if budget.has_result else longest):
            return None
        training = ledger.trainings[attempt.trial.id.number]
        # After its last report, a trial may evaluate or save for any length of time.
        if training.steps and ledger.is_at_end(training.number, costs.given_max_step):
            return None
        told = f"no report for {show_duration(round(silence))}"
        if budget.has_result:
            usual = costs.seconds_per_repeat()
        elif not (usual := self._seconds_seen_to_train(attempt, training)):
            return Notice(f"{attempt.trial.id}: {told}. {_UNCLEAR}", False, "budget:silent")
        # A trial that is only slow may still finish.
        share = costs.share_of_next_report(training)
        if silence < max(LONGEST_SILENCE * usual, share * budget.total):
            return None
        self._stopped += 1
        cause = "at this pace it cannot finish within `budget`"
        return Verdict(Outcome.TIMEOUT, reason=f"{told}; {cause}", cause=cause)

    def _seconds_seen_to_train(self, attempt: Attempt, training: Training) -> float:
        """What a silence is compared with before the first result, or 0 if there is nothing.

        Step 0 may come before any training, or be a command's one value. Until a trial has got
        beyond it, a hang cannot be told from a download or a long first epoch.
        """
        costs = self.budget.costs
        if not costs.ledger.furthest:
            return 0.0
        return training.timed_seconds or max(attempt.progress.last_time, costs.to_finish())

    def _if_late(self, attempt: Attempt) -> Verdict | None:
        """Without any result, going over the budget is better than ending with no model."""
        assert attempt.trial
        budget = self.budget
        is_late = budget.left() < -SLACK * budget.total
        is_optional = attempt.study == SEARCH and attempt.trial.record.may_pause
        if is_late and is_optional and budget.has_result:
            return Verdict(Outcome.CANCELLED, reason="the time of `budget` was over")
        return None
