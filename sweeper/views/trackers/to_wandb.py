"""Sends a study to W&B: a group with a run for each trial, and one for the sweep's answer."""

from __future__ import annotations

import itertools
import json
import os
import shutil
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

os.environ.setdefault("WANDB_ERROR_REPORTING", "false")

import wandb

from sweeper.study.layout import file_size, write_atomically
from sweeper.views.trackers.sender import (
    Destination,
    End,
    Point,
    PointReader,
    TrialUpdate,
    is_result,
)
from sweeper_workers.protocol.job import WANDB_FILE

_STEP = "trial_step"
"""W&B's own step must rise with every row, and a trial's metrics need not share their steps."""

# What W&B would gather by itself describes this process, and not the trial's.
_SETTINGS = {
    "console": "off",
    "silent": True,
    "disable_git": True,
    "save_code": False,
    "x_disable_meta": True,
    "x_disable_stats": True,
    "x_disable_machine_info": True,
    "x_save_requirements": False,
}


@dataclass
class _Open:
    """A trial's run, from when the trial starts or goes on until it ends or is paused."""

    run: Any
    reader: PointReader
    n_earlier: int
    """The points that the server had before."""
    n_read: int = 0
    params: object = None


class WandbSink:
    """Offline there is no server to ask, so the study folder notes what each run was last sent."""

    def __init__(self, destination: Destination) -> None:
        # These may name a run of the script that started the sweep, which is not to be joined.
        for name in ("SERVICE", "RUN_ID", "RESUME", "SWEEP_ID", "SWEEP_PARAM_PATH"):
            os.environ.pop(f"WANDB_{name}", None)
        wandb.teardown()  # An earlier sink that has raised may have left runs open.
        self._destination = destination
        self._folder = Path(destination.folder, "wandb")
        settings = wandb.setup().settings
        self._is_offline = settings.mode in ("offline", "dryrun")
        self._place = [settings.mode, settings.base_url, settings.entity, settings.project]
        self._open: dict[int, _Open] = {}
        self._owner: str | None = None
        self._only_imports = False
        """A trial has imported `wandb`, and has completed without opening a run."""

    def send(self, trial: TrialUpdate) -> None:
        self._owner = trial.owner
        id, metrics = f"{trial.owner[:12]}-{trial.number}", Path(trial.metrics_file)
        is_running, state = trial.outcome == "running", [trial.outcome, file_size(metrics)]
        if trial.number not in self._open:
            if self._may_have_own_run(trial) or (not is_running and self._was_sent(id, state)):
                return
            run = self._begin(id, f"{self._destination.study}-{trial.number}", "trial")
            run.define_metric("*", step_metric=_STEP, step_sync=False)
            self._open[trial.number] = _Open(run, PointReader(trial), run.step)
        opened = self._open[trial.number]
        if opened.params != trial.params:
            opened.run.config.update(trial.params, allow_val_change=True)
            opened.params = trial.params
        _log(opened, opened.reader.new_points())
        if not is_running:
            summary = {"sweeper_outcome": trial.outcome, "sweeper_reason": trial.reason}
            taken_back = filter(is_result, opened.run.summary.keys())
            results = dict.fromkeys(taken_back) | trial.results
            del self._open[trial.number]
            self._end(opened.run, {**summary, **results}, state, failed=trial.has_failed)

    def finish(self, end: End) -> None:
        best = end.best
        summary = {
            "sweeper_state": end.state,
            "sweeper_budget": end.budget,
            "best_trial": best and best.number,
            "best_objective": best and best.results["objective"],
            "best_is": end.best_is,
            "best_params": best and json.dumps(best.params),
        }
        id = self._owner and f"{self._owner[:12]}-sweep"
        if id and end.knows_best and not self._was_sent(id, summary):
            run = self._begin(id, self._destination.study, "sweep")
            self._end(run, summary, summary, failed=end.state == "failed")
        wandb.teardown()

    def _may_have_own_run(self, trial: TrialUpdate) -> bool:
        metrics = Path(trial.metrics_file)
        if file_size(own_runs := metrics.with_name(WANDB_FILE)):
            return True
        if own_runs.exists() and not self._only_imports:  # It may open one after its training.
            self._only_imports = bool(trial.results)
            return not trial.has_ended
        return trial.outcome == "running" and not file_size(metrics)

    def _begin(self, id: str, name: str, kind: str) -> Any:
        self._note(id).unlink(missing_ok=True)
        if self._is_offline:  # An offline run cannot be resumed, so it is written anew.
            for earlier in self._folder.glob(f"offline-run-*-{id}"):
                shutil.rmtree(earlier)
        return wandb.init(
            id=id,
            name=name,
            job_type=kind,
            dir=self._destination.folder,
            resume=None if self._is_offline else "allow",
            reinit="create_new",
            settings=_SETTINGS,
        )

    def _end(self, run: Any, summary: dict[str, Any], state: object, *, failed: bool) -> None:
        note = self._note(run.id)
        run.summary.update(summary)
        run.finish(exit_code=int(failed))
        note.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(note, self._text(state))

    def _was_sent(self, id: str, state: object) -> bool:
        return self._note(id).exists() and self._note(id).read_bytes() == self._text(state)

    def _note(self, id: str) -> Path:
        return self._folder / "sent" / id

    def _text(self, state: object) -> bytes:
        return json.dumps([*self._place, state]).encode()


def _log(opened: _Open, points: Iterable[Point]) -> None:
    """A row's own step counts the points before it, which tells a resume where to go on."""
    for (step, _), row in itertools.groupby(points, lambda point: (point.step, point.time)):
        first, measured = opened.n_read, list(row)
        opened.n_read += len(measured)
        if first >= opened.n_earlier:
            values = {point.name: point.value for point in measured}
            opened.run.log(values | {_STEP: step}, step=first, commit=True)
