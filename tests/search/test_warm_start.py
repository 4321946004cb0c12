"""What is read from earlier studies, across changes of the space."""

from pathlib import Path

import pytest
from optuna.distributions import CategoricalDistribution, FloatDistribution, IntDistribution

from sweeper import ConfigError
from sweeper.config.space import Floats, Integers
from sweeper.search.warm_start import first_to_try, read_warm_start

RATE = {"rate": Floats(0, 1)}


def test_an_earlier_study_gives_its_best_and_says_what_is_wrong_with_it(sweeps):
    def objective(trial):
        rate = trial.suggest_float("rate", 0, 1)
        return float("nan") if trial.number == 0 else rate

    rates = sorted(trial.params["rate"] for trial in sweeps.run(objective, n_trials=10)[1:])
    folder, config = sweeps.folder, Path("demo.yaml")
    config.write_text("objective: train.py:objective\n")

    for path, space in [(folder, RATE), (config, {})]:
        warm = read_warm_start([path], True, space)
        assert [params["rate"] for params in warm.first] == rates[: len(warm.first)]
        assert warm.first
        assert not warm.warnings

    unrelated = read_warm_start([folder], True, {"depth": Integers(1, 3)})
    assert not unrelated.first
    assert "no parameter in common" in unrelated.warnings[0]
    with pytest.raises(ConfigError, match="set to minimize, but this sweep is set to maximize"):
        read_warm_start([folder], False, RATE)
    with pytest.raises(ConfigError, match=r"`warm_start`: .*yesterday does not exist"):
        read_warm_start([Path("yesterday")], True, RATE)


def test_earlier_winners_are_moved_into_the_present_space():
    winner = {"rate": 0.3, "decay": 0, "width": 70, "optimizer": "lion", "act": "relu", "old": 1}
    space = {
        "rate": FloatDistribution(1e-4, 0.1, log=True),
        "decay": FloatDistribution(1e-6, 1, log=True),
        "width": IntDistribution(32, 128, step=32),
        "optimizer": CategoricalDistribution(["adam", "sgd"]),
        "act": CategoricalDistribution(["gelu", "relu"]),
        "new": FloatDistribution(0, 1),
    }
    first = first_to_try([[winner]], space)
    assert first == [{"rate": 0.1, "width": 64, "act": "relu"}]


def test_several_studies_take_turns_and_no_point_is_tried_twice():
    def study(*rates):
        return [{"rate": rate} for rate in rates]

    first = first_to_try(
        [study(0.1, 0.2, 0.3), study(0.5, 0.1, 0.7)], {"rate": FloatDistribution(0, 1)}
    )
    assert [params["rate"] for params in first] == [0.1, 0.5, 0.2, 0.3]
