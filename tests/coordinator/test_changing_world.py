"""What may happen around a sweep while it runs: to its folder, its source and its study."""

import shutil
import signal
import sys
from pathlib import Path

import pytest
from optuna.trial import TrialState

import sweeper
from tests.study.staging import HELD, contents, holding, outcomes, wait_for


def test_a_sweep_that_has_lost_its_folder_writes_nothing_more_there(project):
    project.config(HELD, n_trials=3)
    with holding(project, project.start, 1) as old:
        old.send_signal(signal.SIGSTOP)  # It must not notice before the new study is there.
        shutil.rmtree("sweeps/demo")
        project.sweep("start", "demo.yaml", "--n-trials", 1)
        before = contents("sweeps/demo")
        old.send_signal(signal.SIGCONT)
        assert old.wait() == 1
    assert contents("sweeps/demo") == before
    assert "sweeps/demo was removed, moved or replaced" in old.output()
    assert "Traceback" not in old.output()


@pytest.mark.slow
def test_a_study_whose_folder_was_renamed_resumes_from_there(project):
    project.config(HELD, n_trials=3)
    with holding(project, project.start, 1) as sweep:
        Path("sweeps/demo").rename("sweeps/other")
        assert sweep.wait() == 1
    assert "Traceback" not in sweep.output()
    assert not Path("sweeps/demo").exists()
    project.sweep("resume", "sweeps/other")
    assert outcomes(project, "sweeps/other") == ["complete"] * 3


@pytest.mark.ci
def test_an_error_of_the_system_is_one_line_and_the_study_resumes(project):
    project.config(HELD, n_trials=3)
    with holding(project, project.start, 0) as sweep:
        obstacle = project.write("sweeps/demo/trials/0001", "a file where a folder must go")
    assert sweep.wait() == 1
    assert "cannot use sweeps/demo/trials/0001/files: Not a directory" in sweep.output()
    assert "Traceback" not in sweep.output()
    obstacle.unlink()
    project.sweep("resume", "sweeps/demo")
    assert outcomes(project) == ["complete"] * 3


@pytest.mark.ci
def test_a_sweep_outlasts_a_cleaned_temporary_folder_a_broken_file_and_a_tell(project):
    project.config(HELD, n_trials=4)
    source = Path("train.py").read_text()
    project.write("hold-1", "")
    with holding(project, project.start, 0) as sweep:
        [private] = project.temporary.glob("sweeper-*/socket")
        private.parent.rename(project.temporary / "removed")  # Unlike `rmtree`, it is one step.
        project.write("train.py", "def objective(trial")
    wait_for(sweep, lambda: "no longer loads: SyntaxError" in sweep.output())
    project.write("train.py", source)
    wait_for(sweep, Path("began-1").exists)
    sweeper.load_study("sweeps/demo").tell(1, state=TrialState.PRUNED)
    assert sweep.wait(120) == 0, sweep.output()
    assert outcomes(project) == ["complete", "pruned", "complete", "complete"]
    assert "another program ended trial 1 as PRUNED" in sweep.output()


def test_an_impossible_enqueued_value_fails_only_its_own_trial(project):
    source = """
        def objective(trial, **_):
            if trial.number == 0:
                trial.study.enqueue_trial({"opt": "adamw"})
            return 1.0
    """
    trials = project.run(source, n_trials=3, retries=2, space={"opt": ["adam", "sgd"]})
    assert [trial["outcome"] for trial in trials] == ["complete", "error", "complete"]
    assert "'adamw', which is not among the choices" in trials[1]["reason"]


def test_the_shortest_timeout_still_runs_one_trial(project):
    trials = project.run("def objective(trial): return 1.0", n_trials=5, timeout=0.001)
    assert [trial["outcome"] for trial in trials] == ["complete"]


@pytest.mark.slow
def test_a_commands_script_that_is_broken_for_a_while_costs_no_trial(project):
    source = """
        import os, time

        open("began-0", "w").close()
        while os.path.exists("hold-0"):
            time.sleep(0.02)
        print("loss: 1")
    """
    project.write("script.py", source)
    project.config(command=[sys.executable, "script.py"], metric="loss", n_trials=2)
    with holding(project, project.start, 0) as sweep:
        project.write("script.py", "print(")
    wait_for(sweep, lambda: "no longer loads: SyntaxError" in sweep.output())
    project.write("script.py", source)
    assert sweep.wait(120) == 0, sweep.output()
    assert outcomes(project) == ["complete"] * 2
