"""The ways in: a file, keywords or `KEY=VALUE` texts. Each reports all its mistakes at once."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from sweeper.config.document import Document, parse, read_document
from sweeper.config.mistakes import Invalid, KeyPath, Mistake, Mistakes, printable, spelled
from sweeper.config.overrides import override
from sweeper.config.resolution import resolve
from sweeper.config.secrets import hide_password
from sweeper.config.settings import Settings
from sweeper.config.wandb import translation
from sweeper.config.wandb.recognition import as_sweep_file
from sweeper.errors import ConfigError


def load_config(
    path: Path, overrides: Mapping[str, Any] = {}, *, cwd: Path | None = None
) -> Settings:
    """An objective's file is looked for beside the config, then in `cwd`."""
    cwd = cwd or Path.cwd()
    document = _read(path, cwd)
    folders = ((cwd / path).parent, cwd)
    remarks: tuple[str, ...] = ()
    if sweep_file := as_sweep_file(document):
        origin, mistakes = _Origin(path, sweep_file), Mistakes()
        values, remarks = _translate(origin, overrides, folders)
        overrides = {key: value for key, value in overrides.items() if not translation.owns(key)}
    else:
        origin, mistakes = _Origin(path, document), Mistakes(document.duplicates)
        values = document.values
    values = origin.override(values, overrides, mistakes)
    with mistakes.under():
        settings = resolve(values, folders, default_name=path.stem)
    if mistakes:
        raise origin.error(mistakes)
    return settings.model_copy(update={"remarks": remarks})


def _translate(
    origin: _Origin, overrides: Mapping[str, Any], folders: Sequence[Path]
) -> tuple[dict[str, Any], tuple[str, ...]]:
    """A W&B sweep file as the values of a config, and the warnings about it."""
    mistakes = Mistakes()
    values = origin.override(origin.document.values, translation.changes(overrides), mistakes)
    with mistakes.under():
        values, remarks = translation.translate(values, folders, overrides.keys())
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
    if sweep_file := as_sweep_file(document):
        return {"name": translation.study_name(sweep_file.values)}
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
