"""Decides what the sampler sees of the trials so far.

Optuna's samplers assume that a parameter keeps its range for the whole study, and most of them
learn nothing from a trial that failed. So a sampler is shown the stored trials through a view:

- Trials from before a change of the space appear as if they had been drawn from the present one.
  Those that lie outside it are hidden.
- A trial that ran out of memory, diverged or timed out appears as worse than any result.
- A trial that the user cancelled, or whose value is in doubt, is hidden.
- With `compare`, only the trials of one value are shown, and without that parameter.

The view stands in for the storage and not for the study, because the Hyperband pruner and the
brute-force sampler go to the storage directly. In a study with no such change or failure, it shows
every trial as it is. This module uses private names of Optuna's trials and samplers.
"""

from __future__ import annotations

import copy
from collections.abc import Container, Mapping, Sequence
from contextlib import suppress
from typing import Any, cast

import optuna
from optuna import samplers
from optuna.distributions import BaseDistribution, CategoricalDistribution
from optuna.samplers import BaseSampler
from optuna.search_space import IntersectionSearchSpace, _GroupDecomposedSearchSpace
from optuna.study import StudyDirection
from optuna.trial import FrozenTrial, TrialState
from pydantic import BaseModel

from sweeper.config.algorithms import innermost_sampler
from sweeper.config.readers import Invalid
from sweeper.config.space import Space
from sweeper.storage import internals, storages
from sweeper.study.record import Outcome, real_params, stored_record
from sweeper_workers.trial.plain import stand_in

SPACE_KEY = "sweeper:space"
"""The study's system attribute that holds its `SpaceChange`."""
BLAME = "sweeper"
"""The constraint that a trial breaks by failing for its parameters. TPE ranks such a trial last."""

_IGNORE_PRUNED = (samplers.CmaEsSampler, samplers.GPSampler, samplers.BaseGASampler)
_NEED_EVERY_PARAMETER = (*_IGNORE_PRUNED, samplers.QMCSampler, samplers.BruteForceSampler)
"""These never search a new parameter as long as they see trials that lack it."""

HeldParam = tuple[int, str, float, BaseDistribution]

_SAY_NOTHING = (Outcome.CANCELLED, Outcome.DOUBTED)
_CMA_STATE = ("cma:", "sepcma:", "cmawm:")


class SpaceChange(BaseModel):
    """The latest change of the space. This is a stored format: see docs/study-folder.md."""

    since: int = 0
    """The number of the first trial that began after it."""
    distributions: dict[str, str] = {}
    added: set[str] = set()
    removed: set[str] = set()


class ViewedStudy(optuna.Study):
    """The study over another storage. It follows the real one, whose sampler a callback may set."""

    def __init__(self, study: optuna.Study, view: TrialsView) -> None:
        self._real = study
        self._storage = cast(Any, view)
        self._thread_local = type(study._thread_local)()

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self).get("_real"), name)

    def stop(self) -> None:
        self._real._stop_flag = True

    def forget_trials(self) -> None:
        """Optuna reads the trials once for each trial that it draws for, and keeps that list."""
        self._thread_local.cached_all_trials = None

    def with_sampler(self, sampler: BaseSampler) -> ViewedStudy:
        other = copy.copy(self)
        other.sampler = sampler
        return other


class TrialsView:
    """The storage as a sampler sees it. Hidden trials appear as WAITING, which samplers skip."""

    def __init__(self, study: optuna.Study, change: SpaceChange, compare: str | None) -> None:
        self.compare = compare
        self._choice: str | None = None
        """The value of `compare` whose trials are shown."""
        self.space: dict[str, BaseDistribution] = {}
        """The present range of each parameter that has one."""
        self.declared: Space = {}
        """The parameters that the settings declare."""
        self.drawing: tuple[int, Mapping[str, BaseDistribution]] | None = None
        """The trial that is being drawn for, and its parameters with the one now asked for."""
        self.held: list[HeldParam] | None = None
        """While it is a list, draws go there and not to the storage."""
        self._study = study
        self._storage = internals.storage_of(study)
        self._change = change
        self._ended: dict[int, FrozenTrial] = {}

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self).get("_storage"), name)

    def forget(self) -> None:
        """Drop what this view and the sampler have worked out from the trials."""
        self._ended = {}
        _clear_caches(self._study.sampler)

    def show_peers_of(self, trial: FrozenTrial) -> None:
        """With `compare`, hide the trials of other values than this trial's."""
        if self.compare and (choice := internals.choice_of(trial, self.compare)) != self._choice:
            self._choice = choice
            _clear_caches(self._study.sampler)

    def get_all_trials(
        self, study_id: int, deepcopy: bool = True, states: Container[TrialState] | None = None
    ) -> list[FrozenTrial]:
        stored, ended = self._storage.get_all_trials(study_id, deepcopy=False), self._ended
        trials = [ended.get(trial.number) or self._shown(trial) for trial in stored]
        if name := self.compare:
            is_peer = (internals.choice_of(trial, name) == self._choice for trial in stored)
            trials = [t if peer else _hidden(t) for t, peer in zip(trials, is_peer, strict=True)]
        sampler = innermost_sampler(self._study.sampler)
        if isinstance(sampler, _NEED_EVERY_PARAMETER) and (added := self._change.added):
            added = added - {self.compare}
            trials = [t if added <= t.params.keys() else _hidden(t) for t in trials]
        if isinstance(sampler, _IGNORE_PRUNED):
            trials = _blamed_as_worst(self._study.directions, trials)
        if isinstance(sampler, samplers.BruteForceSampler):
            trials = _in_one_tree(trials, self.drawing)
        if states is not None:
            trials = [trial for trial in trials if trial.state in states]
        return copy.deepcopy(trials) if deepcopy else trials

    def set_trial_param(
        self, trial_id: int, name: str, value: float, distribution: BaseDistribution
    ) -> None:
        if self.held is None:
            storages.set_param(self._storage, trial_id, name, value, distribution)
        else:
            self.held.append((trial_id, name, value, distribution))

    def get_study_system_attrs(self, study_id: int) -> dict[str, Any]:
        attrs = self._storage.get_study_system_attrs(study_id)
        keys = {key: self._own_key(key) for key in (each.partition("@")[0] for each in attrs)}
        return {key: attrs[own] for key, own in keys.items() if own in attrs} | {
            key: value for key, value in attrs.items() if "@" in key
        }

    def set_study_system_attr(self, study_id: int, key: str, value: Any) -> None:
        self._storage.set_study_system_attr(study_id, self._own_key(key), value)

    def _own_key(self, key: str) -> str:
        """Genetic samplers count their generations anew after a change of the space.

        They, and a quasi-random sequence, also count separately for each value of `compare`.
        """
        since, is_counted = self._change.since, _lists_parents(key) or key.startswith("qmc")
        key += f"@{since}" if since and _lists_parents(key) else ""
        return f"{key}@{self._choice}" if self._choice and is_counted else key

    def _shown(self, trial: FrozenTrial) -> FrozenTrial:
        shown = self._in_present_space(trial)
        record, sampler = stored_record(trial), self._study.sampler
        # Optuna's samplers would stop modelling an omitted parameter together with the others.
        is_partial = record.get("omitted") and type(sampler).__module__.startswith("optuna.")
        if is_partial or record.get("outcome") in _SAY_NOTHING:
            shown = _hidden(shown)
        if trial.state.is_finished():
            self._ended[trial.number] = shown
        return shown

    def misread_params(self, trial: FrozenTrial) -> dict[str, Any]:
        """The real value of each parameter whose drawn number now stands for another value."""
        record = stored_record(trial)
        if not (record.get("attempts") or record.get("derived")):
            return {}  # Its real values have not been worked out yet.
        values, misread = real_params(trial), {}
        for name in trial.params.keys() & self.declared.keys():
            dimension = self.declared[name].given(values)
            with suppress(ValueError, Invalid):  # The number may be from an earlier kind of range.
                if repr(dimension.value_of(trial.params[name])) == repr(values[name]):
                    continue
            misread[name] = values[name]
        return misread

    def _in_present_space(self, trial: FrozenTrial) -> FrozenTrial:
        removed, is_old = self._change.removed, trial.number < self._change.since
        distributions = {
            name: self.space.get(name, distribution)
            for name, distribution in trial.distributions.items()
            if name not in removed and name != self.compare
        }
        misread = self.misread_params(trial)
        if distributions == trial.distributions and not is_old and not misread:
            return trial
        shown = copy.copy(trial)
        shown.distributions, shown.params = distributions, {}
        if is_old:
            shown.system_attrs = _without_sampler_state(trial.system_attrs)
        for name, distribution in distributions.items():
            try:
                value = stand_in(trial.params[name])
                if name in misread:
                    value = self.declared[name].given(trial.params).read(misread[name])
                fits = distribution._contains(distribution.to_internal_repr(value))
            except Invalid:
                return _hidden(shown)
            except ValueError:
                fits = False
            if not fits and distribution != trial.distributions[name]:
                return _hidden(shown)
            shown.params[name] = value
        return shown


def _hidden(trial: FrozenTrial) -> FrozenTrial:
    hidden = copy.copy(trial)
    hidden.params, hidden.distributions = {}, {}
    if trial.state.is_finished():
        hidden.state, hidden.values = TrialState.WAITING, None
    return hidden


def _lists_parents(key: str) -> bool:
    return ":parent:" in key


def _without_sampler_state(attrs: Mapping[str, Any]) -> dict[str, Any]:
    """For a genetic sampler, all trials from before a change form the first generation."""
    return {
        key: 0 if key.endswith(":generation") else value
        for key, value in attrs.items()
        if not key.startswith(_CMA_STATE) and ":relative_params:" not in key
    }


def _clear_caches(sampler: BaseSampler) -> None:
    if isinstance(sampler, samplers.BaseGASampler):
        sampler._cached_study_id = None
    for key, part in list(vars(sampler).items()):
        if isinstance(part, IntersectionSearchSpace | _GroupDecomposedSearchSpace):
            setattr(sampler, key, type(part)(part._include_pruned))
        elif isinstance(part, BaseSampler):
            _clear_caches(part)


def _blamed_as_worst(
    directions: Sequence[StudyDirection], trials: list[FrozenTrial]
) -> list[FrozenTrial]:
    complete = [trial for trial in trials if trial.state is TrialState.COMPLETE]
    if not complete:
        return trials
    columns = zip(*(trial.values for trial in complete), strict=True)
    worst = [_beyond(column, way) for column, way in zip(columns, directions, strict=True)]
    constraints = {k: v for k, v in complete[0].system_attrs.items() if k.startswith("constraints")}

    def as_worst(trial: FrozenTrial) -> FrozenTrial:
        # A trial that lacks a parameter would shrink the space that the sampler models.
        if BLAME not in trial.constraints or not trial.params.keys() >= complete[0].params.keys():
            return trial
        trial = copy.copy(trial)
        trial.state, trial.values = TrialState.COMPLETE, worst
        others = {k: v for k, v in trial.system_attrs.items() if not k.startswith("constraints")}
        trial.system_attrs = others | constraints
        return trial

    return [as_worst(trial) if trial.state is TrialState.PRUNED else trial for trial in trials]


def _beyond(values: Sequence[float], direction: StudyDirection) -> float:
    margin = (max(values) - min(values)) / 10 or 1.0
    return max(values) + margin if direction is StudyDirection.MINIMIZE else min(values) - margin


def _in_one_tree(
    trials: list[FrozenTrial], drawing: tuple[int, Mapping[str, BaseDistribution]] | None
) -> list[FrozenTrial]:
    """Hide the trials that the brute-force sampler cannot put into its tree of parameters.

    It raises if two trials drew the same values and then asked for different things, or one of
    them for nothing more. That happens when a trial fails between two suggestions, and when the
    objective has changed. The trial being drawn for wins, then complete trials, then newer ones.
    """
    asked_next: dict[tuple[str, ...], tuple[str, BaseDistribution] | None] = {}

    def fits(trial: FrozenTrial, distributions: Mapping[str, BaseDistribution]) -> bool:
        values = tuple(repr(trial.params.get(name)) for name in distributions)
        steps = [*distributions.items(), *([None] if trial.state.is_finished() else [])]
        path = {values[:depth]: step for depth, step in enumerate(steps)}
        if any(asked_next.get(node, step) != step for node, step in path.items()):
            return False
        asked_next.update(path)
        return True

    if drawing:
        fits(trials[drawing[0]], drawing[1])
    shown = list(trials)
    for trial in sorted(trials, key=lambda t: (t.state is not TrialState.COMPLETE, -t.number)):
        is_shown = fits(trial, trial.distributions)
        shown[trial.number] = _with_hashable_choices(trial) if is_shown else _hidden(trial)
    return shown


class _HashableList(list[Any]):
    """A list that can be the key of a dictionary, as the tuple that it stands for could."""

    def __hash__(self) -> int:  # type: ignore[override]
        return len(self)


class _HashableDict(dict[str, Any]):
    """The same for a mapping."""

    def __hash__(self) -> int:  # type: ignore[override]
        return len(self)


def _hashable(value: Any) -> Any:
    if isinstance(value, list | dict):
        return _HashableList(value) if isinstance(value, list) else _HashableDict(value)
    return value


def _with_hashable_choices(trial: FrozenTrial) -> FrozenTrial:
    trial = copy.copy(trial)
    trial.params = {name: _hashable(value) for name, value in trial.params.items()}
    trial.distributions = {name: copy.copy(each) for name, each in trial.distributions.items()}
    for distribution in trial.distributions.values():
        if isinstance(distribution, CategoricalDistribution):
            distribution.choices = tuple(map(_hashable, distribution.choices))
    return trial
