"""Moves another process's GPU memory to the host and back, with the CUDA driver's checkpoint calls.

The caller of these must initialise CUDA, which takes seconds and makes it unsafe to fork. So this
file runs as a short-lived program, and imports only the standard library. The program prints why
it failed. It can hang inside the driver, so whoever starts it must set a time limit.
"""

from __future__ import annotations

import ctypes
import os
import signal
import subprocess
import sys
from typing import Literal

Action = Literal["suspend", "resume", "probe", "hold"]

DECLINED = 3
"""The exit status when nothing was changed, and a later try may succeed."""
TIME_LIMIT_VARIABLE = "SWEEPER_GPU_MOVE_TIMEOUT"

_LOCK_TIMEOUT_MS = 10_000
_PATTERN_SIZE = 2**20
_CUDA_ERROR_OUT_OF_MEMORY = 2
_PR_SET_PDEATHSIG = 1


def command(action: Action, pid: int = 0) -> list[str]:
    return [sys.executable, "-I", "-S", __file__, action, str(pid)]


def time_limit() -> float:
    """In seconds, for one run of the program."""
    text = os.environ.get(TIME_LIMIT_VARIABLE, "")
    return float(text) if text.isdecimal() else 120.0


def why_failed(status: int | None, output: str) -> str | None:
    """None if the program has succeeded. It has no `status` if it ran out of time."""
    if status is None:
        return "the driver did not answer in time"
    last_line = output.strip().rpartition("\n")[2]
    return last_line or f"a call to the driver ended with status {status}" if status else None


class _Failure(Exception):
    def __init__(self, why: str, *, declined: bool = False) -> None:
        super().__init__(why)
        self.declined = declined


class _Arguments(ctypes.Structure):
    """`CUcheckpointLockArgs` of cuda.h. The other three calls take as many bytes, all zero."""

    _fields_ = (
        ("timeoutMs", ctypes.c_uint),
        ("reserved0", ctypes.c_uint),
        ("reserved1", ctypes.c_uint64 * 7),
    )


def _call(name: str, *arguments: object) -> None:
    try:
        driver = ctypes.CDLL("libcuda.so.1")
        status = getattr(driver, name)(*arguments)
    except (OSError, AttributeError):
        raise _Failure("it needs NVIDIA's driver 570 or newer") from None
    if status:
        error = ctypes.c_char_p()
        driver.cuGetErrorName(status, ctypes.byref(error))
        why = f"{name} gave {error.value.decode() if error.value else status}"
        is_full = status == _CUDA_ERROR_OUT_OF_MEMORY and not name.startswith("cuCheckpoint")
        raise _Failure(why, declined=is_full)


def _lock(pid: int) -> None:
    _call("cuInit", 0)
    _call("cuCheckpointProcessLock", pid, ctypes.byref(_Arguments(_LOCK_TIMEOUT_MS)))


def _checkpoint(pid: int) -> None:
    _call("cuCheckpointProcessCheckpoint", pid, ctypes.byref(_Arguments()))


def _suspend(pid: int) -> None:
    # A lock that fails leaves the process running. NVIDIA promises nothing of the kind for a
    # checkpoint that fails, so such a process is not unlocked and used again.
    try:
        _lock(pid)
    except _Failure as failure:
        raise _Failure(str(failure), declined=True) from None
    _checkpoint(pid)


def _resume(pid: int) -> None:
    _call("cuInit", 0)
    _call("cuCheckpointProcessRestore", pid, ctypes.byref(_Arguments()))
    _call("cuCheckpointProcessUnlock", pid, ctypes.byref(_Arguments()))


def _probe() -> None:
    """Do to a child all that a pause does to a trial."""
    pipe = subprocess.PIPE
    with subprocess.Popen(command("hold"), stdin=pipe, stdout=pipe, text=True) as child:
        assert child.stdout
        try:
            if (said := child.stdout.readline()) == "ready\n":
                _lock(child.pid)
                _checkpoint(child.pid)
                child.send_signal(signal.SIGSTOP)
                os.waitid(os.P_PID, child.pid, os.WSTOPPED | os.WEXITED | os.WNOWAIT)
                child.send_signal(signal.SIGCONT)
                _resume(child.pid)
                said = child.communicate()[0]
            if status := child.wait():
                why = said.strip() or f"a test process ended with status {status}"
                raise _Failure(why, declined=status == DECLINED)
        finally:
            child.kill()


def _hold() -> None:
    """Keep a pattern in the memory of the first visible GPU, and check it when the input ends."""
    device, context, address = ctypes.c_int(), ctypes.c_void_p(), ctypes.c_uint64()
    pattern, size = os.urandom(_PATTERN_SIZE), ctypes.c_size_t(_PATTERN_SIZE)
    _call("cuInit", 0)
    _call("cuDeviceGet", ctypes.byref(device), 0)
    _call("cuDevicePrimaryCtxRetain", ctypes.byref(context), device)
    _call("cuCtxSetCurrent", context)
    _call("cuMemAlloc_v2", ctypes.byref(address), size)
    _call("cuMemcpyHtoD_v2", address, pattern, size)
    print("ready", flush=True)
    sys.stdin.read()
    found = ctypes.create_string_buffer(_PATTERN_SIZE)
    _call("cuMemcpyDtoH_v2", found, address, size)
    if found.raw != pattern:
        raise _Failure("the GPU's memory came back changed")


def _main(action: str, pid: str) -> int:
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, int(signal.SIGKILL), 0, 0, 0)
    try:
        match action:
            case "suspend":
                _suspend(int(pid))
            case "resume":
                _resume(int(pid))
            case "probe":
                _probe()
            case "hold":
                _hold()
    except _Failure as failure:
        print(failure)
        return DECLINED if failure.declined else 1
    return 0


if __name__ == "__main__":
    sys.exit(_main(*sys.argv[1:]))
