"""Runs the examples that the README and each page of the manual begin with.

Where a page speaks of the user's own files, small ones stand in for them. tests/test_docs.py reads
the other examples without running them.
"""

import importlib.util
import os
import re
import shlex
import shutil
import subprocess
import sys
import textwrap
from dataclasses import dataclass, field

import pytest
from ruamel.yaml import YAML

from tests.project import REPOSITORY, wait_until
from tests.test_docs import PAGES, tokens_of

# The trial whose number is in HOPELESS never ends, and the one in BROKEN fails.
SCRIPT = """
    import argparse, math, os, time

    def curve(lr, seed, steps=5):
        return [abs(math.log10(lr) + 2) + seed % 7 / 100 + 1 / (1 + step) for step in range(steps)]

    def objective(trial):
        import optuna

        lr = trial.suggest_float("lr", 1e-5, 0.1, log=True)
        losses = curve(lr, trial.seed, trial.max_step or 5)
        for step, loss in enumerate(losses, 1):
            trial.report(loss, step)
            if trial.should_prune():
                raise optuna.TrialPruned
        while trial.number == int(os.environ.get("HOPELESS", -1)):
            time.sleep(0.1)
        assert trial.number != int(os.environ.get("BROKEN", -1))
        return loss

    if __name__ == "__main__":
        parser = argparse.ArgumentParser()
        for flag in ("--lr", "--width", "--seed", "--out"):
            parser.add_argument(flag, default=0)
        args = parser.parse_args()
        for epoch, loss in enumerate(curve(float(args.lr), int(args.seed))):
            print(f"epoch {epoch}: val_loss={loss} quality={0.41 + 0.0825 * epoch:.4f}")
"""
CONFIG = """
    objective: train.py:objective
    n_trials: 3
    space: {lr: {low: 1e-5, high: 0.1, log: true}}
"""
HYDRA_APPLICATION = {
    "train.py": """
        import hydra

        @hydra.main(version_base="1.3", config_path="conf", config_name="config")
        def main(cfg):
            return cfg.lr

        main()
    """,
    "conf/config.yaml": "{lr: 1, model: a}",
}
UNCLEAR_METRIC = "{command: 'python train.py --lr {lr}', metric: quality, space: {lr: [1, 2]}}"
BEFORE_THE_DIFF = "import optuna\nfrom train import objective\ncallback = print\n"

FEW_SEEDS = "--set 'confirm={top: 1, seeds: 2}'"
SMALL_GPT = "--set max_step=2 --set 'objective_args={epochs: 2, steps_per_epoch: 2}'"


@dataclass
class Setup:
    """What a page's example takes for granted, and how it is made small."""

    blocks: int = 1
    """How many of the page's code blocks are run."""
    files: dict = field(default_factory=dict)
    before: str = ""
    """Shell lines that lead up to the example."""
    edits: dict = field(default_factory=dict)
    """For a regular expression, what replaces it in the example."""
    flags: str = ""
    """What is added to each `sweep start`."""
    needs: str = ""
    """The large libraries, which make the test a slow one."""


SETUPS = {
    "README.md": Setup(4, flags=f"--set budget=2x {FEW_SEEDS}", edits={"=50": "=3"}),
    # tests/slurm has the real cluster. The page gives this line for going on without one.
    "clusters.md": Setup(flags="--set slurm=null --n-jobs 1 --n-trials 2"),
    # test_hydra_lightning.py runs the project of the second line.
    "coming-from-hydra.md": Setup(
        files=HYDRA_APPLICATION,
        edits={r"python (configs/\S+).*": r"ls \1", "'model=": "hydra.sweeper.n_trials=2 'model="},
    ),
    "coming-from-optuna.md": Setup(edits={r"\A": f"+{BEFORE_THE_DIFF}", "=50": "=3"}),
    "comparing.md": Setup(flags=f"--set budget=4x {SMALL_GPT} {FEW_SEEDS}", needs="torch"),
    "configuration.md": Setup(flags="--n-trials 2"),
    "confirming.md": Setup(flags=FEW_SEEDS),
    "doubts.md": Setup(files={"demo.yaml": UNCLEAR_METRIC}),
    "failures.md": Setup(
        before="BROKEN=5 sweep start demo.yaml", flags="--n-trials 6 --set pruner=none"
    ),
    # test_examples.py runs this config, with a tiny model in place of the download.
    "frameworks.md": Setup(edits={"sweep start": "sweep check"}),
    "memory.md": Setup(needs="torch"),
    "pausing.md": Setup(flags=f"--set budget=2x {SMALL_GPT} {FEW_SEEDS}", needs="torch"),
    "python.md": Setup(edits={"=50": "=3"}),
    "results.md": Setup(before="sweep start demo.yaml\ncp -r sweeps/demo sweeps/wider"),
    "resuming.md": Setup(edits={"80": "4"}),
    "scripts.md": Setup(flags="--n-trials 2"),
    "search.md": Setup(
        before="sweep start demo.yaml --set name=yesterday",
        flags="--set budget=2x",
    ),
    # The benchmark runs for minutes, so only its name and its parts are checked.
    "speed.md": Setup(edits={r"python (\S+) (\w+)": r"grep -qw 'parts: \2' \1"}),
    "steering.md": Setup(
        edits={
            r"\A": "HOPELESS=7 ",
            r"(--watch|sweep ui)": r"\1 &",
            "ui &": "ui --no-browser --port 0 &",
        },
        flags="--set n_trials=null --set pruner=none",
    ),
    "tracking.md": Setup(
        edits={"http://localhost:5000": "sqlite:///mlflow.db"},
        flags="--n-trials 1",
        needs="tensorboard mlflow wandb",
    ),
    "tutorial.md": Setup(
        6,
        edits={"sweep confirm sweeps/demo": r"\g<0> --top 1 --seeds 2"},
        flags="--set budget=2x",
        needs="torch",
    ),
    "wandb.md": Setup(flags="--n-trials 1", needs="wandb sklearn"),
}


def case(page):
    setup = SETUPS.get(page.name, Setup())
    mark = pytest.mark.slow if setup.needs else pytest.mark.ci
    return pytest.param(page, setup, id=page.name, marks=mark)


@pytest.mark.parametrize(("page", "setup"), [case(p) for p in PAGES if p.name != "CHANGELOG.md"])
def test_a_page_begins_with_an_example_that_runs(project, monkeypatch, page, setup):
    for library in setup.needs.split():
        if not importlib.util.find_spec(library):
            pytest.skip(f"needs {library}")
    monkeypatch.setenv("PATH", os.path.dirname(sys.executable), prepend=os.pathsep)
    monkeypatch.setenv("HOME", str(project.path.parent))
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    for folder in ("configs", "benchmarks"):
        shutil.copytree(REPOSITORY / folder, folder)
    for name, text in ({"train.py": SCRIPT, "demo.yaml": CONFIG} | setup.files).items():
        project.write(name, text)
    reader = Reader(project, monkeypatch, shlex.split(setup.flags))
    reader.sh(setup.before)
    blocks = [token for token in tokens_of(page) if token.type == "fence"][: setup.blocks]
    texts = [block.content for block in blocks]
    for pattern, replacement in setup.edits.items():
        assert any(re.search(pattern, text) for text in texts), f"the page lacks {pattern}"
        texts = [re.sub(pattern, replacement, text) for text in texts]
    for block, text in zip(blocks, texts, strict=True):
        if block.info:  # A block without a language shows output.
            getattr(reader, block.info)(text)
    reader.finish()


class Reader:
    """Does with each kind of code block what a reader of the page would. No step may fail."""

    def __init__(self, project, monkeypatch, flags):
        self.project, self.monkeypatch, self.flags = project, monkeypatch, flags
        self.is_config_unused = False
        self.in_background = []

    def yaml(self, text):
        is_whole = YAML().load(text).keys() & {"objective", "command"}
        self.project.write("demo.yaml", text if is_whole else textwrap.dedent(CONFIG) + text)
        self.is_config_unused = True

    def python(self, text):
        if "sweeper" in text:
            self.project.python(self.project.write("tune.py", text))
        else:  # It is the script to sweep.
            self.project.write("train.py", text)

    def diff(self, text):
        self.python(re.sub(r"(?m)^(-.*|[+ ])", "", text))

    def console(self, text):
        command, *output = text.splitlines()
        told = self.project.sweep(*shlex.split(command)[2:], status=2).stderr
        assert "\n".join(output) in told

    def sh(self, text):
        for line in text.splitlines():
            words = shlex.split(line, comments=True)
            with self.monkeypatch.context() as patch:
                if "=" in words[0]:
                    patch.setenv(*words.pop(0).split("="))
                self.command(*words)

    def command(self, program, *arguments):
        if program == "make":
            assert f"\n{arguments[0]}:" in (REPOSITORY / "Makefile").read_text()
        elif program != "sweep":
            subprocess.run([program, *arguments], check=True)
        elif arguments[-1] == "&":
            self.in_background.append(self.project.background("-m", "sweeper", *arguments[:-1]))
        else:
            self.sweep(*arguments)

    def sweep(self, name, *arguments):
        self.is_config_unused = False
        done = self.project.sweep(name, *arguments, *(self.flags if name == "start" else ()))
        assert not re.search("warning: (?!.*still sending)", done.stderr), done.stderr
        if "--detach" in arguments:  # The page goes on to cancel trial 7.
            wait_until(lambda: len(self.project.trials()) == 8)

    def finish(self):
        if self.is_config_unused:
            self.sweep("start", "demo.yaml")
        if self.in_background:
            watch, ui = self.in_background
            assert watch.wait() == 0, watch.output()
            wait_until(lambda: "http://127.0.0.1:" in ui.output())
