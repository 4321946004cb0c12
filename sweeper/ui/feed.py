"""What the live page is told of a study: at first everything, and then only what has changed."""

from __future__ import annotations

import itertools
import secrets
import shlex
import threading
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import replace
from datetime import datetime
from pathlib import Path
from typing import Any

from sweeper.access.reading import StudyReader, is_running
from sweeper.access.snapshot import StudySnapshot, TrialSnapshot
from sweeper.config.readers import Invalid, show_size
from sweeper.config.space_readers import read_dimension
from sweeper.coordinator.control import outlook
from sweeper.errors import ConfigError
from sweeper.formatting import printable
from sweeper.study.layout import StudyFolder, file_size, shown
from sweeper.study.locks import suspension_of
from sweeper.study.manifest import Manifest, read_manifest
from sweeper.study.metrics import read_measurements
from sweeper.study.record import Outcome
from sweeper.study.steering import waiting_trials
from sweeper.study.wording import as_typed, choices_of, form_fields, params_in_words
from sweeper.views.comparison import comparison_data
from sweeper.views.event_lines import rung_of
from sweeper.views.progress import LogTail
from sweeper.views.report import data
from sweeper.views.report.curves import learning_curves, trial_curves

LOG_BYTES = 2**17
"""How much of the end of a log is shown."""
_ATTEMPT_BYTES = 2**23
"""A larger file of metrics is not searched for the steps of each attempt."""
_LARGE = 1000
"""A study with more trials opens without its costly parts, which follow with the next update."""
_REST = 4
"""A costly part is not worked out again until this many times its cost has passed."""

_Parts = Mapping[Any, Any]
"""Each part of the data by its name, or each trial's row of a part by that name and its number."""
_Job = Callable[[StudySnapshot], _Parts]


class Feed:
    """One study's data for any number of pages. Each part has the version at which it last changed.

    A version is a random name for this reading of the study, and a count. A page that comes with
    another name, as after a restart of the server or with `--fresh`, gets everything again.
    """

    def __init__(self, folder: StudyFolder) -> None:
        self.folder = folder
        self._reader = StudyReader(folder)
        self._lock = threading.RLock()
        self._stored: object = None
        self._start_over()

    def _start_over(self) -> None:
        self._name, self._count = secrets.token_hex(4), 0
        self._parts: dict[str | tuple[str, int], tuple[int, Any]] = {}
        self._trials: dict[int, TrialSnapshot] = {}
        self._stale: set[_Job] = {data.results_data, _curves, _explanations, _logged}
        self._confirmation: tuple[int, ...] | None = None
        self._manifest: Manifest | None = None
        self._due: dict[_Job, float] = {}

    def read(self) -> StudySnapshot:
        with self._lock:
            return self._reader.read()

    def changes(self, since: str) -> dict[str, Any]:
        """The parts that have changed since that version, and the version of now."""
        with self._lock:
            self._update(study := self.read())
            name, _, count = since.partition(".")
            seen = int(count) if name == self._name and count.isdecimal() else 0
            answer: dict[str, Any] = {"version": f"{self._name}.{self._count}", "isWhole": not seen}
            for key, (version, value) in self._parts.items():
                if version > seen and isinstance(key, str):
                    answer[key] = value
                elif version > seen:
                    answer.setdefault(key[0], []).append(value)
            if not seen or study.state == "running":
                answer["now"] = data.wall_clock(datetime.now())
            return answer

    def details(self, number: int, *, with_log: bool) -> dict[str, Any]:
        """What the page of one trial shows beyond its row."""
        study = self.read()
        trial = next((each for each in study.trials if each.number == number), None)
        if trial is None:
            raise ConfigError(f"{study.name} has no trial {number}")
        record, folder = trial.record, trial.folder
        facts = {
            "seed": record.seed if record.owner else None,
            "GPUs": ", ".join(record.gpus) or None,
            "place": record.place,
            **rung_of(trial),
            "folder": folder and shown(folder.path),
        }
        if folder and not self._holds(folder.metrics):
            trial = replace(trial, folder=None)
        return {
            "facts": {name: data.cell(value) for name, value in facts.items() if value is not None},
            "traceback": printable((record.traceback or "")[-data.LONGEST_TRACEBACK :]) or None,
            "typedParams": {name: as_typed(value) for name, value in trial.params.items()},
            "attempts": _attempts(trial),
            "curves": trial_curves(trial),
            "log": self._log(folder.log, number) if folder and with_log else None,
        }

    def _log(self, path: Path, number: int) -> dict[str, str]:
        if not self._holds(path):
            return {"note": f"{shown(path)} leads out of the study's folder, so it is not shown."}
        if not (size := file_size(path)):
            return {"note": "It has printed nothing."}
        text = LogTail(path, max(0, size - LOG_BYTES)).read_lines("", last=True)
        if size <= LOG_BYTES:
            return {"text": text, "note": shown(path)}
        command = f"sweep logs {shlex.quote(shown(self.folder.path))} {number}"
        note = f"The end of {show_size(size, 'compact')}. `{command}` prints all of it."
        return {"text": text, "note": note}

    def _holds(self, path: Path) -> bool:
        """Whether the path is still in the study's folder once links are followed."""
        return path.resolve().is_relative_to(self.folder.path)

    def _update(self, study: StudySnapshot) -> None:
        if study.study is not self._stored:
            self._stored = study.study
            self._start_over()
        self._count += 1
        known = self._trials
        # `in` first looks whether it is the same object, which spares comparing the ended trials.
        changed = [trial for trial in study.trials if trial not in (known.get(trial.number),)]
        known.update((trial.number, trial) for trial in changed)
        self._put({("trials", trial.number): data.trial_row(trial) for trial in changed})
        parts = data.progress_data(study)
        runs = self.folder.confirmation
        parts["isConfirming"] = is_running(runs)
        parts["isStopping"] = self.folder.stop_request.exists() and is_running(self.folder)
        parts["suspension"] = suspension_of(self.folder)
        manifest = read_manifest(self.folder)
        parts["outlook"] = manifest and outlook(self.folder, manifest)
        if manifest and (changed or manifest != self._manifest):
            self._manifest, parts["controls"] = manifest, _controls(study, manifest)
            self._stale.add(data.results_data)
        self._put(parts)

        if any(trial.outcome is not Outcome.RUNNING for trial in changed):
            self._stale |= {_curves, _explanations, _logged, _confirmed}
        if (confirmation := file_times(runs)) != self._confirmation:
            self._confirmation = confirmation
            self._stale |= {data.results_data, _confirmed, _explanations}
        self._stale.add(_running)
        self._run([data.results_data, _running, _curves, _confirmed], study)
        if self._count > 1 or len(study.trials) <= _LARGE:
            self._run([_logged, _explanations], study)

    def _run(self, jobs: list[_Job], study: StudySnapshot) -> None:
        for job in jobs:
            began = time.monotonic()
            if job in self._stale and began >= self._due.get(job, 0):
                self._put(job(study))
                self._stale -= {job}
                self._due[job] = began + (1 + _REST) * (time.monotonic() - began)

    def _put(self, parts: _Parts) -> None:
        for key, value in parts.items():
            if key not in self._parts or self._parts[key][1] != value:
                self._parts[key] = self._count, value


def _running(study: StudySnapshot) -> _Parts:
    running = [trial for trial in study.trials if trial.outcome is Outcome.RUNNING]
    logged = {("logged", trial.number): data.logged_row(trial) for trial in running}
    return {"runningCurves": [line for trial in running for line in trial_curves(trial)], **logged}


def _curves(study: StudySnapshot) -> _Parts:
    others = tuple(trial for trial in study.trials if trial.outcome is not Outcome.RUNNING)
    return {"curves": learning_curves(replace(study, trials=others))}


def _logged(study: StudySnapshot) -> _Parts:
    return {("logged", row[0]): row for row in map(data.logged_row, study.trials) if row[1]}


def _explanations(study: StudySnapshot) -> _Parts:
    return {"explanations": data.explanation_data(study)}


def _confirmed(study: StudySnapshot) -> _Parts:
    return {"confirmed": data.confirmed_data(study), "compared": comparison_data(study)}


def _controls(study: StudySnapshot, manifest: Manifest) -> dict[str, Any] | None:
    """What the page's forms start from. Each value is text, as typed for `sweep set`."""
    if study.folder.is_confirmation:
        return None
    declared = manifest.settings.get("space") or {}
    params = [{"name": name, "isDeclared": True, **_form(each)} for name, each in declared.items()]
    trials = study.study.get_trials(deepcopy=False)
    suggested = {name: each for trial in trials for name, each in trial.distributions.items()}
    for name in suggested if not study.settings.get("command") else ():
        with suppress(Invalid):
            if name not in declared:
                params.append({"name": name, **_form(read_dimension(suggested[name]).to_plain())})
    waiting = waiting_trials(manifest, trials)
    return {
        "fields": form_fields(manifest.settings),
        "params": params,
        "waiting": [[name, params_in_words(each)] for name, each in waiting.items()],
        "cancelled": manifest.steering.cancelled,
    }


def _form(dimension: Any) -> dict[str, Any]:
    """What a parameter can be, from how a config spells it."""
    if (choices := choices_of(dimension)) is not None:
        return {"choices": [as_typed(choice) for choice in choices]}
    return {end: as_typed(dimension[end]) for end in ("low", "high") if end in dimension}


def _attempts(trial: TrialSnapshot) -> list[dict[str, Any]]:
    """Each attempt's steps and time. The record has them, or else the metrics."""
    record = trial.record
    if record.attempts < 2:
        return []
    found: dict[int, dict[str, Any]] = {n + 1: {"number": n + 1} for n in range(record.attempts)}
    numbers = list(itertools.accumulate(not summary.is_thawed for summary in record.history))
    if (
        numbers
        and record.attempts - (trial.outcome is Outcome.RUNNING) <= numbers[-1] <= record.attempts
    ):
        for number, summary in zip(numbers, record.history, strict=True):
            row = found[number]
            if summary.first_step is not None:
                row["steps"] = [row.get("steps", [summary.first_step])[0], summary.last_step]
            how = "started again" if summary.outcome is Outcome.RUNNING else summary.outcome.value
            row.update(seconds=row.get("seconds", 0) + summary.seconds, how=how)
    elif (path := trial.folder and trial.folder.metrics) and file_size(path) <= _ATTEMPT_BYTES:
        for line in read_measurements(path):
            if line.step is not None and (row := found.get(line.attempt, {})):
                row.setdefault("steps", [line.step, line.step])[1] = line.step
    found[record.attempts].setdefault("how", trial.outcome.value)
    return [{"how": "started again", **row} for row in found.values()]


def file_times(folder: StudyFolder) -> tuple[int, ...]:
    """These stay the same for as long as a study that is not running does."""
    paths = (folder.manifest, folder.journal)
    return tuple(path.stat().st_mtime_ns for path in paths if path.exists())
