"""Reads the studies that `warm_start` names, and picks the parameters to try first."""

from __future__ import annotations

import itertools
import math
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from optuna.distributions import BaseDistribution, FloatDistribution

from sweeper.access.reading import read_study
from sweeper.access.snapshot import StudySnapshot
from sweeper.config.readers import Invalid
from sweeper.config.settings import Settings
from sweeper.config.space import Space
from sweeper.errors import ConfigError
from sweeper.search.observations import best_first, observe
from sweeper.search.points import position_of, value_at
from sweeper.study.record import real_params

FIRST = 4
"""How many of the earlier studies' best parameters are tried first."""


@dataclass
class WarmStart:
    first: list[dict[str, Any]] = field(default_factory=list)
    """Parameters to try before any are drawn. Those that they leave out are drawn."""
    warnings: list[str] = field(default_factory=list)


def warm_start_of(settings: Settings, cwd: Path) -> WarmStart:
    paths = [cwd / path for path in settings.warm_start]
    return read_warm_start(paths, settings.direction[0] == "minimize", settings.space)


def read_warm_start(paths: Sequence[Path], minimize: bool, space: Space) -> WarmStart:
    """Learn from study folders or their configs. `space` is empty if the objective defines it."""
    warm, earlier = WarmStart(), []
    for path in paths:
        study = _read_study(path, minimize)
        best = _best_params(study, minimize)
        names = {name for trial in study.trials for name in trial.drawn}
        if not best:
            warm.warnings.append(f"`warm_start`: {path} has no results yet, and is unused")
        elif space and names.isdisjoint(space):
            warm.warnings.append(
                f"`warm_start`: {path} has no parameter in common with this sweep, and is unused"
                f" (it has {_listed(names)}; this sweep has {_listed(set(space))})"
            )
        else:
            earlier.append([_as_drawn(space, params) for params in best])
    warm.first = first_to_try(earlier, {name: each.distribution for name, each in space.items()})
    return warm


def _best_params(study: StudySnapshot, minimize: bool) -> list[dict[str, Any]]:
    """The parameters of the better half of a study's trials, best first, without failures."""
    observations = observe([t.stored for t in study.trials], minimize, ranges=study.present_ranges)
    better = best_first(observations)[: math.ceil(len(observations) / 2)]
    return [real_params(each.trial) for each in better]


def first_to_try(
    earlier: Sequence[Sequence[Mapping[str, Any]]], space: Mapping[str, BaseDistribution]
) -> list[dict[str, Any]]:
    """The best of each study, then their second best, and so on, moved into the space."""
    first: list[dict[str, Any]] = []
    for params in itertools.chain.from_iterable(itertools.zip_longest(*earlier, fillvalue={})):
        moved = _move_into(space, params) if space else dict(params)
        if moved and moved not in first:
            first.append(moved)
        if len(first) == max(FIRST, len(earlier)):
            break
    return first


def _read_study(path: Path, minimize: bool) -> StudySnapshot:
    try:
        snapshot = read_study(path)
    except ConfigError as error:
        raise ConfigError(f"`warm_start`: {error}") from None
    direction = "minimize" if minimize else "maximize"
    if snapshot.directions != (direction,):
        raise ConfigError(
            f"`warm_start`: {path} was set to {' and '.join(snapshot.directions)}, but this sweep"
            f" is set to {direction}; name a study of the same metric, or correct `direction`"
        )
    return snapshot


def _as_drawn(space: Space, params: Mapping[str, Any]) -> dict[str, Any]:
    """What to draw for these real values. One that a W&B distribution never gives is left out."""
    drawn = {}
    for name, value in params.items():
        with suppress(Invalid):
            is_derived = name in space and space[name].is_derived
            drawn[name] = space[name].given(params).read(value) if is_derived else value
    return drawn


def _move_into(space: Mapping[str, BaseDistribution], params: Mapping[str, Any]) -> dict[str, Any]:
    """A number goes to the nearest allowed value. A choice that is gone is left out."""
    moved = {}
    for name, distribution in space.items():
        if name not in params or math.isnan(position := position_of(distribution, params[name])):
            continue
        value = params[name]
        is_continuous = isinstance(distribution, FloatDistribution) and not distribution.step
        keeps = is_continuous and isinstance(value, float) and 0 <= position <= 1
        moved[name] = value if keeps else value_at(distribution, position)
    return moved


def _listed(names: set[str]) -> str:
    return ", ".join(f"`{name}`" for name in sorted(names))
