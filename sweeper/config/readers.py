"""Readers of single values: numbers, durations, sizes, words, lists and mappings.

A reader takes a value as a person wrote it, and returns it normalised or raises `Invalid`. Each
mistake carries the path of its key, so that all of a config's mistakes can be reported at once.
"""

from __future__ import annotations

import difflib
import math
import numbers
import os
import re
import reprlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from datetime import timedelta
from decimal import Decimal
from typing import Any, Literal, NamedTuple, TypeVar

KeyPath = tuple[str | int, ...]


class Mistake(NamedTuple):
    """What is wrong with the value at a path of keys."""

    path: KeyPath
    message: str
    line: int | None = None
    """Set only where the path does not give the line, as for a key that appears twice."""


class Invalid(Exception):
    """A value has mistakes. Their paths start at that value."""

    def __init__(self, *mistakes: Mistake | str) -> None:
        super().__init__(*mistakes)
        self.mistakes = [Mistake((), each) if isinstance(each, str) else each for each in mistakes]


class Mistakes(list[Mistake]):
    """Gathers mistakes, so that reading can go on after the first."""

    def add(self, path: KeyPath | str, message: str) -> None:
        self.append(Mistake((path,) if isinstance(path, str) else path, message))

    @contextmanager
    def under(self, *path: str | int) -> Iterator[None]:
        """Keep what the block finds invalid, and go on after it."""
        try:
            yield
        except Invalid as invalid:
            self.extend(each._replace(path=path + each.path) for each in invalid.mistakes)

    def raise_if_any(self) -> None:
        if self:
            raise Invalid(*self)


def closest(word: str, known: Iterable[str]) -> str | None:
    by_lowercase = {each.lower(): each for each in known}
    matches = difflib.get_close_matches(word[:100].lower(), by_lowercase, n=1)
    return by_lowercase[matches[0]] if matches else None


def suggestion(word: str, known: Iterable[str]) -> str:
    """What to type in place of a word that is not known."""
    known = list(known)
    if match := closest(word, known):
        return f"did you mean `{match}`?"
    return f"use one of {', '.join(known)}" if known else "remove it"


def shown(value: object) -> str:
    """A value as a config spells it, cut short."""
    if value is None:
        return "nothing"
    return str(value).lower() if isinstance(value, bool) else reprlib.repr(value)


def printable(text: str) -> str:
    """The text on one line, with its control characters spelled out."""
    return "".join(each if each.isprintable() else ascii(each)[1:-1] for each in text)


def spelled(path: KeyPath) -> str:
    """A path as `--set` takes it."""
    return ".".join(str(step)[:80] for step in path)


T = TypeVar("T")
Reader = Callable[[Any], T]

MAX_DEPTH = 50
MAX_WHOLE = 2**53
"""Optuna keeps every number as a float, which is exact up to here."""

_AMOUNT = r"(\d[\d_]*(?:\.\d*)?|\.\d+)"
_DURATION_PART = re.compile(rf"{_AMOUNT}\s*([a-z]+)\s*")
_SECONDS = {
    spelling: seconds
    for seconds, spellings in {
        0.001: "ms",
        1: "s sec secs second seconds",
        60: "m min mins minute minutes",
        3600: "h hr hrs hour hours",
        86400: "d day days",
    }.items()
    for spelling in spellings.split()
}
_SIZE = re.compile(rf"{_AMOUNT}\s*(?:([kmgt])(i?)b?|b)")
_BOOLEANS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}


def expected(what: str, value: object) -> Invalid:
    return Invalid(f"must be {what} (got {shown(value)})")


def is_word(value: object, *words: str) -> bool:
    return isinstance(value, str) and value.strip().lower() in words


def text(value: object) -> str:
    if isinstance(value, os.PathLike):
        value = os.fspath(value)
    if isinstance(value, bool) or not isinstance(value, str | numbers.Real):
        raise expected("text", value)
    if "\0" in str(value):
        raise Invalid("must not contain a NUL character")
    return str(value)


def label(value: object) -> str:
    """Text that is not empty."""
    if not (result := text(value).strip()):
        raise Invalid("must not be empty")
    return result


def boolean(value: object) -> bool:
    if isinstance(value, int) and value in (0, 1):
        return bool(value)
    if is_word(value, *_BOOLEANS):
        return _BOOLEANS[str(value).strip().lower()]
    raise expected("true or false", value)


def as_number(value: object) -> int | float | None:
    """A finite number, which stays an integer if it was written as one. None for anything else."""
    if isinstance(value, str | numbers.Real | Decimal) and not isinstance(value, bool):
        with suppress(ValueError, OverflowError):
            if math.isfinite(float(value)):
                with suppress(ValueError):
                    return int(str(value))
                return float(value)
    return None


def number(value: object) -> int | float:
    if (result := as_number(value)) is None:
        raise expected("a finite number, such as 3, 0.5 or 1e-5", value)
    return result


def real(low: float = -math.inf, high: float = math.inf) -> Reader[float]:
    def read(value: object) -> float:
        if not low <= (result := float(number(value))) <= high:
            raise expected(f"a number from {low:g} to {high:g}", value)
        return result

    return read


def whole(low: int = 0, high: int = MAX_WHOLE) -> Reader[int]:
    def read(value: object) -> int:
        result = as_number(value)
        if result is not None and low <= result <= high and result == int(result):
            return int(result)
        bounds = f"of {low} or more" if high == MAX_WHOLE else f"from {low} to {high}"
        raise expected(f"a whole number {bounds}", value)

    return read


def duration(value: object) -> float:
    """Reads a duration such as `90s` or `1h30m`. Returns seconds."""
    with suppress(Invalid, KeyError, ValueError):
        amount = value.total_seconds() if isinstance(value, timedelta) else value
        if (written := _short_text(value)) and not _DURATION_PART.sub("", written):
            parts = _DURATION_PART.findall(written)
            amount = sum(float(count) * _SECONDS[unit] for count, unit in parts)
        if (seconds := number(amount)) >= 0:
            return float(seconds)
    raise expected("seconds, or a duration such as 90s, 30m, 1h30m or 2d", value)


def size(value: object) -> int:
    """Reads a size such as `500MB` or `8GiB`. Returns bytes."""
    with suppress(Invalid, ValueError):
        amount = value
        if match := _SIZE.fullmatch(_short_text(value)):
            count, prefix, binary = match.groups()
            power = " kmgt".index(prefix or " ")
            amount = int(Decimal(str(float(count))) * (1024 if binary else 1000) ** power)
        return whole(1)(amount)
    raise expected("bytes, or a size such as 500MB or 8GiB", value)


def show_size(size: float, style: Literal["exact", "compact", "decimal"] = "exact") -> str:
    """Bytes for a person: `2.00 GiB` as torch writes it, `2.0GiB` for a table, or `2.1 GB`."""
    base, suffix = (1000, "B") if style == "decimal" else (1024, "iB")
    power = 0
    while size >= (base if style == "exact" else 1000) and power < 6:
        size, power = size / base, power + 1
    if not power:
        return f"{size:.0f}B" if style == "compact" else f"{size:.0f} bytes"
    unit = ("kMGTPE" if style == "decimal" else "KMGTPE")[power - 1] + suffix
    decimals = 2 if style == "exact" else int(power >= 3)
    return f"{size:.{decimals}f}{'' if style == 'compact' else ' '}{unit}"


def _short_text(value: object) -> str:
    return value.strip().lower() if isinstance(value, str) and len(value) < 100 else ""


def word(*words: str, aliases: Mapping[str, str] = {}) -> Reader[str]:
    """One of the words, in any case."""

    def read(value: object) -> str:
        if not isinstance(value, str):
            raise expected(f"one of {', '.join(words)}", value)
        lowercase = value.strip().lower()
        if (result := aliases.get(lowercase, lowercase)) not in words:
            raise Invalid(f"unknown value {shown(value)}; {suggestion(lowercase, words)}")
        return result

    return read


def either(keyword: str, reader: Reader[T]) -> Reader[T | str]:
    """The keyword, or else what the reader takes."""

    def read(value: object) -> T | str:
        if is_word(value, keyword):
            return keyword
        try:
            return reader(value)
        except Invalid as invalid:
            path, message, _ = invalid.mistakes[0]
            if path:
                raise
            raise Invalid(message.replace("must be", f"must be `{keyword}` or", 1)) from None

    return read


def several(reader: Reader[T]) -> Reader[tuple[T, ...]]:
    """A list, or one item by itself."""

    def read(value: object) -> tuple[T, ...]:
        if not isinstance(value, list | tuple | range):
            return (reader(value),)
        mistakes, items = Mistakes(), []
        for index, item in enumerate(value):
            with mistakes.under(index):
                items.append(reader(item))
        mistakes.raise_if_any()
        return tuple(items)

    return read


def mapping(reader: Reader[T]) -> Reader[dict[str, T]]:
    """Names of the user's choosing, each with a value that the reader takes."""

    def read(value: object) -> dict[str, T]:
        if not isinstance(value, Mapping):
            raise Invalid("must be a mapping, such as {name: value}")
        mistakes, entries = Mistakes(), {}
        for name, entry in value.items():
            with mistakes.under(str(name)):
                if not isinstance(name, str) or not name:
                    raise Invalid(f"a name must be text that is not empty (got {shown(name)})")
                entries[name] = reader(entry)
        mistakes.raise_if_any()
        return entries

    return read


def fields(
    value: Mapping[Any, Any],
    readers: Mapping[str, Reader[Any]],
    mistakes: Mistakes | None = None,
    *,
    required: tuple[str, ...] = (),
    hints: Mapping[str, str] = {},
) -> dict[str, Any]:
    """Known keys, each with its own reader. A null counts as left out.

    With `mistakes`, it adds to them in place of raising, and returns the keys that could be read.
    """
    found, result = Mistakes() if mistakes is None else mistakes, {}
    for key, entry in value.items():
        with found.under(str(key)):
            if key not in readers:
                raise Invalid(f"unknown key; {hints.get(key) or suggestion(str(key), readers)}")
            if entry is not None:
                result[key] = readers[key](entry)
    for key in required:
        if value.get(key) is None:
            found.add((), f"`{key}` is missing; add it")
    if mistakes is None:
        found.raise_if_any()
    return result


def named(value: object) -> Mapping[Any, Any]:
    """A bare name is short for `{name: ...}`."""
    return value if isinstance(value, Mapping) else {"name": value}


def data(value: Any, depth: int = 0) -> Any:
    """A value that comes back from JSON as it went in."""
    if type(value).__module__ == "numpy" and hasattr(value, "tolist"):
        value = value.tolist()
    if value is None or isinstance(value, bool | int | float | str):
        return value
    if depth < MAX_DEPTH and isinstance(value, list | tuple):
        return [data(item, depth + 1) for item in value]
    if depth < MAX_DEPTH and isinstance(value, Mapping) and all(type(k) is str for k in value):
        return {key: data(item, depth + 1) for key, item in value.items()}
    raise Invalid(
        f"{shown(value)} cannot be stored; use numbers, text, true, false, null, and lists or"
        " mappings of them, and look other objects up by name in the objective"
    )
