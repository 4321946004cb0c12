"""Each trial's result in the objective's own units, predicted for those that did not finish."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from sweeper.search.curves import Array, Curve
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
        # Ranks say little of how poor a poor trial is, so the forecast flatters it.
        least = _least_losses(curves, np.flatnonzero(unfinished).tolist(), slope)
        losses[:, unfinished] += (least - losses[0, unfinished]).clip(0)
    return losses


def _least_losses(curves: Sequence[Curve], rows: Sequence[int], most_kept: float) -> Array:
    """What these trials come to if they stay as far behind as complete trials have surely done."""
    complete = [each for each in curves if each.result is not None and each.passed]
    least = np.full(len(rows), -math.inf)
    passed = np.array([curves[row].passed for row in rows])
    own = np.array([curves[row].recent[curves[row].passed - 1] for row in rows])
    for count in set(passed.tolist()):
        pairs = np.array([(each.recent[count - 1], each.result) for each in complete]).reshape(
            -1, 2
        )
        early, final = pairs[(np.abs(pairs) < _LARGEST).all(axis=1)].T
        if len(early) > 2 and early.var() and final.var():
            fit = np.corrcoef(early, final)[0, 1]
            error = math.sqrt(max(1 - fit**2, 0) / (len(early) - 2))
            kept = min((fit - error) * final.std() / early.std(), most_kept)
            behind = (passed == count) & (own > early.mean()) & (kept > 0)
            least[behind] = final.mean() + kept * (own[behind].clip(max=_LARGEST) - early.mean())
    return least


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
