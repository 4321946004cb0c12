"""Measures how often `sweep explain` is right, on simulated sweeps of known truth.

    python benchmarks/explain.py [--sweeps 200] [--first 2000] [--cache FOLDER]

Every fifth sweep has a budget of 30x, and the others 10x. Every third is also run on pure noise,
and goes on to twice its budget. The constants were chosen on the seeds below 120.
"""

import argparse
from collections import defaultdict
from pathlib import Path

import numpy as np
from explain_tasks import Synthetic, sweep

from sweeper.analysis.effects import Effect, effects_of
from sweeper.search.points import count_choices, position_of

LARGE = 0.15


def best_of(trials):
    return min((trial for trial in trials if trial.values), key=lambda trial: trial.values)


def explained(task, trials):
    best = best_of(trials).number
    return effects_of(trials, task.space, minimize=True, max_step=task.length, best=best)


def importance(effect):
    return effect.importance.middle if effect.importance else 0.0


def on_signal(task, done):
    """Pairs of a figure's name and one observation of it."""
    effects = explained(task, done.trials)
    found, shares = effects.parameters, task.shares
    first, second = sorted(shares, key=shares.get, reverse=True)[:2]
    if shares[first] >= 2 * shares[second]:
        others = [importance(found[name]) for name in found if name != first]
        yield "the dominant parameter is first", importance(found[first]) > max(others)
    for name, effect in found.items():
        yield "the importance is `cannot tell`", effect.importance is None
        if name in task.idle:
            yield f"a parameter with no effect gets over {LARGE}", importance(effect) > LARGE
            yield "a parameter with no effect is said to matter", effect.matters
        elif effect.matters:
            yield from on_range(effect, task.best[name])
            low, high = effect.importance.low, effect.importance.high
            is_held = low - 0.01 <= shares[name] <= high + 0.01
            yield "the importance's interval holds the true share", is_held
    if done.doubled:
        before, after = (task.truth(best_of(each).params) for each in (done.trials, done.doubled))
        # Nobody has to take a new answer that is worse, so that counts as no gain.
        gain = max(before - after, 0)
        yield "the gain from more budget is `cannot tell`", effects.gain is None
        if not effects.gain:
            return
        holds = effects.gain.low <= gain <= effects.gain.high
        yield "the interval for more budget holds the truth", holds
        if gain:
            yield "  a gain above 0 is within it", holds
            yield "  a gain above 0 is above the estimate", gain > effects.gain.middle


def on_range(effect, best):
    """Only for a parameter that is said to matter. Any other keeps its whole range."""
    each, good = effect.distribution, effect.good
    if choices := count_choices(each):
        holds, width = best in good, len(good) / choices
    else:
        holds = good[0] * (1 - 1e-9) <= best <= good[1] * (1 + 1e-9)
        width = position_of(each, good[1]) - position_of(each, good[0])
        place = position_of(each, best)
        edge = "low" if place < 0.1 else "high" if place > 0.9 else None
        if effect.at_edge:
            yield (
                "a range that is called too narrow has its best in that tenth",
                (effect.at_edge == edge),
            )
        if edge:
            yield "a best in an outer tenth is pointed out", effect.at_edge == edge
    yield "the good range holds the true best", holds
    yield "  its share of the whole range", width


def on_noise(task, done):
    found = explained(task, done.trials).parameters.values()
    claims = (
        each.matters
        or importance(each) > LARGE
        or each.good != Effect.unknown(each.distribution).good
        for each in found
    )
    yield "pure noise yields a claim", any(claims)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--sweeps", type=int, default=200)
    parser.add_argument("--first", type=int, default=2000, help="the first seed")
    parser.add_argument(
        "--cache", type=Path, help="keeps the sweeps, to measure a changed analysis"
    )
    options = parser.parse_args()
    if options.cache:
        options.cache.mkdir(parents=True, exist_ok=True)
    figures = defaultdict(lambda: {10: [], 30: []})
    for seed in range(options.first, options.first + options.sweeps):
        trainings, is_third = 30 if seed % 5 == 4 else 10, seed % 3 == 0
        seen = [*on_signal(Synthetic(seed), sweep(seed, trainings, False, is_third, options.cache))]
        if is_third:
            noise = sweep(seed, trainings, True, False, options.cache)
            seen += on_noise(Synthetic(seed, is_noise=True), noise)
        for name, value in seen:
            figures[name][trainings].append(value)
    show(figures)


def show(figures):
    print(f"{'':62}{'all':>16}{'10x':>16}{'30x':>16}")
    for name, by_budget in figures.items():
        groups = by_budget[10] + by_budget[30], by_budget[10], by_budget[30]
        cells = (f"{np.mean(each):.1%} of {len(each)}" if each else "" for each in groups)
        print(f"{name:62}", *(f"{cell:>15}" for cell in cells))


if __name__ == "__main__":
    main()
