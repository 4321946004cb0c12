"""A picture that stays at the foot of a terminal while lines scroll above it.

The picture hangs below the cursor, which stays where the next line belongs. So nothing that anyone
else prints is ever erased, and a coordinator that is killed leaves no mode to be restored.
"""

from __future__ import annotations

import os
import sys
import threading
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from functools import partial
from typing import TextIO

from rich.text import Text

from sweeper.views.screens import Screen
from sweeper.views.streams import coloured, encodable, size_of

_DOWN = "\x1bD"  # Unlike a newline, it keeps the column; like one, it scrolls at the foot.
_SAVE, _RESTORE = "\x1b7", "\x1b8"
_NO_WRAP, _WRAP = "\x1b[?7l", "\x1b[?7h"
_ERASE_RIGHT, _ERASE_BELOW = "\x1b[K", "\x1b[J"


class TerminalScreen(Screen):
    def __init__(self) -> None:
        self._stream = sys.stderr
        self._write = self._stream.write
        self._frame = ""
        self._mid_line = False
        self._pid = os.getpid()
        self._lock = threading.RLock()
        self._hooks = ExitStack()

    def room(self) -> tuple[int, int]:
        columns, lines = size_of(self._stream)
        return columns - 1, max(1, lines * 2 // 3)

    def open(self) -> None:
        # The streams are hooked and not replaced, because logging handlers hold on to them.
        for stream in {sys.stdout, sys.stderr}:
            if stream.isatty() and "write" not in getattr(stream, "__dict__", ["write"]):
                vars(stream)["write"] = partial(self._make_way, stream, stream.write)
                self._hooks.callback(vars(stream).pop, "write", None)

    def announce(self, lines: Sequence[Text]) -> None:
        self.echo("".join(f"{coloured(line)}\n" for line in lines))

    def echo(self, output: str) -> None:
        with self._lock:
            frame = self._visible_frame()
            self._send((_ERASE_BELOW if frame else "") + "\n" * self._mid_line + output + frame)
            self._mid_line = False

    def paint(self, picture: Sequence[Text]) -> None:
        body = "".join(f"\r\n{coloured(line)}{_ERASE_RIGHT}" for line in picture)
        clearing = f"{_DOWN * len(picture)}\x1b[{len(picture)}A"
        with self._lock:
            self._frame = f"{clearing}{_SAVE}{_NO_WRAP}{body}{_ERASE_BELOW}{_WRAP}{_RESTORE}"
            self._send(self._visible_frame())

    def close(self) -> None:
        with self._lock:
            self._hooks.close()
            frame, self._frame = self._visible_frame(), ""
            self._send((_ERASE_BELOW if frame else "") + "\n" * self._mid_line)

    def _make_way(self, stream: TextIO, write: Callable[[str], int], text: str) -> int:
        """Stands in for `stream.write`, and moves the picture below what the user prints."""
        if os.getpid() != self._pid:  # A forked child may have inherited the lock held.
            return write(text)
        with self._lock:
            frame = self._visible_frame()
            self._send(_ERASE_BELOW if frame else "")
            written = write(text)
            stream.flush()
            if text:
                self._mid_line = not text.endswith("\n")
            self._send(frame)
            return written

    def _visible_frame(self) -> str:
        """Nothing while the sweep is a background job: the terminal is then the shell's."""
        with suppress(OSError, ValueError):
            if os.tcgetpgrp(self._stream.fileno()) != os.getpgrp():
                return ""
        return self._frame

    def _send(self, text: str) -> None:
        self._write(encodable(text, self._stream))
        self._stream.flush()
