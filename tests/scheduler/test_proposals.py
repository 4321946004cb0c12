"""Which trials a search runs: a new policy's, the defaults, and draws that must be rejected."""

import itertools
import json

import pytest

from sweeper import ConfigError
from sweeper.scheduler import messages as m
from sweeper.scheduler import policy as p
from sweeper.scheduler.specs import TrialSpec
from sweeper.study.manifest import read_manifest
from tests.scheduler.in_memory import Killed
from tests.scheduler.world import in_ci

X = {"x": {"low": 0.0, "high": 1.0}}


def total(trial):
    return float(sum(trial.params.values()))


class Nudging(p.Policy):
    """Repeats each best trial once, with a smaller `x`, for as long as there is room below."""

    def __init__(self, trials):
        self.results = [trial for trial in trials if trial.values]
        self.nudged = {trial.record.key for trial in trials if trial.record.purpose == "nudged"}

    def propose(self, sweep):
        best = min(self.results, key=lambda trial: trial.values, default=None)
        if best and str(best.number) not in self.nudged and best.params["x"] >= 0.25:
            yield TrialSpec("nudged", {"x": best.params["x"] - 0.25}, key=str(best.number))

    def hear(self, news, sweep):
        if isinstance(news, p.TrialCreated):
            self.nudged.add(news.spec.key)
        elif isinstance(news, m.TrialStored) and news.trial.values:
            self.results.append(news.trial)
        return ()


def test_a_new_policy_needs_no_change_elsewhere_and_survives_a_kill(sweeps):
    def objective(trial):
        if (trial.number, trial.assignment.attempt) == (2, 1):
            raise Killed
        return total(trial)

    sweeps.policies = lambda store: [Nudging(store.began.trials)]
    settings = {"space": X, "enqueue": [{"x": 1.0}], "n_trials": 6}
    with pytest.raises(Killed):
        sweeps.run(objective, **settings)
    trials = sweeps.run(objective, **settings)
    assert [(t.record.purpose, t.record.key) for t in trials] == [
        ("enqueued", None),
        *(("nudged", str(number)) for number in range(4)),
        ("sampled", None),
    ]
    assert [trial.values for trial in trials[:5]] == [(1.0,), (0.75,), (0.5,), (0.25,), (0.0,)]


@pytest.mark.parametrize("max_step", [4, in_ci(None)])
def test_draws_that_are_skipped_for_memory_do_not_end_a_budget_early(sweeps, max_step):
    def objective(trial):
        if trial.params["width"] > 2:
            raise MemoryError
        return (yield from trial.train([trial.params["x"] + 1 / step for step in range(1, 5)]))

    space = X | {"width": {"low": 1, "high": 12}}
    settings = {"budget": "10x", "max_step": max_step, "memory_grows_with": ["width"]}
    trials = sweeps.run(objective, space=space, sampler="random", **settings)
    assert sum(trial.outcome == "skipped" for trial in trials) > len(trials) / 2
    assert 8.75 <= sweeps.study.budget.spent <= 10


def test_a_budget_of_time_that_is_over_before_the_objective_has_loaded_gives_a_result(sweeps):
    sweeps.start_up = 20
    assert [trial.outcome for trial in sweeps.run(total, space=X, budget="10s")] == ["complete"]


def test_the_time_that_a_trial_took_to_load_does_not_cost_it_its_place(sweeps):
    sweeps.start_up = 10
    assert len(sweeps.run(total, space=X, budget="35s")) == 3
    assert sweeps.study.budget.spent == pytest.approx(30)


# `require`


@pytest.mark.parametrize(
    "settings",
    [
        {"sampler": "random"},
        {"sampler": {"name": "tpe", "n_startup_trials": 3}},
        {"sampler": {"name": "nsga2", "population_size": 3}},
        pytest.param({"sampler": "qmc"}, marks=pytest.mark.slow),
        pytest.param({"sampler": "cmaes"}, marks=pytest.mark.slow),
        pytest.param({"sampler": {"name": "gp", "n_startup_trials": 8}}, marks=pytest.mark.slow),
        {"budget": "10x", "n_trials": None},
    ],
    ids=str,
)
def test_a_draw_that_breaks_require_leaves_no_trial(sweeps, settings):
    if "gp" in str(settings):
        pytest.importorskip("torch")
    space = {"width": {"low": 4, "high": 40}, "heads": {"low": 2, "high": 8}}
    settings = {"n_trials": 10, "n_jobs": 2, "require": "width % heads == 0", **settings}
    trials = sweeps.run(total, space=space, **settings)
    assert [trial.outcome for trial in trials] == ["complete"] * 10
    assert len(sweeps.study.study.trials) == 10
    for trial in trials:
        assert trial.drawn["width"] % trial.drawn["heads"] == 0
        assert trial.values == (sum(trial.drawn.values()),)


def test_a_grid_runs_only_the_points_that_meet_require(sweeps):
    space = {"a": [1, 2, 3], "b": [1, 2, 3]}
    trials = sweeps.run(total, space=space, sampler="grid", require="a < b", n_jobs=2)
    points = sorted((trial.params["a"], trial.params["b"]) for trial in trials)
    assert points == list(itertools.combinations([1, 2, 3], 2))


# `defaults`

XY = X | {"y": [1, 2]}
COMMAND = {"command": "python train.py {--x} {--y}", "metric": "loss", "space": XY}


def test_a_script_uses_its_own_values_for_what_defaults_leaves_out(sweeps):
    def script(trial):
        return trial.arguments["x"] + trial.arguments.get("y", 10)

    sweeps.run(script, **COMMAND, defaults={"x": 0.5}, n_trials=2, confirm={"seeds": 2})
    defaults = sweeps.study.defaults
    assert (defaults.params, defaults.record.omitted) == ({"x": 0.5}, ("y",))
    runs = [run for run in sweeps.runs if run.user_attrs["sweeper_confirms"] == defaults.number]
    assert [each.values for each in (defaults, *runs)] == [(10.5,)] * 3


def test_defaults_that_fail_without_a_parameter_stop_a_sweep_that_would_confirm(sweeps):
    def script(trial):
        return trial.arguments["x"] + trial.arguments["y"]

    settings = COMMAND | {"n_trials": 2, "confirm": {"seeds": 2}}
    assert "add to `defaults`: {y: ...}" in sweeps.doubt(script, **settings, defaults={"x": 0.5})
    sweeps.run(script, **settings, defaults={"x": 0.5, "y": 2})
    assert (sweeps.study.defaults.values, sweeps.study.spent) == ((2.5,), 2)


def test_defaults_that_the_sampler_had_to_fill_in_are_not_called_the_defaults(sweeps):
    trials = sweeps.run(total, space=XY, defaults={"x": 0.5}, n_trials=2)
    assert (trials[0].params["x"], sweeps.study.defaults) == (0.5, None)


@pytest.mark.parametrize(("before", "after"), [(X, XY), (XY, X)], ids=["added", "removed"])
def test_defaults_run_again_when_a_parameter_is_added_or_removed(sweeps, before, after):
    def run(space):
        sweeper = sweeps.sweeper(total, space=space, defaults=dict.fromkeys(space, 1), n_trials=2)
        return len(sweeper.run(allow_changes=True).trials)

    assert (run(before), run(after), run(after)) == (2, 3, 3)
    assert (sweeps.study.defaults.number, sweeps.study.defaults.values) == (2, (len(after),))


def test_unchanged_defaults_from_before_a_parameter_was_added_are_not_compared(sweeps):
    sweeps.run(total, space=X, defaults={"x": 0.5}, n_trials=2)
    assert sweeps.study.defaults.number == 0
    sweeps.sweeper(total, space=XY, defaults={"x": 0.5}, n_trials=4).run(allow_changes=True)
    assert sweeps.study.defaults is None


def test_a_trial_that_left_some_defaults_unused_is_not_called_the_defaults(sweeps, capsys):
    sweeps.run(lambda trial: trial.suggest_float("lr", 0, 1), n_trials=2, defaults={"rate": 0.5})
    assert any("`rate`, but never drew it" in notice for notice in sweeps.notices)
    summary = capsys.readouterr().out
    assert "Trial 0 was only a starting point" in " ".join(summary.split())
    assert "our defaults" not in summary and sweeps.study.defaults is None


def test_defaults_and_a_warm_start_work_without_a_budget(sweeps):
    def objective(trial):
        return trial.train([total(trial) + 1, total(trial)])

    pruner = {"name": "threshold", "upper": 0}
    first = sweeps.run(objective, n_trials=2, pruner=pruner, space=X, defaults={"x": 0.25})
    assert [(t.outcome, t.record.attempts) for t in first] == [("complete", 1), ("pruned", 1)]
    assert sweeps.study.budget is None

    settings = {"name": "next", "n_trials": 1, "space": X, "warm_start": "sweeps/demo"}
    assert [t.params for t in sweeps.sweeper(objective, **settings).run().trials] == [{"x": 0.25}]


# Steering


def test_a_command_is_stored_before_it_takes_effect(sweeps):
    stored = []

    class Witness(p.Policy):
        def hear(self, news, sweep):
            if isinstance(news, m.Steered | m.RuledOut):
                steering = read_manifest(sweeps.study.folder).steering
                stored.append(
                    ([*steering.added.values()], [*steering.settings], steering.cancelled)
                )
            return ()

    def objective(trial):
        if trial.number == 0:
            sweeps.steer("add", "x=0.5")
            sweeps.steer("set", "n_trials=3")
            sweeps.steer("cancel", trial=0)
        return total(trial)

    sweeps.policies = lambda store: [Witness()]
    trials = sweeps.run(objective, space=X, n_trials=1)
    added = [{"x": 0.5}]
    assert stored == [(added, [], ()), (added, ["n_trials"], ()), (added, ["n_trials"], (0,))]
    assert [trial.outcome for trial in trials] == ["cancelled", "complete", "complete"]
    assert trials[1].params == {"x": 0.5}


@pytest.mark.parametrize("assignment", ["n_jobs=8", "n_trials=-1"])
def test_a_refused_command_leaves_the_study_as_it_was(sweeps, assignment):
    manifests = []

    def objective(trial):
        manifests.append(json.loads((sweeps.folder / "study.json").read_text()))
        if trial.number == 0:
            with pytest.raises(ConfigError, match=assignment.partition("=")[0]):
                sweeps.steer("set", "retries=3", assignment)
        return 1.0

    sweeps.most_jobs = 4
    assert len(sweeps.run(objective, n_trials=2)) == 2
    assert manifests[0] == manifests[1] and sweeps.coordinator.settings.retries != 3
