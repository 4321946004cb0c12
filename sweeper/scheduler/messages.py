"""The events that go into the scheduler, and the actions that come out of it."""

from __future__ import annotations

from collections.abc import Callable, Container, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from optuna.distributions import BaseDistribution

from sweeper.access.snapshot import TrialSnapshot
from sweeper.config.settings import Settings
from sweeper.diagnosis import Verdict
from sweeper.launchers.base import Crowded, GpuAllocation, Lost
from sweeper.resources.oom_history import MemoryLimits
from sweeper.scheduler.ledger import Ledger
from sweeper.scheduler.specs import TrialId, TrialSpec
from sweeper.study.record import Record, Rung
from sweeper.views.events import Notice
from sweeper_workers.protocol.job import Limits
from sweeper_workers.protocol.messages import Assignment, Log, Reply, Report, Request
from sweeper_workers.protocol.orders import AttemptOrder, Ended, NotFrozen, NowFrozen, Usage

# Events. An attempt is named by its token.


@dataclass(frozen=True)
class SlotFree:
    """The launcher has room. The token and the seed are for the attempt that may start there."""

    token: str
    seed: int
    vacancies: Sequence[GpuAllocation] = (GpuAllocation(),)
    """Best first. The scheduler may decline them all, and is then asked again later."""
    expects_more: bool = False
    """A cluster has yet to give all the slots that were asked for."""
    thawable: Container[str] = ()
    """The frozen attempts that could go on in one of the vacancies."""


@dataclass(frozen=True)
class Launched:
    """Says where the attempt of a `StartAttempt` runs."""

    token: str
    log: str = ""
    source: str | None = None
    """A hash of the objective's source, as the attempt will load it."""
    allocation: GpuAllocation = field(default_factory=GpuAllocation)


@dataclass(frozen=True)
class IncomingRequest:
    """A request from a process of an attempt. It gets exactly one `Respond`."""

    token: str
    message: Request
    sender: Any = None
    """Tells the server where the reply goes."""


@dataclass(frozen=True)
class PrunerAnswered:
    request: IncomingRequest
    reply: Reply


@dataclass(frozen=True)
class Exited:
    """The attempt's whole process tree is gone."""

    how: Ended | Lost
    free_disk: float = float("inf")
    """The bytes left for the study folder at that moment."""


@dataclass(frozen=True)
class Signalled:
    number: int


@dataclass(frozen=True)
class Tick:
    """Time has passed."""

    stop_requested: bool = False
    all_pending: bool = False
    """Every slot waits in a cluster's queue, so a budget of time is not being used."""


@dataclass(frozen=True)
class Failed:
    """A callback, the storage or the launcher has failed, and the run cannot go on."""

    error: BaseException


@dataclass(frozen=True)
class Opened:
    """A study has been opened. These are the trials that its folder's earlier runs left."""

    study: str
    owner: str
    ledger: Ledger
    trials: Sequence[TrialSnapshot] = ()


@dataclass(frozen=True)
class Created:
    """The attempt's spec has become this trial."""

    token: str
    number: int
    record: Record


@dataclass(frozen=True)
class Drawn:
    """The trial has these parameters by now, as the sampler has them."""

    trial: TrialId
    params: Mapping[str, Any]
    distributions: Mapping[str, BaseDistribution]


@dataclass(frozen=True)
class RungChosen:
    trial: TrialId
    rung: Rung


@dataclass(frozen=True)
class RuledOut:
    """The trial is to end with this verdict, whatever its attempt may yet return."""

    trial: TrialId
    verdict: Verdict


@dataclass(frozen=True)
class Assigned:
    """The record of an `AssignTrial` is stored, and the attempt may begin."""

    token: str
    assignment: Assignment
    record: Record
    starts_over: bool = False
    """The files of the trial's earlier attempts have been set aside."""


@dataclass(frozen=True)
class TrialStored:
    """Optuna has been told the trial's end."""

    id: TrialId
    trial: TrialSnapshot


@dataclass(frozen=True)
class Surveyed:
    """What callbacks, trials and other programs have made of a study."""

    study: str
    waiting: int = 0
    """The trials in Optuna's own queue."""
    is_stopped: bool = False
    """`study.stop()` was called."""
    new_params: Sequence[Mapping[str, Any]] = ()
    """The parameters of the trials that have appeared since the last survey."""


class PolicyEvent:
    """The base of the events that only a policy understands."""


@dataclass(frozen=True)
class Steered:
    """The user has changed the settings, or added trials."""

    settings: Settings
    added: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)
    """The parameters of each, by the id of its command."""
    slots: int | None = None
    """How many trials now run at once, if that has changed and is known."""


@dataclass(frozen=True)
class TaskDone:
    """Follows all the other events of its task, even when the task failed."""

    task: Task
    reply: Reply | None = None
    """The reply to the trial's request, if the task served one."""


Event = (
    SlotFree
    | Launched
    | IncomingRequest
    | PrunerAnswered
    | Exited
    | Usage
    | NowFrozen
    | NotFrozen
    | Crowded
    | Signalled
    | Tick
    | Failed
    | Opened
    | Created
    | Drawn
    | RungChosen
    | RuledOut
    | Assigned
    | TrialStored
    | Surveyed
    | PolicyEvent
    | Steered
    | TaskDone
)

# Actions that the loop carries out at once.


@dataclass(frozen=True)
class StartAttempt:
    token: str
    seed: int
    trial: TrialId | None
    """None for a new trial, which is drawn only when the objective has loaded."""
    limits: Limits
    allocation: GpuAllocation
    gpu_share: float | None = None
    """With `gpus_per_trial: auto`, what its neighbours leave of the memory."""


@dataclass(frozen=True)
class CloseAttempt:
    """The scheduler is done with the attempt."""

    token: str


@dataclass(frozen=True)
class Respond:
    request: IncomingRequest
    reply: Reply


@dataclass(frozen=True)
class SaveMeasurement:
    token: str
    study: str
    assignment: Assignment
    message: Report | Log


@dataclass(frozen=True)
class AskPruner:
    """Ask the pruner about a trial. The answer comes as the event `PrunerAnswered`."""

    request: IncomingRequest
    trial: TrialId


# Actions that touch the study and may take long. They are carried out one at a time, in order.


@dataclass(frozen=True)
class Task:
    """Work on the study. Each gets a `TaskDone`."""


@dataclass(frozen=True)
class Call(Task):
    """Whatever a policy needs done outside the loop. The function returns events."""

    function: Callable[[], Sequence[Event]]


@dataclass(frozen=True)
class FollowSteering(Task):
    """Draw the trials from now on as the user has asked."""

    settings: Settings


@dataclass(frozen=True)
class StudyTask(Task):
    study: str


@dataclass(frozen=True)
class Survey(StudyTask):
    """Comes before the choice of an attempt's trial, which so follows all earlier callbacks."""

    token: str


@dataclass(frozen=True)
class AssignTrial(StudyTask):
    """Give the attempt the trial of this number, or a new one, and store its record."""

    trial: int | TrialSpec
    before: Record
    """The record with which a new trial is created."""
    record: Record
    launched: Launched
    room: MemoryLimits
    final_step: int | None = None


@dataclass(frozen=True)
class StoreSpending(StudyTask):
    """Store what is spent of `budget`, by unit."""

    spent: Mapping[str, float]


@dataclass(frozen=True)
class TrialTask(StudyTask):
    """Work on a trial that has been drawn. `record` is what the scheduler now knows of it."""

    number: int
    record: Record


@dataclass(frozen=True)
class ServeRequest(TrialTask):
    request: IncomingRequest
    room: MemoryLimits


@dataclass(frozen=True)
class StoreRecord(TrialTask):
    why: str | None = None
    """Why its attempt is over or paused, if it is."""


@dataclass(frozen=True)
class StorePause(TrialTask):
    """A paused trial's processes have been frozen or thawed, or are gone."""

    change: Literal["frozen", "thawed", "gone"]


@dataclass(frozen=True)
class StoreResult(TrialTask):
    """Store how the trial will most likely end, so that a kill during its exit loses nothing."""

    request: IncomingRequest
    carried: Mapping[str, Any]


@dataclass(frozen=True)
class FinishTrial(TrialTask):
    """Tell Optuna, then the views, then the callbacks."""

    carried: Mapping[str, Any] = field(default_factory=dict)


Action = (
    StartAttempt
    | AttemptOrder
    | CloseAttempt
    | Respond
    | SaveMeasurement
    | AskPruner
    | Notice
    | Task
)
