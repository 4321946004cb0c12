"""What views are told. Each event comes after whatever it tells of has been stored."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Protocol

from sweeper.access.snapshot import StudySnapshot, TrialSnapshot
from sweeper.study.metrics import Measurement


@dataclass(frozen=True)
class SweepBegan:
    """Always first. `study` holds the trials of earlier runs."""

    study: StudySnapshot


@dataclass(frozen=True)
class AttemptBegan:
    trial: TrialSnapshot
    earlier_output: int = 0
    """How many bytes of the trial's log are from before."""
    is_thawed: bool = False


@dataclass(frozen=True)
class ParamsDrawn:
    """`params` is all that the running trial has drawn so far."""

    number: int
    params: Mapping[str, Any]


@dataclass(frozen=True)
class Measured:
    number: int
    measurement: Measurement


@dataclass(frozen=True)
class MemoryUsed:
    """The host memory of a running trial's process tree, about once a second."""

    number: int
    size: int


@dataclass(frozen=True)
class MemoryFrozen:
    """The host memory that a paused trial holds. None once it is no longer frozen."""

    number: int
    size: int | None


@dataclass(frozen=True)
class AttemptEnded:
    """The trial has not ended: it starts again in this run, or was paused or interrupted."""

    trial: TrialSnapshot
    why: str


@dataclass(frozen=True)
class TrialEnded:
    """Once for each trial. A skipped trial may have had no `AttemptBegan`."""

    trial: TrialSnapshot


@dataclass(frozen=True)
class BudgetSpent:
    """What is spent of `budget`, by unit. It comes after each attempt, and every few seconds."""

    spent: Mapping[str, float]


@dataclass(frozen=True)
class SettingsChanged:
    """After `sweep set`."""

    study: StudySnapshot


@dataclass(frozen=True)
class JobsPending:
    """A line for each job that now waits in a cluster's queue."""

    lines: tuple[str, ...]


@dataclass(frozen=True)
class Notice:
    """Something that the user should know. Only a warning is shown under `quiet`."""

    text: str
    warning: bool = True
    key: str | None = None
    """Of a policy's notices with one key, only the first is shown. The default is the text."""


@dataclass(frozen=True)
class SweepEnded:
    """Last. It does not come if the storage was lost; `View.close` always does."""

    study: StudySnapshot


Event = (
    SweepBegan
    | AttemptBegan
    | ParamsDrawn
    | Measured
    | MemoryUsed
    | MemoryFrozen
    | AttemptEnded
    | TrialEnded
    | BudgetSpent
    | SettingsChanged
    | JobsPending
    | Notice
    | SweepEnded
)


class View(Protocol):
    """Something that is told a sweep's events, in order to show or export them."""

    def show(self, event: Event) -> None:
        """Called between the coordinator's tasks, so it should return soon."""

    def close(self) -> None: ...
