"""Puts parameters into a command, so that its script reads each back with its type.

The placeholders are `{name}`, `{--name}` and `{overrides}`. Parsers disagree: PyYAML takes `1e-05`
for text and `no` for false, and Hydra takes `None` for text. So a value is written in the spelling
on which the parsers of its format agree.
"""

from __future__ import annotations

import itertools
import json
import math
import re
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from decimal import Decimal
from typing import Any

_FOREIGN = r"\$\{(?:[^{}]|\{(?:[^{}]|\{[^{}]*\})*\})*\}"
"""A shell's or Hydra's `${...}`, which may nest."""
_TOKEN = re.compile(
    _FOREIGN + r"""|(?P<doubled>\{\{|\}\})|\{(?P<name>(?:--)?[^\W\d][^{}\s"',]*)\}"""
)


def names_in(argument: str) -> list[str]:
    """The names that an argument asks for, in order."""
    return [token["name"] for token in _TOKEN.finditer(argument) if token["name"]]


def fill(argument: str, values: Mapping[str, Any]) -> str:
    """The argument with its placeholders filled in. Raises KeyError for an unknown name."""

    def replace(token: re.Match[str]) -> str:
        if token["name"]:
            return _written(values[token["name"]])
        return token[0][0] if token["doubled"] else token[0]

    return _TOKEN.sub(replace, argument)


def expand(argument: str, values: Mapping[str, Any], params: Mapping[str, Any]) -> list[str]:
    """Like `fill`, but `{--flag}` and `{overrides}`, which writes `params`, give any number."""
    if argument == "{overrides}" and "overrides" not in values:
        return [f"{name}={hydra_value(value)}" for name, value in params.items()]
    if argument.startswith("{--") and names_in(argument) == [flag := argument[1:-1]]:
        name = name_behind(flag, values)
        return flag_arguments(flag, values[name]) if name in values else []
    return [fill(argument, values)]


def name_behind(placeholder: str, names: Collection[str]) -> str:
    """The name that a placeholder stands for. In a flag, a dash also matches an underscore."""
    name = placeholder.removeprefix("--")
    if name in names or name == placeholder:
        return name
    alike = (each for each in names if each.replace("_", "-") == name.replace("_", "-"))
    return next(alike, name)


def names_used(arguments: Collection[str], names: Collection[str]) -> set[str]:
    """The names that the arguments ask for, as `{name}` or as `{--name}`."""
    return {name_behind(each, names) for argument in arguments for each in names_in(argument)}


def flags_of(arguments: Sequence[str], names: Collection[str]) -> set[str]:
    """The flags through which the arguments pass these names."""
    flags = set()
    for before, argument in itertools.pairwise(("", *arguments)):
        if not names_used([argument], names).isdisjoint(names):
            own = argument.strip("{}").partition("=")[0]
            flags.add(own if own.startswith("--") else before)
    return {flag for flag in flags if flag.startswith("--") and "=" not in flag}


def escape(text: str) -> str:
    """The argument that `fill` turns into this text."""
    return re.sub(_FOREIGN + "|([{}])", lambda token: token[0] * (2 if token[1] else 1), text)


def _written(value: object) -> str:
    return json.dumps(value) if isinstance(value, list | tuple | dict) else str(value)


_WORD = re.compile(r"[A-Za-z_][A-Za-z0-9_./-]*")
_HYDRA_WORDS = ("true", "false", "null", "inf", "nan")
_YAML_WORDS = ("yes", "no", "on", "off", "y", "n")
_UNQUOTED_IN_HYDRA = re.compile(r"(?! )(?:\$\{[^{}]*\}|[\w/:+.$%*@?| -])*(?<! )", re.ASCII)
_JSON_TOKEN = re.compile(r'"(?:[^"\\]|\\.)*"|[\w.+-]+')
_UNPRINTABLE = re.compile("[\x7f-\x9f\u2028\u2029\ud800-\udfff\ufeff\ufffe\uffff]")
_YAML_FLOATS = {"Infinity": ".inf", "-Infinity": "-.inf", "NaN": ".nan"}


def _with_dot(number: str) -> str:
    """`1e-05` as `1.0e-05`. Any other text stays as it is."""
    return re.sub(r"^(-?\d+)e", r"\1.0e", number)


def json_text(value: Any, indent: int | None = None) -> str:
    """JSON that a YAML parser reads the same way, but for infinities and NaN."""
    # YAML does not join the two surrogates with which JSON would escape a rare character.
    text = json.dumps(value, ensure_ascii=False, indent=indent)
    text = _UNPRINTABLE.sub(lambda found: f"\\u{ord(found[0]):04x}", text)
    return _JSON_TOKEN.sub(lambda token: _with_dot(token[0]), text)


def yaml_text(value: Any) -> str:
    """One line that YAML 1.1 and YAML 1.2 read alike."""
    return _JSON_TOKEN.sub(lambda token: _YAML_FLOATS.get(token[0], token[0]), json_text(value))


def hydra_value(value: Any) -> str:
    """What follows `NAME=` in a Hydra override. Raises ValueError for a key that Hydra lacks."""
    match value:
        case None | bool():
            return json.dumps(value)
        case str():
            is_word = _WORD.fullmatch(value) and value.lower() not in (*_HYDRA_WORDS, *_YAML_WORDS)
            return value if is_word else _quoted_for_hydra(value)
        case list() | tuple():
            return f"[{','.join(map(hydra_value, value))}]"
        case Mapping():
            entries = (f"{_hydra_key(key)}: {hydra_value(item)}" for key, item in value.items())
            return f"{{{', '.join(entries)}}}"
    return _with_dot(str(value))


def hydra_misreads(value: Any, *, nested: bool = False) -> bool:
    """Whether Hydra refuses the value, or reads another, when a plain `{name}` has written it."""
    if isinstance(value, list | tuple):
        return any(hydra_misreads(item, nested=True) for item in value)
    if isinstance(value, Mapping):
        return bool(value)  # Hydra takes no quotes around a key.
    if not isinstance(value, str):
        return value is None and not nested
    if nested:
        return json.dumps(value) != '"' + value.replace('"', '\\"') + '"'
    with suppress(ValueError):
        float(value)
        return True
    return value.lower() in _HYDRA_WORDS or not _UNQUOTED_IN_HYDRA.fullmatch(value)


def _quoted_for_hydra(text: str) -> str:
    """Hydra treats both kinds of quotes alike, so this picks the kind that YAML reads the same."""
    quote = '"' if "'" in text or text.endswith("\\") else "'"
    # To Hydra, backslashes escape something only where they lead up to a quote.
    doubled = re.sub(rf"\\+(?={quote}|\Z)", lambda found: found[0] * 2, text)
    return quote + doubled.replace(quote, f"\\{quote}") + quote


def _hydra_key(key: str) -> str:
    if not _WORD.fullmatch(key) or key.lower() in _HYDRA_WORDS:
        raise ValueError(f"a Hydra override cannot hold the mapping key {key!r}")
    return key


def flag_arguments(flag: str, value: Any) -> list[str]:
    """The arguments with which argparse or click gets the value for `flag`, such as `--lr`."""
    if value is None or isinstance(value, bool):
        return [flag] if value else []
    if isinstance(value, list | tuple):
        return [flag, *map(_flag_value, value)]
    if isinstance(value, str | float) and re.match(r"-(?!\d*\.?\d+\Z)", _flag_value(value)):
        return [f"{flag}={value}"]  # By itself, the value would be taken for another flag.
    return [flag, _flag_value(value)]


def _flag_value(value: Any) -> str:
    if isinstance(value, float) and not math.isfinite(value):
        return str(value)
    if isinstance(value, float) and value < 0:
        # To argparse, `-1e-05` is a flag and `-0.00001` is a number.
        digits = f"{Decimal(repr(value)):f}"
        return digits if "." in digits else f"{digits}.0"
    return value if isinstance(value, str) else json_text(value)
