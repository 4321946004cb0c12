"""The settings that `sweep set` changes, as text: to be read, or to be edited in a form."""

from __future__ import annotations

import json
import re
from collections.abc import Mapping
from decimal import Decimal
from typing import Any

from sweeper.config.loading import parse_assignments
from sweeper.config.plain import plain
from sweeper.config.settings import Trait, keys_that
from sweeper.config.space_readers import RANGE_KEYS
from sweeper.formatting import counted, printable

_TIME_UNITS = ((3600, "h"), (60, "m"), (1, "s"))
_SIZE_UNITS = ((2**30, "GiB"), (10**9, "GB"), (2**20, "MiB"))


def in_words(key: str, value: Any) -> str:
    """The value of a setting, or of a `space.NAME`, from its plain form."""
    if value is None:
        return "not set"
    return printable(_dimension(value) if key.startswith("space.") else _setting(key, value))


def params_in_words(params: Mapping[str, Any]) -> str:
    return printable(" ".join(f"{name}={as_typed(value)}" for name, value in params.items()))


def form_fields(settings: Mapping[str, Any]) -> dict[str, str]:
    """Each key that `sweep set` takes, with the text that would set it to its present value."""
    values = {key: settings.get(key) for key in keys_that(Trait.STEERABLE)}
    fields = {key: "" if value is None else _setting(key, value) for key, value in values.items()}
    for name, dimension in (settings.get("space") or {}).items():
        if (choices := choices_of(dimension)) is not None:
            fields[f"space.{name}"] = f"[{', '.join(map(as_typed, choices))}]"
        elif _is_range(dimension):
            fields |= {f"space.{name}.{end}": as_typed(dimension[end]) for end in ("low", "high")}
        else:
            fields[f"space.{name}"] = as_typed(dimension)
    return fields


def as_typed(value: Any) -> str:
    """Text that reads back as the value, alone or in a list. A plain word needs no quotes."""
    is_word = isinstance(value, str) and re.fullmatch(r"\w[\w./-]*", value)
    if is_word and parse_assignments([f"x={value}"])["x"] == value:
        return str(value)
    return json.dumps(plain(value), ensure_ascii=False)


def choices_of(dimension: Any) -> list[Any] | None:
    choices = dimension.get("choices") if isinstance(dimension, dict) else dimension
    return choices if isinstance(choices, list) else None


def _is_range(dimension: Any) -> bool:
    return isinstance(dimension, dict) and dimension.keys() >= {"low", "high"}


def _dimension(dimension: Any) -> str:
    if (choices := choices_of(dimension)) is not None:
        words = f"{counted(len(choices), 'choice')} ({', '.join(map(as_typed, choices))})"
    elif _is_range(dimension) and dimension.keys() <= {*RANGE_KEYS, "when"}:
        words = "whole numbers from " * (dimension.get("type") == "int")
        words += f"{dimension['low']} to {dimension['high']}"
        words += f" in steps of {dimension['step']}" if dimension.get("step") else ""
        words += " on a log scale" * bool(dimension.get("log"))
    else:
        return as_typed(dimension)
    when = dimension.get("when", {}) if isinstance(dimension, dict) else {}
    conditions = [f"{name} is {' or '.join(map(as_typed, when[name]))}" for name in when]
    return f"{words} when {' and '.join(conditions)}" if conditions else words


def _setting(key: str, value: Any) -> str:
    if key == "trial_memory":
        exact = (f"{value // size}{unit}" for size, unit in _SIZE_UNITS if value % size == 0)
        return next(exact, f"{Decimal(value) / 10**6}MB")
    if key == "budget" and value.endswith("s"):
        value = float(value[:-1])
    elif not key.endswith(("timeout", "period")):
        return as_typed(value)
    size, unit = next(
        each for each in _TIME_UNITS if each[0] == 1 or (value and not value % each[0])
    )
    return f"{value / size:.12g}{unit}"
