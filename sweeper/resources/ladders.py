"""The order in which a trial that runs out of memory tries to use less."""

from __future__ import annotations

from sweeper.study.record import Ladder, Rung


def next_rung(rung: Rung) -> Rung | None:
    """One step down the first ladder that has a step left, or None when none has."""
    for index, ladder in enumerate(rung):
        if ladder.position < len(ladder.options) - 1:
            return (*rung[:index], ladder.but(position=ladder.position + 1), *rung[index + 1 :])
    return None


def is_same_ladder(one: Ladder, other: Ladder) -> bool:
    return (one.kind, one.name, one.options) == (other.kind, other.name, other.options)


def needs_as_much(rung: Rung, known: Rung) -> bool:
    """Whether `rung` saves no more memory than `known` did, on any ladder that it has so far."""
    return len(rung) <= len(known) and all(map(_is_no_lower, rung, known))


def _is_no_lower(ladder: Ladder, known: Ladder) -> bool:
    if ladder.kind == known.kind == "micro_batch":
        # Each batch size has divisors of its own, so positions do not compare.
        return bool(ladder.value >= known.value)
    return is_same_ladder(ladder, known) and ladder.position <= known.position
