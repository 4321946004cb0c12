"""What the coordinator needs of Optuna's private names, as plain functions."""

from __future__ import annotations

import contextlib
import copy
import functools
import warnings
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import optuna
from optuna.distributions import BaseDistribution
from optuna.exceptions import UpdateFinishedTrialError
from optuna.pruners import BasePruner, HyperbandPruner, PatientPruner
from optuna.samplers import BaseSampler, GridSampler
from optuna.storages import BaseStorage, InMemoryStorage
from optuna.storages._in_memory import _StudyInfo
from optuna.storages.journal import JournalFileBackend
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


def address_of(storage: BaseStorage) -> str | Path | None:
    """The URL of a database, or the path of a journal file. None for any other storage."""
    if database := database_behind(storage):
        return database.url
    backend = getattr(storage, "_backend", storage)
    return Path(backend._file_path).absolute() if isinstance(backend, JournalFileBackend) else None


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
    trial._cached_frozen_trial = copy.deepcopy(trial._cached_frozen_trial)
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


def parts_of_patient(pruner: PatientPruner) -> tuple[int, BasePruner | None]:
    return pruner._patience, pruner._wrapped_pruner


def set_up_brackets(pruner: BasePruner, study: optuna.Study) -> None:
    """Let Hyperband make its brackets in one step, because draws read them on another thread."""
    if isinstance(pruner, HyperbandPruner) and not pruner._pruners:
        ready = copy.deepcopy(pruner)
        ready._try_initialization(study)
        vars(pruner).update(vars(ready))


def on_storage(study: optuna.Study, storage: InMemoryStorage) -> optuna.Study:
    """A study with the same name, sampler and pruner, which reads its trials from `storage`."""
    storage._studies[0] = _StudyInfo(study.study_name, study.directions)
    storage._study_name_to_id[study.study_name] = 0
    return optuna.Study(study.study_name, storage, study.sampler, study.pruner)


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
    from optuna.storages._rdb import models
    from optuna.storages._rdb.storage import _create_scoped_session

    model = models.TrialIntermediateValueModel
    rows = []
    for step, value in reports.items():
        stored, kind = model.intermediate_value_to_stored_repr(value)
        row = {"intermediate_value": stored, "intermediate_value_type": kind}
        rows.append({"trial_id": trial_id, "step": step, **row})
    with _create_scoped_session(database.scoped_session) as session:
        state = models.TrialModel.find_or_raise_by_id(trial_id, session).state
        database.check_trial_is_updatable(trial_id, state)
        # An earlier attempt may have stored these steps, or an earlier try whose answer was lost.
        span = model.step.between(min(reports), max(reports))
        for row in session.query(model).filter(model.trial_id == trial_id, span).all():
            if row.step in reports:
                session.delete(row)
        session.flush()
        session.bulk_insert_mappings(model, rows)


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


def with_constraints_of(model: FrozenTrial, trial: FrozenTrial) -> dict[str, Any]:
    """The trial's system attributes, with the model's constraints in place of its own."""
    kept = {k: v for k, v in trial.system_attrs.items() if not k.startswith("constraints")}
    return kept | {k: v for k, v in model.system_attrs.items() if k.startswith("constraints")}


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


def with_sampler(study: optuna.Study, sampler: BaseSampler) -> optuna.Study:
    other = copy.copy(study)
    other.sampler = sampler
    return other
