"""The budgeted search's sampler, in a plain Optuna study."""

import math
import random
import statistics

import optuna
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from optuna.distributions import CategoricalDistribution, FloatDistribution, IntDistribution
from optuna.trial import TrialState

from sweeper.search.observations import best_first, observe
from sweeper.search.points import position_of, value_at
from sweeper.search.ratings import rate
from sweeper.search.sampler import CurveSampler


def paused_study(loss, count, seed=0, direction="minimize"):
    """A study whose trials have each reported once, and none has ended."""
    study = optuna.create_study(sampler=CurveSampler(seed), direction=direction)
    for _ in range(count):
        trial = study.ask()
        trial.report(loss(trial) * (1 if direction == "minimize" else -1), 1)
    return study


def bowl(trial):
    speed = trial.suggest_float("rate", 1e-6, 1, log=True)
    return (math.log10(speed) + 5) ** 2 + (trial.suggest_int("width", 0, 60, step=2) / 10 - 5) ** 2


def reports(study):
    return [abs(trial.intermediate_values[1]) for trial in study.trials]


@pytest.mark.parametrize("direction", ["minimize", "maximize"])
def test_it_learns_from_trials_that_have_not_ended(direction):
    values = reports(paused_study(bowl, 40, direction=direction))
    assert statistics.median(values[25:]) < statistics.median(values[:10]) / 5


def test_it_finds_the_branch_and_the_value_in_a_conditional_space():
    def loss(trial):
        name = trial.suggest_categorical("optimizer", ["adam", "lion", "sgd", None])
        if name == "sgd":
            return abs(trial.suggest_float("momentum", 0, 1) - 0.9)
        layers = trial.suggest_int("layers", 1, 3)
        return 1 + sum(trial.suggest_float(f"drop{n}", 0, 1 / layers) for n in range(layers))

    study = paused_study(loss, 50)
    assert sum(trial.params["optimizer"] == "sgd" for trial in study.trials[30:]) >= 12
    assert min(reports(study)) < 0.02


def test_it_keeps_away_from_parameters_that_diverge():
    def loss(trial):
        speed = trial.suggest_float("rate", 0, 1)
        return math.nan if speed > 0.4 else 1 - speed

    values = reports(paused_study(loss, 50))
    assert sum(map(math.isnan, values[20:])) < 12  # Random draws would give 20.
    assert min(filter(math.isfinite, values)) < 0.65


@pytest.mark.parametrize(("loss", "is_near"), [(-1, True), (9, False)])
def test_random_draws_keep_near_defaults_only_if_those_are_good(loss, is_near):
    distances = []
    for seed in range(5):
        study = optuna.create_study(sampler=CurveSampler(seed))
        defaults = optuna.trial.create_trial(
            params={"x": 0.95},
            distributions={"x": FloatDistribution(0, 1)},
            system_attrs={"sweeper": {"is_defaults": True}},
            intermediate_values={1: loss, 2: -2},  # Only the first step compares with the others.
            value=-2,
        )
        study.add_trial(defaults)
        for _ in range(9):
            trial = study.ask()
            distances.append(abs(trial.suggest_float("x", 0, 1) - 0.95))
            trial.report(0, 1)
    assert (statistics.median(distances) < 0.25) == is_near


def test_a_seed_gives_the_same_draws_also_to_a_new_sampler():
    whole, resumed = paused_study(bowl, 16, seed=3), paused_study(bowl, 15, seed=3)
    resumed.sampler = CurveSampler(3)
    bowl(resumed.ask())
    assert [t.params for t in whole.trials] == [t.params for t in resumed.trials]
    assert paused_study(bowl, 2, seed=4).trials[1].params != whole.trials[1].params


def test_a_first_trial_that_sets_the_unit_is_the_middle_of_the_space():
    assert paused_study(bowl, 1).trials[0].params == {"rate": pytest.approx(1e-3), "width": 30}


@pytest.mark.parametrize(("high", "log"), [(5, False), (40, True)])
def test_no_point_of_a_small_space_is_drawn_twice(high, log):
    def loss(trial):
        return trial.suggest_int("a", 1, high, log=log) + trial.suggest_categorical("b", [1, 2, 3])

    study = paused_study(loss, 3 * high)
    assert len({tuple(trial.params.values()) for trial in study.trials}) == 3 * high


def made(number, state, *values, value=None, x=0.5):
    trial = optuna.trial.create_trial(
        state=state,
        value=value,
        params={"x": x},
        distributions={"x": FloatDistribution(0, 1)},
        intermediate_values=dict(enumerate(values, 1)),
    )
    trial.number = number
    return trial


def test_failures_are_not_ranked_and_results_order_the_complete_trials():
    trials = [
        made(0, TrialState.RUNNING),
        made(1, TrialState.PRUNED, 0.1, math.nan),
        made(2, TrialState.RUNNING, 0.9, 0.8),
        made(3, TrialState.COMPLETE, 0.5, 0.4, 0.3, 0.2, value=30),
        made(4, TrialState.COMPLETE, 0.5, 0.4, 0.3, 0.3, value=20),
        made(5, TrialState.FAIL, 0.1),
    ]
    assert [each.number for each in best_first(observe(trials, minimize=True))] == [4, 3, 2]


def test_a_lucky_last_value_is_not_rated_highest():
    steady, lucky = [2, 1, 2, 1, 2, 1, 2, 1], [5, 4, 5, 6, 4, 6, 5, 0]
    trials = [
        made(n, TrialState.COMPLETE, *v, value=v[-1], x=n) for n, v in enumerate([steady, lucky])
    ]
    ratings = rate(observe(trials, minimize=True))
    assert ratings[0] < ratings[1]


@pytest.mark.parametrize("noise", [0, 0.3])
def test_noisy_results_are_rated_with_their_neighbours_and_exact_ones_as_they_are(noise):
    by_value, by_rating = [], []
    for seed in range(10):
        chance = random.Random(seed)
        places = [chance.random() for _ in range(60)]
        values = [abs(x - 0.3) + chance.gauss(0, noise) for x in places]
        trials = [made(n, TrialState.COMPLETE, value=values[n], x=x) for n, x in enumerate(places)]
        ratings = rate(observe(trials, minimize=True))
        by_value.append(abs(places[values.index(min(values))] - 0.3))
        by_rating.append(abs(places[min(ratings, key=ratings.get)] - 0.3))
    assert sum(by_rating) < 0.7 * sum(by_value) if noise else by_rating == by_value


@settings(max_examples=200, derandomize=True, deadline=None, database=None)
@given(
    st.sampled_from(
        [
            FloatDistribution(-3, 0.1),
            FloatDistribution(1e-8, 0.3, log=True),
            FloatDistribution(0.1, 0.7, step=0.1),
            IntDistribution(1, 1000, log=True),
            IntDistribution(-4, 8, step=3),
            CategoricalDistribution(["a", None, 3]),
        ]
    ),
    st.floats(0, 1),
)
def test_every_position_gives_an_allowed_value_that_maps_back(distribution, position):
    value = value_at(distribution, position)
    assert distribution._contains(distribution.to_internal_repr(value))
    assert isinstance(value, int) or not isinstance(distribution, IntDistribution)
    assert value_at(distribution, position_of(distribution, value)) == pytest.approx(value)


def test_a_best_point_in_a_corner_of_the_ranges_is_drawn_only_once():
    def loss(trial):
        return trial.suggest_float("drop", 0, 1) - trial.suggest_int("width", 1, 500) / 500

    points = [tuple(trial.params.values()) for trial in paused_study(loss, 40).trials]
    assert (0, 500) in points and len(set(points)) == 40
