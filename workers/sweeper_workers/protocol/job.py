"""What every process of a sweep is told once: what to run, and how."""

from __future__ import annotations

from typing import Any, Literal

from sweeper_workers.protocol.wire import Message

MASKS = ("CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES")
"""The variables that say which GPUs a process sees."""
TRIAL_VARIABLE = "SWEEPER_TRIAL"
"""Every process of a trial has it, and finds in it how to reach the coordinator."""

LAUNCH_FILE = "launch.json"
WANDB_FILE = "wandb-runs"
"""A trial makes it when it imports `wandb`, and adds a line for each run that it opens."""

HYDRA_APPLICATION = "__hydra__"
"""As a reference's attribute, it says that the module is to be run as a Hydra application."""
HYDRA_CONFIG = "sweeper_hydra_config"
"""The user attribute with the digest of a trial's config, under a name for its config groups."""


class Reference(Message):
    """An objective that each trial imports."""

    module: str
    attribute: str
    file: str | None = None
    arguments: str | None = None
    """The pickle that holds its `objective_args`, if it has any."""
    parameters: tuple[str, ...] = ()
    """The names in `space` and `derived`, which a Hydra application gets as overrides."""


class Pickled(Message):
    """An objective that each trial unpickles from a file."""

    path: str


class Metric(Message):
    """Where a command's result is to be found."""

    name: str
    pattern: str | None = None
    step: str | None = None
    reduce: Literal["last", "best", "mean"] = "last"
    window: int | None = None
    """How many of the last values the mean is of. None is the last tenth."""
    file: str | None = None


class Wandb(Message):
    """Marks a command that comes from a W&B sweep file, and is run as W&B's agent would."""

    nested: dict[str, tuple[str, ...]] = {}
    """For each parameter that is in a group, the keys that lead to it."""


class Command(Message):
    """A program that each trial runs, with placeholders in its arguments."""

    arguments: tuple[str, ...]
    metrics: tuple[Metric, ...]
    parameters: tuple[str, ...] = ()
    """The names in `space`. A later attempt is also assigned those that the script suggested."""
    derived: tuple[str, ...] = ()
    fallbacks: dict[str, tuple[Any, ...]] = {}
    micro_batch_of: str | int | None = None
    base_config: str | None = None
    wandb: Wandb | None = None


class Limits(Message):
    timeout: float | None = None
    stall: float | None = None
    memory: int | None = None
    grace: float = 10.0


class Switches(Message):
    """Process-wide settings that the user's script made before it started the sweep."""

    log_levels: dict[str, int] = {}
    log_format: str | None = None
    torch: dict[str, Any] = {}


class Endpoint(Message):
    """How to reach the coordinator. Over TCP, the keys are CURVE's, in Z85."""

    address: str
    server_key: str | None = None
    public_key: str | None = None
    secret_key: str | None = None


class Job(Message):
    objective: Reference | Pickled | Command
    endpoint: Endpoint
    cwd: str
    scratch: str
    """A folder in the study's own, for this run alone."""
    run: str | None = None
    """The name of this run's record in the study folder, if it has one."""
    tracks_wandb: bool = False
    sys_path: tuple[str, ...]
    argv: tuple[str, ...]
    env: dict[str, str] = {}
    """What trials get on top of the environment that their launcher has."""
    switches: Switches = Switches()
    limits: Limits = Limits()
    ranks: int = 1
    fork: bool = True
    may_pause: bool = False
    own_packages: tuple[str, ...] = ()
    """The user's code, even if it is installed like a library."""
    clues: tuple[str, ...] = ()
    """Texts for which a supervisor searches a log that is too long to send whole."""
    foreground: bool = False
    """Trials keep the terminal's streams."""
    explain: bool = False
    """A command's log ends with the lines that were read as its metric."""
    debug: bool = False
    """An exception opens the debugger."""
    private_folder: str | None = None
    """The coordinator's temporary folder, for supervisors to remove if it dies."""
