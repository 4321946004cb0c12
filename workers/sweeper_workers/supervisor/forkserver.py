"""The fork server: a process that holds the libraries, and from which supervisors are forked."""

from __future__ import annotations

import contextlib
import gc
import importlib
import os
import socket
import sys
import traceback
from collections.abc import Callable, Iterator
from typing import Any

from sweeper_workers.libraries import Libraries, collector_paused, top_of
from sweeper_workers.protocol.job import Command
from sweeper_workers.protocol.orders import (
    AddSupervisor,
    EnvChanges,
    Import,
    Imports,
    PreloadFailed,
    Preloading,
    UnsafeToFork,
    UseHugePages,
    WorkerSetup,
)
from sweeper_workers.protocol.wire import Channel, Message
from sweeper_workers.supervisor.supervisor import Supervisor
from sweeper_workers.system import pages, processes, signals
from sweeper_workers.system.processes import Child
from sweeper_workers.trial import loading, shutdown, switches

_KILL_INTERVAL = 0.05
_WHILE_IMPORTING: EnvChanges = {
    # With this, torch.cuda.is_available() asks NVML and leaves the driver alone.
    "PYTORCH_NVML_BASED_CUDA_CHECK": "1",
    # Up to 2.8, importing torch's compiler starts its pool. This defers that to the first use.
    "TORCH_WARM_POOL": "0",
}


class ForkServer:
    """Preloads what it is told to, forks supervisors, and cleans up after those that die."""

    def __init__(self, channel: Channel, setup: WorkerSetup) -> None:
        self._launcher = channel
        self._setup = setup
        self._preloader = Preloader(setup, channel.send)
        self._descendants = processes.Descendants()
        self._supervisors: list[tuple[Child, int]] = []
        """Each with our copy of its channel. The launcher finds the channel closed, and so takes
        the slot for free, only once we too have closed it: when the whole tree is gone."""

    def run(self) -> None:
        processes.die_with_parent()
        processes.adopt_orphans()
        self._wakeup = signals.child_wakeup()
        self._is_safe_to_fork = self._preloader.check_interpreter()
        while self._supervisors or not self._launcher.closed:
            self._handle_orders()
            orphans = self._reap_supervisors()
            if self._launcher.closed and not self._supervisors:
                break
            channels = [] if self._launcher.closed else [self._launcher.fileno()]
            self._wakeup.wait(channels, _KILL_INTERVAL if orphans else None)
        shutdown.leave_fork_server()

    def _handle_orders(self) -> None:
        for order in self._launcher.take():
            if isinstance(order, AddSupervisor):
                self._add_supervisor(self._launcher.descriptors.popleft())
            elif isinstance(order, UseHugePages):
                self._settle()
            elif isinstance(order, Imports):
                with collector_paused():
                    self._is_safe_to_fork = self._is_safe_to_fork and self._preloader.load(order)
                import_env = order.import_env | self._setup.import_env
                shares_data = self._setup.shares_data or any(s.requested for s in order.steps)
                learned = {"import_env": import_env, "shares_data": shares_data}
                self._setup = self._setup.model_copy(update=learned)
                # A library may have taken a signal for itself.
                self._wakeup.close()
                self._wakeup = signals.child_wakeup()
                self._launcher.send(Preloading(library=None))

    def _settle(self) -> None:
        """Do once what each trial would otherwise repeat, and make this process cheap to fork."""
        with contextlib.suppress(Exception):  # The trial meets the error again, and reports it.
            loading.compile_ahead(self._setup.job.objective)
        switches.seed_ahead()
        gc.freeze()
        pages.use_huge_pages()

    def _add_supervisor(self, descriptor: int) -> None:
        if not self._is_safe_to_fork:
            os.close(descriptor)
            return

        def supervise() -> None:
            self._wakeup.close()
            inherited = [*self._launcher.descriptors, *(held for _, held in self._supervisors)]
            self._launcher.close()
            for other in inherited:
                os.close(other)
            os.set_inheritable(descriptor, False)
            Supervisor(Channel(socket.socket(fileno=descriptor)), self._setup).run()

        # A collection in a trial would otherwise write to, and so copy, every page of objects.
        gc.freeze()
        self._supervisors.append((processes.fork(supervise), descriptor))

    def _reap_supervisors(self) -> bool:
        """End what dead supervisors left behind. Returns whether any of it remains."""
        processes.reap(supervisor for supervisor, _ in self._supervisors)
        alive = [entry for entry in self._supervisors if entry[0].status is None]
        dead = [entry for entry in self._supervisors if entry[0].status is not None]
        if any(supervisor.status for supervisor, _ in dead) and self._descendants.kill(
            but=[supervisor.pid for supervisor, _ in alive]
        ):
            return True
        for _, descriptor in dead:
            with contextlib.suppress(OSError):
                os.close(descriptor)
        self._supervisors = alive
        return False


class Preloader:
    """Imports libraries, and checks after each that the process is still safe to fork."""

    def __init__(self, setup: WorkerSetup, tell: Callable[[Message], None]) -> None:
        self._job = setup.job
        self._left_out = set(setup.left_out)
        self._libraries = Libraries(setup.job.own_packages)
        self._tell = tell
        self._tried: str | None = None

    def check_interpreter(self) -> bool:
        if self._job.fork and (why := processes.why_unsafe_to_fork()):
            self._tell(UnsafeToFork(library=None, why=why))
            return False
        return True

    def load(self, imports: Imports) -> bool:
        """Returns whether the fork server is still safe to fork."""
        self._tried = None
        for step in imports.steps:
            if step.module in sys.modules or not (step.requested or step.module in self._libraries):
                continue
            library = top_of(step.module)
            if library != self._tried:
                self._tried = library
                self._tell(Preloading(library=library))
            try:
                why = self._import(step)
            except BaseException as error:
                if step.requested:
                    self._tell(PreloadFailed(module=step.module, traceback=traceback.format_exc()))
                    return False
                why = f"cannot be imported on its own ({type(error).__name__}: {error})"
            if why:
                self._tell(UnsafeToFork(library=library, why=why))
                return False
        return True

    def _import(self, step: Import) -> str | None:
        """Returns why the process is no longer safe to fork, or None."""
        before = set(sys.modules)
        with (
            _environment(_WHILE_IMPORTING | step.env) as read,
            self._search_path(step),
            shutdown.keeping_cleanups(),
            contextlib.suppress(*(() if step.requested else (ModuleNotFoundError,))),
        ):
            importlib.import_module(step.module)
        for top in sorted(name for name in set(sys.modules) - before if "." not in name):
            if top in self._left_out:
                return f"imports {top}, which is left out"
            if not step.requested and self._is_users(top):
                return f"imports your own module {top}"
        if self._job.ranks > 1 and read & {"RANK", "LOCAL_RANK"}:
            return "reads its rank when it is imported"
        return processes.why_unsafe_to_fork()

    @contextlib.contextmanager
    def _search_path(self, step: Import) -> Iterator[None]:
        """Let the user's modules be found where a command's script would find them."""
        if not (step.requested and isinstance(command := self._job.objective, Command)):
            yield
            return
        script = next((part for part in command.arguments if part.endswith(".py")), None)
        folder = os.path.dirname(os.path.realpath(script)) if script else os.getcwd()
        sys.path.insert(0, folder)
        try:
            yield
        finally:
            with contextlib.suppress(ValueError):
                sys.path.remove(folder)

    def _is_users(self, top: str) -> bool:
        # Libraries also write modules to temporary folders, and make some with no file at all.
        file = getattr(sys.modules[top], "__dict__", {}).get("__file__") or ""
        homes = tuple(entry + os.sep for entry in (*self._job.sys_path, self._job.cwd))
        return top != "__mp_main__" and file.startswith(homes) and top not in self._libraries


@contextlib.contextmanager
def _environment(changes: EnvChanges) -> Iterator[set[str]]:
    """Make the changes for a while, and give the variables that Python code asks for meanwhile.

    What a library itself sets stays, even if that is the very value that we had given it.
    """
    restored = {name: os.environ.get(name) for name in changes}
    read: set[str] = set()
    plain: Any = type(os.environ)

    class RecordingEnviron(plain):  # type: ignore[misc]
        def __getitem__(self, name: str) -> Any:
            read.add(name)
            return super().__getitem__(name)

        def __setitem__(self, name: str, value: str) -> None:
            restored.pop(name, None)
            super().__setitem__(name, value)

        def setdefault(self, name: str, value: str) -> Any:
            if name in restored and restored[name] is None:
                restored[name] = value
            return super().setdefault(name, value)

    _apply(changes)
    os.environ.__class__ = RecordingEnviron
    try:
        yield read
    finally:
        os.environ.__class__ = plain
        _apply(restored)


def _apply(changes: EnvChanges) -> None:
    for name, value in changes.items():
        if value is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = value
