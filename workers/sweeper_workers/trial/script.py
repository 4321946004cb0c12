"""Starts a command's process. One that runs our own Python is forked, libraries and all."""

from __future__ import annotations

import contextlib
import importlib.machinery
import os
import runpy
import shutil
import subprocess
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from types import ModuleType
from typing import NoReturn

from sweeper_workers.system import CAN_FORK, fork_safety, processes, signals
from sweeper_workers.trial import failures
from sweeper_workers.trial.imports import ImportWatch


@dataclass(frozen=True)
class Host:
    """What a command needs of the process that it is run from."""

    watch: ImportWatch
    log: int
    debug: bool
    lend_voice: Callable[[], None]
    leave: Callable[[int], NoReturn]


def start(arguments: Sequence[str], output: int, host: Host) -> processes.Child:
    """In a process group of its own, with both output streams on `output`."""
    if os.path.basename(arguments[0]) == "env" and arguments[1:2] and arguments[1][0] != "-":
        arguments = arguments if "=" in arguments[1] else arguments[1:]
    beside_python = os.path.dirname(sys.executable)
    program = shutil.which(arguments[0]) or shutil.which(arguments[0], path=beside_python)
    if program is None:
        raise FileNotFoundError(f"the command's program {arguments[0]!r} is not an executable here")
    rest = list(arguments[2:] if arguments[1:2] == ["-u"] else arguments[1:])
    forkable = CAN_FORK and not fork_safety.cuda_is_initialised()
    if forkable and _is_our_python(program) and _names_code(rest):
        return processes.fork(lambda: _run_python(rest, output, host))
    popen = subprocess.Popen(
        [program, *arguments[1:]],
        stdout=output,
        stderr=output,
        env={"PYTHONUNBUFFERED": "1", "PYTHONFAULTHANDLER": "1", **os.environ},
        start_new_session=True,
    )
    return processes.Child(popen.pid, popen)


def _is_our_python(program: str) -> bool:
    # Environments share their interpreter's file, so its folder must match as well.
    return all(
        os.path.samefile(part(os.path.abspath(program)), part(sys.executable))
        for part in (str, os.path.dirname)
    )


def _names_code(arguments: Sequence[str]) -> bool:
    if arguments[:1] == ["-m"]:
        return len(arguments) > 1
    return bool(arguments) and arguments[0].endswith(".py") and os.path.isfile(arguments[0])


def _run_python(arguments: list[str], output: int, host: Host) -> NoReturn:
    processes.leave_process_group()
    os.dup2(output, 1)
    os.dup2(output, 2)
    os.close(output)
    signals.dump_stacks_on_request(2)
    host.lend_voice()
    status = 0
    try:
        if arguments[0] == "-m":
            _run_module(arguments[1:])
        else:
            _run_file(arguments)
    except SystemExit as leaving:
        status = leaving.code if isinstance(leaving.code, int) else int(leaving.code is not None)
        if not isinstance(leaving.code, int | None):
            print(leaving.code, file=sys.stderr)
    except BaseException as error:
        status = 1
        with contextlib.suppress(Exception):
            sys.stdout.flush()
        os.write(2, failures.describe(error).traceback.encode())
        if host.debug:
            failures.debug(error)
    host.watch.share()
    host.leave(status)


def _run_module(arguments: list[str]) -> None:
    sys.argv[:] = arguments
    sys.path.insert(0, os.getcwd())
    runpy.run_module(arguments[0], run_name="__main__", alter_sys=True)


def _run_file(arguments: list[str]) -> None:
    path = os.path.abspath(arguments[0])
    sys.argv[:] = arguments
    sys.path.insert(0, os.path.dirname(os.path.realpath(path)))
    main = sys.modules["__main__"] = ModuleType("__main__")
    main.__file__ = path
    main.__loader__ = loader = importlib.machinery.SourceFileLoader("__main__", path)
    exec(loader.source_to_code(loader.get_data(path), path), vars(main))
