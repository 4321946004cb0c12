"""Finds the changed settings that a stored study cannot take, and words each as old and new."""

from __future__ import annotations

import json
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

from optuna.distributions import (
    BaseDistribution,
    CategoricalDistribution,
    check_distribution_compatibility,
)
from optuna.trial import FrozenTrial

from sweeper.config.plain import plain
from sweeper.config.readers import Invalid
from sweeper.config.settings import Trait, keys_that
from sweeper.config.space import Dimension
from sweeper.config.space_readers import read_dimension
from sweeper_workers.command.placeholders import names_in

HOLD_NEW_CHOICES = ("folder", "database", "memory")
"""The kinds of storage in which a parameter's choices can change."""
_OF_THE_TRIAL = re.compile(r"\b(trial_dir|trial_number|seed)\b")


def changed_dimensions(
    trials: Iterable[FrozenTrial],
    space: Mapping[str, Dimension],
    holds_choices: bool,
    spell: Callable[[str, Any], str] = lambda _, value: json.dumps(value),
) -> Iterator[str]:
    first = _first_drawn(trials)
    for name, dimension in space.items():
        if name in first and not can_follow(first[name], dimension.distribution, holds_choices):
            key, old, new = f"space.{name}", _spelled(first[name]), plain(dimension)
            yield f"{key}: was {spell(key, old)}, is now {spell(key, new)}"


def changed_distribution(
    trials: Iterable[FrozenTrial], name: str, new: BaseDistribution, holds_choices: bool
) -> str | None:
    """Like `changed_dimensions`, for a parameter that an objective suggests."""
    old = _first_drawn(trials).get(name)
    if old is None or can_follow(old, new, holds_choices):
        return None
    return _change(name, _spelled(old), _spelled(new))


def _first_drawn(trials: Iterable[FrozenTrial]) -> dict[str, BaseDistribution]:
    """Optuna holds each parameter to the kind and scale that it was first drawn with."""
    first: dict[str, BaseDistribution] = {}
    for trial in trials:
        first = trial.distributions | first
    return first


def can_follow(old: BaseDistribution, new: BaseDistribution, holds_choices: bool) -> bool:
    """Whether a study can hold both distributions under one name."""
    if holds_choices and all(isinstance(each, CategoricalDistribution) for each in (old, new)):
        return True
    try:
        check_distribution_compatibility(old, new)
    except ValueError:
        return False
    return True


def changed_programs(
    old: Mapping[str, Any], new: Mapping[str, Any], *, after_doubt: bool = False
) -> Iterator[str]:
    """What may make completed results incomparable. Both are settings in their plain form.

    After a doubt, the trials may be given their own folders and seeds, which changes no result.
    """
    for key in keys_that(Trait.DECIDES_RESULTS):
        before, after = old.get(key), new.get(key)
        # As text, since NaN differs from itself, and 1 does not differ from true.
        if len({json.dumps(each or None, sort_keys=True) for each in (before, after)}) > 1 and not (
            after_doubt and _only_mends(key, before, after)
        ):
            yield _change(key, before, after)


def _only_mends(key: str, old: Any, new: Any) -> bool:
    if key == "metric" and old and new:
        return [each | {"file": None} for each in old] == [each | {"file": None} for each in new]
    if key == "command" and old and new:
        before, after = _options(old), _options(new)
        uses = {(name, " ".join(names_in(name + value))) for name, value in after - before}
    elif key == "derived":
        before, after = (
            {(n, json.dumps(v)) for n, v in (each or {}).items()} for each in (old, new)
        )
        uses = after - before
    else:
        return False
    mended = {name for name, used in uses if _OF_THE_TRIAL.search(used)}
    return all(name in mended for name, _ in before ^ after)


def _options(arguments: Sequence[str]) -> set[tuple[str, str]]:
    """Each flag or key with its value. Any other argument has no value."""
    options: list[tuple[str, str]] = []
    for argument in arguments:
        name, _, value = argument.partition("=")
        last, its_value = options[-1] if options else ("", "")
        if last.startswith("-") and not (its_value or argument.startswith(("--", "{--"))):
            options[-1] = last, argument
        else:
            options.append((name, value))
    return set(options)


def _spelled(distribution: BaseDistribution) -> Any:
    try:
        return plain(read_dimension(distribution))
    except Invalid:
        return str(distribution)


def _change(key: str, old: Any, new: Any) -> str:
    return f"{key}: was {json.dumps(old)}, is now {json.dumps(new)}"
