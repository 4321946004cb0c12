"""Rates complete trials by all that the study shows, so that luck counts for less."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from sweeper.search.forecast import Forecast
from sweeper.search.observations import Observation
from sweeper.search.points import Points
from sweeper.search.surface import MOST_TRIALS, Surface

_NOISES = (0.02, 0.1, 0.3, 1.0)
_EVIDENCE_OF_NOISE = 3.0
"""Results are taken to be exact unless noise makes them this much more likely, as a logarithm."""


def rate(observations: Sequence[Observation]) -> dict[int, float]:
    """By trial number, how good its parameters are expected to be on other seeds. Lower is better.

    That is the end of its curve, smoothed as far as the curve is noisy. Where the results of like
    parameters disagree, those of the trials near it count too.
    """
    space = Points([each.point for each in observations])
    forecast = Forecast([each.curve for each in observations], space.features())
    complete = np.flatnonzero([each.curve.result is not None for each in observations])
    rows = complete[np.argsort(forecast.mean[complete], kind="stable")]
    scores, seen = forecast.mean[rows], space.only(rows[:MOST_TRIALS])
    if space.names and len(rows) and (spread := scores[:MOST_TRIALS].std()):
        scaled = (scores - scores[:MOST_TRIALS].mean())[:MOST_TRIALS] / spread
        exact, *noisy = (Surface(seen, scaled, np.full(len(scaled), noise)) for noise in _NOISES)
        likeliest = max(noisy, key=lambda surface: surface.log_likelihood)
        if likeliest.log_likelihood > exact.log_likelihood + _EVIDENCE_OF_NOISE:
            scores, _ = likeliest.predict(space.tried[rows])
    return {observations[row].number: float(s) for row, s in zip(rows, scores, strict=True)}
