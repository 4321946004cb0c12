"""Whole budgeted sweeps in memory, on curves that a ranking by early values gets wrong."""

import itertools
import math
import random
import statistics

import pytest

from sweeper_workers.protocol import messages as wire
from tests.scheduler.world import in_ci

X = {"x": {"low": 0.0, "high": 1.0}}


def steps_of(trials):
    return sum(len(trial.reports) for trial in trials)


def best_of(trials):
    return min((trial for trial in trials if trial.values), key=lambda trial: trial.values)


@pytest.mark.parametrize("seed", [0, in_ci(1), in_ci(2)])
def test_curves_that_start_fast_and_end_badly_do_not_win(sweeps, seed):
    def objective(trial):
        x, shares = trial.params["x"], [step / 12 for step in range(1, 13)]
        curve = [(1 - t) * (1 - x) * math.exp(-4 * t) + 0.4 * x * t**2 for t in shares]
        return (yield from trial.train(curve))

    trials = sweeps.run(objective, space=X, budget="10x", max_step=12, seed=seed)
    assert best_of(trials).params["x"] < 0.1  # The best of ten random trainings has 0.09.


@pytest.mark.ci
def test_trials_run_longer_where_their_first_values_say_nothing(sweeps):
    def steps_per_trial(name, silent):
        def objective(trial):
            chance, x = random.Random(trial.seed), trial.params["x"]
            curve = [1 + chance.gauss(0, 0.01) - (s > silent) * x * s for s in range(1, 17)]
            return (yield from trial.train(curve))

        sweeps.folder = sweeps.folder.with_name(name)
        trials = sweeps.run(objective, name=name, space=X, budget="12x", max_step=16)
        return statistics.fmean(len(trial.reports) for trial in trials)

    assert steps_per_trial("late", 5) > 1.5 * steps_per_trial("early", 0)


@pytest.mark.parametrize("told", ["epochs", in_ci(None)])
def test_each_trial_is_charged_its_own_steps_in_trainings_of_the_defaults(sweeps, told):
    def objective(trial):
        epochs, x = trial.params["epochs"], trial.params["x"]
        if not told:
            trial.ask(wire.SetMaxStep(step=epochs))
        return (yield from trial.train([x + 1 / epoch for epoch in range(1, epochs + 1)]))

    space = {**X, "epochs": {"low": 4, "high": 24}}
    told = {"max_step": told} if told else {}
    trials = sweeps.run(
        objective, space=space, budget="9x", defaults={"epochs": 8, "x": 0.5}, **told
    )
    assert 9 * 8 - 24 < steps_of(trials) <= 9 * 8
    assert sweeps.study.budget.spent == pytest.approx(steps_of(trials) / 8, abs=1e-3)
    assert all(t.values or t.last_step < t.params["epochs"] for t in trials)
    assert best_of(trials).values < trials[0].values


def test_the_unit_stays_that_of_the_first_trial_when_longer_ones_follow(sweeps):
    def objective(trial):
        length = 6 if trial.number == 0 else 12
        return (yield from trial.train([trial.params["x"] + 1 / s for s in range(1, length + 1)]))

    assert steps_of(sweeps.run(objective, space=X, budget="8x")) <= 8 * 6
    assert 8 * 6 < steps_of(sweeps.run(objective, space=X, budget="12x")) <= 12 * 6
    assert "one training of 6 steps takes about 6" in "".join(sweeps.notices)


def test_a_small_space_with_requirements_is_tried_once_before_any_repeat(sweeps):
    def objective(trial):
        return (yield from trial.train([sum(trial.params.values()) + 1 / s for s in (1, 2, 3)]))

    space = {"a": [1, 2, 3, 4], "b": {"low": 1, "high": 4}}
    trials = sweeps.run(objective, space=space, require=["a != b"], budget="12x", max_step=3)
    assert len({tuple(trial.params.values()) for trial in trials[:12]}) == 12


def test_every_point_of_a_small_space_is_finished_before_any_is_repeated(sweeps):
    def objective(trial):
        return (yield from trial.train([trial.params["a"] + 1 / step for step in range(1, 9)]))

    trials = sweeps.run(objective, space={"a": [1, 2, 3, 4, 5]}, budget="7x", max_step=8)
    assert sorted(trial.params["a"] for trial in trials[:5] if trial.values) == [1, 2, 3, 4, 5]


def test_no_trial_is_left_while_all_curves_are_still_the_same(sweeps):
    def objective(trial):
        x = trial.params["x"]
        return (yield from trial.train([-x * max(step - 4, 0) - step for step in range(1, 17)]))

    trials = sweeps.run(objective, space=X, budget="12x", max_step=16)
    assert sum(trial.last_step <= 4 for trial in trials) <= 2
    assert len(trials) > 12


def test_a_max_step_that_is_far_too_small_finishes_only_one_trial(sweeps):
    def objective(trial):
        return (yield from trial.train([trial.params["x"] + 1 / step for step in range(1, 25)]))

    assert steps_of(sweeps.run(objective, space=X, budget="4x", max_step=4)) <= 4 * 4 + 24


def timed(sweeps, objective, **settings):
    """Returns the trials, and the seconds that the sweep took."""
    began = []

    def noting(trial):
        began.append(trial.clock)
        return (yield from objective(trial))

    trials = sweeps.run(noting, space=X, **settings)
    return trials, sweeps.coordinator.launcher.time - began[0]


def tidy(trial):
    noise = random.Random(trial.seed).gauss(0, 0.01)
    return (yield from trial.train([trial.params["x"] + noise + 1 / s for s in range(1, 9)]))


def test_a_first_trial_that_downloads_for_long_does_not_end_a_budget_of_time_early(sweeps):
    def objective(trial):
        yield 70 * (trial.number == 0)
        return (yield from tidy(trial))

    trials, seconds = timed(sweeps, objective, budget="120s")
    assert 105 < seconds <= 121
    assert best_of(trials).number > 0


def test_a_download_leaves_time_for_both_the_search_and_the_confirmation(sweeps):
    def objective(trial):
        yield 90 * (trial.number == 0 and not sweeps.folder.joinpath("confirmation").exists())
        return (yield from tidy(trial))

    trials, seconds = timed(sweeps, objective, budget="200s", confirm=True)
    assert len(trials) > 3 and sweeps.runs and seconds <= 201


@pytest.mark.parametrize(
    ("number", "reports", "max_step"),
    [
        (0, 1, 8),
        in_ci(1, 0, 8),
        in_ci(0, 3, None),
        in_ci(1, 0, None),
        in_ci(1, 3, None),
        (5, 0, None),
    ],
)
def test_a_trial_that_hangs_in_silence_is_stopped_in_time_for_a_winner(
    sweeps, number, reports, max_step
):
    def objective(trial):
        if trial.number == number:
            for step in range(1, reports + 1):
                yield 1
                trial.report(1 / step, step)
            while True:
                yield 1
        return (yield from tidy(trial))

    trials, seconds = timed(sweeps, objective, budget="100s", max_step=max_step)
    assert seconds <= 101
    assert (trials[number].outcome, best_of(trials).number > 0) == ("timeout", True)


@pytest.mark.parametrize(
    "waits",
    [{1: 150, 2: 1}, {0: 1, 1: 150, 2: 1}, {1: 40, 2: 70}],
    ids=["loads for long", "a long first epoch after step 0", "slow throughout"],
)
def test_a_first_trial_that_may_be_healthy_goes_on_and_the_user_hears_of_it(sweeps, waits):
    def objective(trial):
        for step, seconds in waits.items():
            yield from itertools.repeat(1, seconds)
            trial.report(1 / (1 + step), step)
        return 0.0

    trials, _ = timed(sweeps, objective, budget="100s", max_step=8)
    assert [trial.outcome for trial in trials] == ["complete"]
    assert sum("trial 0: no report for 2" in notice for notice in sweeps.notices) == 1


@pytest.mark.parametrize("seconds", [5, 30])
def test_a_script_that_reports_often_and_evaluates_now_and_then_is_not_stopped(sweeps, seconds):
    def objective(trial):
        x = trial.params["x"]
        for step in range(1, 41):
            for _ in range(seconds if step == 20 else 1):
                yield 1 if step == 20 else 0.1
            trial.report(x + 1 / step, step)
            yield from trial.wait_for_verdict()
        return x

    trials, _ = timed(sweeps, objective, budget="140s", n_trials=6)
    assert trials[0].values
    assert "timeout" not in [trial.outcome for trial in trials]


def test_a_slow_trial_that_reports_only_at_its_end_is_stopped_only_when_the_time_is_over(sweeps):
    def objective(trial):
        for _ in range({1: 50, 3: 500}.get(trial.number, 2)):
            yield 1
        return trial.params["x"]

    trials, seconds = timed(sweeps, objective, budget="100s")
    assert [str(trial.outcome) for trial in trials] == ["complete"] * 3 + ["cancelled"]
    assert seconds <= 105


@pytest.mark.parametrize(
    ("total", "jobs", "fewest"), [in_ci(200, 1, 9), (100, 1, 4), in_ci(60, 4, 9)]
)
def test_a_budget_of_time_covers_the_confirmation(sweeps, total, jobs, fewest):
    _, seconds = timed(sweeps, tidy, budget=f"{total}s", confirm=True, n_jobs=jobs)
    assert 0.6 * total < seconds <= total + 1
    assert len(sweeps.runs) >= fewest
    assert sweeps.study.state == "finished"
    runs = len(sweeps.runs)
    sweeps.run(tidy, space=X, budget=f"{total}s", confirm=True, n_jobs=jobs)
    assert len(sweeps.runs) == runs


def test_a_time_too_short_for_a_confirmation_says_how_to_make_one(sweeps):
    _, seconds = timed(sweeps, tidy, budget="20s", confirm=True)
    assert seconds <= 21
    assert any("is not confirmed" in notice for notice in sweeps.notices)
