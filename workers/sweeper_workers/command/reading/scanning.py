"""Finds a metric's values in one printed line."""

from __future__ import annotations

import math
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace

from sweeper_workers.protocol.job import Metric

NEARBY = 300
"""How many characters around a value are looked at, so that a long line of values stays cheap."""

ESCAPES = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]")
_WHOLE = r"(?:[1-9]\d{0,2}(?:,\d{3})+(?!\d)|\d+)"
NUMBER = rf"[-+]?(?:(?:{_WHOLE}(?:\.\d*)?|\.\d+)(?:[eE][-+]?\d+)?|(?i:nan|inf(?:inity)?)\b)"
NAME_START = r"(?<![\w./-])"
_QUANTITY = rf"\d{{1,9}}(?::[0-5]\d){{1,2}}(?:\.\d+)?(?![\d.]*\d)|{NUMBER}(?:(?<=\d)[kKMG]\b)?"
"""A duration such as `1:23`, or a number with a factor such as `1.2k`."""
_FACTORS = {"k": 1e3, "K": 1e3, "M": 1e6, "G": 1e9}
ASSIGNED = r"""['"]?\s*[=:]\s*(?:['"]|(?:(?:tensor|array|np\.float\d+)\()?(?:\[+ *)?)"""
_SPACED = r"[ \t]*[|│┃][ \t]*|[ \t]+"
BAR_START = re.compile(r":\s+\d+%[|\s]+(?:[^\w\s]|\d+/\d).*", re.DOTALL)
_BATCH_COUNTER = re.compile(r"(?i:(epoch)[\s:]*)?\[\s*(\d+)/\s*(\d+)")
_CELL = re.compile(r"[^\s|│┃,]+")

# These match what follows a number.
_BRACKETED = re.compile(rf"%?\s*\(\s*({NUMBER})%?\s*\)")
_OF_A_TOTAL = re.compile(r"\s*/\s*(\d+)\s*\(\s*(\d+(?:\.(\d+))?)\s*%\s*\)")

COUNTER = re.compile(
    rf"{NAME_START}(epoch|step|iter(?:ation)?|update)(?:\(\w+\))?[\s:=\['\"]+(\d+)", re.I
)
SPLITS = (
    r"train(?:ing)?|val(?:i|id(?:at(?:e|ion|ing))?)?|eval(?:uat(?:e|ion|ing))?|dev"
    r"|test(?:ing)?|h[eo]ld-?out"
)
_HEADING = re.compile(
    rf"\W*(?:(?:running|starting|final) )?(?:{SPLITS})\b\D{{0,40}}(?:(?:epoch|loader) \d+\W*)?"
    r"|[a-z]+@\d+:?",
    re.I,
)


@dataclass(frozen=True)
class Match:
    """One place in a line where the metric's name has a number."""

    value: float
    line: str
    name_at: int
    number: tuple[int, int]
    is_assigned: bool = False
    """With `=` or `:`, as against after a space or in a table."""
    batch: tuple[int, int] | None = None
    """For a running mean, the number of the batch and the number of batches."""
    row: str = ""
    """The label of a table's row, if that is not the row which counts."""
    heading: str = ""
    """A line such as `Validation:` that it stands under."""
    step: int | None = None
    position: Mapping[str, float] = field(default_factory=dict)


@dataclass(frozen=True)
class _Column:
    """A column of a table, as its header shows it."""

    index: int
    ends: tuple[int, ...]
    """Where in the line each of the header's cells ends."""

    @classmethod
    def of(cls, header: str, index: int) -> _Column:
        return cls(index, tuple(cell.end() for cell in _cells(header)))

    def cell_in(self, row: str) -> re.Match[str] | None:
        """A row with blank cells counts if each of its others ends under one of the header's."""
        cells = _cells(row)
        if len(cells) == len(self.ends):
            return cells[self.index]
        by_end = {cell.end(): cell for cell in cells}
        return by_end.get(self.ends[self.index]) if by_end.keys() < {*self.ends} else None


class Scanner:
    """Finds the metric's values in a line. It remembers headings for the lines below them."""

    def __init__(self, metric: Metric, heading: str = "") -> None:
        self.step_in_row = math.nan
        """The last line's cell under the metric's `step`, if that line was a table's row."""
        self._metric = metric
        name = rf"{NAME_START}{re.escape(metric.name)}"
        self._value = re.compile(
            metric.pattern or rf"{name}(?:(?P<sign>{ASSIGNED})|{_SPACED})(?P<number>{_QUANTITY})"
        )
        self._running: set[str] = set()
        self._column: _Column | None = None
        self._first_label: str | None = None
        self._since_table = 0
        self._step_column: _Column | None = None
        self.heading = heading

    def scan(self, line: str) -> list[Match]:
        self._follow_step_column(line)
        matches = self._find(line)
        if self.heading:
            matches = [replace(match, heading=self.heading) for match in matches]
        if not matches and _HEADING.fullmatch(line.strip()):
            self.heading = line.strip()
        elif re.match(r"[^\s|│┃].*\w", line):  # A heading holds for a block that is indented.
            self.heading = ""
        return matches

    def _follow_step_column(self, line: str) -> None:
        """The step may stand in another table than the metric, as Ultralytics has it."""
        self.step_in_row = math.nan
        step, name = (self._metric.step or "").lower(), self._metric.name.lower()
        if not step or not (self._step_column or step in line.lower()):
            return
        cells = [cell[0].strip("():").lower() for cell in _cells(line)]
        if len(cells) > 1 and {step, name} & {*cells} and not any(map(_is_number, cells)):
            self._step_column = _Column.of(line, cells.index(step)) if step in cells else None
        elif self._step_column and (cell := self._step_column.cell_in(line)):
            whole = re.fullmatch(r"(\d+)(?:[/.]\d+)?", cell[0].strip("():"))
            self.step_in_row = float(whole[1]) if whole else math.nan

    def _find(self, line: str) -> list[Match]:
        if self._metric.pattern:
            return list(self._by_pattern(line))
        if self._metric.name not in line:
            return self._in_row(line, self._column) if self._column and line.strip() else []
        found = self._value.finditer(line)
        # In `val_loss: 50%|██`, the name is a bar's description.
        if matches := [self._refine(m) for m in found if not line.startswith("%|", m.end())]:
            return matches
        cells = [cell[0].strip("():") for cell in _cells(line)]
        if self._metric.name in cells and len(cells) > 1 and not any(map(_is_number, cells)):
            self._column = _Column.of(line, cells.index(self._metric.name))
            self._first_label, self._since_table = None, 0
        return []

    def _by_pattern(self, line: str) -> Iterator[Match]:
        # A pattern with a line break in it reads the heading too.
        above = f"{self.heading}\n" if "\\n" in self._value.pattern else ""
        for found in self._value.finditer(above + line):
            start, end = (at - len(above) for at in found.span(1))
            if start >= 0 and (value := captured_number(found)) is not None:
                name_at = line.rfind(self._metric.name, 0, start)
                yield Match(value, line, start if name_at < 0 else name_at, (start, end), True)

    def _refine(self, found: re.Match[str]) -> Match:
        """Where the first number is a count or a single batch's value, take the better one."""
        line, value = found.string, parse_number(found["number"])
        match = Match(value, line, found.start(), found.span("number"), bool(found["sign"]))
        if (share := _OF_A_TOTAL.match(line, found.end())) and float(share[1]):
            percent = 100 * value / float(share[1])
            if abs(percent - float(share[2])) <= 10.0 ** -len(share[3] or ""):
                return replace(match, value=percent, number=(share.start(2), share.end()))
        counters = _BATCH_COUNTER.findall(line, max(0, found.start() - NEARBY), found.start())
        batches = [(int(done[:18]), int(of[:18])) for epoch, done, of in counters if not epoch]
        if batches and (mean := _BRACKETED.match(line, found.end())):
            loop = loop_of(match)
            # What tells a running mean from a spread is that it starts at the batch's value.
            if is_same_value(value, parse_number(mean[1])):
                self._running.add(loop)
            if loop in self._running:
                number = mean.start(1), mean.end()
                return replace(match, value=parse_number(mean[1]), number=number, batch=batches[-1])
        return match

    def _in_row(self, line: str, column: _Column) -> list[Match]:
        if not any(character.isalnum() for character in line):
            return []  # This is a rule between rows.
        self._since_table += 1
        if not (cell := column.cell_in(line)) or not _is_number(cell[0]):
            if self._first_label is None:
                self._column = None  # The name stood in a sentence.
            return []
        label = _cells(line)[0][0]
        label = "0" if _is_number(label) else re.sub(r"\d+", "0", label)
        first = self._first_label = self._first_label or label
        if label != first and (first == "all" or self._since_table > 1):
            return []  # This is a row for one class, or belongs to another table.
        self._since_table = 0
        at = cell.span()
        return [Match(parse_number(cell[0]), line, at[0], at, row=label * (label != first))]


def loop_of(match: Match) -> str:
    """What tells one loop's running mean from another's: the words before the batch counter."""
    before = match.line[max(0, match.name_at - NEARBY) : match.name_at]
    counters = list(_BATCH_COUNTER.finditer(before))
    return " ".join(re.findall(r"[^\W\d]+", before[: counters[-1].start()]))


def excerpt(line: str, around: int) -> str:
    start = 0 if around < 120 else around - 80
    part = " ".join(line[start : start + 160].split())
    return "…" * bool(start) + part + "…" * bool(line[start + 160 :].strip())


def _cells(line: str) -> list[re.Match[str]]:
    """A table's line may be the description of a progress bar, as Ultralytics has it."""
    return list(_CELL.finditer(BAR_START.sub("", line)))


def captured_number(found: re.Match[str]) -> float | None:
    """The number in a pattern's group, which may have caught the punctuation after it."""
    text = (found[1] or "").strip().rstrip(".,;%)]}|'\"")
    if re.fullmatch(_QUANTITY, text):
        return parse_number(text)
    return float(text.replace(",", ".")) if re.fullmatch(r"[-+]?\d+,\d+", text) else None


def _is_number(text: str) -> bool:
    return bool(re.fullmatch(NUMBER, text))


def parse_number(text: str) -> float:
    """A duration is in seconds."""
    if ":" in text:
        return sum(float(part) * 60.0**n for n, part in enumerate(reversed(text.split(":"))))
    if factor := _FACTORS.get(text[-1]):
        return float(f"{parse_number(text[:-1]) * factor:.15g}")
    return float(text.replace(",", ""))


def is_same_value(one: float, other: float) -> bool:
    """Whether they can be one value, printed with more or fewer digits."""
    if abs(one - other) > 0.051:
        return False
    digits = range(1 if abs(one) >= 10 else 2, 10)
    is_rounded = any(round(one, n) == other or round(other, n) == one for n in digits)
    return is_rounded or repr(one) == repr(other)
