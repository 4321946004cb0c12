"""Gathers all that is known of a trial that is to be repeated."""

from __future__ import annotations

import itertools
import os
import re
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from sweeper.access.snapshot import StudySnapshot, TrialSnapshot
from sweeper.config.expressions import derive, needed_by, read_expression
from sweeper.config.readers import Invalid
from sweeper.errors import ConfigError
from sweeper.study.layout import RunFolder, TrialFolder
from sweeper.study.manifest import read_manifest
from sweeper.study.run_record import Launch, RunRecord, read_launch, read_run
from sweeper_workers.protocol.job import HYDRA_APPLICATION, Command, Reference, Wandb


@dataclass(frozen=True)
class Subject:
    """A trial, with the settings of the run in which it last ran."""

    study: StudySnapshot
    trial: TrialSnapshot
    folder: TrialFolder
    launch: Launch
    run: RunRecord
    run_folder: RunFolder | None
    """None if the run was not recorded. `run` then has the settings of the study's last run."""
    cwd: Path

    @classmethod
    def of(cls, study: StudySnapshot, trial: TrialSnapshot) -> Subject:
        if trial.folder is None:
            raise ConfigError(
                f"trial {trial.number} was not started from this folder, so what it ran is not"
                " known here; `sweep status --json` has its parameters"
            )
        launch, manifest = read_launch(trial.folder), read_manifest(study.folder)
        assert manifest
        place = study.folder.run(launch.run) if launch.run else None
        run = read_run(place) if place else None
        last = RunRecord(settings=manifest.settings, origin=manifest.origin)
        cwd = manifest.working_directory(study.folder)
        return cls(study, trial, trial.folder, launch, run or last, place if run else None, cwd)

    def setting(self, key: str) -> Any:
        """Studies of earlier formats lack some keys."""
        return self.run.settings.get(key)

    @cached_property
    def home(self) -> TrialFolder:
        """A folder for the repeat that does not exist yet, laid out as a trial's is."""
        name = re.sub(r"[^\w.-]", "_", f"{self.study.name}-{self.trial.number}", flags=re.ASCII)
        names = itertools.chain([name], (f"{name}.{n}" for n in itertools.count(2)))
        paths = (self.cwd / "repeats" / each for each in names)
        return TrialFolder(next(path for path in paths if not os.path.lexists(path)))

    @cached_property
    def command(self) -> Command | None:
        if not self.setting("command"):
            return None
        wandb, base = self.setting("wandb"), self.setting("base_config")
        return Command(
            arguments=tuple(self.setting("command")),
            metrics=(),
            parameters=tuple(self.setting("space") or ()),
            derived=tuple(self.setting("derived") or ()),
            fallbacks={n: tuple(each) for n, each in (self.setting("fallbacks") or {}).items()},
            micro_batch_of=self.setting("micro_batch_of"),
            base_config=base and str(self.cwd / base),
            wandb=None if wandb is None else Wandb.model_validate(wandb, strict=False),
        )

    @cached_property
    def reference(self) -> Reference | None:
        source, _, attribute = (self.setting("objective") or "").rpartition(":")
        if source.endswith(".py"):
            file = self.cwd / source
            return Reference(module=file.stem, attribute=attribute, file=str(file))
        return Reference(module=source, attribute=attribute) if source else None

    @property
    def is_hydra(self) -> bool:
        return bool(self.reference and self.reference.attribute == HYDRA_APPLICATION)

    @property
    def params(self) -> dict[str, Any]:
        """With the derived values, as the trial got them."""
        return {**self.trial.params, **self.trial.record.derived_values}

    @cached_property
    def moved(self) -> dict[str, Any]:
        """The derived values that depend on `trial_dir`, worked out for the repeat's folder.

        The others stay as they were, though a file that they looked for may since have come.
        """
        derived = {name: read_expression(e) for name, e in (self.setting("derived") or {}).items()}
        moving = {n: e for n, e in derived.items() if "trial_dir" in needed_by([e], derived)}
        staying = {name: value for name, value in self.params.items() if name not in moving}
        try:
            return derive(moving, self.own_values(self.home) | staying, self.cwd)
        except Invalid as invalid:
            (_, name), message, _ = invalid.mistakes[0]
            raise ConfigError(f"trial {self.trial.number}: derived.{name}: {message}") from None

    def own_values(self, folder: TrialFolder) -> dict[str, Any]:
        number, seed = self.trial.number, self.trial.record.seed
        return {"trial_dir": str(folder.files.resolve()), "trial_number": number, "seed": seed}

    def relative(self, path: Path | str) -> str:
        """As the repeat names it, which runs in the trials' working directory."""
        path = Path(path)
        return str(path.relative_to(self.cwd) if path.is_relative_to(self.cwd) else path)
