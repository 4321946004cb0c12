"""The verdict on an attempt, and the wording of its one-line reason."""

from __future__ import annotations

import re
from dataclasses import dataclass, replace

from sweeper.config.readers import show_size
from sweeper.diagnosis import known_failures
from sweeper.diagnosis.known_failures import FailureMatch
from sweeper.diagnosis.printed_errors import ErrorChain, lines_of
from sweeper.study.record import Outcome
from sweeper_workers.protocol.messages import Raised

_LONGEST_QUOTE = 240
_NUMBER_OR_PATH = re.compile(r"(?<!\w)/[^\s'\"]+|0x[0-9a-fA-F]+|-?\d[\d.]*(?:e[-+]?\d+)?")


@dataclass(frozen=True)
class Verdict:
    """How an attempt ended, and why."""

    outcome: Outcome
    values: tuple[float, ...] | None = None
    reason: str | None = None
    """One line for a person."""
    cause: str | None = None
    """The reason without its numbers and paths, by which failures are grouped."""
    traceback: str | None = None
    crowded: bool = False
    """The attempt would have fitted on its GPU but for other processes."""
    disk_full: bool = False
    broken_gpu: bool = False
    """The message blames the GPU itself, and not a kernel."""

    def was_out_of_disk(self, free: float) -> bool:
        """Whether a full disk made the attempt fail. `free` is the bytes that are left now.

        A trial that names a full disk may have removed its partial file since, so more may be free.
        On a disk that is quite full, a trial may have had no room to write its error.
        """
        return self.outcome.is_fault and free < (2**30 if self.disk_full else 2**16)


def quote(text: str) -> str:
    """The text's first line, made safe to print. If it ends in a colon, the second follows."""
    lines = [" ".join(line.split()) for line in lines_of(text) if line.strip()] or [""]
    line = " ".join(lines[:2]) if lines[0].endswith(":") else lines[0]
    line = "".join(char if char.isprintable() else "?" for char in line)
    return line if len(line) <= _LONGEST_QUOTE else f"{line[:_LONGEST_QUOTE]}..."


def at(text: str, where: str | None, rank: int | None = None) -> str:
    """The text, followed by the line of code and the rank where they are known."""
    located = f"{text.rstrip('.')}, at {quote(where)}" if where else text
    return located if rank is None else f"{located} on rank {rank}"


def _headline(raised: Raised) -> str:
    name, message = quote(raised.types[0]) or "Exception", quote(raised.message)
    return f"{name}: {message}" if message else name


def of_match(match: FailureMatch, where: str | None, rank: int | None = None) -> Verdict:
    """The verdict for a known failure."""
    failure, line = match.failure, match.line
    said = quote(line.rpartition("what():")[2]) or failure.cause
    if failure.outcome.is_out_of_memory and (size := known_failures.requested_size(line)):
        said = f"tried to allocate {show_size(size)}"
    elif failure.outcome is Outcome.ERROR:
        said = failure.cause if failure.cause_is_reason else f"{failure.cause}: {said}"
    on_gpu = failure.outcome is Outcome.GPU_OOM
    others = known_failures.held_by_other_processes(line) if on_gpu else None
    if others:
        said += f" while other processes held {show_size(others)}"
    return Verdict(
        failure.outcome,
        reason=_with_hint(at(said, where, rank), failure.hint),
        cause=failure.cause,
        crowded=others is not None,
        disk_full=failure is known_failures.FULL_DISK,
        broken_gpu=failure is known_failures.BROKEN_GPU,
    )


def of_known_exception(error: ErrorChain) -> Verdict | None:
    """The verdict for the known failure that is nearest to the root cause, if there is one."""
    for link in reversed(error.chain):
        if match := known_failures.match_exception(link):
            return replace(of_match(match, link.where, error.rank), traceback=error.text)
    return None


def of_exception(error: ErrorChain) -> Verdict:
    """The verdict for any other exception. It names both ends of the chain, as either may help."""
    outer, root = error.chain[0], error.chain[-1]
    if _headline(outer) == _headline(root):
        outer = root
    outcome, said = Outcome.ERROR, _headline(outer)
    if "SystemExit" in outer.types:
        code = quote(outer.message)
        code = code if re.fullmatch(r"-?\d*", code) else repr(code)
        outcome, said = Outcome.CRASH, f"called sys.exit({code}) without a result"
    reason = at(said, outer.where, error.rank)
    if root is not outer:
        reason += f" (from {at(_headline(root), root.where)})"
    return Verdict(
        outcome,
        reason=_with_hint(reason, known_failures.hint_for(root.message)),
        cause=at(_NUMBER_OR_PATH.sub("#", said), outer.where),
        traceback=error.text,
    )


def _with_hint(reason: str, hint: str | None) -> str:
    return f"{reason}; {hint}" if hint else reason
