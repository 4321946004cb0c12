"""Notices that a script gives the metric's quantity for held-out data too, under another name."""

from __future__ import annotations

import re
from collections.abc import Collection

from sweeper_workers.command.reading.line_kinds import PREAMBLE, SPLIT_IN_NAME, Context
from sweeper_workers.command.reading.scanning import NAME_START, SPLITS, Match, Scanner
from sweeper_workers.protocol.job import Metric

_MAX_SPELLINGS = 8


class HeldOutValues:
    """Looks for the metric's quantity on a validation or test split, such as `val_loss` for `loss`.

    A name that says its split, and a pattern, are the user's own choice.
    """

    def __init__(self, metric: Metric, tuned: Collection[str]) -> None:
        """`tuned` has the names of all the study's metrics."""
        self.found: dict[str, Match] = {}
        """An example for each name."""
        self.of_validation: dict[str, Match] = {}
        """Those of them that are no test scores."""
        self._known = {metric.name, *tuned}
        self._is_chosen = bool(metric.pattern or SPLIT_IN_NAME.search(metric.name.lower()))
        self._name = metric.name.lower()
        self._spelling = re.compile(
            rf"(?i){NAME_START}(?:(?:{SPLITS})[_/.-])?{re.escape(metric.name)}"
            rf"(?:[_/.-](?:{SPLITS}|epoch))?(?![\w/])"
        )
        self._scanners: dict[str, Scanner] = {}

    def note(self, line: str, heading: str = "") -> None:
        if self._is_chosen:
            return
        for name in self._spelling.findall(line) if self._name in line.lower() else ():
            if name not in self._known and len(self._scanners) < _MAX_SPELLINGS:
                self._known.add(name)
                if "train" not in name.lower():
                    self._scanners[name] = Scanner(Metric(name=name), heading)
        for name, scanner in self._scanners.items():
            for match in () if name in self.found else scanner.scan(line):
                context = Context.of(match, name)
                is_held_out = context.split in ("val", "test") or SPLIT_IN_NAME.search(name.lower())
                if is_held_out and not context.labels & PREAMBLE:
                    self.found.setdefault(name, match)
                    if context.split != "test" and "test" not in name.lower():
                        self.of_validation.setdefault(name, match)
