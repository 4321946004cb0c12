"""A training that ignores its seed is stopped, and one whose values only tie is not."""

import math
import struct

import pytest

from sweeper.analysis.verdict import read_confirmed

SEARCH = {"space": {"x": [1, 2, 3, 4]}, "sampler": "grid", "defaults": {"x": 4}, "confirm": True}


def training(curve):
    def objective(trial):
        yield 60
        return (yield from trial.train(curve(trial.params["x"], trial)))

    return objective


def as_float32(value):
    return struct.unpack("f", struct.pack("f", value))[0]


@pytest.mark.parametrize("examples", [200, pytest.param(297, marks=pytest.mark.ci)])
def test_error_rates_that_tie_on_several_seeds_get_their_verdict(sweeps, capsys, examples):
    def curve(x, trial):
        is_tied = trial.number < 12
        return [as_float32((10 * x + (0 if is_tied else trial.number % 3)) / examples)]

    sweeps.run(training(curve), **SEARCH, pruner="none")
    assert read_confirmed(sweeps.study).to_json()["verdict"] == "better"
    assert "ignores" not in capsys.readouterr().out


def test_one_finalist_may_have_no_randomness(sweeps):
    def curve(x, trial):
        return [math.log(x + 1 / step) + (x > 1) * trial.seed / 1e12 for step in range(1, 11)]

    sweeps.run(training(curve), **SEARCH, pruner="none")
    assert read_confirmed(sweeps.study).to_json()["verdict"] == "better"


def test_a_winner_and_defaults_that_never_vary_get_no_certainty(sweeps, capsys):
    sweeps.run(training(lambda x, trial: [x + (x == 2) * trial.seed / 1e9]), **SEARCH)
    told = capsys.readouterr().out
    assert "Both gave the same value on every seed" in told and "ignores" not in told


@pytest.mark.parametrize(
    ("curve", "runs"),
    [
        (lambda x, _: [round(x + 1 / step, 2) for step in (1, 2, 3)], 4),
        (lambda x, _: [math.log(x + 1) / 70], 5),
    ],
    ids=["rounded curves", "exact results"],
)
def test_copies_stop_the_confirmation_early(sweeps, curve, runs):
    assert "ignores its seed" in sweeps.doubt(training(curve), **SEARCH, pruner="none")
    assert len(sweeps.runs) == runs
