import fcntl
import os
import subprocess
import uuid
from typing import NamedTuple

import pytest

from tests.project import wait_until


class QueuedJob(NamedTuple):
    id: str
    state: str
    name: str


class Slurm:
    """The cluster of .ci/slurm, as far as one test uses it. Tests share it, side by side."""

    def __init__(self, project, gpu_lock):
        self._folder = str(project.path)
        self._gpu_lock = gpu_lock

    def gpu_partition(self):
        """Waits until no other test uses the two GPUs, and keeps them until this test ends.

        Two tests that each need both would otherwise get one each, and wait for each other.
        """
        fcntl.flock(self._gpu_lock, fcntl.LOCK_EX)
        return "gpu"

    def run(self, *command, **options):
        done = subprocess.run(command, capture_output=True, text=True, **options)
        assert done.returncode == 0, done.stderr
        return done.stdout.strip()

    def partition(self, *options):
        """A partition of this test's own."""
        name = f"p{uuid.uuid4().hex[:8]}"
        self.run("scontrol", "create", f"PartitionName={name}", *options)
        return name

    def submit(self, *options, script="#!/bin/sh\nexec sleep 600"):
        return self.run("sbatch", "--parsable", *options, input=script)

    def start_soon(self, job):
        """Slurm holds a requeued job for minutes, and fails one that restarts within a second."""
        self.run("scontrol", "update", f"job={job}", "StartTime=now+3")

    def jobs(self, states="pending,running,completing"):
        """Those that were submitted from the test's folder."""
        listing = self.run("squeue", "--noheader", f"--states={states}", "--format=%Z|%i|%T|%j")
        rows = (line.split("|", 3) for line in listing.splitlines())
        return [QueuedJob(*row) for folder, *row in rows if folder == self._folder]

    def ids(self, states="pending,running,completing"):
        return {job.id for job in self.jobs(states)}


@pytest.fixture
def slurm(project):
    """The test fails if it leaves a job behind."""
    if not os.environ.get("SWEEPER_TEST_SLURM"):
        pytest.skip("Slurm is started only without a network: run pytest under .ci/slurm")
    with open(os.environ["SLURM_CONF"] + ".gpus", "w") as gpu_lock:
        cluster = Slurm(project, gpu_lock)
        yield cluster
        try:
            wait_until(lambda: not cluster.jobs(), timeout=60)
        finally:
            if left := cluster.ids():
                cluster.run("scancel", *left)
