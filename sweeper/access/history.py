"""Compares what earlier runs left with the run that is about to begin."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal

import optuna
from optuna.storages import BaseStorage
from optuna.study import StudyDirection
from optuna.trial import TrialState

from sweeper.config.settings import Settings
from sweeper.errors import ConfigError
from sweeper.study import changes
from sweeper.study.layout import StudyFolder, shown
from sweeper.study.manifest import Manifest, Origin, stored_origin, stored_settings
from sweeper.study.record import record_of
from sweeper.study.study_dirs import aside


def find_study(storage: BaseStorage, manifest: Manifest) -> optuna.Study | None:
    try:
        return optuna.load_study(study_name=manifest.study_name, storage=storage)
    except KeyError:
        return None


def directions_of(study: optuna.Study) -> tuple[Literal["minimize", "maximize"], ...]:
    return tuple(
        "maximize" if direction is StudyDirection.MAXIMIZE else "minimize"
        for direction in study.directions
    )


class History:
    """Checks the stored study against the run that is about to begin, and refuses conflicts."""

    def __init__(
        self, folder: StudyFolder, last: Manifest | None, now: Manifest, study: optuna.Study | None
    ) -> None:
        self.folder, self.last, self.now, self.study = folder, last, now, study
        stored = study.get_trials(deepcopy=False) if study else []
        self.trials = [trial for trial in stored if trial.state is not TrialState.WAITING]
        self._own = [
            trial
            for trial in self.trials
            if (record := record_of(trial)) and record.owner == now.owner
        ]

    @property
    def has_trials(self) -> bool:
        """Whether this folder has started any trial."""
        return bool(self._own)

    def refuse_if_lost(self, origin: Origin) -> None:
        """The folder has trials' files, so the storage must have those trials."""
        last, now = self.last, self.now
        if not last or self._own or not any(self.folder.trials.glob("*")):
            return
        same_place = last.has_study_of(now)
        if same_place and self.study and last.state == "running":
            return  # A power cut took the first trials' entries before any had ended.
        if last.storage != now.storage:
            problem = f"storage: was {last.storage}, is now {now.storage}"
        elif not same_place and now.storage.kind != "memory":
            problem = f"name: was {last.study_name}, is now {now.study_name}"
        else:
            problem = f"they were in {now.storage}, and are gone"
        raise ConfigError(
            f"the trials of {shown(self.folder.path)} are not in this storage:\n  {problem}\n"
            f"Bring them back, or start anew with {origin.flag('fresh')} or another `name`."
        )

    def refuse_changes(
        self, settings: Settings, origin: Origin, *, is_users_study: bool, allow_changes: bool
    ) -> None:
        """A study that the user passed as `study=` has its own directions."""
        anew = f"start anew with {origin.flag('fresh')} or another `name`"
        holds_choices = self.now.storage.kind in changes.HOLD_NEW_CHOICES
        found = list(changes.changed_dimensions(self.trials, settings.space, holds_choices))
        old, new = self.study and directions_of(self.study), settings.direction
        if old and not is_users_study and old != tuple(new):
            found.append(f"direction: was {', '.join(old)}, is now {', '.join(new)}")
        self._refuse("the stored study cannot hold these changes", found, f"Undo them, or {anew}.")

        completed = any(trial.state is TrialState.COMPLETE for trial in self._own)
        if self.last and completed and not allow_changes:
            self._refuse(
                "these changes may make new results incomparable with the completed ones",
                _changed_programs(self.last, self.now),
                f"Go on all the same with {origin.flag('allow_changes')}, or {anew}.",
            )

    def set_unknown_trials_aside(self) -> list[str]:
        """Rename the folders of trials that the storage has lost, as after a power cut.

        A new trial with the same number must not find their files. Returns a warning for each.
        """
        known = {trial.number for trial in self.trials}
        warnings = []
        for path in sorted(self.folder.trials.glob("*")):
            if path.name.isdecimal() and int(path.name) not in known:
                path.rename(target := aside(path, "lost"))
                warnings.append(
                    f"the storage has no trial {int(path.name)}; its files are now in"
                    f" {shown(target)}"
                )
        return warnings

    def _refuse(self, problem: str, found: list[str], way_out: str) -> None:
        if found:
            lines = "".join(f"  {line}\n" for line in found)
            raise ConfigError(f"{shown(self.folder.path)}: {problem}:\n{lines}{way_out}")


def program_changes(last: Manifest, settings: Settings, origin: Origin, cwd: Path) -> list[str]:
    """How the program that these settings run differs from that of the folder's last run."""
    now = last.but(settings=stored_settings(settings, cwd), origin=stored_origin(origin, cwd))
    return _changed_programs(last, now)


def _changed_programs(last: Manifest, now: Manifest) -> list[str]:
    old, new = _program(last), _program(now)
    return list(changes.changed_programs(old, new, after_doubt=bool(last.doubt)))


def _program(manifest: Manifest) -> Mapping[str, Any]:
    objective = manifest.origin.objective or manifest.settings.get("objective")
    return manifest.settings | {"objective": objective}
