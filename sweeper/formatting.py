"""Formats values, durations and untrusted text for a person to read."""

from __future__ import annotations

import math
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

_ESCAPE_CODE = re.compile(r"\x1b\[[0-?]*[ -/]*[@-~]")
# Controls but tab and newline; what breaks a line or reverses it; what cannot be encoded.
_CONTROLS = (
    *range(0x09),
    *range(0x0B, 0x20),
    *range(0x7F, 0xA0),
    *range(0x2028, 0x202F),
    *range(0x2066, 0x206A),
    *range(0xD800, 0xE000),
)
_SPELLED = {code: ascii(chr(code))[1:-1] for code in _CONTROLS}
_BARS = "▁▂▃▄▅▆▇█"


def printable(text: str) -> str:
    """Drops colour and cursor codes, and spells out other controls. Newlines and tabs stay."""
    return _ESCAPE_CODE.sub("", text).replace("\r\n", "\n").translate(_SPELLED)


def one_line(text: str, limit: int = 500) -> str:
    line = " ".join(printable(text[:limit]).split())
    return line if len(text) <= limit else line + "…"


def show_value(value: Any, digits: int = 4) -> str:
    if not isinstance(value, float):
        return one_line(str(value), 100) or "''"
    if 10**digits <= abs(value) < 1e9:
        return f"{value:.0f}"
    return f"{value:.{digits}g}"


def show_values(values: Iterable[float], digits: int = 5) -> str:
    return ", ".join(show_value(value, digits) for value in values)


def show_params(params: Mapping[str, Any]) -> str:
    return " ".join(
        f"{one_line(name, 100)}={show_value(value, 3)}" for name, value in params.items()
    )


def show_duration(seconds: float) -> str:
    """As a config spells it, to two units."""
    minutes, seconds = divmod(max(0, int(seconds)), 60)
    hours, minutes = divmod(minutes, 60)
    days, hours = divmod(hours, 24)
    if days:
        return f"{days}d{hours:02d}h"
    if hours:
        return f"{hours}h{minutes:02d}m"
    return f"{minutes}m{seconds:02d}s" if minutes else f"{seconds}s"


def counted(count: int, noun: str) -> str:
    return f"{count} {noun}" if count == 1 else f"{count} {noun}s"


def sparkline(values: Sequence[float]) -> str:
    """A bar for each value, and `!` for one that is not finite."""
    # Halved, so that the distance between any two floats is finite.
    halves = [value / 2 for value in values if math.isfinite(value)]
    low = min(halves, default=0)
    span = max(halves, default=0) - low or 1
    return "".join(
        _BARS[round((value / 2 - low) / span * (len(_BARS) - 1))] if math.isfinite(value) else "!"
        for value in values
    )
