"""A trial's learning curve, reduced to its losses at milestones.

A *loss* is a reported value, negated if the study maximizes. The milestones stand at the same
shares of every trial's own length: ..., 1/4, 1/2, and 1, 2, ... if it trains longer than planned.
"""

from __future__ import annotations

import math
from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

Array = NDArray[np.float64]

WHOLE = 16
"""The index of the milestone at the whole of a planned training."""
SHARES = [2.0 ** (index - WHOLE) for index in range(WHOLE + 10)]


def milestones_passed(done: int, length: int) -> int:
    """A trial that ends as planned passes none at its end, even with an extra report at step 0."""
    beyond = bisect_left(SHARES, (done - 1) / length)
    return max(min(bisect_right(SHARES, done / length), WHOLE), beyond)


@dataclass(frozen=True)
class Curve:
    """The arrays have a loss for each milestone. Those that it never got to hold its final loss
    if the trial has ended, infinity if it has failed, and NaN if it might still go on."""

    recent: Array
    """The latest loss, averaged with those before it as far as the curve is noisy."""
    best: Array
    passed: int
    """How many milestones it has passed."""
    first: int
    """How many of them its first report passed."""
    share: float
    """How much of its planned length it has trained."""
    last: float
    result: float | None
    """What the objective returned, as a loss."""

    @classmethod
    def of(
        cls,
        steps: Sequence[int],
        losses: Sequence[float],
        length: int,
        *,
        result: float | None = None,
        has_failed: bool = False,
    ) -> Curve:
        """A trial that returned a result and reported nothing has that as its one loss."""
        if not steps and result is not None:
            steps, losses = [length], [result]
        recent, best = np.full((2, len(SHARES) + 1), math.inf if has_failed else math.nan)
        if not steps:
            return cls(recent, best, 0, 0, 0.0, math.nan, None)
        done = [step + (steps[0] == 0) for step in steps]
        values = [loss if math.isfinite(loss) else math.inf for loss in losses]
        passed = first = 0
        lowest = math.inf
        for index, step in enumerate(done):
            lowest = min(lowest, values[index])
            if step >= SHARES[min(passed, len(SHARES) - 1)] * length:
                before, passed = passed, milestones_passed(step, length)
                recent[before:passed] = _smoothed(done, values, index)
                best[before:passed] = lowest if values[index] < math.inf else math.inf
                first = first or passed
        if result is not None:
            recent[passed:], best[passed:] = _smoothed(done, values, len(done) - 1), lowest
        return cls(recent, best, passed, first, done[-1] / length, values[-1], result)

    @property
    def has_failed(self) -> bool:
        return self.result is None and bool(self.best[-1] == math.inf)


def _smoothed(steps: Sequence[int], losses: Sequence[float], index: int) -> float:
    """Between the loss at `index` and the mean over the second half of the curve up to there.

    A curve that moves one way keeps its last loss. The more of its movement is to and fro, the more
    the mean counts.
    """
    last = losses[index]
    window = np.array(losses[bisect_left(steps, steps[index] / 2) : index + 1])
    window = window[window < math.inf]
    if last == math.inf or len(window) < 3 or not (movement := np.abs(np.diff(window)).sum()):
        return last
    noisiness = 1 - abs(last - window[0]) / movement
    return float(last + noisiness * (window.mean() - last))
