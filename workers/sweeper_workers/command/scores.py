"""Gathers a command's metrics from its output and its `wandb.log`, reports them, and sums up."""

from __future__ import annotations

import contextlib
import math
from collections import deque
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from sweeper_workers.command.placeholders import fill
from sweeper_workers.command.reading import missing_values
from sweeper_workers.command.reading.logged import LoggedMetric
from sweeper_workers.command.reading.metric_file import MetricFile
from sweeper_workers.command.reading.misreadings import Setting, config_line
from sweeper_workers.command.reading.missing_values import MetricNotFound
from sweeper_workers.command.reading.printed import Lines, MetricReader, Reading
from sweeper_workers.command.reading.uneven_steps import UnevenSteps
from sweeper_workers.command.resuming import COUNTS_AGAIN, CannotGoOn, History
from sweeper_workers.command.wandb_agent import Entry
from sweeper_workers.protocol.job import Command, Metric
from sweeper_workers.protocol.messages import MetricMissing, PrintedBeside, TrainedOn
from sweeper_workers.trial.client import Client

_REMEMBERED_OUTPUT = 2**16
_NO_NEW_VALUE = "the command ended with no new value, and may not have finished"
_REPORTED = "value"
"""The name under which reports appear among the logged values."""
_SHOWN_READINGS = 15
"""`sweep try` shows this many of the first readings, and as many of the last."""


class Pruned(Exception):
    """Ends a command's trial as `optuna.TrialPruned` would, without importing Optuna."""


@dataclass
class _Series:
    """This attempt's values of one metric."""

    index: int
    metric: Metric
    printed: MetricReader
    wandb: LoggedMetric
    file: MetricFile | None
    steps: UnevenSteps
    n_copies: int = 0
    """How many of its readings Sweeper has logged, as they could not be reported."""
    ignores_output: bool = False
    """Set when what is printed is in doubt, but the result comes from elsewhere."""
    has_caught_up: bool = False
    """Whether the coordinator has been given all that earlier attempts read."""


class Scores:
    """Turns what a command prints and logs into reports, and at its end into the result."""

    def __init__(
        self, command: Command, placeholders: Mapping[str, Any], client: Client, *, may_pause: bool
    ) -> None:
        self.is_stopping = False
        """Once this is set, readings are only kept for the next attempt, which reports them."""
        self._command, self._client, self._may_pause = command, client, may_pause
        self._lines = Lines()
        self._waiting: deque[str] = deque()
        self._tail = b""
        self._reported: set[int] = set()
        self._is_verdict_due = self._uses_wandb = False
        self._wandb_values: dict[str, float] = {}
        self._shown: list[tuple[str, Reading]] = []
        self._n_read = 0
        is_rerun = client.assignment.attempt > 1
        self._old_logged: dict[str, list[float]] = client.read("logged") if is_rerun else {}
        self._old_reports = self._stored_reports() if is_rerun else {}
        self._history = History(client.assignment, command.metrics)
        self._series = []
        tuned = [metric.name for metric in command.metrics]
        for index, metric in enumerate(command.metrics):
            earlier = self._history.earlier(index) if self._history.has_files else []
            printed = MetricReader(metric, tuned, earlier, is_resumed=is_rerun)
            file = MetricFile(Path(fill(metric.file, placeholders))) if metric.file else None
            logged = LoggedMetric(metric, tuned, earlier)
            self._series.append(_Series(index, metric, printed, logged, file, UnevenSteps(metric)))

    @property
    def last_output(self) -> str:
        return self._tail.decode(errors="replace")

    def begin(self) -> None:
        """Call this before the command starts.

        Like the methods that take its output and give its results, this raises `CannotGoOn`.
        """
        self._history.begin(self._old_logged, has_reports=bool(self._old_reports))

    # While the command runs

    def take_output(self, data: bytes) -> None:
        """Empty data is the end of the output of a command that ended well. Raises `Pruned`."""
        self._tail = (self._tail + data)[-_REMEMBERED_OUTPUT:]
        self._waiting += self._lines.feed(data) if self._series else ()
        self.take_waiting_lines()
        if not data:
            self._take_printed([series.printed.finish() for series in self._series])

    def take_waiting_lines(self) -> None:
        """Lines are left waiting when the attempt is stopped during a report."""
        while self._waiting:
            piece = self._waiting.popleft()
            self._take_printed([series.printed.read(piece) for series in self._series])

    def take_entry(self, entry: Entry) -> None:
        """Take one of the script's calls to W&B. Raises `Pruned` if the trial is to stop."""
        self._uses_wandb = True
        kept = [(series, self._keep(series, series.wandb.read(entry))) for series in self._series]
        if self.is_stopping or not entry.is_own:
            return
        self._wandb_values |= entry.values
        if entry.values:
            self._client.log(entry.values, entry.step if entry.kind == "log" else None)
        for series, readings in kept:
            for reading in readings:
                self._check_wandb(series, at_end=False)
                self._report(series, reading)

    def await_verdict(self) -> None:
        """Ask whether the trial goes on, if it has reported since it last asked. Raises `Pruned`.

        A command trains on while its output waits to be read. So under a budget, call this once
        all that it has printed is reported, and a pause leaves none of that unpaid.
        """
        is_due, self._is_verdict_due = self._is_verdict_due, False
        if is_due and self._client.should_prune(alone=True):
            raise Pruned

    def tell_unreported_steps(self) -> None:
        """For a pruned command, which has trained on until the signal reached it."""
        self._client.connection.tell(TrainedOn(step=max(self._history.steps(0), default=0)))

    def explain(self) -> str:
        """Which lines were read as which values."""
        rows = [
            f"  {name} = {reading.value:.10g} at step {reading.step}, from: {reading.line}\n"
            for name, reading in self._shown
        ]
        if skipped := self._n_read - len(rows):
            rows.insert(_SHOWN_READINGS, f"  ... and {skipped:,} more ...\n")
        return "".join(["\nSweeper read:\n", *rows]) if rows else ""

    def _take_printed(self, found: Sequence[Sequence[Reading]]) -> None:
        """Take each metric's readings. All are kept first, as a stop may cut the sending short."""
        if self._uses_wandb:  # Many scripts print what they log, which must not count twice.
            return
        kept = []
        for series, readings in zip(self._series, found, strict=True):
            if not series.ignores_output:
                kept.append((series, self._keep(series, readings)))
                self._history.revise(series.index, series.printed.values)
        for series, readings in () if self.is_stopping else kept:
            if readings:
                self._check_output(series)
            for reading in () if series.ignores_output else readings:
                if not self._report(series, reading):
                    self._log(series, reading)

    def _keep(self, series: _Series, readings: Sequence[Reading]) -> list[Reading]:
        """Add the readings to the history, which gives them their steps in the whole trial."""
        if readings and not self.is_stopping and (doubt := self._history.doubt_start(readings[0])):
            self._client.doubt(doubt)
        try:
            return [self._history.add(series.index, reading) for reading in readings]
        except CannotGoOn:
            self._history.discard()
            if self.is_stopping:
                return []
            raise

    def _check_output(self, series: _Series) -> None:
        """Stop the sweep if the result would come from printed values that are in doubt."""
        if series.ignores_output or not (doubt := series.printed.doubt(self._setting(series))):
            return
        if not series.file and not self._script_has_logged(series):
            self._client.doubt(doubt)
        series.ignores_output = True
        text = f"{doubt}\n  The result is not read from these lines, and they no longer prune."
        self._client.warn(text, key=f"ignored output: {series.metric.name}")

    def _check_wandb(self, series: _Series, *, at_end: bool) -> None:
        if not series.file and (doubt := series.wandb.doubt(self._setting(series), at_end=at_end)):
            self._client.doubt(doubt)

    def _setting(self, series: _Series) -> Setting:
        goal = self._client.assignment.directions[0] if self._command.wandb else None
        return lambda metric: config_line(
            [metric if each is series else each.metric for each in self._series], goal
        )

    def _report(self, series: _Series, reading: Reading) -> bool:
        """Report the value, and return whether that could be done.

        A step takes one report, and a trial with several objectives takes none.
        """
        if self._may_pause and (doubt := series.steps.doubt(reading, self._setting(series))):
            self._client.doubt(doubt)
        self._catch_up(series)
        self._n_read += 1
        self._shown.append((series.metric.name, reading))
        del self._shown[_SHOWN_READINGS:-_SHOWN_READINGS]
        if reading.beside:
            self._client.connection.tell(PrintedBeside(numbers=reading.beside))
        if len(self._series) > 1 or reading.step in self._reported:
            return False
        self._reported.add(reading.step)
        self._client.report(reading.value, reading.step)
        self._is_verdict_due = True
        if not self._may_pause:  # A pruner looks at every step.
            self.await_verdict()
        return True

    def _log(self, series: _Series, reading: Reading) -> None:
        series.n_copies += 1
        self._client.log({series.metric.name: reading.value}, reading.step)
        self._history.note_copy(series.metric.name, reading.value)

    def _catch_up(self, series: _Series) -> None:
        """Send what earlier attempts read but did not send, as when they were being stopped."""
        if series.has_caught_up:
            return
        series.has_caught_up, is_behind = True, False
        logged = {*map(repr, self._old_logged.get(series.metric.name, ()))}
        for reading in self._history.earlier(series.index):
            if len(self._series) == 1 and reading.step not in self._reported:
                self._reported.add(reading.step)
                # A report makes the stored ones of later steps stale, so those are sent again.
                # Values are compared as text, because NaN equals nothing.
                is_behind |= repr(self._old_reports.get(reading.step)) != repr(reading.value)
                if is_behind:
                    self._client.report(reading.value, reading.step)
            elif repr(reading.value) not in logged:
                self._log(series, reading)

    # Once it has ended well

    def results(self) -> list[float]:
        """One for each metric. With none, the script's last report."""
        try:
            if self._series:
                return [self._result(series) for series in self._series]
            if reports := self._from_reports(None):
                return reports[-1:]
            seen = missing_values.describe_output(self.last_output)
            raise MetricNotFound(f"the command reported nothing, and no `metric` is set; {seen}")
        except MetricNotFound:
            offer = next(filter(None, map(self._offer, self._series)), None)
            self._client.connection.tell(MetricMissing(offer=offer))
            raise

    def _result(self, series: _Series) -> float:
        metric, direction = series.metric, self._client.assignment.directions[series.index]
        if series.file:
            return self._from_file(series, series.file)
        self._check_wandb(series, at_end=True)
        if series.wandb.summary is not None:
            return series.wandb.summary
        values = self._from_wandb(series) or self._from_output(series) or self._from_reports(series)
        if not values:
            raise self._not_found(series)
        self._warn_of_late_evaluation(series)
        # Only the end of a running mean sums the training up, whatever `reduce` says.
        is_running_best = metric.reduce == "best" and metric.name.endswith(f".{direction[:3]}")
        if metric.reduce == "last" or (series.wandb.is_aggregate and not is_running_best):
            return float(values[-1])
        if metric.reduce == "mean":
            last = values[-(metric.window or self._n_in_last_tenth(series, len(values))) :]
            return sum(last) / len(last)
        best = min if direction == "minimize" else max
        return float(best(filter(math.isfinite, values), default=values[-1]))

    def _n_in_last_tenth(self, series: _Series, n_values: int) -> int:
        """Of the steps, if they are printed. A good agent has fewer episodes in them."""
        steps = self._history.steps(series.index)
        if not (series.metric.step and len(steps) == n_values):
            return max(n_values // 10, 1)
        return max(sum(step > steps[-1] - (steps[-1] - steps[0]) / 10 for step in steps), 1)

    def _from_file(self, series: _Series, file: MetricFile) -> float:
        if not self._uses_wandb:
            self._check_output(series)
        if file.is_unchanged():
            is_own = file.path.resolve().is_relative_to(self._client.files.resolve())
            if self._has_finished_before(series) and not (is_own and file.existed):
                raise CannotGoOn(_NO_NEW_VALUE)
            if file.existed and not is_own:
                raise MetricNotFound(
                    f"the command did not write the metric file {file.path}, which is left from an"
                    " earlier run"
                )
        return file.read(series.metric.name)

    def _from_wandb(self, series: _Series) -> list[float]:
        name, wandb = series.metric.name, series.wandb
        if wandb.values:
            return self._earlier(series) + wandb.values
        if not wandb.in_other_runs:
            return []
        # What the folds printed is no more the result than what they logged.
        if len(wandb.in_other_runs) > 1 or wandb.first_opening is not None:
            raise MetricNotFound(
                f"the script logged {name} only in other W&B runs than the sweep's own; log the"
                " result in the run that has the sweep's run id"
            )
        self._client.warn(
            f"the script logs `{name}` in a W&B run with an id of its own; that run gives the"
            " result, but is never pruned"
        )
        return next(iter(wandb.in_other_runs.values()))

    def _from_output(self, series: _Series) -> list[float]:
        """The printed values, or else those that the script gave to `trial.log`."""
        self._check_output(series)
        name, history = series.metric.name, self._history
        printed = [] if series.ignores_output else series.printed.values
        if not (printed and series.printed.has_assigned) and self._script_has_logged(series):
            logged = self._client.read("logged")[name][history.n_logged.get(name, 0) :]
            return _without(logged, history.copies.get(name, ()))
        return printed and self._earlier(series) + printed

    def _from_reports(self, series: _Series | None) -> list[float]:
        """The values when this attempt printed and logged none: its reports, or earlier values."""
        old = self._old_reports
        if self._n_newly_logged(_REPORTED) > 0:
            reports, first = self._stored_reports(), min(old, default=0)
            if self._history.has_files and old and repr(reports.get(first)) != repr(old[first]):
                raise CannotGoOn(COUNTS_AGAIN)
            return list(reports.values())
        if not self._has_finished_before(series):
            return []
        if series:
            self._catch_up(series)
        return (self._earlier(series) if series else []) or list(old.values())

    def _has_finished_before(self, series: _Series | None) -> bool:
        """For a command that gave no new value. Raises `CannotGoOn` short of the final step.

        After a start in an empty folder the answer is False, since starting over would not help.
        """
        if not self._history.has_files:
            return False
        steps = [reading.step for reading in self._history.earlier(series.index)] if series else []
        if max(steps or self._old_reports, default=-1) != self._client.assignment.final_step:
            raise CannotGoOn(_NO_NEW_VALUE)
        return True

    def _earlier(self, series: _Series) -> list[float]:
        return [reading.value for reading in self._history.earlier(series.index)]

    def _stored_reports(self) -> dict[int, float]:
        return dict(sorted(self._client.read("reports").items()))

    def _n_newly_logged(self, name: str) -> int:
        return len(self._client.read("logged").get(name, ())) - len(self._old_logged.get(name, ()))

    def _script_has_logged(self, series: _Series) -> bool:
        """Whether the script itself gave the metric to `trial.log` in this attempt."""
        return self._n_newly_logged(series.metric.name) > series.n_copies

    def _warn_of_late_evaluation(self, series: _Series) -> None:
        name, source = series.metric.name, series.wandb if series.wandb.values else series.printed
        if (late := source.late.left_out) and late.value not in source.values:
            how = f"set `wandb.summary[{name!r}]`" if self._uses_wandb else "print it with no epoch"
            self._client.warn(
                f"`{name}` = {late.value:g} is left out: the Trainer gave it after its training,"
                f" perhaps for a test set. To make such a value the result, {how}",
                key=f"late evaluation: {name}",
            )

    def _not_found(self, series: _Series) -> MetricNotFound:
        name = series.metric.name
        if self._uses_wandb:
            return missing_values.never_logged(name, self._wandb_values)
        if advice := series.printed.misreadings.advice(self._setting(series)):
            return MetricNotFound(f"no value of {name} could be read; {advice}")
        return missing_values.never_printed(series.metric, self.last_output)

    def _offer(self, series: _Series) -> str | None:
        """The setting that reads a value which was given under nearly the metric's name."""
        metric, logged = series.metric, self._wandb_values
        if metric.file or metric.pattern or series.printed.values or metric.name in logged:
            return None
        if self._uses_wandb:
            name = next(iter(missing_values.closest_names(metric.name, logged)), None)
        else:
            name = missing_values.misspelt_in(self.last_output, metric.name)
        line = name and self._setting(series)(metric.model_copy(update={"name": name}))
        return line and f"If `{name}` is meant, write\n  {line}"


def _without(logged: Sequence[float], copies: Sequence[float]) -> list[float]:
    """Take each copy out once, in order. They are compared as text, as NaN equals nothing."""
    texts, place = [repr(value) for value in logged], 0
    for copy in copies:
        with contextlib.suppress(ValueError):  # A kill may have come before it was stored.
            place = texts.index(repr(copy), place)
            del texts[place]
    return [float(text) for text in texts]
