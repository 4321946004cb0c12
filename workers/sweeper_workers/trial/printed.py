"""Finds a metric in what a program prints. Pure: bytes go in, readings come out."""

from __future__ import annotations

import math
import re
from dataclasses import dataclass

from sweeper_workers.job import Metric

_MAX_LINE = 2**16
_MAX_NAMES = 12
_ESCAPES = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]")
_NUMBER = r"[-+]?(?:(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?|(?i:nan|inf(?:inity)?)\b)"
_NAME_START = r"(?<![\w./-])"
_ASSIGNED = r"""['"]?\s*[=:]\s*(?:['"]|(?:tensor|np\.float\d+)\()?"""
_ANY_NAME = re.compile(rf"{_NAME_START}([A-Za-z_][\w./-]{{0,60}}){_ASSIGNED}{_NUMBER}")


@dataclass(frozen=True)
class Reading:
    value: float
    step: int


class Lines:
    """Splits output into pieces, each ended by a newline or by the start of a redraw."""

    def __init__(self) -> None:
        self._rest = b""

    def feed(self, data: bytes) -> list[str]:
        """Each piece keeps its ending. Empty data is the end of the output."""
        pieces = (self._rest + (data or b"\n")).splitlines(keepends=True)
        # A final \r may be the first half of \r\n.
        self._rest = b"" if pieces[-1].endswith(b"\n") else pieces.pop()[-_MAX_LINE:]
        return [_ESCAPES.sub("", piece[-_MAX_LINE:].decode(errors="replace")) for piece in pieces]


class MetricReader:
    def __init__(self, metric: Metric) -> None:
        self._name = "" if metric.pattern else metric.name
        self._value = re.compile(
            metric.pattern or rf"{_NAME_START}{re.escape(metric.name)}{_ASSIGNED}({_NUMBER})"
        )
        self._step_pattern = metric.step and re.compile(
            rf"{_NAME_START}(?i:{re.escape(metric.step)})(?:{_ASSIGNED}|\s+\[?)({_NUMBER})"
        )
        self._step: int | None = None
        self._count = 0
        self._pending: list[float] = []
        self._redrawing = False
        self._last_redrawn: list[float] = []

    def read(self, piece: str) -> list[Reading]:
        """A line that is drawn again and again counts as it stands when it, or its step, ends."""
        readings = []
        if (step := self._step_in(piece)) not in (None, self._step):
            readings = self._settle()
            self._step = step
        if self._name in piece and (values := self._values_in(piece)):
            self._pending = values
        if piece.endswith("\n"):
            readings += self._settle()
        self._redrawing = not piece.endswith("\n")
        return readings

    def _settle(self) -> list[Reading]:
        values, self._pending = self._pending, []
        if self._redrawing and values:
            # Nested bars move between lines, so one bar's line may end many times.
            if values == self._last_redrawn and self._step is None:
                return []
            self._last_redrawn = values
        first, self._count = self._count, self._count + len(values)
        return [
            Reading(value, index if self._step is None else self._step)
            for index, value in enumerate(values, first)
        ]

    def _values_in(self, piece: str) -> list[float]:
        texts = (match.group(1) or "" for match in self._value.finditer(piece))
        return [float(text) for text in texts if re.fullmatch(_NUMBER, text.strip())]

    def _step_in(self, piece: str) -> int | None:
        match = self._step_pattern.search(piece) if self._step_pattern else None
        step = float(match.group(1)) if match else math.nan
        return int(step) if 0 <= step < 2**31 else None


def names_with_numbers(output: str) -> list[str]:
    """What a user may have meant, when the metric was never printed."""
    return list(dict.fromkeys(_ANY_NAME.findall(_ESCAPES.sub("", output))))[:_MAX_NAMES]
