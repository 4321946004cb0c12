"""Hydra applications that are swept with `hydra/sweeper=sweeper`."""

import json
import os
import runpy
import signal
import subprocess
import sys
from importlib.metadata import version

import pytest

pytest.importorskip("hydra")

from omegaconf import OmegaConf

from sweeper.cli import hydra_sweeper
from sweeper.config.grid import grid_points, grid_size
from sweeper.config.setting_warnings import warnings_about
from sweeper.config.space import real_values
from sweeper.config.space_readers import read_dimension
from tests.project import wait_until
from tests.test_docs import blocks

APPLICATION = """
    import ctypes, json, logging, os, sys, time
    import hydra
    from hydra.core.hydra_config import HydraConfig
    from omegaconf import OmegaConf

    CALLS = []

    @hydra.main(version_base="1.3", config_path="conf", config_name="config")
    def main(cfg):
        CALLS.append(1)
        hydra_config = HydraConfig.get()
        logging.getLogger("app").info("training job %s", hydra_config.job.num)
        seen = OmegaConf.to_container(cfg, resolve=True) | {"calls": len(CALLS), "cwd": os.getcwd()}
        with open(f"{hydra_config.runtime.output_dir}/seen.json", "w") as file:
            json.dump(seen, file)
        if cfg.act == "crash":
            ctypes.string_at(0)
        if cfg.act == "raise":
            raise ValueError("bad luck")
        if cfg.act == "forget":
            return None
        if cfg.act == "wait":
            while not os.path.exists("go"):
                time.sleep(0.02)
        if cfg.act in ("steps", "suggest"):
            import optuna, sweeper
            trial = sweeper.current_trial()
            if cfg.act == "suggest":
                trial.suggest_float("not_in_the_config", 0, 1)
                if trial.attempt == 1:
                    os._exit(3)
            trial.report(cfg.lr, 0)
            if trial.should_prune():
                raise optuna.TrialPruned
        return cfg.lr * cfg.model.width

    if __name__ == "__main__":
        OmegaConf.register_new_resolver("twice", lambda x: 2 * x, replace=True)
        if "--mine" in sys.argv:
            sys.argv.remove("--mine")
            print("my own flag")
        sys.exit(main())
"""
CONFIG = """
    defaults: [_self_, {model: small}, {search: null}]
    lr: 1
    act: train
    note: none
    doubled: ${twice:${lr}}
"""
# As lightning-hydra-template has it, but for the two lines that name the sweeper.
FOR_THE_OPTUNA_PLUGIN = """
    # @package _global_
    defaults:
      - override /hydra/sweeper: sweeper
    hydra:
      mode: "MULTIRUN"
      sweeper:
        storage: null
        study_name: null
        n_jobs: 1
        direction: maximize
        n_trials: 20
        sampler:
          _target_: optuna.samplers.TPESampler
          seed: 1234
          n_startup_trials: 10
        params:
          lr: interval(0.0001, 0.1)
          model.width: choice(32, 64)
"""
MULTIRUN = ("-m", "hydra/sweeper=sweeper")


def write_application(project, folder="."):
    project.write(f"{folder}/train.py", APPLICATION)
    project.write(f"{folder}/conf/config.yaml", CONFIG)
    project.write(f"{folder}/conf/model/small.yaml", "width: 1")
    project.write(f"{folder}/conf/model/large.yaml", "{width: 10, depth: 2}")


def keys(**values):
    return [f"hydra.sweeper.{key}={value}" for key, value in values.items()]


def seen_by(project, trial):
    return json.loads((project.path / trial["dir"] / "seen.json").read_text())


@pytest.mark.slow
def test_an_unchanged_application_is_swept_and_the_commands_work_on_its_study(project):
    write_application(project)
    sweep = ["train.py", "--mine", *MULTIRUN, "lr=tag(log, interval(1e-5, 1e-1))"]
    sweep += ["model=choice(small, large)", "note='a, b'", "hydra.job.chdir=true"]
    done = project.python(*sweep, *keys(name="demo", n_trials=3, n_jobs=2, seed=0))
    assert "warning" not in done.stderr
    trials = project.trials()
    assert len(trials) == 3
    for trial in trials:
        folder, (lr, model) = project.path / trial["dir"], trial["params"].values()
        seen = seen_by(project, trial)
        assert trial["values"] == [lr * {"small": 1, "large": 10}[model]]
        assert (seen["doubled"], seen["note"], seen["calls"]) == (2 * lr, "a, b", 1)
        assert seen["cwd"] == str(folder)
        assert f"training job {trial['number']}" in (folder / "train.log").read_text()
        assert OmegaConf.load(folder / ".hydra/config.yaml").lr == lr
        assert "my own flag" in project.log(trial["number"])
    best = min(trials, key=lambda trial: trial["values"])
    (results,) = project.path.glob("multirun/*/*/optimization_results.yaml")
    assert OmegaConf.load(results).best_params == best["params"]

    refused = project.python(*sweep, "act=other", *keys(name="demo"), status=2).stderr
    assert "act=other" in refused
    assert "`hydra.sweeper.allow_changes=true`" in refused

    # The study goes on from its folder alone, even after the project has moved.
    moved = project.path / "moved"
    moved.mkdir()
    for name in ("train.py", "conf", "sweeps"):
        (project.path / name).rename(moved / name)
    for model in ("small", "large"):
        project.write(f"moved/conf/model/{model}.yaml", "width: 100")
    resumed = project.sweep("resume", "moved/sweeps/demo", "--n-trials", 5, "--n-jobs", 1)
    assert "config has changed under `model`" in resumed.stderr
    last = project.trials("moved/sweeps/demo")[4]
    assert last["values"] == [last["params"]["lr"] * 100]
    assert len(json.loads(project.sweep("top", "moved/sweeps/demo", "-n", 2, "--json").stdout)) == 2
    tried = project.sweep("try", "moved/sweeps/demo", 0, "--param", "lr=0.05")
    assert "complete: 5 " in tried.stdout


@pytest.mark.slow
def test_a_confirmation_across_an_edit_of_the_config_says_so_and_makes_its_runs_again(project):
    write_application(project)
    project.python("train.py", *MULTIRUN, "lr=choice(2)", *keys(name="demo", n_trials=1))
    project.sweep("confirm", "sweeps/demo", "--seeds", 2)
    project.write("conf/model/small.yaml", "width: 100")
    again = project.sweep("confirm", "sweeps/demo", "--seeds", 3, "--json")
    assert "the runs from before are made again" in again.stderr
    assert json.loads(again.stdout)["candidates"][0]["values"] == [200] * 3


@pytest.mark.slow
def test_each_way_to_end_concerns_only_its_own_trial(project):
    write_application(project)
    points = [
        *({"act": act} for act in ("wait", "crash", "raise", "forget", "suggest")),
        {"act": "steps", "lr": 9},
    ]
    enqueue = [{"act": "train", "lr": 1, "model": "large", "model.depth": 2} | p for p in points]
    search = {
        "name": "demo",
        "n_trials": len(points),
        "n_jobs": 2,
        "retries": 1,
        "max_failures": 0,
        "pruner": {"name": "threshold", "upper": 5},
        "enqueue": enqueue,
        "params": {
            "act": "train,wait,crash,raise,forget,suggest,steps",
            "lr": [1, 9],
            "model": "small,large",
            "model.depth": {"choices": [2, 3], "when": {"model": "large"}},
        },
    }
    text = json.dumps({"hydra": {"sweeper": search}})
    project.write("conf/search/all.yaml", f"# @package _global_\n{text}")
    sweep = project.background("train.py", *MULTIRUN, "search=all")
    # One slot does all the other trials while the first still runs.
    wait_until(lambda: "[5/6]" in sweep.output() or sweep.poll() is not None, timeout=200)
    project.write("go", "")
    assert sweep.wait() == 0, sweep.output()
    trials = project.trials()
    outcomes = "complete crash error error complete pruned"
    assert [trial["outcome"] for trial in trials] == outcomes.split()
    assert "SIGSEGV (segmentation fault), at train.py:17" in trials[1]["reason"]
    assert trials[2]["reason"] == "ValueError: bad luck, at train.py:19"
    assert "hydra/_internal" not in project.log(2)
    assert "returned None" in trials[3]["reason"]
    assert "Error" not in project.log(5)


def bring(project, option, params, config="width: 1", group="model", **sweeper):
    """Writes an option of a config group that has `hydra.sweeper.params` of its own."""
    hydra = json.dumps({"sweeper": {"params": params, **sweeper}})
    text = f"# @package _global_\n{group}: {{{config}}}\nhydra: {hydra}"
    project.write(f"conf/{group}/{option}.yaml", text)


@pytest.mark.slow
def test_each_option_of_a_swept_group_is_tried_with_what_it_brings(project):
    write_application(project)
    bring(project, "small", {"lr": "tag(log, interval(0.001, 0.01))", "note": "tiny"})
    bring(project, "large", {"lr": "3,4", "model.depth": "5,6"}, "width: 10, depth: 2")
    settings = keys(name="demo", n_trials=12, seed=0, defaults="{model: small, lr: 0.002}")
    project.python("train.py", *MULTIRUN, "model=small,large", *settings)
    project.sweep("resume", "sweeps/demo", "--n-trials", 14)
    trials = project.trials()
    assert trials[0]["values"] == [0.002]
    assert {trial["params"]["model"] for trial in trials} == {"small", "large"}
    for trial in trials:
        params, seen = trial["params"], seen_by(project, trial)
        assert params["lr"] == seen["lr"]
        if params["model"] == "small":
            assert 0.001 <= seen["lr"] <= 0.01
            assert (seen["note"], seen["model"]) == ("tiny", {"width": 1})
        else:
            assert (seen["lr"] in (3, 4), seen["note"]) == (True, "none")
            assert seen["model"]["depth"] in (5, 6)
    (results,) = project.path.glob("multirun/*/*/optimization_results.yaml")
    assert 0.001 <= OmegaConf.load(results).best_params.lr <= 0.01


@pytest.mark.slow
def test_a_misspelt_override_stops_a_command_once_and_the_mended_study_goes_on(project):
    write_application(project)
    source = """
        import hydra

        @hydra.main(version_base="1.3", config_path="conf", config_name="config")
        def main(cfg):
            print("loss", cfg.lr)

        main()
    """
    project.write("train.py", source)
    settings = {"command": "python train.py {overrides}", "metric": "loss", "sampler": "grid"}
    (trial,) = project.run(status=2, space={"lrr": [2, 3]}, **settings)
    assert trial["outcome"] == "doubted"
    assert "Could not override 'lrr'" in project.last.stderr
    _, *mended = project.run(space={"lr": [2, 3]}, **settings)
    assert sorted(trial["values"] for trial in mended) == [[2], [3]]


@pytest.mark.slow
def test_a_key_that_has_left_the_config_stops_a_resumed_sweep(project):
    write_application(project)
    project.python("train.py", *MULTIRUN, "model.width=2,3", *keys(name="demo", n_trials=1))
    project.write("conf/model/small.yaml", "size: 1")
    stopped = project.sweep("resume", "sweeps/demo", "--n-trials", 4, status=2)
    assert "Could not override 'model.width'" in stopped.stderr
    assert [trial["outcome"] for trial in project.trials()] == ["complete", "doubted"]


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:Choices for a categorical")
@pytest.mark.parametrize(
    ("program", "choices", "values"),
    [
        ("-m app.train", "null,'null','1e-5',${act}", [None, "null", "1e-5", "train"]),
        ("bin/train", r"""[1, "it's"],{a: [2]},'a b=\\'""", [[1, "it's"], {"a": [2]}, "a b=\\"]),
    ],
)
def test_a_module_or_an_installed_command_gets_each_value_with_its_type(
    project, monkeypatch, program, choices, values
):
    write_application(project, "app")
    project.write("app/conf/__init__.py", "")
    project.write("bin/train", "from app.train import main\nmain()")
    monkeypatch.setenv("PYTHONPATH", str(project.path), prepend=os.pathsep)
    sweep = [*MULTIRUN, f"+new={choices}", "doubled=0", *keys(sampler="grid")]
    project.python(*program.split(), *sweep)
    seen = [seen_by(project, trial)["new"] for trial in project.trials("sweeps/train")]
    assert sorted(seen, key=repr) == sorted(values, key=repr)


@pytest.mark.slow
def test_its_study_is_confirmed_and_keeps_no_secret(project, monkeypatch):
    write_application(project)
    project.write("conf/search/it.yaml", "# @package _global_\nhydra: {sweeper: {env: {A: hush}}}")
    sweep = ["train.py", *MULTIRUN, "search=it", "lr=2,3", "hydra.sweeper.env.B=hush"]
    project.python(*sweep, *keys(sampler="grid", name="demo"))
    files = [path for path in project.path.glob("sweeps/**/*") if path.is_file()]
    assert not [path for path in files if b"hush" in path.read_bytes()]

    monkeypatch.setenv("A", "hush")
    assert "set B in the environment" in project.sweep("confirm", "sweeps/demo", status=2).stderr
    monkeypatch.setenv("B", "hush")
    confirmed = json.loads(project.sweep("confirm", "sweeps/demo", "--seeds", 2, "--json").stdout)
    assert [each["values"] for each in confirmed["candidates"]] == [[2, 2], [3, 3]]
    project.python(*sweep, *keys(sampler="grid", name="demo"))
    results = OmegaConf.load(max(project.path.glob("multirun/*/*/optimization_results.yaml")))
    assert (results.best_params.lr, results.best_value, results.seeds) == (2, 2, 2)


@pytest.mark.slow
def test_a_budget_pauses_its_trials_and_goes_on_with_the_best(project):
    source = """
        import hydra, optuna, sweeper

        @hydra.main(version_base="1.3")
        def main(cfg):
            trial = sweeper.current_trial()
            last = trial.last_checkpoint
            for step in range(int((last / "step").read_text()) + 1 if last else 1, 10):
                print("step", step)
                with trial.checkpoint() as folder:
                    (folder / "step").write_text(str(step))
                trial.report(cfg.x + 1 / step, step)
                if trial.should_prune():
                    raise optuna.TrialPruned
            return cfg.x

        main()
    """
    project.write("train.py", source)
    settings = keys(name="demo", budget="2x", max_step=9, seed=0)
    done = project.python("train.py", *MULTIRUN, "+x=interval(0, 1)", *settings)
    trials = project.trials()
    assert " goes on" in done.stderr + done.stdout
    assert {trial["outcome"] for trial in trials} == {"complete", "paused"}
    for trial in trials:
        lines = project.log(trial["number"]).splitlines()
        assert lines == [f"step {step}" for step in range(1, trial["last_step"] + 1)]


@pytest.mark.slow
def test_every_rank_runs_the_application_in_the_trials_folder(project):
    write_application(project)
    project.python("train.py", *MULTIRUN, "lr=2,3", *keys(sampler="grid", ranks_per_trial=2))
    trials = project.trials("sweeps/train")
    assert sorted(trial["values"] for trial in trials) == [[2], [3]]
    assert (project.path / trials[1]["dir"] / "train.log").read_text().count("job 1") == 2


@pytest.mark.ci
def test_an_application_that_does_not_use_the_plugin_imports_nothing_else_of_sweeper(project):
    write_application(project)
    command = [sys.executable, "-v", "train.py", "-m", "lr=1,2"]
    imports = subprocess.run(command, capture_output=True, text=True, check=True).stderr
    assert "sweeper_plugin" in imports
    for heavy in ("sweeper", "sweeper_workers", "optuna", "pydantic", "numpy"):
        assert f"import '{heavy}'" not in imports


# What the plugin makes of a command line, which needs no trial to run.


class Started(BaseException):
    pass


@pytest.fixture
def start(project, monkeypatch, capsys):
    """Returns the settings and options that the sweep would start with, or else its complaint."""
    write_application(project)

    def run_sweep(program, options):
        raise Started(program.settings, options)

    def start(*arguments, search=None):
        if search:
            project.write("conf/search/it.yaml", search)
        # Hydra 1.4 no longer lets a config group set `hydra.mode`.
        flag = [] if version("hydra-core").startswith("1.3.") else ["-m"]
        first = [*flag, "search=it"] if search else MULTIRUN
        monkeypatch.setattr(sys, "argv", ["train.py", *first, *arguments, QUIET])
        with pytest.raises((Started, SystemExit)) as ended:
            runpy.run_path(str(project.path / "train.py"), run_name="__main__")
        if ended.type is SystemExit:
            assert ended.value.code == 2, capsys.readouterr().err
            return capsys.readouterr().err
        settings, start.options = ended.value.args
        return settings

    monkeypatch.setattr(hydra_sweeper, "run_sweep", run_sweep)
    return start


QUIET = "hydra/hydra_logging=none"


def space_of(settings):
    return settings.to_plain()["space"]


def shared_arguments(settings):
    return [part for part in settings.objective_args["arguments"] if not part.startswith("hydra/")]


def test_hydras_sweeps_become_dimensions(start, project):
    project.write("conf/config.yaml", "{defaults: [_self_, {model: small}], a, b, c, d, e, f}")
    settings = start(
        *("a=interval(0, 1)", "b=int(interval(1, 8))", "c=tag(log, int(interval(1, 8)))"),
        *("d=range(10, 0, -3)", "e=range(0, 0.35, 0.1)", "f=shuffle(1, 2, 3, 4, 5, 6)"),
        "model=glob(*)",
    )
    assert space_of(settings) == {
        "a": {"low": 0, "high": 1, "type": "float"},
        "b": {"low": 1, "high": 8, "type": "int"},
        "c": {"low": 1, "high": 8, "type": "int", "log": True},
        "d": {"low": 1, "high": 10, "type": "int", "step": 3},
        "e": {"low": 0, "high": 0.3, "type": "float", "step": 0.1},
        "f": [1, 2, 3, 4, 5, 6],
        "model": ["large", "small"],
    }
    assert not warnings_about(settings)


@pytest.mark.ci
def test_a_range_says_where_it_differs_from_the_optuna_plugin(start):
    settings = start("lr=range(2, 5)")
    assert space_of(settings)["lr"]["high"] == 4
    assert "ends at 4" in warnings_about(settings)[0]
    assert not warnings_about(start("lr=range(2, 5)", *keys(sampler="grid")))


@pytest.mark.parametrize("name", ["gp", "qmc"])
def test_a_sampler_is_chosen_by_its_group(start, name):
    assert start("lr=1,2", f"hydra/sweeper/sampler={name}").to_plain()["sampler"] == name


@pytest.mark.ci
def test_a_time_for_slurm_that_yaml_has_made_a_number_is_refused(start):
    search = """
        # @package _global_
        defaults: [override /hydra/sweeper: sweeper]
        hydra: {mode: MULTIRUN, sweeper: {slurm: {time: 30, begin: 16:00}}}
    """
    assert "slurm.begin: Hydra reads both 16:00 and 960" in start("lr=1,2", search=search)
    typed = keys(**{"slurm.begin": "now", "slurm.time": 240})
    assert start("lr=1,2", *typed, search=search).slurm == {"time": "240", "begin": "now"}


@pytest.mark.ci
def test_the_space_that_the_manual_shows_is_read(start, project):
    (shown,) = (text for _, text in blocks("yaml") if text.startswith("hydra:"))
    project.write("conf/config.yaml", f"defaults: [_self_, {{optimizer: sgd}}]\n{shown}")
    project.write("conf/optimizer/sgd.yaml", "momentum: 0.9")
    project.write("conf/optimizer/adamw.yaml", "beta: 0.9")
    assert space_of(start())["optimizer.momentum"]["when"] == {"optimizer": ["sgd"]}


def test_a_file_for_the_optuna_plugin_moves_over(start):
    settings = start(search=FOR_THE_OPTUNA_PLUGIN)
    plain = settings.to_plain()
    assert plain["sampler"] == {"name": "tpe", "n_startup_trials": 10}
    assert (plain["seed"], plain["direction"], plain["n_trials"]) == (1234, "maximize", 20)
    assert list(plain["space"]) == ["lr", "model.width"]
    assert not warnings_about(settings)

    # The command line fixes one parameter and replaces another, and nothing of that is shared.
    changes = ("lr=0.5", "++model.width=1,2", *keys(study_name="demo", n_trials=3, fresh="true"))
    settings = start(*changes, search=FOR_THE_OPTUNA_PLUGIN)
    assert space_of(settings) == {"++model.width": [1, 2]}
    assert shared_arguments(settings) == ["search=it", "lr=0.5"]
    assert (settings.name, start.options.fresh) == ("demo", True)


@pytest.mark.ci
def test_the_older_forms_of_that_plugin_move_over_too(start):
    search = """
        # @package _global_
        defaults:
          - override /hydra/sweeper: sweeper
          - override /hydra/sweeper/sampler: nsgaii
        hydra:
          mode: MULTIRUN
          sweeper:
            sampler: {seed: 3, mutation_prob: null}
            direction: [minimize, maximize]
            max_failure_rate: 0.5
            params: {note: fixed}
            search_space:
              lr: {type: float, low: 0.1, high: 1, log: true}
              model.width: {type: categorical, choices: [1, 2]}
    """
    settings = start(search=search)
    assert (settings.to_plain()["sampler"], settings.seed) == ("nsga2", 3)
    assert space_of(settings)["model.width"] == [1, 2]
    assert shared_arguments(settings) == ["note=fixed", "search=it"]
    assert "max_failure_rate" in warnings_about(settings)[0]


def test_an_option_on_the_command_line_keeps_the_algorithms_name(start):
    settings = start(*keys(pruner="asha"), "hydra.sweeper.pruner.min_resource=2")
    assert settings.to_plain()["pruner"] == {"name": "asha", "min_resource": 2}


@pytest.mark.ci
def test_a_condition_follows_what_the_command_line_does_to_its_parameters(start):
    search = """
        # @package _global_
        defaults: [{override /hydra/sweeper: sweeper}]
        hydra:
          mode: MULTIRUN
          sweeper:
            params:
              lr: 1,2
              model: small,large
              model.depth: {choices: [2, 3], when: {model: large}}
              note: {choices: [a, b], when: {model.depth: 3}}
    """
    assert list(space_of(start("model=small", search=search))) == ["lr"]
    space = space_of(start("model=large", search=search))
    assert space["model.depth"] == [2, 3]
    assert "when" in space["note"]
    depth = space_of(start("model.depth=3,4", search=search))["model.depth"]
    assert (depth["choices"], list(depth["when"])) == ([3, 4], ["model"])


def test_a_grid_has_the_points_that_each_option_brings(start, project):
    bring(project, "small", {"lr": "1,2"})
    bring(project, "large", {"lr": "range(0.1, 0.35, 0.1)", "+head": "one,two"})
    bring(project, "one", {}, group="head")
    bring(project, "two", {"note": "a,b"}, group="head")
    settings = start("model=small,large", *keys(sampler="grid"))
    space = settings.space
    found = [real_values(space, each) for each in grid_points(space)]
    heads = [{"+head": "one"}, *({"+head": "two", "note": note} for note in "ab")]
    expected = [{"model": "small", "lr": lr} for lr in (1, 2)]
    expected += [{"model": "large", "lr": lr} | head for lr in (0.1, 0.2, 0.3) for head in heads]
    assert len(found) == len(expected) == grid_size(space)
    assert all(point in found for point in expected)
    assert {name: read_dimension(each) for name, each in space_of(settings).items()} == space


@pytest.mark.ci
def test_what_options_bring_is_refused_where_it_cannot_hold(start, project):
    bring(project, "large", {"lr": "1,2"}, n_trials=5)
    assert "n_trials: changes with model=large" in start("model=small,large")
    bring(project, "one", {}, group="head")
    bring(project, "two", {"lr": "3,4"}, group="head")
    both = start("model=small,large", "+head=one,two", *keys(n_trials=5))
    assert "params.lr: its range depends on" in both


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [
        (["lrr=1,2"], "Could not override 'lrr'"),
        pytest.param(
            ["hydra.sweeper.params.lrr=1"], "Could not override 'lrr'", marks=pytest.mark.ci
        ),
        pytest.param(["model=small,lrage"], "Could not find 'model/lrage'", marks=pytest.mark.ci),
        pytest.param(
            ["model=large,small", "model.depth=1,2"], "when: {GROUP: OPTION}", marks=pytest.mark.ci
        ),
        pytest.param(["+lr=1,2"], "Remove the `+`", marks=pytest.mark.ci),
    ],
)
def test_an_override_that_hydra_refuses_stops_the_sweep_at_its_start(start, arguments, complaint):
    assert complaint in start(*arguments)


@pytest.mark.ci
def test_every_setting_is_a_key_with_no_plus(start):
    names = start().to_plain().keys() - {"objective", "objective_args", "command"}
    assert start(*keys(**dict.fromkeys(names - {"n_trials"}, "null"))) == start()
    given = keys(budget="3x", confirm="{top: 2}", max_step="model.width")
    settings = start("model.width=1,2", "hydra.sweeper.defaults.model.width=2", *given)
    assert (settings.budget.total, settings.defaults) == (3, {"model.width": 2})
    assert settings.unit_max_step == 2


def test_settings_of_hydra_that_have_no_effect_are_named(start, project):
    project.write("conf/hydra/launcher/cluster.yaml", "partition: gpu")
    launcher, subdir = warnings_about(start("hydra/launcher=cluster", "hydra.sweep.subdir=x"))
    assert launcher.startswith("hydra/launcher=cluster is not used")
    assert subdir.startswith("hydra.sweep.subdir is not used")


@pytest.mark.parametrize(
    ("argument", "complaint"),
    [
        ("hydra.sweeper.n_job=2", "hydra.sweeper.n_job: unknown key; did you mean `n_jobs`?"),
        ("lr=tag(log, interval(0, 1))", "hydra.sweeper.params.lr: `low` must be above 0"),
        ("lr=tag(lgo, interval(1, 2))", "the tag `lgo` would have no effect"),
        ("lr=range(3, 3)", "the range is empty"),
        ("hydra.sweeper.params.a.b='interval(1'", "hydra.sweeper.params.a.b: "),
        ("hydra.sweeper.params=[1]", "hydra.sweeper.params: must be a mapping"),
        ("hydra.sweeper.command=ls", "the application is the objective"),
        ("hydra.sweeper.custom_search_space=a.b", "`when`"),
        ("hydra.sweeper.fresh=maybe", "must be true or false"),
        ("hydra.sweeper.sampler._target_=my.Sampler", "hydra.sweeper.sampler: "),
    ],
)
def test_a_mistake_is_refused_in_one_line(start, argument, complaint):
    (line,) = start(argument).splitlines()
    assert complaint in line


@pytest.mark.ci
def test_the_options_of_a_group_are_compared_with_derived_values_and_a_requirement(project):
    write_application(project)
    asked = keys(name="demo", compare="model", n_trials=4, confirm="false", require="'lr > 1.9'")
    asked += keys(**{"derived.model.width": "'lr * 3'", "derived.note": "trial_dir"})
    project.python("train.py", *MULTIRUN, "model=small,large", "lr=interval(1,2)", *asked)
    trials = project.trials()
    assert [trial["params"]["model"] for trial in trials] == ["small", "large"] * 2
    for trial in trials:
        lr, seen = trial["params"]["lr"], seen_by(project, trial)
        assert lr > 1.9 and trial["values"] == [lr * (lr * 3)]
        assert seen["note"] == trial["derived"]["note"] == str(project.path / trial["dir"])


@pytest.mark.ci
def test_a_config_gets_the_trials_seed_and_ctrl_c_gives_no_traceback(project):
    write_application(project)
    asked = [*MULTIRUN, "lr=1,2", "+seed=10", *keys(name="demo", **{"derived.seed": "seed"})]
    sweep = project.background("train.py", *asked, "act=wait")
    wait_until(lambda: list(project.path.glob("sweeps/demo/trials/*/files/seen.json")))
    sweep.send_signal(signal.SIGINT)
    assert sweep.wait() == 130 and "Traceback" not in sweep.output()
    [trial] = project.trials()
    assert seen_by(project, trial)["seed"] == trial["seed"] != 10
