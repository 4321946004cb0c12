"""Locks that end with their holder, and writes that survive a power cut."""

from __future__ import annotations

import contextlib
import errno
import os
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path

from sweeper_workers.system import GVISOR, WINDOWS

BINARY: int = getattr(os, "O_BINARY", 0)


def try_lock(descriptor: int, *, shared: bool = False) -> bool:
    """Lock an open file until it is closed. False if someone else holds it."""
    try:
        if sys.platform == "win32":
            import msvcrt

            # Locks are mandatory here, so take a byte that nobody reads or writes.
            os.lseek(descriptor, 2**40, os.SEEK_SET)
            try:
                msvcrt.locking(descriptor, msvcrt.LK_NBLCK, 1)
            finally:
                os.lseek(descriptor, 0, os.SEEK_SET)
        else:
            import fcntl

            fcntl.flock(descriptor, (fcntl.LOCK_SH if shared else fcntl.LOCK_EX) | fcntl.LOCK_NB)
    except OSError as error:
        # Some cluster file systems have no locks; better to run unguarded than not at all.
        return error.errno in (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP)
    return True


def open_to_append(path: str | Path) -> int:
    return os.open(path, os.O_RDWR | os.O_APPEND | os.O_CREAT | BINARY, 0o666)


def link_or_move(source: Path, target: Path) -> None:
    """Give an open file a second name, or a new one where the file system has no links."""
    if not GVISOR:  # There, a lock on a file does not hold under its other names.
        with contextlib.suppress(OSError):
            return os.link(source, target)
    source.replace(target)
    return None


def sync(path: Path) -> None:
    """Flush a file, or a folder's list of names, to the disk where the system allows it."""
    with contextlib.suppress(PermissionError, FileNotFoundError):
        descriptor = os.open(path, os.O_RDWR if WINDOWS else os.O_RDONLY)
        try:
            os.fsync(descriptor)
        except OSError as error:
            if error.errno != errno.EINVAL:
                raise
        finally:
            os.close(descriptor)


def locked_by(pids: Iterable[int]) -> Iterator[str]:
    """The files on which the processes hold a lock for writing. Only Linux tells."""
    with contextlib.suppress(OSError):
        locks = (line.split() for line in Path("/proc/locks").read_text().splitlines())
        for pid in {int(row[4]) for row in locks if row[3] == "WRITE"}.intersection(pids):
            for info in Path(f"/proc/{pid}/fdinfo").iterdir():
                with contextlib.suppress(OSError):
                    if " WRITE " in info.read_text():
                        yield os.readlink(f"/proc/{pid}/fd/{info.name}")
