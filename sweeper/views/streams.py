"""Writing styled text to the standard streams, whatever they turn out to be."""

from __future__ import annotations

import os
from collections.abc import Iterable
from contextlib import suppress
from functools import cache
from typing import TextIO

from rich.style import Style
from rich.text import Text

_IN_ASCII = str.maketrans("━─▁▂▃▄▅▆▇█…×", "#-__..--^^~x")


def is_terminal(stream: TextIO) -> bool:
    return stream.isatty() and os.environ.get("TERM") not in ("dumb", "unknown")


def size_of(stream: TextIO) -> os.terminal_size:
    with suppress(OSError, ValueError):
        if all(size := os.get_terminal_size(stream.fileno())):
            return size
    return os.terminal_size((80, 24))


def encodable(text: str, stream: TextIO) -> str:
    encoding = getattr(stream, "encoding", None) or "utf-8"
    if encoding.lower().startswith("utf"):
        return text
    return text.translate(_IN_ASCII).encode(encoding, "backslashreplace").decode(encoding)


def coloured(line: Text) -> str:
    """For a terminal. Spans must not overlap: that makes this far cheaper than a rich console."""
    plain = line.plain
    if os.environ.get("NO_COLOR"):
        return plain
    base, parts, done = str(line.style), [], 0
    for start, end, style in line.spans:
        parts += [_style(base).render(plain[done:start]), _style(style).render(plain[start:end])]
        done = end
    return "".join(parts) + _style(base).render(plain[done:])


@cache
def _style(name: str) -> Style:
    return Style.parse(name)


def write_lines(lines: Iterable[Text], stream: TextIO) -> None:
    styled = is_terminal(stream)
    text = "".join(f"{coloured(line) if styled else line.plain.rstrip()}\n" for line in lines)
    stream.write(encodable(text, stream))
    stream.flush()
