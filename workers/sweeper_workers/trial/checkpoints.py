"""A trial's checkpoints. The file `latest` names the newest whole one, and is replaced last."""

from __future__ import annotations

import contextlib
import os
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path

from sweeper_workers.system import files

_PREFIX = "checkpoint-"


class Checkpoints:
    """The checkpoints in one trial's folder, of which only the newest whole one is kept."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._pointer = folder / "latest"
        self._being_written: set[Path] = set()
        """A signal handler may write a checkpoint while the objective is writing another."""

    @property
    def last(self) -> Path | None:
        try:
            name, _, written = self._pointer.read_bytes().partition(b"\0")
            path = self._folder.parent / os.fsdecode(name)
            is_unchanged = not written or written == _time_written(path)
        except FileNotFoundError:
            return None
        return path if is_unchanged and path.exists() else None

    @property
    def last_is_marked(self) -> bool:
        """Whether `last` is a framework's checkpoint, and not one that `write` made."""
        return self.last not in (None, *self._all())

    def fit_record(self, attempt: int, rank: int) -> Path:
        """The file that a framework's callback keeps from the start of an attempt's first fit.

        It is on disk because a framework may run each fit in processes that it spawns.
        """
        return self._folder / f"fits-{attempt}-{rank}.json"

    def forget_marked(self) -> None:
        if self.last_is_marked:
            self._pointer.unlink()
            files.sync(self._folder)

    @contextlib.contextmanager
    def write(self) -> Iterator[Path]:
        self._folder.mkdir(parents=True, exist_ok=True)
        taken = [int(path.name.removeprefix(_PREFIX)) for path in self._all()]
        new = self._folder / f"{_PREFIX}{max(taken, default=0) + 1}"
        self._being_written.add(new)
        new.mkdir()
        try:
            yield new
            self.mark(new)
        finally:
            self._being_written.discard(new)
            keep = {self.last, *self._being_written}
            for other in self._all():
                if other not in keep:
                    shutil.rmtree(other, ignore_errors=True)

    @contextlib.contextmanager
    def write_and_discard(self) -> Iterator[Path]:
        self._folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=self._folder) as scratch:
            yield Path(scratch)

    def mark(self, path: Path) -> None:
        path = Path(os.path.abspath(path))
        if not path.exists():
            raise FileNotFoundError(f"{path} does not exist: mark a checkpoint after writing it")
        for written in (*(path.rglob("*") if path.is_dir() else ()), path, path.parent):
            if written.is_file() or written.is_dir():
                files.sync(written)
        if path.is_relative_to(self._folder.parent):  # The study folder may be moved.
            entry = os.fsencode(path.relative_to(self._folder.parent))
        else:  # Another trial may write to the same path before this trial goes on.
            entry = os.fsencode(path) + b"\0" + _time_written(path)
        self._folder.mkdir(parents=True, exist_ok=True)
        partial = self._pointer.with_suffix(f".{len(self._being_written)}.partial")
        partial.write_bytes(entry)
        files.sync(partial)
        partial.replace(self._pointer)
        files.sync(self._folder)

    def _all(self) -> list[Path]:
        found = self._folder.glob(f"{_PREFIX}*")
        return [path for path in found if path.name.removeprefix(_PREFIX).isdigit()]


def _time_written(path: Path) -> bytes:
    parts = (path, *(path.rglob("*") if path.is_dir() else ()))
    return b"%d" % max(part.lstat().st_mtime_ns for part in parts)
