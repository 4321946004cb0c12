"""study.json: the last run's settings, state and origin. See docs/study-folder.md."""

from __future__ import annotations

import json
import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from pydantic import ValidationError

from sweeper.config.plain import plain
from sweeper.config.secrets import HIDDEN, hide_password
from sweeper.config.settings import Settings
from sweeper.errors import ConfigError
from sweeper.frozen import Frozen
from sweeper.study.layout import StudyFolder, shown, write_atomically
from sweeper_workers.system import files

FORMAT = 3

State = Literal["running", "interrupted", "stopped", "failed", "finished"]


@dataclass(frozen=True)
class Origin:
    """Where a sweep's settings and objective came from."""

    objective: str | None = None
    """A Python objective's identity, as in `__main__:objective`. None if the settings name it."""
    config: Path | None = None
    """An absolute path."""
    overrides: Mapping[str, Any] = field(default_factory=dict)
    """The values of `--set`."""
    script: Path | None = None
    argv: tuple[str, ...] = ()
    notebook: bool = False
    hydra: bool = False
    """The script is a Hydra application, which the settings alone can run again."""

    @property
    def in_python(self) -> bool:
        if self.hydra:
            return False
        return bool(self.objective or self.script or self.argv or self.notebook or not self.config)

    def setting(self, key: str) -> str:
        """How this user would give the setting a word as its value, with `{}` for that word."""
        if self.hydra:
            return f"hydra.sweeper.{key}={{}}"
        return f"{key}: {{}}" if self.config else f'{key}="{{}}"'

    def flag(self, name: str) -> str:
        """An option such as `allow_changes`, as this user would turn it on."""
        if self.hydra and self.argv:
            return f"`hydra.sweeper.{name}=true`"
        return f"`{name}=True`" if self.in_python else f"`--{name.replace('_', '-')}`"


class StoredOrigin(Frozen):
    """An `Origin` as study.json holds it, without secrets."""

    in_python: bool
    objective: str | None = None
    config: str | None = None
    overrides: dict[str, Any] = {}
    script: str | None = None
    argv: tuple[str, ...] = ()


class Location(Frozen):
    """Where the trials are stored."""

    kind: Literal["folder", "database", "journal", "memory", "other"]
    address: str | None = None
    """A database's URL without its password, or the path of the user's own journal."""

    def __str__(self) -> str:
        names = {"folder": "the folder's journal", "memory": "memory"}
        return self.address or names.get(self.kind, "a storage object")


class Unnamed(Frozen):
    """How a script finds its interrupted study again, when that has no name."""

    position: int
    """How many such studies the script had opened before this one."""
    fingerprint: str | None


class ChangedSetting(Frozen):
    """What `sweep set` made of a setting. Both values are spelled as in a config."""

    value: Any
    configured: Any
    """What the sweep had been started with."""


class Steering(Frozen):
    """What the user's commands asked for, and later runs must still follow."""

    settings: dict[str, ChangedSetting] = {}
    """By a setting's name, or by `space.NAME`."""
    added: dict[str, dict[str, Any]] = {}
    """The parameters of each added trial, by the id of its command."""
    cancelled: tuple[int, ...] = ()
    for_next_run: tuple[str, ...] = ()
    """The ids of the commands that came too late for the last run."""


class Manifest(Frozen):
    """The content of study.json.

    Paths below the working directory are relative to it, so that a project can be moved.
    """

    format: int = FORMAT
    name: str
    owner: str
    state: State
    run: int
    empty: bool = False
    """Whether its run ended before any trial had started."""
    cwd: str
    folder: str
    storage: Location
    study_name: str
    """The study's name in the storage."""
    joined: bool = False
    """Whether the study was in the storage before this folder was."""
    unnamed: Unnamed | None = None
    origin: StoredOrigin
    settings: dict[str, Any]
    given: tuple[str, ...]
    steering: Steering = Steering()
    doubt: str | None = None
    """The doubt that stopped the run. The next run may give the trials their folders and seeds."""
    doubts_direction: bool = False
    """Until the next run says which way is better, no trial is the best."""

    def has_study_of(self, other: Manifest) -> bool:
        return (self.storage, self.study_name) == (other.storage, other.study_name)

    def write(self, folder: StudyFolder) -> None:
        text = json.dumps(self.model_dump(), indent=2)
        write_atomically(folder.manifest, f"{text}\n".encode(), durable=True)
        files.sync(folder.path)

    def working_directory(self, folder: StudyFolder) -> Path:
        """Where trials run, now that the study is in this folder."""
        cwd, was = Path(self.cwd), Path(self.folder)
        if folder.path != was and was.is_relative_to(cwd):
            # Either the study was moved alone, or its project was moved with it.
            for above in folder.path.parents:
                if any((above / file).exists() for file in self._project_files()):
                    return above
        return cwd if cwd.is_dir() else Path.cwd()

    def _project_files(self) -> Iterator[str]:
        objective = (self.settings.get("objective") or "").rpartition(":")[0]
        for file in (self.origin.config, self.origin.script, objective):
            if file and not os.path.isabs(file) and (file != objective or file.endswith(".py")):
                yield file


def read_manifest(folder: StudyFolder) -> Manifest | None:
    path = shown(folder.manifest)
    try:
        stored = json.loads(folder.manifest.read_bytes())
        if isinstance(stored, dict) and stored.get("format", FORMAT) > FORMAT:
            raise ConfigError(
                f"{path} was written by a newer Sweeper (format {stored['format']}; this one reads"
                f" up to {FORMAT}): upgrade Sweeper"
            )
        return Manifest.model_validate(stored)
    except (FileNotFoundError, NotADirectoryError):
        return None
    except OSError as error:
        raise ConfigError(f"cannot read {path}: {error.strerror}") from None
    except ValidationError as error:
        first = error.errors()[0]
        problem = ": ".join((*map(str, first["loc"]), first["msg"]))
    except (ValueError, TypeError, RecursionError) as error:
        problem = str(error)
    raise ConfigError(
        f"{path} is damaged, or is not Sweeper's ({problem}); restore it, or use another `dir`"
    )


def stored_settings(settings: Settings, cwd: Path) -> dict[str, Any]:
    values = settings.to_plain()
    if settings.objective:
        source, _, attribute = settings.objective.rpartition(":")
        values["objective"] = f"{_relative(Path(source), cwd)}:{attribute}"
    if settings.base_config:
        values["base_config"] = _relative(Path(settings.base_config), cwd)
    return values


def stored_origin(origin: Origin, cwd: Path) -> StoredOrigin:
    return StoredOrigin(
        in_python=origin.in_python,
        objective=origin.objective,
        config=_relative(origin.config, cwd) if origin.config else None,
        overrides={
            key: HIDDEN if key.partition(".")[0] == "env" else plain(value)
            for key, value in origin.overrides.items()
        },
        script=_relative(origin.script, cwd) if origin.script else None,
        argv=tuple(map(hide_password, origin.argv)),
    )


def _relative(path: Path, cwd: Path) -> str:
    return (path.relative_to(cwd) if path.is_relative_to(cwd) else path).as_posix()
