"""Decides how a `budget` is spent: which trial pauses, which goes on, and when a new one may start.

At each of its milestones, a trial goes on only if no paused trial and no new one has a better
priority. The last of the budget finishes the leaders. docs/search.md explains it at length.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence

from sweeper.diagnosis import Verdict
from sweeper.launchers.base import Crowded
from sweeper.scheduler import messages as m
from sweeper.scheduler import policy as p
from sweeper.scheduler.budget_notices import budget_notices
from sweeper.scheduler.costs import Costs
from sweeper.scheduler.ledger import Training
from sweeper.scheduler.policies.limits import SearchLimits
from sweeper.scheduler.priorities import Priorities
from sweeper.scheduler.specs import SEARCH, Continue, TrialId, TrialSpec, Work
from sweeper.scheduler.states import Attempt, AttemptPhase
from sweeper.study.record import Outcome
from sweeper_workers.protocol.messages import Report

SMALL_BUDGET = 8
"""With at least this many trainings, the first trial runs to its end. It shows how a whole curve
goes for parameters that were not picked by their early values."""
FIRST_LOOKS = 3
"""So many trials get to a milestone before any goes on. A mistake that shows only between trials,
such as a shared checkpoint, is then found before a whole training is spent."""
RESERVE = 1.1
"""The trainings that are kept back to finish the leaders."""
GUESSED = 1.3
"""Where trials stop themselves, the cost of finishing one may be off by this factor."""
KEPT = 3
"""At each milestone, at least so many paused trials are not pruned."""

_SPENDING_INTERVAL = 5.0


class BudgetedSearch(p.Policy):
    """The policy behind `budget`."""

    def __init__(
        self,
        total: float,
        costs: Costs,
        limits: SearchLimits,
        *,
        minimize: bool,
        slots: int = 1,
        stored: Mapping[str, float] = {},
        runs_after: int = 0,
    ) -> None:
        """`stored` is what `spending` returned in the last run. A budget in seconds leaves time for
        `runs_after` whole trainings of a confirmation."""
        self.total, self.slots, self.costs = total, slots, costs
        costs.slots = slots
        self.priorities = Priorities(costs, minimize=minimize)
        self._runs_after = runs_after
        self._limits, self._ledger = limits, costs.ledger
        self._in_trainings = costs.unit == "trainings"
        costs.elapsed += stored.get("seconds", 0.0)
        if costs.fixed_length is None and stored and self._ledger.complete:
            # Before format 3, a training was as long as the longest trial.
            longest = self._ledger.furthest + self._ledger.offset
            costs.fixed_length = int(stored.get("length", longest))
        self._used_up_total = 0.0 if self._in_trainings else stored.get("used_up", 0.0)
        """A total that an earlier run found used up. Only a larger one allows new trials."""
        self._last_tick: float | None = None
        self._next_spending = 0.0
        self._is_over = False

    def spending(self) -> dict[str, float]:
        """What is spent, by unit, as it is stored."""
        spent = {"seconds": self.costs.elapsed}
        if length := self.costs.unit_length:
            spent["length"] = length
        if self._in_trainings:
            return {"trainings": round(self.costs.spent, 4), **spent}
        # A resume knows the attempts' times less exactly than their own run did, so it might
        # find room for one more trial in a sweep that has finished.
        is_used_up = not (self._ledger.running or self._can_afford_a_draw(self.left(), idle=True))
        return spent | ({"used_up": self.total} if is_used_up else {})

    def runs_that_fit(self) -> float:
        """How many more trainings a confirmation may run."""
        if self._in_trainings or not (seconds := self.costs.seconds_per_repeat()):
            return math.inf
        return max(self.total - self.costs.elapsed, 0) // seconds * self.slots

    def has_spare(self) -> bool:
        """Whether there is more left than is needed to finish the leaders."""
        return not self._is_ending(self.left())

    def propose(self, sweep: p.Sweep) -> Iterator[Continue]:
        drawing = _count_drawing(sweep)
        left = self._left_beside(drawing)
        chosen: Sequence[Training] = ()
        if not self._limits.has_room(drawing) or self._is_failing or self._is_ending(left):
            chosen = [training for training in self._finalists(left) if training.can_continue]
        elif len(self._ledger.trainings) + drawing < FIRST_LOOKS:
            pass
        elif (whole := self._to_run_whole()) and whole.can_continue:
            chosen = [whole]
        elif self.costs.unit_length or left >= RESERVE * self.costs.to_finish():
            chosen = self._better_than_new(left)
        return (Continue(TrialId(SEARCH, training.number)) for training in chosen)

    def admits(self, work: Work, ahead: Sequence[TrialSpec], sweep: p.Sweep) -> bool:
        if isinstance(work, Continue) or work.is_owed or work.study != SEARCH:
            return True
        if work.params or work.is_waiting or work.replaces is not None:
            return self.costs.spent < self.total
        drawing = sum(spec.study == SEARCH for spec in ahead)
        if drawing < _count_drawing(sweep):
            return True  # Its attempt was admitted when it started, and has paid for loading.
        idle = not (self._ledger.running or drawing)
        left = self._left_beside(drawing)
        return not self._is_failing and self._can_afford_a_draw(left, idle=idle)

    def judge(self, attempt: Attempt, sweep: p.Sweep) -> p.Judgement | None:
        assert attempt.trial
        study, number = attempt.trial.id
        drawing = _count_drawing(sweep)
        return p.Judgement.PAUSE if study == SEARCH and self._pauses(number, drawing) else None

    def hear(self, news: p.News, sweep: p.Sweep) -> Iterator[p.Order]:
        match news:
            case m.Opened(study, trials=trials) if study == SEARCH:
                for each in (t for t in trials if t.number in self._ledger.trainings):
                    self.priorities.place(each.number, each.drawn, each.stored.distributions)
                    self.priorities.update(each.number, each.values[0] if each.values else None)
            case m.Drawn(TrialId(study, number), params, distributions) if study == SEARCH:
                self.priorities.place(number, params, distributions)
            case p.Asked(Attempt(trial=trial), Report()) if trial and trial.id.study == SEARCH:
                self.priorities.update(trial.id.number)
            case p.AttemptStarted(attempt) if attempt.study == SEARCH:
                # A cluster may turn out to have more slots.
                self.slots, self._is_over = max(self.slots, len(sweep.attempts)), False
            case p.TrialChanged(trial) if trial.id.study == SEARCH:
                values = trial.record.values
                self.priorities.update(trial.id.number, values[0] if values else None)
                if trial.attempt:
                    for number in self._hopeless():
                        yield m.RuledOut(TrialId(SEARCH, number), Verdict(Outcome.PRUNED))
                    yield from self._account(sweep)
            case m.Tick(all_pending=all_pending):
                last, self._last_tick = self._last_tick, sweep.now
                # A budget in seconds covers the confirmation.
                is_spending = not self._is_over or bool(sweep.attempts and not self._in_trainings)
                if is_spending and not (last is None or all_pending):
                    self.costs.elapsed += sweep.now - last
                # With no attempt left, a slow storage must not keep the run from ending.
                if sweep.now >= self._next_spending and sweep.attempts and is_spending:
                    yield from self._account(sweep)
            case m.Steered(settings, slots=slots) if settings.budget:
                self.total, self.slots = settings.budget.total, slots or self.slots
            case p.Idle() if not (self._is_over or self._limits.is_timed_out):
                self._is_over = True
                yield from self._account(sweep)
            case Crowded(tokens):
                yield from self._make_room(tokens, sweep)

    def _make_room(self, tokens: Sequence[str], sweep: p.Sweep) -> Iterator[p.Release]:
        """Release the least promising of the attempts, unless one beside them is on its way out."""
        attempts = [sweep.paused[token] for token in tokens if token in sweep.paused]
        frozen = {
            a.trial.id.number: a for a in attempts if a.trial and a.phase is AttemptPhase.FROZEN
        }
        leaving = [
            a for a in sweep.paused.values() if a.phase is not AttemptPhase.FROZEN and not a.exited
        ]
        if frozen and not any(a.is_beside(attempts[0].allocation) for a in leaving):
            places = {number: place for place, number in enumerate(self.priorities.prospects)}
            yield p.Release(frozen[max(frozen, key=lambda number: places.get(number, math.inf))])

    def _account(self, sweep: p.Sweep) -> Iterator[p.Order]:
        self._next_spending = sweep.now + _SPENDING_INTERVAL
        yield from budget_notices(self.costs, self.total, self.slots, is_over=self._is_over)
        yield m.StoreSpending(SEARCH, self.spending())

    # What is left

    def _committed(self, training: Training, asking: Training | None) -> float:
        """The trainings that a running trial will spend before it can next be paused.

        The trial that is `asking` can be paused now. Seconds pass whichever trials run.
        """
        is_running = training.number in self._ledger.running
        if training is asking or not (is_running and self._in_trainings):
            return 0.0
        # An objective that never asks whether to pause runs to its end.
        can_pause = training.may_pause and (self._ledger.pauses or asking is not None)
        return self.costs.to_next_report(training) if can_pause else self.costs.to_finish(training)

    def left(self, asking: Training | None = None) -> float:
        """The budget that is neither spent nor committed to a running trial but `asking`."""
        left = self.total - self.costs.spent + 1e-9
        if not self._in_trainings:
            if not (rounds := math.ceil(self._runs_after / self.slots)):
                return left
            # The confirmation gets at most half of the time that a first download has left.
            most = (self.total - max(self._ledger.start_ups[-1:], default=0)) / 2
            return left - min(rounds * RESERVE * self.costs.seconds_per_repeat(), max(most, 0))
        others = (self._ledger.trainings[n] for n in self._ledger.running)
        return left - sum(self._committed(each, asking) for each in others)

    def _left_beside(self, drawing: int) -> float:
        """`drawing` is the number of new trials that have a slot, but have not yet begun."""
        each = self.costs.to_first_report if self._ledger.pauses else self.costs.to_finish()
        return self.left() - drawing * each * self._in_trainings

    def _over_all_slots(self, amount: float) -> float:
        """Each slot can use all of a time, whereas the slots share a number of trainings."""
        return amount if self._in_trainings else amount * self.slots

    @property
    def _is_failing(self) -> bool:
        """Trials that fail before they report cost nothing, and must not be drawn without end."""
        ledger = self._ledger
        failures = ledger.failures if self.costs.unit_length is None else len(ledger.silent_failed)
        return self._in_trainings and failures >= max(20, 5 * self.total)

    @property
    def has_result(self) -> bool:
        return bool(self._ledger.complete or self._ledger.silent_complete)

    def _can_afford_a_draw(self, left: float, *, idle: bool) -> bool:
        if self.total <= self._used_up_total:
            return False
        if idle and not self.has_result:
            # Until one trial has run to its end, a budget in trainings has no size.
            return left > 1e-6 or (self._in_trainings and self.costs.unit_length is None)
        worthwhile = idle or not self._ledger.pauses or not self._is_ending(left)
        return worthwhile and left >= self.costs.to_finish() and left > 1e-6

    # Who goes on

    def _unfinished(self) -> list[Training]:
        """Those that run or may go on, and that the model has seen, most promising first."""
        trainings = (self._ledger.trainings[number] for number in self.priorities.prospects)
        running = self._ledger.running
        return [t for t in trainings if t.may_pause and (t.can_continue or t.number in running)]

    def _better_than_new(self, left: float, asking: Training | None = None) -> list[Training]:
        """The trials whose priority beats that of a new one, best first."""
        priorities = self.priorities
        waiting = [t for t in self._unfinished() if t.can_continue or t is asking]
        able = [t for t in waiting if priorities.has_hope(t.number) and self._fits(t, left, asking)]
        if not able:
            return []
        *each, new = priorities.of(able, self._over_all_slots(left))
        # Between equals, the running trial goes on, since a pause is never quite free.
        ranked = sorted(
            zip(each, able, strict=True), key=lambda pair: (pair[0], pair[1] is not asking)
        )
        return [training for own, training in ranked if own <= new or priorities.is_exhausted]

    def _fits(self, training: Training, left: float, asking: Training | None) -> bool:
        """Whether that much of the budget can finish the trial."""
        costs = self.costs
        cost = costs.to_finish(training)
        if costs.lengths_vary:
            cost = max(cost / GUESSED**2, costs.to_next_report(training) * self._in_trainings)
        return cost - self._committed(training, asking) <= left

    def _is_ending(self, left: float) -> bool:
        """Whether what is left of the budget is needed to finish trials."""
        costs, priorities = self.costs, self.priorities
        if costs.unit_length is None:
            return False
        new, margin = costs.to_finish(), GUESSED if costs.lengths_vary else 1.0
        if left < RESERVE * margin * new:
            return True
        # The leader may be longer or slower than the others.
        leader = next(iter(self._unfinished()), None)
        if not leader or priorities.prospects[leader.number].mean >= priorities.best:
            return False
        return margin * costs.to_finish(leader) + new / 4 > left >= costs.to_finish(leader) / margin

    def _finalists(self, left: float, asking: Training | None = None) -> list[Training]:
        """The best trials that the rest of the budget can finish, at most one for each slot."""
        contenders, ledger = self._unfinished(), self._ledger
        protected = sum(not ledger.trainings[number].may_pause for number in ledger.running)
        most = max(max(self.slots, len(ledger.running)) - protected, 1)
        finalists: list[Training] = []
        for training in contenders:
            if len(finalists) < most and self._fits(training, left, asking):
                finalists.append(training)
                paid = self._committed(training, asking)
                left -= (self.costs.to_finish(training) - paid) * self._in_trainings
        if not (finalists or protected or self.has_result):
            # Going over the budget is better than ending with no model.
            running = [training for training in contenders if training.number in ledger.running]
            return sorted(running or contenders, key=self.costs.to_finish)[:1]
        return finalists

    def _pauses(self, number: int, drawing: int) -> bool:
        """Whether a running trial should give up its slot now."""
        ledger, costs = self._ledger, self.costs
        training, before = ledger.trainings[number], ledger.running[number].reports_before
        if not training.may_pause or len(training.steps) == before:
            return False
        # A trial's one value may be its result.
        if not ledger.furthest or ledger.is_last_report(number, costs.given_max_step):
            return False
        if costs.unit_length is None and number == min(ledger.running):
            return False  # It finds out how long a training is.
        left = self.left(training)
        if not self._limits.has_room(drawing) or self._is_ending(left):
            return training not in self._finalists(left, training)
        if costs.unit_length is None and left < RESERVE * self._in_trainings:
            return True
        is_early = training.steps[-1] + ledger.offset < costs.fewest_steps
        if is_early or not self.priorities.has_passed_a_milestone(training, before):
            return False
        if len(ledger.trainings) + drawing < FIRST_LOOKS:
            return True
        if training is self._to_run_whole():
            return False
        return training not in self._better_than_new(left, training)[: self.slots]

    def _to_run_whole(self) -> Training | None:
        """The first trial that has not failed, while there is no result and the budget allows."""
        total, costs, ledger = self.total, self.costs, self._ledger
        if not self._in_trainings:
            total *= self.slots / (costs.seconds_per_training() or 1e-9)
        if self.has_result or total < SMALL_BUDGET:
            return None
        able = (
            t for t in ledger.trainings.values() if t.can_continue or t.number in ledger.running
        )
        return min(able, key=lambda training: training.number, default=None)

    def _hopeless(self) -> list[int]:
        """The paused trials that are too far behind to be continued."""
        paused = [training for training in self._unfinished() if training.can_continue]
        kept = max(KEPT, self.slots + 1)
        if len(paused) <= kept or self.priorities.is_exhausted:
            return []
        # A larger budget may follow, so these are the priorities of a full one.
        *each, new = self.priorities.of(paused, self._over_all_slots(self.total))
        numbers, ahead, whole = [], Counter[int](), self._to_run_whole()
        for training, own in zip(paused, each, strict=True):
            prospect = self.priorities.prospects[training.number]
            ahead[prospect.level] += 1
            is_far = own > new + prospect.deviation / 2
            is_far |= not self.priorities.has_hope(training.number)
            if ahead[prospect.level] > kept * (1 if is_far else 4) and training is not whole:
                numbers.append(training.number)
        return sorted(numbers)


def _count_drawing(sweep: p.Sweep) -> int:
    return sum(each.spec is not None and each.study == SEARCH for each in sweep.attempts.values())
