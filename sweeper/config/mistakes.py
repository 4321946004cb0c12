"""What is wrong with a config and where, gathered so that all of it can be said at once."""

from __future__ import annotations

import difflib
import reprlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

KeyPath = tuple[str | int, ...]


class Mistake(NamedTuple):
    path: KeyPath
    message: str
    line: int | None = None
    """Only where the path does not tell, as for a key that appears twice."""


class Invalid(Exception):
    """A value has mistakes. Their paths start at that value."""

    def __init__(self, *mistakes: Mistake | str) -> None:
        super().__init__(*mistakes)
        self.mistakes = [Mistake((), each) if isinstance(each, str) else each for each in mistakes]


class Mistakes(list[Mistake]):
    def add(self, path: KeyPath, message: str) -> None:
        self.append(Mistake(path, message))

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
    """One line that cannot steer a terminal."""
    return "".join(each if each.isprintable() else ascii(each)[1:-1] for each in text)


def spelled(path: KeyPath) -> str:
    """A path as `--set` takes it."""
    return ".".join(str(step)[:80] for step in path)
