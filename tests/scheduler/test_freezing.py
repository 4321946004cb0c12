"""What is decided about frozen trials, in whole sweeps in memory."""

import optuna
import pytest

from sweeper_workers.protocol import messages as wire
from tests.scheduler.in_memory import Killed


def trials_of(count):
    """Each trial is paused early on, and all are finished in the end."""
    listed = [{"x": (number + 1) / 10} for number in range(count)]
    space = {"x": {"low": 0.0, "high": 1.0}}
    return {"space": space, "enqueue": listed, "n_trials": count, "budget": "20x", "max_step": 8}


THREE = trials_of(3)


def curve_of(trial, length=8):
    return [trial.params["x"] + 1 / step for step in range(1, length + 1)]


def values(trials):
    return {trial.params["x"]: trial.values and round(trial.values[0], 6) for trial in trials}


def training(trial):
    return (yield from trial.train(curve_of(trial)))


WHOLE = {0.1: 0.225, 0.2: 0.325, 0.3: 0.425}


def test_a_thawed_trial_is_one_attempt_and_is_not_marked_as_resumed(sweeps):
    trials = sweeps.run(training, **THREE)
    assert values(trials) == WHOLE
    assert all(each.record.attempts == 1 and len(each.record.history) > 1 for each in trials)
    assert [each.seconds for each in trials] == [pytest.approx(8)] * 3
    assert not any(each.was_resumed for each in trials)


@pytest.mark.parametrize("answer", ["returns", "raises", "trains on"])
def test_however_a_released_trial_ends_it_stays_paused_and_starts_over(sweeps, answer):
    def objective(trial):
        for step, value in enumerate(curve_of(trial), 1):
            yield 1
            trial.report(value, step)
            if (yield from trial.wait_for_verdict()) and answer != "trains on":
                return value if answer == "returns" else 1 / 0
        return value

    sweeps.most_frozen = 0
    trials = sweeps.run(objective, **THREE)
    assert values(trials) == WHOLE
    assert all(each.record.attempts > 1 and not each.was_resumed for each in trials)


def test_a_new_curve_replaces_the_old(sweeps):
    def objective(trial):
        attempt = trial.assignment.attempt
        for step in range(1, 6 if attempt == 1 else 4):
            trial.report(10 * attempt + step, step)
        if attempt == 1:
            raise ValueError
        return 0

    [trial] = sweeps.run(objective, n_trials=1, retries=1)
    assert trial.reports == {1: 21, 2: 22, 3: 23}


def test_a_trial_that_goes_on_from_a_checkpoint_is_marked_as_resumed(sweeps):
    def objective(trial):
        trial.report(1.0, trial.assignment.attempt)
        return 1 / (trial.assignment.attempt - 1)

    [trial] = sweeps.run(objective, n_trials=1, retries=1)
    assert trial.was_resumed


@pytest.mark.parametrize("max_step", [8, 100, None])
def test_a_script_that_trains_against_the_clock_gets_all_its_time(sweeps, max_step):
    def objective(trial):
        deadline, step = trial.clock + 7.5, 0
        while trial.clock < deadline:
            yield 1
            trial.report(value := trial.params["x"] + 1 / (step := step + 1), step)
            if (yield from trial.wait_for_verdict()):
                raise optuna.TrialPruned
        return value

    settings = trials_of(6) | {"max_step": max_step}
    trials = sweeps.run(objective, **settings)
    assert {round(t.values[0] - t.params["x"], 6) for t in trials if t.values} == {0.125}
    assert "harmful" in {trial.record.freezing for trial in trials}
    assert sum("No trial is kept frozen" in notice for notice in sweeps.notices) == 1


def test_a_script_that_stops_early_by_itself_is_checked_once_and_stays_frozen(sweeps):
    def objective(trial):
        return (yield from trial.train(curve_of(trial, round(15 + 20 * trial.params["x"]))))

    trials = sweeps.run(objective, **THREE | {"max_step": 32})
    assert all(trial.values for trial in trials)
    assert [t.record.freezing for t in trials if t.record.attempts > 1] == ["harmless"]


def test_a_failure_just_after_a_thaw_costs_no_retry(sweeps):
    def objective(trial):
        for step, value in enumerate(curve_of(trial), 1):
            yield 1
            trial.report(value, step)
            before = trial.clock
            if (yield from trial.wait_for_verdict()):
                raise optuna.TrialPruned
            if trial.clock > before:
                raise TimeoutError("the server has closed the connection")
        return value

    trials = sweeps.run(objective, **THREE)
    assert values(trials) == WHOLE
    assert not any(trial.record.retries for trial in trials)


def test_a_trial_whose_files_went_while_it_was_frozen_runs_again_and_freezing_ends(sweeps):
    saved = []

    def objective(trial):
        saved[:] = [trial]  # Each deletes the checkpoints that it finds, and loads its own last.
        value = yield from training(trial)
        if saved[0] is not trial:
            raise FileNotFoundError("3.pkl")
        return value

    trials = sweeps.run(objective, **THREE)
    assert values(trials) == WHOLE
    assert sum("files that trials share" in notice for notice in sweeps.notices) == 1


def test_a_late_failure_that_also_comes_without_a_pause_is_checked_once(sweeps):
    def objective(trial):
        value = yield from training(trial)
        return value if trial.number == 0 else 1 / 0

    trials = sweeps.run(objective, **THREE)
    assert [trial.outcome.value for trial in trials] == ["complete", "error", "error"]
    assert sum(trial.record.attempts - 1 for trial in trials) == 1


def test_running_out_of_memory_beside_frozen_trials_is_tried_again_without_them(sweeps):
    def objective(trial):
        if sweeps.coordinator.launcher.frozen and trial.number == 2:
            raise MemoryError
        return (yield from training(trial))

    trials = sweeps.run(objective, **THREE)
    assert values(trials) == WHOLE
    assert not trials[2].record.misfits


def test_cancel_ends_a_frozen_trial(sweeps):
    def objective(trial):
        if trial.number == 1:
            assert sweeps.study.trials[0].frozen_memory == 2**20
            sweeps.steer("cancel", trial=0)
        return (yield from training(trial))

    outcomes = [trial.outcome for trial in sweeps.run(objective, **THREE)]
    assert outcomes == ["cancelled", "complete", "complete"]


def test_after_a_kill_the_steps_since_a_thaw_still_count(sweeps):
    def objective(trial):
        for step, value in enumerate(curve_of(trial), 1):
            yield 1
            trial.ask(wire.Report(step=step, value=value))
            trained.append(step)
            if step == 7 and trained.count(7) == 1:
                raise Killed
            if (yield from trial.wait_for_verdict()):
                raise optuna.TrialPruned
        return value

    trained = []
    with pytest.raises(Killed):
        sweeps.run(objective, **THREE)
    assert not any(trial.frozen_memory for trial in sweeps.study.trials)
    assert values(sweeps.run(objective, **THREE)) == WHOLE
    assert sweeps.study.budget.spent == pytest.approx(len(trained) / 8)
    assert not any("with no `budget`" in notice for notice in sweeps.notices)
