"""Predicting what will not fit from the peaks of what did."""

import random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from sweeper.resources.memory_model import MemoryModel
from sweeper.resources.oom_history import MemoryLimits, OomHistory
from sweeper.study.record import Outcome
from tests.resources.test_oom_history import CHECKPOINTING, batches, record, trial, values

MB = 10**6
HOST, GPU = MemoryLimits(gpu=None, host=1000 * MB), MemoryLimits(gpu=1000 * MB, host=None)
POINTS = [(2, 10), (4, 10), (8, 5), (2, 30), (16, 3), (4, 20), (1, 50), (8, 8), (1, 7), (16, 1)]


def history(law=lambda batch, length: 100 + 5 * batch * length, rung=lambda _: (), others=({},)):
    known = OomHistory(["batch", "length"])
    for number, (batch, length) in enumerate(POINTS):
        other = others[number % len(others)]
        ended = trial(batch=batch, length=length, **other)
        ended.number, peak = number, int(law(batch, length, **other) * MB)
        peaks = {"peak_host_memory": peak, "peak_gpu_memory": peak}
        known.learn(ended, record(outcome=Outcome.COMPLETE, rung=rung(batch), **peaks))
    return known


@settings(max_examples=40)
@given(st.sampled_from([0, 1, 2]), st.floats(0.1, 5), st.integers(2, 30), st.integers(0, 99))
def test_what_fits_well_is_never_ruled_out_and_a_clear_law_is_found(power, fixed, count, seed):
    draw = random.Random(seed)

    def law(batch, length):
        return fixed + batch / 32 * (length / 512) ** power

    *sizes, new = [(draw.randint(2, 64), draw.randint(128, 1024)) for _ in range(count + 1)]
    model = MemoryModel(sizes, [law(*each) * draw.gauss(1, 0.005) for each in sizes])
    assert model.chance_over(new, 1.5 * law(*new)) < 0.9
    if count >= 15:
        assert model.predict(new) == pytest.approx(law(*new), rel=0.05)
        assert model.chance_over(new, 0.9 * law(*new)) > 0.9


def test_what_is_far_too_large_is_skipped_before_anything_has_failed():
    reason = history().rules_out(trial(batch=16, length=25), HOST)
    assert reason.startswith("predicted to need 1.9") and "host memory" in reason
    assert history().rules_out(trial(batch=16, length=25), MemoryLimits(None, None)) is None


def test_the_limit_is_still_probed_and_on_a_gpu_somewhat_beyond():
    at_the_limit, just_over = trial(batch=18, length=10), trial(batch=19, length=10)
    assert not history().rules_out(at_the_limit, HOST)
    assert history().rules_out(just_over, HOST) and not history().rules_out(just_over, GPU)


def test_peaks_that_follow_no_law_rule_out_nothing_near_them():
    noise = random.Random(0)
    known = history(lambda batch, length: noise.uniform(100, 900))
    assert not known.rules_out(trial(batch=16, length=10), HOST)


def test_what_the_user_asked_for_is_tried_whatever_is_predicted():
    assert not history().rules_out(trial({"purpose": "defaults"}, batch=16, length=25), HOST)


def test_another_parameter_is_ignored_only_once_it_plainly_does_not_matter():
    def law(batch, length, model):
        return 100 + (5 if model == "large" else 1) * batch * length

    known = history(law, others=[{"model": "large"}, {"model": "small"}])
    models = ("large", "small", "unseen")
    skipped = [bool(known.rules_out(trial(batch=16, length=25, model=m), HOST)) for m in models]
    assert skipped == [True, False, False]
    warmups = [{"warmup": 10 * n} for n in range(10)]
    known = history(lambda batch, length, warmup: law(batch, length, "large"), others=warmups)
    assert known.rules_out(trial(batch=16, length=25, warmup=33), HOST)


def test_a_trial_starts_on_the_first_rung_that_may_fit():
    large = trial(batch=32, length=20)
    known = history(rung=lambda batch: (batches(batch),))
    assert not known.rules_out(large, HOST)
    assert values(known.choose_rung(large, (), batches(32), HOST)) == (8,)
    known = history(rung=lambda batch: (CHECKPOINTING, batches(batch)))
    rung = known.choose_rung(large, (), CHECKPOINTING, HOST)
    # Nothing is known yet of what checkpointing saves.
    assert known.choose_rung(large, rung, batches(32), HOST) == (
        CHECKPOINTING.but(position=1),
        batches(32),
    )
