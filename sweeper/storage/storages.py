"""Opens whichever storage the settings name, and knows what each kind can hold."""

from __future__ import annotations

from contextlib import ExitStack
from pathlib import Path

import optuna
from optuna.distributions import BaseDistribution
from optuna.storages import BaseStorage, InMemoryStorage, RDBStorage
from optuna.storages.journal import JournalFileBackend

from sweeper.config.secrets import hide_password
from sweeper.storage.internals import database_behind, storage_of
from sweeper.storage.journal import FolderStorage, Journal
from sweeper.study.changes import HOLD_NEW_CHOICES
from sweeper.study.layout import StudyFolder
from sweeper.study.manifest import Location
from sweeper_workers.protocol.messages import MAX_STEP


def open_storage(
    given: str | BaseStorage | None, folder: StudyFolder, cwd: Path, held: ExitStack
) -> BaseStorage:
    """Open a storage for the run that owns the folder. None means the folder's own journal.

    `held` gives back descriptors and connections when it closes. The storage stays usable.
    """
    if given is None:
        journal = Journal(folder.journal)
        storage = journal.load()
        held.callback(journal.release)
        journal.take_over()
        return storage
    if not isinstance(given, str | RDBStorage):
        return given
    # SQLAlchemy is slow to import.
    from sweeper.storage.database import Database, connect

    if isinstance(given, RDBStorage):
        return Database(given, given.url)
    database = connect(given, cwd, create=True)
    held.callback(database.release)
    return database


def location_of(storage: str | BaseStorage | None) -> Location:
    if storage is None:
        return Location(kind="folder")
    if isinstance(storage, str):
        return Location(kind="database", address=hide_password(storage))
    if database := database_behind(storage):
        return location_of(database.url)
    if isinstance(backend := getattr(storage, "_backend", None), JournalFileBackend):
        return Location(kind="journal", address=str(Path(backend._file_path).absolute()))
    return Location(kind="memory" if isinstance(storage, InMemoryStorage) else "other")


def step_limit(study: optuna.Study) -> int:
    """The largest step that can be reported. Optuna's column has 32 bits, except in SQLite."""
    database = database_behind(storage_of(study))
    return 2**31 - 1 if database and database.engine.name != "sqlite" else MAX_STEP


def can_change_choices(storage: BaseStorage) -> bool:
    if isinstance(storage, FolderStorage):
        return storage.is_owner
    return location_of(storage).kind in HOLD_NEW_CHOICES


def set_param(
    storage: BaseStorage, trial_id: int, name: str, value: float, distribution: BaseDistribution
) -> None:
    """Like `set_trial_param`, but the choices may differ from those of earlier trials.

    Sweeper's own storages allow that already. Optuna's database and memory storages keep each
    trial's own choices, so only their check is in the way.
    """
    try:
        storage.set_trial_param(trial_id, name, value, distribution)
    except ValueError as error:
        if "does not support dynamic value space" not in str(error):
            raise
        if isinstance(storage, InMemoryStorage):
            study_id, _ = storage._trial_id_to_study_id_and_number[trial_id]
            del storage._studies[study_id].param_distribution[name]
            storage.set_trial_param(trial_id, name, value, distribution)
        elif database := database_behind(storage):
            # The last argument is what Optuna checks the distribution against.
            database._set_trial_param(trial_id, name, value, distribution, distribution)
        else:
            raise
