"""Warns of settings that are allowed, but are more likely a mistake."""

from __future__ import annotations

import math
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from sweeper.config.algorithms import Choice, random_start
from sweeper.config.command import placeholders_of
from sweeper.config.readers import closest, printable, shown
from sweeper.config.setting_readers import Confirm
from sweeper.config.settings import Settings
from sweeper.config.space import Choices, optional_names
from sweeper_workers.command.placeholders import hydra_misreads
from sweeper_workers.protocol.job import MASKS

_HYDRA_OVERRIDE = re.compile(r"\+{0,2}[A-Za-z_][\w./@-]*=\{([^{}]+)\}")
_HYDRA_MACROS = ("${args_no_hyphens}", "${args_append_hydra}", "${args_override_hydra}")


def warnings_about(settings: Settings) -> list[str]:
    found = [
        f"`{key}` sets `{name}`, which is not in `space`; did you mean `{match}`?"
        for key, sets in (("enqueue", settings.enqueue), ("defaults", [settings.defaults]))
        for name in dict.fromkeys(name for params in sets for name in params)
        if name not in settings.space and (match := closest(name, settings.space))
    ]
    if settings.max_step and not settings.budget:
        found.append("`max_step` has no effect without `budget`; add one, such as `budget: 10x`")
    if not settings.command:
        found += [
            f"`{name}` has the text 'None' as a choice; write `null` for Python's None"
            for name, dimension in settings.space.items()
            if isinstance(dimension, Choices) and "None" in dimension.values
        ]
    elif not settings.wandb:
        found += _command_warnings(settings, settings.command)
    found += _without_effect(settings)
    found += _hydra_warnings(settings.command or (), settings.listed_values())
    if settings.confirm:
        found += settings.seed_warnings()
    return [printable(warning) for warning in (*settings.remarks, *found)]


def _command_warnings(settings: Settings, command: Sequence[str]) -> Iterator[str]:
    used = placeholders_of(command, [*settings.space, *settings.derived, *settings.fallbacks])
    unused = settings.unpassed_parameters()
    if not (used - {*settings.space}) & {"overrides", "config_file"}:
        unused += (name for name in settings.fallbacks if name not in used)
    for name in unused:
        placeholder = f"{{{'--' * (name in optional_names(settings.space))}{name}}}"
        yield (
            f"the command never uses `{name}`; add {placeholder} to it, unless the script"
            " reads it from `sweeper.current_trial()`"
        )
    if isinstance(settings.micro_batch_of, int) and "grad_accum" not in used:
        yield (
            "the command has {micro_batch} but no {grad_accum}, so the script must work out"
            " for itself how many batches to accumulate"
        )
    if settings.n_jobs != 1 and "trial_dir" not in settings.named_anywhere():
        yield (
            "the command has no {trial_dir}, so trials that run side by side may overwrite"
            " each other's files; pass it as the script's output folder"
        )


def _without_effect(settings: Settings) -> Iterator[str]:
    """Settings that another setting overrules."""
    if settings.start_method == "spawn" and settings.preload not in ("auto", "none", ()):
        yield "`preload` has no effect with `start_method: spawn`, which has no fork server"
    if settings.min_step and not settings.budget and settings.pruner == Choice("none"):
        yield "`min_step` has no effect without a `budget` or a `pruner`"
    elif settings.min_step and settings.min_step >= (unit := settings.unit_max_step or math.inf):
        yield (
            f"`min_step` is {settings.min_step}, so a training of {unit} steps always runs to its"
            " end; lower it to stop poor trials early"
        )
    if settings.compare and settings.confirm and settings.confirm.top not in (1, Confirm().top):
        yield "`confirm.top` has no effect with `compare`, which runs the best of each value"
    if settings.gpus == "none" and "gpus_per_trial" in settings.given:
        yield "`gpus_per_trial` has no effect with `gpus: none`"
    if settings.env.keys() & MASKS:
        yield "`env` cannot choose GPUs: each trial sees those that it is given; set `gpus`"
    for mask in MASKS:
        if any(f"{mask}=" in argument for argument in settings.command or ()):
            yield f"the command sets {mask}, which puts all trials on those GPUs; set `gpus`"
    if settings.n_trials and (first := random_start(settings.sampler)) >= settings.n_trials:
        yield (
            f"the sampler draws its first {first} trials at random, and `n_trials` is"
            f" {settings.n_trials}; lower its `n_startup_trials` or `population_size`"
        )


def _hydra_warnings(arguments: Sequence[str], choices: Mapping[str, Sequence[Any]]) -> list[str]:
    """For arguments that look like Hydra's overrides, the choices that Hydra would misread."""
    found = []
    for argument in arguments:
        match = _HYDRA_OVERRIDE.fullmatch(argument)
        names = choices if argument in _HYDRA_MACROS else [match[1]] if match else []
        for name in names:
            if misread := list(filter(hydra_misreads, choices.get(name, ()))):
                value = "null" if misread[0] is None else shown(misread[0])
                found.append(
                    f"a Hydra application would misread the choice {value} of `{name}` as"
                    f" {argument} writes it; if the script is one, use {{overrides}}"
                )
    return found
