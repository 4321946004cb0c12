"""Whatever is done to a trial, its stored value is that of an uninterrupted run."""

import json
import signal
import time

import psutil
import pytest

from tests.pausing.gallery import BUDGET, configure, steps_trained, straight_through, values_of
from tests.project import needs_torch, wait_until
from tests.study.staging import wait_for

SWEEP_WITHOUT_MEMORY = """
import runpy, sweeper.launchers.local as local

local.MOST_FROZEN = 0
runpy.run_module("sweeper", run_name="__main__")
"""


def slow(*names, marks=()):
    return [pytest.param(name, marks=[pytest.mark.slow, *marks]) for name in names]


ORDINARY = [
    pytest.param("forgets its count", marks=pytest.mark.ci),
    *slow(
        "objective that returns early",
        "saves nothing",
        "saves all",
        "forgets its best",
        "ends well on SIGTERM",
    ),
    *slow("objective that saves all"),
    *slow("data loader workers", "DDP", "Stable-Baselines3", marks=[needs_torch]),
]


@pytest.mark.parametrize("name", ORDINARY)
def test_pauses_and_evictions(project, name):
    if name == "Stable-Baselines3":
        pytest.importorskip("stable_baselines3")
    expected = straight_through(project, name)
    config = configure(project, name, **BUDGET)
    assert " goes on" in project.sweep("start", config).stderr
    assert values_of(project) == expected
    assert steps_trained() == 3 * 8

    project.python("-c", SWEEP_WITHOUT_MEMORY, "start", config, "--fresh")
    assert values_of(project) == expected
    trials = project.trials()
    assert any(trial["attempts"] > 1 for trial in trials)
    assert any(trial.get("resumed") for trial in trials) == (name == "objective that saves all")


@pytest.mark.parametrize(
    "name", slow("keeps its best at a fixed path", "holds a port", "holds a lock", "has a watchdog")
)
def test_a_trial_that_freezing_would_disturb_is_not_kept_frozen(project, name):
    expected = straight_through(project, name)
    told = project.sweep("start", configure(project, name, **BUDGET)).stderr
    assert values_of(project) == expected
    assert "No trial is kept frozen" in told or "cannot be frozen, because it" in told


@pytest.mark.parametrize("step", slow("epoch", None))
def test_a_trial_that_cannot_be_made_to_start_over_stops_the_sweep(project, step):
    config = configure(project, "resumes from a path of its own", **BUDGET)
    config.write_text(config.read_text().replace('"epoch"', json.dumps(step)))
    told = project.python("-c", SWEEP_WITHOUT_MEMORY, "start", config, status=2).stderr
    assert "from files outside its folder" in told and "{trial_dir}" in told
    assert not any(trial.get("resumed") for trial in project.trials())


@pytest.mark.parametrize("clock", slow("clock", "calendar"))
def test_a_script_with_a_deadline(project, clock):
    expected = straight_through(project, f"trains against the {clock}")
    configure(project, f"trains against the {clock}", **BUDGET)
    sweep = project.start()
    wait_for(sweep, lambda: "trial 1 started" in sweep.output())
    # Its own trials would take too long to make the deadline of the frozen ones pass.
    sweep.send_signal(signal.SIGSTOP)
    wait_until(lambda: any(is_older_than(each, 6) for each in frozen(project)))
    sweep.send_signal(signal.SIGCONT)
    assert sweep.wait() == 0
    assert values_of(project) == expected
    assert (steps_trained() == 3 * 8) == (clock == "clock")
    assert ("No trial is kept frozen" in sweep.output()) == (clock == "calendar")


def is_older_than(process, seconds):
    return time.time() - process.create_time() > seconds


def frozen(project):
    stopped = (each for each in project.processes() if each.status() == psutil.STATUS_STOPPED)
    return [each for each in stopped if "demo.yaml" not in each.cmdline()]


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
@pytest.mark.parametrize("name", slow("saves nothing", "saves all", "objective that saves all"))
def test_interruptions(project, name, number):
    expected = straight_through(project, name)
    configure(project, name, **BUDGET)
    for steps in (4, 14):
        sweep = project.start()
        wait_for(sweep, lambda steps=steps: steps_trained() >= steps)
        sweep.send_signal(number)
        sweep.wait()
        wait_until(lambda: not project.processes())
    project.sweep("resume", "sweeps/demo")
    assert values_of(project) == expected


@pytest.mark.slow
@pytest.mark.parametrize("name", ["saves nothing", "saves all"])
def test_running_out_of_memory(project, name):
    expected = straight_through(project, name)
    config = configure(project, name, fallbacks={"small": [False, True]}, **BUDGET)
    script = project.path / "script.py"
    fault = "    if weights < 3 and sys.argv[3] == 'False':\n        raise MemoryError\n"
    script.write_text(script.read_text().replace("    time.sleep(0.04)\n", fault))
    config.write_text(config.read_text().replace("{trial_dir}", "{trial_dir} {small}"))
    project.sweep("start", config)
    assert values_of(project) == expected
    assert all(trial["rung"] == {"small": True} for trial in project.trials())


@pytest.mark.ci
def test_frozen_time_uses_up_no_limit_and_status_tells_of_it(project):
    source = """
        import os, time

        def objective(trial):
            while trial.number == 1 and not os.path.exists("go"):
                time.sleep(0.05)
                trial.log({"waiting": 1})
            for step in (1, 2, 3, 4):
                trial.report(trial.number + 1 / step, step)
                assert not trial.should_prune()
            return trial.number
    """
    project.config(source, budget="9x", max_step=4, n_trials=2, stall_timeout=1.5)
    sweep = project.start()
    wait_for(sweep, lambda: "trial 1 started" in sweep.output())
    wait_until(lambda: any(is_older_than(each, 3) for each in frozen(project)))
    assert "1 paused (1 frozen, in " in project.sweep("status", "sweeps/demo").stdout
    project.write("go", "")
    assert sweep.wait() == 0
    assert [(t["outcome"], t["attempts"]) for t in project.trials()] == [("complete", 1)] * 2
