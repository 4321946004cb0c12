"""The states of a trial, of an attempt and of the run, and the moves between them."""

from __future__ import annotations

import signal
from collections import Counter
from dataclasses import dataclass, field
from enum import Enum, auto

from sweeper.diagnosis import Verdict
from sweeper.launchers.base import GpuAllocation, Lost
from sweeper.resources.oom_history import MemoryLimits
from sweeper.scheduler.ledger import Progress
from sweeper.scheduler.messages import Exited, IncomingRequest, Launched
from sweeper.scheduler.specs import TrialId, TrialSpec
from sweeper.study.manifest import State
from sweeper.study.record import Record
from sweeper_workers.protocol.job import Limits
from sweeper_workers.protocol.messages import Assignment, Result
from sweeper_workers.protocol.orders import Ended
from sweeper_workers.system import signals

MAX_RESTARTS = 50
"""A trial may be cut off this often in a row, for reasons that cost it nothing."""


class Cut(Enum):
    """Ways in which an attempt ends with no verdict on the trial."""

    INTERRUPTED = "interrupted"
    LOST = "lost its supervisor or its machine"
    PREEMPTED = "had its slot taken back by the cluster"
    OUTLASTED = "reached the time limit of its job"
    STARTS_OVER = "has to start over"
    STALE = "set an environment variable that a preloaded library had already read"


def with_verdict(record: Record, verdict: Verdict) -> Record:
    names = ("outcome", "values", "reason", "cause", "traceback")
    return record.but(**{name: getattr(verdict, name) for name in names})


class AttemptPhase(Enum):
    LOADING = auto()
    """Its process starts and imports the objective."""
    ASSIGNING = auto()
    """It is ready, and waits for its trial to be drawn and stored."""
    RUNNING = auto()
    FROZEN = auto()
    """Its trial is paused. It waits in `should_prune`, and has no slot."""
    RELEASED = auto()
    """It cannot stay frozen, so it has been told to prune. It may save, and nothing else counts."""
    DISMISSED = auto()
    """There is no use for it, and whatever it asks is refused."""
    EXITED = auto()
    """Its processes are gone, and its verdict is about to be given."""


_ENDS = {AttemptPhase.DISMISSED, AttemptPhase.EXITED}
MOVES = {
    AttemptPhase.LOADING: {AttemptPhase.ASSIGNING, *_ENDS},
    AttemptPhase.ASSIGNING: {AttemptPhase.RUNNING, *_ENDS},
    AttemptPhase.RUNNING: {AttemptPhase.FROZEN, *_ENDS},
    AttemptPhase.FROZEN: {AttemptPhase.RUNNING, AttemptPhase.RELEASED, *_ENDS},
    AttemptPhase.RELEASED: _ENDS,
    AttemptPhase.DISMISSED: {AttemptPhase.EXITED},
    AttemptPhase.EXITED: set(),
}


@dataclass(eq=False)
class ScheduledTrial:
    """One of this folder's trials that has not ended. Its state is its record's outcome."""

    id: TrialId
    record: Record
    attempt: Attempt | None = None
    is_feasible: bool = True
    """False once it has broken a constraint in this run."""
    restarts: int = 0
    """Its attempts in this run that were cut off through no fault of its own."""
    blind_checkpoints: int = 0
    """Its attempts in this run that saved a checkpoint, but reported no step."""

    def note_checkpoint(self, progress: Progress) -> None:
        """Count its restarts anew if the attempt that saved a checkpoint got further.

        Without a reported step that cannot be told, so it is believed only so many times.
        """
        is_blind = progress.last_step is None
        self.blind_checkpoints += is_blind
        if not (progress.is_catching_up or (is_blind and self.blind_checkpoints > MAX_RESTARTS)):
            self.restarts = 0


class RankAgreement:
    """Gives a rank's n-th `should_prune` the answer that rank 0 got to its n-th."""

    def __init__(self) -> None:
        self._answers: list[bool] = []
        self._last_answer: bool | None = None
        self._asked: Counter[int] = Counter()
        self.waiting: list[tuple[int, IncomingRequest]] = []

    def lead(self, answer: bool) -> None:
        self._answers.append(answer)

    def follow(self, rank: int, request: IncomingRequest) -> None:
        self.waiting.append((self._asked[rank], request))
        self._asked[rank] += 1

    def conclude(self, pruned: bool) -> None:
        """Rank 0 has its result, so any further question is answered with whether it pruned."""
        self._last_answer = pruned

    def take_answered(self) -> list[tuple[IncomingRequest, bool]]:
        """The waiting requests that have an answer by now."""
        waiting, self.waiting, answered = self.waiting, [], []
        for index, request in waiting:
            answer = self._answers[index] if index < len(self._answers) else self._last_answer
            if answer is None:
                self.waiting.append((index, request))
            else:
                answered.append((request, answer))
        return answered


@dataclass(eq=False)
class Attempt:
    """One process tree that works on a trial, from the order to start it until its verdict."""

    launched: Launched
    seed: int
    started: float
    limits: Limits
    """The limits as they were when the attempt started."""
    study: str
    spec: TrialSpec | None = None
    """The new trial that it is meant for, until that has been created."""
    trial: ScheduledTrial | None = None
    last_spec: TrialSpec | None = None
    """What its trial was created from. If that trial is skipped, the attempt gets another."""
    is_creating: bool = False
    """The task that creates its trial is under way, so `spec` can no longer change."""
    phase: AttemptPhase = AttemptPhase.LOADING
    assignment: Assignment | None = None
    ready: list[IncomingRequest] = field(default_factory=list)
    """The `Ready` of each process that waits for the assignment."""
    tasks: int = 0
    """How many tasks are under way for it. Its verdict waits for them."""
    ranks: RankAgreement = field(default_factory=RankAgreement)
    progress: Progress = field(default_factory=Progress)
    results: list[Result] = field(default_factory=list)
    checkpointed: bool = False
    held: list[IncomingRequest] = field(default_factory=list)
    """While it is frozen: the `should_prune` that it waits in, and any request after that."""
    earlier_seconds: float = 0.0
    """From its start to its latest thaw, at which `started` was set anew."""
    released: float | None = None
    has_left_slot: bool = False
    peak_memory: int = 0
    peak_gpu_memory: int = 0
    forced: Verdict | Cut | None = None
    """An ending that stands in place of whatever it returns."""
    exited: Exited | None = None
    exit_time: float = 0.0

    @property
    def token(self) -> str:
        return self.launched.token

    @property
    def allocation(self) -> GpuAllocation:
        return self.launched.allocation

    @property
    def result(self) -> Result | None:
        """The result of rank 0."""
        return next((result for result in self.results if result.rank == 0), None)

    @property
    def is_over(self) -> bool:
        return self.phase in _ENDS

    def move(self, phase: AttemptPhase) -> None:
        assert phase in MOVES[self.phase], f"an attempt: {self.phase} to {phase}"
        self.phase = phase

    def is_beside(self, place: GpuAllocation) -> bool:
        """Whether it is on that machine, or in that job."""
        return self.allocation.place == place.place

    def uses_gpu_of(self, other: Attempt) -> bool:
        return bool(self.allocation.names & other.allocation.names)

    @property
    def room(self) -> MemoryLimits:
        return MemoryLimits(self.allocation.allowance, self.limits.memory)

    def gpu_peak(self, how: Ended | Lost) -> int | None:
        peaks = [result.peak_gpu_memory for result in self.results]
        peaks += [how.peak_gpu_memory] if isinstance(how, Ended) else []
        return max(filter(None, peaks), default=None)

    def got_stop_signal(self, ended: Ended) -> bool:
        """Whether it got a stop signal from someone other than its supervisor."""
        died_of_one = not self.results and any(-s in signals.STOPS for s in ended.statuses)
        heard = died_of_one or any(result.signals for result in self.results[:1])
        return heard and ended.stop in (None, "peer", "order")


@dataclass
class Shutdown:
    """Why a run ends before its budget does. It either drains or halts its running trials."""

    signal: int | None = None
    error: BaseException | None = None
    gave_up: str | None = None
    stop_requested: bool = False
    storage_is_lost: bool = False
    is_halting: bool = False
    """Running trials are being interrupted."""

    @property
    def is_draining(self) -> bool:
        """No further trial is to be started."""
        return bool(self.is_halting or self.stop_requested or self.gave_up or self.error)

    def state(self, *, work_left: bool) -> State:
        if self.gave_up:
            return "failed"
        if self.error or (self.signal and work_left):
            return "interrupted"
        return "stopped" if self.stop_requested and work_left else "finished"

    def raise_if_cut_short(self) -> None:
        if self.error:
            raise self.error
        if self.signal == signal.SIGINT:
            raise KeyboardInterrupt
        if self.signal:
            raise SystemExit(128 + self.signal)
