"""What trials are to run, and the `Job` that tells their processes."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from sweeper.access.opening import OpenStudy
from sweeper.config.settings import Settings
from sweeper.diagnosis import CLUES
from sweeper.errors import ConfigError
from sweeper.objective.packing import pack
from sweeper.objective.source import identity_of, own_packages
from sweeper.study.manifest import Origin
from sweeper.views.trackers import wandb_variables
from sweeper_workers.protocol.job import (
    TRIAL_VARIABLE,
    Command,
    Endpoint,
    Job,
    Pickled,
    Reference,
    Switches,
)
from sweeper_workers.system import CAN_FORK
from sweeper_workers.trial import switches
from sweeper_workers.trial.failures import NESTED_SWEEP


@dataclass(frozen=True)
class Program:
    """A sweep's settings and objective, from which the `Job` for its processes is made."""

    settings: Settings
    origin: Origin
    function: Callable[..., Any] | None = None
    """An objective that was given as a Python object, and not by the settings."""
    in_python: bool = False
    """The caller is the user's own script or notebook, whose state trials are to share."""

    @property
    def objective(self) -> Callable[..., Any] | Reference | Command:
        objective = self.settings.program() if self.function is None else self.function
        assert objective is not None
        return objective

    @property
    def identity(self) -> str:
        if self.function is None:
            return self.settings.objective or ascii(self.settings.command)
        return f"{self.origin.script} {identity_of(self.function)}"

    def check(self) -> None:
        """Raise for the mistakes that can be found before anything is created."""
        if TRIAL_VARIABLE in os.environ:
            raise ConfigError(NESTED_SWEEP)
        if self.settings.start_method == "fork" and not CAN_FORK:
            raise ConfigError("start_method: `fork` works only on Linux; use `auto` or `spawn`")

    def job(self, opened: OpenStudy, endpoint: Endpoint) -> Job:
        settings, objective = self.settings, self.objective
        wandb = wandb_variables(settings.track, opened.manifest.name, settings.env)
        return Job(
            objective=self._sent(opened.folder.scratch / "objective.pickle"),
            endpoint=endpoint,
            cwd=str(opened.cwd),
            scratch=str(opened.folder.scratch),
            sys_path=self._sys_path(opened.cwd),
            argv=self._argv(),
            env=self._hash_seed() | settings.env | wandb,
            # The runs of a script for W&B's agent stay offline, so its trials are sent.
            tracks_wandb=bool(wandb) and not settings.wandb,
            limits=settings.limits,
            switches=switches.read() if self.in_python else Switches(),
            ranks=settings.ranks_per_trial,
            may_pause=bool(settings.budget),
            fork=CAN_FORK and settings.start_method != "spawn",
            own_packages=own_packages(objective),
            clues=CLUES,
        )

    def _sent(self, path: Path) -> Reference | Command | Pickled:
        objective, arguments = self.objective, self.settings.objective_args
        if not isinstance(objective, Reference | Command):
            pack(objective, arguments, path)
            return Pickled(path=str(path))
        if not arguments:
            return objective
        pack(None, arguments, path)
        return objective.model_copy(update={"arguments": str(path)})

    def _sys_path(self, cwd: Path) -> tuple[str, ...]:
        objective = self.objective
        if isinstance(objective, Command):
            return ()
        # The first entry is the folder of the `sweep` command, unless the caller is the user's.
        is_ours = not self.in_python and not getattr(sys.flags, "safe_path", False)
        # An entry that is no path, as for an editable namespace package, must stay as it is.
        entries = [
            os.path.abspath(entry) if os.path.exists(entry or ".") else entry
            for entry in sys.path[is_ours:]
            if isinstance(entry, str)
        ]
        if isinstance(objective, Reference):
            beside = Path(objective.file) if objective.file else self.origin.config
            entries = [*([str(beside.parent)] if beside else []), str(cwd), *entries]
        return tuple(dict.fromkeys(entries))

    def _argv(self) -> tuple[str, ...]:
        """An objective that parses its arguments must not find those of `sweep`."""
        if self.in_python:
            return tuple(map(str, sys.argv))
        return (getattr(self.objective, "file", None) or "sweep",)

    def _hash_seed(self) -> dict[str, str]:
        """It decides the order of sets of strings, from which scripts often number their labels."""
        return {"PYTHONHASHSEED": os.getenv("PYTHONHASHSEED") or str(self.settings.seed or 0)}
