"""Gathers a command's metrics from its output and its `wandb.log`, reports them, and sums up."""

from __future__ import annotations

import contextlib
import json
import math
from collections import Counter, deque
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from sweeper_workers.command.misreadings import Setting, config_line
from sweeper_workers.command.placeholders import fill
from sweeper_workers.command.printed_metrics import Lines, MetricReader, Reading, names_with_numbers
from sweeper_workers.command.resuming import COUNTS_AGAIN, CannotGoOn, History, holds_files
from sweeper_workers.command.similar_names import closest_names, misspelt_in
from sweeper_workers.command.wandb_agent import Entry
from sweeper_workers.protocol.job import Metric
from sweeper_workers.protocol.messages import MetricMissing, PrintedBeside
from sweeper_workers.trial import plain
from sweeper_workers.trial.client import Client

_REMEMBERED_OUTPUT = 2**16
_MAX_NAMES = 12
_NO_NEW_VALUE = "the command ended with no new value, and may not have finished"
_REPORTED = "value"
"""The name under which reports appear among the logged values."""
_SHOWN_READINGS = 15
"""`sweep try` shows this many of the first readings, and as many of the last."""


class Pruned(Exception):
    """Ends a command's trial as `optuna.TrialPruned` would, without importing Optuna."""


class MetricNotFound(Exception):
    """The command ended well, but gave no value for the metric."""


@dataclass
class _Series:
    """This attempt's values of one metric."""

    index: int
    metric: Metric
    reader: MetricReader
    logged: dict[str, list[float]] = field(default_factory=dict)
    """By each opening of the sweep's W&B run. The last to log the metric comes last."""
    in_other_runs: dict[str, list[float]] = field(default_factory=dict)
    is_aggregate: bool = False
    """Whether the values are W&B's running summary of another metric, such as `loss.min`."""
    stored: list[float] = field(default_factory=list)
    """The printed values that were passed on with `trial.log`."""
    summary: float | None = None
    """What the script wrote to `wandb.summary` after it last logged the metric."""
    ignores_output: bool = False
    """Set when what is printed is in doubt, but the result comes from elsewhere."""
    file: Path | None = None
    old_file: tuple[int, ...] | None = None
    """The state of `file` before the command started."""
    has_caught_up: bool = False
    """Whether the coordinator has been given all that earlier attempts read."""


class Scores:
    """Turns what a command prints and logs into reports, and at its end into the result."""

    def __init__(self, metrics: Sequence[Metric], client: Client) -> None:
        self.is_stopping = False
        """Once this is set, readings are only kept for the next attempt, which reports them."""
        self._client = client
        self._lines = Lines()
        self._waiting: deque[str] = deque()
        self._tail = b""
        self._reported: set[int] = set()
        is_rerun = client.assignment.attempt > 1
        tuned = [metric.name for metric in metrics]
        self._series = [
            _Series(index, metric, MetricReader(metric, is_resumed=is_rerun, tuned=tuned))
            for index, metric in enumerate(metrics)
        ]
        file = Path(client.assignment.checkpoints, "readings.jsonl")
        self._history = History(file, metrics, has_files=is_rerun and holds_files(client.files))
        self._old_reports: dict[int, float] = {}
        self._old_logged: dict[str, list[float]] = {}
        self._is_wandb_file = self._uses_wandb = self._has_read = False
        self._first_opening: str | None = None
        self._summary: dict[str, float] = {}
        self._first_read: list[tuple[str, Reading]] = []
        self._last_read: deque[tuple[str, Reading]] = deque(maxlen=_SHOWN_READINGS)
        self._n_read = 0

    def prepare(self, placeholders: Mapping[str, Any], *, is_wandb_file: bool) -> None:
        """Call this before the command starts, so that what it did not write is known.

        Like the methods that take its output and give its results, this raises `CannotGoOn`.
        """
        self._is_wandb_file = is_wandb_file
        for series in self._series:
            if series.metric.file:
                series.file = Path(fill(series.metric.file, placeholders))
                series.old_file = _state_of(series.file)
        if self._client.assignment.attempt > 1:
            self._old_logged = self._client.read("logged")
            self._old_reports = self._current_reports(self._old_logged)
        history = self._history
        if history.has_files and not history.was_kept and (self._old_reports or self._old_logged):
            raise CannotGoOn("it is not known where its earlier attempts stopped")
        history.begin({name: len(values) for name, values in self._old_logged.items()})

    def take_output(self, data: bytes) -> None:
        """Empty data is the end of the output of a command that ended well. Raises `Pruned`."""
        self._tail = (self._tail + data)[-_REMEMBERED_OUTPUT:]
        self._waiting += self._lines.feed(data) if self._series else ()
        self.take_waiting_lines()
        if not data:
            self._take_printed([series.reader.finish() for series in self._series])

    def take_waiting_lines(self) -> None:
        """Lines are left waiting when the attempt is stopped during a report."""
        while self._waiting:
            piece = self._waiting.popleft()
            self._take_printed([series.reader.read(piece) for series in self._series])

    def take_entry(self, entry: Entry) -> None:
        """Take one of the script's calls to W&B. Raises `Pruned` if the trial is to stop."""
        self._uses_wandb = True
        if not entry.is_own:
            for series in self._series:
                if (value := entry.values.get(series.metric.name)) is not None:
                    series.in_other_runs.setdefault(entry.run, []).append(value)
            return
        if self._first_opening is None:
            self._first_opening = entry.opening
        self._summary |= entry.values
        kept = []
        for series in self._series:
            name = series.metric.name
            if entry.kind != "log":
                series.summary = entry.values.get(name, series.summary)
            elif (value := entry.values.get(name, entry.aggregates.get(name))) is not None:
                series.is_aggregate, series.summary = name not in entry.values, None
                count = sum(map(len, series.logged.values()))
                series.logged[entry.opening] = series.logged.pop(entry.opening, [])
                series.logged[entry.opening].append(value)
                reading = Reading(value, count, "wandb.log", position=entry.position)
                kept.append((series, self._keep(series, [reading])))
        if self.is_stopping:
            return
        if entry.values:
            self._client.log(entry.values, entry.step if entry.kind == "log" else None)
        for series, (reading,) in kept:
            self._report(series, reading)

    def explain(self) -> str:
        """Which lines were read as which values."""
        rows = [
            f"  {name} = {reading.value:.10g} at step {reading.step}, from: {reading.line}\n"
            for name, reading in (*self._first_read, *self._last_read)
        ]
        if skipped := self._n_read - len(rows):
            rows.insert(_SHOWN_READINGS, f"  ... and {skipped:,} more ...\n")
        return "".join(["\nSweeper read:\n", *rows]) if rows else ""

    def results(self) -> list[float]:
        """One for each metric. With none, the script's last report."""
        try:
            if not self._series:
                return [self._reports(None)[-1]]
            pairs = zip(self._series, self._client.assignment.directions, strict=True)
            return [self._result(series, direction) for series, direction in pairs]
        except MetricNotFound:
            offer = next(filter(None, map(self._offer, self._series)), None)
            self._client.connection.tell(MetricMissing(offer=offer))
            raise

    def _offer(self, series: _Series) -> str | None:
        """The setting that reads a value which was given under nearly the metric's name."""
        metric, output = series.metric, self._tail.decode(errors="replace")
        if metric.file or metric.pattern or series.reader.values or metric.name in self._summary:
            return None
        if self._uses_wandb:
            name = next(iter(closest_names(metric.name, self._summary)), None)
        else:
            name = misspelt_in(output, metric.name, names_with_numbers(output))
        line = name and self._setting(series)(metric.model_copy(update={"name": name}))
        return line and f"If `{name}` is meant, write\n  {line}"

    def _take_printed(self, found: Sequence[Sequence[Reading]]) -> None:
        """Take each metric's readings. All are kept first, as a stop may cut the sending short."""
        if self._uses_wandb:  # Many scripts print what they log, which must not count twice.
            return
        kept = []
        for series, readings in zip(self._series, found, strict=True):
            if not series.ignores_output:
                kept.append((series, self._keep(series, readings)))
                self._history.revise(series.index, series.reader.values)
        for series, readings in () if self.is_stopping else kept:
            if readings:
                self._check_output(series)
            for reading in () if series.ignores_output else readings:
                if not self._report(series, reading):
                    self._log(series, reading)

    def _check_first_count(self, reading: Reading) -> None:
        """Counted steps do not show the scheduler that a trial in an empty folder has resumed."""
        self._has_read, file = True, Path(self._client.assignment.log).with_name("first-count.json")
        if self._history.has_files or not (reading.is_counted and reading.position):
            return
        with contextlib.suppress(OSError, ValueError):
            if self._client.assignment.attempt == 1 or not file.exists():
                file.write_text(json.dumps(reading.position))
            first, now = json.loads(file.read_text()), reading.position
            names = first.keys() & now.keys()
            if names and all(first[n] < now[n] >= 2 * first[n] for n in names):
                self._client.doubt(
                    "it was to start over, but went on from files outside its folder, at"
                    f" `{reading.line}`\nThey may lack a part of its state, such as its best value."
                    " To mend that, pass the script's flag for that folder in `command`:\n"
                    "  --output-dir {trial_dir}"
                )

    def _keep(self, series: _Series, readings: Sequence[Reading]) -> list[Reading]:
        if readings and not (self._has_read or self.is_stopping):
            self._check_first_count(readings[0])
        try:
            return [self._history.add(series.index, reading) for reading in readings]
        except CannotGoOn:
            self._history.discard()
            if self.is_stopping:
                return []
            raise

    def _log(self, series: _Series, reading: Reading) -> None:
        series.stored.append(reading.value)
        self._client.log({series.metric.name: reading.value}, reading.step)

    def _check_output(self, series: _Series) -> None:
        """Stop the sweep if the result would come from printed values that are in doubt."""
        if not (doubt := series.reader.doubt(self._setting(series))):
            return
        if not series.file and not self._given_to_log(series):
            self._client.doubt(doubt)
        series.ignores_output = True
        text = f"{doubt}\n  The result is not read from these lines, and they no longer prune."
        self._client.warn(text, key=f"ignored output: {series.metric.name}")

    def _setting(self, series: _Series) -> Setting:
        goal = self._client.assignment.directions[0] if self._is_wandb_file else None
        return lambda metric: config_line(
            [metric if each is series else each.metric for each in self._series], goal
        )

    def _report(self, series: _Series, reading: Reading) -> bool:
        """Report the value, and ask the pruner. Returns whether that could be done.

        A step takes one report, and a trial with several objectives takes none.
        """
        self._catch_up(series)
        self._n_read += 1
        is_early = self._n_read <= _SHOWN_READINGS
        (self._first_read if is_early else self._last_read).append((series.metric.name, reading))
        if reading.beside:
            self._client.connection.tell(PrintedBeside(numbers=reading.beside))
        if len(self._series) > 1 or reading.step in self._reported:
            return False
        self._reported.add(reading.step)
        self._client.report(reading.value, reading.step)
        if self._client.should_prune(alone=True):
            raise Pruned
        return True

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
                is_behind |= repr(self._old_reports.get(reading.step)) != repr(reading.value)
                if is_behind:
                    self._client.report(reading.value, reading.step)
            elif repr(reading.value) not in logged:
                self._log(series, reading)

    def _current_reports(self, logged: Mapping[str, list[float]]) -> dict[int, float]:
        """The stored reports, less those of a replaced attempt that got further than the latest."""
        reports = dict(sorted(self._client.read("reports").items()))
        if self._client.assignment.attempt > 1 and (values := logged.get(_REPORTED)):
            # Values are compared as text, because NaN equals nothing.
            steps = [step for step, value in reports.items() if repr(value) == repr(values[-1])]
            return {
                step: value for step, value in reports.items() if not steps or step <= steps[-1]
            }
        return reports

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

    def _from_file(self, series: _Series, file: Path) -> float:
        if not (self._uses_wandb or series.ignores_output):
            self._check_output(series)
        if series.old_file == _state_of(file):
            is_own = file.resolve().is_relative_to(self._client.files.resolve())
            if self._has_finished_before(series) and not (is_own and series.old_file):
                raise CannotGoOn(_NO_NEW_VALUE)
            if series.old_file and not is_own:
                raise MetricNotFound(
                    f"the command did not write the metric file {file}, which is left from an"
                    " earlier run"
                )
        return _read_file(file, series.metric.name)

    def _result(self, series: _Series, direction: str) -> float:
        metric = series.metric
        if series.file:
            return self._from_file(series, series.file)
        if series.summary is not None:
            return series.summary
        values = self._from_wandb(series) or self._from_output(series) or self._reports(series)
        # Only the end of a running mean sums the training up, whatever `reduce` says.
        is_running_best = metric.reduce == "best" and metric.name.endswith(f".{direction[:3]}")
        if metric.reduce == "last" or (series.is_aggregate and not is_running_best):
            return float(values[-1])
        if metric.reduce == "mean":
            last = values[-(metric.window or max(len(values) // 10, 1)) :]
            return sum(last) / len(last)
        best = min if direction == "minimize" else max
        return float(best(filter(math.isfinite, values), default=values[-1]))

    def _from_wandb(self, series: _Series) -> list[float]:
        name = series.metric.name
        # A script that goes back to its first run, after those of the folds, logs the result there.
        if len(series.logged) > 1 and list(series.logged)[-1] != self._first_opening:
            ends = ", ".join(f"{values[-1]:g}" for values in series.logged.values())
            self._client.doubt(
                f"the script logs `{name}` in {len(series.logged)} W&B runs that all have the"
                f" sweep's id:\n  they end with {ends}\n"
                "  Have the script give the result, such as their mean, after its last `wandb.log`:"
                f"\n    wandb.summary[{name!r}] = result"
            )
        if series.logged:
            return self._earlier(series) + list(series.logged.values())[-1]
        if len(series.in_other_runs) == 1 and self._first_opening is None:
            self._client.warn(
                f"the script logs `{name}` in a W&B run with an id of its own; that run gives the"
                " result, but is never pruned"
            )
            return next(iter(series.in_other_runs.values()))
        return []

    def _earlier(self, series: _Series) -> list[float]:
        return [reading.value for reading in self._history.earlier(series.index)]

    def _from_output(self, series: _Series) -> list[float]:
        """The printed values, or else those that the script gave to `trial.log`."""
        if series.in_other_runs:
            return []  # What the folds printed is no more the result than what they logged.
        if not series.ignores_output:
            self._check_output(series)
        printed = [] if series.ignores_output else series.reader.values
        if not (printed and series.reader.has_assigned) and (logged := self._given_to_log(series)):
            return self._given_to_log_earlier(series) + logged
        return printed and self._earlier(series) + printed

    def _given_to_log(self, series: _Series) -> list[float]:
        """The values that the script itself gave to `trial.log` in this attempt."""
        name = series.metric.name
        logged: list[float] = self._client.read("logged").get(name, [])
        return _without(logged[len(self._old_logged.get(name, ())) :], series.stored)

    def _given_to_log_earlier(self, series: _Series) -> list[float]:
        name = series.metric.name
        logged = self._old_logged.get(name, [])[self._history.n_logged.get(name, 0) :]
        return _without(logged, self._earlier(series))

    def _reports(self, series: _Series | None) -> list[float]:
        """The values when this attempt printed and logged none: its reports, or earlier values."""
        if series and series.in_other_runs:
            raise MetricNotFound(
                f"the script logged {series.metric.name} only in other W&B runs than the sweep's"
                " own; log the result in the run that has the sweep's run id"
            )
        logged, old = self._client.read("logged"), self._old_reports
        if logged.get(_REPORTED, [])[len(self._old_logged.get(_REPORTED, ())) :]:
            reports, first = self._current_reports(logged), min(old, default=0)
            if self._history.has_files and old and repr(reports.get(first)) != repr(old[first]):
                raise CannotGoOn(COUNTS_AGAIN)
            if reports:
                return list(reports.values())
        elif self._has_finished_before(series):
            if series:
                self._catch_up(series)
            return (self._earlier(series) if series else []) or list(old.values())
        if series is None:
            problem = "the command reported nothing, and no `metric` is set"
        elif self._uses_wandb:
            problem = f"the script never logged {series.metric.name} with wandb.log"
            for logged in self._summary:
                if logged.split() == series.metric.name.split():
                    raise MetricNotFound(f"{problem}; it logged {logged!r}, with a stray space")
        else:
            name = series.metric.name
            sought = series.metric.pattern or f"{name}=NUMBER or {name}: NUMBER"
            if advice := series.reader.misreadings.advice(self._setting(series)):
                raise MetricNotFound(f"no value of {name} could be read; {advice}")
            problem = f"the command never printed {sought}"
        raise MetricNotFound(f"{problem}; {self._seen()}")

    def _seen(self) -> str:
        if self._uses_wandb:
            return f"it logged {', '.join(list(self._summary)[:_MAX_NAMES]) or 'no numbers'}"
        output = self._tail.decode(errors="replace").strip()
        if names := names_with_numbers(output):
            return f"it printed values for {', '.join(names[-_MAX_NAMES:])}"
        if output:
            return f"its last line was {output.splitlines()[-1][:100]!r}"
        return "it printed nothing"


def _without(values: Sequence[float], others: Sequence[float]) -> list[float]:
    left = Counter(map(repr, values)) - Counter(map(repr, others))
    return [value for value in values if repr(value) in left]


def _state_of(path: Path) -> tuple[int, ...] | None:
    """What changes when a file is written, even with the same content."""
    with contextlib.suppress(OSError):
        status = path.stat()
        return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns
    return None


def _read_file(path: Path, name: str) -> float:
    try:
        content = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise MetricNotFound(f"cannot read {name} from the metric file {path}: {error}") from None
    value = content
    for key in [name] if isinstance(content, dict) and name in content else name.split("."):
        if isinstance(value, dict):
            if key not in value:
                names = ", ".join(list(value)[:_MAX_NAMES]) or "nothing"
                raise MetricNotFound(f"the metric file {path} has no {name}; it has {names}")
            value = value[key]
    return plain.number(value, f"{name} in {path}")
