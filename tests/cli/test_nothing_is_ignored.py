"""Each setting and flag takes effect, is refused, or draws a warning."""

from pathlib import Path

import optuna
import pytest

from sweeper import ConfigError, Sweeper
from sweeper.access.reading import find_folder, recall
from sweeper.cli import run_commands
from sweeper.config.loading import settings_from
from sweeper.config.setting_warnings import warnings_about

SOURCE = "def objective(trial): return trial.seed + trial.params['x'] / 10"


@pytest.fixture
def swept(project):
    project.config(SOURCE, space={"x": {"low": 1, "high": 2}}, enqueue={"x": 1}, seed=7, n_trials=1)
    run_commands.start(Path("demo.yaml"), [], run_commands.Options())
    return project


def try_best(*assignments, params=(), debug=False):
    with pytest.raises(SystemExit, match="0"):
        run_commands.try_one(
            Path("sweeps/demo"), "best", params, assignments, out=None, debug=debug
        )


@pytest.mark.ci
def test_try_uses_each_override_or_refuses_it(swept, capsys):
    for assignments, params, value in [
        (["n_jobs=1", "ray=null"], [], "7.1"),
        (["seed=1"], [], "1.1"),
        (["space.x={low: 5, high: 6}", "enqueue=[]"], ["x=5"], "7.5"),
    ]:
        capsys.readouterr()
        try_best(*assignments, params=params)
        assert value in capsys.readouterr().out
    for assignment, why in {
        "retries=2": "retries: has no effect on `sweep try`",
        "pruner.n_warmup_steps=3": "pruner: has no effect",
        "enqueue=[{x: 2}]": "enqueue: has no effect",
        "timeout=1h": "timeout: has no effect",
        "track=tensorboard": "track: has no effect",
        "dir=elsewhere": "the study is in sweeps/demo",
    }.items():
        with pytest.raises(ConfigError, match=why):
            try_best(assignment)
    with pytest.raises(ConfigError, match=r"trial 0 had x=1, .* `--param x=\.\.\.`"):
        try_best("space.x.low=2", "enqueue=[]")
    with pytest.raises(ConfigError, match="--pdb lifts the time limits"):
        try_best("trial_timeout=5", debug=True)


def test_resume_says_that_it_leaves_out_edits_to_the_config(swept):
    def warnings(**overrides):
        return warnings_about(recall(find_folder(Path("demo.yaml")), overrides).settings)

    assert warnings() == []
    swept.config(SOURCE, space={"x": {"low": 1, "high": 9}}, enqueue={"x": 1}, n_trials=5)
    assert warnings(n_trials=9) == [
        "demo.yaml now differs in `seed`, `space`, but this run has the settings of the last;"
        " `sweep start demo.yaml` uses the config as it is now"
    ]


@pytest.mark.parametrize(
    ("settings", "warning"),
    [
        ({"preload": ["json"], "start_method": "spawn"}, "`preload` has no effect"),
        ({"gpus": "none", "gpus_per_trial": 2}, "`gpus_per_trial` has no effect"),
        ({"env": {"CUDA_VISIBLE_DEVICES": "1"}}, "`env` cannot choose GPUs"),
        ({"sampler": "nsga2"}, "first 50 trials at random, and `n_trials` is 20"),
        ({"sampler": {"name": "tpe", "n_startup_trials": 20}}, "first 20 trials at random"),
    ],
)
def test_a_setting_that_another_overrules_draws_a_warning(settings, warning):
    (found,) = warnings_about(settings_from(settings, in_python=True))
    assert warning in found


@pytest.mark.parametrize("own_seed", [None, 1])
def test_a_seed_that_cannot_reach_a_sampler_object_draws_a_warning(sweeps, own_seed):
    sampler = optuna.samplers.TPESampler(seed=own_seed)
    sweeps.run(lambda trial: 0, sampler=sampler, seed=1, n_trials=1)
    assert ("but not your TPESampler" in "".join(sweeps.notices)) == (own_seed is None)


def test_an_enqueued_value_or_a_pruner_that_no_trial_uses_draws_one_warning(sweeps):
    settings = {"enqueue": [{"lrr": 0.1}, {"lrr": 0.2}, {"lr": 0.3}], "pruner": "asha"}
    sweeps.run(lambda trial: trial.suggest_float("lr", 0, 1), n_trials=3, **settings)
    told = "".join(f"{notice}\n" for notice in sweeps.notices)
    assert told.count("was to run with") == told.count("trial 0 was to run with `lrr`") == 1
    assert told.count("`pruner` had nothing to judge") == 1


def test_a_size_that_no_trial_draws_gets_one_warning(sweeps):
    sizes = ["batch", "widht"]
    sweeps.run(lambda trial: trial.suggest_int("batch", 1, 9), memory_grows_with=sizes, n_trials=3)
    told = "".join(f"{notice}\n" for notice in sweeps.notices)
    assert told.count("no trial so far has drawn") == told.count("so far has drawn widht\n") == 1


@pytest.mark.parametrize(
    ("params", "why"),
    [({"width": 128, "heads": 6}, "break `width % heads == 0`"), ({"m": 3}, "set `derived.m`")],
)
def test_try_refuses_parameters_that_break_a_requirement_or_are_derived(project, params, why):
    space = {"width": [96, 128], "heads": [4, 6]}
    sweep = Sweeper(lambda _: 0, space=space, derived={"m": "width"}, require="width % heads == 0")
    with pytest.raises(ConfigError, match=why):
        sweep.try_trial(params=params)
