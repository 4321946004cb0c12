"""Tells the kinds of line that carry a metric's name apart, and decides which values count.

A script may print one name for training and for validation, and it may repeat a value in a remark
or a summary. Repeats are left out. If several kinds of line are left with values of their own, only
the user can say which is meant.
"""

from __future__ import annotations

import math
import re
from collections import deque
from dataclasses import dataclass, replace

from sweeper_workers.command.reading.scanning import COUNTER, NEARBY, SPLITS, Match, is_same_value
from sweeper_workers.protocol.job import Metric

_MAX_KINDS = 50

_CLOSED_BAR = re.compile(r".*%\|.*?\[[\d:]+<[^\]]*\]")
_WORD = re.compile(r"(?<![\w./?-])[^\W\d]+(?:[./-][^\W\d]+)*(?![\w./-]*\d)\b")
_HAS_VALUE = re.compile(r"""['"]?[\s=:]+['"]?(?:[-+]?\.?\d|nan\b|inf\b)""")
QUALIFIER = re.compile(r"(?<![\w./=-])(?<![\d=] )(?!(?i:ep|e|it|rank)\d)([^\W\d][\w@-]*) $")
_PART = re.compile(r"\b(fold|class|seed|task|top|run)[\s:=#_]*(\d+)")
TOTAL = re.compile(r"(?<![\w./])\d+ ?/ ?(\d+)(?![\w./])")
_SPLIT = re.compile(rf"(?<![\w./-])(?:{SPLITS})(?![\w/-]|\.\w)")
SPLIT_IN_NAME = re.compile(rf"(?<![a-z])(?:{SPLITS})(?![a-z])")
_SPLIT_AFTER = re.compile(
    rf"""^%?\s*(?:[(\[]|on (?:the )?)({SPLITS})\b(?!\s*\w*[\s:=]+\d)"""
    rf"""|[=:]\s*['"]?({SPLITS})\b(?!\s*['"]?[=:\w])"""
)
_TRAINING_IS_OVER = re.compile(
    r"\b(?:after|of|finished|done) training|training (?:is )?(?:complete|finish|done|end|stop)\w*"
)


def _words(text: str) -> frozenset[str]:
    return frozenset(text.split())


_REMARKS = _words("new improved improvement save saved saving checkpoint model to with")
"""These mark a line of the series, or begin a remark about its latest value."""
PREAMBLE = _words(
    "args arguments config configuration hparams hyperparameters namespace options settings"
    " baseline before best initial loaded resumed resuming target"
)
"""A first line with one of these words comes before the series, if a series follows."""
_NEUTRAL = _words(
    "epoch epochs step steps iter iteration update batch global at of on the for and set data"
    " avg average mean overall final last result results summary done finished end"
    " info debug warning am pm nan inf mon tue wed thu fri sat sun"
    " jan feb mar apr may jun jul aug sep oct nov dec"
)
"""These do not make a value another quantity."""


@dataclass(frozen=True)
class Context:
    """What a line says around the metric's name, in lower case."""

    split: str
    """`train`, `val`, `test` or nothing."""
    words: frozenset[str]
    """All the words before the name."""
    labels: frozenset[str]
    """The words that may make the value another quantity, such as `aux` or `teacher`."""
    names: frozenset[str]
    """The names of the other values before the name."""
    counters: dict[str, int]
    part: tuple[str, ...]
    """Such as `("fold", "2")`."""
    is_qualified: bool
    """Whether a label stands directly before the name."""
    is_second: bool
    """Whether the name has an earlier value in the same line."""

    @classmethod
    def of(cls, match: Match, name: str) -> Context:
        name, start = name.lower(), max(0, match.name_at - NEARBY)
        before = match.line[start : match.name_at].lower()
        after = match.line[match.number[1] : match.number[1] + NEARBY].lower()
        # What is printed while a progress bar is drawn lands at the end of the bar's line.
        if bar := _CLOSED_BAR.match(before):
            before = before[bar.end() :]
        before = _TRAINING_IS_OVER.sub("", before)
        found = list(_WORD.finditer(before))
        words = frozenset(word[0] for word in found)
        names = {word[0] for word in found if _HAS_VALUE.match(before, word.end())}
        counters = {key: int(n[:18]) for key, n in COUNTER.findall(f"{before} {after}")}
        ignored = _NEUTRAL | _REMARKS | {*filter(_SPLIT.fullmatch, words)}
        ignored |= {"best"} if "new" in words else set()
        qualifier = {w for w in QUALIFIER.findall(before[-60:]) if not COUNTER.match(w)} - ignored
        part = _PART.search(before)
        labels = (words - names - ignored) | qualifier | {part[1] if part else "", match.row}
        labels |= {match.heading.lower()} if "@" in match.heading else set()  # Such as `Hits@50`.
        return cls(
            split=_split(name, before, after, "" if counters else match.heading.lower()),
            words=words,
            labels=labels - {""},
            names=frozenset(names - _NEUTRAL),
            counters=counters,
            part=part.groups() if part else (),
            is_qualified=bool(qualifier - {"best"}),
            is_second=bool(re.search(rf"(?<![\w./-]){re.escape(name)}\W+\d", before)),
        )

    def follows(self, other: Context) -> bool:
        """Whether this is the line for a later step, whatever it has been marked with."""
        if self.split != other.split or self.is_qualified or self.is_second != other.is_second:
            return False
        is_later = [*self.counters.values()] > [*other.counters.values()]
        return is_later and [*self.counters] == [*other.counters] and self.part == other.part


def _split(name: str, before: str, after: str, heading: str) -> str:
    said = _SPLIT.findall(before)[-1:] or ["".join(each) for each in _SPLIT_AFTER.findall(after)]
    # A training loop prints many lines under one heading, so that heading says nothing.
    said = said or [word for word in _SPLIT.findall(heading)[-1:] if "train" not in word]
    if not said:
        return ""
    split = "train" if "train" in said[0] else "test" if said[0][0] in "th" else "val"
    # A name such as `val_loss` has its split, unless the script reuses it for the test set.
    is_named = SPLIT_IN_NAME.search(name) and (split != "test" or "test" in name)
    return "" if is_named else split


@dataclass(eq=False)
class _Kind:
    example: Match
    context: Context
    n_lines: int = 0
    n_values: int = 0
    """How many of the values that count are its own."""

    @property
    def rank(self) -> tuple[bool, int, bool, int]:
        """Of two kinds of line with one value, the series ranks above the remark."""
        context = self.context
        return (
            "best" not in context.labels,
            self.n_lines,
            bool(context.counters),
            -len(context.words),
        )


@dataclass(frozen=True)
class _Value:
    match: Match
    context: Context
    kind: _Kind
    owner: _Kind
    """The kind that it counts for, which is not its own if it is a marked line of a series."""


class LineKinds:
    """Takes a metric's matches in order, and keeps the values that count."""

    def __init__(self, metric: Metric, *, is_resumed: bool = False) -> None:
        self.values: list[float] = []
        self._metric = metric
        self._is_resumed = is_resumed
        self._kinds: list[_Kind] = []
        self._splits: dict[str, Match] = {}
        self._parts: dict[tuple[str, ...], Match] = {}
        self._last: _Value | None = None
        self._held: tuple[Match, Context] | None = None
        """A first line that may be a printed setting. The next match decides."""
        self._best: Match | None = None
        """The latest remark about the best value, which must be one of the series."""
        self._closing: Match | None = None
        """A summary with an earlier value, as of a best model that the script has loaded again."""
        self._turns: deque[tuple[list[str], Match]] = deque(maxlen=4)
        """The latest loops that took over from another: their totals, as in `9/391`, and a line."""
        self._has_plain_line = False
        self.has_trained = False
        """Whether the script has said that its training is over, and gave no new value since."""

    def add(self, match: Match) -> list[Match]:
        """Returns the matches that count from now on."""
        context = Context.of(match, self._metric.name)
        if context.split and not match.batch and not context.labels & PREAMBLE:
            self._splits.setdefault(context.split, match)
        # Folds may differ in size, and a bar that the line was printed after says nothing of it.
        bar = _CLOSED_BAR.match(match.line, 0, min(match.name_at, NEARBY))
        totals = (
            []
            if match.batch or context.part
            else TOTAL.findall(match.line, bar.end() if bar else 0)
        )
        if totals and not (self._turns and self._turns[-1][0] == totals):
            self._turns.append((totals, match))
        if pattern := self._metric.pattern:
            if "best" in context.labels and self._has_plain_line and "best" not in pattern.lower():
                return []
            self._has_plain_line |= "best" not in context.labels
            self.values.append(match.value)
            return [match]
        if "best" in context.labels and not math.isfinite(match.value):
            return []
        counted = []
        held, self._held = self._held, None
        if held and held[0].line != match.line:
            shared = held[1].labels & context.labels & PREAMBLE
            counted = self._place(*held) if shared or context.follows(held[1]) else []
        if not self.values and context.labels & PREAMBLE:
            self._held = match, context
            return []
        return counted + self._place(match, context)

    def finish(self) -> list[Match]:
        """A first line counts after all if no series followed it, and so does a closing summary."""
        if closing := self._closing:
            self.values.append(closing.value)
            return [closing]
        held, self._held = self._held, None
        if self._last and self._parts and not self._last.context.part:
            del self.values[:-1]  # The last line sums up the folds.
        return self._place(*held) if held else []

    def rivals(self, *, at_end: bool) -> list[Match]:
        """An example of each kind of line that may be meant, once it is clear there are several."""
        if len(self._splits) > 1:
            return list(self._splits.values())
        totals = [each for each, _ in self._turns]
        if totals[:2] == totals[2:] != [] and len(totals[0]) == len(totals[1]):
            # Two loops of different lengths take turns, as training and testing do.
            return [match for _, match in self._turns][:2]
        if not (last := self._last):
            return []
        kinds = [kind for kind in self._kinds if kind.n_values]
        # The first value of a kind may yet turn out to be a remark, or the script's summary.
        is_open = last.owner.n_values == 1 and (not at_end or self._sums_up(last.context, kinds))
        if len(kinds) > 1 and not is_open:
            return [kind.example for kind in kinds]
        if at_end and last.context.part and len(self._parts) > 1:
            return list(self._parts.values())
        # A resumed script may have reached its best in an earlier attempt.
        if at_end and self._best and not self._is_resumed and math.isfinite(last.match.value):
            best = self._best.value
            if best and not self._has_seen(best) and not self._has_seen(round(best / 100, 12)):
                return [last.match, self._best]
        return []

    def latest_of(self, *splits: str) -> Match | None:
        """The latest value, if its line says that it is of one of these splits."""
        last = self._last
        return last.match if last and last.context.split in splits else None

    def _sums_up(self, last: Context, kinds: list[_Kind]) -> bool:
        if len(kinds) != 2 or kinds[0].context.split != kinds[1].context.split:
            return False
        is_final = "final" in last.words or bool(SPLIT_IN_NAME.search(self._metric.name.lower()))
        return not last.is_second and (not last.labels or (is_final and not last.is_qualified))

    def _place(self, match: Match, context: Context) -> list[Match]:
        """Returns the match, unless it is a remark about an earlier value."""
        owner = kind = self._kind_of(match, context)
        if last := self._last:
            is_next = context.follows(last.context)
            is_other = kind is not last.kind or context.words != last.context.words
            if is_other and not is_next and is_same_value(match.value, last.match.value):
                # One value stands in two lines. It keeps the more digits, and the better line.
                self.values[-1] = max(self.values[-1], match.value, key=lambda v: len(repr(v)))
                if kind.rank > last.owner.rank or (kind is last.owner and context.counters):
                    self._give_last_to(kind)
                    self._last = _Value(match, context, kind, kind)
                return []
            if kind is not last.owner and not kind.n_values:
                is_best = "best" in context.labels
                is_repeat = (is_best or not is_next) and self._has_seen(match.value)
                if is_next and "best" in last.owner.context.labels:
                    # The series began with lines that were marked as the best so far.
                    kind.n_values, last.owner.n_values = last.owner.n_values, 0
                elif is_next and not is_repeat:
                    # It is the series' next line, with a mark such as `[decay]`.
                    owner = last.owner
                elif is_best:
                    self._best = match
                    return []
                elif is_repeat and context.split in ("", last.context.split or "val"):
                    says_so = "final" in context.words or not (context.labels or context.counters)
                    if self.has_trained or (says_so and kind.n_lines == 1):
                        self._closing = match
                    return []
            elif kind is not last.kind and context.counters == last.context.counters:
                self._give_last_to(last.kind)  # A step has two values, so they are not one series.
        owner.n_values += 1
        self.values.append(match.value)
        self._closing, self.has_trained = None, False
        last, self._last = self._last, _Value(match, context, kind, owner)
        if context.part and len(self._parts) < _MAX_KINDS:
            self._parts.setdefault(context.part, match)
        if len(self.values) == 3 and owner.n_values == 2 and last and last.owner is owner:
            self._drop_opening_line(owner)
        return [match]

    def _drop_opening_line(self, series: _Kind) -> None:
        """One line of another kind before a series is a printed setting, or the like."""
        first = next(kind for kind in self._kinds if kind.n_values and kind is not series)
        is_series = series.context.counters or not series.context.labels
        if is_series and first.context.split in ("", series.context.split):
            first.n_values = 0
            del self.values[0]

    def _give_last_to(self, kind: _Kind) -> None:
        assert self._last
        self._last.owner.n_values -= 1
        kind.n_values += 1
        self._last = replace(self._last, owner=kind)

    def _has_seen(self, value: float) -> bool:
        return any(is_same_value(value, each) for each in reversed(self.values))

    def _kind_of(self, match: Match, context: Context) -> _Kind:
        kind = next((each for each in self._kinds if self._is_like(each.context, context)), None)
        if not kind:
            if len(self._kinds) >= _MAX_KINDS:
                self._kinds = [each for each in self._kinds if each.n_values][: _MAX_KINDS - 1]
            self._kinds.append(kind := _Kind(match, context))
        kind.n_lines += 1
        return kind

    def _is_like(self, one: Context, other: Context) -> bool:
        if (one.split, one.labels, one.is_second) != (other.split, other.labels, other.is_second):
            return False
        # Batches and epochs may share a series while only its last value is the result.
        is_strict = self._metric.reduce != "last" or (one.words ^ other.words) & _REMARKS
        if is_strict and one.counters.keys() != other.counters.keys():
            return False
        return one.names <= other.names or other.names <= one.names
