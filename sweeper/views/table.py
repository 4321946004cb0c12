"""The content of trials.csv. Columns are named as in Optuna's `trials_dataframe`."""

from __future__ import annotations

import csv
import io
import json
import re
from collections.abc import Iterable
from typing import Any

from sweeper.study.snapshot import TrialSnapshot
from sweeper.views.lines import rung_of
from sweeper.views.results import attributes_of, jsonable
from sweeper.views.text import printable

_FORMULA = re.compile(r"\s*[=+\-@]|\t")
_NUMBER = re.compile(r"[+-]?(\d+(\.\d*)?|\.\d+)([eE][+-]?\d+)?")
_DETAILS = (
    "reason",
    "last_step",
    "last_report",
    "attempts",
    "seed",
    "datetime_start",
    "seconds",
    "peak_host_memory",
    "peak_gpu_memory",
)


class TrialTable:
    """A row is encoded once, and again only when a new column appears."""

    def __init__(self, objectives: int) -> None:
        self._values = ["value"] if objectives == 1 else [f"values_{n}" for n in range(objectives)]
        self._named: set[str] = set()
        self._rows: dict[int, dict[str, Any]] = {}
        self._encoded: dict[int, bytes] = {}

    def put(self, trial: TrialSnapshot) -> None:
        groups = {
            "params": trial.params,
            "rung": rung_of(trial),
            "user_attrs": attributes_of(trial),
        }
        named = {
            f"{group}_{name}": value
            for group, members in groups.items()
            for name, value in members.items()
        }
        if not self._named.issuperset(named):
            self._named.update(named)
            self._encoded.clear()
        self._encoded.pop(trial.number, None)
        self._rows[trial.number] = {
            "number": trial.number,
            "outcome": trial.outcome.value,
            **dict(zip(self._values, trial.values or (), strict=False)),
            **named,
            **dict(zip(_DETAILS, _details(trial), strict=True)),
        }

    def to_csv(self) -> bytes:
        columns = ["number", "outcome", *self._values, *sorted(self._named), *_DETAILS]
        for number in self._rows.keys() - self._encoded.keys():
            self._encoded[number] = _line(map(self._rows[number].get, columns))
        return _line(columns) + b"".join(map(self._encoded.__getitem__, sorted(self._rows)))


def _details(trial: TrialSnapshot) -> tuple[Any, ...]:
    record, started, ended = trial.record, trial.started, trial.ended
    return (
        record.reason,
        trial.last_step,
        trial.last_report,
        record.attempts,
        record.seed if record.owner else None,
        started and started.isoformat(sep=" ", timespec="seconds"),
        round((ended - started).total_seconds(), 3) if started and ended else None,
        record.peak_host_memory,
        record.peak_gpu_memory,
    )


def _line(values: Iterable[Any]) -> bytes:
    line = io.StringIO()
    csv.writer(line, lineterminator="\n").writerow(map(_cell, values))
    return line.getvalue().encode()


def _cell(value: Any) -> Any:
    if value is None or isinstance(value, int | float):
        return value
    if isinstance(value, list | tuple | dict):
        value = json.dumps(jsonable(value), ensure_ascii=False)
    text = printable(str(value))
    # The apostrophe makes a spreadsheet take it for text.
    return f"'{text}" if _FORMULA.match(text) and not _NUMBER.fullmatch(text) else text
