"""Attempts that end before they have loaded the objective. They cost no budget."""

from __future__ import annotations

from dataclasses import dataclass

from sweeper.diagnosis import Verdict
from sweeper.errors import ConfigError
from sweeper.scheduler.states import MAX_RESTARTS, Cut
from sweeper.views.events import Notice

MAX_FALSE_STARTS = 3
PATIENCE_WITH_BROKEN_OBJECTIVE = 300.0
"""The seconds for which an objective that has loaded before is tried again."""


@dataclass
class FalseStarts:
    """Counts them, and says when to try again and when to give up."""

    has_loaded: bool = False
    in_a_row: int = 0
    broken_since: float | None = None
    not_before: float = 0.0
    """The time before which no attempt is to be started."""

    def note_load(self) -> None:
        self.has_loaded, self.in_a_row, self.broken_since, self.not_before = True, 0, None, 0.0

    def count(
        self, ending: Verdict | Cut, why: str, others: int, now: float
    ) -> ConfigError | Notice | None:
        """Count one more, with `others` running beside it. `why` is the launcher's own account."""
        was_whole = self.broken_since is None
        if told := self._why_give_up(ending, why, others, now):
            return ConfigError(told)
        if was_whole and self.broken_since is not None and isinstance(ending, Verdict):
            minutes = f"{PATIENCE_WITH_BROKEN_OBJECTIVE / 60:g} minutes"
            told = f"the objective no longer loads: {ending.reason}; trying again for {minutes}"
            return Notice(told)
        return None

    def _why_give_up(self, ending: Verdict | Cut, why: str, others: int, now: float) -> str | None:
        if ending in (Cut.INTERRUPTED, Cut.PREEMPTED):
            return None
        self.in_a_row += 1
        if isinstance(ending, Cut):
            limit = (MAX_RESTARTS if ending is Cut.STALE else MAX_FALSE_STARTS) * (others + 1)
            told = f"no trial process can be started: {why or f'each {ending.value}'}"
            return told if self.in_a_row > limit else None
        if self.has_loaded:  # It may be a half-saved edit or a checkout.
            self.broken_since = now if self.broken_since is None else self.broken_since
            waited = now - self.broken_since
            self.not_before = now + min(max(waited / 4, 0.5), 10)
            if waited < PATIENCE_WITH_BROKEN_OBJECTIVE:
                return None
        elif self.in_a_row < MAX_FALSE_STARTS and not ending.traceback:
            return None
        return f"the objective cannot be loaded: {ending.reason}\n{ending.traceback or ''}".strip()
