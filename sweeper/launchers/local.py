"""Runs trials on this machine."""

from __future__ import annotations

import contextlib
import os
import time
from collections.abc import Container, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from typing import Literal

import psutil

from sweeper.errors import ConfigError
from sweeper.launchers.allowance import MOST_FROZEN, Allowance, is_emergency
from sweeper.launchers.base import (
    Crowded,
    GpuAllocation,
    LaunchContext,
    LauncherEvent,
    LauncherFailed,
    LauncherNotice,
    Lost,
    ResourceRequest,
)
from sweeper.launchers.forkserver import ForkServerClient
from sweeper.launchers.job_ids import AttemptJobIds
from sweeper.resources.gpus import (
    find_gpus,
    masks_for,
    memory_held,
    most_trials_when_sharing,
    placements,
    plan_jobs,
)
from sweeper_workers.protocol.job import Command, Job, Limits
from sweeper_workers.protocol.orders import (
    AttemptOrder,
    Ended,
    Exit,
    Freeze,
    Imports,
    NotFrozen,
    NowFrozen,
    StaleImport,
    Start,
    Started,
    Stop,
    Thaw,
    Usage,
)
from sweeper_workers.protocol.wire import Channel, wait_readable
from sweeper_workers.system import cgroups, memory, processes

_THREAD_COUNTS = ("OMP_NUM_THREADS", "MKL_NUM_THREADS")
_TIME_TO_EXIT = 10.0
_MEMORY_INTERVAL = 0.2
_OF_ANOTHER_LAUNCHER = (
    *("RANK", "LOCAL_RANK", "GROUP_RANK", "NODE_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE"),
    *("SLURM_NTASKS", "SLURM_NPROCS", "SLURM_NTASKS_PER_NODE", "SLURM_PROCID", "SLURM_LOCALID"),
    *("OMPI_COMM_WORLD_*", "MV2_COMM_WORLD_*", "PMI_RANK", "PMI_SIZE", "JSM_NAMESPACE_*"),
)
"""With these, Lightning and others would take a trial for one rank of the sweep's own job."""
_TASK_LAUNCHERS = ("srun", "mpirun", "mpiexec")
"""As a trial's command, these need to know how many tasks the job has."""


def check_limits(limits: Limits, machine: str = "this machine ") -> None:
    """Refuses a limit that supervisors cannot enforce here. An agent's caller names the machine."""
    if limits.memory and not memory.is_measurable():
        raise ConfigError(
            f"{machine}cannot enforce `trial_memory`, because its kernel does not tell what memory "
            "a trial's processes share, as in a gVisor sandbox: remove that setting"
        )


@dataclass
class _Booking:
    """An attempt that has been handed to a supervisor."""

    order: Start
    allocation: GpuAllocation
    pids: tuple[int, ...] = ()
    """The process ids of its ranks, once it has started."""
    stopped: bool = False
    has_slot: bool = True
    is_frozen: bool = False
    """From the order to freeze it until the order to thaw or stop it."""
    memory: int = 0
    peak_gpu_memory: int = 0
    dying: Sequence[psutil.Process] = ()
    """What is left of it after its supervisor was lost."""


@dataclass(eq=False)
class _Supervisor:
    """The launcher's end of a supervisor process."""

    channel: Channel
    generation: int
    booking: _Booking | None = None


class LocalLauncher:
    """Gives each attempt a supervisor from the fork server, and a share of this machine's GPUs."""

    host: str | None = None

    def __init__(
        self,
        needs: ResourceRequest,
        cores: int | None = None,
        environ: Mapping[str, str] = os.environ,
    ) -> None:
        self._environ = environ
        self._needs = needs
        self._cores = cores or cgroups.usable_cores()
        self._gpus = find_gpus(needs.gpus, self._environ)
        if needs.requires_gpus and needs.gpus == "auto" and not self._gpus:
            raise ConfigError(
                "gpus_per_trial: no NVIDIA GPU was found (see `sweep doctor`); list other GPUs "
                "under `gpus`, or set `gpus: none` to run on the CPU"
            )
        self._events: list[LauncherEvent] = []
        self._supervisors: list[_Supervisor] = []
        self._orphans: list[tuple[_Booking, Lost]] = []
        """Attempts whose supervisor died. Each keeps its slot until its processes are gone."""
        self._is_open = self._has_failed = False
        self._must_ask_nvml = True
        """NVML is asked once for each start and end, and not whenever a vacancy is declined."""
        self._allowance, self._check_memory_at = Allowance(), 0.0
        self.resize(needs.jobs)

    def open(self, job: Job, context: LaunchContext) -> None:
        check_limits(job.limits)
        self._job = job
        self._job_ids = AttemptJobIds(self._environ, job.env, context.scratch)
        self._fork_server = ForkServerClient(
            job, context, self._needs.preload, self._environment(job), self._on_event
        )
        self._is_open = True

    def has_room(self) -> bool:
        # More trials than cores, all importing at once, would be slower than waiting to learn.
        limit = min(self.jobs, self._cores) if self._fork_server.expects_imports else self.jobs
        return len(self._bookings()) < limit and not self._has_failed

    def expect(self, attempts: int) -> None:
        """Does nothing, because idle slots on this machine cost nothing."""

    def resize(self, jobs: int | Literal["auto"]) -> None:
        needs = self._needs
        shares = needs.shares_gpus and self._gpus
        most_trials = most_trials_when_sharing(jobs, len(self._gpus), self._cores) if shares else 1
        per_trial = needs.gpus_per_trial / most_trials
        plan = plan_jobs(jobs, self._gpus, per_trial, cores=self._cores, ranks=needs.ranks)
        self.jobs, self._most_trials, self._most_running = plan.jobs, most_trials, 0
        self._events += (LauncherNotice(notice, warning=False) for notice in plan.notices)
        if self._is_open:  # Each trial's share of the cores may have changed.
            self._fork_server.use_environment(self._environment(self._job))

    def vacancies(self) -> list[GpuAllocation]:
        per_trial = self._needs.gpus_per_trial
        booked = [booking.allocation.gpus for booking in self._bookings()]
        has_choice = self._needs.shares_gpus or len(self._gpus) > self.jobs * per_trial
        if has_choice and self._must_ask_nvml:
            self._note_busy_gpus(booked)
        self._must_ask_nvml = False
        return [
            replace(
                GpuAllocation.on(gpus, per_trial),
                most_trials=1 if any(gpu.busy for gpu in gpus) else self._most_trials,
            )
            for gpus in placements(self._gpus, booked, per_trial / self._most_trials)
        ]

    def start(self, order: Start, allocation: GpuAllocation) -> None:
        """On a cluster, Ray or Slurm has chosen the `allocation`."""
        self._must_ask_nvml = True
        order = order.model_copy(update={"env": order.env | self._job_ids.for_next_attempt()})
        if allocation.gpus:
            share = order.gpu_share or self._needs.gpus_per_trial
            self._fork_server.masks = masks_for(allocation.gpus, {**self._environ, **self._job.env})
            env = {**order.env, **self._fork_server.masks}
            order = order.model_copy(update={"env": env, "gpu_share": share if share < 1 else None})
        self._fork_server.check_libraries()
        self._hand_over(_Booking(order, allocation))
        self._most_running = max(self._most_running, len(self._bookings()))

    def thawable(self) -> set[str]:
        vacant = {each.gpus for each in self.vacancies()}
        return {each.order.token for each in self._frozen() if each.allocation.gpus in vacant}

    def send(self, order: AttemptOrder) -> None:
        for supervisor in self._supervisors:
            if (booking := supervisor.booking) and booking.order.token == order.token:
                match order:
                    case Freeze():
                        self._freeze(supervisor, booking, order.gpu_memory)
                    case Thaw():
                        booking.is_frozen, self._must_ask_nvml = False, True
                        booking.has_slot |= order.takes_slot
                        supervisor.channel.send(order)
                    case Stop():
                        self._stop(supervisor, booking, order)
                return

    def descriptors(self) -> Iterable[int]:
        supervisors = (supervisor.channel.fileno() for supervisor in self._supervisors)
        return [*self._fork_server.descriptors(), *supervisors]

    def take(self, readable: Container[int]) -> list[LauncherEvent]:
        ready = [each for each in self._supervisors if each.channel.fileno() in readable]
        if any(descriptor in readable for descriptor in self._fork_server.descriptors()):
            self._fork_server.listen()
        for supervisor in ready:
            self._listen(supervisor)
        self._kill_orphans()
        self._check_memory()
        events, self._events = self._events, []
        return events

    def close(self) -> None:
        for supervisor in self._supervisors:
            supervisor.channel.send(Exit())
        for supervisor in self._supervisors:
            # Its channel closes when its whole tree is gone.
            while supervisor.booking and not supervisor.channel.closed:
                if not wait_readable([supervisor.channel.fileno()], _TIME_TO_EXIT):
                    break
                supervisor.channel.take()
            supervisor.channel.close()
        self._supervisors.clear()
        if self._is_open:
            self._is_open = False
            self._fork_server.close()

    def _on_event(self, event: LauncherEvent) -> None:
        self._has_failed |= isinstance(event, LauncherFailed)
        self._events.append(event)

    def _environment(self, job: Job) -> dict[str, str]:
        program = job.objective.arguments[0] if isinstance(job.objective, Command) else ""
        hidden = ("RANK",) if os.path.basename(program) in _TASK_LAUNCHERS else _OF_ANOTHER_LAUNCHER
        inherited = {
            name: value
            for name, value in self._environ.items()
            if not any(fnmatchcase(name, pattern) for pattern in hidden)
        }
        environment = {"PYTHONFAULTHANDLER": "1", **inherited, **job.env, **self._job_ids.shared}
        if self._needs.gpus == "none":
            environment |= masks_for((), environment)
        share = max(1, self._cores // (self.jobs * job.ranks))
        if share < len(cgroups.allowed_cpus()) and environment.keys().isdisjoint(_THREAD_COUNTS):
            environment["OMP_NUM_THREADS"] = str(share)
        return environment

    def _bookings(self) -> list[_Booking]:
        """The attempts that have a slot."""
        supervised = [supervisor.booking for supervisor in self._supervisors if supervisor.booking]
        return [b for b in (*supervised, *(booking for booking, _ in self._orphans)) if b.has_slot]

    def _frozen(self) -> list[_Booking]:
        bookings = (supervisor.booking for supervisor in self._supervisors)
        return [each for each in bookings if each and each.is_frozen and not each.has_slot]

    def _stop(self, supervisor: _Supervisor, booking: _Booking, order: Stop) -> None:
        booking.stopped, booking.is_frozen = True, False
        supervisor.channel.send(order)
        # A supervisor says `Started` and then reads its orders before it runs anything. So if it
        # has not said that by now, it never will run this attempt. Waiting for its answer could
        # take long, because the fork server may be in a slow import.
        self._listen(supervisor)
        if supervisor.booking is booking and not booking.pids:
            self._events.append(Ended(token=order.token, stop="order"))
            self._dismiss(supervisor)

    def _freeze(self, supervisor: _Supervisor, booking: _Booking, reported: int) -> None:
        token, place = booking.order.token, booking.allocation
        moved = max(booking.peak_gpu_memory, reported) or place.allowance
        if place.gpus and moved and moved > self._spare(*memory.free_and_total(self._environ)):
            self._events.append(
                NotFrozen(token=token, why="its GPU memory does not fit the host's")
            )
        else:
            booking.is_frozen = True
            supervisor.channel.send(Freeze(token=token, on_gpu=bool(place.gpus)))

    def _spare(self, free: int, total: int) -> float:
        running = [booking.memory for booking in self._bookings()]
        return self._allowance.spare(free, total, running, self._slots)

    @property
    def _slots(self) -> int:
        """An agent's `jobs` does not say how many slots its node has."""
        return max(self.jobs, self._most_running)

    def _check_memory(self) -> None:
        if time.monotonic() < self._check_memory_at or not (frozen := self._frozen()):
            return
        self._check_memory_at = time.monotonic() + _MEMORY_INTERVAL
        free, total = memory.free_and_total(self._environ)
        if is_emergency(free, total):
            self.send(Stop(token=max(frozen, key=lambda each: each.memory).order.token, kill=True))
        elif len(frozen) > MOST_FROZEN or self._spare(free, total) < 0:
            self._events.append(Crowded(tuple(each.order.token for each in frozen)))

    def _note_busy_gpus(self, booked: Sequence[tuple[str, ...]]) -> None:
        """Ask NVML which GPUs other programs use.

        GPUs with a trial are left as they are, since in a container a trial looks like any program.
        """
        with contextlib.suppress(ConfigError):  # If one has gone, its trial will say so.
            found = find_gpus(self._needs.gpus, self._environ)
            now = {gpu.id: gpu for gpu in found if not any(gpu.id in ids for ids in booked)}
            self._gpus = tuple(now.get(gpu.id, gpu) for gpu in self._gpus)

    def _hand_over(self, booking: _Booking) -> None:
        """Give the attempt to an idle supervisor of the latest generation, or to a new one."""
        for supervisor in [each for each in self._supervisors if not each.booking]:
            if supervisor.generation == self._fork_server.generation:
                break
            self._dismiss(supervisor)
        else:
            try:
                channel = self._fork_server.new_supervisor()
            except OSError as error:
                self._events.append(Lost(booking.order.token, f"no process could start: {error}"))
                return
            supervisor = _Supervisor(channel, self._fork_server.generation)
            self._supervisors.append(supervisor)
        supervisor.booking = booking
        supervisor.channel.send(booking.order)

    def _dismiss(self, supervisor: _Supervisor) -> None:
        supervisor.channel.send(Exit())
        supervisor.channel.close()
        supervisor.booking = None
        self._supervisors.remove(supervisor)

    def _listen(self, supervisor: _Supervisor) -> None:
        for message in supervisor.channel.take():
            match message:
                case Started() if supervisor.booking:
                    supervisor.booking.pids = message.pids
                    self._fork_server.note_start()
                case Imports():
                    self._fork_server.learn(message)
                case StaleImport():
                    self._fork_server.unlearn(message, supervisor.generation)
                case Usage() if booking := supervisor.booking:
                    held = memory_held(booking.allocation.gpus, booking.pids)
                    booking.memory = message.memory
                    self._allowance.note(message.memory)
                    self._pass_on(message, booking, held)
                case NowFrozen() if (booking := supervisor.booking) and booking.is_frozen:
                    booking.has_slot, booking.memory = False, message.memory
                    self._must_ask_nvml, self._check_memory_at = True, 0.0
                    self._allowance.note(message.peak_memory)
                    self._events.append(message)
                case NotFrozen() if (booking := supervisor.booking) and booking.is_frozen:
                    booking.is_frozen = False
                    self._events.append(message)
                case Ended() if booking := supervisor.booking:
                    supervisor.booking, self._must_ask_nvml = None, True
                    self._check_memory_at = 0.0
                    self._allowance.note(message.peak_memory)
                    self._pass_on(message, booking, message.peak_gpu_memory or 0)
                    if sum(not each.booking for each in self._supervisors) > self._slots:
                        self._dismiss(supervisor)  # It was only needed beside a frozen attempt.
                        return
        if supervisor.channel.closed:
            self._on_supervisor_gone(supervisor)

    def _pass_on(self, message: Usage | Ended, booking: _Booking, gpu_memory: int) -> None:
        booking.peak_gpu_memory = peak = max(booking.peak_gpu_memory, gpu_memory)
        self._events.append(message.model_copy(update={"peak_gpu_memory": peak or None}))

    def _on_supervisor_gone(self, supervisor: _Supervisor) -> None:
        booking, garbled = supervisor.booking, supervisor.channel.error
        self._dismiss(supervisor)
        if not booking:
            return
        token = booking.order.token
        why = f"its supervisor {garbled}" if garbled else "its supervisor process died"
        if booking.pids:
            self._orphans.append((booking, Lost(token, why)))
            return
        self._fork_server.listen()
        if booking.stopped or self._has_failed:
            self._events.append(Ended(token=token, stop="order"))
        elif self._fork_server.was_corrected_since(supervisor.generation):
            self._hand_over(booking)
        else:
            self._events.append(Lost(token, f"{why}\n{self._fork_server.output()}".strip()))

    def _kill_orphans(self) -> None:
        """The fork server has usually done this already, but it may have died as well."""
        for booking, lost in self._orphans.copy():
            booking.dying = processes.kill_orphans(booking.pids, booking.order.token, booking.dying)
            if not booking.dying:
                self._orphans.remove((booking, lost))
                self._events.append(lost)
