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


def _entry(name: str) -> cached_property[Path]:
    """An attribute that gives the path of this entry in its object's folder."""
    return cached_property(lambda folder: folder.path / name)


@dataclass(frozen=True)
class TrialFolder:
    """The paths within `trials/NNNN`."""

    path: Path

    files = _entry("files")
    checkpoints = _entry("checkpoints")
    log = _entry("output.log")
    metrics = _entry("metrics.jsonl")
    launch = _entry(LAUNCH_FILE)
    """The run and the environment of the latest attempt."""


@dataclass(frozen=True)
class RunFolder:
    """The paths within `runs/NAME`."""

    path: Path

    record = _entry("run.json")
    patch = _entry("changes.patch")


@dataclass(frozen=True)
class StudyFolder:
    """The paths within a study folder."""

    path: Path
    """An absolute path."""

    manifest = _entry("study.json")
    journal = _entry("journal.log")
    trials = _entry("trials")
    lock = _entry(".lock")
    sweep_log = _entry("sweep.log")
    """What detached runs printed."""
    modules = _entry("modules.json")
    """The user's own modules that trials import, by which an edit is noticed."""
    runs = _entry("runs")
    """For each run, its settings, its code and its libraries."""

    scratch = _entry(".run")
    """What only the current run needs. Trials on other machines can reach it."""
    owner = _entry(".run/owner")
    stop_request = _entry(".run/stop")
    heartbeat = _entry(".run/heartbeat")
    """The sweep touches this file for as long as it takes commands."""
    commands = _entry(".run/commands")
    """Where commands to the running sweep are left, and answered."""
    queue = _entry(".run/queue")
    """A line for each of the run's jobs that waits in a cluster's queue."""

    @property
    def confirmation(self) -> StudyFolder:
        """The study whose trials are the runs of this study's finalists on fresh seeds."""
        return StudyFolder(self.path / "confirmation")

    @property
    def is_confirmation(self) -> bool:
        parent = StudyFolder(self.path.parent)
        return self == parent.confirmation and parent.manifest.exists()

    @property
    def search(self) -> StudyFolder:
        """This study, or for a confirmation the study whose finalists it runs."""
        return StudyFolder(self.path.parent) if self.is_confirmation else self

    def run(self, name: str) -> RunFolder:
        """A confirmation's runs are recorded with those of its search."""
        return RunFolder(self.search.runs / name)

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


def file_size(path: Path) -> int:
    """0 for a file that is not there, or is out of reach."""
    try:
        return path.stat().st_size if path.is_file() else 0
    except OSError:
        return 0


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
