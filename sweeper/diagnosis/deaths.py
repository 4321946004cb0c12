"""Explains the death of a process that raised nothing: the trial's own, or a child of it."""

from __future__ import annotations

import re

from sweeper.diagnosis import reasons
from sweeper.diagnosis.evidence import Evidence, Verdict
from sweeper.diagnosis.stacks import Fatality
from sweeper.diagnosis.tracebacks import lines_of
from sweeper.study.record import Outcome
from sweeper_workers.system.signals import name_of

_MEANINGS = {
    "SIGSEGV": "Segmentation fault",
    "SIGABRT": "Aborted",
    "SIGBUS": "Bus error",
    "SIGFPE": "Floating point exception",
    "SIGILL": "Illegal instruction",
}
_AS_LOADERS_SAY = {text: name for name, text in _MEANINGS.items()} | {"Killed": "SIGKILL"}
_CHILDS_SIGNAL = re.compile(
    r"terminated with signal (SIG\w+)|died with <Signals\.(SIG\w+)|killed by signal: ([\w ]+)"
    r"|Root Cause \(first observed failure\):(?s:.{0,400}?)exitcode *: -(\d{1,3})"
)
_SHELLS_SIGKILL = 128 + 9
_UNTOLD_SIGNAL = re.compile(rf"terminated abruptly|SIGKILL\(-9\)|exit status {_SHELLS_SIGKILL}")


def status_without_result(evidence: Evidence) -> int | None:
    """The exit status of the first rank that left no result."""
    if len(evidence.results) >= evidence.ranks:
        return None
    statuses = list(evidence.ended.statuses)
    for result in evidence.results:
        if (explained := 1 if result.failure else 0) in statuses:
            statuses.remove(explained)
    return statuses[0] if statuses else None


def childs_signal(text: str) -> str | None:
    """The signal that a launcher, a pool or a data loader says has killed its child."""
    if not (match := _CHILDS_SIGNAL.search(text)):
        return None
    if match[4]:
        return name_of(int(match[4]))
    return match[1] or match[2] or _AS_LOADERS_SAY.get(match[3])


def may_be_sigkill(signal: str | None, status: int | None, text: str) -> bool:
    if signal:
        return signal == "SIGKILL"
    return status == _SHELLS_SIGKILL or bool(_UNTOLD_SIGNAL.search(text))


def by_signal(fatality: Fatality, log: str, *, child: bool) -> Verdict:
    signal = fatality.signal
    said = f"{'a child process was ' if child else ''}killed by {signal}"
    if signal in _MEANINGS:
        said += f" ({_MEANINGS[signal].lower()})"
    cause = reason = reasons.at(said, fatality.place)
    if signal == "SIGKILL":
        reason += ", with no sign of who sent it"
    elif thrown := re.search(r"what\(\): +(\S.*)", log):
        reason += f": {reasons.quote(thrown[1])}"
    return Verdict(Outcome.CRASH, reason=reason, cause=cause, traceback=fatality.text)


def by_exit(evidence: Evidence, status: int) -> Verdict:
    if evidence.command and status:
        outcome, cause = Outcome.ERROR, f"the command exited with status {status}"
    else:
        outcome, cause = Outcome.CRASH, f"exited with status {status} without a result"
    lines = [line for line in lines_of(evidence.ended.log) if line.strip()]
    reason = f"{cause}; its last line was: {reasons.quote(lines[-1])}" if lines else cause
    return Verdict(outcome, reason=reason, cause=cause)
