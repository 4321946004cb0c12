"""Locks a study's folder so that it has one owner, and tells other processes who that is.

There are two locks, and both end with their holder. Sweeps that start compete for the first.
Readers probe only the second, which the owner takes before anybody can see it, so a reader never
gets in the owner's way.
"""

from __future__ import annotations

import os
import re
import shutil
import socket
import time
from contextlib import suppress
from pathlib import Path

import psutil

from sweeper.errors import ConfigError
from sweeper.study.layout import StudyFolder, owned_folders, shown
from sweeper_workers.system import files

_PATIENCE = 2.0
"""How long to wait for a holder of the lock to write down who it is, or to release it."""

_LONGEST_SILENCE = 30.0
"""A sweep whose heartbeat is older is suspended. This allows for the clocks of two machines."""

_held: set[FolderLock] = set()


class InUse(ConfigError):
    """Another coordinator has the folder."""


class FolderLock:
    """Makes the folder, and gives it an empty scratch folder for as long as it is held."""

    def __init__(self, folder: StudyFolder, *, announce: bool = True) -> None:
        """Without `announce`, the study does not read as running, and a start waits a moment."""
        self.folder = folder
        self._descriptors: list[int] = []
        self._owned: os.stat_result | None = None
        _held.add(self)
        try:
            self._take()
            self._owned = owned_folders[folder.path] = os.fstat(self._descriptors[0])
            if announce:
                self._announce()
        except BaseException:
            self._let_go()
            raise

    def release(self) -> None:
        if self in _held:
            if not self.folder.is_lost():
                shutil.rmtree(self.folder.scratch, ignore_errors=True)
            self._let_go()

    def move_folder(self, target: Path) -> None:
        """Rename the folder, and release the lock."""
        try:
            self.folder.path.rename(target)
        except PermissionError:
            # Windows moves no folder that has an open file in it.
            self._let_go()
            self.folder.path.rename(target)
        self.folder = StudyFolder(target)
        self.release()

    def _take(self) -> None:
        deadline = time.monotonic() + _PATIENCE
        while not self._try_to_take():
            if (owner := owner_of(self.folder)) or time.monotonic() > deadline:
                where = shown(self.folder.path)
                raise InUse(
                    f"{where} is in use by {owner or 'another sweep'}; wait for it, end it with"
                    f" `sweep stop {where}`, or use another `name`"
                )
            time.sleep(0.02)

    def _try_to_take(self) -> bool:
        self.folder.path.mkdir(parents=True, exist_ok=True)
        descriptor = self._open(self.folder.lock)
        with suppress(FileNotFoundError):
            # The last holder may have moved the folder aside, with the file that was opened here.
            if files.try_lock(descriptor) and os.path.samestat(
                os.fstat(descriptor), self.folder.lock.stat()
            ):
                return True
        os.close(self._descriptors.pop())
        return False

    def _announce(self) -> None:
        shutil.rmtree(self.folder.scratch, ignore_errors=True)
        self.folder.scratch.mkdir(exist_ok=True)
        unseen = self.folder.owner.with_suffix(".new")
        descriptor = self._open(unseen)
        files.try_lock(descriptor)
        since = time.strftime("%Y-%m-%d %H:%M:%S")
        owner = f"process {os.getpid()} on {socket.gethostname()}, since {since}"
        os.write(descriptor, owner.encode())
        files.link_or_move(unseen, self.folder.owner)

    def _open(self, path: Path) -> int:
        self._descriptors.append(files.open_to_append(path))
        return self._descriptors[-1]

    def _let_go(self) -> None:
        _held.discard(self)
        for path, owned in list(owned_folders.items()):
            if owned is self._owned:
                del owned_folders[path]
        while self._descriptors:
            with suppress(OSError):
                os.close(self._descriptors.pop())


def owner_of(folder: StudyFolder) -> str | None:
    """The coordinator that has the folder now, in words."""
    try:
        with folder.owner.open("rb") as file:
            if files.try_lock(file.fileno(), shared=True):
                return None
            return file.read().decode(errors="replace")
    except OSError:
        return None


def suspension_of(folder: StudyFolder) -> str | None:
    """For a sweep that has the folder but stands still, as after Ctrl-Z: what to tell the user."""
    if not (owner := owner_of(folder)) or not (_is_stopped_here(owner) or _is_silent(folder)):
        return None
    return (
        f"The sweep is suspended, and takes no command until {owner.partition(',')[0]} goes on, as"
        " with `fg` or `kill -CONT`."
    )


def _is_stopped_here(owner: str) -> bool:
    here = re.match(rf"process (\d+) on {re.escape(socket.gethostname())},", owner)
    with suppress(psutil.Error):
        return bool(here and psutil.Process(int(here[1])).status() == psutil.STATUS_STOPPED)
    return False


def _is_silent(folder: StudyFolder) -> bool:
    # Opening a file makes NFS ask for its time anew.
    with suppress(OSError), folder.heartbeat.open("rb") as file:
        return time.time() - os.fstat(file.fileno()).st_mtime > _LONGEST_SILENCE
    return False


def _let_go_in_child() -> None:
    """A callback's forked child would otherwise keep the folder after the coordinator's death."""
    for lock in list(_held):
        lock._let_go()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_let_go_in_child)
