"""Trials behave on a cluster as they do on one machine."""

import json
import sys

import pytest

from tests.cluster.nodes import NODE
from tests.pausing import gallery

pytestmark = pytest.mark.slow


def files_of(project, trial, name):
    return json.loads((project.path / trial["dir"] / name).read_text())


def test_failures_limits_and_recovery_are_as_they_are_locally(project, cluster):
    kinds = ["segfault", "raise", "hang", "hog", "shrink", "escape", "kill_supervisor", "prune"]
    trials = project.run(
        """
        import ctypes, os, signal, subprocess, sys, time
        import optuna

        def objective(trial):
            kind = trial.params["kind"]
            if kind == "segfault":
                ctypes.string_at(0)
            if kind == "raise":
                raise ValueError("no good")
            if kind == "hang":
                time.sleep(600)
            if kind == "hog":
                held = b"x" * 600_000_000
                while held:
                    print(flush=True)
                    time.sleep(0.1)
            if kind == "shrink" and trial.micro_batch(8) > 2:
                raise RuntimeError("CUDA out of memory. Tried to allocate 2.00 GiB")
            if kind == "escape":
                subprocess.Popen(["sleep", "600"], start_new_session=True)
            if kind == "kill_supervisor" and trial.attempt == 1:
                os.kill(os.getppid(), signal.SIGKILL)
                time.sleep(600)
            if kind == "prune":
                trial.report(1.0, 3)
                raise optuna.TrialPruned
            return trial.attempt
        """,
        ray="auto",
        space={"kind": kinds},
        enqueue=[{"kind": kind} for kind in kinds],
        n_trials=len(kinds),
        stall_timeout=5,
        trial_memory="300MB",
    )
    by_kind = {trial["params"]["kind"]: trial for trial in trials}
    assert {kind: (trial["outcome"], trial["attempts"]) for kind, trial in by_kind.items()} == {
        "segfault": ("crash", 1),
        "raise": ("error", 1),
        "hang": ("stalled", 1),
        "hog": ("host_oom", 1),
        "shrink": ("complete", 3),
        "escape": ("complete", 1),
        "kill_supervisor": ("complete", 2),
        "prune": ("pruned", 1),
    }
    assert "SIGSEGV" in by_kind["segfault"]["reason"]
    assert "no good" in by_kind["raise"]["reason"]
    assert "ValueError: no good" in project.log(by_kind["raise"]["number"])
    assert "room for 2 trials at once, each with 1 CPU and no GPU" in project.last.stderr


def test_a_connected_script_keeps_its_connection_and_gives_trials_its_variables(project, cluster):
    script = project.write(
        "script.py",
        f"""
        import json, os, signal, time
        from pathlib import Path
        import ray
        from sweeper import Sweeper

        ray.init({cluster.address!r}, runtime_env={{"env_vars": {{"FROM_RUNTIME_ENV": "1"}}}})
        os.environ.update(DATA_PATH="/data", PATH="/nowhere", CUDA_VISIBLE_DEVICES="7")
        handler = signal.getsignal(signal.SIGTERM)

        def objective(trial):
            blocked = list(signal.pthread_sigmask(signal.SIG_BLOCK, []))
            seen = dict(env=dict(os.environ), pid=os.getpid(), blocked=blocked)
            (trial.dir / "seen").write_text(json.dumps(seen))
            Path("on " + os.environ[{NODE!r}].split()[0]).touch()
            while len(list(Path().glob("on *"))) < 2:
                time.sleep(0.02)
            return trial.suggest_float("x", 0, 1)

        study = Sweeper(objective, name="demo", ray="auto", n_trials=6, env={{"GIVEN": "1"}}).run()
        assert len(study.trials) == 6
        assert signal.getsignal(signal.SIGTERM) is handler
        assert ray.get(ray.remote(lambda: 1).remote()) == 1
        """,
    )
    project.python(script)
    seen = [files_of(project, trial, "seen") for trial in project.trials()]
    assert len({each["pid"] for each in seen}) == 6
    for each in seen:
        env = each["env"]
        assert (env["DATA_PATH"], env["GIVEN"], env["FROM_RUNTIME_ENV"]) == ("/data", "1", "1")
        assert (env["CUDA_VISIBLE_DEVICES"], each["blocked"]) == ("", [])
        assert env["PATH"] != "/nowhere"
        assert env.keys().isdisjoint({"RAY_JOB_ID", "RAY_RAYLET_PID", "PYTHONBREAKPOINT"})


def test_a_command_runs_on_the_cluster(project, cluster):
    project.write("train.py", f"import os, sys\nos.environ[{NODE!r}]\nprint('loss:', sys.argv[1])")
    trials = project.run(
        ray=cluster.address,
        command=[sys.executable, "train.py", "{x}"],
        metric="loss",
        space={"x": [1, 2, 3]},
        sampler="grid",
        start_method="spawn",
        n_jobs=3,
    )
    assert sorted(trial["values"] for trial in trials) == [[1], [2], [3]]
    assert "`n_jobs` is 3, but the cluster has room for 2 trials" in project.last.stderr


def test_slots_of_one_node_share_a_fork_server_and_get_their_own_gpus(project, cluster):
    cluster.add("big", cpus=4, gpus=2, env={"CUDA_VISIBLE_DEVICES": "4,6"})
    trials = project.run(
        """
        import json, os, time
        from pathlib import Path
        import psutil

        def objective(trial):
            mask, fork_server = os.environ["CUDA_VISIBLE_DEVICES"], psutil.Process().parent().ppid()
            (trial.dir / "seen").write_text(json.dumps([mask, fork_server]))
            while len(list(Path().glob("sweeps/demo/trials/*/files/seen"))) < 4:
                time.sleep(0.02)
            return 0
        """,
        ray="auto",
        gpus_per_trial=0.5,
        n_trials=4,
    )
    masks, fork_servers = zip(*(files_of(project, trial, "seen") for trial in trials), strict=True)
    assert len(set(fork_servers)) == 1
    assert sorted(masks.count(mask) for mask in set(masks)) == [2, 2]


def test_compared_values_are_searched_and_confirmed_on_the_cluster(project, cluster):
    source = f"""
        import os

        def objective(trial):
            assert {NODE!r} in os.environ
            return trial.params["x"] + 9 * (trial.params["kind"] == "old") + trial.seed / 1e10
    """
    space = {"kind": ["old", "new"], "x": {"low": 0.0, "high": 0.5}}
    trials = project.run(
        source, ray="auto", space=space, compare="kind", n_trials=6, seed=0, confirm={"seeds": 2}
    )
    assert sorted(trial["params"]["kind"] for trial in trials) == ["new"] * 3 + ["old"] * 3
    status = project.status()
    confirmed = status["confirmed"]
    for candidate in confirmed["candidates"]:
        params = trials[candidate["number"]]["params"]
        own = params["x"] + 9 * (params["kind"] == "old")
        assert candidate["values"] == [own + seed / 1e10 for seed in confirmed["seeds"]]
    assert len(confirmed["candidates"]) == 2
    verdicts = {each["value"]: each["verdict"] for each in status["compared"]["values"]}
    assert verdicts == {"old": None, "new": "better"}


def test_frozen_trials_go_on_where_they_are(project, cluster):
    expected = gallery.straight_through(project, "forgets its count")
    config = gallery.configure(project, "forgets its count", ray="auto", n_jobs=2, **gallery.BUDGET)
    assert " goes on in node " in project.sweep("start", config).stderr
    assert gallery.values_of(project) == expected
    assert gallery.steps_trained() == 3 * 8
