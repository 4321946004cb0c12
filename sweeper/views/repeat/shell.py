"""Writes text so that a POSIX shell reads it back exactly, and a terminal is not steered by it."""

from __future__ import annotations

import itertools
import os
import shlex
from collections.abc import Iterable

from sweeper.formatting import one_line, printable


def quote(text: str) -> str:
    parts = (
        (is_plain, "".join(characters))
        for is_plain, characters in itertools.groupby(text, lambda each: printable(each) == each)
    )
    return "".join(shlex.quote(p) if is_plain else _spelled(p) for is_plain, p in parts) or "''"


def _spelled(controls: str) -> str:
    escapes = "".join(f"\\{byte:03o}" for byte in os.fsencode(controls))
    return f"\"$(printf '{escapes}')\""


def comment(text: str) -> str:
    return f"# {one_line(text, 2000)}"


def here_document(command: str, text: str, name: str) -> str:
    """The command with the text as its input. The text must be printable."""
    lines = text.removesuffix("\n").split("\n")
    while name in lines:
        name += "_"
    return "\n".join([f"{command} <<'{name}'", *lines, name])


def write_file(path: str, text: str) -> str:
    if printable(text) == text:
        return here_document(f"cat > {quote(path)}", text, "FILE")
    return f"printf %s {quote(text)} > {quote(path)}"


def program(lines: Iterable[str]) -> str:
    """In a shell of its own, the lines mean the same whichever shell they are pasted into.

    They also stop at the first that fails, and leave that shell's directory as it is.
    """
    return here_document("sh -e", "\n".join(lines), "REPEAT")
