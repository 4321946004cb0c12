"""Freezes and thaws an attempt's process tree, which notices nothing but the time.

The CUDA driver needs a process's threads in order to move its GPU memory. So that memory goes to
the host before the tree is suspended, and comes back after the tree has been continued.
"""

from __future__ import annotations

import os
import socket
import time
from collections.abc import Callable, Mapping
from pathlib import Path

from sweeper_workers.command.site import sweeper_clock
from sweeper_workers.protocol.job import MASKS, Job
from sweeper_workers.protocol.orders import Freeze, NotFrozen, NowFrozen
from sweeper_workers.system import GVISOR, LINUX, cuda_checkpoint, files, memory, processes, signals
from sweeper_workers.system.gpu_users import gpu_users

_PASSED = "passed"


class FreezingFailed(Exception):
    """The attempt's GPU memory may be damaged, so it must not go on."""


class _DriverCall:
    """One run of the program `cuda_checkpoint`."""

    def __init__(
        self, action: cuda_checkpoint.Action, pid: int, env: Mapping[str, str], now: float
    ) -> None:
        self.action, self.deadline = action, now + cuda_checkpoint.time_limit()
        self._output = os.memfd_create("output")
        command = cuda_checkpoint.command(action, pid)
        streams = [(os.POSIX_SPAWN_DUP2, self._output, stream) for stream in (1, 2)]
        self.process = processes.Child(
            os.posix_spawn(command[0], command, env, file_actions=streams)
        )

    def end(self) -> str | None:
        """Kill the program if it still runs. Returns why it has failed, if it has."""
        said = os.pread(self._output, 4096, 0).decode(errors="replace")
        os.close(self._output)
        if self.process.status is None:
            processes.send_signal([self.process.pid], signals.KILL)
        return cuda_checkpoint.why_failed(self.process.status, said)


class Freezer:
    """Brings the tree to the state that was last ordered, in steps that never block."""

    def __init__(
        self,
        job: Job,
        env: Mapping[str, str],
        members: Callable[[], set[int]],
        measure: Callable[[], NowFrozen],
        answer: Callable[[NowFrozen | NotFrozen], None],
    ) -> None:
        self._ranks, self._env = job.ranks, env
        self._members, self._measure, self._answer = members, measure, answer
        self._verdict = Path(job.scratch, f"cuda-checkpoint-{socket.gethostname()}")
        """Tells this machine's supervisors that the probe has passed, or else what went wrong."""
        self._study = Path(job.scratch).resolve().parent
        self._order: Freeze | None = None
        self._is_suspended = False
        self._moved: int | None = None
        """The process whose GPU memory is on the host, or on its way there or back."""
        self._peak_before_move = 0
        self.call: _DriverCall | None = None
        self._suspended_at = self._frozen_time = 0
        self._clock = os.memfd_create("frozen time") if LINUX and job.may_pause else None
        self.variables: dict[str, str] = {}
        """What the attempt's processes need in their environment."""
        if self._clock is not None:
            os.ftruncate(self._clock, sweeper_clock.FORMAT.size)
            self.variables[sweeper_clock.FILE_VARIABLE] = f"/proc/{os.getpid()}/fd/{self._clock}"

    def close(self) -> None:
        if self.call:
            self.call.end()
        if self._clock is not None:
            os.close(self._clock)

    @property
    def is_frozen(self) -> bool:
        """While this is true, the attempt's time and memory count against no limit."""
        return bool(self._order or self._moved)

    def freeze(self, order: Freeze) -> None:
        self._order = order

    def thaw(self) -> None:
        self._order = None
        if self._is_suspended:
            self._is_suspended = False
            self._frozen_time += time.monotonic_ns() - self._suspended_at
            if self._clock is not None:
                os.pwrite(self._clock, sweeper_clock.FORMAT.pack(self._frozen_time), 0)
            processes.send_signal(sorted(self._members(), reverse=True), signals.CONTINUE)

    def cancel(self) -> bool:
        """The attempt is being stopped. Returns whether it has given up its GPU, so cannot run."""
        order, self._order = self._order, None
        return bool(order and self._moved)

    def advance(self, now: float) -> None:
        """Take the next step, if one is due. Raises `FreezingFailed`."""
        if call := self.call:
            if call.process.status is None and now < call.deadline:
                return
            self.call = None
            self._conclude(call)
        try:
            if self._order and not self._is_suspended:
                self._freeze(self._order, now)
            elif self._moved and not self._order:
                self.call = _DriverCall("resume", self._moved, {**os.environ, **self._env}, now)
        except OSError as error:
            if self._moved:
                raise FreezingFailed(error) from None
            self._refuse(f"of an error: {error}")

    def _freeze(self, order: Freeze, now: float) -> None:
        env = {**os.environ, **self._env}
        may_use_gpu = LINUX and env.get(MASKS[0]) != "" and not self._moved
        members = self._members()
        users = gpu_users(members) if may_use_gpu else set()
        locked = () if self._moved else files.locked_by(members)
        if not signals.SUSPEND or (order.on_gpu and not LINUX):
            self._refuse("this system cannot suspend it")
        elif GVISOR:
            self._refuse("this sandbox does not show whether it holds a lock or has set an alarm")
        elif path := next((p for p in locked if not Path(p).is_relative_to(self._study)), None):
            self._refuse(f"it has locked {path}, which the next trial may wait for")
        elif not self._moved and any(map(signals.handles_alarm, members)):
            self._refuse("it may have set an alarm, which would go off")
        elif not users:
            self._suspend_tree()
        elif not order.on_gpu:
            self._refuse("it uses a GPU that is not listed in `gpus`")
        elif self._ranks > 1 or "," in env[MASKS[0]]:
            self._refuse("it has several ranks or GPUs")
        elif len(users) > 1:
            self._refuse("several of its processes use the GPU")
        elif not (verdict := self._verdict.exists() and self._verdict.read_text()):
            self.call = _DriverCall("probe", 0, env, now)
        elif verdict != _PASSED:
            self._refuse(f"GPU memory cannot be moved here ({verdict})")
        else:
            self._peak_before_move = self._measure().peak_memory
            self.call = _DriverCall("suspend", user := users.pop(), env, now)
            self._moved = user

    def _suspend_tree(self) -> None:
        self._is_suspended = True
        suspended: set[int] = set()
        while new := self._members() - suspended:  # A process may fork until it is suspended.
            processes.send_signal(sorted(new), signals.SUSPEND)
            suspended |= new
        self._suspended_at, frozen = time.monotonic_ns(), self._measure()
        if self._moved:  # A peak says what a running trial needs, which has no such copy.
            frozen = frozen.model_copy(update={"peak_memory": self._peak_before_move})
        self._answer(frozen)

    def _conclude(self, call: _DriverCall) -> None:
        why = call.end()
        if call.process.status == cuda_checkpoint.DECLINED and call.action != "resume":
            self._moved = None
            self._refuse(f"its GPU memory could not be moved ({why})")
        elif call.action == "probe":
            self._remember(why or _PASSED)
        elif why:
            # Later trials are then not frozen, and so get to save.
            self._remember(why)
            raise FreezingFailed(why)
        elif call.action == "resume" and self._moved:
            memory.forget_peak(self._moved)
            self._moved = None

    def _remember(self, verdict: str) -> None:
        try:
            draft = Path(f"{self._verdict}.{os.getpid()}")
            draft.write_text(verdict)
            draft.replace(self._verdict)
        except OSError as error:
            self._refuse(f"of an error: {error}")

    def _refuse(self, why: str) -> None:
        if order := self._order:
            self._order = None
            self._answer(NotFrozen(token=order.token, why=why))
