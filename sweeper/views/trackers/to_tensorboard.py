"""Writes a TensorBoard run for each trial: scalars as they come, and hyperparameters at its end."""

from __future__ import annotations

import io
from collections.abc import Iterable
from pathlib import Path
from typing import IO, Any

from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.plugins.hparams.summary_v2 import hparams_pb
from tensorboard.summary.writer.record_writer import RecordWriter

from sweeper.study.layout import write_atomically
from sweeper.views.trackers.sender import (
    Destination,
    End,
    Point,
    PointReader,
    TrialUpdate,
    result_points,
)

# TensorBoard reads a run's files in the order of their names.
_SCALARS = "events.out.tfevents.0.scalars"
_RESULT = "events.out.tfevents.1.result"
_DOUBTED = "events.out.tfevents.2.doubted"


class TensorBoardSink:
    """Writes the event files, in the study folder."""

    def __init__(self, destination: Destination) -> None:
        self._logdir = Path(destination.folder, "tensorboard")
        self._readers: dict[int, PointReader] = {}

    def send(self, trial: TrialUpdate) -> None:
        run = self._logdir / f"{trial.number:04d}"
        last = run / (_DOUBTED if trial.outcome == "doubted" else _RESULT)
        if last.exists():
            return
        (run / _RESULT).unlink(missing_ok=True)  # A doubt has taken its value back.
        run.mkdir(parents=True, exist_ok=True)
        # What an earlier sender left is written anew. The bytes come out the same, so a TensorBoard
        # that has read some of them is not disturbed.
        is_new = trial.number not in self._readers
        reader = self._readers.setdefault(trial.number, PointReader(trial))
        with (run / _SCALARS).open("wb" if is_new else "ab") as file:
            _write(file, map(_scalar, reader.new_points()))
        if trial.has_ended:
            result = io.BytesIO()
            _write(result, [_hyperparameters(trial), *map(_scalar, result_points(trial))])
            write_atomically(last, result.getvalue())
            del self._readers[trial.number]

    def finish(self, end: End) -> None:
        """TensorBoard has no notion of a sweep that ends."""


def _write(file: IO[bytes], events: Iterable[Any]) -> None:
    writer = RecordWriter(file)
    for event in events:
        writer.write(event.SerializeToString())


def _scalar(point: Point) -> Any:
    value = Summary.Value(tag=_text(point.name), simple_value=point.value)
    return Event(wall_time=point.time, step=point.step, summary=Summary(value=[value]))


def _hyperparameters(trial: TrialUpdate) -> Any:
    columns = {
        _text(name): value if isinstance(value, bool | int | float) else _text(value)
        for name, value in {**trial.params, "sweeper_outcome": trial.outcome}.items()
    }
    name = f"{trial.number:04d}-{trial.owner[:8]}"
    summary = hparams_pb(columns, trial_id=name, start_time_secs=trial.started)
    # Where TensorFlow is installed, the summary may be of TensorFlow's own class.
    return Event(wall_time=trial.started, summary=Summary.FromString(summary.SerializeToString()))


def _text(value: object) -> str:
    return str(value).encode(errors="replace").decode()
