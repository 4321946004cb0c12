"""Changes what Optuna takes to be final: an ended trial, a report, or a study's direction.

It is possible in a study folder's journal, in a database and in memory. Any other storage is left
as it is.
"""

from __future__ import annotations

import copy
from collections.abc import Collection, Sequence
from typing import Any

import optuna
from optuna.storages import InMemoryStorage
from optuna.storages.journal._storage import JournalOperation
from optuna.study import StudyDirection
from optuna.trial import TrialState

from sweeper.storage.internals import database_behind, delete_report_rows, sql_session
from sweeper.storage.journal import FolderStorage


def reopen_trials(study: optuna.Study, trial_ids: Sequence[int]) -> bool:
    """Make ended trials running again, with no values. Returns False if that is not possible."""
    storage = study._storage
    if isinstance(storage, FolderStorage):

        def reopen(entry: dict[str, Any]) -> None:
            if entry.get("trial_id") in trial_ids and entry.pop("datetime_complete", None):
                entry.update(state=TrialState.RUNNING, values=None)

        storage.edit_entries(reopen)
    elif isinstance(storage, InMemoryStorage):
        for trial_id in trial_ids:
            trial = copy.copy(storage.get_trial(trial_id))
            trial.state, trial.values, trial.datetime_complete = TrialState.RUNNING, None, None
            storage._set_trial(trial_id, trial)
        storage._studies[study._study_id].best_trial_id = None
        for trial in storage.get_all_trials(study._study_id, deepcopy=False):
            storage._update_cache(trial._trial_id, study._study_id)
    elif database := database_behind(storage):
        with sql_session(database) as (session, models):
            trials, values = models.TrialModel, models.TrialValueModel
            session.query(values).filter(values.trial_id.in_(trial_ids)).delete()
            for row in session.query(trials).filter(trials.trial_id.in_(trial_ids)):
                row.state, row.datetime_complete = TrialState.RUNNING, None
        _forget_cache(study)
    else:
        return False
    return True


def drop_reports(study: optuna.Study, trial_id: int, steps: Collection[int]) -> None:
    """Take reports of a running trial back."""
    storage = study._storage
    if not steps:
        return
    if isinstance(storage, FolderStorage):

        def drop(entry: dict[str, Any]) -> None:
            if entry.get("trial_id") == trial_id and entry.get("step") in steps:
                entry.clear()

        storage.edit_entries(drop)
    elif isinstance(storage, InMemoryStorage):
        trial = copy.copy(storage.get_trial(trial_id))
        reports = trial.intermediate_values.items()
        trial.intermediate_values = {step: value for step, value in reports if step not in steps}
        storage._set_trial(trial_id, trial)
    elif database := database_behind(storage):
        with sql_session(database) as (session, models):
            delete_report_rows(session, models.TrialIntermediateValueModel, trial_id, steps)


def set_directions(study: optuna.Study, names: Sequence[str]) -> None:
    storage, directions = study._storage, [StudyDirection[name.upper()] for name in names]
    if isinstance(storage, FolderStorage):

        def turn(entry: dict[str, Any]) -> None:
            if entry["op_code"] == JournalOperation.CREATE_STUDY:
                entry["directions"] = directions

        storage.edit_entries(turn)
    elif database := database_behind(storage):
        with sql_session(database) as (session, models):
            for row in models.StudyDirectionModel.where_study_id(study._study_id, session):
                row.direction = directions[row.objective]
        _forget_cache(study)
    else:
        return
    study._directions = directions


def _forget_cache(study: optuna.Study) -> None:
    """Optuna reads a database's directions and ended trials only once."""
    cache: Any = getattr(study._storage, "_storage", study._storage)
    cache._studies.clear()
    cache._trial_id_to_study_id_and_number.clear()
