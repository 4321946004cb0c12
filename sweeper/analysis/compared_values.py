"""The result of `compare`: each value's tuned settings, and its verdict against the baseline."""

from __future__ import annotations

import math
import statistics
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from sweeper.access.snapshot import StudySnapshot
from sweeper.analysis.paired_statistics import ERROR_RATE, Comparison, Estimate, compare, finished
from sweeper.analysis.results import group_failures, jsonable
from sweeper.analysis.standings import Candidate, Standings
from sweeper.analysis.tuning import Edge, Tuning, tunings_of
from sweeper.config.setting_readers import BudgetSize
from sweeper.formatting import counted, one_line, show_duration, show_value

_FAIR_SHARE = 0.6
"""A value that has had less than this of what another had is undertuned."""


@dataclass(frozen=True)
class Row:
    """What is known of one value."""

    tuning: Tuning
    candidate: Candidate | None = None
    """Its best trial on fresh seeds."""
    comparison: Comparison | None = None
    """Against the baseline. None for the baseline itself, and without a confirmation."""
    edges: Sequence[Edge] = ()
    needs_more: str | None = None
    """Why its search was too short, if it was."""

    @property
    def is_undertuned(self) -> bool:
        return bool(self.edges or self.needs_more)

    @property
    def name(self) -> str:
        return show_value(self.tuning.value)

    @property
    def estimate(self) -> Estimate | None:
        return self.candidate.estimate if self.candidate else None

    @property
    def params(self) -> dict[str, Any]:
        best, fixed = self.tuning.best, self.tuning.fixed
        return {n: value for n, value in best.params.items() if n not in fixed} if best else {}

    def to_json(self) -> dict[str, Any]:
        best, comparison = self.tuning.best, self.comparison
        gain = comparison and comparison.gain
        return {
            "value": jsonable(self.tuning.value),
            "number": best.number if best else None,
            "params": jsonable(self.params) if best else None,
            "spent": self.tuning.spent,
            **estimate_json(self.estimate),
            "gain": gain and estimate_json(gain),
            "verdict": comparison and comparison.verdict,
            "undertuned": self.is_undertuned,
            **({"failed": True} if self.tuning.has_failed else {}),
        }


def estimate_json(found: Estimate | None) -> dict[str, Any]:
    return {"mean": found and found.mean, "interval": jsonable(found and found.interval)}


def judge(tunings: Sequence[Tuning], candidates: Mapping[int, Candidate]) -> list[Row]:
    """A row for each value. `candidates` has their best trials' runs on fresh seeds, or is empty.

    The baseline is the first value that has a result.
    """
    runs = [candidates.get(each.best.number) if each.best else None for each in tunings]
    sign = tunings[0].sign
    losses = [[v if v is None else sign * v for v in each.values] for each in runs if each]
    noise = _noise(losses) if losses else 0.0
    levels = [_level(*pair) for pair in zip(tunings, runs, strict=True)]
    most = max(each.spent for each in tunings)
    rows = [
        Row(each, run, None, [*each.edges(noise)], _why_short(each, most, noise, at - min(levels)))
        for each, run, at in zip(tunings, runs, levels, strict=True)
    ]
    confirmed = [place for place, run in enumerate(runs) if run]
    for place, own in zip(confirmed[1:], losses[1:], strict=True):
        row, baseline = rows[place], rows[confirmed[0]]
        # Each comparison is a chance to be wrong, so they share the error rate (Bonferroni).
        tail = ERROR_RATE / 2 / (len(confirmed) - 1)
        found = _allowing_for_tuning(compare(own, losses[0], tail), row, baseline, noise, tail)
        rows[place] = replace(row, comparison=found)
    return rows


def _allowing_for_tuning(
    found: Comparison, row: Row, baseline: Row, noise: float, tail: float
) -> Comparison:
    """The gain between two optima, of which the runs show only the best settings that were found.

    What the baseline may have left to gain lowers the interval, and what the other has raises it.
    It always covers the runs' own interval, so no verdict rests on settings that were never run.
    """
    verdict, gain, more_seeds = found.verdict, found.gain, found.more_seeds
    if gain and gain.margin is not None:
        luck = row.tuning.headroom(noise)[::-1] - baseline.tuning.headroom(noise)
        shift, (low, high) = float(luck.mean()), np.quantile(luck, [tail, 1 - tail]).tolist()
        below = max(math.hypot(gain.margin, shift - low) - shift, gain.margin)
        above = max(math.hypot(gain.margin, high - shift) + shift, gain.margin)
        verdict = "better" if gain.mean > below else "worse" if gain.mean < -above else "unclear"
        # More seeds are of no use where the doubt is about the tuning.
        more_seeds = more_seeds if 2 * max(-low, high) < abs(gain.mean) else None
        gain = Estimate(gain.mean, max(below, above), (gain.mean - below, gain.mean + above))
    loser = {"better": baseline, "worse": row}.get(verdict)
    return Comparison("unclear" if loser and loser.is_undertuned else verdict, gain, more_seeds)


def _noise(losses: Sequence[Sequence[float | None]]) -> float:
    """How much one run varies, less what a seed does to all the values alike."""
    whole = [finished(each) for each in losses if None not in each]
    if len(whole) < 2:
        return statistics.stdev(whole[0]) if whole and len(whole[0]) > 1 else 0.0
    gaps = ([a - b for a, b in zip(each, whole[0], strict=False)] for each in whole[1:])
    return math.sqrt(statistics.fmean(map(statistics.variance, gaps)) / 2)


def _level(tuning: Tuning, run: Candidate | None) -> float:
    if run and run.estimate:
        return tuning.sign * run.estimate.mean
    return tuning.sign * tuning.best.values[0] if tuning.best and tuning.best.values else math.inf


def _why_short(tuning: Tuning, most: float, noise: float, behind: float) -> str | None:
    if not tuning.best or tuning.is_exhaustive:
        return None
    if tuning.spent < _FAIR_SHARE * most and not tuning.is_grid:
        return "it has had much less of the search than another value"
    if tuning.has_too_few_results:
        return "only one of its trials has a result"
    return "it was still improving" if tuning.was_improving(noise, behind) else None


def _is_unclear_for_tuning(row: Row) -> bool:
    found, own = row.comparison, row.estimate
    if not (found and found.gain and found.gain.margin and own and own.margin):
        return False
    return found.verdict == "unclear" and found.gain.margin > 4 * own.margin


class Compared:
    """A study's comparison, in JSON and in words."""

    def __init__(self, study: StudySnapshot, standings: Standings | None = None) -> None:
        """`standings` are those of a confirmation that holds."""
        self.study, self.by = study, str(study.settings["compare"])
        self.seeds = len(standings.seeds) if standings else 0
        candidates = {each.number: each for each in standings.candidates} if standings else {}
        self.rows = judge(tunings_of(study), candidates)
        self.baseline = next((row for row in self.rows if row.tuning.best), self.rows[0])
        self.unit = self.baseline.tuning.unit

    def to_json(self) -> dict[str, Any]:
        return {"by": self.by, "values": [row.to_json() for row in self.rows]}

    def table(self) -> list[tuple[str, ...]]:
        """The headings, and then a line of cells for each value."""
        gain = f"gain over {self.baseline.name}"
        columns = ("mean", gain, "verdict") if self.seeds else ("single run", "")
        lines = [(one_line(self.by), "spent", *columns, "trial")]
        for row in self.rows:
            best, found = row.tuning.best, row.comparison
            verdict = found.verdict if found else "baseline" * bool(row.candidate)
            marks = [verdict, "undertuned" * row.is_undertuned, "failed" * row.tuning.has_failed]
            gains = [found.gain.with_interval() if found and found.gain else ""] * bool(self.seeds)
            cells = self._score(row), *gains, ", ".join(filter(None, marks))
            spent = self._amount(row.tuning.spent)
            lines.append((row.name, spent, *cells, str(best.number) if best else ""))
        return lines

    def sentence(self) -> str:
        """The whole result, for a report."""
        rows = [row for row in self.rows if row is not self.baseline]
        if not any(row.tuning.best for row in self.rows):
            return f"No value of {one_line(self.by)} has a result."
        if not self.seeds:
            return (
                "These are single runs, so there is no verdict until they are run on fresh seeds."
            )
        base = self._named(self.baseline)
        parts = [self._clause(row, self.baseline.name if i else base) for i, row in enumerate(rows)]
        count = sum(bool(row.comparison) for row in rows)
        allowing = f" and for {count} comparisons" * (count > 1)
        return (
            f"With {self._shares()} and run on {counted(self.seeds, 'fresh seed')},"
            f" {'; '.join(parts)}"
            f" (95% interval{'s' * (count > 1)}, allowing for imperfect tuning{allowing})."
            if count
            else f"Only {base} has a result: {'; '.join(parts)}."
        )

    def caveats(self) -> Iterator[str]:
        """What keeps a value from a fair verdict, each with what would mend it."""
        more = f"`{self._larger_limit()}`"
        if any(map(_is_unclear_for_tuning, self.rows)):
            yield f"The intervals are wide for lack of tuning. To narrow them, set {more}."
        for row in self.rows:
            name = self._named(row)
            for group in group_failures(row.tuning.trials)[: row.tuning.has_failed]:
                reason = one_line(group.example.record.reason or group.outcome.value)
                yield f"No trial of {name} gave a result. In trial {group.example.number}: {reason}"
            for edge in row.edges:
                yield (
                    f"{name} is undertuned: {edge} of its range. Set `{edge.wider}` in `space`"
                    f" and {more}, and run it again."
                )
            if row.needs_more:
                yield f"{name} is undertuned: {row.needs_more}. Set {more}, and run it again."

    def _clause(self, row: Row, baseline: str) -> str:
        name, found = self._named(row), row.comparison
        if not found:
            return f"{name} {'failed to give a' if row.tuning.has_failed else 'has no'} result"
        gain = found.gain
        if found.verdict != "unclear":
            size = gain and (gain if found.verdict == "better" else gain.negated())
            by = f" by {size.with_interval()}" if size else ", as runs failed"
            return f"{name} is {found.verdict} than {baseline}{by}"
        told = f"{name} cannot be told from {baseline}"
        behind = gain and (self.baseline if gain.mean > 0 else row)
        told += f", as {behind.name} is undertuned" if behind and behind.is_undertuned else ""
        return (
            f"{told}, with a gain of {gain.with_interval()}" if gain else f"{told}, as runs failed"
        )

    def _named(self, row: Row) -> str:
        """A word speaks for itself, and a number does not."""
        is_word = isinstance(row.tuning.value, str) and len(row.name) > 1
        return row.name if is_word else f"{one_line(self.by)}={row.name}"

    def _score(self, row: Row) -> str:
        if row.candidate and not row.estimate:
            return f"failed on {row.candidate.values.count(None)} of {self.seeds} seeds"
        if row.estimate:
            return row.estimate.with_margin()
        best = row.tuning.best
        return show_value(best.values[0], 6) if best and best.values else ""

    def _amount(self, amount: float) -> str:
        if self.unit == "seconds":
            return show_duration(round(amount))
        return counted(int(amount), "trial") if self.unit == "trials" else f"{amount:.1f} trainings"

    def _shares(self) -> str:
        spent = [row.tuning.spent for row in self.rows if row.candidate]
        least, most = self._amount(min(spent)), self._amount(max(spent))
        least = least if self.unit == "seconds" else least.split()[0]
        amount = most if most.split()[0] == least else f"{least} to {most}"
        return f"each value tuned for {amount}"

    def _larger_limit(self) -> str:
        """The line of the config that doubles each value's share."""
        study, count = self.study, len(self.rows)
        twice = 2 * count * max(row.tuning.spent for row in self.rows)
        if budget := study.budget:
            total = max(2 * budget.total, twice * (budget.unit == "trainings"))
            return f"budget: {BudgetSize(budget.unit, math.ceil(total)).to_plain()}"
        return f"n_trials: {max(2 * (study.n_trials or 0), int(twice))}"
