"""Reads a study from another process. Nothing here writes to it, or disturbs a running sweep."""

from __future__ import annotations

import json
import os
import shlex
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import optuna
from optuna.storages import BaseStorage
from optuna.trial import TrialState

from sweeper.access.history import directions_of, find_study
from sweeper.access.snapshot import (
    BudgetUse,
    State,
    StudySnapshot,
    TrialSnapshot,
    count_spent,
    snapshot_trial,
    spending_key,
)
from sweeper.config.loading import load_config, read_values, settings_from
from sweeper.config.setting_readers import read_budget
from sweeper.config.settings import Settings
from sweeper.errors import ConfigError
from sweeper.storage import internals
from sweeper.storage.journal import Journal
from sweeper.study import restore_secrets
from sweeper.study.layout import StudyFolder, shown
from sweeper.study.locks import owner_of
from sweeper.study.manifest import Manifest, Origin, read_manifest, stored_settings
from sweeper.study.metrics import REPORTED, read_measurements
from sweeper.study.record import Outcome
from sweeper.study.study_dirs import folder_at, named_folder

if TYPE_CHECKING:
    import pandas


@dataclass(frozen=True)
class Recalled:
    settings: Settings
    origin: Origin
    cwd: Path


def find_folder(study: Path) -> StudyFolder:
    """The folder of the study that the path names: the folder itself, or its config."""
    beside = StudyFolder(study.parent)
    if study in (beside.manifest, beside.journal) and os.path.exists(beside.lock):
        study = beside.path
    if not os.path.isfile(study):
        folder = folder_at(study)
        _manifest_of(folder)
        return folder
    name, dir = _name_and_dir(study)
    folders = [named_folder(name, dir, cwd) for cwd in (Path.cwd(), study.absolute().parent)]
    for folder in folders:
        if read_manifest(folder):
            return folder
    raise ConfigError(
        f"{study} has no study in {shown(folders[0].path)} yet; begin it with"
        f" `sweep start {shlex.quote(str(study))}`, or name the study's folder"
    )


def is_running(folder: StudyFolder) -> bool:
    return owner_of(folder) is not None


def read_study(study: Path) -> StudySnapshot:
    return StudyReader(find_folder(study)).read()


class StudyReader:
    """Reads a study again and again. After the first time, it reads little but what is new."""

    def __init__(self, folder: StudyFolder) -> None:
        self.folder = folder
        self._run: object = None
        self._ended: dict[int, TrialSnapshot] = {}

    def read(self) -> StudySnapshot:
        folder = self.folder
        # The sweep may begin or end between any two of these reads.
        was_running = is_running(folder)
        manifest = _manifest_of(folder)
        state = manifest.state
        if state == "running" and not (was_running or is_running(folder)):
            state = "interrupted"
        # Another run may have another storage, or be a new study in the same place.
        # A doubt may have withdrawn trials that had ended.
        direction = manifest.settings.get("direction")
        run = manifest.owner, manifest.run, manifest.storage, direction, manifest.doubt
        if run != self._run or self._was_deleted():
            self._stored, self._ended = _load(folder, manifest), {}
            self._run = run
        taken = take_snapshot(self._stored, folder, manifest, state, self._ended)
        self._ended = {trial.number: trial for trial in taken.trials if trial.ended}
        return taken

    def _was_deleted(self) -> bool:
        """A start makes the study anew if the one before it began no trial."""
        try:
            internals.system_attrs(self._stored)
        except KeyError:
            return True
        return False


def stored_study(folder: StudyFolder) -> optuna.Study:
    return _load(folder, _manifest_of(folder))


def load_metrics(folder: str | os.PathLike[str]) -> pandas.DataFrame:
    """What the trials of a study folder reported and logged, with a row for each trial and step.

    The columns are `trial`, `step`, `time`, `value` and each logged metric. Where a step was
    measured again, the latest values count. A log without a step has a row of its own.
    """
    found = find_folder(Path(folder).expanduser())
    try:
        import pandas
    except ImportError:
        raise ConfigError("load_metrics needs pandas: run `pip install pandas`") from None
    fixed = {"trial": "int64", "step": "int64", "time": "float64", REPORTED: "float64"}
    renamed = {name: f"metrics_{name}" for name in ("trial", "step", "time")}
    rows: dict[tuple[int, bool, int], dict[str, Any]] = {}
    for number in (int(path.name) for path in found.trials.glob("*") if path.name.isdecimal()):
        for line, measured in enumerate(read_measurements(found.trial(number).metrics)):
            step = measured.step
            row = rows.setdefault((number, step is None, line if step is None else step), {})
            row.update(trial=number, step=step, time=measured.time)
            row.update((renamed.get(name, name), value) for name, value in measured.metrics.items())
            if step is None:
                fixed["step"] = "Int64"  # Only this type has room for a missing integer.
    frame = pandas.DataFrame([rows[key] for key in sorted(rows)])
    return frame.reindex(columns=list(dict.fromkeys([*fixed, *frame.columns]))).astype(fixed)


def recall(folder: StudyFolder, overrides: Mapping[str, Any]) -> Recalled:
    """The settings of the last run, with the overrides."""
    manifest = _manifest_of(folder)
    cwd, origin = manifest.working_directory(folder), manifest.origin
    if origin.in_python:
        raise ConfigError(
            f"{shown(folder.path)} was made from Python; {_how_to_rerun(manifest, cwd)}\n"
            "For a single trial, call `try_trial(NUMBER)` there in place of `run()`."
        )
    if overrides.get("dir") and named_folder(None, str(overrides["dir"]), cwd) != folder:
        raise ConfigError(
            f"--set dir: the study is in {shown(folder.path)}; to move it, move that folder"
        )
    values = {
        "name": manifest.name,
        **restore_secrets.restored(manifest, cwd, overrides),
        **overrides,
    }
    again = Origin(
        config=cwd / origin.config if origin.config else None,
        overrides={**origin.overrides, **overrides},
        hydra=not origin.config,  # The only other study that needs no config is one from Python.
    )
    settings = _noting_edits(settings_from(values, cwd=cwd), manifest, cwd, overrides)
    return Recalled(settings, again, cwd)


def _noting_edits(
    settings: Settings, manifest: Manifest, cwd: Path, overrides: Mapping[str, Any]
) -> Settings:
    """Add a warning if the config was edited after the last run, since that does not count."""
    if not manifest.origin.config:
        return settings
    try:
        configured = load_config(cwd / manifest.origin.config, cwd=cwd)
    except ConfigError:
        return settings
    overridden = {key.partition(".")[0] for key in (*manifest.origin.overrides, *overrides)}
    overridden |= {key.partition(".")[0] for key in manifest.steering.settings}
    if configured.wandb and overridden:
        return settings  # Its own keys may stand for any of ours.
    now = json.loads(json.dumps(stored_settings(configured, cwd)))
    keys = sorted(configured.given.union(manifest.given) - overridden)
    if not (
        edited := [key for key in keys if repr(now.get(key)) != repr(manifest.settings.get(key))]
    ):
        return settings
    config = shlex.quote(shown(cwd / manifest.origin.config))
    remark = (
        f"{config} now differs in {', '.join(f'`{key}`' for key in edited)}, but this run has the"
        f" settings of the last; `sweep start {config}` uses the config as it is now"
    )
    return settings.but(remarks=(*settings.remarks, remark))


def take_snapshot(
    study: optuna.Study,
    folder: StudyFolder,
    manifest: Manifest,
    state: State,
    ended: Mapping[int, TrialSnapshot] = {},
) -> StudySnapshot:
    """`ended` has snapshots that can be used again, because an ended trial never changes."""
    owner, settings = manifest.owner, manifest.settings
    trials = tuple(
        ended.get(trial.number)
        or snapshot_trial(trial, folder, owner, owner_alive=state == "running")
        for trial in study.get_trials(deepcopy=False)
        if trial.state is not TrialState.WAITING
    )
    if state != "running":  # Only the next run can end a cancelled trial in the storage.
        cancelled = manifest.steering.cancelled
        trials = tuple(
            replace(trial, outcome=Outcome.CANCELLED)
            if trial.number in cancelled and not trial.outcome.has_ended
            else trial
            for trial in trials
        )
    size = read_budget(settings["budget"]) if settings.get("budget") else None
    return StudySnapshot(
        name=manifest.name,
        folder=folder,
        state=state,
        n_trials=settings.get("n_trials"),
        spent=count_spent(trials),
        directions=directions_of(study),
        trials=trials,
        settings=settings,
        study=study,
        budget=BudgetUse(size.unit, size.total, 0.0) if size else None,
        in_python=manifest.origin.in_python,
        doubt=manifest.doubt,
        doubts_direction=manifest.doubts_direction,
    ).with_spending(internals.system_attrs(study).get(spending_key(owner), {}))


def _manifest_of(folder: StudyFolder) -> Manifest:
    if manifest := read_manifest(folder):
        return manifest
    problem = "has no study.json" if folder.path.exists() else "does not exist"
    raise ConfigError(
        f"{shown(folder.path)} {problem}; name a study folder, such as sweeps/NAME, or its config"
    )


def _name_and_dir(config: Path) -> tuple[str | None, str | None]:
    try:
        settings = load_config(config)
    except ConfigError:
        # Results stay within reach while the config is being edited, or its objective is away.
        values = read_values(config)
        dir = os.path.expanduser(str(values.get("dir") or ""))
        return str(values.get("name") or config.stem), dir
    return settings.name, settings.dir


def _load(folder: StudyFolder, manifest: Manifest) -> optuna.Study:
    if study := find_study(_storage_of(folder, manifest), manifest):
        return study
    raise ConfigError(
        f"{shown(folder.path)}: the study `{manifest.study_name}` is not in {manifest.storage};"
        " restore it from a copy"
    )


def _storage_of(folder: StudyFolder, manifest: Manifest) -> BaseStorage:
    location = manifest.storage
    if location.kind in ("folder", "journal"):
        return Journal(Path(location.address or folder.journal)).load()
    if location.kind != "database":
        raise ConfigError(
            f"{shown(folder.path)} keeps its trials in {location}, which only its own script can"
            " read; see trials.csv there"
        )
    # SQLAlchemy is slow to import.
    from sweeper.storage.database import connect

    cwd = manifest.working_directory(folder)
    return connect(restore_secrets.storage_url(manifest, cwd), cwd, create=False)


def _how_to_rerun(manifest: Manifest, cwd: Path) -> str:
    origin = manifest.origin
    if not origin.script:
        return f"run its code again in {cwd}, with `name={manifest.name!r}`"
    return f"run `{shlex.join(('python', origin.script, *origin.argv[1:]))}` in {cwd}"
