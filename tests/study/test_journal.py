import os
import pickle
import shutil

import optuna
import pytest
from optuna.storages.journal import JournalFileBackend

from sweeper import load_study
from sweeper.errors import ConfigError, StorageError
from sweeper.storage.journal import Journal
from tests.project import REPOSITORY
from tests.study.staging import add_trial, contents, open_config, opened


def objective(trial):
    return trial.suggest_float("x", 0, 1)


@pytest.fixture
def journal(project):
    """That of a study with two trials."""
    with opened(project) as study:
        add_trial(study)
        add_trial(study)
    return study.folder.journal


@pytest.mark.slow
def test_a_journal_cut_at_any_byte_is_mended_to_its_whole_lines(journal):
    whole = journal.read_bytes()
    for length in range(len(whole) + 1):
        journal.write_bytes(whole[:length])
        backend = Journal(journal)
        backend.load()
        backend.take_over()
        assert journal.read_bytes() == whole[: whole.rfind(b"\n", 0, length) + 1]
        backend.release()


@pytest.mark.parametrize("tail", [b'{"op_code":7,"wor', b"\0" * 100])
def test_only_the_owner_mends_a_torn_tail_and_optuna_reads_the_result(project, journal, tail):
    journal.write_bytes(torn := journal.read_bytes() + tail)
    reader = load_study("sweeps/demo")
    assert len(reader.trials) == 2
    with pytest.raises(StorageError, match="start the sweep again"):
        reader.enqueue_trial({"x": 0.5})
    assert journal.read_bytes() == torn

    with opened(project) as study:
        add_trial(study)
    storage = optuna.storages.JournalStorage(JournalFileBackend(str(journal)))
    assert optuna.load_study(study_name="demo", storage=storage).trials == reader.trials
    assert len(reader.trials) == 3


@pytest.mark.parametrize("line", [b"{broken", b"\xff\xfe", b"[]", b'{"op_code":99}', b"{}", b""])
def test_damage_is_reported_by_its_line_and_nothing_is_touched(journal, line):
    lines = journal.read_bytes().split(b"\n")
    journal.write_bytes(b"\n".join([*lines[:3], line, *lines[4:]]) + b'{"torn')
    before = contents("sweeps")
    for attempt in (open_config, lambda: load_study("sweeps/demo")):
        with pytest.raises(ConfigError, match=r"journal\.log:4: the journal is damaged"):
            attempt()
    assert contents("sweeps") == before


def test_it_syncs_when_a_trial_ends_and_not_before(project, monkeypatch):
    with opened(project) as study:
        synced = []
        monkeypatch.setattr(os, "fsync", synced.append)
        trial = study.study.ask()
        trial.report(objective(trial), 0)
        assert not synced
        study.study.tell(trial, 1.0)
        assert len(synced) == 1


def test_a_write_that_fails_halfway_is_taken_back(project, journal):
    script = """
        import resource, sys
        from sweeper.errors import StorageError
        from tests.study.staging import open_config

        study = open_config()
        before = study.folder.journal.read_bytes()
        resource.setrlimit(resource.RLIMIT_FSIZE, (len(before) + 10, -1))
        try:
            study.study.ask()
        except StorageError as error:
            print(error)
        assert study.folder.journal.read_bytes() == before
        resource.setrlimit(resource.RLIMIT_FSIZE, (10, -1))
        study.close("failed")
        resource.setrlimit(resource.RLIMIT_FSIZE, (-1, -1))
        assert study.study.ask().number == 2
        assert "sqlalchemy" not in sys.modules
    """
    environment = os.environ | {"PYTHONPATH": str(REPOSITORY)}
    done = project.python(project.write("full.py", script), env=environment)
    assert done.stdout == "cannot write to sweeps/demo/journal.log: File too large\n"
    assert not done.stderr


def test_what_others_append_reaches_the_owner(project):
    with opened(project) as study:
        add_trial(study)
        load_study("sweeps/demo").enqueue_trial({"x": 0.25})
        assert objective(study.study.ask()) == 0.25


def test_a_reader_follows_a_rewrite_that_comes_in_the_middle_of_its_reading(project, monkeypatch):
    with opened(project) as study:
        add_trial(study)
        reader, close = load_study("sweeps/demo"), os.close

        def close_and_add_a_choice(descriptor):
            monkeypatch.setattr(os, "close", close)
            close(descriptor)
            study.study.ask().suggest_categorical("kind", ["c"])

        monkeypatch.setattr(os, "close", close_and_add_a_choice)
        assert reader.trials[0].params == study.study.trials[0].params
        assert reader.trials == study.study.trials
        assert reader.trials[1].params == {"kind": "c"}


def test_a_closed_study_stays_usable_and_can_be_pickled(project):
    with opened(project) as study:
        add_trial(study)
        copy = pickle.loads(pickle.dumps(study.study))
    study.study.enqueue_trial({"x": 0.0})
    study.study.optimize(objective, n_trials=2)
    copy.optimize(objective, n_trials=1)
    assert copy.trials == study.study.trials == load_study("sweeps/demo").trials
    assert (len(copy.trials), copy.best_value) == (4, 0.0)


def test_a_study_in_hand_outlives_its_folder_and_never_writes_to_a_successor(project):
    with opened(project) as first:
        x = add_trial(first)
    with opened(project, fresh=True) as second:
        for _ in range(3):
            add_trial(second)
    assert [trial.value for trial in first.study.trials] == [x]
    with pytest.raises(StorageError, match="another study has taken its place"):
        first.study.ask()
    shutil.rmtree("sweeps")
    assert first.study.best_value == x
