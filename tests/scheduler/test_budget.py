"""What the next run makes of a `budget`, from no more than the study has stored."""

import random
from collections import defaultdict
from types import SimpleNamespace

import pytest
from sweeper.scheduler.budget import Budget

from sweeper.scheduler import messages as m
from sweeper.scheduler.policies.budgeted import BudgetedSearch
from sweeper.scheduler.scheduler import Scheduler, SchedulerSettings
from sweeper_workers.protocol import messages as wire
from sweeper_workers.protocol.orders import Ended
from tests.scheduler.world import World

STEPS = 4


class Run:
    """A sweep that has run to its end, with trials whose steps take uneven times."""

    def __init__(self, total, unit, seed=0, *, reports=True, supply=None, n_trials=None):
        self.unit, self.chance, self.does_report = unit, random.Random(seed), reports
        self.reports = defaultdict(dict)
        self.budget = Budget(n_trials, search=BudgetedSearch(total, unit, None, minimize=True))
        self.world = world = World(Scheduler(SchedulerSettings(), self.budget, {}), slots=1)
        while world.alive:
            self.train(world.alive[0])
            world.tell(*[supply] if supply else [])
            world.fill_slots()
            world.work_all()
        assert world.scheduler.is_done

    def train(self, token):
        world, result = self.world, wire.Result(values=(1.0,))
        reports = self.reports[world.begin(token).number]
        for step in range(len(reports) + 1, STEPS + 1):
            world.now += self.chance.uniform(0.02, 0.1)
            world.tell(m.Tick())
            if self.does_report:
                reports[step] = self.chance.random()
                world.ask(token, wire.Report(step=step, value=reports[step]))
                if world.replies[world.ask(token, wire.ShouldPrune(rank=None))].value:
                    result = wire.Result(pruned=True)
                    break
        world.ask(token, result)
        world.exit(Ended(token=token, statuses=(0,)))
        world.work_all()

    def has_work_when_resumed(self, total):
        budget = Budget(search=BudgetedSearch(total, self.unit, None, minimize=True))
        for number, record in self.world.records.items():
            trial = SimpleNamespace(
                number=number, record=record, outcome=record.outcome, feasible=True
            )
            budget.replay(trial, self.reports[number])
        budget.restore_spending(self.budget.spending())
        return Scheduler(SchedulerSettings(), budget, {}).has_work_left


@pytest.mark.parametrize("reports", [True, False])
@pytest.mark.parametrize(("total", "unit"), [(1.05, "seconds"), (4.0, "trainings")])
def test_a_finished_budget_stays_finished_until_it_is_raised(total, unit, reports):
    runs = [Run(total, unit, seed, reports=reports) for seed in range(60)]
    assert [seed for seed, run in enumerate(runs) if run.has_work_when_resumed(total)] == []
    assert all(run.has_work_when_resumed(2 * total) for run in runs)


@pytest.mark.parametrize("limit", [{"n_trials": 2}, {"supply": m.Supply(stopped=True)}])
def test_a_sweep_that_ended_on_another_limit_keeps_the_rest_of_its_time(limit):
    assert Run(10.0, "seconds", **limit).has_work_when_resumed(10.0)
