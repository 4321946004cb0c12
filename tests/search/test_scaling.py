"""The settings that are predicted for a size, on made-up studies whose optimum is known."""

import math
import re
from dataclasses import replace
from pathlib import Path

import numpy as np
import optuna
import pytest
from optuna.distributions import CategoricalDistribution, FloatDistribution, IntDistribution
from optuna.trial import TrialState, create_trial

from sweeper.access.snapshot import StudySnapshot, snapshot_trial
from sweeper.analysis.scaling import predict_at, trends
from sweeper.errors import ConfigError
from sweeper.study.layout import StudyFolder

LR = {"lr": FloatDistribution(1e-4, 1e-1, log=True)}
WIDTHS = (64, 128, 256)


def lr_loss(params, exponent=-1):
    """The best rate is 0.01 at width 64. Higher ones hurt more than lower ones, and diverge."""
    away = math.log(params["lr"] / 0.01) - exponent * math.log(params["width"] / 64)
    return math.nan if away > 2.5 else 3 + 0.1 * (math.expm1(away / 2) - away / 2)


def study_of(loss, space=LR, sizes=WIDTHS, count=25, exists=None, stop=None, **settings):
    """Random trials. `exists` says which parameters a trial has, and `stop` where it is pruned."""
    sampler, noise, trials = optuna.samplers.RandomSampler(1), np.random.default_rng(1), []
    folder, direction = StudyFolder(Path("unused")), settings.get("direction", "minimize")
    space = {"width": CategoricalDistribution(sizes)} | space
    for size in sizes * count:
        drawn = {name: sampler.sample_independent(None, None, name, space[name]) for name in space}
        drawn["width"] = size
        params = {name: v for name, v in drawn.items() if not exists or exists(name, drawn)}
        result, steps = loss(params) + noise.normal(0, 0.001), stop(params) if stop else 0
        is_complete = steps in (0, 8) and not math.isnan(result)
        trial = create_trial(
            state=TrialState.COMPLETE if is_complete else TrialState.PRUNED,
            value=result if is_complete else None,
            params=params,
            distributions={name: space[name] for name in params},
            intermediate_values={step: result + (8 - step) / 200 for step in range(1, steps + 1)},
        )
        trial.number = len(trials)
        trials.append(snapshot_trial(trial, folder, "me"))
    settings, stored = {"compare": "width"} | settings, optuna.create_study()
    return StudySnapshot(
        "demo", folder, "finished", None, 0, (direction,), tuple(trials), settings, stored
    )


def holds(prediction, name, value):
    low, high = prediction.intervals[name]
    return low <= value <= high


@pytest.fixture(scope="module")
def falling():
    return study_of(lr_loss)


def test_a_power_law_is_carried_to_a_larger_size(falling):
    prediction = predict_at(falling, "width", 1024)
    low, high = prediction.intervals["lr"]
    assert prediction.params == {"lr": pytest.approx(0.01 / 16, rel=0.2)}
    assert low < 0.01 / 16 < high < 4 * low
    assert prediction.to_json() == {"params": prediction.params, "intervals": {"lr": [low, high]}}
    assert prediction.sentences[-1].startswith("lr falls as width^-")


def test_the_interval_widens_with_the_distance(falling):
    intervals = [predict_at(falling, "width", size).intervals["lr"] for size in (192, 1024, 65536)]
    near, far, furthest = (high / low for low, high in intervals)
    assert near < far < furthest / 2


def test_a_trend_has_the_exponent(falling):
    lr = trends(falling, "width").parameters["lr"]
    assert lr.is_clear and abs(lr.slope + 1) < lr.margin


def test_a_trend_that_is_no_power_law_names_its_ends():
    study = study_of(lambda p: (p["x"] - p["width"] / 640) ** 2, {"x": FloatDistribution(0, 0.5)})
    [told] = trends(study, "width").sentences
    ends = re.fullmatch(r"x rises with width, from (\S+) at 64 to (\S+) at 256\.", told).groups()
    assert list(map(float, ends)) == pytest.approx([0.1, 0.4], abs=0.05)


@pytest.mark.parametrize("blown_up", [11, 1e30, math.nan])
def test_most_runs_may_blow_up(blown_up):
    def loss(params):
        return lr_loss(params) if params["lr"] * params["width"] < 2 else blown_up

    study = study_of(loss, {"lr": FloatDistribution(5e-4, 10, log=True)})
    assert predict_at(study, "width", 512).params["lr"] == pytest.approx(0.01 / 8, rel=0.5)


def test_a_rate_that_was_drawn_linearly_still_falls_by_factors():
    study = study_of(lr_loss, {"lr": FloatDistribution(1e-4, 0.02)})
    assert holds(predict_at(study, "width", 1024), "lr", 0.01 / 16)


def test_sizes_that_lie_on_no_line_give_a_wide_interval():
    study = study_of(lambda p: lr_loss(p | {"width": 512 if p["width"] == 128 else 64}))
    low, high = predict_at(study, "width", 512).intervals["lr"]
    assert high > 30 * low
    assert not trends(study, "width").parameters["lr"].is_clear


def test_a_score_is_maximized():
    study = study_of(lambda params: -lr_loss(params), direction="maximize")
    assert holds(predict_at(study, "width", 512), "lr", 0.01 / 8)


def test_an_optimum_that_stays_has_no_trend_and_an_idle_parameter_a_wide_interval():
    study = study_of(lambda params: lr_loss(params, 0), LR | {"idle": FloatDistribution(2, 3)})
    prediction = predict_at(study, "width", 512)
    assert holds(prediction, "lr", 0.01)
    assert np.ptp(prediction.intervals["idle"]) > 0.7
    assert all("no clear trend" in line for line in trends(study, "width").sentences)


@pytest.mark.parametrize("size", [1e-300, 1, 1e6, 1e300])
def test_no_size_gets_nonsense(size):
    def loss(p):
        t = math.log2(p["width"] / 64)
        misses = p["dropout"] - 0.1 - 0.15 * t, (p["warmup"] - 70 + 20 * t) / 100
        return lr_loss(p, 0) + sum(miss**2 for miss in misses)

    space = {"dropout": FloatDistribution(0, 0.5), "warmup": IntDistribution(10, 100, step=10)}
    prediction = predict_at(study_of(loss, LR | space), "width", size)
    params = prediction.params
    assert 0 <= params["dropout"] < 1
    assert 0 < params["lr"] < 1
    assert isinstance(params["warmup"], int)
    assert params["warmup"] > 0 == params["warmup"] % 10
    assert all(holds(prediction, name, value) for name, value in params.items())
    assert all(low < high for low, high in prediction.intervals.values())


def test_listed_numbers_follow_their_trend():
    def loss(p):
        return lr_loss(p) + 0.01 * math.log(p["batch"] / (p["width"] / 4)) ** 2

    space = LR | {"batch": CategoricalDistribution([8, 16, 32, 64, 128, 256])}
    assert predict_at(study_of(loss, space), "width", 512).params["batch"] == 128


@pytest.mark.parametrize("kinds", [("adam", "sgd", "lion"), (1, 2, 3)])
def test_the_best_choice_brings_its_own_parameters_and_its_own_optimum(kinds):
    def loss(p):
        if p["kind"] == kinds[1]:
            return lr_loss(p) + 0.2 * (p["momentum"] - 0.6) ** 2
        return lr_loss(p | {"lr": p["lr"] * 5}) + 0.05

    def exists(name, drawn):
        return name != ("beta" if drawn["kind"] == kinds[1] else "momentum")

    share = FloatDistribution(0, 1)
    space = LR | {"kind": CategoricalDistribution(kinds), "momentum": share, "beta": share}
    prediction = predict_at(study_of(loss, space, count=45, exists=exists), "width", 512)
    assert prediction.params == {
        "lr": pytest.approx(0.01 / 8, rel=0.4),
        "kind": kinds[1],
        "momentum": pytest.approx(0.6, abs=0.15),
    }


def test_choices_alone_give_the_best():
    study = study_of(lambda p: p["act"] == "relu", {"act": CategoricalDistribution(["relu", "x"])})
    assert predict_at(study, "width", 512).to_json() == {"params": {"act": "x"}, "intervals": {}}


def test_trials_that_were_stopped_early_count():
    study = study_of(lr_loss, stop=lambda params: 8 if lr_loss(params) < 3.002 else 2, max_step=8)
    assert sum(bool(trial.values) for trial in study.trials) < 15
    assert holds(predict_at(study, "width", 512), "lr", 0.01 / 8)


def test_a_prediction_meets_require():
    space = LR | {"heads": CategoricalDistribution([2, 3, 4, 8])}
    study = study_of(lambda p: lr_loss(p) + 0.05 * math.log(p["heads"] / 4) ** 2, space)
    assert predict_at(study, "width", 513).params["heads"] == 4
    study = replace(study, settings={"compare": "width", "require": ["width % heads == 0"]})
    assert predict_at(study, "width", 513).params["heads"] == 3
    with pytest.raises(ConfigError, match="width % heads == 0"):
        predict_at(study, "width", 515)


def test_a_size_whose_trials_all_fail_is_left_out():
    study = study_of(lambda p: lr_loss(p) if p["width"] < 512 else math.nan, sizes=(*WIDTHS, 512))
    assert trends(study, "width").sentences[-1] == "Left out for too few results: width 512."


def test_sizes_from_zero_are_linear():
    study = study_of(lambda p: lr_loss(p | {"width": 64 * 2 ** p["width"]}), sizes=(0, 1, 2))
    assert holds(predict_at(study, "width", -1), "lr", 0.02)


@pytest.mark.parametrize(
    ("options", "name", "value", "message"),
    [
        ({"compare": None}, "width", 512, "run a sweep with `compare: width`"),
        ({}, "depth", 512, "compares `width`, not `depth`"),
        ({"sizes": ("s", "m", "l")}, "width", 512, "no numbers, such as s"),
        ({"sizes": (False, True)}, "width", 512, "no numbers"),
        ({}, "width", 0, "give a number above 0"),
        ({}, "width", math.nan, "give a number above 0"),
        ({"sizes": (64, 128)}, "width", 512, "too few sizes.*add values"),
        ({"count": 4}, "width", 512, "at least 5 results each.*run more trials"),
        ({"count": 0}, "width", 512, "run the sweep first"),
    ],
)
def test_what_cannot_be_predicted_is_refused(options, name, value, message):
    study = study_of(lambda params: params["lr"], **options)
    with pytest.raises(ConfigError, match=message):
        predict_at(study, name, value)


def test_trends_say_why_there_are_none():
    too_few = trends(study_of(lr_loss, sizes=(64, 128)), "width")
    assert "too few sizes" in too_few.sentences[0]
    assert not too_few.parameters
    assert trends(study_of(lambda params: 1, sizes=("s", "m", "l")), "width").sentences == []
