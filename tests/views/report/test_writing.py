import json
import re

import pytest

from sweeper.study.metrics import Measurement
from sweeper.views.report import write_report


def data_in(path):
    return json.loads(re.search('type="application/json">(.*?)</script>', path.read_text())[1])


def test_sweep_report_writes_the_page_again_and_loads_no_heavy_library(project):
    project.run(
        """
        def objective(trial):
            return trial.suggest_float("x", 0, 1) + 0 * trial.suggest_float("idle", 0, 1)
        """,
        n_trials=6,
    )
    report = project.path / "sweeps/demo/report.html"
    report.unlink()
    done = project.python("-X", "importtime", "-m", "sweeper", "report", "sweeps/demo")
    assert "sweeps/demo/report.html" in done.stdout
    assert not re.search(r"\| +(sklearn|scipy|torch|plotly\.\w+)$", done.stderr, re.MULTILINE)
    assert dict(data_in(report)["importances"][0]).keys() == {"x", "idle"}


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


@pytest.mark.slow
def test_optunas_other_importance_evaluators_still_work_after_a_report(project):
    pytest.importorskip("sklearn")
    project.write(
        "main.py",
        """
        import optuna, sweeper

        study = sweeper.Sweeper(lambda trial: trial.suggest_float("x", 0, 1), n_trials=5).run()
        print(optuna.importance.FanovaImportanceEvaluator().evaluate(study).keys())
        """,
    )
    assert project.python("main.py").stdout.endswith("(['x'])\n")
