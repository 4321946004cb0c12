"""Samplers, pruners, limits and callbacks, in whole sweeps that start no process."""

import itertools
import pickle

import optuna
import pytest
from optuna.trial import TrialState

from sweeper import load_study
from tests.project import needs_torch


def bowl(trial):
    x, y = trial.suggest_float("x", -1, 1), trial.suggest_int("y", 0, 9)
    yield 1 + x / 2
    return x * x + y


def two(trial):
    x = trial.suggest_float("x", 0, 1)
    return x, 1 - x


def conditional(trial):
    if trial.suggest_categorical("kind", ["a", "b"]) == "a":
        return trial.suggest_float("a", 0, 1)
    return trial.suggest_int("b", 1, 5)


def declared(trial):
    yield 1
    return sum(trial.params.values())


def worsening(trial):
    for step in range(12):
        trial.report(trial.number + 1 / (1 + step), step)
        if trial.should_prune():
            raise optuna.TrialPruned()
    return trial.number


@pytest.fixture
def sweep(sweeps):
    def sweep(objective, **settings):
        return sweeps.sweeper(objective, **{"name": None, "seed": None, **settings}).run()

    return sweep


def params_of(study):
    return [trial.params for trial in study.trials]


@pytest.mark.parametrize(
    "sampler",
    [
        "random",
        pytest.param("cmaes", marks=pytest.mark.slow),
        pytest.param("qmc", marks=pytest.mark.slow),
        {"name": "tpe", "n_startup_trials": 3},
        {"name": "nsga2", "population_size": 3},
        pytest.param({"name": "gp", "n_startup_trials": 6}, marks=[needs_torch, pytest.mark.slow]),
    ],
    ids=str,
)
def test_every_sampler_spends_exactly_its_budget_in_parallel(sweep, sampler):
    study = sweep(bowl, sampler=sampler, n_trials=9, n_jobs=3)
    assert [trial.state for trial in study.trials] == [TrialState.COMPLETE] * 9
    assert all(t.value == t.params["x"] ** 2 + t.params["y"] for t in study.trials)


@pytest.mark.parametrize(
    "pruner",
    [
        "median",
        "percentile",
        "asha",
        {"name": "hyperband", "max_resource": 12},
        {"name": "threshold", "upper": 5},
    ],
    ids=str,
)
def test_every_pruner_stops_hopeless_trials_at_once(sweep, pruner):
    study = sweep(worsening, pruner=pruner, n_trials=12, name="named")
    pruned = study.get_trials(states=[TrialState.PRUNED])
    assert study.best_trial.number == 0
    assert min(trial.last_step for trial in pruned) <= 3


def test_a_seeded_sweep_repeats_exactly(sweep):
    first, second = (sweep(conditional, seed=7, n_trials=14) for _ in range(2))
    assert params_of(first) == params_of(second)
    assert {frozenset(params) - {"kind"} for params in params_of(first)} == {
        frozenset("a"),
        frozenset("b"),
    }


def test_several_objectives_give_a_front(sweep):
    study = sweep(two, direction=["minimize", "minimize"], n_trials=5)
    assert len(study.best_trials) == 5


@pytest.mark.parametrize("as_object", [False, True])
def test_a_grid_runs_each_point_once_in_parallel_and_over_two_runs(sweep, as_object):
    space = {"a": [1, 2, 3], "b": [10, 20, 30, 40]}
    sampler = optuna.samplers.GridSampler(space) if as_object else "grid"
    settings = {"space": space, "sampler": sampler, "n_jobs": 5, "name": "grid"}
    assert len(sweep(declared, n_trials=4, enqueue=[{"a": 2, "b": 30}], **settings).trials) == 4
    points = [(params["a"], params["b"]) for params in params_of(sweep(declared, **settings))]
    assert points[0] == (2, 30)
    assert sorted(points) == list(itertools.product(*space.values()))


def test_enqueued_parameters_run_first_and_only_once(sweep):
    enqueue = [{"x": 0.5, "y": 2}, {"x": 0.5, "y": 2}, {"y": 7}]
    sweep(bowl, name="queue", enqueue=enqueue, n_trials=2)
    params = params_of(sweep(bowl, name="queue", enqueue=enqueue, n_trials=5))
    assert params[:2] == enqueue[:2]
    assert (params[2]["y"], len(params), params.count(enqueue[0])) == (7, 5, 2)


def test_callbacks_see_each_ended_trial_and_can_enqueue_and_stop(sweep):
    seen = []

    def callback(study, trial):
        seen.append((trial.number, trial.state))
        if trial.number == 0:
            study.enqueue_trial({"x": 0.0, "y": 0})
        if trial.value == 0:
            study.stop()

    assert sweep(bowl, callbacks=[callback]).best_value == 0
    assert seen == [(0, TrialState.COMPLETE), (1, TrialState.COMPLETE)]


def test_no_trial_starts_once_the_target_is_met(sweep):
    enqueue = [{"x": 0.0, "y": 5}, {"x": 0.0, "y": 1}]
    assert len(sweep(bowl, target=1, enqueue=enqueue).trials) == 2


def test_the_returned_study_is_the_stored_one(sweep):
    study = sweep(bowl, name="kept", n_trials=2)
    assert (
        study.trials == load_study("sweeps/kept").trials == pickle.loads(pickle.dumps(study)).trials
    )
