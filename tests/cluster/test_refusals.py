"""What a cluster or a node cannot do is said."""

import shutil
import subprocess
import sys

import pytest

from sweeper import ConfigError, Sweeper
from sweeper_workers.system.processes import free_port
from tests.cluster.nodes import NODE
from tests.project import REPOSITORY, wait_until

TWO_RANKS = f"""
    import os, time
    from pathlib import Path

    def objective(trial):
        x = trial.suggest_float("x", 0, 1)
        node = os.environ[{NODE!r}].split()[0]
        rank, size = os.environ["RANK"], os.environ["WORLD_SIZE"]
        Path(f"rank {{rank}} of {{size}} on {{node}}").write_text(str(x))
        while not Path("go").exists():
            time.sleep(0.02)
        return x
"""


@pytest.mark.ci
def test_ray_is_not_imported_unless_it_is_asked_for_and_its_absence_is_explained(project):
    script = """if True:
        import sys
        from sweeper import Sweeper
        Sweeper(lambda trial: 0, n_trials=1).run()
        assert "ray" not in sys.modules
        sys.modules["ray"] = None
        Sweeper(lambda trial: 0, ray="auto").run()
    """
    assert "with its `ray` extra" in project.python("-c", script, status=1).stderr


@pytest.mark.slow
@pytest.mark.parametrize(
    ("settings", "told"),
    [
        ({"ray": "local"}, "give `auto` or the head node's HOST:PORT"),
        ({"ray": "ray://127.0.0.1:10001"}, "start the sweep on a machine of the cluster"),
        ({"ray": "auto", "gpus": [0]}, "Ray chooses the GPUs"),
    ],
)
def test_settings_that_cannot_work_are_refused(project, isolation, settings, told):
    with pytest.raises(ConfigError, match=told):
        Sweeper(lambda trial: 0, **settings).run()
    assert not list(project.path.iterdir())


@pytest.mark.slow
def test_a_cluster_that_is_not_there_is_not_started(project, isolation):
    with pytest.raises(ConfigError, match=r"(?s)cannot join.*refused.*`ray start`"):
        Sweeper(lambda trial: 0, ray=f"127.0.0.1:{free_port()}").run()


@pytest.mark.slow
def test_a_study_folder_that_no_node_shares_is_an_error(project, cluster):
    project.config("def objective(trial): return 0", ray="auto")
    (project.path / "sweeps").mkdir()
    privately = ["unshare", "-m", "sh", "-c", 'mount -t tmpfs none sweeps && exec "$@"', "sh"]
    sweep = [sys.executable, "-m", "sweeper", "start", "demo.yaml"]
    done = subprocess.run([*privately, *sweep], capture_output=True, text=True)
    assert done.returncode == 2, done.stderr
    told = done.stderr.partition("no node can run trials")[2]
    assert told.count(f"does not share the study folder {project.path}/sweeps/demo") == 2


@pytest.mark.slow
def test_ranks_wait_aloud_for_a_node_that_holds_them_and_has_the_same_sweeper(project, cluster):
    other = project.path.parent / "other" / "sweeper_workers"
    shutil.copytree(REPOSITORY / "workers" / "sweeper_workers", other)
    with (other / "protocol" / "messages.py").open("a") as file:
        file.write("# Another checkout.\n")
    project.config(TWO_RANKS, ray="auto", ranks_per_trial=2, n_trials=1)
    sweep = project.start()
    wait_until(lambda: "no node has room for a trial, which takes 2 CPUs" in sweep.output())

    cluster.add("fit", cpus=2)
    wait_until(lambda: len(list(project.path.glob("rank *"))) == 2)
    cluster.add("other", cpus=2, env={"PYTHONPATH": str(other.parent)})
    wait_until(lambda: "install the same one" in sweep.output())
    project.write("go", "")
    assert sweep.wait(120) == 0
    (trial,) = project.trials()
    ranks = {path.name: float(path.read_text()) for path in project.path.glob("rank *")}
    assert ranks == {f"rank {rank} of 2 on fit": trial["values"][0] for rank in (0, 1)}
