"""The coordinator's end of a tracker: it starts a sender, and tells it of trials.

The sender is a process because a thread would not do: importing MLflow holds the GIL for seconds
and takes over 100 MB, its settings are global, and a request that hangs cannot be ended.
"""

from __future__ import annotations

import os
import subprocess
import sys
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import replace
from queue import SimpleQueue
from threading import Thread
from typing import IO

from sweeper.access.snapshot import StudySnapshot, TrialSnapshot
from sweeper.analysis.answer import Answer
from sweeper.config.setting_readers import Tracker
from sweeper.study.record import Outcome
from sweeper.views.event_lines import budget_spent
from sweeper.views.events import (
    AttemptBegan,
    AttemptEnded,
    Event,
    ParamsDrawn,
    SweepBegan,
    SweepEnded,
    TrialEnded,
)
from sweeper.views.trackers import wandb_variables
from sweeper.views.trackers.sender import Destination, End, Message, TrialUpdate, encode

BRIEF_WAIT = 5
LONG_WAIT = 25

# With `-m`, a file in the working directory could stand in for a library.
_START = (
    "import sys; sys.path[:] = sys.argv[1:]; import sweeper.views.trackers.sender as s; s.run()"
)


class TrackerView:
    """Passes the sweep's events on to one tracker's sender."""

    def __init__(
        self, tracker: Tracker, warn: Callable[[str], None], env: Mapping[str, str]
    ) -> None:
        self._tracker, self._env = tracker, env
        self._warn = warn
        self._outbox: SimpleQueue[Message | None] = SimpleQueue()
        self._running: dict[int, TrialUpdate] = {}
        self._sender: subprocess.Popen[bytes] | None = None
        self._threads: list[Thread] = []
        self._end = End("interrupted", None, knows_best=False)

    def show(self, event: Event) -> None:
        # `Measured` is not passed on: the sender follows each running trial's metrics.jsonl.
        match event:
            case SweepBegan(study):
                self._start(_destination(self._tracker, study))
                for trial in study.trials:
                    self._tell(_update_of(trial))
            case AttemptBegan(trial) | AttemptEnded(trial) | TrialEnded(trial):
                self._tell(_update_of(trial))
            case ParamsDrawn(number, params) if number in self._running:
                self._tell(replace(self._running[number], params=dict(params)))
            case SweepEnded(study):
                for trial in study.trials:  # A doubt takes values back with no event of its own.
                    if trial.outcome is Outcome.DOUBTED:
                        self._tell(_update_of(trial))
                best = Answer(study).best
                budget = budget_spent(study.budget) if study.budget else None
                update, best_is = (_update_of(best.trial), best.basis) if best else (None, None)
                self._end = End(study.state, update, budget, best_is)
                self._outbox.put(self._end)

    def close(self) -> None:
        sender, self._sender = self._sender, None
        if sender is None:
            return
        self._outbox.put(self._end)  # `SweepEnded` may not have come.
        try:
            if not _ends(sender, BRIEF_WAIT) and self._end.state != "interrupted":
                self._warn(f"{self._tracker.name}: still sending, for up to {LONG_WAIT} s more")
                _ends(sender, LONG_WAIT)
        finally:
            sender.kill()
            sender.wait()
            self._outbox.put(None)
            for thread in self._threads:
                thread.join(timeout=1)
        if sender.returncode != 0:
            self._warn(f"{self._tracker.name}: some results are unsent; the next run sends them")

    def _start(self, destination: Destination) -> None:
        self._sender = sender = subprocess.Popen(
            [sys.executable, "-c", _START, *filter(None, sys.path)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            env={**os.environ, **wandb_variables([self._tracker], destination.study, self._env)},
            start_new_session=True,  # Ctrl-C is for the coordinator, which then lets it finish.
        )
        self._outbox.put(destination)
        self._threads = [
            Thread(target=self._write, args=[sender.stdin], daemon=True),
            Thread(target=self._relay_warnings, args=[sender.stdout], daemon=True),
        ]
        for thread in self._threads:
            thread.start()

    def _tell(self, update: TrialUpdate | None) -> None:
        if update is None:
            return
        self._outbox.put(update)
        if update.has_ended:
            self._running.pop(update.number, None)
        else:
            self._running[update.number] = update

    def _write(self, pipe: IO[bytes]) -> None:
        with suppress(BrokenPipeError), pipe:
            for message in iter(self._outbox.get, None):
                pipe.write(encode(message))
                if self._outbox.empty():
                    pipe.flush()

    def _relay_warnings(self, pipe: IO[bytes]) -> None:
        with pipe:
            for line in pipe:
                self._warn(f"{self._tracker.name}: {line.decode(errors='replace').strip()}")


def _ends(sender: subprocess.Popen[bytes], seconds: float) -> bool:
    with suppress(subprocess.TimeoutExpired):
        sender.wait(seconds)
    return sender.returncode is not None


def _destination(tracker: Tracker, study: StudySnapshot) -> Destination:
    inherited = os.environ.get("MLFLOW_TRACKING_URI") if tracker.name == "mlflow" else None
    uri = tracker.uri or inherited or None
    return Destination(tracker.name, uri, tracker.experiment, study.name, str(study.folder.path))


def _update_of(trial: TrialSnapshot) -> TrialUpdate | None:
    """None for another folder's trial, which that folder tracks."""
    if trial.folder is None:
        return None
    values = trial.values or ()
    names = ["objective"] if len(values) == 1 else [f"objective_{i}" for i in range(len(values))]
    return TrialUpdate(
        number=trial.number,
        owner=trial.record.owner,
        outcome=trial.outcome.value,
        has_ended=trial.outcome.has_ended,
        has_failed=trial.outcome.is_failure,
        reason=trial.record.reason,
        params=dict(trial.params),
        results=dict(zip(names, values, strict=True)),
        started=trial.started.timestamp() if trial.started else time.time(),
        ended=trial.ended.timestamp() if trial.ended else None,
        metrics_file=str(trial.folder.metrics),
    )
