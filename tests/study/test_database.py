import pickle
import socket
from pathlib import Path

import optuna
import pytest
from sqlalchemy.exc import OperationalError

from sweeper import load_study
from sweeper.access.reading import read_study, recall
from sweeper.errors import ConfigError, StorageError
from sweeper.storage import database as database_module
from tests.study.conftest import PASSWORD
from tests.study.staging import add_trial, contents, opened


def test_folders_that_share_a_study_and_a_seed_draw_their_own_values(project, database):
    with (
        opened(project, storage=database, seed=1, dir="a") as first,
        opened(project, storage=database, seed=1, dir="b") as second,
    ):
        assert add_trial(first) != add_trial(second)
    seen = read_study(Path("b"))
    assert (seen.spent, [bool(trial.folder) for trial in seen.trials]) == (1, [False, True])
    assert len(pickle.loads(pickle.dumps(first.study)).trials) == 2
    with (
        pytest.raises(ConfigError, match="direction: was minimize"),
        opened(project, storage=database, dir="c", direction="maximize"),
    ):
        pass
    assert not Path("c").exists()


def test_fresh_takes_a_new_name_and_keeps_it(project, database):
    with opened(project, storage=database, direction="maximize"):
        pass
    for fresh in (False, True, False):
        with opened(project, storage=database, fresh=fresh) as study:
            add_trial(study)
    assert (study.manifest.name, study.study.study_name, len(study.study.trials)) == (
        "demo",
        "demo-2",
        2,
    )
    assert len(load_study("sweeps/demo.old").trials) == 1
    with (
        pytest.raises(ConfigError, match="name: was demo-2, is now other"),
        opened(project, storage=database, name="other", dir="sweeps/demo"),
    ):
        pass


def test_a_write_whose_answer_was_lost_happens_once(project, monkeypatch):
    def lose_first_answer(name):
        real = getattr(optuna.storages.RDBStorage, name)

        def call(*arguments, **keywords):
            monkeypatch.setattr(optuna.storages.RDBStorage, name, real)
            real(*arguments, **keywords)
            raise OperationalError("commit", {}, OSError("the connection broke"))

        monkeypatch.setattr(optuna.storages.RDBStorage, name, call)

    with opened(project, storage="sqlite:///study.db") as study:
        for name in ("_create_new_trial", "_set_trial_param", "set_trial_state_values"):
            lose_first_answer(name)
        x = add_trial(study)
    assert [(trial.value, trial.params["x"]) for trial in study.study.trials] == [(x, x)]


@pytest.mark.parametrize(
    ("url", "told"),
    [
        ("sqlite:///nowhere/study.db", "nowhere does not exist"),
        ("sqlite://", "names no file"),
        ("sqlite:///train.py", "not a database"),
        ("nosuch://me:{password}@127.0.0.1:{port}/db", "cannot be opened"),
        ("mysql+mariadbconnector://me:{password}@127.0.0.1:{port}/db", "needs a driver"),
    ],
)
def test_a_storage_that_cannot_be_opened_leaves_no_folder(project, monkeypatch, url, told):
    monkeypatch.setattr(database_module, "_FIRST_RETRIES", 0)
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        url = url.format(password=PASSWORD, port=closed.getsockname()[1])
        with pytest.raises(ConfigError, match=told) as error, opened(project, storage=url):
            pass
    assert PASSWORD not in str(error.value)
    assert not Path("sweeps/demo").exists()


@pytest.mark.slow
def test_the_password_comes_from_the_config_or_the_environment(project, postgres, monkeypatch):
    url = postgres.new_database()
    with opened(project, storage=url) as study:
        add_trial(study)
    assert PASSWORD.encode() not in b"".join(contents("sweeps").values())
    monkeypatch.setenv("SWEEPER_STORAGE", "sqlite:///another.db")
    assert recall(study.folder, {}).settings.storage == url

    Path("demo.yaml").unlink()
    monkeypatch.delenv("SWEEPER_STORAGE")
    with pytest.raises(ConfigError, match="set SWEEPER_STORAGE"):
        load_study("sweeps/demo")
    monkeypatch.setenv("SWEEPER_STORAGE", url)
    assert len(load_study("sweeps/demo").trials) == 1


@pytest.mark.slow
def test_a_lost_database_is_an_error_until_it_is_back(project, postgres, monkeypatch):
    monkeypatch.setattr(database_module, "PATIENCE", 0.5)
    with opened(project, storage=postgres.new_database()) as study:
        add_trial(study)
        postgres.stop()
        with pytest.raises(StorageError, match=r"sweeper:\*\*\*@127.* is lost: ") as error:
            study.study.get_trials()
        assert PASSWORD not in str(error.value)
    postgres.start()
    assert len(study.study.trials) == 1
