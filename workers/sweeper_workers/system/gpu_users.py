"""Finds the processes of a tree that use a GPU. Linux only."""

from __future__ import annotations

import contextlib
import os
import re
from collections.abc import Callable, Iterable
from pathlib import Path

# The other two are ROCm's and WSL's. A process that uses them must not pass for one with no GPU.
_DEVICE = re.compile(r"/dev/(nvidia\d+|kfd|dxg)$")
_FORKED_WITHOUT_EXEC = 0x40


def gpu_users(pids: Iterable[int]) -> set[int]:
    """Those that have a GPU open, less forked children that only inherited it from a parent."""
    holders = {pid for pid in pids if any(map(_DEVICE.search, _read_each(pid, "fd", os.readlink)))}
    return {pid for pid in holders if not _has_only_inherited(pid, holders)}


def _has_only_inherited(pid: int, holders: set[int]) -> bool:
    try:
        fields = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()
    except OSError:
        return True
    if int(fields[1]) not in holders or not int(fields[6]) & _FORKED_WITHOUT_EXEC:
        return False
    # A child that was forked early can start CUDA for itself. It then has the driver's threads,
    # which a fork does not copy.
    names = _read_each(pid, "task", lambda task: (task / "comm").read_text(errors="replace"))
    return not any(name.startswith("cuda") for name in names)


def _read_each(pid: int, folder: str, read: Callable[[Path], str]) -> list[str]:
    """The process, and any entry in its folder, may be gone by the time that it is read."""
    found = []
    with contextlib.suppress(OSError):
        for entry in Path(f"/proc/{pid}", folder).iterdir():
            with contextlib.suppress(OSError):
                found.append(read(entry))
    return found
