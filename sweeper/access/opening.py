"""Opens a study for the coordinator, which owns it until `close`."""

from __future__ import annotations

import uuid
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path

import optuna
from optuna.exceptions import DuplicatedStudyError
from optuna.samplers import BaseSampler
from optuna.storages import BaseStorage
from optuna.study import StudyDirection

from sweeper.access.history import History, directions_of, find_study
from sweeper.access.reading import take_snapshot
from sweeper.access.snapshot import State, StudySnapshot
from sweeper.config.algorithms import lacks_seed, make_pruner, make_sampler
from sweeper.config.names import direction_of
from sweeper.config.settings import Settings
from sweeper.errors import ConfigError, FolderLost, StorageError
from sweeper.storage import amending
from sweeper.storage.internals import storage_of
from sweeper.storage.storages import location_of, open_storage
from sweeper.study import study_dirs
from sweeper.study.layout import StudyFolder, shown
from sweeper.study.manifest import (
    Location,
    Manifest,
    Origin,
    read_manifest,
    stored_origin,
    stored_settings,
)
from sweeper.study.steering import forget_done, take_up_commands


@dataclass
class OpenStudy:
    """A study with its folder locked and its storage open, for the length of one run."""

    folder: StudyFolder
    manifest: Manifest
    cwd: Path
    study: optuna.Study
    settings: Settings
    """With what `sweep set` has changed."""
    warnings: list[str] = field(default_factory=list)
    earlier_parameters: set[str] = field(default_factory=set)
    """The names that `space` had in the last run."""
    notes: list[str] = field(default_factory=list)
    """Where the settings and an earlier `sweep set` disagree, which of them holds."""
    _held: ExitStack = field(default_factory=ExitStack)

    def store_manifest(self, manifest: Manifest) -> None:
        manifest.write(self.folder)
        self.manifest = manifest

    def snapshot(self, state: State) -> StudySnapshot:
        return take_snapshot(self.study, self.folder, self.manifest, state)

    def close(self, state: State) -> None:
        # If the state cannot be written, the study reads as interrupted, which is true enough.
        with self._held, suppress(OSError, FolderLost):
            empty = self.manifest.run == 0 and not any(self.folder.trials.glob("*"))
            self.store_manifest(self.manifest.but(state=state, empty=empty))


def open_study(
    settings: Settings,
    origin: Origin,
    *,
    study: optuna.Study | None = None,
    folder: StudyFolder | None = None,
    fresh: bool = False,
    allow_changes: bool = False,
    cwd: Path | None = None,
) -> OpenStudy:
    """Lock the folder, open its storage and check the settings against the stored study.

    `folder` overrides the settings, and `cwd` is where the trials of a new study are to run.
    """
    location = location_of(storage_of(study) if study else settings.storage)
    in_memory = location.kind == "memory"
    warnings = list(_warnings_about(settings, study, in_memory))
    with disk_errors(), ExitStack() as held:
        # Read now, since `fresh` moves the record of it away.
        recorded = read_manifest(folder) if folder else None
        cwd = recorded.working_directory(folder) if recorded and folder else cwd or Path.cwd()
        is_resumed, unnamed = folder is not None, None
        if folder or settings.name or settings.dir:
            named = folder or study_dirs.named_folder(settings.name, settings.dir, cwd)
            lock = study_dirs.take_named(named, fresh=fresh, warnings=warnings)
        else:
            lock, unnamed = study_dirs.take_unnamed(
                settings, origin, fresh=fresh, resumable=not in_memory
            )
        folder, is_open = lock.folder, False
        held.callback(lambda: None if is_open else study_dirs.abandon(lock.folder))
        held.callback(lock.release)

        last = read_manifest(folder)
        if last and not last.empty:
            cwd = last.working_directory(folder)
        storage = storage_of(study) if study else open_storage(settings.storage, folder, cwd, held)

        manifest = _next_manifest(last, folder, settings, origin, cwd, location)
        manifest = manifest.but(unnamed=unnamed)
        notes: list[str] = []
        if last:
            manifest, settings, notes = take_up_commands(
                last, manifest, settings, cwd, is_resumed=is_resumed
            )
        if study:
            manifest = manifest.but(study_name=study.study_name)
        history = History(folder, last, manifest, study or find_study(storage, manifest))
        history.refuse_if_lost(origin)
        if not study and not history.has_trials:
            anew = not last and (fresh or unnamed is not None)
            manifest = _create_or_join(storage, settings, history, anew=anew)
            history = History(folder, last, manifest, find_study(storage, manifest))
        if last and history.study and history.has_trials and not study:
            settings = _settle_direction(history.study, settings, last, warnings)
            manifest = manifest.but(settings=stored_settings(settings, cwd))
        history.refuse_changes(
            settings, origin, is_users_study=bool(study), allow_changes=allow_changes
        )
        warnings += history.set_unknown_trials_aside()

        manifest = manifest.but(run=last.run + 1 if last and history.has_trials else 0)
        if not study:
            study = _build(storage, settings, manifest)
        elif history.trials and not in_memory:
            study.sampler.reseed_rng()
        manifest = forget_done(manifest, study.get_trials(deepcopy=False))
        manifest.write(folder)
        is_open = True
        return OpenStudy(
            folder=folder,
            manifest=manifest,
            cwd=cwd,
            study=study,
            warnings=warnings,
            settings=settings,
            earlier_parameters=set(last.settings.get("space", ()) if last else ()),
            notes=notes,
            _held=held.pop_all(),
        )


def _warnings_about(
    settings: Settings, study: optuna.Study | None, in_memory: bool
) -> Iterator[str]:
    if in_memory:
        yield (
            "the study's storage is in memory, so it cannot be resumed or read from outside;"
            " give it a storage, or leave the study to Sweeper"
        )
    sampler = study.sampler if study else settings.sampler
    if settings.seed is not None and isinstance(sampler, BaseSampler) and lacks_seed(sampler):
        yield (
            f"`seed` seeds the trials but not your {type(sampler).__name__}, so its draws will not"
            " repeat; give the sampler a seed of its own"
        )


def _settle_direction(
    study: optuna.Study, settings: Settings, last: Manifest, warnings: list[str]
) -> Settings:
    """A stored study keeps its direction, unless it has asked for one or a doubt left no result."""
    stored = directions_of(study)
    has_no_result = last.doubt and not any(t.values for t in study.get_trials(deepcopy=False))
    if last.doubts_direction or has_no_result:
        is_same_metric = settings.to_plain()["metric"] == last.settings["metric"]
        is_unsaid = "direction" not in settings.given and settings.metric and is_same_metric
        if last.doubts_direction and is_unsaid:
            raise ConfigError(str(last.doubt))
        if stored != settings.direction and len(stored) == len(settings.direction):
            amending.set_directions(study, settings.direction)
    elif "direction" not in settings.given and len(settings.metric) == len(stored):
        if stored != settings.direction and all(
            direction_of(each.name) for each in settings.metric
        ):
            warnings.append(
                f"this study was begun to {', '.join(stored)}, and keeps that direction; to"
                f" {', '.join(settings.direction)}, start it anew"
            )
        return settings.but(direction=stored)
    return settings


def scratch_study(settings: Settings, origin: Origin, folder: StudyFolder, cwd: Path) -> OpenStudy:
    """A study in memory for `sweep try`, which locks and stores nothing."""
    name = settings.name or folder.path.name
    with _quietly():
        study = optuna.create_study(
            study_name=name,
            directions=settings.direction,
            sampler=optuna.samplers.RandomSampler(),
            pruner=optuna.pruners.NopPruner(),
        )
    with disk_errors():
        folder.scratch.mkdir(parents=True, exist_ok=True)
    manifest = _next_manifest(None, folder, settings, origin, cwd, Location(kind="memory"))
    return OpenStudy(folder, manifest, cwd, study, settings)


def _next_manifest(
    last: Manifest | None,
    folder: StudyFolder,
    settings: Settings,
    origin: Origin,
    cwd: Path,
    location: Location,
) -> Manifest:
    name = settings.name or (last.name if last else folder.path.name)
    # In a shared storage, another name means another study. A folder's own journal has just one.
    same = last if last and (last.name == name or location.kind == "folder") else None
    return Manifest(
        name=name,
        owner=last.owner if last else uuid.uuid4().hex,
        state="running",
        run=0,
        cwd=str(cwd),
        folder=str(folder.path),
        storage=location,
        study_name=same.study_name if same else name,
        joined=bool(same and same.joined),
        origin=stored_origin(origin, cwd),
        settings=stored_settings(settings, cwd),
        given=tuple(sorted(settings.given)),
    )


def _create_or_join(
    storage: BaseStorage, settings: Settings, history: History, *, anew: bool
) -> Manifest:
    """Create the study for a folder with no trials yet, or join the one that has its name.

    With `anew`, take a name that is free and join nothing.
    """
    last, now = history.last, history.now
    shared = now.storage.kind != "folder"
    made_here = bool(last and history.study and not last.joined and last.has_study_of(now))
    if history.study and (made_here or not shared) and not history.trials:
        # Nothing ran, so nothing of the first start, such as its direction, may bind this one.
        others_may_use_it = shared and directions_of(history.study) == settings.direction
        if not others_may_use_it:
            storage.delete_study(storage.get_study_id_from_name(now.study_name))
    directions = [StudyDirection[direction.upper()] for direction in settings.direction]
    for name in study_dirs.numbered(now.study_name) if anew else [now.study_name]:
        with suppress(DuplicatedStudyError), _quietly():
            storage.create_new_study(directions, name)
            return now.but(study_name=name, joined=False)
    return now.but(joined=shared and not made_here)


def _build(storage: BaseStorage, settings: Settings, manifest: Manifest) -> optuna.Study:
    # Folders that share a study and a seed would otherwise all draw the same values.
    run = manifest.run + (int(manifest.owner, 16) if manifest.joined else 0)
    objectives = len(settings.direction)
    return optuna.load_study(
        study_name=manifest.study_name,
        storage=storage,
        sampler=make_sampler(settings.sampler, seed=settings.seed, run=run, objectives=objectives),
        pruner=make_pruner(settings.pruner),
    )


@contextmanager
def _quietly() -> Iterator[None]:
    verbosity = optuna.logging.get_verbosity()
    optuna.logging.set_verbosity(max(verbosity, optuna.logging.WARNING))
    try:
        yield
    finally:
        optuna.logging.set_verbosity(verbosity)


@contextmanager
def disk_errors() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        where = shown(Path(error.filename)) if error.filename else "the study folder"
        if isinstance(error, PermissionError | NotADirectoryError | FileExistsError):
            raise ConfigError(
                f"cannot use {where}: {error.strerror}; set `dir` to a folder that you can write to"
            ) from None
        raise StorageError(f"cannot write to {where}: {error.strerror}") from None
