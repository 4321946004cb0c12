"""Stands in for W&B's agent, so that a script written for it runs unchanged.

It fills in the command's macros, writes the files and variables that `wandb.init` reads, and gets
the logged values back through a file, the feed, which `site/sitecustomize.py` writes in the script.
"""

from __future__ import annotations

import hashlib
import json
import math
import os
import re
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel

from sweeper_workers.command.placeholders import json_text, yaml_text
from sweeper_workers.command.site import sitecustomize
from sweeper_workers.protocol.job import Wandb
from sweeper_workers.protocol.messages import MAX_STEP, Assignment
from sweeper_workers.trial.imports import ImportWatch

OFFLINE = {
    "WANDB_MODE": "offline",
    "WANDB_ERROR_REPORTING": "false",
    # These probe the machine, with processes of their own, for charts that nobody will see.
    "WANDB_X_DISABLE_STATS": "true",
    "WANDB_X_DISABLE_MACHINE_INFO": "true",
}


ENVIRONMENT_MACRO = re.compile(r"\$\{envvar:([A-Z0-9_]+)\}")

_COUNTER = re.compile(r"(.*/)?(epoch|(global_)?step|iter(ation)?)")

_Config = Mapping[str, Any]


def _each(*forms: str) -> Callable[[_Config, str], list[str]]:
    return lambda config, _: [form.format(*item) for item in config.items() for form in forms]


def _with_flags(config: _Config, _: str) -> list[str]:
    kept = ((name, value) for name, value in config.items() if value is not False)
    return [f"--{name}" if value is True else f"--{name}={value}" for name, value in kept]


ARGUMENT_MACROS: dict[str, Callable[[_Config, str], list[str]]] = {
    "${args}": _each("--{0}={1}"),
    "${args_no_equals}": _each("--{0}", "{1}"),
    "${args_no_hyphens}": _each("{0}={1}"),
    "${args_no_boolean_flags}": _with_flags,
    "${args_append_hydra}": _each("+{0}={1}"),
    "${args_override_hydra}": _each("++{0}={1}"),
    "${args_json}": lambda config, _: [json.dumps(config)],
    "${args_json_file}": lambda _, json_file: [json_file],
}


def expand(element: str, config: _Config, json_file: str) -> list[str]:
    """The arguments that one element of the command stands for."""
    if element in ARGUMENT_MACROS:
        return ARGUMENT_MACROS[element](config, json_file)
    return [ENVIRONMENT_MACRO.sub(lambda macro: os.getenv(macro[1], macro[1]), element)]


def config_yaml(config: _Config) -> str:
    """The file from which `wandb.init` takes a sweep's values."""
    entries = {name: {"value": value} for name, value in config.items()}
    return yaml_text({"wandb_version": 1, **entries})


class Entry(BaseModel):
    """One call of `wandb.init`, `wandb.log` or `define_metric`, or a change to a run's summary."""

    kind: Literal["start", "log", "summary", "define"]
    values: dict[str, float]
    run: str
    """The id of the run."""
    opening: str = ""
    """Tells apart the calls of `wandb.init` that gave the same id. Empty for a resumed run."""
    step: int | None = None
    commit: bool = False
    summaries: dict[str, str] = {}
    """From `define_metric`: a metric's name or glob, and its summaries, such as "min,max"."""

    # The agent fills in the rest.
    is_own: bool = False
    """Whether the run is the sweep's, and not one that the script opened for a fold, say."""
    aggregates: dict[str, float] = {}
    """The summaries so far of the values in this entry, under names such as `loss.min`."""
    position: dict[str, float] = {}
    """The epoch or step that the script gave with the values."""


class WandbAgent:
    """W&B's side of one attempt: the run's identity, its config and its feed."""

    def __init__(
        self, wandb: Wandb, values: Mapping[str, Any], assignment: Assignment, rank: int
    ) -> None:
        self._assignment = assignment
        self._config = grouped(values, wandb.nested)
        self._sweep = re.sub(r"\W", "-", assignment.study_name, flags=re.ASCII)
        # The same in every attempt, as scripts name their checkpoints after it.
        identity = f"{assignment.study_name} {assignment.number} {assignment.started} {rank}"
        self._run = hashlib.sha256(identity.encode()).hexdigest()[:8]
        self._folder = Path(assignment.files, "wandb", f"sweep-{self._sweep}")
        self._json_file = self._folder / f"config-{self._run}.json"
        self._feed = self._folder / f"logged-{self._run}.jsonl"
        self._position = self._step = 0
        self._first_opening = ""
        self._summaries: dict[str, str] = {}
        self._aggregates: dict[tuple[str, str], dict[str, float]] = {}

    def prepare(self, watch: ImportWatch) -> None:
        self._folder.mkdir(parents=True, exist_ok=True)
        self._feed.write_bytes(b"")
        self._json_file.write_text(json_text(self._config), encoding="utf-8")
        yaml_file = self._json_file.with_suffix(".yaml")
        yaml_file.write_text(config_yaml(self._config), encoding="utf-8")
        ours = {
            "WANDB_DIR": self._assignment.files,
            "WANDB_SWEEP_ID": self._sweep,
            "WANDB_RUN_ID": self._run,
            "WANDB_NAME": f"trial-{self._assignment.number}",
            "WANDB_SWEEP_PARAM_PATH": str(yaml_file),
            sitecustomize.FEED_VARIABLE: str(self._feed),
        }
        watch.set_environment(OFFLINE | ours)

    def remove_feed(self) -> None:
        self._feed.unlink(missing_ok=True)

    def expand(self, element: str) -> list[str]:
        return expand(element, self._config, str(self._json_file))

    def entries(self) -> Iterator[Entry]:
        """Those that are new since the last call, each logged one with the step that it has."""
        try:
            with self._feed.open("rb") as feed:
                feed.seek(self._position)
                *lines, _ = feed.read().split(b"\n")
        except FileNotFoundError:  # The script has emptied its folder.
            return
        for line in lines:
            self._position += len(line) + 1
            entry = Entry(**json.loads(line))
            if entry.run == self._run:
                self._complete(entry)
            yield entry

    def _complete(self, entry: Entry) -> None:
        """Fill in what W&B would know of an entry of the sweep's own run."""
        entry.is_own = True
        self._first_opening = self._first_opening or entry.opening
        entry.opening = entry.opening or self._first_opening
        counters = {name: n for name, n in entry.values.items() if _COUNTER.fullmatch(name)}
        counters |= {} if entry.step is None else {"step": entry.step}
        entry.position = {name: n for name, n in counters.items() if math.isfinite(n)}
        self._step = max(self._step, entry.step or 0)
        entry.step = self._step if self._step <= MAX_STEP else None
        self._step += entry.commit
        self._summaries |= entry.summaries
        for name, value in entry.values.items() if entry.kind == "log" else ():
            kinds = [
                kind
                for glob, summaries in self._summaries.items()
                if name == glob or (glob.endswith("*") and name.startswith(glob[:-1]))
                for kind in summaries.split(",")
            ]
            if kinds:
                so_far = self._aggregates.setdefault((entry.opening, name), {})
                _aggregate(so_far, value)
                entry.aggregates |= {f"{name}.{k}": so_far[k] for k in kinds if k in so_far}


def _aggregate(so_far: dict[str, float], value: float) -> None:
    """Add a value to each kind of summary that `define_metric` offers."""
    count = so_far["count"] = so_far.get("count", 0) + 1
    so_far["sum"] = so_far.get("sum", 0) + value
    so_far.update(first=so_far.get("first", value), last=value, mean=so_far["sum"] / count)
    for kind, pick in (("min", min), ("max", max)):
        known = so_far.get(kind, math.nan)
        so_far[kind] = value if math.isnan(known) else pick(known, value)


def grouped(values: Mapping[str, Any], nested: Mapping[str, tuple[str, ...]]) -> dict[str, Any]:
    config: dict[str, Any] = {}
    for name, value in values.items():
        *groups, key = nested.get(name, (name,))
        group = config
        for each in groups:
            group = group.setdefault(each, {})
        group[key] = value
    return config
