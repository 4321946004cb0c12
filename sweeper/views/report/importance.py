"""How much each parameter mattered, by Optuna's default evaluator (PED-ANOVA)."""

from __future__ import annotations

import copy
import warnings

import optuna
from optuna.distributions import CategoricalDistribution
from optuna.trial import FrozenTrial, TrialState

from sweeper.access.opening import quietly
from sweeper.access.snapshot import StudySnapshot

FEWEST_RESULTS = 4


def importances(study: StudySnapshot) -> list[dict[str, float]]:
    """For each objective, the parameters' shares. Empty where the results cannot tell."""
    return [_importance(study, objective) for objective in range(len(study.directions))]


def _importance(study: StudySnapshot, objective: int) -> dict[str, float]:
    values = [trial.values[objective] for trial in study.trials if trial.values]
    if len(values) < FEWEST_RESULTS or min(values) == max(values):
        return {}
    sign = -1 if study.directions[objective] == "maximize" else 1

    def loss(trial: FrozenTrial) -> float:
        return float(sign * trial.values[objective])

    # This import is slow, because Optuna's package loads scikit-learn where that is installed.
    from optuna.importance import get_param_importances

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        weights = get_param_importances(_hashable(study.study), target=loss, normalize=False)
    total = sum(weights.values())
    return {name: weight / total for name, weight in weights.items()} if total > 0 else {}


def _hashable(study: optuna.Study) -> optuna.Study:
    """The evaluator hashes choices, so where some are lists or mappings it is given indices."""
    trials = study.get_trials(deepcopy=False, states=(TrialState.COMPLETE,))
    awkward = {
        name: space
        for trial in trials
        for name, space in trial.distributions.items()
        if isinstance(space, CategoricalDistribution)
        and any(isinstance(choice, list | dict) for choice in space.choices)
    }
    if not awkward:
        return study
    with quietly():
        indexed = optuna.create_study(directions=study.directions)
    for trial in copy.deepcopy(trials):
        for name in awkward.keys() & trial.params.keys():
            trial.params[name] = int(awkward[name].to_internal_repr(trial.params[name]))
            trial.distributions[name] = CategoricalDistribution(range(len(awkward[name].choices)))
        indexed.add_trial(trial)
    return indexed
