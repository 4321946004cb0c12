"""Keeps a template that is fit to fork and holds what trials import, and has it make keepers."""

from __future__ import annotations

import contextlib
import socket
import subprocess
import weakref
from collections.abc import Callable, Mapping
from pathlib import Path

from sweeper.errors import ConfigError
from sweeper.launchers.base import Errand, Remark
from sweeper.launchers.syllabus import Memory, Syllabus
from sweeper_workers.job import Command, Job
from sweeper_workers.orders import (
    AddKeeper,
    Briefing,
    Imports,
    PreloadFailed,
    Settle,
    Spoiled,
    Stale,
    Trying,
)
from sweeper_workers.system import CAN_FORK, processes, signals
from sweeper_workers.wire import Channel

_MAX_DEATHS = 3
_TIME_TO_LEAVE = 2.0
_STARTS_TO_SETTLE = 3
"""Settling takes a moment, which neither the first result nor each new import should cost."""


class Nursery:
    def __init__(
        self,
        job: Job,
        errand: Errand,
        preload: str | tuple[str, ...],
        environment: Mapping[str, str],
        tell: Callable[[Remark], None],
    ) -> None:
        self.generation = 0
        """Rises when keepers made from now on are better than those made before."""
        self._job = job
        self._log = Path(errand.scratch, "template.log")
        self._environment = environment
        self._tell = tell
        self._learns = job.fork and preload != "none"
        self._memory = Memory(errand.objective, errand.source)
        self._syllabus = Syllabus(
            preload if isinstance(preload, tuple) else (),
            self._memory.recall() if self._learns else Imports(),
        )
        self._children: list[processes.Child] = []
        self._template: Channel | None = None
        self._trying: str | None = None
        self._deaths = 0
        self._starts_to_settle = 0
        self._renewed = 0
        """The generation with which the current template began."""

    @property
    def expects_lesson(self) -> bool:
        """Whether the first trials are about to say what they import. A script does only last."""
        is_function = not isinstance(self._job.objective, Command)
        return (
            self._learns and is_function and not (self.generation or self._syllabus.is_remembered)
        )

    def descriptors(self) -> list[int]:
        return [self._template.fileno()] if self._template else []

    def new_keeper(self) -> Channel:
        """It takes orders at once, and carries them out when the template has caught up."""
        if not CAN_FORK:
            return self._start("keeper")
        if self._template is None:
            self._template = self._start("template")
            self._teach(self._syllabus.imports)
        ours, theirs = socket.socketpair()
        with theirs:
            self._template.send(AddKeeper(), [theirs.fileno()])
        return _lifeline(Channel(ours))

    def note_success(self) -> None:
        """An attempt has started."""
        self._deaths = 0
        self._starts_to_settle -= 1
        if self._template and self._starts_to_settle == 0:
            self.generation += 1
            self._template.send(Settle())

    def learn(self, imports: Imports) -> None:
        if self._learns and (new := self._syllabus.learn(imports)).steps:
            self.generation += 1
            self._teach(new)
            self._memory.keep(self._syllabus.learned)

    def unlearn(self, stale: Stale, generation: int) -> None:
        """A trial of that generation set other variables than a library was imported under."""
        if generation < self._renewed:
            return
        if self._syllabus.is_remembered:
            self._syllabus.forget()
            self._renew()
        else:
            why = f"is imported under another {', '.join(stale.variables)} from trial to trial"
            self._leave_out(stale.library, why, unfit=False)

    def listen(self) -> None:
        self._children = [child for child in self._children if not self._is_reaped(child)]
        if not (template := self._template):
            return
        for message in template.take():
            match message:
                case Trying(library=library):
                    self._trying = library
                case Spoiled(library=None, why=why):
                    self._tell(Remark(f"Python {why} as it starts, so trials use `spawn`"))
                    self._job, self._learns = self._job.model_copy(update={"fork": False}), False
                    self._renew()
                case Spoiled(library=str(library), why=why):
                    self._leave_out(library, why, unfit=True)
                case PreloadFailed(module=module, traceback=traceback):
                    raise ConfigError(f"preload: `{module}` cannot be imported\n{traceback}")
        if template.closed and template is self._template:
            self._mourn()

    def output(self) -> str:
        """The end of what templates and keepers have printed."""
        with contextlib.suppress(OSError):
            return self._log.read_text(errors="replace")[-4000:].strip()
        return ""

    def close(self) -> None:
        """The keepers are gone by now."""
        patience = 0 if self._trying else _TIME_TO_LEAVE
        self._renew()
        for child in self._children:
            if not child.ends_within(patience):
                processes.signal_group(child.pid, signals.KILL)
                child.poll(wait=True)

    def _start(self, role: str) -> Channel:
        with self._log.open("ab") as log:
            streams = {"stdin": subprocess.DEVNULL, "stdout": log, "stderr": log}
            child, channel = processes.start_interpreter(
                role, self._environment, **({} if self._job.foreground else streams)
            )
        self._children.append(child)
        left_out, unfit = tuple(self._syllabus.left_out), tuple(self._syllabus.unfit)
        channel.send(Briefing(job=self._job, left_out=left_out, unfit=unfit))
        return _lifeline(channel)

    def _teach(self, imports: Imports) -> None:
        if self._template and self._job.fork and imports.steps:
            self._template.send(imports)
            self._starts_to_settle = _STARTS_TO_SETTLE

    def _is_reaped(self, child: processes.Child) -> bool:
        return child is not self._children[-1] and child.poll() is not None

    def _leave_out(self, library: str, why: str, *, unfit: bool) -> None:
        if library not in self._syllabus.left_out:
            if library != "sweeper":  # An integration is left out with its framework.
                self._tell(
                    Remark(f"{library} {why}, so it is not preloaded: each trial imports it")
                )
            self._syllabus.leave_out(library, unfit=unfit)
            self._memory.keep(self._syllabus.learned)
        self._renew()

    def _mourn(self) -> None:
        if self._trying and self._children[-1].poll(wait=True) != -signals.KILL:
            self._leave_out(self._trying, "ends the process that preloads it", unfit=True)
            return
        self._deaths += 1
        if self._deaths > _MAX_DEATHS:
            raise ConfigError(
                f"the process that starts trials keeps dying\n{self.output()}".strip()
            )
        self._renew()

    def _renew(self) -> None:
        """The next keeper comes from a new template. The old one ends after its last keeper."""
        if self._template:
            self._template.close()
        self._template = self._trying = None
        self._renewed = self.generation = self.generation + 1


_lifelines: weakref.WeakSet[Channel] = weakref.WeakSet()


def _lifeline(channel: Channel) -> Channel:
    _lifelines.add(channel)
    return channel


def _let_go() -> None:
    """A child that a callback forks must not make a dead coordinator look alive."""
    for channel in _lifelines:
        channel.close()


processes.in_forked_children(_let_go)
