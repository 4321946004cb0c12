"""Keeps best.json, trials.csv and the `best` link current, and their twins named `winner`."""

from __future__ import annotations

import csv
import io
import json
import re
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from sweeper.access.snapshot import StudySnapshot, TrialSnapshot
from sweeper.analysis.answer import Answer
from sweeper.analysis.finalists import without_seeds
from sweeper.analysis.results import attributes_of, jsonable, result_json
from sweeper.formatting import printable
from sweeper.study.layout import write_atomically
from sweeper.study.record import CONFIRMS
from sweeper.study.study_dirs import aside
from sweeper.views import events, overview
from sweeper.views.event_lines import rung_of
from sweeper.views.periodic import PeriodicThread

BEST_JSON, BEST_LINK, TRIALS_CSV = "best.json", "best", "trials.csv"
WINNER_JSON, WINNER_LINK = "winner.json", "winner"

_CSV_SHARE = 0.02
"""The share of the time that may go to rewriting trials.csv, however long it grows."""
_DETAILS: dict[str, Callable[[TrialSnapshot], object]] = {
    "reason": lambda trial: trial.record.reason,
    "last_step": lambda trial: trial.last_step,
    "last_report": lambda trial: trial.last_report,
    "attempts": lambda trial: trial.record.attempts,
    "resumed": lambda trial: trial.was_resumed or None,
    "seed": lambda trial: trial.record.seed if trial.record.owner else None,
    "datetime_start": lambda trial: trial.started and trial.started.isoformat(" ", "seconds"),
    "seconds": lambda trial: trial.seconds and round(trial.seconds, 3),
    "peak_host_memory": lambda trial: trial.record.peak_host_memory,
    "peak_gpu_memory": lambda trial: trial.record.peak_gpu_memory,
}
"""The last columns of trials.csv."""
_FORMULA = re.compile(r"\s*[=+\-@]|\t")
_NUMBER = re.compile(r"[+-]?(\d+(\.\d*)?|\.\d+)([eE][+-]?\d+)?")


class ExportsView:
    """Writes best.json and the link as soon as they change, and trials.csv from a thread."""

    _folder: Path
    _answer: Answer

    def __init__(self) -> None:
        self._table: TrialTable | None = None
        self._changed: deque[TrialSnapshot] = deque()
        self._next_csv = 0.0
        self._thread = PeriodicThread(self._tick, 0.5)

    def show(self, event: events.Event) -> None:
        match event:
            case events.SweepBegan(study):
                self._folder = study.folder.path
                self._has_one_objective = len(study.directions) == 1
                overview.forget_listing(study)
                self._table = TrialTable(len(study.directions))
                self._take_all(study)
                self._thread.start()
            case events.AttemptBegan(trial) | events.AttemptEnded(trial):
                self._changed.append(trial)
            case events.TrialEnded(trial):
                self._changed.append(trial)
                if self._answer.add(trial):
                    self._write_answer()
                self._thread.check()
            case events.SweepEnded(study):
                self._take_all(study)
                self.close()
                overview.remember_listing(study)

    def close(self) -> None:
        self._thread.stop()
        self._write_csv()
        self._table = None

    def _take_all(self, study: StudySnapshot) -> None:
        self._changed.extend(study.trials)
        self._answer = Answer(study)
        self._write_answer()

    def _write_answer(self) -> None:
        if self._has_one_objective:
            export_answer(self._folder, self._answer)
        else:
            content = ",\n ".join(json.dumps(result_json(trial)) for trial in self._answer.front)
            write_atomically(self._folder / BEST_JSON, f"[{content}]\n".encode())

    def _tick(self) -> None:
        began = time.monotonic()
        if self._changed and began >= self._next_csv:
            work = time.thread_time()
            self._write_csv()
            self._next_csv = began + (time.thread_time() - work) / _CSV_SHARE

    def _write_csv(self) -> None:
        if self._table:
            for _ in range(len(self._changed)):
                self._table.put(self._changed.popleft())
            write_atomically(self._folder / TRIALS_CSV, self._table.to_csv())


def export_answer(folder: Path, answer: Answer) -> None:
    """Writes best.json and the `best` link, and after a confirmation the same as `winner`."""
    best, run = answer.best, answer.model_run
    write_atomically(folder / BEST_JSON, f"{json.dumps(best and best.to_json())}\n".encode())
    _link(folder / BEST_LINK, run)
    _link(folder / WINNER_LINK, run if answer.confirmed else None)
    if not (answer.confirmed and best and run):
        (folder / WINNER_JSON).unlink(missing_ok=True)
        return
    verdict = answer.verdict
    content = {
        "number": best.trial.number,
        "params": jsonable(without_seeds(best.trial, answer.confirmed.study)),
        "values": best.candidate.values if best.candidate else [best.value],
        "mean": best.value if best.seeds else None,
        "interval": jsonable(best.interval),
        "rung": jsonable(rung_of(best.trial)),
        "verdict": verdict and verdict.result.comparison.verdict,
        "seed": run.record.seed,
    }
    write_atomically(folder / WINNER_JSON, f"{json.dumps(content)}\n".encode())


def _link(link: Path, trial: TrialSnapshot | None) -> None:
    """Points the link at the trial's files."""
    # Some file systems have no links, which is no reason to go without the other files.
    with suppress(OSError):
        if link.is_dir() and not link.is_symlink():  # A copy that followed the link made this.
            link.rename(aside(link, "old"))
        if trial and trial.folder:
            partial = link.with_name(f".{link.name}.partial")
            partial.unlink(missing_ok=True)
            partial.symlink_to(trial.folder.files.relative_to(link.parent))
            partial.replace(link)
        elif link.is_symlink():
            link.unlink()


class TrialTable:
    """The content of trials.csv. Columns are named as in Optuna's `trials_dataframe`."""

    def __init__(self, objectives: int) -> None:
        self._values = ["value"] if objectives == 1 else [f"values_{n}" for n in range(objectives)]
        self._named: set[str] = set()
        self._rows: dict[int, dict[str, Any]] = {}

    def put(self, trial: TrialSnapshot) -> None:
        groups = {
            "derived": trial.record.derived_values,
            "metrics": trial.logged,
            "params": trial.params,
            "rung": rung_of(trial),
            "user_attrs": attributes_of(trial),
        }
        named = {
            f"{group}_{name}": value
            for group, members in groups.items()
            for name, value in members.items()
        }
        if CONFIRMS in trial.user_attrs:
            named["finalist"] = trial.user_attrs[CONFIRMS]
        self._named.update(named)
        row = {
            "number": trial.number,
            "outcome": trial.outcome.value,
            **dict(zip(self._values, trial.values or (), strict=False)),
            **named,
            **{name: read(trial) for name, read in _DETAILS.items()},
        }
        self._rows[trial.number] = {name: _cell(value) for name, value in row.items()}

    def to_csv(self) -> bytes:
        columns = ["number", "outcome", *self._values, *sorted(self._named), *_DETAILS]
        writer = csv.writer(text := io.StringIO(), lineterminator="\n")
        writer.writerow(map(_cell, columns))
        writer.writerows(map(self._rows[number].get, columns) for number in sorted(self._rows))
        return text.getvalue().encode()


def _cell(value: Any) -> Any:
    if value is None or isinstance(value, int | float):
        return value
    if isinstance(value, list | tuple | dict):
        value = json.dumps(jsonable(value), ensure_ascii=False)
    text = printable(str(value))
    # The apostrophe makes a spreadsheet take it for text.
    return f"'{text}" if _FORMULA.match(text) and not _NUMBER.fullmatch(text) else text
