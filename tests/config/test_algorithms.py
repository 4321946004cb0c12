import inspect

import optuna
import pytest

from sweeper.config import algorithms
from sweeper.config.algorithms import Choice, make_pruner, make_sampler
from sweeper.config.loading import settings_from
from sweeper.errors import ConfigError

pytestmark = pytest.mark.filterwarnings("error")


def draws(name, run, storage=None, count=3):
    sampler = make_sampler(Choice(name), seed=1, run=run, objectives=1)
    study = optuna.create_study(
        sampler=sampler, storage=storage, study_name="s", load_if_exists=True
    )
    study.optimize(lambda trial: trial.suggest_float("x", 0, 1), n_trials=count)
    return [trial.value for trial in study.trials]


@pytest.mark.parametrize("name", ["tpe", "random", "grid", "gp", "nsga2"])
def test_a_seed_repeats_a_run_but_a_later_run_draws_anew(name):
    assert draws(name, run=0) == draws(name, run=0)
    assert draws(name, run=1) == draws(name, run=1)
    assert not set(draws(name, run=0)) & set(draws(name, run=1))


def test_qmc_goes_on_with_its_sequence():
    storage = optuna.storages.InMemoryStorage()
    draws("qmc", run=0, storage=storage)
    assert draws("qmc", run=1, storage=storage) == draws("qmc", run=0, count=6)


def test_every_option_is_one_that_optuna_takes():
    for algorithm in (algorithms._SAMPLERS | algorithms._PRUNERS).values():
        assert (
            algorithm.options.keys() <= inspect.signature(algorithm.constructor).parameters.keys()
        )


def test_options_are_converted_and_defaults_give_way():
    sampler = {"name": "TPE", "multivariate": "no", "n_startup_trials": "5"}
    settings = settings_from({"sampler": sampler, "pruner": "percentile"}, in_python=True)
    assert settings.sampler == Choice("tpe", {"multivariate": False, "n_startup_trials": 5})
    assert isinstance(make_pruner(settings.pruner), optuna.pruners.PercentilePruner)


@pytest.mark.parametrize(
    ("key", "value", "message"),
    [
        ("sampler", "rand", "did you mean `random`"),
        ("sampler", {"name": "tpe", "n_startup": 1}, "did you mean `n_startup_trials`"),
        ("sampler", {"name": "tpe", "seed": 1}, "at the top level"),
        ("sampler", {"name": "tpe", "group": True, "multivariate": False}, "Optuna refuses"),
        ("pruner", "threshold", "needs `lower` or `upper`"),
        ("pruner", {"name": "asha", "reduction_factor": 1}, "2 or more"),
        ("pruner", {"name": "hyperband", "min_resource": 9, "max_resource": 3}, "swap them"),
    ],
)
def test_bad_options_are_found_before_anything_runs(key, value, message):
    with pytest.raises(ConfigError, match=message):
        settings_from({key: value}, in_python=True)
