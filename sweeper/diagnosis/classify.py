"""Decides how an attempt ended.

The evidence counts in this order: Sweeper's own reason for stopping the attempt, the result or the
exception that it sent, its log, and the exit statuses of its processes.
"""

from __future__ import annotations

import math
import re
from dataclasses import dataclass, replace

from sweeper.config.readers import show_size
from sweeper.diagnosis import known_failures, verdicts
from sweeper.diagnosis.printed_errors import (
    HYDRA_ERROR,
    TRACEBACK_HEADER,
    USAGE_ERROR,
    ErrorChain,
    find_errors,
    lines_of,
)
from sweeper.diagnosis.stacks import (
    SIGNALS,
    FatalSignal,
    Stack,
    find_fatal_signal,
    find_stacks,
    text_of,
)
from sweeper.diagnosis.verdicts import Verdict, at, quote
from sweeper.study.record import Outcome
from sweeper_workers.protocol.job import Limits
from sweeper_workers.protocol.messages import Result
from sweeper_workers.protocol.orders import Ended
from sweeper_workers.system.signals import name_of

_DEEPEST_WRAPPING = 5
_PLACES_NAMED = 3
_KERNEL_OOM_KILL = "killed by the kernel for lack of memory"
_CHILD_KILLED = re.compile(
    r"terminated with signal (SIG\w+)|died with <Signals\.(SIG\w+)|killed by signal: ([\w ]+)"
    r"|Root Cause \(first observed failure\):(?s:.{0,400}?)exitcode *: -(\d{1,3})"
)
_SIGKILL_STATUS_IN_SHELL = 128 + 9
_POSSIBLE_SIGKILL = re.compile(
    rf"terminated abruptly|SIGKILL\(-9\)|exit status {_SIGKILL_STATUS_IN_SHELL}"
)


@dataclass(frozen=True)
class Evidence:
    """All that is known about an attempt that has ended."""

    results: tuple[Result, ...]
    """In the order of their arrival. A rank that died has none."""
    ended: Ended
    limits: Limits
    command: bool = False
    ranks: int = 1
    last_report: float | None = None


def diagnose(evidence: Evidence) -> Verdict:
    """The outcome of the attempt, with its values or the reason why it has none."""
    stop = evidence.ended.stop
    if stop == "container_memory":
        reason = "killed as its container ran out of memory, which would have ended the whole sweep"
        return Verdict(Outcome.HOST_OOM, reason=reason, cause="over the container's memory")
    if stop == "memory":
        return _over_memory(evidence)
    if stop == "job_memory" and not any(result.values for result in evidence.results):
        reason = "Slurm ended its job for using more memory than it had asked for (`slurm.mem`)"
        return Verdict(Outcome.HOST_OOM, reason=reason, cause="over the job's memory")
    if stop in ("timeout", "stall") and not _was_only_delivering(evidence):
        return _over_time(evidence)
    symptoms = []
    for result in evidence.results:
        if error := _error_of(result, evidence):
            if not _is_symptom(error):
                return _of_exception(_with_cause_of_exit(error, evidence.ended.log), evidence)
            symptoms.append(error)
        elif result.values and stop != "peer":
            return _of_values(result.values)
        elif result.pruned and not _first_rank_has_values(evidence):
            return _of_pruning(evidence)
    return _of_log_and_statuses(evidence, symptoms)


def _of_values(values: tuple[float, ...]) -> Verdict:
    if all(map(math.isfinite, values)):
        return Verdict(Outcome.COMPLETE, values)
    reason = f"returned {', '.join(f'{value:g}' for value in values)}"
    return Verdict(Outcome.DIVERGED, reason=reason, cause="not a finite value")


def _of_pruning(evidence: Evidence) -> Verdict:
    if evidence.last_report is None or math.isfinite(evidence.last_report):
        return Verdict(Outcome.PRUNED)
    reason = f"reported {evidence.last_report}"
    return Verdict(Outcome.DIVERGED, reason=reason, cause="not a finite value")


def _first_rank_has_values(evidence: Evidence) -> bool:
    return evidence.ended.stop != "peer" and any(result.values for result in evidence.results)


def _error_of(result: Result, evidence: Evidence) -> ErrorChain | None:
    """The rank's exception. If its message quotes a child's traceback, the child's exception."""
    if not result.failure:
        return None
    chain = result.failure.chain
    for _ in range(_DEEPEST_WRAPPING):
        quoting = next((link for link in reversed(chain) if TRACEBACK_HEADER in link.message), None)
        if not (quoting and (inner := _first_real_error(find_errors(quoting.message)))):
            break
        chain = inner.chain
    return ErrorChain(chain, result.failure.traceback, result.rank if evidence.ranks > 1 else None)


def _with_cause_of_exit(error: ErrorChain, log: str) -> ErrorChain:
    """Adds to a bare `sys.exit` the error that Hydra or a parser printed before calling it."""
    if "SystemExit" not in error.chain[0].types or verdicts.of_known_exception(error):
        return error
    last = next(reversed(find_errors(log)), None)
    if last and last.chain[0].types[0] in (HYDRA_ERROR, USAGE_ERROR):
        return replace(error, chain=(error.chain[0], *last.chain))
    return error


def _is_symptom(error: ErrorChain) -> bool:
    """Whether the error only says that something went wrong elsewhere."""
    if verdicts.of_known_exception(error):
        return False
    return (
        known_failures.is_stop_or_lost_peer(error.chain)
        or any(map(known_failures.is_wrapper, error.chain))
        or error.chain[0].types[0] == "MetricNotFound"
    )


def _first_real_error(found: list[ErrorChain]) -> ErrorChain | None:
    """The last error of the rank that failed first. A rank has survived its earlier errors."""
    last = {one.rank: index for index, one in enumerate(found) if not _is_symptom(one)}
    if len(last) > 1:
        last.pop(None, None)  # An error with no rank is the launcher's.
    return found[min(last.values())] if last else None


def _of_exception(error: ErrorChain, evidence: Evidence) -> Verdict:
    if _is_pruning(error, evidence):
        return _of_pruning(evidence)
    return verdicts.of_known_exception(error) or verdicts.of_exception(error)


def _is_pruning(error: ErrorChain, evidence: Evidence) -> bool:
    """Whether the error is a TrialPruned that a child process or a command raised.

    A rank that is pruned says so in its result. It sends a TrialPruned as its own failure only if
    that was raised while the objective was being imported, which is an error.
    """
    own = (result.failure.chain for result in evidence.results if result.failure)
    return error.chain[0].types[0] == "TrialPruned" and error.chain not in own


def _of_log_and_statuses(evidence: Evidence, symptoms: list[ErrorChain]) -> Verdict:
    """The verdict from the log and the exit statuses, when no rank has said what went wrong."""
    log = evidence.ended.log
    status = _status_without_result(evidence)
    if status is None and (stopped := _stopped_from_outside(evidence, symptoms)):
        return stopped
    found = find_errors(log)
    logged = _first_real_error(found)
    # What a wrapper says about its child counts only if no real error was printed after it.
    said = "" if logged and logged is found[-1] else log
    said += "".join(link.message for error in symptoms for link in error.chain)
    died = status is not None and status < 0
    signal = name_of(-status) if status and died else _signal_of_child(said)
    # The kernel counts its kills for the whole control group, so the victim may be another process.
    if evidence.ended.oom_killed and _may_be_sigkill(signal, status, said):
        return Verdict(Outcome.HOST_OOM, reason=_KERNEL_OOM_KILL, cause=_KERNEL_OOM_KILL)
    # An objective sends its exception, so one that is only in the log did not end it. A command or
    # a child process does end with a printed exception, and may abort while it exits.
    exited = not died and signal in (None, "SIGABRT") and (evidence.command or status is None)
    if logged and (exited or verdicts.of_known_exception(logged)):
        return _of_exception(logged, evidence)
    fatal = find_fatal_signal(log, signal)
    if match := known_failures.match_text(log):
        return replace(verdicts.of_match(match, fatal.place), traceback=fatal.text)
    if fatal.signal:
        return _of_signal(fatal, log, child=not died)
    if status is None and symptoms:
        return verdicts.of_exception(symptoms[0])
    if evidence.command and found:
        return verdicts.of_exception(found[0])
    return _of_exit(evidence, status or 0)


def _stopped_from_outside(evidence: Evidence, symptoms: list[ErrorChain]) -> Verdict | None:
    """The verdict if a stop signal was the first failure. The supervisor sends one only later."""
    for link in symptoms[0].chain if symptoms else ():
        if link.types[0] == "Terminated":
            cause = f"stopped by {quote(link.message)}, which Sweeper did not send"
            reason = at(cause, None if evidence.command else link.where, symptoms[0].rank)
            return Verdict(Outcome.CRASH, reason=reason, cause=cause, traceback=symptoms[0].text)
    return None


# A process that died or exited without raising: the trial's own, or a child of it.


def _status_without_result(evidence: Evidence) -> int | None:
    """The exit status of the first rank that left no result."""
    if len(evidence.results) >= evidence.ranks:
        return None
    statuses = list(evidence.ended.statuses)
    for result in evidence.results:
        if (explained := 1 if result.failure else 0) in statuses:
            statuses.remove(explained)
    return statuses[0] if statuses else None


def _signal_of_child(text: str) -> str | None:
    """The signal that a launcher, a pool or a data loader says has killed its child."""
    if not (match := _CHILD_KILLED.search(text)):
        return None
    if match[4]:
        return name_of(int(match[4]))
    return match[1] or match[2] or SIGNALS.get(match[3])


def _may_be_sigkill(signal: str | None, status: int | None, text: str) -> bool:
    if signal:
        return signal == "SIGKILL"
    return status == _SIGKILL_STATUS_IN_SHELL or bool(_POSSIBLE_SIGKILL.search(text))


def _of_signal(fatal: FatalSignal, log: str, *, child: bool) -> Verdict:
    signal = fatal.signal
    said = f"{'a child process was ' if child else ''}killed by {signal}"
    if signal != "SIGKILL":
        said += "".join(f" ({text.lower()})" for text, name in SIGNALS.items() if name == signal)
    cause = reason = at(said, fatal.place)
    if signal == "SIGKILL":
        reason += ", with no sign of who sent it"
    elif what := re.search(r"what\(\): +(\S.*)", log):
        reason += f": {quote(what[1])}"
    return Verdict(Outcome.CRASH, reason=reason, cause=cause, traceback=fatal.text)


def _of_exit(evidence: Evidence, status: int) -> Verdict:
    if evidence.command and status:
        outcome, cause = Outcome.ERROR, f"the command exited with status {status}"
    else:
        outcome, cause = Outcome.CRASH, f"exited with status {status} without a result"
    lines = [line for line in lines_of(evidence.ended.log) if line.strip()]
    reason = f"{cause}; its last line was: {quote(lines[-1])}" if lines else cause
    return Verdict(outcome, reason=reason, cause=cause)


# An attempt that its supervisor stopped for breaking a limit.


def _over_memory(evidence: Evidence) -> Verdict:
    used, limit = evidence.ended.peak_memory or 0, evidence.limits.memory or 0
    said = f"used {show_size(used)}, over the trial_memory of {show_size(limit)}"
    reason = at(said, _interrupted_at(evidence))
    return Verdict(Outcome.HOST_OOM, reason=reason, cause="over trial_memory")


def _over_time(evidence: Evidence) -> Verdict:
    stacks = find_stacks(evidence.ended.log)
    places = _places(stacks, evidence.ranks)
    where, elsewhere = places[0] if places else _interrupted_at(evidence), places[1:]
    if evidence.ended.stop == "timeout":
        outcome, cause = Outcome.TIMEOUT, "over trial_timeout"
        said = f"still running after the trial_timeout of {evidence.limits.timeout or 0:g}s"
    else:
        outcome, cause = Outcome.STALLED, at("silent for stall_timeout", where)
        said = f"silent for the stall_timeout of {evidence.limits.stall or 0:g}s"
    reason = at(said, where)
    if elsewhere:
        reason += f" (also at {quote(', '.join(elsewhere))})"
    # A thread or a worker that dies leaves the trial waiting, and only the log says why.
    if outcome is Outcome.STALLED and (earlier := _earlier_trouble(evidence.ended.log)):
        reason += f"; before that: {earlier}"
    return Verdict(outcome, reason=reason, cause=cause, traceback=text_of(stacks))


def _was_only_delivering(evidence: Evidence) -> bool:
    """Whether time ran out after the objective had ended, as it waited for the coordinator."""
    mains = [stack for stack in find_stacks(evidence.ended.log) if stack.is_main]
    return (
        bool(mains and evidence.results)
        and not any(stack.own_place for stack in mains)
        and not any(result.signals for result in evidence.results)
    )


def _earlier_trouble(log: str) -> str | None:
    """A known failure or the death of a child that the log shows before a stall."""
    if match := known_failures.match_text(log):
        return quote(match.line)
    if (fatal := find_fatal_signal(log, None)).signal:
        return at(f"a child process was killed by {fatal.signal}", fatal.place)
    return None


def _places(stacks: list[Stack], ranks: int) -> list[str]:
    """Where the main threads were, then where other threads were in the user's code."""
    mains = [stack.place for stack in stacks if stack.is_main][-ranks:]
    others = [stack.own_place for stack in stacks if not stack.is_main]
    return [*dict.fromkeys(filter(None, mains + others))][:_PLACES_NAMED]


def _interrupted_at(evidence: Evidence) -> str | None:
    """The line at which the supervisor's stop signal reached the objective."""
    if evidence.command:
        return None  # The exception was raised in our own wait for the command.
    links = (link for result in evidence.results if result.failure for link in result.failure.chain)
    return next((link.where for link in links if link.types[0] == "Terminated"), None)
