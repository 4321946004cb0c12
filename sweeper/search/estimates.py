"""Each trial's result in the objective's own units, predicted for those that did not finish."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence

import numpy as np

from sweeper.search.curves import Array
from sweeper.search.forecast import Forecast
from sweeper.search.observations import Observation

_LARGEST = 1e150
"""Beyond this, squares and sums of results would overflow."""
_LEAST_AGREEMENT = 0.3
"""Reports that correlate less than this with the results say nothing about unfinished trials."""


def estimate_losses(observations: Sequence[Observation]) -> Array:
    """Three rows: each trial's loss, and that a standard deviation lower and higher.

    The loss is infinite for a trial that failed, and NaN for one that says nothing yet.
    """
    curves = [each.curve for each in observations]
    results = np.array([math.nan if each.result is None else each.result for each in curves])
    results = results.clip(-_LARGEST, _LARGEST)
    has_failed = np.array([each.has_failed for each in curves], bool)
    losses = np.tile(np.where(has_failed, math.inf, results), (3, 1))
    unfinished = np.isnan(losses[0]) & np.array([each.passed > 0 for each in curves], bool)
    if not unfinished.any() or not (units := _units_of_results(observations)):
        return losses
    # A prediction from the parameters would later pass for evidence that they matter.
    forecast = Forecast(curves, np.zeros((len(curves), 0)))
    unfinished &= forecast.is_known
    if unfinished.any():
        scores = forecast.mean + np.outer([0, -1, 1], np.sqrt(forecast.variance))
        slope, shift = units
        losses[:, unfinished] = (
            slope * forecast.loss_at(scores[:, unfinished]).clip(-_LARGEST, _LARGEST) + shift
        )
        # Ranks say little of how poor a poor trial is, so the forecast flatters it. Keeping the
        # gaps between trials errs the other way.
        reported = np.column_stack([[each.recent for each in curves], (results - shift) / slope])
        kept = slope * _with_gaps_kept(reported[~has_failed])[unfinished[~has_failed]] + shift
        losses[:, unfinished] = _halfway(losses[:, unfinished], kept, losses[0, ~has_failed])
    return losses


def _halfway(forecast: Array, other: Array, losses: Array) -> Array:
    """Moves the three rows of a forecast halfway to another, on a scale that damps poor losses."""
    lowest = np.nanmin(losses)
    above = losses[losses > lowest] - lowest
    if not len(above):
        return forecast
    unit = np.median(above)
    excess = forecast - lowest + unit
    ratio = np.sqrt((other - lowest).clip(0) + unit) / np.sqrt(excess[0])
    moved: Array = excess * ratio - unit + lowest
    return moved


def _with_gaps_kept(reported: Array) -> Array:
    """Each row's last loss, if it changes at each milestone as the rows that got there usually did.

    A row has NaN for the milestones that it did not get to.
    """
    reported = reported.clip(-_LARGEST, _LARGEST)
    losses: Array = reported[:, 0]
    for now, later in itertools.pairwise(reported.T):
        if (got_there := ~np.isnan(later)).any():
            losses = np.where(got_there, later, losses + np.median((later - now)[got_there]))
    return losses


def _units_of_results(observations: Sequence[Observation]) -> tuple[float, float] | None:
    """The slope and the shift from reported losses to results. None if nothing links the two."""
    complete = [each for each in observations if each.curve.result is not None]
    rows = [
        (each.curve.result, each.curve.last, each.curve.best[-1])
        for each in complete
        if each.trial.intermediate_values and math.isfinite(each.curve.last)
    ]
    results, last, best = np.array(rows).reshape(-1, 3).T
    if np.allclose(results, last, atol=0) or np.allclose(results, best, atol=0):
        return 1.0, 0.0
    if not (results.std() and last.std()) or np.corrcoef(results, last)[0, 1] < _LEAST_AGREEMENT:
        return None
    slope = results.std() / last.std()
    return slope, results.mean() - slope * last.mean()
