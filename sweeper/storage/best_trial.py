"""Lets an Optuna study name a best trial other than the one with the best stored value."""

from __future__ import annotations

import copy

import optuna
from optuna.trial import FrozenTrial, TrialState


class ConfirmedStudy(optuna.Study):
    """A study whose best trial follows a confirmation, until the study gains another trial."""

    _confirmed: tuple[FrozenTrial, int] | None = None
    """The best trial, and how many trials the study had when that was chosen."""

    @property
    def best_trial(self) -> FrozenTrial:
        return self._confirmed_trial() or super().best_trial

    @property
    def best_trials(self) -> list[FrozenTrial]:
        return [best] if (best := self._confirmed_trial()) else super().best_trials

    def _confirmed_trial(self) -> FrozenTrial | None:
        if self._confirmed and self._confirmed[1] == len(self.get_trials(deepcopy=False)):
            return copy.deepcopy(self._confirmed[0])
        return None


def set_best_trial(study: optuna.Study, best: tuple[FrozenTrial, float] | None) -> None:
    """Give the study a best trial and its value, or with None, Optuna's own. Nothing is stored.

    The study is changed in place, because it may be the user's own object.
    """
    if best and not isinstance(study, ConfirmedStudy):
        own = type(study)
        study.__class__ = (
            ConfirmedStudy if own is optuna.Study else type(own.__name__, (own, ConfirmedStudy), {})
        )
    if isinstance(study, ConfirmedStudy):
        study._confirmed = None
        if best:
            trial = copy.deepcopy(best[0])
            trial.state, trial.value = TrialState.COMPLETE, best[1]
            study._confirmed = trial, len(study.get_trials(deepcopy=False))
