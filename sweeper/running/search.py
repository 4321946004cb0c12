"""Chooses the policies of a search from its settings."""

from __future__ import annotations

import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any

from optuna.pruners import NopPruner

from sweeper.access.opening import OpenStudy
from sweeper.access.snapshot import TrialSnapshot, spending_key
from sweeper.config.algorithms import ends_by_itself
from sweeper.config.settings import Settings
from sweeper.config.space import real_values, requirements
from sweeper.coordinator.trial_store import TrialStore
from sweeper.errors import ConfigError
from sweeper.scheduler.checks.direction import DirectionCheck
from sweeper.scheduler.checks.missing_metric import MissingMetric
from sweeper.scheduler.checks.unread_parameters import SameRuns, UnreadParameters
from sweeper.scheduler.costs import Costs
from sweeper.scheduler.ledger import Ledger
from sweeper.scheduler.policies.added import AddedTrials
from sweeper.scheduler.policies.comparison import ComparedSearches
from sweeper.scheduler.policies.defaults import Defaults
from sweeper.scheduler.policies.enqueued import ListedTrials, WaitingTrials, once_each
from sweeper.scheduler.policies.grid import GridPoints
from sweeper.scheduler.policies.limits import SearchLimits
from sweeper.scheduler.policies.pruning import Pruning
from sweeper.scheduler.policies.retries import repeats_of_failed
from sweeper.scheduler.policies.sampling import SampledTrials
from sweeper.scheduler.policies.shares import SearchPolicies, Shares
from sweeper.scheduler.policy import Policy
from sweeper.storage import internals
from sweeper.study.manifest import Origin
from sweeper.study.record import is_doubted, spelled

if TYPE_CHECKING:
    from sweeper.scheduler.policies.budgeted import BudgetedSearch


@dataclass(frozen=True)
class Search:
    policies: list[Policy]
    budget: BudgetedSearch | Shares | None


def prepare_sampler(opened: OpenStudy, *, is_users_study: bool) -> list[dict[str, Any]]:
    """Under a `budget`, set the sampler. Returns the parameters of `warm_start`."""
    settings, study = opened.settings, opened.study
    if settings.compare and ends_by_itself(study.sampler):
        raise ConfigError(
            "compare: the study's sampler would share one list of points among the values; give"
            " the study another, or use `sampler: grid` with `space`"
        )
    if not (settings.warm_start or settings.budget):
        return []
    # These import scipy, which other sweeps need not wait for.
    from sweeper.search.sampler import CurveSampler
    from sweeper.search.warm_start import warm_start_of

    warm = warm_start_of(settings, opened.cwd)
    opened.warnings += warm.warnings
    if settings.budget and not is_users_study and "sampler" not in settings.given:
        study.sampler = CurveSampler(settings.seed, settings.unit_max_step, settings.compare)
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
    settings = opened.settings
    spent = internals.system_attrs(store.study).get(spending_key(opened.manifest.owner), {})
    slots = 1 if settings.gpus_per_trial == "auto" else slots  # It grows as trials start.
    budget: BudgetedSearch | Shares | None
    if settings.compare:
        make = partial(_policies_of, store, warm, 1, time.monotonic())
        shares = Shares(settings, slots, spent)
        compared = ComparedSearches(shares, study.trials, store.ledger, make)
        limits, proposers = list[Policy](), list[Policy]([compared])
        budget = shares if settings.budget else None
        store.count_left = shares.count_left if settings.is_grid else None
    else:
        own = _policies_of(
            store, warm, slots, time.monotonic(), settings, study.trials, store.ledger, spent
        )
        limits, proposers = [own.limits], [*own.proposers]
        budget, store.count_left = own.budget, own.count_left
    has_pruner = not budget and not isinstance(store.study.pruner, NopPruner)
    prunes = has_pruner or budget is not None
    policies = [
        *limits,
        DirectionCheck(settings, study.trials, spelling=origin.setting("direction"), prunes=prunes),
        MissingMetric(settings, study.trials),
        UnreadParameters(settings),
        SameRuns(study.trials, budget.has_spare if budget else None),
        AddedTrials(settings, opened.manifest.steering.added),
        ListedTrials(repeats_of_failed(settings, study) if retry_failed else ()),
        Defaults(settings, study),
        WaitingTrials(),
        *([Pruning(has_pruner)] if prunes else []),
        *proposers,
    ]
    return Search(policies, budget)


def _policies_of(
    store: TrialStore,
    warm: list[dict[str, Any]],
    slots: int,
    began: float,
    settings: Settings,
    trials: Sequence[TrialSnapshot],
    ledger: Ledger,
    spent: Mapping[str, float],
) -> SearchPolicies:
    """Those of the whole search, or with `compare` those of the one value that `settings` has."""
    stored = [each for each in store.study.get_trials(deepcopy=False) if not is_doubted(each)]
    limits, budget = SearchLimits(settings, trials, began), None
    spending: list[Policy] = []
    if size := settings.budget:
        # These import scipy, which other sweeps need not wait for.
        from sweeper.scheduler.policies.budgeted import BudgetedSearch
        from sweeper.scheduler.policies.deadline import Deadline

        plain, confirm = settings.plain_max_step, settings.confirm
        finalists = 1 if settings.compare or not confirm else confirm.top + bool(settings.defaults)
        budget = BudgetedSearch(
            size.total,
            Costs(ledger, size.unit, plain, None if plain else settings.unit_max_step),
            limits,
            minimize=store.began.directions[0] == "minimize",
            slots=slots,
            stored=spent,
            runs_after=finalists * confirm.seeds if confirm else 0,
        )
        spending = [budget, Deadline(budget)] if size.unit == "seconds" else [budget]
    drawn: Policy = SampledTrials(limits)
    count_left = None
    if (listed := internals.grid_of(store.study.sampler)) or settings.is_grid:
        tried = (each.params | internals.fixed_params(each) for each in stored)
        drawn = grid = GridPoints(settings, listed, tried)
        count_left = grid.count_left
    wanted: dict[str, Sequence[dict[str, Any]]] = {"enqueued": settings.enqueue, "warm start": warm}
    if settings.compare:
        # A value that the earlier studies did not favour starts from the best of the others.
        others = [{n: v for n, v in each.items() if n != settings.compare} for each in warm]
        wanted["enqueued"] = _of_value(settings, settings.enqueue)
        wanted["warm start"] = _of_value(settings, warm) or _of_value(settings, others)
    first = once_each(wanted, map(internals.fixed_params, stored))
    return SearchPolicies(limits, budget, [first, *spending, drawn], count_left)


def _of_value(settings: Settings, listed: Sequence[dict[str, Any]]) -> list[dict[str, Any]]:
    """The parameters that are for this value of `compare`. Those that name none are for each."""
    name, [value], space = str(settings.compare), settings.compared_values, settings.space
    needs = requirements(space)
    absent = {other for other in space if value not in needs[other].get(name, [value])}
    own = [
        {name: value} | {n: v for n, v in params.items() if n not in absent}
        for params in listed
        if spelled(params.get(name, value)) == spelled(value)
    ]
    return [each for each in own if not settings.requirements.first_unmet(real_values(space, each))]
