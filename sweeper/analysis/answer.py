"""The answer of a study: which trial to use, and its value. Every view takes it from here."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

from sweeper.access.snapshot import StudySnapshot, TrialSnapshot
from sweeper.analysis.confirmation import Candidate
from sweeper.analysis.confirmed import Confirmed, read_confirmed
from sweeper.analysis.results import Leaders, jsonable, ranked_trials, result_json


@dataclass(frozen=True)
class Result:
    """A trial with the value to believe: its mean over fresh seeds, or else its single run's."""

    trial: TrialSnapshot
    """The search's trial, with that value in `values`."""
    is_defaults: bool
    candidate: Candidate | None = None
    """Its runs on fresh seeds. None without a verdict that still holds."""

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

    def to_json(self) -> dict[str, Any]:
        told: dict[str, Any] = result_json(self.trial)
        if self.seeds:
            told.pop("resumed", None)  # That was the search's run, whose value no longer counts.
            told |= {"seeds": self.seeds, "interval": jsonable(self.interval)}
        if self.candidate and (failed := self.candidate.values.count(None)):
            told["failed_seeds"] = failed
        return told | ({"defaults": True} if self.candidate and self.is_defaults else {})


class Answer:
    """What a study says to use. A view of a running sweep keeps it current with `add`.

    While a verdict holds, the best is what that verdict says to use. Otherwise it is the best
    single run, of all trials but those that an earlier verdict has passed over.
    """

    def __init__(self, study: StudySnapshot) -> None:
        self._study = study
        self.confirmed = confirmed = read_confirmed(study)
        """The last confirmation that finished, whether or not its verdict still holds."""
        self._passed_over = (
            {*confirmed.plan.candidates} - {confirmed.to_use.number} if confirmed else set()
        )
        self._leaders = Leaders(study.directions)
        for trial in () if study.doubts_direction else study.trials:
            if trial.number not in self._passed_over:
                self._leaders.add(trial)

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
        ranked = [self.best] if self.best else []
        if verdict := self.verdict:
            fresh = (self._on_fresh_seeds(verdict, each) for each in verdict.result.candidates)
            with_means = (each for each in fresh if each and each.seeds)
            ranked += sorted(with_means, key=lambda each: self._leaders.losses(each.trial) or ())
            unstable = (each for each in verdict.result.candidates if not each.estimate)
            last = [found for each in unstable if (found := self._on_fresh_seeds(verdict, each))]
        else:
            last = [self._single(t) for t in self._study.trials if t.number in self._passed_over]
        known = {each.trial.number for each in last}
        ranked += (self._single(t) for t in ranked_trials(self._study) if t.number not in known)
        first: dict[int, Result] = {}
        for each in (*ranked, *last):
            first.setdefault(each.trial.number, each)
        return [each for each in first.values() if self._leaders.losses(each.trial)]

    def _single(self, trial: TrialSnapshot) -> Result:
        defaults = self._study.defaults
        return Result(trial, bool(defaults and defaults.number == trial.number))

    def _on_fresh_seeds(self, verdict: Confirmed, candidate: Candidate) -> Result | None:
        """An unstable candidate has no mean, so it has its first run that gave a value."""
        values = (value for value in candidate.values if value is not None)
        value = candidate.estimate.mean if candidate.estimate else next(values, None)
        if value is None:
            return None
        trial = replace(verdict.searched[candidate.number], values=(value,), feasible=True)
        return replace(self._single(trial), candidate=candidate)
