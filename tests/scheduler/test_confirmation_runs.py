"""A confirmation on the search's own scheduler."""

import itertools
import json
import random
import signal
from collections import Counter
from pathlib import Path

import pytest

from sweeper import ConfigError
from sweeper.analysis.verdict import read_confirmed
from sweeper.scheduler.messages import Signalled
from tests.scheduler.in_memory import FakeLauncher

SETTINGS = {"space": {"x": [1, 2, 3, 4, 5]}, "enqueue": [{"x": 4}, {"x": 5}, {"x": 2}]}
SETTINGS |= {"n_trials": 2, "confirm": {"top": 1, "seeds": 3}}


def noisy(trial):
    yield 1
    return trial.params["x"] + random.Random(trial.seed).gauss(0, 0.01)


def during_the_confirmation(act, runs=(0,)):
    def objective(trial):
        if trial.seed and trial.number in runs:
            act(trial)
        return noisy(trial)

    return objective


def test_a_cluster_keeps_its_slots_between_the_search_and_its_confirmation(sweeps):
    sweeps.on_cluster, wanted = True, []
    objective = during_the_confirmation(lambda trial: wanted.extend(sweeps.slots_wanted))
    sweeps.run(objective, **SETTINGS, n_jobs=3)
    assert min(wanted) >= 3 and sweeps.slots_wanted[-1] == 0


def test_the_runs_of_a_seed_keep_their_order_whichever_process_loads_first(sweeps, monkeypatch):
    start, start_ups = FakeLauncher.start, itertools.cycle([0.5, 0.1])

    def start_unevenly(launcher, order, allocation):
        sweeps.start_up = next(start_ups)
        start(launcher, order, allocation)

    monkeypatch.setattr(FakeLauncher, "start", start_unevenly)
    sweeps.run(noisy, **SETTINGS | {"confirm": {"top": 2, "seeds": 2}}, n_jobs=2)
    assert [run.params["x"] for run in sweeps.runs] == [4, 5, 4, 5]


@pytest.mark.parametrize(("command", "best"), [(("add", "x=1"), 1), (("set", "n_trials=3"), 2)])
def test_a_confirmation_plans_again_when_the_search_has_been_steered_on(sweeps, command, best):
    trials = sweeps.run(during_the_confirmation(lambda _: sweeps.steer(*command)), **SETTINGS)
    assert [trial.params["x"] for trial in trials] == [4, 5, best]
    assert Counter(run.params["x"] for run in sweeps.runs) == {4: 3, best: 3}
    assert read_confirmed(sweeps.study).to_json()["winner"] == 2
    assert sweeps.study.state == "finished"


@pytest.mark.parametrize("n_jobs", [1, 2])
def test_an_edit_during_a_confirmation_makes_the_earlier_runs_again(sweeps, n_jobs):
    objective = during_the_confirmation(lambda _: sweeps.edit("new"), runs=[1])
    trials = sweeps.run(objective, **SETTINGS, n_jobs=n_jobs)
    counted = read_confirmed(sweeps.study).runs.values()
    [source] = {run.record.source for run in counted}
    assert len(counted) == 3 and source != trials[0].record.source
    assert len(sweeps.runs) == 5
    assert sum("made again" in notice for notice in sweeps.notices) == 1


def test_code_that_keeps_changing_gets_no_verdict(sweeps):
    objective = during_the_confirmation(lambda trial: sweeps.edit(trial.number), runs=range(99))
    assert "a verdict needs one version" in sweeps.doubt(objective, **SETTINGS)
    assert read_confirmed(sweeps.study) is None
    sweeps.run(noisy, **SETTINGS)
    assert len({run.record.source for run in read_confirmed(sweeps.study).runs.values()}) == 1


def test_a_parameter_that_is_the_seed_gets_the_fresh_seeds(sweeps):
    def objective(trial):
        return trial.params["x"] + trial.params["seed"] / 2**40

    space = {"x": [1, 2], "seed": [7, 8]}
    sweeps.run(objective, space=space, sampler="grid", confirm={"top": 2, "seeds": 2})
    confirmed = read_confirmed(sweeps.study).to_json()
    assert [each["params"] for each in confirmed["candidates"]] == [{"x": 1}, {"x": 2}]
    assert confirmed["candidates"][0]["values"] == [1 + s / 2**40 for s in confirmed["seeds"]]
    assert all(run.params["seed"] == run.record.seed for run in sweeps.runs)


def test_the_verdict_and_the_winners_files_follow_the_present_defaults(sweeps, capsys):
    def objective(trial):
        x = trial.suggest_categorical("x", [1, 2, 3, 4, 5])
        Path(trial.dir, "model").write_text(str(x))
        return x + random.Random(f"{x} {trial.seed}").gauss(0, 0.01)

    def confirmed_with(x):
        confirm = {"top": 1, "seeds": 3}
        sweeps.run(objective, n_trials=2, enqueue=[{"x": 3}], defaults={"x": x}, confirm=confirm)
        confirmed = read_confirmed(sweeps.study).to_json()
        winner = json.loads((sweeps.folder / "winner.json").read_text())
        assert (sweeps.folder / "winner/model").read_text() == str(winner["params"]["x"])
        return confirmed["verdict"], confirmed["candidates"][-1]["params"], winner["params"]

    assert confirmed_with(1) == ("worse", {"x": 1}, {"x": 1})
    assert confirmed_with(5) == ("better", {"x": 5}, {"x": 1})
    assert confirmed_with(1) == ("worse", {"x": 1}, {"x": 1})
    capsys.readouterr()
    sweeps.run(objective, n_trials=1, enqueue=[{"x": 3}])
    summary = capsys.readouterr().out
    assert "for your earlier defaults, no longer holds" in summary
    assert "These are your defaults" not in summary


def test_defaults_that_the_search_has_not_run_are_not_confirmed(sweeps):
    sweeps.run(noisy, space=SETTINGS["space"], n_trials=1, defaults={"x": 1})
    with pytest.raises(ConfigError, match="has not run these `defaults`"):
        sweeps.sweeper(noisy, space=SETTINGS["space"], defaults={"x": 2}).confirm()


COMMAND = {"command": "python train.py {x}", "metric": "loss", "space": {"x": [1, 2, 3]}}
COMMAND |= {"sampler": "grid", "confirm": {"top": 3, "seeds": 4}}


def training(curve, seconds=60):
    def objective(trial):
        yield seconds
        return (yield from trial.train(curve(trial.params["x"], trial.seed)))

    return objective


@pytest.mark.parametrize(("steps", "n_runs"), [(9, 1), (1, 6)])
def test_runs_that_are_copies_stop_the_confirmation_and_the_advice_works(sweeps, steps, n_runs):
    unseeded = training(lambda x, seed: [(x + 1) ** -1.3 / step for step in range(1, steps + 1)])
    assert "\n  --seed {seed}\n" in sweeps.doubt(unseeded, **COMMAND)
    assert [run.outcome for run in sweeps.runs] == ["doubted"] * n_runs
    trials = sweeps.run(noisy, **COMMAND | {"command": "python train.py {x} --seed {seed}"})
    assert len(trials) == 3 and not read_confirmed(sweeps.study).result.may_ignore_seed


@pytest.mark.parametrize(
    "objective",
    [
        training(lambda x, seed: [x + 1 + seed / 2**32, x + 0.5, x]),
        training(lambda x, seed: [0]),
        training(lambda x, seed: [x], seconds=0),
    ],
    ids=["only the ends tie", "all tie", "cheap"],
)
def test_ties_and_a_cheap_objective_do_not_stop_a_confirmation(sweeps, objective):
    sweeps.run(objective, **COMMAND)
    assert read_confirmed(sweeps.study)


def test_ctrl_c_in_a_confirmation_gives_one_way_to_go_on(sweeps, capsys):
    def interrupt(trial):
        sweeps.coordinator._handle([Signalled(signal.SIGINT)])

    with pytest.raises(KeyboardInterrupt):
        sweeps.run(during_the_confirmation(interrupt, runs=[1]), **SETTINGS)
    told = "\n".join([*sweeps.notices, *capsys.readouterr()])
    assert told.count("To go on") == 1 and "The confirmation is unfinished" in told
