"""Every setting of a sweep: its name, its type, its default, and how a user's value is read.

A setting is declared once, as a field of `Settings`. That makes it a key of a config, a key of
`--set` and a keyword of `Sweeper`. Checks that span several settings are in rules.py.
"""

from __future__ import annotations

import hashlib
import inspect
import math
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from decimal import Decimal
from enum import Flag, auto
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple, get_args

from optuna.pruners import BasePruner
from optuna.samplers import BaseSampler, GridSampler
from optuna.storages import BaseStorage
from optuna.study import StudyDirection
from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, ValidationInfo

from sweeper.config import readers
from sweeper.config.algorithms import Choice, random_start, read_pruner, read_sampler
from sweeper.config.command import (
    hydra_warnings,
    placeholders_of,
    read_command,
    read_metric,
    read_micro_batch_of,
)
from sweeper.config.expressions import (
    Absent,
    Expression,
    Requirements,
    evaluate_for,
    needed_by,
    read_expression,
    spelling_of,
)
from sweeper.config.names import Direction as Direction
from sweeper.config.names import is_seed
from sweeper.config.readers import (
    MAX_DEPTH,
    Invalid,
    Mistakes,
    closest,
    either,
    expected,
    is_word,
    label,
    mapping,
    printable,
    several,
    shown,
    whole,
    word,
)
from sweeper.config.secrets import HIDDEN, hide_password
from sweeper.config.space import (
    Choices,
    Dimension,
    draw_params,
    middle_of,
    optional_names,
    read_choices,
    read_params,
    real_values,
)
from sweeper.config.wandb_parameters import Weighted, read_any_dimension
from sweeper.frozen import Frozen
from sweeper_workers.command.config_file import FORMATS
from sweeper_workers.protocol.job import (
    HYDRA_APPLICATION,
    MASKS,
    Command,
    Limits,
    Metric,
    Reference,
    Wandb,
)

StartMethod = Literal["auto", "fork", "spawn"]
Selection = Literal["auto", "none"] | tuple[str, ...]

_MOST_SEEDS = 1000
_MOST_PROCESSES = 1024


class Tracker(BaseModel):
    """An entry of `track`: where metrics are sent besides the study's folder."""

    model_config = ConfigDict(frozen=True)

    name: Literal["tensorboard", "mlflow", "wandb"]
    uri: str | None = Field(default=None, repr=False)
    experiment: str | None = None
    project: str | None = None
    entity: str | None = None


class Confirm(NamedTuple):
    """How many finalists are run again, and on how many fresh seeds."""

    top: int = 3
    seeds: int = 5


@dataclass(frozen=True)
class BudgetSize:
    """How much a study may spend over all of its runs: full trainings' worth of steps, or time."""

    unit: Literal["trainings", "seconds"]
    total: float

    def to_plain(self) -> str:
        amount = f"{Decimal(repr(self.total)).normalize():f}"
        return amount + ("x" if self.unit == "trainings" else "s")


def _read(reader: Any, *, with_folders: bool = False) -> BeforeValidator:
    """A validator that takes a value as the user wrote it. `Settings(...)` itself skips it.

    With `with_folders`, the reader also gets the folders in which to look for a file.
    """

    def validate(value: object, info: ValidationInfo) -> Any:
        if (folders := info.context) is None:
            return value
        try:
            return reader(value, folders) if with_folders else reader(value)
        except Invalid as invalid:
            raise ValueError(*invalid.mistakes) from None

    return BeforeValidator(validate)


def _objective(value: object, folders: Sequence[Path]) -> str:
    """The objective, with the path of its file made absolute. Nothing is imported."""
    text = label(value) if isinstance(value, str | os.PathLike) else ""
    source, _, attribute = (part.strip() for part in text.rpartition(":"))
    if text.endswith(".py"):
        raise Invalid(f"names no function; write `{text}:objective`, or use `command` for a script")
    if not _is_dotted(attribute) or not (_is_file(source) or _is_dotted(source)):
        raise expected("`train.py:function` or `package.module:function`", value)
    if not _is_file(source):
        return f"{source}:{attribute}"
    return f"{_find_file(source, folders)}:{attribute}"


def _base_config(value: object, folders: Sequence[Path]) -> str:
    if Path(file := label(value)).suffix.lower() not in FORMATS:
        raise expected(f"a file that ends in one of {', '.join(FORMATS)}", value)
    return _find_file(file, folders)


def _find_file(source: str, folders: Sequence[Path]) -> str:
    """The absolute path of the file, in the first of the folders that has it."""
    for folder in folders:
        if os.path.isfile(file := os.path.abspath(folder / os.path.expanduser(source))):
            return file
    places = " or ".join(dict.fromkeys(map(os.path.abspath, folders)))
    where = "" if os.path.isabs(source) else f" in {places}"
    raise Invalid(f"there is no file `{source}`{where}; check the path")


def _reference_to(objective: str) -> Reference:
    source, _, attribute = objective.rpartition(":")
    if _is_file(source):
        return Reference(module=Path(source).stem, attribute=attribute, file=source)
    return Reference(module=source, attribute=attribute)


def _is_file(source: str) -> bool:
    return source.endswith(".py")


def _is_dotted(name: str) -> bool:
    return all(part.isidentifier() for part in name.split("."))


def _name(value: object) -> str:
    name = label(value)
    # Zero-width joiners are part of Persian words and of emoji.
    visible = re.sub("[\u200c\u200d]", "", name)
    if visible in ("", ".", "..") or "/" in name or "\\" in name or not visible.isprintable():
        raise Invalid(
            f"must be the name of one folder, with no slash or control character (got"
            f" {shown(name)}); to put the study elsewhere, set `dir`"
        )
    if len(name.encode()) > 200:
        raise Invalid("is too long for a folder's name; keep it within 200 bytes")
    return name


def _storage(value: object) -> str | BaseStorage:
    if isinstance(value, BaseStorage):
        return value
    if isinstance(value, str) and re.match(r"[\w+]+://", value.strip()):
        return label(value)
    # The value is not repeated, as it may hold a password.
    raise Invalid("must be a URL, such as sqlite:///study.db or postgresql://user@host/database")


def _directions(value: object) -> tuple[str, ...]:
    aliases = {"min": "minimize", "minimise": "minimize", "max": "maximize", "maximise": "maximize"}
    direction = word("minimize", "maximize", aliases=aliases)
    read = several(lambda each: direction(each.name if isinstance(each, StudyDirection) else each))
    if not (directions := read(value)):
        raise expected("minimize, maximize or a list of them", value)
    return directions


def _time_limit(value: object) -> float:
    if not (seconds := readers.duration(value)):
        raise Invalid("must be above 0; leave it out for no limit")
    return seconds


def read_budget(value: object) -> BudgetSize:
    if isinstance(value, BudgetSize):
        return value
    written = value.strip().lower() if isinstance(value, str) else ""
    count = total = seconds = None
    with suppress(Invalid):
        count = readers.number(value)
    with suppress(Invalid):
        total = readers.number(written[:-1]) if written.endswith(("x", "×")) else None
    with suppress(Invalid):
        seconds = readers.duration(value)
    if count is not None and count > 0:
        raise Invalid(f"needs a unit; write {count}x for full trainings, or {count}h for hours")
    if total is not None and total < 1:
        raise Invalid(f"{total}x is too small for one training; give at least 1x")
    if total is not None:
        return BudgetSize("trainings", float(total))
    if not seconds:
        raise expected("a number of full trainings, such as 10x, or a time, such as 8h", value)
    return BudgetSize("seconds", seconds)


def _max_step(value: object) -> int | Expression:
    if isinstance(value, str | Expression):
        try:
            float(value if isinstance(value, str) else value.text)
        except ValueError:
            return read_expression(value)
    return whole(1)(value)


def _path(value: object) -> str:
    """A relative path stays so, and starts at the folder that the study was first started from."""
    return os.path.expanduser(label(value))


def _memory(value: object) -> int:
    if (size := readers.size(value)) < 10**6:
        raise Invalid(f"no trial fits in {size} bytes; add a unit, as in 500MB or 8GiB")
    return size


def _n_jobs(value: object) -> int | str:
    return (
        "auto" if str(value).strip() == "-1" else either("auto", whole(1, _MOST_PROCESSES))(value)
    )


def _env(value: object) -> dict[str, str]:
    def setting(value: object) -> str:
        return str(value) if isinstance(value, bool) else readers.text(value)

    env = mapping(setting)(value)
    if name := next((name for name in env if "=" in name or "\0" in name), None):
        raise Invalid(f"`{name.partition('=')[0]}` is not a variable's name; write `NAME: value`")
    return env


def _module(value: object) -> str:
    name = label(value)
    if _is_file(name) or not _is_dotted(name):
        raise expected("the name of a module, as `import` takes it", value)
    return name


def _gpus(value: object) -> tuple[str, ...] | str:
    ids = several(_gpu)(value.split(",") if isinstance(value, str) else value)
    if len(set(ids)) < len(ids):
        raise Invalid("names a GPU twice; to share one, set `gpus_per_trial: 0.5`")
    if isinstance(value, int):
        raise Invalid(f"{value} could be a count or an id; list the ids, as in [0] or [0, 1]")
    return ids or "none"


def _gpu(value: object) -> str:
    if not re.fullmatch(r"[0-9]+|(GPU|MIG)-[\w/-]+", name := label(value)):
        raise expected("a GPU's index or UUID, as in CUDA_VISIBLE_DEVICES", value)
    return name


def _gpus_per_trial(value: object) -> float:
    share = float(readers.number(value))
    if share == 0:
        raise Invalid("must be above 0; to use no GPU, set `gpus: none`")
    if share < 0 or (share > 1 and not share.is_integer()):
        raise expected("a whole number, or a fraction below 1", value)
    return share


def read_confirm(value: object) -> Confirm | None:
    if not isinstance(value, Mapping):
        try:
            return Confirm() if readers.boolean(value) else None
        except Invalid:
            raise expected("true, false, or a mapping such as {top: 3, seeds: 5}", value) from None
    mistakes = Mistakes()
    given = readers.fields(value, {"top": whole(1), "seeds": _seeds}, mistakes)
    mistakes.raise_if_any()
    return Confirm(**given)


def _seeds(value: object) -> int:
    if (seeds := whole(2)(value)) > _MOST_SEEDS:
        raise Invalid(f"is a count of seeds, and can be at most {_MOST_SEEDS} (got {seeds})")
    return seeds


def _tracker(value: object) -> Tracker:
    if isinstance(value, Tracker):
        return value
    mistakes, given = Mistakes(), readers.named(value)
    keys = {"tensorboard": (), "mlflow": ("uri", "experiment"), "wandb": ("project", "entity")}
    meant = [name for name in keys if is_word(given.get("name"), name)] or keys
    known = {"name": word(*keys)} | {key: label for name in meant for key in keys[name]}
    hints = {key: f"only {name} takes it" for name in keys for key in keys[name]}
    options = readers.fields(given, known, mistakes, required=("name",), hints=hints)
    mistakes.raise_if_any()
    return Tracker(**options)


_SBATCH_OPTIONS_IN_USE = {
    **dict.fromkeys(("nodes", "ntasks"), "a job is one task on one node; see `ranks_per_trial`"),
    **dict.fromkeys(("output", "error", "input"), "each trial has its log in the study folder"),
    **dict.fromkeys(("requeue", "no-requeue"), "a job that is lost is replaced by a new one"),
    "array": "`n_jobs` says how many jobs there are",
    "wrap": "put shell lines under `setup`",
    "chdir": "jobs run in the sweep's working directory",
    **dict.fromkeys(
        ("clusters", "help", "parsable", "quiet", "test-only", "uid", "usage", "version", "wait"),
        "Sweeper could not follow the jobs",
    ),
}
_MAY_BE_SECRET = re.compile(r"=|://|key|token|secret|pass|login", re.IGNORECASE)


def _slurm(value: object) -> dict[str, Any] | None:
    """`sbatch`'s long options, spelled with dashes, and `setup`. Slurm itself checks the rest."""
    if isinstance(value, bool):
        return {} if value else None
    if not isinstance(value, Mapping):
        raise expected("sbatch's long options, as in {partition: gpu, time: '4:00:00'}", value)
    mistakes, options = Mistakes(), dict[str, Any]()
    for key, entry in value.items():
        with mistakes.under(str(key)):
            name = str(key).removeprefix("--").replace("_", "-")
            if not re.fullmatch(r"[a-z][a-z-]+", name):
                raise Invalid("is not a long option of sbatch, such as `partition` or `time`")
            # sbatch takes any start of an option's name for the option.
            used = next((o for o in _SBATCH_OPTIONS_IN_USE if o.startswith(name)), None)
            # Some sites demand `--ntasks`, and others refuse it.
            if used and not (name == "ntasks" and str(entry) in ("1", "False", "None")):
                raise Invalid(f"remove it: {_SBATCH_OPTIONS_IN_USE[used]}")
            if entry is None:
                options.pop(name, None)
            elif name == "setup":
                options[name] = several(readers.text)(entry)
            else:
                options[name] = (
                    entry if isinstance(entry, bool) else ",".join(several(label)(entry))
                )
    mistakes.raise_if_any()
    return options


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


class Settings(Frozen):
    """A sweep's checked settings, as `load_config` or `settings_from` makes them.

    Durations are seconds, and sizes are bytes.
    """

    model_config = ConfigDict(frozen=True, extra="forbid", arbitrary_types_allowed=True)

    objective: Annotated[
        str | None, _read(_objective, with_folders=True), Trait.DECIDES_RESULTS | Trait.DESCRIBED
    ] = None
    objective_args: Annotated[
        dict[str, Any], _read(mapping(lambda value: value)), Trait.DECIDES_RESULTS | Trait.DESCRIBED
    ] = {}
    space: Annotated[dict[str, Dimension], _read(mapping(read_any_dimension))] = {}
    derived: Annotated[
        dict[str, Expression], _read(mapping(read_expression)), Trait.DECIDES_RESULTS | Trait.FLAT
    ] = {}
    require: Annotated[
        tuple[Expression, ...], _read(several(read_expression)), Trait.SEARCH_ONLY
    ] = ()
    name: Annotated[str | None, _read(_name)] = None
    dir: Annotated[str | None, _read(_path), Trait.SEARCH_ONLY] = None
    storage: Annotated[
        str | BaseStorage | None,
        _read(_storage),
        Field(repr=False),
        Trait.SEARCH_ONLY | Trait.DESCRIBED | Trait.OF_A_STUDY,
    ] = None
    direction: Annotated[tuple[Direction, ...], _read(_directions), Trait.OF_A_STUDY] = (
        "minimize",
    )
    n_trials: Annotated[int | None, _read(whole(1)), Trait.STEERABLE | Trait.SWEEP_ONLY] = 20
    timeout: Annotated[
        float | None, _read(_time_limit), Trait.STEERABLE | Trait.SEARCH_ONLY | Trait.SWEEP_ONLY
    ] = None
    target: Annotated[
        float | None, _read(readers.real()), Trait.STEERABLE | Trait.SEARCH_ONLY | Trait.SWEEP_ONLY
    ] = None
    n_jobs: Annotated[int | Literal["auto"], _read(_n_jobs), Trait.STEERABLE | Trait.SWEEP_ONLY] = 1
    sampler: Annotated[
        Choice | BaseSampler, _read(read_sampler), Trait.SWEEP_ONLY | Trait.OF_A_STUDY | Trait.NAMED
    ] = Choice("tpe")
    pruner: Annotated[
        Choice | BasePruner,
        _read(read_pruner),
        Trait.SWEEP_ONLY | Trait.DESCRIBED | Trait.OF_A_STUDY | Trait.NAMED,
    ] = Choice("median")
    seed: Annotated[int | None, _read(whole(0, 2**32 - 1))] = None
    enqueue: Annotated[
        tuple[dict[str, Any], ...],
        _read(several(mapping(readers.data))),
        Trait.SEARCH_ONLY | Trait.SWEEP_ONLY | Trait.FLAT,
    ] = ()
    compare: Annotated[str | None, _read(label), Trait.SEARCH_ONLY | Trait.SWEEP_ONLY] = None
    confirm: Annotated[Confirm | None, _read(read_confirm), Trait.SWEEP_ONLY] = None
    budget: Annotated[
        BudgetSize | None,
        _read(read_budget),
        Trait.STEERABLE | Trait.SEARCH_ONLY | Trait.SWEEP_ONLY,
    ] = None
    max_step: Annotated[int | Expression | None, _read(_max_step)] = None
    min_step: Annotated[int | None, _read(whole()), Trait.SEARCH_ONLY | Trait.SWEEP_ONLY] = None
    defaults: Annotated[
        dict[str, Any],
        _read(mapping(readers.data)),
        Trait.SEARCH_ONLY | Trait.SWEEP_ONLY | Trait.FLAT,
    ] = {}
    warm_start: Annotated[
        tuple[str, ...],
        _read(several(_path)),
        Trait.SEARCH_ONLY | Trait.SWEEP_ONLY | Trait.DESCRIBED,
    ] = ()
    env: Annotated[
        dict[str, str], _read(_env), Field(repr=False), Trait.DESCRIBED | Trait.FLAT
    ] = {}
    start_method: Annotated[StartMethod, _read(word(*get_args(StartMethod)))] = "auto"
    quiet: Annotated[bool, _read(readers.boolean), Trait.SWEEP_ONLY] = False
    show_output: Annotated[bool, _read(readers.boolean), Trait.SWEEP_ONLY] = False
    trial_timeout: Annotated[
        float | None, _read(_time_limit), Trait.STEERABLE | Trait.LIMITS_ATTEMPTS
    ] = None
    stall_timeout: Annotated[
        float | None, _read(_time_limit), Trait.STEERABLE | Trait.LIMITS_ATTEMPTS
    ] = None
    trial_memory: Annotated[int | None, _read(_memory), Trait.STEERABLE | Trait.LIMITS_ATTEMPTS] = (
        None
    )
    grace_period: Annotated[
        float, _read(readers.duration), Trait.STEERABLE | Trait.LIMITS_ATTEMPTS
    ] = 10.0
    retries: Annotated[int, _read(whole()), Trait.STEERABLE | Trait.SWEEP_ONLY] = 0
    max_failures: Annotated[int, _read(whole()), Trait.STEERABLE | Trait.SWEEP_ONLY] = 5
    preload: Annotated[Selection, _read(either("auto", either("none", several(_module))))] = "auto"
    gpus: Annotated[Selection, _read(either("auto", either("none", _gpus)))] = "auto"
    gpus_per_trial: Annotated[float | Literal["auto"], _read(either("auto", _gpus_per_trial))] = 1.0
    memory_grows_with: Annotated[
        tuple[str, ...], _read(several(label)), Trait.SEARCH_ONLY | Trait.SWEEP_ONLY
    ] = ()
    command: Annotated[tuple[str, ...] | None, _read(read_command), Trait.DECIDES_RESULTS] = None
    metric: Annotated[
        tuple[Metric, ...], _read(several(read_metric)), Trait.DECIDES_RESULTS | Trait.NAMED
    ] = ()
    fallbacks: Annotated[dict[str, tuple[Any, ...]], _read(mapping(read_choices)), Trait.FLAT] = {}
    micro_batch_of: Annotated[str | int | None, _read(read_micro_batch_of)] = None
    base_config: Annotated[
        str | None, _read(_base_config, with_folders=True), Trait.DECIDES_RESULTS
    ] = None
    ranks_per_trial: Annotated[int, _read(whole(1, _MOST_PROCESSES))] = 1
    keep_best: Annotated[int | Literal["all"], _read(either("all", whole())), Trait.SWEEP_ONLY] = (
        "all"
    )
    track: Annotated[
        tuple[Tracker, ...],
        _read(several(_tracker)),
        Trait.SEARCH_ONLY | Trait.SWEEP_ONLY | Trait.DESCRIBED | Trait.NAMED,
    ] = ()
    ray: Annotated[str | None, _read(label), Trait.SWEEP_ONLY] = None
    slurm: Annotated[dict[str, Any] | None, _read(_slurm), Field(repr=False), Trait.SWEEP_ONLY] = (
        None
    )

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
        is_hydra = (self.objective or "").endswith(f":{HYDRA_APPLICATION}")
        if self.wandb or is_hydra or (used - {*names}) & {"overrides", "config_file"}:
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
            return _reference_to(self.objective).model_copy(update={"parameters": parameters})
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

    def warnings(self) -> list[str]:
        """What is allowed, but is more likely a mistake."""
        found = [
            f"`{key}` sets `{name}`, which is not in `space`; did you mean `{match}`?"
            for key, sets in (("enqueue", self.enqueue), ("defaults", [self.defaults]))
            for name in dict.fromkeys(name for params in sets for name in params)
            if name not in self.space and (match := closest(name, self.space))
        ]
        if self.max_step and not self.budget:
            found.append(
                "`max_step` has no effect without `budget`; add one, such as `budget: 10x`"
            )
        if not self.command:
            found += [
                f"`{name}` has the text 'None' as a choice; write `null` for Python's None"
                for name, dimension in self.space.items()
                if isinstance(dimension, Choices) and "None" in dimension.values
            ]
        elif not self.wandb:
            found += self._command_warnings(self.command)
        found += self._without_effect()
        found += hydra_warnings(self.command or (), self.listed_values())
        if self.confirm:
            found += self.seed_warnings()
        return [printable(warning) for warning in (*self.remarks, *found)]

    def _command_warnings(self, command: Sequence[str]) -> Iterator[str]:
        used = placeholders_of(command, [*self.space, *self.derived, *self.fallbacks])
        unused = self.unpassed_parameters()
        if not (used - {*self.space}) & {"overrides", "config_file"}:
            unused += (name for name in self.fallbacks if name not in used)
        for name in unused:
            placeholder = f"{{{'--' * (name in optional_names(self.space))}{name}}}"
            yield (
                f"the command never uses `{name}`; add {placeholder} to it, unless the script"
                " reads it from `sweeper.current_trial()`"
            )
        if isinstance(self.micro_batch_of, int) and "grad_accum" not in used:
            yield (
                "the command has {micro_batch} but no {grad_accum}, so the script must work out"
                " for itself how many batches to accumulate"
            )
        if self.n_jobs != 1 and "trial_dir" not in self.named_anywhere(command):
            yield (
                "the command has no {trial_dir}, so trials that run side by side may overwrite"
                " each other's files; pass it as the script's output folder"
            )

    def named_anywhere(self, command: Sequence[str]) -> set[str]:
        return placeholders_of(command) | needed_by(self.derived.values(), {})

    def _without_effect(self) -> Iterator[str]:
        """Settings that another setting overrules."""
        if self.start_method == "spawn" and isinstance(self.preload, tuple) and self.preload:
            yield "`preload` has no effect with `start_method: spawn`, which has no fork server"
        if self.min_step and not self.budget and self.pruner == Choice("none"):
            yield "`min_step` has no effect without a `budget` or a `pruner`"
        elif self.min_step and self.min_step >= (unit := self.unit_max_step or math.inf):
            yield (
                f"`min_step` is {self.min_step}, so a training of {unit} steps always runs to its"
                " end; lower it to stop poor trials early"
            )
        if self.compare and self.confirm and self.confirm.top not in (1, Confirm().top):
            yield "`confirm.top` has no effect with `compare`, which runs the best of each value"
        if self.gpus == "none" and "gpus_per_trial" in self.given:
            yield "`gpus_per_trial` has no effect with `gpus: none`"
        if self.env.keys() & MASKS:
            yield "`env` cannot choose GPUs: each trial sees those that it is given; set `gpus`"
        for mask in MASKS:
            if any(f"{mask}=" in argument for argument in self.command or ()):
                yield f"the command sets {mask}, which puts all trials on those GPUs; set `gpus`"
        if self.n_trials and (first := random_start(self.sampler)) >= self.n_trials:
            yield (
                f"the sampler draws its first {first} trials at random, and `n_trials` is"
                f" {self.n_trials}; lower its `n_startup_trials` or `population_size`"
            )

    def seed_warnings(self) -> list[str]:
        """Why the fresh seeds of a confirmation may not reach the training."""
        if self.command and not any(
            map(is_seed, (*self.named_anywhere(self.command), *self.space))
        ):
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


KEYS = tuple(key for key, field in Settings.model_fields.items() if field.metadata)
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
    """Validate each value by itself. A key with a mistake is reported, and keeps its default."""
    found = Mistakes()
    known = readers.fields(values, dict.fromkeys(KEYS, lambda value: value), found, hints=_HINTS)
    try:
        settings = Settings.model_validate(known, context=folders)
    except ValidationError as invalid:
        for error in invalid.errors():
            key = str(error["loc"][0])
            known.pop(key, None)
            from_reader = error["type"] == "value_error"
            with found.under(key):
                raise Invalid(
                    *(error["ctx"]["error"].args if from_reader else [error["msg"]])
                ) from None
        settings = Settings.model_validate(known, context=folders)
    order = list(values)
    mistakes += sorted(found, key=lambda mistake: order.index(str(mistake.path[0])))
    return settings


_ADDRESS = re.compile(r"0x[0-9a-fA-F]{6,}")


def plain(value: Any, around: tuple[int, ...] = ()) -> Any:
    """A value as JSON can hold it, the same on every run and with no passwords.

    `around` has the ids of the containers around the value, to stop at one that holds itself.
    """
    if id(value) in around or len(around) > MAX_DEPTH:
        return "..."
    around = (*around, id(value))
    match value:
        case None | bool() | int() | float():
            return value
        case str() | os.PathLike():
            return hide_password(os.fsdecode(value))
        case Expression():
            return value.text
        case BudgetSize() | Choice() | Dimension():
            return value.to_plain()
        case BaseSampler() | BasePruner() | BaseStorage():
            return type(value).__name__
        case Mapping():
            return {str(plain(key)): plain(item, around) for key, item in value.items()}
        case list() | tuple():
            return [plain(item, around) for item in value]
        case set() | frozenset():
            return sorted((plain(item, around) for item in value), key=repr)
    return _description(value)


def _description(value: object) -> str:
    if inspect.isclass(value) or inspect.isfunction(value):
        return f"<{value.__module__}.{value.__qualname__}>"
    try:
        text = _ADDRESS.sub("", repr(value))
    except Exception:
        text = ""
    # A digest shows a change, and unlike the text is short and gives no secret away.
    digest = hashlib.sha256(text.encode(errors="replace")).hexdigest()[:8]
    return f"<{type(value).__qualname__} {digest}>"
