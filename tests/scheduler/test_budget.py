"""What the next run makes of a `budget`, from no more than the study has stored."""

import random

import pytest

from sweeper.scheduler import messages as m
from sweeper.scheduler.specs import SEARCH
from sweeper_workers.protocol import messages as wire
from tests.scheduler.world import World, in_ci

STEPS = 4


class Run(World):
    """A sweep that has run to its end, with trials whose steps take uneven times."""

    def __init__(self, total, unit, seed=0, *, reports=True, survey=None, n_trials=None):
        super().__init__(n_trials, budget=(total, unit, None))
        self.unit, self.chance, self.does_report = unit, random.Random(seed), reports
        while not self.scheduler.is_done:
            self.fill_slots()
            self.work_all()
            for token in list(self.alive):
                self.train(token)
                self.tell(*[survey] if survey else [])

    def train(self, token):
        result = wire.Result(values=(1.0,))
        reports = self.stored.reports[self.begin(token).number]
        for step in range(len(reports) + 1, STEPS + 1):
            self.now += self.chance.uniform(0.02, 0.1)
            self.tell(m.Tick())
            if self.does_report:
                self.ask(token, wire.Report(step=step, value=self.chance.random()))
                if self.should_prune(token):
                    result = wire.Result(pruned=True)
                    break
        self.end(token, result)

    def has_work_when_resumed(self, total):
        return World(stored=self.stored, budget=(total, self.unit, None)).scheduler.has_work_left


@pytest.mark.parametrize("seeds", [range(8), in_ci(range(8, 60))])
@pytest.mark.parametrize("reports", [True, False])
@pytest.mark.parametrize(("total", "unit"), [(1.05, "seconds"), (4.0, "trainings")])
def test_a_finished_budget_stays_finished_until_it_is_raised(total, unit, reports, seeds):
    runs = {seed: Run(total, unit, seed, reports=reports) for seed in seeds}
    assert [seed for seed, run in runs.items() if run.has_work_when_resumed(total)] == []
    assert all(run.has_work_when_resumed(2 * total) for run in runs.values())


@pytest.mark.parametrize(
    "limit", [{"n_trials": 2}, {"survey": m.Surveyed(SEARCH, is_stopped=True)}]
)
def test_a_sweep_that_ended_on_another_limit_keeps_the_rest_of_its_time(limit):
    assert Run(10.0, "seconds", **limit).has_work_when_resumed(10.0)
