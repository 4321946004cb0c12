"""The estimate with which `sweep try` ends."""

import pytest

from sweeper.config.loading import settings_from
from sweeper.running.estimate import cost_lines

SPACE = {"a": [1, 2, 3], "b": [1, 2, 3, 4]}
CONFIRM = {"confirm": True, "defaults": {"a": 1, "b": 1}}


@pytest.mark.parametrize(
    ("settings", "slots", "search", "whole"),
    [
        ({"n_trials": 9}, 4, "9 trials, 30m00s", "about 30m00s, or less where trials stop early."),
        ({"n_trials": 9, "pruner": "none", **CONFIRM}, 1, "1h30m", "4h50m, confirmation included."),
        ({"budget": "10x"}, 2, "10x of training, 50m00s", "about 50m00s."),
        ({"budget": "10x", **CONFIRM}, 2, "50m00s", "about 2h30m, confirmation included."),
        ({"budget": "10x", "n_trials": 3}, 1, "3 trials", "about 30m00s."),
        ({"budget": "8h"}, 2, "about 96 trainings, 8h00m", "its `budget` of 8h00m."),
        ({"budget": "8h", **CONFIRM}, 2, "76 trainings, 6h20m", "8h00m, confirmation included."),
        ({"budget": "1h", **CONFIRM}, 1, "3 trainings, 30m00s", "too short for both."),
        ({"budget": "4h", **CONFIRM}, 1, "12 trainings, 2h00m", "4h00m, confirmation included."),
        (
            {"budget": "2h", "n_trials": 3, **CONFIRM},
            1,
            "3 trials",
            "2h00m, confirmation included.",
        ),
        ({"budget": "5m"}, 1, "0 trainings", "too short for a training."),
        ({"budget": "8h", "n_trials": 3}, 1, "3 trials", "about 30m00s."),
        ({"sampler": "grid", "require": "a < b"}, 1, "a grid of 6 trials, 1h00m", "about 1h00m"),
        ({"sampler": "grid", "n_trials": 2}, 1, "2 trials", "about 20m00s"),
        ({"timeout": "25m"}, 2, "about 6 trainings until `timeout`, 30m00s", "about 30m00s"),
        ({"n_trials": None}, None, "no limit, 6 trainings an hour", "until you stop it"),
        ({"n_trials": None}, 200, "no limit, 1200 trainings an hour", "until you stop it"),
    ],
)
def test_the_cost_follows_the_limits_and_the_slots(settings, slots, search, whole):
    settings = settings_from({"objective": "train:objective", "space": SPACE, **settings})
    lines = cost_lines(settings, 600, slots)
    assert search in lines[1] and whole in lines[-1]


def test_a_confirmation_shrinks_to_what_the_search_leaves_of_the_time():
    settings = {"objective": "train:objective", "space": SPACE, "budget": "4h", **CONFIRM}
    assert "up to 12 trainings, 2h00m" in cost_lines(settings_from(settings), 600, 1)[2]


def test_try_ends_with_the_cost_unless_its_trial_fails(project):
    source = "def objective(trial): return 1 / trial.suggest_int('x', 0, 1)"
    project.config(source, budget="10x", n_jobs=2, confirm={"top": 2, "seeds": 3})
    *_, slots, search, confirmation, whole = project.sweep(
        "try", "demo.yaml", "--param", "x=1"
    ).stdout.splitlines()
    assert "2 at a time" in slots and "10x" in search and "6 trainings" in confirmation
    assert whole.endswith("confirmation included.")
    assert "sweep takes" not in project.sweep("try", "demo.yaml", "--param", "x=0", status=1).stdout
