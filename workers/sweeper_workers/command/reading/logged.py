"""Reads a metric from a script's calls to W&B. There is no I/O here."""

from __future__ import annotations

import re
from collections.abc import Collection, Sequence
from dataclasses import replace

from sweeper_workers.command.reading.held_out import HeldOutValues
from sweeper_workers.command.reading.late_evaluations import END_OF_TRAINING, LateEvaluations
from sweeper_workers.command.reading.misreadings import Misreadings, Setting
from sweeper_workers.command.reading.printed import Reading
from sweeper_workers.command.reading.scanning import Scanner
from sweeper_workers.command.wandb_agent import Entry
from sweeper_workers.protocol.job import Metric

_AGGREGATE = re.compile(r"\.(min|max|mean|first|last)$")


class LoggedMetric:
    """What one attempt has logged of one metric."""

    def __init__(self, metric: Metric, tuned: Collection[str], earlier: Sequence[Reading]) -> None:
        self.in_other_runs: dict[str, list[float]] = {}
        """By the id of each run that is not the sweep's own."""
        self.summary: float | None = None
        """What the script wrote to `wandb.summary` after it last logged the metric."""
        self.is_aggregate = False
        """Whether the values are W&B's running summary of another metric, such as `loss.min`."""
        self.first_opening: str | None = None
        self.late = LateEvaluations[Reading](metric.name, earlier)
        self._metric = metric
        quantity = metric.model_copy(update={"name": _AGGREGATE.sub("", metric.name)})
        self._held_out = HeldOutValues(quantity, tuned)
        self._by_opening: dict[str, list[float]] = {}
        """By each opening of the sweep's run. The last to log the metric comes last."""

    @property
    def values(self) -> list[float]:
        return next(reversed(self._by_opening.values()), [])

    def read(self, entry: Entry) -> list[Reading]:
        name, numbers = self._metric.name, entry.aggregates | entry.values
        if not entry.is_own:
            if name in numbers:
                self.in_other_runs.setdefault(entry.run, []).append(numbers[name])
            return []
        if self.first_opening is None:
            self.first_opening = entry.opening
        for other, value in entry.values.items():
            self._held_out.note(_as_line(other, value))
        found = self.late.end_training() if END_OF_TRAINING in numbers else []
        if name in numbers and entry.kind != "log":
            self.summary = numbers[name]
        elif name in numbers:
            self.is_aggregate, self.summary = name not in entry.values, None
            found += self.late.add(Reading(numbers[name], 0, "wandb.log", position=entry.position))
        return [self._count(reading, entry.opening) for reading in found]

    def _count(self, reading: Reading, opening: str) -> Reading:
        step = sum(map(len, self._by_opening.values()))
        self._by_opening[opening] = self._by_opening.pop(opening, [])
        self._by_opening[opening].append(reading.value)
        return replace(reading, step=step)

    def doubt(self, setting: Setting, *, at_end: bool) -> str | None:
        """Why the values may not be those that the user means, if they may not."""
        metric, openings = self._metric, self._by_opening
        if self._held_out.found and self.values:
            (match,) = Scanner(metric).scan(_as_line(metric.name, self.values[-1]))
            return Misreadings(metric).wrong_split(match, "training", self._held_out.found, setting)
        if not at_end or self.summary is not None:
            return None
        # A script that goes back to its first run, after those of the folds, logs the result there.
        if len(openings) > 1 and list(openings)[-1] != self.first_opening:
            ends = ", ".join(f"{values[-1]:g}" for values in openings.values())
            return (
                f"the script logs `{metric.name}` in {len(openings)} W&B runs that all have the"
                f" sweep's id:\n  they end with {ends}\n"
                "  Have the script give the result, such as their mean, after its last `wandb.log`:"
                f"\n    wandb.summary[{metric.name!r}] = result"
            )
        return self.late.doubt()


def _as_line(name: str, value: float) -> str:
    """A logged value is held to the same checks as a printed one."""
    return f"{name}={value:g}"
