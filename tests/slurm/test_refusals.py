"""A sweep that cannot run on Slurm ends with the cause, and spends nothing."""

import math
import subprocess
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st

from sweeper import ConfigError, Sweeper
from sweeper.launchers.slurm_commands import JobInfo, sbatch_arguments, seconds_in
from sweeper.launchers.slurm_launcher import time_worth_starting


@pytest.mark.parametrize(
    ("settings", "told"),
    [
        ({"slurm": {}}, "there is no `sbatch`"),
        ({"slurm": {}, "ray": "auto"}, "cannot go with `ray`"),
        ({"slurm": {}, "gpus": [0]}, "Slurm chooses the GPUs"),
        ({"slurm": {}, "n_jobs": "auto"}, "give the number of trials"),
        ({"slurm": "gpu"}, "sbatch's long options"),
        ({"slurm": {"p": "gpu"}}, "not a long option"),
        ({"slurm": {"wra": "true"}}, "put shell lines under `setup`"),
        ({"slurm": {"ntasks": 2}}, "a job is one task"),
        ({"slurm": {"array": "0-7"}}, "`n_jobs` says how many"),
    ],
)
def test_settings_that_cannot_work_are_refused(project, monkeypatch, settings, told):
    monkeypatch.setenv("PATH", str(project.path))
    with pytest.raises(ConfigError, match=told):
        Sweeper(lambda trial: 0, **settings).run()
    assert not list(project.path.iterdir())


@pytest.mark.parametrize(
    ("options", "gpus", "asked"),
    [
        ({"exclusive": True, "hold": False}, 0, ["--exclusive", "--cpus-per-task=2"]),
        ({"cpus-per-task": "8"}, 2, ["--cpus-per-task=8", "--gres=gpu:2"]),
        ({"gres": "tmp:9G", "cpus-per-gpu": "4"}, 1, ["--gres=tmp:9G,gpu:1", "--cpus-per-gpu=4"]),
        ({"gres": "gpu:a100:1"}, 1, ["--gres=gpu:a100:1", "--cpus-per-task=2"]),
        ({"gpus-per-task": "1"}, 1, ["--gpus-per-task=1", "--cpus-per-task=2", "--ntasks=1"]),
        ({"gpus": "a100:1"}, 1, ["--gpus=a100:1", "--cpus-per-task=2"]),
    ],
)
def test_a_job_asks_for_what_a_trial_takes_unless_the_user_has_said(options, gpus, asked):
    assert sbatch_arguments(options, cpus=2, gpus=gpus)[:-2] == asked


def test_slurms_times_are_read():
    texts = ("0:07", "59:00", "4:00:01", "2-00:00:00", "UNLIMITED", "NOT_SET")
    assert list(map(seconds_in, texts)) == [7, 3540, 14401, 172800, math.inf, math.inf]


@pytest.mark.parametrize(
    ("reasons", "is_never"),
    [
        ("AssocMaxCpuPerNode QOSMaxGRESPerJob QOSMaxWallDurationPerJobLimit QOSMinGRES", True),
        ("QOSMinCpuNotSatisfied QOSNotAllowed AccountNotAllowed ReservationDeleted", True),
        ("Resources Priority PartitionDown ReqNodeNotAvail Dependency JobHeldAdmin", False),
        ("QOSMaxNodePerUserLimit QOSMaxGRESPerUser MaxCpuPerAccount AssocMaxJobsLimit", False),
        ("QOSGrpGRES AssocGrpCPUMinutesLimit QOSMaxSubmitJobPerUserLimit", False),
    ],
)
def test_a_limit_on_one_job_means_never_and_one_on_a_user_does_not(reasons, is_never):
    """Most of these reasons need an accounting database, which the test cluster does not have."""
    for reason in reasons.split():
        assert JobInfo("PENDING", reason).can_never_start({}) == is_never, reason


@given(st.lists(st.floats(0, 1e7)), st.floats(60, 1e7))
def test_a_fresh_job_always_takes_a_trial_and_a_job_about_to_end_never(durations, limit):
    assert 30 <= time_worth_starting(durations, limit) <= limit / 2


@pytest.mark.slow
@pytest.mark.parametrize(
    ("options", "told"),
    [
        ({"partition": "nowhere"}, "[Ii]nvalid partition"),
        ({"memmory": "1G"}, "unrecognized option '--memmory"),
        ({"mem": "900G"}, "node configuration is not available"),
        ({"gres": "gpu:3", "partition": "gpu"}, "node configuration is not available"),
    ],
)
def test_a_request_that_slurm_refuses_is_refused_in_its_words(project, slurm, options, told):
    with pytest.raises(ConfigError, match=told):
        Sweeper(lambda trial: 0, slurm=options).run()
    assert not list(project.path.iterdir())


@pytest.mark.slow
def test_gpus_per_trial_is_refused_in_a_partition_without_gpus(project, slurm):
    with pytest.raises(ConfigError, match=r"has no GPUs: set `partition` .* \(gpu, urgent\)"):
        Sweeper(lambda trial: 0, slurm={}, gpus_per_trial=1).run()
    assert not list(project.path.iterdir())


@pytest.mark.slow
def test_a_time_that_hydra_has_made_a_number_reaches_no_job(project, slurm):
    pytest.importorskip("hydra")
    source = """
        import hydra, os, subprocess

        @hydra.main(".", "config", version_base="1.3")
        def main(config):
            query = ["squeue", "--noheader", "--format=%l", "--job", os.environ["JOB"]]
            return float(subprocess.check_output(query) == b"4:00:00\\n")

        main()
    """
    project.write("train.py", source)
    config = """
        x: 0
        hydra:
          sweeper:
            n_trials: 1
            slurm:
              setup: export JOB=$SLURM_JOB_ID
              time: TIME
    """
    sweep = ["train.py", "-m", "hydra/sweeper=sweeper", "x=1,2"]
    project.write("config.yaml", config.replace("TIME", "4:00:00"))
    assert "both 4:00:00 and 14400" in project.python(*sweep, status=2).stderr
    assert not slurm.jobs("all")
    project.write("config.yaml", config.replace("TIME", '"4:00:00"'))
    project.python(*sweep)
    assert [trial["values"] for trial in project.trials("sweeps/train")] == [[1]]


def again_under(wrapper):
    """A line of `setup` that runs the rest of the batch script under that command."""
    return f'[ -n "$INSIDE" ] || INSIDE=1 exec {wrapper} bash "$0" "$sweeper_key"'


@pytest.mark.slow
@pytest.mark.parametrize(
    ("options", "told"),
    [
        ({"setup": ["echo loading", "no-module load cuda"]}, "no-module: command not found"),
        ({"setup": ["export PYTHONPATH=$PWD/empty"]}, "has no Sweeper on this node"),
        ({"setup": [again_under("unshare --net")]}, "cannot reach the coordinator"),
        ({"partition": "short", "time": 60}, "can never start: PartitionTimeLimit"),
    ],
)
def test_jobs_that_cannot_run_trials_end_the_sweep(project, slurm, options, told):
    project.write("empty/sweeper.py", "raise ImportError('not here')")
    assert project.run("def objective(trial): return 0", slurm=options, n_jobs=3, status=2) == []
    assert told in project.last.stderr
    assert len(slurm.jobs("all")) <= 5


@pytest.mark.slow
def test_a_study_folder_that_no_node_shares_is_an_error(project, slurm):
    project.config("def objective(trial): return 0", slurm={}, n_jobs=3)
    (project.path / "sweeps").mkdir()
    privately = ["unshare", "-m", "sh", "-c", 'mount -t tmpfs none sweeps && exec "$@"', "sh"]
    sweep = [sys.executable, "-m", "sweeper", "start", "demo.yaml"]
    done = subprocess.run([*privately, *sweep], capture_output=True, text=True)
    assert done.returncode == 2, done.stderr
    assert f"write to the study folder, {project.path}/sweeps/demo?" in done.stderr
