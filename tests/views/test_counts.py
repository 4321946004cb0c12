"""What is said to be spent never passes the total beside it."""

import random
import re

import pytest

from sweeper.views.events import SweepBegan
from sweeper.views.live_display import DisplayState, draw


@pytest.fixture
def progress(sweeps, monkeypatch):
    """The first line of the live display, after each event."""
    lines, states = [], []

    def show(event):
        if isinstance(event, SweepBegan):
            states.append(DisplayState(event.study))
        states[-1].apply(event)
        lines.append(draw(states[-1], 0, 200, 1)[0].plain)

    monkeypatch.setattr(sweeps, "show", show)
    return lines


def amounts(line):
    return tuple(map(float, re.search(r"([\d.]+)(?:/| of )([\d.]+) tr", line).groups()))


@pytest.mark.parametrize("limit", [{"n_trials": 6}, {"budget": "6x"}])
def test_a_value_that_is_added_to_compare_raises_the_total(sweeps, progress, capsys, limit):
    def objective(trial):
        return trial.train([trial.params["x"] + 1, trial.params["x"]])

    for values in ["a", "b"], ["a", "b", "c"]:
        space = {"opt": values, "x": {"low": 1.0, "high": 2.0}}
        sweeps.run(objective, space=space, compare="opt", confirm=False, **limit)
    assert all(spent <= total for spent, total in map(amounts, progress))
    study = sweeps.study
    assert amounts(progress[-1]) == (9, 9) and (study.n_trials or study.budget.total) == 9


def test_the_total_holds_still_in_a_confirmation_and_covers_new_defaults(sweeps, progress):
    def objective(trial):
        x = trial.params["x"]
        return x + random.Random(f"{x} {trial.seed}").gauss(0, 0.01)

    space, enqueue = {"x": [0, 3, 3.0001, 8, 9]}, [{"x": x} for x in (3.0001, 8, 9)]
    settings = {"space": space, "enqueue": enqueue, "n_trials": 4}
    sweeps.run(objective, **settings, defaults={"x": 3}, confirm=True)
    assert {amounts(line)[1] for line in progress if "confirmation" in line} == {20}
    sweeps.run(objective, **settings, defaults={"x": 0})
    assert amounts(progress[-1]) == (5, 5)
