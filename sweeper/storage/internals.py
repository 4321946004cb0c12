"""What the coordinator needs of Optuna's private names, as plain functions."""

from __future__ import annotations

import contextlib
import copy
import functools
import warnings
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

import optuna
from optuna.distributions import BaseDistribution
from optuna.exceptions import UpdateFinishedTrialError
from optuna.samplers import BaseSampler, GridSampler
from optuna.storages import BaseStorage
from optuna.trial import FrozenTrial, TrialState

from sweeper.study.record import RECORD_KEY, Record, spelled
from sweeper_workers.trial.plain import stand_ins

FIXED_PARAMS = "fixed_params"

# Optuna warns of a list or a mapping among the choices each time that it reads one from a storage.
warnings.filterwarnings("ignore", "Choices for a categorical .* of type (list|dict)")


def storage_of(study: optuna.Study) -> BaseStorage:
    return study._storage


def database_behind(storage: BaseStorage) -> optuna.storages.RDBStorage | None:
    """The SQL storage itself, without the cache or the retries around it. None for other kinds."""
    backend = getattr(storage, "_backend", storage)
    return backend if isinstance(backend, optuna.storages.RDBStorage) else None


@contextlib.contextmanager
def sql_session(database: optuna.storages.RDBStorage) -> Iterator[tuple[Any, Any]]:
    """One transaction, and the module with Optuna's tables. Both are slow to import."""
    from optuna.storages._rdb import models, storage

    with storage._create_scoped_session(database.scoped_session) as session:
        yield session, models


def id_of(trial: optuna.Trial | FrozenTrial) -> int:
    return trial._trial_id


def fixed_params(trial: FrozenTrial) -> dict[str, Any]:
    """The parameters that the trial was enqueued with, whether or not it has drawn them yet."""
    return trial.system_attrs.get(FIXED_PARAMS) or {}


def choice_of(trial: FrozenTrial, name: str) -> str | None:
    """The trial's value for a parameter as text, whether it is drawn or only fixed so far."""
    params = trial.params if name in trial.params else fixed_params(trial)
    return spelled(params[name]) if name in params else None


def create_trial(
    study: optuna.Study,
    record: Record,
    fixed: Mapping[str, Any] | None,
    user_attrs: Mapping[str, Any] = {},
    distributions: Mapping[str, BaseDistribution] = {},
) -> int:
    """Create a trial in one write, so that no kill leaves it without an owner. Returns its id.

    The fixed parameters that have `distributions` count as drawn already.
    """
    attrs = {RECORD_KEY: record.to_stored(), **({FIXED_PARAMS: dict(fixed)} if fixed else {})}
    template = optuna.trial.create_trial(
        state=TrialState.RUNNING, system_attrs=attrs, user_attrs=dict(user_attrs)
    )
    template.distributions = dict(distributions)
    template.params = {
        name: value for name, value in (fixed or {}).items() if name in distributions
    }
    return study._storage.create_new_trial(study._study_id, template)


class Queue:
    """The enqueued trials. Unlike `ask`, it does not look at every trial to find the next."""

    def __init__(self, study: optuna.Study) -> None:
        self._storage = study._storage
        self._seen = 0
        self.waiting: list[int] = []
        """The ids of those that were waiting at the last `survey`."""

    def survey(self, trials: Sequence[FrozenTrial]) -> Sequence[FrozenTrial]:
        """Takes all of the study's trials, and returns those that it has not seen before."""
        new, self._seen = trials[self._seen :], len(trials)
        self.waiting += (trial._trial_id for trial in new if trial.state is TrialState.WAITING)
        return new

    def claim(self, record: Record) -> int | None:
        """Take the first waiting trial that no other folder takes first. Returns its id."""
        storage = self._storage
        while self.waiting:
            if storage.get_trial(found := self.waiting.pop(0)).state is TrialState.WAITING:
                with contextlib.suppress(UpdateFinishedTrialError):
                    storage.set_trial_system_attr(found, RECORD_KEY, record.to_stored())
                    if storage.set_trial_state_values(found, TrialState.RUNNING):
                        return found
        return None


def take_up(study: optuna.Study, trial_id: int) -> optuna.Trial:
    """What `ask` would have returned for this running trial."""
    study._thread_local.cached_all_trials = None
    trial = optuna.Trial(study, trial_id)
    # Optuna changes the cached trial in place, and some storages hand out their own object.
    own = trial._cached_frozen_trial = copy.copy(trial._cached_frozen_trial)
    vars(own).update({key: dict(part) for key, part in vars(own).items() if isinstance(part, dict)})
    return trial


def so_far(trial: optuna.Trial) -> FrozenTrial:
    """What a running trial has drawn and reported, without asking the storage. Not a copy."""
    return trial._cached_frozen_trial


def suggest(trial: optuna.Trial, name: str, distribution: BaseDistribution) -> Any:
    value = trial._suggest(name, distribution)
    trial._check_distribution(name, distribution)
    return value


def should_prune(study: optuna.Study, trial: optuna.Trial) -> bool:
    return bool(study.pruner.prune(study, trial._get_latest_trial()))


def add_reports_and_attrs(trial: optuna.Trial, news: Mapping[int | str, Any]) -> None:
    """Store reports, which are keyed by their step, and system attributes, keyed by their name."""
    if reports := {key: value for key, value in news.items() if isinstance(key, int)}:
        add_reports = getattr(trial.storage, "add_reports", None)
        (add_reports or functools.partial(store_reports, trial.storage))(trial._trial_id, reports)
        trial._cached_frozen_trial.intermediate_values.update(reports)
    for key, value in news.items():
        if isinstance(key, str):
            trial.storage.set_trial_system_attr(trial._trial_id, key, value)


def store_reports(storage: BaseStorage, trial_id: int, reports: Mapping[int, float]) -> None:
    """A database gets them in one transaction, where Optuna would commit each on its own."""
    if not (database := database_behind(storage)):
        for step, value in reports.items():
            storage.set_trial_intermediate_value(trial_id, step, value)
        return
    with sql_session(database) as (session, models):
        state = models.TrialModel.find_or_raise_by_id(trial_id, session).state
        database.check_trial_is_updatable(trial_id, state)
        model, rows = models.TrialIntermediateValueModel, []
        for step, value in reports.items():
            stored, kind = model.intermediate_value_to_stored_repr(value)
            row = {"intermediate_value": stored, "intermediate_value_type": kind}
            rows.append({"trial_id": trial_id, "step": step, **row})
        # An earlier attempt may have stored these steps, or an earlier try whose answer was lost.
        delete_report_rows(session, model, trial_id, reports)
        session.bulk_insert_mappings(model, rows)


def delete_report_rows(session: Any, model: Any, trial_id: int, steps: Collection[int]) -> None:
    span = model.step.between(min(steps), max(steps))
    for row in session.query(model).filter(model.trial_id == trial_id, span).all():
        if row.step in steps:
            session.delete(row)
    session.flush()


def update_record(trial: optuna.Trial, record: Record) -> None:
    trial.storage.set_trial_system_attr(trial._trial_id, RECORD_KEY, stored := record.to_stored())
    trial._cached_frozen_trial.system_attrs[RECORD_KEY] = stored


def system_attrs(study: optuna.Study) -> dict[str, Any]:
    return study._storage.get_study_system_attrs(study._study_id)


def set_system_attr(study: optuna.Study, key: str, value: Any) -> None:
    study._storage.set_study_system_attr(study._study_id, key, value)


@contextlib.contextmanager
def stoppable(study: optuna.Study) -> Iterator[None]:
    """Let callbacks and samplers call `study.stop()`, as they may inside `optimize`."""
    study._stop_flag = False
    study._thread_local.in_optimize_loop = True
    try:
        yield
    finally:
        study._thread_local.in_optimize_loop = False


def was_stopped(study: optuna.Study) -> bool:
    return study._stop_flag


def grid_of(sampler: BaseSampler) -> list[dict[str, Any]] | None:
    """A `GridSampler`'s points in its order, with each value as a study stores it."""
    if not isinstance(sampler, GridSampler):
        return None
    axes, names = sampler._search_space.values(), sampler._param_names
    stored = [dict(zip(map(id, axis), stand_ins(axis), strict=True)) for axis in axes]
    return [
        {name: axis[id(value)] for name, axis, value in zip(names, stored, point, strict=True)}
        for point in sampler._all_grids
    ]
