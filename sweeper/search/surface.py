"""How the result depends on the parameters, also where no trial has been."""

from __future__ import annotations

import math

import numpy as np
from scipy.linalg import lapack
from scipy.special import ndtri

from sweeper.search.curves import Array
from sweeper.search.forecast import Forecast
from sweeper.search.points import Points

LENGTH_SCALE = 0.7
"""Over this share of a range the score is expected to change, in a space of seven parameters."""
LINEAR = 0.3
"""The variance of the score's slope across a range."""
NOISE = 0.07
"""The variance of a complete trial's score. That of a prediction is larger."""
MOST_TRIALS = 200
"""The model sees the best and the latest trials, up to this many, which keeps a draw quick."""


def fit_to_forecast(space: Points, forecast: Forecast) -> Surface:
    """The surface of the ranks of the predicted results. Its best `points` come first."""
    known, half = np.flatnonzero(forecast.is_known), MOST_TRIALS // 2
    predicted, variance = forecast.cautious[known], forecast.variance[known]
    ordered = np.sort(predicted)
    ranks = (ordered.searchsorted(predicted, "left") + ordered.searchsorted(predicted, "right")) / 2
    scores = ndtri(ranks / len(known))
    doubt = np.minimum(variance / (np.minimum(predicted, 1).var() + 1e-6), 10)
    order = np.argsort(scores, kind="stable")
    kept = np.append(order[:half], np.sort(order[half:])[-half:])
    running = np.flatnonzero(~forecast.is_known)[-half:]
    noises = NOISE * (1 + np.append(doubt[kept], np.zeros(len(running))) / 2)
    return Surface(space.only(np.append(known[kept], running)), scores[kept], noises)


class Surface:
    """A Gaussian process over scores, with a Matérn 5/2 kernel on top of a linear trend.

    Trials beyond the scores are still running. They are taken to turn out as predicted, which
    removes the uncertainty that would draw other slots to the same place.
    """

    def __init__(self, space: Points, scores: Array, noise: Array) -> None:
        """`noise` has a variance for each trial."""
        self.points = space
        count, known = len(space.tried), len(scores)
        squares = space.distances(space.tried, space.tried).reshape(len(space.names), -1)
        centred = space.centred(space.tried)
        fixed = LINEAR * centred @ centred.T + np.diag(noise)
        usual = math.log(LENGTH_SCALE * math.sqrt(len(space.names) / 7))
        scales = np.full(len(space.names), usual)
        # A few steps up the likelihood shorten the length scales of the parameters that matter.
        for steps_left in range(3, -1, -1):
            self._weights = np.exp(-2 * scales)
            kernel, slope = _matern((self._weights @ squares).reshape(count, count))
            self._inverse = lapack.dtrtri(np.linalg.cholesky(kernel + fixed), lower=True)[0]
            inverse = self._inverse[:known]
            self._alpha = inverse.T @ (inverse[:, :known] @ scores)
            if steps_left:
                fit = np.outer(self._alpha, self._alpha) - inverse.T @ inverse
                gradient = self._weights * (squares @ (fit * slope).ravel()) / 2
                scales += ((gradient - 2 * (scales - usual)) / (2 + known / 12)).clip(-0.4, 0.4)
        self.log_likelihood = float(
            np.log(inverse.diagonal()).sum() - scores @ self._alpha[:known] / 2
        )

    def predict(self, rows: Array) -> tuple[Array, Array]:
        """The mean and the standard deviation of each row's score."""
        space, centred = self.points, self.points.centred(rows)
        kernel, _ = _matern(np.tensordot(self._weights, space.distances(space.tried, rows), 1))
        kernel += LINEAR * space.centred(space.tried) @ centred.T
        explained = ((self._inverse @ kernel) ** 2).sum(axis=0)
        variance = 1 + LINEAR * (centred**2).sum(axis=1) - explained
        return self._alpha @ kernel, np.sqrt(variance.clip(0))


def _matern(squares: Array) -> tuple[Array, Array]:
    """The kernel at these squared distances, and the factor that its derivatives share."""
    scaled = np.sqrt(5 * squares)
    decay = np.exp(-scaled)
    near = (1 + scaled) * decay
    return near + 5 / 3 * squares * decay, 5 / 3 * near
