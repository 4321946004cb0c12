"""Reads the stacks that faulthandler writes to a log, on a fatal signal or on request."""

from __future__ import annotations

import re
from dataclasses import dataclass

from sweeper_workers.libraries import is_library_file
from sweeper_workers.trial.failures import place

SIGNALS = {
    "Segmentation fault": "SIGSEGV",
    "Aborted": "SIGABRT",
    "Bus error": "SIGBUS",
    "Floating point exception": "SIGFPE",
    "Illegal instruction": "SIGILL",
    "Killed": "SIGKILL",
}
"""By their meaning, which is how faulthandler and a data loader name them."""
_FATAL = re.compile(rf"Fatal Python error: ({'|'.join(SIGNALS)})")
_STACK = re.compile(
    r"(Current thread|Thread|Stack) [^\n]{0,100}?\(most recent call first\):\n((?:  [^\n]*\n)*)"
)
_STACK_FRAME = re.compile(r'^  File "(.+)", line (\d{1,9}) in ', re.MULTILINE)
_LONGEST_TEXT = 20_000


@dataclass(frozen=True)
class Stack:
    """The stack of one thread."""

    frames: list[tuple[str, int]]
    """From the outermost inwards."""
    current: bool
    """The thread received the signal."""
    text: str

    @property
    def is_main(self) -> bool:
        return bool(self.frames) and not self.frames[0][0].endswith("threading.py")

    @property
    def place(self) -> str | None:
        """The innermost line of the user's code, or else the innermost line."""
        return place([frame for frame in self.frames if frame[0] != "<string>"])

    @property
    def own_place(self) -> str | None:
        """The innermost line of the user's code. None if the stack has only libraries."""
        return place([(f, n) for f, n in self.frames if not is_library_file(f) and f != "<string>"])


@dataclass(frozen=True)
class FatalSignal:
    """A signal that killed a process, with the line it was at and the dump, if there is one."""

    signal: str | None
    place: str | None = None
    text: str | None = None


def find_stacks(log: str) -> list[Stack]:
    return [
        Stack(
            frames=[(file, int(line)) for file, line in reversed(_STACK_FRAME.findall(match[2]))],
            current=match[1] != "Thread",
            text="".join(line for line in match[0].splitlines(True) if not _is_our_frame(line)),
        )
        for match in _STACK.finditer(log)
    ]


def _is_our_frame(line: str) -> bool:
    """Whether the line is one of Sweeper's own frames, which lead to the objective."""
    frame = _STACK_FRAME.match(line)
    return bool(frame and (frame[1] == "<string>" or not place([(frame[1], 0)])))


def text_of(stacks: list[Stack]) -> str | None:
    return "\n".join(stack.text for stack in stacks)[-_LONGEST_TEXT:] or None


def find_fatal_signal(log: str, signal: str | None) -> FatalSignal:
    """The first dump that the signal caused. With no signal given, the first of any signal."""
    log = log.replace("Floating-point", "Floating point")  # Python 3.13 has added the hyphen.
    match = next((m for m in _FATAL.finditer(log) if signal in (None, SIGNALS[m[1]])), None)
    if not match:
        return FatalSignal(signal)
    stacks = find_stacks(log[match.end() :])
    # A thread that a C library started has no stack, and then the main thread is the best guess.
    stacks.sort(key=lambda stack: (not stack.current, not stack.is_main))
    where = next(filter(None, (stack.own_place for stack in stacks)), None)
    return FatalSignal(
        SIGNALS[match[1]], where or (stacks[0].place if stacks else None), text_of(stacks)
    )
