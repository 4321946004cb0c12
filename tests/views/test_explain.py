"""`sweep explain` on sweeps of known truth. benchmarks/explain.py has its error rates."""

import json
import math
import random
from pathlib import Path

import optuna
import pytest
from optuna.distributions import FloatDistribution, IntDistribution
from typer.testing import CliRunner

import sweeper
from sweeper.analysis.answer import Answer
from sweeper.analysis.explanation import Explanation, prediction_of
from sweeper.analysis.next_space import further
from sweeper.cli import app
from sweeper.config.loading import load_config
from sweeper.config.space_readers import read_dimension
from sweeper.views.report.data import explanation_data
from sweeper.views.summary import print_summary
from tests.search import test_scaling

LR = {"low": 1e-5, "high": 1.0, "log": True}
UNIT = {"low": 0.0, "high": 1.0, "type": "float"}
SPACE = {
    "lr": LR,
    "wd": {"low": 1e-5, "high": 1e-1, "log": True},
    "dropout": {"low": 0.0, "high": 0.5},
    "act": ["relu", "gelu", "tanh"],
}
AT_RANDOM = {"sampler": "random", "pruner": "none"}


def lr_loss(lr, best=1e-2):
    return 0.2 + 0.5 * math.log10(lr / best) ** 2


def training(steps, returned=lambda loss: loss):
    def objective(trial):
        final = lr_loss(trial.params["lr"]) + 0.02 * (math.log10(trial.params["wd"]) + 3) ** 2
        for step in range(1, steps + 1):
            trial.report(final + 1 / step - 1 / steps, step)
            if step < steps and (yield from trial.wait_for_verdict()):
                raise optuna.TrialPruned
        return returned(final)

    return objective


def printed(*arguments):
    done = CliRunner().invoke(app, ["explain", "sweeps/demo", *arguments], catch_exceptions=False)
    return done.stdout


def pasted(**settings):
    """The space of a config that ends with what was printed."""
    text = printed()
    others = {"objective": "train.py:objective", "n_trials": 5, **settings}
    lines = [f"{key}: {json.dumps(value)}\n" for key, value in others.items()]
    Path("next.yaml").write_text("".join(lines) + text[text.index("# For the next") :], "utf-8")
    return load_config(Path("next.yaml")).space


def test_under_a_budget_the_one_parameter_that_matters_is_found(sweeps, capsys):
    trials = sweeps.run(training(8), space=SPACE, budget="10x", max_step=8)
    told = sweeper.explain(sweeps.folder)
    assert json.loads(printed("--json")) == told and told["predicted"] is None
    lr, *others = told["parameters"].values()
    assert lr is told["parameters"]["lr"] and lr["importance"] > 0.8 and not lr["at_edge"]
    assert 5e-4 < lr["good"][0] < 0.01 < lr["good"][1] < 0.2
    assert all(each["importance"] < 0.1 for each in others)
    assert told["parameters"]["act"]["good"] == SPACE["act"]
    low, high = told["more_budget"]["interval"]
    assert 0 <= low <= told["more_budget"]["gain"] <= high < 0.5
    unfinished = sum(not trial.values for trial in trials)
    assert f"From {len(trials)} trials, {unfinished} of them unfinished" in printed()
    # A trial that was stopped at once counts as about as poor as it truly is.
    worst = max(trials, key=lambda trial: lr_loss(trial.params["lr"]))
    predicted = Explanation(sweeps.study).results[worst.number]
    assert predicted == pytest.approx(lr_loss(worst.params["lr"]), rel=0.25)
    assert "predicted" not in explanation_data(sweeps.study)[0]  # That is too rough to be shown.
    space = pasted()
    assert [space["lr"].low, space["lr"].high, space["lr"].log] == [*lr["good"], True]
    assert space["dropout"].high == 0.5
    capsys.readouterr()
    print_summary(sweeps.study)
    summary = capsys.readouterr().out
    assert "What matters: lr (" in summary and "sweep explain sweeps/demo\n" in summary


@pytest.mark.parametrize(
    "seed", [0, pytest.param(1, marks=pytest.mark.ci), pytest.param(2, marks=pytest.mark.ci)]
)
def test_a_few_trials_show_one_clear_effect_among_many_parameters(sweeps, seed):
    space = dict.fromkeys("abcdefgh", UNIT)
    sweeps.run(lambda trial: trial.params["e"], space=space, n_trials=10, seed=seed, **AT_RANDOM)
    parameters = sweeper.explain(sweeps.folder)["parameters"]
    assert parameters["e"]["importance"] > 0.7 and parameters["e"]["good"][1] < 0.7


@pytest.mark.ci
def test_the_gain_is_in_the_units_that_the_objective_returns(sweeps):
    def gain(returned):
        run = sweeps.sweeper(training(4, returned), space=SPACE, budget="7x", max_step=4)
        run.run(fresh=True)
        return sweeper.explain(sweeps.folder)["more_budget"]["interval"][1]

    assert 200 < gain(lambda loss: 1000 * loss + 5) / gain(lambda loss: loss) < 5000


@pytest.mark.parametrize("seed", range(2))
def test_an_untried_end_does_not_make_the_poor_values_before_it_good(sweeps, seed):
    chance = random.Random(seed)
    tried = [{"lr": 10 ** chance.uniform(-3.3, -1)} for _ in range(20)]

    def objective(trial):
        return abs(math.log10(trial.params["lr"] / 0.01)) ** 1.5 + chance.gauss(0, 0.03)

    sweeps.run(objective, space={"lr": LR | {"high": 0.1}}, enqueue=tried, n_trials=20, **AT_RANDOM)
    low, high = sweeper.explain(sweeps.folder)["parameters"]["lr"]["good"]
    assert 0.002 < low < 0.01 < high


def test_no_more_can_be_gained_than_an_accuracy_lacks(sweeps):
    def objective(trial):
        return min(1.0000001, 0.2 + 2 * trial.params["a"] * trial.params["b"] ** 0.1)

    space = dict.fromkeys("abcdefg", UNIT)
    sweeps.run(objective, space=space, n_trials=11, seed=0, direction="maximize", **AT_RANDOM)
    assert sweeper.explain(sweeps.folder)["more_budget"]["interval"][1] == 0


def test_a_choice_that_only_ever_failed_is_not_good(sweeps):
    def objective(trial):
        return {"relu": 1, "gelu": 2}[trial.params["act"]] + 0.01 * trial.params["dropout"]

    sweeps.run(objective, space=SPACE, n_trials=24, seed=0, max_failures=0, **AT_RANDOM)
    assert sweeper.explain(sweeps.folder)["parameters"]["act"]["good"] == ["relu"]


def test_an_answer_outside_a_narrowed_space_is_pointed_out(sweeps, capsys):
    for n_trials, low in (1, 0.0), (2, 0.5):
        space = {"x": UNIT | {"low": low}}
        enqueue = [{"x": low}]
        sweeps.run(lambda trial: trial.params["x"], space=space, n_trials=n_trials, enqueue=enqueue)
    capsys.readouterr()
    print_summary(sweeps.study)
    assert "the space was narrowed, and has x=0." in " ".join(capsys.readouterr().out.split())


def test_pure_noise_explains_nothing(sweeps):
    noise = random.Random(0)
    sweeps.run(
        lambda trial: noise.gauss(0 * len(trial.params), 1), space=SPACE, n_trials=40, **AT_RANDOM
    )
    parameters = sweeper.explain(sweeps.folder)["parameters"]
    assert all(
        (each["importance"] or 0) < 0.05 and not each["at_edge"] for each in parameters.values()
    )
    assert parameters["lr"]["good"] == [1e-5, 1.0]
    assert printed().startswith("Cannot tell what matters")
    assert pasted() == {name: read_dimension(each) for name, each in SPACE.items()}


@pytest.mark.filterwarnings("ignore:Choices for a categorical")
def test_the_next_space_loads_beside_the_rest_of_the_config(sweeps):
    odd = "a: b #\x1b[31m\n"
    space = {
        "optimizer": ["adam", "sgd", "1e-3", "null"],
        "momentum": {"low": 0.5, "high": 0.9, "when": {"optimizer": "sgd"}},
        "width": {"low": 64, "high": 256, "step": 32},
        "decay": {"low": 0.0, "high": 0.3},
        odd: [odd, [1, 2], None],
    }
    defaults = {"optimizer": "null", "width": 96, "decay": 0.1, odd: None}

    def accuracy(trial):
        p = trial.params
        return (p["optimizer"] == "adam") + p["width"] / 200 - 3 * p["decay"]

    sweeps.run(
        accuracy, space=space, defaults=defaults, direction="maximize", n_trials=40, **AT_RANDOM
    )
    parameters = sweeper.explain(sweeps.folder)["parameters"]
    assert parameters["optimizer"]["good"] == ["adam"]
    assert (parameters["width"]["at_edge"], parameters["decay"]["at_edge"]) == ("high", None)
    assert "the best width is at the upper edge of its range (256)" in " ".join(printed().split())
    assert "\x1b" not in printed()
    after = pasted(defaults={"optimizer": "null", "width": 96, "decay": 0.1})
    assert after["optimizer"].values == ("adam", "sgd", "null")
    assert after["momentum"].when == {"optimizer": ("sgd",)}
    assert (after["width"].low, after["width"].high, after["width"].step) == (96, 352, 32)
    assert after["decay"].low == 0 and 0.1 <= after["decay"].high < 0.3
    assert after[odd].values == (odd, [1, 2], None)


@pytest.mark.parametrize(
    ("bounds", "edge", "end"),
    [
        (FloatDistribution(1e-5, 1e-3, log=True), "high", 1e-2),
        (FloatDistribution(1e-5, 1e-3, log=True), "low", 1e-6),
        (FloatDistribution(1e-3, 0.5, log=True), "high", 0.75),
        (FloatDistribution(0.8, 0.99), "high", 0.995),
        (FloatDistribution(0.5, 1), "high", 1),
        (FloatDistribution(0.1, 0.5), "low", 0.05),
        (FloatDistribution(0, 0.5), "low", 0),
        (FloatDistribution(-1, 1), "high", 2),
        (FloatDistribution(-5, -1), "high", -0.5),
        (FloatDistribution(0.5, 0.9, step=0.1), "high", 0.9),
        (IntDistribution(1, 4), "low", 1),
        (IntDistribution(2, 8), "low", 1),
        (IntDistribution(1, 4), "high", 6),
        (IntDistribution(32, 256, step=32), "low", 32),
        (IntDistribution(16, 256, log=True), "low", 4),
    ],
)
def test_a_range_is_widened_only_to_values_that_make_sense(bounds, edge, end):
    assert further(bounds, edge) == end


@pytest.mark.ci
def test_trials_from_before_a_change_of_the_space_still_count(sweeps):
    def objective(trial):
        return lr_loss(trial.params["lr"])

    first = {"lr": LR | {"high": 1e-3}, "act": ["relu", "tanh"], "gone": UNIT}
    sweeps.run(objective, space=first, n_trials=12, **AT_RANDOM)
    assert sweeper.explain(sweeps.folder)["parameters"]["lr"]["at_edge"] == "high"
    assert pasted()["lr"].high == 1e-2
    second = {"lr": LR | {"low": 1e-3}, "act": ["gelu", "relu"], "new": UNIT}
    sweeps.run(objective, space=second, n_trials=24, **AT_RANDOM)
    lr = sweeper.explain(sweeps.folder)["parameters"]["lr"]
    assert lr["importance"] > 0.9 and lr["good"][0] < 0.01 < lr["good"][1] and not lr["at_edge"]
    assert pasted().keys() == second.keys() and pasted()["act"].values == ("gelu", "relu")


@pytest.mark.ci
def test_blown_up_trials_count_as_the_worst_and_suggested_ranges_can_be_pasted(sweeps):
    def objective(trial):
        x = trial.suggest_float("x", 0, 10)
        trial.suggest_float("below", 0, x)
        return math.nan if x > 8.5 else 1e300 if x > 7.5 else (x - 3) ** 2

    sweeps.run(objective, n_trials=40, max_failures=0, **AT_RANDOM)
    x = sweeper.explain(sweeps.folder)["parameters"]["x"]
    assert x["importance"] > 0.8 and 0 < x["good"][0] < 3 < x["good"][1] < 6
    assert "failed counted as the worst" in " ".join(printed().split())
    assert pasted().keys() == {"x"}


def constant(trial):
    return 0 * trial.params["lr"]


def fail(trial):
    raise ValueError("broken")


@pytest.mark.parametrize(
    ("objective", "count", "why"),
    [(fail, 2, "this study has none"), (constant, 1, "has 1."), (constant, 9, "the same")],
)
def test_with_too_little_to_go_on_it_cannot_tell(sweeps, objective, count, why):
    try:
        sweeps.run(objective, space={"lr": LR}, n_trials=count, **AT_RANDOM)
    except sweeper.SweeperError:
        assert sweeps.study.trials
    told = sweeper.explain(sweeps.folder)
    unknown = {"importance": None, "interval": None, "good": [1e-5, 1.0], "at_edge": None}
    assert told["parameters"] == {"lr": unknown}
    assert told["more_budget"] == {"gain": None, "interval": None}
    assert printed().startswith("Cannot tell") and why in " ".join(printed().split())


def test_a_finished_grid_gains_nothing_from_more_trials(sweeps):
    space = {"a": [1, 2, 3], "b": [1, 2, 3]}
    sweeps.run(lambda trial: trial.params["a"], space=space, sampler="grid")
    assert sweeper.explain(sweeps.folder)["more_budget"] == {"gain": 0, "interval": [0, 0]}


def test_several_objectives_are_explained_one_by_one_in_the_report(sweeps):
    sweeps.run(
        lambda trial: (trial.params["x"], trial.params["y"]),
        space={"x": UNIT, "y": UNIT},
        direction=["minimize", "maximize"],
        n_trials=15,
        sampler="random",
    )
    with pytest.raises(sweeper.ConfigError, match=r"has 2 objectives.*`sweep report`"):
        sweeper.explain(sweeps.folder)
    x, y = (each["parameters"][0] for each in explanation_data(sweeps.study))
    assert (x["name"], x["goodRange"][0], y["name"], y["goodRange"][1]) == ("x", 0, "y", 1)


@pytest.mark.parametrize(
    ("at", "problem"),
    [("width", "NAME=VALUE"), ({}, "NAME=VALUE"), ("width=512", "`compare: width`")],
)
def test_a_prediction_needs_a_value_of_a_compared_parameter(sweeps, at, problem):
    sweeps.run(lambda trial: 1.0, space={"width": [1, 2]}, n_trials=1)
    with pytest.raises(sweeper.ConfigError, match=problem):
        sweeper.explain(sweeps.folder, at=at)


def test_with_compare_the_best_value_is_explained_and_another_can_be_predicted():
    study = test_scaling.study_of(test_scaling.lr_loss)
    explanation, width = Explanation(study), Answer(study).best.trial.params["width"]
    low, high = explanation.parameters["lr"].good
    assert low < 0.01 * 64 / width < high < 30 * low
    assert explanation.what_matters().startswith(f"What matters with width={width}: lr")
    assert not list(explanation.next_space())
    assert test_scaling.holds(prediction_of(study, "width=512"), "lr", 0.01 / 8)
