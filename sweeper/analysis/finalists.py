"""Chooses a confirmation's finalists, and stores and reads its plan and its runs.

The runs are the trials of a second study, in the subfolder `confirmation`. That keeps them out of
the search's `best`, its budget and its sampler.
"""

from __future__ import annotations

import shlex
from collections.abc import Collection, Iterable, Mapping
from typing import Any

import optuna

from sweeper.access.snapshot import StudySnapshot, TrialSnapshot, count_spent
from sweeper.analysis.results import ranked_trials
from sweeper.analysis.standings import ConfirmationPlan, ConfirmationState, Run
from sweeper.analysis.tuning import tunings_of
from sweeper.config.script_values import seeds_among
from sweeper.formatting import printable
from sweeper.storage import internals
from sweeper.study.layout import shown
from sweeper.study.record import CONFIRMS, Outcome, spelled
from sweeper_workers.protocol.job import HYDRA_CONFIG

_PLAN_KEY = "sweeper:confirmation"


def store_plan(runs: optuna.Study, plan: ConfirmationPlan) -> None:
    stored = {key: value for key, value in vars(plan).items() if key != "minimize"}
    internals.set_system_attr(runs, _PLAN_KEY, stored)


def stored_plan(runs: StudySnapshot) -> ConfirmationPlan | None:
    if not (stored := internals.system_attrs(runs.study).get(_PLAN_KEY)):
        return None
    return ConfirmationPlan(
        finalists=tuple(stored["finalists"]),
        defaults=stored["defaults"],
        seeds=tuple(stored["seeds"]),
        minimize=runs.directions[0] == "minimize",
        further_seeds=tuple(stored.get("further_seeds", ())),
        compare=stored.get("compare"),
        earlier_winner=stored.get("earlier_winner"),
    )


def runs_of(trials: Iterable[TrialSnapshot]) -> dict[Run, TrialSnapshot]:
    """The confirmation's trials, by what they run. An objective may have added others.

    A run is left out if a later one ran other code, or another Hydra config, so that no verdict
    mixes two versions.
    """
    runs: dict[Run, TrialSnapshot] = {}
    latest: dict[str, str] = {}
    for trial in sorted(trials, key=lambda trial: -trial.number):
        if trial.folder and CONFIRMS in trial.user_attrs and trial.outcome is not Outcome.DOUBTED:
            parts = {"source": trial.record.source, **trial.user_attrs.get(HYDRA_CONFIG, {})}
            versions = {part: each for part, each in parts.items() if each and trial.ended}
            if all(latest.get(part, each) == each for part, each in versions.items()):
                latest |= versions
                runs.setdefault(Run(trial.user_attrs[CONFIRMS], trial.record.seed), trial)
    return dict(reversed(runs.items()))


def state_of(
    plan: ConfirmationPlan, runs: Mapping[Run, TrialSnapshot], under_way: Iterable[Run] = ()
) -> ConfirmationState:
    """A run has failed if it has no value, or if it broke a constraint."""
    ended = {
        run: trial.values[0] if trial.values and trial.feasible else None
        for run, trial in runs.items()
        if trial.outcome.has_ended
    }
    return ConfirmationState(plan, ended, (*runs, *under_way))


def runs_expected(plan: ConfirmationPlan, trials: Collection[TrialSnapshot]) -> int:
    """How many runs the confirmation's study will have in the end, as things stand."""
    runs = runs_of(trials)
    to_come = {run for run, trial in runs.items() if not trial.outcome.has_ended}
    return count_spent(trials) + len(to_come.union(state_of(plan, runs).missing()))


def choose_candidates(
    study: StudySnapshot, top: int, earlier: Collection[int] = ()
) -> tuple[tuple[int, ...], int | None]:
    """The best `top` trials that differ in more than their seeds, and the trial of `defaults`.

    Under a `budget`, the best are those that the search's model rates highest, unless the `earlier`
    finalists have the best values. A verdict holds for as long as this gives its candidates.
    With `compare`, they are each value's best trial, and the baseline's stands for `defaults`.
    """
    if tunings := tunings_of(study):
        bests = tuple(each.best.number for each in tunings if each.best)
        return (bests[1:], bests[0]) if bests[1:] else (bests, None)
    ranked = list(filter(study.has_present_parameters, ranked_trials(study)))
    by_value = _first_distinct(study, ranked, top)
    if not study.budget or len(ranked) <= top or {*by_value[0]} == {*earlier}:
        return by_value
    # These import scipy, which other studies need not wait for.
    from sweeper.search.observations import observe_in
    from sweeper.search.ratings import rate

    ratings = rate(observe_in(study, study.trials))
    return _first_distinct(study, sorted(ranked, key=lambda t: ratings.get(t.number, 0)), top)


def winner_to_keep(
    study: StudySnapshot, earlier: StudySnapshot, finalists: Collection[int], defaults: int | None
) -> int | None:
    """The winner of the `earlier` confirmation, unless these candidates have its setting."""
    if study.settings.get("compare") or not (last := stored_plan(earlier)):
        return None
    result, number = state_of(last, runs_of(earlier.trials)).result(), last.earlier_winner
    if result and {*finalists} != {*last.of_the_search}:
        number = result.to_use.number if result.to_use.estimate else None
    settings = {
        trial.number: spelled(without_seeds(trial, study))
        for trial in filter(study.has_present_parameters, ranked_trials(study))
    }
    if number is None or number == last.defaults or number not in settings:
        return None
    taken = {setting for each, setting in settings.items() if each in (*finalists, defaults)}
    return None if settings[number] in taken else number


def _first_distinct(
    study: StudySnapshot, ranked: Iterable[TrialSnapshot], top: int
) -> tuple[tuple[int, ...], int | None]:
    defaults = study.defaults
    if defaults and never_ran(defaults):
        defaults = None
    distinct = {spelled(without_seeds(defaults, study)): defaults.number} if defaults else {}
    for trial in ranked:
        distinct.setdefault(spelled(without_seeds(trial, study)), trial.number)
    numbers = tuple(distinct.values())
    if defaults and len(numbers) > 1:
        return numbers[1 : top + 1], defaults.number
    return numbers[:top], None


def never_ran(defaults: TrialSnapshot) -> bool:
    """Such defaults are no baseline, since a run that cannot start is not a worse result."""
    return defaults.outcome.is_fault or defaults.outcome is Outcome.CANCELLED


def without_seeds(trial: TrialSnapshot, study: StudySnapshot) -> dict[str, Any]:
    """The parameters that a confirmation keeps. It gives the others its fresh seeds."""
    seeds = seeds_among(trial.params, study.settings.get("command"))
    return {name: value for name, value in trial.params.items() if name not in seeds}


def way_to_confirm(study: StudySnapshot, seeds: int | None = None) -> str:
    folder = printable(shown(study.folder.path))
    if study.in_python:
        return f"Sweeper(..., dir={folder!r}).confirm({f'seeds={seeds}' if seeds else ''})"
    return f"sweep confirm {shlex.quote(folder)}{f' --seeds {seeds}' if seeds else ''}"
