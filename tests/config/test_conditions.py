import itertools
import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from sweeper.config.document import parse
from sweeper.config.grid import grid_point_of, grid_points, grid_size
from sweeper.config.loading import settings_from
from sweeper.config.space import draw_params, optional_names
from sweeper.errors import ConfigError
from sweeper.views.report import write_report
from tests.project import needs_torch

SPACE = """\
objective: train.py:f
space:
  dampening: {choices: [0, 0.1], when: {nesterov: false}}
  optimizer: [adamw, sgd, rmsprop]
  momentum: {low: 0.5, high: 0.9, step: 0.2, when: {optimizer: [sgd, rmsprop]}}
  nesterov: {choices: [true, false], when: {optimizer: sgd}}
"""


def test_parents_are_drawn_first_and_a_child_only_where_it_exists(load):
    space = load(SPACE).space
    values = {"optimizer": "sgd", "momentum": 0.5, "nesterov": False, "dampening": 0}
    assert list(draw_params(space, values.get)) == [
        "optimizer",
        "nesterov",
        "dampening",
        "momentum",
    ]
    assert draw_params(space, (values | {"optimizer": "adamw"}).get) == {"optimizer": "adamw"}


def test_a_step_of_a_float_counts_as_optuna_draws_it(load):
    space = load(SPACE + "  x: {choices: [1], when: {momentum: '0.7'}}").space
    drawn = {"optimizer": "rmsprop", "momentum": 0.7000000000000001, "x": 1}
    assert draw_params(space, drawn.get) == drawn


def test_conditions_survive_storing_and_can_be_overridden(load):
    loaded = load(SPACE, {"space.momentum.when.optimizer": "adamw", "space.momentum.high": 0.7})
    assert loaded.space["momentum"].when == {"optimizer": ("adamw",)}
    assert settings_from(json.loads(json.dumps(loaded.to_plain()))) == loaded
    changed = load(SPACE + "  x: [1]", {"space.x.when": {"nesterov": True}})
    assert changed.space["x"].when == {"nesterov": (True,)}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("  x: {choices: [1], when: {optimiser: sgd}}", "x.when.optimiser: is not in `space`; did"),
        ("  x: {choices: [1], when: {optimizer: adam}}", "must be one of the choices"),
        ("  x: {choices: [1], when: {momentum: 0.6}}", "in steps of 0.2"),
        ("  x: {choices: [1], when: {x: 1}}", "is a cycle (x needs x)"),
        (
            "  x: {choices: [1], when: {y: 1}}\n  y: {choices: [1], when: {x: 1}}",
            "x needs y needs x",
        ),
        ("  x: {choices: [1], when: {nesterov: true, optimizer: adamw}}", "never holds"),
        ("  x: {choices: [1], when: {y: 1.5}}\n  y: {low: 1.0, high: 2}", "is continuous"),
        ("  x: {choices: [1], when: {optimizer: []}}", "lists no value"),
        ("  x: {choices: [1], when: optimizer}", "must be a mapping"),
        ("  x: {choices: [1], wehn: {optimizer: sgd}}", "did you mean `when`"),
        ("  x: {choices: [1], log: true}", "cannot go with `choices`"),
        ("  y: []\n  x: {choices: [1], when: {y: 1}}", "has no choices"),
        ("enqueue: {optimizer: adamw, momentum: 0.5}", "is 'sgd' or 'rmsprop'; remove it"),
        ("enqueue: {momentum: 0.5}", "set `optimizer` too"),
    ],
)
def test_a_bad_condition_is_one_mistake_with_its_line(mistakes, text, message):
    (line,) = mistakes(SPACE + text)
    assert line.startswith("config.yaml:7: ")
    assert message in line


def test_an_enqueued_child_brings_the_parents_that_it_implies(load):
    (params,) = load(SPACE + "enqueue: {dampening: 0.1}").enqueue
    assert params == {"dampening": 0.1, "nesterov": False, "optimizer": "sgd"}


@st.composite
def spaces(draw):
    space = {}
    for name in "abcde":
        parents = draw(st.lists(st.sampled_from(list(space)), max_size=2)) if space else []
        when = {
            p: draw(st.lists(st.sampled_from(space[p]["choices"]), min_size=1)) for p in parents
        }
        space[name] = {"choices": list(range(draw(st.integers(1, 3)))), "when": when}
    return dict(draw(st.permutations(list(space.items()))))


@settings(derandomize=True, deadline=None, max_examples=60)
@given(spaces())
def test_a_grid_has_each_distinct_point_once(written):
    expected = set()
    for values in itertools.product(*(written[name]["choices"] for name in "abcde")):
        point = {}
        for name, value in zip("abcde", values, strict=True):
            if all(point.get(p) in allowed for p, allowed in written[name]["when"].items()):
                point[name] = value
        expected.add(frozenset(point.items()))
    reached = [{name for name, _ in point} for point in expected]
    if set.union(*reached) != set(written):
        with pytest.raises(ConfigError, match="never holds"):
            settings_from({"space": written}, in_python=True)
        return
    space = settings_from({"space": written}, in_python=True).space
    points = list(grid_points(space))
    assert {frozenset(point.items()) for point in points} == expected
    assert len(points) == grid_size(space) == len(expected)
    assert all(grid_point_of(space, dict.fromkeys(space, 0) | each) == each for each in points)
    assert optional_names(space) == set(written) - set.intersection(*reached)


OBJECTIVE = """
    def objective(trial):
        return trial.params.get("momentum", 1) + trial.params.get("dampening", 0)
"""


def assert_conditions_hold(params):
    assert ("momentum" in params) == (params["optimizer"] != "adamw")
    assert ("nesterov" in params) == (params["optimizer"] == "sgd")
    assert ("dampening" in params) == (params.get("nesterov") is False)


def test_a_conditional_grid_runs_each_point_once_over_two_runs(sweeps):
    space, enqueued = parse(SPACE).values["space"], {"momentum": 0.7, "dampening": 0.1}
    for n_trials in (5, None):
        trials = sweeps.run(
            lambda trial: len(trial.params),
            space=space,
            sampler="grid",
            enqueue=enqueued,
            n_trials=n_trials,
        )
    points = [trial.params for trial in trials]
    assert len({frozenset(point.items()) for point in points}) == len(points) == 1 + 3 + 3 * 3
    assert points[0] == {"optimizer": "sgd", "momentum": 0.7, "nesterov": False, "dampening": 0.1}
    for point in points:
        assert_conditions_hold(point)
    assert sweeps.notices == []
    assert "params_momentum" in (sweeps.folder / "trials.csv").read_text()
    assert write_report(sweeps.study).exists()


@pytest.mark.slow
@pytest.mark.parametrize(
    "sampler",
    [
        "qmc",
        {"name": "tpe", "n_startup_trials": 3},
        {"name": "cmaes"},
        {"name": "nsga2", "population_size": 3},
        pytest.param({"name": "gp", "n_startup_trials": 7}, marks=needs_torch),
    ],
    ids=lambda sampler: sampler if isinstance(sampler, str) else sampler["name"],
)
def test_every_sampler_draws_only_what_exists(project, sampler):
    space = parse(SPACE).values["space"] | {"lr": {"low": 0.1, "high": 1}}
    trials = project.run(OBJECTIVE, space=space, sampler=sampler, n_trials=10, seed=0)
    assert [trial["outcome"] for trial in trials] == ["complete"] * 10
    assert len({frozenset(trial["params"]) for trial in trials}) > 1
    for trial in trials:
        assert_conditions_hold(trial["params"])


@pytest.mark.ci
def test_a_trial_is_skipped_only_for_a_failure_on_its_own_branch(project):
    source = """
        def objective(trial):
            if trial.params.get("width", 0) >= 2:
                raise MemoryError
            return 1
    """
    space = {"model": ["small", "wide", "tiny"]}
    space["width"] = {"choices": [1, 2, 3], "when": {"model": "wide"}}
    limits = {"memory_grows_with": ["width"], "trial_memory": "8GiB"}
    trials = project.run(source, space=space, sampler="grid", **limits)
    outcomes = [trial["outcome"] for trial in trials]
    assert outcomes == ["complete", "complete", "host_oom", "skipped", "complete"]
    assert "memory_grows_with: no trial" not in project.last.stderr


def test_trying_a_child_brings_its_parents(project):
    project.write(
        "train.py", "def f(trial):\n    print(sorted(trial.params.items()))\n    return 1"
    )
    project.write("demo.yaml", SPACE)
    done = project.sweep("try", "demo.yaml", "--param", "dampening=0.1", "--param", "momentum=0.5")
    drawn = [("dampening", 0.1), ("momentum", 0.5), ("nesterov", False), ("optimizer", "sgd")]
    assert str(drawn) in done.stdout + done.stderr
