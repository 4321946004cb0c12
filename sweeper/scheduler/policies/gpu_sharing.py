"""For `gpus_per_trial: auto`: how many trials share a GPU, and which may join which.

It starts with one trial a GPU, and allows one more while the measured peaks leave room and the last
one made the GPU as a whole faster. Trials differ in speed, so that is judged, where it can be, from
the same trials' steps per second before and after they got another neighbour.
"""

from __future__ import annotations

import re
import statistics
from collections import defaultdict, deque
from collections.abc import Iterable
from dataclasses import dataclass, field

from sweeper.config.readers import show_size
from sweeper.diagnosis import Verdict
from sweeper.launchers.base import GpuAllocation, Lost
from sweeper.scheduler import messages as m
from sweeper.scheduler import policy as p
from sweeper.scheduler.policies.gpu_health import GpuHealth, may_be_gpus_doing
from sweeper.scheduler.specs import TrialId
from sweeper.scheduler.states import Attempt, ScheduledTrial
from sweeper.study.record import Outcome
from sweeper.views.events import Notice
from sweeper_workers.protocol import messages as wire
from sweeper_workers.protocol.orders import Ended, NowFrozen, Usage

HEADROOM = 1.1

_PEAKS_KEPT = 20
_LEAST_GAIN = 0.25
"""One more trial must bring this share of what it would on a GPU with time to spare."""
_FEWEST_SAMPLES = 3
_SHORTEST_TIMING, _LONG_TIMING = 1.0, 60.0
_WHOLE = "whole attempts"
_MAY_BE_NEIGHBOURS = re.compile(
    r"CUDA|cuDNN|CUBLAS|NCCL|full GPU|shared memory|already in use", re.IGNORECASE
)


@dataclass
class _Timing:
    steps: int = 0
    seconds: float = 0.0
    intervals: int = 0


@dataclass
class _SharingAttempt:
    """An attempt that holds a part of a GPU."""

    place: GpuAllocation
    is_alone: bool
    """No other attempt may join it on its GPU."""
    earlier_peak: int
    """The peak GPU memory of its trial's earlier attempts."""
    peak: int = 0
    reports: int = 0
    has_shared: bool = False
    began: float | None = None
    attempt_seconds: float = 0.0
    """The number of attempts on its GPU, summed over the seconds since it began."""
    is_training: bool = False
    last: dict[str, tuple[int, float]] = field(default_factory=dict)
    """On each axis, its latest step and the time, since its neighbours last changed."""
    timings: defaultdict[tuple[str, int], _Timing] = field(
        default_factory=lambda: defaultdict(_Timing)
    )


class GpuSharing(p.Policy):
    """Measures the attempts on each GPU, and says whether one more may join them.

    It comes before `GpuHealth`, so that what a neighbour may have caused counts against no GPU.
    """

    def __init__(self, health: GpuHealth, peaks: Iterable[int] = ()) -> None:
        """`peaks` are those of earlier runs."""
        self.limit = 1
        """How many trials a GPU may hold for now."""
        self._health = health
        self._notices: list[Notice] = []
        self._has_gpus, self._is_settled = True, False
        self._kept: set[tuple[str, ...]] = set()
        """While one slot is filled: the GPUs that are kept for more urgent trials that wait."""
        self._peaks = deque(peaks, _PEAKS_KEPT)
        self._attempts: dict[str, _SharingAttempt] = {}
        self._changed: dict[tuple[str, ...], float] = {}
        self._alone: set[TrialId] = set()
        self._speeds = defaultdict[tuple[str, int], dict[str, float]](dict)
        """By axis and by the number of attempts on the GPU: each attempt's steps per second."""

    def place(
        self, trial: ScheduledTrial | None, offers: list[p.Offer], sweep: p.Sweep
    ) -> list[p.Offer]:
        allowed = self._health.allowed(trial.id if trial else None, sweep.now)
        for place in (each for each in allowed if p.Offer(each) in offers):
            if place.gpus not in self._kept and (share := self._share_for(trial, place)):
                return [p.Offer(place, share)]
        if allowed and self._has_gpus:  # No other trial may join the emptiest GPU before this one.
            self._kept.add(min((len(self._on(place)), place.gpus) for place in allowed)[1])
        return []

    def review(self, end: p.AttemptEnd, sweep: p.Sweep) -> p.Rerun | None:
        attempt, trial = end.attempt, end.attempt.trial if end.record else None
        if not self._has_gpus:
            return None
        verdict = end.ending if isinstance(end.ending, Verdict) and not attempt.forced else None
        self._measured(attempt.token, attempt.gpu_peak(end.how))
        if self._ended(attempt, trial.id if trial else None, verdict, sweep.now) and verdict:
            why = f"{verdict.outcome}: {verdict.reason}; again with a GPU to itself"
            return p.Rerun(trial.record if trial else None, why, is_free=True)
        return None

    def hear(self, news: p.News, sweep: p.Sweep) -> Iterable[Notice]:
        match news if self._has_gpus else None:
            case m.SlotFree(vacancies=vacancies):
                self._has_gpus, self._kept = GpuAllocation() not in vacancies, set()
            case p.AttemptStarted(attempt):
                self._started(attempt, sweep.now)
            case NowFrozen(token=token) | m.Exited(how=Ended(token=token) | Lost(token)):
                if token in sweep.paused and token in self._attempts:
                    self._ended(sweep.paused[token], None, Verdict(Outcome.PRUNED), sweep.now)
            case m.Assigned(token):
                self._assigned(token, sweep.now)
            case Usage(token=token, peak_gpu_memory=peak) if token in sweep.attempts:
                self._measured(token, peak)
            case p.Asked(attempt, wire.Measure(step=int(step)) as message):
                self._measured(attempt.token, message.peak_gpu_memory)
                is_report = isinstance(message, wire.Report)
                self._stepped(attempt.token, step, sweep.now, is_report=is_report)
        notices, self._notices = self._notices, []
        return notices

    # Placing.

    def _share_for(self, trial: ScheduledTrial | None, place: GpuAllocation) -> float:
        """The part of that GPU's memory that the trial could have now. With 0 it has to wait."""
        if not (others := self._on(place)):
            return 1.0
        expected, capacity = self._expected_peak(), place.capacity
        is_alone, peak = self._needs_of(trial)
        is_full = len(others) >= min(self.limit, place.most_trials)
        if is_full or is_alone or any(t.is_alone for t in others) or not (expected and capacity):
            return 0.0
        # A trial's own peak is trusted once it has been through a second round of validation.
        held = (max(t.peak, t.earlier_peak or expected * (t.reports < 2)) for t in others)
        free = capacity - HEADROOM * sum(each or expected for each in held)
        return free / capacity if free >= HEADROOM * (peak or expected) else 0.0

    def _needs_of(self, trial: ScheduledTrial | None) -> tuple[bool, int]:
        """Whether it must run alone, and the peak of its earlier attempts."""
        return (trial.id in self._alone, trial.record.peak_gpu_memory or 0) if trial else (False, 0)

    def _started(self, attempt: Attempt, now: float) -> None:
        place = attempt.allocation
        self._on_change(place, now)
        self._attempts[attempt.token] = _SharingAttempt(place, *self._needs_of(attempt.trial))
        if len(together := self._on(place)) > 1:
            for each in together:
                each.has_shared = True
        if attempt.assignment:  # It was frozen.
            self._assigned(attempt.token, now)

    # Measuring.

    def _assigned(self, token: str, now: float) -> None:
        self._on_change(self._attempts[token].place, now)
        self._attempts[token].began = now

    def _measured(self, token: str, peak: int | None) -> None:
        attempt = self._attempts[token]
        attempt.peak = max(attempt.peak, peak or 0)

    def _stepped(self, token: str, step: int, now: float, *, is_report: bool) -> None:
        """Reports often count epochs where logs count batches, so each is timed on its own axis."""
        attempt, axis = self._attempts[token], "reports" if is_report else "logs"
        attempt.reports += is_report
        if not attempt.is_training:
            attempt.is_training = True
            self._on_change(attempt.place, now)
        together = self._on(attempt.place)
        # A neighbour that is still loading its data would make sharing look free.
        if not all(each.is_training for each in together):
            return
        last_step, last_time = attempt.last.setdefault(axis, (step, now))
        if step <= last_step:
            return
        attempt.last[axis] = step, now
        timing = attempt.timings[axis, len(together)]
        timing.steps += step - last_step
        timing.seconds += now - last_time
        timing.intervals += 1
        if timing.seconds >= (
            _SHORTEST_TIMING if timing.intervals >= _FEWEST_SAMPLES else _LONG_TIMING
        ):
            self._add_speed(axis, len(together), token, timing.steps / timing.seconds)
            self._adjust_limit(attempt.place)

    def _ended(
        self, ended: Attempt, trial: TrialId | None, verdict: Verdict | None, now: float
    ) -> bool:
        """Returns whether a neighbour may be to blame, so that the trial is to run again alone."""
        self._on_change(self._attempts[ended.token].place, now)
        attempt = self._attempts.pop(ended.token)
        if not verdict:
            return False
        if verdict.outcome in (Outcome.COMPLETE, Outcome.PRUNED):
            if attempt.peak:
                self._peaks.append(attempt.peak)
            if attempt.began is not None and (seconds := now - attempt.began) > 0:
                steps = 1 + (ended.progress.last_step or 0) - (ended.progress.first_step or 0)
                together = round(attempt.attempt_seconds / seconds)
                self._add_speed(_WHOLE, together, ended.token, steps / seconds)
            self._adjust_limit(attempt.place, has_ended=True)
        blames_neighbour = attempt.has_shared and _may_be_neighbours_doing(verdict)
        if verdict.outcome is Outcome.GPU_OOM and not blames_neighbour and attempt.place.capacity:
            self._peaks.append(attempt.place.capacity)
        if trial is not None and (blames_neighbour or verdict.outcome is Outcome.GPU_OOM):
            self._alone.add(trial)
        # These would hit trial after trial: a load that needs more room, a GPU that takes one
        # process at a time, and a `trial_timeout` that sharing makes too short.
        recurs = trial is None or verdict.broken_gpu or verdict.outcome is Outcome.TIMEOUT
        if blames_neighbour and recurs and self.limit > 1:
            self.limit, self._is_settled = self.limit - 1, True
            self._say("keeping", f"with more, one ended as {verdict.outcome}: {verdict.reason}")
        return blames_neighbour

    def _on(self, place: GpuAllocation) -> list[_SharingAttempt]:
        return [attempt for attempt in self._attempts.values() if attempt.place.gpus == place.gpus]

    def _on_change(self, place: GpuAllocation, now: float) -> None:
        """Call this before the attempts on a GPU change. No timing may span that moment."""
        together, since = self._on(place), self._changed.get(place.gpus, now)
        self._changed[place.gpus] = now
        for attempt in together:
            attempt.last.clear()
            attempt.attempt_seconds += len(together) * (now - since) * (attempt.began is not None)

    def _add_speed(self, axis: str, together: int, token: str, speed: float) -> None:
        speeds = self._speeds[axis, together]
        if token in speeds or len(speeds) < _PEAKS_KEPT:
            speeds[token] = speed

    def _expected_peak(self) -> int:
        """What nine trials in ten stay under, or 0 if nothing has been measured."""
        running = (attempt.peak for attempt in self._attempts.values() if attempt.timings)
        peaks = sorted(filter(None, (*self._peaks, *running)))
        return peaks[-1 - len(peaks) // 10] if peaks else 0

    # Choosing the limit.

    def _adjust_limit(self, place: GpuAllocation, *, has_ended: bool = False) -> None:
        count = self.limit
        if self._is_settled:
            return
        is_timed = any(self._speeds[axis, 1] for axis in ("reports", "logs"))
        gain = self._gain(count) if count > 1 else None
        if not (gain if count > 1 else is_timed or len(self._speeds[_WHOLE, 1]) >= _FEWEST_SAMPLES):
            return
        gave = f"{count} gave {gain:.2f} times the steps per second of {count - 1}" if gain else ""
        if gain and gain < 1 + _LEAST_GAIN / (count - 1):
            self.limit, self._is_settled = count - 1, True
            self._say("keeping", f"{gave}, which is too little")
            return
        peak, capacity = self._expected_peak(), place.capacity
        if not (peak and capacity):
            if has_ended:
                self._say("keeping", "their GPU memory cannot be measured here")
            return
        sizes = f"a trial takes up to {show_size(peak)} of {show_size(capacity)}"
        if count >= place.most_trials:
            full = "`n_jobs`, the cores or another program on the GPU leave no room for more"
            self._say("keeping", full, gave)
        elif (count + 1) * HEADROOM * peak > capacity:
            self._say("keeping", sizes, gave)
        else:
            self.limit += 1
            self._say("trying", sizes, gave)

    def _gain(self, count: int) -> float | None:
        """A GPU's steps per second with that many trials, against one fewer. None if unknown."""
        paired, unpaired = [], []
        for axis in ("reports", "logs", _WHOLE):
            fewer, more = self._speeds[axis, count - 1], self._speeds[axis, count]
            paired += [more[token] / fewer[token] for token in more.keys() & fewer.keys()]
            if fewer and len(more) >= _FEWEST_SAMPLES:
                unpaired.append(
                    statistics.median(more.values()) / statistics.median(fewer.values())
                )
        ratios = paired or unpaired
        return statistics.median(ratios) * count / (count - 1) if ratios else None

    def _say(self, verb: str, *reasons: str) -> None:
        what = f"{verb} {self.limit} trial{'s' * (self.limit > 1)} a GPU"
        text = f"gpus_per_trial: {what}: {', and '.join(filter(None, reasons))}"
        self._notices.append(Notice(text, False, f"sharing:{what} {self._is_settled}"))


def _may_be_neighbours_doing(verdict: Verdict) -> bool:
    outcome, reason = verdict.outcome, verdict.reason or ""
    if outcome is Outcome.HOST_OOM:
        return verdict.cause != "over trial_memory"
    if outcome in (Outcome.ERROR, Outcome.CRASH):
        return bool(_MAY_BE_NEIGHBOURS.search(reason))
    is_crowding = outcome in (Outcome.GPU_OOM, Outcome.TIMEOUT, Outcome.STALLED)
    return is_crowding or may_be_gpus_doing(verdict)
