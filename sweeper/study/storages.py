"""Opens whichever storage the settings name."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import optuna
from optuna.storages import BaseStorage, InMemoryStorage, RDBStorage

from sweeper.config.secrets import hide_password
from sweeper.study.internals import address_of, storage_of
from sweeper.study.journal import Journal
from sweeper.study.layout import StudyFolder
from sweeper.study.manifest import Location


@dataclass(frozen=True)
class OpenStorage:
    storage: BaseStorage
    location: Location
    release: Callable[[], None] = lambda: None
    """Gives back descriptors and connections. The storage stays usable."""


def open_storage(given: str | BaseStorage | None, folder: StudyFolder, cwd: Path) -> OpenStorage:
    """For the folder's owner."""
    if given is None:
        journal = Journal(folder.journal)
        storage = journal.load()
        journal.take_over()
        return OpenStorage(storage, Location(kind="folder"), journal.release)
    if not isinstance(given, str | RDBStorage):
        return OpenStorage(given, location_of(given))
    # SQLAlchemy is slow to import.
    from sweeper.study.database import Database, connect

    if isinstance(given, RDBStorage):
        return OpenStorage(Database(given, given.url), location_of(given))
    database = connect(given, cwd, create=True)
    return OpenStorage(database, location_of(given), database.release)


def lent_by(study: optuna.Study) -> OpenStorage:
    storage = storage_of(study)
    return OpenStorage(storage, location_of(storage))


def location_of(storage: str | BaseStorage) -> Location:
    address = storage if isinstance(storage, str) else address_of(storage)
    if isinstance(address, str):
        return Location(kind="database", address=hide_password(address))
    if address:
        return Location(kind="journal", address=str(address))
    return Location(kind="memory" if isinstance(storage, InMemoryStorage) else "other")
