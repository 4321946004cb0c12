import json
import subprocess
import sys
from contextlib import suppress
from datetime import timedelta
from pathlib import Path

import optuna
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from sweeper.config.algorithms import Choice
from sweeper.config.loading import load_config, parse_assignments, settings_from
from sweeper.config.readers import show_size
from sweeper.config.setting_warnings import warnings_about
from sweeper.config.settings import KEYS, Settings
from sweeper.errors import ConfigError
from sweeper_workers.protocol.job import Reference

HEAD = "objective: train.py:f\n"


def keywords(**values):
    return settings_from(values, in_python=True)


def test_all_mistakes_are_listed_in_the_order_of_the_file(mistakes):
    assert mistakes(
        f"{HEAD}n_trails: 3\nenqueue: [{{size: 3}}]\nspace:\n"
        "  lr: {low: 0, high: 1, log: true}\n  size: [1, 2]\nstudy_name: x\n"
    ) == [
        "config.yaml:2: n_trails: unknown key; did you mean `n_trials`?",
        "config.yaml:3: enqueue.0.size: must be one of the choices in `space`, [1, 2] (got 3)",
        "config.yaml:5: space.lr: `low` must be above 0 when `log` is true (got 0)",
        "config.yaml:7: study_name: unknown key; use `name`",
    ]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("catch: [ValueError]", "fails only its own trial"),
        ("callbacks: []", "Python only"),
        ("name: ../elsewhere", "set `dir`"),
        ("name: ..", "set `dir`"),
        ("n_trials: 2.5", "whole number"),
        ("n_trials: 1,000", "whole number"),
        ("n_trials: true", "whole number"),
        ("n_jobs: 0", "`auto` or a whole number"),
        ("seed: 4294967296", "from 0 to 4294967295"),
        ("timeout: 1:30", "1h30m"),
        ("timeout: 0", "leave it out"),
        ("trial_memory: 8", "add a unit"),
        ("target: .nan", "finite"),
        ("storage: study.db", "sqlite:///"),
        ("gpus: 2", "a count or an id"),
        ("gpus: [0, 0]", "twice"),
        ("gpus_per_trial: 1.5", "fraction below 1"),
        ("gpus_per_trial: auto\nray: auto", "only on one machine"),
        ("gpus_per_trial: auto\nranks_per_trial: 2", "trials with one rank"),
        ("gpus: [0]\nranks_per_trial: 2", "a trial takes 2"),
        ("preload: [model.py]", "name of a module"),
        ("track: {name: tensorboard, uri: x}", "only mlflow"),
        ("metric: loss", "only with `command`"),
        ("command: python x.py", "keep one of the two"),
        ("sampler: grid", "under `space`"),
        ("sampler: grid\nspace: {a: {low: 0.0, high: 1}}", "add `step`"),
        ("direction: [min, max]\ntarget: 1", "several objectives"),
        ("direction: [min, max]\nsampler: cmaes", "several objectives"),
        ("direction: [min, max]\npruner: median", "several objectives"),
        ("direction: [min, max]\npruner: medain", "did you mean `median`"),
    ],
)
def test_one_mistake_gives_one_line_with_the_fix(mistakes, text, message):
    (line,) = mistakes(HEAD + text)
    assert message in line


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("seed: 1", "objective: is missing"),
        ("objectiv: train.py:f", "did you mean `objective`"),
        ("objective: train.py", "names no function"),
        ("objective: absent.py:f", "no file `absent.py`"),
        ("objective: package.function", "package.module:function"),
    ],
)
def test_the_objective_must_be_given_and_found(mistakes, text, message):
    (line,) = mistakes(text)
    assert message in line


def test_an_objective_is_looked_for_beside_the_config_first(folder):
    config = folder / "configs" / "demo.yaml"
    config.parent.mkdir()
    config.write_text("objective: train.py:Model.fit")
    found = Reference(module="train", attribute="Model.fit", file=str(folder / "train.py"))
    assert load_config(config).program() == found
    (config.parent / "train.py").touch()
    loaded = load_config(Path("configs/demo.yaml"), cwd=folder)
    assert loaded.program().file == str(config.parent / "train.py")
    assert (loaded.name, loaded.given) == ("demo", {"objective"})


def test_control_characters_are_escaped_in_messages(mistakes):
    (line,) = mistakes(HEAD + '"a\\e[2J\\nb": 1')
    assert "a\\x1b[2J\\nb" in line


@pytest.mark.parametrize(
    ("values", "key", "expected"),
    [
        ({}, "n_trials", 20),
        ({"n_trials": None}, "n_trials", None),
        ({"timeout": 5}, "n_trials", None),
        ({"timeout": 5, "n_trials": "1e2"}, "n_trials", 100),
        ({"sampler": optuna.samplers.GridSampler({"a": [1]})}, "n_trials", None),
        ({"ray": "auto"}, "n_jobs", "auto"),
        ({"n_jobs": -1}, "n_jobs", "auto"),
        ({"pruner": None}, "pruner", Choice("median")),
        ({"direction": ["min", "max"]}, "pruner", Choice("none")),
        ({"direction": optuna.study.StudyDirection.MAXIMIZE}, "direction", ("maximize",)),
        ({"ranks_per_trial": 2}, "gpus_per_trial", 2),
        ({"gpus_per_trial": "auto"}, "n_jobs", "auto"),
        ({"gpus": "0, 2"}, "gpus", ("0", "2")),
        ({"timeout": "1.5 Hours"}, "timeout", 5400),
        ({"timeout": timedelta(minutes=2)}, "timeout", 120),
        ({"trial_memory": "500MB"}, "trial_memory", 500_000_000),
        ({"trial_memory": "1.5 GiB"}, "trial_memory", 3 * 2**29),
        ({"dir": Path("out")}, "dir", "out"),
        ({"objective_args.epochs": 3}, "objective_args", {"epochs": 3}),
    ],
)
def test_values_are_normalised_and_defaults_follow_other_settings(values, key, expected):
    assert getattr(keywords(**values), key) == expected


@settings(derandomize=True, deadline=None, max_examples=30)
@given(st.tuples(*[st.integers(0, 999)] * 4))
def test_the_parts_of_a_duration_add_up(parts):
    days, hours, minutes, seconds = parts
    total = timedelta(days=days, hours=hours, minutes=minutes, seconds=seconds).total_seconds()
    assert keywords(grace_period="{}d{}h {}m{}s".format(*parts)).grace_period == total


def test_overrides_reach_into_mappings_and_short_forms(load):
    loaded = load(
        f"{HEAD}pruner: asha\nspace: {{model.lr: &a {{low: 1, high: 2}}, other: *a}}",
        parse_assignments(
            [
                "space.model.lr.high=9",
                "space.model.depth=[1, 2]",
                "sampler.n_startup_trials=3",
                "pruner.reduction_factor=2",
            ]
        ),
    )
    assert {name: len(each.points()) for name, each in loaded.space.items()} == {
        "model.lr": 9,
        "other": 2,
        "model.depth": 2,
    }
    assert loaded.sampler == Choice("tpe", {"n_startup_trials": 3})
    assert loaded.pruner == Choice("asha", {"reduction_factor": 2})


def test_dotted_keywords_leave_the_callers_values_alone():
    arguments = {"epochs": 1}
    keywords(**{"objective_args": arguments, "objective_args.epochs": 2})
    assert arguments == {"epochs": 1}


def test_an_override_reaches_into_confirm_true(load):
    assert load(f"{HEAD}confirm: true", {"confirm.seeds": 9}).confirm == (3, 9)


def test_a_mistake_in_an_override_points_at_the_override(mistakes):
    text = f"{HEAD}seed: 1\nspace: {{lr: {{low: 2, high: 3}}}}"
    assert sorted(mistakes(text, {"space.lr.high": 1, "seed.x": 1, "n_job": 2})) == [
        "--set n_job: unknown key; did you mean `n_jobs`?",
        "--set seed.x: `seed` has no keys of its own; set it whole",
        "--set space.lr.high: `low` (2) must not be above `high` (1); swap them",
    ]


def test_assignments_are_yaml_with_structure_only_in_brackets():
    texts = ["a=1e-5", "b=null", "c={x: [1]}", "d=x: y=z #1", "e='1'", "f=", "env.V=1.10"]
    expected = [1e-5, None, {"x": [1]}, "x: y=z #1", "1", "", "1.10"]
    assert list(parse_assignments(texts).values()) == expected
    with pytest.raises(ConfigError, match=r"seed: must be KEY=VALUE.*\na: is not valid YAML"):
        parse_assignments(["seed", "a=[1"])


def test_every_setting_can_be_given_and_is_documented():
    keys = Settings.model_fields.keys() - {"given", "remarks", "wandb"}
    page = (Path(__file__).parents[2] / "docs" / "configuration.md").read_text()
    assert set(KEYS) == keys
    assert [key for key in keys if f"| `{key}` |" not in page] == []


@pytest.mark.parametrize(
    "text",
    [
        HEAD,
        f"{HEAD}direction: [min, max]\ntimeout: 1h\nsampler: {{name: nsga2, population_size: 4}}\n"
        "space: {a: {low: 0, high: 1, step: 0.3}, b: [[1], {x: 1}, null]}\nenqueue: {a: 0.3}\n"
        "track: [tensorboard, {name: mlflow, uri: 'http://host:5000'}]\ngpus: [1]",
        "command: torchrun --nproc-per-node 2 x.py {micro_batch} {c} '{{}}'\nmicro_batch_of: 8\n"
        "fallbacks: {c: [false, true]}\nmetric: {name: loss, reduce: best}\ntrial_memory: 1GB",
    ],
)
def test_the_plain_form_reads_back_equal(load, text):
    loaded = load(text)
    assert settings_from(json.loads(json.dumps(loaded.to_plain()))) == loaded


def test_the_plain_form_describes_objects_the_same_on_every_run():
    def make():
        loop = []
        loop.append(loop)
        arguments = {"model": object(), "kind": dict, "f": lambda: 0, "loop": loop, "s": {2, 1}}
        return keywords(objective_args=arguments, sampler=optuna.samplers.RandomSampler())

    first, second = make(), make()
    assert json.dumps(first.to_plain()) == json.dumps(second.to_plain())
    assert first.to_plain()["sampler"] == "RandomSampler"


def test_likely_slips_are_warned_of():
    loaded = keywords(space={"depth": [1, "None"]}, enqueue=[{"dept": 1, "lr": 0.1}])
    slip, none = warnings_about(loaded)
    assert "did you mean `depth`" in slip
    assert "write `null`" in none


WORDS = st.sampled_from(["name", "low", "high", "step", "a", "tpe", "grid", "auto", "{a}", "1", ""])
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | WORDS | st.text(max_size=4),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(WORDS, inner, max_size=3),
    max_leaves=4,
)
KEY = st.sampled_from(KEYS)


@settings(derandomize=True, deadline=None, max_examples=200)
@given(st.dictionaries(KEY | st.tuples(KEY, WORDS).map(".".join), VALUES, max_size=4))
def test_any_values_give_settings_or_a_config_error(values):
    with suppress(ConfigError):
        json.dumps(settings_from({"command": "x", **values}).to_plain())


def test_validation_imports_neither_torch_nor_the_objective(folder):
    script = (
        "import sys; from sweeper.config.loading import settings_from\n"
        "for name in 'tpe', 'gp', 'cmaes', 'qmc', 'nsga2':\n"
        "    settings_from({'objective': 'train.py:f', 'sampler': name}).to_plain()\n"
        "assert not {'torch', 'train'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", script], check=True)


@pytest.mark.parametrize(
    ("size", "style", "expected"),
    [
        (1023 * 2**20, "compact", "1.0GiB"),
        (1023 * 2**20, "exact", "1023.00 MiB"),
        (1023 * 2**20, "decimal", "1.1 GB"),
        (512, "exact", "512 bytes"),
    ],
)
def test_sizes_are_shown_in_the_largest_unit_that_fits(size, style, expected):
    assert show_size(size, style) == expected
