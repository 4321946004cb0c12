"""Memory: what processes use on the host and the GPU, and the OOM killer."""

from __future__ import annotations

import contextlib
import mmap
import os
import re
import sys
from collections.abc import Iterable, Mapping
from functools import cache
from pathlib import Path
from typing import Any

import psutil

from sweeper_workers.system import LINUX, cgroups

_COPIED_BY_LIBRARIES = 64 * 2**20
"""An allowance for the preloaded memory that any trial copies, just by using its libraries."""
CUDA_CONTEXT_SIZE = 500 * 2**20
"""An allowance for what a CUDA context takes, which torch does not count and NVML often hides."""
_SHOWS_SHARING = os.path.exists("/proc/self/smaps_rollup")
"""gVisor passes for Linux, but does not tell which pages a process shares with another."""


def is_measurable() -> bool:
    """Whether `of_tree` is exact enough for a limit. Other systems do not fork, so share little."""
    return _SHOWS_SHARING or not LINUX


def anonymous(pid: int) -> int:
    """Resident memory that no file backs, whether shared with a parent or not. Cheap."""
    try:
        if not LINUX:
            return int(psutil.Process(pid).memory_info().rss)
        with open(f"/proc/{pid}/statm", "rb", 0) as file:
            _, resident, backed, *_ = file.read(256).split()
        if not int(backed):  # gVisor leaves this figure out.
            sizes = re.findall(rb"\nAnonymous: +(\d+)", Path(f"/proc/{pid}/smaps").read_bytes())
            return 1024 * sum(map(int, sizes))
        return (int(resident) - int(backed)) * mmap.PAGESIZE
    except (OSError, ValueError, psutil.Error):
        return 0


def of_tree(pids: Iterable[int], inherited: int, *, counts_copies: bool) -> int:
    """What a family of processes holds beyond the `inherited` bytes that it began with.

    What its members share through `fork` counts once, if `is_measurable`. With `counts_copies`,
    inherited memory also counts once they have copied it by writing to it. That is slower.
    """
    pids = list(pids)
    if not _SHOWS_SHARING or (len(pids) == 1 and not counts_copies):
        return sum(map(anonymous, pids)) - inherited
    private, shared = 0, {}
    for pid in pids:
        with contextlib.suppress(OSError, KeyError):
            sizes = cgroups.read_counts(Path(f"/proc/{pid}/smaps_rollup"))
            own = min(sizes["Private_Dirty:"], sizes["Anonymous:"])
            private += own + sizes.get("Pss_Shmem:", 0)
            shared[pid] = (sizes["Anonymous:"] - own) * 1024
    # What a process shared, if it has since ended, may have been counted as another's own.
    common = max((min(s, anonymous(pid)) for pid, s in shared.items()), default=0)
    copied = max(0, inherited - common - _COPIED_BY_LIBRARIES) if counts_copies else 0
    return private * 1024 + common - inherited + copied


def given_back(pid: int) -> int:
    """By how much the process's resident memory is below its peak. Only Linux tells."""
    with contextlib.suppress(OSError, KeyError):
        sizes = cgroups.read_counts(Path(f"/proc/{pid}/status"))
        return 1024 * (sizes["VmHWM:"] - sizes["VmRSS:"])
    return 0


def forget_peak(pid: int) -> None:
    """Have Linux take the process's present resident memory as its peak."""
    with contextlib.suppress(OSError):
        Path(f"/proc/{pid}/clear_refs").write_text("5")


def free_and_total(environ: Mapping[str, str]) -> tuple[int, int]:
    """Of the machine, the container or the Slurm job, whichever has least left."""
    machine = psutil.virtual_memory()
    found = [(machine.available, machine.total), *cgroups.free_and_total_memory()]
    per_cpu = int(environ.get("SLURM_MEM_PER_CPU", 0)) * int(environ.get("SLURM_CPUS_ON_NODE", 1))
    # Without control groups, Slurm adds up the resident memory of the job's processes.
    limit = 2**20 * (int(environ.get("SLURM_MEM_PER_NODE", 0)) or per_cpu)
    if 0 < limit < min(total for _, total in found):
        used, own = 0, psutil.Process()
        for process in (own, *own.children(recursive=True)):
            with contextlib.suppress(psutil.Error):
                used += process.memory_info().rss
        found.append((limit - used, limit))
    return min(found)


def volunteer_for_oom_killer() -> None:
    """When the machine runs out of memory, a trial should die and not the coordinator."""
    if LINUX:
        with contextlib.suppress(OSError), open("/proc/self/oom_score_adj", "wb", 0) as file:
            file.write(b"1000")


def oom_kills() -> int:
    """How many processes of our control group the kernel has killed for lack of memory."""
    counter = _oom_counter()
    return cgroups.read_counts(counter).get("oom_kill", 0) if counter else 0


_oom_counter = cache(cgroups.oom_counter)


class Gauge:
    """The host memory that a process has gained since now, libraries apart."""

    imported = 0
    """What this process's imports of libraries have taken."""

    def __init__(self, pid: int) -> None:
        self._pid = pid
        self._baseline = anonymous(pid) - Gauge.imported

    def host(self) -> int:
        return max(0, anonymous(self._pid) - Gauge.imported - self._baseline)


def gpu() -> int | None:
    cuda = _live_cuda()
    return int(cuda.memory_allocated()) if cuda else None


def gpu_peak() -> int | None:
    cuda = _live_cuda()
    return int(cuda.max_memory_reserved()) + CUDA_CONTEXT_SIZE if cuda else None


def _live_cuda() -> Any:
    cuda = sys.modules.get("torch.cuda")
    return cuda if cuda and cuda.is_initialized() else None
