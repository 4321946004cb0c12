"""How often confirmation's verdict is right, in simulated sweeps whose truth is known.

Run it as `python -m benchmarks.confirmation [SWEEPS]`. Each sweep has 20 trials on one seed, of
which the best 3 are confirmed on 5 seeds by the policy and the statistics that real sweeps use.
"""

from __future__ import annotations

import math
import random
import sys
from collections.abc import Callable
from dataclasses import dataclass

from sweeper.analysis.standings import ConfirmationPlan, ConfirmationState, Run, most_further_seeds

Noise = Callable[[random.Random], float]
"""Draws with a mean of 0, and a standard deviation of 1 unless its name says otherwise."""

TRIALS, TOP, SEEDS = 20, 3, 5
DEFAULTS = TRIALS


def normal(rng: random.Random) -> float:
    return rng.gauss(0, 1)


def exponential(rng: random.Random) -> float:
    return rng.expovariate(1) - 1


def lognormal(rng: random.Random) -> float:
    return (rng.lognormvariate(0, 1) - math.exp(0.5)) / math.sqrt(math.e * (math.e - 1))


def rounded(rng: random.Random) -> float:
    """As the accuracy on a small validation set is."""
    return round(rng.gauss(0, 0.96))


def scaled(noise: Noise, factor: float) -> Noise:
    return lambda rng: factor * noise(rng)


@dataclass(frozen=True)
class World:
    """The defaults have a true loss of 0, the good trials of `-gain`."""

    gain: float = 0
    good_trials: int = 0
    noise: Noise = normal
    noise_of_defaults: Noise | None = None
    has_defaults: bool = True
    top: int = TOP
    seeds: int = SEEDS
    loss_of_others: float = 0


@dataclass
class Rates:
    better: float = 0
    worse: float = 0
    covered: float = 0
    """How often the interval of the gain held the true gain."""
    runs: float = 0


def simulate(world: World, sweeps: int = 1000) -> Rates:
    rates = Rates()
    for sweep in range(sweeps):
        rng = random.Random(sweep)
        others = [world.loss_of_others] * (TRIALS - world.good_trials)
        truth = [*[-world.gain] * world.good_trials, *others, 0]
        searched = {number: truth[number] + world.noise(rng) for number in range(TRIALS)}
        further = most_further_seeds(world.top + world.has_defaults, world.seeds)
        plan = ConfirmationPlan(
            finalists=tuple(sorted(searched, key=searched.__getitem__)[: world.top]),
            defaults=DEFAULTS if world.has_defaults else None,
            seeds=tuple(range(world.seeds)),
            minimize=True,
            further_seeds=tuple(range(world.seeds, world.seeds + further)),
        )
        ended: dict[Run, float | None] = {}
        while missing := (state := ConfirmationState(plan, ended)).missing():
            # The policy looks after every run, and so does this from the third seed on.
            for run in [run for run in missing if run.seed < 2] or missing[:1]:
                noise = (run.candidate == DEFAULTS and world.noise_of_defaults) or world.noise
                ended[run] = truth[run.candidate] + noise(rng)
        result = state.result()
        assert result and result.against and result.comparison.gain
        low, high = result.comparison.gain.interval or (-math.inf, math.inf)
        true_gain = truth[result.against.number] - truth[result.winner.number]
        rates.better += (result.comparison.verdict == "better") / sweeps
        rates.worse += (result.comparison.verdict == "worse") / sweeps
        rates.covered += (low <= true_gain <= high) / sweeps
        rates.runs += len(ended) / sweeps
    return rates


WORLDS = {
    "pure noise": World(),
    "pure noise, no defaults": World(has_defaults=False),
    "exponential noise": World(noise=exponential),
    "log-normal noise": World(noise=lognormal),
    "noise in whole steps": World(noise=rounded),
    "defaults 3 times as noisy": World(noise_of_defaults=scaled(normal, 3)),
    "defaults a third as noisy": World(noise_of_defaults=scaled(normal, 1 / 3)),
    "only the defaults' noise is exponential": World(noise_of_defaults=exponential),
    "only the trials' noise is exponential": World(noise=exponential, noise_of_defaults=normal),
    "the same, and defaults a third as noisy": World(
        noise=exponential, noise_of_defaults=scaled(normal, 1 / 3)
    ),
    "the same, with one finalist": World(
        noise=exponential, noise_of_defaults=scaled(normal, 1 / 3), top=1
    ),
    "pure noise, one finalist": World(top=1),
    "pure noise, 12 seeds": World(seeds=12),
    "every trial loses 10": World(loss_of_others=10),
    "one trial gains 2, the others lose 5": World(2, 1, loss_of_others=5),
    "one trial gains 0, the others lose 5": World(0, 1, loss_of_others=5),
    "one trial gains 1": World(1, 1),
    "one trial gains 3": World(3, 1),
    "one trial gains 3, no defaults": World(3, 1, has_defaults=False),
    "one trial gains 3, log-normal noise": World(3, 1, lognormal),
    "five trials gain 3": World(3, 5),
    "one trial gains 10": World(10, 1),
}

if __name__ == "__main__":
    for name, world in WORLDS.items():
        found = simulate(world, *map(int, sys.argv[1:]))
        print(
            f"{name:42} better {found.better:6.1%}  worse {found.worse:6.1%}"
            f"  covered {found.covered:6.1%}  runs {found.runs:.1f}"
        )
