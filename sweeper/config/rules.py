"""What spans several settings: defaults that follow other settings, and rules between them."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import Any

from optuna.pruners import NopPruner
from optuna.samplers import CmaEsSampler

from sweeper.config.algorithms import Choice, ends_by_itself
from sweeper.config.command import (
    BATCH_PLACEHOLDERS,
    TRIAL_PLACEHOLDERS,
    names_a_port,
    placeholders_of,
    torchrun_ranks,
)
from sweeper.config.expression_rules import check_expressions
from sweeper.config.expressions import spelling_of
from sweeper.config.names import direction_of
from sweeper.config.readers import Invalid, KeyPath, Mistake, Mistakes, closest, suggestion
from sweeper.config.script_values import left_out_of_defaults, seeds_among
from sweeper.config.settings import Confirm, Settings, read_settings
from sweeper.config.space import (
    Choices,
    Dimension,
    Floats,
    link_conditions,
    optional_names,
    read_params,
)
from sweeper.config.wandb_parameters import read_any_dimension
from sweeper_workers.command.config_file import read_config_file
from sweeper_workers.command.placeholders import hydra_value, name_behind, names_in
from sweeper_workers.protocol.job import Wandb

_MOST_KEYS_COMPARED = 5000
_OUTPUT_FOLDER = re.compile(
    r"(?i)(^|\.)(out(put)?|save|checkpoints?|ckpt|work|default_root)[_-]?(dir|folder)$"
)


def resolve(
    values: Mapping[str, Any],
    folders: Sequence[Path],
    *,
    default_name: str | None = None,
    in_python: bool = False,
) -> Settings:
    """Read each key, fill in defaults and check the whole. Raises `Invalid` with every mistake."""
    given = frozenset(key for key in values if values[key] is not None or key == "n_trials")
    if "name" not in given:
        values = {**values, "name": default_name}
    mistakes, wandb = Mistakes(), _wandb_part(values)
    public = {key: value for key, value in values.items() if not (wandb and key == "wandb")}
    settings = read_settings(public, folders, mistakes)
    # For `n_trials` alone, null is a value of its own: no limit.
    unlimited = {"n_trials": None} if values.get("n_trials", 0) is None else {}
    settings = settings.but(wandb=wandb, given=given, **unlimited)
    settings = settings.but(**_defaults(settings))
    rules = Rules(settings, values, mistakes)
    rules.check(in_python)
    checked = {
        "space": rules.space,
        "enqueue": rules.enqueued(),
        "defaults": rules.defaults(),
        "remarks": tuple(rules.remarks),
    }
    mistakes.raise_if_any()
    settings = settings.but(**checked)
    if settings.confirm and not settings.compare:
        require_whole_defaults(settings)
    return settings


def require_whole_defaults(settings: Settings) -> None:
    """A verdict against the defaults needs a value for each parameter. Raises `Invalid`."""
    if lacking := left_out_of_defaults(settings)[1]:
        entries = ", ".join(f"{name}: ..." for name in lacking)
        message = (
            f"has no value for {', '.join(lacking)}, and the script cannot be left to use its own,"
            f" so `confirm` has nothing to compare with; add {{{entries}}}"
        )
        raise Invalid(Mistake(("defaults",), message))


def _wandb_part(values: Mapping[str, Any]) -> Wandb | None:
    """The `wandb` key, which only a translated W&B file and its stored settings may have."""
    with suppress(KeyError, ValueError):
        if (part := Wandb.model_validate(values["wandb"])).model_fields_set:
            return part
    return None


def _defaults(settings: Settings) -> dict[str, Any]:
    """The defaults that depend on other settings."""
    ranks = torchrun_ranks(settings.command or ()) or settings.ranks_per_trial
    defaults: dict[str, Any] = {"gpus_per_trial": float(ranks)}
    named = tuple(direction_of(metric.name) for metric in settings.metric)
    if named and all(named):
        defaults["direction"] = named
    has_an_end = settings.timeout or settings.budget or settings.is_grid
    if has_an_end or ends_by_itself(settings.sampler):
        defaults["n_trials"] = None
    if settings.compare and len(settings.direction) == 1:
        defaults["confirm"] = Confirm()
    if settings.ray or settings.gpus_per_trial == "auto":
        defaults["n_jobs"] = "auto"
    if settings.command or settings.budget or len(settings.direction) > 1:
        defaults["pruner"] = Choice("none")
    return {key: value for key, value in defaults.items() if key not in settings.given}


class Rules:
    """Checks the settings against each other, and adds what it finds to `mistakes`.

    A key that could not be read has its default here, so no rule may blame other keys for that.
    """

    def __init__(self, settings: Settings, values: Mapping[str, Any], mistakes: Mistakes) -> None:
        self.settings = settings
        self.values = values
        self.mistakes = mistakes
        self.add = mistakes.add
        self.under = mistakes.under
        self.remarks: list[str] = []
        """Warnings that the checks came upon."""
        self.unread = {mistake.path[0] for mistake in mistakes}
        # One bad dimension must not hide the mistakes that concern the others.
        self.parameters = self._names_under("space")
        self.space: dict[str, Dimension] = {}
        for name in self.parameters:
            with suppress(Invalid):
                self.space[name] = read_any_dimension(values["space"][name])
        self._link_conditions()

    def check(self, in_python: bool) -> None:
        self._program(in_python)
        self._objectives()
        self._budget()
        self._grid()
        self._compare()
        self._gpus()
        self._slurm()
        self._memory()
        declared = [*self.parameters, *self._names_under("derived")]
        check_expressions(self.settings, self.space, declared, self.mistakes)
        if self.settings.command:
            self._command(self.settings.command)
            self._placeholders(self.settings.command)
            self._micro_batch(self.settings.command)
            self._side_by_side(self.settings.command)
            self._overrides(self.settings.command)
            self._base_config(self.settings.command)

    def enqueued(self) -> tuple[dict[str, Any], ...]:
        """The entries of `enqueue`, as the sampler would draw them."""
        enqueued = []
        for index, params in enumerate(self.settings.enqueue):
            with self.under("enqueue", index):
                enqueued.append(self._read_params(params))
        return tuple(enqueued)

    def defaults(self) -> dict[str, Any]:
        """`defaults`, as the sampler would draw them."""
        unknown = self.settings.defaults.keys() - {*self.parameters}
        for name in sorted(unknown) if self.settings.command else ():
            self.add(("defaults", name), f"is not in `space`; {suggestion(name, self.space)}")
        with self.under("defaults"):
            return self._read_params(self.settings.defaults)
        return {}

    def _read_params(self, params: Mapping[str, Any]) -> dict[str, Any]:
        if self.mistakes:  # `require` may have a cycle or an unknown name.
            return read_params(self.space, params)
        return self.settings.but(space=self.space).read_params(params)

    def _link_conditions(self) -> None:
        """Conditions with a mistake are dropped, so that the other rules can go on."""
        unread = {*self.parameters} - self.space.keys()
        given = {
            name: replace(each, when={p: v for p, v in each.when.items() if p not in unread})
            for name, each in self.space.items()
        }
        self.space = {name: replace(each, when={}) for name, each in given.items()}
        with self.under("space"):
            self.space = link_conditions(given)

    def _names_under(self, key: str) -> list[str]:
        entries = self.values.get(key)
        names = entries if isinstance(entries, Mapping) else ()
        return [name for name in names if isinstance(name, str)]

    def _program(self, in_python: bool) -> None:
        has_function = in_python or "objective" in self.settings.given
        if "command" in self.settings.given:
            if has_function:
                self.add(("command",), "cannot go with an objective; keep one of the two")
        elif has_function:
            for key, instead in {
                "metric": "return the value from the objective",
                "fallbacks": "call `trial.fallback(name, choices)` in the objective",
                "micro_batch_of": "call `trial.micro_batch(batch_size)` in the objective",
                "base_config": "read the file in the objective",
            }.items():
                if getattr(self.settings, key):
                    self.add((key,), f"goes only with `command`; {instead}")
        elif not any(self._has_mistake(key) for key in ("objective", "command")):
            self.add(("objective",), "is missing; add `objective: train.py:function` or `command`")

    def _has_mistake(self, key: str) -> bool:
        """Whether the key, or a likely misspelling of it, already has a mistake."""
        return any(closest(str(each), Settings.model_fields) == key for each in self.unread)

    def _objectives(self) -> None:
        settings, count = self.settings, len(self.settings.direction)
        if settings.metric and len(settings.metric) != count and not self._has_mistake("direction"):
            message = f"has {len(settings.metric)} and `direction` has {count}; give one for each"
            self.add(("metric",), message)
        if count == 1:
            return
        several = "cannot work with several objectives"
        if settings.target is not None:
            self.add(("target",), f"{several}; remove it")
        if settings.confirm:
            self.add(("confirm",), f"{several}; remove it")
        if settings.compare:
            self.add(("compare",), f"{several}; remove it")
        if settings.budget:
            self.add(("budget",), f"{several}; use `n_trials` or `timeout`")
        sampler = settings.sampler
        if isinstance(sampler, CmaEsSampler) or getattr(sampler, "name", None) == "cmaes":
            self.add(("sampler",), f"cmaes {several}; use tpe, nsga2 or gp")
        if self._prunes():
            self.add(("pruner",), f"pruning {several}; remove it")

    def _prunes(self) -> bool:
        pruner = self.settings.pruner
        is_off = pruner == Choice("none") or isinstance(pruner, NopPruner)
        return not is_off and "pruner" not in self.unread

    def _budget(self) -> None:
        if not self.settings.budget:
            return
        if self._prunes():
            self.add(("pruner",), "cannot go with `budget`, which stops trials itself; remove one")
        if self.settings.is_grid:
            self.add(("sampler",), "a grid runs every point, whatever the `budget`; remove one")

    def _grid(self) -> None:
        if self.settings.sampler != Choice("grid"):
            return
        if not self.parameters and not self._has_mistake("space"):
            self.add(("sampler",), "a grid needs its points; list them under `space`")
        for name, dimension in self.space.items():
            if dimension.points() is None:
                self.add(("space", name), "a grid needs points; add `step`, or list the values")

    def _compare(self) -> None:
        settings, name, path = self.settings, self.settings.compare, ("compare",)
        if not name:
            return
        if name not in self.parameters:
            if self.parameters or self._has_mistake("space"):
                self._unknown_parameter(path, name)
            else:
                self.add(path, f"needs the choices of `{name}`; add `space: {{{name}: [...]}}`")
        if not (dimension := self.space.get(name)):
            return
        if not isinstance(dimension, Choices):
            self.add(path, f"`{name}` is a range; list the values to compare, as `{name}: [...]`")
        elif len(dimension.values) < 2:
            self.add(path, f"`{name}` has only one choice; add another to compare it with")
        elif dimension.when:
            self.add(path, f"`{name}` has a `when`, but every trial needs a value; remove that")
        elif seeds_among({name: dimension.values[0]}, settings.command):
            self.add(
                path, f"`{name}` is a seed, and each value is run on fresh seeds; name another"
            )
        else:
            self._shares(name, len(dimension.values))
        if settings.target is not None:
            self.add(("target",), "would cut one value of `compare` short; remove it")
        if ends_by_itself(settings.sampler):
            message = "would share one list of points among the values of `compare`"
            self.add(("sampler",), f"{message}; use `sampler: grid` with `space`")
        if settings.defaults and name not in self._with_implied(settings.defaults):
            self.add(("defaults",), f"must say which `{name}` they are for; add {{{name}: ...}}")

    def _with_implied(self, params: Mapping[str, Any]) -> Mapping[str, Any]:
        with suppress(Invalid):
            return read_params(self.space, params)
        return params

    def _shares(self, name: str, count: int) -> None:
        """It takes two trials to tune anything."""
        settings = self.settings
        needed = count * (1 if settings.is_grid or self.parameters == [name] else 2)
        problem = f"is too small to tune {count} values of `{name}`; give at least {needed}"
        if (settings.n_trials or needed) < needed and not self.unread & {"n_trials", "budget"}:
            self.add(("n_trials",), f"{settings.n_trials} {problem}, and better {20 * count}")
        if (size := settings.budget) and size.unit == "trainings" and size.total < needed:
            self.add(("budget",), f"{size.to_plain()} {problem}x, and better {10 * count}x")

    def _gpus(self) -> None:
        gpus, share = self.settings.gpus, self.settings.gpus_per_trial
        if share == "auto":
            ranks = torchrun_ranks(self.settings.command or ()) or self.settings.ranks_per_trial
            if self.settings.ray or self.settings.slurm is not None:
                message = "`auto` works only on one machine; with `ray` or `slurm`, give a fraction"
                self.add(("gpus_per_trial",), f"{message} such as 0.25")
            elif ranks > 1:
                message = "`auto` is for trials with one rank; remove it, and each rank gets a GPU"
                self.add(("gpus_per_trial",), message)
        elif isinstance(gpus, tuple) and share > len(gpus) and not self.settings.ray:
            message = f"lists {len(gpus)}, but a trial takes {share:g}"
            self.add(("gpus",), f"{message}; list more, or lower `gpus_per_trial`")

    def _slurm(self) -> None:
        settings = self.settings
        if settings.slurm is None:
            return
        if settings.ray:
            self.add(("slurm",), "cannot go with `ray`; remove one of them")
        elif settings.n_jobs == "auto":
            self.add(("n_jobs",), "with `slurm`, give the number of trials to run at once")
        if isinstance(settings.gpus, tuple):
            self.add(("gpus",), "Slurm chooses the GPUs, so use `auto` or `none` with `slurm`")

    def _memory(self) -> None:
        for index, name in enumerate(self.settings.memory_grows_with):
            if self.settings.command and name not in self.parameters:
                self._unknown_parameter(("memory_grows_with", index), name)

    def _unknown_parameter(self, path: KeyPath, name: str) -> None:
        if not self._has_mistake("space") or self.parameters:
            self.add(path, f"`{name}` is not in `space`; {suggestion(name, self.parameters)}")

    def _command(self, command: Sequence[str]) -> None:
        if self.settings.objective_args:
            self.add(("objective_args",), "goes only with `objective`; put them in the command")
        if self.settings.ranks_per_trial > 1 and torchrun_ranks(command):
            self.add(("ranks_per_trial",), "torchrun starts the ranks itself; remove one of them")
        # A parameter may be called `seed`, as sweeping over seeds is common. It then fills {seed}.
        taken = {*TRIAL_PLACEHOLDERS} - {"seed"}
        if self.settings.micro_batch_of:
            taken.update(BATCH_PLACEHOLDERS)
        for key in ("space", "fallbacks", "derived"):
            for name in self._names_under(key):
                if name in taken:
                    self.add((key, name), f"{{{name}}} already means something else; rename it")
                taken.add(name)

    def _placeholders(self, command: Sequence[str]) -> None:
        if not self.parameters and self._has_mistake("space"):
            return
        known = [*self.parameters, *self._names_under("fallbacks"), *TRIAL_PLACEHOLDERS]
        known += self._names_under("derived")
        if "micro_batch_of" in self.settings.given:
            known += BATCH_PLACEHOLDERS
        optional = optional_names(self.space)
        files = [("metric", metric.file) for metric in self.settings.metric if metric.file]
        for key, text in [("command", argument) for argument in command] + files:
            for name in names_in(text):
                is_flag = name.startswith("--") and name_behind(name, known) in known
                if is_flag or (name == "overrides" and name not in known):
                    if key != "command" or text != f"{{{name}}}":
                        message = "may become several arguments; make it one of `command` by itself"
                        self.add((key,), f"{{{name}}} {message}")
                elif name in optional:
                    message = f"{{{name}}} has no value where its `when` does not hold"
                    self.add((key,), f"{message}; pass it as {{--{name}}} or with {{overrides}}")
                elif name == "config_file" and name not in known and key == "command":
                    if not self._has_mistake("base_config") and not self.settings.base_config:
                        self.add((key,), "{config_file} needs a file to copy; set `base_config`")
                elif name not in known:
                    self.add((key,), f"unknown placeholder {{{name}}}; {_fix_for(name, known)}")

    def _values_written(self, command: Sequence[str]) -> dict[KeyPath, Sequence[Any]]:
        """What `{overrides}` and `{config_file}` must be able to write, by where it is declared."""
        settings, listed = self.settings, self.settings.listed_values()
        keys = dict.fromkeys(settings.fallbacks, "fallbacks") | dict.fromkeys(
            settings.derived, "derived"
        )
        used = placeholders_of(command, keys)
        keys = {name: key for name, key in keys.items() if name not in used}
        keys |= dict.fromkeys(self.space, "space")
        return {(keys[name], name): listed.get(name, (1,)) for name in sorted(keys, key=len)}

    def _side_by_side(self, command: Sequence[str]) -> None:
        settings = self.settings
        if settings.n_jobs == 1:
            return
        for metric in settings.metric:
            if metric.file and not names_in(metric.file):
                self.add(
                    ("metric",),
                    f"trials that run side by side would read each other's {metric.file}; have the"
                    f" script write it into {{trial_dir}}, and set `file:"
                    f' "{{trial_dir}}/{Path(metric.file).name}"`',
                )
        if names_a_port(command) and not settings.ray and settings.slurm is None:
            message = "trials that run side by side cannot share one --master-port"
            self.add(("command",), f"{message}; remove it, and each gets a free port")

    def _overrides(self, command: Sequence[str]) -> None:
        if "{overrides}" not in command or "overrides" in self.parameters:
            return
        for path, values in self._values_written(command).items():
            try:
                hydra_value(values)
            except ValueError as error:
                self.add(path, f"{error}; rename the key, or use {{config_file}}")

    def _base_config(self, command: Sequence[str]) -> None:
        if not self.settings.base_config:
            return
        file = Path(self.settings.base_config)
        if "config_file" in (*self.parameters, *self.settings.fallbacks):
            self.add(("base_config",), "has no effect, as `config_file` is a parameter; rename it")
        elif not any("config_file" in names_in(argument) for argument in command):
            self.add(("base_config",), "has no effect; pass {config_file} in the command")
        try:
            config = read_config_file(file)
            keys = dict(islice(config.paths(), _MOST_KEYS_COMPARED))
        except (ValueError, RecursionError) as error:
            problem = error if isinstance(error, ValueError) else "has a mapping that merges itself"
            self.add(("base_config",), f"{file.name} {problem}; mend it")
            return
        self._output_folder(command, file.name, keys)
        for path, values in self._values_written(command).items():
            name = str(path[1])
            try:
                existed = [config.set(name, value) for value in values]
            except ValueError as error:
                self.add(path, f"cannot be written into {file.name}: {error}; change one of them")
                continue
            if not all(existed):
                match = next((key for key in keys if key.endswith(f".{name}")), closest(name, keys))
                self._missing_key(path, file.name, match)

    def _output_folder(self, command: Sequence[str], file: str, keys: Mapping[str, str]) -> None:
        """In one folder, trials would overwrite each other's models or resume from them."""
        if {"trial_dir", "trial_number"} & self.settings.named_anywhere(command):
            return
        taken = {*self.parameters, *self._names_under("derived")}
        for key, folder in keys.items():
            # A value such as `runs/${now}` may give each trial a folder of its own.
            if _OUTPUT_FOLDER.search(key) and key not in taken and re.fullmatch(r"[^{%]+", folder):
                message = f"{file} has `{key}: {folder}`, so all trials would write to one folder"
                self.add(("base_config",), f"{message}; add `derived: {{{key}: trial_dir}}`")

    def _missing_key(self, path: KeyPath, file: str, match: str | None) -> None:
        """A script ignores a misspelt key, and every trial then runs with the file's own value."""
        name, settings = str(path[1]), self.settings
        texts = (*settings.derived.values(), *settings.require)
        has_other_use = any(spelling_of(name) in each.names for each in texts)
        has_other_use |= name in placeholders_of(settings.command or (), self.parameters)
        # A key that is swept itself, such as `beta1` beside a new `beta2`, is not what was meant.
        if match and not has_other_use and match not in (*self.parameters, *settings.derived):
            fix = f"did you mean `{match}`? If the script does read `{name}`, add it to that file"
            self.add(path, f"{file} has no such key; {fix}")
        else:
            self.remarks.append(f"{file} has no `{name}`, so the key is added")

    def _micro_batch(self, command: Sequence[str]) -> None:
        path, batch = ("micro_batch_of",), self.settings.micro_batch_of
        used = placeholders_of(command, self.parameters)
        if batch and "micro_batch" not in used:
            self.add(path, "has no effect; pass {micro_batch} and {grad_accum} in the command")
        if not isinstance(batch, str):
            return
        if batch not in self.parameters:
            self._unknown_parameter(path, batch)
        elif batch in optional_names(self.space):
            self.add(path, f"`{batch}` has a `when`, but every trial needs a batch size; remove it")
        elif batch in self.space and not _holds_batch_sizes(self.space[batch]):
            self.add(path, f"`{batch}` must take only whole numbers above 0, as a batch size does")
        elif {batch, "grad_accum", "overrides", "config_file"}.isdisjoint(
            used
        ) and "micro_batch" in used:
            problem = f"after running out of memory, a trial would train on a smaller `{batch}`"
            self.add(path, f"{problem}; pass {{grad_accum}} in the command too")


def _fix_for(placeholder: str, known: Sequence[str]) -> str:
    dashes = "--" if placeholder.startswith("--") else ""
    name = name_behind(placeholder, BATCH_PLACEHOLDERS)
    if name in BATCH_PLACEHOLDERS:
        return "set `micro_batch_of` to the batch size or its parameter"
    others = () if dashes else {"overrides", "config_file"} - {name}
    if match := closest(name.partition(":")[0], [*known, *others]):
        return f"did you mean {{{dashes}{match}}}?"
    return "add it to `space`, or double the braces to keep them"


def _holds_batch_sizes(dimension: Dimension) -> bool:
    points = dimension.points()
    if points is None or isinstance(dimension, Floats):
        return False
    lowest = points if isinstance(dimension, Choices) else points[:1]
    return all(type(point) is int and point > 0 for point in lowest)
