"""Starts the fork server, tells it what trials import, and has it make supervisors."""

from __future__ import annotations

import contextlib
import socket
import subprocess
import weakref
from collections.abc import Callable, Mapping
from pathlib import Path

from sweeper.errors import ConfigError
from sweeper.launchers.base import LaunchContext, LauncherEvent, LauncherFailed, LauncherNotice
from sweeper.launchers.preload_plan import LibraryWatch, PreloadCache, PreloadPlan
from sweeper_workers.protocol.job import Command, Job
from sweeper_workers.protocol.orders import (
    AddSupervisor,
    Imports,
    PreloadFailed,
    Preloading,
    StaleImport,
    UnsafeToFork,
    UseHugePages,
    WorkerSetup,
)
from sweeper_workers.protocol.wire import Channel, Outbox
from sweeper_workers.system import CAN_FORK, interpreters, processes, signals

_TIME_TO_LEAVE = 2.0
_STARTS_BEFORE_HUGE_PAGES = 3
"""Moving to huge pages takes a moment, which should not delay the first result."""


class ForkServerClient:
    """The launcher's end of the fork server. It replaces one that has died or become unusable."""

    def __init__(
        self,
        job: Job,
        context: LaunchContext,
        preload: str | tuple[str, ...],
        environment: Mapping[str, str],
        emit: Callable[[LauncherEvent], None],
    ) -> None:
        self.generation = 0
        """Rises when supervisors made from now on are better than those made before."""
        self.masks: Mapping[str, str] = {}
        """A trial's GPU masks, which the fork server gets too. Libraries that count the GPUs on
        import, as torch 2.3 does, then find as many there as each trial has."""
        self._job = job
        self._log = Path(context.scratch, "forkserver.log")
        self._environment = environment
        self._emit = emit
        self._learns = job.fork and preload != "none"
        self._libraries = LibraryWatch(job.sys_path)
        self._cache = PreloadCache(context.objective, context.source)
        self._plan = PreloadPlan(
            preload if isinstance(preload, tuple) else (),
            self._cache.recall() if self._learns else Imports(),
        )
        self._children: list[processes.Child] = []
        self._outbox: Outbox | None = None
        """Queues messages for the current fork server, which reads nothing while it imports."""
        self._preloading: str | None = None
        self._starts_before_huge_pages = 0
        self._replaced_at = self._corrected_at = 0
        """The generations at which the fork server was last replaced, and last for being unsafe."""

    @property
    def expects_imports(self) -> bool:
        """Whether trials will soon say what they import. A command says so only at its end."""
        is_function = not isinstance(self._job.objective, Command)
        return self._learns and is_function and not (self.generation or self._plan.is_remembered)

    def descriptors(self) -> list[int]:
        return [self._outbox.channel.fileno()] if self._outbox else []

    def new_supervisor(self) -> Channel:
        """The channel to a new supervisor. Orders wait in it until the fork server has forked."""
        if not CAN_FORK:
            channel = self._start("supervisor")
            channel.send(self._setup())
            return channel
        if self._outbox is None:
            self._outbox = Outbox(self._start("forkserver"))
            self._outbox.send(self._setup())
            self._preload(self._plan.imports)
        ours, theirs = socket.socketpair()
        self._outbox.send(AddSupervisor(), close_in_forks(Channel(theirs)))
        return close_in_forks(Channel(ours))

    def was_corrected_since(self, generation: int) -> bool:
        """Whether the fork server of that generation was unsafe, and the cause is now removed."""
        return generation < self._corrected_at

    def note_start(self) -> None:
        """Count an attempt's start. After the first few, the fork server moves to huge pages."""
        self._starts_before_huge_pages -= 1
        if self._outbox and self._starts_before_huge_pages == 0:
            self.generation += 1
            self._outbox.send(UseHugePages())

    def use_environment(self, environment: Mapping[str, str]) -> None:
        if environment != self._environment:
            self._environment = environment
            self._replace()

    def check_libraries(self) -> None:
        """Replace the fork server if packages were installed or removed since it started.

        A trial would otherwise get the old version's preloaded modules beside the new one's others.
        """
        if (changes := self._libraries.changes()) is None:
            return
        if changes:
            text = (
                f"libraries changed while the sweep ran ({', '.join(changes)}): trials that start "
                "from now on use what is installed now, so results may not be comparable"
            )
            self._emit(LauncherNotice(text))
        self._replace()

    def learn(self, imports: Imports) -> None:
        if self._learns and (new := self._plan.learn(imports)).steps:
            self.generation += 1
            self._preload(new)
            self._cache.keep(self._plan.learned)

    def unlearn(self, stale: StaleImport, generation: int) -> None:
        """A trial of that generation set other variables than a library was imported under."""
        if generation < self._replaced_at:
            return
        if self._plan.is_remembered:
            self._plan.forget()
            self._correct()
        else:
            why = f"is imported under another {', '.join(stale.variables)} from trial to trial"
            self._leave_out(stale.library, why, unfit=False)

    def listen(self) -> None:
        """Act on what the fork server has said, and on its death."""
        self._children = [child for child in self._children if not self._is_reaped(child)]
        if not (outbox := self._outbox):
            return
        for message in outbox.channel.take():
            match message:
                case Preloading(library=library):
                    self._preloading = library
                case UnsafeToFork(library=None, why=why):
                    self._emit(LauncherNotice(f"Python {why} as it starts, so trials use `spawn`"))
                    self._job, self._learns = self._job.model_copy(update={"fork": False}), False
                    self._correct()
                case UnsafeToFork(library=str(library), why=why):
                    self._leave_out(library, why, unfit=True)
                case PreloadFailed(module=module, traceback=traceback):
                    text = f"preload: `{module}` cannot be imported\n{traceback}"
                    self._emit(LauncherFailed(ConfigError(text)))
        if outbox.channel.closed and outbox is self._outbox:
            self._on_death(outbox.channel.error)

    def output(self) -> str:
        """The end of what fork servers and supervisors have printed."""
        with contextlib.suppress(OSError):
            return self._log.read_text(errors="replace")[-4000:].strip()
        return ""

    def close(self) -> None:
        """End the fork servers. Call this once the supervisors are gone."""
        patience = 0 if self._preloading else _TIME_TO_LEAVE
        self._replace()
        for child in self._children:
            if not child.ends_within(patience):
                processes.signal_group(child.pid, signals.KILL)
                child.poll(wait=True)

    def _start(self, role: str) -> Channel:
        environment = {**self._environment, **self.masks}
        with self._log.open("ab") as log:
            streams = {"stdin": subprocess.DEVNULL, "stdout": log, "stderr": log}
            options = {} if self._job.foreground else streams
            popen, ours = interpreters.start(role, environment, **options)
        self._children.append(processes.Child(popen.pid, popen))
        return close_in_forks(Channel(ours))

    def _setup(self) -> WorkerSetup:
        left_out, unfit = tuple(self._plan.left_out), tuple(self._plan.unfit)
        return WorkerSetup(job=self._job, left_out=left_out, unfit=unfit)

    def _preload(self, imports: Imports) -> None:
        if self._outbox and self._job.fork and imports.steps:
            self._outbox.send(imports)
            self._starts_before_huge_pages = _STARTS_BEFORE_HUGE_PAGES

    def _is_reaped(self, child: processes.Child) -> bool:
        return child is not self._children[-1] and child.poll() is not None

    def _leave_out(self, library: str, why: str, *, unfit: bool) -> None:
        if library in self._plan.left_out:  # Nothing is learned, so it counts as a false start.
            self._replace()
            return
        if library != "sweeper":  # An integration is left out with its framework.
            text = f"{library} {why}, so it is not preloaded: each trial imports it"
            self._emit(LauncherNotice(text))
        self._plan.leave_out(library, unfit=unfit)
        self._cache.keep(self._plan.learned)
        self._correct()

    def _on_death(self, garbled: str | None) -> None:
        if garbled:
            self._emit(LauncherNotice(f"the fork server {garbled}"))
        # The signal does not change the status of a process that is already exiting.
        processes.send_signal([self._children[-1].pid], signals.KILL)
        if self._children[-1].poll(wait=True) != -signals.KILL and self._preloading:
            self._leave_out(self._preloading, "ends the process that preloads it", unfit=True)
        else:
            self._replace()

    def _correct(self) -> None:
        self._replace()
        self._corrected_at = self.generation

    def _replace(self) -> None:
        """Take further supervisors from a new fork server. The old one ends with its last."""
        if self._outbox:
            self._outbox.close()
        self._outbox = self._preloading = None
        self._replaced_at = self.generation = self.generation + 1


_channels: weakref.WeakSet[Channel] = weakref.WeakSet()


def close_in_forks(channel: Channel) -> Channel:
    """Have forked children close the channel, since its end must show that the coordinator died."""
    _channels.add(channel)
    return channel


def _close_inherited() -> None:
    """A child that a callback forks must not make a dead coordinator look alive."""
    for channel in _channels:
        channel.close()


processes.in_forked_children(_close_inherited)
