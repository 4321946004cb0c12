"""Chooses the policies of a search from its settings."""

from __future__ import annotations

import time
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from optuna.pruners import NopPruner

from sweeper.access.opening import OpenStudy
from sweeper.access.snapshot import spending_key
from sweeper.config.space import real_values
from sweeper.coordinator.trial_store import TrialStore
from sweeper.scheduler.checks.direction import DirectionCheck
from sweeper.scheduler.checks.missing_metric import MissingMetric
from sweeper.scheduler.checks.unread_parameters import SameRuns, UnreadParameters
from sweeper.scheduler.costs import Costs
from sweeper.scheduler.policies.added import AddedTrials
from sweeper.scheduler.policies.defaults import Defaults
from sweeper.scheduler.policies.enqueued import ListedTrials, WaitingTrials, once_each
from sweeper.scheduler.policies.grid import GridPoints
from sweeper.scheduler.policies.limits import SearchLimits
from sweeper.scheduler.policies.pruning import Pruning
from sweeper.scheduler.policies.retries import repeats_of_failed
from sweeper.scheduler.policies.sampling import SampledTrials
from sweeper.scheduler.policy import Policy
from sweeper.storage import internals
from sweeper.study.manifest import Origin
from sweeper.study.record import is_doubted

if TYPE_CHECKING:
    from sweeper.scheduler.policies.budgeted import BudgetedSearch


@dataclass(frozen=True)
class Search:
    policies: list[Policy]
    budget: BudgetedSearch | None


def prepare_sampler(opened: OpenStudy, *, is_users_study: bool) -> list[dict[str, Any]]:
    """Under a `budget`, set the sampler. Returns the parameters of `warm_start`."""
    settings, study = opened.settings, opened.study
    if not (settings.warm_start or settings.budget):
        return []
    # These import scipy, which other sweeps need not wait for.
    from sweeper.search.sampler import CurveSampler
    from sweeper.search.warm_start import warm_start_of

    warm = warm_start_of(settings, opened.cwd)
    opened.warnings += warm.warnings
    if settings.budget and not is_users_study and "sampler" not in settings.given:
        study.sampler = CurveSampler(settings.seed, settings.unit_max_step)
    if settings.budget and not isinstance(study.pruner, NopPruner):
        opened.warnings.append(
            "the study's own pruner is not used, as `budget` stops trials itself"
        )
    required = settings.requirements
    return [
        each for each in warm.first if not required.first_unmet(real_values(settings.space, each))
    ]


def make_search(
    store: TrialStore, origin: Origin, warm: list[dict[str, Any]], slots: int, *, retry_failed: bool
) -> Search:
    """The policies are in the order of their urgency."""
    opened, study = store.opened, store.began
    settings, owner = opened.settings, opened.manifest.owner
    stored = [each for each in store.study.get_trials(deepcopy=False) if not is_doubted(each)]
    limits, budget = SearchLimits(settings, study.trials, time.monotonic()), None
    spending: list[Policy] = []
    if size := settings.budget:
        # These import scipy, which other sweeps need not wait for.
        from sweeper.scheduler.policies.budgeted import BudgetedSearch
        from sweeper.scheduler.policies.deadline import Deadline

        plain, confirm = settings.plain_max_step, settings.confirm
        budget = BudgetedSearch(
            size.total,
            Costs(store.ledger, size.unit, plain, None if plain else settings.unit_max_step),
            limits,
            minimize=study.directions[0] == "minimize",
            slots=1 if settings.gpus_per_trial == "auto" else slots,  # It grows as trials start.
            stored=internals.system_attrs(store.study).get(spending_key(owner), {}),
            runs_after=(confirm.top + bool(settings.defaults)) * confirm.seeds if confirm else 0,
        )
        spending = [budget, Deadline(budget)] if size.unit == "seconds" else [budget]
    has_pruner = not budget and not isinstance(store.study.pruner, NopPruner)
    prunes = has_pruner or budget is not None
    drawn: Policy = SampledTrials()
    if (listed := internals.grid_of(store.study.sampler)) or settings.is_grid:
        tried = (each.params | internals.fixed_params(each) for each in stored)
        drawn = grid = GridPoints(settings, listed, tried)
        store.count_left = grid.count_left
    wanted = {"enqueued": settings.enqueue, "warm start": warm}
    policies = [
        limits,
        DirectionCheck(settings, study.trials, spelling=origin.setting("direction"), prunes=prunes),
        MissingMetric(settings, study.trials),
        UnreadParameters(settings),
        SameRuns(settings, study.trials, budget.has_spare if budget else None),
        AddedTrials(settings, opened.manifest.steering.added),
        ListedTrials(repeats_of_failed(settings, study) if retry_failed else ()),
        Defaults(settings, study),
        WaitingTrials(),
        once_each(wanted, map(internals.fixed_params, stored)),
        *([Pruning(has_pruner)] if prunes else []),
        *spending,
        drawn,
    ]
    return Search(policies, budget)
