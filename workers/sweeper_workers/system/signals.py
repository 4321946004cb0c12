"""The signals that matter here, and a way to wait for them among sockets."""

from __future__ import annotations

import _thread
import contextlib
import faulthandler
import os
import signal
import socket
import threading
from collections.abc import Callable, Iterable
from functools import partial
from types import FrameType
from typing import Any

from sweeper_workers.protocol.wire import wait_readable
from sweeper_workers.system import LINUX, WINDOWS

Handler = Callable[[int, FrameType | None], None]

STOPS: tuple[int, ...] = tuple(
    getattr(signal, name)
    for name in ("SIGINT", "SIGTERM", "SIGUSR1", "SIGHUP")
    if hasattr(signal, name)
)
"""What terminals and schedulers send to end a job."""

KILL: int = getattr(signal, "SIGKILL", signal.SIGTERM)
SUSPEND: int | None = getattr(signal, "SIGSTOP", None)
CONTINUE: int | None = getattr(signal, "SIGCONT", None)
CHILD: int | None = getattr(signal, "SIGCHLD", None)

# Training code has uses for SIGUSR2, but hardly for a real-time signal.
DUMP_STACKS: int | None = signal.SIGRTMAX - 1 if LINUX else getattr(signal, "SIGUSR2", None)


def name_of(number: int) -> str:
    try:
        return signal.Signals(number).name
    except ValueError:
        return f"signal {number}"


def heeded_stops() -> list[int]:
    """All stops but a SIGHUP that is ignored, as under nohup."""
    return [
        number
        for number in STOPS
        if name_of(number) != "SIGHUP" or signal.getsignal(number) != signal.SIG_IGN
    ]


def handle_stops(handler: Handler | signal.Handlers) -> None:
    for number in heeded_stops():
        signal.signal(number, handler)


def ignore(number: int, frame: FrameType | None) -> None:
    """Unlike SIG_IGN, this is not passed on to the programs that we start."""


def dump_stacks_on_request(descriptor: int) -> None:
    """Write all stacks on `DUMP_STACKS`. The handler is in C, so it works while Python is stuck."""
    faulthandler.enable(descriptor, all_threads=True)
    if not WINDOWS and DUMP_STACKS:
        faulthandler.register(DUMP_STACKS, descriptor, all_threads=True)
        signal.signal = partial(_set_handler, signal.signal)


def _set_handler(real: Callable[..., Any], signalnum: int, handler: Any) -> Any:
    """Stands in for `signal.signal`, so that a request for stacks never kills the trial.

    Python reports faulthandler's handler as SIG_DFL. Code that saves and restores every handler,
    as Lightning's `Trainer.fit` does, would therefore remove it.
    """
    if signalnum == DUMP_STACKS and handler == signal.getsignal(signalnum) == signal.SIG_DFL:
        return signal.SIG_DFL
    return real(signalnum, handler)


def relay_stack_requests(handler: Handler) -> None:
    if not WINDOWS and DUMP_STACKS:
        faulthandler.unregister(DUMP_STACKS)
        signal.signal(DUMP_STACKS, handler)


class Wakeup:
    """Readable once a signal that has a Python handler arrives, whoever set that handler."""

    def __init__(self) -> None:
        self._reader, self._writer = socket.socketpair()
        self._reader.setblocking(False)
        self._writer.setblocking(False)
        self._previous = signal.set_wakeup_fd(self._writer.fileno(), warn_on_full_buffer=False)

    def fileno(self) -> int:
        return self._reader.fileno()

    def take(self) -> list[int]:
        try:
            return list(self._reader.recv(4096))
        except OSError:
            return []

    def wait(self, descriptors: Iterable[int], timeout: float | None) -> None:
        """Until a signal has come or one of the descriptors is readable."""
        wait_readable([self.fileno(), *descriptors], timeout)
        self.take()

    def close(self) -> None:
        signal.set_wakeup_fd(self._previous)
        self._reader.close()
        self._writer.close()


def child_wakeup() -> Wakeup:
    """For a supervisor: wakes it when a child ends, and lets no stop signal end it.

    A scheduler signals every process of a job; it is for the coordinator to say what follows.
    """
    handle_stops(ignore)
    if CHILD:
        signal.signal(CHILD, ignore)
    return Wakeup()


def restore_defaults() -> None:
    """Give a forked child the handlers that a new interpreter would have."""
    signal.set_wakeup_fd(-1)
    handle_stops(signal.SIG_DFL)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    if CHILD and signal.getsignal(CHILD) is ignore:
        signal.signal(CHILD, signal.SIG_DFL)


def restore_defaults_after_fork(applies: Callable[[], bool]) -> None:
    """Call `restore_defaults` in each child forked while `applies`, before it gets any signal."""
    if WINDOWS:
        return
    forking = threading.local()

    def block() -> None:
        forking.mask = signal.pthread_sigmask(signal.SIG_BLOCK, STOPS) if applies() else None

    def unblock(*, is_child: bool) -> None:
        if forking.mask is not None:
            if is_child:
                restore_defaults()
            signal.pthread_sigmask(signal.SIG_SETMASK, forking.mask)

    os.register_at_fork(
        before=block,
        after_in_parent=lambda: unblock(is_child=False),
        after_in_child=lambda: unblock(is_child=True),
    )


def signal_main_thread(number: int) -> None:
    """Run the signal's Python handler. Except on Windows, that also ends a sleep."""
    if WINDOWS:
        _thread.interrupt_main(signal.Signals(number))
    else:
        signal.pthread_kill(threading.main_thread().ident or 0, number)


def handles_alarm(pid: int) -> bool:
    """Whether the process is a Python with a handler for SIGALRM. Only Linux tells."""
    with contextlib.suppress(OSError, IndexError), open(f"/proc/{pid}/status", "rb") as file:
        caught = int(file.read().split(b"SigCgt:")[1].split()[0], 16)
        is_python = "python" in os.path.basename(os.readlink(f"/proc/{pid}/exe"))
        # A shell has handlers for most signals.
        return is_python and bool(caught >> (signal.SIGALRM - 1) & 1)
    return False
