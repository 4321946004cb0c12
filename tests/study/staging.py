"""Studies opened in the test's own process, with trials stored as a coordinator stores them."""

from contextlib import contextmanager
from pathlib import Path

from sweeper.access.opening import open_study
from sweeper.config.loading import load_config
from sweeper.storage import internals
from sweeper.study.manifest import Origin
from sweeper.study.record import Outcome, Record
from tests.project import wait_until

OBJECTIVE = "def objective(trial, **_): return 0"
SPACE = {"x": {"low": 0, "high": 1, "type": "float"}}


def open_config(overrides={}, **flags):  # noqa: B006
    config = Path("demo.yaml").absolute()
    settings = load_config(config, overrides)
    return open_study(settings, Origin(config=config, overrides=overrides), **flags)


@contextmanager
def opened(project, *, fresh=False, allow_changes=False, **settings):
    project.config(OBJECTIVE, **{"space": SPACE} | settings)
    study = open_config(fresh=fresh, allow_changes=allow_changes)
    try:
        yield study
    finally:
        study.close("finished")


def add_trial(study, outcome=Outcome.COMPLETE):
    """Returns its `x`."""
    record = Record(owner=study.manifest.owner, seed=0, outcome=outcome, attempts=1)
    trial = internals.take_up(study.study, internals.create_trial(study.study, record, None))
    study.folder.trial(trial.number).files.mkdir(parents=True)
    x = trial.suggest_float("x", 0, 1)
    trial.suggest_categorical("kind", ["a", "b"])
    if outcome.has_ended:
        study.study.tell(trial, x if outcome is Outcome.COMPLETE else None, outcome.state)
    return x


def contents(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


# Trial N makes the file `began-N`, and then waits for as long as the file `hold-N` exists.
HELD = """
    import os, time

    def objective(trial):
        trial.suggest_float("x", 0, 1)
        x = trial.params["x"]
        open(f"began-{trial.number}", "w").close()
        while os.path.exists(f"hold-{trial.number}"):
            time.sleep(0.02)
        return x
"""


@contextmanager
def holding(project, start, *numbers):
    """Starts a sweep of `HELD`, and gives its process once these trials are waiting."""
    for number in numbers:
        project.write(f"hold-{number}", "")
        (project.path / f"began-{number}").unlink(missing_ok=True)
    process = start()
    for number in numbers:
        wait_for(process, (project.path / f"began-{number}").exists)
    yield process
    for number in numbers:
        (project.path / f"hold-{number}").unlink()


def wait_for(process, condition):
    wait_until(lambda: condition() or process.poll() is not None)
    assert condition(), process.output()


def outcomes(project, study="sweeps/demo"):
    return [trial["outcome"] for trial in project.trials(study)]
