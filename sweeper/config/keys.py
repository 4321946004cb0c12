"""Every key of a config, and how its value is read by itself."""

from __future__ import annotations

import os
import re
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

from optuna.storages import BaseStorage
from optuna.study import StudyDirection

from sweeper.config import readers
from sweeper.config.algorithms import read_pruner, read_sampler
from sweeper.config.command import read_command, read_metric, read_micro_batch_of
from sweeper.config.mistakes import Invalid, Mistakes, shown
from sweeper.config.readers import Reader, either, expected, is_word, label, mapping, several, whole
from sweeper.config.reference import read_objective
from sweeper.config.settings import Tracker
from sweeper.config.space import read_choices
from sweeper.config.wandb.parameters import read_any_dimension

_PYTHON_ONLY = "it is Python only: pass it to `Sweeper(...)` or `Sweeper.from_config(...)`"
HINTS = {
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


def key_readers(folders: Sequence[Path]) -> dict[str, Reader[Any]]:
    """`folders` are where an objective's file may be."""
    return {
        "objective": partial(read_objective, folders=folders),
        "objective_args": mapping(lambda value: value),
        "space": mapping(read_any_dimension),
        "name": _name,
        "dir": lambda value: os.path.expanduser(label(value)),
        "storage": _storage,
        "direction": _directions,
        "n_trials": whole(1),
        "timeout": _time_limit,
        "target": readers.real(),
        "n_jobs": _n_jobs,
        "sampler": read_sampler,
        "pruner": read_pruner,
        "seed": whole(0, 2**32 - 1),
        "enqueue": several(mapping(readers.data)),
        "env": _env,
        "start_method": readers.word("auto", "fork", "spawn"),
        "quiet": readers.boolean,
        "show_output": readers.boolean,
        "trial_timeout": _time_limit,
        "stall_timeout": _time_limit,
        "trial_memory": _memory,
        "grace_period": readers.duration,
        "retries": whole(),
        "max_failures": whole(),
        "preload": either("auto", either("none", several(_module))),
        "gpus": either("auto", either("none", _gpus)),
        "gpus_per_trial": _gpus_per_trial,
        "memory_grows_with": several(label),
        "command": read_command,
        "metric": several(read_metric),
        "fallbacks": mapping(read_choices),
        "micro_batch_of": read_micro_batch_of,
        "ranks_per_trial": whole(1),
        "keep_best": either("all", whole()),
        "track": several(_tracker),
        "ray": label,
    }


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
    word = readers.word("minimize", "maximize", aliases=aliases)
    read = several(lambda each: word(each.name if isinstance(each, StudyDirection) else each))
    if not (directions := read(value)):
        raise expected("minimize, maximize or a list of them", value)
    return directions


def _time_limit(value: object) -> float:
    if not (seconds := readers.duration(value)):
        raise Invalid("must be above 0; leave it out for no limit")
    return seconds


def _memory(value: object) -> int:
    if (size := readers.size(value)) < 10**6:
        raise Invalid(f"no trial fits in {size} bytes; add a unit, as in 500MB or 8GiB")
    return size


def _n_jobs(value: object) -> int | str:
    return "auto" if str(value).strip() == "-1" else either("auto", whole(1))(value)


def _env(value: object) -> dict[str, str]:
    def setting(value: object) -> str:
        return str(value) if isinstance(value, bool) else readers.text(value)

    env = mapping(setting)(value)
    if name := next((name for name in env if "=" in name or "\0" in name), None):
        raise Invalid(f"`{name.partition('=')[0]}` is not a variable's name; write `NAME: value`")
    return env


def _module(value: object) -> str:
    name = label(value)
    if name.endswith(".py") or not all(part.isidentifier() for part in name.split(".")):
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


def _tracker(value: object) -> Tracker:
    if isinstance(value, Tracker):
        return value
    mistakes, given = Mistakes(), readers.named(value)
    known = {"name": readers.word("tensorboard", "mlflow")}
    if not is_word(given.get("name"), "tensorboard"):
        known |= {"uri": label, "experiment": label}
    hints = dict.fromkeys(("uri", "experiment"), "only mlflow takes it")
    options = readers.fields(given, known, mistakes, required=("name",), hints=hints)
    mistakes.raise_if_any()
    return Tracker(**options)
