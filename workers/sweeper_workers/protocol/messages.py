"""What a trial asks of the coordinator over ZeroMQ, and what it gets back."""

from __future__ import annotations

from typing import Annotated, Any, Literal

from pydantic import Field

from sweeper_workers.protocol.wire import Message

TOKEN_SIZE = 32
SERIAL_SIZE = 8
"""A request is one frame: token, serial number, message. Its reply: serial number, message."""

MAX_STEP = 2**53
"""Beyond this, floats and JavaScript cannot tell one step from the next."""

Step = Annotated[int, Field(ge=0, le=MAX_STEP)]


class Request(Message):
    pass


class Ready(Request):
    """The objective is loaded, or a further process joins the trial. Gets an Assignment."""


class Suggest(Request):
    """Gets the value, or for a categorical distribution the index of the choice."""

    name: str
    distribution: str
    """In Optuna's JSON form."""


class Measure(Request):
    step: Step | None
    host_memory: int | None = None
    gpu_memory: int | None = None
    peak_gpu_memory: int | None = None


class Report(Measure):
    step: Step
    value: float


class Log(Measure):
    metrics: dict[str, float]


class ShouldPrune(Request):
    rank: int | None
    """None outside a distributed job."""


class SetUserAttr(Request):
    of: Literal["trial", "study"]
    key: str
    value: Any


class SetSystemAttr(Request):
    """Optuna's artifacts and terminator keep their data in system attributes."""

    of: Literal["trial", "study"]
    key: str
    value: Any


class SetConstraint(Request):
    key: str
    value: float


class SetMaxStep(Request):
    """Gives the trial a length of its own. None says that its length is not known."""

    step: Annotated[int, Field(ge=1, le=MAX_STEP)] | None


class Enqueue(Request):
    params: dict[str, Any]
    user_attrs: dict[str, Any]


class StopStudy(Request):
    pass


Readable = Literal[
    "params",
    "distributions",
    "user_attrs",
    "constraints",
    "relative_params",
    "relative_search_space",
    "max_step",
    "reports",
    "logged",
    "trial",
    "trials",
    "best_trial",
    "study_user_attrs",
    "study_system_attrs",
    "algorithms",
]


class Read(Request):
    """Gets a pickle in base64. Trials trust the coordinator; it does not trust them."""

    what: Readable


class GetFallback(Request):
    """Gets this attempt's position on a ladder of ways to use less memory."""

    name: str
    kind: Literal["micro_batch", "fallback"]
    options: Annotated[tuple[Any, ...], Field(min_length=1)]


class Remark(Request):
    """Tells the policies something, and gets a receipt."""


class Checkpointed(Remark):
    is_own: bool = False
    """The objective wrote it with `trial.checkpoint()`, so it may serve a pause."""


class NameMetric(Remark):
    """A framework's callback says which metric the trial's reports are."""

    name: str


class PrintedBeside(Remark):
    """The other numbers in a line from which a command's metric was read, by their names."""

    numbers: dict[str, float]


class TrainedOn(Remark):
    """A command that was told to prune had got to this step by the time that it stopped."""

    step: Step


class MetricMissing(Remark):
    """The command has ended well, but gave no value for its metric."""

    offer: str | None
    """How to read a value that it gave under nearly that name."""


class FileRead(Message):
    """A file outside the study that the trial has read, and that may hold a model's state."""

    path: str
    written: float
    """When it had last been written, in seconds since 1970."""
    is_inherited: bool
    """It is from before the trial began."""
    is_replaced: bool
    """The trial has since written something else in its place, and not merely added to it."""


class FilesUsed(Remark):
    """Comes when the script has ended, however it did."""

    modules: dict[str, str] = {}
    """The user's own modules that it imported, each with a digest of its file."""
    reads: tuple[FileRead, ...] = ()


class Warn(Request):
    """Shows a warning in the terminal: in each run, the first one with its key."""

    text: str
    key: str


class RaiseDoubt(Request):
    """The trial has seen something that would make results wrong. The sweep stops."""

    text: str


class StartOver(Request):
    """The attempt cannot faithfully go on from the trial's files. The next gets an empty folder."""

    why: str


class Raised(Message):
    """One exception, as text."""

    types: Annotated[tuple[str, ...], Field(min_length=1)]
    """The names of its class and of that class's bases."""
    message: str
    where: str | None = None


class Failure(Message):
    chain: Annotated[tuple[Raised, ...], Field(min_length=1)]
    """From the exception that ended the objective down to its root cause."""
    traceback: str


class Result(Request):
    """How the objective, or the loading of it, ended on one rank."""

    rank: int = 0
    values: tuple[float, ...] | None = None
    pruned: bool = False
    failure: Failure | None = None
    signals: tuple[int, ...] = ()
    """The stop signals that the process has received."""
    peak_gpu_memory: int | None = None
    carried: dict[str, Any] = {}


class Reply(Message):
    pass


class Answer(Reply):
    value: Any = None
    warnings: tuple[str, ...] = ()


class Refusal(Reply):
    """Raised in the trial, at the line that asked."""

    error: str
    """The name of a built-in exception, or Dismissed: there is nothing (more) to run."""
    message: str


class Assignment(Reply):
    number: int
    trial_id: int
    attempt: int
    seed: int
    started: str | None
    files: str
    checkpoints: str
    log: str
    params: dict[str, Any]
    """Those of the configured space, and the derived values."""
    seed_parameters: tuple[str, ...] = ()
    """In a confirmation, the parameters that are given `seed` in place of what was drawn."""
    study_name: str
    directions: tuple[Literal["minimize", "maximize"], ...]
    step_limit: int = MAX_STEP
    """The largest step that the storage can hold."""
    final_step: int | None = None
    """The step at which this training ends, if that is known."""
    budget_max_step: int | None = None
    """Under a `budget`, the length that the setting `max_step` gives this trial."""
    counts_optimizer_steps: bool = False
    """The study began in format 1 or 2, whose framework callbacks reported optimizer steps."""
    confirms: bool = False
    """Whether the study repeats trials on fresh seeds, so that training must follow `seed`."""
    carried: dict[str, Any] = {}
