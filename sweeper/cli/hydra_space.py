"""Reads the space of a Hydra multirun from `hydra.sweeper.params` and the command line.

An option of a config group may bring `params` of its own, so the config is composed with each
option of each swept group. What differs between the options gets a condition on that group.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from decimal import Decimal
from functools import cache
from typing import Any

from hydra.core.config_loader import ConfigLoader
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import (
    ChoiceSweep,
    IntervalSweep,
    Override,
    RangeSweep,
    ValueType,
)
from hydra.errors import HydraException
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf

from sweeper.config.space import Space, draw_params, real_values, requirements
from sweeper.config.space_readers import range_up_to
from sweeper.errors import ConfigError
from sweeper_workers.command.hydra_refusal import explain_refusal
from sweeper_workers.command.placeholders import hydra_value

_SPACE_KEYS = ("search_space", "space", "params")
# The last three are mistakes for which the reader of a space has a hint.
_DIMENSION_KEYS = {"low", "high", "choices", "when", "min", "max", "values"}

_Alternatives = list[tuple[dict[str, list[Any]], Any]]
"""For one parameter, each condition on config groups with the entry that holds under it."""


@dataclass(frozen=True)
class _Fixed:
    """An entry of `params` that has just one value."""

    text: str
    value: Any


class HydraSpace:
    """The parameters of a multirun, whichever options its swept config groups take."""

    def __init__(self, config: DictConfig, loader: ConfigLoader) -> None:
        self._hydra = config.hydra
        self._loader = loader
        self._parser = OverridesParser.create(loader)
        typed = to_container(self._hydra.overrides, resolve=False)
        self.overrides = self._parser.parse_overrides([*typed["hydra"], *typed["task"]])
        self.range_warnings: set[str] = set()
        self._unswept = [text_of(each) for each in self.overrides if not each.is_sweep_override()]
        self._entries = cache(self._read_entries)
        self._is_group = cache(self._has_options)

    def compose(self, overrides: Sequence[str], mode: RunMode = RunMode.MULTIRUN) -> DictConfig:
        try:
            return self._loader.load_configuration(self._hydra.job.config_name, [*overrides], mode)
        except HydraException as error:
            problem = str(error).partition("\nConfig search path")[0].strip() or error.__cause__
            raise ConfigError(explain_refusal(str(error)) or str(problem)) from None

    def fill_in(self, keys: dict[str, Any]) -> list[str]:
        """Puts `space` in place of Hydra's keys for it. Returns the overrides of all trials."""
        for key in _SPACE_KEYS:
            keys.pop(key, None)
        keys["space"], fixed = {}, []
        for name, alternatives in self._alternatives(()).items():
            match alternatives:
                case [(when, _Fixed(text))] if not when:
                    fixed.append(text)
                case _:
                    keys["space"][name] = _joined(name, alternatives)
        return fixed

    def check(self, space: Space, fixed: Sequence[str]) -> None:
        """Composes the config as trials will, with each parameter and with each group's options."""
        points: list[dict[str, Any]] = [{}]
        for name, needs in requirements(space).items():
            wanted = {parent: space[parent].read(allowed[0]) for parent, allowed in needs.items()}
            options = space[name].points() if self._is_group(name) else None
            points += [wanted | {name: option} for option in options or ()] or [wanted]
        for overrides in dict.fromkeys(_overrides_at(space, point) for point in points):
            self.compose([*fixed, *self._unswept, *overrides], RunMode.RUN)

    def _alternatives(self, chosen: tuple[str, ...]) -> dict[str, _Alternatives]:
        """The parameters under these overrides of groups. It branches at a group that matters."""
        entries = self._entries(chosen)
        decided = {override.partition("=")[0] for override in chosen}
        for group, entry in entries.items():
            if group in decided or not self._is_group(group):
                continue
            options = _options_of(entry)
            branches = [(*chosen, f"{group}={hydra_value(option)}") for option in options]
            if any(self._entries(branch) != entries for branch in branches):
                return _merged(group, options, [self._alternatives(each) for each in branches])
        return {name: [({}, entry)] for name, entry in entries.items()}

    def _has_options(self, name: str) -> bool:
        group, config_name = _bare(name).partition("@")[0], self._hydra.job.config_name
        options = self._loader.get_group_options(
            group, config_name=config_name, overrides=self._unswept
        )
        return bool(options) and not name.startswith("~")

    def _read_entries(self, chosen: tuple[str, ...]) -> dict[str, Any]:
        """Each parameter's dimension or fixed value, under these overrides of groups."""
        node = (self.compose([*self._unswept, *chosen]).hydra if chosen else self._hydra).sweeper
        ours, theirs = (
            to_container(self._hydra.sweeper, resolve=False),
            to_container(node, resolve=False),
        )
        for key in sorted((ours.keys() | theirs.keys()) - {*_SPACE_KEYS}):
            if ours.get(key) != theirs.get(key):
                message = f"changes with {chosen[-1]}, but a sweep has only one; remove it from the"
                raise key_error(key, f"{message} options' files, or set it on the command line")
        space, fixed = _declared(to_container(node)), {}
        for name, value in list(space.items()):
            if not isinstance(value, dict | list):
                override = self._parse(name, "null" if value is None else value)
                if override.is_sweep_override():
                    space[name] = self._dimension(override)
                else:
                    del space[name]
                    fixed[name] = _Fixed(text_of(override), override.value())
        values = {name: entry.value for name, entry in fixed.items()}
        for override in self.overrides:  # The command line wins, with or without a `+`.
            name = override.get_key_element()
            old = next((key for key in (*space, *fixed) if _bare(key) == _bare(name)), name)
            fixed.pop(old, None)
            values.pop(old, None)
            replaced = space.pop(old, None)
            if override.is_sweep_override():
                dimension, when = self._dimension(override), _condition(replaced)
                space[name] = _with_condition(dimension, when) if when else dimension
            else:
                values[old] = override.value()
        return _without_settled_conditions(space, values) | fixed

    def _parse(self, name: str, value: object) -> Override:
        try:
            return self._parser.parse_overrides([f"{name}={value}"])[0]
        except HydraException as error:
            raise key_error(f"params.{name}", " ".join(str(error).splitlines()[:2])) from None

    def _dimension(self, override: Override) -> Any:
        """A sweep in Hydra's grammar, as a config of Sweeper's would write it."""
        sweep, text = override.value(), text_of(override)
        if override.is_hydra_override():
            raise ConfigError(f"{text}: Hydra's own config cannot be swept")
        tags: set[str] = getattr(sweep, "tags", set())
        takes_log = isinstance(sweep, IntervalSweep | RangeSweep)
        if unknown := sorted(tags - ({"log"} if takes_log else set())):
            raise ConfigError(
                f"{text}: the tag `{unknown[0]}` would have no effect; the only tag is `log`, on an"
                " interval or a range"
            )
        log = {"log": True} if tags else {}
        if isinstance(sweep, IntervalSweep):
            kind = "int" if isinstance(sweep.start, int) and isinstance(sweep.end, int) else "float"
            return {"low": sweep.start, "high": sweep.end, "type": kind, **log}
        if isinstance(sweep, RangeSweep):
            return self._range(sweep, text) | log
        if isinstance(sweep, ChoiceSweep):
            sweep.shuffle = False  # A study needs its choices in the same order on every run.
        if override.value_type is ValueType.GLOB_CHOICE_SWEEP:
            return list(override.sweep_iterator())
        return [self._parse("choice", each).value() for each in override.sweep_string_iterator()]

    def _range(self, sweep: RangeSweep, text: str) -> dict[str, Any]:
        """Without its stop, as Hydra's grammar defines it."""
        numbers: tuple[Any, Any, Any] = (sweep.start, sweep.stop, sweep.step)
        start, stop, step = (Decimal(str(number)) for number in numbers)
        steps = (stop - start) / step if step else Decimal(0)
        if not steps.is_finite() or steps <= 0:
            raise ConfigError(f"{text}: the range is empty or endless; check its bounds and step")
        dimension = range_up_to(*numbers, whole=all(isinstance(each, int) for each in numbers))
        if steps == int(steps) and not sweep.shuffle:
            last = dimension["high" if step > 0 else "low"]
            self.range_warnings.add(
                f"{text} ends at {last}, as ranges do in Hydra, but Hydra's Optuna plugin"
                f" also draws {sweep.stop}; {{low: ..., high: ..., step: ...}} has both its ends"
            )
        return dimension


def _declared(keys: Mapping[str, Any]) -> dict[str, Any]:
    """The entries of the space by their dotted names, however they were nested."""
    entries = {}
    for key in _SPACE_KEYS:
        if not isinstance(mapping := keys.get(key) or {}, dict):
            raise key_error(key, "must be a mapping, such as {lr: 'interval(0, 1)'}")
        for name, entry in flat(mapping, lambda _, value: bool(value.keys() & _DIMENSION_KEYS)):
            # Before Hydra 1.2, the space had this key and this form.
            is_old = key == "search_space" and isinstance(entry, dict)
            is_listed = is_old and entry.get("type") == "categorical"
            entries[name] = entry.get("choices") if is_listed else entry
    return entries


def _options_of(entry: Any) -> list[Any]:
    if isinstance(entry, _Fixed):
        return [entry.value]
    options = entry.get("choices") if isinstance(entry, dict) else entry
    return options if isinstance(options, list) else []


def _merged(
    group: str, options: Sequence[Any], found: Sequence[Mapping[str, _Alternatives]]
) -> dict[str, _Alternatives]:
    """The parameters of all of a group's options, with a condition where the options differ."""
    merged: dict[str, _Alternatives] = {}
    for name in dict.fromkeys(name for each in found for name in each):
        merged[name], by_option = [], [each.get(name, []) for each in found]
        for index, alternatives in enumerate(by_option):
            if by_option.index(alternatives) == index:
                alike = [o for o, a in zip(options, by_option, strict=True) if a == alternatives]
                condition = {group: alike} if len(alike) < len(options) else {}
                merged[name] += [(when | condition, entry) for when, entry in alternatives]
    return merged


def _joined(name: str, alternatives: _Alternatives) -> Any:
    """One dimension for all that the options say of a parameter."""
    dimensions = []
    for groups, entry in alternatives:
        dimension = [entry.value] if isinstance(entry, _Fixed) else entry
        if groups and isinstance(when := _condition(dimension) or {}, dict):
            both = {
                group: [each for each in options if each in _listed(when.get(group, options))]
                for group, options in groups.items()
            }
            dimension = _with_condition(dimension, when | both)
        dimensions.append(dimension)
    if len(dimensions) == 1:
        return dimensions[0]
    first, *_ = conditions = [_condition(dimension) for dimension in dimensions]
    named = dict.fromkeys(parent for when in conditions for parent in when)
    parents = [p for p in named if any(when.get(p) != first.get(p) for when in conditions)]
    if len(parents) != 1:
        raise key_error(
            f"params.{name}",
            f"its range depends on {' and '.join(f'`{parent}`' for parent in parents)} together;"
            " leave it to the options of one group, or give it one range on the command line",
        )
    (by,) = parents
    cases = [_with_condition(each, {by: _condition(each)[by]}) for each in dimensions]
    return {"by": by, "cases": cases, "when": first}


def _overrides_at(space: Space, wanted: Mapping[str, Any]) -> tuple[str, ...]:
    """Those of a trial that draws `wanted`, and otherwise each parameter's first value."""

    def draw(name: str) -> Any:
        points = space[name].points() or [vars(space[name].distribution)["low"]]
        return wanted.get(name, points[0])

    values = real_values(space, draw_params(space, draw))
    try:
        return tuple(f"{name}={hydra_value(value)}" for name, value in values.items())
    except ValueError as error:
        raise key_error("params", str(error)) from None


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _condition(dimension: object) -> Any:
    return dimension.get("when") if isinstance(dimension, dict) else None


def _with_condition(dimension: Any, when: Any) -> Any:
    mapping = dimension if isinstance(dimension, dict) else {"choices": dimension}
    return mapping | {"when": when or None}


def _without_settled_conditions(space: dict[str, Any], fixed: Mapping[str, Any]) -> dict[str, Any]:
    """With `optimizer=sgd` on the command line, a `when` on `optimizer` holds always or never."""
    space, absent = dict(space), set[str]()
    for _ in range(len(space)):  # A parameter that goes takes those that depend on it along.
        for name, dimension in list(space.items()):
            if not isinstance(when := _condition(dimension), dict):
                continue
            allowed = {key: _listed(value) for key, value in when.items()}
            settled = allowed.keys() & fixed.keys()
            if allowed.keys() & absent or any(fixed[key] not in allowed[key] for key in settled):
                del space[name]
                absent.add(name)
            elif settled:
                open_ = {key: value for key, value in when.items() if key not in settled}
                space[name] = _with_condition(dimension, open_)
    return space


def flat(
    mapping: Mapping[Any, Any], is_leaf: Callable[[str, dict[Any, Any]], bool], prefix: str = ""
) -> Iterator[tuple[str, Any]]:
    """Undoes the nesting that Hydra makes of an override such as `hydra.sweeper.params.a.b=1`."""
    for key, value in mapping.items():
        name = f"{prefix}{key}"
        if value and isinstance(value, dict) and not is_leaf(name, value):
            yield from flat(value, is_leaf, f"{name}.")
        else:
            yield name, value


def to_container(node: DictConfig, *, resolve: bool = True) -> Any:
    return OmegaConf.to_container(node, resolve=resolve, throw_on_missing=True, enum_to_str=True)


def text_of(override: Override) -> str:
    return override.input_line or ""


def _bare(name: str) -> str:
    return name.lstrip("+~")


def key_error(key: str, message: str) -> ConfigError:
    return ConfigError(f"hydra.sweeper.{key}: {message}")
