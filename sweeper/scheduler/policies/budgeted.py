"""Decides how a `budget` is spent: which trial pauses, which goes on, and when a new one may start.

The method is asynchronous successive halving with pauses. A trial goes past a milestone only while
it is among the better trials that got there, and while its pace could still take it to the best
finished result. The last of the budget finishes the leaders. docs/search.md explains it at length.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence

from sweeper.diagnosis import Verdict
from sweeper.launchers.base import Crowded
from sweeper.scheduler import messages as m
from sweeper.scheduler import policy as p
from sweeper.scheduler.costs import Costs
from sweeper.scheduler.ledger import Training
from sweeper.scheduler.milestones import Milestones, level_of
from sweeper.scheduler.policies.limits import SearchLimits
from sweeper.scheduler.specs import SEARCH, Continue, TrialId, TrialSpec, Work
from sweeper.scheduler.states import Attempt, AttemptPhase
from sweeper.study.record import Outcome
from sweeper.views.events import Notice
from sweeper_workers.protocol.messages import Report

FIRST_MILESTONE = 0.015
"""No trial is judged before this share of a training."""
LAST_MILESTONE = 0.7
"""Nor after this share."""
SMALL_BUDGET = 8
"""With fewer trainings than this, a third of the trials at a milestone go on, and not half."""
RESERVE = 1.25
"""The trainings that are kept back to finish the leaders."""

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
    ) -> None:
        """`stored` is what `spending` returned in the last run."""
        self.total, self.slots, self.costs = total, slots, costs
        self.milestones = Milestones(costs, minimize=minimize)
        self._limits, self._ledger = limits, costs.ledger
        self._in_trainings = costs.unit == "trainings"
        costs.elapsed += stored.get("seconds", 0.0)
        self._used_up_total = 0.0 if self._in_trainings else stored.get("used_up", 0.0)
        """A total that an earlier run found used up. Only a larger one allows new trials."""
        self._last_tick: float | None = None
        self._next_spending = 0.0
        self._is_over = False

    def spending(self) -> dict[str, float]:
        """What is spent, by unit, as it is stored."""
        spent = {"seconds": self.costs.elapsed}
        if self._in_trainings:
            return {"trainings": round(self.costs.spent, 4), **spent}
        # A resume knows the attempts' times less exactly than their own run did, so it might
        # find room for one more trial in a sweep that has finished.
        is_used_up = not (self._ledger.running or self._can_afford_a_draw(self._left(), idle=True))
        return spent | ({"used_up": self.total} if is_used_up else {})

    def has_spare(self) -> bool:
        """Whether there is more left than is needed to finish the leaders."""
        return not self._is_ending(self._left())

    def propose(self, sweep: p.Sweep) -> Iterator[Continue]:
        drawing = _count_drawing(sweep)
        left, milestones = self._left_beside(drawing), self.milestones
        chosen: Iterator[Training] = iter(())
        if not self._may_draw(drawing) or self._is_ending(left):
            chosen = (training for training in self._finalists(left) if training.can_continue)
        elif self.costs.max_step is not None or left >= RESERVE * self.costs.to_finish():
            levels = reversed(range(len(milestones.levels)))
            paused = (t for at in levels for t in milestones.paused_at(at, self._places(at)))
            chosen = filter(milestones.keeps_pace, paused)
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
        return not self._is_failing and self._can_afford_a_draw(
            self._left_beside(drawing), idle=idle
        )

    def judge(self, attempt: Attempt, sweep: p.Sweep) -> p.Judgement | None:
        assert attempt.trial
        study, number = attempt.trial.id
        drawing = _count_drawing(sweep)
        return p.Judgement.PAUSE if study == SEARCH and self._pauses(number, drawing) else None

    def hear(self, news: p.News, sweep: p.Sweep) -> Iterator[p.Order]:
        match news:
            case p.Asked(Attempt(trial=trial), Report()) if trial and trial.id.study == SEARCH:
                self.milestones.update(self._ledger.trainings[trial.id.number])
            case p.AttemptStarted(attempt) if attempt.study == SEARCH:
                # A cluster may turn out to have more slots.
                self.slots, self._is_over = max(self.slots, len(sweep.attempts)), False
            case p.TrialChanged(trial) if trial.id.study == SEARCH:
                self.milestones.update(self._ledger.trainings[trial.id.number])
                if trial.attempt:
                    yield from (_prune(number) for number in self._hopeless())
                    yield from self._account(sweep)
            case m.Tick(all_pending=all_pending):
                last, self._last_tick = self._last_tick, sweep.now
                if not (last is None or all_pending or self._is_over):
                    self.costs.elapsed += sweep.now - last
                # With no attempt left, a slow storage must not keep the run from ending.
                if sweep.now >= self._next_spending and sweep.attempts and not self._is_over:
                    yield from self._account(sweep)
            case m.Steered(settings, slots=slots) if settings.budget:
                self.total, self.slots = settings.budget.total, slots or self.slots
            case p.Idle() if not (self._is_over or self._limits.is_timed_out):
                self._is_over = True
                yield from self._account(sweep)
            case Crowded(tokens):
                yield from self._make_room(
                    [sweep.paused[t] for t in tokens if t in sweep.paused], sweep
                )

    def _make_room(self, attempts: Sequence[Attempt], sweep: p.Sweep) -> Iterator[p.Release]:
        """Release the least promising of the attempts, unless one beside them is on its way out."""
        frozen = {
            a.trial.id.number: a for a in attempts if a.trial and a.phase is AttemptPhase.FROZEN
        }
        leaving = [
            a for a in sweep.paused.values() if a.phase is not AttemptPhase.FROZEN and not a.exited
        ]
        if frozen and not any(a.is_beside(attempts[0].launched.allocation) for a in leaving):
            worst = max((self._ledger.trainings[number] for number in frozen), key=self._standing)
            yield p.Release(frozen[worst.number])

    def _account(self, sweep: p.Sweep) -> Iterator[p.Order]:
        self._next_spending = sweep.now + _SPENDING_INTERVAL
        yield from (Notice(text, key=f"budget:{key}") for key, text in self._warnings())
        yield m.StoreSpending(SEARCH, self.spending())

    # What is left

    def _committed(self, training: Training, asking: int | None) -> float:
        """The trainings that a running trial will spend before it can next be paused."""
        # An objective that never asks whether to pause runs to its end.
        can_pause = training.may_pause and (self._ledger.pauses or asking is not None)
        return self.costs.to_next_report(training) if can_pause else self.costs.to_finish(training)

    def _left(self, asking: int | None = None) -> float:
        """The budget that is neither spent nor committed to a running trial but `asking`."""
        left = self.total - self.costs.spent + 1e-9
        others = (self._ledger.trainings[n] for n in self._ledger.running if n != asking)
        return left - sum(self._committed(each, asking) for each in others if self._in_trainings)

    def _left_beside(self, drawing: int) -> float:
        """`drawing` is the number of new trials that have a slot, but have not yet begun."""
        each = self.costs.to_first_report if self._ledger.pauses else self.costs.to_finish()
        return self._left() - drawing * each * self._in_trainings

    @property
    def _is_failing(self) -> bool:
        """Trials that fail before they report cost nothing, and must not be drawn without end."""
        ledger = self._ledger
        failures = ledger.failures if self.costs.max_step is None else len(ledger.silent_failed)
        return self._in_trainings and failures >= max(20, 5 * self.total)

    @property
    def _has_result(self) -> bool:
        return bool(self._ledger.complete or self._ledger.silent_complete)

    def _may_draw(self, drawing: int) -> bool:
        return self._limits.has_room(drawing) and not self._is_failing

    def _can_afford_a_draw(self, left: float, *, idle: bool) -> bool:
        if self.total <= self._used_up_total:
            return False
        if idle and not self._has_result:
            # Until one trial has run to its end, a budget in trainings has no size.
            return left > 1e-6 or (self._in_trainings and self.costs.max_step is None)
        worthwhile = idle or not self._ledger.pauses or not self._is_ending(left)
        return worthwhile and left >= self.costs.to_finish() and left > 1e-6

    # Who goes on

    def _places(self, level: int) -> int:
        """How many trials go on from a milestone."""
        total = self.total * (1 if self._in_trainings else self.slots)
        is_small = total < SMALL_BUDGET * self.costs.to_finish()
        return len(self.milestones.levels[level]) // (3 if is_small else 2)

    def _is_milestone(self, level: int) -> bool:
        """Whether stopping trials here saves more than starting others costs."""
        length, start_up = self.costs.length, self.costs.start_up_steps(self.slots)
        first = max(FIRST_MILESTONE * length, start_up / 2)
        return bool(first <= 2**level <= min(LAST_MILESTONE * length, length - start_up))

    def _contenders(self) -> list[Training]:
        """The unfinished trials that are most worth finishing, best first."""
        milestones = self.milestones
        trainings = [self._ledger.trainings[number] for number in self._ledger.running]
        for level in range(len(milestones.levels)):
            trainings += itertools.islice(milestones.paused_at(level), self.slots + 1)

        return sorted((each for each in trainings if each.may_pause), key=self._standing)

    def _standing(self, training: Training) -> tuple[float, int]:
        """Lower for a more promising trial."""
        if (level := level_of(training)) < 0:
            return math.inf, training.number
        # A place at a late milestone says more than the same place at an early one.
        place = (self.milestones.rank(training) + 1) / 2 ** (0.3 * level)
        return place * (1 if self.milestones.keeps_pace(training) else 10), training.number

    def _is_ending(self, left: float) -> bool:
        """Whether what is left of the budget is needed to finish trials."""
        if self.costs.max_step is None:
            return False
        # In seconds, the leader may be slower than the others.
        leader = [] if self._in_trainings else self._contenders()[:1]
        return left < RESERVE * max(map(self.costs.to_finish, [None, *leader]))

    def _finalists(self, left: float, asking: int | None = None) -> list[Training]:
        """The best trials that the rest of the budget can finish, at most one for each slot."""
        contenders, finalists, ledger = self._contenders(), [], self._ledger
        for training in contenders:
            cost = self.costs.to_finish(training)
            if self._in_trainings and training.number in ledger.running.keys() - {asking}:
                cost -= self._committed(training, asking)
            if cost <= left:
                finalists.append(training)
                left -= cost * self._in_trainings
        protected = sum(not ledger.trainings[number].may_pause for number in ledger.running)
        if not (finalists or protected or self._has_result):
            # Going over the budget is better than ending with no model.
            return sorted(contenders, key=self.costs.to_finish)[:1]
        return finalists[: max(max(self.slots, len(ledger.running)) - protected, 1)]

    def _pauses(self, number: int, drawing: int) -> bool:
        """Whether a running trial should give up its slot now."""
        training, costs = self._ledger.trainings[number], self.costs
        before = self._ledger.running[number].reports_before
        if not training.may_pause or len(training.steps) == before:
            return False
        if training.max_step and self._ledger.is_last_report(number, None):
            return False
        if not self._ledger.furthest:
            return False  # Its one value may be its result.
        if costs.max_step is None:
            if number == min(self._ledger.running):
                return False  # It finds out how long a training is.
        elif training.steps[-1] >= costs.last_step:
            return False
        left = self._left(number)
        if not self._limits.has_room(drawing) or self._is_ending(left):
            return training not in self._finalists(left, number)
        if costs.max_step is None and left < RESERVE * self._in_trainings:
            return True
        if (level := level_of(training)) == level_of(training, before):
            return False
        is_behind = self.milestones.rank(training) >= self._places(level)
        return self._is_milestone(level) and (is_behind or not self.milestones.keeps_pace(training))

    def _hopeless(self) -> list[int]:
        """The paused trials that are too far behind to be continued."""
        numbers, milestones = [], self.milestones
        for level, standings in enumerate(milestones.levels):
            # Later trials may push a trial up among the better share, but hardly this far.
            places = self._places(level) + math.sqrt(len(standings))
            for training in itertools.islice(milestones.paused_at(level), self.slots + 1, None):
                if milestones.rank(training) >= places or not milestones.keeps_pace(training):
                    numbers.append(training.number)
        return sorted(numbers)

    def _warnings(self) -> Iterator[tuple[str, str]]:
        ledger, costs = self._ledger, self.costs
        given, furthest = costs.given_max_step, ledger.furthest
        if ledger.restarts and not ledger.resumes:
            yield (
                "starts_over",
                "a paused trial was no longer frozen and started over, and the repeated steps count"
                f" against the budget: so far {ledger.redone} of {ledger.steps}. A Python objective"
                " can save with `trial.checkpoint()` before it raises TrialPruned, and load"
                " `trial.last_checkpoint`",
            )
        if given is not None and furthest > given:
            yield (
                "max_step_passed",
                f"a trial reported step {furthest}, past `max_step` ({given}), so a training costs"
                " more than the budget counts on; set `max_step` to the last step that is reported",
            )
        is_short = given is not None and ledger.complete and furthest < given
        if (
            given
            and is_short
            and (costs.last_step < given or (self._is_over and furthest < 0.9 * given))
        ):
            yield (
                "max_step_not_reached",
                f"no trial has reached `max_step` ({given}): the longest ended at step"
                f" {furthest}; set `max_step` to the last step that is reported",
            )
        if ledger.silent_complete and not ledger.starts:
            yield (
                "no_reports",
                "the objective reports no steps, so every trial is a whole training; call"
                " `trial.report` and `trial.should_prune` to get more from the budget",
            )
        if self._is_too_small():
            yield (
                "too_small",
                "the budget is too small for one training, so the sweep goes over it to finish"
                " one; raise `budget` to search",
            )

    def _is_too_small(self) -> bool:
        ledger = self._ledger
        if self.costs.max_step is None and not ledger.silent_complete:
            return not self._in_trainings and self.costs.elapsed > self.total
        # Before two reports of one attempt, start-up cannot be told from training.
        measured = self._in_trainings or ledger.timed_steps or ledger.silent_complete
        return bool(measured) and self.costs.to_finish() > self.total + 1e-9


def _count_drawing(sweep: p.Sweep) -> int:
    return sum(each.is_for_new_trial(SEARCH) for each in sweep.attempts.values())


def _prune(number: int) -> m.RuledOut:
    return m.RuledOut(TrialId(SEARCH, number), Verdict(Outcome.PRUNED))
