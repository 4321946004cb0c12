"""The memory that a trial's process uses, as cheaply as every report needs it."""

from __future__ import annotations

import sys
from typing import Any

from sweeper_workers.system import memory

CUDA_CONTEXT_SIZE = 500 * 2**20
"""An allowance for what a CUDA context takes, which torch does not count and NVML often hides."""


class Gauge:
    """The host memory that a process has gained since now, libraries apart."""

    imported = 0
    """What this process's imports of libraries have taken."""

    def __init__(self, pid: int) -> None:
        self._pid = pid
        self._baseline = memory.anonymous(pid) - Gauge.imported

    def host(self) -> int:
        return max(0, memory.anonymous(self._pid) - Gauge.imported - self._baseline)


def gpu() -> int | None:
    cuda = _live_cuda()
    return int(cuda.memory_allocated()) if cuda else None


def gpu_peak() -> int | None:
    cuda = _live_cuda()
    return int(cuda.max_memory_reserved()) + CUDA_CONTEXT_SIZE if cuda else None


def _live_cuda() -> Any:
    cuda = sys.modules.get("torch.cuda")
    return cuda if cuda and cuda.is_initialized() else None
