"""Forking, finding, signalling and reaping processes, and whether this one is safe to fork."""

from __future__ import annotations

import contextlib
import ctypes
import os
import signal
import socket
import subprocess
import sys
import threading
import traceback
from collections.abc import Callable, Container, Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import NoReturn

import psutil

from sweeper_workers.protocol.job import TRIAL_VARIABLE
from sweeper_workers.system import LINUX, WINDOWS, signals

_PR_SET_PDEATHSIG = 1
_PR_SET_CHILD_SUBREAPER = 36
_libc = None if WINDOWS else ctypes.CDLL(None)
_CUDA_ERROR_NOT_INITIALIZED = 3
_HARMLESS_THREADS = {"jemalloc_bg_thd"}


@dataclass
class Child:
    """A child process, whether it was forked or started with `subprocess`."""

    pid: int
    popen: subprocess.Popen[bytes] | None = None
    status: int | None = None
    """Once it has been reaped: its exit code, or minus the signal that ended it."""

    def poll(self, *, wait: bool = False) -> int | None:
        if self.status is None and self.popen:
            self.status = self.popen.wait() if wait else self.popen.poll()
        elif self.status is None:
            pid, status = os.waitpid(self.pid, 0 if wait else os.WNOHANG)
            self.status = os.waitstatus_to_exitcode(status) if pid else None
        return self.status

    def ends_within(self, seconds: float) -> bool:
        """Wait that long for the child to end. It must have been started with `subprocess`."""
        assert self.popen
        with contextlib.suppress(subprocess.TimeoutExpired):
            self.popen.wait(seconds)
        return self.poll() is not None


def fork(work: Callable[[], object]) -> Child:
    """Run `work` in a copy of this process, which never returns to our callers."""
    sys.stdout.flush()
    sys.stderr.flush()
    if pid := os.fork():
        return Child(pid)
    try:
        work()
    except BaseException:
        traceback.print_exc()
        os._exit(1)
    os._exit(0)


def in_forked_children(action: Callable[[], object]) -> None:
    if not WINDOWS:
        os.register_at_fork(after_in_child=action)


def reap(children: Iterable[Child]) -> None:
    """Collect every child that has ended, adopted ones too, and note the known ones' statuses."""
    known = {child.pid: child for child in children if child.status is None}
    if not LINUX:
        for child in known.values():
            child.poll()
        return
    with contextlib.suppress(ChildProcessError):
        while (ended := os.waitpid(-1, os.WNOHANG))[0]:
            if found := known.get(ended[0]):
                found.status = os.waitstatus_to_exitcode(ended[1])
                if found.popen:
                    found.popen.returncode = found.status


def send_signal(pids: Iterable[int], number: int | None) -> None:
    for pid in pids if number else ():
        with contextlib.suppress(OSError):
            os.kill(pid, number or 0)


def signal_group(leader: int, number: int) -> None:
    send_signal([leader if WINDOWS else -leader], number)


def kill_orphans(
    sessions: Container[int], token: str, killed: Container[psutil.Process]
) -> list[psutil.Process]:
    """Kill what an attempt left when nobody was there to adopt it. Returns what is not yet gone.

    Its processes are those in its ranks' sessions, those that inherited its secret token, and
    those `killed` by the call before, since a process loses its environment before its GPU.
    """
    strays = []
    for process in psutil.process_iter():
        with contextlib.suppress(OSError, psutil.Error):
            session = process.pid if WINDOWS else os.getsid(process.pid)
            if process.status() != psutil.STATUS_ZOMBIE and (
                session in sessions
                or process in killed
                or token in process.environ().get(TRIAL_VARIABLE, "")
            ):
                strays.append(process)
    send_signal([process.pid for process in strays], signals.KILL)
    return strays


def adopt_orphans() -> None:
    """Whatever descends from this process stays below it, after `setsid` or a double fork too."""
    if LINUX and _libc:
        _libc.prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)


def die_with_parent() -> None:
    if LINUX and _libc:
        _libc.prctl(_PR_SET_PDEATHSIG, int(signal.SIGKILL), 0, 0, 0)


def leave_process_group() -> None:
    """Signals sent to this process's group, and by the terminal, then reach nobody else."""
    if not WINDOWS and os.getpgrp() != os.getpid():
        os.setsid()


def flush_c_streams() -> None:
    if _libc:
        _libc.fflush(None)


def exit_like(status: int) -> NoReturn:
    """End as a child with this status did."""
    if status < 0 and not WINDOWS:
        import resource

        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        with contextlib.suppress(OSError):
            signal.signal(-status, signal.SIG_DFL)
        os.kill(os.getpid(), -status)
    os._exit(status if status >= 0 else 128 - status)


def free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port: int = probe.getsockname()[1]
        return port


class Descendants:
    """Finds the processes below this one."""

    def __init__(self) -> None:
        self._unrelated: set[tuple[int, int]] = set()
        self._seen: set[psutil.Process] = set()

    def find(self, *, but: Iterable[int] = ()) -> set[int]:
        """All of them, less the trees below the pids in `but`."""
        parents = self._parents_on_linux() if LINUX else self._parents_elsewhere()
        spared = set(but)
        return _below({os.getpid()}, {p: up for p, up in parents.items() if p not in spared})

    def kill(self, *, but: Iterable[int] = ()) -> bool:
        """Kill the processes that `find` finds. Returns whether there were any."""
        found = self.find(but=but)
        send_signal(found, signals.KILL)
        return bool(found)

    def _parents_on_linux(self) -> dict[int, int]:
        # A busy machine has thousands of processes, and one that is not ours never will be, so
        # each is read once. A reused pid has a new inode.
        with os.scandir("/proc") as entries:
            present = {(int(e.name), e.inode()) for e in entries if e.name.isdigit()}
        self._unrelated &= present
        parents = {}
        for pid, _ in present - self._unrelated:
            with contextlib.suppress(OSError, IndexError), open(f"/proc/{pid}/stat", "rb", 0) as f:
                parents[pid] = int(f.read(512).rpartition(b")")[2].split()[1])
        roots = {0} | {pid for pid, _ in self._unrelated}
        foreign = _below(roots, {pid: up for pid, up in parents.items() if pid != os.getpid()})
        self._unrelated |= {entry for entry in present if entry[0] in foreign}
        return parents

    def _parents_elsewhere(self) -> dict[int, int]:
        # Nothing adopts orphans here, so whoever was once seen below us is remembered.
        self._seen |= set(psutil.Process().children(recursive=True))
        self._seen = {process for process in self._seen if process.is_running()}
        return {process.pid: os.getpid() for process in self._seen}


def _below(roots: set[int], parents: Mapping[int, int]) -> set[int]:
    found: set[int] = set()
    while roots := {pid for pid, parent in parents.items() if parent in roots} - found:
        found |= roots
    return found


def why_unsafe_to_fork() -> str | None:
    """What would break a copy of this process, or None. Linux only, as forking is."""
    if cuda_is_initialised():
        return "initialises the CUDA driver"
    if threading.active_count() > 1:
        return "starts a thread"
    if _other_threads():
        # Pools that are safe, such as OpenBLAS's, shut down when the process forks.
        fork(lambda: None).poll(wait=True)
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
