"""The answer of a study: which trial to use, and its value. Every view takes it from here."""

from __future__ import annotations

import os
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import optuna

from sweeper.access.reading import find_folder, read_study, stored_study
from sweeper.access.snapshot import StudySnapshot, TrialSnapshot
from sweeper.analysis.compared_values import Compared
from sweeper.analysis.results import jsonable, leaders_of, ranked_trials, result_json
from sweeper.analysis.standings import Candidate
from sweeper.analysis.verdict import Confirmed, read_confirmed
from sweeper.errors import ConfigError
from sweeper.formatting import counted
from sweeper.storage.best_trial import set_best_trial


@dataclass(frozen=True)
class Result:
    """A trial with the value to believe: its mean over fresh seeds, or else its single run's."""

    trial: TrialSnapshot
    """The search's trial, with that value in `values`."""
    is_defaults: bool
    candidate: Candidate | None = None
    """Its runs on fresh seeds. None without a verdict that still holds."""
    runs: tuple[TrialSnapshot, ...] = ()
    """The runs on fresh seeds that the value comes from."""

    @property
    def value(self) -> float:
        assert self.trial.values
        return self.trial.values[0]

    @property
    def seeds(self) -> int | None:
        """How many seeds the value is the mean of. None if the value is a single run's."""
        return len(self.candidate.values) if self.candidate and self.candidate.estimate else None

    @property
    def interval(self) -> tuple[float, float] | None:
        found = self.candidate and self.candidate.estimate
        return found.interval if found else None

    @property
    def logged(self) -> dict[str, float]:
        """The last value of each logged metric, from the same runs as the value."""
        logs = [run.logged for run in self.runs or (self.trial,)]
        names = (name for name in logs[0] if all(name in log for log in logs))
        return {name: sum(log[name] for log in logs) / len(logs) for name in names}

    @property
    def basis(self) -> str:
        return basis_of(self.to_json()) + ", with your defaults" * self.is_defaults

    def to_json(self) -> dict[str, Any]:
        told: dict[str, Any] = result_json(self.trial)
        if self.seeds:
            told.pop("resumed", None)  # That was the search's run, whose value no longer counts.
            told |= {"seeds": self.seeds, "interval": jsonable(self.interval)}
        if self.candidate and (failed := self.candidate.values.count(None)):
            told["failed_seeds"] = failed
        return told | ({"defaults": True} if self.candidate and self.is_defaults else {})


def basis_of(result: Mapping[str, Any]) -> str:
    """What the value of a result in JSON rests on, in a few words."""
    if seeds := result.get("seeds"):
        return f"the mean of {counted(seeds, 'seed')}"
    failed = result.get("failed_seeds")
    return f"a single run, and {counted(failed, 'seed')} failed" if failed else "a single run"


class Answer:
    """What a study says to use. A view of a running sweep keeps it current with `add`.

    While a verdict holds, the best is what that verdict says to use. Otherwise it is the best
    single run, of all trials but those that an earlier verdict has passed over.
    """

    def __init__(self, study: StudySnapshot) -> None:
        self._study = study
        self.confirmed = confirmed = read_confirmed(study)
        """The last confirmation that finished, whether or not its verdict still holds."""
        self._passed_over: set[int] = set()
        if confirmed and confirmed.searched[confirmed.to_use.number].values:
            self._passed_over = {*confirmed.plan.candidates} - {confirmed.to_use.number}
        self._leaders = leaders_of(study, without=self._passed_over)

    def __contains__(self, number: int) -> bool:
        """Whether the trial is the best, or on the Pareto front."""
        return number == self.verdict.to_use.number if self.verdict else number in self._leaders

    def add(self, trial: TrialSnapshot) -> bool:
        """Take in a trial that has ended. Returns whether the answer has changed."""
        leads, before = self._leaders.add(trial), self.verdict
        if before and trial.values:
            trials = {each.number: each for each in (*before.study.trials, trial)}
            study = replace(before.study, trials=tuple(trials[n] for n in sorted(trials)))
            self.confirmed = replace(before, study=study)
        return not self.verdict and (leads or bool(before))

    @property
    def verdict(self) -> Confirmed | None:
        """The confirmation, if it covers the present finalists and defaults."""
        holds = self.confirmed and self.confirmed.holds and not self._study.doubts_direction
        return self.confirmed if holds else None

    @property
    def compared(self) -> Compared | None:
        """None without `compare`. It has verdicts only while a confirmation holds."""
        if not self._study.settings.get("compare"):
            return None
        return (self.verdict and self.verdict.compared) or Compared(self._study)

    @property
    def best(self) -> Result | None:
        """None with no result, or with several objectives."""
        if (verdict := self.verdict) and (found := self._on_fresh_seeds(verdict, verdict.to_use)):
            return found
        return self._single(trial) if (trial := self._leaders.best) else None

    @property
    def front(self) -> tuple[TrialSnapshot, ...]:
        """The trials to highlight: the best alone, or with several objectives the Pareto front."""
        return (best.trial,) if (best := self.best) else self._leaders.front

    @property
    def model_run(self) -> TrialSnapshot | None:
        """The run whose files the user gets: on the best of the fresh seeds, or in the search."""
        best = self.best
        return (self.verdict and self.verdict.model_run) or (best.trial if best else None)

    def ranking(self) -> list[Result]:
        """The best, the other candidates of the verdict, and then the rest by their single runs."""
        searched = [self._single(trial) for trial in ranked_trials(self._study)]
        if not self.confirmed or not (best := self.best):
            return searched
        results = {each.trial.number: each for each in searched}
        if verdict := self.verdict:
            for candidate in verdict.result.candidates:
                results.pop(candidate.number, None)
                if found := self._on_fresh_seeds(verdict, candidate):
                    results[candidate.number] = found

        def place(each: Result) -> tuple[object, ...]:
            """A trial that a verdict has passed over does not regain its place by its lucky run."""
            number = each.trial.number
            is_lucky = not each.seeds and number in self._passed_over
            return number != best.trial.number, is_lucky, self._leaders.losses(each.trial)

        return sorted(results.values(), key=place)

    def _single(self, trial: TrialSnapshot) -> Result:
        defaults = self._study.defaults
        return Result(trial, bool(defaults and defaults.number == trial.number))

    def _on_fresh_seeds(self, verdict: Confirmed, candidate: Candidate) -> Result | None:
        """An unstable candidate has no mean, so it has its first run that gave a value."""
        runs = [run for run, value in verdict.runs_of(candidate) if value is not None]
        if not runs:
            return None
        found, trial = candidate.estimate, verdict.searched[candidate.number]
        trial = replace(trial, values=(found.mean,) if found else runs[0].values, feasible=True)
        counted_runs = tuple(runs if found else runs[:1])
        return replace(self._single(trial), candidate=candidate, runs=counted_runs)


def pick_trial(study: StudySnapshot, which: int | str) -> TrialSnapshot:
    """The search's trial that a user names: by its number, or as `best` or `winner`."""
    if which in ("best", "winner"):
        which = _best_number(study)
    if not str(which).isdecimal():
        raise ConfigError(f"a trial is a number or `best`, not {which!r}")
    for trial in study.trials:
        if trial.number == int(which):
            return trial
    there = f"its trials go up to {study.trials[-1].number}" if study.trials else "it has none yet"
    raise ConfigError(f"{study.name} has no trial {which}; {there}")


def _best_number(study: StudySnapshot) -> int:
    answer = Answer(study)
    if answer.best:
        return answer.best.trial.number
    if answer.front:
        numbers = ", ".join(str(trial.number) for trial in answer.front[:20])
        raise ConfigError(f"with several objectives no trial is best; the front has {numbers}")
    raise ConfigError(f"{study.name} has no best trial yet, as none has completed; give a number")


def with_answer(study: StudySnapshot) -> optuna.Study:
    """The Optuna study, whose `best_trial`, `best_params` and `best_value` now give the answer."""
    answer = Answer(study)
    best = answer.best if answer.confirmed else None
    set_best_trial(study.study, (best.trial.stored, best.value) if best else None)
    return study.study


def load_study(folder: str | os.PathLike[str]) -> optuna.Study:
    """The Optuna study that is stored in a study folder. It starts nothing."""
    found = find_folder(Path(folder).expanduser())
    is_confirmed = found.confirmation.manifest.exists()
    return with_answer(read_study(found.path)) if is_confirmed else stored_study(found)
