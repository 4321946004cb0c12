"""Where things are in a study folder."""

from __future__ import annotations

import os
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from sweeper.errors import FolderLost, StorageError
from sweeper_workers.protocol.job import LAUNCH_FILE

owned_folders: dict[Path, os.stat_result] = {}
"""The study folders that this process has locked, each with the identity of its lock file."""


@dataclass(frozen=True)
class TrialFolder:
    """The paths within `trials/NNNN`."""

    path: Path

    @property
    def files(self) -> Path:
        return self.path / "files"

    @property
    def checkpoints(self) -> Path:
        return self.path / "checkpoints"

    @property
    def log(self) -> Path:
        return self.path / "output.log"

    @property
    def metrics(self) -> Path:
        return self.path / "metrics.jsonl"

    @property
    def launch(self) -> Path:
        """The run and the environment of the latest attempt."""
        return self.path / LAUNCH_FILE


@dataclass(frozen=True)
class StudyFolder:
    """The paths within a study folder."""

    path: Path
    """An absolute path."""

    @property
    def manifest(self) -> Path:
        return self.path / "study.json"

    @property
    def journal(self) -> Path:
        return self.path / "journal.log"

    @property
    def sweep_log(self) -> Path:
        """What detached runs printed."""
        return self.path / "sweep.log"

    @property
    def modules(self) -> Path:
        """The user's own modules that trials import, by which an edit is noticed."""
        return self.path / "modules.json"

    @property
    def runs(self) -> Path:
        """For each run, its settings, its code and its libraries."""
        return self.path / "runs"

    @cached_property
    def lock(self) -> Path:
        return self.path / ".lock"

    @property
    def scratch(self) -> Path:
        """What only the current run needs. Trials on other machines can reach it."""
        return self.path / ".run"

    @property
    def owner(self) -> Path:
        return self.scratch / "owner"

    @property
    def heartbeat(self) -> Path:
        """The sweep touches this file for as long as it takes commands."""
        return self.scratch / "heartbeat"

    @property
    def commands(self) -> Path:
        """Where commands to the running sweep are left, and answered."""
        return self.scratch / "commands"

    @property
    def queue(self) -> Path:
        """A line for each of the run's jobs that waits in a cluster's queue."""
        return self.scratch / "queue"

    @property
    def stop_request(self) -> Path:
        return self.scratch / "stop"

    @property
    def trials(self) -> Path:
        return self.path / "trials"

    @property
    def confirmation(self) -> StudyFolder:
        """The study whose trials are the runs of this study's finalists on fresh seeds."""
        return StudyFolder(self.path / "confirmation")

    @property
    def is_confirmation(self) -> bool:
        parent = StudyFolder(self.path.parent)
        return self == parent.confirmation and parent.manifest.exists()

    def trial(self, number: int) -> TrialFolder:
        return TrialFolder(self.path.joinpath("trials", f"{number:04d}"))

    def is_lost(self) -> bool:
        """Whether this process has locked a folder that is no longer at this path."""
        if (locked := owned_folders.get(self.path)) is None:
            return False
        try:
            return not os.path.samestat(locked, self.lock.stat())
        except (FileNotFoundError, NotADirectoryError):
            return True
        except OSError:
            return False

    def check_not_lost(self) -> None:
        if self.is_lost():
            raise self._loss()

    def explain(self, error: OSError) -> StorageError:
        """An error of the system during a run, as one line with its cause."""
        if self.is_lost():
            return self._loss()
        what = f"cannot use {shown(Path(error.filename))}" if error.filename else "cannot go on"
        return StorageError(f"{what}: {error.strerror or error}")

    def _loss(self) -> FolderLost:
        return FolderLost(
            f"{shown(self.path)} was removed, moved or replaced while its sweep ran, so the sweep"
            " has stopped; if it was moved, it resumes from where it is now"
        )


def shown(path: Path) -> str:
    """A path as a person would type it here: relative, if it is below the working directory."""
    try:
        return str(path.relative_to(os.getcwd()))
    except (ValueError, OSError):
        return str(path)


def write_atomically(path: Path, content: bytes, *, durable: bool = False) -> None:
    """Readers see the old content or the new; with `durable`, after a power cut too."""
    _check_not_lost(path)
    partial = path.with_name(f".{path.name}.partial")
    try:
        with partial.open("wb") as file:
            file.write(content)
            if durable:
                file.flush()
                os.fsync(file.fileno())
        _check_not_lost(path)  # The sweep may have been suspended since the first check.
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def _check_not_lost(path: Path) -> None:
    for folder in owned_folders.keys() & path.parents:
        StudyFolder(folder).check_not_lost()
