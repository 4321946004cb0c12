"""The report of a study with `compare`. The live page shares this code."""

import pytest

from sweeper.views.report import write_report
from sweeper.views.status import status_json
from tests.browser import column
from tests.views.report.test_answer_in_browser import traces
from tests.views.report.test_in_browser import opened

pytestmark = pytest.mark.slow

LEVELS = {"adam": 3, "<b>muon</b>": 2, "lion": 4}


def test_the_report_has_the_table_the_gains_and_each_values_progress(sweeps, browser):
    def objective(trial):
        level = LEVELS[trial.params["opt"]]
        return level + abs(trial.params["x"] - 3) + trial.seed * level % 997 / 3000

    space = {"opt": list(LEVELS), "x": [1, 2, 3]}
    sweeps.run(objective, space=space, compare="opt", sampler="grid", pruner="none")
    _, *others = status_json(sweeps.study)["compared"]["values"]
    with opened(browser, write_report(sweeps.study)) as page:
        assert column(page, "opt", "comparison") == list(LEVELS)
        assert column(page, "verdict", "comparison") == ["baseline", "better", "worse"]
        assert [t["x"] for t in traces(page, "gains")] == [
            [v["gain"]["mean"]] for v in others[::-1]
        ]
        assert [t["y"] for t in traces(page, "tuning")] == [
            [level + 2, level + 1, level, level] for level in LEVELS.values()
        ]
        assert "your defaults" not in page.inner_text("main")
