"""Draws, callbacks and the terminal hold up neither another trial's reports nor a signal."""

import os
import pty
import signal
import termios
from pathlib import Path

import pytest

from tests.project import wait_until
from tests.study.staging import outcomes, wait_for

# Trial 0 takes 50 steps while the caller's thread is held up, and only that sets the thread free.
BYSTANDER = """
    import os, time, optuna, sweeper

    def wait_for(name):
        while not os.path.exists(name):
            time.sleep(0.01)

    def hold_up(name):
        open(f"in-{name}", "w").close()
        wait_for(f"past-{name}")

    class SlowSampler(optuna.samplers.RandomSampler):
        def sample_independent(self, study, trial, *rest):
            if trial.number == 2:
                hold_up("draw")
            return super().sample_independent(study, trial, *rest)

    def callback(study, trial):
        if trial.number == 1:
            hold_up("callback")

    def objective(trial):
        for part, name in enumerate(("callback", "draw") if trial.number == 0 else ()):
            wait_for(f"in-{name}")
            for step in range(50 * part, 50 * part + 50):
                trial.report(1.0, step)
                assert not trial.should_prune()
            wait_for("go")
            open(f"past-{name}", "w").close()
        return trial.params["x"]

    if __name__ == "__main__":
        settings = dict(name="demo", n_trials=3, n_jobs=2, space={"x": {"low": 0.0, "high": 1.0}})
        sweeper.Sweeper(objective, sampler=SlowSampler(), callbacks=[callback], **settings).run()
"""


def test_a_trial_reports_and_is_judged_during_a_callback_and_a_draw(project):
    project.write("go", "")
    sweep = project.background(project.write("tune.py", BYSTANDER))
    assert sweep.wait(120) == 0, sweep.output()
    assert outcomes(project) == ["complete"] * 3
    assert project.trials()[0]["last_step"] == 99


def test_a_signal_ends_a_draw_that_would_never_return(project):
    project.write("past-callback", "")
    sweep = project.background(project.write("tune.py", BYSTANDER))
    wait_for(sweep, Path("in-draw").exists)
    sweep.send_signal(signal.SIGTERM)
    assert sweep.wait(120) == 143, sweep.output()
    assert outcomes(project) == ["interrupted", "complete", "interrupted"]


@pytest.mark.slow
def test_reports_that_a_kill_kept_from_the_storage_are_recovered(project):
    from sweeper import load_study

    sweep = project.background(project.write("tune.py", BYSTANDER))
    metrics = Path("sweeps/demo/trials/0000/metrics.jsonl")
    wait_for(sweep, lambda: metrics.exists() and metrics.read_text().count("\n") == 50)
    sweep.kill()
    wait_until(lambda: not project.processes())
    assert not load_study("sweeps/demo").trials[0].intermediate_values
    project.write("tune.py", BYSTANDER.replace("if trial.number == 0", "if False"))
    for name in ("past-callback", "past-draw"):
        project.write(name, "")
    project.python("tune.py")
    assert list(load_study("sweeps/demo").trials[0].intermediate_values) == list(range(50))


@pytest.mark.ci
def test_a_signal_does_not_hide_a_callbacks_exception(project):
    source = """
        import os, signal, sweeper

        def callback(study, trial):
            os.kill(os.getpid(), signal.SIGTERM)
            raise LookupError("from the callback")

        sweeper.Sweeper(lambda trial: 1.0, n_trials=3, callbacks=[callback]).run()
    """
    done = project.python(project.write("tune.py", source), status=1)
    assert "LookupError: from the callback" in done.stderr


@pytest.mark.slow
def test_trials_go_on_while_the_terminal_is_held(project):
    source = """
        import os, time

        def objective(trial):
            open("began", "w").close()
            while not os.path.exists("held"):
                time.sleep(0.01)
            return 1.0
    """
    project.config(source, n_trials=5)
    ours, theirs = pty.openpty()
    sweep = project.start(stdout=theirs, stderr=theirs, env=os.environ | {"TERM": "xterm"})
    wait_until(Path("began").exists)
    termios.tcflow(theirs, termios.TCOOFF)  # What Ctrl-S does.
    project.write("held", "")
    wait_until(lambda: outcomes(project) == ["complete"] * 5)
    assert sweep.poll() is None
    termios.tcflow(theirs, termios.TCOON)
    os.set_blocking(ours, False)

    def has_ended():
        try:
            os.read(ours, 65536)
        except BlockingIOError:
            return sweep.poll() is not None

    wait_until(has_ended)
    os.close(ours)
    os.close(theirs)
    assert sweep.returncode == 0


def test_a_result_survives_a_kill_during_the_trials_exit_handlers(project):
    source = """
        import atexit, time

        def linger():
            open("exiting", "w").close()
            time.sleep(600)

        def objective(trial):
            atexit.register(linger)
            return 0.25
    """
    project.config(source, n_trials=1, grace_period="1h")
    sweep = project.start()
    wait_for(sweep, Path("exiting").exists)
    sweep.kill()
    wait_until(lambda: not project.processes())
    project.sweep("resume", "sweeps/demo")
    assert [(trial["values"], trial["attempts"]) for trial in project.trials()] == [([0.25], 1)]
