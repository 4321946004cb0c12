"""The cores and memory that this process may use, within its container or Slurm job."""

from __future__ import annotations

import contextlib
import math
import os
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import psutil

from sweeper_workers.system import LINUX

_MEMBERSHIP = Path("/proc/self/cgroup")
_GROUPS = Path("/sys/fs/cgroup")
_CPUS = Path("/sys/devices/system/cpu")


def allowed_cpus() -> set[int]:
    """The logical CPUs that this process may be scheduled on."""
    if sys.platform == "linux":
        return os.sched_getaffinity(0)
    return set(range(os.cpu_count() or 1))


def physical_cores() -> int:
    """How many cores those are, counting a core's hyper-threads once."""
    cpus = allowed_cpus()
    if cores := {_read(_CPUS / f"cpu{cpu}/topology/thread_siblings_list") for cpu in cpus} - {""}:
        return len(cores)
    return min(len(cpus), psutil.cpu_count(logical=False) or len(cpus))


def usable_cores() -> int:
    """How many CPUs this process can keep busy. A container's quota may be far below its CPUs."""
    counts = [len(allowed_cpus())]
    for folder in _folders("cpu"):
        older = (_read(folder / f"cpu.cfs_{name}_us") for name in ("quota", "period"))
        quota, _, period = (_read(folder / "cpu.max") or " ".join(older)).partition(" ")
        if quota.isdigit() and period.isdigit():
            counts.append(math.ceil(int(quota) / int(period)))
    return min(counts)


def usable_memory() -> int:
    names = ("memory.max", "memory.limit_in_bytes")
    limits = (_read(folder / name) for folder in _folders("memory") for name in names)
    return min([psutil.virtual_memory().total, *map(int, filter(str.isdigit, limits))])


def free_and_total_memory() -> Iterator[tuple[int, int]]:
    """For each of our control groups that has a limit. The file cache counts as free."""
    taken = ("anon", "shmem", "slab_unreclaimable"), ("total_rss", "total_shmem")
    for folder in _folders("memory"):
        for name, kinds in zip(("memory.max", "memory.limit_in_bytes"), taken, strict=True):
            if (limit := _read(folder / name)).isdigit():
                sizes = read_counts(folder / "memory.stat")
                yield int(limit) - sum(sizes.get(kind, 0) for kind in kinds), int(limit)


def oom_counter() -> Path | None:
    """The file in which the kernel counts the processes that it has killed for lack of memory."""
    names = ("memory.oom_control", "memory.events")
    files = (folder / name for folder in _folders("memory") for name in names)
    return next((file for file in files if " " in _read(file)), None)


@dataclass(frozen=True)
class KilledTogether:
    """A control group that the kernel kills as a whole when it is full, as under Kubernetes."""

    folder: Path
    limit: int

    @classmethod
    def find(cls) -> KilledTogether | None:
        is_grouped, found = False, []
        for folder in _folders("memory"):
            is_grouped |= _read(folder / "memory.oom.group") == "1"
            if is_grouped and (limit := _read(folder / "memory.max")).isdigit():
                found.append(cls(folder, int(limit)))
        return min(found, key=lambda group: group.limit, default=None)

    def free(self) -> int:
        """The bytes left, counting the file cache as free, because the kernel drops that first."""
        sizes = read_counts(self.folder / "memory.stat")
        return self.limit - sum(sizes.get(n, 0) for n in ("anon", "shmem", "slab_unreclaimable"))


def read_counts(path: Path) -> dict[str, int]:
    """From a file of the kernel's with a name and a number on each line."""
    rows = (line.split() for line in _read(path).splitlines())
    return {row[0]: int(row[1]) for row in rows if len(row) > 1 and row[1].isdigit()}


def _folders(controller: str) -> Iterator[Path]:
    """Our control group, then those above it. A container sees its own group at the root."""
    for line in _read(_MEMBERSHIP).splitlines() if LINUX else ():
        _, controllers, group = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            for folder in (Path(group), *Path(group).parents):
                yield Path(f"{_GROUPS}/{controllers}{folder}")


def _read(path: Path) -> str:
    with contextlib.suppress(OSError):
        return path.read_text().strip()
    return ""
