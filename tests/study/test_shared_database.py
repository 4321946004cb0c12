"""Whole sweeps on a real PostgreSQL."""

from functools import partial

import pytest

from tests.project import wait_until
from tests.study.conftest import PASSWORD
from tests.study.staging import HELD, contents, holding, outcomes

pytestmark = pytest.mark.slow

IMPATIENT = """
    from sweeper.cli import main
    from sweeper.storage import database

    database.PATIENCE = 1
    main()
"""


def test_a_job_leaves_the_interrupted_trials_of_another_alone(project, postgres):
    project.config(HELD, storage=postgres.new_database(), n_trials=1)
    with holding(project, partial(project.start, "--set", "dir=a"), 0) as job:
        job.kill()
        job.wait()
    project.sweep("start", "demo.yaml", "--set", "dir=b")
    assert outcomes(project, "a") == ["interrupted", "complete"]


def test_a_short_outage_is_waited_out(project, postgres):
    project.config(HELD, storage=postgres.new_database(), n_trials=3)
    with holding(project, project.start, 1) as sweep:
        postgres.stop()
    postgres.start()
    assert sweep.wait() == 0, sweep.output()
    assert [trial["attempts"] for trial in project.trials()] == [1, 1, 1]


def test_a_lost_database_stops_the_sweep_cleanly(project, postgres):
    project.config(HELD, storage=postgres.new_database(), n_trials=4, n_jobs=2)
    start = partial(project.background, project.write("run.py", IMPATIENT), "start", "demo.yaml")
    with holding(project, start, 1, 2) as sweep:
        postgres.stop()
    assert sweep.wait() == 1, sweep.output()
    wait_until(lambda: not project.processes())
    assert "is lost" in sweep.output()
    assert "Traceback" not in sweep.output()
    assert PASSWORD not in sweep.output()

    postgres.start()
    project.sweep("resume", "sweeps/demo")
    assert outcomes(project) == ["complete"] * 4
    assert PASSWORD.encode() not in b"".join(contents("sweeps").values())


def test_sweeps_in_several_folders_fill_one_study(project, postgres):
    project.config(HELD, seed=0, n_trials=3, storage=postgres.new_database())
    sweeps = [project.start("--set", f"dir={name}") for name in "ab"]
    assert [sweep.wait() for sweep in sweeps] == [0, 0], [sweep.output() for sweep in sweeps]
    trials = project.trials("a")
    assert len({trial["params"]["x"] for trial in trials}) == len(trials) == 6
    assert sum(trial["dir"] is not None for trial in trials) == 3
    assert PASSWORD.encode() not in b"".join(contents(project.path / "a").values())
