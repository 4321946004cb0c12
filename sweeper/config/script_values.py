"""Which parameters a trial can leave to the script, and which of them are its seed."""

from __future__ import annotations

import itertools
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from sweeper.config.expressions import needed_by, spelling_of
from sweeper.config.names import is_seed
from sweeper.config.settings import Settings
from sweeper.config.space import Space, draw_params
from sweeper_workers.command.config_file import read_config_file
from sweeper_workers.command.placeholders import name_behind, names_in


def seeds_among(params: Mapping[str, Any], command: Collection[str] | None) -> set[str]:
    """The whole numbers that are named like a seed, or are passed as in `--seed {run}`."""
    pairs = itertools.pairwise(part for each in command or () for part in each.split("=", 1))
    passed = {name for flag, value in pairs if is_seed(flag) for name in names_in(value)}
    return {n for n, value in params.items() if type(value) is int and (is_seed(n) or n in passed)}


def left_out_of_defaults(settings: Settings) -> tuple[list[str], list[str]]:
    """The parameters that take the script's own value, and those for which it has none.

    A seed and a parameter with a single value are in neither list, as drawing them is harmless.
    """
    space, defaults = settings.space, settings.defaults
    if not defaults:
        return [], []
    points = {name: each.points() for name, each in space.items()}
    first = {name: each[0] for name, each in points.items() if each}
    harmless = seeds_among(first, settings.command) | {
        n for n in first if len(points[n] or ()) == 1
    }
    left_out = space.keys() - defaults.keys() - harmless
    own = {name for name in left_out if _has_own_value(name, settings)}
    # A parameter that needs a drawn parent is left to the script too, if it can be.
    existing = draw_params(
        without(space, own), lambda name: defaults.get(name, first.get(name))
    ).keys()
    return [name for name in space if name in own], [name for name in existing if name in left_out]


def without(space: Space, names: Collection[str]) -> Space:
    """The space without these parameters, and without those that exist only beside them."""
    gone = set(names)
    while more := {name for name, each in space.items() if gone & each.when.keys()} - gone:
        gone |= more
    return {name: each for name, each in space.items() if name not in gone}


def _has_own_value(name: str, settings: Settings) -> bool:
    """Whether the script runs without being told this parameter, or any value derived from it."""
    if not settings.command:
        return settings.is_hydra
    if settings.wandb or name == settings.micro_batch_of:
        return False
    derived = settings.derived
    absent = {
        name,
        *(n for n, e in derived.items() if spelling_of(name) in needed_by([e], derived)),
    }
    texts = (*settings.command, *(metric.file or "" for metric in settings.metric))
    placeholders = {each for text in texts for each in names_in(text)}
    if absent & placeholders:
        return False
    if settings.base_config:
        config = read_config_file(Path(settings.base_config))
        if any(config.set(each, 1) for each in absent):
            return True
    flags = {name_behind(each, absent) for each in placeholders}
    return bool(absent & flags) or "overrides" in placeholders
