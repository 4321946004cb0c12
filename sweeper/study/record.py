"""What Sweeper stores with each Optuna trial. This is a stored format: see docs/study-folder.md."""

from __future__ import annotations

import json
from enum import Enum
from typing import Any, Literal

from optuna.trial import FrozenTrial, TrialState
from pydantic import Field

from sweeper.errors import ConfigError
from sweeper.frozen import Frozen

RECORD_KEY = "sweeper"
CONFIRMS = "sweeper_confirms"
"""The user attribute in which a run of a confirmation has the number of its finalist."""
RECORD_VERSION = 3

SAMPLED, DEFAULTS, ADDED = "sampled", "defaults", "added"
"""The purposes that code other than their own policy asks about."""


class Outcome(str, Enum):
    """How a trial ended, or why it has not ended yet. It is finer than Optuna's `TrialState`."""

    COMPLETE = "complete"
    PRUNED = "pruned"
    ERROR = "error"
    CRASH = "crash"
    DEVICE_FAULT = "device_fault"
    STALLED = "stalled"
    GPU_OOM = "gpu_oom"
    HOST_OOM = "host_oom"
    DIVERGED = "diverged"
    TIMEOUT = "timeout"
    SKIPPED = "skipped"
    CANCELLED = "cancelled"
    DOUBTED = "doubted"
    RUNNING = "running"
    INTERRUPTED = "interrupted"
    PAUSED = "paused"

    def __str__(self) -> str:
        return self.value

    @property
    def has_ended(self) -> bool:
        return self not in (Outcome.RUNNING, Outcome.INTERRUPTED, Outcome.PAUSED)

    @property
    def is_counted(self) -> bool:
        """Whether it counts against `n_trials`, and callbacks hear of it."""
        return self.has_ended and self not in (Outcome.SKIPPED, Outcome.DOUBTED)

    @property
    def is_out_of_memory(self) -> bool:
        return self in (Outcome.GPU_OOM, Outcome.HOST_OOM)

    @property
    def is_fault(self) -> bool:
        """Whether it failed for a reason that says nothing about its parameters."""
        return self in (Outcome.ERROR, Outcome.CRASH, Outcome.DEVICE_FAULT, Outcome.STALLED)

    @property
    def blames_parameters(self) -> bool:
        """Whether the sampler should keep away from its parameters."""
        return self.is_out_of_memory or self in (Outcome.DIVERGED, Outcome.TIMEOUT, Outcome.SKIPPED)

    @property
    def is_failure(self) -> bool:
        """Whether it was trained and went wrong, in whatever way."""
        return (self.is_fault or self.blames_parameters) and self is not Outcome.SKIPPED

    @property
    def state(self) -> TrialState:
        if not self.has_ended:
            return TrialState.RUNNING
        if self is Outcome.COMPLETE:
            return TrialState.COMPLETE
        # Samplers learn nothing from FAIL, so what the parameters caused is told as PRUNED.
        return TrialState.FAIL if self.is_fault or self is Outcome.DOUBTED else TrialState.PRUNED


class Ladder(Frozen):
    """One way to use less memory, and how far down it a trial is."""

    name: str
    kind: Literal["micro_batch", "fallback"]
    options: tuple[Any, ...]
    position: int = 0

    @property
    def value(self) -> Any:
        return self.options[self.position]


Rung = tuple[Ladder, ...]
"""A trial's place on all its ladders, in the order in which the objective asked for them."""


class Misfit(Frozen):
    """A rung on which the trial ran out of memory."""

    rung: Rung
    on_gpu: bool
    capacity: int | None
    """The bytes that it was allowed, where known."""


class AttemptSummary(Frozen):
    """What one attempt spent until it ended or was frozen. Times are seconds since it began."""

    outcome: Outcome
    seconds: float
    first_step: int | None = None
    last_step: int | None = None
    first_report: float = 0.0
    last_report: float = 0.0
    is_free: bool = False
    """It failed through its GPU or a neighbour, so its steps are not counted."""
    is_thawed: bool = False
    """It goes on with the process of the summary before it, which was frozen."""


class Record(Frozen):
    """All that Sweeper knows of a trial beyond what Optuna does. It is a system attribute."""

    version: int = RECORD_VERSION
    owner: str
    """The id of the study folder that started the trial."""
    seed: int
    outcome: Outcome = Outcome.RUNNING
    values: tuple[float, ...] | None = None
    reason: str | None = None
    cause: str | None = None
    """The reason without its particulars. Failures that share it are shown as one."""
    traceback: str | None = None
    attempts: int = 0
    retries: int = 0
    losses: int = 0
    """How many attempts lost their supervisor or their machine."""
    continuations: int = 0
    """How often it ran out of memory and went on from a checkpoint."""
    furthest_step: int | None = None
    unreported_steps: int = 0
    """Those that its command trained between a last report and being stopped. They cost budget."""
    rung: Rung = ()
    misfits: tuple[Misfit, ...] = ()
    source: str | None = None
    """A hash of the objective's source, as the latest attempt ran it."""
    replaces: int | None = None
    """The failed trial whose place in the budget this one took."""
    purpose: str = SAMPLED
    """Why it was started."""
    key: str | None = None
    """Tells it from the others of its purpose, such as the id of a `sweep add`."""
    may_pause: bool = True
    may_prune: bool = True
    omitted: tuple[str, ...] = ()
    """Parameters that the script was not told, so that it used its own values."""
    real_values: dict[str, Any] = Field(default={}, alias="derived")
    """Parameters whose real value is not the one that the sampler drew."""
    derived_values: dict[str, Any] = {}
    """The values of the setting `derived`, as the latest attempt got them."""
    max_step: int | None = None
    """Its own length, from `trial.max_step` or else from the expression of that setting."""
    starts_over: bool = False
    """Its next attempt is to begin in an empty folder."""
    frozen_memory: int | None = None
    """While it is frozen, the bytes that it holds."""
    freezing: Literal["suspected", "harmless", "harmful"] | None = None
    """It ended oddly after a thaw, and runs or ran again unpaused to see whether that was why."""
    place: str | None = None
    """Where on a cluster the latest attempt ran."""
    gpus: tuple[str, ...] = ()
    gpu_capacity: int | None = None
    """The whole memory of the smallest of those GPUs."""
    peak_host_memory: int | None = None
    peak_gpu_memory: int | None = None
    history: tuple[AttemptSummary, ...] = ()
    """Its attempts, from which a resume works out what is spent."""

    @property
    def is_defaults(self) -> bool:
        return self.purpose == DEFAULTS

    @property
    def was_paused_last(self) -> bool:
        """Whether the last that it trained ended in a pause."""
        return bool(self.history) and self.history[-1].outcome is Outcome.PAUSED

    @property
    def added(self) -> str | None:
        return self.key if self.purpose == ADDED else None

    def to_stored(self) -> dict[str, Any]:
        stored = self.model_dump(mode="json", exclude_defaults=True, by_alias=True)
        marks = {"is_defaults": self.is_defaults, "added": self.added}
        return stored | {"version": RECORD_VERSION} | {k: mark for k, mark in marks.items() if mark}


def spelled(params: object) -> str:
    """Parameters as text, to compare them: NaN then equals itself, and 1 does not equal true."""
    return json.dumps(params, sort_keys=True, default=repr)


def stored_record(trial: FrozenTrial) -> dict[str, Any]:
    """The trial's record as it is stored, or an empty one. Far quicker than `record_of`."""
    stored: dict[str, Any] = trial.system_attrs.get(RECORD_KEY, {})
    return stored


def real_params(trial: FrozenTrial) -> dict[str, Any]:
    """The parameters as the objective got them."""
    return {**trial.params, **stored_record(trial).get("derived", {})}


def is_doubted(trial: FrozenTrial) -> bool:
    """A doubted trial is treated as if it had never run."""
    return stored_record(trial).get("outcome") == Outcome.DOUBTED


def record_of(trial: FrozenTrial) -> Record | None:
    """The trial's record, or None for a trial that Sweeper did not start."""
    stored = trial.system_attrs.get(RECORD_KEY)
    if stored is None:
        return None
    if stored["version"] > RECORD_VERSION:
        raise ConfigError(
            f"trial {trial.number} was stored by a newer Sweeper (record version "
            f"{stored['version']}; this one reads up to {RECORD_VERSION}): upgrade Sweeper"
        )
    return Record.model_validate(stored if stored["version"] >= 3 else _with_purpose(stored, trial))


def _with_purpose(stored: dict[str, Any], trial: FrozenTrial) -> dict[str, Any]:
    """Formats 1 and 2 tell a trial's purpose by other marks."""
    protected = {"may_pause": False, "may_prune": False}
    if stored.get("is_defaults"):
        return stored | protected | {"purpose": DEFAULTS}
    if CONFIRMS in trial.user_attrs:
        return stored | protected | {"purpose": "confirmation"}
    if id := stored.get("added"):
        return stored | {"purpose": ADDED, "key": id, "may_pause": False}
    return stored
