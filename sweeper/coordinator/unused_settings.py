"""Notices settings that had no effect on a trial, as when a parameter's name is misspelt."""

from __future__ import annotations

from collections.abc import Iterator

from optuna.pruners import BasePruner, NopPruner
from optuna.trial import FrozenTrial, TrialState

from sweeper.config.settings import Settings
from sweeper.storage import internals


class UnusedSettings:
    """Looks at each trial that ends, and has one warning in a run for each unused setting."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._undrawn_sizes = set(settings.memory_grows_with) - settings.space.keys()
        self._warned: set[str] = set()

    def warnings(self, trial: FrozenTrial, pruner: BasePruner) -> Iterator[str]:
        self._undrawn_sizes -= trial.params.keys()
        if trial.state is not TrialState.COMPLETE:
            return
        for key, text in self._problems(trial, pruner):
            if key not in self._warned:
                self._warned.add(key)
                yield text

    def _problems(self, trial: FrozenTrial, pruner: BasePruner) -> Iterator[tuple[str, str]]:
        """Each is a setting, and what to say about it."""
        settings, it = self._settings, f"trial {trial.number}"
        if sizes := ", ".join(sorted(self._undrawn_sizes)):
            yield "memory_grows_with", f"memory_grows_with: no trial so far has drawn {sizes}"
        undrawn = internals.fixed_params(trial).keys() - trial.params.keys() - settings.space.keys()
        for name in sorted(undrawn):
            problem = f"was to run with `{name}`, but never drew it; check the spelling"
            yield f"params.{name}", f"{it} {problem}"
        has_pruner = "pruner" in settings.given and not isinstance(pruner, NopPruner)
        if has_pruner and not trial.intermediate_values:
            yield "pruner", f"{it} reported no value with a step, so `pruner` had nothing to judge"
