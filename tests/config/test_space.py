import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from optuna.distributions import CategoricalDistribution, FloatDistribution, IntDistribution

from sweeper.config.loading import settings_from
from sweeper.config.space_readers import read_dimension
from sweeper.errors import ConfigError

pytestmark = pytest.mark.filterwarnings("error")


@pytest.mark.parametrize(
    ("written", "distribution"),
    [
        ({"low": 1, "high": "4"}, IntDistribution(1, 4)),
        ({"low": 1, "high": 4.0}, FloatDistribution(1, 4)),
        ({"low": 0, "high": 1, "type": "float"}, FloatDistribution(0, 1)),
        ({"low": 0, "high": 1, "step": 0.3}, FloatDistribution(0, 0.9, step=0.3)),
        ({"low": 1e1, "high": 1e3, "type": "int", "log": True}, IntDistribution(10, 1000, True)),
        (range(2, 9, 3), IntDistribution(2, 8, step=3)),
        (range(2), IntDistribution(0, 1)),
        (("a", None), CategoricalDistribution(["a", None])),
        (np.array([1, 2]), CategoricalDistribution([1, 2])),
        (IntDistribution(1, 8, log=True), IntDistribution(1, 8, log=True)),
        (FloatDistribution(0, 1), FloatDistribution(0, 1)),
    ],
)
def test_a_dimension_becomes_its_distribution(written, distribution):
    dimension = read_dimension(written)
    assert dimension.distribution == distribution
    assert read_dimension(dimension.to_plain()) == dimension


def test_choices_may_be_lists_and_mappings():
    assert read_dimension([(1, 2), {"a": 1}]).distribution.choices == ([1, 2], {"a": 1})


@pytest.mark.parametrize(
    ("written", "message"),
    [
        ([], "no choices"),
        ([1, True], "equals an earlier choice"),
        ([print], "cannot be stored"),
        (3, "a list such as"),
        ({"low": 1}, "`high` is missing"),
        ({"min": 1, "high": 2}, "use `low`"),
        ({"low": 2, "high": 1}, "swap them"),
        ({"low": 0, "high": 1}, "add `type: float`"),
        ({"low": 1, "high": 2, "step": 0}, "above 0"),
        ({"low": 1, "high": 8, "step": 2, "log": True}, "remove one"),
        ({"low": 0.5, "high": 2, "type": "int"}, "whole numbers"),
        ({"low": 0, "high": 1, "step": 1e-300}, "more steps"),
    ],
)
def test_a_bad_dimension_is_one_mistake(written, message):
    with pytest.raises(ConfigError, match=f"^space.x.*{message}.*$"):
        settings_from({"space": {"x": written}}, in_python=True)


@settings(derandomize=True, deadline=None, max_examples=50)
@given(st.integers(-500, 500), st.integers(0, 500), st.integers(10, 200))
def test_grid_points_are_round_and_end_where_optuna_does(low, width, step):
    dimension = read_dimension({"low": low / 100, "high": (low + width) / 100, "step": step / 100})
    points = list(dimension.points())
    assert points == [each / 100 for each in range(low, low + width + 1, step)]
    assert points[-1] == dimension.distribution.high
    assert [dimension.read(point) for point in points] == points


def test_a_huge_grid_is_not_written_out():
    assert len(read_dimension({"low": 0, "high": 1, "step": 1e-12}).points()) == 10**12 + 1


def test_enqueued_values_take_the_type_of_their_dimension():
    space = {"a": {"low": 1, "high": 4}, "b": {"low": 0.0, "high": 1}, "c": [16, 32]}
    values = {"space": space, "enqueue": [{"a": 2.0, "b": 1, "c": "32", "suggested": "x"}]}
    (params,) = settings_from(values, in_python=True).enqueue
    assert repr(params) == "{'a': 2, 'b': 1.0, 'c': 32, 'suggested': 'x'}"
