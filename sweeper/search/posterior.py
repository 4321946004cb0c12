"""Joint samples of how the result depends on the parameters, given noisy trials.

The sampler's surface has a fixed noise level, so it finds a shape in anything. This Gaussian
process is a sum of one curve for each parameter and one term for each pair. Markov chains run
over which parameters have an effect at all, how large each is, the noise, and how far poor results
are compressed. The samples therefore carry the doubt about those too.
"""

from __future__ import annotations

import itertools
import math

import numpy as np
from numpy.polynomial.legendre import legvander

from sweeper.search.curves import Array
from sweeper.search.points import Points, count_choices, count_values

DEGREE = 12
"""A range's curve is a polynomial. Its first two terms are its trend, and the rest its detail."""
SIZE = math.log(0.3), 1.2
"""The mean and the standard deviation of the logarithm of an effect's size, if there is one."""
SHARED = np.array([(-1.2, 0.8), (-1.0, 0.8), (-1.5, 1.5), (-0.7, 0.8), (1.7, 1.5)])
"""The same for the size of the detail and of the pairs, for the noise, for the factor on the
predictions' errors, and for the loss above which losses are compressed."""
NO_EFFECT = 2.0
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
MOST_IN_CHAIN = 100
"""The chains see this many trials, which keeps them quick. The samples are fitted to all."""
ROUNDS, WARM_UP, STATES, DRAWS = 60, 20, 80, 5
CHAINS = 3, 12
"""The fewest and the most chains. A study of few trials leaves more doubt, and gets more."""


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
        levels = self._levels(np.zeros((1, 1)))[0][0]
        fits = [np.linalg.lstsq(each[:, :3], levels, rcond=None)[0] for each in bases]
        strength = [(each[:, :3] @ fit).var() for each, fit in zip(bases, fits, strict=True)]
        paired = sorted(np.argsort(strength)[-MOST_PAIRED:].tolist())
        self._pairs = np.array(list(itertools.combinations(paired, 2)), int).reshape(-1, 2)
        blocks = self._blocks(space.tried)
        self._block_of = np.repeat(np.arange(len(blocks)), [each.shape[1] for each in blocks])

        states = self._run_chains(blocks)
        self.has_effect: Array = np.isfinite(states[:, :count]).mean(axis=0)
        """For each parameter, the probability that it changes the result at all."""
        self.any_has_effect = float(np.isfinite(states[:, :count]).any(axis=1).mean())
        features = np.hstack([np.ones((len(levels), 1)), *blocks])
        states = self._random.choice(states, STATES, replace=False)
        levels, errors, scales = self._levels(states)
        by_state = zip(levels, *self._variances(states, errors), strict=True)
        self._weights = np.hstack([self._draw(features, *each) for each in by_state])
        self._scales = np.repeat(scales, DRAWS, axis=0).T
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

    def _levels(self, states: Array) -> tuple[Array, Array, Array]:
        """For each state: the trials' levels, their errors, and the constants of the scale."""
        knee, excess = 0.2 + np.exp(states[:, -1:]), self._excess[:, None]
        middle, low, high = np.log1p(excess.clip(0) / knee) + excess.clip(max=0) / knee
        mean, deviation = middle.mean(axis=1, keepdims=True), middle.std(axis=1, keepdims=True)
        errors = (high - low) / (2 * deviation)
        return (middle - mean) / deviation, errors, np.hstack([knee, mean, deviation])

    def _variances(self, states: Array, errors: Array) -> tuple[Array, Array]:
        """For each state, those of each block's weights, and of each trial's noise."""
        values = np.exp(states)
        sizes, (detail, paired, noise, factor, _) = values[:, :-5], values.T[-5:, :, None]
        pairs = paired**2 * sizes[:, self._pairs[:, 0]] * sizes[:, self._pairs[:, 1]]
        of_trials = (noise + self._least_noise) ** 2 + (factor * errors) ** 2
        of_blocks = np.concatenate([sizes**2, (detail * sizes) ** 2, pairs], axis=1)
        return of_blocks, of_trials + FAILED_ERROR**2 * self._has_failed

    def _run_chains(self, blocks: list[Array]) -> Array:
        """Metropolis steps. A state has each effect's log size, or -inf, and then `SHARED`."""
        random, count = self._random, len(self._space.names)
        seen = random.permutation(len(self._has_failed))[:MOST_IN_CHAIN]
        size = len(seen)
        chains = int(np.clip(300 // size, *CHAINS))
        kernels = np.array([(each[seen] @ each[seen].T).ravel() for each in blocks])
        # With the levels as a last row, one factorization also gives their whitened values.
        bordered = np.full((chains, size + 1, size + 1), 1e12)
        diagonal = bordered.reshape(chains, -1)[:, : -1 : size + 2]
        excess = self._excess[0, seen].clip(0)

        def log_likelihood(states: Array, levels: Array, errors: Array, scale: Array) -> Array:
            of_blocks, of_trials = self._variances(states, errors)
            bordered[:, :-1, :-1] = (of_blocks @ kernels + 1).reshape(chains, size, size)
            diagonal[:] += of_trials[:, seen]
            bordered[:, -1, :-1] = levels[:, seen]
            factor = np.linalg.cholesky(bordered)
            stretch = scale[:, 2:] * (scale[:, :1] + excess)
            terms = np.log(stretch * factor.diagonal(0, 1, 2)[:, :-1]) + factor[:, -1, :-1] ** 2 / 2
            total: Array = -terms.sum(axis=1)
            return total

        # A chain drops an effect that is not there much sooner than it finds one that is.
        states, kept = np.tile(np.append([SIZE[0]] * count, SHARED[:, 0]), (chains, 1)), []
        for _ in range(ROUNDS):
            levels = self._levels(states)
            likelihood = log_likelihood(states, *levels)
            for index in range(states.shape[1]):
                moved, odds = _propose(random, states, index)
                if index == states.shape[1] - 1:
                    levels = self._levels(moved)
                proposed = log_likelihood(moved, *levels)
                accepted = proposed - likelihood + odds > -random.exponential(size=chains)
                states = np.where(accepted[:, None], moved, states)
                likelihood = np.where(accepted, proposed, likelihood)
            kept.append(states)
        return np.vstack(kept[WARM_UP:])

    def _draw(self, features: Array, levels: Array, of_blocks: Array, of_trials: Array) -> Array:
        """Weights for the features, whose first is the constant, given one state's variances."""
        sizes = np.sqrt(np.append(1, of_blocks[self._block_of]))
        used, noise = sizes > 0, np.sqrt(of_trials)
        scaled = features[:, used] * sizes[used] / noise[:, None]
        precision = scaled.T @ scaled + np.eye(used.sum())
        luck = np.linalg.cholesky(precision) @ self._random.standard_normal((used.sum(), DRAWS))
        draws = np.linalg.solve(precision, (scaled.T @ (levels / noise))[:, None] + luck)
        weights = np.zeros((len(sizes), DRAWS))
        weights[used] = draws * sizes[used, None]
        return weights


def _propose(random: np.random.Generator, states: Array, index: int) -> tuple[Array, Array]:
    """Each state with a change at `index`, and the log odds for it apart from the likelihood."""
    moved, old = states.copy(), states[:, index]
    chains, count = len(states), states.shape[1] - len(SHARED)
    mean, deviation = SIZE if index < count else SHARED[index - count]
    is_on, move = old > -math.inf, random.random() if index < count else 1
    if move < 0.55:
        moved[:, index] = np.where(is_on, -math.inf, random.normal(mean, deviation, chains))
        # A large effect is rarely accepted or dropped unless the noise changes in the same step.
        redrawn = random.random(chains) < 0.4
        moved[redrawn, -3] = random.normal(SHARED[-3, 0], SHARED[-3, 1], redrawn.sum())
        others = np.isfinite(states[:, :count]).sum(axis=1) - is_on
        ratio = (others + 1) / (count - others) / np.where(others, 1, NO_EFFECT)
        return moved, np.log(ratio) * np.where(is_on, -1, 1)
    if move < 0.7:
        other = random.integers(count)
        moved[:, [index, other]] = states[:, [other, index]]
        return moved, np.zeros(chains)
    step = random.normal(0, random.uniform(0.2, 1.5), chains)
    moved[:, index] += step
    return moved, -step * (np.where(is_on, old - mean, 0) + step / 2) / deviation**2
