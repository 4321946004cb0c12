"""All that the coordinator knows of where trials run."""

from __future__ import annotations

from collections.abc import Container, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Literal, Protocol

from sweeper.errors import SweeperError
from sweeper.resources.gpus import Gpu
from sweeper_workers.protocol.job import Job
from sweeper_workers.protocol.orders import AttemptOrder, Ended, NotFrozen, NowFrozen, Start, Usage


@dataclass(frozen=True)
class ResourceRequest:
    """What a sweep asks of a launcher."""

    jobs: int | Literal["auto"]
    gpus: Literal["auto", "none"] | tuple[str, ...]
    gpus_per_trial: float
    ranks: int
    preload: Literal["auto", "none"] | tuple[str, ...]
    shares_gpus: bool = False
    """The scheduler decides how many trials a GPU holds, and each may have all of it."""
    requires_gpus: bool = False
    """The user has set `gpus_per_trial`, so `gpus: auto` must not come to mean the CPU."""


@dataclass(frozen=True)
class LaunchContext:
    """What a launcher knows of a job, beyond what its processes are told."""

    objective: str
    """Names the objective, so that what it imports can be remembered for later runs."""
    source: str | None
    scratch: str
    """A folder for this run alone, which every machine of it can reach."""


@dataclass(frozen=True)
class GpuAllocation:
    """The GPUs that an attempt was given, and where they are."""

    gpus: tuple[str, ...] = ()
    capacity: int | None = None
    """The whole memory of the smallest of them."""
    allowance: int | None = None
    """How much of that the attempt may use."""
    place: str | None = None
    """Where on a cluster the attempt runs, such as "job 41 on n1"."""
    most_trials: int = 1
    """With `shares_gpus`, the most attempts that the GPU is offered to at once."""

    @property
    def names(self) -> frozenset[str]:
        """The GPUs' names in the cluster. An index, unlike a UUID, needs its place beside it."""
        where = f" ({self.place})" if self.place else ""
        return frozenset(id + where * id.isdecimal() for id in self.gpus)

    @classmethod
    def on(cls, gpus: Sequence[Gpu], per_trial: float) -> GpuAllocation:
        capacity = min((gpu.memory for gpu in gpus if gpu.memory), default=None)
        allowance = capacity and int(capacity * min(1.0, per_trial))
        return cls(tuple(gpu.id for gpu in gpus), capacity, allowance)


@dataclass(frozen=True)
class Lost:
    """The attempt's supervisor or machine is gone, through no known fault of the trial.

    The attempt may never have started. Launchers neither count nor repeat such false starts.
    """

    token: str
    why: str
    """A sentence to quote, such as "its supervisor process died". Further lines are output."""
    routine: bool = False
    """The cluster took the slot back (pre-emption, a time limit), so nothing is broken."""
    outlasted: bool = False
    """The attempt had nearly all the time that any slot has, and that was not enough."""


@dataclass(frozen=True)
class LauncherNotice:
    """A line for the user."""

    text: str
    warning: bool = True


@dataclass(frozen=True)
class LauncherFailed:
    """No further trial can be started. Attempts that are running still get their last event."""

    error: SweeperError


@dataclass(frozen=True)
class QueueChanged:
    """The slots that wait in a cluster's queue are now these."""

    pending: tuple[str, ...]
    """A line for each, such as "job 41: pending (Resources)"."""
    all_pending: bool
    """No slot runs, so a budget of time is not being used."""


@dataclass(frozen=True)
class Crowded:
    """One of these frozen attempts must go, for lack of memory or because their job is to end.

    It is said again for as long as it holds.
    """

    tokens: tuple[str, ...]


LauncherEvent = (
    Usage
    | NowFrozen
    | NotFrozen
    | Crowded
    | Ended
    | Lost
    | LauncherNotice
    | LauncherFailed
    | QueueChanged
)
"""Every attempt that was started ends in exactly one `Ended` or `Lost`."""


class Launcher(Protocol):
    """Starts attempts in slots. Only its constructor and `close` ever wait.

    All calls from `open` to `close` come from one thread, which need not be the main thread. That
    thread must live until `close` has returned, because Linux ends a fork server with it.
    """

    host: str | None
    """The address at which trials can reach this machine; None if they run on it."""

    @property
    def jobs(self) -> int:
        """How many attempts it runs at once, as far as that is known by now."""

    def open(self, job: Job, context: LaunchContext) -> None: ...

    def has_room(self) -> bool:
        """Whether a slot is free."""

    def expect(self, attempts: int) -> None:
        """Say how many more attempts would be started now if there were room for all.

        A launcher that queues for its slots asks for no more than this, and gives idle ones back.
        """

    def resize(self, jobs: int | Literal["auto"]) -> None:
        """Change `n_jobs`, letting running attempts finish. A `ConfigError` changes nothing."""

    def vacancies(self) -> Sequence[GpuAllocation]:
        """While it has room: each allocation that the next attempt could get, best first."""

    def start(self, order: Start, allocation: GpuAllocation) -> None:
        """Start an attempt in one of the vacancies."""

    def thawable(self) -> Container[str]:
        """While it has room: the tokens of the frozen attempts that a free slot could take."""

    def send(self, order: AttemptOrder) -> None:
        """Stop, freeze or thaw an attempt. A frozen one has no slot."""

    def descriptors(self) -> Iterable[Any]:
        """What to give a `zmq.Poller` to wait for events. They change from call to call."""

    def take(self, readable: Container[int]) -> list[LauncherEvent]:
        """The events since the last call. Call it at least once a second. It raises nothing."""

    def close(self) -> None:
        """Returns once all that the launcher started is gone. It may come without `open`."""
