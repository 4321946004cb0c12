"""Stops a sweep whose parameters never reach the script."""

from __future__ import annotations

import math
import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence

from sweeper.access.snapshot import TrialSnapshot
from sweeper.config.expressions import Expression, needed_by, spelling_of
from sweeper.config.script_values import seeds_among
from sweeper.config.settings import Settings
from sweeper.errors import Doubt
from sweeper.formatting import show_params, show_values
from sweeper.scheduler import messages as m
from sweeper.scheduler import policy as p
from sweeper.scheduler.specs import SEARCH, TrialId
from sweeper.scheduler.states import Attempt
from sweeper.study.record import Outcome, spelled
from sweeper_workers.protocol.messages import Log, PrintedBeside, Read, Report, Suggest

_TRIALS_UNREAD = 3
"""An objective may read its parameters in some trials only, so one is not enough to tell."""
_SAME_RUNS = 5
_MOVING_CURVE = 3
"""The different values that a curve needs, if equal curves are to be more than a plateau."""
_MOST_RUN_THROUGH = 3
_NOT_OF_THE_TRAINING = re.compile(
    r"(?i)time|elapsed|duration|speed|throughput|latency|mem|flops|/s(ec)?$|(?<![a-z])"
    r"(t|dt|s|ms|secs?|seconds|took|eta|wall|per|[a-z]ps|mfu|data|[cg]pu|ram|seed|trial|run|pid)"
    r"(?![a-z])"
)
"""Numbers that differ between two runs of the very same training."""


class UnreadParameters(p.Policy):
    """For parameters that are in no argument, and that the script does not ask its trial for."""

    def __init__(self, settings: Settings) -> None:
        self._command = settings.command
        space = settings.space
        self._unread = {
            n for n in settings.unpassed_parameters() if not space[n].distribution.single()
        }
        length = [settings.max_step] if isinstance(settings.max_step, Expression) else []
        self._in_max_step = needed_by(length, settings.derived)
        self._trials: list[TrialId] = []

    def hear(self, news: p.News, sweep: p.Sweep) -> Iterator[m.Failed]:
        match news:
            case p.Asked(message=Read(what="params" | "trial" | "trials")):
                self._unread = set()
            case p.Asked(message=Read(what="max_step")):
                self._unread = {n for n in self._unread if spelling_of(n) not in self._in_max_step}
            case p.Asked(message=Suggest(name=name)):
                self._unread.discard(name)
            case m.TrialStored(id, trial) if self._unread and not trial.outcome.is_fault:
                had = trial.params.keys() - seeds_among(trial.params, self._command)
                if trial.outcome.is_counted and (names := sorted(self._unread & had)):
                    self._trials.append(id)
                    if trial.values and len(self._trials) >= (
                        1 if self._command else _TRIALS_UNREAD
                    ):
                        paused = [each for each in sweep.trials if each.study == SEARCH]
                        yield m.Failed(Doubt(self._explain(names), [*self._trials, *paused]))

    def _explain(self, names: Sequence[str]) -> str:
        listed = ", ".join(f"`{name}`" for name in names)
        if self._command:
            flags = " ".join(f"{{--{name}}}" for name in names)
            seen, fix = "the command has no placeholder for that", f"Add {flags} to `command`"
        else:
            seen, fix = (
                "the objective does not read `trial.params`",
                f'Read `trial.params["{names[0]}"]`',
            )
        return (
            f"the training never gets {listed}: {seen}\n{fix}, or take it out of `space`. A"
            " parameter that only counts repeats can be named `seed`."
        )


class SameRuns(p.Policy):
    """For trials that all follow one curve to the last digit, though each parameter has varied.

    Equal results alone are no sign of that, since a metric may have a plateau. Nor are equal
    beginnings, since a parameter may act late. A budget would finish a second trial only at its
    very end, so while all curves are alike, the furthest trial is not paused. Any other
    number of the training that differs, such as a loss beside an accuracy, clears the doubt.
    """

    def __init__(
        self, trials: Sequence[TrialSnapshot], has_spare_budget: Callable[[], bool] | None
    ) -> None:
        self._has_spare_budget = has_spare_budget
        self._is_possible = True
        self._curve: dict[int, float] = {}
        self._first: TrialSnapshot | None = None
        self._complete: list[TrialSnapshot] = []
        """Only trials of this run, since the other numbers of earlier ones are not known."""
        self._others: dict[TrialId, dict[str, set[float]]] = defaultdict(lambda: defaultdict(set))
        self._first_others: dict[str, set[float]] = {}
        for trial in trials:
            if trial.folder and trial.outcome.is_counted:
                self._compare(trial)

    def judge(self, attempt: Attempt, sweep: p.Sweep) -> p.Judgement | None:
        is_open = self._is_possible and len(self._complete) < _MOST_RUN_THROUGH
        if not (is_open and self._has_spare_budget and attempt.study == SEARCH):
            return None
        ledger = sweep.ledgers[SEARCH]
        moving = sum(len(set(t.values)) >= _MOVING_CURVE for t in ledger.trainings.values())
        furthest = max(ledger.running.values(), key=lambda progress: progress.last_step or 0)
        goes_on = moving > 1 and attempt.progress is furthest and self._has_spare_budget()
        return p.Judgement.GO_ON if goes_on else None

    def hear(self, news: p.News, sweep: p.Sweep) -> Iterator[m.Failed]:
        if not self._is_possible:
            return
        match news:
            case p.Asked(attempt, Report(step=step, value=value)) if attempt.study == SEARCH:
                self._is_possible = self._curve.setdefault(step, value) == value
            case p.Asked(attempt, Log(metrics=numbers) | PrintedBeside(numbers=numbers)):
                for name, value in numbers.items():
                    if attempt.trial and math.isfinite(value):
                        self._others[attempt.trial.id][name].add(value)
        if not (isinstance(news, m.TrialStored) and news.id.study == SEARCH):
            return
        if news.trial.outcome.is_counted:
            self._compare(news.trial)
        numbers_by_name = self._others.pop(news.id, {})
        if news.trial.values:
            self._complete.append(news.trial)
            self._compare_others(numbers_by_name, news.trial)
        if self._is_possible and len(self._complete) > 1 and self._has_varied():
            # Under a budget few trials complete, and the others are compared as far as they got.
            ledger = sweep.ledgers[SEARCH]
            others = [t for t in ledger.trainings.values() if t.outcome is not Outcome.DOUBTED]
            curves = [dict(zip(t.steps, t.values, strict=True)) for t in others if t.steps]
            self._is_possible = all(map(self._follows, curves))
            moves = len(set(self._curve.values())) >= _MOVING_CURVE
            if self._is_possible and moves and len(curves) >= _SAME_RUNS:
                ids = [TrialId(SEARCH, each.number) for each in others if each.steps]
                yield m.Failed(Doubt(self._explain(len(curves)), ids))

    def _compare(self, trial: TrialSnapshot) -> None:
        self._is_possible = self._is_possible and self._follows(trial.reports)
        if self._is_possible:
            self._curve |= trial.reports
            self._first = self._first or (trial if trial.values else None)
            first = self._first or trial
            is_like_first = (trial.values, trial.last_step) == (first.values, first.last_step)
            self._is_possible = not trial.values or (is_like_first and len(self._curve) > 1)

    def _compare_others(self, numbers: Mapping[str, set[float]], trial: TrialSnapshot) -> None:
        """A script may print a parameter that it does not use, so an echo is no evidence."""
        params = {**trial.params, **trial.record.derived_values}
        given = [value for value in params.values() if isinstance(value, int | float)]
        for name, values in numbers.items():
            is_echo = name in params or any(all(_shows(v, each) for v in values) for each in given)
            if not (is_echo or _NOT_OF_THE_TRAINING.search(name)):
                self._is_possible &= self._first_others.setdefault(name, values) == values

    def _follows(self, reports: Mapping[int, float]) -> bool:
        return all(self._curve.get(step, value) == value for step, value in reports.items())

    def _has_varied(self) -> bool:
        trials = self._complete
        ranges = {n: each for t in trials for n, each in t.stored.distributions.items()}
        names = [name for name, each in ranges.items() if not each.single()]
        tried = ({spelled(trial.params.get(name)) for trial in trials} for name in names)
        return bool(names) and all(len(values) > 1 for values in tried)

    def _explain(self, count: int) -> str:
        shown = "".join(
            f"  trial {t.number} ({show_params(t.params)}): {show_values(t.values or ())}\n"
            for t in self._complete[:3]
        )
        return (
            f"{count} trials with different parameters were the very same run, at every step:\n"
            f"{shown}The script does not use its parameters. Check that their names and flags are"
            " those that it reads, and that it does not overwrite them. If the runs do differ,"
            " show it: print another number, such as the training loss, in the metric's line, or"
            " give one to `trial.log`."
        )


def _shows(printed: float, value: float) -> bool:
    """Whether the printed number is the value, to the digits that were printed."""
    return any(round(value, digits) == printed for digits in range(17)) or printed == value
