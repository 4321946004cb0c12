"""The live display of a running sweep: its progress, the best so far, and a row for each trial.

`DisplayState` follows the events, and `draw` turns it into lines of text.
"""

from __future__ import annotations

import time
from collections import Counter, deque
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from statistics import fmean
from typing import Any

from rich.cells import cell_len
from rich.text import Text

from sweeper.access.snapshot import StudySnapshot, TrialSnapshot
from sweeper.analysis.answer import Answer, basis_of
from sweeper.analysis.finalists import runs_expected, stored_plan
from sweeper.config.readers import show_size
from sweeper.formatting import (
    counted,
    one_line,
    show_duration,
    show_params,
    show_value,
    show_values,
    sparkline,
)
from sweeper.study.metrics import REPORTED, Measurement
from sweeper.study.record import CONFIRMS, Outcome
from sweeper.views import event_lines, events


@dataclass
class RunningTrial:
    """A running trial. Times are seconds since the epoch."""

    trial: TrialSnapshot
    params: Mapping[str, Any]
    began: float
    last_active: float
    step: int | None = None
    metric: str | None = None
    curve: deque[float] = field(default_factory=lambda: deque(maxlen=24))
    host_memory: int | None = None
    gpu_memory: int | None = None

    def measure(self, measurement: Measurement) -> None:
        """Follows what the trial reports or, until it does, the first metric that it logs."""
        metrics = measurement.metrics
        if REPORTED in metrics and self.metric != REPORTED:
            self.metric = REPORTED
            self.curve.clear()
        self.metric = self.metric or next(iter(metrics), None)
        if self.metric is not None and self.metric in metrics:
            self.curve.append(metrics[self.metric])
            self.step = measurement.step
        self.gpu_memory = measurement.gpu_memory or self.gpu_memory

    def notice_output(self) -> None:
        """Counts a write to the trial's log as a sign of life."""
        if self.trial.folder:
            with suppress(OSError):
                self.last_active = max(self.last_active, self.trial.folder.log.stat().st_mtime)


class DisplayState:
    """How a sweep stands, kept up at a fixed cost for each event."""

    def __init__(self, study: StudySnapshot, began: float | None = None) -> None:
        """`began` is the time at which this run of the study began, where that is known."""
        self.study = study
        """The study as it was when the display began."""
        self.n_trials, self.budget, self.spent = study.n_trials, study.budget, study.spent
        self._last_set = study
        """The study as it was when its limits were last set."""
        paused = (trial for trial in study.trials if trial.outcome is Outcome.PAUSED)
        self.paused = {trial.number: trial.frozen_memory for trial in paused}
        """With the memory of those that are frozen."""
        self.began = began
        self.timeout: float | None = study.settings.get("timeout")
        self.answer = Answer(study)
        self.outcomes: Counter[Outcome] = Counter()
        self.rows: dict[int, RunningTrial] = {}
        self.pending: Sequence[str] = ()
        self.longest_curve = 0
        self._durations: deque[float] = deque(maxlen=50)
        self._jobs = 1
        for trial in study.trials:
            if trial.outcome.has_ended:
                self._count(trial)
        self._plan = stored_plan(study) if study.folder.is_confirmation else None
        self._runs: dict[int, TrialSnapshot] = {}
        self._follow_plan(*study.trials)

    @property
    def total(self) -> int | None:
        """`n_trials`, with any trial that runs beyond it, such as one of new `defaults`."""
        return self.n_trials and max(self.n_trials, self.spent + len(self.rows))

    def apply(self, event: events.Event) -> None:
        match event:
            case events.Measured(number, measurement) if row := self.rows.get(number):
                self.measure(row, measurement, time.time())
            case events.ParamsDrawn(number, params) if row := self.rows.get(number):
                row.params = dict(params)
            case events.MemoryUsed(number, size) if row := self.rows.get(number):
                row.host_memory = size
            case events.JobsPending(lines):
                self.pending = lines
            case events.MemoryFrozen(number, size) if number in self.paused:
                self.paused[number] = size
            case events.AttemptBegan(trial, is_thawed=is_thawed):
                self.add_row(trial, time.time())
                self._follow_plan(trial)
                is_new = trial.record.attempts == 1 and not is_thawed
                self.spent -= trial.record.replaces is not None and is_new
            case events.AttemptEnded(trial):
                self.rows.pop(trial.number, None)
                if trial.outcome is Outcome.PAUSED:
                    self.paused[trial.number] = None
            case events.SettingsChanged(study) if not self._plan:
                self._last_set, self.n_trials, self.budget = study, study.n_trials, study.budget
                self.timeout = study.settings.get("timeout")
            case events.BudgetSpent(spent) if not self._plan:
                study = self._last_set.with_spending(spent)
                self.n_trials, self.budget = study.n_trials, study.budget
            case events.TrialEnded(trial):
                self.paused.pop(trial.number, None)
                self.rows.pop(trial.number, None)
                self.spent += trial.outcome.is_counted
                self.answer.add(trial)
                self._follow_plan(trial)
                self._count(trial)

    def add_row(self, trial: TrialSnapshot, began: float) -> RunningTrial:
        row = self.rows[trial.number] = RunningTrial(trial, trial.params, began, last_active=began)
        self.paused.pop(trial.number, None)
        self._jobs = max(self._jobs, len(self.rows))
        return row

    def measure(self, row: RunningTrial, measurement: Measurement, last_active: float) -> None:
        row.measure(measurement)
        row.last_active = last_active
        self.longest_curve = max(self.longest_curve, len(row.curve))

    def time_left(self, now: float) -> float | None:
        """Until the budget or the timeout is spent, if trials go on as the latest ones went."""
        estimates = []
        if self.timeout is not None and self.began is not None:
            estimates.append(self.began + self.timeout - now)
        if (budget := self.budget) and budget.unit == "seconds":
            estimates.append(budget.total - budget.spent)
        elif budget and self.study.budget and self.began is not None:
            if (in_this_run := budget.spent - self.study.budget.spent) > 0.5:
                estimates.append((now - self.began) * (budget.total - budget.spent) / in_this_run)
        elif self.n_trials is not None and self._durations and self.spent < self.n_trials:
            usual, remaining = fmean(self._durations), self.n_trials - self.spent
            done = sum(min(now - row.began, usual) for row in self.rows.values())
            estimates.append((remaining * usual - done) / min(self._jobs, remaining))
        return min(estimates, default=None)

    def _follow_plan(self, *trials: TrialSnapshot) -> None:
        """Runs that a dropped finalist saves may go to further seeds, so they count to the end."""
        if self._plan:
            self._runs.update((trial.number, trial) for trial in trials)
            expected = runs_expected(self._plan, self._runs.values())
            is_over = expected == self.spent
            self.n_trials = expected if is_over else max(expected, self.n_trials or 0)

    def _count(self, trial: TrialSnapshot) -> None:
        self.outcomes[trial.outcome] += 1
        # The dates of a trial with several attempts may span the time between two runs.
        timed = trial.record.attempts == 1 and trial.outcome is not Outcome.SKIPPED
        if timed and (seconds := trial.seconds) is not None:
            self._durations.append(seconds)


_NOTABLE_SILENCE = 10
_LONG_SILENCE = 60
_MOST_PENDING_SHOWN = 4
_STYLES = {"trial": "bold", "trend": "cyan", "silent": "yellow"}
_LEFT_ALIGNED = ("metric", "trend", "gpu", "where")


def draw(state: DisplayState, now: float, width: int, height: int) -> list[Text]:
    frame = [_progress(state, now, width), *_results_so_far(state), *_queue(state.pending)]
    frame += _table(state, now, width, height - len(frame))
    return [event_lines.cropped(line, width) for line in frame[:height]]


def _progress(state: DisplayState, now: float, width: int) -> Text:
    total, left = state.total, state.time_left(now)
    facts = [f"{state.spent}/{total} trials" if total else counted(state.spent, "trial")]
    shares = [state.spent / total] if total else []
    if budget := state.budget:
        facts, shares = [event_lines.budget_spent(budget)], [*shares, budget.spent / budget.total]
    if state.began is not None:
        facts.append(show_duration(now - state.began))
        if state.timeout:
            shares.append((now - state.began) / state.timeout)
    if left is not None and left >= 1:
        facts.append(f"about {show_duration(left)} left")
    name = one_line(state.study.name, max(8, width // 4))
    line = Text.assemble((name, "bold"), "  ")
    # Room for the longest facts is set aside, so that the bar keeps its length as they change.
    length = min(60, width - cell_len(name) - 38 - 2 * len(str(total)) - 6 * bool(budget))
    if shares and length > 4:
        filled = int(length * min(1, max(shares)))
        line.append("━" * filled, "green").append("─" * (length - filled), "dim").append("  ")
    return line.append(", ".join(facts))


def _results_so_far(state: DisplayState) -> Iterator[Text]:
    if state.outcomes or state.paused:
        line = event_lines.tally({**state.outcomes, Outcome.PAUSED: len(state.paused)})
        if held := [size for size in state.paused.values() if size is not None]:
            line.append(f" ({len(held)} frozen, in {show_size(sum(held), 'compact')})", "dim")
        yield line
    if state.study.folder.is_confirmation:
        return  # There, one seed's value decides nothing.
    if best := state.answer.best:
        yield Text.assemble(
            (f"best {show_values([best.value])}", "bold"),
            f" in trial {best.trial.number}  ",
            f"({basis_of(best.to_json())})  " if state.answer.confirmed else "",
            (show_params(best.trial.params), "dim"),
        )
    elif front := state.answer.front:
        points = "  ".join(f"({show_values(trial.values or (), 3)})" for trial in front[-12:])
        yield Text.assemble((f"{len(front)} on the Pareto front  ", "bold"), (points, "dim"))


def _queue(pending: Sequence[str]) -> Iterator[Text]:
    """A line for each job that waits, or for each reason when there are many."""
    if len(pending) > _MOST_PENDING_SHOWN:
        reasons = Counter(line.partition(": ")[2] for line in pending)
        pending = [f"{counted(count, 'job')}: {reason}" for reason, count in reasons.items()]
    return (Text(one_line(line), "dim") for line in pending)


def _table(state: DisplayState, now: float, width: int, height: int) -> list[Text]:
    rows = list(state.rows.values())
    if not rows:
        return []
    room = height - 2
    listed = rows
    if len(rows) > room:
        # A trial that may be stuck is the last to be left out.
        listed = sorted(rows, key=lambda row: now - row.last_active < _LONG_SILENCE)[
            : max(0, room - 1)
        ]
    listed.sort(key=lambda row: row.trial.number)
    trend = min(state.longest_curve, 8 if width < 100 else 24)
    heading, *body = _columns([_cells(row, now, trend) for row in listed])
    params = [show_params({**row.params, **_lowered(row)}) for row in listed]
    too_long = heading.cell_len + max(map(cell_len, params), default=0) > width
    table = [Text(), heading]
    if too_long and 2 * len(listed) <= room:
        for line, text in zip(body, params, strict=True):
            table += [line, Text(f"       {text}", "dim")]
    else:
        heading.append("parameters" if any(params) else "")
        table += [line.append(text, "dim") for line, text in zip(body, params, strict=True)]
    if len(listed) < len(rows):
        table.append(Text(f"  and {len(rows) - len(listed)} more running", "dim"))
    return table


def _lowered(row: RunningTrial) -> dict[str, object]:
    """The fallbacks that the trial has come down to."""
    return {ladder.name: ladder.value for ladder in row.trial.record.rung if ladder.position}


def _cells(row: RunningTrial, now: float, trend: int) -> dict[str, str]:
    record, silence = row.trial.record, now - row.last_active
    finalist = row.trial.user_attrs.get(CONFIRMS)
    gpus = ",".join(one_line(gpu, 8) for gpu in record.gpus)
    # Once any trial has reported, these columns keep their room, so that the table holds still.
    blank = " " * bool(trend)
    return {
        "trial": str(row.trial.number),
        "finalist": "" if finalist is None else str(finalist),
        "seed": "" if finalist is None else str(record.seed),
        "attempt": str(record.attempts) if record.attempts > 1 else "",
        "time": show_duration(now - row.began),
        "step": blank if row.step is None else str(row.step),
        "metric": "" if row.metric in (None, REPORTED) else one_line(str(row.metric), 12),
        "value": show_value(row.curve[-1]).rjust(7) if row.curve else blank * 7,
        "trend": sparkline(list(row.curve)[-trend:]).ljust(trend),
        "memory": show_size(row.host_memory, "compact") if row.host_memory else " ",
        "gpu": f"{gpus} {show_size(row.gpu_memory, 'compact') if row.gpu_memory else ''}".strip(),
        "where": one_line(record.place or "", 28),
        "silent": show_duration(silence) if silence >= _NOTABLE_SILENCE else "",
    }


def _columns(rows: Sequence[dict[str, str]]) -> list[Text]:
    """A heading and the rows, aligned. A column that is empty throughout takes no room."""
    names = [name for name in (rows[0] if rows else ()) if any(row[name] for row in rows)]
    widths = {name: max(len(name), *(cell_len(row[name]) for row in rows)) for name in names}

    def padded(name: str, cell: str) -> str:
        space = " " * (widths[name] - cell_len(cell))
        return f"{cell}{space}  " if name in _LEFT_ALIGNED else f"{space}{cell}  "

    heading = Text("".join(padded(name, name) for name in names), "dim")
    return [heading] + [
        Text.assemble(*((padded(name, row[name]), _STYLES.get(name, "")) for name in names))
        for row in rows
    ]
