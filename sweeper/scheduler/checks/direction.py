"""Checks that a named metric is searched in the direction in which it gets better."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence

from sweeper.access.snapshot import TrialSnapshot
from sweeper.config.names import Direction, direction_of
from sweeper.config.settings import Settings
from sweeper.errors import Doubt
from sweeper.formatting import show_value
from sweeper.scheduler import messages as m
from sweeper.scheduler import policy as p
from sweeper.scheduler.specs import SEARCH, TrialId
from sweeper.scheduler.states import Attempt
from sweeper_workers.protocol.messages import NameMetric

_POINTS = 20
_CLEAR_LEAD = 3
"""Once this many more curves have fallen than climbed, no further one is looked at."""


def trend_of(values: Sequence[float]) -> int:
    """-1 for a curve that clearly falls, 1 for one that climbs, and otherwise 0.

    Only its first half counts, since a model may overfit later. Of all pairs of points there, three
    in four must agree.
    """
    finite = list(filter(math.isfinite, values))
    early = finite[: max(3, len(finite) // 2)]
    pairs = list(itertools.combinations(early[:: len(early) // _POINTS + 1], 2))
    lead = sum((later > first) - (later < first) for first, later in pairs)
    return (lead > 0) - (lead < 0) if 2 * abs(lead) >= len(pairs) else 0


class DirectionCheck(p.Policy):
    """Without `direction`, a metric is minimized only if its name or its curve says so.

    Until the first result has shown that, no trial is stopped early.
    """

    def __init__(
        self, settings: Settings, trials: Sequence[TrialSnapshot], *, spelling: str, prunes: bool
    ) -> None:
        """`spelling` is how this user would write a direction, with `{}` for its value."""
        self._direction, self._spelling, self._prunes = settings.direction[0], spelling, prunes
        own = [trial for trial in trials if trial.folder and trial.values]
        # A study from before this check keeps its direction.
        is_old = any(trial.record.version < 3 for trial in own)
        self._is_assumed = "direction" not in settings.given and self._direction == "minimize"
        self._is_assumed &= not is_old
        self._lead = -sum(trend_of(_curve_of(trial)) for trial in own)
        """How many more curves have fallen than climbed."""
        self._has_fallen = self._lead > 0
        self._name: str | None = None
        """The metric, if only its curve can tell."""
        if self._is_assumed and settings.metric and not direction_of(settings.metric[0].name):
            self._name = settings.metric[0].name

    def judge(self, attempt: Attempt, sweep: p.Sweep) -> p.Judgement | None:
        return p.Judgement.GO_ON if self._name and not self._has_fallen else None

    def hear(self, news: p.News, sweep: p.Sweep) -> Iterator[m.Failed]:
        match news:
            case p.Asked(Attempt(trial=trial), NameMetric(name=name)) if trial:
                if trial.id.study == SEARCH:
                    yield from map(m.Failed, self._check_name(name, trial.id))
            case m.TrialStored(id, stored) if self._name and id.study == SEARCH and stored.values:
                if self._lead < _CLEAR_LEAD:
                    yield from map(m.Failed, self._check_curve(id, _curve_of(stored)))

    def _check_name(self, name: str, id: TrialId) -> Iterator[Doubt]:
        """The objective returns what it likes, so a callback's metric settles no direction."""
        named = direction_of(name)
        if not named and self._is_assumed:
            self._name = name
        elif named and named != self._direction and (self._is_assumed or self._prunes):
            better = "More" if named == "maximize" else "Less"
            told = (
                f"{id} reports `{name}`, but the study is to {self._direction}\n"
                f"{better} of it is better. If the objective returns it, set\n"
                f"  {self._line(named)}\n"
                "Otherwise give SweeperCallback a metric that gets better as the result does."
            )
            yield Doubt(told, [id], is_of_direction=self._is_assumed)

    def _check_curve(self, id: TrialId, values: Sequence[float]) -> Iterator[Doubt]:
        self._lead -= (trend := trend_of(values))
        self._has_fallen |= trend < 0
        if self._has_fallen and self._lead >= 0:
            return  # One training that diverges does not outweigh one that went well.
        seen = "neither its name nor its curve says whether more is better"
        if trend > 0:
            seen = f"it climbed from {show_value(values[0])} to {show_value(max(values))} in {id}"
        told = (
            f"`{self._name}` has no `direction`, and {seen}\nSet one of these:\n"
            f"  {self._line('maximize')}\n  {self._line('minimize')}"
        )
        yield Doubt(told, spares_running=True, is_of_direction=True)

    def _line(self, direction: Direction) -> str:
        return self._spelling.format(direction)


def _curve_of(trial: TrialSnapshot) -> list[float]:
    return [value for _, value in sorted(trial.reports.items())]
