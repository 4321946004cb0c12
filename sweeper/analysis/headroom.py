"""How much better than a search's best trial the best settings near it may be.

A Bayesian regression fits a quadratic in the parameters to the results. The further a result is
behind the best, the less it need fit, so the fit is one of the optimum's neighbourhood. Each draw
from its posterior has a lowest point, which lies some way below its value at the best trial.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Collection, Sequence

import numpy as np

from sweeper.access.snapshot import TrialSnapshot
from sweeper.search.curves import Array
from sweeper.search.points import Point, Points, filled

DRAWS = 400
MISFITS = 0.05, 0.15, 0.4
"""By which share of its distance from the best a result may miss the quadratic."""
NOISES = 1.0, 2.0, 5.0
"""Results may scatter this many times as much as the seeds make them."""
SCALES = 1.0, 3.0
"""The size of the coefficients, in distances of a typical result from the best."""
REACH = 0.12
"""How far from the leading trials an optimum is looked for, as a share of each range."""
_LEADERS, _CANDIDATES, _MOST_TRIALS, _MOST_CROSSED = 5, 300, 100, 8


def headroom_draws(
    trials: Sequence[TrialSnapshot],
    best: TrialSnapshot,
    sign: int,
    fixed: Collection[str],
    noise: float,
) -> Array:
    """Draws of the best trial's true loss less the optimum's. `noise` is one run's deviation."""
    seen = sorted(_gaps(trials, best, sign), key=lambda each: (each[0] is not best, each[1]))
    if len(seen := seen[:_MOST_TRIALS]) < 2:
        return np.zeros(DRAWS)
    gaps, errors = np.array([each[1:] for each in seen]).T
    drawn = ({n: v for n, v in each.drawn.items() if n not in fixed} for each, *_ in seen)
    space = Points(
        [Point.of(d, t.stored.distributions) for d, (t, *_) in zip(drawn, seen, strict=True)]
    )
    unit = max(float(np.quantile(np.abs(gaps), 0.6)), noise)
    if not (space.names and unit):
        return np.zeros(DRAWS)
    generator = np.random.default_rng(0)
    rows = np.vstack([space.tried, space.as_run(_near_leaders(space, generator))])
    features, prior = _features(space, rows)
    gaps, errors, noise = gaps / unit, errors / unit, max(noise / unit, 0.005)

    known, fits = features[: len(gaps)], []
    for misfit, times, scale in itertools.product(MISFITS, NOISES, SCALES):
        variances = (times * noise) ** 2 + (misfit * gaps) ** 2 + errors**2
        scaled = known * scale / np.sqrt(variances)[:, None]
        residuals = (gaps - known @ prior * scale) / np.sqrt(variances)
        root = np.linalg.cholesky(scaled.T @ scaled + np.eye(len(prior)))
        whitened = np.linalg.solve(root, scaled.T @ residuals)
        surprise = residuals @ residuals - whitened @ whitened + np.log(variances).sum()
        fits.append((surprise / 2 + np.log(root.diagonal()).sum(), scale, root, whitened))
    weights = np.exp(min(fit[0] for fit in fits) - np.array([fit[0] for fit in fits]))
    draws = []
    for (_, scale, root, whitened), count in zip(
        fits, generator.multinomial(DRAWS, weights / weights.sum()), strict=True
    ):
        shifts = whitened[:, None] + generator.standard_normal((len(prior), count))
        losses = features @ (scale * (prior[:, None] + np.linalg.solve(root.T, shifts)))
        leading = np.vstack([losses[: min(_LEADERS, len(gaps))], losses[len(gaps) :]])
        draws.append(losses[0] - leading.min(axis=0))
    shuffled: Array = generator.permutation(np.concatenate(draws))
    return shuffled * unit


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
    """The terms of the quadratic around the first row, and the prior mean of their coefficients.

    Each term is scaled so that its coefficient has a prior deviation of 1.
    """
    offsets = space.centred(rows) - space.centred(rows[:1])
    terms = [(np.ones(len(rows)), 0.0)]
    terms += [(each, 0.0) for each in offsets.T]
    terms += [(4 * each**2, 1.0) for each in offsets.T]
    pairs = itertools.combinations(offsets.T[:_MOST_CROSSED], 2)
    terms += [(first * second, 0.0) for first, second in pairs]
    for column in filled(rows[:, space.is_choice], -1).T.round(9):
        terms += [((column == each) / 2, 0.5) for each in np.unique(column) if each != column[0]]
    columns, means = zip(*terms, strict=True)
    return np.array(columns).T, np.array(means)
