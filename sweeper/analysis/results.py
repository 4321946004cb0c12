"""What a study's trials came to: the best ones, the failures by cause, and their JSON form."""

from __future__ import annotations

import math
import operator
from collections import defaultdict
from collections.abc import Container, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from sweeper.access.snapshot import StudySnapshot, TrialSnapshot
from sweeper.study.record import Outcome

Losses = tuple[float, ...]
"""A trial's values with their signs turned so that less is better."""


class Leaders:
    """The same trials as Optuna's `best_trial` and `best_trials`, whatever the order of `add`."""

    def __init__(self, directions: Sequence[str]) -> None:
        self._signs = [-1 if direction == "maximize" else 1 for direction in directions]
        self._front: list[tuple[Losses, TrialSnapshot]] = []

    def __contains__(self, number: int) -> bool:
        return any(trial.number == number for _, trial in reversed(self._front))

    @property
    def has_one_objective(self) -> bool:
        return len(self._signs) == 1

    @property
    def best(self) -> TrialSnapshot | None:
        """None with no result, or with several objectives. Of equals, the first by number."""
        return self._front[0][1] if self._front and self.has_one_objective else None

    @property
    def front(self) -> tuple[TrialSnapshot, ...]:
        """The Pareto front, by number. With one objective, `best` alone."""
        return tuple(sorted((trial for _, trial in self._front), key=lambda trial: trial.number))

    def losses(self, trial: TrialSnapshot) -> Losses | None:
        """None for a trial that cannot lead: it has no result, or broke a constraint."""
        if trial.values is None or not trial.feasible:
            return None
        return tuple(sign * value for sign, value in zip(self._signs, trial.values, strict=True))

    def add(self, trial: TrialSnapshot) -> bool:
        """Returns whether the trial is now among the leaders."""
        losses = self.losses(trial)
        if losses is None:
            return False
        if self.has_one_objective:
            if any((other, rival.number) <= (losses, trial.number) for other, rival in self._front):
                return False
            self._front.clear()
        elif any(_dominates(other, losses) for other, _ in self._front):
            return False
        self._front = [entry for entry in self._front if not _dominates(losses, entry[0])]
        self._front.append((losses, trial))
        return True


def _dominates(one: Losses, other: Losses) -> bool:
    return one < other and all(map(operator.le, one, other))


def leaders_of(study: StudySnapshot, without: Container[int] = ()) -> Leaders:
    leaders = Leaders(study.directions)
    for trial in () if study.doubts_direction else study.trials:
        if trial.number not in without:
            leaders.add(trial)
    return leaders


def ranked_trials(study: StudySnapshot) -> list[TrialSnapshot]:
    """The trials that have a result, best first. A Pareto front comes before all others."""
    leaders = leaders_of(study)
    front = {trial.number for trial in leaders.front}
    scored = filter(leaders.losses, study.trials)
    return sorted(scored, key=lambda trial: (trial.number not in front, leaders.losses(trial)))


@dataclass(frozen=True)
class FailureGroup:
    """Failed trials with the same outcome and cause."""

    outcome: Outcome
    cause: str | None
    trials: tuple[TrialSnapshot, ...]

    @property
    def example(self) -> TrialSnapshot:
        """The first trial whose log is in this folder, if any is."""
        return next((trial for trial in self.trials if trial.folder), self.trials[0])


def group_failures(trials: Iterable[TrialSnapshot]) -> list[FailureGroup]:
    """The largest group comes first. Pruned and skipped trials are no failures."""
    groups: dict[tuple[Outcome, str | None], list[TrialSnapshot]] = defaultdict(list)
    for trial in trials:
        if trial.outcome.is_failure:
            groups[trial.outcome, trial.record.cause or trial.record.reason].append(trial)
    found = [FailureGroup(*key, tuple(members)) for key, members in groups.items()]
    return sorted(found, key=lambda group: -len(group.trials))


def is_number(value: Any) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool) and math.isfinite(value)


def jsonable(value: Any) -> Any:
    """What JSON has no form for, such as NaN or a class among the choices, becomes a string."""
    if isinstance(value, Mapping):
        return {str(key): jsonable(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [jsonable(item) for item in value]
    if isinstance(value, float):
        return value if math.isfinite(value) else str(value)
    return value if value is None or isinstance(value, int | str) else str(value)


def attributes_of(trial: TrialSnapshot) -> dict[str, Any]:
    """The user's own, without those that repeat the outcome for optuna-dashboard."""
    return {k: value for k, value in trial.user_attrs.items() if not k.startswith("sweeper_")}


def result_json(trial: TrialSnapshot) -> Any:
    result = {"number": trial.number, "values": trial.values, "params": trial.params}
    result |= {"resumed": True} if trial.was_resumed else {}
    return jsonable(
        result | ({"derived": derived} if (derived := trial.record.derived_values) else {})
    )
