"""Settings that have been read one by one, and are yet to be checked against each other."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any

from sweeper.config.readers import Invalid, KeyPath, Mistakes, closest, suggestion
from sweeper.config.settings import Settings
from sweeper.config.space import Dimension
from sweeper.config.space_readers import link_conditions
from sweeper.config.wandb_parameters import read_any_dimension


class Draft:
    """What the rules look at, and where they put what they find.

    A key that could not be read has its default here, so no rule may blame other keys for that.
    """

    def __init__(self, settings: Settings, values: Mapping[str, Any], mistakes: Mistakes) -> None:
        self.mistakes = mistakes
        self.add = mistakes.add
        self.remarks: list[str] = []
        """Warnings that the rules came upon."""
        self.unread = {mistake.path[0] for mistake in mistakes}
        self._values = values
        self.parameters = self.names_under("space")
        self.space = self._readable_space()
        self.settings = settings.but(space=self.space)

    def names_under(self, key: str) -> list[str]:
        """All that the user has listed there, even those with a mistake."""
        entries = self._values.get(key)
        names = entries if isinstance(entries, Mapping) else ()
        return [name for name in names if isinstance(name, str)]

    def has_mistake(self, key: str) -> bool:
        """Whether the key, or a likely misspelling of it, could not be read."""
        return any(closest(str(each), Settings.model_fields) == key for each in self.unread)

    def unknown_parameter(self, path: KeyPath | str, name: str) -> None:
        if not self.has_mistake("space") or self.parameters:
            self.add(path, f"`{name}` is not in `space`; {suggestion(name, self.parameters)}")

    def _readable_space(self) -> dict[str, Dimension]:
        """A bad dimension or condition is dropped, so that it hides no mistake of the others."""
        space = {}
        for name in self.parameters:
            with suppress(Invalid):
                space[name] = read_any_dimension(self._values["space"][name])
        unread = {*self.parameters} - space.keys()
        for name, each in space.items():
            space[name] = replace(
                each, when={p: v for p, v in each.when.items() if p not in unread}
            )
        with self.mistakes.under("space"):
            return link_conditions(space)
        return {name: replace(each, when={}) for name, each in space.items()}
