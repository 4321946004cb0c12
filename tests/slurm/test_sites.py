"""What differs between sites: partitions, drained nodes, shell set-up, variables and rules."""

import shutil

import pytest

from sweeper import ConfigError, Sweeper
from tests.project import wait_until

pytestmark = pytest.mark.slow

ZERO = "def objective(trial): return 0"


def wrap(project, monkeypatch, names, check):
    """Puts a site's check, in shell, before those commands of Slurm's."""
    for name in names:
        text = f'#!/bin/sh\n{check}\nexec {shutil.which(name)} "$@"\n'
        project.write(f"bin/{name}", text).chmod(0o755)
    monkeypatch.setenv("PATH", str(project.path / "bin"), prepend=":")


def test_a_job_waits_for_the_one_of_its_partitions_that_can_run_it(project, slurm):
    # Slurm shows the other partition's reason only for a job that is not the next in line.
    blockers = [slurm.submit(f"--partition={slurm.gpu_partition()}", "--exclusive") for _ in "ab"]
    wait_until(lambda: slurm.ids("running"))
    options = {"partition": ["gpu", "short"], "time": 60}
    project.config(ZERO, slurm=options, gpus="none", n_trials=1)
    sweep = project.start()
    wait_until(lambda: "PartitionTimeLimit" in sweep.output())
    slurm.run("scancel", *blockers)
    assert sweep.wait(120) == 0, sweep.output()


@pytest.mark.parametrize(
    ("limits", "told"),
    [
        (["MaxTime=5", "MaxTime=9"], "PartitionTimeLimit"),
        (["MinNodes=2"], "PartitionNodeLimit"),
        (["MaxMemPerNode=100"], "MaxMemPerLimit"),
        (["AllowAccounts=others"], "can't use this partition"),
    ],
)
def test_a_job_that_no_partition_will_run_ends_the_sweep(project, slurm, monkeypatch, limits, told):
    # For its first seconds, Slurm gives most of these jobs the one reason PartitionConfig.
    wrap(project, monkeypatch, ["squeue"], 'case "$*" in *%r*) sleep 4;; esac')
    partitions = [slurm.partition("Nodes=cpu", limit) for limit in limits]
    project.run(ZERO, slurm={"partition": partitions, "time": 60, "mem": "1G"}, status=2)
    assert told in project.last.stderr.partition("can never start")[2]


def test_a_sweep_waits_for_drained_nodes_unless_none_of_them_fits(project, slurm):
    options = {"partition": slurm.gpu_partition()}
    slurm.run("scontrol", "update", "node=gpu", "state=drain", "reason=repair")
    try:
        with pytest.raises(ConfigError, match="node configuration is not available"):
            Sweeper(lambda trial: 0, slurm=options, gpus_per_trial=3).run()
        project.config(ZERO, slurm=options, n_trials=1)
        sweep = project.start()
        wait_until(lambda: "waiting in the queue" in sweep.output() or sweep.poll() is not None)
    finally:
        slurm.run("scontrol", "update", "node=gpu", "state=resume")
    assert sweep.wait(120) == 0, sweep.output()


def test_a_command_may_fail_within_a_file_that_setup_sources(project, slurm):
    project.write("conda.sh", "unalias conda 2>/dev/null\nfalse\nexport ACTIVE=7\n")
    source = "import os\ndef objective(trial): return int(os.environ['ACTIVE'])"
    (trial,) = project.run(source, slurm={"setup": "source conda.sh"}, n_trials=1)
    assert trial["values"] == [7]
    failing = "slurm.setup=['source conda.sh', 'source gone.sh', 'true']"
    done = project.sweep("start", "demo.yaml", "--fresh", "--set", failing, status=2)
    assert "setup failed with status 1: source gone.sh" in done.stderr


def test_sbatchs_variables_count_as_options(project, slurm, monkeypatch):
    monkeypatch.setenv("SBATCH_PARTITION", slurm.gpu_partition())
    monkeypatch.setenv("SBATCH_GRES", "gpu:2")
    monkeypatch.setenv("SBATCH_CPUS_PER_GPU", "3")
    source = """
        from os import environ

        def objective(trial):
            return 10 * int(environ["SLURM_GPUS_ON_NODE"]) + int(environ["SLURM_CPUS_ON_NODE"])
    """
    assert [trial["values"] for trial in project.run(source, slurm={}, n_trials=1)] == [[26]]


@pytest.mark.parametrize("variable", ["SLURM_CLUSTERS", "SBATCH_CLUSTERS"])
def test_every_command_goes_to_the_chosen_cluster(project, slurm, monkeypatch, variable):
    with monkeypatch.context() as patch:
        patch.setenv(variable, "far,near")
        with pytest.raises(ConfigError, match="set it to one cluster"):
            Sweeper(lambda trial: 0, slurm={}).run()
        patch.setenv(variable, "far")
        with pytest.raises(ConfigError, match="'far' can't be reached"):
            Sweeper(lambda trial: 0, slurm={}).run()

        # A second cluster needs an accounting database, so the only one plays its part.
        names = ["sbatch", "scancel", "sinfo", "squeue"]
        notes = f'echo "${{0##*/}}:$SLURM_CLUSTERS" >> {project.path}/calls; unset SLURM_CLUSTERS'
        wrap(project, patch, names, notes)
        project.run(ZERO, slurm={}, n_trials=1)
    assert set((project.path / "calls").read_text().split()) == {f"{name}:far" for name in names}


@pytest.mark.parametrize(("refused", "options"), [("*--ntasks*", {}), ("*", {"ntasks": 1})])
def test_a_site_may_refuse_ntasks_or_demand_it(project, slurm, monkeypatch, refused, options):
    demanded = "*--ntasks=1*) ;;" if options else ""
    wrap(project, monkeypatch, ["sbatch"], f'case "$*" in {demanded} {refused}) exit 1;; esac')
    assert [trial["values"] for trial in project.run(ZERO, slurm=options, n_trials=1)] == [[0]]


def test_a_node_that_cannot_enforce_trial_memory_gets_no_trial(project, slurm):
    hides = """
        import os
        os.path.exists = lambda path, real=os.path.exists: "smaps_" not in str(path) and real(path)
    """
    project.write("kernel/sitecustomize.py", hides)
    options = {"setup": "export PYTHONPATH=$PWD/kernel:$PYTHONPATH"}
    assert project.run(ZERO, slurm=options, trial_memory="1GiB", status=2) == []
    assert "this node cannot enforce `trial_memory`" in project.last.stderr
