import os
import shutil
import signal
import textwrap
from functools import partial
from pathlib import Path

import pytest

from tests.study.staging import HELD, SPACE, holding, outcomes, wait_for

CHECKPOINTED = """
    import os, time

    def objective(trial):
        x = trial.suggest_float("x", 0, 1)
        last = trial.last_checkpoint
        for epoch in range(int((last / "done").read_text()) if last else 0, 10):
            with open(trial.dir / "epochs", "a") as file:
                print(epoch, file=file)
            trial.report(x, epoch)
            with trial.checkpoint() as folder:
                if epoch == 7 and trial.attempt == 1:
                    (folder / "done").write_text("torn")
                    open("writing", "w").close()
                    time.sleep(600)
                (folder / "done").write_text(str(epoch + 1))
        return x
"""


@pytest.mark.slow
def test_a_trial_killed_at_epoch_7_goes_on_from_its_checkpoint_in_a_moved_folder(project, tmp_path):
    project.config(CHECKPOINTED, n_trials=1)
    sweep = project.start()
    wait_for(sweep, Path("writing").exists)
    sweep.kill()
    sweep.wait()
    (before,) = project.trials()
    assert project.status()["state"] == before["outcome"] == "interrupted"

    moved = Path("sweeps/demo").rename(tmp_path / "moved")
    Path("demo.yaml").unlink()
    project.sweep("resume", "moved", cwd=tmp_path)
    (after,) = project.trials(moved)
    assert (after["outcome"], after["attempts"]) == ("complete", 2)
    assert after["params"] == before["params"]
    assert "".join(Path(after["dir"], "epochs").read_text().split()) == "01234567789"
    assert len(list(moved.glob("trials/0000/checkpoints/*/done"))) == 1


def test_a_finished_study_runs_nothing_until_it_is_extended(project):
    first = project.run(HELD, n_trials=2, seed=0)
    again = project.sweep("start", "demo.yaml")
    assert "finished" in again.stderr + again.stdout
    assert project.trials() == first

    project.write("train.py", textwrap.dedent(HELD) + "EDITED = True\n")
    assert project.sweep("resume", "demo.yaml").stderr.count("changed") == 1
    assert project.sweep("resume", "sweeps/demo", "--n-trials", 4).stderr.count("changed") == 1
    trials = project.trials()
    assert len({trial["params"]["x"] for trial in trials}) == 4
    assert [trial["source"] == first[0]["source"] for trial in trials] == [True, True, False, False]


@pytest.mark.slow
def test_an_edit_during_a_run_is_told_once_and_recorded(project):
    project.config(HELD, n_trials=6)
    with holding(project, project.start, 1) as sweep:
        project.write("train.py", textwrap.dedent(HELD).replace("return x", "return x + 10"))
    assert sweep.wait() == 0
    assert sweep.output().count("changed") == 1
    versions = {(trial["values"][0] >= 10, trial["source"]) for trial in project.trials()}
    assert len(versions) == len({source for _, source in versions}) == 2


def test_one_owner_is_read_from_outside_and_drained_by_stop(project):
    project.config(HELD, n_trials=5)
    with holding(project, project.start, 1) as sweep:
        refused = project.sweep("start", "demo.yaml", status=2)
        assert f"in use by process {sweep.pid}" in refused.stderr
        assert outcomes(project) == ["complete", "running"]
        project.sweep("stop", "sweeps/demo")
        wait_for(sweep, lambda: "stop" in sweep.output().lower())
    assert sweep.wait() == 0
    assert (project.status()["state"], outcomes(project)) == ("stopped", ["complete"] * 2)


@pytest.mark.ci
def test_a_resumed_grid_runs_the_points_that_are_left(project):
    space = {"a": [1, 2, 3], "b": ["u", "v"]}
    project.config(HELD, sampler="grid", space=space, n_jobs=2)
    with holding(project, project.start, 2, 3) as sweep:
        sweep.kill()
        sweep.wait()
    project.sweep("start", "demo.yaml")
    points = sorted((trial["params"]["a"], trial["params"]["b"]) for trial in project.trials())
    assert points == [(a, b) for a in space["a"] for b in space["b"]]
    assert outcomes(project) == ["complete"] * 6


@pytest.mark.slow
def test_retried_failures_take_their_place_in_the_budget(project):
    source = "def objective(trial): return 1 / (trial.number not in (1, 2))"
    before = project.run(source, n_trials=3, space=SPACE)
    project.sweep("start", "demo.yaml", "--retry-failed")
    assert outcomes(project) == ["complete", "error", "error", "complete", "complete"]
    assert [t["params"] for t in project.trials()[3:]] == [t["params"] for t in before[1:]]
    assert project.status()["spent"] == 3


@pytest.mark.slow
def test_a_broken_import_does_not_hinder_the_corrected_start(project):
    project.config("import no_such_module", n_trials=1, objective_args={"typo": 1})
    project.sweep("start", "demo.yaml", status=2)
    project.run(HELD, n_trials=1, direction="maximize")
    assert outcomes(project) == ["complete"]
    project.config(HELD, n_trials=1)
    refused = project.sweep("start", "demo.yaml", status=2)
    assert "direction: was maximize, is now minimize" in refused.stderr
    assert "Traceback" not in refused.stderr


@pytest.mark.slow
def test_a_script_that_is_run_again_goes_on(project):
    main = "from sweeper import Sweeper\nprint(len(Sweeper(objective, n_trials=3).run().trials))"
    project.write("tune.py", textwrap.dedent(HELD) + main)
    with holding(project, partial(project.background, "tune.py"), 1) as script:
        script.terminate()
        assert script.wait() in (128 + signal.SIGTERM, -signal.SIGTERM)
    refused = project.sweep("resume", "sweeps/objective", status=2)
    assert "run `python tune.py`" in refused.stderr
    assert project.python("tune.py").stdout.splitlines()[-1] == "3"
    assert os.listdir("sweeps") == ["objective"]
    assert [trial["attempts"] for trial in project.trials("sweeps/objective")] == [1, 2, 1]


@pytest.mark.ci
def test_a_full_disk_stops_the_sweep_cleanly_and_it_goes_on_afterwards(project):
    resource = pytest.importorskip("resource")
    source = "def objective(trial): trial.set_user_attr('note', 'x' * 30_000); return 1"
    project.config(source, n_trials=6)
    limit = partial(resource.setrlimit, resource.RLIMIT_FSIZE, (100_000, 100_000))
    full = project.sweep("start", "demo.yaml", status=1, preexec_fn=limit)
    assert "cannot write to sweeps/demo/journal.log" in full.stderr
    assert "Traceback" not in full.stderr
    assert outcomes(project) == ["complete"] * 3 + ["interrupted"]
    project.sweep("start", "demo.yaml")
    assert outcomes(project) == ["complete"] * 6


def test_a_study_stored_in_format_1_opens_whole_and_goes_on(project):
    shutil.copytree(Path(__file__).with_name("format-1"), project.path, dirs_exist_ok=True)
    status = project.status("study")
    assert (status["state"], status["spent"], status["best"]["number"]) == ("interrupted", 4, 0)
    assert outcomes(project, "study") == ["complete", "pruned", "error", "gpu_oom", "interrupted"]
    assert "ZeroDivisionError" in status["trials"][2]["reason"]
    assert status["trials"][3]["rung"]

    project.sweep("resume", "study")
    resumed = project.trials("study")
    assert resumed[:4] == status["trials"][:4]
    assert (resumed[4]["values"], resumed[4]["params"]) == ([7], status["trials"][4]["params"])


@pytest.mark.ci
def test_a_study_stored_in_format_2_opens_whole_and_goes_on(project):
    shutil.copytree(Path(__file__).with_name("format-2"), project.path, dirs_exist_ok=True)
    status = project.status("study")
    assert outcomes(project, "study") == ["complete", "paused", "cancelled", "interrupted"]
    assert status["budget"] == {"unit": "trainings", "total": 5, "spent": 1.25}

    project.sweep("resume", "study")
    resumed = project.status("study")
    assert [resumed["trials"][n] for n in (0, 2)] == [status["trials"][n] for n in (0, 2)]
    assert (resumed["trials"][3]["values"], resumed["trials"][3]["attempts"]) == ([0.25], 2)
    assert "interrupted" not in outcomes(project, "study")
    assert 3 < resumed["budget"]["spent"] <= resumed["budget"]["total"] == 5


def test_a_confirmed_comparison_that_was_extended_and_killed_in_format_3_goes_on(project):
    """Trial 5 was frozen at the kill, and a trial has been added since."""
    shutil.copytree(Path(__file__).with_name("format-3"), project.path, dirs_exist_ok=True)
    status, runs = project.status("study"), project.trials("study/confirmation")
    before = ["complete", "complete", "paused", "interrupted", "complete", "paused"]
    assert outcomes(project, "study") == before
    assert status["budget"] == {"unit": "trainings", "total": 16, "spent": 3.375}
    assert not any("frozen_memory" in trial for trial in status["trials"])
    assert [(each["number"], each["verdict"]) for each in status["compared"]["values"]] == [
        (0, None),
        (1, "better"),
    ]
    shown = project.sweep("show", "study").stdout
    assert "train.py new 0.25 0.125 8 --seed" in shown and "changes.patch" in shown

    project.sweep("resume", "study")
    trials = project.trials("study")
    assert [trials[n] for n in (0, 1, 4)] == [status["trials"][n] for n in (0, 1, 4)]
    xs = [trial["params"]["x"] for trial in trials]
    assert xs[:6] == [0.5, 0.25, 0.875, 0.375, 0.75, 0.8125] and 0.125 in xs
    assert [trial["derived"]["half"] for trial in trials] == [x / 2 for x in xs]
    assert [trial["values"] for trial in trials] == [[x * 17 / 16] for x in xs]
    assert project.trials("study/confirmation")[:4] == runs
    assert project.status("study")["best"]["params"]["x"] == 0.125


@pytest.mark.ci
def test_a_confirmation_that_was_killed_in_format_2_goes_on_with_its_commands(project):
    stored = Path(__file__).with_name("format-2-confirming")
    shutil.copytree(stored, project.path, dirs_exist_ok=True)
    before = project.trials("study/confirmation")
    assert outcomes(project, "study/confirmation") == ["complete"] * 3 + ["interrupted"]

    project.sweep("start", "c.yaml")
    status = project.status("study")
    assert [trial["params"]["x"] for trial in status["trials"]] == [0.75, 0.25, 0.5]
    assert project.trials("study/confirmation")[:3] == before[:3]
    assert len((project.path / "started").read_text().splitlines()) == 1 + 3
    confirmed = status["confirmed"]
    assert (confirmed["winner"], confirmed["against"], confirmed["verdict"]) == (1, 0, "better")
