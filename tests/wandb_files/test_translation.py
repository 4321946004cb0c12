import math
from pathlib import Path

import optuna
import pytest

from sweeper.config.algorithms import Choice, make_pruner
from sweeper.config.loading import load_config, read_values
from sweeper.config.setting_warnings import warnings_about
from sweeper_workers.protocol.job import Metric

HEAD = "method: random\nmetric: {name: loss}\nparameters: {lr: {value: 1}}\n"
FILE = f"{HEAD}program: train.py\n"


def test_a_sweep_file_becomes_settings(load):
    settings = load("""
        name: "../My sweep: lr/depth"
        project: p
        entity: e
        description: d
        controller: {type: local}
        program: train.py
        method: bayes
        metric: {name: val/top 1, goal: maximize, target: 0.9}
        run_cap: 7
        parameters:
          model.depth: {values: [1, 2]}
          optimizer:
            parameters:
              adam: {parameters: {beta: {min: 0.5, max: 0.9}}}
        """)
    assert (settings.name, settings.n_trials, settings.target) == ("My-sweep-lr-depth", 7, 0.9)
    assert read_values(Path("sweep.yaml")) == {"name": settings.name}
    assert (settings.sampler, settings.pruner) == (Choice("tpe"), Choice("none"))
    assert settings.direction == ("maximize",)
    assert settings.metric == (Metric(name="val/top 1", reduce="best"),)
    assert settings.command == ("python", "train.py", "${args}")
    assert list(settings.space) == ["model.depth", "optimizer.adam.beta"]
    assert warnings_about(settings) == []


def test_there_is_no_limit_without_a_run_cap(load):
    assert (load(FILE).n_trials, load(FILE).name) == (None, "sweep")


def test_a_file_may_stand_under_a_sweep_key(load, mistakes):
    def wrapped(text):
        return "sweep:\n" + "".join(f"  {line}\n" for line in text.splitlines())

    assert load(wrapped(FILE)) == load(FILE)
    assert mistakes(wrapped(f"{FILE}run_cap: 0"))[0].startswith("sweep.yaml:6: run_cap: must")


def test_overrides_change_the_file_or_add_settings(load):
    text = HEAD.replace("name: loss", "name: loss, goal: maximize")
    assignments = ["program=train.py", "n_trials=3", "n_jobs=2", "metric=acc", "pruner=median"]
    settings = load(text, *assignments, "parameters.lr.value=2", "space.depth=[1]")
    assert (settings.n_trials, settings.n_jobs, settings.pruner) == (3, 2, Choice("median"))
    assert (settings.metric[0].name, settings.direction) == ("acc", ("maximize",))
    assert settings.to_plain()["space"] == {"lr": [2], "depth": [1]}
    assert warnings_about(settings) == []


def test_an_objective_can_take_the_place_of_the_program(load):
    assert load(HEAD, "objective=train.py:f").program().attribute == "f"


def test_a_program_is_also_looked_for_beside_the_file(load, tmp_path):

    load(FILE)
    settings = load_config(tmp_path / "sweep.yaml", cwd=tmp_path.parent)
    assert settings.command[1] == f"{tmp_path.name}/train.py"


def test_all_mistakes_are_listed_at_once(mistakes):
    assert mistakes("method: grid\nrun_cap: -1\nparameters:\n  a: {min: 0.0, max: 1}\n  b: 3") == [
        "sweep.yaml: program: is missing; add `program: train.py`, or pass --set program=train.py",
        "sweep.yaml:2: run_cap: must be a whole number of 1 or more (got -1)",
        "sweep.yaml:4: parameters.a: a grid cannot take `uniform`; list `values`, or use"
        " `q_uniform`",
        "sweep.yaml:5: parameters.b: must be a mapping; write `value: ...` under the name",
    ]


@pytest.mark.parametrize(
    ("assignment", "message"),
    [
        ("method=ax", "--set method: `ax` needs W&B's controller"),
        ("method=null", "is missing"),
        ("parameters={}", "is missing"),
        ("metric.goal=maximum", "which W&B minimises"),
        ("early_terminate={type: envelope}", "hyperband"),
        ("early_terminate={type: hyperband, max_iter: 27}", "`max_iter` with `s`"),
        ("early_terminate={type: hyperband, max_iter: 2, s: 2}", "has no band"),
        ("early_terminate={type: hyperband, min_iter: 1, eta: 1}", "above 1"),
        ("parameters={a.b: {value: 1}, a: {parameters: {b: {value: 2}}}}", "called `a.b`"),
        ("n_job=2", "--set n_job: unknown key; did you mean `n_jobs`?"),
        ("command=python x.py {lrr}", "did you mean {lr}"),
    ],
)
def test_what_cannot_work_is_refused(mistakes, assignment, message):
    (line,) = mistakes(FILE, assignment)
    assert message in line


@pytest.mark.parametrize("assignment", ["method=bayes", "early_terminate.type=hyperband"])
def test_bayes_and_hyperband_need_a_metric(mistakes, assignment):
    assert any("need it" in line for line in mistakes(FILE, "metric=null", assignment))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("scheduler: {engine: optuna}", "sweep.yaml:5: scheduler: is not supported"),
        ("early_terminat: {type: hyperband}", "did you mean `early_terminate`"),
        ("n_jobs: 2", "--set n_jobs="),
        ("early_terminate: {type: hyperband, min_iter: 1, max_iter: 9}", "max_iter: is ignored"),
        ("early_terminate: {type: hyperband, min_iter: 1, etta: 9}", "did you mean `eta`"),
        ("method: grid", "already set on line 1"),
        ("command: [python, '${arg}']", "did you mean `${args}`"),
        ("command: [python, 'a ${args}']", "passed on as text"),
    ],
)
def test_nothing_is_dropped_in_silence(load, text, message):
    (warning,) = warnings_about(load(FILE + text))
    assert message in warning


@pytest.mark.parametrize(
    ("assignment", "message"),
    [
        ("metric.impute=latest", "no made-up results"),
        ("metric=null", "every trial scores 0"),
        ("program=absent.py", "no file `absent.py`"),
    ],
)
def test_likely_slips_are_warned_of(load, assignment, message):
    (warning,) = warnings_about(load(FILE, assignment))
    assert message in warning


def stops(load, options, histories, goal="minimize"):
    """After how many reports each run is stopped, if they run one after another."""
    settings = load(f"{FILE}early_terminate: {{type: hyperband, {options}}}", f"metric.goal={goal}")
    study = optuna.create_study(pruner=make_pruner(settings.pruner), direction=goal)
    counts = []
    for history in histories:
        trial = study.ask()
        judged = (
            trial.report(value, step) or trial.should_prune() for step, value in enumerate(history)
        )
        counts.append(next((count for count, stop in enumerate(judged, 1) if stop), None))
        study.tell(trial, state=optuna.trial.TrialState.PRUNED)
    return counts


@pytest.mark.parametrize(
    ("options", "histories", "counts"),
    [
        ("min_iter: 3", [[2] * 9, [3] * 9, [2] * 9, [1] * 9], [None, 3, None, None]),
        ("min_iter: 1", [[1], [3], [2], [2.5]], [None, 1, None, 1]),
        ("min_iter: 1, eta: 2", [[1], [2], [3]], [None, None, 1]),
        ("min_iter: 1", [[2, 2, 1, 1], [2, 2, 2, 2]], [None, 3]),
        ("max_iter: 27, s: 2", [[2] * 8 + [1] * 22, [2] * 30, [3] * 30], [None, 9, 3]),
        ("max_iter: 27, s: 1, min_iter: 1", [[1] * 30, [2] * 30], [None, 9]),
        ("min_iter: 2", [[2, 2], [1, 3], [math.nan] * 2], [None, None, 2]),
        ("min_iter: 2, strict: true", [[2, 2], [1, 3]], [None, 2]),
    ],
)
def test_hyperband_stops_runs_that_rank_badly_at_a_band(load, options, histories, counts):
    assert stops(load, options, histories) == counts
    negated = [[-value for value in history] for history in histories]
    assert stops(load, options, negated, "maximize") == counts
