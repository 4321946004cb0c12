"""Fits one surface to the trials of all sizes, whose lowest point moves along a line.

Near its lowest point the surface is a quadratic, with a level and a height for each size. Further
out it may be steeper on one side, and flatten. Losses are compared on a scale that is logarithmic
far from the best, with heavy tails, so a poor or diverged run says little about where the best is.
The uncertainty is that of a normal distribution around the most probable fit.
"""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np
from scipy.optimize import least_squares

from sweeper.search.curves import Array

# What is expected before any trial is seen. A parameter's own unit is its natural logarithm, or a
# quarter of its range if that is linear.
SLOPE = 0.7
"""The standard deviation of the exponent of a trend."""
SCATTER = 0.15
"""How far a size's best setting lies off the line."""
BEND = 0.04
"""How much the true trend bends, for each squared unit of size."""
SHIFT = 0.3
"""How far another choice moves a best setting."""
NOISE = 0.2
"""The error of one result, on the scale on which losses are compared."""
TAILS = 4
"""The degrees of freedom of that error."""
NEAR = 0.2
"""Up to this share of a size's median distance from its best loss, that scale is linear."""
WORST = 10.0
"""All losses that are more than this many such medians from the best count as equal."""
MISFIT = 1.2
"""Errors of neighbouring trials are alike, so the fit is this much less sure than it looks."""
BIAS = 0.05
"""However many trials there are, the surface's true shape may hide the best by this much."""
_BLOWN_UP = 300
"""Such a run is this many times as far from the best as the three nearest are."""
_ROUNDS = 6


@dataclass(frozen=True)
class Runs:
    """What the fit knows of the trials. Each of the first five arrays has a row for each trial."""

    group: Array
    """A column for each size, with 1 for the trial's own."""
    positions: Array
    """A column for each parameter: from 0 to 1 within its range, or NaN if the trial lacks it."""
    other_choices: Array
    """A column for each choice that is not the best, with 1 if the trial has it."""
    losses: Array
    """Infinite for a trial that failed."""
    errors: Array
    """The standard deviation of a loss that is only predicted, or else 0."""
    sizes: Array
    """On the scale of the trend, and with a mean of 0."""
    widths: Array
    """The length of each parameter's range, in its own units."""


class Fit:
    """The best positions. Each method gives means and standard deviations, by parameter."""

    def __init__(self, runs: Runs) -> None:
        self._runs = runs
        count, sizes, others = len(runs.widths), len(runs.sizes), runs.other_choices.shape[1]
        by_size = [np.flatnonzero(column) for column in runs.group.T]
        bests = [rows[np.argsort(runs.losses[rows], kind="stable")[:3]] for rows in by_size]
        excess = runs.losses - runs.group @ [runs.losses[rows[0]] for rows in bests]
        units = runs.group @ [_usual(excess[rows]) for rows in by_size]
        excess = np.minimum(excess / units, WORST)
        self._seen = np.arcsinh(excess / NEAR)
        self._unsure = (runs.errors / units / np.hypot(NEAR, excess)) ** 2

        # The unknowns are fitted as multiples of these standard deviations. The first four place
        # the lowest point, the next four shape the surface, and the rest scale and lift it.
        self._priors = {
            "centre": np.full(count, 0.4),
            "slope": SLOPE / runs.widths,
            "scatter": np.tile(SCATTER / runs.widths, (sizes, 1)),
            "shift": np.tile(SHIFT / runs.widths, (others, 1)),
            "steepness": np.full(count, 1.2),
            "skew": np.full(count, 1.5),
            "mixing": np.full(count * (count - 1) // 2, 0.4),
            "growth": np.full(1, 0.3),
            "level": np.full(sizes, 0.5),
            "height": np.full(sizes, 0.6),
            "offset": np.full(others, 1.0),
        }
        ends = np.cumsum([each.size for each in self._priors.values()])
        self._slices = {
            name: slice(end - each.size, end)
            for (name, each), end in zip(self._priors.items(), ends, strict=True)
        }
        start = np.zeros(ends[-1])
        near = np.nan_to_num(runs.positions[np.concatenate(bests)] - 0.5)
        start[self._slices["centre"]] = np.median(near, axis=0) / self._priors["centre"]
        self._solve(start)

    def slopes(self) -> tuple[Array, Array]:
        return self._summary(self._parts(self._spread)["slope"])

    def at(self, size: float) -> tuple[Array, Array]:
        """For a size that was not tried, which may lie off the line as the others do."""
        parts, sizes = self._parts(self._spread), self._runs.sizes
        mean, deviation = self._summary(0.5 + parts["centre"] + parts["slope"] * size)
        bend = BEND * (size**2 - np.polyval(np.polyfit(sizes, sizes**2, 1), size))
        off_line = (self._priors["scatter"] ** 2).mean(axis=0) + (bend / self._runs.widths) ** 2
        return mean, np.sqrt(deviation**2 + off_line + (BIAS / self._runs.widths) ** 2)

    def _summary(self, values: Array) -> tuple[Array, Array]:
        return values[0], MISFIT * np.linalg.norm(values[1:] - values[0], axis=0)

    def _solve(self, unknowns: Array) -> None:
        """Fit, then estimate the noise and the scatter from what is left over, and fit again."""
        identity, first = np.eye(len(unknowns)), dict(self._priors)
        noise, weights = 4 * NOISE**2, np.ones(len(self._seen))

        def residuals(move: Array) -> Array:
            point = unknowns + move
            return np.append(self._misses(point[None])[0] * precision, point)

        def jacobian(move: Array) -> Array:
            point = unknowns + move
            misses = self._misses(np.vstack([point, point + 1e-6 * identity]))
            return np.vstack([((misses[1:] - misses[0]) * precision).T / 1e-6, identity])

        for rounds_left in reversed(range(_ROUNDS)):
            precision = np.sqrt(weights / (noise + self._unsure))
            # SciPy's first step is as long as the starting point, and 1 if that is 0.
            found = least_squares(residuals, 0 * unknowns, jacobian, ftol=3e-3, max_nfev=12)
            unknowns, count = unknowns + found.x, len(weights)
            root = np.linalg.inv(np.linalg.qr(found.jac, mode="r"))
            if not rounds_left:
                break
            leverage = ((found.jac[:count] @ root) ** 2).sum(axis=1)
            squares = (found.fun[:count] ** 2 + leverage) / weights
            weights = (TAILS + 1) / (TAILS + squares)
            share = noise / (noise + self._unsure)
            noise = (NOISE**2 + noise * (share * weights) @ squares) / (1 + share @ weights)
            for name in ("scatter", "shift"):
                rows, before = self._slices[name], self._priors[name]
                squares = (unknowns[rows] ** 2 + (root[rows] ** 2).sum(axis=1)).reshape(
                    before.shape
                )
                variance = (first[name] ** 2 + (squares * before**2).sum(axis=0)) / (
                    1 + len(before)
                )
                self._priors[name] = np.sqrt(variance)
                unknowns[rows] *= (before / self._priors[name]).ravel()
        self._spread = np.vstack([unknowns, unknowns + root.T])
        """The fit, and then one that is a standard deviation away in each direction."""

    def _parts(self, unknowns: Array) -> dict[str, Array]:
        """`unknowns` has a row for each of several fits, and so has each part."""
        return {
            name: unknowns[:, self._slices[name]].reshape(len(unknowns), *prior.shape) * prior
            for name, prior in self._priors.items()
        }

    def _lowest(self, parts: dict[str, Array]) -> Array:
        line = parts["centre"][:, None] + parts["slope"][:, None] * self._runs.sizes[:, None]
        lowest: Array = 0.5 + line + parts["scatter"]
        return lowest

    def _misses(self, unknowns: Array) -> Array:
        """By how much each of several fits misses each trial's loss."""
        runs, parts, count = self._runs, self._parts(unknowns), len(self._runs.widths)
        lowest = runs.group @ self._lowest(parts) + runs.other_choices @ parts["shift"]
        away = np.where(np.isnan(runs.positions), 0, runs.positions - lowest)
        away *= 4 * np.exp(parts["steepness"][:, None] + np.tanh(parts["skew"][:, None] * away))
        mixing = np.tile(np.eye(count), (len(unknowns), 1, 1))
        rows, columns = np.triu_indices(count, 1)
        mixing[:, rows, columns] = mixing[:, columns, rows] = parts["mixing"] / math.sqrt(
            count or 1
        )
        power = 0.8 * np.exp(parts["growth"])
        rise = np.expm1(power * np.log1p(((away @ mixing) ** 2).sum(axis=2))) / power
        excess = rise * (np.exp(parts["height"]) @ runs.group.T) + parts["level"] @ runs.group.T
        misses = np.arcsinh((excess + parts["offset"] @ runs.other_choices.T) / NEAR) - self._seen
        found: Array = np.where(
            self._seen < np.arcsinh(WORST / NEAR), misses, np.minimum(misses, 0)
        )
        return found


def _usual(excess: Array) -> float:
    """The median distance from the best loss, without runs that blew up, which may be most."""
    above = np.sort(excess[(excess > 0) & (excess < math.inf)])
    return float(np.median(above[above / _BLOWN_UP <= above[:3][-1]])) if len(above) else 1.0
