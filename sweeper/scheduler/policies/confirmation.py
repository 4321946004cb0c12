"""Proposes the runs of a confirmation: the search's finalists again, on fresh seeds."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass

from sweeper.access.snapshot import StudySnapshot, TrialSnapshot
from sweeper.analysis.finalists import runs_of, state_of, without_seeds
from sweeper.analysis.results import attributes_of
from sweeper.analysis.standings import ConfirmationPlan, Run
from sweeper.config.settings import Settings
from sweeper.errors import Doubt
from sweeper.scheduler import messages as m
from sweeper.scheduler import policy as p
from sweeper.scheduler.checks.unused_seed import check_seed
from sweeper.scheduler.specs import SEARCH, TrialId, TrialSpec, Upcoming
from sweeper.study.record import CONFIRMS
from sweeper.views.events import Notice

CONFIRMATION = "confirmation"
"""The purpose of the runs, and the study that keeps them out of the sampler's sight."""
_MOST_EDITS = 3


@dataclass(frozen=True)
class Planned(m.PolicyEvent):
    """The finalists have been chosen, and the study of their runs is open."""

    plan: ConfirmationPlan
    searched: StudySnapshot
    runs: Sequence[TrialSnapshot]


class ConfirmationRuns(p.Policy):
    """Begins when the search has nothing left to do, and again if the search has gone on since."""

    def __init__(
        self, settings: Settings, begin: Callable[[], Sequence[m.Event]], most_runs: int
    ) -> None:
        """`begin` is called outside the loop. Its events end in `Planned`, if there is a plan."""
        self._settings, self._begin, self._most_runs = settings, begin, most_runs
        self._is_due, self._is_searching = True, False
        self._planned: Planned | None = None
        self._trials: dict[int, TrialSnapshot] = {}
        self._under_way: dict[TrialId, Run] = {}
        self._missing: list[Run] = []
        self._edits = 0

    def propose(self, sweep: p.Sweep) -> Iterator[TrialSpec | Upcoming]:
        # Runs start only as slots come free, so a finalist that is dropped costs no more.
        under_way = set(self._under_way.values())
        yield from (self._spec_of(run) for run in self._missing if run not in under_way)
        yield from itertools.repeat(Upcoming(), self._most_runs * self._is_searching)

    def hear(self, news: p.News, sweep: p.Sweep) -> Iterator[p.Order]:
        match news:
            case p.AttemptStarted(attempt) if attempt.study == SEARCH:
                self._is_due = self._is_searching = True
            case p.Idle() if self._is_due:
                self._is_due = False
                yield m.Call(self._begin)
            case Planned(runs=runs):
                self._planned, self._is_searching = news, False
                self._trials = {run.number: run for run in runs}
                unfinished = ((r, t) for r, t in runs_of(runs).items() if not t.outcome.has_ended)
                self._under_way = {TrialId(CONFIRMATION, t.number): run for run, t in unfinished}
                self._update()
            case p.TrialCreated(trial, spec) if spec.study == CONFIRMATION:
                self._under_way[trial.id] = Run(spec.user_attrs[CONFIRMS], trial.record.seed)
            case m.TrialStored(id, trial) if self._under_way.pop(id, None):
                yield from self._take(id, trial)

    def _take(self, id: TrialId, trial: TrialSnapshot) -> Iterator[p.Order]:
        counted = self._update()
        self._trials[trial.number] = trial
        if counted.keys() - (runs := self._update()).keys():
            self._edits += 1
            told = "the code or its config was edited, so the runs from before are made again"
            yield Notice(f"{told} on the new version", key=f"edit {self._edits}")
        if self._edits > _MOST_EDITS:
            told = f"the code was edited {self._edits} times during the confirmation"
            fix = "Leave it as it is until the verdict, or edit a copy."
            yield m.Failed(Doubt(f"{told}, and a verdict needs one version\n{fix}"))
        finalist = trial.user_attrs[CONFIRMS]
        drawn = sorted(trial.drawn.keys() - trial.fixed.keys())
        # Defaults that failed early in the search may not have got as far as drawing their seed.
        if drawn and trial.values and self._finalist(finalist).values:
            told = (
                f"trial {finalist} has no value for {', '.join(drawn)}, which the objective now"
                " asks for, so it cannot be repeated\nRaise `n_trials` or `budget`, so that the"
                " search tries the present code."
            )
            yield m.Failed(Doubt(told, [id]))
        assert self._planned
        if copied := check_seed(self._settings, self._planned.plan, self._planned.searched, runs):
            ids = [TrialId(CONFIRMATION, run.number) for run in runs.values()]
            yield m.Failed(Doubt(copied, ids))

    def _update(self) -> Mapping[Run, TrialSnapshot]:
        """Work out what is missing. Returns the ended runs that count."""
        assert self._planned
        runs = {run: t for run, t in runs_of(self._trials.values()).items() if t.outcome.has_ended}
        self._missing = state_of(self._planned.plan, runs, self._under_way.values()).missing()
        return runs

    def _finalist(self, number: int) -> TrialSnapshot:
        assert self._planned
        return next(each for each in self._planned.searched.trials if each.number == number)

    def _spec_of(self, run: Run) -> TrialSpec:
        assert self._planned
        study, trial = self._planned.searched, self._finalist(run.candidate)
        seeds = trial.params.keys() - without_seeds(trial, study).keys()
        return TrialSpec(
            CONFIRMATION,
            {**trial.fixed, **trial.drawn},
            seed=run.seed,
            may_pause=False,
            may_prune=False,
            study=CONFIRMATION,
            omitted=trial.record.omitted,
            real_values=trial.real_floats | dict.fromkeys(seeds, run.seed),
            distributions=trial.stored.distributions,
            rung=trial.record.rung,
            user_attrs={**attributes_of(trial), CONFIRMS: trial.number},
        )
