"""Warns if the objective's code is not what the latest trial ran."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from sweeper.access.snapshot import TrialSnapshot
from sweeper.scheduler import messages as m
from sweeper.scheduler import policy as p
from sweeper.views.events import Notice


class EditedCode(p.Policy):
    """People edit while a sweep runs, so an edit only gives a warning."""

    def __init__(self, trials: Sequence[TrialSnapshot], version: str | None) -> None:
        sources = (trial.record.source for trial in reversed(trials) if trial.folder)
        self._known, self._version = next(filter(None, sources), version), version

    def hear(self, news: p.News, sweep: p.Sweep) -> Iterator[Notice]:
        if isinstance(news, m.Launched):
            self._version = news.source or self._version
        if self._known and self._version and self._known != self._version:
            yield Notice(
                "the objective's source has changed since the latest trial, so results may not be"
                " comparable; each trial records the version that it ran"
            )
        self._known = self._version
