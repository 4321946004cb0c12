"""The `space` for the next sweep: narrowed to what is good, and widened at an edge."""

from __future__ import annotations

import json
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from decimal import ROUND_CEILING, ROUND_FLOOR, Decimal
from typing import Any

from sweeper.analysis.effects import Effect
from sweeper.config.script_values import seeds_among
from sweeper.config.space import Choices, Dimension, Floats, Integers, Space
from sweeper.formatting import printable


def next_space(
    space: Space, effects: Mapping[str, Effect], settings: Mapping[str, Any]
) -> dict[str, Dimension]:
    """It keeps every value that the rest of the config names, so that the config still loads."""
    named: dict[str, list[Any]] = {name: [] for name in space}
    for params in (settings.get("defaults") or {}, *(settings.get("enqueue") or ())):
        for name in named.keys() & params.keys():
            named[name].append(params[name])
    for dimension in space.values():
        for parent, values in dimension.when.items():
            named[parent] += values
    fixed = seeds_among(dict.fromkeys(space, 0), settings.get("command"))
    return {
        name: _changed(each, effects[name], named[name])
        if name in effects and effects[name].matters and name not in fixed
        else each
        for name, each in space.items()
    }


def _changed(dimension: Dimension, effect: Effect, named: Sequence[Any]) -> Dimension:
    if isinstance(dimension, Choices):
        good = [each for each in dimension.values if each in effect.good]
        kept = tuple(each for each in dimension.values if each in good or each in named)
        return replace(dimension, values=kept) if good else dimension
    if not isinstance(dimension, Floats | Integers):
        return dimension
    values = [*effect.good, *named]
    if effect.at_edge:
        values.append(further(effect.distribution, effect.at_edge))
    low, high = min(values), max(values)
    if dimension.step:
        # The steps of an earlier range may have been others.
        first, step = Decimal(str(dimension.low)), Decimal(str(dimension.step))
        low, high = (
            type(dimension.low)(first + round((Decimal(str(end)) - first) / step) * step)
            for end in (low, high)
        )
    return replace(dimension, low=low, high=high)


def further(bounds: Any, edge: str) -> Any:
    """A new end for a range, half its width further out. It is the old one if none makes sense.

    A number keeps its sign and a count stays above 0. A fraction stays below 1.
    """
    low, high, step = bounds.low, bounds.high, bounds.step
    end, way = (low, -1) if edge == "low" else (high, 1)
    if bounds.log:
        wanted = end * min(max(math.sqrt(high / low), 2), 10) ** way
    else:
        wanted = end + way * max((high - low) / 2, step or 0)
    limits = [0, 1] if isinstance(end, float) else [0]
    for limit in limits:
        if way * end <= way * limit <= way * wanted and (limit == 0 or low >= 0):
            wanted = (end + limit) / 2
    if step:
        wanted = end + way * step * math.ceil(abs(wanted - end) / step - 1e-9)
        if any(way * end <= way * limit <= way * wanted + 1e-9 * step for limit in limits):
            wanted -= way * step * (wanted != end)
        return round(wanted, 12)
    return end if wanted == end else rounded(wanted, min(abs(wanted - end), abs(wanted)), -way)


def rounded(value: float, scale: float, way: int) -> float:
    """The value rounded up (1) or down (-1), by less than a fifth of `scale`."""
    if not scale / 5:
        return value
    unit = Decimal(10) ** math.floor(math.log10(scale / 5))
    units = Decimal(f"{value:.14g}") / unit
    return float(units.to_integral_value(ROUND_CEILING if way > 0 else ROUND_FLOOR) * unit)


def space_lines(space: Space) -> Iterator[str]:
    """The space as a config spells it."""
    yield "space:"
    for name, dimension in space.items():
        plain = dimension.to_plain()
        # The way that the ends are written says their type, except for the integers 0 and 1.
        if isinstance(dimension, Floats | Integers) and (dimension.low, dimension.high) != (0, 1):
            del plain["type"]
        yield f"  {as_yaml(name)}: {as_yaml(plain)}"


def as_yaml(value: object) -> str:
    """JSON is YAML, and a word needs no quotes unless it would be read as something else."""
    if isinstance(value, Mapping):
        return "{" + ", ".join(f"{as_yaml(k)}: {as_yaml(v)}" for k, v in value.items()) + "}"
    if isinstance(value, list):
        return "[" + ", ".join(map(as_yaml, value)) + "]"
    is_word = isinstance(value, str) and value.replace(".", "_").isidentifier() and value[0] != "."
    if is_word and str(value).lower() not in ("null", "true", "false"):
        return str(value)
    return printable(json.dumps(value, ensure_ascii=False))
