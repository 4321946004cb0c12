"""Draws parameters, and keeps track of how the space changes.

The sampler sees the trials through sampler_view.py. This module uses private names of Optuna's
trials and samplers.
"""

from __future__ import annotations

import contextlib
import warnings
from collections.abc import Iterator, Mapping
from typing import Any

import optuna
from optuna import samplers
from optuna.distributions import (
    BaseDistribution,
    CategoricalDistribution,
    distribution_to_json,
    json_to_distribution,
)
from optuna.samplers import BaseSampler
from optuna.trial import FrozenTrial, TrialState

from sweeper.config.algorithms import innermost_sampler
from sweeper.config.space import Dimension
from sweeper.errors import ConfigError
from sweeper.storage import internals, storages
from sweeper.storage.sampler_view import (
    BLAME,
    SPACE_KEY,
    HeldParam,
    SpaceChange,
    TrialsView,
    ViewedStudy,
)
from sweeper.study import changes
from sweeper.study.record import Record, stored_record
from sweeper_workers.trial.plain import stand_in


class Sampling:
    """Asks, draws and tells for the trials of one run. Use it from one thread at a time."""

    def __init__(
        self,
        study: optuna.Study,
        space: Mapping[str, Dimension],
        earlier: set[str],
        compare: str | None = None,
    ) -> None:
        """`earlier` are the names that the space had in the last run."""
        self._study = study
        self._change = SpaceChange(**internals.system_attrs(study).get(SPACE_KEY, {}))
        self._view = TrialsView(study, self._change, compare)
        self._view.declared = space
        self._viewed = ViewedStudy(study, self._view)
        self._sources: dict[str, str | None] = {}
        """For each parameter that this run has drawn, the version of the source that asked."""
        self._varying: set[str] = set()
        """Parameters whose range differs from trial to trial, as when it depends on another."""
        self._completed_source: str | None = None
        was_mixed = self._read_history()
        self._take_space(space, earlier - set(space), was_mixed)

    def set_space(self, space: Mapping[str, Dimension]) -> None:
        """Draw from new bounds and choices from now on. Running trials keep what they drew."""
        if refused := list(changes.changed_dimensions(self._trials(), space, self._holds_choices)):
            raise ConfigError(f"the stored study cannot hold this: {'; '.join(refused)}")
        removed = set(self._view.declared) - set(space)
        self._view.declared = space
        self._take_space(space, removed, False)

    def take_up(self, trial_id: int, sampler: BaseSampler | None = None) -> optuna.Trial:
        """What `ask` would have returned. `sampler` draws for it in place of the study's own."""
        study = self._viewed if sampler is None else self._viewed.with_sampler(sampler)
        return internals.take_up(study, trial_id)

    def study_of_peers(self, trial: optuna.Trial) -> optuna.Study:
        """With `compare`, the study as the search for this trial's value sees it."""
        self._view.show_peers_of(internals.so_far(trial))
        self._viewed.forget_trials()
        return self._viewed

    @contextlib.contextmanager
    def held_back(self) -> Iterator[list[HeldParam]]:
        """Draws are stored only when the block ends, and only those that are still in the list."""
        held = self._view.held = []
        try:
            yield held
        finally:
            self._view.held = None
        for param in held:
            self._view.set_trial_param(*param)

    def suggest(self, trial: optuna.Trial, name: str, distribution: BaseDistribution) -> Any:
        """The trial's value for a parameter. Raises `ValueError` if it can have none."""
        self._view.show_peers_of(so_far := internals.so_far(trial))
        try:
            if name not in so_far.params:
                return self._draw(trial, name, distribution)
            if _are_choices(so_far.distributions[name], distribution):
                return _kept_choice(name, so_far.params[name], distribution)
            return internals.suggest(trial, name, distribution)
        except ValueError:
            self._refuse_change(name, distribution)
            raise

    def tell(self, trial: optuna.Trial, record: Record) -> FrozenTrial:
        """End the trial with the record's outcome. Returns it as it is stored."""
        state, sampler = record.outcome.state, self._study.sampler
        self._view.show_peers_of(internals.so_far(trial))
        if record.outcome.blames_parameters and BLAME not in trial.constraints:
            trial.set_constraint(BLAME, 1.0)
        if state is TrialState.COMPLETE:
            self._note_completed(internals.so_far(trial))
        if isinstance(innermost_sampler(sampler), samplers.BruteForceSampler):
            # Its `after_trial` must not see a trial that does not fit its tree.
            plain = self._viewed.with_sampler(samplers.RandomSampler())
            frozen = plain.tell(trial, record.values, state)
            shown = self._viewed.get_trials(deepcopy=False)[frozen.number]
            if shown.state.is_finished():
                sampler.after_trial(self._viewed, shown, state, shown.values)
            return frozen
        if not record.outcome.blames_parameters:
            return self._viewed.tell(trial, record.values, state)
        with warnings.catch_warnings():
            # CMA-ES warns of every constraint that it is told of, and this one is not the user's.
            warnings.filterwarnings("ignore", "Constraints have been set")
            return self._viewed.tell(trial, record.values, state)

    @property
    def _holds_choices(self) -> bool:
        return storages.can_change_choices(internals.storage_of(self._study))

    def _trials(self) -> list[FrozenTrial]:
        return self._study.get_trials(deepcopy=False)

    def _refuse_change(self, name: str, distribution: BaseDistribution) -> None:
        """Optuna's own error names neither the parameter nor the way out."""
        trials = self._trials()
        if change := changes.changed_distribution(trials, name, distribution, self._holds_choices):
            raise ValueError(
                f"{change}; this study cannot hold that, so undo it, rename the parameter, or start"
                " a fresh study"
            )

    def _draw(self, trial: optuna.Trial, name: str, distribution: BaseDistribution) -> Any:
        so_far, sampler = internals.so_far(trial), innermost_sampler(trial.study.sampler)
        self._note_suggested(name, distribution, _source_of(so_far))
        if isinstance(distribution, CategoricalDistribution):
            _fix_choice(trial, name, distribution)
        if trial.number < self._change.since:
            trial._relative_params = {}  # They were drawn, or begun, for another space.
        if name not in trial._fixed_params and not distribution.single():
            # Optuna takes a jointly drawn value if it merely lies within the range asked for.
            # Most samplers then give that parameter up, but these two keep its first range.
            is_stuck = isinstance(sampler, samplers.QMCSampler) or getattr(sampler, "_group", False)
            if name in trial.relative_params and trial.relative_search_space:
                drawn_from = trial.relative_search_space.get(name, distribution)
                if drawn_from != distribution and (is_stuck or name not in self._varying):
                    del trial.relative_params[name]
        if self._view.compare:  # The last trials that Optuna read may be another value's.
            self._viewed.forget_trials()
        self._view.drawing = trial.number, {**so_far.distributions, name: distribution}
        try:
            return internals.suggest(trial, name, distribution)
        finally:
            self._view.drawing = None

    def _read_history(self) -> bool:
        """Learn each parameter's latest range. Returns whether a declared one has had several."""
        latest, recent, mixed = self._view.space, dict[str, BaseDistribution](), set()
        for trial in self._trials():
            latest.update(trial.distributions)
            if trial.state is TrialState.COMPLETE:
                self._completed_source = _source_of(trial)
            if trial.number >= self._change.since:
                for name, distribution in trial.distributions.items():
                    if recent.setdefault(name, distribution) != distribution:
                        mixed.add(name)
        latest.update({n: json_to_distribution(d) for n, d in self._change.distributions.items()})
        for name in mixed:
            if name not in self._view.declared and not _are_choices(latest[name]):
                self._varying.add(name)
                del latest[name]
        return any(name in self._view.declared for name in mixed)

    def _take_space(self, space: Mapping[str, Dimension], removed: set[str], changed: bool) -> None:
        known = self._view.space
        complete = self._study.get_trials(deepcopy=False, states=[TrialState.COMPLETE])
        always = {name for name, dimension in space.items() if not dimension.when}
        added = {name for trial in complete for name in always - _names_of(trial)}
        added -= self._change.added
        removed &= known.keys()
        recent = self._trials()[self._change.since :]
        changed |= any(map(self._view.misread_params, recent))
        for name, dimension in space.items():
            changed |= known.get(name, dimension.distribution) != dimension.distribution
            known[name] = dimension.distribution
        if changed or added or removed:
            self._change.added = (self._change.added - removed) | added
            self._change.removed = (self._change.removed - set(space)) | removed
            self._store_change(starts_anew=True)

    def _note_suggested(
        self, name: str, distribution: BaseDistribution, source: str | None
    ) -> None:
        """Learn the part of the space that only the objective's calls reveal."""
        if name in self._change.removed:
            self._change.removed.discard(name)
            self._store_change(starts_anew=False)
        if name in self._view.declared or name in self._varying:
            return
        known = self._view.space.get(name)
        asked_before = name in self._sources and self._sources[name] == source
        self._sources[name] = source
        if known == distribution:
            return
        if known is None:
            self._view.space[name] = distribution
            if self._was_edited(source):
                self._change.added.add(name)
                self._store_change(starts_anew=True)
        elif not changes.can_follow(known, distribution, self._holds_choices):
            self._refuse_change(name, distribution)
        elif asked_before and not _are_choices(distribution):
            self._varying.add(name)
            del self._view.space[name]
            self._view.forget()
        else:
            self._view.space[name] = distribution
            self._store_change(starts_anew=True)

    def _note_completed(self, trial: FrozenTrial) -> None:
        """Only a complete trial shows which parameters the objective does not ask for."""
        change, source = self._change, _source_of(trial)
        if self._was_edited(source):
            earlier = self._viewed.get_trials(deepcopy=False, states=[TrialState.COMPLETE])
            always = set.intersection(*(set(each.params) for each in earlier)) if earlier else set()
            if removed := always - _names_of(trial):
                change.removed |= removed
                change.added -= removed
                self._store_change(starts_anew=True)
        self._completed_source = source
        if trial.number >= change.since and not change.added <= _names_of(trial):
            change.added &= _names_of(trial)  # The others have turned out to be conditional.
            self._store_change(starts_anew=False)

    def _was_edited(self, source: str | None) -> bool:
        """Whether the objective's source is another than that of the latest complete trial."""
        return bool(source and self._completed_source and source != self._completed_source)

    def _store_change(self, *, starts_anew: bool) -> None:
        """With `starts_anew`, what samplers stored with the trials so far no longer applies."""
        if starts_anew:
            begun = (t.number for t in self._trials() if t.state is not TrialState.WAITING)
            self._change.since = max(begun, default=-1) + 1
        space = self._view.space
        self._change.distributions = {name: distribution_to_json(space[name]) for name in space}
        internals.set_system_attr(self._study, SPACE_KEY, self._change.model_dump(mode="json"))
        self._view.forget()
        self._viewed.forget_trials()


def _source_of(trial: FrozenTrial) -> str | None:
    return stored_record(trial).get("source")


def _names_of(trial: FrozenTrial) -> set[str]:
    """Its parameters, with those that it left to the script."""
    return {*trial.params, *stored_record(trial).get("omitted", ())}


def _are_choices(*distributions: BaseDistribution) -> bool:
    return all(isinstance(each, CategoricalDistribution) for each in distributions)


def _kept_choice(name: str, value: Any, distribution: BaseDistribution) -> Any:
    try:
        return distribution.to_external_repr(distribution.to_internal_repr(value))
    except ValueError:
        raise ValueError(
            f"{name}: this trial has {value!r}, which is not among the choices that the objective"
            " suggests; those must include the choices in `space`"
        ) from None


def _fix_choice(trial: optuna.Trial, name: str, distribution: CategoricalDistribution) -> None:
    """A fixed choice may be any object, but the distribution holds only what stands for each."""
    by_sampler = getattr(trial.study.sampler, "_fixed_params", {})
    fixed = trial._fixed_params if name in trial._fixed_params else by_sampler
    if name not in fixed:
        return
    value = stand_in(fixed[name], among=distribution.choices)
    try:
        distribution.to_internal_repr(value)
    except ValueError:
        raise ValueError(
            f"{name}: this trial is to run with {value!r}, which is not among the choices"
            f" {list(distribution.choices)}"
        ) from None
    if value is not fixed[name]:
        trial._fixed_params = {**trial._fixed_params, name: value}
