"""Sweeps in a real gVisor sandbox, as hosted notebooks and GPU sandboxes use. It has no network."""

import os
import shutil
import subprocess
import sys

import pytest

from tests.pausing import gallery

pytestmark = pytest.mark.slow


@pytest.fixture
def sandboxed(project):
    """Runs a shell line there, in which `sweep` is the command. Returns what it has printed."""
    if not shutil.which("runsc") or os.geteuid():
        pytest.skip("needs root, and gVisor's runsc")
    project.write("bin/sweep", f'#!/bin/sh\nexec {sys.executable} -m sweeper "$@"\n').chmod(0o755)
    runsc = ["runsc", f"--root={project.temporary}", "--network=none", "--ignore-cgroups"]
    # Only the sandbox's own file systems can hold a socket.
    prelude = f"export PATH={project.path}/bin:$PATH TMPDIR=/dev/shm"

    def run(line, status=0):
        command = [*runsc, "do", "--force-overlay=false", "/bin/sh", "-c", f"{prelude}; {line}"]
        done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True)
        assert done.returncode == status, done.stdout + done.stderr
        return done.stdout + done.stderr

    return run


def test_trial_memory_is_refused_at_the_start_and_while_the_sweep_runs(project, sandboxed):
    source = """
        import pathlib, time

        def objective(trial):
            pathlib.Path("running").touch()
            while not pathlib.Path("go").exists():
                time.sleep(0.05)
            return 0
    """
    project.config(source, n_trials=1)
    told = "this machine cannot enforce `trial_memory`"
    assert told in sandboxed("sweep start demo.yaml --set trial_memory=1GiB", status=2)
    assert not (project.path / "sweeps").exists()
    steer = "until [ -e running ]; do sleep 0.1; done; sweep set sweeps/demo trial_memory=1GiB"
    assert told in sandboxed(f"({steer}; touch go) & sweep start demo.yaml && wait")
    assert [trial["outcome"] for trial in project.trials()] == ["complete"]


def test_a_peak_has_a_trials_children_and_not_its_mapped_files(project, sandboxed):
    source = """
        import mmap, os, time

        def objective(trial):
            if trial.number:
                data = mmap.mmap(os.open("data", os.O_RDONLY), 0, prot=mmap.PROT_READ)
                assert data.find(b"y") < 0
            elif not os.fork():
                data = b"x" * 2**27
                open("taken", "w").close()
                time.sleep(600)
            while not os.path.exists("taken"):
                time.sleep(0.05)
            time.sleep(3)
            return 0
    """
    (project.path / "data").write_bytes(b"x" * 2**27)
    project.config(source, n_trials=2)
    sandboxed("sweep start demo.yaml")
    with_child, with_file = (trial["peak_host_memory"] for trial in project.trials())
    assert with_child > 2**27 and with_file < 2**26


def test_no_trial_is_frozen_with_a_lock_that_the_sandbox_hides(project, sandboxed):
    expected = gallery.straight_through(project, "holds a lock")
    gallery.configure(project, "holds a lock", **gallery.BUDGET)
    assert "does not show whether it holds a lock" in sandboxed("sweep start demo.yaml")
    assert gallery.values_of(project) == expected


def test_the_doctor_says_what_the_sandbox_lacks(sandboxed):
    assert "warning  trial_memory" in sandboxed("sweep doctor")
