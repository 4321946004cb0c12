"""Parameters as positions from 0 to 1, which is how the model of the results sees them."""

from __future__ import annotations

import copy
import functools
import itertools
import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray
from optuna.distributions import (
    BaseDistribution,
    CategoricalDistribution,
    FloatDistribution,
    IntDistribution,
)

from sweeper.search.curves import Array

_MOST_LISTED = 20_000


def count_choices(distribution: BaseDistribution) -> int:
    """How many choices there are, or 0 for a range."""
    return len(distribution.choices) if isinstance(distribution, CategoricalDistribution) else 0


def _bounds(distribution: FloatDistribution | IntDistribution) -> tuple[float, float]:
    """The ends of a range on its own scale, wide enough to give the outer steps their share."""
    margin = (distribution.step or 0) / 2
    low, high = distribution.low - margin, distribution.high + margin
    return (math.log(low), math.log(high)) if distribution.log else (low, high)


def position_of(distribution: BaseDistribution, value: Any) -> float:
    """Where a value lies in its range or among its choices, from 0 to 1. NaN if it cannot."""
    try:
        if not isinstance(distribution, FloatDistribution | IntDistribution):
            return (distribution.to_internal_repr(value) + 0.5) / count_choices(distribution)
        low, high = _bounds(distribution)
        scaled = math.log(value) if distribution.log else float(value)
    except (ValueError, TypeError):
        return math.nan
    return (scaled - low) / (high - low) if high > low else 0.5


def value_at(distribution: BaseDistribution, position: float) -> Any:
    """The allowed value nearest to a position."""
    if not isinstance(distribution, FloatDistribution | IntDistribution):
        count = count_choices(distribution)
        return distribution.to_external_repr(min(int(position * count), count - 1))
    low, high = _bounds(distribution)
    value = low + position * (high - low)
    value = math.exp(value) if distribution.log else value
    if step := distribution.step:
        value = distribution.low + round((value - distribution.low) / step) * step
    return min(max(value, distribution.low), distribution.high)


def count_values(distribution: BaseDistribution) -> float:
    """How many values there are."""
    if isinstance(distribution, FloatDistribution | IntDistribution):
        width, step = distribution.high - distribution.low, distribution.step
        return round(width / step) + 1 if step else math.inf if width else 1
    return count_choices(distribution)


@dataclass(frozen=True)
class Point:
    """One trial's parameters. A range may depend on others, so each is placed within its own."""

    distributions: Mapping[str, BaseDistribution]
    positions: Mapping[str, float]

    @classmethod
    def of(
        cls,
        params: Mapping[str, Any],
        drawn_from: Mapping[str, BaseDistribution],
        ranges: Mapping[str, BaseDistribution] = {},
    ) -> Point:
        """`ranges` replace those that have changed since the trial was drawn."""
        distributions = {name: ranges.get(name, each) for name, each in drawn_from.items()}
        positions = {name: position_of(distributions[name], v) for name, v in params.items()}
        return cls(distributions, positions)


class Points:
    """The parameters that trials have had. A trial is a row of positions, NaN for one it lacks."""

    def __init__(self, points: Sequence[Point], is_whole: Sequence[bool] | None = None) -> None:
        """The points are in the order of their trials. `is_whole` says which of those have got far
        enough to have asked for all their parameters."""
        latest: dict[str, BaseDistribution] = {}
        for each in points:
            latest.update(each.distributions)
        self.names = [name for name, each in latest.items() if count_values(each) > 1]
        self.distributions = [latest[name] for name in self.names]
        self.is_choice = np.array([count_choices(each) > 0 for each in self.distributions], bool)
        rows = [[each.positions.get(n, math.nan) for n in self.names] for each in points]
        self.tried = np.array(rows).reshape(len(rows), len(self.names))
        self._discrete = [
            column
            for column, each in enumerate(self.distributions)
            if count_choices(each) or count_values(each) <= 32
        ]
        self._is_whole = is_whole

    def only(self, rows: NDArray[np.intp]) -> Points:
        """The same space, with some of its trials."""
        points = copy.copy(self)
        points.tried, points._conditions = self.tried[rows], self._conditions
        return points

    @functools.cached_property
    def _conditions(self) -> list[tuple[int, int, Array]]:
        """Each parameter that some trials lack, one that decides it, and its values for "lacks"."""
        rows = self.tried if self._is_whole is None else self.tried[np.array(self._is_whole, bool)]
        conditions = []
        lacks, values = np.isnan(rows), filled(rows, -1)
        for column in np.flatnonzero(lacks.any(axis=0)).tolist():
            deciding = [
                (len(off) + len(on), parent, off)
                for parent in self._discrete
                if parent < column
                and (on := set(values[~lacks[:, column], parent]))
                and (off := set(values[lacks[:, column], parent])).isdisjoint(on)
            ]
            if deciding:
                _, parent, off = min(deciding)
                conditions.append((column, parent, np.array(list(off)).round(9)))
        return conditions

    def as_run(self, candidates: Array) -> Array:
        """The rows that trials would have: on the steps, and without inactive parameters."""
        rows = candidates.copy()
        for column in self._discrete:
            each = self.distributions[column]
            if getattr(each, "log", False):
                rows[:, column] = [position_of(each, value_at(each, p)) for p in rows[:, column]]
            else:
                levels = count_values(each)
                rows[:, column] = (
                    (rows[:, column] * levels // 1).clip(0, levels - 1) + 0.5
                ) / levels
        for column, parent, off in self._conditions:
            rows[np.isin(filled(rows[:, parent], -1).round(9), off), column] = math.nan
        return rows

    def first_untried(self, candidates: Array, refused: Iterable[Array] = ()) -> Array | None:
        """The first candidate that repeats no trial, and none of the `refused` positions.

        Ranges can repeat too, since candidates beyond a range's end are moved onto it.
        """
        tried = set(map(tuple, filled(self.tried, -1).round(9).tolist()))
        tried.update(self._exact(self.as_run(row[None])[0]) for row in refused)
        rows = zip(candidates, self.as_run(candidates), strict=True)
        return next((each for each, row in rows if self._exact(row) not in tried), None)

    def _exact(self, row: Array) -> tuple[float, ...]:
        exact = [
            -1 if math.isnan(position) else position_of(each, value_at(each, position))
            for each, position in zip(self.distributions, row, strict=True)
        ]
        return tuple(np.round(exact, 9).tolist())

    def every_point(self) -> Array | None:
        """All the points of a small discrete space, or None for any other."""
        if not self.names or math.prod(map(count_values, self.distributions)) > _MOST_LISTED:
            return None
        return np.array(list(itertools.product(*map(_positions_in, self.distributions))))

    def features(self) -> Array:
        """The trials as vectors from the middle, whose distances are those of `distances`."""
        columns = [self.centred(self.tried)]
        for column in np.flatnonzero(self.is_choice):
            chosen = _positions_in(self.distributions[column])
            columns.append((np.abs(self.tried[:, [column]] - chosen) < 1e-9) / math.sqrt(8))
        return np.hstack(columns)

    def distances(self, rows: Array, others: Array) -> Array:
        """For each parameter, the squared distance from each row to each of the others."""
        first, second = filled(rows, 0.5).T.copy(), filled(others, 0.5).T.copy()
        squares = (first[:, :, None] - second[:, None, :]) ** 2
        # Two different choices are as far apart as the middle and the end of a range.
        squares[self.is_choice] = (squares[self.is_choice] > 0) / 4
        return squares

    def centred(self, rows: Array) -> Array:
        """The positions within ranges, from the middle."""
        return filled(rows[:, ~self.is_choice] - 0.5, 0)


def filled(rows: Array, lacking: float) -> Array:
    return np.where(np.isnan(rows), lacking, rows)


def _positions_in(distribution: BaseDistribution) -> list[float]:
    """Those of all the values of a discrete distribution."""
    count = int(count_values(distribution))
    if isinstance(distribution, IntDistribution) and distribution.log:
        return [position_of(distribution, distribution.low + index) for index in range(count)]
    return [(index + 0.5) / count for index in range(count)]
