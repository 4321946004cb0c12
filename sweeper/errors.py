"""The errors that reach users."""

from __future__ import annotations

import re
from collections.abc import Iterable
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import optuna


class SweeperError(Exception):
    """The base of every error that Sweeper raises."""


class ConfigError(SweeperError):
    """The settings are wrong, the study is in use, or the objective cannot be loaded or sent."""


class Doubt(ConfigError):
    """The sweep has seen something that would make its results wrong, and stops.

    The message has the evidence and the fix. The values of `trials` are withdrawn, and so are those
    of the running trials, unless `spares_running` says that the doubt is not about values.
    """

    def __init__(
        self,
        message: str,
        trials: Iterable[tuple[str, int]] = (),
        *,
        spares_running: bool = False,
        is_of_direction: bool = False,
    ) -> None:
        super().__init__(message)
        self.trials = frozenset(trials)
        self.spares_running = spares_running
        self.is_of_direction = is_of_direction

    @property
    def headline(self) -> str:
        """The first line, as the reason of a trial."""
        return re.sub(r"^trial \d+[^:]{0,20}: |:$", "", str(self).partition("\n")[0])


class SweepFailed(SweeperError):
    """No trial completed, or the sweep gave up. `study` holds whatever it did."""

    def __init__(self, message: str, study: optuna.Study) -> None:
        super().__init__(message)
        self.study = study

    def __reduce__(self) -> tuple[type[SweepFailed], tuple[str, optuna.Study]]:
        return type(self), (str(self), self.study)


class StorageError(SweeperError):
    """The disk or the database takes no more writes. The sweep can go on once it does."""


class FolderLost(StorageError):
    """The study's folder was removed, moved or replaced while the sweep ran."""
