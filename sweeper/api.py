"""`Sweeper`: the front door for scripts and notebooks."""

from __future__ import annotations

import inspect
import os
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import optuna

from sweeper.access.opening import OpenStudy
from sweeper.access.reading import read_study
from sweeper.access.snapshot import StudySnapshot
from sweeper.analysis.answer import with_answer
from sweeper.config.algorithms import ends_by_itself
from sweeper.config.loading import load_config, settings_from
from sweeper.config.settings import KEYS, Settings, Trait, keys_that
from sweeper.errors import ConfigError, SweepFailed
from sweeper.objective.source import identity_of
from sweeper.running import single_trial
from sweeper.running.confirm import ConfirmRequest, confirm_ended_study
from sweeper.running.program import Program
from sweeper.running.sweep import Options, run_sweep
from sweeper.study.manifest import Origin
from sweeper.study.study_dirs import named_folder
from sweeper.views.console import in_notebook
from sweeper.views.summary import print_confirmation


class Sweeper:
    """Runs an Optuna objective as a sweep, with a fresh process for every trial.

    The keywords are the settings of a config, and `study`, `callbacks` and `carry_globals`.
    """

    def __init__(
        self,
        objective: Callable[..., Any] | str | None = None,
        *,
        study: optuna.Study | None = None,
        callbacks: Sequence[Callable[[optuna.Study, optuna.trial.FrozenTrial], object]]
        | None = None,
        carry_globals: Sequence[str] | None = None,
        **settings: Any,
    ) -> None:
        python_only = {"study": study, "callbacks": callbacks, "carry_globals": carry_globals}
        self._configure(None, {"objective": objective, **python_only, **settings})

    @classmethod
    def from_config(cls, path: str | os.PathLike[str], **overrides: Any) -> Sweeper:
        """The sweep that a config file describes. Keywords override it."""
        sweeper = cls.__new__(cls)
        sweeper._configure(Path(path), overrides)
        return sweeper

    def run(
        self,
        n_trials: int | None = None,
        *,
        fresh: bool = False,
        allow_changes: bool = False,
        retry_failed: bool = False,
    ) -> optuna.Study:
        """Start the study or go on with it. `n_trials` is the total, over all its runs."""
        options = Options(
            fresh=fresh,
            allow_changes=allow_changes,
            retry_failed=retry_failed,
            study=self._study,
            callbacks=self._callbacks,
            carry_globals=self._carry_globals,
            on_open=self._remember,
        )
        return run_sweep(self._program({} if n_trials is None else {"n_trials": n_trials}), options)

    def confirm(self, top: int | None = None, seeds: int | None = None) -> dict[str, Any] | None:
        """Run the best `top` trials and `defaults` again on fresh seeds, and say which to use.

        A number that is left out is that of the `confirm` setting, or else of the last
        confirmation. Only what is missing is run. Returns the `confirmed` object of
        `sweep status --json`, which is None if `sweep stop` came first. The `best_params` of the
        study that `run` returned then follow the verdict.
        """
        request = replace(ConfirmRequest.read(top, seeds), carry_globals=self._carry_globals)
        program = self._program({})
        read = partial(self._stored, program.settings)
        confirmed = confirm_ended_study(program, (study := read()).folder, request, read)
        with_answer(study if self._study is None else replace(study, study=self._study))
        if not confirmed:
            return None
        print_confirmation(confirmed)
        return confirmed.to_json()

    def try_trial(
        self,
        trial: int | str | None = None,
        *,
        params: Mapping[str, Any] | None = None,
        out: str | os.PathLike[str] | None = None,
    ) -> float | list[float]:
        """Run one trial in the foreground and return its value. Nothing stored is changed.

        It has the parameters and the seed of `trial`, a number or "best", or else a random draw.
        `params` overrides parameters, and `out` is a folder to keep the trial's files in.
        """
        program = self._program({})
        request = single_trial.TryRequest(
            cwd=Path.cwd(),
            study=None if trial is None else self._stored(program.settings),
            trial=trial,
            params=params or {},
            out=None if out is None else Path(out),
        )
        tried, study = single_trial.try_trial(program, request)
        if tried.values is None:
            told = f"{tried.outcome}: {tried.record.reason}" if tried.record.reason else "pruned"
            raise SweepFailed(f"the trial ended as {told}", study)
        return tried.values[0] if len(tried.values) == 1 else list(tried.values)

    def _configure(self, config: Path | None, keywords: Mapping[str, Any]) -> None:
        values = dict(keywords)
        self._config = config
        self._study = values.pop("study", None)
        self._callbacks = _listed(values.pop("callbacks", None), "callbacks", callable, "functions")
        self._carry_globals = _listed(
            values.pop("carry_globals", None), "carry_globals", lambda n: type(n) is str, "names"
        )
        objective = values.pop("objective", None)
        self._function = objective if callable(objective) and not config else None
        if objective is not None and self._function is None:
            values["objective"] = objective
        self._values = values
        self._opened: OpenStudy | None = None
        self._settings({})

    def _settings(self, overrides: Mapping[str, Any]) -> Settings:
        values = {**self._values, **overrides}
        if self._study is not None:
            values = _with_study(values, self._study)
        if self._config:
            return load_config(self._config, values)
        return settings_from(values, in_python=self._function is not None)

    def _program(self, overrides: Mapping[str, Any]) -> Program:
        script = getattr(sys.modules["__main__"], "__file__", None)
        origin = Origin(
            objective=None if self._function is None else identity_of(self._function),
            config=self._config.absolute() if self._config else None,
            overrides={**self._values, **overrides} if self._config else {},
            script=Path(script).absolute() if script else None,
            argv=tuple(sys.argv),
            notebook=in_notebook(),
        )
        return Program(self._settings(overrides), origin, self._function, in_python=True)

    def _remember(self, opened: OpenStudy) -> None:
        self._opened = opened

    def _stored(self, settings: Settings) -> StudySnapshot:
        if self._opened:
            return self._opened.snapshot("finished")
        if not (settings.name or settings.dir):
            raise ConfigError("this sweep has not run yet: call run() first, or give it a `name`")
        return read_study(named_folder(settings.name, settings.dir, Path.cwd()).path)


def _signature_with_settings() -> inspect.Signature:
    """The constructor's signature with every setting spelled out, for `help` and notebooks."""
    *named, rest = inspect.signature(Sweeper.__init__).parameters.values()
    keyword = inspect.Parameter.KEYWORD_ONLY
    settings = [inspect.Parameter(key, keyword, default=...) for key in KEYS if key != "objective"]
    return inspect.Signature([*named, *settings, rest])


Sweeper.__init__.__signature__ = _signature_with_settings()  # type: ignore[attr-defined]


def _with_study(values: Mapping[str, Any], study: object) -> dict[str, Any]:
    if not isinstance(study, optuna.Study):
        raise ConfigError(f"study: must be an optuna.Study, not {type(study).__name__}")
    if twice := [key for key in keys_that(Trait.OF_A_STUDY) if values.get(key) is not None]:
        raise ConfigError(f"{', '.join(twice)}: `study` has its own; give it to create_study")
    return {
        **values,
        "direction": study.directions,
        **({"sampler": study.sampler} if ends_by_itself(study.sampler) else {}),
    }


def _listed(value: Any, key: str, fits: Callable[[Any], bool], what: str) -> Sequence[Any]:
    items = [value] if fits(value) else value or []
    if not isinstance(items, Iterable) or not all(map(fits, items := list(items))):
        raise ConfigError(f"{key}: must be a list of {what}, not {value!r}")
    return list(items)
