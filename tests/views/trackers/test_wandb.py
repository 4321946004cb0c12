"""The real client, offline. The tests read the files that `wandb sync` would upload."""

import json
import struct
from dataclasses import dataclass, field

import pytest

pytestmark = pytest.mark.slow

BLOCK, HEADER = 2**15, 7


@pytest.fixture(autouse=True)
def offline(tracked, monkeypatch, tmp_path):
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    monkeypatch.setenv("WANDB_X_DISABLE_STATS", "true")
    for name in ("CONFIG", "CACHE", "DATA"):
        monkeypatch.setenv(f"WANDB_{name}_DIR", str(tmp_path / "wandb"))
    pytest.importorskip("wandb")


def records(file):
    """The file is a LevelDB log, for which the client has no reader in Python."""
    from wandb.proto.wandb_internal_pb2 import Record

    data, position, parts = file.read_bytes(), HEADER, b""
    while position + HEADER <= len(data):
        size, kind = struct.unpack_from("<HB", data, position + 4)
        parts += data[position + HEADER : (position := position + HEADER + size)]
        if kind in (1, 4):  # A whole record, or the last part of one.
            yield Record.FromString(parts)
            parts = b""
        position += -position % BLOCK if -position % BLOCK < HEADER else 0


def values(items):
    return {each.key or ".".join(each.nested_key): json.loads(each.value_json) for each in items}


@dataclass
class Run:
    about: object = None
    config: dict = field(default_factory=dict)
    summary: dict = field(default_factory=dict)
    rows: list = field(default_factory=list)
    exit_code: int | None = None

    def steps(self, name):
        return [row["trial_step"] for row in self.rows if name in row]


def runs_in(project):
    runs = []
    for file in project.path.rglob("offline-run-*/run-*.wandb"):
        runs.append(run := Run())
        for record in records(file):
            run.about = record.run if record.HasField("run") else run.about
            run.config |= values(record.config.update)
            run.summary |= values(record.summary.update)
            run.rows += [values(record.history.item)] if record.HasField("history") else []
            run.exit_code = record.exit.exit_code if record.HasField("exit") else run.exit_code
    return sorted(runs, key=lambda run: run.about.display_name)


def places(runs):
    return {(run.about.entity, run.about.project, run.about.run_group) for run in runs}


def test_each_trial_is_a_run_and_resuming_duplicates_nothing(project, tracked):
    tracked.configure({"name": "wandb", "project": "vision", "entity": "lab"})
    tracked.kill_mid_trial(lambda: list(project.path.glob("sweeps/demo/wandb/offline-run-*-1")))
    tracked.finish()
    first = set(project.path.glob("sweeps/demo/wandb/offline-run-*-[012]"))
    assert "warning" not in tracked.finish("--n-trials", 4)
    assert all(folder.exists() for folder in first)

    (sweep, *runs), status = runs_in(project), project.status()
    assert places([sweep, *runs]) == {("lab", "vision", "demo")}
    assert sweep.summary["best_objective"] == status["best"]["values"][0]
    assert json.loads(sweep.summary["best_params"]) == status["best"]["params"]
    for run, trial in zip(runs, status["trials"], strict=True):
        assert run.about.display_name == f"demo-{trial['number']}"
        assert (run.steps("value"), run.steps("val/acc")) == ([0, 1, 2], [0])
        assert run.config.items() >= trial["params"].items()
        assert run.summary["sweeper_outcome"] == trial["outcome"]
        assert [run.summary.get("objective")] == (trial["values"] or [None])
        assert run.exit_code == (trial["outcome"] == "error")


# It opens its run late, when a tracker would long have begun to send the trial.
OWN_RUN = """
    import sys, time, sweeper, wandb

    def objective(trial):
        trial.report(1.0, 0)
        time.sleep(3 * (trial.number == 0))
        with wandb.init(mode="disabled" if trial.number else None) as run:
            run.log({"own": 1})
        return 1.0

    if __name__ == "__main__":
        print("loss:", objective(sweeper.current_trial()))
"""


@pytest.mark.parametrize(
    "program",
    [{"objective": "train.py:objective"}, {"command": "python -B train.py", "metric": "loss"}],
    ids=["objective", "command"],
)
def test_a_scripts_own_run_joins_the_group_and_is_not_sent_again(project, tracked, program):
    project.write("train.py", OWN_RUN)
    project.config(track="wandb", n_trials=2, pruner="none", **program)
    tracked.finish()
    _, own, sent = runs = runs_in(project)
    assert [run.about.display_name for run in runs] == ["demo", "demo-0", "demo-1"]
    assert places(runs) == {("", "demo", "demo")}
    assert [row["own"] for row in own.rows] == [1] and sent.summary["objective"] == 1


def test_a_doubt_takes_the_value_back(project, tracked):
    tracked.doubt("wandb", lambda: list(project.path.glob("sweeps/demo/wandb/sent/*-0")))
    sweep, first, *others = runs_in(project)
    assert len(others) == len(project.trials()) - 1
    assert (first.summary["sweeper_outcome"], first.summary.get("objective")) == ("doubted", None)
    assert sweep.summary["best_objective"] is None
