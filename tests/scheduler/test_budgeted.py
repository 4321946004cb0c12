"""The budgeted search's decisions, on imagined trials whose steps each take a second."""

import functools
import heapq
import itertools
import math
import random
from dataclasses import dataclass
from types import SimpleNamespace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from sweeper.scheduler import messages as m
from sweeper.scheduler import policy as p
from sweeper.scheduler.costs import Costs
from sweeper.scheduler.ledger import Ledger
from sweeper.scheduler.policies.budgeted import BudgetedSearch
from sweeper.scheduler.policies.limits import SearchLimits
from sweeper.scheduler.specs import SEARCH, Continue, TrialId, TrialSpec
from sweeper.study.record import SAMPLED, Outcome
from sweeper_workers.protocol import messages as wire
from tests.diagnosis.clues import failed, link
from tests.scheduler.world import World, in_ci, settings_with


@dataclass
class Objective:
    length: int = 32
    first: int = 1
    """Whether steps count from 0 or from 1."""
    stride: int = 1
    saves_every: int | None = 1
    start_up: float = 0.0
    reports: bool = True
    asks: bool = True
    fails: float = 0.0
    short: float = 0.0
    """The share of the trials that end by themselves halfway."""
    most_frozen: int = 1000

    def __post_init__(self):
        self.first |= self.stride > 1

    @property
    def max_step(self):
        return self.length * self.stride - 1 + self.first


class RecordingLedger(Ledger):
    """Keeps each fact that it is told, so that a test can replay them in another order."""

    def __init__(self):
        super().__init__()
        self.facts = []
        for name in "began", "reported", "ended":
            setattr(self, name, functools.partial(self._record, getattr(Ledger, name)))

    def _record(self, method, number, *arguments, **options):
        self.facts.append((number, method, arguments, options))
        return method(self, number, *arguments, **options)


class Sweep(World):
    """Runs a search to its end, and counts for itself what that took."""

    ledger_class = RecordingLedger

    def __init__(self, objective, total, unit="trainings", slots=1, told=True, seed=0, **options):
        self.objective, self.seed, self.sign = objective, seed, options.get("sign", 1)
        self.budget = total, unit, objective.max_step if told is True else told or None
        super().__init__(slots=slots, budget=self.budget, **options)
        self.saved, self.stops, self.steps = {}, [], 0
        self.most_frozen = objective.most_frozen

    @property
    def states(self):
        return {number: str(record.outcome) for number, record in self.records.items()}

    @property
    def warnings(self):
        told = zip(map(str, self.notice_keys), self.notices, strict=True)
        return {key.removeprefix("budget:"): text for key, text in told if key != "budget"}

    def quality(self, number):
        return random.Random(f"{self.seed} {number}").random()

    def numbers(self, state):
        return [number for number, each in self.states.items() if each == state]

    def attempt(self, token, number):
        """Yields each wait in seconds, or None to wait for a thaw. Returns the result."""
        objective, quality = self.objective, self.quality(number)
        chance = random.Random(f"fate {self.seed} {number}")
        length = objective.length // (1 + (chance.random() < objective.short)) or 1
        fails_at = chance.randint(0, length - 1) if chance.random() < objective.fails else None
        yield objective.start_up
        for done in range(self.saved.get(number, 0), length):
            if done == fails_at:
                return failed(link("ValueError", "it failed"))
            yield objective.stride
            self.steps += objective.stride
            if objective.saves_every and (done + 1) % objective.saves_every == 0:
                self.saved[number] = done + 1
            if objective.reports:
                step = (done + 1) * objective.stride - 1 + objective.first
                value = self.sign * (quality + 1 / (done + 1))
                self.ask(token, wire.Report(step=step, value=value))
            asked = objective.asks and self.ask(token, wire.ShouldPrune(rank=None))
            if asked and (asked not in self.replies or token in self.woken):
                self.stops.append(done + 1)
                yield None
            if asked and self.replies[asked].value:
                return wire.Result(pruned=True)
        return wire.Result(values=(self.sign * quality,))

    def run(self, check=lambda: None):
        running, waiting, order = [], {}, itertools.count()
        self.tell(m.Tick())
        for _ in range(100_000):
            while token := self.fill_a_slot():
                if token not in waiting:
                    attempt = self.attempt(token, self.begin(token).number)
                    heapq.heappush(running, (self.now, next(order), token, attempt))
            if not (running or self.woken):
                self.work_all()
                self.tell(m.Tick())
            while self.woken:
                token = self.woken.popleft()
                heapq.heappush(running, (self.now, next(order), token, waiting.pop(token)))
            if not running:
                self.work_all()
                assert not waiting
                return self
            now, _, token, attempt = heapq.heappop(running)
            if now > self.now:
                self.now = now
                self.tell(m.Tick())
            try:
                if (seconds := next(attempt)) is None:
                    waiting[token] = attempt
                    self.work_all()
                    check()
                else:
                    heapq.heappush(running, (now + seconds, next(order), token, attempt))
            except StopIteration as end:
                self.end(token, end.value)
                check()
        raise AssertionError("the sweep does not end")

    @property
    def trainings(self):
        return self.steps / (self.objective.length * self.objective.stride)


class PausesAll(p.Policy):
    def judge(self, attempt, sweep):
        return p.Judgement.PAUSE


def search_on(ledger, total, unit, max_step, slots=1):
    limits = SearchLimits(settings_with(), [], 0.0)
    return BudgetedSearch(total, Costs(ledger, unit, max_step), limits, minimize=True, slots=slots)


def pauses(search, number):
    attempt = SimpleNamespace(trial=SimpleNamespace(id=TrialId(SEARCH, number)))
    return search.judge(attempt, p.Sweep()) is p.Judgement.PAUSE


objectives = st.builds(
    Objective,
    length=st.integers(1, 24),
    first=st.integers(0, 1),
    stride=st.sampled_from([1, 1, 50]),
    saves_every=st.sampled_from([1, 1, 3, None]),
    start_up=st.sampled_from([0.0, 0.5, 5.0]),
    reports=st.sampled_from([True, True, True, False]),
    asks=st.sampled_from([True, True, True, False]),
    fails=st.sampled_from([0.0, 0.0, 0.3]),
    short=st.sampled_from([0.0, 0.0, 0.3]),
    most_frozen=st.sampled_from([1000, 1000, 2, 0]),
)
totals = st.sampled_from([1, 1.5, 2, 3, 5, 7.5])
slots = st.sampled_from([1, 1, 2, 4, 9])
seeds = st.integers(0, 99)
quick = settings(max_examples=80, derandomize=True, deadline=None, database=None)


@quick
@given(objectives, totals, slots, st.booleans(), seeds)
def test_a_budget_in_trainings_ends_with_a_result_and_is_kept(objective, total, slots, told, seed):
    # Short first trials give the wrong length, which only a pause can make up for.
    objective.short *= told and objective.asks
    sweep = Sweep(objective, total, slots=slots, told=told, seed=seed).run()
    if objective.reports:
        costs = sweep.search.costs
        assert costs.spent == pytest.approx(sweep.trainings) or not costs.unit_length
    if not objective.fails:
        assert sweep.numbers("complete")
        # How old a checkpoint is shows only once its trial has been continued.
        repeated = slots * ((objective.saves_every or 1) - 1) / objective.length
        assert sweep.trainings <= total + repeated + 1e-9


@pytest.mark.ci
@settings(quick, max_examples=30)
@given(objectives, totals, slots, st.booleans(), seeds)
def test_a_budget_in_seconds_ends_with_a_result_and_on_time(objective, total, slots, told, seed):
    objective.short = 0
    seconds = total * (objective.length * objective.stride + objective.start_up)
    sweep = Sweep(objective, seconds, "seconds", slots, told, seed).run()
    if not objective.fails:
        assert sweep.numbers("complete")
        # A trial can be stopped only when it reports.
        assert sweep.now <= seconds + objective.stride + objective.start_up


@pytest.mark.ci
@settings(quick, max_examples=20)
@given(objectives, st.sampled_from([2, 4]), slots, st.booleans(), st.booleans(), seeds)
def test_replaying_trial_by_trial_gives_the_same_decisions(
    objective, total, slots, told, timed, seed
):
    total *= objective.length * objective.stride if timed else 1
    sweep = Sweep(objective, total, "seconds" if timed else "trainings", slots, told, seed)

    def decisions(search):
        return (
            list(search.propose(p.Sweep())),
            search.admits(TrialSpec(SAMPLED), [], p.Sweep()),
            [pauses(search, number) for number in sweep.numbers("running")],
            search._hopeless(),
            search.costs.spent,
        )

    ends = itertools.count(1)

    def check():
        # A replay takes longer the more there is, so a long sweep is checked less and less often.
        if (count := next(ends)) % (1 + count // 20) ** 2:
            return
        ledger = Ledger()
        for number, method, arguments, options in sorted(sweep.ledger.facts, key=lambda f: -f[0]):
            method(ledger, number, *arguments, **options)
        ledger.trainings = dict(sorted(ledger.trainings.items()))
        for number, training in sweep.ledger.trainings.items():
            ledger.trainings[number].is_frozen = training.is_frozen
        replayed = search_on(ledger, *sweep.budget, slots)
        replayed.costs.elapsed = sweep.now
        replayed.costs.fixed_length = sweep.search.costs.fixed_length
        assert not [*replayed.hear(m.Opened(SEARCH, "", ledger, sweep.stored.trials()), p.Sweep())]
        assert decisions(replayed) == decisions(sweep.search)

    sweep.run(check=check)


@pytest.mark.parametrize(("sign", "slots"), [in_ci(1, 1), (-1, 4)])
def test_many_trials_are_tried_the_best_is_finished_and_no_step_is_trained_twice(sign, slots):
    sweep = Sweep(Objective(saves_every=None), 10, slots=slots, sign=sign).run()
    assert len(sweep.states) >= 40
    assert min(sweep.states, key=sweep.quality) in sweep.numbers("complete")
    assert 9 < sweep.trainings <= 10
    assert len(sweep.numbers("pruned")) > len(sweep.numbers("paused")) > 0
    assert any(each.is_thawed for record in sweep.records.values() for each in record.history)
    assert sweep.steps == sum(map(len, sweep.stored.reports.values()))
    assert not sweep.warnings


def test_a_protected_trial_is_never_paused():
    sweep = Sweep(Objective(), 5)
    worst = max(range(10), key=sweep.quality)

    class Draws(p.Policy):
        def propose(self, _):
            return itertools.repeat(TrialSpec(SAMPLED, may_pause=len(sweep.records) != worst))

    sweep.scheduler.policies[-1] = Draws()
    history = sweep.run().records[worst].history
    assert [(each.outcome, each.seconds) for each in history] == [("complete", 32)]


@pytest.mark.parametrize(("total", "is_finished"), [(4, False), (8, True)])
def test_a_budget_of_eight_trainings_finishes_its_first_trial_however_poor(total, is_finished):
    seed = next(s for s in range(99) if random.Random(f"{s} 0").random() > 0.9)
    assert (Sweep(Objective(), total, seed=seed).run().states[0] == "complete") == is_finished


def test_a_larger_budget_extends_a_finished_search():
    sweep = Sweep(Objective(8), 3).run()
    drawn, sweep.search.total = len(sweep.states), 9
    assert 8 < sweep.run().trainings <= 9
    assert len(sweep.states) > drawn


def test_without_draws_the_best_paused_trial_is_finished():
    sweep = Sweep(Objective(), 10, n_trials=6).run()
    assert len(sweep.states) == 6
    assert min(sweep.states, key=sweep.quality) in sweep.numbers("complete")


@pytest.mark.ci
def test_a_slow_start_up_moves_the_first_pause_later():
    assert min(Sweep(Objective(64), 4).run().stops[10:-2]) == 1
    assert min(Sweep(Objective(64, start_up=16), 6).run().stops[4:-2]) >= 8


def test_a_start_up_that_leaves_little_to_pause_is_told():
    assert "slow_start" not in Sweep(Objective(64, start_up=16), 6).run().warnings
    assert (
        "first 48 of 64 steps" in Sweep(Objective(64, start_up=96), 6).run().warnings["slow_start"]
    )


def test_the_least_promising_frozen_trial_goes_first_and_no_trial_starts_until_it_has():
    sweep = Sweep(Objective(most_frozen=2), 10, slots=4)
    tokens = [sweep.fill_a_slot() for _ in range(4)]
    for token, value in zip(tokens, (0.1, 0.8, 0.9, 0.7), strict=True):
        sweep.begin(token)
        sweep.ask(token, wire.Report(step=1, value=value))
    sweep.search.total = 7  # Only the best third goes on.
    assert [sweep.should_prune(token) for token in tokens] == [False, None, None, None]
    assert (sweep.leaving, sweep.fill_a_slot()) == ([tokens[2]], None)
    sweep.end(tokens[2], wire.Result(values=(0.9,)))
    assert sweep.states[2] == "paused"
    assert sweep.fill_a_slot()


def test_a_frozen_trial_waits_for_its_slot_while_another_is_being_frozen_there():
    sweep = Sweep(Objective(), 10, slots=2, n_trials=3)
    first, second = (sweep.fill_a_slot() for _ in range(2))
    sweep.begin(first), sweep.begin(second)
    sweep.ask(first, wire.Report(step=1, value=0.1))
    sweep.scheduler.policies.insert(0, PausesAll())
    assert sweep.should_prune(first) is None
    del sweep.scheduler.policies[0]
    third = sweep.fill_a_slot()
    sweep.begin(third)
    sweep.ask(third, wire.Report(step=1, value=0.5))
    sweep.end(third, failed(link("ValueError", "it failed")))
    sweep.ask(second, wire.Report(step=1, value=0.9))
    # The launcher never hears of this pause, so the second keeps the slot that the first needs.
    sweep.search.slots, asked = 1, m.IncomingRequest(second, wire.ShouldPrune(rank=None))
    sweep.scheduler.handle(asked, sweep.now)
    assert second in sweep.scheduler.sweep.paused
    sweep.tell(m.SlotFree("elsewhere", seed=0))
    assert sweep.frozen == [first]


@pytest.mark.parametrize("most_frozen", [in_ci(0), 1])
def test_starting_over_is_counted_and_told(most_frozen):
    sweep = Sweep(Objective(saves_every=None, most_frozen=most_frozen), 10).run()
    assert sweep.search.costs.spent == pytest.approx(sweep.trainings)
    assert "last_checkpoint" in sweep.warnings["starts_over"]
    assert min(sweep.states, key=sweep.quality) in sweep.numbers("complete")


def test_an_objective_that_never_reports_gets_whole_trainings():
    sweep = Sweep(Objective(reports=False), 7.5, slots=3, told=False).run()
    assert list(sweep.states.values()) == ["complete"] * 7
    assert list(sweep.warnings) == ["no_reports"]


@pytest.mark.parametrize("slots", [1, 4])
@pytest.mark.parametrize("told", [16, False])
def test_a_metric_that_comes_only_at_the_end_costs_a_whole_training(slots, told):
    sweep = Sweep(Objective(length=1, first=0), 10, slots=slots, told=told).run()
    assert list(sweep.states.values()) == ["complete"] * 10


@pytest.mark.parametrize(("told", "total"), [(16, 6), in_ci(16, 10), in_ci(100, 2)])
def test_a_wrong_max_step_is_told_and_still_gives_a_result(told, total):
    sweep = Sweep(Objective(), total, told=told).run()
    assert list(sweep.warnings) == ["max_step"]
    assert sweep.numbers("complete")
    # The first result is finished even if it turns out longer than the budget has planned for.
    beyond = max(0, sweep.objective.length - told) if len(sweep.numbers("complete")) == 1 else 0
    assert sweep.steps <= total * told + beyond


@pytest.mark.parametrize(("total", "unit"), [(0.5, "trainings"), (10, "seconds")])
def test_a_budget_too_small_for_one_training_finishes_one_and_says_so(total, unit):
    sweep = Sweep(Objective(), total, unit).run()
    assert sweep.states == {0: "complete"}
    assert list(sweep.warnings) == ["too_small"]


@pytest.mark.parametrize("told", [True, False])
def test_a_sweep_whose_trials_all_fail_at_once_ends(told):
    assert len(Sweep(Objective(length=1, fails=1), 3, told=told).run().states) == 20


def test_a_trial_that_reports_nan_ranks_last():
    ledger = Ledger()
    for number, value in enumerate([math.nan, 5.0]):
        ledger.began(number)
        ledger.reported(number, 1, value, 1.0)
        ledger.ended(number, Outcome.PAUSED, 1.0)
    search = search_on(ledger, 1.1, "trainings", 20)
    assert list(search.propose(p.Sweep())) == [Continue(TrialId(SEARCH, 1))]
