"""Proposes the trials of `sweep add`."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

from sweeper.config.readers import Invalid
from sweeper.config.settings import Settings
from sweeper.diagnosis import Verdict
from sweeper.scheduler import messages as m
from sweeper.scheduler import policy as p
from sweeper.scheduler.specs import TrialId, TrialSpec
from sweeper.study.record import ADDED, Outcome
from sweeper.study.wording import params_in_words
from sweeper.views.events import Notice

_WITHDRAWN = Verdict(Outcome.CANCELLED, reason="withdrawn by the user as it began")


class AddedTrials(p.Policy):
    """Added trials run even if the search has reached its limits, and are never paused."""

    def __init__(self, settings: Settings, added: Mapping[str, Mapping[str, Any]]) -> None:
        """`added` has the parameters of those that have not begun, by the id of their command."""
        self._begun: dict[str | None, TrialId] = {}
        self._follow(settings, added)

    def propose(self, sweep: p.Sweep) -> Iterator[TrialSpec]:
        return (spec for spec in self._specs if spec.key not in self._begun)

    def hear(self, news: p.News, sweep: p.Sweep) -> Iterator[p.Order]:
        if isinstance(news, p.TrialCreated) and news.spec.purpose == ADDED:
            self._begun[news.spec.key] = news.trial.id
        elif isinstance(news, m.Steered):
            self._follow(news.settings, news.added)
        elif not self._unfit:
            return
        # A trial may be withdrawn in the moment in which it is being created.
        for id in self._begun.keys() - self._added.keys():
            yield m.RuledOut(self._begun.pop(id), _WITHDRAWN)
        while self._unfit:
            told = f"the added trial {params_in_words(self._unfit.pop())} no longer fits `space`"
            yield Notice(f"{told}, and waits for a run in which it does")

    def _follow(self, settings: Settings, added: Mapping[str, Mapping[str, Any]]) -> None:
        self._added = added
        self._specs: list[TrialSpec] = []
        self._unfit: list[Mapping[str, Any]] = []
        for id in (id for id in added if id not in self._begun):
            try:
                params = settings.read_params(added[id])
                self._specs.append(TrialSpec(ADDED, params, id, may_pause=False, is_owed=True))
            except Invalid:
                self._unfit.append(added[id])
