import pytest


def test_a_limit_runs_finally_blocks_and_holds_against_a_trial_that_carries_on(project):
    source = """
        import time

        def objective(trial):
            try:
                time.sleep(3600)
            except Exception:
                raise AssertionError("an ordinary handler swallowed the stop")
            except BaseException:
                if trial.number == 1:
                    return 1.0
                raise
            finally:
                (trial.dir / "cleaned").touch()
    """
    trials = project.run(source, status=1, n_trials=2, n_jobs=2, trial_timeout=1)
    for trial in trials:
        assert trial["outcome"] == "timeout"
        assert "train.py:5" in trial["reason"]
        assert (project.path / trial["dir"] / "cleaned").exists()


@pytest.mark.ci
def test_any_sign_of_life_holds_off_a_stall_and_loading_is_not_counted(project):
    source = """
        import threading, time
        time.sleep(2.5)

        def wait_for_ever():
            threading.Event().wait()

        def objective(trial):
            if trial.number == 3:
                thread = threading.Thread(target=wait_for_ever, daemon=True)
                thread.start()
                thread.join()
            for step in range(30):
                time.sleep(0.1)
                if trial.number == 0:
                    print(".", end="", flush=True)
                elif trial.number == 1:
                    trial.report(1.0, step)
                else:
                    trial.log({"loss": 1.0})
            return 1.0
    """
    *lively, stalled = project.run(source, n_trials=4, n_jobs=4, stall_timeout=2)
    assert [trial["outcome"] for trial in lively] == ["complete"] * 3
    assert stalled["outcome"] == "stalled"
    assert "train.py:11 (also at train.py:5)" in stalled["reason"]


def test_trial_memory_counts_the_whole_tree_and_shared_pages_once(project, start_method):
    source = """
        import os, time

        def objective(trial):
            shared = b"x" * 130_000_000
            for _ in range(0 if trial.number else 40):
                if not (passing := os.fork()):
                    time.sleep(0.01)
                    os._exit(0)
                os.waitpid(passing, 0)
            for _ in range(3):
                if not os.fork():
                    os.setsid()
                    own = b"y" * (60_000_000 * trial.number)
                    time.sleep(3600)
            time.sleep(3600 if trial.number else 0.5)
            return 1.0
    """
    sharing, growing = project.run(
        source, n_trials=2, n_jobs=2, trial_memory="200MiB", start_method=start_method
    )
    assert (sharing["outcome"], growing["outcome"]) == ("complete", "host_oom")
    assert "200.00 MiB" in growing["reason"]


@pytest.mark.ci
def test_trial_memory_counts_preloaded_data_once_a_trial_writes_to_it(project):
    project.write("data.py", "ROWS = bytearray(b'x') * 2**28")
    source = """
        import data, time

        def objective(trial):
            if trial.number:
                data.ROWS[::2**12] = bytes(2**16)
            time.sleep(30 if trial.number else 0.5)
            return data.ROWS.count(b"x")
    """
    reading, writing = project.run(source, n_trials=2, preload=["data"], trial_memory="100MiB")
    assert (reading["outcome"], writing["outcome"]) == ("complete", "host_oom")
    assert reading["peak_host_memory"] < 2**24


@pytest.mark.ci
def test_a_timeout_names_its_line_after_every_signal_handler_was_restored(project):
    source = """
        import signal, time

        def objective(trial):
            for number in signal.valid_signals() - {signal.SIGKILL, signal.SIGSTOP}:
                if (handler := signal.getsignal(number)) is not None:  # As Lightning does.
                    signal.signal(number, handler)
            try:
                time.sleep(600)
            finally:
                print("cleaned up")
    """
    [trial] = project.run(source, n_trials=1, trial_timeout=1, status=None)
    assert (trial["outcome"], trial["reason"][-10:]) == ("timeout", "train.py:8")
    assert "cleaned up" in project.log(0)


@pytest.mark.ci
def test_a_stop_that_lands_in_a_finalizer_still_runs_finally_blocks(project):
    source = """
        import time

        class Slow:
            def __del__(self):  # Python drops an exception that is raised here.
                time.sleep(600)

        def objective(trial):
            try:
                Slow()
                time.sleep(600)
            finally:
                print("cleaned up")
    """
    [trial] = project.run(source, n_trials=1, trial_timeout=1, status=None)
    assert trial["outcome"] == "timeout"
    assert "cleaned up" in project.log(0) and "Exception ignored" not in project.log(0)
