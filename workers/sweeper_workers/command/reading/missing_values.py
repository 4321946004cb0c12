"""Says why a command gave no value for its metric, and which of its names the user may mean."""

from __future__ import annotations

import difflib
import re
from collections.abc import Collection, Iterable

from sweeper_workers.command.reading.line_kinds import PREAMBLE, Context
from sweeper_workers.command.reading.scanning import ASSIGNED, ESCAPES, NAME_START, NUMBER, Scanner
from sweeper_workers.protocol.job import Metric

MAX_NAMES = 12
_LIKENESS = 0.85
_SPELLINGS = {r"\b(?:valid|eval|dev\b)[a-z]*": "val", r"\baccuracy\b": "acc"}
_ANY_NAME = re.compile(rf"{NAME_START}([A-Za-z_][\w./-]{{0,60}}){ASSIGNED}{NUMBER}")


class MetricNotFound(Exception):
    """The command ended well, but gave no value for the metric."""

    __module__ = "builtins"  # A traceback then gives its name alone.


def never_logged(name: str, logged: Collection[str]) -> MetricNotFound:
    seen = ", ".join(list(logged)[:MAX_NAMES]) or "no numbers"
    if spaced := [other for other in logged if other.split() == name.split()]:
        seen = f"{spaced[0]!r}, with a stray space"
    return MetricNotFound(f"the script never logged {name} with wandb.log; it logged {seen}")


def never_printed(metric: Metric, output: str) -> MetricNotFound:
    sought = metric.pattern or f"{metric.name}=NUMBER or {metric.name}: NUMBER"
    return MetricNotFound(f"the command never printed {sought}; {describe_output(output)}")


def describe_output(output: str) -> str:
    if names := _names_with_numbers(output):
        return f"it printed values for {', '.join(names[-MAX_NAMES:])}"
    if lines := output.strip().splitlines():
        return f"its last line was {lines[-1][:100]!r}"
    return "it printed nothing"


def misspelt_in(output: str, name: str) -> str | None:
    """The printed name that `name` is meant to be.

    A trial that gave up before its evaluation has printed only training values, so those are left
    out.
    """
    row = name.rpartition("/")[2]  # Stable-Baselines3 prints `rollout/` in a row of its own.
    if row != name and re.search(rf"\| +{re.escape(row)} +\|", output):
        return row
    words = r"[\W_]".join(map(re.escape, re.split(r"[\W_]", name)))
    spellings = map(str.strip, re.findall(rf"(?i){NAME_START}{words}(?![\w/])", output))
    for other in closest_names(name, [*spellings, *_names_with_numbers(output)]):
        scanner = Scanner(Metric(name=other))
        matches = (match for line in output.splitlines() for match in scanner.scan(line))
        contexts = (Context.of(match, other) for match in matches)
        if any(each.split != "train" and not each.labels & PREAMBLE for each in contexts):
            return other
    return None


def closest_names(name: str, names: Iterable[str]) -> list[str]:
    """Those that differ only in case, punctuation or word order, or by an abbreviation or typo."""

    def plain(text: str) -> str:
        text = re.sub(r"[\W_]+", " ", text.lower())
        for spelling, short in _SPELLINGS.items():
            text = re.sub(spelling, short, text)
        return text.strip()

    def likeness(other: str) -> float:
        if sorted(plain(other).split()) == sorted(plain(name).split()):
            return 1
        marks = [re.findall(r"\d+|train|test|val", plain(each)) for each in (name, other)]
        ratio = difflib.SequenceMatcher(None, name.lower(), other.lower()).ratio()
        return ratio if marks[0] == marks[1] else 0

    found = {other: likeness(other) for other in dict.fromkeys(names) if other != name}
    return sorted((each for each in found if found[each] >= _LIKENESS), key=lambda n: -found[n])


def _names_with_numbers(output: str) -> list[str]:
    return list(dict.fromkeys(_ANY_NAME.findall(ESCAPES.sub("", output))))
