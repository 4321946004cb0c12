"""The front door for `python train.py -m hydra/sweeper=sweeper`.

It turns a multirun's config and command line into ordinary settings, whose objective runs the
application again in each trial (see sweeper_workers/trial/hydra_app.py). The settings are all that
a trial needs, so `sweep resume`, `try` and `confirm` work from the study's folder.
"""

from __future__ import annotations

import inspect
import re
import sys
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from hydra.core.config_loader import ConfigLoader
from hydra.types import TaskFunction
from omegaconf import DictConfig, OmegaConf

from sweeper.access.opening import OpenStudy
from sweeper.access.snapshot import StudySnapshot
from sweeper.analysis.answer import Answer
from sweeper.analysis.results import result_json
from sweeper.cli import reporting_errors
from sweeper.cli.hydra_space import HydraSpace, flat, key_error, text_of, to_container
from sweeper.config.loading import settings_from
from sweeper.config.secrets import HIDDEN
from sweeper.config.settings import Settings
from sweeper.errors import ConfigError
from sweeper.running.program import Program
from sweeper.running.sweep import Options, run_sweep
from sweeper.study.manifest import Origin
from sweeper_workers.protocol.job import HYDRA_APPLICATION

_RUN_OPTIONS = ("fresh", "allow_changes", "retry_failed")
_OF_A_VERDICT = ("seeds", "interval", "failed_seeds", "defaults")
_ONLY_FOR_THE_SWEEP = re.compile(r"hydra(\.sweeper|\.sweep|\.mode)(\.|$)|hydra/sweeper/")
_ENV_OVERRIDE = re.compile(r"(?s)^(\+*hydra\.sweeper\.env\b[^=]*=).*")
_SLURM_TIME = re.compile(r"(--)?(time|time[-_]min|begin|deadline|delay[-_]boot)")
_APPLICATION_IS_OBJECTIVE = "the application is the objective; remove this key"
_REFUSED = {
    "objective": _APPLICATION_IS_OBJECTIVE,
    "objective_args": _APPLICATION_IS_OBJECTIVE,
    "command": _APPLICATION_IS_OBJECTIVE,
    "custom_search_space": (
        "is not supported; give a parameter a `when`, or suggest it in the application with"
        " `sweeper.current_trial()`"
    ),
}

# Hydra's Optuna plugin has these options with these defaults, which Optuna now always uses.
_BUILT_IN_SAMPLER_OPTIONS = {
    "_partial_": True,
    "consider_endpoints": False,
    "consider_magic_clip": True,
    "consider_prior": True,
    "inc_popsize": 2,
    "n_ehvi_candidates": 24,
    "prior_weight": 1.0,
    "warn_asynchronous_seeding": True,
    "warn_independent_sampling": True,
}


def run_multirun(config: DictConfig, loader: ConfigLoader, function: TaskFunction) -> None:
    """Runs the sweep, and exits as `sweep start` does if it fails."""
    with reporting_errors():
        multirun = _Multirun(config, loader)
        options = multirun.take_run_options()
        settings = multirun.settings(function)
        results = Path(config.hydra.sweep.dir, "optimization_results.yaml").absolute()
        # The study's folder keeps the command line, and must not keep the values of `env`.
        argv = tuple(_ENV_OVERRIDE.sub(rf"\1{HIDDEN}", argument) for argument in sys.argv)
        origin = Origin(script=_script(), argv=argv, hydra=True)
        opened: list[OpenStudy] = []
        run_sweep(Program(settings, origin), replace(options, on_open=opened.append))
        _write_results(opened[0].snapshot("finished"), results)


class _Multirun:
    """Reads the keys of `hydra.sweeper` and the overrides of the command line."""

    def __init__(self, config: DictConfig, loader: ConfigLoader) -> None:
        self._hydra = config.hydra
        self._space = HydraSpace(config, loader)
        self._overrides = self._space.overrides
        self._keys: dict[str, Any] = to_container(self._hydra.sweeper)
        self._warnings: list[str] = []

    def take_run_options(self) -> Options:
        """Removes the keys that are flags of `sweep start`, and not settings."""
        options: dict[str, Any] = {key: self._keys.pop(key, None) or False for key in _RUN_OPTIONS}
        for key, value in options.items():
            if not isinstance(value, bool):
                raise key_error(key, f"must be true or false (got {value!r})")
        return Options(**options)

    def settings(self, function: TaskFunction) -> Settings:
        keys = self._keys
        del keys["_target_"], keys["_recursive_"]
        for key, message in _REFUSED.items():
            if keys.pop(key, None) is not None:
                raise key_error(key, message)
        self._refuse_times_read_as_numbers()
        self._keep_names_of_algorithms()
        self._translate_keys_of_optuna_plugin()
        sampler = keys.get("sampler")
        is_grid = (sampler["name"] if isinstance(sampler, dict) else sampler) == "grid"
        fixed = self._space.fill_in(keys)
        self._warnings += () if is_grid else sorted(self._space.range_warnings)
        if isinstance(keys.get("derived"), dict):
            keys["derived"] = dict(flat(keys["derived"], lambda *_: False))
        if isinstance(keys.get("defaults"), dict):
            keys["defaults"] = dict(flat(keys["defaults"], lambda name, _: name in keys["space"]))
        self._warn_of_unused_hydra_settings()
        try:
            settings = settings_from(keys | _objective(function, self._shared_arguments(fixed)))
        except ConfigError as error:
            lines = re.sub(r"(?m)^space\b", "params", str(error)).splitlines()
            raise ConfigError("\n".join(f"hydra.sweeper.{line}" for line in lines)) from None
        # `require` may rule out what does not compose. A trial then finds a misspelt override.
        if not keys.get("require"):
            self._space.check(settings.space, fixed)
        return settings.but(remarks=(*settings.remarks, *self._warnings))

    def _warn_of_unused_hydra_settings(self) -> None:
        if (launcher := self._hydra.runtime.choices.get("hydra/launcher")) != "basic":
            self._warnings.append(
                f"hydra/launcher={launcher} is not used, as Sweeper starts the trials itself; set"
                " hydra.sweeper.n_jobs, and `slurm` or `ray` for a cluster"
            )
        if to_container(self._hydra.sweep, resolve=False)["subdir"] != "${hydra.job.num}":
            self._warnings.append(
                "hydra.sweep.subdir is not used: a trial's output folder is trials/NNNN/files in"
                " the study's folder, which hydra.sweeper.name or hydra.sweeper.dir sets"
            )

    def _refuse_times_read_as_numbers(self) -> None:
        """In a file, Hydra reads an unquoted 4:00:00 as 14400, which to Slurm is ten days."""
        options = self._keys.get("slurm")
        typed = {override.key_or_group for override in self._overrides}
        for name, value in options.items() if isinstance(options, dict) else ():
            is_typed = f"hydra.sweeper.slurm.{name}" in typed
            if _SLURM_TIME.fullmatch(name) and type(value) is int and value >= 60 and not is_typed:
                hours, minutes, seconds = value // 3600, value // 60 % 60, value % 60
                time = f"{hours}:{minutes:02}:{seconds:02}" if hours else f"{minutes}:{seconds:02}"
                raise key_error(
                    f"slurm.{name}",
                    f"Hydra reads both {time} and {value} as the same number; put the one that you"
                    " mean in quotes",
                )

    def _keep_names_of_algorithms(self) -> None:
        """Hydra lets `hydra.sweeper.pruner.min_resource=2` replace `pruner: asha` altogether."""
        for key, default in {"sampler": "tpe", "pruner": "median"}.items():
            options = self._keys.get(key)
            if isinstance(options, dict) and not options.keys() & {"name", "_target_"}:
                others = [
                    text_of(override)
                    for override in self._overrides
                    if not override.key_or_group.startswith(f"hydra.sweeper.{key}.")
                ]
                name = self._space.compose(others).hydra.sweeper.get(key)
                options["name"] = name if isinstance(name, str) else default

    def _translate_keys_of_optuna_plugin(self) -> None:
        keys = self._keys
        self._set_unless_given("name", keys.pop("study_name", None), "study_name")
        if keys.pop("max_failure_rate", None):
            self._warnings.append(
                "hydra.sweeper.max_failure_rate is not used: a failure ends only its own trial, and"
                " `max_failures` says when the sweep gives up"
            )
        if isinstance(sampler := keys.get("sampler"), dict):
            self._set_unless_given("seed", sampler.pop("seed", None), "sampler.seed")
            if target := sampler.pop("_target_", None):
                is_optunas = re.fullmatch(r"optuna\.samplers\.(\w+)Sampler", str(target))
                sampler["name"] = is_optunas[1].lower() if is_optunas else target
            if sampler["name"] == "motpe":  # Optuna's TPE now serves several objectives.
                sampler["name"] = "tpe"
            for option, value in list(sampler.items()):
                if value in (None, _BUILT_IN_SAMPLER_OPTIONS.get(option)):
                    del sampler[option]

    def _set_unless_given(self, key: str, value: object, alias: str) -> None:
        """Sweeper's own key wins, so that the command line can override a file's older one."""
        if value is not None and self._keys.get(key) is None:
            self._keys[key] = value
        elif value not in (None, self._keys.get(key)):
            self._warnings.append(f"hydra.sweeper.{alias} is not used, as `{key}` is set")

    def _shared_arguments(self, fixed: Sequence[str]) -> list[str]:
        """The command line without what concerns the sweep, so that it describes a single run.

        Hydra's parser needs all overrides in a row, so they come last, after the flags.
        """
        typed = _typed()
        overrides = {text_of(override): override for override in self._overrides}
        flags = [part for part in typed if part not in overrides and not _is_multirun_flag(part)]
        kept = [
            part
            for part in typed
            if part in overrides
            and not overrides[part].is_sweep_override()
            and not _ONLY_FOR_THE_SWEEP.match(overrides[part].key_or_group)
        ]
        return [*flags, *fixed, *kept]


def _objective(function: TaskFunction, arguments: list[str]) -> dict[str, Any]:
    """The settings that make a trial start the application as the user did."""
    spec, script = getattr(sys.modules["__main__"], "__spec__", None), _script()
    objective_args: dict[str, Any] = {"arguments": arguments}
    if spec and spec.name != "__main__":
        source = spec.name
    elif script and script.suffix == ".py":
        source = str(script)
    elif script:  # An installed command, whose source is in the function's module.
        source, objective_args["script"] = inspect.unwrap(function).__module__, str(script)
    else:
        raise ConfigError("trials run the application again, so it must be in a file or a module")
    return {"objective": f"{source}:{HYDRA_APPLICATION}", "objective_args": objective_args}


def _script() -> Path | None:
    file = getattr(sys.modules["__main__"], "__file__", None)
    return Path(file).absolute() if file and Path(file).is_file() else None


def _typed() -> tuple[str, ...]:
    """The script's arguments as the user typed them, even if it has taken some for itself."""
    spec = getattr(sys.modules["__main__"], "__spec__", None)
    name = spec.name.removesuffix(".__main__") if spec else sys.argv[0]
    if name in sys.orig_argv[1:]:
        return tuple(sys.orig_argv[sys.orig_argv.index(name, 1) + 1 :])
    return tuple(sys.argv[1:])


def _is_multirun_flag(argument: str) -> bool:
    return argument == "-m" or (argument.startswith("--m") and "--multirun".startswith(argument))


def _write_results(study: StudySnapshot, path: Path) -> None:
    """The file in which Hydra's optimising sweepers leave their result."""
    answer = Answer(study)
    results: dict[str, Any] = {"name": "sweeper"}
    if len(study.directions) > 1:
        front = map(result_json, answer.front)
        results["solutions"] = [{key: each[key] for key in ("params", "values")} for each in front]
    elif answer.best:
        best = answer.best.to_json()
        results |= {"best_params": best["params"], "best_value": answer.best.value}
        results |= {key: best[key] for key in _OF_A_VERDICT if key in best}
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        OmegaConf.save(results, path)
    except OSError as error:
        print(f"warning: cannot write {path}: {error.strerror}", file=sys.stderr)
