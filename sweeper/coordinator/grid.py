"""Hands out each point of a grid once. Optuna's own sampler repeats some when trials overlap."""

from __future__ import annotations

import json
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import optuna
from optuna.samplers import GridSampler

from sweeper.config.settings import Settings
from sweeper.config.space import Choices, Space, grid_point_of, grid_points, grid_size
from sweeper.study import internals
from sweeper.study.record import is_doubted

_MOST_COUNTED = 100_000


class Grid:
    """The points of a grid that no trial has yet."""

    def __init__(
        self,
        study: optuna.Study,
        space: Space,
        points: Callable[[], Iterable[Mapping[str, Any]]],
        size: int,
    ) -> None:
        self._size = size
        self._all_points = points
        self._study = study
        self._space = space
        self._points = iter(points())
        self._next: dict[str, Mapping[str, Any]] = {}
        self._taken: set[str] = set()
        self._trials_seen = 0

    def left(self, at_most: int) -> int:
        """How many points no trial has, whichever folder started it."""
        trials = self._study.get_trials(deepcopy=False)
        for trial in trials[self._trials_seen :]:
            params = trial.params | internals.fixed_params(trial)
            if (point := grid_point_of(self._space, params)) is not None and not is_doubted(trial):
                self._taken.add(key := _key(point))
                self._next.pop(key, None)
        self._trials_seen = len(trials)
        free = filter(self._is_free, self._points)
        while len(self._next) < at_most and (new := next(free, None)) is not None:
            self._next[_key(new)] = new
        return min(at_most, len(self._next))

    def count_left(self) -> int:
        """For display. In a vast grid it is an estimate."""
        self.left(0)
        if self._size > _MOST_COUNTED:
            return self._size - len(self._taken)
        return sum(map(self._is_free, self._all_points()))

    def take(self) -> dict[str, Any] | None:
        return dict(self._next.pop(next(iter(self._next)))) if self.left(1) else None

    def _is_free(self, point: Mapping[str, Any]) -> bool:
        return _key(point) not in self._taken


def grid_of(settings: Settings, study: optuna.Study) -> Grid | None:
    if isinstance(study.sampler, GridSampler):
        names, points = internals.grid_of(study.sampler)
        listed = [dict(zip(names, point, strict=True)) for point in points]
        return Grid(study, dict.fromkeys(names, Choices(())), lambda: listed, len(listed))
    if not settings.is_grid:
        return None
    space = settings.space
    return Grid(study, space, lambda: grid_points(space), grid_size(space))


def _key(point: Mapping[str, Any]) -> str:
    numbers = {
        n: float(v) if isinstance(v, int) and abs(v) < 2**53 else v for n, v in point.items()
    }
    return json.dumps(numbers, sort_keys=True, default=repr)
