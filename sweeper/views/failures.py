"""Failed trials, grouped by what went wrong."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass

from sweeper.study.record import Outcome
from sweeper.study.snapshot import TrialSnapshot


@dataclass(frozen=True)
class FailureGroup:
    outcome: Outcome
    cause: str | None
    trials: tuple[TrialSnapshot, ...]

    @property
    def example(self) -> TrialSnapshot:
        """The first one whose log is in this folder, if any is."""
        return next((trial for trial in self.trials if trial.folder), self.trials[0])


def group_failures(trials: Iterable[TrialSnapshot]) -> list[FailureGroup]:
    """The largest group comes first. Pruned and skipped trials are no failures."""
    groups: dict[tuple[Outcome, str | None], list[TrialSnapshot]] = defaultdict(list)
    for trial in trials:
        if trial.outcome.is_failure:
            groups[trial.outcome, trial.record.cause or trial.record.reason].append(trial)
    found = [FailureGroup(*key, tuple(members)) for key, members in groups.items()]
    return sorted(found, key=lambda group: -len(group.trials))
