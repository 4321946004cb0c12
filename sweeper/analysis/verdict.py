"""A finished confirmation as the user sees it: its verdict, in JSON and in words."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from sweeper.access.reading import read_study
from sweeper.access.snapshot import StudySnapshot, TrialSnapshot
from sweeper.analysis.compared_values import Compared, estimate_json
from sweeper.analysis.finalists import (
    choose_candidates,
    never_ran,
    runs_of,
    state_of,
    stored_plan,
    way_to_confirm,
    without_seeds,
)
from sweeper.analysis.paired_statistics import MOST_MORE_SEEDS
from sweeper.analysis.results import jsonable
from sweeper.analysis.standings import Candidate, ConfirmationPlan, Run, Standings
from sweeper.config.command import placeholders_of
from sweeper.errors import SweeperError
from sweeper.formatting import counted, one_line, printable, show_params, show_value
from sweeper.study.layout import shown


def read_confirmed(study: StudySnapshot) -> Confirmed | None:
    """None unless a confirmation has finished with a value. `sweep confirm` tells of damage."""
    folder = study.folder.confirmation
    try:
        runs = read_study(folder.path) if folder.manifest.exists() else None
    except SweeperError:
        return None
    if not (runs and any(run.values for run in runs.trials) and (plan := stored_plan(runs))):
        return None
    finalists = {trial.number: trial for trial in study.trials if trial.number in plan.candidates}
    by_run = runs_of(runs.trials)
    if len(finalists) < len(plan.candidates) or not (result := state_of(plan, by_run).result()):
        return None
    confirmed = Confirmed(study, plan, result, finalists, by_run)
    if not (plan.compare and confirmed.holds):
        return confirmed
    compared = Compared(study, result)
    found = next(row.comparison for row in compared.rows if row.candidate is result.winner)
    result = replace(result, comparison=found or result.comparison)
    return replace(confirmed, result=result, compared=compared)


@dataclass(frozen=True)
class Confirmed:
    """A finished confirmation."""

    study: StudySnapshot
    plan: ConfirmationPlan
    result: Standings
    searched: Mapping[int, TrialSnapshot]
    """Each candidate's trial in the search."""
    runs: Mapping[Run, TrialSnapshot]
    compared: Compared | None = None
    """With `compare`, if the verdict held when it was read."""

    def to_json(self) -> dict[str, Any]:
        result, gain = self.result, self.result.comparison.gain
        return {
            "winner": result.winner.number,
            "against": result.against and result.against.number,
            "verdict": result.comparison.verdict,
            "gain": gain and estimate_json(gain),
            "seeds": list(result.seeds),
            "candidates": [self.candidate_json(candidate) for candidate in result.candidates],
        }

    def candidate_json(self, candidate: Candidate) -> dict[str, Any]:
        return {
            "number": candidate.number,
            "params": jsonable(self.params_of(candidate)),
            "values": list(candidate.values),
            **estimate_json(candidate.estimate),
        }

    def params_of(self, candidate: Candidate) -> dict[str, Any]:
        return without_seeds(self.searched[candidate.number], self.study)

    def runs_of(self, candidate: Candidate) -> list[tuple[TrialSnapshot, float | None]]:
        """Each of its runs, with the value that counted."""
        seeds = zip(self.result.seeds, candidate.values, strict=False)
        return [(self.runs[Run(candidate.number, seed)], value) for seed, value in seeds]

    @property
    def to_use(self) -> Candidate:
        return self.result.to_use

    @cached_property
    def _present_candidates(self) -> tuple[tuple[int, ...], int | None]:
        chosen = self.plan.of_the_search
        return choose_candidates(self.study, len(chosen), chosen)

    @property
    def holds(self) -> bool:
        """False once the search has found other finalists, or the defaults have changed."""
        finalists, defaults = self._present_candidates
        is_same = defaults == self.plan.defaults and {*finalists} == {*self.plan.of_the_search}
        return is_same and self.plan.compare == self.study.settings.get("compare")

    @property
    def model_run(self) -> TrialSnapshot | None:
        """The best run of the candidate to use."""
        sign = 1 if self.plan.minimize else -1
        finished = [(run, v) for run, v in self.runs_of(self.to_use) if v is not None]
        return min(finished, key=lambda each: sign * each[1])[0] if finished else None

    def name_of(self, candidate: Candidate) -> str:
        if name := self.plan.compare:
            return show_params({name: self.searched[candidate.number].params.get(name)})
        if candidate.number != self.plan.defaults:
            return f"trial {candidate.number}"
        are_current = self.study.defaults and self.study.defaults.number == candidate.number
        return "your defaults" if are_current else "your earlier defaults"

    def score_of(self, candidate: Candidate) -> str:
        """As in "0.150 ± 0.009 over 5 seeds"."""
        seeds, found = counted(len(candidate.values), "seed"), candidate.estimate
        if found is None:
            return f"unstable, failed on {candidate.values.count(None)} of {seeds}"
        if found.margin is None:
            return f"{show_value(found.mean, 6)} on every seed"
        return f"{found.with_margin()} over {seeds}"

    def sentences(self) -> list[str]:
        """The verdict first, unless it no longer holds, and then all that qualifies it."""
        told = [self._why_outdated()]
        if self.holds:
            verdict = self.compared.sentence() if self.compared else self._verdict()
            told = [verdict, *self._next_step()]
            if (defaults := self.study.defaults) and never_ran(defaults) and not self.compared:
                told.append(
                    f"Your defaults are not compared, as trial {defaults.number} ended as"
                    f" {defaults.outcome}."
                )
        for candidate in self.result.candidates:
            told += self._caveats_of(candidate)
        if any(each.estimate and each.estimate.interval for each in self.result.candidates):
            told.append("A mean over fresh seeds is given with ± half of its 95% interval.")
        return told

    def _why_outdated(self) -> str:
        why = "the search has found other finalists since"
        if self._present_candidates[1] != self.plan.defaults and not self.plan.compare:
            why = "it does not cover the present `defaults`"
        return (
            f"This verdict, for {self.name_of(self.to_use)}, no longer holds, as {why}."
            f" To renew it: {way_to_confirm(self.study)}"
        )

    def _verdict(self) -> str:
        winner, against = self.result.winner, self.result.against
        verdict, gain = self.result.comparison.verdict, self.result.comparison.gain
        name, score = self.name_of(winner), self.score_of(winner)
        if not against:
            return f"Trial {winner.number} is the only finalist: {score}."
        other = self.name_of(against)
        if verdict == "worse":
            by = f" by {gain.negated().with_interval()}" if gain else ""
            return (
                f"Keep {other}: {self.score_of(against)}. The best finalist, {name} ({score}),"
                f" is worse{by}."
            )
        by = gain.with_interval() if gain and gain.interval else ""
        of_other = f"{other.capitalize()}: {self.score_of(against)}."
        if verdict == "better":
            rest = f", better than {other} by {by}." if by else f". {of_other}"
            return f"Use {name}: {score}{rest}"
        rest = f", with a gain over {other} of {by}." if by else "."
        if self.to_use is against:
            return (
                f"No clear winner, so keep {other}: {self.score_of(against)}."
                f" {name.capitalize()}: {score}{rest}"
            )
        return (
            f"No clear winner. The best guess is {name}: {score}{rest}{f' {of_other}' * (not by)}"
        )

    def _next_step(self) -> Iterator[str]:
        comparison = self.result.comparison
        if self.result.may_ignore_seed:
            fix = "seed the training with it"
            command = self.study.settings.get("command")
            if command and "seed" not in placeholders_of(command):
                start = "`run(allow_changes=True)`"
                start = start if self.study.in_python else "`sweep start CONFIG --allow-changes`"
                fix = f"pass it as `{{seed}}` in `command`, store that with {start}"
            yield (
                "Every seed gave the very same value, so how sure this is cannot be told. Either"
                " the metric is too coarse to show a difference, or the objective ignores"
                f" `trial.seed`. If it does, {fix}, and then run `{way_to_confirm(self.study)}`."
            )
        elif comparison.gain and not comparison.gain.interval:
            yield "Both gave the same value on every seed, so how sure this is cannot be told."
        elif more := comparison.more_seeds:
            again = way_to_confirm(self.study, len(self.result.seeds) + more)
            yield f"About {counted(more, 'more seed')} would settle it: {again}"
        elif comparison.verdict == "unclear" and comparison.gain and not self.compared:
            yield (
                f"It would take over {MOST_MORE_SEEDS} more seeds to settle so small a difference,"
                " so either will do."
            )

    def _caveats_of(self, candidate: Candidate) -> Iterator[str]:
        searched, runs = self.searched[candidate.number], self.runs_of(candidate)
        name = self.name_of(candidate)
        if failed := next((run for run, value in runs if value is None), None):
            assert failed.folder
            how = f"ended as {failed.outcome}" if failed.feasible or not failed.values else ""
            reason = f": {one_line(failed.record.reason)}" if failed.record.reason else ""
            yield (
                f"On seed {failed.record.seed}, {name} {how or 'broke a constraint'}{reason}"
                f" (log: {printable(shown(failed.folder.log))})."
            )
        expected = _fallbacks(searched)
        taken = (_fallbacks(run).items() for run, value in runs if value is not None)
        if others := {name for each in taken for name, _ in each - expected.items()}:
            yield (
                f"Some runs of {name} had other fallbacks than in the search"
                f" ({one_line(', '.join(sorted(others)))}), so they did not train the same."
            )


def _fallbacks(trial: TrialSnapshot) -> dict[str, Any]:
    """A smaller micro-batch trains the same model, and a fallback may not."""
    taken = (each for each in trial.record.rung if each.kind == "fallback" and each.position)
    return {each.name: each.position for each in taken}
