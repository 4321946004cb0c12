"""The messages that pass between a launcher, its fork server, its supervisors and their trials."""

from __future__ import annotations

from typing import Literal

from sweeper_workers.protocol.job import Job, Limits
from sweeper_workers.protocol.wire import Message

EnvChanges = dict[str, str | None]
"""Environment variables that the user's code has set, or with None removed."""

StopReason = Literal[
    "timeout",
    "stall",
    "memory",
    "container_memory",
    "order",
    "peer",
    "stale",
    "job_memory",
    "freezing",
]
"""`job_memory` is not a supervisor's: Slurm has ended the whole job for passing its `mem`."""


class Import(Message):
    module: str
    env: EnvChanges = {}
    requested: bool = False
    """The user listed it in `preload`, so it need not be an installed library."""


class Imports(Message):
    """What a trial imported, or what a fork server is to import, in order."""

    steps: tuple[Import, ...] = ()
    import_env: dict[str, EnvChanges] = {}
    """For each library, the changes in force when the user's code first asked for it."""


class WorkerSetup(Message):
    """Tells a new interpreter what it is to run."""

    job: Job
    import_env: dict[str, EnvChanges] = {}
    left_out: tuple[str, ...] = ()
    """Libraries that must not be in the fork server."""
    unfit: tuple[str, ...] = ()
    """Those of `left_out` that cannot be preloaded at all. What they import still may be."""
    shares_data: bool = False
    """Set by a fork server that has preloaded the user's own modules."""


# From a launcher to its fork server, which also takes Imports.


class UseHugePages(Message):
    """No more imports are expected, so it now pays to make the fork server cheap to fork."""


class AddSupervisor(Message):
    """Comes with the descriptor of the supervisor's channel."""


# From a fork server to its launcher.


class Preloading(Message):
    """Names the library to blame if the fork server now dies; None once it is idle again."""

    library: str | None


class UnsafeToFork(Message):
    """Importing the library made the fork server unsafe to fork; with none, it never was safe."""

    library: str | None
    why: str


class PreloadFailed(Message):
    module: str
    traceback: str


# From a launcher to a supervisor.


class Start(Message):
    """The supervisor passes it on to each rank."""

    token: str
    """Names the attempt, and is the secret with which its processes address the coordinator."""
    log: str
    seed: int
    env: dict[str, str] = {}
    gpu_share: float | None = None
    limits: Limits | None = None
    """These replace the job's, since `sweep set` can change them during a run."""
    wait_port: int | None = None
    """Set by the supervisor: where it takes `Waited`."""


class Stop(Message):
    token: str
    kill: bool = False


class Freeze(Message):
    """Suspend the attempt's whole process tree. The answer is `NowFrozen` or `NotFrozen`."""

    token: str
    gpu_memory: int = 0
    """The most that it has reported to hold, which the host must have room for."""
    on_gpu: bool = False
    """Set by the launcher: the attempt has GPUs, which it must leave to others."""


class Thaw(Message):
    """Let the attempt go on. It may come before the answer to `Freeze`, which is then not sent."""

    token: str
    takes_slot: bool = True
    """False for an attempt that only gets to save and end."""


AttemptOrder = Stop | Freeze | Thaw


class Exit(Message):
    """End in order. A channel that closes without this means that the coordinator died."""


# From a supervisor to its launcher. It also passes on its trials' Imports and StaleImport.


class Started(Message):
    pids: tuple[int, ...]


class Usage(Message):
    token: str
    memory: int
    peak_gpu_memory: int | None = None
    """Added by the launcher: the most that NVML has shown the attempt to hold on one GPU."""


class NowFrozen(Message):
    """The attempt holds nothing but host memory, so its slot is free."""

    token: str
    memory: int
    peak_memory: int = 0


class NotFrozen(Message):
    """The attempt runs on, in its slot."""

    token: str
    why: str


class Ended(Message):
    """The attempt's whole process tree is gone."""

    token: str
    statuses: tuple[int, ...] = ()
    """Its ranks' exit statuses, in the order in which they ended; negative for a signal."""
    stop: StopReason | None = None
    """Why the supervisor stopped it, if it did so before there was a result."""
    peak_gpu_memory: int | None = None
    """As NVML showed it, or as a command's script measured it."""
    oom_killed: bool = False
    """The kernel killed something in its control group for lack of memory."""
    log: str = ""
    """Its output, or the telling parts of it. Empty after a clean ending."""
    peak_memory: int | None = None
    signalled: bool = False
    """A rank had received a stop signal when it delivered its result."""
    import_seconds: float = 0.0
    """How long it spent on importing libraries."""


# From a trial to its supervisor.


class ObjectiveStarted(Message):
    """The objective is loaded and about to be called, so the clocks start."""


class Importing(Message):
    """The trial begins to import a library. That time and memory count against no limit."""


class Imported(Message):
    memory: int


class GpuPeak(Message):
    """From a command's script, which sends no result of its own."""

    memory: int


class Waited(Message):
    """A process of the attempt waited for the coordinator between these monotonic times.

    It goes as a datagram on loopback, because a program that a trial starts has no channel.
    """

    token: str
    start: float
    end: float


class StaleImport(Message):
    """The library was preloaded under another environment than this trial has set up for it."""

    library: str
    variables: tuple[str, ...]


class Delivered(Message):
    """The coordinator has this rank's result."""

    failed: bool
    signalled: bool = False
    peak_memory: int = 0
