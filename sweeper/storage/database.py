"""An SQL storage that waits for a database that has gone away, and never shows its password."""

from __future__ import annotations

import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from optuna.distributions import BaseDistribution
from optuna.exceptions import StorageInternalError, UpdateFinishedTrialError
from optuna.storages import BaseStorage, RDBStorage, get_storage
from optuna.trial import FrozenTrial
from sqlalchemy import exc
from sqlalchemy.engine import URL, make_url

from sweeper.config.secrets import hide_password, scrub
from sweeper.errors import ConfigError, StorageError
from sweeper.storage.internals import id_of, store_reports
from sweeper.storage.storages import set_param

PATIENCE = 30.0
_PAUSE = 0.25
_FIRST_RETRIES = 12
"""Retries when connecting. The URL may simply be wrong, but jobs can also race to make tables."""

# Without these, a server that vanishes from the network blocks a call for a quarter of an hour.
_LIBPQ_LIMITS = {"connect_timeout": "10", "keepalives_idle": "10", "tcp_user_timeout": "20000"}
_ERRORS = (exc.SQLAlchemyError, StorageInternalError)


def _retried(name: str) -> Any:
    def method(self: Database, /, *args: Any, **kwargs: Any) -> Any:
        return self._call(lambda: getattr(self._storage, name)(*args, **kwargs))

    return method


class Database(BaseStorage):
    """Optuna's SQL storage, with each call tried again for a while if the database is away."""

    def __init__(self, storage: RDBStorage, url: str) -> None:
        self.url = url
        self._backend = storage
        self._storage = get_storage(storage)
        self._lost = False

    create_new_study = _retried("create_new_study")
    delete_study = _retried("delete_study")
    get_all_studies = _retried("get_all_studies")
    get_all_trials = _retried("get_all_trials")
    get_best_trial = _retried("get_best_trial")
    get_study_directions = _retried("get_study_directions")
    get_study_id_from_name = _retried("get_study_id_from_name")
    get_study_name_from_id = _retried("get_study_name_from_id")
    get_study_system_attrs = _retried("get_study_system_attrs")
    get_study_user_attrs = _retried("get_study_user_attrs")
    get_trial = _retried("get_trial")
    get_trial_id_from_study_id_trial_number = _retried("get_trial_id_from_study_id_trial_number")
    set_study_system_attr = _retried("set_study_system_attr")
    set_study_user_attr = _retried("set_study_user_attr")
    set_trial_intermediate_value = _retried("set_trial_intermediate_value")
    set_trial_state_values = _retried("set_trial_state_values")
    set_trial_system_attr = _retried("set_trial_system_attr")
    set_trial_user_attr = _retried("set_trial_user_attr")

    def create_new_trial(self, study_id: int, template_trial: FrozenTrial | None = None) -> int:
        tried = False

        def create() -> int:
            nonlocal tried
            # The last try may have made the trial, with only its answer lost.
            if tried and template_trial and template_trial.datetime_start:
                for trial in self._storage.get_all_trials(study_id, deepcopy=False):
                    if trial.datetime_start == template_trial.datetime_start:
                        return id_of(trial)
            tried = True
            return self._storage.create_new_trial(study_id, template_trial)

        return int(self._call(create))

    def set_trial_param(
        self,
        trial_id: int,
        param_name: str,
        param_value_internal: float,
        distribution: BaseDistribution,
    ) -> None:
        param = trial_id, param_name, param_value_internal, distribution
        self._call(lambda: set_param(self._storage, *param))

    def add_reports(self, trial_id: int, reports: Mapping[int, float]) -> None:
        self._call(lambda: store_reports(self._backend, trial_id, reports))

    def release(self) -> None:
        """Closes the connections. A later call makes a new one."""
        self._backend.engine.dispose()

    def _call(self, call: Callable[[], Any]) -> Any:
        # Once it is given up, shutting down must not wait all over again for each trial.
        deadline = time.monotonic() + (0 if self._lost else PATIENCE)
        retrying = False
        while True:
            try:
                result = call()
            except UpdateFinishedTrialError:
                if not retrying:
                    raise
                result = True  # The first try ended the trial, and only its answer was lost.
            except _ERRORS as error:
                if not _may_pass(error):
                    raise StorageError(_describe("refuses a request", self.url, error)) from None
                if time.monotonic() >= deadline:
                    self._lost = True
                    raise StorageError(_describe("is lost", self.url, error)) from None
                retrying = True
                time.sleep(_PAUSE)
                continue
            self._lost = False
            return result


def connect(url: str, cwd: Path, *, create: bool) -> Database:
    """A relative SQLite path is below `cwd`. Without `create`, nothing is written."""
    deadline, retries = time.monotonic() + PATIENCE, _FIRST_RETRIES
    while True:
        try:
            address = _completed(make_url(url), cwd, create).render_as_string(hide_password=False)
            return Database(RDBStorage(address, skip_table_creation=not create), url)
        except ImportError as error:
            raise ConfigError(
                _describe("needs a driver", url, error) + "; install it with pip"
            ) from None
        # Drivers raise what they like for a bad URL, and may quote it.
        except Exception as error:
            is_last_try = not retries or time.monotonic() >= deadline
            if is_last_try or not isinstance(_root(error), exc.DBAPIError):
                raise ConfigError(_describe("cannot be opened", url, error)) from None
        retries -= 1
        time.sleep(_PAUSE)


def _completed(url: URL, cwd: Path, create: bool) -> URL:
    if url.drivername in ("postgresql", "postgresql+psycopg", "postgresql+psycopg2"):
        return url.set(query={**_LIBPQ_LIMITS, **url.query})
    if url.get_backend_name() == "sqlite" and "uri" not in url.query:
        if url.database in (None, "", ":memory:"):
            raise ValueError("it names no file, so nothing would be kept")
        file = cwd / str(url.database)
        if not (needed := file.parent if create else file).exists():
            raise FileNotFoundError(f"{needed} does not exist")
        return url.set(database=str(file))
    return url


def _root(error: BaseException) -> BaseException:
    """The driver's own error, which Optuna wraps in a guess at the cause."""
    is_wrapper = isinstance(error, StorageInternalError | ImportError)
    return (error.__cause__ or error) if is_wrapper else error


def _may_pass(error: BaseException) -> bool:
    root = _root(error)
    passing = (exc.OperationalError, exc.InterfaceError, exc.TimeoutError)
    return isinstance(root, passing) or getattr(root, "connection_invalidated", False)


def _describe(what: str, url: str, error: BaseException) -> str:
    root = _root(error)
    cause = scrub(str(getattr(root, "orig", root)), url).strip().partition("\n")[0]
    return f"the storage {hide_password(url)} {what}: {cause}"
