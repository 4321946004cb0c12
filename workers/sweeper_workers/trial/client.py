"""What any process of a trial can do, short of suggesting.

It imports neither Optuna nor NumPy, which a script must be the first to import if the
environment variables that it sets are to have their effect.
"""

from __future__ import annotations

import base64
import contextlib
import operator
import os
import pickle
import sys
import time
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NoReturn, TypeVar

from sweeper_workers.protocol.job import TRIAL_VARIABLE, Endpoint
from sweeper_workers.protocol.messages import (
    MAX_STEP,
    Assignment,
    GetFallback,
    Log,
    RaiseDoubt,
    Read,
    Readable,
    Ready,
    Report,
    SetMaxStep,
    ShouldPrune,
    StartOver,
    Warn,
)
from sweeper_workers.protocol.wire import Message, decode
from sweeper_workers.supervisor.limits import heartbeat_interval
from sweeper_workers.system import memory
from sweeper_workers.trial import plain
from sweeper_workers.trial.connection import Connection, Dismissed

T = TypeVar("T")


class Credentials(Message):
    """Lets a process that a trial starts join it. It travels in the environment."""

    endpoint: Endpoint
    token: str
    stall: float | None
    wait_port: int | None


class Client:
    """One process's means to report, log and ask about its trial."""

    def __init__(self, connection: Connection, stall: float | None) -> None:
        assignment = connection.call(Ready())
        assert isinstance(assignment, Assignment)
        self.connection = connection
        self.assignment = assignment
        self.gauge = memory.Gauge(os.getpid())
        self._reported: set[int] = set()
        self._warned: set[str] = set()
        self._next_heartbeat = 0.0
        if stall:
            self._heartbeat_interval = heartbeat_interval(stall)
            connection.heartbeat = self._heartbeat

    @property
    def files(self) -> Path:
        return Path(self.assignment.files)

    def report(self, value: Any, step: Any) -> None:
        self._require_one_objective("report")
        value, step = plain.number(value, "the reported value"), _step(step)
        if step > (limit := self.assignment.step_limit):
            raise ValueError(
                f"this database holds steps up to {limit}, not {step}: count in larger units,"
                " such as thousands of tokens, or use SQLite or the default storage"
            )
        if step in self._reported:
            message = f"The reported value is ignored because step {step} is already reported."
            warnings.warn(message, stacklevel=3)
            self.connection.heartbeat()
        elif not rank():
            self._reported.add(step)
            self.connection.tell(Report(value=value, step=step, **self._memory()))

    def log(self, metrics: Mapping[str, Any], step: Any = None) -> None:
        if not isinstance(metrics, Mapping):
            raise TypeError("trial.log takes a dict of numbers, as in trial.log({'acc': 0.9})")
        request = Log(
            metrics={str(k): plain.number(v, f"the metric {k!r}") for k, v in metrics.items()},
            step=None if step is None else _step(step),
            **self._memory(),
        )
        if not rank():
            self.connection.tell(request)

    def should_prune(self, *, alone: bool = False) -> bool:
        """`alone` says that the other ranks do not ask this question."""
        self._require_one_objective("should_prune")
        return bool(self.connection.ask(ShouldPrune(rank=None if alone else rank())))

    def set_max_step(self, step: Any) -> None:
        if step is not None:
            number = plain.number(step, "trial.max_step")
            if isinstance(step, bool) or not (1 <= number <= MAX_STEP and number.is_integer()):
                raise ValueError(f"trial.max_step must be a whole number of 1 or more, not {step}")
            step = int(number)
        self.connection.ask(SetMaxStep(step=step))

    def warn(self, text: str, key: str | None = None) -> None:
        """Warn in the sweep's terminal, once in a run for each key. The text is the default key."""
        key = key or text
        if key not in self._warned:
            self._warned.add(key)
            self.connection.tell(Warn(text=text, key=key))

    def doubt(self, text: str) -> NoReturn:
        """Stop the sweep, because its results would be wrong. This trial's values never count.

        The first line of `text` says what was seen, and the others give the evidence and the fix.
        """
        self.connection.call(RaiseDoubt(text=text))
        raise Dismissed

    def start_over(self, why: str) -> NoReturn:
        """End this attempt, and have the trial run again in an empty folder."""
        self.connection.call(StartOver(why=why))
        raise Dismissed

    def read(self, what: Readable) -> Any:
        return pickle.loads(base64.b64decode(self.connection.ask(Read(what=what))))

    def micro_batch(self, batch_size: int) -> int:
        if isinstance(batch_size, bool) or operator.index(batch_size) < 1:
            raise ValueError(f"the batch size must be 1 or more, not {batch_size!r}")
        sizes = micro_batches(operator.index(batch_size))
        request = GetFallback(name="micro_batch", kind="micro_batch", options=sizes)
        return sizes[int(self.connection.ask(request))]

    def fallback(self, name: str, choices: Sequence[T]) -> T:
        if isinstance(choices, str) or not choices:
            raise ValueError(
                f"the fallback {name!r} needs a list of choices, such as [False, True]"
            )
        request = GetFallback(name=name, kind="fallback", options=tuple(plain.stand_ins(choices)))
        return choices[int(self.connection.ask(request))]

    def _memory(self) -> dict[str, int | None]:
        gpu = {"gpu_memory": memory.gpu(), "peak_gpu_memory": memory.gpu_peak()}
        return {"host_memory": self.gauge.host(), **gpu}

    def _require_one_objective(self, method: str) -> None:
        if len(self.assignment.directions) > 1:
            raise NotImplementedError(
                f"trial.{method} is not supported with several objectives; trial.log is"
            )

    def _heartbeat(self) -> None:
        """Show the supervisor that the trial is not stalled."""
        if (now := time.monotonic()) >= self._next_heartbeat:
            self._next_heartbeat = now + self._heartbeat_interval
            with contextlib.suppress(OSError):
                os.utime(self.assignment.log)


def micro_batches(batch_size: int) -> tuple[int, ...]:
    """Divisors of the batch size, each the largest that is at most half of the one before."""
    sizes = [batch_size]
    while sizes[-1] > 1:
        sizes.append(next(n for n in range(sizes[-1] // 2, 0, -1) if batch_size % n == 0))
    return tuple(sizes)


def rank() -> int | None:
    """This process's rank, or None outside a distributed job."""
    distributed = sys.modules.get("torch.distributed")
    if distributed and distributed.is_available() and distributed.is_initialized():
        return int(distributed.get_rank())
    named = os.environ.get("RANK", "")
    return int(named) if named.isdigit() else None


def _step(step: Any) -> int:
    try:
        whole = int(step)
    except (TypeError, ValueError, OverflowError):
        raise TypeError(f"the step must be an integer, not {step!r}") from None
    if not 0 <= whole <= MAX_STEP:
        raise ValueError(f"the step must be from 0 to {MAX_STEP}, not {whole}")
    return whole


_current: Client | None = None


def set_current(client: Client) -> None:
    global _current
    _current = client


def current_client() -> Client | None:
    """This process's client, joining the trial on first use. None outside a sweep."""
    if _current is None and (text := os.environ.get(TRIAL_VARIABLE)):
        credentials = decode(text.encode(), Credentials)
        connection = Connection(credentials.endpoint, credentials.token)
        connection.wait_port = credentials.wait_port
        set_current(Client(connection, credentials.stall))
    return _current
