"""Starts a command's process, follows its output and stops it.

A command that runs Sweeper's own Python is forked, so that its libraries are already imported.
"""

from __future__ import annotations

import ast
import contextlib
import importlib.machinery
import math
import os
import queue
import runpy
import shutil
import signal
import subprocess
import sys
import threading
import time
import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from types import ModuleType
from typing import NoReturn

from sweeper_workers.command.placeholders import fill, names_in
from sweeper_workers.command.site import sweeper_watch
from sweeper_workers.system import CAN_FORK, memory, processes, signals
from sweeper_workers.trial import failures
from sweeper_workers.trial.client import current_client
from sweeper_workers.trial.imports import ImportWatch

_TICK = 0.05
_TIME_TO_DRAIN = 0.5
"""After the command has ended, a process that it left behind may keep its output open."""
_BACKLOG = 64


@dataclass(frozen=True)
class Host:
    """What a command needs of the process that it is run from."""

    watch: ImportWatch
    log: int
    debug: bool
    report_from_child: Callable[[], None]
    leave: Callable[[int], NoReturn]
    explain: bool = False
    """Whether the log is to say which lines were read as which values."""
    may_pause: bool = False


def check(command: Sequence[str]) -> None:
    """Raises if no trial could run the command, whatever its parameters."""
    first, second, *_ = (
        "" if names_in(part) or "${" in part else fill(part, {}) for part in (*command[:2], "")
    )
    is_python = first and os.path.basename(_find(first)).startswith("python")
    if not (is_python and second.endswith(".py")):
        return
    if not os.path.exists(second):
        raise FileNotFoundError(f"the command's script {second!r} is not in {os.getcwd()}")
    if _is_our_python(_find(first)):  # Another version of Python may have another syntax.
        with open(second, "rb") as file, warnings.catch_warnings():
            warnings.simplefilter("ignore")  # They come again when the script runs.
            ast.parse(file.read(), second)


def _start(arguments: Sequence[str], output: int, host: Host) -> processes.Child:
    """In a process group of its own, with both output streams on `output`."""
    program = _find(arguments[0])
    code = _code_for_our_python(program, list(arguments[1:]))
    if code and CAN_FORK and not processes.cuda_is_initialised():
        return processes.fork(lambda: _run_python(code, output, host))
    popen = subprocess.Popen(
        [program, *arguments[1:]],
        stdout=output,
        stderr=output,
        env={"PYTHONUNBUFFERED": "1", "PYTHONFAULTHANDLER": "1", **os.environ},
        start_new_session=True,
    )
    return processes.Child(popen.pid, popen)


def _find(name: str) -> str:
    if program := shutil.which(name) or shutil.which(name, path=os.path.dirname(sys.executable)):
        return program
    fix = f"; write `python {name}`" if name.endswith(".py") else ""
    raise FileNotFoundError(f"the command's program {name!r} is not an executable here{fix}")


def _code_for_our_python(program: str, arguments: list[str]) -> list[str] | None:
    """The file, or `-m` and the module, with its arguments. None if the command is any other."""
    if not _is_our_python(program):
        # An installed command, such as torchrun, is a script whose first line names its Python.
        with contextlib.suppress(OSError), open(program, "rb") as file:
            line = os.fsdecode(file.readline(1000))
            if line.startswith("#!") and _is_our_python(line[2:].strip()):
                return [program, *arguments]
        return None
    match arguments[1:] if arguments[:1] == ["-u"] else arguments:
        case ["-m", _, *_] as code:
            return code
        case [script, *_] as code if script.endswith(".py") and os.path.isfile(script):
            return code
    return None


def _is_our_python(program: str) -> bool:
    # Environments share their interpreter's file, so its folder must match as well.
    return all(
        os.path.samefile(part(os.path.abspath(program)), part(sys.executable))
        for part in (str, os.path.dirname)
    )


def _run_python(code: list[str], output: int, host: Host) -> NoReturn:
    processes.leave_process_group()
    os.dup2(output, 1)
    os.dup2(output, 2)
    os.close(output)
    signals.dump_stacks_on_request(2)
    host.report_from_child()
    sweeper_watch.install()
    host.watch.when_imported("argparse", sweeper_watch.adapt_argparse)
    if client := current_client():
        client.gauge = memory.Gauge(os.getpid())
    status = 0
    try:
        run_as_main(code)
    except SystemExit as leaving:
        status = leaving.code if isinstance(leaving.code, int) else int(leaving.code is not None)
        if not isinstance(leaving.code, int | None):
            print(leaving.code, file=sys.stderr)
    except BaseException as error:
        status = 1
        _print_error(error)
        if host.debug:
            failures.debug(error)
    # Python waits for a script's threads however long they take, and they may do the training.
    threading._shutdown()  # type: ignore[attr-defined]
    host.watch.share()
    host.leave(status)


def run_as_main(code: list[str]) -> None:
    """Runs a file, or `-m` and a module, with its arguments, as the interpreter would."""
    main = sys.modules["__main__"] = ModuleType("__main__")
    if code[0] == "-m":
        sys.argv[:] = ["-m", *code[2:]]
        sys.path.insert(0, os.getcwd())
        runpy._run_module_as_main(code[1])  # type: ignore[attr-defined]
        return
    sys.argv[:] = code
    main.__file__ = path = os.path.abspath(code[0])
    sys.path.insert(0, os.path.dirname(os.path.realpath(path)))
    main.__loader__ = loader = importlib.machinery.SourceFileLoader("__main__", path)
    exec(loader.source_to_code(loader.get_data(path), path), vars(main))


def _print_error(error: BaseException) -> None:
    with contextlib.suppress(Exception):
        sys.stdout.flush()
    if sys.excepthook is not sys.__excepthook__:
        with contextlib.suppress(Exception):
            sys.excepthook(type(error), error, error.__traceback__)
            return
    os.write(2, failures.describe(error).traceback.encode())


class Execution:
    """A running command. Its output goes to the log at once, and then to whoever follows it."""

    def __init__(self, arguments: Sequence[str], host: Host) -> None:
        reader, writer = os.pipe()
        child = _start(arguments, writer, host)
        os.close(writer)
        self.pid = child.pid
        self.status: int | None = None
        self._events: queue.Queue[bytes | int] = queue.Queue(_BACKLOG)
        self._output_ended = False
        forked = [] if child.popen else [child.pid]
        signals.relay_stack_requests(lambda number, _: processes.send_signal(forked, number))
        threading.Thread(target=self._copy_output, args=(reader, host.log), daemon=True).start()
        threading.Thread(target=self._await_exit, args=(child,), daemon=True).start()

    def follow(self, deadline: float = math.inf) -> Iterator[bytes]:
        """What it prints until it has ended, with empty data now and then while it is silent."""
        while self.status is None and time.monotonic() < deadline:
            yield self._next(_TICK)
        # A straggler that keeps on printing must not hold the trial up.
        for _ in range(2 * _BACKLOG):
            if self.status is None or self._output_ended:
                return
            if not (data := self._next(_TIME_TO_DRAIN)):
                return
            yield data

    def stop(self, grace: float) -> Iterator[bytes]:
        """Send SIGTERM, and return what the command still prints.

        Whatever is left after the grace period is the supervisor's to kill.
        """
        if self.status is None:
            processes.signal_group(self.pid, signal.SIGTERM)
        return self.follow(time.monotonic() + grace)

    def _next(self, patience: float) -> bytes:
        """All the output that is waiting, or else the first that comes in this time."""
        output = b""
        with contextlib.suppress(queue.Empty):
            for _ in range(max(self._events.qsize(), 1)):
                if isinstance(event := self._events.get(timeout=patience), int):
                    self.status = event
                else:
                    output += event
                    self._output_ended = not event
        return output

    def _copy_output(self, reader: int, log: int) -> None:
        while data := os.read(reader, 2**16):
            with contextlib.suppress(OSError):
                os.write(log, data)
            self._events.put(data)
        self._events.put(b"")

    def _await_exit(self, child: processes.Child) -> None:
        self._events.put(child.poll(wait=True) or 0)
