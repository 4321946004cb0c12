"""One attempt's questions of `should_prune`: when the pruner is asked, and how ranks agree."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable

_NON_FINITE_TO_PRUNE = 3

Asker = Callable[[bool], None]


class Pruning:
    def __init__(self, stored_step: int | None = None) -> None:
        """`stored_step` is the last that earlier attempts reported."""
        self.last_step: int | None = None
        self.last_report: float | None = None
        self._stored_step = stored_step
        self._non_finite = 0
        self._answers: list[bool] = []
        self._final_answer: bool | None = None
        self._asked: Counter[int] = Counter()
        self._waiting: list[tuple[int, Asker]] = []

    @property
    def is_catching_up(self) -> bool:
        stored, step = self._stored_step, self.last_step
        return stored is not None and (step is None or step <= stored)

    @property
    def has_diverged(self) -> bool:
        return self._non_finite >= _NON_FINITE_TO_PRUNE

    def note_report(self, step: int, value: float) -> None:
        self.last_step, self.last_report = max(step, self.last_step or 0), value
        self._non_finite = 0 if math.isfinite(value) else self._non_finite + 1

    def lead(self, answer: bool) -> None:
        """Rank 0 got this answer."""
        self._answers.append(answer)
        self._release()

    def follow(self, rank: int, asker: Asker) -> None:
        """A rank's n-th question gets the answer to rank 0's n-th, as soon as there is one."""
        self._waiting.append((self._asked[rank], asker))
        self._asked[rank] += 1
        self._release()

    def conclude(self, pruned: bool) -> None:
        """Rank 0 will ask no more."""
        self._final_answer = pruned
        self._release()

    def _release(self) -> None:
        waiting, self._waiting = self._waiting, []
        for index, asker in waiting:
            answer = self._answers[index] if index < len(self._answers) else self._final_answer
            if answer is None:
                self._waiting.append((index, asker))
            else:
                asker(answer)
