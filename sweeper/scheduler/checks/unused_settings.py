"""Notices settings that had no effect on a trial, as when a parameter's name is misspelt."""

from __future__ import annotations

from collections.abc import Iterator

from sweeper.config.settings import Settings
from sweeper.scheduler import messages as m
from sweeper.scheduler import policy as p
from sweeper.scheduler.specs import SEARCH
from sweeper.views.events import Notice


class UnusedSettings(p.Policy):
    """Looks at each complete trial, and has one warning in a run for each unused setting."""

    def __init__(self, settings: Settings, *, has_pruner: bool) -> None:
        self._declared = settings.space.keys()
        self._undrawn_sizes = set(settings.memory_grows_with) - self._declared
        self._expects_reports = has_pruner and "pruner" in settings.given

    def hear(self, news: p.News, sweep: p.Sweep) -> Iterator[Notice]:
        if not isinstance(news, m.TrialStored):
            return
        id, trial = news.id, news.trial
        self._undrawn_sizes -= trial.drawn.keys()
        if not trial.values:
            return
        if id.study == SEARCH and (sizes := ", ".join(sorted(self._undrawn_sizes))):
            yield Notice(f"memory_grows_with: no trial so far has drawn {sizes}", key="sizes")
        for name in sorted(trial.fixed.keys() - trial.drawn.keys() - self._declared):
            told = f"{id} was to run with `{name}`, but never drew it; check the spelling"
            yield Notice(told, key=f"undrawn {name}")
        if self._expects_reports and id.study == SEARCH and not trial.reports:
            told = f"{id} reported no value with a step, so `pruner` had nothing to judge"
            yield Notice(told, key="idle pruner")
