"""Which of a search's trials is truly best, and how much better the settings near it may be.

A Bayesian regression fits a bowl to the results: a quadratic in the parameters that may be steeper
on one side, and may level off. The further a result is behind the best, the less it need fit, so
the fit is one of the optimum's neighbourhood. Each draw from its posterior has a lowest point,
which lies some way below its value at a trial.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Collection, Mapping, Sequence

import numpy as np
from optuna.distributions import BaseDistribution

from sweeper.access.snapshot import TrialSnapshot
from sweeper.search.curves import Array
from sweeper.search.points import Point, Points, filled

DRAWS = 400
MISFITS = 0.05, 0.15, 0.4
"""By which share of its distance from the best a result may miss the bowl."""
NOISES = 1.0, 2.0, 5.0
"""Results may scatter this many times as much as the seeds make them."""
SCATTERS = 0.002, 0.01, 0.03, 0.1, 0.3
"""Their scatter until the seeds have shown it, in distances of a typical result from the best."""
SCALES = 1.0, 3.0
"""The size of the coefficients, in the same unit."""
FLATTENINGS = 0.0, 0.6
"""At a typical result, a quadratic would be steeper than the loss by this share."""
SKEW = 2.5
"""How much a parameter's curvature may differ between its sides, where 4 is a usual curvature."""
HIDDEN = 0.2
"""However well the bowl fits, a dip of about this share of the scatter may have gone unseen."""
REACH = 0.12
"""How far from the leading trials an optimum is looked for, as a share of each range."""
_LEADERS, _CANDIDATES, _MOST_TRIALS, _MOST_CROSSED = 5, 300, 100, 8


class Bowl:
    """The fit to one search. It averages over all the shapes above, by how well each one fits."""

    def __init__(
        self,
        trials: Sequence[TrialSnapshot],
        best: TrialSnapshot,
        sign: int,
        fixed: Collection[str],
        ranges: Mapping[str, BaseDistribution],
        noise: float | None,
    ) -> None:
        """`best` has the best single run. `noise` is one run's deviation, if that is known."""
        self.losses: dict[int, float] = {}
        """By trial number, the expected loss less the best run's. Empty if nothing can be fit."""
        seen = sorted(_gaps(trials, best, sign), key=lambda each: (each[0] is not best, each[1]))
        if len(seen := seen[:_MOST_TRIALS]) < 2:
            return
        gaps, errors = np.array([each[1:] for each in seen]).T
        points = []
        for trial, *_ in seen:
            tuned = {name: value for name, value in trial.drawn.items() if name not in fixed}
            points.append(Point.of(tuned, trial.stored.distributions, ranges))
        self._space = Points(points)
        self._unit = unit = max(float(np.quantile(np.abs(gaps), 0.6)), noise or 0)
        if self._space.names and unit:
            scatters = [times * max((noise or 0) / unit, 0.005) for times in NOISES]
            losses = self._fit(gaps / unit, errors / unit, SCATTERS if noise is None else scatters)
            self.losses = {t.number: unit * x for (t, *_), x in zip(seen, losses, strict=True)}

    def headroom(self, trial: TrialSnapshot) -> Array:
        """Draws of the trial's true loss less the optimum's."""
        if not self.losses:
            return np.zeros(DRAWS)
        generator, space = np.random.default_rng(0), self._space
        own = [*self.losses].index(trial.number) if trial.number in self.losses else 0
        near = space.as_run(_near_leaders(space, generator))
        features, _ = _features(
            space, np.vstack([space.tried[[own]], space.tried[:_LEADERS], near])
        )
        draws = []
        for shape, count in enumerate(generator.multinomial(DRAWS, self._weights)):
            shifts = generator.standard_normal((count, features.shape[1])) @ self._roots[shape]
            losses = _flattened((self._means[shape] + shifts) @ features.T, self._flattening[shape])
            hidden = HIDDEN * self._scatter[shape] * generator.exponential(size=count)
            draws.append(losses[:, 0] - losses.min(axis=1) + hidden)
        shuffled: Array = generator.permutation(np.concatenate(draws))
        return shuffled * self._unit

    def _fit(self, gaps: Array, errors: Array, scatters: Sequence[float]) -> list[float]:
        """Returns the expected losses. The arrays that it keeps have a row for each shape."""
        shapes = np.array([*itertools.product(MISFITS, scatters, SCALES, FLATTENINGS)])
        misfit, self._scatter, scale, self._flattening = shapes.T[:, :, None]
        features, prior = _features(self._space, self._space.tried)
        variances = self._scatter**2 + (misfit * gaps) ** 2 + errors**2
        # Results are stretched to undo the flattening, and their errors with them.
        stretch = 1 + self._flattening * gaps.clip(0)
        deviations = np.sqrt(variances) * stretch
        scaled = features * (scale / deviations)[:, :, None]
        residuals = (gaps * (1 + stretch) / 2 - features @ prior * scale) / deviations
        roots = np.linalg.inv(
            np.linalg.cholesky(scaled.swapaxes(1, 2) @ scaled + np.eye(len(prior)))
        )
        whitened = np.einsum("sij,sj->si", roots, np.einsum("sti,st->si", scaled, residuals))
        surprise = (residuals**2 + np.log(variances)).sum(axis=1) - (whitened**2).sum(axis=1)
        evidence = np.log(roots.diagonal(axis1=1, axis2=2)).sum(axis=1) - surprise / 2
        weights = np.exp(evidence - evidence.max())
        self._weights, self._roots = weights / weights.sum(), roots * scale[:, :, None]
        self._means = scale * prior + np.einsum("sij,si->sj", self._roots, whitened)
        expected = self._weights @ _flattened(self._means @ features.T, self._flattening)
        return [float(each) for each in expected]


def _flattened(stretched: Array, flattening: Array) -> Array:
    losses: Array = 2 * stretched / (1 + np.sqrt(1 + 2 * flattening * stretched.clip(0)))
    return losses


def _gaps(
    trials: Sequence[TrialSnapshot], best: TrialSnapshot, sign: int
) -> list[tuple[TrialSnapshot, float, float]]:
    """How far each trial is behind the best, and how unsure that is beyond a run's noise.

    One that was stopped early is as far behind as it was then. The complete trials show how much
    such a lead changes by the end.
    """
    assert best.values
    complete = [
        (t, sign * (t.values[0] - best.values[0])) for t in trials if t.values and t.feasible
    ]
    found = [(trial, gap, 0.0) for trial, gap in complete]
    for trial in trials:
        step = trial.last_step
        if trial.values or trial.outcome.is_failure or step is None or step not in best.reports:
            continue
        changes = [
            abs(sign * (each.reports[step] - best.reports[step]) - gap)
            for each, gap in complete
            if step in each.reports and each is not best
        ]
        if changes:
            gap = sign * (trial.reports[step] - best.reports[step])
            found.append((trial, gap, math.hypot(1.5 * float(np.median(changes)), 0.3 * gap)))
    return [each for each in found if abs(each[1]) < 1e150 and each[2] < 1e150]


def _near_leaders(space: Points, generator: np.random.Generator) -> Array:
    leaders = filled(space.tried[:_LEADERS], 0.5)
    first, second = leaders[generator.integers(len(leaders), size=(2, _CANDIDATES))]
    mixed = np.where(generator.random(first.shape) < 0.5, first, second)
    moved: Array = mixed + REACH * generator.uniform(-1, 1, mixed.shape) * ~space.is_choice
    return moved.clip(0, 1)


def _features(space: Points, rows: Array) -> tuple[Array, Array]:
    """The terms of the bowl around the best run, and the prior mean of their coefficients.

    Each term is scaled so that its coefficient has a prior deviation of 1.
    """
    offsets = space.centred(rows) - space.centred(space.tried[:1])
    terms = [(np.ones(len(rows)), 0.0)]
    terms += [(each, 0.0) for each in offsets.T]
    terms += [(4 * each**2, 1.0) for each in offsets.T]
    terms += [(SKEW * each * np.abs(each), 0.0) for each in offsets.T]
    pairs = itertools.combinations(offsets.T[:_MOST_CROSSED], 2)
    terms += [(first * second, 0.0) for first, second in pairs]
    chosen, tried = (filled(x[:, space.is_choice], -1).T.round(9) for x in (rows, space.tried))
    for column, seen in zip(chosen, tried, strict=True):
        terms += [((column == each) / 2, 0.5) for each in np.unique(seen) if each != seen[0]]
    columns, means = zip(*terms, strict=True)
    return np.array(columns).T, np.array(means)
