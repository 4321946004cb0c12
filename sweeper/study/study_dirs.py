"""Chooses a study's folder, and locks it so that it has one owner.

There are two locks, and both end with their holder. Sweeps that start compete for the first.
Readers probe only the second, which the owner takes before anybody can see it, so a reader never
gets in the owner's way.
"""

from __future__ import annotations

import hashlib
import json
import os
import re
import shlex
import shutil
import socket
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import count
from pathlib import Path

import psutil

from sweeper.config.settings import Settings
from sweeper.errors import ConfigError
from sweeper.study.layout import StudyFolder, owned_folders, shown
from sweeper.study.manifest import Manifest, Origin, Unnamed, read_manifest, stored_origin
from sweeper_workers.system import files

_ROOT = "sweeps"
_LITTER = {".DS_Store", "lost+found"}
_BEFORE_THE_MANIFEST = {".lock", ".run", "journal.log", ".study.json.partial"}
_SINCE_FORMAT_1 = [
    "confirm",
    "budget",
    "max_step",
    "defaults",
    "warm_start",
    "base_config",
    "slurm",
    "derived",
    "require",
    "min_step",
    "compare",
]
"""A fingerprint leaves these settings out while unset, so that an older study is still its own."""

_opened_unnamed: Counter[Path] = Counter()

_PATIENCE = 2.0
"""How long to wait for a holder of the lock to write down who it is, or to release it."""

_LONGEST_SILENCE = 30.0
"""A sweep whose heartbeat is older is suspended. This allows for the clocks of two machines."""

_held: set[FolderLock] = set()


@dataclass(frozen=True)
class Place:
    """The locked folder that a run has been given."""

    lock: FolderLock
    unnamed: Unnamed | None = None

    @property
    def folder(self) -> StudyFolder:
        return self.lock.folder


def folder_at(path: str | os.PathLike[str]) -> StudyFolder:
    return StudyFolder(Path(os.path.realpath(path)))


def named_folder(name: str | None, dir: str | None, cwd: Path) -> StudyFolder:
    return folder_at(cwd / (dir or Path(_ROOT, name or "")))


def numbered(name: str) -> Iterator[str]:
    yield name
    yield from (f"{name}-{number}" for number in count(2))


def aside(path: Path, label: str) -> Path:
    """A free name beside the path, such as `demo.old` and then `demo.old-2`."""
    names = map(path.with_name, numbered(f"{path.name}.{label}"))
    return next(name for name in names if not os.path.lexists(name))


def take_named(folder: StudyFolder, *, fresh: bool, warnings: list[str]) -> Place:
    _refuse_foreign(folder)
    lock = FolderLock(folder)
    if fresh and folder.manifest.exists():
        try:
            lock.move_folder(old := aside(folder.path, "old"))
        finally:
            lock.release()
        warnings.append(f"the earlier study is now in {shown(old)}")
        lock = FolderLock(folder)
    return Place(lock)


def take_unnamed(settings: Settings, origin: Origin, *, fresh: bool, resumable: bool) -> Place:
    """A new folder, unless a run of this very sweep was cut short, or has been steered since.

    The folder of a run that did nothing is used again.
    """
    identity = origin.objective or settings.objective or "command"
    if origin.hydra:
        identity = Path(identity.rpartition(":")[0]).name.removesuffix(".py")
    name = re.sub(r"[^\w-]", "", re.split("[:.]", identity)[-1])[:100] or "objective"
    first = named_folder(name, None, Path.cwd()).path
    # A script may sweep in a loop, where nothing but their order tells the studies apart.
    fingerprint = _fingerprint(settings, origin) if resumable else None
    unnamed = Unnamed(position=_opened_unnamed[first], fingerprint=fingerprint)
    _opened_unnamed[first] += 1

    first.parent.mkdir(parents=True, exist_ok=True)
    taken, is_superseded = _numbers_taken(first), False
    for number in taken:
        folder = _with_number(first, number)
        if not (last := _unnamed_manifest(folder)) or not last.unnamed:
            continue
        parts = filter(None, (last, _unnamed_manifest(folder.confirmation)))
        is_cut_short = any(part.state in ("running", "interrupted", "stopped") for part in parts)
        is_due = last.steering.for_next_run or (is_cut_short and not is_superseded)
        is_same = bool(is_due and fingerprint and last.unnamed == unnamed)
        # To mend a doubt, the script or its settings have been edited.
        is_mended = bool(last.doubt and resumable and number == taken[0])
        is_mended &= last.origin.script == stored_origin(origin, Path(last.cwd)).script
        if (last.empty and not is_superseded) or ((is_same or is_mended) and not fresh):
            with suppress(InUse):
                lock = FolderLock(folder)
                if _unnamed_manifest(folder) == last:
                    return Place(lock, unnamed)
                lock.release()
        is_superseded |= last.unnamed.position == unnamed.position
    number = max(taken, default=0)
    while True:
        folder = _with_number(first, number := number + 1)
        with suppress(FileExistsError):
            folder.path.mkdir()
            return Place(FolderLock(folder), unnamed)


def is_found_again(manifest: Manifest) -> bool:
    """False for a study that has no name, if no script can know it again."""
    return not (manifest.origin.in_python and manifest.unnamed and not manifest.unnamed.fingerprint)


def how_to_go_on(folder: StudyFolder, manifest: Manifest) -> str:
    """What starts the study's next run, as the end of a sentence."""
    where = shown(folder.path)
    if not manifest.origin.in_python:
        return f"run: sweep resume {shlex.quote(where)}"
    if not is_found_again(manifest):
        return f"run it again with the keyword dir={where!r}, since the study has no name"
    if manifest.unnamed:
        return f"run the same script again (if you edit it, give `Sweeper` dir={where!r})"
    return "run the same script again"


def abandon(folder: StudyFolder) -> None:
    """Takes back what a start made before it was refused."""
    with suppress(OSError):
        if not folder.journal.stat().st_size:
            folder.journal.unlink()
    with suppress(OSError):
        if not folder.manifest.exists():
            folder.lock.unlink()
            folder.path.rmdir()


def _refuse_foreign(folder: StudyFolder) -> None:
    if not folder.path.exists():
        return
    where = shown(folder.path)
    if not folder.path.is_dir():
        raise ConfigError(f"{where} is a file; set `dir` to a new or empty folder")
    names = set(os.listdir(folder.path)) - _LITTER
    if folder.lock.name in names:
        if folder.manifest.name in names and names & {folder.journal.name, folder.trials.name}:
            return  # Even if its manifest is damaged, so that `fresh` can move it aside.
        names -= _BEFORE_THE_MANIFEST
    if names and not read_manifest(folder):
        raise ConfigError(
            f"{where} is not a study folder, and holds other things (such as {min(names)});"
            " set `dir` to a new or empty folder"
        )


def _numbers_taken(first: Path) -> list[int]:
    """The numbers of the folders `NAME`, `NAME-2` and so on that exist, highest first."""
    pattern = re.compile(rf"{re.escape(first.name)}(?:-([1-9][0-9]*))?")
    matches = filter(None, map(pattern.fullmatch, os.listdir(first.parent)))
    return sorted((int(match[1] or 1) for match in matches), reverse=True)


def _with_number(first: Path, number: int) -> StudyFolder:
    return StudyFolder(first if number == 1 else first.with_name(f"{first.name}-{number}"))


def _unnamed_manifest(folder: StudyFolder) -> Manifest | None:
    try:
        return read_manifest(folder)
    except ConfigError:
        return None


def _fingerprint(settings: Settings, origin: Origin) -> str | None:
    """A hash of the script, its arguments and the settings. None if there is no script."""
    if origin.notebook or not origin.script:
        return None
    try:
        text = origin.script.read_bytes()
    except OSError:
        return None
    stated = {k: v for k, v in settings.to_plain().items() if v or k not in _SINCE_FORMAT_1}
    described = json.dumps([origin.objective, origin.argv, stated, settings.env])
    return hashlib.sha256(text + described.encode()).hexdigest()[:16]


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


def _is_suspended(folder: StudyFolder) -> bool:
    """Whether the coordinator has the folder but stands still, as after Ctrl-Z."""
    if not (owner := owner_of(folder)):
        return False
    if here := re.match(rf"process (\d+) on {re.escape(socket.gethostname())},", owner):
        with suppress(psutil.Error):
            if psutil.Process(int(here[1])).status() == psutil.STATUS_STOPPED:
                return True
    # Opening a file makes NFS ask for its time anew.
    with suppress(OSError), folder.heartbeat.open("rb") as file:
        return time.time() - os.fstat(file.fileno()).st_mtime > _LONGEST_SILENCE
    return False


def suspension_of(folder: StudyFolder) -> str | None:
    """For a suspended sweep, a sentence that says so, and what to do."""
    if not _is_suspended(folder):
        return None
    process = (owner_of(folder) or "its process").partition(",")[0]
    return (
        f"The sweep is suspended, and takes no command until {process} goes on, as with `fg` or"
        " `kill -CONT`."
    )


def _let_go_in_child() -> None:
    """A callback's forked child would otherwise keep the folder after the coordinator's death."""
    for lock in list(_held):
        lock._let_go()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_let_go_in_child)
