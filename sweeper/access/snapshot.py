"""A study as plain values, for whatever shows it."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from datetime import datetime
from functools import cached_property
from typing import Any, Literal

import optuna
from optuna.distributions import BaseDistribution, CategoricalDistribution, json_to_distribution
from optuna.trial import FrozenTrial, TrialState

from sweeper.config.script_values import seeds_among
from sweeper.storage.internals import fixed_params, system_attrs
from sweeper.storage.sampler_view import SPACE_KEY
from sweeper.study.layout import StudyFolder, TrialFolder
from sweeper.study.manifest import State as State
from sweeper.study.metrics import last_logged
from sweeper.study.record import Outcome, Record, real_params, record_of
from sweeper.study.wording import choices_of

_PLAIN_OUTCOMES = {
    TrialState.COMPLETE: Outcome.COMPLETE,
    TrialState.PRUNED: Outcome.PRUNED,
    TrialState.FAIL: Outcome.ERROR,
    TrialState.RUNNING: Outcome.RUNNING,
}


@dataclass(frozen=True)
class TrialSnapshot:
    """One trial at one moment, with Optuna's data and Sweeper's record together."""

    number: int
    outcome: Outcome
    values: tuple[float, ...] | None
    """None unless the outcome is `complete`."""
    params: Mapping[str, Any]
    """As the objective saw them."""
    user_attrs: Mapping[str, Any]
    feasible: bool
    """False if it broke one of the user's constraints, so that it cannot be the best."""
    last_step: int | None
    last_report: float | None
    started: datetime | None
    ended: datetime | None
    record: Record
    """For a trial that Sweeper did not start, a blank one."""
    folder: TrialFolder | None
    """None for a trial that another folder, or plain Optuna, started in a shared study."""
    stored: FrozenTrial = field(compare=False, repr=False)
    frozen_memory: int | None = None
    """While it is frozen, the bytes that it holds."""

    @property
    def drawn(self) -> Mapping[str, Any]:
        """The parameters as the sampler has them."""
        return self.stored.params

    @property
    def fixed(self) -> Mapping[str, Any]:
        """The parameters that it was to run with, whether or not it got as far as drawing them."""
        return fixed_params(self.stored)

    @property
    def real_floats(self) -> dict[str, Any]:
        """What a repeat must keep: only a drawn float can come to stand for another value."""
        return {name: self.params[name] for name, v in self.drawn.items() if isinstance(v, float)}

    @property
    def reports(self) -> Mapping[int, float]:
        return self.stored.intermediate_values

    @property
    def was_resumed(self) -> bool:
        """Whether its last process took up a training that an earlier one had begun."""
        firsts = [each.first_step for each in self.record.history if not each.is_thawed]
        earlier = [step for step in firsts[:-1] if step is not None]
        return bool(self.values and earlier) and (
            (last := firsts[-1]) is None or last > min(earlier)
        )

    def why_not_the_defaults(self, command: Sequence[str] | None) -> str | None:
        """For a trial of `defaults`: why it was only a starting point, and how to mend that."""
        free = self.drawn.keys() - self.fixed.keys() - seeds_among(self.params, command)
        if drawn := sorted(name for name in free if not self.stored.distributions[name].single()):
            entries = ", ".join(f"{name}: ..." for name in drawn)
            return f"`defaults` has no value for {', '.join(drawn)}; add {{{entries}}} to it"
        if self.values and (unused := sorted(self.fixed.keys() - self.drawn.keys())):
            fix = "check the spelling, or remove what these defaults do not use"
            return f"the objective never drew {', '.join(unused)} of `defaults`; {fix}"
        return None

    @property
    def seconds(self) -> float | None:
        """How long it took, without the time between its attempts."""
        if self.record.history and self.outcome is not Outcome.RUNNING:
            return sum(attempt.seconds for attempt in self.record.history)
        return (self.ended - self.started).total_seconds() if self.started and self.ended else None

    @property
    def logged(self) -> Mapping[str, float]:
        """The last value of each logged metric, as of now."""
        return last_logged(self.folder.metrics) if self.folder else {}


@dataclass(frozen=True)
class BudgetUse:
    """How much of its `budget` a study has spent."""

    unit: Literal["trainings", "seconds"]
    total: float
    spent: float


def spending_key(owner: str) -> str:
    """The study's system attribute that says, by unit, what this folder has spent."""
    return f"sweeper:spent:{owner}"


@dataclass(frozen=True)
class StudySnapshot:
    """A study and its trials at one moment."""

    name: str
    folder: StudyFolder
    state: State
    n_trials: int | None
    spent: int
    """How many ended trials count against `n_trials`."""
    directions: tuple[Literal["minimize", "maximize"], ...]
    trials: tuple[TrialSnapshot, ...]
    """All but those still waiting in Optuna's queue, by number."""
    settings: Mapping[str, Any]
    """Keyed as in a config, with durations in seconds and sizes in bytes."""
    study: optuna.Study
    budget: BudgetUse | None = None
    in_python: bool = False
    """It was last run by a script or a notebook, so `sweep` can read it but not run it."""
    doubt: str | None = None
    """The doubt that stopped its last run."""
    doubts_direction: bool = False

    def with_spending(self, spending: Mapping[str, float]) -> StudySnapshot:
        """With what is spent of `budget`, and with the limits that are in force.

        A value that was added to `compare` gets as much as the others had, even beyond a limit.
        """

        def in_force(name: str, limit: float) -> float:
            by = self.settings.get("compare")
            if not by or limit < spending.get(f"limit_{name}", math.inf):
                return limit
            values = choices_of(self.settings["space"][by]) or ()
            return max(limit, len(values) * spending[f"least_{name}"])

        if budget := self.budget:
            total, spent = in_force("budget", budget.total), spending.get(budget.unit, 0.0)
            budget = BudgetUse(budget.unit, total, spent)
        n_trials = self.n_trials and int(in_force("n_trials", self.n_trials))
        return replace(self, n_trials=n_trials, budget=budget)

    @property
    def max_step(self) -> int | None:
        """None unless the setting is one number for all trials."""
        return step if isinstance(step := self.settings.get("max_step"), int) else None

    @property
    def latest_of_defaults(self) -> TrialSnapshot | None:
        own = (t for t in reversed(self.trials) if t.folder and t.outcome is not Outcome.DOUBTED)
        return next((trial for trial in own if trial.record.is_defaults), None)

    @property
    def defaults(self) -> TrialSnapshot | None:
        """The trial that ran what the user would run without a sweep, if one has."""
        trial = self.latest_of_defaults if self.settings.get("defaults") else None
        return None if not trial or self.why_not_the_defaults(trial) else trial

    def why_not_the_defaults(self, trial: TrialSnapshot) -> str | None:
        if trial.values and not self.has_present_parameters(trial):
            return "the parameters have changed since they ran; give `defaults` a value for each"
        return trial.why_not_the_defaults(self.settings.get("command"))

    def has_present_parameters(self, trial: TrialSnapshot) -> bool:
        """False for a complete trial from before a parameter was added or removed."""
        names, change = {*trial.params, *trial.record.omitted}, self._space_change
        return names.issuperset(change.get("added", ())) and names.isdisjoint(
            change.get("removed", ())
        )

    @cached_property
    def present_ranges(self) -> dict[str, BaseDistribution]:
        """The parameters' ranges after the latest change of the space. Empty without a change."""
        stored = self._space_change.get("distributions", {})
        present = {name: json_to_distribution(each) for name, each in stored.items()}
        return {n: d for n, d in present.items() if not isinstance(d, CategoricalDistribution)}

    @cached_property
    def _space_change(self) -> Mapping[str, Any]:
        return dict(system_attrs(self.study).get(SPACE_KEY, {}))

    @property
    def retriable(self) -> set[int]:
        """The numbers of this folder's FAIL trials that no other has taken the place of."""
        own = [trial for trial in self.trials if trial.folder]
        return {t.number for t in own if t.outcome.is_fault} - {t.record.replaces for t in own}


def snapshot_trial(
    trial: FrozenTrial, folder: StudyFolder, owner: str, *, owner_alive: bool = True
) -> TrialSnapshot:
    record = record_of(trial) or Record(owner="", seed=0)
    own = record.owner == owner
    outcome = record.outcome
    if outcome.state != trial.state:
        outcome = _PLAIN_OUTCOMES[trial.state]
    if outcome is Outcome.RUNNING and own and not owner_alive:
        outcome = Outcome.INTERRUPTED
    step = trial.last_step
    return TrialSnapshot(
        number=trial.number,
        outcome=outcome,
        values=tuple(trial.values) if outcome is Outcome.COMPLETE else None,
        params=real_params(trial),
        user_attrs=trial.user_attrs,
        feasible=all(value <= 0 for value in trial.constraints.values()),
        last_step=step,
        last_report=None if step is None else trial.intermediate_values[step],
        started=trial.datetime_start,
        ended=trial.datetime_complete,
        record=record,
        folder=folder.trial(trial.number) if own else None,
        stored=trial,
        frozen_memory=record.frozen_memory if owner_alive else None,
    )


def count_spent(trials: Iterable[TrialSnapshot]) -> int:
    """How many of a folder's ended trials count against its budget."""
    own = [trial for trial in trials if trial.folder]
    replaced = {trial.record.replaces for trial in own}
    return sum(trial.outcome.is_counted and trial.number not in replaced for trial in own)
