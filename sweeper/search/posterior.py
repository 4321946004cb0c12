"""Joint samples of how the result depends on the parameters, given noisy trials.

The sampler's surface has a fixed noise level, so it finds a shape in anything. This Gaussian
process is a sum of one curve for each parameter and one term for each pair. A Markov chain runs
over which parameters have an effect at all, how large each is, the noise, and how far poor results
are compressed. The samples therefore carry the doubt about those too.
"""

from __future__ import annotations

import itertools
import math

import numpy as np
from numpy.polynomial.legendre import legvander
from scipy.linalg import lapack, solve_triangular

from sweeper.search.curves import Array
from sweeper.search.points import Points, count_choices, count_values

DEGREE = 12
"""A range's curve is a polynomial. Its first two terms are its trend, and the rest its detail."""
SIZE = math.log(0.3), 1.2
"""The mean and the standard deviation of the logarithm of an effect's size, if there is one."""
SHARED = np.array([(-1.2, 0.8), (-1.0, 0.8), (-1.5, 1.5), (-0.7, 0.8), (1.7, 1.5)])
"""The same for the size of the detail and of the pairs, for the noise, for the factor on the
predictions' errors, and for the loss above which losses are compressed."""
NO_EFFECT = 8.0
"""Beforehand, every number of parameters with an effect is equally likely, except that none at all
is this many times as likely."""
LEAST_NOISE = 2.5
"""Divided by the number of trials. Some curve goes exactly through any few points, by chance."""
SHARE_ERROR = 0.8
"""Predicted results are distorted alike, which more trials do not average out. So the logarithm of
each effect's variance is taken to be off by this much."""
FAILED_ERROR = 0.5
"""A failed trial counts as the worst result, give or take this many standard deviations."""
BLOWN_UP = 1000
"""Losses beyond a gap of this factor have blown up, and how large they are means nothing."""
MOST_PAIRED = 6
MOST_IN_CHAIN = 120
"""The chain sees this many trials, which keeps it quick. The samples are fitted to all."""
ROUNDS, WARM_UP, STATES, DRAWS = 200, 40, 40, 10


class Posterior:
    """Arrays have a column for each sample. A *level* is a compressed and standardized loss."""

    def __init__(self, space: Points, losses: Array) -> None:
        """`losses` are as from `estimate_losses`, without NaN, and not all equal."""
        self._space, self._random = space, np.random.default_rng(0)
        self._has_failed = np.isinf(losses[0])
        self._least_noise = max(LEAST_NOISE / losses.shape[1], 0.01)
        finite = losses[0, ~self._has_failed]
        self._lowest, high = finite.min(), np.quantile(finite, 0.9)
        above = np.sort(finite[finite > self._lowest] - self._lowest)
        upper = above[len(above) // 2 :]
        if len(gaps := np.flatnonzero(upper[1:] > BLOWN_UP * upper[:-1])):
            high = min(high, self._lowest + upper[gaps[0]])
        self._unit = float(np.median(above)) if len(above) else abs(self._lowest) or 1.0
        worst = min(finite.max(), high + 3 * max(high - self._lowest, self._unit))
        worst = max(worst, self._lowest + self._unit)
        self._excess = (np.minimum(losses, worst) - self._lowest) / self._unit

        count = len(space.names)
        bases = [self._basis(column, space.tried[:, column]) for column in range(count)]
        levels = self._levels(0.0)[0]
        fits = [np.linalg.lstsq(each[:, :3], levels, rcond=None)[0] for each in bases]
        strength = [(each[:, :3] @ fit).var() for each, fit in zip(bases, fits, strict=True)]
        paired = sorted(np.argsort(strength)[-MOST_PAIRED:].tolist())
        self._pairs = np.array(list(itertools.combinations(paired, 2)), int).reshape(-1, 2)
        blocks = self._blocks(space.tried)
        self._block_of = np.repeat(np.arange(len(blocks)), [each.shape[1] for each in blocks])

        states = self._run_chain(blocks)
        self.has_effect: Array = np.isfinite(states[:, :count]).mean(axis=0)
        """For each parameter, the probability that it changes the result at all."""
        self.any_has_effect = float(np.isfinite(states[:, :count]).any(axis=1).mean())
        features = np.hstack([np.ones((len(levels), 1)), *blocks])
        states = states[:: len(states) // STATES]
        self._weights = np.hstack([self._draw(features, state) for state in states])
        self._scales = np.repeat([self._levels(state[-1])[2] for state in states], DRAWS, axis=0).T
        self.noise: Array = np.repeat(np.exp(states[:, -3]) + self._least_noise, DRAWS)
        """The standard deviation of a complete trial's level."""

    def levels_at(self, rows: Array) -> Array:
        """The true level of each row of positions."""
        levels: Array = self._weights[0] + np.hstack(self._blocks(rows)) @ self._weights[1:]
        return levels

    def losses_of(self, levels: Array) -> Array:
        knee, mean, deviation = self._scales
        compressed = levels * deviation + mean
        excess = np.where(compressed > 0, np.expm1(compressed.clip(max=50)), compressed) * knee
        losses: Array = self._lowest + self._unit * excess
        return losses

    def shares(self) -> Array:
        """Each parameter's share of the variance of results over the space, noise included.

        What two parameters do together is split between them.
        """
        count = len(self._space.names)
        positions = (self._random.permuted(np.tile(np.arange(256), (count, 1)), axis=1) + 0.5) / 256
        rows = self._space.as_run(positions.T)
        weights = self._weights[1:]
        terms = [b @ weights[self._block_of == i] for i, b in enumerate(self._blocks(rows))]
        variances = np.array([(terms[i] + terms[count + i]).var(axis=0) for i in range(count)])
        for pair, term in zip(self._pairs, terms[2 * count :], strict=True):
            variances[pair] += term.var(axis=0) / 2
        variances *= self._random.lognormal(0, SHARE_ERROR, variances.shape)
        shares: Array = variances / (variances.sum(axis=0) + self.noise**2)
        return shares

    def _basis(self, column: int, positions: Array) -> Array:
        """Functions of one parameter that average 0, and are 0 for a trial that lacks it."""
        distribution, lacks = self._space.distributions[column], np.isnan(positions)
        positions = np.where(lacks, 0.5, positions)
        if choices := count_choices(distribution):
            basis = (np.eye(choices) - 1 / choices)[(positions * choices).astype(int)]
        else:
            degrees = np.arange(1, min(DEGREE, count_values(distribution) - 1) + 1)
            sizes = np.sqrt(2 * degrees + 1) * np.where(degrees < 3, 0.7, (3 / degrees) ** 1.5)
            basis = legvander(2 * positions - 1, len(degrees))[:, 1:] * sizes
        return np.where(lacks[:, None], 0.0, basis)

    def _blocks(self, rows: Array) -> list[Array]:
        """The features of each parameter's trend, then of its detail, and then of each pair."""
        bases = [self._basis(column, positions) for column, positions in enumerate(rows.T)]
        ends = [count_choices(each) or 2 for each in self._space.distributions]
        trends = [basis[:, :end] for basis, end in zip(bases, ends, strict=True)]
        details = [basis[:, end:] for basis, end in zip(bases, ends, strict=True)]
        pairs = (trends[a][:, :6, None] * trends[b][:, None, :6] for a, b in self._pairs)
        return [*trends, *details, *(each.reshape(len(rows), -1) for each in pairs)]

    def _levels(self, log_knee: float) -> tuple[Array, Array, tuple[float, float, float]]:
        """The trials' levels, the errors of those that are predicted, and the scale's constants."""
        knee = 0.2 + math.exp(log_knee)
        middle, low, high = np.log1p(self._excess.clip(0) / knee) + self._excess.clip(max=0) / knee
        mean, deviation = middle.mean(), middle.std()
        errors = (high - low) / (2 * deviation)
        return (middle - mean) / deviation, errors, (knee, mean, deviation)

    def _variances(self, state: Array, errors: Array) -> tuple[Array, Array]:
        """Those of each block's weights, and of each trial's noise."""
        values = np.exp(state)
        sizes, (detail, paired, noise, factor, _) = values[:-5], values[-5:]
        pairs = paired**2 * sizes[self._pairs[:, 0]] * sizes[self._pairs[:, 1]]
        of_trials = (noise + self._least_noise) ** 2 + (factor * errors) ** 2
        of_blocks = np.concatenate([sizes**2, (detail * sizes) ** 2, pairs])
        return of_blocks, of_trials + FAILED_ERROR**2 * self._has_failed

    def _run_chain(self, blocks: list[Array]) -> Array:
        """Metropolis steps. A state has each effect's log size, or -inf, and then `SHARED`."""
        random, count = self._random, len(self._space.names)
        seen = random.permutation(len(self._has_failed))[:MOST_IN_CHAIN]
        size = len(seen)
        kernels = np.array([(each[seen] @ each[seen].T).ravel() for each in blocks])
        means, deviations = np.vstack([[SIZE] * count, SHARED]).T
        scales: dict[float, tuple[Array, Array, float]] = {}

        def log_likelihood(state: Array) -> float:
            if state[-1] not in scales:
                levels, errors, (knee, _, deviation) = self._levels(state[-1])
                stretch = -np.log(deviation * (knee + self._excess[0, seen].clip(0))).sum()
                scales[state[-1]] = levels[seen], errors, stretch
            levels, errors, stretch = scales[state[-1]]
            of_blocks, of_trials = self._variances(state, errors)
            covariance = of_blocks @ kernels + 1
            covariance[:: size + 1] += of_trials[seen]
            factor, solved, _ = lapack.dposv(covariance.reshape(size, size).T, levels, lower=True)
            return float(stretch - np.log(factor.diagonal()).sum() - levels @ solved / 2)

        # It starts from pure noise, so that only evidence can lead it to an effect.
        state, states = means.copy(), []
        state[:count], state[-3] = -math.inf, 0.0
        likelihood = log_likelihood(state)
        for _ in range(ROUNDS):
            for index, (mean, deviation) in enumerate(zip(means, deviations, strict=True)):
                moved, old = state.copy(), state[index]
                if index < count and random.random() < 0.6:
                    others = int(np.isfinite(state[:count]).sum()) - (is_on := old > -math.inf)
                    moved[index] = -math.inf if is_on else random.normal(mean, deviation)
                    ratio = (others + 1) / (count - others) / (1 if others else NO_EFFECT)
                    odds = math.log(ratio) * (-1 if is_on else 1)
                elif old > -math.inf:
                    moved[index] = new = old + random.normal(0, random.uniform(0.2, 1.2))
                    odds = ((old - mean) ** 2 - (new - mean) ** 2) / (2 * deviation**2)
                else:
                    continue
                proposed = log_likelihood(moved)
                if proposed - likelihood + odds > -random.exponential():
                    state, likelihood = moved, proposed
            states.append(state)
        return np.array(states[WARM_UP:])

    def _draw(self, features: Array, state: Array) -> Array:
        """Weights for the features, whose first is the constant."""
        levels, errors, _ = self._levels(state[-1])
        of_blocks, of_trials = self._variances(state, errors)
        sizes = np.sqrt(np.append(1, of_blocks[self._block_of]))
        used, noise = sizes > 0, np.sqrt(of_trials)
        scaled = features[:, used] * sizes[used] / noise[:, None]
        factor = np.linalg.cholesky(scaled.T @ scaled + np.eye(used.sum()))
        half = solve_triangular(factor, scaled.T @ (levels / noise), lower=True)
        draws = half[:, None] + self._random.standard_normal((len(half), DRAWS))
        weights = np.zeros((len(sizes), DRAWS))
        weights[used] = solve_triangular(factor.T, draws) * sizes[used, None]
        return weights
