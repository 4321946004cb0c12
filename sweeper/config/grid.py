"""The points of a space that a grid runs."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any

from sweeper.config.readers import Invalid
from sweeper.config.space import Space, draw_params, exists, parents_first


def grid_points(space: Space) -> Iterator[dict[str, Any]]:
    """Each distinct point once. No axis is listed beforehand, as one may be vast."""
    names = parents_first(space)

    def extend(point: dict[str, Any], index: int) -> Iterator[dict[str, Any]]:
        if index == len(names):
            yield point
        elif exists(space, name := names[index], point):
            for value in space[name].given(point).points() or ():
                yield from extend(point | {name: value}, index + 1)
        else:
            yield from extend(point, index + 1)

    return extend({}, 0)


def grid_size(space: Space) -> int:
    """How many points `grid_points` gives, without listing them."""
    names = parents_first(space)

    def count(names: list[str], drawn: dict[str, Any]) -> int:
        """Branches only at a parent, and there on the values that a `when` names."""
        parents = {parent for name in names for parent in space[name].when}
        live = [name for name in names if exists(space, name, drawn)]
        if (name := next((name for name in live if name in parents), None)) is None:
            return math.prod(len(space[name].given(drawn).points() or ()) for name in live)
        dimension, rest = space[name], [other for other in names if other != name]
        named: list[Any] = []
        for value in (value for other in rest for value in space[other].when.get(name, ())):
            with suppress(Invalid):  # The search for one value of `compare` lacks the others.
                dimension.read(value)
                named += [] if value in named else [value]
        others = len(dimension.points() or ()) - len(named)
        branches = (count(rest, drawn | {name: dimension.read(value)}) for value in named)
        return sum(branches) + (others and others * count(rest, drawn))

    return count(names, {})


def grid_point_of(space: Space, params: Mapping[str, Any]) -> dict[str, Any] | None:
    """The point of the grid that a trial has taken. None if the trial lacks a parameter of it."""
    with suppress(KeyError, TypeError):
        return draw_params(space, params.__getitem__)
    return None
