"""How much of a machine's memory frozen trials may hold. There is no I/O here."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

MOST_FROZEN = 128
"""On one machine. Each has three processes or more, and some open files."""
_KEPT_FREE = 0.06
"""The share of all memory that is left alone. Ray kills workers when less than 5% is free."""
_LAST_RESERVE = 0.03
_GROWTH = 1.1
_PER_PROCESS = 64 * 2**20
"""What a trial takes beyond its measured memory: page tables, its supervisor and a spare."""


@dataclass
class Allowance:
    """Every slot must be able to grow to the largest peak that a trial has had here."""

    peak: int = 0

    def note(self, memory: int | None) -> None:
        self.peak = max(self.peak, memory or 0)

    def spare(self, free: int, total: int, running: Sequence[int], slots: int) -> float:
        """What frozen trials could take beyond what they hold. `running` is each trial's memory."""
        each = _GROWTH * self.peak + _PER_PROCESS
        return free - _KEPT_FREE * total - (max(slots, len(running)) * each - sum(running))


def is_emergency(free: int, total: int) -> bool:
    """Whether there is no time left for a frozen trial to save."""
    return free < _LAST_RESERVE * total
