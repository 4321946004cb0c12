"""The batch scripts of the manual, under bash, with a stand-in for `scontrol`."""

import os
import re
import signal
import sys
from functools import partial
from pathlib import Path

import pytest

from tests.project import REPOSITORY
from tests.study.conftest import PASSWORD
from tests.study.staging import HELD, contents, holding, outcomes

pytestmark = pytest.mark.slow


@pytest.fixture
def submit(project):
    manual = (REPOSITORY / "docs/resuming.md").read_text()
    scripts = re.findall(r"```bash\n(.*?)```", manual.replace("trials 25", "trials 3"), re.DOTALL)
    for name, line in (("sweep", f"exec {sys.executable} -m sweeper"), ("scontrol", "echo")):
        project.write(f"bin/{name}", f'#!/bin/sh\n{line} "$@"\n').chmod(0o755)
    path = f"{project.path / 'bin'}{os.pathsep}{os.environ['PATH']}"

    def run(index, **variables):
        launch = "import os, sys; os.execvp('bash', ['bash', '-c', sys.argv[1]])"
        environment = os.environ | {"PATH": path, **variables}
        return project.background("-c", launch, scripts[index], env=environment)

    return run


def test_the_batch_script_survives_its_time_limit_and_pre_emption(project, submit):
    project.config(HELD, n_trials=3)
    start = partial(submit, 0, SLURM_JOB_ID="42")
    with holding(project, start, 0) as job:
        job.send_signal(signal.SIGUSR1)
        job.wait()
    assert job.output().endswith("requeue 42\n")
    with holding(project, start, 1) as job:
        os.killpg(job.pid, signal.SIGTERM)
        job.wait()
    assert outcomes(project) == ["complete", "interrupted"]
    assert start().wait() == 0
    assert [trial["attempts"] for trial in project.trials()] == [2, 2, 1]


def test_the_job_array_fills_one_study(project, submit, postgres, monkeypatch):
    project.config(HELD, seed=0)
    monkeypatch.setenv("SWEEPER_STORAGE", postgres.new_database())
    jobs = [submit(1, SLURM_ARRAY_TASK_ID=str(index)) for index in range(2)]
    assert [job.wait() for job in jobs] == [0, 0], [job.output() for job in jobs]
    trials = project.trials("sweeps/demo-0")
    assert len({trial["params"]["x"] for trial in trials}) == len(trials) == 6
    assert sum(trial["dir"] is not None for trial in trials) == 3
    assert PASSWORD.encode() not in b"".join(contents(Path("sweeps")).values())
