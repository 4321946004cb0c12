"""Proposes the trials whose parameters were chosen beforehand."""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from sweeper.scheduler import messages as m
from sweeper.scheduler import policy as p
from sweeper.scheduler.specs import SEARCH, TrialSpec
from sweeper.study.record import spelled


class ListedTrials(p.Policy):
    """Proposes each of some specs until it has become a trial."""

    def __init__(self, specs: Iterable[TrialSpec]) -> None:
        self.specs = list(specs)

    def propose(self, sweep: p.Sweep) -> list[TrialSpec]:
        return self.specs

    def hear(self, news: p.News, sweep: p.Sweep) -> Iterable[p.Order]:
        if isinstance(news, p.TrialCreated) and news.spec in self.specs:
            self.specs.remove(news.spec)
        return ()


def once_each(
    wanted: Mapping[str, Iterable[Mapping[str, Any]]], stored: Iterable[Mapping[str, Any]]
) -> ListedTrials:
    """For `enqueue` and `warm_start`: the parameters, by purpose, that no trial was fixed to."""
    there, specs = Counter(map(spelled, stored)), []
    for purpose, listed in wanted.items():
        for params in listed:
            there[spelled(params)] -= 1
            specs += [TrialSpec(purpose, params)] * (there[spelled(params)] < 0)
    return ListedTrials(specs)


class WaitingTrials(p.Policy):
    """Proposes the trials that `study.enqueue_trial` has put into Optuna's own queue."""

    def __init__(self) -> None:
        self._waiting = 0

    def propose(self, sweep: p.Sweep) -> Iterator[TrialSpec]:
        return itertools.repeat(TrialSpec("enqueued", is_waiting=True), self._waiting)

    def hear(self, news: p.News, sweep: p.Sweep) -> tuple[()]:
        if isinstance(news, m.Surveyed) and news.study == SEARCH:
            self._waiting = news.waiting
        return ()
