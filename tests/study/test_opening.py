import json
import os
import threading
from collections import Counter
from pathlib import Path

import optuna
import pytest

from sweeper import load_study
from sweeper.access.opening import open_study
from sweeper.access.reading import is_running, read_study
from sweeper.config.loading import settings_from
from sweeper.errors import ConfigError
from sweeper.study import study_dirs
from sweeper.study.layout import StudyFolder
from sweeper.study.manifest import Origin
from sweeper.study.record import Outcome
from tests.study.staging import SPACE, add_trial, contents, open_config, opened


def test_a_second_start_names_the_owner(project):
    with opened(project) as study:
        assert is_running(study.folder)
        for flags in ({}, {"fresh": True}):
            with pytest.raises(ConfigError, match=f"demo is in use by process {os.getpid()} on"):
                open_config(**flags)
        assert is_running(study.folder)
    assert not is_running(study.folder)
    assert not study.folder.scratch.exists()


def test_readers_never_make_a_start_fail(project):
    folder, done = StudyFolder(project.path / "sweeps/demo"), threading.Event()

    def probe():
        while not done.wait(0.0001):
            is_running(folder)

    (thread := threading.Thread(target=probe)).start()
    try:
        for _ in range(20):
            with opened(project):
                assert is_running(folder)
    finally:
        done.set()
        thread.join()


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_forked_child_does_not_keep_the_folder(project):
    reader, writer = os.pipe()
    with opened(project):
        if not (child := os.fork()):
            os.close(writer)
            os.read(reader, 1)
            os._exit(0)
    try:
        open_config().close("finished")
    finally:
        os.close(writer)
        os.close(reader)
        os.waitpid(child, 0)


@pytest.mark.parametrize("name", ["notes.txt", "journal.log", "study.json"])
@pytest.mark.parametrize("fresh", [False, True])
def test_a_folder_that_holds_other_things_is_left_alone(project, name, fresh):
    path = project.write(f"mine/{name}", "{}")
    with pytest.raises(ConfigError, match="`dir`"), opened(project, dir="mine", fresh=fresh):
        pass
    assert contents("mine") == {path.relative_to(project.path): b"{}"}


def test_fresh_moves_the_old_folder_aside_whatever_it_holds(project):
    for _ in range(2):
        with opened(project, fresh=True) as study:
            add_trial(study)
    study.folder.manifest.write_text('{"format": 99}')
    with pytest.raises(ConfigError, match=r"newer Sweeper \(format 99.*upgrade"):
        open_config()
    with opened(project, fresh=True) as study:
        assert (study.manifest.run, study.study.trials) == (0, [])
    assert study.warnings == ["the earlier study is now in sweeps/demo.old-2"]
    assert len(load_study("sweeps/demo.old").trials) == 1


def test_a_seeded_study_repeats_when_new_and_not_when_resumed(project):
    draws = []
    for fresh in (False, False, False, True):
        with opened(project, seed=1, fresh=fresh) as study:
            draws.append(add_trial(study))
    assert len(set(draws)) == 3
    assert draws[0] == draws[3]


def test_a_start_that_ran_nothing_binds_nothing(project):
    with opened(project, objective="typo:objective", enqueue=[{"x": 0.5}]) as study:
        study.study.enqueue_trial({"x": 0.5})
    with opened(project, direction="maximize") as study:
        assert (study.manifest.run, study.study.trials) == (0, [])
        assert study.snapshot("running").directions == ("maximize",)


@pytest.mark.parametrize(
    ("change", "told"),
    [
        ({"direction": "maximize"}, "direction: was minimize, is now maximize"),
        ({"space": {"kind": {"low": 1, "high": 3}}}, 'space.kind: was ["a", "b"], is now {"low"'),
        ({"space": {"x": {"low": 0.1, "high": 1, "log": True}}}, 'space.x: was {"low": 0.0'),
        ({"storage": "sqlite:///other.db"}, "was the folder's journal, is now sqlite:///other.db"),
    ],
)
def test_what_optuna_cannot_hold_is_refused(project, change, told):
    with opened(project) as study:
        add_trial(study)
    before = contents("sweeps")
    with pytest.raises(ConfigError) as error, opened(project, allow_changes=True, **change):
        pass
    assert told in str(error.value)
    assert "`--fresh`" in str(error.value)
    assert contents("sweeps") == before


def test_another_program_needs_permission_once_a_trial_has_completed(project):
    with opened(project, objective_args={"epochs": "typo"}) as study:
        add_trial(study, Outcome.ERROR)
    with opened(project, objective_args={"epochs": 1}) as study:
        add_trial(study)
    told = r'objective_args: was {"epochs": 1}, is now {"epochs": 2}\n.*`--allow-changes`'
    with pytest.raises(ConfigError, match=told), opened(project, objective_args={"epochs": 2}):
        pass
    with opened(project, objective_args={"epochs": 2}, allow_changes=True):
        pass
    wider = {"x": SPACE["x"] | {"high": 5}, "y": [1, 2]}
    with opened(project, objective_args={"epochs": 2}, space=wider, n_trials=99, sampler="random"):
        assert read_study(Path("demo.yaml")).n_trials == 99


def test_files_of_trials_that_the_journal_lost_never_reach_new_ones(project):
    with opened(project) as study:
        add_trial(study)
        synced = study.folder.journal.read_bytes()
        add_trial(study, Outcome.RUNNING)
    study.folder.journal.write_bytes(synced)
    with opened(project) as study:
        assert sorted(os.listdir(study.folder.trials)) == ["0000", "0001.lost"]
        assert "no trial 1" in study.warnings[0]
    study.folder.journal.unlink()
    with pytest.raises(ConfigError, match="were in the folder's journal, and are gone"):
        open_config()


def open_in_python(*argv, notebook=False, study=None, fresh=False, **settings):
    script = None if notebook else Path("tune.py").absolute()
    origin = Origin("__main__:objective", script=script, argv=("tune.py", *argv), notebook=notebook)
    return open_study(settings_from(settings, in_python=True), origin, study=study, fresh=fresh)


@pytest.fixture
def run_script(project, monkeypatch):
    """Does what a script does that sweeps once for each state. Returns the folders' names."""
    project.write("tune.py", "# one")

    def run(*states, argv=(), **options):
        monkeypatch.setattr(study_dirs, "_opened_unnamed", Counter())
        names = []
        for state in states:
            study = open_in_python(*argv, **options)
            if state != "failed":
                add_trial(study)
            study.close(state)
            names.append(study.folder.path.name)
        return names

    return run


def test_an_unnamed_study_resumes_only_the_same_interrupted_run(project, run_script):
    assert run_script("failed") == ["objective"]
    assert run_script("interrupted") == ["objective"]
    assert run_script("finished") == ["objective"]
    assert run_script("interrupted") == ["objective-2"]
    assert run_script("interrupted", argv=["--big"]) == ["objective-3"]
    assert run_script("interrupted") == ["objective-4"]
    assert run_script("interrupted", n_trials=7) == ["objective-5"]
    project.write("tune.py", "# two")
    assert run_script("interrupted", n_trials=7) == ["objective-6"]
    assert run_script("interrupted", n_trials=7, fresh=True) == ["objective-7"]
    assert run_script("interrupted", notebook=True) == ["objective-8"]
    assert run_script("interrupted", notebook=True) == ["objective-9"]


def test_an_unnamed_study_that_was_interrupted_in_version_0_1_goes_on(run_script):
    run_script("interrupted")
    path = Path("sweeps/objective/study.json")
    manifest = json.loads(path.read_text())
    manifest["unnamed"]["fingerprint"] = "6ba04bb0c0a0a116"  # As version 0.1 computed it.
    path.write_text(json.dumps(manifest))
    assert run_script("finished") == ["objective"]


def test_sweeps_in_a_loop_do_not_take_each_others_studies(run_script):
    assert run_script("finished", "interrupted") == ["objective", "objective-2"]
    assert run_script("finished", "finished") == ["objective-3", "objective-2"]


def test_unnamed_studies_are_new_in_a_shared_storage_too(project, run_script):
    optuna.create_study(study_name="objective", storage="sqlite:///all.db").ask()
    run_script("finished", storage="sqlite:///all.db")
    assert len(load_study("sweeps/objective").trials) == 1


def test_a_study_in_memory_is_used_as_it_is_with_one_warning(project):
    own = optuna.create_study(direction="maximize")
    study = open_in_python(study=own, name="own")
    add_trial(study)
    study.close("finished")
    assert study.study is own
    assert ["in memory" in warning for warning in study.warnings] == [True]
    with pytest.raises(ConfigError, match="keeps its trials in memory"):
        load_study("sweeps/own")
    with pytest.raises(ConfigError, match="`fresh=True`"):
        open_in_python(study=optuna.create_study(), name="own")


@pytest.mark.parametrize("kind", ["database", "journal"])
def test_the_users_own_stored_study_is_reseeded_and_can_be_read(project, kind):
    backend = optuna.storages.journal.JournalFileBackend("own.log")
    draws = set()
    for _ in range(2):
        own = optuna.create_study(
            study_name="mine",
            storage=optuna.storages.JournalStorage(backend) if kind == "journal" else "sqlite:///a",
            sampler=optuna.samplers.RandomSampler(seed=0),
            load_if_exists=True,
        )
        study = open_in_python(study=own, name="own")
        draws.add(add_trial(study))
        study.close("finished")
    assert len(draws) == read_study(Path("sweeps/own")).spent == 2
    assert json.loads(study.folder.manifest.read_text())["storage"]["kind"] == kind
