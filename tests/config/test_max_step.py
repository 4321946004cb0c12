"""`max_step` as an expression, and `min_step`."""

import json

import pytest

from sweeper.config.loading import settings_from
from sweeper.config.setting_warnings import warnings_about

START = """command: x {overrides}
budget: 5x
space:
  epochs: {low: 2, high: 10}
  tokens: {low: 10, high: 1000, log: true}
  batch: [64, 8, 16]
  optimizer: [adam, sgd]
  restarts: {low: 1, high: 3, when: {optimizer: sgd}}
derived: {steps: epochs * 640 / batch, out: trial_dir}
"""
PARAMS = {"epochs": 3, "tokens": 50, "batch": 64, "optimizer": "adam"}


@pytest.mark.parametrize(
    ("text", "own", "unit"),
    [
        ("epochs", 3, 6),
        ("tokens", 50, 100),
        ("steps", 30, 240),
        ("epochs * 0.1 * 100", 30, 60),
        ("restarts", None, None),
        ("steps\ndefaults: {batch: 8}", 30, 480),
        ("restarts\ndefaults: {restarts: 3}", None, 3),
        ("epochs / 4\nrequire: epochs % 4 == 0", None, 2),
    ],
)
def test_an_expression_gives_each_length_and_the_unit(load, text, own, unit):
    settings = load(f"{START}max_step: {text}")
    assert (settings.max_step_for(PARAMS), settings.unit_max_step) == (own, unit)
    assert settings.plain_max_step is None
    assert settings_from(json.loads(json.dumps(settings.to_plain()))) == settings


@pytest.mark.parametrize("text", ["10", "10.0", "'10'", "1e1"])
def test_a_number_is_the_unit_and_no_trials_own_length(load, text):
    settings = load(f"{START}max_step: {text}")
    assert (settings.plain_max_step, settings.unit_max_step) == (10, 10)
    assert settings.max_step_for(PARAMS) is None


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("epoch", "did you mean `epochs`?"),
        ("epochs / 2", "round it with `ceil(...)`"),
        ("epochs - 5", "a whole number of 1 or more"),
        ("epochs > 1", "gives true"),
        ("optimizer", "a whole number of 1 or more"),
        ("abs(640 // (batch - 8))", "cannot be worked out"),
        ("trial_number + 1", "only parameters"),
        ("5 if exists(out) else 9", "only parameters"),
        ("10 epochs", "is not an expression"),
        ("0", "a whole number"),
        ("[3]", "a whole number"),
    ],
)
def test_a_length_that_cannot_be_a_step_is_one_mistake(mistakes, text, message):
    (line,) = mistakes(f"{START}max_step: {text}")
    assert line.startswith("config.yaml:10: max_step: ")
    assert message in line


def test_a_min_step_that_spares_every_trial_or_none_is_warned_of(load):
    (warning,) = warnings_about(load(f"{START}max_step: epochs\nmin_step: 6"))
    assert "a training of 6 steps always runs to its end" in warning
    (warning,) = warnings_about(load("command: x\nmin_step: 6"))
    assert "no effect without a `budget` or a `pruner`" in warning
