"""A trial keeps its real values when a W&B distribution changes, although Optuna stores others."""

import json
from pathlib import Path
from statistics import NormalDist

import pytest
from optuna.trial import TrialState

from sweeper import Sweeper, SweepFailed
from sweeper.access.opening import open_study
from sweeper.config.loading import load_config
from sweeper.storage import internals
from sweeper.storage.sampling import Sampling
from sweeper.study.manifest import Origin
from sweeper.study.record import Record
from tests.scheduler.in_memory import Killed

NORMAL = {"distribution": "normal", "mu": 0, "sigma": 1}
MOVED = NORMAL | {"mu": 3}
CHANGES = pytest.mark.parametrize(
    ("old", "new"),
    [
        (NORMAL, MOVED),
        ({"min": 5.0, "max": 9.0}, NORMAL),
        ({"values": [1, 2], "probabilities": [0.4, 0.6]}, {"min": 5.0, "max": 9.0}),
    ],
    ids=["moved", "from-a-range", "to-a-range"],
)


def write(x, runs, name="demo"):
    sweep_file = {
        "name": name,
        "program": "train.py",
        "method": "bayes",
        "metric": {"name": "loss"},
        "run_cap": runs,
        "parameters": {"x": x},
    }
    Path("demo.yaml").write_text(json.dumps(sweep_file))


def sweep(x, runs=1, name="demo", **settings):
    write(x, runs, name)
    return Sweeper.from_config("demo.yaml", seed=0, quiet=True, **settings)


@pytest.fixture
def raises():
    """What the next trials raise."""
    return []


@pytest.fixture
def seen(sweeps, raises):
    """The values that the script was given, in their order."""
    values = []

    def script(trial):
        values.append(x := trial.arguments["x"])
        if raises:
            raise raises.pop()
        return (x - 1) ** 2

    sweeps.objective = script
    return values


@CHANGES
def test_an_interrupted_trial_goes_on_with_its_value(sweeps, seen, raises, old, new):
    raises.append(Killed)
    with pytest.raises(Killed):
        sweep(old).run()
    sweep(new).run()
    (trial,) = sweeps.study.trials
    assert seen == [trial.params["x"]] * 2


@CHANGES
def test_a_finalist_is_confirmed_with_its_value(sweeps, seen, old, new):
    sweep(old).run()
    sweep(new).run()
    sweep(new).confirm(top=1, seeds=2)
    assert seen == [sweeps.study.trials[0].params["x"]] * 3


def test_a_failed_trial_is_retried_with_its_value(sweeps, seen, raises):
    raises.append(ValueError)
    with pytest.raises(SweepFailed):
        sweep(NORMAL).run()
    sweep(MOVED).run(retry_failed=True)
    assert seen == [sweeps.study.trials[1].params["x"]] * 2


@pytest.mark.parametrize("new", [MOVED, {"min": -9.0, "max": 9.0}], ids=["moved", "to-a-range"])
def test_a_warm_start_tries_the_real_value(seen, new):
    sweep(NORMAL | {"mu": 2}).run()
    sweep(new, name="next", warm_start="sweeps/demo").run()
    earlier, tried = seen
    assert tried == pytest.approx(earlier)


def shown_to_the_sampler(x):
    """The drawn number of each trial that a sampler learns from, in a run with this `x`."""
    write(x, 1)
    config = Path("demo.yaml").absolute()
    settings = load_config(config)
    opened = open_study(settings, Origin(config=config))
    try:
        sampling = Sampling(opened.study, settings.space, opened.earlier_parameters)
        record = Record(owner=opened.manifest.owner, seed=0)
        trial = sampling.take_up(internals.create_trial(opened.study, record, None))
        return [each.params["x"] for each in trial.study.get_trials(states=[TrialState.COMPLETE])]
    finally:
        opened.close("finished")


def test_the_sampler_sees_where_the_real_values_lie_now(seen):
    sweep(NORMAL, 6).run()
    quantiles = [NormalDist(3, 1).cdf(x) for x in seen]
    assert shown_to_the_sampler(MOVED) == pytest.approx(quantiles)
    inside = [x for x in seen if x >= 0]
    assert 0 < len(inside) < len(seen)
    assert shown_to_the_sampler({"min": 0.0, "max": 9.0}) == inside
