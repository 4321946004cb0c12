"""The loop judges a short form of each curve. Optuna's pruners must answer as on the whole."""

import math

import optuna
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from optuna import pruners

from sweeper.config.algorithms import WandbHyperband
from sweeper.storage import internals
from sweeper.storage.pruning_mirror import PruningMirror

pytestmark = pytest.mark.filterwarnings("ignore")

PRUNERS = [
    lambda: pruners.MedianPruner(n_startup_trials=1, interval_steps=3),
    lambda: pruners.PercentilePruner(25, n_startup_trials=0, n_warmup_steps=2),
    lambda: pruners.SuccessiveHalvingPruner(reduction_factor=2),
    lambda: pruners.HyperbandPruner(),
    lambda: pruners.ThresholdPruner(upper=8, interval_steps=2),
    lambda: pruners.PatientPruner(pruners.MedianPruner(n_startup_trials=0), patience=3),
    lambda: pruners.PatientPruner(None, patience=1),
    lambda: WandbHyperband(min_iter=2, eta=2),
]
VALUES = st.sampled_from([*map(float, range(10)), math.nan])
CURVES = st.lists(st.tuples(st.sampled_from([1, 1, 1, 2, -2]), VALUES), min_size=15, max_size=40)


@settings(max_examples=40)
@given(
    st.sampled_from(PRUNERS),
    st.sampled_from(["minimize", "maximize"]),
    st.lists(CURVES, min_size=3, max_size=4),
)
def test_built_in_pruners_answer_as_they_do_in_optuna(make_pruner, direction, curves):
    plain, ours = (
        optuna.create_study(study_name="same", direction=direction, pruner=make_pruner())
        for _ in range(2)
    )
    mirror = PruningMirror(ours)
    assert mirror.can_judge
    for number, curve in enumerate(curves):
        expected, trial, step = plain.ask(), internals.take_up(ours, ours.ask()._trial_id), 0
        mirror.follow(ours.trials[number])
        for stride, value in curve:
            expected.report(value, step := max(0, step + stride))
            mirror.add_report(number, step, value)
            assert mirror.should_prune(number) == expected.should_prune()
        internals.add_reports_and_attrs(trial, mirror.take_unsaved()[number])
        told, stored = plain.tell(expected, 1.0), ours.tell(trial, 1.0)
        mirror.update([stored])
        assert repr(stored.intermediate_values) == repr(told.intermediate_values)
        assert stored.system_attrs == told.system_attrs
