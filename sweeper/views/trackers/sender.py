"""The process that sends trials to one tracker.

It is told, one JSON line each, a `Destination`, any number of `TrialUpdate`, and last an `End`. It
keeps no state of its own. What is still to be sent is the difference between the study folder and
what the tracker holds, so it can be killed at any moment.
"""

from __future__ import annotations

import json
import os
import re
import sys
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from threading import Event, Lock, Thread
from typing import IO, Any, NamedTuple, Protocol
from urllib.parse import unquote

from sweeper.config.secrets import HIDDEN, scrub
from sweeper.study.metrics import Measurement

SEND_INTERVAL = 1.0
LONGEST_RETRY_INTERVAL = 60.0
TRIES_AT_END = 3


@dataclass(frozen=True)
class Destination:
    tracker: str
    uri: str | None
    experiment: str | None
    study: str
    folder: str


@dataclass(frozen=True)
class TrialUpdate:
    """All that is known of a trial but its metrics. It replaces earlier updates of that trial."""

    number: int
    owner: str
    outcome: str
    has_ended: bool
    has_failed: bool
    reason: str | None
    params: dict[str, Any]
    results: dict[str, float]
    started: float
    ended: float | None
    metrics_file: str


@dataclass(frozen=True)
class End:
    state: str
    best: TrialUpdate | None
    budget: str | None = None
    """What is spent of the budget, in words."""
    best_is: str | None = None
    """What the best value rests on, such as "a single run"."""
    knows_best: bool = True
    """False if the run broke off before it could say. What the tracker has then stays."""


Message = Destination | TrialUpdate | End


def encode(message: Message) -> bytes:
    return json.dumps([type(message).__name__, vars(message)], default=_plain).encode() + b"\n"


def decode(line: bytes) -> Message:
    kind, fields = json.loads(line)
    if kind == "End":
        return End(**{**fields, "best": fields["best"] and TrialUpdate(**fields["best"])})
    return TrialUpdate(**fields) if kind == "TrialUpdate" else Destination(**fields)


def _plain(value: object) -> object:
    return vars(value) if isinstance(value, TrialUpdate) else str(value)


class Point(NamedTuple):
    name: str
    value: float
    step: int
    time: float


class PointReader:
    """Gives the same points in the same order each time that a file is read from its start."""

    def __init__(self, trial: TrialUpdate) -> None:
        self._path = Path(trial.metrics_file)
        self._offset = 0
        self._counts: Counter[str] = Counter()
        self._latest: dict[str, tuple[int, int]] = {}

    def new_points(self) -> Iterator[Point]:
        for measured in self._new_measurements():
            for name, value in measured.metrics.items():
                step = self._counts[name] if measured.step is None else measured.step
                self._counts[name] += 1
                # A tracker cannot replace a point, so a repeated step keeps its first value.
                attempt, reached = self._latest.get(name, (measured.attempt, step))
                if attempt < measured.attempt and step <= reached:
                    continue
                self._latest[name] = measured.attempt, step
                yield Point(name, value, step, measured.time)

    def _new_measurements(self) -> Iterator[Measurement]:
        if not self._path.exists():
            return
        # Stopping at the present end gives the other trials their turn, however fast this one logs.
        end = self._path.stat().st_size
        with self._path.open("rb") as file:
            file.seek(self._offset)
            while self._offset < end and (line := file.readline()).endswith(b"\n"):
                self._offset += len(line)
                if measurement := Measurement.from_line(line):
                    yield measurement


def is_result(name: str) -> bool:
    """Whether a metric of this name is one of a trial's `results`."""
    return bool(re.fullmatch(r"objective(_\d+)?", name))


def result_points(trial: TrialUpdate) -> list[Point]:
    time = trial.ended or trial.started
    return [Point(name, value, 0, time) for name, value in trial.results.items()]


class Sink(Protocol):
    """A tracker's library. One that has raised is not used again."""

    def send(self, trial: TrialUpdate) -> None:
        """Sends what the tracker lacks of this trial."""

    def finish(self, end: End) -> None: ...


class Inbox:
    """The latest update of each trial that may have more to send."""

    def __init__(self) -> None:
        self._trials: dict[int, TrialUpdate] = {}
        self._lock = Lock()
        self.end: End | None = None
        self.has_end = Event()

    def fill(self, pipe: IO[bytes]) -> None:
        try:
            for message in map(decode, pipe):
                if isinstance(message, TrialUpdate):
                    with self._lock:
                        self._trials[message.number] = message
                elif isinstance(message, End):
                    self.end = message
                    self.has_end.set()
        finally:
            # The coordinator holds the pipe open for as long as it lives, so this process ends too.
            os._exit(1)

    def send_to(self, sink: Sink) -> None:
        with self._lock:
            numbers = list(self._trials)
        for number in numbers:
            # The trial goes to the back first, so that it holds up no other if it is refused.
            with self._lock:
                trial = self._trials[number] = self._trials.pop(number)
            sink.send(trial)
            with self._lock:
                if trial.has_ended and self._trials[number] is trial:
                    del self._trials[number]


def run() -> None:
    warnings = os.fdopen(os.dup(1), "w", buffering=1, encoding="utf-8", errors="replace")
    os.dup2(2, 1)  # MLflow prints links to its runs.
    destination = decode(sys.stdin.buffer.readline())
    assert isinstance(destination, Destination)
    inbox = Inbox()
    Thread(target=inbox.fill, args=[sys.stdin.buffer], daemon=True).start()
    # An orderly exit would wait for the libraries' threads, and trip over the one that reads stdin.
    os._exit(0 if _send_until_end(destination, inbox, warnings) else 1)


def _send_until_end(destination: Destination, inbox: Inbox, warnings: IO[str]) -> bool:
    """Returns whether everything was sent."""
    sink, interval, has_warned = None, SEND_INTERVAL, False
    tries_left = TRIES_AT_END
    while tries_left:
        end = inbox.end
        try:
            sink = sink or _open(destination)
            inbox.send_to(sink)
            if end:
                sink.finish(end)
                return True
            interval = SEND_INTERVAL
        except Exception as error:
            if not has_warned:
                print(f"could not send {_describe_error(error, destination)}", file=warnings)
            if end:
                tries_left -= 1
            sink, interval, has_warned = None, min(2 * interval, LONGEST_RETRY_INTERVAL), True
        inbox.has_end.wait(interval)
    return False


def _open(destination: Destination) -> Sink:
    if destination.tracker == "mlflow":
        from sweeper.views.trackers.to_mlflow import MlflowSink

        return MlflowSink(destination)
    if destination.tracker == "wandb":
        from sweeper.views.trackers.to_wandb import WandbSink

        return WandbSink(destination)
    from sweeper.views.trackers.to_tensorboard import TensorBoardSink

    return TensorBoardSink(destination)


def _describe_error(error: Exception, destination: Destination) -> str:
    """The error and the URI on one line, without the URI's password."""
    # A refused connection comes wrapped four times, and only the innermost error is worth reading.
    cause: BaseException = error
    while inner := cause.__cause__ or cause.__context__:
        cause = inner
    shown = cause if isinstance(cause, OSError) else error
    uri = destination.uri or ""
    usual = "W&B" if destination.tracker == "wandb" else "the study folder"
    text = f"to {uri or usual}: {type(shown).__name__}: {shown}"
    text = scrub(text, uri)
    for token in re.findall(r"://([^:/]+)@", uri):  # A server may take one in place of a user.
        text = text.replace(token, HIDDEN).replace(unquote(token), HIDDEN)
    return " ".join(text.split())[:400]
