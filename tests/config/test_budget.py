import json
import os

import pytest

from sweeper.config.algorithms import Choice
from sweeper.config.loading import settings_from
from sweeper.config.names import direction_of
from sweeper.config.script_values import left_out_of_defaults
from sweeper.config.setting_readers import BudgetSize
from sweeper.config.setting_warnings import warnings_about

BASE = """\
objective: train.py:f
space: {opt: [adamw, sgd], momentum: {low: 0.5, high: 0.9, when: {opt: sgd}}}
"""


@pytest.mark.parametrize(
    ("written", "budget"),
    [
        ("10x", BudgetSize("trainings", 10)),
        ("7.5 X", BudgetSize("trainings", 7.5)),
        ("1×", BudgetSize("trainings", 1)),
        ("1h30m", BudgetSize("seconds", 5400)),
        ("0.01ms", BudgetSize("seconds", 1e-5)),
    ],
)
def test_a_budget_has_a_unit_and_lifts_the_other_defaults(load, written, budget):
    loaded = load(f"{BASE}budget: {written}\nmax_step: 9\ndefaults: {{momentum: '0.9'}}")
    assert (loaded.budget, loaded.n_trials, loaded.pruner) == (budget, None, Choice("none"))
    assert (loaded.defaults, warnings_about(loaded)) == ({"momentum": 0.9, "opt": "sgd"}, [])
    assert settings_from(json.loads(json.dumps(loaded.to_plain()))) == loaded


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("budget: 10", "needs a unit; write 10x"),
        ("budget: '10'", "needs a unit"),
        ("budget: 0.5x", "too small for one training"),
        ("budget: 0h", "such as 10x"),
        ("budget: infx", "such as 10x"),
        ("pruner: median\nbudget: 5x", "cannot go with `budget`"),
        ("budget: 5x\ndirection: [min, max]", "several objectives"),
        ("max_step: 2.5", "a whole number"),
        ("defaults: {momentum: 0.99}", "defaults.momentum: must be a number from 0.5 to 0.9"),
        ("defaults: {opt: adamw, momentum: 0.9}", "exists only when `opt` is 'sgd'"),
        ("warm_start: ''", "must not be empty"),
    ],
)
def test_a_bad_value_is_one_mistake_with_its_line(mistakes, text, message):
    (line,) = mistakes(BASE + text)
    assert line.startswith("config.yaml:3: ")
    assert message in line


def test_a_grid_takes_no_budget(mistakes):
    (line,) = mistakes("objective: train.py:f\nspace: {a: [1]}\nsampler: grid\nbudget: 5x")
    assert line.startswith("config.yaml:3: sampler: a grid runs every point")


def test_warm_start_is_one_path_or_several(load):
    assert load(BASE + "warm_start: 1.10").warm_start == ("1.10",)
    assert load(BASE + "warm_start: [a, ~/b]").warm_start == ("a", os.path.expanduser("~/b"))


def test_a_misspelt_default_and_an_idle_max_step_are_warned_of(load):
    misspelt, idle = warnings_about(load(BASE + "max_step: 9", {"defaults.optt": "sgd"}))
    assert "`defaults` sets `optt`" in misspelt
    assert "no effect without `budget`" in idle


def test_a_default_that_a_command_cannot_draw_is_refused(mistakes):
    text = "command: train {lr}\nmetric: loss\nspace: {lr: [1, 2]}\ndefaults: {rate: 1}"
    (line,) = mistakes(text)
    assert line.startswith("config.yaml:4: defaults.rate: is not in `space`")


@pytest.mark.parametrize(
    ("direction", "names"),
    [
        ("maximize", "val_acc val_iou mAP50 accuracy/top1 evalAccuracy val/mIoU dice psnr r2 f1"),
        ("maximize", "recall@10 gloss_acc rollout/ep_rew_mean episodic_return eval_rougeL ndcg_5"),
        ("minimize", "loss val/dice_loss top1_error mlogloss wer val_rmse perplexity"),
        (None, "score value neg_loss acc_drop reward_std backtracking mapping"),
    ],
)
def test_a_plain_name_gives_the_direction(load, direction, names):
    assert {direction_of(name) for name in names.split()} == {direction}
    text = f"command: train\nmetric: {names.split()[0]}\n"
    assert load(text).direction == (direction or "minimize",)
    assert load(f"{text}direction: minimize").direction == ("minimize",)


@pytest.mark.parametrize(
    ("command", "more", "own", "lacking"),
    [
        ("x {--lr} {--dropout}", "", ["dropout"], []),
        ("x {overrides}", "", ["dropout"], []),
        ("x {--lr} --dropout {dropout}", "", [], ["dropout"]),
        ("x {--lr} {--dropout} {keep}", "derived: {keep: 1 - dropout}", [], ["dropout"]),
        ("x {--lr} {--keep}", "derived: {keep: 1 - dropout}", ["dropout"], []),
    ],
)
def test_defaults_leave_a_parameter_to_the_script_if_it_can_go_without(
    load, mistakes, command, more, own, lacking
):
    space = "space: {lr: [1, 2], dropout: [0.1, 0.2], seed: [1, 2], depth: [3]}"
    text = f"command: {command}\n{space}\ndefaults: {{lr: 1}}\n{more}\n"
    assert left_out_of_defaults(load(text)) == (own, lacking)
    if lacking:
        (line,) = mistakes(f"{text}confirm: true")
        assert line.startswith("config.yaml:3: defaults:") and line.endswith("add {dropout: ...}")
