"""What `sweep show` prints is pasted into a shell, and must give the trial's value."""

import json
import os
import shlex
import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest

from sweeper.access.reading import read_study
from sweeper.analysis.answer import pick_trial
from sweeper.views.repeat import describe_repeat
from tests.project import REPOSITORY

pytestmark = pytest.mark.filterwarnings("ignore:Choices for a categorical")

AWKWARD = 'it\'s "$HOME" `id` $(id) \\n *!\nFILE\nREPEAT'

# The value depends on all that the script is given, and on what it finds in its folder.
SCORE = """
    import json, os, pathlib, zlib, numpy

    def score(folder, *given):
        found = os.listdir(folder)
        (pathlib.Path(folder) / "last.pt").write_text("saved")
        seen = [given, found, numpy.random.rand(), os.getenv("OMP_NUM_THREADS"), hash("text")]
        return float(zlib.crc32(json.dumps(seen).encode()))
"""


@pytest.fixture(autouse=True)
def python_is_sweepers_own(monkeypatch):
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)


@pytest.fixture
def awkward(project, monkeypatch):
    """The project's own path needs quoting too."""
    project.path = project.path / 'my "$work" isn\'t'
    project.write("scoring.py", SCORE)
    monkeypatch.chdir(project.path)
    stand_ins = project.path.parent / "stand-ins"
    stand_ins.mkdir()
    (stand_ins / "torch.py").write_text("raise ImportError('these scripts have no use for torch')")
    project.pasted_path = os.pathsep.join([str(stand_ins), os.getenv("PYTHONPATH", "")])
    return project


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def paste(project, text, *, status=0, **env):
    """Returns the last word that it prints."""
    env = {**os.environ, "PYTHONPATH": project.pasted_path, **env}
    done = subprocess.run(["bash"], input=text, capture_output=True, text=True, cwd="/", env=env)
    assert done.returncode == status, f"{text}\n{done.stdout}{done.stderr}"
    return done.stderr if status else done.stdout.split()[-1]


def assert_repeats(project, number="best", study="sweeps/demo", **env):
    before = contents(project.path / study)
    snapshot = read_study(project.path / study)
    shown = describe_repeat(snapshot, pick_trial(snapshot, number))
    assert float(paste(project, shown["script"], **env)) == shown["values"][0]
    assert contents(project.path / study) == before
    return shown


def test_a_command_is_repeated_in_a_new_folder(awkward):
    script = """
        import json, sys
        from scoring import score
        print(json.dumps(sys.argv[1:]))
        print("loss:", score(sys.argv[1], sys.argv[2:]))
    """
    awkward.write("train.py", script)
    trials = awkward.run(
        command="python train.py {trial_dir} {--x} {text} {--resume} {seed} {amp} {micro_batch}",
        metric="loss",
        space={"x": {"low": -1, "high": 1}, "text": [AWKWARD + "\x1b[2J\r\t", ""]},
        derived={"resume": "exists(trial_dir + '/last.pt')"},
        fallbacks={"amp": ["bf16", "fp8"]},
        micro_batch_of=8,
        enqueue=[{"text": AWKWARD + "\x1b[2J\r\t"}, {"text": ""}],
        n_trials=2,
        n_jobs=2,
        seed=3,
    )
    printed = awkward.sweep("show", "demo.yaml").stdout
    assert "\x1b" not in printed
    assert float(paste(awkward, printed)) == min(trial["values"][0] for trial in trials)
    assert "exists" in paste(awkward, printed, status=1)

    # An attempt that went on from its files was told to, and the repeat must not be.
    study = read_study(Path("sweeps/demo"))
    record = study.trials[0].record.but(derived_values={"resume": True})
    resumed = describe_repeat(study, replace(study.trials[0], record=record))
    assert "--resume" in resumed["command"] and "--resume" not in resumed["script"]

    # A later run with another command does not change what an earlier trial ran.
    changed = "command=python train.py {trial_dir} {x} {text} {resume} {amp} {micro_batch}"
    awkward.sweep("start", "demo.yaml", "--set", changed, "--n-trials", 3, "--allow-changes")
    for number in range(3):
        shown = assert_repeats(awkward, number)
        assert shown["command"][2:] == json.loads(awkward.log(number).splitlines()[0])
        assert (shown["git"], shown["warnings"]) == (None, [])

    awkward.write("scoring.py", SCORE + "\n    edited = True")
    assert "has been edited" in awkward.sweep("show", "sweeps/demo").stderr


@pytest.mark.ci
def test_a_config_file_is_repeated_as_the_trial_had_it(awkward):
    script = """
        import sys
        from ruamel.yaml import YAML
        from scoring import score
        config = YAML(typ="safe").load(open(sys.argv[1]))
        print("loss:", score(config.pop("out"), config))
    """
    awkward.write("train.py", script)
    awkward.write("base.yaml", "out: shared\nepochs: 3 # $HOME\nmodel: {name: a, lr: 1}")
    awkward.run(
        command="python train.py {config_file}",
        base_config="base.yaml",
        metric="loss",
        space={"model.lr": {"low": 1e-6, "high": 1e-5}, "model.name": [AWKWARD]},
        derived={"out": "trial_dir"},
        n_trials=1,
        seed=6,
    )
    awkward.write("base.yaml", "out: shared\nepochs: 4\nmodel: {name: a, lr: 1}")
    assert "epochs: 3" in Path(assert_repeats(awkward)["config_file"]).read_text()


OBJECTIVE = f"""
    import random, sweeper
    from scoring import score

    def objective(trial, note):
        kind = trial.suggest_categorical("kind", [(1, 2), dict, {AWKWARD!r}])
        x = trial.suggest_float("x", 0, 1)
        assert trial.last_checkpoint is None
        with trial.checkpoint() as folder:
            (folder / "model").touch()
        trial.report(x, 0)
        trial.log({{"acc": x}})
        assert (trial.last_checkpoint / "model").exists()
        asked = trial.micro_batch(8), trial.fallback("amp", ["bf16", "fp8"])
        own = trial.number, sweeper.current_trial().seed, random.random(), trial.should_prune()
        return score(trial.dir, repr(kind), x, note, asked, own, trial.params.get("width"))
"""


@pytest.mark.ci
def test_an_objective_is_called_with_its_parameters(awkward):
    space = {"width": [AWKWARD]}
    kinds = [{"kind": kind} for kind in ([1, 2], "dict", AWKWARD)]
    settings = {"space": space, "enqueue": kinds, "n_trials": 3, "seed": 1, "pruner": "none"}
    awkward.run(OBJECTIVE, objective_args={"note": AWKWARD}, **settings)
    for number in range(3):
        assert assert_repeats(awkward, number)["objective"] == "train.py:objective"


@pytest.mark.ci
def test_a_script_that_makes_its_sweep_gives_one_trial_and_starts_no_sweep(awkward):
    sweep = """
    import functools, sys
    bound = functools.partial(objective, note=sys.argv[1])
    sweeper.Sweeper(bound, name="demo", n_trials=1, seed=2).run()
    sweeper.Sweeper(objective, name="next", n_trials=1, seed=2, objective_args={"note": 1}).run()
    """
    awkward.python(awkward.write("run.py", OBJECTIVE + sweep), AWKWARD)
    assert_repeats(awkward)

    # The script cannot reach its second sweep without its first, so the user has to place this.
    shown = json.loads(awkward.sweep("show", "sweeps/next", "--json").stdout)
    start = awkward.write("again.py", OBJECTIVE + "\n    objective_args = {'note': 1}\n")
    start.write_text(start.read_text() + shown["script"])
    value = paste(awkward, shlex.join([sys.executable, str(start)]), **shown["env"])
    assert (shown["language"], float(value)) == ("python", shown["values"][0])


@pytest.mark.ci
def test_a_hydra_multirun_is_repeated_as_a_single_run(awkward):
    pytest.importorskip("hydra")
    application = """
        import hydra, os
        from hydra.core.hydra_config import HydraConfig
        from scoring import score

        @hydra.main(version_base=None, config_path=".", config_name="conf")
        def main(config):
            os.mkdir(folder := HydraConfig.get().runtime.output_dir + "/models")
            print(value := score(folder, config.lr, config.text, config.note))
            return value

        main()
    """
    awkward.write("train.py", application)
    awkward.write("conf.yaml", "lr: 1\ntext: a\nnote: b")
    sweeper = ("hydra/sweeper=sweeper", "hydra.sweeper.name=demo", "hydra.sweeper.n_trials=1")
    texts = ("""text="it's $HOME","it's `id`" """.strip(), """note='say "$(id)"'""")
    awkward.python("train.py", "-m", *sweeper, "hydra.sweeper.seed=4", "lr=interval(0,1)", *texts)
    assert "-m" not in assert_repeats(awkward)["command"]


@pytest.mark.slow
def test_a_wandb_sweep_is_repeated_with_its_config(awkward, monkeypatch):
    pytest.importorskip("wandb")
    script = """
        import json, pathlib, sys, wandb
        from scoring import score
        run = wandb.init(config={"lr": 1, "epochs": 2})
        given = json.load(open(sys.argv[1])), sys.argv[2:], sorted(dict(run.config).items())
        (folder := pathlib.Path("models", run.id)).mkdir(parents=True, exist_ok=True)
        wandb.log({"loss": (value := score(folder, given))})
        wandb.finish()
        print(value)
    """
    awkward.write("train.py", script)
    macros = ["${args_json_file}", "--key=${envvar:MY_KEY}!", "${args}"]
    group = {"parameters": {"text": {"value": AWKWARD}}}
    sweep = {
        "program": "train.py",
        "method": "random",
        "metric": {"name": "loss"},
        "parameters": {"lr": {"distribution": "log_normal"}, "model": group},
        "command": ["${env}", "${interpreter}", "${program}", *macros],
    }
    awkward.write("demo.yaml", json.dumps(sweep))
    monkeypatch.setenv("MY_KEY", "open $sesame")
    awkward.sweep("start", "demo.yaml", "--n-trials", 1, "--set", "seed=5")
    assert "sesame" not in json.dumps(assert_repeats(awkward))


@pytest.mark.slow
def test_a_trial_with_several_ranks_is_repeated_with_torchrun(awkward):
    script = """
        import os, sys, torch, torch.distributed as dist
        dist.init_process_group("gloo")
        dist.all_reduce(total := torch.rand(1) + float(sys.argv[1]))
        if dist.get_rank() == 0:
            print("loss:", total.item())
        dist.destroy_process_group()
    """
    awkward.write("train.py", script)
    space = {"x": {"low": 0.0, "high": 1.0}}
    awkward.run(
        command="python train.py {x}", metric="loss", space=space, n_trials=1, ranks_per_trial=2
    )
    assert_repeats(awkward, PYTHONPATH=os.getenv("PYTHONPATH", ""))


def git(project, *arguments):
    identity = ("-c", "user.name=A", "-c", "user.email=a@example.org")
    command = ["git", *identity, *arguments]
    return subprocess.check_output(command, cwd=project.path, text=True).strip()


@pytest.mark.skipif(not shutil.which("git"), reason="needs git")
def test_the_commit_and_changes_bring_the_code_back_without_secrets(awkward, monkeypatch):
    secrets = ("from-env", "from-shell", "in-url", "pa55word", "in-dotenv", "hf_" + "aB3" * 10)
    script = "import os, sys\nprint('loss:', len(os.environ['DATA']) + float(sys.argv[1]))\n"
    awkward.write("train.py", "print('loss: 0')\n")
    awkward.write("settings.py", "URL = 'https://me:in-url@example.org'\nA = 1\n")
    awkward.write(".env", "")
    awkward.write("old.py", "pass\n")
    git(awkward, "init", "-q")
    git(awkward, "config", "diff.noprefix", "true")
    git(awkward, "add", ".")
    git(awkward, "commit", "-qm", "Begin")
    awkward.write("train.py", script)
    awkward.write("settings.py", "URL = 'https://me:in-url@example.org'\nA = 2\n")
    awkward.write(".env", "X=in-dotenv")
    awkward.write("new é.py", "pad_token = tokenizer.eos_token\ntoken = '<pad>'")
    awkward.write("login.py", f"f('from-env', 'from-shell', '{secrets[-1]}', password='pa55word')")
    (awkward.path / "old.py").unlink()
    monkeypatch.setenv("WANDB_API_KEY", "from-shell")
    settings = {"metric": "loss", "space": {"x": [1]}, "n_trials": 1, "env": {"DATA": "from-env"}}
    awkward.run(command="python train.py {x}", **settings)

    shown = assert_repeats(awkward, DATA="from-env")
    assert "DATA" in paste(awkward, shown["script"], status=2)
    kept = json.dumps(shown).encode() + b"".join(contents(awkward.path / "sweeps").values())
    assert [secret for secret in secrets if secret.encode() in kept] == []
    assert shown["git"]["commit"] == git(awkward, "rev-parse", "HEAD")
    assert {*shown["git"]["incomplete"]} == {".env", "demo.yaml", "login.py", "settings.py"}
    assert shown["libraries"].keys() >= {"python", "numpy", "optuna"}

    git(awkward, "clone", "-q", ".", "../clone")
    git(awkward, "-C", "../clone", "apply", shown["git"]["patch"])
    clone = awkward.path.parent / "clone"
    for name in ("train.py", "new é.py"):
        assert (clone / name).read_text() == (awkward.path / name).read_text()
    assert not (clone / "old.py").exists()


@pytest.mark.parametrize("git", ["missing", pytest.param("hanging", marks=pytest.mark.ci)])
def test_a_sweep_needs_no_git_and_does_not_wait_for_it(project, monkeypatch, git):
    project.config("def objective(trial): return 1", n_trials=1)
    if git == "hanging":
        project.write("bin/git", f"#!/bin/sh\nexec {shutil.which('sleep')} 1000").chmod(0o755)
    monkeypatch.setenv("PATH", str(project.path / "bin"))
    if git == "hanging":
        quick = "import sweeper.cli, sweeper.running.recording as r; r._WAIT_AT_END = 1"
        project.python("-c", f"{quick}; sweeper.cli.main()", "start", "demo.yaml")
    else:
        project.sweep("start", "demo.yaml")
    shown = json.loads(project.sweep("show", "sweeps/demo", "--json").stdout)
    assert (shown["git"], shown["values"]) == (None, [1])


@pytest.mark.parametrize("format", ["format-1", pytest.param("format-2", marks=pytest.mark.ci)])
def test_a_study_of_an_earlier_format_gets_what_can_be_said(project, format):
    shutil.copytree(REPOSITORY / "tests/study" / format, project.path, dirs_exist_ok=True)
    shown = json.loads(project.sweep("show", "study", "--json").stdout)
    best = project.status("study")["best"]
    assert (shown["number"], shown["params"]) == (best["number"], best["params"])
    assert json.loads(project.sweep("show", "study", "winner", "--json").stdout) == shown
    assert "not recorded" in shown["script"]
    assert all(repr(value) in shown["script"] for value in best["params"].values())
    assert "no trial 99" in project.sweep("show", "study", 99, status=2).stderr


@pytest.mark.parametrize(
    ("mask", "seen"),
    [pytest.param({}, "0,1", marks=pytest.mark.ci), ({"CUDA_VISIBLE_DEVICES": "5,3,4"}, "5,3")],
)
def test_a_repeat_sees_as_many_gpus_as_its_trial(awkward, monkeypatch, mask, seen):
    shutil.copytree(REPOSITORY / "tests/study/format-2", awkward.path, dirs_exist_ok=True)
    awkward.write("train.py", "import os\nobjective = lambda _: os.getenv('CUDA_VISIBLE_DEVICES')")
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES")
    study = read_study(Path("study"))
    trial = replace(study.trials[0], record=study.trials[0].record.but(gpus=("6", "7")))
    assert paste(awkward, describe_repeat(study, trial)["script"], **mask) == seen


def test_torch_is_seeded_once_the_objective_imports_it(awkward):
    shutil.copytree(REPOSITORY / "tests/study/format-2", awkward.path, dirs_exist_ok=True)
    awkward.write("torch.py", "seeds = []\nmanual_seed = seeds.append")
    source = """
        import importlib.util

        def objective(trial):
            assert importlib.util.find_spec("torch")  # Libraries look for it without importing it.
            import torch
            return torch.seeds
    """
    awkward.write("train.py", source)
    study = read_study(Path("study"))
    script = describe_repeat(study, study.trials[0])["script"]
    assert paste(awkward, script) == f"[{study.trials[0].record.seed}]"


@pytest.mark.ci
def test_an_edit_of_an_imported_objective_is_noticed(project):
    project.write("model.py", "def objective(trial): return 1")
    start = "import model, sweeper\nsweeper.Sweeper(model.objective, name='demo', n_trials=1).run()"
    project.python(project.write("tune.py", start))
    assert "edited" not in project.sweep("show", "sweeps/demo").stdout
    project.write("model.py", "def objective(trial): return 2")
    assert "has been edited since" in project.sweep("show", "sweeps/demo").stdout
