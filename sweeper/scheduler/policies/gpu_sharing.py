"""For `gpus_per_trial: auto`: how many trials share a GPU, and which may join which.

It starts with one trial a GPU, and allows one more while the measured peaks leave room and the last
one made the GPU as a whole faster. Trials differ in speed, so that is judged, where it can be, from
the same trials' steps per second before and after they got another neighbour.
"""

from __future__ import annotations

import re
import statistics
from collections import defaultdict, deque
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from sweeper.config.readers import show_size
from sweeper.diagnosis import Verdict
from sweeper.launchers.base import GpuAllocation
from sweeper.scheduler.specs import TrialId
from sweeper.study.record import Outcome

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


class GpuSharing:
    """Measures the attempts on each GPU, and says whether one more may join them.

    Attempts are named by their tokens, and trials by their ids.
    """

    def __init__(self, peaks: Iterable[int] = ()) -> None:
        """`peaks` are those of earlier runs."""
        self.limit = 1
        """How many trials a GPU may hold for now."""
        self.notices: dict[str, str] = {}
        """All that there is to say so far, each under a key that lets it be said once."""
        self._is_settled = False
        self._peaks = deque(peaks, _PEAKS_KEPT)
        self._attempts: dict[str, _SharingAttempt] = {}
        self._changed: dict[tuple[str, ...], float] = {}
        self._alone: set[TrialId] = set()
        self._speeds = defaultdict[tuple[str, int], dict[str, float]](dict)
        """By axis and by the number of attempts on the GPU: each attempt's steps per second."""

    def __contains__(self, token: str) -> bool:
        return token in self._attempts

    # Placing.

    def share_for(self, trial: TrialId | None, peak: int | None, place: GpuAllocation) -> float:
        """The part of that GPU's memory that the trial could have now. With 0 it has to wait.

        `peak` is that of its earlier attempts.
        """
        if not (others := self._on(place)):
            return 1.0
        expected, capacity = self._expected_peak(), place.capacity
        is_full = len(others) >= min(self.limit, place.most_trials) or any(
            t.is_alone for t in others
        )
        if is_full or trial in self._alone or not (expected and capacity):
            return 0.0
        # A trial's own peak is trusted once it has been through a second round of validation.
        held = (max(t.peak, t.earlier_peak or expected * (t.reports < 2)) for t in others)
        free = capacity - HEADROOM * sum(each or expected for each in held)
        return free / capacity if free >= HEADROOM * (peak or expected) else 0.0

    def emptiest(self, places: Sequence[GpuAllocation]) -> GpuAllocation:
        """The GPU to keep others from joining, so that a trial that waits gets its room."""
        return min(places, key=lambda place: (len(self._on(place)), place.gpus))

    def started(
        self, token: str, trial: TrialId | None, peak: int | None, place: GpuAllocation, now: float
    ) -> None:
        self._on_change(place, now)
        self._attempts[token] = _SharingAttempt(place, trial in self._alone, peak or 0)
        if len(together := self._on(place)) > 1:
            for attempt in together:
                attempt.has_shared = True

    # Measuring.

    def assigned(self, token: str, now: float) -> None:
        self._on_change(self._attempts[token].place, now)
        self._attempts[token].began = now

    def measured(self, token: str, peak: int | None) -> None:
        attempt = self._attempts[token]
        attempt.peak = max(attempt.peak, peak or 0)

    def stepped(self, token: str, step: int, now: float, *, is_report: bool) -> None:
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
            self._review(attempt.place)

    def ended(
        self, token: str, trial: TrialId | None, verdict: Verdict | None, steps: int, now: float
    ) -> bool:
        """Returns whether a neighbour may be to blame, so that the trial is to run again alone."""
        self._on_change(self._attempts[token].place, now)
        attempt = self._attempts.pop(token)
        if not verdict:
            return False
        if verdict.outcome in (Outcome.COMPLETE, Outcome.PRUNED):
            if attempt.peak:
                self._peaks.append(attempt.peak)
            if attempt.began is not None and (seconds := now - attempt.began) > 0:
                self._add_speed(
                    _WHOLE, round(attempt.attempt_seconds / seconds), token, steps / seconds
                )
            self._review(attempt.place, has_ended=True)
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

    def _review(self, place: GpuAllocation, *, has_ended: bool = False) -> None:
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
        self.notices.setdefault(f"{what} {self._is_settled}", text)


def _may_be_neighbours_doing(verdict: Verdict) -> bool:
    outcome, reason = verdict.outcome, verdict.reason or ""
    if outcome is Outcome.HOST_OOM:
        return verdict.cause != "over trial_memory"
    if outcome in (Outcome.ERROR, Outcome.CRASH):
        return bool(_MAY_BE_NEIGHBOURS.search(reason))
    if outcome is Outcome.DEVICE_FAULT:
        return "device-side assert" not in reason
    return outcome in (Outcome.GPU_OOM, Outcome.TIMEOUT, Outcome.STALLED)
