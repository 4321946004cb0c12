"""What an objective finds in its process, under both start methods."""

import gzip
import json
import subprocess
import zipfile

import pytest

from sweeper import load_study
from tests.project import needs_torch, wait_until


def test_the_trial_does_all_that_optunas_does(project, start_method):
    source = """
        import math, os, sys, warnings
        import optuna, pytest, sweeper

        def objective(trial, fixed):
            assert fixed == {"two": [2]}
            assert isinstance(trial, sweeper.Trial) and isinstance(trial, optuna.trial.BaseTrial)
            assert sweeper.current_trial() is trial
            assert not {name for name in dir(optuna.Trial) if name[0] != "_"} - set(dir(trial))
            assert (os.getcwd(), os.environ["GIVEN"]) == (os.path.dirname(__file__), "yes")
            assert sys.argv == [__file__] and not list(trial.dir.iterdir())

            choices = [(1, 2), math.sin, None]
            chosen = trial.suggest_categorical("choice", choices)
            assert any(chosen is choice for choice in choices)
            assert 1e-5 <= trial.suggest_loguniform("lr", 1e-5, 1e-1) <= 1e-1
            assert trial.suggest_int("huge", 2**70, 2**70) == 2**70
            assert [*trial.params] == [*trial.distributions] == ["size", "choice", "lr", "huge"]
            with pytest.raises(ValueError):
                trial.suggest_int("lr", 1, 2)
            with pytest.warns(Warning, match="Inconsistent"):
                trial.suggest_float("lr", 1e-3, 1, log=True)

            assert trial.max_step is None
            trial.max_step = 10.0
            for bad in (0, 2.5, math.inf, math.nan, True, "3"):
                with pytest.raises((ValueError, TypeError), match="trial.max_step must be"):
                    trial.max_step = bad
            assert repr(trial.max_step) == "10"

            trial.report(math.nan, 0)
            trial.report(0.5, 1)
            with pytest.warns(Warning, match="already reported"):
                trial.report(9, 1)
            trial.set_user_attr("note", {"a": (1, 2)})
            trial.set_constraint("weight", -1)
            assert trial.user_attrs == {"note": {"a": [1, 2]}}
            assert trial.constraints == {"weight": -1}

            study = trial.study
            assert study.direction.name == "MAXIMIZE" and len(study.trials) == trial.number + 1
            if trial.number:
                assert study.best_value == 0 and study.user_attrs == {"by": 0}
                study.stop()
            study.set_user_attr("by", trial.number)
            return trial.number
    """
    project.write("train.py", source)
    project.write(
        "demo.yaml",
        f"""
        objective: train.py:objective
        objective_args: {{fixed: {{two: [2]}}}}
        direction: maximize
        env: {{GIVEN: "yes"}}
        space: {{size: [1, 2]}}
        start_method: {start_method}
        max_failures: 1
        """,
    )
    project.sweep("start", "demo.yaml")
    trials = load_study("sweeps/demo").trials
    assert [trial.value for trial in trials] == [0, 1]
    assert trials[1].intermediate_values[1] == 0.5


def test_a_trial_ends_as_a_script_would(project, start_method):
    source = """
        import atexit, ctypes, gzip, logging, sys, threading

        def objective(trial):
            global plain, packed
            plain, packed = open(trial.dir / "plain", "w"), gzip.open(trial.dir / "packed", "wt")
            plain.write("never closed"), packed.write("never closed")
            atexit.register((trial.dir / "atexit").touch)
            threading.Timer(0.1, (trial.dir / "thread").touch).start()
            print("out", end=" "), print("err", file=sys.stderr), ctypes.CDLL(None).puts(b"from C")
            logging.warning("logged")
            return 0
    """
    project.run(source, n_trials=2, start_method=start_method)
    files = project.path / "sweeps/demo/trials/0001/files"
    assert {path.name for path in files.iterdir()} == {"plain", "packed", "atexit", "thread"}
    assert (
        (files / "plain").read_bytes()
        == gzip.decompress((files / "packed").read_bytes())
        == b"never closed"
    )
    assert all(text in project.log(1) for text in ("out", "err", "from C", "logged"))
    assert "from C" not in project.last.stdout + project.last.stderr


def test_reports_and_metrics_arrive_while_the_trial_runs(project):
    source = """
        import os, time

        def objective(trial):
            trial.report(0.25, 3)
            trial.log({"acc": 0.9}, step=3)
            while not os.path.exists("go"):
                time.sleep(0.01)
            return 0
    """
    project.config(source, n_trials=1)
    sweep = project.start()
    metrics = project.path / "sweeps/demo/trials/0000/metrics.jsonl"
    wait_until(lambda: metrics.exists() and metrics.read_text().count("\n") == 2)
    lines = [json.loads(line) for line in metrics.read_text().splitlines()]
    assert [(line["attempt"], line["step"], line["metrics"]) for line in lines] == [
        (1, 3, {"value": 0.25}),
        (1, 3, {"acc": 0.9}),
    ]
    wait_until(lambda: project.trials()[0]["last_step"])  # The storage gets it a moment later.
    assert [(t["outcome"], t["last_step"]) for t in project.trials()] == [("running", 3)]
    (project.path / "go").touch()
    assert sweep.wait() == 0


@pytest.mark.slow
def test_what_a_trial_leaks_dies_with_it(project, start_method):
    source = """
        import json, os, random
        import numpy, psutil

        def objective(trial):
            trial.set_user_attr("seen", [hasattr(json, "leak"), "LEAK" in os.environ])
            trial.set_user_attr("pid", os.getpid())
            trial.set_user_attr("draws", [random.random(), numpy.random.random()])
            memory = psutil.Process().memory_info()
            json.leak, os.environ["LEAK"] = b"x" * 200_000_000, "yes"
            return memory.rss - memory.shared
    """
    count = 30 if start_method == "fork" else 3
    project.run(source, n_trials=count, start_method=start_method)
    trials = load_study("sweeps/demo").trials
    attrs = [trial.user_attrs for trial in trials]
    assert len({each["pid"] for each in attrs}) == count
    assert len({draw for each in attrs for draw in each["draws"]}) == 2 * count
    assert all(each["seen"] == [False, False] for each in attrs)
    assert max(trial.value for trial in trials) < trials[0].value + 30e6


@needs_torch
def test_a_seed_gives_the_same_draws_whether_libraries_were_preloaded_or_not(project):
    source = """
        import random

        def objective(trial):
            import numpy, torch
            assert trial.seed == 5
            return random.random() + numpy.random.random() + torch.rand(1).item()
    """
    trials = project.run(source, n_trials=7, seed=5)
    assert len({trial["values"][0] for trial in trials}) == 1


def test_sets_of_strings_have_one_order_in_every_run_and_repeat(project, monkeypatch):
    monkeypatch.delenv("PYTHONHASHSEED", raising=False)
    project.write("train.py", "print('loss', hash('label') % 10**6)")
    for n_trials in (1, 2):
        trials = project.run(command="python train.py", metric="loss", n_trials=n_trials)
    script = project.sweep("show", "sweeps/demo", 0).stdout
    repeated = subprocess.run(["sh"], input=script, capture_output=True, text=True).stdout
    assert trials[0]["values"] == trials[1]["values"] == [int(repeated.split()[-1])]


@pytest.mark.ci
def test_cores_are_shared_out_unless_the_user_has_chosen(project, monkeypatch):
    source = "import os\ndef objective(trial): return int(os.environ['OMP_NUM_THREADS'])"
    for name in ("OMP_NUM_THREADS", "MKL_NUM_THREADS"):
        monkeypatch.delenv(name, raising=False)
    assert project.run(source, n_trials=1, n_jobs=1000)[0]["values"] == [1]
    monkeypatch.setenv("OMP_NUM_THREADS", "3")
    assert project.run(source, n_trials=2, n_jobs=1000)[1]["values"] == [3]


@pytest.mark.slow
def test_the_users_modules_cannot_shadow_ours(project, start_method):
    project.write("zmq.py", "raise SystemExit('shadowed')")
    project.config("def objective(trial): return 1", n_trials=2, start_method=start_method)
    # As the `sweep` command does, this keeps the working directory off the coordinator's path.
    project.python(
        "-c", "import sys; del sys.path[0]; import sweeper.__main__", "start", "demo.yaml"
    )
    assert [trial["outcome"] for trial in project.trials()] == ["complete"] * 2


def test_archives_that_a_trial_leaves_open_are_whole_wherever_they_are_held(project, start_method):
    project.write("kept.py", "FILES = []")
    source = """
        import kept, zipfile

        def objective(trial):
            cycle = []
            cycle.append(cycle)
            for name, holder in (("kept", kept.FILES), ("cycle", cycle)):
                archive = zipfile.ZipFile(open(trial.dir / name, "wb"), "w")
                member = archive.open("member", "w")
                member.write(b"never closed")
                holder += archive, member
            return 0
    """
    project.run(source, n_trials=2, preload=["kept"], start_method=start_method)
    for name in ("kept", "cycle"):
        with zipfile.ZipFile(project.path / "sweeps/demo/trials/0001/files" / name) as archive:
            assert archive.read("member") == b"never closed"
