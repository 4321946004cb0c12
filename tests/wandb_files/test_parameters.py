import math
from collections import Counter
from contextlib import suppress

import numpy as np
import optuna
import pytest
from hypothesis import example, given
from hypothesis import strategies as st
from scipy import stats

from sweeper.config.readers import Invalid
from sweeper.config.setting_warnings import warnings_about
from sweeper.config.wandb_parameters import read_any_dimension, read_parameter

DRAWS = 1500


def sweep_file(entry, method="random"):
    return f"program: train.py\nmethod: {method}\nmetric: loss\nparameters:\n  x: {entry}"


@pytest.fixture
def draws(load):
    def draws(entry):
        dimension = load(sweep_file(entry)).space["x"]
        sampler, law = optuna.samplers.RandomSampler(seed=0), dimension.distribution
        drawn = (sampler.sample_independent(None, None, "x", law) for _ in range(DRAWS))
        return [dimension.value_of(each) for each in drawn]

    return draws


LAWS = {
    "uniform, min: -1, max: 3": stats.uniform(-1, 4),
    "log_uniform, min: -6, max: -1": stats.loguniform(math.exp(-6), math.exp(-1)),
    "log_uniform_values, min: 1e-5, max: 1e1": stats.loguniform(1e-5, 10),
    "inv_log_uniform, min: 2, max: 5": stats.loguniform(math.exp(-5), math.exp(-2)),
    "inv_log_uniform_values, min: 0.01, max: 3": stats.loguniform(0.01, 3),
    "normal": stats.norm(),
    "normal, mu: 10, sigma: 3": stats.norm(10, 3),
    "log_normal, mu: 1, sigma: 0.5": stats.lognorm(0.5, scale=math.e),
    "beta": stats.uniform(),
    "beta, a: 2, b: 5": stats.beta(2, 5),
}


@pytest.mark.parametrize("entry", LAWS)
def test_a_continuous_law_has_its_range_and_shape(draws, entry):
    values, law = draws(f"{{distribution: {entry}}}"), LAWS[entry]
    low, high = law.support()
    assert all(type(value) is float and low <= value <= high for value in values)
    assert stats.kstest(values, law.cdf).pvalue > 0.001


@pytest.mark.parametrize(
    ("entry", "q"),
    [
        ("uniform, min: -1, max: 3", 2),
        ("uniform, min: -1, max: 3", None),
        ("log_uniform, min: -6, max: -1", 0.1),
        ("log_uniform_values, min: 1e-5, max: 1e1", 3),
        ("normal, mu: 10, sigma: 3", 4),
        ("log_normal, mu: 1, sigma: 0.5", 2.0),
        ("beta, a: 2, b: 5", 0.1),
    ],
)
def test_a_quantised_law_rounds_to_multiples_of_q(draws, entry, q):
    counts = Counter(draws(f"{{distribution: q_{entry}{f', q: {q}' if q else ''}}}"))
    q, law = q or 1.0, LAWS[entry]
    for value, count in counts.items():
        assert type(value) is type(q)
        assert value == round(round(value / q) * q, 9)
        share = law.cdf(value + q / 2) - law.cdf(value - q / 2)
        assert share > 0
        assert count / DRAWS == pytest.approx(share, abs=0.04)


@pytest.mark.parametrize(
    ("entry", "shares"),
    [
        ("{value: [1, 2]}", {"[1, 2]": 1}),
        ("{value: null}", {"None": 1}),
        ("{values: adam}", {"'adam'": 1}),
        ("{min: 0, max: 1}", {"0": 0.5, "1": 0.5}),
        ("{distribution: int_uniform, min: 1, max: 4.0}", dict.fromkeys("1234", 0.25)),
        ("{values: [a, b, c], probabilities: [0.8, 0, 0.2]}", {"'a'": 0.8, "'c'": 0.2}),
        (
            "{distribution: categorical_w_probabilities, values: [1, 2], probabilities: [.1, .9]}",
            {"1": 0.1, "2": 0.9},
        ),
        ("{values: [1, 1, 1, {a: 2}]}", {"1": 0.75, "{'a': 2}": 0.25}),
        ("{values: [0, false]}", {"0": 0.5, "False": 0.5}),
        ("{values: [no, 'no', n, None]}", dict.fromkeys(["False", "'no'", "'n'", "'None'"], 0.25)),
        ("{values: [1e-5, !!float 1e-4]}", {"1e-05": 0.5, "0.0001": 0.5}),
        ("{distribution: uniform, values: [1, 2]}", {"1": 0.5, "2": 0.5}),
    ],
)
def test_discrete_values_come_as_often_as_they_should(draws, entry, shares):
    counts = Counter(map(repr, draws(entry)))
    assert {value: n / DRAWS for value, n in counts.items()} == pytest.approx(shares, abs=0.04)


@pytest.mark.parametrize("bounds", ["min: 0, max: 1.0", "min: 1e-5, max: 1", "min: 0, max: '1e0'"])
def test_one_float_bound_makes_the_range_continuous(draws, bounds):
    assert np.mean([0.1 < value < 0.9 for value in draws(f"{{{bounds}}}")]) > 0.7


@pytest.mark.parametrize(
    ("entry", "points"),
    [
        ("{values: [3, 1, 3]}", [3, 1]),
        ("{values: [0, false]}", [0, False]),
        ("{min: 1, max: 3}", [1, 2, 3]),
        ("{distribution: q_uniform, min: 1, max: 7, q: 2}", [1, 3, 5]),
        ("{distribution: q_uniform, min: 0.1, max: 0.35, q: 0.1}", [0.1, 0.2, 0.3]),
        ("{distribution: q_uniform, min: 0, max: 2}", [0.0, 1.0]),
    ],
)
def test_a_grid_has_each_point_once(load, entry, points):
    dimension = load(sweep_file(entry, "grid")).space["x"]
    assert repr([dimension.value_of(point) for point in dimension.points()]) == repr(points)


@pytest.mark.parametrize(
    ("entry", "value"),
    [
        ("{distribution: normal, mu: 1, sigma: 2}", 0.3),
        ("{distribution: log_normal}", 0.01),
        ("{distribution: q_beta, a: 2, q: 0.1}", 1.0),
        ("{distribution: q_uniform, min: 5, max: 30, q: 8}", 32),
        ("{values: [a, b], probabilities: [0.3, 0.7]}", "b"),
    ],
)
def test_an_enqueued_value_is_a_real_one(load, mistakes, entry, value):
    settings = load(sweep_file(entry), f"enqueue=[{{x: {value}}}]")
    assert settings.space["x"].value_of(settings.enqueue[0]["x"]) == value
    assert settings.to_plain()["enqueue"] == [{"x": value}]
    assert "must be" in mistakes(sweep_file(entry), "enqueue=[{x: -99}]")[0]


@pytest.mark.parametrize(
    ("entry", "message"),
    [
        ("[1, 2]", "write `values: [...]`"),
        ("{lr: {values: [1]}}", "under a key `parameters`"),
        ("{parameters: {a: {value: 1}}, value: 2}", "below its own `parameters`"),
        ("{parameters: {a: {min: 1}}}", "x.parameters.a.max: is missing"),
        ("{vals: [1]}", "needs `value`, `values`"),
        ("{values: []}", "is empty"),
        ("{min: 2, max: 1}", "swap them"),
        ("{min: 2, max: 2}", "`value: 2`"),
        ("{min: a, max: 2}", "x.min: must be a finite number"),
        ("{distribution: loguniform, min: 1, max: 2}", "did you mean `log_uniform`"),
        ("{distribution: int_uniform, min: 0.5, max: 2}", "whole numbers"),
        ("{distribution: log_uniform_values, min: 0, max: 1}", "above 0"),
        ("{distribution: log_uniform, min: 32, max: 1024}", "use `log_uniform_values`"),
        ("{distribution: normal, sigma: 0}", "x.sigma: must be above 0"),
        ("{values: [1, 2], probabilities: [0.5, 0.6]}", "add up to 1"),
        ("{values: [1, 2], probabilities: [1]}", "2 `values` but 1"),
    ],
)
def test_a_parameter_that_fits_no_form_names_its_line_and_the_fix(mistakes, entry, message):
    (line,) = mistakes(sweep_file(entry))
    assert line.startswith("sweep.yaml:5: parameters.x")
    assert message in line


@pytest.mark.parametrize(
    ("entry", "message"),
    [
        ("{values: 3}", "every trial gets 3"),
        ("{values: '16, 32'}", "`values` is no list"),
        ("{min: 0, max: 1}", "only 0 and 1"),
        ("{distribution: log_uniform, min: 1e-5, max: 0.1}", "lies from 1.00001 to 1.10517"),
        ("{min: 8, max: 64, q: 8}", "use `q_uniform`"),
        ("{distribution: normal, sgima: 2}", "did you mean `sigma`"),
        ("{distribution: uniform, values: [1, 2]}", "one of the `values`"),
        ("{distribution: uniform, min: 1, max: 2, values: [1]}", "`values` is ignored"),
    ],
)
def test_a_parameter_that_may_surprise_is_warned_of(load, entry, message):
    (warning,) = warnings_about(load(sweep_file(entry)))
    assert message in warning


NUMBERS = st.sampled_from([0, 1, -1, 7, 0.5, 1e-300, 1e300, -1e308, 1e308, 10**30, 699.0, None])
NAMES = [entry.partition(",")[0] for entry in LAWS]


@given(
    st.fixed_dictionaries(
        {"distribution": st.sampled_from([*NAMES, *(f"q_{name}" for name in NAMES), None])},
        optional=dict.fromkeys(["min", "max", "q", "mu", "sigma", "a", "b"], NUMBERS),
    ),
    st.booleans(),
)
@example({"distribution": "normal", "sigma": 1e308}, False)
@example({"distribution": "beta", "a": 1e300, "b": 10**30}, False)
@example({"distribution": "q_uniform", "min": 7, "max": 10**30, "q": 1e-300}, False)
def test_any_numbers_give_a_mistake_or_finite_values(entry, grid):
    with suppress(Invalid):
        dimension = read_parameter(entry, lambda remark: None, grid=grid)
        bounds = dimension.distribution
        assert math.isfinite(bounds.high - bounds.low)
        assert all(math.isfinite(dimension.value_of(end)) for end in (bounds.low, bounds.high))
        assert read_any_dimension(dimension.to_plain()) == dimension
