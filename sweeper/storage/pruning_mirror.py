"""Runs Optuna's pruners on a copy of the study in memory, so that they wait for no storage.

The loop adds each report to the copy and asks the pruner there. What is new in the copy is written
to the real storage a moment later, by the thread that owns the study.
"""

from __future__ import annotations

import bisect
import copy
import itertools
import math
import operator
from collections import defaultdict, deque
from collections.abc import Container, Iterable
from typing import Any

import optuna
from optuna import pruners
from optuna.storages import InMemoryStorage
from optuna.storages._in_memory import _StudyInfo
from optuna.trial import FrozenTrial, TrialState

from sweeper.config.algorithms import WandbHyperband
from sweeper.storage import internals

_READ_ONLY_THE_END = (
    pruners.HyperbandPruner,
    pruners.MedianPruner,
    pruners.NopPruner,
    pruners.PercentilePruner,
    pruners.SuccessiveHalvingPruner,
    pruners.ThresholdPruner,
)
"""Of the trial that they judge, these need only the last two reports and the best one."""


def reports_needed(pruner: pruners.BasePruner | None) -> int | None:
    """How many of a trial's last reports the pruner reads. None if that is not known."""
    if type(pruner) is pruners.PatientPruner:
        wrapped = reports_needed(pruner._wrapped_pruner)
        return wrapped and max(pruner._patience + 2, wrapped)
    return 2 if pruner is None or type(pruner) in (*_READ_ONLY_THE_END, WandbHyperband) else None


class Curve:
    """An unfinished trial's reports, and a short form of them that a pruner judges alike."""

    def __init__(self, trial: FrozenTrial, last: int) -> None:
        self.trial = copy.copy(trial)
        self.trial.intermediate_values, self.trial.system_attrs = {}, dict(trial.system_attrs)
        self.steps: list[int] = []
        self.short: dict[int, float] = {}
        """The `last` reports, and the lowest and the highest of those before them."""
        self._last = last
        self._attempts: dict[int, int] = {}
        """The attempt that reported each step in this run."""
        for step, value in trial.intermediate_values.items():
            self.add(step, value)

    def add(self, step: int, value: float, attempt: int = 0) -> bool:
        """Returns whether the report counts. As in Optuna, an attempt's first of a step stands."""
        if self._attempts.get(step) == attempt:
            return False
        if step not in self._attempts:
            bisect.insort(self.steps, step)
        short, self._attempts[step] = self.short, attempt
        self.trial.intermediate_values[step] = short[step] = value
        if len(short) > 2 * self._last + 8:
            older = sorted(short)[: -self._last]
            numbers = [each for each in older if not math.isnan(short[each])] or older[:1]
            ends = min(numbers, key=short.__getitem__), max(numbers, key=short.__getitem__)
            self.short = {each: short[each] for each in (*ends, *self.steps[-self._last :])}
        return True


class PruningMirror(InMemoryStorage):
    """The trials of the study, as the storage on which the loop runs the pruner."""

    def __init__(self, study: optuna.Study, compare: str | None = None) -> None:
        """With `compare`, the pruner sees only the trials of the judged trial's value."""
        super().__init__()
        self._compare, self._choice = compare, ""
        self._last = reports_needed(study.pruner)
        self._stored: dict[int, FrozenTrial] = {}
        self._seen: list[FrozenTrial] = []
        self._curves: dict[int, Curve] = {}
        self._unsaved: deque[tuple[int, int | str, Any]] = deque()
        """A trial's number, then a step and its report or a system attribute and its value."""
        self._real = study
        self._studies[0] = _StudyInfo(study.study_name, study.directions)
        self._study_name_to_id[study.study_name] = 0
        self._study = optuna.Study(study.study_name, self, study.sampler, study.pruner)

    @property
    def can_judge(self) -> bool:
        """False for a pruner of the user's own, which may need anything of the real study."""
        return self._last is not None and self._real.pruner is self._study.pruner

    # Called by the thread that owns the study.

    def update(self, trials: Iterable[FrozenTrial]) -> None:
        for trial in trials:
            self._stored[trial.number] = trial
            if trial.state.is_finished():
                self._curves.pop(trial.number, None)

    def update_all(self, trials: list[FrozenTrial]) -> None:
        """Takes all of the study's trials. A storage gives a new object for each that changed."""
        seen, self._seen = self._seen, trials
        self.update(itertools.compress(trials, map(operator.is_not, trials, seen)))
        self.update(trials[len(seen) :])

    def follow(self, trial: FrozenTrial) -> None:
        """An attempt is about to report on this trial."""
        self.update([trial])
        if trial.number not in self._curves:
            self._curves[trial.number] = Curve(trial, self._last or 1)

    def take_unsaved(self) -> dict[int, dict[int | str, Any]]:
        """By trial, the new reports (keyed by step) and system attributes (keyed by name)."""
        unsaved: defaultdict[int, dict[int | str, Any]] = defaultdict(dict)
        for _ in range(len(self._unsaved)):
            number, key, value = self._unsaved.popleft()
            unsaved[number][key] = value
        return unsaved

    # Called by the loop.

    def add_report(self, number: int, step: int, value: float, attempt: int = 1) -> None:
        if (curve := self._curves.get(number)) and curve.add(step, value, attempt):
            self._unsaved.append((number, step, value))

    def should_prune(self, number: int) -> bool:
        if not (curve := self._curves.get(number)):
            return True  # The trial was ended from outside.
        pruner, self._choice = self._study.pruner, self._choice_of(curve.trial)
        if isinstance(pruner, WandbHyperband):
            return pruner.judge(self._study, curve.trial, curve.steps, curve.short.values())
        if isinstance(pruner, pruners.HyperbandPruner) and not pruner._pruners:
            # The brackets must appear in one step, because draws read them on another thread.
            ready = copy.deepcopy(pruner)
            ready._try_initialization(self._study)
            vars(pruner).update(vars(ready))
        trial = copy.copy(curve.trial)
        trial.intermediate_values = curve.short
        return bool(pruner.prune(self._study, trial))

    def _choice_of(self, trial: FrozenTrial) -> str:
        return (self._compare and internals.choice_of(trial, self._compare)) or ""

    # Called by the pruner.

    def get_all_trials(
        self, study_id: int, deepcopy: bool = True, states: Container[TrialState] | None = None
    ) -> list[FrozenTrial]:
        # The other thread may change both dictionaries, and copying one is a single step.
        newest = self._stored | {n: curve.trial for n, curve in self._curves.copy().items()}
        trials = [trial for trial in newest.values() if states is None or trial.state in states]
        return (
            [t for t in trials if self._choice_of(t) == self._choice] if self._compare else trials
        )

    def set_trial_system_attr(self, trial_id: int, key: str, value: Any) -> None:
        for number, curve in self._curves.copy().items():
            if internals.id_of(curve.trial) == trial_id:
                # A new dictionary, because the pruner's list of trials must not change under it.
                curve.trial = copy.copy(curve.trial)
                curve.trial.system_attrs = curve.trial.system_attrs | {key: value}
                self._unsaved.append((number, key, value))
