"""Runs a trial again if freezing, its own or a neighbour's, may have changed how it ended.

A frozen process's clocks go on, and its connections may time out. So a script that trains until a
deadline ends early after a thaw. Another may fail, even much later, as when other trials have
deleted its files. Such a trial starts over and is not paused. If it then gets further or no longer
fails, the study keeps no trial frozen from there on. The same holds once trials are seen to share a
file or a port, which does no harm while they run one after the other.
"""

from __future__ import annotations

import math
import re
from collections.abc import Iterator, Sequence

from sweeper.access.snapshot import TrialSnapshot
from sweeper.diagnosis import Verdict
from sweeper.scheduler import messages as m
from sweeper.scheduler import policy as p
from sweeper.scheduler.specs import TrialId
from sweeper.scheduler.states import Attempt, with_verdict
from sweeper.study.record import Outcome, Record
from sweeper.views.events import Notice
from sweeper_workers.protocol.messages import FilesUsed, Report
from sweeper_workers.protocol.orders import Ended, NowFrozen

_SOON = 2
"""What comes within this many reports of a thaw may be due to it."""
_NEARLY = 0.8
_PORT_IS_TAKEN = re.compile(r"(?i)address already in use|EADDRINUSE")


class FreezingChecks(p.Policy):
    def __init__(
        self, trials: Sequence[TrialSnapshot], max_step: int | None, *, may_freeze: bool
    ) -> None:
        found = {trial.record.freezing for trial in trials}
        self._may_freeze = may_freeze and "harmful" not in found
        self._was_harmless = "harmless" in found
        self._max_step = max_step
        self._longest = 0.0
        """A script has trained this long by its own clock, so it has no earlier deadline."""
        self._last_frozen: dict[str | None, float] = {}
        """By place, when a trial was last seen frozen there."""
        self._crowded_out: set[TrialId] = set()
        self._frozen_spans: dict[str, list[tuple[float, float]]] = {}
        self._overwritten: dict[str, str] = {}
        """By token: a file that the attempt read, and that was written while it was frozen."""
        self._causes: set[str | None] = set()
        """Of the failures that have come without a pause."""
        self._failed_after_thaw: set[TrialId] = set()
        self._orders: list[p.Order] = []

    def judge(self, attempt: Attempt, sweep: p.Sweep) -> p.Judgement | None:
        is_checked = attempt.trial and attempt.trial.record.freezing
        return p.Judgement.GO_ON if is_checked and not attempt.progress.has_diverged else None

    def hear(self, news: p.News, sweep: p.Sweep) -> Iterator[p.Order]:
        match news:
            case p.Asked(attempt, Report()) if not _is_soon_after_thaw(attempt, sweep):
                self._longest = max(self._longest, _by_its_clock(attempt, sweep))
            case NowFrozen(token=token):
                self._frozen_spans.setdefault(token, []).append((sweep.wall_time, math.inf))
            case p.AttemptStarted(attempt) if spans := self._frozen_spans.get(attempt.token):
                spans[-1] = spans[-1][0], sweep.wall_time
            case p.Asked(attempt, FilesUsed(reads=reads)):
                for start, end in self._frozen_spans.pop(attempt.token, ()):
                    for read in (each for each in reads if start < each.written < end):
                        self._overwritten[attempt.token] = read.path
            case p.TrialChanged() if not self._may_freeze:
                yield from map(p.Release, sweep.paused.values())
            case p.TrialChanged() | m.Exited():
                for attempt in sweep.paused.values():
                    self._last_frozen[attempt.allocation.place] = sweep.now
        orders, self._orders = self._orders, []
        yield from orders

    def review(self, end: p.AttemptEnd, sweep: p.Sweep) -> p.Rerun | Record | None:
        attempt, verdict, record = end.attempt, end.ending, end.record
        if not (record and attempt.trial and isinstance(verdict, Verdict)) or attempt.forced:
            return None
        id, place = attempt.trial.id, attempt.allocation
        if isinstance(end.how, Ended) and end.how.stop == "freezing":
            why = "it could not be thawed; starting over"  # The script is under no suspicion.
            return p.Rerun(record.but(starts_over=True), why, is_free=True)
        if shared := self._what_it_shared(attempt, verdict, record):
            self._stop_freezing(f"{id} {shared}; give each trial its own", sweep)
            return p.Rerun(record.but(starts_over=True, freezing="harmful"), "starting over")
        is_killed = verdict.outcome is Outcome.HOST_OOM and verdict.cause != "over trial_memory"
        if is_killed and self._ran_beside_frozen(attempt) and id not in self._crowded_out:
            self._crowded_out.add(id)
            self._orders += (p.Release(a) for a in sweep.paused.values() if a.is_beside(place))
            why = f"{verdict.outcome} beside frozen trials; again without them"
            return p.Rerun(record.but(starts_over=True), why, is_free=True)
        if not attempt.progress.is_thawed and verdict.outcome.is_fault:
            self._causes.add(verdict.cause)
        if record.freezing == "suspected":
            return self._conclude_check(attempt, verdict, record, sweep)
        if not attempt.progress.is_thawed:
            return None
        is_suspect = verdict.cause not in self._causes or _is_soon_after_thaw(attempt, sweep)
        if verdict.outcome.is_fault and is_suspect:
            self._failed_after_thaw.add(id)
            return p.Rerun(_anew(record), f"{verdict.reason}, after a pause; starting over")
        if verdict.outcome is Outcome.COMPLETE and self._may_have_met_deadline(attempt, sweep):
            why = "it ended early after a pause, perhaps by the clock; starting over, unpaused"
            return p.Rerun(_anew(record), why)
        return None

    def _ran_beside_frozen(self, attempt: Attempt) -> bool:
        place = attempt.allocation.place
        return self._last_frozen.get(place, -math.inf) >= attempt.started

    def _what_it_shared(self, attempt: Attempt, verdict: Verdict, record: Record) -> str | None:
        if path := self._overwritten.pop(attempt.token, None):
            return f"read {path}, which another trial wrote while it was frozen"
        is_taken = _PORT_IS_TAKEN.search(f"{verdict.reason} {verdict.traceback}")
        if is_taken and self._ran_beside_frozen(attempt) and record.freezing != "harmful":
            return "needs a port that a frozen trial may hold"
        return None

    def _stop_freezing(self, why: str, sweep: p.Sweep) -> None:
        if self._may_freeze:
            self._may_freeze = False
            then = "it goes on from its `trial.checkpoint()`, or starts over"
            self._orders.append(Notice(f"{why}. No trial is kept frozen from now on: {then}"))
            self._orders += map(p.Release, sweep.paused.values())

    def _may_have_met_deadline(self, attempt: Attempt, sweep: p.Sweep) -> bool:
        assert attempt.trial
        if sweep.ledgers[attempt.study].is_at_end(attempt.trial.id.number, self._max_step):
            return False
        if not self._may_freeze:
            return True
        is_late = _by_its_clock(attempt, sweep) >= _NEARLY * self._longest
        return is_late and (_is_soon_after_thaw(attempt, sweep) or not self._was_harmless)

    def _conclude_check(
        self, attempt: Attempt, verdict: Verdict, record: Record, sweep: p.Sweep
    ) -> Record | None:
        if verdict.outcome is not Outcome.COMPLETE:
            return None
        thawed = max(index for index, each in enumerate(record.history) if each.is_thawed)
        reached = max(each.last_step or 0 for each in record.history[: thawed + 1])
        has_failed = attempt.trial and attempt.trial.id in self._failed_after_thaw
        if (attempt.progress.last_step or 0) <= reached and not has_failed:
            self._was_harmless = True
            return with_verdict(record.but(freezing="harmless"), verdict)
        seen = "a trial got further without a pause than with one"
        causes = "a deadline, a connection or files that trials share"
        self._stop_freezing(f"{seen}, so the script may have {causes}", sweep)
        return with_verdict(record.but(freezing="harmful"), verdict)


def _anew(record: Record) -> Record:
    return record.but(starts_over=True, freezing="suspected")


def _by_its_clock(attempt: Attempt, sweep: p.Sweep) -> float:
    return attempt.earlier_seconds + sweep.now - attempt.started


def _is_soon_after_thaw(attempt: Attempt, sweep: p.Sweep) -> bool:
    if not (attempt.trial and attempt.progress.is_thawed):
        return False
    training = sweep.ledgers[attempt.study].trainings[attempt.trial.id.number]
    return len(training.steps) - attempt.progress.reports_before <= _SOON
