import random

import optuna
import pytest

from sweeper.analysis.results import Leaders, group_failures


@pytest.mark.parametrize(
    "directions", [["minimize"], ["maximize"], ["minimize", "maximize"], ["maximize"] * 3]
)
@pytest.mark.parametrize("seed", range(3))
def test_leaders_are_optunas_in_whatever_order_trials_end(stage, directions, seed):
    draw = random.Random(seed)
    results = [[float(draw.randrange(6)) for _ in directions] for _ in range(40)]
    study = optuna.create_study(directions=directions)
    study.add_trials([optuna.trial.create_trial(values=values) for values in results])
    leaders = Leaders(directions)
    for number in draw.sample(range(40), 40):
        leaders.add(stage.trial(number, *results[number]))

    expected = study.best_trials if len(directions) > 1 else [study.best_trial]
    assert [trial.number for trial in leaders.front] == [trial.number for trial in expected]


def test_a_trial_that_breaks_a_constraint_never_leads(stage):
    leaders = Leaders(["minimize"])
    assert leaders.add(stage.trial(0, 5.0))
    assert not leaders.add(stage.trial(1, 1.0, feasible=False))
    assert leaders.best.number == 0


def test_failures_are_grouped_by_outcome_and_cause(stage):
    trials = [
        stage.trial(0, outcome="crash", cause="KeyError"),
        stage.trial(1, outcome="error", cause="KeyError", reason="KeyError: 1", own=False),
        stage.trial(2, outcome="error", cause="KeyError", reason="KeyError: 2"),
        stage.trial(3, outcome="pruned"),
        stage.trial(4, outcome="skipped"),
    ]
    groups = [(g.outcome, len(g.trials), g.example.number) for g in group_failures(trials)]
    assert groups == [("error", 2, 2), ("crash", 1, 0)]
