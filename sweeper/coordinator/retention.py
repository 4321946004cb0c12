"""Removes the files of trials that have no more use for them, on a thread of its own."""

from __future__ import annotations

import os
import re
import shutil
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Literal

from sweeper.access.snapshot import StudySnapshot, TrialSnapshot
from sweeper.analysis.results import Leaders
from sweeper.errors import FolderLost
from sweeper.study.layout import TrialFolder
from sweeper.study.record import Outcome
from sweeper_workers.trial.checkpoints import Checkpoints

_CHECKPOINT = re.compile(r"(?i)^checkpoints?([-_]\d+)?$|\.(ckpt|pth?|pth\.tar|safetensors)$")


class FileRetention:
    """Keeps the files of the `keep` best trials, and of all that have not ended.

    Whatever `keep` is, a paused trial loses its checkpoints once it cannot go on from them.
    """

    _leaders: Leaders

    def __init__(
        self,
        keep: int | Literal["all"],
        warn: Callable[[str], None],
        group_of: Callable[[TrialSnapshot], object] = lambda trial: None,
    ) -> None:
        """Trials compete only with those of their own group."""
        self._group_of = group_of
        self._keep = keep
        self._warn = warn
        self._has_warned = False
        self._kept: dict[object, list[TrialSnapshot]] = {}
        self._remover = ThreadPoolExecutor(1, "sweeper-retention")

    def begin(self, study: StudySnapshot) -> None:
        self._folder, self._leaders = study.folder, Leaders(study.directions)
        is_command = bool(study.settings.get("command"))
        self._trim = _remove_saved_models if is_command else _remove_checkpoints
        for trial in study.trials:
            self.rank(trial)

    def trim_paused(self, folder: TrialFolder) -> None:
        """The trial is no longer frozen. This waits, because it may soon start over there."""
        if not has_own_checkpoint(folder):
            self._remove(folder, self._trim)

    def rank(self, trial: TrialSnapshot) -> None:
        """Remove the files of this trial, or of the one that it displaces."""
        if not trial.folder or not trial.outcome.has_ended or trial.outcome is Outcome.DOUBTED:
            return
        if self._keep == "all":
            if trial.record.was_paused_last:
                self._remover.submit(self._remove, trial.folder, self._trim)
            return
        leaders, losers, group = self._leaders, [trial], self._group_of(trial)
        if leaders.losses(trial) is not None:
            leaders.add(trial)
            front = {leader.number for leader in leaders.front}
            ranked = sorted(
                [*self._kept.get(group, ()), trial],
                key=lambda one: (one.number not in front, leaders.losses(one), one.number),
            )
            places = max(self._keep, len(front))
            self._kept[group], losers = ranked[:places], ranked[places:]
        for loser in losers:
            assert loser.folder
            self._remover.submit(self._remove, loser.folder, _empty)

    def close(self) -> None:
        self._remover.shutdown()

    def _remove(self, folder: TrialFolder, remove: Callable[[TrialFolder], None]) -> None:
        try:
            self._folder.check_not_lost()
            if _is_real_folder(folder.path.parent) and _is_real_folder(folder.path):
                remove(folder)
        except FolderLost:
            pass
        except OSError as error:
            if not self._has_warned:
                self._has_warned = True
                self._warn(f"cannot remove {error.filename}: {error.strerror}")


def has_own_checkpoint(folder: TrialFolder) -> bool:
    """Whether the trial's newest checkpoint is one of `trial.checkpoint()`."""
    checkpoints = Checkpoints(folder.checkpoints)
    return checkpoints.last is not None and not checkpoints.last_is_marked


def set_files_aside(folder: TrialFolder, attempt: int) -> None:
    """Leave nothing that the attempt could go on from. Only the latest old files are kept."""
    if _is_real_folder(folder.checkpoints):
        shutil.rmtree(folder.checkpoints)
    if any(folder.files.glob("*")):
        folder.checkpoints.mkdir(exist_ok=True)
        folder.files.rename(folder.checkpoints / f"before-attempt-{attempt}")


def _remove_checkpoints(folder: TrialFolder) -> None:
    """A checkpoint from `mark_checkpoint` is removed only if it lies in `trial.dir`."""
    marked = Checkpoints(folder.checkpoints).last
    # The marked path may itself be a link, whose own place counts and not its target's.
    inside = folder.path.resolve() / "files"
    if marked and marked.parent.resolve().is_relative_to(inside):
        _remove_entry(marked)
    if _is_real_folder(folder.checkpoints):
        shutil.rmtree(folder.checkpoints)


def _remove_saved_models(folder: TrialFolder) -> None:
    """A command marks no checkpoint, so they are known by their usual names."""
    _remove_checkpoints(folder)
    for parent, folders, names in os.walk(folder.files) if _is_real_folder(folder.files) else ():
        for name in filter(_CHECKPOINT.search, [*folders, *names]):
            _remove_entry(Path(parent, name))


def _empty(folder: TrialFolder) -> None:
    _remove_checkpoints(folder)
    if _is_real_folder(folder.files):
        for entry in folder.files.iterdir():
            _remove_entry(entry)


def _remove_entry(entry: Path) -> None:
    if _is_real_folder(entry):
        shutil.rmtree(entry)
    else:
        entry.unlink()


def _is_real_folder(path: Path) -> bool:
    return path.is_dir() and not path.is_symlink()
