import shutil
from pathlib import Path

import pytest

from sweeper import load_study
from sweeper.access.opening import open_study
from sweeper.access.reading import find_folder, read_study, recall
from sweeper.config.loading import load_config, settings_from
from sweeper.errors import ConfigError
from sweeper.study.manifest import Origin
from sweeper.study.record import Outcome
from tests.study.staging import OBJECTIVE, add_trial, contents, open_config, opened


def test_reading_a_running_study_changes_nothing(project):
    with opened(project) as study:
        add_trial(study)
        add_trial(study, Outcome.RUNNING)
        before = contents("sweeps")
        seen = read_study(Path("demo.yaml"))
        assert (seen.state, seen.spent, seen.trials[1].outcome) == ("running", 1, "running")
        assert seen.trials == study.snapshot("running").trials
        assert load_study("sweeps/demo").best_trial.number == 0
        assert contents("sweeps") == before
        shutil.copytree("sweeps/demo", "copy")
    seen = read_study(Path("copy"))
    assert (seen.state, seen.trials[1].outcome) == ("interrupted", "interrupted")


def test_a_config_leads_to_its_study_from_elsewhere_and_while_broken(project, monkeypatch):
    with opened(project, name="other") as study:
        Path("train.py").unlink()
        monkeypatch.chdir(project.path.parent)
        assert find_folder(project.path / "demo.yaml") == study.folder
        assert find_folder(study.folder.manifest) == study.folder


@pytest.mark.parametrize(
    ("study", "told"),
    [("nowhere", "does not exist"), (".", "has no study.json"), ("demo.yaml", "sweep start")],
)
def test_what_is_no_study_is_refused(project, study, told):
    project.config(OBJECTIVE)
    with pytest.raises(ConfigError, match=told):
        find_folder(Path(study))


@pytest.mark.parametrize("text", ["", "[]", '{"format": "one"}', '{"format": 1}', "[" * 10**5])
def test_a_damaged_manifest_is_named(project, text):
    project.write("sweeps/demo/study.json", text)
    with pytest.raises(ConfigError, match=r"sweeps/demo/study\.json is damaged"):
        load_study("sweeps/demo")


def test_the_folder_alone_gives_the_settings_back(project, monkeypatch):
    with opened(project, sampler={"name": "tpe", "n_startup_trials": 3}, seed=4) as study:
        add_trial(study)
    settings = load_config(Path("demo.yaml"))
    Path("demo.yaml").unlink()
    monkeypatch.chdir(project.path.parent)
    recalled = recall(study.folder, {})
    assert (recalled.settings, recalled.cwd) == (settings, project.path)
    changed = recall(study.folder, {"timeout": "1h", "space.x.high": 2}).settings
    assert (changed.n_trials, changed.space["x"].high) == (None, 2)


def test_a_study_follows_its_project_and_stays_with_it_when_moved_alone(project, tmp_path):
    with opened(project) as study:
        add_trial(study)
    shutil.copytree(project.path, tmp_path / "twin")
    shutil.copytree("sweeps", tmp_path / "backup/sweeps")
    for top, home in (("twin", tmp_path / "twin"), ("backup", project.path)):
        folder = find_folder(tmp_path / top / "sweeps/demo")
        recalled = recall(folder, {})
        assert recalled.settings.objective == f"{home}/train.py:objective"
        moved = open_study(recalled.settings, recalled.origin, folder=folder)
        moved.close("finished")
        assert (moved.cwd, moved.manifest.run, moved.manifest.owner) == (
            home,
            1,
            study.manifest.owner,
        )


def test_a_fresh_resume_from_elsewhere_keeps_the_working_directory(project, monkeypatch):
    with opened(project) as study:
        add_trial(study)
    monkeypatch.chdir(project.path.parent)
    recalled = recall(study.folder, {})
    fresh = open_study(recalled.settings, recalled.origin, folder=study.folder, fresh=True)
    fresh.close("finished")
    assert (fresh.folder, fresh.cwd, fresh.study.trials) == (study.folder, project.path, [])


def test_secrets_stay_out_of_the_folder_and_are_found_again(project):
    project.config(
        OBJECTIVE, env={"A": "hush-a", "B": "hush-old"}, objective_args={"at": "db://u:hush@h/d"}
    )
    study = open_config({"env.B": "hush-b"})
    study.close("interrupted")
    assert b"hush" not in b"".join(contents("sweeps").values())

    with pytest.raises(ConfigError, match=r"given with `--set`.*`--set env\.B=\.\.\.`"):
        recall(study.folder, {})
    settings = recall(study.folder, {"env.B": "hush-b"}).settings
    assert settings.env == {"A": "hush-a", "B": "hush-b"}
    assert settings.objective_args == {"at": "db://u:hush@h/d"}
    Path("demo.yaml").unlink()
    with pytest.raises(ConfigError, match=r"`env\.A`.*cannot be read from demo\.yaml"):
        recall(study.folder, {"env.B": "hush-b"})


def test_a_study_from_python_says_which_script_to_run(project):
    origin = Origin("__main__:f", script=project.path / "tune.py", argv=("tune.py", "a b"))
    study = open_study(settings_from({}, in_python=True), origin)
    study.close("interrupted")
    with pytest.raises(ConfigError, match=f"run `python tune.py 'a b'` in {project.path}"):
        recall(study.folder, {})
