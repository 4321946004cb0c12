"""Predicts each trial's result, with its uncertainty, from its curve so far and its parameters.

Losses are first replaced by *scores*: their ranks among all losses of the study, on a normal curve.
Then a Bayesian regression for each milestone predicts the score at the next milestone from the
score at this one, its last change, and the parameters. It learns from the trials that got to both.
Where early values tell little, these regressions have large errors, and so does the prediction.
"""

from __future__ import annotations

import math
import statistics
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from sweeper.search.curves import SHARES, WHOLE, Array, Curve

DOUBLINGS = 6
"""The first milestone stands this many doublings before the end of a usual training."""
LATER_WEIGHT = 1.4
"""In the ranks, a loss weighs this much more than one a milestone earlier. That spreads out the
few best scores."""

# What each regression expects before it has seen a trial. These are means and standard deviations.
LEAD_KEPT = 1.0, 0.33
"""The share of its lead over the others that a trial keeps until the next milestone."""
CHANGE_KEPT = 0.15, 0.13
"""The share of its last change that it repeats."""
ERROR = 0.36
"""The first regression's error. Each later one expects `ERROR_DECAY` times the one before it."""
ERROR_DECAY = 0.9
ERROR_WEIGHT = 3
"""That expectation counts as this many trials."""
PARAMETER_SHARE = 0.6
"""The share of the error that the parameters may explain."""
LENGTH_SCALE, LINEAR = 0.5, 7.0
"""Of the kernel over the parameters. The length scale is for a space of seven of them."""
LARGEST_SETBACK = 1.1
"""A trial that fails or collapses counts as falling back by this much, so it is no outlier."""

CAUTION = 0.1
FAILED = 4.0
"""The score of a trial that has failed."""
_MOST_EXAMPLES = 60
_RECENT = 20
_UNKNOWN_SHIFT = 20.0


class Forecast:
    """The predicted results of a study's trials, as scores. Lower is better."""

    def __init__(self, curves: Sequence[Curve], features: Array) -> None:
        """The curves are in the order of their trials. `features` has a row for each."""
        self.milestones = _milestones_in_use(curves)
        """The indices of those at which trials are judged."""
        count, steps = len(curves), len(self.milestones)
        passed = np.array([curve.passed for curve in curves], int) - self.milestones.start
        self.level = passed.clip(0) - 1
        """Each trial's latest milestone, counted from the first in use, or -1."""
        scores = self._score(curves, passed.clip(0))
        has_failed = np.array([curve.has_failed for curve in curves], bool)
        self.is_known = ~np.isnan(scores[:, 0])
        """False for a trial that has not yet got to a milestone. It is predicted as a new one."""

        # The latest trials are predicted a second time, from their first milestone alone. That
        # shows what to expect of a new trial.
        recent = np.flatnonzero(self.is_known)[-_RECENT:]
        rows = np.concatenate([np.arange(count), recent])
        scores = scores[rows]
        scores[count:, 1:] = math.nan
        is_seen = ~np.isnan(scores)
        kernel = _kernel(features)

        change, errors = np.zeros(len(rows)), np.zeros((len(rows), steps))
        self._errors, gains, expected = np.zeros(steps), np.zeros(steps), ERROR**2
        for step in range(steps):
            now, later = scores[:, step], scores[:, step + 1]
            has_tried = is_seen[:count, step + 1] & ~(has_failed & (self.level < step))
            examples = np.flatnonzero(has_tried)[-_MOST_EXAMPLES:]
            others = np.flatnonzero(~is_seen[:, step + 1] & is_seen[:, 0])
            both = np.concatenate([examples, others])
            target = np.minimum(later[examples], now[examples] + LARGEST_SETBACK)
            later[others], errors[others, step], self._errors[step], gains[step] = _regress(
                np.array([now[both], change[both]]),
                target,
                kernel[:, examples][rows[both]],
                kernel[rows[others], rows[others]],
                expected,
            )
            change, expected = later - now, self._errors[step] * ERROR_DECAY**2
        carried = np.append(np.cumprod(gains[:0:-1] ** 2)[::-1], 1.0)

        self.unseen = np.append(np.cumsum((self._errors * carried)[::-1])[::-1], 0.0)
        """The usual variance of a prediction at each milestone, and 0 for the end."""
        firsts = scores[count:, -1]
        self.new_mean = float(firsts.mean()) if len(firsts) else 0.0
        spread = ((firsts - self.new_mean) ** 2).sum()
        self.new_variance = float(
            self.unseen[0] + (spread + 0.6 * self.unseen[0]) / (len(firsts) + 1)
        )
        self.mean = np.where(self.is_known, scores[:count, -1], self.new_mean)
        self.mean[has_failed] = FAILED
        self.variance = np.where(self.is_known, errors[:count] @ carried, self.new_variance)

    @property
    def cautious(self) -> Array:
        """The means, made a little worse where they are uncertain."""
        cautious: Array = self.mean + CAUTION * np.sqrt(self.variance)
        return cautious

    def _score(self, curves: Sequence[Curve], passed: NDArray[np.int64]) -> Array:
        """A row for each trial, with a column for each milestone and one for the result."""
        from scipy.special import ndtri  # It is slow to import, and many summaries need none.

        columns = [*self.milestones, -1]
        losses = _losses(curves)[:, columns]
        # A final loss fills all the columns after a trial's last milestone, but counts only once.
        counts = (np.arange(len(columns)) <= passed[:, None]) & ~np.isnan(losses)
        weights = np.broadcast_to(LATER_WEIGHT ** np.arange(len(columns)), losses.shape)[counts]
        self._losses, groups = np.unique(losses[counts], return_inverse=True)
        weights = np.bincount(groups, weights)
        self._scores = ndtri((np.cumsum(weights) - weights / 2) / max(weights.sum(), 1))
        scores: Array = np.append(self._scores, math.nan)[self._losses.searchsorted(losses)]
        return scores

    def loss_at(self, scores: Array) -> Array:
        """The reported losses that these scores stand for, within the range of those seen."""
        is_finite = self._losses < math.inf
        losses: Array = np.interp(scores, self._scores[is_finite], self._losses[is_finite])
        return losses


def _milestones_in_use(curves: Sequence[Curve]) -> range:
    shares = [curve.share for curve in curves if curve.result is not None]
    usual_end = WHOLE + round(math.log2(statistics.median(shares or [1.0])))
    end = max([usual_end, 1, *(curve.passed for curve in curves)])
    # Milestones before the first report would all show the same loss.
    first_report = statistics.median_high([c.first for c in curves if c.first] or [0]) - 1
    start = min(max(usual_end - DOUBLINGS, first_report, 0), end - 1)
    # So do those before the training has begun to tell trials apart.
    while start < end - 1:
        losses = [curve.recent[start] for curve in curves if curve.passed > start]
        if len(losses) < 3 or min(losses) < max(losses):
            break
        start += 1
    return range(start, end)


def _losses(curves: Sequence[Curve]) -> Array:
    """The best or the recent losses, whichever the objective returns."""
    complete = [curve for curve in curves if curve.result is not None]
    is_best = [curve.result == curve.best[-1] for curve in complete]
    is_last = [curve.result == curve.last for curve in complete]
    keeps_best = all(is_best) and not all(is_last)
    losses = np.array([c.best if keeps_best else c.recent for c in curves])
    losses = losses.reshape(len(curves), len(SHARES) + 1)
    if not (keeps_best or all(is_last)):
        # It returns something else, which then decides the order of the final losses.
        rows = [row for row, curve in enumerate(curves) if curve.result is not None]
        rows.sort(key=lambda row: curves[row].result or 0.0)
        for row, final in zip(rows, np.sort(losses[rows, -1]), strict=True):
            losses[row, curves[row].passed :] = final
    return losses


def _kernel(features: Array) -> Array:
    dimensions = max(features.shape[1], 1)
    squares = np.zeros([len(features)] * 2)
    if features.size:
        from scipy.spatial.distance import cdist

        squares = cdist(features, features, "sqeuclidean")
    near = np.exp(squares * (-7 / (2 * LENGTH_SCALE**2 * dimensions)))
    kernel: Array = PARAMETER_SHARE * (near + LINEAR / dimensions * features @ features.T)
    return kernel


def _regress(
    inputs: Array, target: Array, kernel: Array, own_kernel: Array, expected: float
) -> tuple[Array, Array, float, float]:
    """Learn the next score from the examples, and predict it for the other trials.

    `inputs` has the scores and their last changes. In it and in `kernel`, the examples come first.
    Returns the others' means and variances, the squared error, and how much of a lead is kept.
    """
    count = len(target)
    if not inputs.size:
        return target, target, expected, LEAD_KEPT[0]
    centre = inputs[:, : count or None].mean(axis=1, keepdims=True)
    inputs = inputs - centre
    slopes, deviations = np.array([LEAD_KEPT, CHANGE_KEPT]).T
    prior = slopes @ inputs + (target.mean() if count else centre[0])
    scaled = inputs * (deviations**2 / expected)[:, None]
    covariance = kernel + scaled.T @ inputs[:, :count] + _UNKNOWN_SHIFT
    inverse = np.linalg.inv(covariance[:count] + (1 - PARAMETER_SHARE) * np.eye(count))
    residuals = target - prior[:count]
    weights, cross = inverse @ residuals, covariance[count:]
    error = (ERROR_WEIGHT * expected + residuals @ weights) / (ERROR_WEIGHT + max(count - 1, 0))
    own = own_kernel + (scaled * inputs)[:, count:].sum(axis=0) + 1 - PARAMETER_SHARE
    # Without an example, the shift is the same for all trials, and so does not set them apart.
    left = own + _UNKNOWN_SHIFT * bool(count) - (cross @ inverse * cross).sum(axis=1)
    lead, change = slopes + scaled[:, :count] @ weights
    return prior[count:] + cross @ weights, error * left, error, max(lead + change / 2, 0.3)
