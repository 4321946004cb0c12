"""Chooses the folder for a run: the one that it names, an earlier run's, or a new one."""

from __future__ import annotations

import hashlib
import json
import os
import re
import shlex
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from itertools import count
from pathlib import Path

from sweeper.config.settings import Settings
from sweeper.errors import ConfigError
from sweeper.study.layout import StudyFolder, shown
from sweeper.study.locks import FolderLock, InUse
from sweeper.study.manifest import Manifest, Origin, Unnamed, read_manifest, stored_origin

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


def take_named(folder: StudyFolder, *, fresh: bool, warnings: list[str]) -> FolderLock:
    _refuse_foreign(folder)
    lock = FolderLock(folder)
    if fresh and folder.manifest.exists():
        try:
            lock.move_folder(old := aside(folder.path, "old"))
        finally:
            lock.release()
        warnings.append(f"the earlier study is now in {shown(old)}")
        lock = FolderLock(folder)
    return lock


def take_unnamed(
    settings: Settings, origin: Origin, *, fresh: bool, resumable: bool
) -> tuple[FolderLock, Unnamed]:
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
        if not (last := _manifest_if_whole(folder)) or not last.unnamed:
            continue
        parts = filter(None, (last, _manifest_if_whole(folder.confirmation)))
        is_cut_short = any(part.state in ("running", "interrupted", "stopped") for part in parts)
        is_due = last.steering.for_next_run or (is_cut_short and not is_superseded)
        is_same = bool(is_due and fingerprint and last.unnamed == unnamed)
        # To mend a doubt, the script or its settings have been edited.
        is_mended = bool(last.doubt and resumable and number == taken[0])
        is_mended &= last.origin.script == stored_origin(origin, Path(last.cwd)).script
        if (last.empty and not is_superseded) or ((is_same or is_mended) and not fresh):
            with suppress(InUse):
                lock = FolderLock(folder)
                if _manifest_if_whole(folder) == last:
                    return lock, unnamed
                lock.release()
        is_superseded |= last.unnamed.position == unnamed.position
    number = max(taken, default=0)
    while True:
        folder = _with_number(first, number := number + 1)
        with suppress(FileExistsError):
            folder.path.mkdir()
            return FolderLock(folder), unnamed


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


def _manifest_if_whole(folder: StudyFolder) -> Manifest | None:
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
