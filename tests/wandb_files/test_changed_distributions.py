"""A trial keeps its real values when a W&B distribution changes, although Optuna stores others."""

import json
from statistics import NormalDist

import pytest
from optuna.trial import TrialState

from sweeper.access.opening import open_study
from sweeper.config.loading import load_config
from sweeper.storage import internals
from sweeper.storage.sampling import Sampling
from sweeper.study.manifest import Origin
from sweeper.study.record import Record
from tests.project import wait_until

SCRIPT = """
    import os, sys, time

    x = float(sys.argv[1].partition("=")[2])
    print(x, file=open("seen", "a"), flush=True)
    while os.path.exists("hold"):
        time.sleep(0.05)
    if os.path.exists("fail"):
        sys.exit(1)
    print("loss:", (x - 1) ** 2)
    """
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


def write(project, x, runs, name="demo"):
    project.write("train.py", SCRIPT)
    sweep_file = {
        "name": name,
        "program": "train.py",
        "command": ["${interpreter}", "${program}", "${args}"],
        "method": "bayes",
        "metric": {"name": "loss"},
        "run_cap": runs,
        "parameters": {"x": x},
    }
    project.write("demo.yaml", json.dumps(sweep_file))


def sweep(project, x, runs, *flags, name="demo", status=0):
    write(project, x, runs, name)
    project.sweep("start", "demo.yaml", "--set", "seed=0", *flags, status=status)


def seen(project):
    """The values that the script was given, in their order."""
    path = project.path / "seen"
    return [float(line) for line in path.read_text().split()] if path.exists() else []


@CHANGES
def test_an_interrupted_trial_goes_on_with_its_value(project, old, new):
    write(project, old, 1)
    hold = project.write("hold", "")
    process = project.start()
    wait_until(lambda: seen(project))
    process.kill()
    process.wait()
    hold.unlink()
    sweep(project, new, 1)
    (trial,) = project.trials()
    assert seen(project) == [trial["params"]["x"]] * 2


@CHANGES
def test_a_finalist_is_confirmed_with_its_value(project, old, new):
    sweep(project, old, 1)
    sweep(project, new, 1)
    project.sweep("confirm", "sweeps/demo", "--top", "1", "--seeds", "2")
    assert seen(project) == [project.trials()[0]["params"]["x"]] * 3


def test_a_failed_trial_is_retried_with_its_value(project):
    fail = project.write("fail", "")
    sweep(project, NORMAL, 1, status=None)
    fail.unlink()
    sweep(project, MOVED, 1, "--retry-failed")
    assert seen(project) == [project.trials()[1]["params"]["x"]] * 2


@pytest.mark.parametrize("new", [MOVED, {"min": -9.0, "max": 9.0}], ids=["moved", "to-a-range"])
def test_a_warm_start_tries_the_real_value(project, new):
    sweep(project, NORMAL | {"mu": 2}, 1)
    sweep(project, new, 1, "--set", "warm_start=sweeps/demo", name="next")
    earlier, tried = seen(project)
    assert tried == pytest.approx(earlier)


def shown_to_the_sampler(project, x):
    """The drawn number of each trial that a sampler learns from, in a run with this `x`."""
    write(project, x, 1)
    config = project.path / "demo.yaml"
    settings = load_config(config)
    opened = open_study(settings, Origin(config=config))
    try:
        sampling = Sampling(opened.study, settings.space, opened.earlier_parameters)
        record = Record(owner=opened.manifest.owner, seed=0)
        trial = sampling.take_up(internals.create_trial(opened.study, record, None))
        return [each.params["x"] for each in trial.study.get_trials(states=[TrialState.COMPLETE])]
    finally:
        opened.close("finished")


def test_the_sampler_sees_where_the_real_values_lie_now(project):
    sweep(project, NORMAL, 6)
    values = seen(project)
    quantiles = [NormalDist(3, 1).cdf(x) for x in values]
    assert shown_to_the_sampler(project, MOVED) == pytest.approx(quantiles)
    inside = [x for x in values if x >= 0]
    assert 0 < len(inside) < len(values)
    assert shown_to_the_sampler(project, {"min": 0.0, "max": 9.0}) == inside
