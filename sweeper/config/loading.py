"""Loads settings from a file, keywords or `KEY=VALUE` texts, and reports all mistakes at once."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from sweeper.config import wandb_file
from sweeper.config.document import Document, parse, read_document
from sweeper.config.readers import (
    MAX_DEPTH,
    Invalid,
    KeyPath,
    Mistake,
    Mistakes,
    printable,
    spelled,
)
from sweeper.config.rules import resolve
from sweeper.config.secrets import hide_password
from sweeper.config.settings import Settings, Trait, keys_that
from sweeper.config.space import Dimension
from sweeper.config.space_readers import RANGE_KEYS
from sweeper.errors import ConfigError

_DEFAULT_NAMES: dict[KeyPath, str] = {("sampler",): "tpe", ("pruner",): "median"}
_NAMED, _FLAT = keys_that(Trait.NAMED), keys_that(Trait.FLAT)
_DIMENSION_KEYS = (*RANGE_KEYS, "choices", "when")


def load_config(
    path: Path, overrides: Mapping[str, Any] = {}, *, cwd: Path | None = None
) -> Settings:
    """An objective's file is looked for beside the config, then in `cwd`."""
    cwd = cwd or Path.cwd()
    document = _read(path, cwd)
    folders = ((cwd / path).parent, cwd)
    remarks: tuple[str, ...] = ()
    if sweep_file := wandb_file.as_sweep_file(document):
        origin, mistakes = _Origin(path, sweep_file), Mistakes()
        values, remarks = _translate(origin, overrides, folders)
        overrides = {key: value for key, value in overrides.items() if not wandb_file.owns(key)}
    else:
        origin, mistakes = _Origin(path, document), Mistakes(document.duplicates)
        values = document.values
    values = origin.override(values, overrides, mistakes)
    with mistakes.under():
        settings = resolve(values, folders, default_name=path.stem)
    if mistakes:
        raise origin.error(mistakes)
    return settings.but(remarks=(*remarks, *settings.remarks))


def _translate(
    origin: _Origin, overrides: Mapping[str, Any], folders: Sequence[Path]
) -> tuple[dict[str, Any], tuple[str, ...]]:
    """A W&B sweep file as the values of a config, and the warnings about it."""
    mistakes = Mistakes()
    values = origin.override(origin.document.values, wandb_file.changes(overrides), mistakes)
    with mistakes.under():
        values, remarks = wandb_file.translate(values, folders, overrides.keys())
    if mistakes:
        raise origin.error(mistakes)
    return values, origin.lines([*origin.document.duplicates, *remarks])


def settings_from(
    values: Mapping[str, Any], *, in_python: bool = False, cwd: Path | None = None
) -> Settings:
    """From keywords or the plain form. With `in_python`, the caller holds the objective."""
    mistakes = Mistakes()
    nested = {key: value for key, value in values.items() if "." not in key}
    for key in (key for key in values if "." in key):
        with mistakes.under(key):
            nested, _ = override(nested, key, values[key])
    with mistakes.under():
        settings = resolve(nested, (cwd or Path.cwd(),), in_python=in_python)
    if mistakes:
        raise _Origin().error(mistakes)
    return settings


def read_values(path: Path) -> dict[str, Any]:
    """What the file says, with no look at its keys. Of a W&B file, only what it calls the study."""
    document = _read(path, Path())
    if sweep_file := wandb_file.as_sweep_file(document):
        return {"name": wandb_file.study_name(sweep_file.values)}
    if document.duplicates:
        raise _Origin(path, document).error(document.duplicates)
    return dict(document.values)


def parse_assignments(assignments: Iterable[str]) -> dict[str, Any]:
    """Each is `KEY=VALUE`, with the value in YAML. Of two for one key, the last counts."""
    mistakes = Mistakes()
    values: dict[str, Any] = {}
    for assignment in assignments:
        key, equals, text = (part.strip() for part in assignment.partition("="))
        with mistakes.under(key or assignment):
            if not key or not equals:
                raise Invalid("must be KEY=VALUE, as in n_trials=10")
            values.pop(key, None)
            values[key] = _assigned(text, tuple(key.split(".")[:1]))
    if mistakes:
        raise _Origin().error(mistakes)
    return values


def _assigned(text: str, path: KeyPath) -> Any:
    """On a command line, only brackets and quotes make structure: `a: b` and `#1` are text."""
    if text.startswith(("[", "{", '"', "'")):
        document = parse(text, path)
        Mistakes(each._replace(path=each.path[1:]) for each in document.duplicates).raise_if_any()
        return document.values
    with suppress(Invalid):
        value = parse(text, path).values
        if text and "#" not in text and not isinstance(value, str | list | dict):
            return value
    return text


def _read(path: Path, cwd: Path) -> Document:
    try:
        return read_document(cwd / path)
    except Invalid as invalid:
        raise _Origin(path).error(invalid.mistakes) from None


@dataclass
class _Origin:
    """Where values came from, so that a mistake can point there."""

    file: Path | None = None
    document: Document = field(default_factory=Document)
    overridden: dict[KeyPath, str] = field(default_factory=dict)

    def override(
        self, values: dict[str, Any], overrides: Mapping[str, Any], mistakes: Mistakes
    ) -> dict[str, Any]:
        for key, value in overrides.items():
            self.overridden[(key,)] = key
            with mistakes.under(key):
                values, target = override(values, key, value)
                self.overridden[target] = key
        return values

    def error(self, mistakes: Iterable[Mistake]) -> ConfigError:
        return ConfigError("\n".join(self.lines(mistakes)))

    def lines(self, mistakes: Iterable[Mistake]) -> tuple[str, ...]:
        ordered = sorted(mistakes, key=lambda mistake: self._line(mistake) or 0)
        lines = (printable(hide_password(self._describe(mistake))) for mistake in ordered)
        return tuple(dict.fromkeys(lines))

    def _line(self, mistake: Mistake) -> int | None:
        return mistake.line or self.document.line_of(mistake.path)

    def _describe(self, mistake: Mistake) -> str:
        path, message, _ = mistake
        key, line = spelled(path), self._line(mistake)
        place = f"{self.file}:{line}" if self.file and line else str(self.file or "")
        for target, given in self.overridden.items():
            shared = min(len(path), len(target))
            if path and not mistake.line and path[:shared] == target[:shared]:
                place, key = f"--set {given}", "" if len(path) <= len(target) else key
        return ": ".join(filter(None, (place, key, message)))


def override(values: Mapping[str, Any], key: str, value: Any) -> tuple[dict[str, Any], KeyPath]:
    """Set a dotted key, such as `space.lr.high`. Returns the new values, and the key's path."""
    parts = key.split(".")
    if not all(parts) or len(parts) > MAX_DEPTH:
        raise Invalid("is not a key; write one such as `n_trials` or `space.lr.high`")
    return _put(values, parts, value, ())


def _put(container: Any, parts: list[str], value: Any, path: KeyPath) -> tuple[Any, KeyPath]:
    if not parts:
        return value, path
    container = _opened(container, path)
    if isinstance(container, list) and path[:-1] == ("space",) and parts[0] in ("choices", "when"):
        container = {"choices": container}
    step: str | int
    if isinstance(container, dict):
        length = _name_length(container, parts, path)
        step, parts = ".".join(parts[:length]), parts[length:]
        inner = container.get(step)
    elif parts[0] in map(str, range(len(container))):
        step, parts = int(parts[0]), parts[1:]
        inner = container[step]
    elif len(container) == 1 and path[0] in _NAMED:
        step, inner = 0, container[0]
    else:
        raise Invalid(f"`{path[-1]}` is a list with no item `{parts[0]}`; set it whole")
    container[step], path = _put(inner, parts, value, (*path, step))
    return container, path


def _opened(container: Any, path: KeyPath) -> Any:
    """A copy that can take a key, with short forms written out."""
    if isinstance(container, Dimension):
        container = container.to_plain()
    if container is None or (path == ("confirm",) and isinstance(container, bool)):
        container = _DEFAULT_NAMES.get(path, {})
    if isinstance(container, Mapping):
        return dict(container)
    if isinstance(container, list | tuple):
        return list(container)
    if isinstance(container, str) and path[0] in _NAMED:
        return {"name": container}
    raise Invalid(f"`{path[-1]}` has no keys of its own; set it whole")


def _name_length(container: Mapping[str, Any], parts: list[str], path: KeyPath) -> int:
    """How many of the parts make the next name, since names may hold dots themselves."""
    if path and path[0] in _FLAT:
        return len(parts)
    if len(path) == 3 and path[0] == "space" and path[2] == "when":
        return len(parts)
    if path == ("space",):
        if "when" in parts[1:] and ".".join(parts[: (at := parts.index("when", 1))]) in container:
            return at
        is_field = len(parts) > 1 and (
            parts[-1] in _DIMENSION_KEYS or ".".join(parts[:-1]) in container
        )
        return len(parts) - (is_field and ".".join(parts) not in container)
    lengths = range(len(parts), 0, -1)
    return next((length for length in lengths if ".".join(parts[:length]) in container), 1)
