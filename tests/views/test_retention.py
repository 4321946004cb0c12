import shutil

import pytest

from sweeper.coordinator.retention import FileRetention
from tests.project import wait_until


def filled(trial):
    for folder in (trial.folder.files / "deep", trial.folder.checkpoints / "1"):
        folder.mkdir(parents=True)
        (folder / "model.pt").touch()
    return trial


def has_files(trial):
    return any(trial.folder.files.iterdir()) or trial.folder.checkpoints.exists()


def kept(stage, keep, *trials):
    retention = FileRetention(keep, pytest.fail)
    retention.begin(stage.study(*trials))
    retention.close()
    return [trial.number for trial in trials if has_files(trial)]


def test_files_go_while_the_sweep_runs(stage):
    first, second = filled(stage.trial(0, 2.0)), filled(stage.trial(1, 1.0))
    retention = FileRetention(1, pytest.fail)
    retention.begin(stage.study(first))
    retention.rank(second)
    wait_until(lambda: not has_files(first))
    retention.close()
    assert has_files(second)


def test_only_the_best_and_the_unfinished_keep_their_files(stage):
    trials = [stage.trial(number, value) for number, value in enumerate([3.0, 1.0, 2.0])]
    trials += [
        stage.trial(number, outcome=outcome)
        for number, outcome in enumerate(["running", "interrupted", "pruned", "error"], start=3)
    ]
    assert kept(stage, 2, *map(filled, trials)) == [1, 2, 3, 4]


@pytest.mark.parametrize(("keep", "expected"), [(1, [1, 3]), (3, [1, 2, 3])])
def test_the_whole_front_is_kept(stage, keep, expected):
    stage.directions = ("minimize", "minimize")
    results = [(9.0, 9.0), (1.0, 5.0), (2.0, 6.0), (5.0, 1.0)]
    trials = [filled(stage.trial(number, *values)) for number, values in enumerate(results)]
    assert kept(stage, keep, *trials) == expected


@pytest.mark.parametrize(
    "linked",
    ["", "0000", "0000/files", "0000/files/deep", "0000/checkpoints", "0000/checkpoints/1"],
)
def test_nothing_is_removed_through_a_link(stage, tmp_path, linked):
    trial = filled(stage.trial(0, outcome="pruned"))
    link, outside = stage.folder.trials / linked, tmp_path / "outside"
    shutil.move(link, outside)
    link.symlink_to(outside)
    before = sorted(outside.rglob("*"))
    kept(stage, 1, trial)
    assert sorted(outside.rglob("*")) == before != []


def test_a_marked_link_outside_the_study_is_left_alone(stage, tmp_path):
    trial = filled(stage.trial(0, outcome="pruned"))
    (link := tmp_path / "latest.pt").symlink_to(trial.folder.files / "deep/model.pt")
    (trial.folder.checkpoints / "latest").write_text(str(link))
    kept(stage, 1, trial)
    assert link.is_symlink() and not has_files(trial)
