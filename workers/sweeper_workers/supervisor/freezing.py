"""Freezes and thaws an attempt's process tree, which notices nothing but the time."""

from __future__ import annotations

from collections.abc import Callable

from sweeper_workers.protocol.orders import Freeze, NotFrozen, NowFrozen
from sweeper_workers.system import processes, signals


class Freezer:
    def __init__(
        self,
        members: Callable[[], set[int]],
        measure: Callable[[], NowFrozen],
        answer: Callable[[NowFrozen | NotFrozen], None],
    ) -> None:
        self._members, self._measure, self._answer = members, measure, answer
        self.is_frozen = False
        """While this is true, the attempt's time counts against no limit."""

    def freeze(self, order: Freeze) -> None:
        if order.on_gpu or not signals.SUSPEND:
            why = "it holds a GPU" if order.on_gpu else "this system cannot suspend a process"
            self._answer(NotFrozen(token=order.token, why=why))
            return
        self.is_frozen = True
        suspended: set[int] = set()
        while new := self._members() - suspended:  # A process may fork until it is suspended.
            processes.send_signal(sorted(new), signals.SUSPEND)
            suspended |= new
        self._answer(self._measure())

    def thaw(self) -> None:
        if self.is_frozen:
            self.is_frozen = False
            processes.send_signal(sorted(self._members(), reverse=True), signals.CONTINUE)
