"""A sweep that goes on without its terminal, and is watched from another."""

import os
import re
from pathlib import Path

import pytest

from tests.project import wait_until
from tests.views.test_display import Terminal

OBJECTIVE = """
    import os, time

    def objective(trial):
        trial.report(0.25, 7)
        while not os.path.exists("go"):
            time.sleep(0.02)
        return 0.125
"""


def test_a_detached_sweep_goes_on_alone_and_can_be_watched_to_its_end(project):
    project.config(OBJECTIVE, n_trials=2, pruner="none")
    said = project.sweep("start", "demo.yaml", "--detach").stdout
    assert project.status()["state"] == "running"
    for way in (
        "sweeps/demo/sweep.log",
        "sweep status sweeps/demo --watch",
        "sweep stop sweeps/demo",
    ):
        assert way in said
    coordinator = int(re.search(r"process (\d+)", said)[1])
    assert os.getsid(coordinator) == coordinator  # A hangup reaches only the terminal's session.

    terminal = Terminal(project, "-m", "sweeper", "status", "sweeps/demo", "--watch")
    wait_until(lambda: re.search(r"0/2 trials.* 7 +0\.25", terminal.text(), re.DOTALL))
    Path("go").touch()
    text = terminal.final_text()
    assert "trial 1 complete: 0.125" in text and "0/2 trials" not in text
    assert project.status()["state"] == "finished"
    wait_until(lambda: not project.processes())
    assert "trial 1 complete" in Path("sweeps/demo/sweep.log").read_text()


@pytest.mark.ci
def test_detach_reports_what_keeps_the_sweep_from_starting(project):
    for source, settings, problem in [
        (OBJECTIVE, {"n_trails": 2}, "n_trails"),
        ("import not_installed", {}, "not_installed"),
    ]:
        project.config(source, **settings)
        done = project.sweep("start", "demo.yaml", "--detach", status=2)
        assert problem in done.stderr and not done.stdout


@pytest.mark.ci
def test_a_finished_sweep_is_not_detached_and_its_old_log_is_not_shown(project, sweeps, sweep):
    sweeps.objective = lambda trial: 0
    sweep("start", project.config(OBJECTIVE, n_trials=1))
    project.write("sweeps/demo/sweep.log", "trial 0 complete")
    again = project.sweep("resume", "sweeps/demo", "--detach")
    assert "goes on without" not in again.stdout and "trial 0 complete" not in again.stderr
