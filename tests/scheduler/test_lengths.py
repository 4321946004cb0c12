"""Trials with lengths of their own."""

import math

import optuna
import pytest

from sweeper.scheduler.ledger import Ledger
from sweeper.study.record import Outcome
from tests.scheduler.in_memory import Killed

SPACE = {"epochs": {"low": 2, "high": 9}}


def with_epochs(*epochs):
    return {"space": SPACE, "enqueue": [{"epochs": n} for n in epochs], "n_trials": len(epochs)}


def train(ledger, number, steps, max_step=None, outcome=Outcome.COMPLETE):
    """Returns the steps that were taken for its last report."""
    ledger.began(number)
    ledger.trainings[number].max_step, last = max_step, []
    for step in steps:
        ledger.reported(number, step, 1.0, step)
        last += [step] * ledger.is_last_report(number, 100)
    ledger.ended(number, outcome)
    return last


@pytest.mark.parametrize(
    ("steps", "max_step", "last"),
    [
        (range(5), 5, [4]),
        (range(1, 6), 5, [5]),
        (range(1), 1, [0]),
        (range(0, 50, 10), 50, [40]),
        (range(9, 50, 10), 50, [49]),
        (range(10, 51, 10), 55, [50]),
        (range(1, 9), 5, [5]),
        (range(1, 4), 5, []),
        (range(25, 201, 25), None, [100]),
    ],
)
def test_the_last_report_is_known_however_steps_count(steps, max_step, last):
    assert train(Ledger(), 0, steps, max_step) == last


def test_steps_from_0_are_learned_to_end_at_the_length_itself():
    ledger = Ledger()
    assert train(ledger, 0, range(4), 3) == [2, 3]
    assert train(ledger, 1, range(6), 5) == [5]
    assert ledger.final_step(7, None) == 7


def test_the_end_of_shorter_trials_is_not_that_of_a_longer_one():
    ledger = Ledger()
    train(ledger, 0, range(3), 3)
    assert ledger.final_step(8, None) == 8  # One trial may have stopped early.
    train(ledger, 1, range(3), 3)
    assert ledger.final_step(8, None) == 7
    train(ledger, 2, range(3), 8, Outcome.PAUSED)
    assert not ledger.is_at_end(2, None)


def test_the_objectives_length_wins_over_the_expression_and_outlasts_a_kill(sweeps):
    seen = []

    def objective(trial):
        seen.append(trial.max_step)
        assert (
            sweeps.coordinator.scheduler.sweep.ledgers["search"].trainings[trial.number].max_step
            == seen[-1]
        )
        if len(seen) == 2:
            trial.max_step = 50
            assert trial.max_step == 50
            raise Killed
        return 1.0

    with pytest.raises(Killed):
        sweeps.run(objective, max_step="2 * epochs", **with_epochs(3, 4))
    trials = sweeps.run(objective, max_step="2 * epochs", **with_epochs(3, 4))
    assert seen == [6, 8, 50]
    assert [each.max_step for each in Ledger.of(trials).trainings.values()] == [6, 50]
    assert [t.system_attrs["sweeper"]["max_step"] for t in sweeps.study.study.trials] == [6, 50]


def test_a_plain_number_can_be_read_but_is_not_stored(sweeps):
    (trial,) = sweeps.run(lambda trial: trial.max_step, max_step=7, n_trials=1)
    assert (trial.values, trial.record.max_step) == ((7,), None)


def test_a_confirmation_knows_the_length_too(sweeps):
    confirm = {"top": 1, "seeds": 2}
    sweeps.run(lambda trial: trial.max_step, max_step="epochs", confirm=confirm, **with_epochs(3))
    assert [run.values for run in sweeps.runs] == [(3,), (3,)]


def test_a_rare_impossible_length_fails_its_trial_and_says_why(sweeps):
    space, enqueue = {"n": {"low": 0, "high": 10**6}}, [{"n": 0}, {"n": 1}]
    bad, good = sweeps.run(lambda trial: 1, space=space, enqueue=enqueue, n_trials=2, max_step="n")
    assert (bad.outcome, good.outcome) == (Outcome.ERROR, Outcome.COMPLETE)
    assert bad.record.reason.startswith("max_step: `n` gives 0")


@pytest.mark.parametrize("first", [0, 1])
def test_no_trial_is_paused_on_its_last_report(sweeps, first):
    def objective(trial):
        for step in range(first, first + trial.params["epochs"]):
            yield 1
            trial.report(trial.number, step)
            if (yield from trial.wait_for_verdict()):
                raise optuna.TrialPruned
        return trial.number

    epochs = {"epochs": [1, 2, 4, 16]}
    trials = sweeps.run(objective, space=epochs, max_step="epochs", budget="40x", sampler="random")
    left = {
        first + trial.params["epochs"] - 1 - stretch.last_step
        for trial in trials
        for stretch in trial.record.history
        if stretch.outcome is Outcome.PAUSED
    }
    assert left and 0 not in left


def worse_and_worse(trial):
    return trial.train([trial.number + 1 / step for step in range(1, 17)])


STOPPERS = [{"budget": "6x", "max_step": 16}, {"pruner": {"name": "threshold", "upper": 1.01}}]


@pytest.mark.parametrize("stopper", STOPPERS)
def test_no_trial_is_paused_or_pruned_before_min_step(sweeps, stopper):
    trials = sweeps.run(worse_and_worse, min_step=5, n_trials=8, **stopper)
    stops = [stretch.last_step for trial in trials for stretch in trial.record.history]
    assert 5 <= min(stops) < 16


@pytest.mark.parametrize("stopper", STOPPERS)
def test_a_trial_that_is_shorter_than_min_step_runs_to_its_end(sweeps, stopper):
    trials = sweeps.run(worse_and_worse, min_step=17, n_trials=3, **stopper)
    assert [[s.outcome for s in t.record.history] for t in trials] == [[Outcome.COMPLETE]] * 3


def test_a_trial_that_diverges_stops_before_min_step(sweeps):
    def objective(trial):
        return trial.train([math.nan if trial.number else 1.0] * 9)

    _, diverged = sweeps.run(objective, min_step=8, n_trials=2)
    assert (diverged.outcome, max(diverged.reports)) == (Outcome.DIVERGED, 3)
