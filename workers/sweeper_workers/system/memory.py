"""How much host memory processes use, and whether the kernel has killed any for it."""

from __future__ import annotations

import contextlib
import mmap
import os
from collections.abc import Iterable
from functools import cache
from pathlib import Path

import psutil

from sweeper_workers.system import LINUX


def anonymous(pid: int) -> int:
    """Resident memory that no file backs, whether shared with a parent or not. Cheap."""
    try:
        if not LINUX:
            return int(psutil.Process(pid).memory_info().rss)
        with open(f"/proc/{pid}/statm", "rb", 0) as file:
            _, resident, backed, *_ = file.read(256).split()
        return (int(resident) - int(backed)) * mmap.PAGESIZE
    except (OSError, ValueError, psutil.Error):
        return 0


def of_tree(pids: Iterable[int]) -> int:
    """The memory of a family of processes, counting once what they share through `fork`."""
    pids = list(pids)
    if len(pids) == 1 or not LINUX:
        return sum(map(anonymous, pids))
    private, shared = 0, {}
    for pid in pids:
        with contextlib.suppress(OSError, KeyError):
            sizes = _numbers(Path(f"/proc/{pid}/smaps_rollup"))
            own = min(sizes["Private_Dirty:"], sizes["Anonymous:"])
            private += own + sizes.get("Pss_Shmem:", 0)
            shared[pid] = (sizes["Anonymous:"] - own) * 1024
    # What a process shared, if it has since ended, may have been counted as another's own.
    return private * 1024 + max((min(s, anonymous(pid)) for pid, s in shared.items()), default=0)


def volunteer_for_oom_killer() -> None:
    """When the machine runs out of memory, a trial should die and not the coordinator."""
    if LINUX:
        with contextlib.suppress(OSError), open("/proc/self/oom_score_adj", "wb", 0) as file:
            file.write(b"1000")


def oom_kills() -> int:
    """How many processes of our control group the kernel has killed for lack of memory."""
    with contextlib.suppress(OSError):
        if counter := _oom_counter():
            return _numbers(counter).get("oom_kill", 0)
    return 0


@cache
def _oom_counter() -> Path | None:
    if not LINUX:
        return None
    for line in Path("/proc/self/cgroup").read_text().splitlines():
        _, controllers, group = line.split(":", 2)
        if controllers in ("", "memory"):
            name = "memory.oom_control" if controllers else "memory.events"
            # A container sees its own group at the root; a leaf may lack the memory controller.
            for folder in (Path(group), *Path(group).parents):
                if os.path.exists(path := f"/sys/fs/cgroup/{controllers}{folder}/{name}"):
                    return Path(path)
    return None


def _numbers(path: Path) -> dict[str, int]:
    rows = (line.split() for line in path.read_text().splitlines())
    return {row[0]: int(row[1]) for row in rows if len(row) > 1 and row[1].isdigit()}
