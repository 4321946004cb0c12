"""Reads a metric from what a program prints: which values count, and at what step.

There is no I/O here.
"""

from __future__ import annotations

import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace

from sweeper_workers.command.reading.held_out import HeldOutValues
from sweeper_workers.command.reading.late_evaluations import END_OF_TRAINING, LateEvaluations
from sweeper_workers.command.reading.line_kinds import Context, LineKinds
from sweeper_workers.command.reading.misreadings import Misreadings, Setting
from sweeper_workers.command.reading.scanning import (
    ASSIGNED,
    COUNTER,
    ESCAPES,
    NAME_START,
    NEARBY,
    NUMBER,
    Match,
    Scanner,
    excerpt,
    loop_of,
    parse_number,
)
from sweeper_workers.protocol.job import Metric

_MAX_LINE = 2**16
_CURSOR_UP = re.compile(r"\x1b\[\d*[AF]")
_UP = "\v"
"""Stands for a move of the cursor to an earlier line."""

_EXACT_COUNTER = re.compile(rf"{COUNTER.pattern}(\.\d+)?", re.I)
_PLAIN_NUMBER = re.compile(
    rf"{NAME_START}([A-Za-z_][\w./@-]{{0,60}})(?:{ASSIGNED}| +)({NUMBER})"
    r"(?![\w:]|[.,-]\d| ?(?:[mµ]?s|sec\w*|min\w*|[KMG]i?B|[A-Za-z]*/\w+)\b(?!\s*[=:]| \d))"
)
_EPOCH_KEY = re.compile(r"['\"]epoch['\"]:")
_BAR_CLOCK = re.compile(r"\[\d+:\d\d")
_BAR_EPOCH = re.compile(r"\s*Epoch (\d+):")
_NAME_AND_VALUE_ROW = re.compile(r"\s*(?:[|│][^|│]*){2}[|│]\s*")


@dataclass(frozen=True)
class Reading:
    """A value that counts."""

    value: float
    step: int
    line: str = ""
    is_counted: bool = True
    """Whether the step is the number of earlier readings, as no `step` was printed."""
    position: Mapping[str, float] = field(default_factory=dict)
    """The counters that were printed with the value. The metric's `step` has the empty name."""
    beside: dict[str, float] = field(default_factory=dict)
    """The named numbers in its line that have no unit, and so are no time or size."""


class Lines:
    """Splits output into pieces, each ended by a newline or by the start of a redraw."""

    def __init__(self) -> None:
        self._rest = b""

    def feed(self, data: bytes) -> list[str]:
        """Each piece keeps its ending. Empty data is the end of the output."""
        pieces = (self._rest + (data or b"\n")).splitlines(keepends=True)
        # A final \r may be the first half of \r\n.
        self._rest = b"" if pieces[-1].endswith(b"\n") else pieces.pop()[-_MAX_LINE:]
        texts = (piece[-_MAX_LINE:].decode(errors="replace") for piece in pieces)
        return [ESCAPES.sub("", _CURSOR_UP.sub(_UP, text)).replace("\u2212", "-") for text in texts]


class MetricReader:
    """Reads one metric from the pieces of a program's output.

    A running mean counts when its pass over the data ends, unless a summary line follows. A
    progress bar counts as it stands when its line or its step ends. `LineKinds` has the last word.
    """

    def __init__(
        self,
        metric: Metric,
        tuned: Collection[str] = (),
        earlier: Sequence[Reading] = (),
        *,
        is_resumed: bool = False,
    ) -> None:
        """`tuned` names the study's metrics. `earlier` is what this attempt goes on from."""
        self.has_assigned = False
        """Whether a value was printed with `=` or `:`, or found by the user's pattern."""
        self.misreadings = Misreadings(metric)
        self.late = LateEvaluations[Match](metric.name, earlier)
        self._metric = metric
        self._is_resumed = is_resumed
        self._kinds = LineKinds(metric, is_resumed=is_resumed)
        self._scanner = Scanner(metric)
        self._held_out = HeldOutValues(metric, tuned)
        self._step_pattern = metric.step and re.compile(
            rf"{NAME_START}(?i:{re.escape(metric.step)})(?:\(\w+\))?"
            rf"(?:{ASSIGNED}|\s*[|│]\s*|\s+(?:\[ *)?)({NUMBER})"
        )
        self._n_readings = 0
        self._has_ended = False
        # The step, and the matches in a table whose row for the step may be yet to come.
        self._step: int | None = None
        self._counters: dict[str, float] = {}
        self._in_table: list[Match] = []
        # The line that is being redrawn, and what a progress bar showed when it last counted.
        self._pending: list[Match] = []
        self._settled: list[float] = []
        self._epoch: int | None = None
        self._moved_up = self._epoch_has_value = False
        # Each loop's running mean, and whether a plain line has been seen to sum the means up.
        self._means: dict[str, Match] = {}
        self._latest_mean: Match | None = None
        self._has_summary = False

    @property
    def values(self) -> list[float]:
        """All the values that count so far."""
        return self._kinds.values

    def doubt(self, setting: Setting) -> str | None:
        """Why the values may not be those that the user means, if they may not."""
        if rivals := self._kinds.rivals(at_end=self._has_ended):
            return self.misreadings.several_kinds(rivals, setting)
        if self._held_out.found and (match := self._kinds.latest_of("", "train")):
            return self.misreadings.wrong_split(match, "training", self._held_out.found, setting)
        if (others := self._held_out.of_validation) and (match := self._kinds.latest_of("test")):
            return self.misreadings.wrong_split(match, "test", others, setting)
        if text := self.misreadings.partly_read(setting):
            return text
        if not self._has_ended:
            return None
        if self._step_pattern and self._step is None and len(self.values) > 1:
            return self.misreadings.missing_step(list(self._counters), setting)
        return self.late.doubt()

    def read(self, piece: str) -> list[Reading]:
        self._held_out.note(piece, self._scanner.heading)
        matches = self._scanner.scan(piece)
        readings = self._follow_step(piece)
        self._follow_counters(piece, has_value=bool(matches))
        matches = self._at_current_step(matches)
        is_row = bool(self._step_pattern and _NAME_AND_VALUE_ROW.fullmatch(piece))
        if matches or not is_row:
            readings += self._end_table()
        if is_row and matches and self._metric.name in piece:
            self._in_table, matches = matches, []  # The step may stand in a later row.
        if not matches:
            self.misreadings.note_unread(piece)
            readings += self._settle_means(only_whole=True) if piece.strip() else []
        for match in matches:
            readings += self._take_mean(match) if match.batch else []
        if plain := [match for match in matches if not match.batch]:
            self._note_summary(plain[0])
            self._pending = plain
        # An inner bar is drawn by moving down a line and up again.
        is_inner_bar = piece.endswith(f"{_UP}\n")
        is_wiped = piece.startswith("  ") and piece.isspace()
        if is_wiped or (piece.endswith("\n") and not is_inner_bar):
            readings += self._settle(epoch_is_over=False)
        self._moved_up |= _UP in piece
        if f"'{END_OF_TRAINING}':" in piece:
            readings += self._read_kinds(self.late.end_training())
            self._kinds.has_trained = True
        return readings

    def finish(self) -> list[Reading]:
        """Returns what was still open when the program ended well."""
        self._has_ended = True
        readings = self._end_table() + self._settle(epoch_is_over=True)
        return readings + self._settle_means(only_whole=False) + self._read(self._kinds.finish())

    def _end_table(self) -> list[Reading]:
        matches, self._in_table = self._in_table, []
        return self._count(self._at_current_step(matches))

    def _at_current_step(self, matches: Sequence[Match]) -> list[Match]:
        return [replace(match, step=self._step, position=dict(self._counters)) for match in matches]

    def _follow_step(self, piece: str) -> list[Reading]:
        """A new step ends the line that is being redrawn, and so does a bar's new `Epoch N:`."""
        match = self._step_pattern.search(piece) if self._step_pattern else None
        step = parse_number(match[1]) if match else self._scanner.step_in_row
        if 0 <= step < 2**31:
            self._step = epoch = int(step)
            self._counters[""] = step
        elif self._step is None and (bar := _BAR_EPOCH.match(piece)) and _BAR_CLOCK.search(piece):
            epoch = int(bar[1][:18])
        else:
            return []
        if epoch == self._epoch:
            return []
        readings = self._settle(epoch_is_over=True)
        self._epoch, self._epoch_has_value = epoch, False
        return readings

    def _follow_counters(self, piece: str, *, has_value: bool) -> None:
        if has_value or COUNTER.match(piece.lstrip(" [-=*#")):
            for name, whole, fraction in _EXACT_COUNTER.findall(piece):
                self._counters[name.lower()] = float(whole[:18] + fraction)

    def _note_summary(self, match: Match) -> None:
        """A plain line after running means takes their place, unless it is of another split."""
        if not self._latest_mean or match.row:
            return
        context = self._context(match)
        if "best" in context.labels:
            return
        if not self._has_summary:
            self._has_summary, self._n_readings = True, 0
            self._kinds = LineKinds(self._metric, is_resumed=self._is_resumed)
            if context.split not in ("", self._context(self._latest_mean).split):
                self._kinds.add(self._latest_mean)
        self._means.clear()

    def _context(self, match: Match) -> Context:
        return Context.of(match, self._metric.name)

    def _take_mean(self, match: Match) -> list[Reading]:
        earlier = self._means.pop(loop := loop_of(match), None)
        self._means[loop] = self._latest_mean = match
        is_next_pass = earlier and (match.batch or ()) < (earlier.batch or ())
        return self._count([earlier]) if earlier and is_next_pass and not self._has_summary else []

    def _settle_means(self, *, only_whole: bool) -> list[Reading]:
        def has_ended(match: Match) -> bool:
            if self._has_summary:  # An evaluation that no summary followed must not be overlooked.
                return not only_whole and self._context(match).split in ("val", "test")
            return not only_whole or bool(match.batch and match.batch[0] >= match.batch[1])

        ended = [loop for loop, match in self._means.items() if has_ended(match)]
        return self._count([self._means.pop(loop) for loop in ended])

    def _settle(self, *, epoch_is_over: bool) -> list[Reading]:
        matches, self._pending = self._pending, []
        values = [match.value for match in matches]
        if matches and _BAR_CLOCK.search(matches[0].line) and repr(values) == repr(self._settled):
            if self._epoch is None:
                if self._moved_up:  # An outer bar's line ends each time that an inner bar is drawn.
                    return []
            elif self._epoch_has_value:
                return []
            elif not epoch_is_over:
                # Lightning's bar still shows the last epoch's value when validation begins.
                self._pending = matches
                return []
        if matches:
            self._settled, self._moved_up, self._epoch_has_value = values, False, True
        return self._count(matches)

    def _count(self, matches: Sequence[Match]) -> list[Reading]:
        kept = []
        for match in matches:
            kept += self.late.add(match) if self._may_be_the_trainers(match) else [match]
        return self._read_kinds(kept)

    def _may_be_the_trainers(self, match: Match) -> bool:
        """The `Trainer` prints a dictionary with the epoch, and does not say what it is of."""
        if not _EPOCH_KEY.search(match.line):
            return False
        context = self._context(match)
        return not (context.labels or context.split or "final" in context.words)

    def _read_kinds(self, matches: Sequence[Match]) -> list[Reading]:
        return self._read([counted for match in matches for counted in self._kinds.add(match)])

    def _read(self, matches: Sequence[Match]) -> list[Reading]:
        readings = []
        for match in matches:
            self.misreadings.note(match)
            self.has_assigned |= match.is_assigned
            step = self._n_readings if match.step is None else match.step
            line = excerpt(match.line, match.number[0])
            beside = _numbers_beside(match)
            readings.append(
                Reading(match.value, step, line, match.step is None, match.position, beside)
            )
            self._n_readings += 1
        return readings


def _numbers_beside(match: Match) -> dict[str, float]:
    start = max(0, match.name_at - NEARBY)
    found = _PLAIN_NUMBER.finditer(match.line, start, match.name_at + NEARBY)
    return {each[1]: parse_number(each[2]) for each in found if each.start(2) != match.number[0]}
