"""Keeps what was read from a command across its attempts, and finds where a new one goes on.

A script resumes from its own files, which Sweeper cannot read. Only the counters that it prints
say whether the new attempt carries the same training on. If they do not, the trial starts over.
"""

from __future__ import annotations

import contextlib
import json
import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import pairwise
from pathlib import Path
from typing import Any

from sweeper_workers.command.reading.printed import Reading
from sweeper_workers.protocol.job import Metric
from sweeper_workers.protocol.messages import Assignment

COUNTS_AGAIN = "the command began its count again, with earlier files in its folder"

_Count = tuple[float, ...]
"""The values of a reading's counters, the step or the epoch first."""


class CannotGoOn(Exception):
    """The attempt would not give the result of an uninterrupted run. The text says why."""


class History:
    """Each metric's readings since the trial last started over.

    A line of the file puts one reading at an index of its metric's list, and drops what follows.
    The file is appended to, so that a kill can spoil no more than its last line.
    """

    def __init__(self, assignment: Assignment, metrics: Sequence[Metric]) -> None:
        self.has_files = assignment.attempt > 1 and _holds_files(assignment.files)
        """Whether the trial's folder holds anything to resume from."""
        self.n_logged: dict[str, int] = {}
        """How many values of each name had been logged before the last start in an empty folder."""
        self.copies: dict[str, list[float]] = {}
        """The readings that Sweeper has logged since then, among the script's own values."""
        file = Path(assignment.checkpoints, "readings.jsonl")
        self._file: Path | None = file
        self._assignment, self._metrics = assignment, metrics
        self._readings: list[list[Reading]] = [[] for _ in metrics]
        self._n_earlier: dict[int, int] = {}
        self._offsets: dict[int, int] = {}
        self._heading = json.dumps([[each.name, each.pattern, each.step] for each in metrics])
        lines = file.read_text(errors="replace").splitlines() if file.exists() else []
        self._was_kept = lines[:1] == [self._heading]
        """Whether earlier attempts left a history, and read the metrics as this one does."""
        for line in lines[1:] if self._was_kept else ():
            with contextlib.suppress(ValueError):
                self._apply(json.loads(line))

    def begin(self, logged: Mapping[str, Sequence[float]], *, has_reports: bool) -> None:
        """Call this before the command starts, with what is stored so far. Raises `CannotGoOn`."""
        if self.has_files and not self._was_kept and (has_reports or logged):
            raise CannotGoOn("it is not known where its earlier attempts stopped")
        if self._file and not self._was_kept:
            with contextlib.suppress(OSError):
                self._file.parent.mkdir(exist_ok=True)
                self._file.write_text(self._heading)
        if not self.has_files:
            self._append({"logged": {name: len(values) for name, values in logged.items()}})

    def discard(self) -> None:
        """The next attempt then starts over, even if this one cannot ask for that any more."""
        file, self._file = self._file, None
        if file:
            with contextlib.suppress(OSError):
                file.unlink()

    def earlier(self, metric: int) -> list[Reading]:
        """The readings of earlier attempts that this attempt has not replaced."""
        return self._readings[metric][: self._n_earlier.get(metric)]

    def steps(self, metric: int) -> list[int]:
        return [reading.step for reading in self._readings[metric]]

    def doubt_start(self, reading: Reading) -> str | None:
        """Whether an attempt in an empty folder has resumed, if this is its first reading.

        The scheduler sees that from steps that are printed, but not from those that are counted.
        """
        if self._n_earlier or self.has_files or not (reading.is_counted and reading.position):
            return None
        # Unlike the history, a file beside the log is not set aside when the trial starts over.
        file = Path(self._assignment.log).with_name("first-count.json")
        with contextlib.suppress(OSError, ValueError):
            if self._assignment.attempt == 1 or not file.exists():
                file.write_text(json.dumps(reading.position))
            first, now = json.loads(file.read_text()), reading.position
            names = first.keys() & now.keys()
            if names and all(first[n] < now[n] >= 2 * first[n] for n in names):
                return (
                    "it was to start over, but went on from files outside its folder, at"
                    f" `{reading.line}`\nThey may lack a part of its state, such as its best value."
                    " To mend that, pass the script's flag for that folder in `command`:\n"
                    "  --output-dir {trial_dir}"
                )
        return None

    def add(self, metric: int, reading: Reading) -> Reading:
        """Keep the reading, and return it with its step in the whole trial. Raises `CannotGoOn`."""
        index = len(self._readings[metric])
        if metric not in self._n_earlier:
            try:
                index, step = self._place(metric, reading)
            except CannotGoOn:
                if self.has_files:
                    raise
                index, step = 0, reading.step
            self._n_earlier[metric], self._offsets[metric] = index, step - reading.step
        if reading.is_counted:
            reading = replace(reading, step=reading.step + self._offsets[metric])
        self._put(metric, index, reading)
        return reading

    def note_copy(self, name: str, value: float) -> None:
        self._append({"name": name, "copy": value})

    def revise(self, metric: int, values: Sequence[float]) -> None:
        """Follow the reader, which may drop its first values or give the last one more digits."""
        readings = self._readings[metric]
        start = self._n_earlier.get(metric, len(readings))
        if values and len(readings) - start > len(values):
            for index, reading in enumerate(readings[-len(values) :], start):
                self._put(metric, index, reading)
        if values and len(readings) > start and repr(readings[-1].value) != repr(values[-1]):
            self._put(metric, len(readings) - 1, replace(readings[-1], value=values[-1]))

    def _place(self, metric: int, reading: Reading) -> tuple[int, int]:
        """The index and the step of an attempt's first reading."""
        readings, setting = self._readings[metric], self._metrics[metric]
        needs_all = setting.reduce != "last" and not setting.file and self.has_files
        if not readings:
            return 0, reading.step
        is_shown_by_another = any(each and each[-1].position for each in self._readings)
        if is_shown_by_another and not readings[-1].position and not needs_all:
            return 0, reading.step  # Such a metric is printed once, as a model's size is.
        if not (names := sorted(reading.position.keys() & readings[-1].position.keys())):
            raise CannotGoOn(
                f"the command gave {setting.name} with no epoch or step, so it is not known where"
                " it went on; print the epoch with each value"
            )
        count = tuple(reading.position[name] for name in names)
        counts = {
            index: tuple(each.position[name] for name in names)
            for index, each in enumerate(readings)
            if each.position.keys() >= {*names}
        }
        known = list(counts.values())
        if count <= known[0] or known != sorted(known):
            raise CannotGoOn(COUNTS_AGAIN)
        values = {(each, repr(readings[index].value)) for index, each in counts.items()}
        if needs_all and len(values) > len({*known}):
            raise CannotGoOn(
                f"the command gave several values of {setting.name} for one epoch or step, so it is"
                " not known which it repeats; print a counter that changes with each value"
            )
        index = next((index for index, each in counts.items() if each >= count), len(readings))
        if index < len(readings):
            return index, readings[index].step if reading.is_counted else reading.step
        gap = _between(known[-1], count)
        strides = [
            _between(counts[one], counts[other], readings[other].step - readings[one].step)
            if reading.is_counted
            else _between(counts[one], counts[other])
            for one, other in pairwise(counts)
            if counts[one] != counts[other]
        ]
        # A single count is one stride from 0, or else is the first of a count by ones.
        if _is_one_stride(gap, strides or [tuple(n or 1 for n in known[0])]):
            n_strides = 1
        elif needs_all or (reading.is_counted and not strides and self.has_files):
            raise CannotGoOn(f"the command was stopped before it printed a value of {setting.name}")
        else:
            n_strides = _strides_in(gap, strides)
        return index, readings[-1].step + n_strides if reading.is_counted else reading.step

    def _put(self, metric: int, index: int, reading: Reading) -> None:
        place = {"metric": metric, "index": index, "step": reading.step}
        self._append(place | {"position": reading.position, "value": reading.value})

    def _append(self, line: dict[str, Any]) -> None:
        self._apply(line)
        if self._file:
            with contextlib.suppress(OSError), self._file.open("a") as file:
                file.write(f"\n{json.dumps(line)}")

    def _apply(self, line: dict[str, Any]) -> None:
        if "logged" in line:
            self.n_logged, self.copies = line["logged"], {}
        elif "copy" in line:
            self.copies.setdefault(line["name"], []).append(line["copy"])
        else:
            reading = Reading(line["value"], line["step"], position=line["position"])
            self._readings[line["metric"]][line["index"] :] = [reading]


def _between(one: _Count, other: _Count, n_steps: int = 1) -> _Count:
    """How far each counter moves in a step."""
    return tuple((new - old) / max(1, n_steps) for old, new in zip(one, other, strict=True))


def _is_one_stride(gap: _Count, strides: Sequence[_Count]) -> bool:
    # Fractional epochs are rounded when they are printed, so their strides differ a little.
    return any(
        all(far <= usual or far < 1.5 * usual for far, usual in zip(gap, stride, strict=True))
        for stride in strides
    )


def _strides_in(gap: _Count, strides: Sequence[_Count]) -> int:
    """How many strides make the gap, going by a counter that rises with every value."""
    for far, *usual in zip(gap, *strides, strict=True):
        if usual and min(usual) > 0:
            return max(1, round(far / usual[-1]))
    return 1


def _holds_files(folder: str) -> bool:
    """Whether a script could resume from the folder. The files in `wandb` are not its own."""
    for _, folders, names in os.walk(folder):
        if names:
            return True
        folders[:] = [name for name in folders if name != "wandb"]
    return False
