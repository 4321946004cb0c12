"""What `sweep add`, `cancel` and `set` may ask, and what a study keeps of them.

A command is checked and stored in the same way whether or not the study is running: it becomes part
of study.json, from which each later run takes it up. See docs/steering.md.
"""

from __future__ import annotations

import uuid
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal

from optuna.distributions import BaseDistribution, FloatDistribution, IntDistribution
from optuna.trial import FrozenTrial
from pydantic import BaseModel, Field

from sweeper.config import readers
from sweeper.config.loading import override, parse_assignments, settings_from
from sweeper.config.readers import Invalid, closest, printable, spelled
from sweeper.config.setting_warnings import warnings_about
from sweeper.config.settings import KEYS, Settings, Trait, keys_that
from sweeper.config.space import read_params
from sweeper.config.space_readers import read_dimension
from sweeper.errors import ConfigError
from sweeper.study import changes
from sweeper.study.manifest import FORMAT, ChangedSetting, Manifest
from sweeper.study.record import is_doubted, record_of
from sweeper.study.wording import form_fields, in_words, params_in_words

SETTABLE = keys_that(Trait.STEERABLE)
"""The settings that `sweep set` changes, beside the parameters in `space`."""


class SteeringCommand(BaseModel):
    kind: Literal["add", "cancel", "set"]
    assignments: tuple[str, ...] = ()
    """Each is `NAME=VALUE`: the parameters of `add`, or the settings of `set`."""
    trial: int | str | None = Field(default=None, union_mode="left_to_right")
    """What `cancel` ends: a trial's number, or the name of an added trial that is waiting."""
    seen: dict[str, str] = {}
    """What a form showed for the keys that it sets. It must not undo a change made since."""
    id: str = Field(default_factory=lambda: uuid.uuid4().hex, pattern="^[0-9a-f]{32}$")
    """A command may be sent again if its answer was lost, and then adds no second trial."""


@dataclass(frozen=True)
class Checked:
    """A command that can be carried out."""

    manifest: Manifest
    """With the command in it."""
    said: tuple[str, ...]
    settings: Mapping[str, Any] = field(default_factory=dict)
    """The fields of `Settings` that change."""
    is_repeat: bool = False
    """The command has had its effect before."""


def check_command(
    command: SteeringCommand, manifest: Manifest, trials: Sequence[FrozenTrial] | None, cwd: Path
) -> Checked:
    """`trials` is None if they cannot be read from here. Raises `ConfigError`."""
    manifest = manifest.but(format=FORMAT)
    trials = trials or ()
    if command.kind == "cancel":
        if isinstance(command.trial, str):
            return _check_withdrawal(command.trial, manifest, trials)
        return _check_cancel(command.trial, manifest, trials)
    if not (values := parse_assignments(command.assignments)):
        example = "--param lr=0.01" if command.kind == "add" else "n_jobs=4"
        raise ConfigError(f"nothing to {command.kind}; give at least one value, as in {example}")
    if command.kind == "add":
        return _check_add(command.id, values, manifest, trials, cwd)
    checked = _check_set(values, manifest, cwd)
    _refuse_outdated(command.seen, manifest, checked.manifest)
    holds_choices = manifest.storage.kind in changes.HOLD_NEW_CHOICES
    space = checked.settings.get("space", {})
    if refused := list(changes.changed_dimensions(trials, space, holds_choices, in_words)):
        raise ConfigError("\n  ".join(["the stored study cannot hold this:", *refused]))
    warnings = []
    for name, params in waiting_trials(manifest, trials).items() if space else ():
        try:
            read_params(space, params)
        except Invalid:
            warnings.append(f"warning: {name} ({params_in_words(params)}) no longer fits `space`")
    return replace(checked, said=(*checked.said, *warnings))


def waiting_trials(manifest: Manifest, trials: Sequence[FrozenTrial]) -> dict[str, dict[str, Any]]:
    """The parameters of the added trials that have not begun, by their names."""
    added = forget_done(manifest, trials).steering.added
    return {_name_of(id): params for id, params in added.items()}


def _name_of(id: str) -> str:
    """A trial gets its number only when it begins, so until then it is named by its command."""
    return f"added-{id[:6]}"


def _begun(trials: Sequence[FrozenTrial]) -> dict[str, int]:
    """The numbers of the added trials, by the id of their command."""
    records = ((record_of(trial), trial.number) for trial in trials if not is_doubted(trial))
    return {record.added: number for record, number in records if record and record.added}


def _refuse_outdated(seen: Mapping[str, str], before: Manifest, after: Manifest) -> None:
    old, new = form_fields(before.settings), form_fields(after.settings)
    if outdated := [key for key in seen if old.get(key) not in (seen[key], new.get(key))]:
        told = [f"{key} has been changed to {old.get(key) or 'none'} meanwhile" for key in outdated]
        raise ConfigError(printable(f"{'; '.join(told)}; open the form again"))


def _check_withdrawal(name: str, manifest: Manifest, trials: Sequence[FrozenTrial]) -> Checked:
    for id, number in _begun(trials).items():
        if _name_of(id) == name:
            raise ConfigError(f"{name} has begun, as trial {number}; cancel it by that number")
    steering = manifest.steering
    if not (id := next((id for id in steering.added if _name_of(id) == name), "")):
        raise ConfigError(
            f"{manifest.name} has no trial {printable(name)}; give a number, or the name of a"
            " waiting trial, as `sweep status` lists them"
        )
    said = f"{name} is withdrawn: {params_in_words(steering.added[id])}"
    steering = steering.but(
        added={other: params for other, params in steering.added.items() if other != id},
        for_next_run=tuple(other for other in steering.for_next_run if other != id),
    )
    return Checked(manifest.but(steering=steering), (said,))


def _check_cancel(number: int | None, manifest: Manifest, trials: Sequence[FrozenTrial]) -> Checked:
    steering = manifest.steering
    if not (is_repeat := number in steering.cancelled):
        if number is None or not 0 <= number < len(trials):
            raise ConfigError(f"{manifest.name} has no trial {number}; `sweep status` lists them")
        trial, record = trials[number], record_of(trials[number])
        if trial.state.is_finished() or (record and record.outcome.has_ended):
            how = f" ({record.outcome})" if record and record.outcome.has_ended else ""
            raise ConfigError(f"trial {number} has already ended{how}")
        if not record or record.owner != manifest.owner:
            raise ConfigError(f"trial {number} was not started from this folder")
        steering = steering.but(cancelled=(*steering.cancelled, number))
    return Checked(
        manifest.but(steering=steering), (f"trial {number} is cancelled",), {}, is_repeat
    )


def _check_add(
    id: str, params: dict[str, Any], manifest: Manifest, trials: Sequence[FrozenTrial], cwd: Path
) -> Checked:
    if (number := _begun(trials).get(id)) is not None:
        return Checked(manifest, (f"this trial was added before, and is trial {number}",), {}, True)
    if id in manifest.steering.added:
        return Checked(manifest, (f"this trial was added before, as {_name_of(id)}",))
    settings = _settings_in(manifest, {}, cwd)
    suggested = {name: each for trial in trials for name, each in trial.distributions.items()}
    known, said = [*settings.space, *suggested], list[str]()
    try:
        params = readers.mapping(readers.data)(params)
        settings.read_params(params)
    except Invalid as invalid:
        raise ConfigError(_lines(invalid)) from None
    for name in [name for name in params if name not in settings.space]:
        if name in suggested and not settings.command:
            params[name] = _as_suggested(name, params[name], suggested[name], said)
        elif settings.command or closest(name, known):
            raise ConfigError(f"`{name}` is no parameter; {readers.suggestion(name, known)}")
        else:
            said.append(f"warning: no trial has drawn `{name}`; it counts only if one suggests it")
    steering = manifest.steering.but(added={**manifest.steering.added, id: params})
    added = f"a trial is added, as {_name_of(id)}: {params_in_words(params)}"
    return Checked(manifest.but(steering=steering), (added, *said))


def _as_suggested(name: str, value: Any, distribution: BaseDistribution, said: list[str]) -> Any:
    """A value for a parameter that the objective declares. As in Optuna, it may leave the range."""
    try:
        return read_dimension(distribution).read(value)
    except Invalid as invalid:
        problem = f"{name}: {_lines(invalid)}"
    if not isinstance(distribution, FloatDistribution | IntDistribution):
        raise ConfigError(problem)
    try:
        value = readers.number(value)
    except Invalid:
        raise ConfigError(problem) from None
    # No wider range would hold these values either.
    if distribution.log and value <= 0:
        raise ConfigError(f"{name}: must be above 0, since it is on a log scale (got {value})")
    if step := distribution.step:
        steps = (value - distribution.low) / step
        if abs(steps - round(steps)) >= 1e-8:
            raise ConfigError(problem)
    value = round(value) if isinstance(distribution, IntDistribution) else float(value)
    said.append(f"warning: {name}={value} is outside the range that the objective last suggested")
    return value


def _check_set(values: Mapping[str, Any], manifest: Manifest, cwd: Path) -> Checked:
    stated = dict(manifest.settings)
    keys = []
    for key, value in values.items():
        stated, changed = _assign(stated, key, value)
        keys.append(changed)
    if "timeout" in keys and "n_trials" not in manifest.given:
        keys.append("n_trials")  # Its default depends on `timeout`, but only what is named changes.
    names = {key.partition(".")[0] for key in keys}
    before = _settings_in(manifest, {}, cwd)
    after = _settings_in(manifest, {name: stated[name] for name in names}, cwd)
    if (before.budget and before.budget.unit) != (after.budget and after.budget.unit):
        raise ConfigError(
            "budget: only its amount can be set; to add one, remove it or change its unit, edit"
            " the config"
        )
    fields = {name: getattr(after, name) for name in names}
    now = {**manifest.settings, **{name: after.to_plain()[name] for name in names}}
    stored, said = dict(manifest.steering.settings), []
    for key in dict.fromkeys(keys):
        old, new = _value_at(manifest.settings, key), _value_at(now, key)
        configured = stored[key].configured if key in stored else old
        stored[key] = ChangedSetting(value=new, configured=configured)
        if old != new or key in values:
            said.append(f"{key}: was {in_words(key, old)}, is now {in_words(key, new)}")
    known = warnings_about(before)
    said += (f"warning: {each}" for each in warnings_about(after) if each not in known)
    given = {*manifest.given} - names | (after.given & names)
    steering = manifest.steering.but(settings=stored)
    manifest = manifest.but(settings=now, given=tuple(sorted(given)), steering=steering)
    return Checked(manifest, tuple(said), {**fields, "given": frozenset(given)})


def _assign(stated: dict[str, Any], key: str, value: Any) -> tuple[dict[str, Any], str]:
    """The settings with that value, and the setting or the `space.NAME` that it changes."""
    if key in SETTABLE:
        return {**stated, key: value}, key
    if not key.startswith("space."):
        if key == "space":
            raise ConfigError("space: set one parameter at a time, as in space.lr.high=0.01")
        if key.partition(".")[0] in KEYS:
            settable = ", ".join(SETTABLE)
            raise ConfigError(f"{key}: change it in the config; `set` takes {settable} and space")
        raise ConfigError(f"{key}: unknown setting; {readers.suggestion(key, SETTABLE)}")
    space = stated.get("space") or {}
    try:
        changed, path = override(stated, key, value)
    except Invalid as invalid:
        raise ConfigError(f"{key}: {_lines(invalid)}") from None
    if (name := str(path[1])) not in space:
        match = closest(name, space)
        fix = f"did you mean `{match}`?" if match else "add a parameter in the config"
        raise ConfigError(f"{key}: `space` has no `{name}`; {fix}")
    old, new = space[name], changed["space"][name]
    # New choices or bounds leave the parameter's condition as it is.
    if isinstance(old, dict) and "when" in old and isinstance(new, list | dict):
        new = {"choices": new} if isinstance(new, list) else new
        changed["space"][name] = {"when": old["when"], **new}
    return changed, f"space.{name}"


def _settings_in(manifest: Manifest, changed: Mapping[str, Any], cwd: Path) -> Settings:
    """The stored settings with those changes, as far as they are needed to check a command."""
    keys = (key for key in manifest.given if key not in keys_that(Trait.DESCRIBED))
    values = {key: manifest.settings[key] for key in keys}
    if values.get("sampler") != "grid":
        values.pop("sampler", None)
    values.pop("confirm", None)  # Its rule needs the objective, and nothing here can change it.
    return settings_from({**values, **changed}, in_python="command" not in values, cwd=cwd)


def take_up_commands(
    last: Manifest, now: Manifest, settings: Settings, cwd: Path, *, is_resumed: bool
) -> tuple[Manifest, Settings, list[str]]:
    """A new run's manifest and settings with the earlier commands in them, and notes on that.

    The later word wins: a value that was set holds until the config or a flag says something new.
    A run that `is_resumed` has its settings from study.json, and so already has what was set.
    """
    earlier = last.origin.overrides
    flags = [k for k, v in now.origin.overrides.items() if k not in earlier or earlier[k] != v]
    kept, said = {}, []
    for key, change in last.steering.settings.items():
        stated = _value_at(now.settings, key)
        is_stated, was_set = in_words(key, stated), in_words(key, change.value)
        is_flag = any(f"{flag}.".startswith(f"{key}.") for flag in flags)
        if stated == (change.value if is_resumed else change.configured) and not is_flag:
            kept[key] = change
            if stated != change.value:
                said.append(
                    f"{key} is {was_set}, from `sweep set`; that holds until you change it again,"
                    f" or edit the config or script, where it is {is_stated}"
                )
        elif stated != change.value:
            said.append(f"{key} is now {is_stated}, in place of {was_set} from `sweep set`")
    if kept:
        try:
            checked = _check_set({key: change.value for key, change in kept.items()}, now, cwd)
            now, settings = checked.manifest, settings.but(**checked.settings)
        except ConfigError as error:
            kept, said = {}, [f"what `sweep set` changed no longer fits, and is dropped: {error}"]
    return now.but(steering=last.steering.but(settings=kept, for_next_run=())), settings, said


def forget_done(manifest: Manifest, trials: Sequence[FrozenTrial]) -> Manifest:
    """Without the added trials that have begun, and the cancelled ones that have ended."""
    steering = manifest.steering
    unfinished = {trial.number for trial in trials if not trial.state.is_finished()}
    cancelled = tuple(number for number in steering.cancelled if number in unfinished)
    begun = _begun(trials) if steering.added else {}
    added = {id: params for id, params in steering.added.items() if id not in begun}
    return manifest.but(steering=steering.but(added=added, cancelled=cancelled))


def _value_at(settings: Mapping[str, Any], key: str) -> Any:
    name, _, parameter = key.partition(".")
    return (settings.get(name) or {}).get(parameter) if parameter else settings.get(name)


def _lines(invalid: Invalid) -> str:
    parts = ((spelled(mistake.path), mistake.message) for mistake in invalid.mistakes)
    return "\n".join(printable(": ".join(filter(None, each))) for each in parts)
