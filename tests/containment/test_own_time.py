"""A trial is judged on its own time, and may call Sweeper from a signal handler."""

import os
import signal
import sys
import time

import pytest
from hypothesis import given
from hypothesis import strategies as st

from sweeper_workers.protocol.job import Limits
from sweeper_workers.supervisor.limits import LimitWatch
from tests.project import wait_until

LIMIT = 2
ASKS_AFTER_GO = """
    import pathlib, time
    import sweeper

    def objective(trial):
        pathlib.Path("began").touch()
        while not pathlib.Path("go").exists():
            time.sleep(0.01)
        trial.should_prune()
        time.sleep(0.3)
        print("loss: 1")
        return 1

    if __name__ == "__main__":
        objective(sweeper.current_trial())
"""
LIMITS = {"n_trials": 1, "trial_timeout": LIMIT, "stall_timeout": LIMIT}


@pytest.mark.parametrize(
    "suspended", [pytest.param("coordinator", marks=pytest.mark.ci), "everything"]
)
def test_a_suspended_sweep_uses_up_no_limit(project, suspended):
    project.config(ASKS_AFTER_GO, **LIMITS)
    sweep = project.start()
    wait_until((project.path / "began").exists)
    pids = [sweep.pid] if suspended == "coordinator" else [p.pid for p in project.processes()]
    for pid in pids:
        os.kill(pid, signal.SIGSTOP)
    project.write("go", "")
    time.sleep(1.5 * LIMIT)
    for pid in pids:
        os.kill(pid, signal.SIGCONT)
    assert sweep.wait() == 0, sweep.output()
    assert [(t["outcome"], t["attempts"]) for t in project.trials()] == [("complete", 1)]


@pytest.mark.ci
def test_a_commands_own_child_is_excused_while_it_waits(project):
    script = "import time; from sweeper_workers.trial.client import current_client\n"
    script += "client = current_client(); open('began', 'w')\n"
    script += "while not __import__('os').path.exists('go'): time.sleep(0.01)\n"
    script += "client.should_prune(); time.sleep(0.5); print('loss: 1')"
    project.write("ask.py", script)
    limit = 5  # The new interpreter's start does count.
    command = ["env", sys.executable, "ask.py"]
    project.config(
        command=command, metric="loss", space={"x": [1]}, n_trials=1, trial_timeout=limit
    )
    sweep = project.start()
    wait_until((project.path / "began").exists)
    sweep.send_signal(signal.SIGSTOP)
    project.write("go", "")
    time.sleep(limit)
    sweep.send_signal(signal.SIGCONT)
    assert sweep.wait() == 0, sweep.output()


@pytest.mark.ci
def test_a_slow_import_is_excused_but_an_endless_loop_of_questions_is_not(project, monkeypatch):
    library = project.write("../site-packages/slow.py", f"import time; time.sleep({1.5 * LIMIT})")
    monkeypatch.setenv("PYTHONPATH", str(library.parent.resolve()), prepend=os.pathsep)
    source = """
        import time

        def objective(trial):
            while trial.number:
                trial.should_prune()
                time.sleep(0.01)
            import slow
            time.sleep(0.3)
            return 1
    """
    trials = project.run(source, **LIMITS | {"n_trials": 2, "n_jobs": 2})
    assert [trial["outcome"] for trial in trials] == ["complete", "timeout"]


@given(st.lists(st.tuples(st.integers(0, 40), st.integers(0, 10)), max_size=8))
def test_waits_that_overlap_are_excused_once(waits):
    watch = LimitWatch(Limits(timeout=100), 0)
    watch.begin(0)
    for start, length in sorted(waits):
        watch.excuse(start, start + length)
    excused = len({second for start, length in waits for second in range(start, start + length)})
    assert (watch.broken(100 + excused), watch.broken(100.5 + excused)) == (None, "timeout")


def test_a_signal_handler_may_call_the_trial_in_the_middle_of_any_call(project):
    source = """
        import signal

        def objective(trial):
            calls = []

            def handler(*_):
                trial.log({"beat": len(calls)})
                calls.append(trial.suggest_int("handler", 7, 7))
                if len(calls) < 100:
                    signal.setitimer(signal.ITIMER_REAL, 0.0005)

            def save(*_):
                with trial.checkpoint() as folder:
                    (folder / "by").write_text("handler")

            signal.signal(signal.SIGALRM, handler)
            handler()
            while len(calls) < 100:
                assert trial.suggest_int("loop", 3, 3) == 3
            assert calls == [7] * 100

            signal.signal(signal.SIGALRM, save)
            with trial.checkpoint() as folder:
                signal.raise_signal(signal.SIGALRM)
                (folder / "by").write_text("objective")
            assert (trial.last_checkpoint / "by").read_text() == "objective"
            return 1
    """
    project.config(source, n_trials=1)
    sweep = project.start()
    assert sweep.wait(90) == 0, sweep.output()


def test_a_wait_just_after_a_suspension_leaves_the_suspension_excused():
    """The trial may go on, and ask the coordinator, before its supervisor wakes."""
    watch = LimitWatch(Limits(timeout=LIMIT), 0.0)
    watch.begin(0.0)
    watch.tick(60.0, waits=[(59.9, 59.95)])
    assert watch.broken(60.0) is None
