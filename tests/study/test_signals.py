import contextlib
import os
import signal
from functools import partial
from pathlib import Path

import psutil
import pytest

from tests.project import wait_until
from tests.study.staging import HELD, holding, outcomes, wait_for

# Trial 0 catches the signal and returns a value, trial 1 ignores it, and trial 2 dies of it.
UNRULY = """
    import os, signal, time

    def objective(trial):
        heard = []
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1, signal.SIGHUP):
            if trial.number < 2:
                signal.signal(number, lambda *_: heard.append(open("heard", "w").close()))
        open(f"began-{trial.number}", "w").close()
        while os.path.exists(f"hold-{trial.number}") and not (heard and trial.number == 0):
            time.sleep(0.02)
        return 1.0
"""


def dispositions(hangup=signal.SIG_DFL):
    """Whatever started the tests may have had these ignored."""
    signal.signal(signal.SIGINT, signal.default_int_handler)
    signal.signal(signal.SIGHUP, hangup)


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


@pytest.mark.parametrize(
    ("name", "to_all"),
    [
        ("SIGINT", False),
        pytest.param("SIGTERM", True, marks=pytest.mark.ci),
        slow("SIGTERM", False),
        slow("SIGINT", True),
        slow("SIGUSR1", True),
        slow("SIGHUP", True),
    ],
)
def test_a_signal_interrupts_every_trial_and_says_how_to_go_on(project, name, to_all):
    number = getattr(signal, name)
    project.config(UNRULY, n_trials=3, n_jobs=3, grace_period=0.3)
    with holding(project, partial(project.start, preexec_fn=dispositions), 0, 1, 2) as sweep:
        # As a scheduler does, with the trials hearing first.
        for process in psutil.Process(sweep.pid).children(recursive=True)[::-1] if to_all else ():
            with contextlib.suppress(psutil.NoSuchProcess):
                process.send_signal(number)
        sweep.send_signal(number)
        assert sweep.wait() == 128 + number, sweep.output()
        wait_until(lambda: not project.processes())
    assert (project.status()["state"], project.status()["spent"]) == ("interrupted", 0)
    assert outcomes(project) == ["interrupted"] * 3
    assert "sweep resume sweeps/demo" in sweep.output()


@pytest.mark.slow
def test_a_second_ctrl_c_kills_at_once(project):
    project.config(UNRULY, n_trials=2, n_jobs=2, grace_period="1h")
    with holding(project, partial(project.start, preexec_fn=dispositions), 0, 1) as sweep:
        os.killpg(sweep.pid, signal.SIGINT)
        wait_for(sweep, Path("heard").exists)
        os.killpg(sweep.pid, signal.SIGINT)
        assert sweep.wait() == 130
    assert outcomes(project) == ["interrupted"] * 2


@pytest.mark.slow
def test_a_hangup_is_ignored_under_nohup(project):
    project.config(HELD, n_trials=2)
    start = partial(project.start, preexec_fn=partial(dispositions, signal.SIG_IGN))
    with holding(project, start, 0) as sweep:
        os.killpg(sweep.pid, signal.SIGHUP)
    assert sweep.wait() == 0
    assert [trial["attempts"] for trial in project.trials()] == [1, 1]
