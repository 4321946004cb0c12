"""Counts a fit's progress in samples, which compare across batch sizes as its steps do not."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class SampleCount:
    """Turns a framework's steps into the samples seen on all ranks. The default keeps them."""

    per_step: int = 1
    steps_per_epoch: int = 1
    per_epoch: int = 1

    @classmethod
    def of(cls, loader: Any, per_step: int, steps_per_epoch: float | None) -> SampleCount:
        """An epoch counts as the whole dataset, so that it ends at one step for all batch sizes."""
        if not steps_per_epoch or math.isinf(steps_per_epoch):
            return cls(per_step, 1, per_step)
        steps, size = int(steps_per_epoch), length_of(getattr(loader, "dataset", None))
        # The last batch may be short or be dropped. A larger gap is a sampler's or a limit's doing.
        is_whole_dataset = size and abs(size - steps * per_step) < per_step
        return cls(per_step, steps, size if size and is_whole_dataset else steps * per_step)

    def after(self, steps: int) -> int:
        epochs, rest = divmod(steps, self.steps_per_epoch)
        return epochs * self.per_epoch + rest * self.per_step


def length_of(data: Any) -> int | None:
    """None for a stream, whose loader has a `__len__` that raises."""
    try:
        return len(data)
    except (TypeError, NotImplementedError):
        return None
