"""Which trials lead a study, kept up as they end."""

from __future__ import annotations

import operator
from collections.abc import Sequence

from sweeper.study.snapshot import StudySnapshot, TrialSnapshot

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


def leaders_of(study: StudySnapshot) -> Leaders:
    leaders = Leaders(study.directions)
    for trial in study.trials:
        leaders.add(trial)
    return leaders
