"""Finds the changed settings that a stored study cannot take, and words each as old and new."""

from __future__ import annotations

import json
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

from optuna.distributions import (
    BaseDistribution,
    CategoricalDistribution,
    check_distribution_compatibility,
)

from sweeper.config.plain import plain
from sweeper.config.readers import Invalid
from sweeper.config.settings import Trait, keys_that
from sweeper.config.space import Dimension
from sweeper.config.space_readers import read_dimension

HOLD_NEW_CHOICES = ("folder", "database", "memory")
"""The kinds of storage in which a parameter's choices can change."""


def changed_directions(old: Sequence[str], new: Sequence[str]) -> Iterator[str]:
    if tuple(old) != tuple(new):
        yield f"direction: was {', '.join(old)}, is now {', '.join(new)}"


def changed_dimensions(
    drawn: Iterable[Mapping[str, BaseDistribution]],
    space: Mapping[str, Dimension],
    holds_choices: bool,
    spell: Callable[[str, Any], str] = lambda _, value: json.dumps(value),
) -> Iterator[str]:
    wanted = {name: dimension.distribution for name, dimension in space.items()}
    for name, first in _conflicts(drawn, wanted, holds_choices):
        key = f"space.{name}"
        yield f"{key}: was {spell(key, _spelled(first))}, is now {spell(key, plain(space[name]))}"


def changed_distributions(
    drawn: Iterable[Mapping[str, BaseDistribution]],
    wanted: Mapping[str, BaseDistribution],
    holds_choices: bool,
) -> Iterator[str]:
    """Like `changed_dimensions`, for what an objective suggests."""
    for name, first in _conflicts(drawn, wanted, holds_choices):
        yield _change(name, _spelled(first), _spelled(wanted[name]))


def _conflicts(
    drawn: Iterable[Mapping[str, BaseDistribution]],
    wanted: Mapping[str, BaseDistribution],
    holds_choices: bool,
) -> Iterator[tuple[str, BaseDistribution]]:
    """Optuna holds each parameter to the kind and scale that it was first drawn with."""
    first: dict[str, BaseDistribution] = {}
    for distributions in drawn:
        first = {**distributions, **first}
    for name in filter(first.__contains__, wanted):
        if not can_follow(first[name], wanted[name], holds_choices):
            yield name, first[name]


def can_follow(old: BaseDistribution, new: BaseDistribution, holds_choices: bool) -> bool:
    """Whether a study can hold both distributions under one name."""
    if holds_choices and all(isinstance(each, CategoricalDistribution) for each in (old, new)):
        return True
    try:
        check_distribution_compatibility(old, new)
    except ValueError:
        return False
    return True


def changed_programs(old: Mapping[str, Any], new: Mapping[str, Any]) -> Iterator[str]:
    """What may make completed results incomparable. Both are settings in their plain form."""
    for key in keys_that(Trait.DECIDES_RESULTS):
        # As text, since NaN differs from itself, and 1 does not differ from true.
        if len({json.dumps(each.get(key) or None, sort_keys=True) for each in (old, new)}) > 1:
            yield _change(key, old.get(key), new.get(key))


def _spelled(distribution: BaseDistribution) -> Any:
    try:
        return plain(read_dimension(distribution))
    except Invalid:
        return str(distribution)


def _change(key: str, old: Any, new: Any) -> str:
    return f"{key}: was {json.dumps(old)}, is now {json.dumps(new)}"
