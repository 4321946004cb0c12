"""Checks a `command` against the space, the metric and `base_config`."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from itertools import islice
from pathlib import Path
from typing import Any

from sweeper.config.command import (
    BATCH_PLACEHOLDERS,
    TRIAL_PLACEHOLDERS,
    names_a_port,
    placeholders_of,
    torchrun_ranks,
)
from sweeper.config.draft import Draft
from sweeper.config.expressions import spelling_of
from sweeper.config.readers import KeyPath, closest
from sweeper.config.space import Choices, Dimension, Floats, optional_names
from sweeper_workers.command.config_file import read_config_file
from sweeper_workers.command.placeholders import hydra_value, name_behind, names_in

_MOST_KEYS_COMPARED = 5000
_OUTPUT_FOLDER = re.compile(
    r"(?i)(^|\.)(out(put)?|save|checkpoints?|ckpt|work|default_root)[_-]?(dir|folder)$"
)


def check_command(draft: Draft, command: Sequence[str]) -> None:
    for rule in _beside_a_command, _placeholders, _micro_batch, _side_by_side, _overrides:
        rule(draft, command)
    if draft.settings.base_config:
        _base_config(draft, command, Path(draft.settings.base_config))


def _beside_a_command(draft: Draft, command: Sequence[str]) -> None:
    """The settings and names that cannot go with a command."""
    if draft.settings.objective_args:
        draft.add("objective_args", "goes only with `objective`; put them in the command")
    if draft.settings.ranks_per_trial > 1 and torchrun_ranks(command):
        draft.add("ranks_per_trial", "torchrun starts the ranks itself; remove one of them")
    # A parameter may be called `seed`, as sweeping over seeds is common. It then fills {seed}.
    taken = {*TRIAL_PLACEHOLDERS} - {"seed"}
    if draft.settings.micro_batch_of:
        taken.update(BATCH_PLACEHOLDERS)
    for key in ("space", "fallbacks", "derived"):
        for name in draft.names_under(key):
            if name in taken:
                draft.add((key, name), f"{{{name}}} already means something else; rename it")
            taken.add(name)


def _placeholders(draft: Draft, command: Sequence[str]) -> None:
    if not draft.parameters and draft.has_mistake("space"):
        return
    known = [*draft.parameters, *draft.names_under("fallbacks"), *TRIAL_PLACEHOLDERS]
    known += draft.names_under("derived")
    if "micro_batch_of" in draft.settings.given:
        known += BATCH_PLACEHOLDERS
    optional = optional_names(draft.space)
    files = [("metric", metric.file) for metric in draft.settings.metric if metric.file]
    for key, text in [("command", argument) for argument in command] + files:
        for name in names_in(text):
            is_flag = name.startswith("--") and name_behind(name, known) in known
            if is_flag or (name == "overrides" and name not in known):
                if key != "command" or text != f"{{{name}}}":
                    message = "may become several arguments; make it one of `command` by itself"
                    draft.add(key, f"{{{name}}} {message}")
            elif name in optional:
                message = f"{{{name}}} has no value where its `when` does not hold"
                draft.add(key, f"{message}; pass it as {{--{name}}} or with {{overrides}}")
            elif name == "config_file" and name not in known and key == "command":
                if not draft.has_mistake("base_config") and not draft.settings.base_config:
                    draft.add(key, "{config_file} needs a file to copy; set `base_config`")
            elif name not in known:
                draft.add(key, f"unknown placeholder {{{name}}}; {_fix_for(name, known)}")


def _values_written(draft: Draft, command: Sequence[str]) -> dict[KeyPath, Sequence[Any]]:
    """What `{overrides}` and `{config_file}` must be able to write, by where it is declared."""
    settings, listed = draft.settings, draft.settings.listed_values()
    keys = dict.fromkeys(settings.fallbacks, "fallbacks")
    keys |= dict.fromkeys(settings.derived, "derived")
    used = placeholders_of(command, keys)
    keys = {name: key for name, key in keys.items() if name not in used}
    keys |= dict.fromkeys(draft.space, "space")
    return {(keys[name], name): listed.get(name, (1,)) for name in sorted(keys, key=len)}


def _side_by_side(draft: Draft, command: Sequence[str]) -> None:
    settings = draft.settings
    if settings.n_jobs == 1:
        return
    for metric in settings.metric:
        if metric.file and not names_in(metric.file):
            draft.add(
                "metric",
                f"trials that run side by side would read each other's {metric.file}; have the"
                f" script write it into {{trial_dir}}, and set `file:"
                f' "{{trial_dir}}/{Path(metric.file).name}"`',
            )
    if names_a_port(command) and not settings.ray and settings.slurm is None:
        message = "trials that run side by side cannot share one --master-port"
        draft.add("command", f"{message}; remove it, and each gets a free port")


def _overrides(draft: Draft, command: Sequence[str]) -> None:
    if "{overrides}" not in command or "overrides" in draft.parameters:
        return
    for path, values in _values_written(draft, command).items():
        try:
            hydra_value(values)
        except ValueError as error:
            draft.add(path, f"{error}; rename the key, or use {{config_file}}")


def _base_config(draft: Draft, command: Sequence[str], file: Path) -> None:
    if "config_file" in (*draft.parameters, *draft.settings.fallbacks):
        draft.add("base_config", "has no effect, as `config_file` is a parameter; rename it")
    elif not any("config_file" in names_in(argument) for argument in command):
        draft.add("base_config", "has no effect; pass {config_file} in the command")
    try:
        config = read_config_file(file)
        keys = dict(islice(config.paths(), _MOST_KEYS_COMPARED))
    except (ValueError, RecursionError) as error:
        problem = error if isinstance(error, ValueError) else "has a mapping that merges itself"
        draft.add("base_config", f"{file.name} {problem}; mend it")
        return
    _output_folder(draft, file.name, keys)
    for path, values in _values_written(draft, command).items():
        name = str(path[1])
        try:
            existed = [config.set(name, value) for value in values]
        except ValueError as error:
            draft.add(path, f"cannot be written into {file.name}: {error}; change one of them")
            continue
        if not all(existed):
            match = next((key for key in keys if key.endswith(f".{name}")), closest(name, keys))
            _missing_key(draft, path, file.name, match)


def _output_folder(draft: Draft, file: str, keys: Mapping[str, str]) -> None:
    """In one folder, trials would overwrite each other's models or resume from them."""
    if {"trial_dir", "trial_number"} & draft.settings.named_anywhere():
        return
    taken = {*draft.parameters, *draft.names_under("derived")}
    for key, folder in keys.items():
        # A value such as `runs/${now}` may give each trial a folder of its own.
        if _OUTPUT_FOLDER.search(key) and key not in taken and re.fullmatch(r"[^{%]+", folder):
            message = f"{file} has `{key}: {folder}`, so all trials would write to one folder"
            draft.add("base_config", f"{message}; add `derived: {{{key}: trial_dir}}`")


def _missing_key(draft: Draft, path: KeyPath, file: str, match: str | None) -> None:
    """A script ignores a misspelt key, and every trial then runs with the file's own value."""
    name, settings = str(path[1]), draft.settings
    texts = (*settings.derived.values(), *settings.require)
    has_other_use = any(spelling_of(name) in each.names for each in texts)
    has_other_use |= name in placeholders_of(settings.command or (), draft.parameters)
    # A key that is swept itself, such as `beta1` beside a new `beta2`, is not what was meant.
    if match and not has_other_use and match not in (*draft.parameters, *settings.derived):
        fix = f"did you mean `{match}`? If the script does read `{name}`, add it to that file"
        draft.add(path, f"{file} has no such key; {fix}")
    else:
        draft.remarks.append(f"{file} has no `{name}`, so the key is added")


def _micro_batch(draft: Draft, command: Sequence[str]) -> None:
    path, batch = "micro_batch_of", draft.settings.micro_batch_of
    used = placeholders_of(command, draft.parameters)
    if batch and "micro_batch" not in used:
        draft.add(path, "has no effect; pass {micro_batch} and {grad_accum} in the command")
    if not isinstance(batch, str):
        return
    if batch not in draft.parameters:
        draft.unknown_parameter(path, batch)
    elif batch in optional_names(draft.space):
        draft.add(path, f"`{batch}` has a `when`, but every trial needs a batch size; remove it")
    elif batch in draft.space and not _holds_batch_sizes(draft.space[batch]):
        draft.add(path, f"`{batch}` must take only whole numbers above 0, as a batch size does")
    elif "micro_batch" in used and not used & {batch, "grad_accum", "overrides", "config_file"}:
        problem = f"after running out of memory, a trial would train on a smaller `{batch}`"
        draft.add(path, f"{problem}; pass {{grad_accum}} in the command too")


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
