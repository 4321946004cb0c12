"""The readers and types that belong to one setting each. settings.py says which has which."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from decimal import Decimal
from pathlib import Path
from typing import Any, Literal, NamedTuple

from optuna.storages import BaseStorage
from optuna.study import StudyDirection
from pydantic import BaseModel, ConfigDict, Field

from sweeper.config import readers
from sweeper.config.expressions import Expression, read_expression
from sweeper.config.readers import (
    Invalid,
    Mistakes,
    as_number,
    either,
    expected,
    is_word,
    label,
    mapping,
    several,
    shown,
    whole,
    word,
)
from sweeper_workers.command.config_file import FORMATS
from sweeper_workers.protocol.job import Reference

_MOST_SEEDS = 1000
MOST_PROCESSES = 1024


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


def read_objective(value: object, folders: Sequence[Path]) -> str:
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


def read_base_config(value: object, folders: Sequence[Path]) -> str:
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


def reference_to(objective: str) -> Reference:
    source, _, attribute = objective.rpartition(":")
    if _is_file(source):
        return Reference(module=Path(source).stem, attribute=attribute, file=source)
    return Reference(module=source, attribute=attribute)


def _is_file(source: str) -> bool:
    return source.endswith(".py")


def _is_dotted(name: str) -> bool:
    return all(part.isidentifier() for part in name.split("."))


def read_name(value: object) -> str:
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


def read_storage(value: object) -> str | BaseStorage:
    if isinstance(value, BaseStorage):
        return value
    if isinstance(value, str) and re.match(r"[\w+]+://", value.strip()):
        return label(value)
    # The value is not repeated, as it may hold a password.
    raise Invalid("must be a URL, such as sqlite:///study.db or postgresql://user@host/database")


def read_directions(value: object) -> tuple[str, ...]:
    aliases = {"min": "minimize", "minimise": "minimize", "max": "maximize", "maximise": "maximize"}
    direction = word("minimize", "maximize", aliases=aliases)
    read = several(lambda each: direction(each.name if isinstance(each, StudyDirection) else each))
    if not (directions := read(value)):
        raise expected("minimize, maximize or a list of them", value)
    return directions


def read_time_limit(value: object) -> float:
    if not (seconds := readers.duration(value)):
        raise Invalid("must be above 0; leave it out for no limit")
    return seconds


def read_budget(value: object) -> BudgetSize:
    if (count := as_number(value)) is not None and count > 0:
        raise Invalid(f"needs a unit; write {count}x for full trainings, or {count}h for hours")
    written = value.strip().lower() if isinstance(value, str) else ""
    if written.endswith(("x", "×")) and (total := as_number(written[:-1])) is not None:
        if total < 1:
            raise Invalid(f"{total}x is too small for one training; give at least 1x")
        return BudgetSize("trainings", float(total))
    with suppress(Invalid):
        return BudgetSize("seconds", read_time_limit(value))
    raise expected("a number of full trainings, such as 10x, or a time, such as 8h", value)


def read_max_step(value: object) -> int | Expression:
    if isinstance(value, str):
        try:
            float(value)
        except ValueError:
            return read_expression(value)
    return whole(1)(value)


def read_path(value: object) -> str:
    """A relative path stays so, and starts at the folder that the study was first started from."""
    return os.path.expanduser(label(value))


def read_memory(value: object) -> int:
    if (size := readers.size(value)) < 10**6:
        raise Invalid(f"no trial fits in {size} bytes; add a unit, as in 500MB or 8GiB")
    return size


def read_n_jobs(value: object) -> int | str:
    if str(value).strip() == "-1":
        return "auto"
    return either("auto", whole(1, MOST_PROCESSES))(value)


def read_env(value: object) -> dict[str, str]:
    def setting(value: object) -> str:
        return str(value) if isinstance(value, bool) else readers.text(value)

    env = mapping(setting)(value)
    if name := next((name for name in env if "=" in name or "\0" in name), None):
        raise Invalid(f"`{name.partition('=')[0]}` is not a variable's name; write `NAME: value`")
    return env


def read_module(value: object) -> str:
    name = label(value)
    if _is_file(name) or not _is_dotted(name):
        raise expected("the name of a module, as `import` takes it", value)
    return name


def read_gpus(value: object) -> tuple[str, ...] | str:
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


def read_gpus_per_trial(value: object) -> float:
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
    return Confirm(**readers.fields(value, {"top": whole(1), "seeds": _seeds}))


def _seeds(value: object) -> int:
    if (seeds := whole(2)(value)) > _MOST_SEEDS:
        raise Invalid(f"is a count of seeds, and can be at most {_MOST_SEEDS} (got {seeds})")
    return seeds


def read_tracker(value: object) -> Tracker:
    given = readers.named(value)
    keys = {"tensorboard": (), "mlflow": ("uri", "experiment"), "wandb": ("project", "entity")}
    meant = [name for name in keys if is_word(given.get("name"), name)] or keys
    known = {"name": word(*keys)} | {key: label for name in meant for key in keys[name]}
    hints = {key: f"only {name} takes it" for name in keys for key in keys[name]}
    return Tracker(**readers.fields(given, known, required=("name",), hints=hints))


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


def read_slurm(value: object) -> dict[str, Any] | None:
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
