"""Whether a copy of this process would work. Linux only, as forking is."""

from __future__ import annotations

import contextlib
import ctypes
import os
import threading
from pathlib import Path

from sweeper_workers.system import processes

_CUDA_ERROR_NOT_INITIALIZED = 3
_HARMLESS_THREADS = {"jemalloc_bg_thd"}


def why_unfit() -> str | None:
    if cuda_is_initialised():
        return "initialises the CUDA driver"
    if threading.active_count() > 1:
        return "starts a thread"
    if _other_threads():
        # Pools that are safe, such as OpenBLAS's, shut down when the process forks.
        processes.fork(lambda: None).poll(wait=True)
        if _other_threads():
            return "starts native threads (as one parallel tensor operation does)"
    return None


def cuda_is_initialised() -> bool:
    # torch.cuda.is_initialized() does not tell: is_available() starts the driver behind its back.
    try:
        driver = ctypes.CDLL("libcuda.so.1", os.RTLD_NOLOAD)
    except OSError:
        return False
    status: int = driver.cuDeviceGetCount(ctypes.byref(ctypes.c_int()))
    return status != _CUDA_ERROR_NOT_INITIALIZED


def _other_threads() -> bool:
    for task in Path("/proc/self/task").iterdir():
        with contextlib.suppress(OSError):
            if int(task.name) != os.getpid() and _is_live_and_unsafe(task):
                return True
    return False


def _is_live_and_unsafe(task: Path) -> bool:
    exiting = 0x4  # A thread that was just joined lingers for a moment with this flag.
    name, _, rest = (task / "stat").read_text().partition("(")[2].rpartition(")")
    return name not in _HARMLESS_THREADS and not int(rest.split()[6]) & exiting
