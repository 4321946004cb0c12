"""Sweeps on a real Slurm cluster."""

import contextlib
import json
import os
import re
import shutil
import signal
import stat
import sys

import psutil
import pytest

from tests.pausing import gallery
from tests.project import REPOSITORY, wait_until

pytestmark = pytest.mark.slow

TELLS_JOB = "export JOB=$SLURM_JOB_ID"

# It answers SIGTERM as trainers do, by returning a value that must not count.
WAITS_FOR_GO = """
    import json, os, signal, time
    from pathlib import Path

    def objective(trial):
        trial.suggest_float("x", 0, 1)
        stops = []
        signal.signal(signal.SIGTERM, lambda *_: stops.append(1))
        last = trial.last_checkpoint
        count = int((last / "count").read_text()) + 1 if last else 1
        with trial.checkpoint() as folder:
            (folder / "count").write_text(str(count))
        (trial.dir / "env").write_text(json.dumps(dict(os.environ)))
        Path(f"running {trial.number} {count} {os.environ.get('JOB')} {os.getpid()}").touch()
        while not (Path("go").exists() or stops):
            time.sleep(0.02)
        return -1 if stops else count
"""


def started(project, sweep, count):
    """Waits for that many attempts. Gives the job and the pid of each, with the latest last."""

    def found():
        assert sweep.poll() is None, sweep.output()
        paths = sorted(project.path.glob("running *"), key=lambda path: path.stat().st_mtime_ns)
        return len(paths) >= count and [path.name.split()[3:] for path in paths]

    return [(job, int(pid)) for job, pid in wait_until(found)]


def finish(project, sweep):
    project.write("go", "")
    assert sweep.wait(120) == 0, sweep.output()
    return sorted(
        (trial["outcome"], trial["attempts"], trial["values"]) for trial in project.trials()
    )


def environment(project, number):
    return json.loads((project.path / f"sweeps/demo/trials/{number:04d}/files/env").read_text())


def test_a_checkpoint_named_after_the_job_belongs_to_one_trial(project, slurm):
    """The script trains twice: directly, and as a step of the job, which needs the real id."""
    script = """
        echo >> "saved-$SLURM_JOB_ID"
        srun sh -c 'echo >> "saved-$SLURM_JOB_ID"; echo >> "saved-$SLURM_JOBID"'
        echo "epochs: $(wc -l < "saved-$SLURM_JOB_ID")"
    """
    project.write("job.sh", script)
    settings = {"metric": "epochs", "direction": "minimize", "space": {"x": [1]}, "n_trials": 3}
    trials = project.run(command="bash -e job.sh {x}", slurm={}, **settings)
    assert [trial["values"] for trial in trials] == [[3]] * 3
    assert len(slurm.ids("all")) == 1


def test_trials_on_declared_gpus_go_on_after_pre_emption_and_scancel(project, slurm, monkeypatch):
    monkeypatch.setenv("SLURM_NTASKS", "9")  # As if the sweep itself ran in a job.
    awkward = "$(touch injected); 'a' \"b\""
    options = {"comment": awkward, "setup": ["export API_TOKEN=hunter2", TELLS_JOB]}
    options["partition"] = slurm.gpu_partition()
    project.config(WAITS_FOR_GO, slurm=options, n_jobs=3, n_trials=3)
    sweep = project.start()
    first = started(project, sweep, 2)
    seen = [environment(project, number) for number in (0, 1)]
    assert sorted(env["CUDA_VISIBLE_DEVICES"] for env in seen) == ["0", "1"]
    assert seen[0]["API_TOKEN"] == "hunter2" and "SLURM_NTASKS" not in seen[0]
    assert f"Comment={awkward}" in slurm.run("scontrol", "show", "job", first[0][0])

    (pending,) = wait_until(lambda: slurm.ids("pending"))
    wait_until(lambda: project.status().get("queue") == [f"job {pending}: pending (Resources)"])
    assert {t["place"] for t in project.trials()} == {f"job {job} on gpu" for job, _ in first}

    keys = json.loads(seen[0]["SWEEPER_TRIAL"])[1]["endpoint"]
    addresses = project.path / "sweeps/demo/.run/slurm/addresses"
    secrets = [keys["secret_key"], json.loads(addresses.read_text())[1]["endpoint"]["secret_key"]]
    texts = []
    for file in project.path.glob("sweeps/**/*"):
        with contextlib.suppress(FileNotFoundError):
            if file.is_file() and file.name != "env" and file.stat().st_mode & stat.S_IROTH:
                texts.append(file.read_text(errors="replace"))
    for process in project.processes():
        with contextlib.suppress(psutil.NoSuchProcess):
            texts.append(" ".join(process.cmdline()))
    assert not [secret for secret in (*secrets, "hunter2") for text in texts if secret in text]

    urgent = slurm.submit("--partition=urgent", "--gres=gpu:2")
    wait_until(lambda: slurm.ids("running") == {urgent})
    wait_until(lambda: sweep.output().count("(PREEMPTED)") == 2)
    slurm.run("scancel", urgent)
    slurm.run("scancel", started(project, sweep, 4)[-1][0])
    started(project, sweep, 5)
    assert finish(project, sweep) == [("complete", count, [count]) for count in (1, 2, 3)]
    assert not (project.path / "injected").exists()


def test_no_job_outlives_a_killed_coordinator_and_no_other_job_is_touched(project, slurm):
    options = {"setup": ["export A=1"]}
    project.config(WAITS_FOR_GO, slurm=options, n_jobs=1, n_trials=2)
    sweep = project.start()
    started(project, sweep, 1)
    (job,) = slurm.jobs()
    slurm.submit("--hold", f"--job-name={job.name}")  # One of the sweep's that is still pending.
    other = slurm.submit("--hold", "--job-name=sweep-0123456789-abcdef")
    sweep.kill()
    wait_until(lambda: slurm.ids() == {other} and not project.processes())

    # This is what the sweep would have left if its whole machine had gone down.
    left = slurm.submit("--hold", f"--job-name={job.name}")
    resumed = project.background("-m", "sweeper", "resume", "sweeps/demo")
    _, pid = started(project, resumed, 2)[-1]
    assert left not in slurm.ids() and environment(project, 0)["A"] == "1"

    psutil.Process(pid).parent().parent().parent().kill()  # The job's agent.
    started(project, resumed, 3)
    assert finish(project, resumed) == [("complete", 1, [1]), ("complete", 3, [3])]
    wait_until(lambda: slurm.ids() == {other})
    slurm.run("scancel", other)


def test_failures_are_diagnosed_and_idle_jobs_given_back_though_slurms_commands_fail(
    project, slurm, monkeypatch
):
    for name in ("sbatch", "squeue"):
        wrapper = f"""
            #!/bin/sh
            echo >> {name}.calls
            [ "$(wc -l < {name}.calls)" != 2 ] || {{ echo "Socket timed out" >&2; exit 1; }}
            exec {shutil.which(name)} "$@"
        """
        project.write(f"bin/{name}", wrapper).chmod(0o755)
    source = """
        import ctypes, os, pathlib, time

        def objective(trial):
            kind = trial.params["kind"]
            if kind == "segfault":
                ctypes.string_at(0)
            held = b"x" * 900_000_000 if (kind, os.environ["RANK"]) == ("hog", "0") else None
            while held or (kind == "last" and not pathlib.Path("go").exists()):
                time.sleep(0.02)
            return int(os.environ["WORLD_SIZE"]) * 10 + int(os.environ["SLURM_CPUS_ON_NODE"])
    """
    kinds = ["hog", "segfault", "fine", "last"]
    project.config(
        source,
        slurm={"mem": "800M"},
        space={"kind": kinds},
        enqueue=[{"kind": kind} for kind in kinds],
        n_trials=4,
        n_jobs=3,
        ranks_per_trial=2,
    )
    sweep = project.start(env=os.environ | {"PATH": f"{project.path}/bin:{os.environ['PATH']}"})
    wait_until(lambda: "[3/4]" in sweep.output() or sweep.poll() is not None)
    wait_until(lambda: len(slurm.jobs()) <= 1)
    assert finish(project, sweep) == [
        *[("complete", 1, [22])] * 2,
        ("crash", 1, None),
        ("host_oom", 1, None),
    ]
    assert "could not be submitted, and is tried again: Socket timed out" in sweep.output()


def test_a_command_moves_on_from_a_job_that_is_near_its_time_limit(project, slurm):
    script = """
        import os, pathlib, time
        pathlib.Path(f"running 0 0 {os.environ['JOB']} {os.getpid()}").touch()
        while not pathlib.Path("go").exists():
            time.sleep(0.02)
        print("job:", os.environ["JOB"])
    """
    project.write("train.py", script)
    # Slurm counts in minutes, so its clock is put forward: every job has one second left.
    wrapper = f"""
        #!/bin/bash
        {shutil.which("squeue")} "$@" > listing
        sed -i -E 's/^([0-9]+[|]RUNNING[|][^|]*)[|][^|]*/\\1|0:01/' listing
        cat listing
        ! grep -q RUNNING listing || echo >> told
    """
    project.write("bin/squeue", wrapper).chmod(0o755)
    project.write("told", "")
    command = [sys.executable, "train.py", "{x}"]
    settings = {"metric": "job", "direction": "minimize", "space": {"x": [1]}, "n_trials": 2}
    project.config(command=command, slurm={"time": 5, "setup": TELLS_JOB}, **settings)
    sweep = project.start(env=os.environ | {"PATH": f"{project.path}/bin:{os.environ['PATH']}"})
    started(project, sweep, 1)
    # The launcher asks a second time only after it has acted on the first answer.
    wait_until(lambda: len(project.path.joinpath("told").read_text()) >= 2)
    ended = finish(project, sweep)
    assert [attempts for _, attempts, _ in ended] == [1, 1] and ended[0] != ended[1]


def test_the_manuals_batch_script_goes_on_after_its_time_limit(project, slurm):
    manual = (REPOSITORY / "docs/clusters.md").read_text()
    (script,) = re.findall(r"```bash\n(#!.*?)```", manual, re.DOTALL)
    project.write("bin/sweep", f'#!/bin/sh\nexec {sys.executable} -m sweeper "$@"\n').chmod(0o755)
    project.config(WAITS_FOR_GO, n_trials=1)
    path = f"--export=ALL,PATH={project.path}/bin:{os.environ['PATH']}"
    job = slurm.submit(path, "--gres=none", script=script)
    wait_until(lambda: list(project.path.glob("running *")))
    slurm.run("scancel", "--batch", f"--signal={signal.SIGUSR1.name}", job)
    wait_until(lambda: slurm.ids("pending") == {job})
    project.write("go", "")
    slurm.start_soon(job)
    wait_until(lambda: slurm.ids("completed") == {job})
    assert [(trial["attempts"], trial["values"]) for trial in project.trials()] == [(2, [2])]


def test_the_queue_uses_no_time_budget_and_n_jobs_can_be_set_while_it_runs(project, slurm):
    project.config(
        WAITS_FOR_GO, slurm={"hold": True}, n_jobs=1, budget="1h", max_step=1, n_trials=2
    )
    sweep = project.start()
    wait_until(lambda: "waiting in the queue (JobHeld" in sweep.output())
    project.sweep("set", "sweeps/demo", "n_jobs=2")
    wait_until(lambda: len(slurm.ids("pending")) == 2)
    project.sweep("set", "sweeps/demo", "n_jobs=1")
    wait_until(lambda: len(slurm.ids("pending")) == 1)
    assert "pending (JobHeld" in project.sweep("status", "sweeps/demo").stdout
    slurm.submit("--hold")
    sweep.send_signal(signal.SIGINT)
    assert sweep.wait(120) == 130
    assert project.status()["budget"]["spent"] < 2
    (other,) = slurm.ids()
    slurm.run("scancel", other)


def test_a_detached_sweep_that_waits_in_the_queue_can_be_steered(project, slurm):
    project.config(WAITS_FOR_GO, n_trials=2, n_jobs=1, slurm={"begin": "now+3600"})
    assert "goes on without this terminal" in project.sweep("start", "demo.yaml", "--detach").stdout
    (job,) = slurm.ids("pending")
    slurm.run("scontrol", "update", f"job={job}", "StartTime=now")
    wait_until(lambda: list(project.path.glob("running 0 *")))
    project.sweep("set", "sweeps/demo", "trial_timeout=0.5s")
    project.sweep("cancel", "sweeps/demo", 0)
    wait_until(lambda: project.status()["state"] != "running")
    assert [trial["outcome"] for trial in project.trials()] == ["cancelled", "timeout"]


def test_a_job_with_a_faulty_gpu_gets_no_more_trials(project, slurm):
    source = """
        import os, time

        def objective(trial):
            if os.environ["CUDA_VISIBLE_DEVICES"] == "0":
                raise RuntimeError("CUDA error: uncorrectable ECC error encountered")
            time.sleep(0.1)
            return 0
    """
    # Either job may be much the slower, so no number of trials is sure to bring two faults.
    project.config(source, slurm={"partition": slurm.gpu_partition()}, n_jobs=2, n_trials=10_000)
    sweep = project.start()

    def since_the_notice():
        return sweep.output().partition("no longer using GPU 0 (job")[2]

    wait_until(lambda: since_the_notice().count(" complete: ") >= 10)
    sweep.send_signal(signal.SIGINT)
    assert sweep.wait(120) == 130
    assert {trial["outcome"] for trial in project.trials()} <= {"complete", "interrupted"}
    assert "no longer using" not in since_the_notice()
    # The line of a trial that was starting at that moment may come after the notice.
    assert len(re.findall(r"started .* on GPU 0", since_the_notice())) <= 1
    assert not slurm.ids("running") | slurm.ids("pending")


def test_a_confirmation_runs_in_the_jobs_of_its_search(project, slurm):
    source = """
        import time

        def objective(trial):
            time.sleep(1 + 6 * (trial.number == 1 and trial.seed == 0))
            return trial.suggest_float("x", 0, 1) + trial.seed / 1e9
    """
    project.run(source, slurm={}, n_jobs=2, n_trials=2, seed=0, confirm={"top": 2, "seeds": 2})
    assert len(project.status()["confirmed"]["seeds"]) == 2
    assert len(slurm.ids("all")) == 2


def test_frozen_trials_go_on_in_their_job_or_start_over_when_it_is_lost(project, slurm):
    expected = gallery.straight_through(project, "saves nothing")
    script = project.path / "script.py"
    waits = "    while x == 0.3 and not os.path.exists('go'):\n        open('waits', 'w').close()\n"
    gallery.configure(project, "saves nothing", slurm={}, **gallery.BUDGET)
    script.write_text(
        script.read_text().replace("    time.sleep(0.04)\n", f"{waits}        time.sleep(0.04)\n")
    )
    sweep = project.start()
    wait_until((project.path / "waits").exists)
    assert any("frozen_memory" in trial for trial in project.trials())
    slurm.run("scancel", *slurm.ids())
    wait_until(lambda: not any("frozen_memory" in trial for trial in project.trials()))
    finish(project, sweep)
    assert gallery.values_of(project) == expected

    gallery.configure(project, "saves nothing", slurm={}, n_jobs=2, **gallery.BUDGET)
    assert " goes on in job " in project.sweep("start", "demo.yaml", "--fresh").stderr
    assert gallery.values_of(project) == expected
