import json
import os
import shutil
import subprocess
import sys

import pytest
from optuna.distributions import IntDistribution

from sweeper.config.loading import load_config
from tests.project import needs_torch

SOURCE = "def objective(trial): return trial.suggest_float('x', 0, 1)"


@pytest.mark.slow
def test_a_study_goes_on_to_its_total_and_fresh_starts_anew(project):
    first = project.run(SOURCE, n_trials=2)
    assert "Best value" in project.last.stdout and "trial 1 complete" in project.last.stderr
    assert "already finished" in project.sweep("start", "demo.yaml").stderr
    project.sweep("start", "demo.yaml", "--n-trials", 4, "--n-jobs", 2)
    status = json.loads(project.sweep("status", "demo.yaml", "--json").stdout)
    assert (status["name"], status["state"], status["n_trials"]) == ("demo", "finished", 4)
    assert status["trials"][:2] == first
    assert status["best"]["values"] == min(trial["values"] for trial in status["trials"])
    project.sweep("start", "demo.yaml", "--fresh", "--set", "n_trials=1")
    assert len(project.trials()) == 1
    assert len(project.trials("sweeps/demo.old")) == 4


@pytest.mark.parametrize(("sets", "shown"), [((), None), (("--set", "sampler=tpe"), "tpe")])
def test_check_names_a_sampler_under_a_budget_only_if_it_will_draw(project, sweep, sets, shown):
    project.config("def objective(trial): return 0", budget="3x")
    checked = sweep("check", "demo.yaml", "--json", *sets)
    assert json.loads(checked.out)["sampler"] == shown


def test_check_prints_a_config_and_imports_and_writes_nothing(project, sweep):
    space = {"lr": {"low": 1e-5, "high": 0.1, "log": True}, "flag": ["null", None, "no", "a: b"]}
    config = project.config("raise SystemExit('imported')", space=space, trial_timeout="2m")
    printed = sweep("check", config).out
    settings = json.loads(sweep("check", config, "--json", "--set", "seed=3").out)
    assert (settings["trial_timeout"], settings["seed"], settings["dir"]) == (120, 3, "sweeps/demo")
    assert {path.name for path in project.path.iterdir()} == {"train.py", "demo.yaml"}
    assert load_config(project.write("again.yaml", printed)).space == load_config(config).space


def test_a_bad_config_exits_2_with_every_mistake_and_creates_nothing(project, sweep):
    project.write(
        "bad.yaml", "objective: nowhere.py:f\nn_trails: 3\nspace:\n  x: {low: 2, high: 1}\n"
    )
    done = sweep("start", "bad.yaml", status=2)
    assert [line.split(": ")[0] for line in done.err.splitlines()] == [
        "bad.yaml:1",
        "bad.yaml:2",
        "bad.yaml:4",
    ]
    assert not (project.path / "sweeps").exists()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("source", "told"),
    [
        ("import no_such_library", 'train.py", line 1'),
        ("def train(trial): return 1", "has no `objective`; it defines: train"),
        ("import os; os.abort()", "SIGABRT"),
    ],
)
def test_an_objective_that_cannot_be_loaded_spends_no_budget(project, source, told):
    assert project.run(source, n_trials=2, n_jobs=2, status=2) == []
    assert told in project.last.stderr
    assert len(project.run(SOURCE, n_trials=2)) == 2


def test_what_is_not_a_study_or_a_trial_is_refused_in_a_line(project, sweeps, sweep):
    project.config(SOURCE)
    sweeps.run(lambda trial: 0, n_trials=1)
    for arguments in (["status", "nowhere"], ["logs", "demo.yaml", "7"], ["try", "demo.yaml", "x"]):
        assert len(sweep(*arguments, status=2).err.splitlines()) == 1


def test_importing_the_package_or_asking_for_help_loads_no_heavy_library():
    code = """
import sys, sweeper, sweeper.cli
assert sweeper.current_trial() is None
print(*{"optuna", "pydantic", "zmq", "torch", "numpy"} & sys.modules.keys())
"""
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == ""


@needs_torch
@pytest.mark.ci
def test_the_coordinator_imports_neither_torch_nor_the_objective(project):
    project.config("import torch\ndef objective(trial): return 1", n_trials=1)
    code = """
import sys, sweeper
sweeper.Sweeper.from_config("demo.yaml").run()
assert not {"torch", "train", "ray"} & sys.modules.keys()
"""
    project.python("-c", code)


@pytest.mark.ci
def test_lists_and_mappings_as_choices_draw_no_warning_and_get_their_report(project):
    source = """
        def objective(trial):
            ballast = b"x" * 50_000_000
            trial.report(0, 0)
            return len(str(trial.params["shape"])) + trial.suggest_float("x", 0, 1)
    """
    trials = project.run(source, space={"shape": [[1, 2], {"a": 1}, None]}, n_trials=13, seed=0)
    assert "warning" not in project.last.stderr.lower()
    assert (project.path / "sweeps/demo/report.html").exists()
    assert all(trial["peak_host_memory"] > 45e6 for trial in trials)


def test_a_scale_changed_in_the_objective_is_explained_with_the_way_back(project, sweeps, sweep):
    def objective(log):
        return lambda trial: trial._suggest("b", IntDistribution(16, 32, log=log))

    sweeps.objective = objective(False)
    sweep("start", project.config(SOURCE, n_trials=1))
    sweeps.objective = objective(True)
    told = sweep("resume", sweeps.folder, "--n-trials", 3, "--set", "max_failures=1", status=1).err
    reason = sweeps.study.trials[1].record.reason
    assert 'b: was {"low": 16, "high": 32, "type": "int"}, is now' in reason
    assert "`--retry-failed` runs the 1 failed trial again" in told


def test_a_copy_that_followed_the_best_link_gets_a_link_again(project, sweeps, sweep):
    sweeps.objective = lambda trial: -trial.number
    sweep("start", project.config(SOURCE, n_trials=1))
    shutil.copytree("sweeps/demo", "copy")
    sweep("resume", "copy", "--n-trials", 2)
    assert os.readlink("copy/best") == "trials/0001/files"


def test_asking_for_gpus_where_there_are_none_is_refused(project, sweep):
    config = project.config(SOURCE, n_trials=1, gpus_per_trial=1)
    assert "set `gpus: none`" in sweep("start", config, status=2).err
    assert not (project.path / "sweeps").exists()
