"""`carry_globals`: a script's own values go into each trial, come back, and survive a resume."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from sweeper.objective.globals import CarriedGlobals
from sweeper.study import internals
from sweeper.study.opening import OpenStudy


class Carrier:
    def __init__(self, carried: CarriedGlobals, opened: OpenStudy) -> None:
        self._carried = carried
        self._study = opened.study
        self._key = f"sweeper:globals:{opened.owner}"
        self._stored = internals.system_attrs(self._study).get(self._key, {})
        self._write(self._stored)

    def read(self) -> dict[str, Any]:
        return self._carried.read()

    def take_back(self, values: Mapping[str, Any]) -> None:
        self._write(values)
        self.store()

    def store(self) -> None:
        if (values := self.read()) != self._stored:
            internals.set_system_attr(self._study, self._key, values)
            self._stored = values

    def _write(self, values: Mapping[str, Any]) -> None:
        self._carried.write({name: values[name] for name in self.read().keys() & values.keys()})
