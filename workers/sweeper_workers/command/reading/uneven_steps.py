"""Notices that a metric's values are counted as steps, although they come at uneven intervals.

A script for reinforcement learning prints a return after each episode, and a good agent's episodes
are longer. A `budget` that counted those values would not measure the training.
"""

from __future__ import annotations

import re
import statistics
from itertools import pairwise

from sweeper_workers.command.reading.misreadings import Setting
from sweeper_workers.command.reading.printed import Reading
from sweeper_workers.protocol.job import Metric

_OF_WORK = re.compile(r"(?i)(step|iter(ation)?|update|frame|sample|token)s?$")
_OF_A_LOOP = re.compile(r"(?i)(episode|epoch)s?$")
_STRIDES = 12
"""So many of the latest intervals are compared with as many of the first."""
_UNEVEN = 0.25
"""An interval is uneven if it differs from the median of the first ones by this share."""


class UnevenSteps:
    """Follows the counters that are printed in the lines of one metric."""

    def __init__(self, metric: Metric) -> None:
        self._metric = metric
        self._counts: dict[str, list[float]] | None = None
        """The first and latest values of each number that is in every line, and never fell."""

    def doubt(self, reading: Reading, setting: Setting) -> str | None:
        if self._metric.step or not reading.is_counted:
            return None
        now = reading.beside
        if self._counts is None:
            self._counts = {n: [] for n in now if _OF_WORK.search(n) or _OF_A_LOOP.search(n)}
        for name, counts in list(self._counts.items()):
            if name not in now or (counts and now[name] < counts[-1]):
                del self._counts[name]
            elif now[name] not in counts[-1:]:
                counts.append(now[name])
                del counts[_STRIDES + 1 : -_STRIDES - 1]
        work = {n: c for n, c in self._counts.items() if len(c) > _STRIDES and _OF_WORK.search(n)}
        # One even counter is enough, as of steps beside a number of tokens.
        if work and all(map(_is_uneven, work.values())):
            return self._explain(*work.popitem(), setting)
        return None

    def _explain(self, name: str, counts: list[float], setting: Setting) -> str:
        shown = ", ".join(f"{count:.10g}" for count in counts[-5:])
        text = [
            f"`budget` counts the values of `{self._metric.name}` as steps, but they come at uneven"
            f" intervals of `{name}` (..., {shown}):"
        ]
        for step in (name, *filter(_OF_A_LOOP.search, self._counts or ())):
            line = setting(self._metric.model_copy(update={"step": step}))
            text += [f"  if a training runs to a set `{step}`, make that `max_step`, and write"]
            text += [f"    {line}"]
        return "\n".join(text)


def _is_uneven(counts: list[float]) -> bool:
    """A few odd intervals are usual, as at the end of an epoch, and so is a change of pace."""
    strides = [after - before for before, after in pairwise(counts)]
    usual, latest = statistics.median(strides[:_STRIDES]), strides[-_STRIDES:]
    odd = {stride for stride in latest if abs(stride - usual) > _UNEVEN * usual}
    return len(odd) >= _STRIDES / 3
