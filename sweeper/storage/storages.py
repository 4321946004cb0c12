"""Opens whichever storage the settings name, and knows what each kind can hold."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import optuna
from optuna.distributions import BaseDistribution
from optuna.storages import BaseStorage, InMemoryStorage, RDBStorage

from sweeper.config.secrets import hide_password
from sweeper.storage.internals import address_of, database_behind, storage_of
from sweeper.storage.journal import FolderStorage, Journal
from sweeper.study.changes import HOLD_NEW_CHOICES
from sweeper.study.layout import StudyFolder
from sweeper.study.manifest import Location
from sweeper_workers.protocol.messages import MAX_STEP


@dataclass(frozen=True)
class OpenStorage:
    storage: BaseStorage
    location: Location
    release: Callable[[], None] = lambda: None
    """Gives back descriptors and connections. The storage stays usable."""


def open_storage(given: str | BaseStorage | None, folder: StudyFolder, cwd: Path) -> OpenStorage:
    """Open a storage for the run that owns the folder. None means the folder's own journal."""
    if given is None:
        journal = Journal(folder.journal)
        storage = journal.load()
        journal.take_over()
        return OpenStorage(storage, Location(kind="folder"), journal.release)
    if not isinstance(given, str | RDBStorage):
        return OpenStorage(given, location_of(given))
    # SQLAlchemy is slow to import.
    from sweeper.storage.database import Database, connect

    if isinstance(given, RDBStorage):
        return OpenStorage(Database(given, given.url), location_of(given))
    database = connect(given, cwd, create=True)
    return OpenStorage(database, location_of(given), database.release)


def users_storage(study: optuna.Study) -> OpenStorage:
    """The storage of a study that the user passed as `study=`, which stays theirs to close."""
    storage = storage_of(study)
    return OpenStorage(storage, location_of(storage))


def location_of(storage: str | BaseStorage) -> Location:
    address = storage if isinstance(storage, str) else address_of(storage)
    if isinstance(address, str):
        return Location(kind="database", address=hide_password(address))
    if address:
        return Location(kind="journal", address=str(address))
    return Location(kind="memory" if isinstance(storage, InMemoryStorage) else "other")


def step_limit(study: optuna.Study) -> int:
    """The largest step that can be reported. Optuna's column has 32 bits, except in SQLite."""
    database = database_behind(storage_of(study))
    return 2**31 - 1 if database and database.engine.name != "sqlite" else MAX_STEP


def can_change_choices(storage: BaseStorage) -> bool:
    if isinstance(storage, FolderStorage):
        return storage.is_owner
    return bool(database_behind(storage)) or location_of(storage).kind in HOLD_NEW_CHOICES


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
