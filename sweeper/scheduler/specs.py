"""What a policy can ask the scheduler to run."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from optuna.distributions import BaseDistribution

from sweeper.study.record import Record, Rung

SEARCH = "search"
"""The study in the sweep's own folder. A policy may keep its trials in another one."""


class TrialId(NamedTuple):
    study: str
    number: int

    def __str__(self) -> str:
        return f"trial {self.number}" + f" of the {self.study}" * (self.study != SEARCH)


@dataclass(frozen=True)
class TrialSpec:
    """A trial that does not exist yet. It is created once a process has loaded the objective."""

    purpose: str
    """Stored with the trial, like `key`, so that its policy knows it again in a later run."""
    params: Mapping[str, Any] = field(default_factory=dict)
    """The fixed parameters, as the sampler would draw them. It draws the others."""
    key: str | None = None
    seed: int | None = None
    may_pause: bool = True
    may_prune: bool = True
    is_owed: bool = False
    """The user has asked for it, so it runs even if the search's limits are reached."""
    study: str = SEARCH
    omitted: tuple[str, ...] = ()
    """Parameters that the script is not told, so that it uses its own values."""
    real_values: Mapping[str, Any] = field(default_factory=dict)
    """What the trial gets in place of some of `params`."""
    distributions: Mapping[str, BaseDistribution] = field(default_factory=dict)
    """For an exact repeat of a trial: what its `params` were drawn from, whatever the space is."""
    rung: Rung = ()
    user_attrs: Mapping[str, Any] = field(default_factory=dict)
    replaces: int | None = None
    """The failed trial whose place in `n_trials` it takes."""
    is_waiting: bool = False
    """It is the next of the trials that wait in Optuna's own queue."""
    at_random: bool = False
    queue: str | None = None
    """Which of its policy's queues it is from, if that has several."""

    def record(self, owner: str, seed: int) -> Record:
        shared = "purpose key may_pause may_prune omitted rung replaces"
        marks = {name: getattr(self, name) for name in shared.split()}
        return Record(owner=owner, seed=seed).but(real_values=dict(self.real_values), **marks)


@dataclass(frozen=True)
class Continue:
    """A trial that is paused or was interrupted is to go on."""

    trial: TrialId


@dataclass(frozen=True)
class Upcoming:
    """Work that cannot start yet. A cluster keeps a slot for it."""


Work = TrialSpec | Continue
