"""Every setting of a sweep: its name, its type, its default, and how a user's value is read.

A setting is declared once, as a field of `Settings`. That makes it a key of a config, a key of
`--set` and a keyword of `Sweeper`. Checks that span several settings are in rules.py, and
warnings in setting_warnings.py.
"""

from __future__ import annotations

import math
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from enum import Flag, auto
from functools import partial
from pathlib import Path
from typing import Annotated, Any, Literal, get_args

from optuna.pruners import BasePruner
from optuna.samplers import BaseSampler, GridSampler
from optuna.storages import BaseStorage
from pydantic import ConfigDict, Field

from sweeper.config import readers
from sweeper.config import setting_readers as own
from sweeper.config.algorithms import Choice, read_pruner, read_sampler
from sweeper.config.command import placeholders_of, read_command, read_metric, read_micro_batch_of
from sweeper.config.expressions import (
    Absent,
    Expression,
    Requirements,
    evaluate_for,
    needed_by,
    read_expression,
    spelling_of,
)
from sweeper.config.names import Direction, is_seed
from sweeper.config.plain import plain
from sweeper.config.readers import (
    Invalid,
    Mistakes,
    boolean,
    data,
    either,
    label,
    mapping,
    several,
    shown,
    whole,
    word,
)
from sweeper.config.secrets import HIDDEN
from sweeper.config.setting_readers import BudgetSize, Confirm, Tracker
from sweeper.config.space import (
    Choices,
    Dimension,
    draw_params,
    middle_of,
    read_params,
    real_values,
)
from sweeper.config.space_readers import read_choices
from sweeper.config.wandb_parameters import Weighted, read_any_dimension
from sweeper.frozen import Frozen
from sweeper_workers.protocol.job import (
    HYDRA_APPLICATION,
    Command,
    Limits,
    Metric,
    Reference,
    Wandb,
)

Auto = Literal["auto"]
Directions = tuple[Direction, ...]
Params = dict[str, Any]
StartMethod = Literal["auto", "fork", "spawn"]
Selection = Literal["auto", "none"] | tuple[str, ...]

_MAY_BE_SECRET = re.compile(r"=|://|key|token|secret|pass|login", re.IGNORECASE)


class Trait(Flag):
    """What else is known of a setting. Every list of keys is derived from these."""

    STEERABLE = auto()
    """`sweep set` can change it."""
    LIMITS_ATTEMPTS = auto()
    """An attempt keeps the value that it started with."""
    DECIDES_RESULTS = auto()
    """Results from before a change may not compare with those after it."""
    SEARCH_ONLY = auto()
    """A confirmation's runs have its default."""
    SWEEP_ONLY = auto()
    """`sweep try` has no use for it."""
    DESCRIBED = auto()
    """study.json may hold no more than a description of it, or it names files. No rule ties it to
    what can be steered."""
    OF_A_STUDY = auto()
    """A study that the user passes as `study=` has its own."""
    NAMED = auto()
    """A bare name is short for `{name: ...}`."""
    FLAT = auto()
    """Its keys are names that may hold dots."""
    FINDS_FILE = auto()
    """Its reader also gets the `folders` in which to look for a file."""


_OF_THE_SEARCH = Trait.SEARCH_ONLY | Trait.SWEEP_ONLY
_ENDS_SEARCH = Trait.STEERABLE | _OF_THE_SEARCH
_LIMIT = Trait.STEERABLE | Trait.LIMITS_ATTEMPTS
_ALGORITHM = Trait.SWEEP_ONLY | Trait.OF_A_STUDY | Trait.NAMED
_SECRET = Field(repr=False)


class Settings(Frozen):
    """A sweep's checked settings, as `load_config` or `settings_from` makes them.

    Each has its type, then the reader of a user's value, then its traits. Durations are seconds,
    and sizes are bytes.
    """

    model_config = ConfigDict(frozen=True, extra="forbid", arbitrary_types_allowed=True)

    objective: Annotated[
        str | None, own.read_objective, Trait.FINDS_FILE | Trait.DECIDES_RESULTS | Trait.DESCRIBED
    ] = None
    objective_args: Annotated[
        dict[str, Any], mapping(lambda value: value), Trait.DECIDES_RESULTS | Trait.DESCRIBED
    ] = {}
    space: Annotated[dict[str, Dimension], mapping(read_any_dimension)] = {}
    derived: Annotated[
        dict[str, Expression], mapping(read_expression), Trait.DECIDES_RESULTS | Trait.FLAT
    ] = {}
    require: Annotated[tuple[Expression, ...], several(read_expression), Trait.SEARCH_ONLY] = ()
    name: Annotated[str | None, own.read_name] = None
    dir: Annotated[str | None, own.read_path, Trait.SEARCH_ONLY] = None
    storage: Annotated[
        str | BaseStorage | None,
        own.read_storage,
        Trait.SEARCH_ONLY | Trait.DESCRIBED | Trait.OF_A_STUDY,
        _SECRET,
    ] = None
    direction: Annotated[Directions, own.read_directions, Trait.OF_A_STUDY] = ("minimize",)
    n_trials: Annotated[int | None, whole(1), Trait.STEERABLE | Trait.SWEEP_ONLY] = 20
    timeout: Annotated[float | None, own.read_time_limit, _ENDS_SEARCH] = None
    target: Annotated[float | None, readers.real(), _ENDS_SEARCH] = None
    n_jobs: Annotated[int | Auto, own.read_n_jobs, Trait.STEERABLE | Trait.SWEEP_ONLY] = 1
    sampler: Annotated[Choice | BaseSampler, read_sampler, _ALGORITHM] = Choice("tpe")
    pruner: Annotated[Choice | BasePruner, read_pruner, _ALGORITHM | Trait.DESCRIBED] = Choice(
        "median"
    )
    seed: Annotated[int | None, whole(0, 2**32 - 1)] = None
    enqueue: Annotated[tuple[Params, ...], several(mapping(data)), _OF_THE_SEARCH | Trait.FLAT] = ()
    compare: Annotated[str | None, label, _OF_THE_SEARCH] = None
    confirm: Annotated[Confirm | None, own.read_confirm, Trait.SWEEP_ONLY] = None
    budget: Annotated[BudgetSize | None, own.read_budget, _ENDS_SEARCH] = None
    max_step: Annotated[int | Expression | None, own.read_max_step] = None
    min_step: Annotated[int | None, whole(), _OF_THE_SEARCH] = None
    defaults: Annotated[Params, mapping(data), _OF_THE_SEARCH | Trait.FLAT] = {}
    warm_start: Annotated[
        tuple[str, ...], several(own.read_path), _OF_THE_SEARCH | Trait.DESCRIBED
    ] = ()
    env: Annotated[dict[str, str], own.read_env, Trait.DESCRIBED | Trait.FLAT, _SECRET] = {}
    start_method: Annotated[StartMethod, word(*get_args(StartMethod))] = "auto"
    quiet: Annotated[bool, boolean, Trait.SWEEP_ONLY] = False
    show_output: Annotated[bool, boolean, Trait.SWEEP_ONLY] = False
    trial_timeout: Annotated[float | None, own.read_time_limit, _LIMIT] = None
    stall_timeout: Annotated[float | None, own.read_time_limit, _LIMIT] = None
    trial_memory: Annotated[int | None, own.read_memory, _LIMIT] = None
    grace_period: Annotated[float, readers.duration, _LIMIT] = 10.0
    retries: Annotated[int, whole(), Trait.STEERABLE | Trait.SWEEP_ONLY] = 0
    max_failures: Annotated[int, whole(), Trait.STEERABLE | Trait.SWEEP_ONLY] = 5
    preload: Annotated[Selection, either("auto", either("none", several(own.read_module)))] = "auto"
    gpus: Annotated[Selection, either("auto", either("none", own.read_gpus))] = "auto"
    gpus_per_trial: Annotated[float | Auto, either("auto", own.read_gpus_per_trial)] = 1.0
    memory_grows_with: Annotated[tuple[str, ...], several(label), _OF_THE_SEARCH] = ()
    command: Annotated[tuple[str, ...] | None, read_command, Trait.DECIDES_RESULTS] = None
    metric: Annotated[
        tuple[Metric, ...], several(read_metric), Trait.DECIDES_RESULTS | Trait.NAMED
    ] = ()
    fallbacks: Annotated[dict[str, tuple[Any, ...]], mapping(read_choices), Trait.FLAT] = {}
    micro_batch_of: Annotated[str | int | None, read_micro_batch_of] = None
    base_config: Annotated[
        str | None, own.read_base_config, Trait.FINDS_FILE | Trait.DECIDES_RESULTS
    ] = None
    ranks_per_trial: Annotated[int, whole(1, own.MOST_PROCESSES)] = 1
    keep_best: Annotated[int | Literal["all"], either("all", whole()), Trait.SWEEP_ONLY] = "all"
    track: Annotated[
        tuple[Tracker, ...],
        several(own.read_tracker),
        _OF_THE_SEARCH | Trait.DESCRIBED | Trait.NAMED,
    ] = ()
    ray: Annotated[str | None, label, Trait.SWEEP_ONLY] = None
    slurm: Annotated[dict[str, Any] | None, own.read_slurm, Trait.SWEEP_ONLY, _SECRET] = None

    wandb: Wandb | None = None
    """Only a W&B sweep file sets it."""

    given: frozenset[str] = frozenset()
    """The keys that the user set. This is not a setting, and equality ignores it."""
    remarks: tuple[str, ...] = ()
    """Warnings from reading the file. This is not a setting either."""

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Settings) and self._by_key() == other._by_key()

    @property
    def is_grid(self) -> bool:
        return isinstance(self.sampler, GridSampler) or self.sampler == Choice("grid")

    @property
    def is_hydra(self) -> bool:
        return (self.objective or "").endswith(f":{HYDRA_APPLICATION}")

    @property
    def limits(self) -> Limits:
        return Limits(
            timeout=self.trial_timeout,
            stall=self.stall_timeout,
            memory=self.trial_memory,
            grace=self.grace_period,
        )

    @property
    def requirements(self) -> Requirements:
        return Requirements(self.require, self.derived)

    @property
    def compared_values(self) -> Sequence[Any]:
        """The choices of the parameter that `compare` names. The first is the baseline."""
        return (self.space[self.compare].points() or ()) if self.compare else ()

    def for_value(self, value: Any) -> Settings:
        """The settings of the search for one value of `compare`."""
        name = self.compare
        choices = self.space[name or ""]
        assert name and isinstance(choices, Choices)
        return self.but(
            space={**self.space, name: replace(choices, values=(value,))},
            defaults=self.defaults and {**self.defaults, name: value},
        )

    @property
    def plain_max_step(self) -> int | None:
        """`max_step` if it is a number, which is then no trial's own length."""
        return self.max_step if isinstance(self.max_step, int) else None

    @property
    def unit_max_step(self) -> int | None:
        """The `max_step` of the training that `10x` counts in.

        For an expression, that has `defaults`, and the middle of the space for what they leave out.
        """
        if not isinstance(self.max_step, Expression):
            return self.max_step
        space, defaults = self.space, self.defaults
        drawn = draw_params(space, lambda name: defaults.get(name, middle_of(space[name])))
        # The middle may break `require`, and so give a length that is no whole number.
        with suppress(Absent, Invalid):
            length = evaluate_for(self.max_step, real_values(space, drawn), self.derived)
            return whole(1)(round(readers.number(length)))
        return None

    def max_step_for(self, params: Mapping[str, Any]) -> int | None:
        """What the expression gives for these real parameters, if there is one and it can."""
        with suppress(Invalid):
            return self.checked_max_step_for(params)
        return None

    def checked_max_step_for(self, params: Mapping[str, Any]) -> int | None:
        """None without an expression, or without a parameter that it needs. Raises `Invalid`."""
        if not isinstance(self.max_step, Expression):
            return None
        try:
            length = evaluate_for(self.max_step, params, self.derived)
        except Absent:
            return None
        if isinstance(length, float) and math.isclose(length, round(length), rel_tol=1e-12):
            length = round(length)
        if type(length) is int and 1 <= length <= readers.MAX_WHOLE:
            return length
        fix = "round it with `ceil(...)`" if type(length) is float and length > 0 else "mend it"
        raise Invalid(
            f"`{self.max_step.text}` gives {shown(length)}, and a step is a whole number of 1 or"
            f" more; {fix}"
        )

    def read_params(self, params: Mapping[str, Any]) -> dict[str, Any]:
        """Parameters that the user chose, as the sampler would draw them. Raises `Invalid`."""
        drawn = read_params(self.space, params)
        if unmet := self.requirements.first_unmet(real_values(self.space, drawn)):
            raise Invalid(f"breaks `{unmet.text}` of `require`; change one of the two")
        return drawn

    def unpassed_parameters(self) -> list[str]:
        """Those that reach the script only if it asks its trial for them."""
        names = [*self.space, *self.derived]
        used = placeholders_of(self.command or (), names)
        if self.wandb or self.is_hydra or (used - {*names}) & {"overrides", "config_file"}:
            return []
        if "micro_batch" in used and isinstance(self.micro_batch_of, str):
            used.add(self.micro_batch_of)
        used |= {parent for name in used & self.space.keys() for parent in self.space[name].when}
        passed = (each for name, each in self.derived.items() if name in used)
        used |= needed_by(passed, self.derived)
        return [name for name in self.space if used.isdisjoint((name, spelling_of(name)))]

    def program(self) -> Command | Reference | None:
        """What a trial runs. None if the objective is a Python object."""
        if self.command is None:
            if not self.objective:
                return None
            parameters = (*self.space, *self.derived)
            return own.reference_to(self.objective).model_copy(update={"parameters": parameters})
        return Command(
            arguments=self.command,
            metrics=self.metric,
            parameters=tuple(self.space),
            derived=tuple(self.derived),
            fallbacks=self.fallbacks,
            micro_batch_of=self.micro_batch_of,
            base_config=self.base_config,
            wandb=self.wandb,
        )

    def named_anywhere(self) -> set[str]:
        """The names that the command or a derived value uses."""
        return placeholders_of(self.command or ()) | needed_by(self.derived.values(), {})

    def seed_warnings(self) -> list[str]:
        """Why the fresh seeds of a confirmation may not reach the training."""
        if self.command and not any(map(is_seed, (*self.named_anywhere(), *self.space))):
            return [
                "the command has no {seed}, so confirmation cannot give its runs their seeds; add"
                " it, unless the script reads `sweeper.current_trial().seed`"
            ]
        return []

    def listed_values(self) -> dict[str, Sequence[Any]]:
        """The values of each fallback, and of each parameter that is a list of them."""
        listed = {n: d.values for n, d in self.space.items() if isinstance(d, Choices | Weighted)}
        return {**listed, **self.fallbacks}

    def to_plain(self) -> dict[str, Any]:
        """The settings as a config spells them, for JSON.

        They read back equal, but for secrets and Python objects, which are only described.
        """
        values = self._by_key() | {
            "direction": self.direction[0] if len(self.direction) == 1 else self.direction,
            "enqueue": [real_values(self.space, params) for params in self.enqueue],
            # With `compare`, null would read back as the default, which is to confirm.
            "confirm": self.confirm._asdict() if self.confirm else False if self.compare else None,
            "defaults": real_values(self.space, self.defaults),
            "env": dict.fromkeys(self.env, HIDDEN),
            "metric": [metric.model_dump(exclude_defaults=True) for metric in self.metric],
            "track": [tracker.model_dump(exclude_defaults=True) for tracker in self.track],
        }
        if self.slurm and any(map(_MAY_BE_SECRET.search, self.slurm.get("setup", ()))):
            values["slurm"] = self.slurm | {"setup": HIDDEN}
        if self.wandb:
            values["wandb"] = self.wandb.model_dump()
        else:
            del values["wandb"]
        return {key: plain(value) for key, value in values.items()}

    def _by_key(self) -> dict[str, Any]:
        return {key: value for key, value in self if key not in ("given", "remarks")}


_READERS = {key: each.metadata[0] for key, each in Settings.model_fields.items() if each.metadata}
KEYS = tuple(_READERS)
"""The settings that a user can give: the fields that have a reader."""


def keys_that(trait: Trait) -> tuple[str, ...]:
    fields = Settings.model_fields.items()
    marked = ((key, each) for key, field in fields for each in field.metadata)
    return tuple(key for key, each in marked if isinstance(each, Trait) and trait in each)


def defaults_of(trait: Trait) -> dict[str, Any]:
    return {key: Settings.model_fields[key].get_default() for key in keys_that(trait)}


_PYTHON_ONLY = "it is Python only: pass it to `Sweeper(...)` or `Sweeper.from_config(...)`"
_HINTS = {
    "catch": "remove it: an error fails only its own trial (see `retries` and `max_failures`)",
    "gc_after_trial": "remove it: a trial's memory goes with its process",
    "study_name": "use `name`",
    "directions": "use `direction`, which also takes a list",
    "load_if_exists": "remove it: a named study always goes on, unless started with `--fresh`",
    "show_progress_bar": "remove it: progress is shown unless `quiet` is true",
    "search_space": "use `space`",
    "parameters": "use `space`, or add `method` if this is a W&B sweep file",
    "wandb": "remove it: a W&B sweep file is recognised by its `method` and `parameters`",
    "params": "use `space`",
    "callbacks": _PYTHON_ONLY,
    "study": _PYTHON_ONLY,
    "carry_globals": _PYTHON_ONLY,
}


def read_settings(
    values: Mapping[str, Any], folders: Sequence[Path], mistakes: Mistakes
) -> Settings:
    """Read each value by itself. A key with a mistake is reported, and keeps its default."""
    finders = {key: partial(_READERS[key], folders=folders) for key in keys_that(Trait.FINDS_FILE)}
    return Settings(**readers.fields(values, _READERS | finders, mistakes, hints=_HINTS))
