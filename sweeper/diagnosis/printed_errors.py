"""Finds the errors that a text reports: a log, or the message of a wrapper.

Most are Python's tracebacks. Hydra, argparse, click and typer print their errors without one, so
those are given the types `HydraError` and `UsageError`, and then count like any exception.
"""

from __future__ import annotations

import re
from collections import defaultdict, deque
from collections.abc import Sequence
from dataclasses import dataclass, field

from sweeper_workers.protocol.messages import Raised
from sweeper_workers.trial.failures import place

TRACEBACK_HEADER = "Traceback (most recent call last)"
HYDRA_FOOTER = "Set the environment variable HYDRA_FULL_ERROR=1"
HYDRA_ERROR = "HydraError"
USAGE_ERROR = "UsageError"

_COLOUR = re.compile(r"\x1b\[[0-9;]{0,20}[A-Za-z]")
_RANK = re.compile(r"(?:\[(?:rank|default)(\d{1,6})\]: ?){1,2}")
_GROUP_MARGIN = re.compile(r"^ {2,20}\| ")
_FRAME = re.compile(r'( *)File "(.+)", line (\d{1,9})(, in .*)?$')
_RICH_FRAME = re.compile(r"│( )(\S+):(\d{1,9})( in )")
_EXCEPTION = re.compile(r"( *)(?:[\w<>]+\.)*(_?[A-Z]\w*)(?::(?: (.*))?)?$")
_CHAINING_LINES = (
    "During handling of the above exception",
    "The above exception was the direct cause",
)
_NOT_FATAL_LINES = ("Exception ignored", "Exception in thread", "--- Logging error ---")
_BLANK = ' \t"'  # Pools put a worker's traceback in triple quotes.
# Nothing marks where Hydra's message begins among the application's own output, but its words.
_HYDRA_OPENING = re.compile(
    r"Could not (override|append|delete|find|load) |Error (parsing|merging|in call to|locating) "
    r"|In '?[\w/.@-]+'?: |Cannot find primary |Ambiguous value |You must specify |Primary config "
)
_HYDRA_JOB_FAILED = "Error executing job with overrides: "
_USAGE = ("usage: ", "Usage: ")
_USAGE_GOES_ON = (" ", "\t", "Try ", "╭─ Error ")
_USAGE_MESSAGE = re.compile(r"(?:(?:\S.{0,200}?: )?error:|Error:|│) (.+)")
_LONGEST_LINE = 2000
_MESSAGE_LINES = 4
_KEPT_LINES = 200


@dataclass(frozen=True)
class ErrorChain:
    """An exception with its causes."""

    chain: tuple[Raised, ...]
    """From the outermost down to the root cause."""
    text: str
    rank: int | None = None


def lines_of(text: str) -> list[str]:
    """The lines without their colours, each cut to a length that is quick to search."""
    return [line[:_LONGEST_LINE] for line in _COLOUR.sub("", text).splitlines()]


def find_errors(text: str) -> list[ErrorChain]:
    """The errors in the order in which they began. Ranks interleave, so each is read apart."""
    chains: list[_PartialChain] = []
    readers: dict[int | None, tuple[_TracebackReader, _HydraReader, _UsageReader]] = defaultdict(
        lambda: (_TracebackReader(), _HydraReader(), _UsageReader())
    )
    for line in lines_of(text):
        # The rank may stand in mid-line, because a progress bar leaves its line unfinished.
        prefix = _RANK.search(line)
        rank, line = (int(prefix[1]), line[prefix.end() :]) if prefix else (None, line)
        line = _GROUP_MARGIN.sub("", line)
        for reader in readers[rank]:
            if chain := reader.read(line):
                chain.rank = rank
                chains.append(chain)
    return [chain.finish() for chain in chains if chain.links and not chain.survived]


@dataclass
class _PartialLink:
    name: str
    message: list[str]
    where: str | None


@dataclass
class _PartialChain:
    """An `ErrorChain` whose lines are still being read."""

    survived: bool
    """Python printed the exception and went on, as it does for one in a thread or in `__del__`."""
    rank: int | None = None
    links: list[_PartialLink] = field(default_factory=list)
    lines: list[str] = field(default_factory=list)

    def finish(self) -> ErrorChain:
        chain = tuple(
            Raised(types=(link.name,), message="\n".join(link.message), where=link.where)
            for link in reversed(self.links)
        )
        return ErrorChain(chain, "\n".join(self.lines[-_KEPT_LINES:]) + "\n", self.rank)


class _TracebackReader:
    """Reads the lines of one process, and gathers the tracebacks in them."""

    def __init__(self) -> None:
        self._chain = _PartialChain(survived=False)
        self._frames: list[tuple[str, int]] | None = None
        self._indent = 0
        self._message: list[str] | None = None
        self._previous = ""

    def read(self, line: str) -> _PartialChain | None:
        """Takes the next line. Returns the chain that begins there, which later lines fill in."""
        begun = None
        frame = _FRAME.match(line) or _RICH_FRAME.match(line)
        is_syntax_error = frame and not frame[4] and self._frames is None
        if TRACEBACK_HEADER in line or is_syntax_error:
            begun = self._begin()
        if self._frames is not None:
            self._chain.lines.append(line)
            if frame:
                self._frames.append((frame[2], int(frame[3])))
                self._indent = len(frame[1])
            elif self._frames:
                self._seek_exception(line, self._frames)
        elif self._message and line.strip(_BLANK) and len(self._message) < _MESSAGE_LINES:
            self._message.append(line)
        else:
            self._message = None
        self._previous = line.strip() or self._previous
        return begun

    def _begin(self) -> _PartialChain | None:
        self._frames, self._message = [], None
        if self._previous.startswith(_CHAINING_LINES) and self._chain.links:
            self._chain.lines += ["", self._previous, ""]
            return None
        self._chain = _PartialChain(any(text in self._previous for text in _NOT_FATAL_LINES))
        return self._chain

    def _seek_exception(self, line: str, frames: list[tuple[str, int]]) -> None:
        # Source lines are indented further, and "INFO: ..." comes from a logger, not an exception.
        match = _EXCEPTION.match(line)
        if match and len(match[1]) < self._indent and not match[2].isupper():
            link = _PartialLink(match[2], [match[3] or ""], place(frames))
            self._chain.links.append(link)
            self._frames, self._message = None, link.message if ":" in line else None


class _HydraReader:
    """Finds the message that Hydra prints above its footer in place of a traceback."""

    def __init__(self) -> None:
        self._recent: deque[str] = deque(maxlen=_KEPT_LINES)

    def read(self, line: str) -> _PartialChain | None:
        if _HYDRA_JOB_FAILED in line:
            self._recent.clear()
        if not line.startswith(HYDRA_FOOTER):
            self._recent.append(line)
            return None
        lines = "\n".join(self._recent).strip().splitlines()
        self._recent.clear()
        if lines and _HYDRA_JOB_FAILED in lines[0]:
            lines = lines[1:]
            if any(TRACEBACK_HEADER in each for each in lines):
                return None  # The application raised, and its traceback says more.
        else:
            lines = lines[_start_of_hydra_message(lines) :]
        if not lines:
            return None
        # The second line has the particulars or the remedy. Indented lines are details.
        message = lines[0]
        if lines[1:] and lines[1][:1].strip():
            message += f"{' ' if message.endswith(('.', ':')) else ': '}{lines[1]}"
        return _PartialChain(False, links=[_PartialLink(HYDRA_ERROR, [message], None)], lines=lines)


def _start_of_hydra_message(lines: Sequence[str]) -> int:
    """The last line that opens as Hydra's errors do, or else the start of the last paragraph."""
    openings = [index for index, line in enumerate(lines) if _HYDRA_OPENING.match(line)]
    paragraphs = [index + 1 for index, line in enumerate(lines) if not line.strip()]
    return max(openings or paragraphs, default=0)


class _UsageReader:
    """Finds the error that argparse, click or typer prints right below a program's usage."""

    def __init__(self) -> None:
        self._usage: list[str] = []
        self._error: _PartialChain | None = None

    def read(self, line: str) -> _PartialChain | None:
        if self._error and line.startswith(("\t", "│ ")):
            # click lists an option's choices on further lines, and typer wraps its text in a box.
            self._error.links[0].message[0] += f" {_without_box(line)}"
            self._error.lines.append(line)
            return None
        self._error = None
        if line.startswith(_USAGE):
            self._usage = [line]
        elif self._usage and (not line or line.startswith(_USAGE_GOES_ON)):
            self._usage.append(line)
        elif self._usage:
            if match := _USAGE_MESSAGE.match(line):
                link = _PartialLink(USAGE_ERROR, [_without_box(match[1])], None)
                self._error = _PartialChain(False, links=[link], lines=[*self._usage, line])
            self._usage = []
        return self._error


def _without_box(line: str) -> str:
    return line.strip("│ \t")
