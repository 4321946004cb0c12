"""Proposes each point of a grid once. Optuna's own sampler repeats some when trials overlap."""

from __future__ import annotations

import itertools
import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from sweeper.config.grid import grid_point_of, grid_points, grid_size
from sweeper.config.settings import Settings
from sweeper.config.space import Choices, Space, real_values
from sweeper.scheduler import messages as m
from sweeper.scheduler import policy as p
from sweeper.scheduler.specs import SEARCH, TrialSpec

_MOST_COUNTED = 100_000


class GridPoints(p.Policy):
    """A point is taken once any trial has it, whichever policy or folder started that trial."""

    def __init__(
        self,
        settings: Settings,
        listed: Sequence[Mapping[str, Any]] | None,
        tried: Iterable[Mapping[str, Any]],
    ) -> None:
        """`listed` are the points of a `GridSampler`, which stand in place of the space's."""
        self._listed = listed
        self._tried = list(tried)
        self._follow(settings)

    def count_left(self) -> int:
        """For display. In a vast grid it is an estimate."""
        size = len(self._listed) if self._listed else grid_size(self._space)
        if size > _MOST_COUNTED:
            return size - len(self._taken)
        return sum(map(self._is_free, self._all_points()))

    def propose(self, sweep: p.Sweep) -> Iterator[TrialSpec]:
        yield from list(self._next.values())
        for point in filter(self._is_free, self._rest):
            yield self._next.setdefault(_key(point), TrialSpec("grid", point))

    def hear(self, news: p.News, sweep: p.Sweep) -> tuple[()]:
        if isinstance(news, m.Surveyed) and news.study == SEARCH:
            self._tried += news.new_params
            self._take(news.new_params)
        elif isinstance(news, m.Steered) and news.settings.space != self._settings.space:
            self._follow(news.settings)
        return ()

    def _follow(self, settings: Settings) -> None:
        self._settings = settings
        names = self._listed[0] if self._listed else ()
        self._space: Space = dict.fromkeys(names, Choices(())) or settings.space
        self._rest = self._all_points()
        self._next: dict[str, TrialSpec] = {}
        """The free points that have been taken from `_rest`."""
        self._taken: set[str] = set()
        self._take(self._tried)

    def _all_points(self) -> Iterator[Mapping[str, Any]]:
        settings = self._settings
        return itertools.filterfalse(
            lambda point: settings.requirements.first_unmet(real_values(settings.space, point)),
            self._listed or grid_points(self._space),
        )

    def _take(self, tried: Iterable[Mapping[str, Any]]) -> None:
        for params in tried:
            if (point := grid_point_of(self._space, params)) is not None:
                self._taken.add(key := _key(point))
                self._next.pop(key, None)

    def _is_free(self, point: Mapping[str, Any]) -> bool:
        return _key(point) not in self._taken


def _key(point: Mapping[str, Any]) -> str:
    numbers = {
        n: float(v) if isinstance(v, int) and abs(v) < 2**53 else v for n, v in point.items()
    }
    return json.dumps(numbers, sort_keys=True, default=repr)
