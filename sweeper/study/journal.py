"""A journal in Optuna's file format that survives a kill at any byte.

Optuna's own backend takes a lock file, which a kill leaves behind, and syncs on every report.
This one appends each entry with one write, and syncs when a trial ends.
"""

from __future__ import annotations

import io
import json
import os
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from optuna.storages import JournalStorage
from optuna.storages.journal import BaseJournalBackend

from sweeper.errors import ConfigError, StorageError
from sweeper.study.internals import LinearJournalStorage
from sweeper.study.layout import shown
from sweeper_workers.system import files

_encode = json.JSONEncoder(separators=(",", ":")).encode
_APPEND = os.O_RDWR | os.O_APPEND


class Journal(BaseJournalBackend):
    """Anybody may read it and append to it. Only the folder's owner keeps it open and mends it."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._descriptor: int | None = None
        self._first_line = b""
        self._lines = 0
        self._offset = 0

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_descriptor": None}

    def load(self) -> JournalStorage:
        try:
            return LinearJournalStorage(self)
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

    def read_logs(self, log_number_from: int) -> Iterable[dict[str, Any]]:
        if log_number_from < self._lines:
            self._lines = self._offset = 0
        try:
            if self._descriptor is not None:
                text = _read_from(self._descriptor, self._offset)
            else:
                with self._opened(os.O_RDONLY) as descriptor:
                    text = _read_from(descriptor, self._offset)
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

    def _entries(self, text: bytes, first: int) -> Iterator[dict[str, Any]]:
        for line in io.BytesIO(text):
            if not line.endswith(b"\n"):
                return
            try:
                entry = json.loads(line.decode())
            except (ValueError, RecursionError):
                raise StorageError(self._damage(ahead=1)) from None
            self._first_line = self._first_line or line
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
