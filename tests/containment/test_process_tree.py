import psutil
import pytest

from tests.project import wait_until

ESCAPE = """
    import os, pathlib, psutil, signal, time

    def escape():
        '''Leaves a grandchild in its own session, with no parent, that ignores SIGTERM.'''
        reader, writer = os.pipe()
        if not os.fork():
            os.setsid()
            if os.fork():
                os._exit(0)
            signal.signal(signal.SIGTERM, signal.SIG_IGN)
            os.write(writer, str(os.getpid()).encode())
            time.sleep(3600)
        return int(os.read(reader, 20))

    def escapee_is_gone():
        return not psutil.pid_exists(int(pathlib.Path("escapee").read_text()))

    def announce_and_hang(name):
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        pathlib.Path("pid").write_text(str(os.getpid()))
        os.rename("pid", name)
        time.sleep(3600)
"""


def announced(project, name):
    wait_until((project.path / name).exists)
    return psutil.Process(int((project.path / name).read_text()))


def test_a_slot_is_used_again_only_when_the_whole_tree_is_gone(project):
    source = """
    def objective(trial):
        if trial.number:
            assert escapee_is_gone()
            return 1.0
        pathlib.Path("escapee").write_text(str(escape()))
        os.abort()
    """
    trials = project.run(ESCAPE + source, n_trials=2)
    assert [trial["outcome"] for trial in trials] == ["crash", "complete"]


def test_nothing_outlives_a_coordinator_that_is_killed(project, start_method):
    source = """
    def objective(trial):
        escape()
        if trial.number == 0:
            pathlib.Path("stopping").write_text(str(os.getpid()))
            os.kill(os.getpid(), signal.SIGSTOP)
        announce_and_hang("hanging")
    """
    project.config(ESCAPE + source, n_trials=2, n_jobs=2, start_method=start_method)
    coordinator = project.start()
    announced(project, "hanging")
    wait_until((project.path / "stopping").exists)
    coordinator.kill()
    wait_until(lambda: not project.processes())
    assert not list(project.temporary.iterdir())


def test_a_dead_supervisor_or_fork_server_is_replaced_at_no_trials_cost(project, start_method):
    source = """
    def objective(trial):
        x = trial.suggest_float("x", 0, 1)
        if trial.attempt == 1:
            if trial.number == 0:
                pathlib.Path("escapee").write_text(str(escape()))
            announce_and_hang(f"trial-{trial.number}")
        assert escapee_is_gone()
        return x
    """
    project.config(ESCAPE + source, n_trials=2, start_method=start_method)
    coordinator = project.start()
    announced(project, "trial-0").parent().kill()
    supervisor = announced(project, "trial-1").parent()
    fork_server = supervisor.parent()
    assert fork_server.ppid() == coordinator.pid
    fork_server.kill()
    supervisor.kill()
    assert coordinator.wait() == 0, coordinator.output()
    assert [(t["outcome"], t["attempts"]) for t in project.trials()] == [("complete", 2)] * 2


@pytest.mark.ci
def test_a_trial_outlives_its_fork_server_but_is_given_up_if_it_keeps_losing_its_supervisor(
    project,
):
    source = """
        import psutil, time

        def objective(trial):
            supervisor = psutil.Process().parent()
            if trial.number == 0:
                supervisor.kill()
                time.sleep(3600)
            if trial.number == 1:
                supervisor.parent().kill()
            return 1.0
    """
    endings = [(t["outcome"], t["attempts"]) for t in project.run(source, n_trials=3)]
    assert endings == [("crash", 3), ("complete", 1), ("complete", 1)]
