import json
import re
import shutil
import sys
from pathlib import Path

import pytest

import sweeper
from tests.project import REPOSITORY


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


def ci(*values):
    return pytest.param(*values, marks=pytest.mark.ci)


def grid(project, script, space, command="python train.py {case}", **settings):
    """Runs the script once for each point. Returns the trials by their first parameter."""
    project.write("train.py", script)
    settings = {"metric": "loss", "max_failures": 0, **settings}
    trials = project.run(command=command, space=space, sampler="grid", **settings)
    return {str(next(iter(trial["params"].values()))): trial for trial in trials}


def outcomes(trials):
    return {case: (trial["outcome"], *(trial["values"] or ())) for case, trial in trials.items()}


@pytest.mark.parametrize("python", ["python", ci("python -B")], ids=["forked", "executed"])
def test_a_script_runs_as_it_would_from_a_shell(project, python):
    project.write("code/sibling.py", "")
    project.write(
        "code/run.py",
        """
        import atexit, json, multiprocessing, os, pathlib, sys, threading, sibling

        def double(number):
            return 2 * number

        def finish():
            threading.main_thread().join()
            print("loss=1")

        if __name__ == "__main__":
            with multiprocessing.get_context("spawn").Pool(1) as pool:
                assert pool.map(double, [1]) == [2]
            seen = json.dumps([sys.argv, os.getcwd(), os.environ["A"], sys.stdin.read()])
            atexit.register(pathlib.Path(sys.argv[1], "seen").write_text, seen)
            threading.Thread(target=finish).start()
        """,
    )
    values = ["a b; $(x) 'q' {y} ${z} é", "", "-1"]
    command = f"{python} code/run.py {{trial_dir}} {{a.b}} n={{trial_number}},{{seed}} {{{{x}}}}"
    trials = grid(project, "", {"a.b": values}, command, seed=7, env={"A": "1"})
    for trial, written in zip(trials.values(), values, strict=True):
        folder = Path(trial["dir"]).absolute()
        arguments = ["code/run.py", str(folder), written, f"n={trial['number']},7", "{x}"]
        assert json.loads((folder / "seen").read_text()) == [arguments, str(project.path), "1", ""]
        assert trial["values"] == [1]


@pytest.mark.parametrize("start_method", ["fork", slow("spawn")])
def test_each_way_that_a_script_can_end_has_its_outcome(project, start_method):
    script = """
        import os, signal, subprocess, sys

        case = sys.argv[1]
        print("aux_loss=7 acc: 0.5")
        if case not in ("silent", "nan"):
            print("loss=1\\nloss=2", end="", file=sys.stderr, flush=True)
        if case == "nan":
            print("loss: nan")
        elif case == "raises":
            raise ValueError("bad shape")
        elif case == "exits":
            sys.exit("no data")
        elif case == "segfault":
            os.kill(os.getpid(), signal.SIGSEGV)
        elif case == "straggler":
            subprocess.Popen(["sleep", "600"], start_new_session=True)
        """
    expected = {
        "plain": ("complete", 2),
        "straggler": ("complete", 2),
        "nan": ("diverged",),
        "silent": ("error",),
        "raises": ("error",),
        "exits": ("error",),
        "segfault": ("crash",),
    }
    trials = grid(project, script, {"case": list(expected)}, start_method=start_method)
    assert outcomes(trials) == expected
    assert "never printed loss=NUMBER" in trials["silent"]["reason"]
    assert "aux_loss, acc" in trials["silent"]["reason"]
    assert "bad shape" in trials["raises"]["reason"]
    assert "train.py:10" in trials["raises"]["reason"]
    assert "no data" in trials["exits"]["reason"]
    assert "SIGSEGV" in trials["segfault"]["reason"]
    assert project.log(trials["plain"]["number"]).count("aux_loss=7") == 1


@pytest.mark.parametrize("command", ["python train.py {case}", slow("sh train.sh {case}")])
def test_an_unchanged_script_is_pruned_while_it_runs(project, command):
    project.write("train.sh", 'python train.py "$1"')
    script = """
        import sys, threading

        for epoch, loss in enumerate([3, 1, int(sys.argv[1])], 5):
            print({"loss": str(loss), "epoch": float(epoch)})
        if loss > 5:
            threading.Event().wait()
        """
    metric = {"name": "loss", "step": "epoch", "reduce": "best"}
    pruner = {"name": "threshold", "upper": 5}
    trials = grid(project, script, {"case": [9, 2]}, command, metric=metric, pruner=pruner)
    assert outcomes(trials) == {"9": ("pruned",), "2": ("complete", 1)}
    assert [trial["last_step"] for trial in trials.values()] == [7, 7]


@pytest.mark.parametrize("python", ["python", slow("python -B")], ids=["forked", "executed"])
def test_a_script_can_report_through_the_current_trial(project, python):
    script = """
        import optuna, sweeper

        trial = sweeper.current_trial()
        loss = trial.params["case"] + trial.suggest_int("extra", 1, 1)
        for step in range(2):
            trial.report(loss - step, step)
            if trial.should_prune():
                raise optuna.TrialPruned
        """
    pruner = {"name": "threshold", "upper": 5}
    command = f"{python} train.py"
    trials = grid(project, script, {"case": [9, 2]}, command, metric=None, pruner=pruner)
    assert outcomes(trials) == {"9": ("pruned",), "2": ("complete", 2)}
    assert "never uses `case`" in project.last.stderr


def test_a_script_that_runs_out_of_memory_goes_down_its_ladders(project):
    script = """
        import os, pathlib, sys

        batch, accumulate, checkpointing, folder = sys.argv[1:]
        assert os.listdir(folder) == []
        pathlib.Path(folder, "weights").write_text(batch)
        with open("launches", "a") as file:
            print(batch, accumulate, checkpointing, file=file)
        if checkpointing == "False" or int(batch) > 1:
            print("loss=0")
            raise RuntimeError("CUDA out of memory. Tried to allocate 2.00 GiB")
        print("loss=1")
        """
    command = "python -m train {micro_batch} {grad_accum} {checkpointing} {trial_dir}"
    ladders = {"micro_batch_of": "batch", "fallbacks": {"checkpointing": [False, True]}}
    metric = {"name": "loss", "reduce": "best"}
    trials = grid(project, script, {"batch": [4]}, command, metric=metric, **ladders)
    launches = (project.path / "launches").read_text().splitlines()
    assert (launches[0], launches[-1]) == ("4 1 False", "1 4 True")
    assert outcomes(trials) == {"4": ("complete", 1)}
    assert len(list(project.path.glob("sweeps/demo/trials/0000/**/weights"))) == 2


@pytest.mark.parametrize(
    "command", [ci("python -u train.py"), slow("python -m train"), slow("./installed")]
)
def test_our_own_python_starts_from_the_fork_server(project, command):
    script = """
        import sys

        print(f"loss={int('tqdm' in sys.modules)}")
        import tqdm
        """
    project.write("train.py", script)
    project.write("installed", f"#!{sys.executable}\nimport train").chmod(0o755)
    trials = project.run(command=command, metric="loss", direction="max", target=1, n_trials=50)
    assert trials[-1]["values"] == [1]


@pytest.mark.parametrize(
    ("command", "message"),
    [ci("python absent.py", "'absent.py' is not in"), slow("train.py", "write `python train.py`")],
)
def test_a_command_that_cannot_start_spends_no_budget(project, command, message):
    assert project.run(command=command, metric="loss", status=2) == []
    assert message in project.last.stderr


@pytest.mark.slow
def test_a_stalled_script_shows_where_it_is(project):
    script = "import threading\nprint('waiting')\nthreading.Event().wait()"
    trials = grid(project, script, {"case": [1]}, stall_timeout=3, status=1)
    assert outcomes(trials) == {"1": ("stalled",)}
    assert "train.py:3" in trials["1"]["reason"]


@pytest.mark.slow
def test_the_example_runs(project):
    shutil.copytree(REPOSITORY / "configs", project.path / "configs")
    project.sweep("start", "configs/argparse_script.yaml", "--n-trials", "2")
    for trial in project.trials("sweeps/argparse_script"):
        assert (trial["outcome"], trial["last_step"]) == ("complete", 8)
        assert Path(trial["dir"], "model.pt").exists()


@pytest.mark.ci
def test_one_name_for_two_splits_stops_the_sweep_until_the_advised_line_is_pasted(project):
    script = """
        import sys

        for epoch in (1, 2):
            if sys.argv[1] == "prose":
                print(f"[dev] the loss is now {epoch}")
            else:
                print(f"[dev] epoch {epoch} loss: 0.{epoch}\\n[train] epoch {epoch} loss: {epoch}")
        """
    project.write("train.py", script)
    config = "command: python train.py {case}\nspace: {case: [two, prose]}\nsampler: grid\n"
    project.write("demo.yaml", f"{config}metric: loss")
    stopped = project.sweep("start", "demo.yaml", status=2).stderr
    assert [trial["outcome"] for trial in project.trials()] == ["doubted"]
    project.write("demo.yaml", config + re.search(r"read 0.1, write\s+(.*)", stopped)[1])
    project.sweep("start", "demo.yaml")
    _, two, prose = project.trials()
    assert two["values"] == [0.2]
    assert "loss is now 1`; to read 1 from that, write `metric: {name: loss," in prose["reason"]
    assert "Sweeper read" not in project.log(1)
    tried = project.sweep("try", "sweeps/demo", "1")
    assert "loss = 0.2 at step 1, from: [dev] epoch 2 loss: 0.2" in tried.stdout + tried.stderr


@pytest.mark.slow
def test_lightnings_default_bar_is_read_epoch_by_epoch(project):
    pytest.importorskip("lightning")
    script = """
        import lightning, torch

        class Model(lightning.LightningModule):
            def __init__(self):
                super().__init__()
                self.layer = torch.nn.Linear(1, 1)

            def training_step(self, batch):
                return self.layer(batch).sum()

            def validation_step(self, batch):
                self.log("val_loss", [0.5, 0.125, 0.25][self.current_epoch], prog_bar=True)

            def configure_optimizers(self):
                return torch.optim.SGD(self.parameters(), lr=0.1)

        rows = torch.utils.data.DataLoader(torch.ones(2, 1))
        trainer = lightning.Trainer(max_epochs=3, accelerator="cpu", logger=False)
        trainer.fit(Model(), rows, rows)
        """
    metric = {"name": "val_loss", "step": "epoch", "reduce": "best"}
    trials = grid(project, script, {"case": ["-u", "-B"]}, "python {case} train.py", metric=metric)
    assert outcomes(trials) == {"-u": ("complete", 0.125), "-B": ("complete", 0.125)}
    for trial in sweeper.load_study("sweeps/demo").trials:
        assert trial.intermediate_values == {0: 0.5, 1: 0.125, 2: 0.25}
    assert "warning" not in project.last.stderr
