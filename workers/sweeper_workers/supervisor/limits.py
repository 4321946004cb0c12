"""Whether an attempt has broken a limit. Pure: it is told the time and what was measured."""

from __future__ import annotations

import math
from collections.abc import Iterable

from sweeper_workers.protocol.job import Limits
from sweeper_workers.protocol.orders import StopReason

STARTUP_ALLOWANCE = 600.0
"""How long loading the objective, or importing one library, is excused from the clocks."""

_MEMORY_INTERVAL = 0.05
USAGE_INTERVAL = 1.0
_LATENESS = 0.5
_HEARTBEATS = 20
"""A trial shows that it is alive at most this often in one `stall_timeout`."""


def heartbeat_interval(stall: float) -> float:
    return stall / _HEARTBEATS


def must_leave_container(used: int, free: int, limit: int) -> bool:
    """Whether to kill an attempt now, before the kernel kills its whole container.

    The margin grows with the attempt's own memory, so the largest goes first, and the rest go on.
    """
    return free < limit / 100 + used / 25


class LimitWatch:
    """Judges one attempt on its own time.

    Its clock stands still while the attempt imports a library, waits for the coordinator, or is
    frozen or suspended. A verdict thus depends neither on what was preloaded nor on what else was
    going on.
    """

    def __init__(self, limits: Limits, now: float, *, guards_container: bool = False) -> None:
        self._limits = limits
        self._watches_memory = bool(limits.memory) or guards_container
        self._excused = 0.0
        self._excused_until = self._last_tick = self._import_deadline = now
        self._started = self._last_activity = now + STARTUP_ALLOWANCE
        self._imports = 0
        self._imported = 0
        self.peak_memory = 0
        self.import_seconds = 0.0

    @property
    def interval(self) -> float:
        """The seconds between two checks of the limits."""
        return min(
            _MEMORY_INTERVAL if self._watches_memory else USAGE_INTERVAL,
            heartbeat_interval(self._limits.stall or math.inf),
            (self._limits.timeout or math.inf) / _HEARTBEATS,
        )

    def tick(
        self,
        now: float,
        busy: float = 0.0,
        *,
        is_frozen: bool = False,
        waits: Iterable[tuple[float, float]] = (),
    ) -> None:
        """Advance the clock, before any other call.

        `busy` is the CPU time that the supervisor has used since the last tick. `waits` has the
        start and the end of each wait for the coordinator that has been told since then.
        """
        # A supervisor that wakes far too late was suspended, and the attempt with it.
        spans = [*waits, (self._last_tick + busy + self.interval + _LATENESS, now)]
        if is_frozen:
            spans.append((self._last_tick, now))
        if self._imports:
            self.import_seconds += now - self._last_tick
            spans.append((self._last_tick, min(now, self._import_deadline)))
        for start, end in sorted(spans):
            self.excuse(start, min(now, end))
        self._last_tick = now

    def excuse(self, start: float, end: float) -> None:
        """Take that span off the clock; only once if several ranks report it.

        Spans must come in the order of their starts.
        """
        if end > (start := max(start, self._excused_until)):
            self._excused += end - start
            self._excused_until = end

    def begin(self, now: float) -> None:
        self._excused_until = now
        self._started = self._last_activity = now - self._excused

    def note_activity(self, now: float) -> None:
        self._last_activity = max(self._last_activity, now - self._excused)

    def start_import(self, now: float) -> None:
        self._imports += 1
        self._import_deadline = now + STARTUP_ALLOWANCE

    def end_import(self, now: float, memory: int) -> None:
        self._imports = max(0, self._imports - 1)
        self._imported += memory
        self.note_activity(now)

    def charge(self, memory: int, now: float) -> int | None:
        """The trial's own part of the memory measured, or None while that cannot be told."""
        if self._imports and now < self._import_deadline:
            return None
        own = max(0, memory - self._imported)
        self.peak_memory = max(self.peak_memory, own)
        return own

    def broken(self, now: float) -> StopReason | None:
        limits, own = self._limits, now - self._excused
        if limits.memory and self.peak_memory > limits.memory:
            return "memory"
        if limits.timeout and own - self._started > limits.timeout:
            return "timeout"
        if limits.stall and own - self._last_activity > limits.stall + heartbeat_interval(
            limits.stall
        ):
            return "stall"
        return None
