"""Finds what a script prints under a name like the metric's, and what the user may have meant."""

from __future__ import annotations

import difflib
import re
from collections.abc import Collection, Iterable

from sweeper_workers.command.line_kinds import PREAMBLE, SPLIT_IN_NAME, Context
from sweeper_workers.command.scanning import NAME_START, SPLITS, Match, Scanner
from sweeper_workers.protocol.job import Metric

_MAX_SPELLINGS = 8
_LIKENESS = 0.85
_SPELLINGS = {r"\b(?:valid|eval|dev\b)[a-z]*": "val", r"\baccuracy\b": "acc"}


class HeldOutValues:
    """Looks for the metric's quantity on a validation or test split, such as `val_loss` for `loss`.

    A name that says its split, and a pattern, are the user's own choice.
    """

    def __init__(self, metric: Metric, tuned: Collection[str]) -> None:
        """`tuned` has the names of all the study's metrics."""
        self.found: dict[str, Match] = {}
        """An example for each name."""
        self._known = {metric.name, *tuned}
        self._is_chosen = bool(metric.pattern or SPLIT_IN_NAME.search(metric.name.lower()))
        self._name = metric.name.lower()
        self._spelling = re.compile(
            rf"(?i){NAME_START}(?:(?:{SPLITS})[_/.-])?{re.escape(metric.name)}"
            rf"(?:[_/.-](?:{SPLITS}|epoch))?(?![\w/])"
        )
        self._scanners: dict[str, Scanner] = {}

    def note(self, line: str, heading: str) -> None:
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


def misspelt_in(output: str, name: str, names: Iterable[str]) -> str | None:
    """The printed name that `name` is meant to be. `names` are those that were printed with `=`.

    A trial that gave up before its evaluation has printed only training values, so those are left
    out.
    """
    words = r"[\W_]".join(map(re.escape, re.split(r"[\W_]", name)))
    spellings = re.findall(rf"(?i){NAME_START}{words}(?![\w/])", output)
    for other in closest_names(name, [*spellings, *names]):
        scanner = Scanner(Metric(name=other))
        matches = (match for line in output.splitlines() for match in scanner.scan(line))
        contexts = (Context.of(match, other) for match in matches)
        if any(each.split != "train" and not each.labels & PREAMBLE for each in contexts):
            return other
    return None


def closest_names(name: str, names: Iterable[str]) -> list[str]:
    """Those that differ only in case, in punctuation, by a usual abbreviation or by a typo."""

    def plain(text: str) -> str:
        text = re.sub(r"[\W_]+", " ", text.lower())
        for spelling, short in _SPELLINGS.items():
            text = re.sub(spelling, short, text)
        return text.strip()

    def likeness(other: str) -> float:
        if plain(other) == plain(name):
            return 1
        marks = [re.findall(r"\d+|train|test|val", plain(each)) for each in (name, other)]
        ratio = difflib.SequenceMatcher(None, name.lower(), other.lower()).ratio()
        return ratio if marks[0] == marks[1] else 0

    found = {other: likeness(other) for other in dict.fromkeys(names) if other != name}
    return sorted((each for each in found if found[each] >= _LIKENESS), key=lambda n: -found[n])
