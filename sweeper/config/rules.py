"""What spans several settings: defaults that follow other settings, and rules between them."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from optuna.pruners import NopPruner
from optuna.samplers import CmaEsSampler

from sweeper.config.algorithms import Choice, ends_by_itself
from sweeper.config.command import torchrun_ranks
from sweeper.config.command_rules import check_command
from sweeper.config.draft import Draft
from sweeper.config.expression_rules import check_expressions
from sweeper.config.names import direction_of
from sweeper.config.readers import Invalid, Mistake, Mistakes, suggestion
from sweeper.config.script_values import left_out_of_defaults, seeds_among
from sweeper.config.setting_readers import Confirm
from sweeper.config.settings import Settings, read_settings
from sweeper.config.space import Choices, read_params
from sweeper_workers.protocol.job import Wandb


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
    draft = Draft(settings.but(**_defaults(settings)), values, mistakes)
    _program(draft, in_python)
    for rule in _objectives, _budget, _grid, _compare, _gpus, _slurm, _memory, check_expressions:
        rule(draft)
    if settings.command:
        check_command(draft, settings.command)
    chosen = _chosen_params(draft)
    mistakes.raise_if_any()
    settings = draft.settings.but(remarks=tuple(draft.remarks), **chosen)
    if settings.confirm and not settings.compare:
        _require_whole_defaults(settings)
    return settings


def _require_whole_defaults(settings: Settings) -> None:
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
    defaults: dict[str, Any] = {"gpus_per_trial": float(_ranks(settings))}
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


def _ranks(settings: Settings) -> int:
    return torchrun_ranks(settings.command or ()) or settings.ranks_per_trial


def _chosen_params(draft: Draft) -> dict[str, Any]:
    """`enqueue` and `defaults`, as the sampler would draw them."""
    settings, enqueued, defaults = draft.settings, [], {}

    def read(params: Mapping[str, Any]) -> dict[str, Any]:
        # After a mistake, `require` may have a cycle or an unknown name.
        return read_params(draft.space, params) if draft.mistakes else settings.read_params(params)

    for index, params in enumerate(settings.enqueue):
        with draft.mistakes.under("enqueue", index):
            enqueued.append(read(params))
    for name in sorted(settings.defaults.keys() - {*draft.parameters}) if settings.command else ():
        draft.add(("defaults", name), f"is not in `space`; {suggestion(name, draft.space)}")
    with draft.mistakes.under("defaults"):
        defaults = read(settings.defaults)
    return {"enqueue": tuple(enqueued), "defaults": defaults}


def _program(draft: Draft, in_python: bool) -> None:
    has_function = in_python or "objective" in draft.settings.given
    if "command" in draft.settings.given:
        if has_function:
            draft.add("command", "cannot go with an objective; keep one of the two")
    elif has_function:
        for key, instead in {
            "metric": "return the value from the objective",
            "fallbacks": "call `trial.fallback(name, choices)` in the objective",
            "micro_batch_of": "call `trial.micro_batch(batch_size)` in the objective",
            "base_config": "read the file in the objective",
        }.items():
            if getattr(draft.settings, key):
                draft.add(key, f"goes only with `command`; {instead}")
    elif not any(draft.has_mistake(key) for key in ("objective", "command")):
        draft.add("objective", "is missing; add `objective: train.py:function` or `command`")


def _objectives(draft: Draft) -> None:
    settings, count = draft.settings, len(draft.settings.direction)
    if settings.metric and len(settings.metric) != count and not draft.has_mistake("direction"):
        message = f"has {len(settings.metric)} and `direction` has {count}; give one for each"
        draft.add("metric", message)
    if count == 1:
        return
    several = "cannot work with several objectives"
    for key in ("target", "confirm", "compare"):
        if key in settings.given and getattr(settings, key) is not None:
            draft.add(key, f"{several}; remove it")
    if settings.budget:
        draft.add("budget", f"{several}; use `n_trials` or `timeout`")
    sampler = settings.sampler
    if isinstance(sampler, CmaEsSampler) or getattr(sampler, "name", None) == "cmaes":
        draft.add("sampler", f"cmaes {several}; use tpe, nsga2 or gp")
    if _prunes(draft):
        draft.add("pruner", f"pruning {several}; remove it")


def _prunes(draft: Draft) -> bool:
    pruner = draft.settings.pruner
    is_off = pruner == Choice("none") or isinstance(pruner, NopPruner)
    return not is_off and "pruner" not in draft.unread


def _budget(draft: Draft) -> None:
    if not draft.settings.budget:
        return
    if _prunes(draft):
        draft.add("pruner", "cannot go with `budget`, which stops trials itself; remove one")
    if draft.settings.is_grid:
        draft.add("sampler", "a grid runs every point, whatever the `budget`; remove one")


def _grid(draft: Draft) -> None:
    if draft.settings.sampler != Choice("grid"):
        return
    if not draft.parameters and not draft.has_mistake("space"):
        draft.add("sampler", "a grid needs its points; list them under `space`")
    for name, dimension in draft.space.items():
        if dimension.points() is None:
            draft.add(("space", name), "a grid needs points; add `step`, or list the values")


def _compare(draft: Draft) -> None:
    settings, name, path = draft.settings, draft.settings.compare, "compare"
    if not name:
        return
    if name not in draft.parameters:
        if draft.parameters or draft.has_mistake("space"):
            draft.unknown_parameter(path, name)
        else:
            draft.add(path, f"needs the choices of `{name}`; add `space: {{{name}: [...]}}`")
    if not (dimension := draft.space.get(name)):
        return
    if not isinstance(dimension, Choices):
        draft.add(path, f"`{name}` is a range; list the values to compare, as `{name}: [...]`")
    elif len(dimension.values) < 2:
        draft.add(path, f"`{name}` has only one choice; add another to compare it with")
    elif dimension.when:
        draft.add(path, f"`{name}` has a `when`, but every trial needs a value; remove that")
    elif seeds_among({name: dimension.values[0]}, settings.command):
        draft.add(path, f"`{name}` is a seed, and each value is run on fresh seeds; name another")
    else:
        _shares(draft, name, len(dimension.values))
    if settings.target is not None:
        draft.add("target", "would cut one value of `compare` short; remove it")
    if ends_by_itself(settings.sampler):
        message = "would share one list of points among the values of `compare`"
        draft.add("sampler", f"{message}; use `sampler: grid` with `space`")
    if settings.defaults and name not in _with_implied(draft, settings.defaults):
        draft.add("defaults", f"must say which `{name}` they are for; add {{{name}: ...}}")


def _with_implied(draft: Draft, params: Mapping[str, Any]) -> Mapping[str, Any]:
    with suppress(Invalid):
        return read_params(draft.space, params)
    return params


def _shares(draft: Draft, name: str, count: int) -> None:
    """It takes two trials to tune anything."""
    settings = draft.settings
    needed = count * (1 if settings.is_grid or draft.parameters == [name] else 2)
    problem = f"is too small to tune {count} values of `{name}`; give at least {needed}"
    if (settings.n_trials or needed) < needed and not draft.unread & {"n_trials", "budget"}:
        draft.add("n_trials", f"{settings.n_trials} {problem}, and better {20 * count}")
    if (size := settings.budget) and size.unit == "trainings" and size.total < needed:
        draft.add("budget", f"{size.to_plain()} {problem}x, and better {10 * count}x")


def _gpus(draft: Draft) -> None:
    gpus, share = draft.settings.gpus, draft.settings.gpus_per_trial
    if share == "auto":
        if draft.settings.ray or draft.settings.slurm is not None:
            message = "`auto` works only on one machine; with `ray` or `slurm`, give a fraction"
            draft.add("gpus_per_trial", f"{message} such as 0.25")
        elif _ranks(draft.settings) > 1:
            message = "`auto` is for trials with one rank; remove it, and each rank gets a GPU"
            draft.add("gpus_per_trial", message)
    elif isinstance(gpus, tuple) and share > len(gpus) and not draft.settings.ray:
        message = f"lists {len(gpus)}, but a trial takes {share:g}"
        draft.add("gpus", f"{message}; list more, or lower `gpus_per_trial`")


def _slurm(draft: Draft) -> None:
    settings = draft.settings
    if settings.slurm is None:
        return
    if settings.ray:
        draft.add("slurm", "cannot go with `ray`; remove one of them")
    elif settings.n_jobs == "auto":
        draft.add("n_jobs", "with `slurm`, give the number of trials to run at once")
    if isinstance(settings.gpus, tuple):
        draft.add("gpus", "Slurm chooses the GPUs, so use `auto` or `none` with `slurm`")


def _memory(draft: Draft) -> None:
    for index, name in enumerate(draft.settings.memory_grows_with):
        if draft.settings.command and name not in draft.parameters:
            draft.unknown_parameter(("memory_grows_with", index), name)
