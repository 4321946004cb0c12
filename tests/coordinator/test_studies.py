"""The Python API with real trials. tests/scheduler/test_studies.py has the decisions."""

import optuna
import pytest
from optuna.trial import TrialState

from sweeper import ConfigError, Sweeper, SweepFailed

SOURCE = """
import time

def bowl(trial):
    x, y = trial.suggest_float("x", -1, 1), trial.suggest_int("y", 0, 9)
    return x * x + y

def declared(trial):
    return sum(trial.params.values())

def slow(trial):
    time.sleep(0.2)
    return 0

def given(trial, weights):
    return weights[0, 1]

def broken(trial):
    raise KeyError("typo")
"""


@pytest.fixture
def sweep(project):
    project.write("train.py", SOURCE)

    def sweep(objective, **settings):
        return Sweeper(f"train.py:{objective}", **{"quiet": True, **settings}).run()

    return sweep


def params_of(study):
    return [trial.params for trial in study.trials]


def test_a_seeded_sweep_draws_what_optuna_draws(sweep):
    ours = sweep(
        "bowl", study=optuna.create_study(sampler=optuna.samplers.TPESampler(seed=3)), n_trials=14
    )
    plain = optuna.create_study(sampler=optuna.samplers.TPESampler(seed=3))
    plain.optimize(
        lambda t: t.suggest_float("x", -1, 1) ** 2 + t.suggest_int("y", 0, 9), n_trials=14
    )
    assert params_of(ours) == params_of(plain)


@pytest.mark.ci
def test_a_changed_grid_counts_the_points_that_are_left(sweep, capsys):
    sweep("declared", name="grid", sampler="grid", space={"a": {"low": 1, "high": 3}})
    sweep("declared", name="grid", sampler="grid", space={"a": {"low": 3, "high": 4}}, quiet=False)
    assert "grid: 4 trials in sweeps/grid, 3 done" in capsys.readouterr().err


def test_an_exception_in_a_callback_reaches_the_caller_and_loses_nothing(sweep, project):
    with pytest.raises(ZeroDivisionError):
        sweep("slow", name="demo", n_jobs=2, n_trials=4, callbacks=[lambda study, trial: 1 / 0])
    assert project.status()["state"] == "interrupted"
    assert "complete" in [trial["outcome"] for trial in project.trials()]
    assert len(sweep("slow", name="demo", n_trials=4).get_trials(states=[TrialState.COMPLETE])) == 4


def test_a_named_objectives_arguments_arrive_as_they_were_given(sweep):
    assert sweep("given", objective_args={"weights": {(0, 1): 7}}, n_trials=1).best_value == 7


def test_a_timeout_ends_a_sweep_that_has_no_budget(sweep, project):
    sweep("bowl", name="demo", n_trials=1)
    sweep("bowl", name="demo", timeout=0.5)
    status = project.status()
    assert (status["state"], status["n_trials"]) == ("finished", None)


def test_a_sweep_with_no_result_fails_and_hands_over_its_study(sweep):
    with pytest.raises(SweepFailed, match=r"no trial completed.*KeyError") as caught:
        sweep("broken", n_trials=2)
    assert len(caught.value.study.trials) == 2


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"study": optuna.create_study(), "sampler": "tpe"}, "sampler: `study` has its own"),
        ({"study": "name"}, "must be an optuna.Study"),
        ({"callbacks": [1]}, "callbacks: must be a list of functions"),
        ({"catch": (ValueError,)}, "remove it"),
    ],
)
def test_bad_keywords_are_refused_before_anything_is_made(project, settings, message):
    with pytest.raises(ConfigError, match=message):
        Sweeper(len, **settings)
    assert not list(project.path.iterdir())
