"""The one interface through which the scheduler is told what to do. See docs/architecture.md."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Protocol

from sweeper.diagnosis import Verdict
from sweeper.launchers.base import GpuAllocation, Lost
from sweeper.scheduler import messages as m
from sweeper.scheduler.ledger import Ledger
from sweeper.scheduler.specs import TrialId, TrialSpec, Upcoming, Work
from sweeper.scheduler.states import Attempt, Cut, ScheduledTrial
from sweeper.study.record import Record
from sweeper.views.events import Notice
from sweeper_workers.protocol.messages import Request
from sweeper_workers.protocol.orders import Ended


@dataclass
class Sweep:
    """The state of a run. Only the scheduler changes it, and policies read it."""

    trials: dict[TrialId, ScheduledTrial] = field(default_factory=dict)
    """Those of this folder that have not ended."""
    attempts: dict[str, Attempt] = field(default_factory=dict)
    """Those that work in a slot, by token."""
    paused: dict[str, Attempt] = field(default_factory=dict)
    """Those of paused trials, which are frozen or on their way out."""
    ledgers: dict[str, Ledger] = field(default_factory=dict)
    """By study."""
    now: float = 0.0
    wall_time: float = 0.0
    """The seconds since 1970, for comparing with the times of files."""


# What has happened. Policies also hear each event that comes to the scheduler from outside.


@dataclass(frozen=True)
class AttemptStarted:
    """It has got a slot, for the first time or after being frozen."""

    attempt: Attempt


@dataclass(frozen=True)
class TrialCreated:
    trial: ScheduledTrial
    spec: TrialSpec


@dataclass(frozen=True)
class Asked:
    """An attempt has sent a request. A report is in the ledger by now."""

    attempt: Attempt
    message: Request


@dataclass(frozen=True)
class TrialChanged:
    """Its attempt is over or paused, or the trial has ended without one. See its outcome."""

    trial: ScheduledTrial


@dataclass(frozen=True)
class Idle:
    """Nothing runs and nothing is proposed. The run ends unless a policy answers with an order."""


News = m.Event | AttemptStarted | TrialCreated | Asked | TrialChanged | Idle


@dataclass(frozen=True)
class GiveUp:
    """The sweep has failed. Unless it `halts`, the running trials still finish."""

    why: str
    halts: bool


@dataclass(frozen=True)
class Release:
    """The attempt cannot stay frozen. It gets to save, and its trial stays paused."""

    attempt: Attempt


Order = Notice | m.RuledOut | m.Failed | GiveUp | Release | m.Task
"""A notice is shown only once in a run."""


class Judgement(Enum):
    """The answer to a running trial's `should_prune`."""

    GO_ON = auto()
    PAUSE = auto()
    PRUNE = auto()
    ASK_PRUNER = auto()


@dataclass(frozen=True)
class Offer:
    """A place for an attempt, and how much of that GPU's memory it may use."""

    allocation: GpuAllocation
    share: float = 1.0


@dataclass(frozen=True)
class AttemptEnd:
    attempt: Attempt
    ending: Verdict | Cut
    how: Ended | Lost
    record: Record | None
    """Its trial's, with the attempt's peaks. None if it ended before it was given a trial."""


@dataclass(frozen=True)
class Rerun:
    record: Record | None
    why: str
    is_free: bool = False
    """The trial was not to blame, so the attempt's steps do not count against a `budget`."""


class Policy(Protocol):
    """One part of what a sweep does. It does no I/O, and is built from the stored trials.

    A policy derives from this class, and overrides the methods that it needs. The scheduler asks
    the policies in their order.
    """

    def propose(self, sweep: Sweep) -> Iterable[Work | Upcoming]:
        """All the work that it wants done, most urgent first. There need be no end to it.

        A spec stays among these until its `TrialCreated`. Proposing must change nothing.
        """
        return ()

    def queues(self, sweep: Sweep) -> Iterable[Iterable[Work | Upcoming]]:
        """In place of `propose`, for several searches. Work that is refused holds up one queue."""
        return (self.propose(sweep),)

    def admits(self, work: Work, ahead: Sequence[TrialSpec], sweep: Sweep) -> bool:
        """Whether any policy's work may start, after the specs `ahead` of it."""
        return True

    def place(self, trial: ScheduledTrial | None, offers: list[Offer], sweep: Sweep) -> list[Offer]:
        """Where the trial may start, best first. None stands for a new trial."""
        return offers

    def judge(self, attempt: Attempt, sweep: Sweep) -> Judgement | None:
        """Whether a running attempt goes on. The first answer counts, and with none it does."""
        return None

    def review(self, end: AttemptEnd, sweep: Sweep) -> Rerun | Record | None:
        """Whether the trial runs again, or ends with this record. The first answer counts."""
        return None

    def hear(self, news: News, sweep: Sweep) -> Iterable[Order]:
        return ()
