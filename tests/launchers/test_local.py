"""What the local launcher promises its caller."""

import os
import socket
import sys
import threading
from contextlib import closing

import psutil
import pytest

from sweeper import ConfigError
from sweeper.launchers.base import LaunchContext, LauncherFailed, Lost, ResourceRequest
from sweeper.launchers.local import LocalLauncher
from sweeper_workers.protocol.job import Endpoint, Job, Reference
from sweeper_workers.protocol.orders import Ended, Exit, Import, Imports, Start, Stop
from sweeper_workers.protocol.wire import Channel, Outbox, wait_readable
from tests.project import wait_until

# No coordinator answers here, so the attempt goes no further than loading this.
STUBBORN = """
    import os, pathlib, signal, subprocess, time
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    escapee = subprocess.Popen(["sleep", "600"], start_new_session=True)
    pathlib.Path("pids").write_text(f"{os.getpid()} {escapee.pid}")
    os.rename("pids", "running")
    time.sleep(600)
"""


@pytest.fixture
def launch(project):
    launchers = []

    def launch(preload="auto", jobs=1):
        launcher = LocalLauncher(ResourceRequest(jobs, "none", 1, 1, preload), cores=4)
        launchers.append(launcher)
        job = Job(
            objective=Reference(module="train", attribute="objective"),
            endpoint=Endpoint(address=f"ipc://{project.temporary}/nobody"),
            cwd=str(project.path),
            scratch=str(project.temporary),
            sys_path=(str(project.path), *sys.path),
            argv=("train.py",),
            limits={"grace": 0.2},
        )
        launcher.open(job, LaunchContext("train", None, str(project.path)))
        return launcher

    project.write("train.py", STUBBORN)
    yield launch
    for launcher in launchers:
        launcher.close()


def start(launcher, token="a" * 32):
    launcher.start(Start(token=token, log=f"{token}.log", seed=0), launcher.vacancies()[0])
    return token


def events_until(launcher, kind):
    events = []

    def has_come():
        events.extend(launcher.take(wait_readable(launcher.descriptors(), 0)))
        return any(isinstance(event, kind) for event in events)

    wait_until(has_come)
    return [event for event in events if isinstance(event, kind)]


def running(project):
    wait_until((project.path / "running").exists)
    return [psutil.Process(int(pid)) for pid in (project.path / "running").read_text().split()]


def is_alive(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def test_an_attempt_stopped_before_its_start_was_heard_ends_only_when_it_is_gone(project, launch):
    launcher = launch()
    token = start(launcher)
    tree = running(project)
    launcher.send(Stop(token=token))
    events_until(launcher, Ended)
    assert not any(map(is_alive, tree))


def test_an_attempt_that_lost_supervisor_and_fork_server_ends_only_when_it_is_gone(project, launch):
    # A killed process takes a while to give this much memory back, and has no environment by then.
    escapee = """
        import os, pathlib, time
        held = b"x" * 2**29
        pathlib.Path("pids").write_text(f"{os.getppid()} {os.getpid()}")
        os.rename("pids", "running")
        time.sleep(600)
    """
    project.write("escapee.py", escapee)
    source = """
        import subprocess, sys
        subprocess.run([sys.executable, "escapee.py"], start_new_session=True)
    """
    project.write("train.py", source)
    launcher = launch()
    start(launcher)
    tree = running(project)
    supervisor = tree[0].parent()
    supervisor.suspend()
    supervisor.parent().kill()
    supervisor.kill()
    (lost,) = events_until(launcher, Lost)
    assert not any(map(is_alive, tree))
    assert lost.why == "its supervisor process died"


def test_a_failure_is_an_event_and_the_attempt_still_ends(project, launch):
    project.write("data.py", "1 / 0")
    launcher = launch(preload=("data",))
    start(launcher)
    events = []
    wait_until(
        lambda: (
            events.extend(launcher.take(wait_readable(launcher.descriptors(), 0)))
            or {type(event) for event in events} == {LauncherFailed, Ended}
        )
    )
    assert isinstance(events[0].error, ConfigError) and not launcher.has_room()


def test_slots_can_be_added_and_taken_away(project, launch):
    launcher = launch(preload="none")
    start(launcher)
    assert not launcher.has_room()
    launcher.resize(2)
    assert launcher.has_room()
    launcher.resize(1)
    assert not launcher.has_room()


def test_a_peer_that_does_not_read_holds_up_no_sender():
    ours, theirs = map(Channel, socket.socketpair())
    large = Imports(steps=(Import(module="m" * 100),) * 10_000)
    outbox = Outbox(ours)
    sending = threading.Thread(target=outbox.send, args=[large], daemon=True)
    sending.start()
    sending.join(60)
    assert not sending.is_alive()
    outbox.close()
    with closing(theirs):
        assert (theirs.receive(), theirs.receive()) == (large, None)


def test_a_channel_keeps_what_came_before_a_garbled_message_and_says_what_was_wrong():
    ours, theirs = map(Channel, socket.socketpair())
    with closing(ours), closing(theirs):
        theirs.send(Exit())
        theirs.socket.sendall(b'["Stop", {"token": 5}]\n')
        assert ours.take() == [Exit()]
        assert ours.closed and "token" in ours.error


@pytest.mark.ci
def test_trials_get_one_version_of_a_library_that_is_upgraded_and_a_temporary_folder(
    project, monkeypatch
):
    site = project.path.parent / "site-packages"
    project.write(site / "lib/__init__.py", "import tempfile\ntempfile.gettempdir()\nVERSION = 1")
    (site / "lib-1.0.dist-info").mkdir()
    monkeypatch.setenv("PYTHONPATH", str(site), prepend=os.pathsep)
    (cleaned := project.temporary / "cleaned").mkdir()
    source = f"""
        import os, pathlib, tempfile
        import lib

        def objective(trial):
            tempfile.TemporaryFile().close()
            site = pathlib.Path({str(site)!r})
            if trial.number == 1:
                os.rmdir({str(cleaned)!r})
            if trial.number == 2:
                (site / "lib/__init__.py").write_text("VERSION = 2")
                (site / "lib-1.0.dist-info").rename(site / "lib-2.0.dist-info")
            return lib.VERSION
    """
    trials = project.run(source, n_trials=4, env={"TMPDIR": str(cleaned)})
    assert [trial["values"] for trial in trials] == [[1], [1], [1], [2]]
    assert project.last.stderr.count("lib 1.0 is now 2.0") == 1
