import csv
import json
import os
from contextlib import closing

import pytest

from sweeper.views.events import SweepBegan, TrialEnded
from sweeper.views.exports import ExportsView
from tests.project import wait_until


@pytest.fixture
def view():
    with closing(ExportsView()) as view:
        yield view


def best_json(stage):
    return json.loads((stage.folder.path / "best.json").read_text())


def rows(stage):
    path = stage.folder.path / "trials.csv"
    return list(csv.DictReader(path.read_text().splitlines(True))) if path.exists() else []


def test_the_best_changes_at_once_and_the_table_soon_after(stage, view):
    view.show(SweepBegan(stage.study()))
    assert best_json(stage) is None
    for number, value in enumerate([2.0, 1.0, 3.0]):
        view.show(TrialEnded(stage.trial(number, value, params={"x": number})))
    assert best_json(stage) == {"number": 1, "values": [1.0], "params": {"x": 1}}
    assert os.readlink(stage.folder.path / "best") == "trials/0001/files"
    wait_until(lambda: [row["value"] for row in rows(stage)] == ["2.0", "1.0", "3.0"])


def test_a_parameter_that_appears_late_gets_a_column(stage, view):
    view.show(SweepBegan(stage.study(stage.trial(0, 1.0, params={"b": 1}))))
    wait_until(lambda: rows(stage))
    view.show(TrialEnded(stage.trial(1, 1.0, params={"a": 2})))
    view.close()
    assert [(row["params_a"], row["params_b"]) for row in rows(stage)] == [("", "1"), ("2", "")]


@pytest.mark.parametrize(
    ("value", "cell"),
    [
        ("=SUM(A1)", "'=SUM(A1)"),
        (" @x", "' @x"),
        ("-1+2", "'-1+2"),
        ("\x1b[0m+x", "'+x"),
        ("-1e-3", "-1e-3"),
        (-0.5, "-0.5"),
        ('a,"b"\nc', 'a,"b"\nc'),
        ((1, "é"), '[1, "é"]'),
    ],
)
def test_text_is_never_a_formula_and_numbers_stay_numbers(stage, view, value, cell):
    view.show(SweepBegan(stage.study(stage.trial(0, -1.0, params={"x": value}))))
    view.close()
    assert [(row["value"], row["params_x"]) for row in rows(stage)] == [("-1.0", cell)]


def test_the_link_goes_when_another_folder_has_the_best_trial(stage, view):
    view.show(SweepBegan(stage.study(stage.trial(0, 2.0))))
    view.show(TrialEnded(stage.trial(1, 1.0, own=False)))
    assert best_json(stage)["number"] == 1
    assert not (stage.folder.path / "best").is_symlink()


def test_several_objectives_have_a_front_and_no_link(stage, view):
    stage.directions = ("minimize", "maximize")
    trials = stage.trial(0, 1.0, 1.0), stage.trial(1, 2.0, 0.0), stage.trial(2, 2.0, 2.0)
    view.show(SweepBegan(stage.study(*trials)))
    view.close()
    assert [result["number"] for result in best_json(stage)] == [0, 2]
    assert [row["values_1"] for row in rows(stage)] == ["1.0", "0.0", "2.0"]
    assert not (stage.folder.path / "best").is_symlink()
