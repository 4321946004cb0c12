from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st

from sweeper.errors import ConfigError
from sweeper.resources.gpus import Gpu, JobPlan, placements, plan_jobs

shares = st.integers(1, 4) | st.sampled_from([0.1, 0.2, 0.25, 0.33, 1 / 3, 0.4, 0.5, 0.7])


def gpus(count, busy=()):
    return [Gpu(str(index), 100, index in busy) for index in range(count)]


def place(*arguments):
    return next(iter(placements(*arguments)), None)


def plan(n_jobs, gpus, per_trial=1, ranks=1):
    return plan_jobs(n_jobs, gpus, per_trial, cores=8, ranks=ranks)


@given(shares, st.integers(0, 4), st.randoms(use_true_random=True))
def test_no_gpu_is_overbooked_and_no_planned_job_waits(per_trial, extra, random):
    count = max(1, int(per_trial)) + extra
    jobs = plan("auto", gpus(count), per_trial).jobs
    running = []
    for _ in range(30):
        if running and random.random() < 0.25:
            running.pop(random.randrange(len(running)))
            continue
        busy = random.sample(range(count), random.randint(0, count))
        given = place(gpus(count, busy), running, per_trial)
        assert (given is None) == (len(running) == jobs)
        if given:
            assert len(set(given)) == max(1, per_trial)
            running.append(tuple(gpu.id for gpu in given))
        load = Counter(id for ids in running for id in ids)
        assert all(trials * min(1, per_trial) <= 1 + 1e-9 for trials in load.values())


def test_free_gpus_come_first_then_the_emptiest_then_the_largest():
    busy, small, large = Gpu("busy", 80, True), Gpu("small", 8, False), Gpu("large", 40, False)
    booked = []
    while given := place([busy, small, large], booked, 0.5):
        booked.append((given[0].id,))
    assert [id for (id,) in booked] == ["large", "small", "large", "small", "busy", "busy"]


def test_without_gpus_the_cores_decide():
    assert place([], [(), ()], 1) == ()
    assert [plan("auto", [], ranks=ranks).jobs for ranks in (1, 3, 16)] == [8, 2, 1]
    assert plan(20, []) == JobPlan(20)


def test_idle_and_shared_gpus_are_pointed_out():
    assert plan(1, gpus(4)) == JobPlan(1, ("3 GPUs idle: set n_jobs: auto",))
    assert plan(1, gpus(4, busy={0, 1})).notices == ("1 GPU idle: set n_jobs: auto",)
    assert plan(1, gpus(3), per_trial=2) == JobPlan(1)
    assert plan("auto", gpus(2), per_trial=0.2) == JobPlan(10)
    assert "share 1 GPU with other programs" in plan("auto", gpus(2, busy={1})).notices[0]


def test_more_than_the_gpus_hold_is_an_error_with_a_way_out():
    with pytest.raises(ConfigError, match=r"room for 2 on 2 GPUs.*`gpus_per_trial: 0.33`"):
        plan(5, gpus(2))
    assert plan(5, gpus(2), per_trial=0.33).jobs == 5
    with pytest.raises(ConfigError, match="takes 2 GPUs, and this sweep has 1"):
        plan("auto", gpus(1), per_trial=2)
