import random

import pytest
from hypothesis import given
from hypothesis import strategies as st

from sweeper.resources.leaks import LeakWatch
from sweeper.study.metrics import REPORTED, Measurement

MB = 10**6


def report(step, host=None, gpu=None, metric=REPORTED):
    return Measurement(1, step, 0.0, {metric: 0.0}, host, gpu)


def warnings(measurements):
    return list(filter(None, map(LeakWatch().see, measurements)))


def over(steps, megabytes):
    return warnings(report(step, int(megabytes(step) * MB)) for step in range(steps))


def test_a_steady_climb_is_told_once_and_early():
    assert over(7, lambda step: 500 + 120 * step) == ["gains 120 MB a step in host memory"]
    assert len(over(500, lambda step: 120 * step)) == 1


def test_the_rate_is_for_a_step_and_not_for_a_report():
    told = warnings(report(step, MB, 2 * MB * step) for step in range(0, 1000, 50))
    assert told == ["gains 2 MB a step in GPU memory"]


def test_logs_on_other_steps_do_not_hide_a_leak():
    epochs = [
        (report(1000 * epoch, 0, metric="loss"), report(epoch, 1500 * MB * epoch))
        for epoch in range(9)
    ]
    assert warnings(one for epoch in epochs for one in epoch) == [
        "gains 1.5 GB a step in host memory"
    ]
    told = warnings(report(None, 50 * MB * count, metric="loss") for count in range(9))
    assert told == ["gains 50 MB between logs in host memory"]


@pytest.mark.parametrize(
    "megabytes",
    [
        lambda step: 900 + step / 10,
        lambda step: 900 + 64 * (step // 100),
        lambda step: 900 + step + random.Random(step).uniform(0, 400),
    ],
    ids=["slow", "in jumps", "noisy"],
)
def test_a_leak_that_no_single_step_shows_is_found(megabytes):
    assert over(3000, megabytes)


@pytest.mark.parametrize(
    "megabytes",
    [
        lambda step: 300 * min(step, 5),
        lambda step: 2000 * (1 - 0.7**step),
        lambda step: 500 + 900 * (step > 40),
        lambda step: 500 + 100 * (step % 5),
        lambda step: 500 + step / 1000,
    ],
    ids=["warm-up", "cache", "one jump", "sawtooth", "trifle"],
)
def test_memory_that_levels_off_is_no_leak(megabytes):
    assert not over(3000, megabytes)


@given(st.lists(st.tuples(st.none() | st.integers(0, 30), st.integers(0, 2**40))))
def test_memory_that_never_rises_is_no_leak_whatever_the_steps(points):
    falling = sorted((memory for _, memory in points), reverse=True)
    assert not warnings(map(report, (step for step, _ in points), falling))
