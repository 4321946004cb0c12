import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.project import REPOSITORY, wait_until


@pytest.fixture(autouse=True)
def offline_environment(monkeypatch, project):
    """Should Sweeper fail to keep W&B offline, it still has nowhere to go."""
    monkeypatch.setenv("PATH", os.path.dirname(sys.executable), prepend=os.pathsep)
    monkeypatch.setenv("HOME", str(project.path.parent))
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    monkeypatch.setenv("WANDB_BASE_URL", "http://127.0.0.1:9")
    monkeypatch.delenv("WANDB_API_KEY", raising=False)


@pytest.fixture
def real_wandb():
    pytest.importorskip("wandb")


def test_a_script_that_only_prints_gets_real_values(project):
    script = """
        import json, os, sys

        json.dump([sys.argv[1:-1], json.load(open(sys.argv[-1]))], open(os.environ["OUT"], "w"))
        print("val loss: 3\\nval loss: 1\\nval loss: 2")
        """
    project.write("train.py", script)
    sweep_file = """
        method: random
        metric: {name: val loss}
        run_cap: 1
        command: [python, "${program}", "${args}", "${envvar:OUT}", "{text}", "${args_json_file}"]
        parameters:
          size: {distribution: q_normal, mu: 1000, sigma: 1, q: 100}
          optimizer: {parameters: {name: {value: "${args}"}, amp: {value: yes}}}
        """
    project.write("demo.yaml", sweep_file)
    overrides = ["--set", "program=train.py", "--set", "env.OUT=seen"]
    shown = json.loads(project.sweep("check", "demo.yaml", "--json", *overrides).stdout)
    assert (shown["sampler"], shown["n_trials"]) == ("random", 1)
    project.sweep("start", "demo.yaml", *overrides)
    arguments, config = json.loads((project.path / "seen").read_text())
    assert config == {"size": 1000, "optimizer": {"name": "${args}", "amp": True}}
    assert arguments == ["--size=1000", f"--optimizer={config['optimizer']}", "seen", "{text}"]
    (trial,) = project.trials()
    assert (trial["params"]["size"], trial["values"]) == (1000, [1])


@pytest.mark.ci
def test_a_grid_without_a_metric_runs_each_point_once(project):
    project.write("train.py", "import sys; print(*sys.argv[1:], file=open('runs', 'a'))")
    parameters = "{b: {min: 1, max: 2}, a: {values: [0, false, 0]}}"
    project.write("demo.yaml", f"program: train.py\nmethod: grid\nparameters: {parameters}")
    assert "every trial scores 0" in project.sweep("start", "demo.yaml").stderr
    runs = (project.path / "runs").read_text().splitlines()
    assert runs == [f"--a={a} --b={b}" for a in (0, False) for b in (1, 2)]


TRAINING = """
    import os, pathlib, threading
    import numpy, wandb

    os.environ["WANDB_MODE"] = "online"
    wandb.login()
    defaults = {"level": -1, "epochs": 4, "adam": {"eps": 1, "beta": 0.9}}
    run = wandb.init(project="p", mode="online", config=defaults)
    wandb.config.update({"level": -1}, allow_val_change=True)
    assert run.offline
    assert wandb.config.adam == {"eps": 1e-8, "beta": 0.9}
    assert wandb.config.text == 'no "é" \\U0001f600\\\\'
    for epoch in range(wandb.config.epochs):
        loss = wandb.config.level + abs(epoch - 2)
        print(f"val.loss={loss}")
        wandb.log({"val": {"loss": numpy.float32(loss)}, "epoch": epoch, "note": "text"})
        if wandb.config.level == 1 and not os.path.exists("waiting"):
            pathlib.Path("waiting").touch()
            threading.Event().wait()
    if wandb.config.level == 9:
        threading.Event().wait()
    """
SWEEP_FILE = r"""
    program: train.py
    method: grid
    metric: {name: val.loss}
    early_terminate: {type: hyperband, min_iter: 2}
    parameters:
      level: {values: [3, 9, 1]}
      text: {value: "no \"é\" \U0001f600\\"}
      adam: {parameters: {eps: {value: 1e-8}}}
    """


@pytest.mark.slow
@pytest.mark.usefixtures("real_wandb")
@pytest.mark.parametrize("command", ["null", "[python, -B, train.py]"], ids=["forked", "executed"])
def test_a_wandb_script_is_swept_pruned_and_resumed(project, command):
    project.write("train.py", TRAINING)
    project.write("demo.yaml", f"{SWEEP_FILE}command: {command}")
    sweep = project.start()
    wait_until(lambda: (project.path / "waiting").exists() or sweep.poll() is not None)
    sweep.kill()
    wait_until(lambda: not project.processes())
    (project.path / "demo.yaml").unlink()
    project.sweep("resume", "sweeps/demo")
    keys = ("outcome", "values", "last_step", "attempts")
    assert [[trial[key] for key in keys] for trial in project.trials()] == [
        ["complete", [3], 3, 1],
        ["pruned", None, 1, 1],
        ["complete", [1], 3, 2],
    ]
    lines = (project.path / "sweeps/demo/trials/0000/metrics.jsonl").read_text().splitlines()
    logged = [line["metrics"] for line in map(json.loads, lines) if "epoch" in line["metrics"]]
    assert logged == [{"val.loss": 3 + abs(epoch - 2), "epoch": epoch} for epoch in range(4)]
    assert project.processes() == []
    assert not (project.path / "wandb").exists()


@pytest.mark.slow
@pytest.mark.usefixtures("real_wandb")
def test_the_metric_is_found_however_the_script_gives_it(project):
    script = """
        import subprocess, sys, wandb

        if sys.argv[1] == "--case=child":
            sys.exit(subprocess.call([sys.executable, "train.py", "child"]))
        case = wandb.init().config.case
        if case == "summary":
            wandb.log({"acc": 0})
            wandb.summary["acc"] = 1
        elif case == "spaced":
            wandb.log({"acc ": 1})
        elif case == "printed":
            print("acc=2")
        elif case == "raises":
            raise ValueError("bad shape")
        else:
            wandb.log({"acc" if case == "child" else "accuracy": 3}, step=10**12)
        """
    project.write("train.py", script)
    cases = {"case": {"values": ["summary", "printed", "child", "spaced", "misnamed", "raises"]}}
    sweep_file = {"program": "train.py", "method": "grid", "metric": "acc", "parameters": cases}
    *found, spaced, misnamed, raises = project.run(**sweep_file)
    assert [trial["values"] for trial in found] == [[1], [2], [3]]
    assert "never logged acc with wandb.log; it logged accuracy" in misnamed["reason"]
    assert "it logged 'acc ', with a stray space" in spaced["reason"]
    assert "bad shape" in raises["reason"]
    assert "train.py:14" in raises["reason"]


@pytest.mark.slow
@pytest.mark.usefixtures("real_wandb")
def test_only_the_sweeps_own_run_counts_and_its_summaries_can_be_the_metric(project):
    script = """
        import os, sys, wandb

        case = sys.argv[1].removeprefix("--case=")
        sweep_run = wandb.init()
        if case == "defined":
            wandb.define_metric("a*", summary="min,max")
            for value in (0.5, 0.3, 0.9):
                wandb.log({"acc": value})
            sys.exit()
        sweep_run.finish()
        if not case.startswith("same_id"):  # As W&B's own example of cross-validation does.
            for name in ("WANDB_RUN_ID", "WANDB_SWEEP_ID", "WANDB_SWEEP_PARAM_PATH"):
                del os.environ[name]
            wandb.teardown()
        for score in (0.5, 0.9, 0.4):
            with wandb.init() as fold:
                fold.log({"acc.min": score})
        if not case.endswith("only_folds"):
            with wandb.init(id=sweep_run.id, resume="allow") as run:
                run.log({"acc.min": 0.6})
        """
    project.write("train.py", script)
    cases = {
        "case": {"values": ["folds", "same_id", "defined", "only_folds", "same_id_only_folds"]}
    }
    metric = {"name": "acc.min", "goal": "maximize"}
    *found, only_folds, doubted = project.run(
        program="train.py", method="grid", metric=metric, parameters=cases, status=2
    )
    assert [trial["values"] for trial in found] == [[0.6], [0.6], [0.3]]
    assert (found[0]["last_step"], found[2]["last_step"]) == (0, 2)
    assert doubted["outcome"] == "doubted"
    assert "they end with 0.5, 0.9, 0.4" in project.last.stderr
    assert "only in other W&B runs" in only_folds["reason"]


def test_the_hook_runs_the_sitecustomize_that_it_hides(project):
    project.write("theirs/sitecustomize.py", "print('theirs')")
    (project.path / "wandb").mkdir()
    ours = REPOSITORY / "workers/sweeper_workers/command/site"
    env = os.environ | {"PYTHONPATH": os.pathsep.join([str(ours), str(Path("theirs").absolute())])}
    command = [sys.executable, "-S", "-c", "import sitecustomize, wandb"]
    assert subprocess.check_output(command, env=env, text=True) == "theirs\n"


@pytest.mark.slow
@pytest.mark.usefixtures("real_wandb")
def test_the_example_runs(project, monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    shutil.copytree(REPOSITORY / "configs", project.path / "configs")
    project.sweep("start", "configs/wandb_sweep.yaml", "--n-trials", "2")
    first, _ = project.trials("sweeps/wandb_sweep")
    assert (first["outcome"], first["last_step"]) == ("complete", 11)
    assert first["params"]["width"] % 16 == 0


@pytest.mark.slow
@pytest.mark.usefixtures("real_wandb")
def test_a_training_loss_stops_the_sweep_until_an_advised_line_is_pasted(project):
    project.write("train.py", "import wandb\nwandb.init().log({'loss': 1, 'val_loss': 2})")
    config = "program: train.py\nmethod: grid\nparameters: {x: {values: [1]}}\n"
    project.write("demo.yaml", config + "metric: {name: loss, goal: minimize}")
    told = project.sweep("start", "demo.yaml", status=2).stderr
    lines = [line.strip() for line in told.splitlines() if line.strip().startswith("metric: ")]
    for line, value in zip(lines, (2, 1), strict=True):
        project.write("demo.yaml", config + line)
        project.sweep("start", "demo.yaml", "--fresh")
        assert project.trials()[0]["values"] == [value]
