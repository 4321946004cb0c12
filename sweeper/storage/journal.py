"""A journal in Optuna's file format that survives a kill at any byte.

Optuna's own backend takes a lock file, which a kill leaves behind, and syncs on every report.
This one appends each entry with one write, and syncs when a trial ends.
"""

from __future__ import annotations

import copy
import io
import json
import os
import time
import uuid
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import cached_property, partial
from pathlib import Path
from typing import Any

from optuna.distributions import (
    BaseDistribution,
    CategoricalDistribution,
    distribution_to_json,
    json_to_distribution,
)
from optuna.storages import JournalStorage
from optuna.storages.journal import BaseJournalBackend
from optuna.storages.journal._storage import JournalStorageReplayResult
from optuna.trial import FrozenTrial
from pydantic_core import from_json

from sweeper.errors import ConfigError, StorageError
from sweeper.study.layout import shown, write_atomically
from sweeper_workers.system import files

_encode = json.JSONEncoder(separators=(",", ":")).encode
_APPEND = os.O_RDWR | os.O_APPEND


class _Rewritten(Exception):
    """The owner has rewritten the journal, so it must be read again from its start."""


class Journal(BaseJournalBackend):
    """A journal file, as a backend of Optuna's `JournalStorage`.

    Any process may read it and append to it. Only the folder's owner keeps it open and repairs it.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        self._descriptor: int | None = None
        self._first_line = b""
        self._last_line = b""
        self._lines = 0
        self._offset = 0

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_descriptor": None}

    def load(self) -> FolderStorage:
        try:
            return FolderStorage(self)
        except (AssertionError, AttributeError, LookupError, TypeError, ValueError):
            raise ConfigError(self._damage()) from None
        except StorageError as error:
            raise ConfigError(str(error)) from None

    def take_over(self) -> None:
        """Cuts off a torn tail. Call it after `load`, which has found the rest to be whole."""
        self._descriptor = files.open_to_append(self.path)
        tail = _read_from(self._descriptor, self._offset)
        if torn := len(tail.rpartition(b"\n")[2]):
            os.ftruncate(self._descriptor, self._offset + len(tail) - torn)

    def release(self) -> None:
        descriptor, self._descriptor = self._descriptor, None
        if descriptor is not None:
            with suppress(OSError):
                os.fsync(descriptor)
            with suppress(OSError):
                os.close(descriptor)

    @property
    def is_owner(self) -> bool:
        return self._descriptor is not None

    def rewrite(self, edit: Callable[[bytes], bytes]) -> None:
        """Replace the file with one whose lines have been edited. A kill leaves either whole."""
        assert self._descriptor is not None
        try:
            # Opening it checks that the file at this path is still this journal.
            with self._opened(os.O_RDONLY) as old:
                text = _read_from(old, 0)
                write_atomically(self.path, b"".join(map(edit, io.BytesIO(text))), durable=True)
                files.sync(self.path.parent)
                self.release()
                self._descriptor = files.open_to_append(self.path)
                _append(self._descriptor, _read_from(old, len(text)), durable=False)
        except OSError as error:
            raise StorageError(f"cannot write to {shown(self.path)}: {error.strerror}") from None
        self._lines = self._offset = 0
        self._first_line = b""  # It may have been edited too, and is read again.

    def read_logs(self, log_number_from: int) -> Iterable[dict[str, Any]]:
        if log_number_from < self._lines:
            self._lines = self._offset = 0
        try:
            if self._descriptor is not None:
                text = _read_from(self._descriptor, self._offset)
            else:
                text = self._read_unless_rewritten()
        except OSError as error:
            # A study in hand stays readable when its folder is moved or deleted.
            if isinstance(error, FileNotFoundError) and (log_number_from or not self._first_line):
                return ()
            raise StorageError(f"cannot read {shown(self.path)}: {error.strerror}") from None
        return self._entries(text, log_number_from) if text else ()

    def append_logs(self, logs: list[dict[str, Any]]) -> None:
        text = "".join(f"{_encode(log)}\n" for log in logs).encode()
        durable = any("datetime_complete" in log or "study_name" in log for log in logs)
        try:
            if self._descriptor is not None:
                _append(self._descriptor, text, durable)
            else:
                with self._opened(_APPEND) as descriptor:
                    self._refuse_torn_tail(descriptor)
                    _append(descriptor, text, durable)
        except OSError as error:
            # If the write could not be taken back either, the next one must look at the tail.
            self.release()
            raise StorageError(f"cannot write to {shown(self.path)}: {error.strerror}") from None

    def _read_unless_rewritten(self) -> bytes:
        """The check and the new text come from one read, so that no rewrite falls between them."""
        known = self._last_line if self._offset else b""
        with self._opened(os.O_RDONLY) as descriptor:
            text = _read_from(descriptor, self._offset - len(known))
        if not text.startswith(known):
            raise _Rewritten
        return text[len(known) :]

    def _entries(self, text: bytes, first: int) -> Iterator[dict[str, Any]]:
        for line in io.BytesIO(text):
            if not line.endswith(b"\n"):
                return
            try:
                entry = _decode(line)
            except (ValueError, RecursionError):
                raise StorageError(self._damage(ahead=1)) from None
            self._first_line = self._first_line or line
            self._last_line = line
            self._lines += 1
            self._offset += len(line)
            if self._lines > first:
                yield entry

    @contextmanager
    def _opened(self, flags: int) -> Iterator[int]:
        descriptor = os.open(self.path, flags | files.BINARY)
        try:
            # The first line holds a random id, which tells this study from one that took its place.
            if os.read(descriptor, len(self._first_line)) != self._first_line:
                raise FileNotFoundError(0, "another study has taken its place")
            yield descriptor
        finally:
            os.close(descriptor)

    def _refuse_torn_tail(self, descriptor: int) -> None:
        for _ in range(50):
            if _read_from(descriptor, self._offset)[-1:] in (b"", b"\n"):
                return
            time.sleep(0.01)  # Somebody may be in the middle of a write.
        raise StorageError(
            f"{shown(self.path)} ends in a line that a kill tore; start the sweep again to mend it"
        )

    def _damage(self, ahead: int = 0) -> str:
        line = self._lines + ahead
        return (
            f"{shown(self.path)}:{line}: the journal is damaged here, and was left as it is;"
            f" restore it from a copy, or delete line {line} and all after it to go on from there"
        )


class _LinearReplay(JournalStorageReplayResult):
    """Optuna's replay, without the copying of all reports that makes a long trial quadratic."""

    @cached_property
    def _accepted(self) -> dict[tuple[int, str, str], BaseDistribution]:
        """Distributions by study, name and JSON. Parsing each anew takes a third of a replay."""
        return {}

    def _apply_set_trial_param(self, log: dict[str, Any]) -> None:
        trial_id, name = log["trial_id"], log["param_name"]
        if not self._trial_exists_and_updatable(trial_id, log):
            return
        key = self._trial_id_to_study_id[trial_id], name, log["distribution"]
        before = self._trials[trial_id]
        if distribution := self._accepted.get(key):
            value = distribution.to_external_repr(log["param_value_internal"])
            trial = self._replace_with_copy(trial_id)
            trial.params = {**before.params, name: value}
            trial.distributions = {**before.distributions, name: distribution}
        else:
            super()._apply_set_trial_param(log)
            if self._trials[trial_id] is not before:
                self._accepted[key] = self._trials[trial_id].distributions[name]

    def _apply_set_trial_intermediate_value(self, log: dict[str, Any]) -> None:
        if self._trial_exists_and_updatable(log["trial_id"], log):
            reports = self._trials[log["trial_id"]].intermediate_values
            reports[log["step"]] = log["intermediate_value"]

    def _apply_set_trial_system_attr(self, log: dict[str, Any]) -> None:
        if self._trial_exists_and_updatable(log["trial_id"], log):
            trial = self._replace_with_copy(log["trial_id"])
            trial.system_attrs = {**trial.system_attrs, **log["system_attr"]}

    def _replace_with_copy(self, trial_id: int) -> FrozenTrial:
        """Whoever holds the trial must not see it change. `copy.copy` is several times slower."""
        trial = object.__new__(FrozenTrial)
        vars(trial).update(vars(self._trials[trial_id]))
        self._trials[trial_id] = trial
        return trial


class FolderStorage(JournalStorage):
    """The storage over a study folder's journal. In it, a parameter's choices can change.

    Optuna drops a parameter from a journal if its choices differ from those of the first trial. So
    all entries list every choice that the parameter has ever had, and the journal stays one that
    Optuna and its dashboard read in full. New choices go at the end, which keeps each stored index.
    """

    _backend: Journal

    @property
    def is_owner(self) -> bool:
        return self._backend.is_owner

    def set_trial_param(
        self,
        trial_id: int,
        param_name: str,
        param_value_internal: float,
        distribution: BaseDistribution,
    ) -> None:
        if isinstance(distribution, CategoricalDistribution) and self.is_owner:
            listed = self._list_choices(trial_id, param_name, distribution)
            if listed != distribution:
                choice = distribution.to_external_repr(param_value_internal)
                param_value_internal, distribution = listed.to_internal_repr(choice), listed
        super().set_trial_param(trial_id, param_name, param_value_internal, distribution)

    def _list_choices(
        self, trial_id: int, name: str, wanted: CategoricalDistribution
    ) -> CategoricalDistribution:
        """Make the journal list the wanted choices too. Returns all that it lists."""
        with self._thread_lock:
            replay = self._replay_result
            ids = replay._study_id_to_trial_ids[replay._trial_id_to_study_id[trial_id]]
            drawn = (replay._trials[each].distributions for each in ids)
            listed = next((each[name] for each in drawn if name in each), wanted)
        if not isinstance(listed, CategoricalDistribution) or listed == wanted:
            return wanted
        if not (new := [choice for choice in wanted.choices if not _lists(listed, choice)]):
            return listed
        extended = copy.copy(listed)
        extended.choices = (*listed.choices, *new)
        self.edit_entries(partial(_replace_distribution, name, listed, extended))
        return extended

    def edit_entries(self, edit: Callable[[dict[str, Any]], None]) -> None:
        """Rewrite the journal. `edit` is called with each entry, and may change or empty it."""

        def edited(line: bytes) -> bytes:
            if not line.endswith(b"\n"):
                return line
            entry = json.loads(line)
            before = _encode(entry)
            edit(entry)
            if not entry:
                return b""
            return line if (after := _encode(entry)) == before else f"{after}\n".encode()

        with self._thread_lock:
            self._backend.rewrite(edited)
            self._replay_anew()
            self._sync_with_backend()

    def _sync_with_backend(self) -> None:
        self._replay_result.__class__ = _LinearReplay
        try:
            super()._sync_with_backend()
        except _Rewritten:
            self._replay_anew()
            super()._sync_with_backend()

    def _replay_anew(self) -> None:
        # Under its old id, the replay would raise again for each entry that it once refused.
        self._worker_id_prefix = f"{uuid.uuid4()}-"
        self._replay_result = type(self._replay_result)(self._worker_id_prefix)


def _lists(distribution: CategoricalDistribution, choice: Any) -> bool:
    try:
        distribution.to_internal_repr(choice)
    except ValueError:
        return False
    return True


def _replace_distribution(
    name: str, old: BaseDistribution, new: BaseDistribution, entry: dict[str, Any]
) -> None:
    if entry.get("param_name") == name:
        holder, key = entry, "distribution"
    else:
        holder, key = entry.get("distributions", {}), name
    if key in holder and json_to_distribution(holder[key]) == old:
        holder[key] = distribution_to_json(new)


def _decode(line: bytes) -> Any:
    """Pydantic's parser takes a third of the time, but refuses half of a surrogate pair."""
    try:
        return from_json(line)
    except ValueError:
        return json.loads(line.decode())


def _read_from(descriptor: int, offset: int) -> bytes:
    missing = os.lseek(descriptor, 0, os.SEEK_END) - offset
    if missing <= 0:
        return b""
    os.lseek(descriptor, offset, os.SEEK_SET)
    text = b""
    while len(text) < missing and (part := os.read(descriptor, missing - len(text))):
        text += part
    return text


def _append(descriptor: int, text: bytes, durable: bool) -> None:
    """All of the text is written, or none."""
    written = 0
    try:
        while written < len(text):
            written += os.write(descriptor, text[written:])
        if durable:
            os.fsync(descriptor)
    except OSError:
        if written:
            os.ftruncate(descriptor, os.lseek(descriptor, 0, os.SEEK_CUR) - written)
        raise
