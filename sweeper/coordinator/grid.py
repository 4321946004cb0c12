"""Hands out each point of a grid once. Optuna's own sampler repeats some when trials overlap."""

from __future__ import annotations

import itertools
import json
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import optuna
from optuna.samplers import GridSampler

from sweeper.config.settings import Settings
from sweeper.study import internals

_MOST_COUNTED = 100_000


class Grid:
    def __init__(
        self,
        study: optuna.Study,
        names: Sequence[str],
        points: Callable[[], Iterable[Sequence[Any]]],
        size: int,
    ) -> None:
        self._size = size
        self._all_points = points
        self._study = study
        self._names = names
        self._points = iter(points())
        self._next: list[Sequence[Any]] = []
        self._taken: set[str] = set()
        self._trials_seen = 0

    def left(self, at_most: int) -> int:
        """How many points no trial has, whichever folder started it."""
        trials = self._study.get_trials(deepcopy=False)
        for trial in trials[self._trials_seen :]:
            params = trial.params | trial.system_attrs.get(internals.FIXED_PARAMS, {})
            if params.keys() >= set(self._names):
                self._taken.add(_key([params[name] for name in self._names]))
        self._trials_seen = len(trials)
        self._next = list(filter(self._is_free, self._next))
        missing = max(0, at_most - len(self._next))
        self._next += itertools.islice(filter(self._is_free, self._points), missing)
        return min(at_most, len(self._next))

    def count_left(self) -> int:
        """For display. In a vast grid it is an estimate."""
        self.left(0)
        if self._size > _MOST_COUNTED:
            return self._size - len(self._taken)
        return sum(map(self._is_free, self._all_points()))

    def take(self) -> dict[str, Any] | None:
        return dict(zip(self._names, self._next.pop(0), strict=True)) if self.left(1) else None

    def _is_free(self, point: Sequence[Any]) -> bool:
        return _key(point) not in self._taken


def grid_of(settings: Settings, study: optuna.Study) -> Grid | None:
    if isinstance(study.sampler, GridSampler):
        names, points = internals.grid_of(study.sampler)
        return Grid(study, names, lambda: points, len(points))
    if not settings.is_grid:
        return None
    axes = [dimension.points() or () for dimension in settings.space.values()]
    return Grid(study, list(settings.space), lambda: _product(axes), math.prod(map(len, axes)))


def _product(axes: Sequence[Sequence[Any]]) -> Iterator[tuple[Any, ...]]:
    """Unlike `itertools.product`, it does not first list each axis, which may be vast."""
    if not axes:
        yield ()
        return
    for value in axes[0]:
        yield from ((value, *rest) for rest in _product(axes[1:]))


def _key(point: Sequence[Any]) -> str:
    numbers = [float(v) if isinstance(v, int) and abs(v) < 2**53 else v for v in point]
    return json.dumps(numbers, sort_keys=True, default=repr)
