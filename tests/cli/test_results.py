"""`sweep top`, `sweep list`, `load_metrics`, and the last logged values."""

import csv
import json
import shutil

import optuna
import pytest

import sweeper
from sweeper.views import overview

SOURCE = """
    def objective(trial):
        x = trial.params["x"]
        trial.log({"setup": 7})
        for step in range(3):
            trial.report(x + 2 - step, step)
            trial.log({"acc": x * step, "time": 5}, step)
        if x == 4:
            raise ValueError("no")
        return x
"""


@pytest.mark.slow
def test_results_are_at_hand(project, monkeypatch):
    project.run(
        SOURCE, space={"x": [1, 2, 3, 4]}, enqueue=[{"x": x} for x in (3, 1, 4)], n_trials=3
    )
    other = ["--set", "name=other", "--set", "enqueue=[{x: 2}]", "--n-trials", 1]
    project.sweep("start", "demo.yaml", *other)

    assert json.loads(project.sweep("top", "demo.yaml", "sweeps/other", "--json").stdout) == [
        {"study": "demo", "number": 1, "values": [1], "params": {"x": 1}},
        {"study": "other", "number": 0, "values": [2], "params": {"x": 2}},
        {"study": "demo", "number": 0, "values": [3], "params": {"x": 3}},
    ]
    top = project.sweep("top", "sweeps/demo", "-n", 1)
    assert [" ".join(line.split()) for line in top.stdout.splitlines()] == [
        "trial value x last setup last acc last time",
        "1 1 1 7 2 5",
    ]
    assert "a single run" in top.stderr
    rows = list(csv.DictReader((project.path / "sweeps/demo/trials.csv").read_text().splitlines()))
    assert [float(row["metrics_acc"]) for row in rows] == [6, 2, 8]

    sweeps = project.path / "sweeps"
    for name, file in (("bad-journal", "journal.log"), ("bad-manifest", "study.json")):
        shutil.copytree(sweeps / "demo", sweeps / name, symlinks=True)
        (sweeps / name / file).write_text("x" + (sweeps / name / file).read_text()[1:])
    (sweeps / "notes").mkdir()
    done = project.sweep("list", "--json")
    listed = json.loads(done.stdout)
    assert [(row["dir"], row["state"], row["spent"]) for row in listed] == [
        ("sweeps/bad-journal", "damaged", None),
        ("sweeps/bad-manifest", "damaged", None),
        ("sweeps/demo", "finished", 3),
        ("sweeps/other", "finished", 1),
    ]
    assert listed[2]["best"] == project.status()["best"]
    assert "journal.log:1" in done.stderr and "study.json is damaged" in done.stderr
    assert "1 (trial 1)" in project.sweep("list", "sweeps/demo").stdout
    assert "not a folder" in project.sweep("list", "nowhere", status=2).stderr

    with monkeypatch.context() as patch:
        patch.delattr(overview, "read_study")  # An ended study is listed without its storage.
        assert overview.list_studies(sweeps / "demo")[0].to_json() == listed[2]
    sweeper.load_study("sweeps/other").add_trial(optuna.trial.create_trial(value=-1))
    assert overview.list_studies(sweeps / "other")[0].best["values"] == [-1]

    pytest.importorskip("pandas")
    with (sweeps / "demo/trials/0001/metrics.jsonl").open("a") as file:
        file.write('{"attempt": 2, "step": 2, "time": 1.0, "metrics": {"acc": 9}}\n{"attem')
    frame = sweeper.load_metrics("sweeps/demo")
    assert list(frame.columns[:4]) == ["trial", "step", "time", "value"] and len(frame) == 12
    one = frame[frame.trial == 1]
    columns = ["step", "value", "acc", "metrics_time"]
    assert one[columns][:3].values.tolist() == [[0, 3, 0, 5], [1, 2, 1, 5], [2, 1, 9, 5]]
    assert one[one.step.isna()].setup.tolist() == [7]
    shutil.rmtree(sweeps / "other/trials")
    assert list(sweeper.load_metrics("sweeps/other")) == ["trial", "step", "time", "value"]
