"""Whole sweeps with `compare`, in memory."""

import itertools
import math
import random
from collections import Counter

import optuna
import pytest

from sweeper import ConfigError
from sweeper.access.reading import read_study
from sweeper.analysis.answer import Answer
from sweeper.analysis.tuning import tunings_of
from sweeper.errors import SweepFailed
from sweeper.search.observations import observe_in
from sweeper.views.status import status_json
from sweeper.views.summary import print_summary
from tests.scheduler.in_memory import Killed
from tests.scheduler.world import in_ci

OPTIMA = {"adam": 1.3, "muon": 1.7, "lion": 1.5}
LEVELS = {"adam": 10.0, "muon": 0.0, "lion": 20.0}
X = {"low": 1.0, "high": 2.0}


def settings(*values, **more):
    space = {"opt": list(values or ("adam", "muon")), "x": X, **more.pop("space", {})}
    return {"space": space, "compare": "opt", "confirm": False, **more}


def loss_of(trial):
    opt, x = trial.params["opt"], trial.params["x"]
    noise = random.Random(f"{trial.seed} {opt} {x}").gauss(0, 0.02)
    return LEVELS[opt] + 10 * (x - OPTIMA[opt]) ** 2 + noise


def at_once(trial):
    yield 1
    return loss_of(trial)


def in_steps(trial, steps=4):
    loss = loss_of(trial)
    return trial.train([loss + 1 / step - 1 / steps for step in range(1, steps + 1)])


def count(trials):
    return Counter(trial.params["opt"] for trial in trials)


def compared(sweeps):
    return {each["value"]: each for each in status_json(sweeps.study)["compared"]["values"]}


def test_each_value_is_tuned_alike_and_then_judged_against_the_first(sweeps, capsys):
    trials = sweeps.run(at_once, **settings("adam", "muon", "lion", n_trials=45, confirm=True))
    assert count(trials) == {"adam": 15, "muon": 15, "lion": 15}
    assert count(sweeps.runs) == {"adam": 5, "muon": 5, "lion": 5}
    assert len({run.record.seed for run in sweeps.runs}) == 5
    values, status = compared(sweeps), status_json(sweeps.study)
    assert [each["verdict"] for each in values.values()] == [None, "better", "worse"]
    assert all(abs(values[opt]["params"]["x"] - OPTIMA[opt]) < 0.1 for opt in OPTIMA)
    low, high = values["muon"]["gain"]["interval"]
    assert low < 10 < high
    assert status["best"]["number"] == status["confirmed"]["winner"] == values["muon"]["number"]
    assert status["confirmed"]["gain"] == values["muon"]["gain"]
    sentence = capsys.readouterr().out.splitlines()[-1]
    assert sentence.startswith("With each value tuned for 15 trials and run on 5 fresh seeds, muon")
    assert "lion is worse than adam by" in sentence and "for 2 comparisons" in sentence


def test_confirming_is_the_default_and_stays_off_in_a_resume(sweeps):
    asked = settings(n_trials=4)
    sweeps.run(at_once, **asked)
    assert sweeps.study.settings["confirm"] is False
    assert all(each["mean"] is None and not each["verdict"] for each in compared(sweeps).values())
    del asked["confirm"]
    sweeps.run(at_once, **asked)
    assert len(sweeps.runs) == 10


@pytest.mark.parametrize("n_jobs", [in_ci(1), 3])
def test_a_budget_counts_in_each_values_own_trainings(sweeps, n_jobs):
    lengths = {"adam": 4, "muon": 12}

    def objective(trial):
        return in_steps(trial, lengths[trial.params["opt"]])

    trials = sweeps.run(objective, **settings(budget="12x", n_jobs=n_jobs))
    for opt, each in compared(sweeps).items():
        own = [trial for trial in trials if trial.params["opt"] == opt]
        trained = sum(trial.last_step for trial in own) / lengths[opt]
        assert 5 <= trained <= 6 and each["spent"] == pytest.approx(trained, abs=1e-3)
        assert len(own) > 6 and any(trial.values for trial in own)
    assert sweeps.study.budget.spent == pytest.approx(11, abs=1)
    assert len(sweeps.run(objective, **settings(budget="12x", n_jobs=n_jobs))) == len(trials)


@pytest.mark.parametrize("n_jobs", [in_ci(1), 2, in_ci(4)])
def test_a_budget_in_time_gives_equal_time(sweeps, n_jobs):
    clock = []

    def objective(trial):
        clock.append(trial.clock)
        return in_steps(trial, {"adam": 3, "muon": 6, "lion": 6}[trial.params["opt"]])

    asked = settings("adam", "muon", "lion", budget=f"{120 // n_jobs}s", n_jobs=n_jobs)
    trials = sweeps.run(objective, **asked)
    spent = [each["spent"] for each in compared(sweeps).values()]
    assert spent == pytest.approx([37] * 3, abs=7)
    assert max(clock) - min(clock) < 120 / n_jobs
    assert len(sweeps.run(objective, **asked)) == len(trials)


def test_a_run_of_the_confirmation_that_hangs_is_stopped(sweeps):
    def objective(trial):
        if trial.seed and trial.number == 2:
            trial.report(1.0, 1)
            yield from itertools.repeat(1, 1000)
            return 1.0
        return (yield from in_steps(trial))

    sweeps.run(objective, **settings(budget="80s", n_trials=4, confirm={"seeds": 3}))
    assert Counter(str(run.outcome) for run in sweeps.runs) == {"complete": 5, "timeout": 1}
    assert sweeps.study.budget.spent <= 80


class OwnPruner(optuna.pruners.MedianPruner):
    pass


@pytest.mark.parametrize("pruner", ["median", OwnPruner()])
def test_a_trial_is_pruned_only_against_its_own_value(sweeps, pruner):
    """By its level alone, every later trial of adam would lose to those of muon."""

    def objective(trial):
        return trial.train([LEVELS[trial.params["opt"]] + trial.number * -0.01] * 2)

    trials = sweeps.run(objective, **settings(n_trials=20, pruner=pruner))
    assert all(trial.values for trial in trials)


def test_a_sampler_sees_only_the_trials_of_the_value_that_it_draws_for(sweeps):
    seen = {}

    class Watching(optuna.samplers.RandomSampler):
        def sample_independent(self, study, trial, name, distribution):
            seen[trial.number] = [t.number for t in study.get_trials() if t.values]
            return super().sample_independent(study, trial, name, distribution)

    sweeps.run(at_once, **settings(n_trials=6, sampler=Watching()))
    assert (seen[4], seen[5]) == ([0, 2], [1, 3])


def test_a_quasi_random_sequence_is_whole_for_each_value(sweeps):
    trials = sweeps.run(at_once, **settings(n_trials=10, sampler="qmc"))
    assert [t.params["x"] for t in trials[2::2]] == [t.params["x"] for t in trials[3::2]]


def test_a_grid_with_a_conditional_parameter_runs_each_point_once(sweeps):
    space = {"x": [1.3, 1.7], "beta": {"choices": [1, 2], "when": {"opt": "muon"}}}
    trials = sweeps.run(at_once, **settings(space=space, sampler="grid", confirm=True))
    assert count(trials) == {"adam": 2, "muon": 4}
    values = compared(sweeps)
    assert values["muon"]["verdict"] == "better" and "beta" not in values["adam"]["params"]


def test_given_trials_count_against_their_values_share(sweeps):
    given = {
        "defaults": {"opt": "adam", "x": 1.1},
        "enqueue": [{"x": 1.9}, {"opt": "muon", "x": 2}],
    }
    trials = sweeps.run(at_once, **settings(n_trials=8, **given))
    assert count(trials) == {"adam": 4, "muon": 4}
    tried = {(trial.params["opt"], trial.params["x"]) for trial in trials}
    assert tried >= {("adam", 1.1), ("adam", 1.9), ("muon", 1.9), ("muon", 2)}


def test_a_warm_start_serves_every_value(sweeps):
    earlier = {"space": {"opt": ["adam"], "x": [1.25]}, "n_trials": 1, "name": "earlier"}
    sweeps.sweeper(at_once, **earlier).run()
    trials = sweeps.run(at_once, **settings(n_trials=4, warm_start="sweeps/earlier"))
    assert [t.params for t in trials[:2]] == [{"opt": o, "x": 1.25} for o in ("adam", "muon")]


def test_a_trial_whose_value_is_drawn_joins_that_value(sweeps):
    def objective(trial):
        if trial.number == 0:
            sweeps.steer("add", "x=1.5")
        return in_steps(trial)

    trials = sweeps.run(objective, **settings(budget="8x"))
    assert any(trial.record.added and trial.values for trial in trials)
    spent = sum(each["spent"] for each in compared(sweeps).values())
    assert spent == sum(trial.last_step for trial in trials) / 4


@pytest.mark.parametrize(
    ("first", "then"),
    [
        in_ci({"n_trials": 8}, {"n_trials": 12}),
        ({"n_trials": 8}, {"n_trials": 8}),
        in_ci({"budget": "8x"}, {"budget": "12x"}),
        in_ci({"budget": "8x"}, {"budget": "8x"}),
        in_ci({"budget": "80s"}, {"budget": "80s"}),
    ],
)
def test_an_added_value_gets_its_share_and_the_others_do_not_run_again(sweeps, first, then):
    before = count(sweeps.run(in_steps, **settings(**first, confirm={"seeds": 2})))
    for _ in range(2):
        asked = settings("adam", "muon", "lion", **then, confirm={"seeds": 2})
        after = count(sweeps.run(in_steps, **asked))
        assert after - before == {"lion": after["lion"]}
        assert count(sweeps.runs) == {"adam": 2, "muon": 2, "lion": 2}
        values = compared(sweeps)
        assert values["lion"]["spent"] == pytest.approx(values["adam"]["spent"], rel=0.3)


def test_a_value_can_be_added_while_the_sweep_runs(sweeps):
    def objective(trial):
        if trial.number == 2:
            sweeps.steer("set", "space.opt=[adam,muon,lion]")
        return at_once(trial)

    assert count(sweeps.run(objective, **settings(n_trials=9))) == dict.fromkeys(OPTIMA, 3)


@pytest.mark.parametrize("limit", [in_ci({"n_trials": 8}), {"budget": "8x"}])
def test_kills_change_no_share(sweeps, limit):
    attempts = iter(range(1000))

    def objective(trial):
        if next(attempts) % 4 == 3:
            raise Killed
        return in_steps(trial)

    for _ in range(30):
        try:
            sweeps.run(objective, **settings(**limit, confirm={"seeds": 3}))
            break
        except Killed:
            status_json(sweeps.study)
    values = compared(sweeps)
    assert all(3 <= each["spent"] <= 4.5 for each in values.values())
    assert values["muon"]["gain"]["mean"] > 5 and sweeps.study.state == "finished"


@pytest.mark.parametrize("limit", [{"n_trials": 24}, in_ci({"budget": "15x"})])
def test_a_value_whose_trials_all_fail_is_reported_and_the_others_compared(sweeps, limit, capsys):
    def objective(trial):
        if trial.params["opt"] == "adam":
            raise ValueError("no such optimizer")
        return in_steps(trial)

    sweeps.run(objective, **settings("adam", "muon", "lion", **limit, confirm=True))
    values = compared(sweeps)
    assert values["adam"]["failed"] and values["adam"]["number"] is None
    assert values["lion"]["gain"]["mean"] == pytest.approx(-20, abs=2)
    assert sweeps.study.state == "finished"
    assert "No trial of adam gave a result. In trial 0: ValueError" in capsys.readouterr().out


def test_the_sweep_gives_up_when_every_value_fails(sweeps):
    with pytest.raises(SweepFailed, match="gave up"):
        sweeps.run(lambda trial: trial.params["x"] / 0, **settings(n_trials=40))
    assert len(sweeps.study.trials) == 10


@pytest.mark.parametrize("values", [("muon", "adam"), in_ci(("adam", "muon"))])
def test_a_value_whose_optimum_is_out_of_range_is_never_called_worse(sweeps, values, capsys):
    asked = settings(*values, n_trials=30, confirm=True, space={"x": {"low": 1.5, "high": 2.0}})
    sweeps.run(at_once, **asked)
    found = compared(sweeps)
    assert found["adam"]["undertuned"] and not found["muon"]["undertuned"]
    assert found[values[1]]["verdict"] == "unclear"
    assert status_json(sweeps.study)["confirmed"]["verdict"] == "unclear"
    assert Answer(sweeps.study).best.trial.params["opt"] == "muon"
    assert "Set `x: {low: 1.2, high: 2.0, type: float}` in `space`" in capsys.readouterr().out

    asked["space"]["x"]["low"] = 1.2
    sweeps.run(at_once, **asked | {"n_trials": 60})
    assert compared(sweeps)[values[1]]["verdict"] == ("worse", "better")[values[0] == "adam"]


def test_a_value_that_was_still_improving_is_never_called_worse(sweeps, capsys):
    def objective(trial):
        return loss_of(trial) + 100 * (trial.params["x"] != 1.3) * (trial.params["opt"] == "adam")

    late = [{"opt": "adam", "x": x} for x in (1.2, 1.4, 1.5, 1.3)]
    sweeps.run(objective, **settings("muon", "adam", n_trials=8, confirm=True, enqueue=late))
    assert (compared(sweeps)["adam"]["verdict"], compared(sweeps)["adam"]["undertuned"]) == (
        "unclear",
        True,
    )
    print_summary(read_study(sweeps.folder))
    assert "it was still improving. Set `n_trials: 16`" in capsys.readouterr().out


def test_a_maximized_gain_is_positive_where_the_value_is_better(sweeps):
    asked = settings(n_trials=24, confirm=True, direction="maximize")
    sweeps.run(lambda trial: -loss_of(trial), **asked)
    muon = compared(sweeps)["muon"]
    assert muon["verdict"] == "better" and muon["gain"]["mean"] == pytest.approx(10, abs=0.2)


@pytest.mark.parametrize(
    ("changes", "told"),
    [
        ({"compare": "x"}, "compare: `x` is a range"),
        ({"compare": "opts"}, "compare: `opts` is not in `space`; did you mean `opt`?"),
        ({"space": {"opt": ["adam"]}}, "compare: `opt` has only one choice"),
        ({"space": {}}, "compare: needs the choices of `opt`"),
        ({"n_trials": 3}, "n_trials: 3 is too small to tune 2 values of `opt`; give at least 4"),
        ({"budget": "1x"}, "budget: 1x is too small to tune 2 values of `opt`; give at least 4x"),
        ({"defaults": {"x": 1.5}}, "defaults: must say which `opt` they are for"),
        ({"target": 0.1}, "target: would cut one value of `compare` short"),
        ({"direction": ["min", "max"]}, "compare: cannot work with several objectives"),
    ],
)
def test_bad_input_is_refused_before_anything_runs(sweeps, changes, told):
    with pytest.raises(ConfigError) as caught:
        sweeps.run(at_once, **settings() | changes)
    assert told in str(caught.value) and not sweeps.folder.exists()


def test_equal_values_do_not_differ_because_one_search_was_luckier(sweeps):
    tried = {"adam": (1.2, 1.4, 1.1, 1.5, 1.6, 1.7), "muon": (1.7, 1.6, 1.8, 1.5, 1.9, 1.4)}
    listed = [{"opt": opt, "x": x} for opt, xs in tried.items() for x in xs]
    asked = settings(n_trials=12, confirm=True, enqueue=listed)
    sweeps.run(lambda trial: loss_of(trial) - LEVELS[trial.params["opt"]], **asked)
    adam, muon = compared(sweeps).values()
    assert muon["interval"][1] < adam["interval"][0]
    assert muon["verdict"] == "unclear" and not adam["undertuned"]
    assert muon["gain"]["interval"][0] < 0


def test_the_finalist_is_the_best_setting_and_not_the_luckiest_run(sweeps):
    xs = [round(1.1 + step / 50, 2) for step in range(21)]
    luck = {x: 0.05 * (-1) ** place for place, x in enumerate(xs)} | {1.38: -0.14}

    def objective(trial):
        x = trial.params["x"]
        return 10 * (x - 1.3) ** 2 + luck[x]

    sweeps.run(objective, **settings(n_trials=42, enqueue=[{"x": x} for x in xs]))
    assert min(xs, key=lambda x: 10 * (x - 1.3) ** 2 + luck[x]) == 1.38
    assert all(abs(each["params"]["x"] - 1.3) < 0.03 for each in compared(sweeps).values())


@pytest.mark.parametrize("steep_side", [1, in_ci(-1)])
def test_without_noise_the_finalist_of_a_lopsided_loss_is_its_best_run(sweeps, steep_side):
    def objective(trial):
        miss = steep_side * (trial.params["x"] - 1.5)
        return math.log1p((30 if miss > 0 else 3) * miss**2)

    listed = [{"x": round(1.1 + step / 10, 1)} for step in range(9)]
    sweeps.run(objective, **settings(n_trials=18, enqueue=listed))
    assert [each["params"]["x"] for each in compared(sweeps).values()] == [1.5, 1.5]


def test_trials_from_before_a_range_was_widened_keep_their_place_in_the_fit(sweeps):
    def objective(trial):
        return 10 * (trial.params["x"] - 1.3) ** 2

    listed = [{"x": x} for x in (1.5, 1.6, 1.7, 1.8, 1.9, 2.0)]
    narrow = {"x": {"low": 1.5, "high": 2.0}}
    sweeps.run(objective, **settings(n_trials=12, enqueue=listed, space=narrow))
    listed += [{"x": x} for x in (1.0, 1.1, 1.2, 1.3, 1.4)]
    sweeps.run(objective, **settings(n_trials=22, enqueue=listed))
    widened = tunings_of(sweeps.study)[0]
    places = [each.point.positions["x"] for each in observe_in(sweeps.study, widened.trials)]
    assert places == pytest.approx([trial.params["x"] - 1 for trial in widened.trials])
    sweeps.sweeper(objective, **settings(n_trials=22, enqueue=listed)).run(fresh=True)
    never_narrow = tunings_of(sweeps.study)[0]
    assert widened.headroom(0.02) == pytest.approx(never_narrow.headroom(0.02))


@pytest.mark.parametrize(
    ("searched", "wider"),
    [
        ({"low": 16, "high": 64, "step": 8}, "x: {low: 8, high: 64, type: int, step: 8}"),
        ({"low": 8, "high": 64, "step": 8}, None),
        (
            {"low": 0.3, "high": 0.9, "step": 0.2},
            "x: {low: 0.1, high: 0.9, type: float, step: 0.2}",
        ),
        ({"low": 0.1, "high": 0.9, "step": 0.2}, None),
    ],
)
def test_a_wider_range_stays_on_its_steps_and_keeps_its_sign(sweeps, searched, wider):
    listed = [{"x": searched[end]} for end in ("low", "high")]
    asked = settings(n_trials=4, enqueue=listed, space={"x": searched})
    sweeps.run(lambda trial: trial.params["x"], **asked)
    edges = tunings_of(sweeps.study)[0].edges(noise=0.0)
    assert [edge.wider for edge in edges] == ([wider] if wider else [])


def test_settings_from_before_a_range_was_narrowed_do_not_exhaust_it(sweeps):
    def objective(trial):
        return trial.params["x"]

    listed = [{"x": x} for x in (2, 3, 4)]
    wide, narrow = ({"x": {"low": low, "high": 9}} for low in (2, 7))
    sweeps.run(objective, **settings(n_trials=6, enqueue=listed, space=wide))
    sweeps.run(objective, **settings(n_trials=8, space=narrow))
    assert not tunings_of(sweeps.study)[0].is_exhaustive
