"""One trial in the foreground, through the same coordinator, on a study that is thrown away."""

from __future__ import annotations

import copy
import secrets
import sys
import tempfile
from collections.abc import Collection, Mapping, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import optuna
from optuna.trial import FrozenTrial, TrialState

from sweeper.access.opening import OpenStudy, scratch_study
from sweeper.access.snapshot import StudySnapshot, TrialSnapshot
from sweeper.analysis.answer import pick_trial
from sweeper.config.algorithms import Choice
from sweeper.config.readers import Invalid, suggestion
from sweeper.config.script_values import seeds_among
from sweeper.config.settings import Settings, Trait, defaults_of
from sweeper.config.space import Floats, Integers, read_params, real_values
from sweeper.config.space_readers import RANGE_KEYS
from sweeper.coordinator.trial_store import Hooks
from sweeper.errors import ConfigError
from sweeper.running.assembly import Run, make_launcher
from sweeper.running.program import Program
from sweeper.scheduler.checks.direction import DirectionCheck
from sweeper.scheduler.checks.missing_metric import MissingMetric
from sweeper.scheduler.checks.unread_parameters import UnreadParameters
from sweeper.scheduler.policies.enqueued import ListedTrials
from sweeper.scheduler.policy import Policy
from sweeper.scheduler.specs import SEARCH, TrialSpec
from sweeper.study.layout import StudyFolder
from sweeper.views import events
from sweeper.views.console import is_terminal
from sweeper.views.progress import EchoView

_UNTIMED = {"trial_timeout": None, "stall_timeout": None}


@dataclass(frozen=True)
class TryRequest:
    cwd: Path
    study: StudySnapshot | None = None
    trial: int | str | None = None
    """The trial of `study` to run again: a number or "best". None is a random draw."""
    params: Mapping[str, Any] = field(default_factory=dict)
    out: Path | None = None
    debug: bool = False
    overrides: Collection[str] = ()
    """The keys that `--set` names for this one trial."""
    listeners: Sequence[Policy] = ()


def try_trial(program: Program, request: TryRequest) -> tuple[TrialSnapshot, optuna.Study]:
    program.check()
    _refuse_idle_overrides(program.settings, request)
    has_budget = bool(program.settings.budget)
    settings = program.settings.but(**_for_one_trial(), **(_UNTIMED if request.debug else {}))
    settings, seed = _with_seed(settings, request)
    program = replace(program, settings=settings)
    # The supervisor tells a stall by the log, which output on the terminal does not reach.
    foreground = request.debug or (is_terminal(sys.stdin) and not settings.stall_timeout)
    with ExitStack() as stack:
        launcher = stack.enter_context(closing(make_launcher(program)))
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="sweeper-try-")))
        opened = scratch_study(settings, program.origin, StudyFolder(folder), request.cwd)
        spec = _prepare_trial(opened, request, seed)
        run = stack.enter_context(closing(Run(program, opened, launcher, EchoView())))
        run.gpus.moves_trials = False
        store = run.add_study(SEARCH, opened, Hooks())
        store.show(events.SweepBegan(store.began))
        spelling = program.origin.setting("direction")
        policies = (
            DirectionCheck(settings, (), spelling=spelling, prunes=False),
            MissingMetric(settings, request.study.trials if request.study else ()),
            UnreadParameters(settings),
            ListedTrials([spec]),
            *request.listeners,
        )
        job: dict[str, Any] = {"foreground": foreground, "debug": request.debug, "explain": True}
        run.execute(store.began, policies, steerable=False, may_pause=has_budget, **job)
        run.scheduler.shutdown.raise_if_cut_short()
        tried = store.snapshot("finished").trials[-1]
        unused = () if tried.outcome.is_failure else request.params.keys() - tried.params.keys()
        for name in sorted(unused):
            run.bus.warn(f"the trial never drew `{name}`; {suggestion(name, tried.params)}")
    return tried, opened.study


def _for_one_trial() -> dict[str, Any]:
    return defaults_of(Trait.SWEEP_ONLY) | {"sampler": Choice("random"), "pruner": Choice("none")}


def _refuse_idle_overrides(settings: Settings, request: TryRequest) -> None:
    """Refuse each `--set` that one trial on this machine would ignore."""
    same = _for_one_trial() | {"n_trials": 1, "show_output": True}
    for key in dict.fromkeys(key.partition(".")[0] for key in request.overrides):
        value = getattr(settings, key, None)
        if key in same and value not in (None, (), same[key]):
            raise ConfigError(
                f"--set {key}: has no effect on `sweep try`, which runs one trial on this machine,"
                " shows its output, and neither prunes, retries nor stores it; leave it out"
            )
        if key in _UNTIMED and request.debug and value:
            raise ConfigError(f"--set {key}: --pdb lifts the time limits; leave one of them out")


def _with_seed(settings: Settings, request: TryRequest) -> tuple[Settings, int]:
    """A trial that is run again has its old seed, unless `--set` names another."""
    if request.study and request.trial is not None and "seed" not in request.overrides:
        record = pick_trial(request.study, request.trial).record
        if record.owner:
            # The setting also fixes the order of sets of strings.
            update = {} if settings.seed is None else {"seed": record.seed}
            return settings.but(**update), record.seed
    return settings, secrets.randbits(32) if settings.seed is None else settings.seed


def _as_stored(
    drawn: Mapping[str, Any], model: TrialSnapshot, settings: Settings, request: TryRequest
) -> dict[str, Any]:
    """What to fix so that the trial gets the model's parameters from the present space."""
    fixed = dict(drawn)
    for name in (drawn.keys() & settings.space.keys()) - request.params.keys():
        dimension = settings.space[name].given({**model.params, **request.params})
        value = model.params[name]
        try:
            drawn_now = dimension.read(value)
        except Invalid:
            keys = ("space", f"space.{name}", *(f"space.{name}.{key}" for key in RANGE_KEYS))
            is_range = isinstance(dimension, Floats | Integers)
            if not is_range or any(key in request.overrides for key in keys):
                raise ConfigError(
                    f"trial {model.number} had {name}={value!r}, which `space.{name}` now rules"
                    f" out; choose a value with `--param {name}=...`, or allow it in `space`"
                ) from None
        else:
            # A W&B distribution maps the drawn value to the real one, and may have changed.
            if name in model.record.real_values and dimension.value_of(drawn[name]) != value:
                fixed[name] = drawn_now
    return fixed


def _prepare_trial(opened: OpenStudy, request: TryRequest, seed: int) -> TrialSpec:
    settings, spec = opened.settings, TrialSpec("try", seed=seed)
    if request.study and request.trial is not None:
        model = pick_trial(request.study, request.trial)
        _add_history(opened.study, request.study.study.get_trials(deepcopy=False)[: model.number])
        seeds = seeds_among(model.params, settings.command) - request.params.keys()
        spec = replace(
            spec,
            params=_as_stored(model.drawn, model, settings, request),
            omitted=tuple(name for name in model.record.omitted if name not in request.params),
            real_values={name: model.params[name] for name in seeds},
            rung=model.record.rung,
        )
    if request.out:
        files = opened.folder.trial(len(opened.study.get_trials(deepcopy=False))).files
        files.parent.mkdir(parents=True)
        files.symlink_to(_empty_folder(request.out), target_is_directory=True)
    params = {**spec.params, **_read(request.params, settings, spec.params)}
    unmet = settings.requirements.first_unmet(real_values(settings.space, params))
    if unmet and request.params:
        raise ConfigError(
            f"these parameters break `{unmet.text}` of `require`; change them, or `require`"
        )
    return replace(spec, params=params)


def _add_history(study: optuna.Study, trials: Sequence[FrozenTrial]) -> None:
    """Copy the earlier trials, so that the trial gets its old number and sees them in its study."""
    blank = optuna.trial.create_trial(state=TrialState.FAIL)
    study.add_trials(copy.copy(trial if trial.state.is_finished() else blank) for trial in trials)


def _read(
    params: Mapping[str, Any], settings: Settings, stored: Mapping[str, Any]
) -> dict[str, Any]:
    """The user's parameters as the sampler would draw them, with the parents that they imply."""
    for name in sorted(params.keys() & settings.derived.keys()):
        raise ConfigError(
            f"`{name}` is worked out from the parameters; set `derived.{name}` instead"
        )
    read = dict(params)
    for name in params.keys() & settings.space.keys():
        try:
            read[name] = settings.space[name].given({**stored, **params}).read(params[name])
        except Invalid as invalid:
            fix = f"to go beyond that, also set `space.{name}`"
            raise ConfigError(f"{name}: {invalid.mistakes[0].message}; {fix}") from None
    if stored:  # The stored trial has the parents already.
        return read
    try:
        return read_params(settings.space, params)
    except Invalid as invalid:
        path, message, _ = invalid.mistakes[0]
        raise ConfigError(f"{path[0]}: {message}") from None


def _empty_folder(path: Path) -> Path:
    try:
        path.mkdir(parents=True, exist_ok=True)
        if any(path.iterdir()):
            raise ConfigError(f"{path} is not empty, as a trial's folder must be; name a new one")
    except OSError as error:
        raise ConfigError(f"cannot use {path} for the trial's files: {error.strerror}") from None
    return path.resolve()
