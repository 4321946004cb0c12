import json
import re

import pytest

from sweeper.study.metrics import Measurement
from sweeper.views.report import write_report


def data_in(path):
    return json.loads(re.search('type="application/json">(.*?)</script>', path.read_text())[1])


def test_sweep_report_writes_the_page_and_loads_no_large_library(project, sweeps):
    def objective(trial):
        return trial.suggest_float("x", 0, 1) + 0 * trial.suggest_float("idle", 0, 1)

    sweeps.run(objective, n_trials=8)
    report = project.path / "sweeps/demo/report.html"
    done = project.python("-X", "importtime", "-m", "sweeper", "report", "sweeps/demo")
    assert "sweeps/demo/report.html" in done.stdout
    assert not re.search(r"\| +(torch|scipy\.\w+|plotly\.\w+)$", done.stderr, re.MULTILINE)
    assert [each["name"] for each in data_in(report)["explanations"][0]["parameters"]] == [
        "x",
        "idle",
    ]


def test_the_report_has_the_verdict_of_a_run_that_only_confirmed(project):
    source = "def objective(trial): return trial.suggest_float('x', 0, 1) + trial.seed / 1e12"
    project.run(source, n_trials=2)
    project.run(source, n_trials=2, confirm={"top": 1, "seeds": 2})
    assert data_in(project.path / "sweeps/demo/report.html")["answer"]["seeds"] == 2


def test_curves_are_thinned_but_keep_their_ends_and_the_best_trial(stage):
    trials = [stage.trial(number, abs(number - 201.0)) for number in range(300)]
    for trial in trials:
        steps = range(1000 if trial.number == 201 else 1)
        trial.folder.path.mkdir(parents=True)
        trial.folder.metrics.write_bytes(
            b"".join(Measurement(1, step, 0, {"loss": 1.0}).to_line() for step in steps)
        )
    (curves,) = data_in(write_report(stage.study(*trials)))["curves"]
    best = curves["lines"][0]
    assert len(curves["lines"]) == 100
    assert (best["number"], len(best["steps"]), best["steps"][-1]) == (201, 150, 999)
    assert "100 of 300 trials" in curves["note"]


@pytest.mark.ci
def test_curves_of_large_files_span_the_whole_training_and_say_what_is_left_out(stage, monkeypatch):
    metrics = {f"layer_{index}/gradient_norm": 0.123456789 for index in range(200)}
    lines = []
    for step in range(3000):
        if step % 500 == 7:
            lines.append(Measurement(1, step, 0, {"rare": step}).to_line())
        lines.append(Measurement(1, None, 0, {"no_step": step}).to_line())
        lines.append(Measurement(1, step, 0, metrics).to_line())
    content = Measurement(1, 0, 0, {"rare": 0}).to_line() + b"".join(lines) + lines[-1][:99]
    trials = [stage.trial(number, 1.0) for number in range(2)]
    for trial in trials:
        trial.folder.path.mkdir(parents=True)
        trial.folder.metrics.write_bytes(content)
    rare, no_step, dense, *_ = data_in(write_report(stage.study(*trials)))["curves"]
    assert [line["steps"] for line in rare["lines"]] == [[0, *range(7, 3000, 500)]] * 2
    assert all(line["steps"] == line["values"] for line in no_step["lines"])
    for line in dense["lines"]:
        assert (line["steps"][0], line["steps"][75], line["steps"][-1]) == (0, 1509, 2999)
    assert "12 of 202 metrics; at most 150 evenly spaced points" in dense["note"]
    monkeypatch.setattr("sweeper.views.report.curves.MOST_BYTES", len(content))
    assert "1 of 2 trials" in data_in(write_report(stage.study(*trials)))["curves"][0]["note"]
