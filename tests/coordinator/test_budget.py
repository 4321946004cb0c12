"""`budget`, `defaults` and `warm_start`, in real sweeps. The objectives count their own steps."""

import csv
import signal
import time
from pathlib import Path

import pytest

import sweeper
from sweeper.study.record import RECORD_KEY
from tests.project import wait_until
from tests.study.staging import outcomes, wait_for

# The state is a sum over all steps, so that it comes out right only if none is lost or repeated.
TRAINING = """
    import os, time, optuna

    def objective(trial, saves=True):
        x, first, state = trial.params["x"], 1, 0.0
        is_leader = os.environ.get("RANK", "0") == "0"
        # No barrier holds the leader back, so it could replace a checkpoint that another reads.
        if is_leader and trial.last_checkpoint:
            first, state = eval((trial.last_checkpoint / "state").read_text())
        for step in range(first, 17):
            state += x / 16
            if is_leader:
                with open("steps", "a") as file:
                    file.write(f"{trial.number} {step}\\n")
            trial.report(x + 1 / step, step)
            while os.path.exists("hold") and (trial.number, step) in [(0, 9), (3, 1)]:
                trial.set_user_attr("held", True)  # Its receipt comes after that of the report.
                open(f"held-{trial.number}", "w").close()
                time.sleep(0.02)
            if trial.should_prune():
                if saves and is_leader:
                    with trial.checkpoint() as folder:
                        (folder / "state").write_text(repr((step + 1, state)))
                raise optuna.TrialPruned
        return state
"""
SETTINGS = {"space": {"x": {"low": 0.0, "high": 1.0}}, "seed": 0, "max_step": 16}
# Each is worse than the last, so one is sure to be paused and then to be in the better half.
SETTINGS["enqueue"] = [{"x": 0.3}, {"x": 0.4}, {"x": 0.9}]


def steps_trained():
    return Path("steps").read_text().splitlines()


def check_the_end(project, total):
    status = project.status()
    trials, budget = status["trials"], status["budget"]
    complete = [trial for trial in trials if trial["outcome"] == "complete"]
    assert status["state"] == "finished"
    assert {trial["outcome"] for trial in trials} - {"pruned"} == {"complete", "paused"}
    rows = csv.DictReader(Path("sweeps/demo/trials.csv").read_text().splitlines())
    for row, trial in zip(rows, sweeper.load_study("sweeps/demo").trials, strict=True):
        attempts = trial.system_attrs[RECORD_KEY]["history"]
        assert float(row["seconds"]) == pytest.approx(sum(a["seconds"] for a in attempts), abs=1e-3)
    assert all(trial["values"] == [pytest.approx(trial["params"]["x"])] for trial in complete)
    spent = pytest.approx(len(steps_trained()) / 16, abs=1e-3)
    assert budget == {"unit": "trainings", "total": total, "spent": spent}
    assert total - 1.25 <= budget["spent"] <= total
    for trial in trials:
        checkpoints = Path(trial["dir"]).with_name("checkpoints")
        assert trial["outcome"] != "pruned" or not checkpoints.exists()
    assert " goes on" in project.last.stderr
    return trials


def test_a_budget_pauses_trials_continues_the_best_and_can_be_extended(project):
    project.run(TRAINING, budget="5x", defaults={"x": 0.99}, **SETTINGS)
    trials = check_the_end(project, 5)
    assert len(trials) > 6
    assert (trials[0]["params"], trials[0]["outcome"]) == ({"x": 0.99}, "complete")
    assert len(set(steps_trained())) == len(steps_trained())
    assert " paused: " in project.last.stderr
    assert "of 5 trainings" in project.last.stdout
    assert "Your defaults gave 0.99" in project.last.stdout

    assert "raise `budget`" in project.sweep("resume", "sweeps/demo").stderr
    project.last = project.sweep("resume", "sweeps/demo", "--set", "budget=9x")
    extended = check_the_end(project, 9)
    assert all(extended[t["number"]] == t for t in trials if t["outcome"] != "paused")
    assert len(set(steps_trained())) == len(steps_trained())
    assert [trial["params"] for trial in extended].count({"x": 0.99}) == 1


@pytest.mark.ci
def test_a_kill_loses_neither_paused_trials_nor_the_count_of_steps(project):
    project.config(TRAINING, budget="6x", n_jobs=2, defaults={"x": 0.1}, **SETTINGS)
    project.write("hold", "")
    sweep = project.start()
    wait_for(sweep, lambda: Path("held-0").exists() and Path("held-3").exists())
    assert "paused" in outcomes(project)
    sweep.kill()
    wait_until(lambda: not project.processes())
    Path("hold").unlink()
    project.sweep("resume", "sweeps/demo")
    status = project.status()
    assert set(outcomes(project)) <= {"complete", "pruned", "paused"}
    assert status["budget"]["spent"] == pytest.approx(len(steps_trained()) / 16, abs=1e-3)
    assert steps_trained().count("0 1") == 2


@pytest.mark.slow
def test_trials_with_several_ranks_pause_together(project):
    project.run(TRAINING, budget="4x", ranks_per_trial=2, gpus="none", **SETTINGS)
    check_the_end(project, 4)


@pytest.mark.slow
def test_a_budget_of_time_ends_with_a_result_and_counts_over_runs(project):
    source = "import time\ndef objective(trial):\n    time.sleep(0.2)\n    return trial.params['x']"
    project.run(source, budget="4s", space=SETTINGS["space"])
    budget = project.status()["budget"]
    assert (budget["unit"], budget["total"]) == ("seconds", 4)
    assert set(outcomes(project)) == {"complete"}
    assert "raise `budget`" in project.sweep("resume", "sweeps/demo").stderr


@pytest.mark.slow
def test_a_suspended_sweep_spends_none_of_its_time(project):
    project.config(TRAINING, budget="1h", n_trials=1, **SETTINGS | {"defaults": {"x": 0.5}})
    hold, began = project.write("hold", ""), time.monotonic()
    sweep = project.start()
    wait_for(sweep, Path("held-0").exists)
    sweep.send_signal(signal.SIGSTOP)
    time.sleep(10)
    sweep.send_signal(signal.SIGCONT)
    time.sleep(0.5)
    hold.unlink()
    assert sweep.wait() == 0
    assert project.status()["budget"]["spent"] < time.monotonic() - began - 7.5


def test_a_warm_start_from_a_study_of_another_direction_is_refused(project, sweeps):
    space = SETTINGS["space"]
    sweeps.run(lambda trial: trial.params["x"], n_trials=1, space=space)
    project.config(TRAINING, name="next", n_trials=1, space=space, warm_start="sweeps/demo")
    checked = project.sweep("check", "demo.yaml", "--set", "direction=maximize", status=2)
    assert "`warm_start`: sweeps/demo was set to minimize" in checked.stderr
