import pytest

from sweeper.analysis import advice
from sweeper.study.record import Ladder, Misfit

GIB = 2**30
HALVED = (Ladder(name="micro_batch", kind="micro_batch", options=(4, 2, 1), position=1),)


def test_running_out_of_memory_twice_points_to_the_remedies(stage):
    trials = [stage.trial(0, outcome="gpu_oom"), stage.trial(1, outcome="host_oom")]
    assert not list(advice.advice_on_memory(trials[:1], {}))
    (hint,) = advice.advice_on_memory(trials, {})
    assert all(
        name in hint for name in ("trial.micro_batch", "trial.fallback", "memory_grows_with")
    )
    (hint,) = advice.advice_on_memory(trials, {"command": "train"})
    assert "`micro_batch_of`" in hint and "trial.micro_batch" not in hint


def test_remedies_in_use_are_not_suggested(stage):
    misfits = (Misfit(rung=HALVED, on_gpu=True, capacity=None),)
    recovered = [stage.trial(n, 1.0, rung=HALVED, misfits=misfits) for n in range(2)]
    (hint,) = advice.advice_on_memory(recovered, {})
    assert "memory_grows_with" in hint and "micro_batch" not in hint
    assert not list(advice.advice_on_memory(recovered, {"memory_grows_with": ["batch"]}))


@pytest.mark.parametrize(
    ("peak", "share", "expected"),
    [
        (22, None, "would hold 3 trials: set `gpus_per_trial: 0.33`"),
        (22, 0.5, "would hold 3 trials"),
        (22, 0.33, None),
        (39, None, None),
        (80, 2, None),
    ],
)
def test_peaks_say_how_many_trials_a_gpu_would_hold(stage, peak, share, expected):
    trials = [
        stage.trial(n, 1.0, gpus=("0",), gpu_capacity=80 * GIB, peak_gpu_memory=size * GIB)
        for n, size in enumerate([1, peak])
    ]
    hints = list(advice.advice_on_gpu_sharing(trials, {"gpus_per_trial": share}))
    assert [expected in hint for hint in hints] == ([True] if expected else [])
