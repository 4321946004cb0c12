"""Sends a study to MLflow: a parent run, and a child of it for each trial."""

from __future__ import annotations

import math
import os
import re
import shutil
import uuid
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import chain, islice
from pathlib import Path
from typing import Any

# MLflow reads some of these on import. Its own retries could create a run twice.
os.environ["MLFLOW_HTTP_REQUEST_MAX_RETRIES"] = "0"
os.environ["MLFLOW_ENABLE_ASYNC_LOGGING"] = "false"
os.environ.setdefault("MLFLOW_DISABLE_TELEMETRY", "true")

from mlflow import MlflowClient
from mlflow.entities import Metric, Param, RunTag, ViewType

from sweeper.study.layout import file_size, write_atomically
from sweeper.views.trackers.sender import (
    Destination,
    End,
    Point,
    PointReader,
    TrialUpdate,
    is_result,
    result_points,
)

_STUDY, _TRIAL = "sweeper.study", "sweeper.trial"
_OUTCOME, _REASON = "sweeper.outcome", "sweeper.reason"
_BEST = "best_objective"
_METRICS_PER_REQUEST = 1000
_LONGEST_NAME, _LONGEST_TEXT = 250, 5000


@dataclass
class _Child:
    """A trial's run, and what the server holds of it."""

    id: str
    reader: PointReader
    outcome: str | None
    params: set[str]
    earlier_points: set[tuple[str, int, int]]
    results: list[str]
    """The names of the results that it had when it was opened."""


class MlflowSink:
    """Sends MLflow what it lacks of each trial."""

    def __init__(self, destination: Destination) -> None:
        self._destination = destination
        uri = destination.uri or _own_store(destination.folder)
        if uri.startswith("sqlite"):
            _create_store(uri, Path(destination.folder, ".mlflow-new"))
        self._client = MlflowClient(uri)
        self._experiment = self._find_experiment(destination.experiment or destination.study)
        self._parent: Any = None
        self._earlier: dict[int, Any] = {}
        self._children: dict[int, _Child] = {}
        self._ended: dict[int, str] = {}
        """The runs that this sender has ended, which a doubt may yet change."""

    def send(self, trial: TrialUpdate) -> None:
        if self._parent is None:
            self._find_runs(trial)
        if id := self._ended.pop(trial.number, None):
            self._earlier[trial.number] = self._client.get_run(id)
        if _is_deleted(self._parent) or _is_settled(self._earlier.get(trial.number), trial):
            return
        if trial.number not in self._children:
            self._children[trial.number] = self._open_child(trial)
        child = self._children[trial.number]
        # MLflow refuses to change a parameter.
        params = {_name(name): _text(value) for name, value in trial.params.items()}
        if new := [Param(*item) for item in params.items() if item[0] not in child.params]:
            self._client.log_batch(child.id, params=new)
            child.params.update(params)
        self._log_points(child, chain(child.reader.new_points(), result_points(trial)))
        if trial.outcome == "doubted":  # MLflow deletes no metric, but shows its latest step.
            time = trial.ended or trial.started
            self._log_points(child, (Point(name, math.nan, 1, time) for name in child.results))
        if trial.outcome != child.outcome:
            self._log_outcome(child, trial)
        if trial.has_ended:
            self._ended[trial.number] = self._children.pop(trial.number).id

    def finish(self, end: End) -> None:
        if self._parent is None or _is_deleted(self._parent):
            return
        parent = self._parent.info.run_id
        tags = {"sweeper.state": end.state} | ({"sweeper.budget": end.budget} if end.budget else {})
        if best := end.best:
            tags["sweeper.best_trial"] = str(best.number)
            tags["sweeper.best_is"] = end.best_is or ""
            tags |= {_name(f"best.{name}"): _text(value) for name, value in best.params.items()}
        value = best.results["objective"] if best else math.nan
        if end.knows_best and str(self._parent.data.metrics.get(_BEST, math.nan)) != str(value):
            # The new best may be an earlier trial, and MLflow shows the value of the highest step.
            steps = (each.step + 1 for each in self._client.get_metric_history(parent, _BEST))
            step = max([best.number if best else 0, *steps])
            self._client.log_metric(parent, _BEST, value, step=step)
        for stale in self._parent.data.tags.keys() - tags.keys():
            if end.knows_best and stale.startswith(("best.", "sweeper.best_")):
                self._client.delete_tag(parent, stale)
        self._client.log_batch(parent, tags=[RunTag(*item) for item in tags.items()])
        status = {"failed": "FAILED", "interrupted": "KILLED"}.get(end.state, "FINISHED")
        self._client.set_terminated(parent, status)

    def _find_experiment(self, name: str) -> Any:
        if found := self._client.get_experiment_by_name(name):
            return found.experiment_id
        return self._client.create_experiment(name)

    def _find_runs(self, first: TrialUpdate) -> None:
        for run in self._search(f"tags.`{_STUDY}` = '{first.owner}'"):
            if _TRIAL in run.data.tags:
                self._earlier[int(run.data.tags[_TRIAL])] = run
            else:
                self._parent = run
        if self._parent is None:
            self._parent = self._create_run(self._destination.study, first, {})
        elif not _is_deleted(self._parent):
            self._client.update_run(self._parent.info.run_id, status="RUNNING")

    def _search(self, query: str) -> Iterator[Any]:
        token = None
        while True:
            page = self._client.search_runs(
                [self._experiment], query, ViewType.ALL, page_token=token
            )
            yield from page
            if not (token := page.token):
                return

    def _create_run(self, name: str, trial: TrialUpdate, tags: dict[str, str]) -> Any:
        return self._client.create_run(
            self._experiment, _milliseconds(trial.started), {_STUDY: trial.owner, **tags}, name
        )

    def _open_child(self, trial: TrialUpdate) -> _Child:
        tags = {_TRIAL: str(trial.number), "mlflow.parentRunId": self._parent.info.run_id}
        run = self._earlier.get(trial.number) or self._create_run(
            f"trial {trial.number}", trial, tags
        )
        points = {
            (name, metric.step, metric.timestamp)
            for name in run.data.metrics
            for metric in self._client.get_metric_history(run.info.run_id, name)
        }
        outcome = run.data.tags.get(_OUTCOME)
        results = list(filter(is_result, run.data.metrics))
        reader = PointReader(trial)
        return _Child(run.info.run_id, reader, outcome, set(run.data.params), points, results)

    def _log_points(self, child: _Child, points: Iterable[Point]) -> None:
        metrics = (Metric(_name(p.name), p.value, _milliseconds(p.time), p.step) for p in points)
        new = (m for m in metrics if (m.key, m.step, m.timestamp) not in child.earlier_points)
        while batch := list(islice(new, _METRICS_PER_REQUEST)):
            self._client.log_batch(child.id, metrics=batch)

    def _log_outcome(self, child: _Child, trial: TrialUpdate) -> None:
        if trial.outcome == "running":
            self._client.update_run(child.id, status="RUNNING")
        else:
            ended = _milliseconds(trial.ended) if trial.ended else None
            self._client.set_terminated(child.id, _status(trial), ended)
        # Last of all, because the outcome tells the next sender that nothing is missing.
        tags = [RunTag(_REASON, _text(trial.reason))] if trial.reason and trial.has_ended else []
        self._client.log_batch(child.id, tags=[*tags, RunTag(_OUTCOME, trial.outcome)])
        child.outcome = trial.outcome


def _own_store(folder: str) -> str:
    os.chdir(folder)  # Where MLflow puts artifacts; and no character of the path can upset the URI.
    return "sqlite:///mlflow.db"


def _create_store(uri: str, scratch: Path) -> None:
    """Make a SQLite store that does not exist yet, so that it appears whole or not at all.

    Making the tables takes seconds, the sender may be ended at any moment, and MLflow cannot open
    a store with only some of them.
    """
    from sqlalchemy.engine import make_url

    name = make_url(uri).database or ""
    store = Path(name).absolute()
    if name.startswith(("file:", ":memory:")) or file_size(store):
        return
    shutil.rmtree(scratch, ignore_errors=True)
    scratch.mkdir()
    # MLflow remembers each URI that it has set up, so a second try needs another name.
    new = scratch / f"{uuid.uuid4().hex}.db"
    MlflowClient(f"sqlite:///{os.path.relpath(new)}").search_experiments()
    store.parent.mkdir(parents=True, exist_ok=True)
    if not file_size(store):  # Another sweep may have been quicker.
        write_atomically(store, new.read_bytes(), durable=True)
    shutil.rmtree(scratch, ignore_errors=True)


def _is_deleted(run: Any) -> bool:
    return bool(run.info.lifecycle_stage == "deleted")


def _is_settled(run: Any, trial: TrialUpdate) -> bool:
    if run is None:
        return False
    return _is_deleted(run) or (trial.has_ended and run.data.tags.get(_OUTCOME) == trial.outcome)


def _status(trial: TrialUpdate) -> str:
    if trial.has_failed:
        return "FAILED"
    return "FINISHED" if trial.outcome == "complete" else "KILLED"


def _milliseconds(time: float) -> int:
    return int(time * 1000)


def _name(name: str) -> str:
    """MLflow takes few characters in a name, and nothing that reads as a path out of a folder."""
    parts = re.sub(r"[^/\w.\- :]", "_", name)[:_LONGEST_NAME].split("/")
    return "/".join(re.sub(r"^\.*$|^\.\.", "_", part) for part in parts)[:_LONGEST_NAME]


def _text(value: object) -> str:
    return str(value)[:_LONGEST_TEXT].encode(errors="replace").decode()
