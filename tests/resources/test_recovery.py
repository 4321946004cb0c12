"""Sweeps that run out of real memory, under `trial_memory`."""

import json
import re

import optuna
import pytest

from sweeper import Sweeper
from tests.project import REPOSITORY

LIMIT = "100MB"
HOG = """
    import json, threading

    def exceed_limit():
        held = b"x" * 150_000_000
        threading.Event().wait()

    def note(trial, *what):
        with open(trial.dir / "notes", "a") as file:
            print(json.dumps(what), file=file)
"""


@pytest.fixture(autouse=True)
def hog(project):
    project.write("hog.py", HOG)


def notes(project, trial):
    path = project.path / trial["dir"] / "notes"
    return [tuple(json.loads(line)) for line in path.read_text().splitlines()]


def outcomes(trials):
    return [trial["outcome"] for trial in trials]


def test_a_trial_descends_and_later_trials_learn_from_it(project):
    source = """
        from hog import exceed_limit, note

        def objective(trial):
            length = trial.suggest_int("length", 1, 100)
            batch = trial.suggest_categorical("batch", [2, 4, 8])
            trial.suggest_float("lr", 0, 1)
            rung = trial.fallback("checkpointing", [False, True]), trial.micro_batch(batch)
            note(trial, *rung)
            if length * rung[1] > 10:
                exceed_limit()
            return rung[1]
    """
    asked = [(10, 4), (10, 8), (20, 2), (30, 4), (1, 8)]
    trials = project.run(
        source,
        n_trials=4,
        trial_memory=LIMIT,
        memory_grows_with=["length", "batch"],
        enqueue=[{"length": length, "batch": batch} for length, batch in asked],
    )
    assert outcomes(trials) == ["complete", "complete", "host_oom", "skipped", "complete"]
    descended, informed, hopeless, skipped, small = trials
    assert notes(project, descended) == [(False, 4), (True, 4), (True, 2), (True, 1)]
    assert descended["attempts"] == 4
    assert notes(project, informed) == [(True, 1)]
    assert notes(project, hopeless) == [(False, 2), (True, 2), (True, 1)]
    assert "trial 2 (length=20, batch=2)" in skipped["reason"]
    assert "lr" not in skipped["params"]
    assert notes(project, small) == [(False, 8)]

    project.sweep("try", "sweeps/demo", 0, "--out", "again")
    assert notes(project, {"dir": "again"}) == [(True, 1)]


@pytest.mark.slow
def test_what_does_not_fit_is_remembered_until_there_is_more_room(project):
    source = """
        from hog import exceed_limit

        def objective(trial):
            if trial.params["size"] > 1:
                exceed_limit()
            return 0
    """
    settings = {"space": {"size": {"low": 1, "high": 99}}, "memory_grows_with": ["size"]}
    settings |= {"sampler": "random", "seed": 0, "enqueue": [{"size": 1}, {"size": 2}]}
    project.run(source, n_trials=2, trial_memory=LIMIT, **settings)
    project.sweep("resume", "sweeps/demo", "--n-trials", 3)
    assert set(outcomes(project.trials())[2:-1]) == {"skipped"}
    assert project.trials()[-1]["params"] == {"size": 1}

    project.sweep("resume", "sweeps/demo", "--n-trials", 4, "--set", "trial_memory=110MB")
    assert project.trials()[-1]["outcome"] == "host_oom"


@pytest.mark.slow
@pytest.mark.parametrize("sampler", ["tpe", "grid"])
def test_a_sweep_in_which_nothing_fits_stops_and_says_so(project, sampler):
    source = """
        def objective(trial):
            raise RuntimeError("CUDA out of memory. Tried to allocate 2.00 GiB")
    """
    space = {"size": [1, 2, 3, 4]}
    trials = project.run(
        source, status=1, sampler=sampler, space=space, memory_grows_with=["size"], seed=1
    )
    assert set(outcomes(trials)) == {"gpu_oom", "skipped"}
    assert ("nothing fits" if sampler == "tpe" else "no trial completed") in project.last.stderr


def test_a_sampler_that_insists_gives_way_to_random_draws(project):
    class Largest(optuna.samplers.RandomSampler):
        def sample_independent(self, study, trial, name, distribution):
            return distribution.high

    source = """
        def objective(trial):
            if trial.suggest_int("size", 1, 9) == 9:
                raise MemoryError
            return 0
    """
    seen, config = [], project.config(source, n_trials=3, memory_grows_with=["size"])
    callbacks = [lambda study, trial: seen.append(trial.number)]
    Sweeper.from_config(config, sampler=Largest(), callbacks=callbacks).run()
    assert len(seen) == 3
    trained = [outcome for outcome in outcomes(project.trials()) if outcome != "skipped"]
    assert trained == ["host_oom", "complete", "complete"]


def test_a_leaking_trial_goes_on_from_its_checkpoints_while_it_gets_further(project):
    source = """
        from hog import exceed_limit, note

        def objective(trial):
            last = trial.last_checkpoint
            start = int((last / "step").read_text()) + 1 if last else 0
            note(trial, start, trial.micro_batch(2))
            leaked = []
            for step in range(start, 20):
                leaked.append(b"x" * 8_000_000)
                if len(leaked) > 8 or step == trial.params["wall"]:
                    exceed_limit()
                trial.report(0, step)
                with trial.checkpoint() as folder:
                    (folder / "step").write_text(str(step))
            return 0
    """
    leaky, stuck = project.run(
        source,
        n_trials=2,
        trial_memory=LIMIT,
        space={"wall": [-1, 3]},
        enqueue=[{"wall": -1}, {"wall": 3}],
        pruner="none",
    )
    assert outcomes([leaky, stuck]) == ["complete", "host_oom"]
    assert notes(project, leaky) == [(0, 2), (8, 2), (16, 2)]
    assert notes(project, stuck) == [(0, 2), (3, 2), (3, 1)]
    assert re.search(r"trial 0 gains [789] MB a step", project.last.stderr)
    assert "trial 1 gains" not in project.last.stderr
    lines = (project.path / "sweeps/demo/trials/0000/metrics.jsonl").read_text().splitlines()
    assert json.loads(lines[7])["host_memory"] > 60_000_000


def test_the_summary_points_to_the_remedies(project):
    source = """
        def objective(trial):
            if trial.number:
                raise MemoryError
            return 0
    """
    project.run(source, n_trials=3)
    for remedy in "micro_batch", "fallback", "memory_grows_with":
        assert remedy in project.last.stdout + project.last.stderr


@pytest.mark.slow
def test_a_torch_model_reaches_the_same_loss_on_a_smaller_micro_batch(project):
    settings = {
        "objective": f"{REPOSITORY / 'configs/recovery.py'}:objective",
        "space": {"batch_size": [64], "length": [512], "lr": [0.01]},
        "n_trials": 1,
        "seed": 0,
    }
    project.sweep("start", project.config(dir="whole", **settings))
    project.sweep("start", project.config(dir="limited", trial_memory="100MiB", **settings))
    (whole,), (limited,) = project.trials("whole"), project.trials("limited")
    assert whole["attempts"] == 1
    assert limited["attempts"] >= 3
    assert limited["values"] == pytest.approx(whole["values"], rel=1e-5)


@pytest.mark.ci
def test_what_the_peaks_show_to_be_too_large_is_skipped_though_nothing_has_failed(project):
    source = """
        def objective(trial):
            held = b"x" * trial.params["size"] * 10**6
            trial.report(len(held), 0)
            return 0
    """
    trials = project.run(
        source,
        n_trials=5,
        trial_memory="100MB",
        space={"size": {"low": 1, "high": 200}},
        memory_grows_with=["size"],
        enqueue=[{"size": size} for size in (10, 20, 30, 40, 200, 80)],
    )
    assert outcomes(trials) == [*["complete"] * 4, "skipped", "complete"]
    assert trials[4]["reason"].startswith("predicted to need")
