"""Recognises a W&B sweep file, and translates it into the values of a config."""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from sweeper.config import readers
from sweeper.config.algorithms import WANDB_HYPERBAND, WANDB_HYPERBAND_OPTIONS, WandbHyperband
from sweeper.config.command import METRIC_KEYS, read_command
from sweeper.config.document import Document
from sweeper.config.readers import Invalid, KeyPath, Mistakes, closest, suggestion
from sweeper.config.settings import KEYS
from sweeper.config.space import Choices, Dimension
from sweeper.config.wandb_parameters import Warn, read_parameter
from sweeper_workers.command.placeholders import escape
from sweeper_workers.command.wandb_agent import ARGUMENT_MACROS, ENVIRONMENT_MACRO
from sweeper_workers.protocol.job import Wandb

_WANDB_ONLY_KEYS = ("method", "parameters", "program", "run_cap", "early_terminate")
"""A file with two of these keys is a W&B sweep file."""
_KEYS = (*_WANDB_ONLY_KEYS, "command", "metric")
_LABELS = ("name", "description", "project", "entity", "apiVersion", "kind", "controller")
_UNSUPPORTED = {
    "job": "trials run `command` on this machine",
    "image_uri": "trials run `command` on this machine",
    "scheduler": "`method` alone decides the search",
    "metrics": "only `metric` is optimised",
    "metric_constraints": "only `metric` is optimised",
}
_SAMPLERS = {"grid": "grid", "random": "random", "bayes": "tpe"}
_IMPUTATION = {"impute": "worst", "impute_while_running": "false"}
_DEFAULT_COMMAND = ("${env}", "${interpreter}", "${program}", "${args}")
_MACRO = re.compile(r"\$\{([^{}]*)\}")


def as_sweep_file(document: Document) -> Document | None:
    """The document as W&B reads it, or None if it is a config of Sweeper's own."""
    root: KeyPath = ("sweep",) if _is_sweep(document.values.get("sweep")) else ()
    values = document.values["sweep"] if root else document.values
    if not _is_sweep(values):
        return None
    lines = {path[len(root) :]: line for path, line in document.lines.items() if path != root}
    if "parameters" in values:
        parameters = _as_yaml_1_1(values["parameters"], (*root, "parameters"), document)
        values = values | {"parameters": parameters}
    return replace(document, values=values, lines=lines)


def _is_sweep(values: object) -> bool:
    if not isinstance(values, Mapping) or values.keys() & {"objective", "space"}:
        return False
    return len(values.keys() & {*_WANDB_ONLY_KEYS}) >= 2


def _as_yaml_1_1(value: Any, path: KeyPath, document: Document) -> Any:
    """W&B reads YAML 1.1, in which words such as `no` are booleans."""
    if isinstance(value, dict):
        return {key: _as_yaml_1_1(each, (*path, key), document) for key, each in value.items()}
    if isinstance(value, list):
        return [_as_yaml_1_1(each, (*path, at), document) for at, each in enumerate(value)]
    return document.yaml_1_1_booleans.get(path, value)


def translate(
    values: Mapping[str, Any], folders: Sequence[Path], overridden: Collection[str]
) -> tuple[dict[str, Any], Mistakes]:
    """The config, and what deserves a warning. Raises `Invalid` with every mistake."""
    translation = _Translation(values, folders)
    return translation.run(overridden), translation.remarks


def owns(key: str) -> bool:
    """Whether `--set` means the file's key by this, and not a setting of Sweeper's."""
    return key.partition(".")[0] in _KEYS


def changes(overrides: Mapping[str, Any]) -> dict[str, Any]:
    """The overrides that apply before the translation. A new metric keeps the file's goal."""
    return {
        "metric.name" if key == "metric" and isinstance(value, str) else key: value
        for key, value in overrides.items()
        if owns(key)
    }


def study_name(values: Mapping[str, Any]) -> str | None:
    """W&B's `name` is free text, and a study's is that of a folder."""
    label = "" if values.get("name") is None else str(values["name"])
    visible = "".join(filter(str.isprintable, label))
    return re.sub(r'[ /\\:*?"<>|]+', "-", visible)[:50].strip("-.") or None


class _Translation:
    """One pass over a sweep file, which gathers its mistakes and its warnings."""

    def __init__(self, values: Mapping[str, Any], folders: Sequence[Path]) -> None:
        self.remarks = Mistakes()
        self._values = values
        self._folders = folders
        self._mistakes = Mistakes()
        self._space: dict[str, Dimension] = {}
        self._nested: dict[str, tuple[str, ...]] = {}

    def run(self, overridden: Collection[str]) -> dict[str, Any]:
        self._other_keys()
        method = self._read("method", _method, missing="add `method: random`, `grid` or `bayes`")
        grid = method == "grid"
        self._read("parameters", partial(self._group, (), grid), missing="list what to sweep")
        config = {
            "name": study_name(self._values),
            "sampler": _SAMPLERS.get(method),
            "space": dict(sorted(self._space.items())) if grid else self._space,
            "n_trials": self._read("run_cap", readers.whole(1)),
            "pruner": self._read("early_terminate", self._pruner) or "none",
        }
        needs_metric = method == "bayes" or self._values.get("early_terminate")
        missing = "`bayes` and `early_terminate` need it, as in {name: val_loss}"
        config |= self._read("metric", self._metric, missing=missing if needs_metric else "") or {}
        if "objective" in overridden:
            config.pop("metric", None)
        else:
            config |= self._command(has_placeholders="command" in overridden)
        self._mistakes.raise_if_any()
        return config

    def _read(self, key: str, reader: Callable[[Any], Any], missing: str = "") -> Any:
        with self._mistakes.under(key):
            if self._values.get(key) not in (None, {}):
                return reader(self._values[key])
            if missing:
                raise Invalid(f"is missing; {missing}")
        return None

    def _remark(self, *path: str) -> Warn:
        return partial(self.remarks.add, path)

    def _other_keys(self) -> None:
        for key in (key for key in self._values if key not in (*_KEYS, *_LABELS)):
            if key in _UNSUPPORTED:
                self._remark(key)(f"is not supported and is ignored; {_UNSUPPORTED[key]}")
            elif key in KEYS:
                self._remark(key)(f"is ignored in a W&B file; pass it as --set {key}=...")
            else:
                self._remark(key)(_unknown(key, _KEYS))

    def _group(self, names: tuple[str, ...], grid: bool, members: Any) -> None:
        if not isinstance(members, Mapping):
            raise Invalid("must be a mapping, such as {lr: {values: [0.1, 0.01]}}")
        for name, entry in members.items():
            path = [step for each in (*names, name) for step in ("parameters", each)]
            with self._mistakes.under(*path):
                self._member((*names, name), grid, entry, self._remark(*path))

    def _member(self, names: tuple[str, ...], grid: bool, entry: Any, remark: Warn) -> None:
        if not names[-1]:
            raise Invalid("has no name; give it one")
        is_group = isinstance(entry, Mapping) and "parameters" in entry
        if is_group and len(entry) > 1:
            raise Invalid(
                "is a group, so its entries go below its own `parameters`; move the others there"
            )
        if is_group and entry["parameters"]:
            self._group(names, grid, entry["parameters"])
            return
        if (name := ".".join(names)) in self._space:
            raise Invalid(f"is the second parameter to be called `{name}`; rename one of the two")
        self._space[name] = Choices(({},)) if is_group else read_parameter(entry, remark, grid=grid)
        if len(names) > 1:
            self._nested[name] = names

    def _pruner(self, value: Any) -> dict[str, Any]:
        known = {"type": readers.word("hyperband"), **WANDB_HYPERBAND_OPTIONS}
        options = self._fields("early_terminate", value, known, "type")
        del options["type"]
        unused = {"min_iter"} if options.keys() >= {"max_iter", "s"} else {"max_iter", "s"}
        for key in sorted(unused & options.keys()) if "min_iter" in options else ():
            del options[key]
            self._remark("early_terminate", key)(
                "is ignored; the bands come from `max_iter` with `s`, or else from `min_iter`"
            )
        WandbHyperband(**options)
        return {"name": WANDB_HYPERBAND, **options}

    def _metric(self, value: Any) -> dict[str, Any]:
        known: dict[str, readers.Reader[Any]] = {**METRIC_KEYS, "target": readers.real()}
        known |= dict.fromkeys(("goal", *_IMPUTATION), lambda word: str(word).strip().lower())
        given = self._fields("metric", readers.named(value), known, "name")
        for key, default in _IMPUTATION.items():
            if given.pop(key, default) != default:
                self._remark("metric", key)("is ignored; the sampler is given no made-up results")
        goal = given.pop("goal", None)
        if goal not in ("minimize", "maximize", None):
            message = f"must be `minimize` or `maximize` (got {goal!r}, which W&B minimises)"
            if not goal.startswith("min"):
                self._mistakes.add(("metric", "goal"), message)
            goal = "minimize"
        target = given.pop("target", None)
        return {"direction": goal, "target": target, "metric": {"reduce": "best"} | given}

    def _fields(
        self, key: str, value: Any, known: Mapping[str, readers.Reader[Any]], required: str
    ) -> dict[str, Any]:
        if not isinstance(value, Mapping):
            raise readers.expected(f"a mapping with `{required}`", value)
        for name in (name for name in value if name not in known):
            self._remark(key, name)(_unknown(name, known))
        ours = {name: value[name] for name in value if name in known}
        return readers.fields(ours, known, required=(required,))

    def _command(self, has_placeholders: bool) -> dict[str, Any]:
        find = partial(_find_program, folders=self._folders, remark=self._remark("program"))
        program = self._read("program", find)
        elements = self._read("command", _read_elements)
        if self._values.get("metric") in (None, {}):
            self._remark("metric")("is missing, so every trial scores 0; pass --set metric=NAME")
        if any(mistake.path[0] in ("program", "command") for mistake in self._mistakes):
            return {}
        with self._mistakes.under("command" if elements else "program"):
            if not elements and not program:
                raise Invalid("is missing; add `program: train.py`, or pass --set program=train.py")
            arguments = _translate_command(
                elements or _DEFAULT_COMMAND,
                program,
                self._space,
                self._remark("command"),
                has_placeholders=has_placeholders,
            )
            return {"command": arguments, "wandb": Wandb(nested=self._nested)}
        return {}


def _unknown(key: str, known: Iterable[str]) -> str:
    match = closest(key, known)
    return "is not a key of W&B's and is ignored" + (f"; did you mean `{match}`?" if match else "")


def _method(value: object) -> str:
    if readers.is_word(value, "custom", "ax"):
        raise Invalid(f"`{value}` needs W&B's controller; use `grid`, `random` or `bayes`")
    return readers.word(*_SAMPLERS, aliases={"bayesian": "bayes"})(value)


def _read_elements(value: object) -> tuple[str, ...]:
    if isinstance(value, list):
        return read_command([str(each) if isinstance(each, bool) else each for each in value])
    return read_command(value)


def _find_program(value: object, folders: Sequence[Path], remark: Warn) -> str:
    """`folders` are the file's own, then the working directory, where W&B would look."""
    program = readers.label(value)
    beside, cwd = (Path(os.path.abspath(folder)) for folder in folders)
    if os.path.exists(cwd / program):
        return program
    if os.path.isfile(file := beside / program):
        return str(file.relative_to(cwd) if file.is_relative_to(cwd) else file)
    if " " in program:
        remark("is one argument, spaces and all; put a script's options in `command`")
    elif program.endswith(".py"):
        remark(f"there is no file `{program}`, in the working directory or beside the sweep file")
    return program


def _translate_command(
    elements: Sequence[str],
    program: str | None,
    parameters: Collection[str],
    remark: Warn,
    *,
    has_placeholders: bool,
) -> list[str]:
    """Fill in the macros that are the same in every trial. The others stay in place.

    In a file, braces are text. Only a command from `--set` has Sweeper's placeholders.
    """
    if program is None and "${program}" in elements:
        raise Invalid("needs a `program`; add `program: train.py`, or pass --set program=train.py")
    fixed = {"${env}": "env", "${interpreter}": "python", "${program}": escape(program or "")}
    known = [*fixed, *ARGUMENT_MACROS]

    def placeholder(macro: re.Match[str]) -> str:
        if macro[0] in known:
            remark(f"{macro[0]} is passed on as text, as it is not an element by itself")
        return f"{{{macro[1]}}}" if macro[1] in parameters else macro[0]

    arguments = []
    for element in elements:
        whole = _MACRO.fullmatch(element)
        if element in known:
            arguments.append(fixed.get(element, element))
        elif whole and whole[1] not in parameters and not ENVIRONMENT_MACRO.fullmatch(element):
            remark(f"the unknown macro {element} is left out; {suggestion(element, known)}")
        else:
            arguments.append(
                _MACRO.sub(placeholder, element if has_placeholders else escape(element))
            )
    if arguments[:1] == ["env"] and not any(re.match(r"-|\w+=", each) for each in arguments[1:2]):
        del arguments[0]
    return arguments
