"""Packs an objective that is a Python object into the parcel that each trial loads."""

from __future__ import annotations

import importlib
import io
import linecache
import sys
from collections.abc import Iterator, Mapping
from pathlib import Path
from types import FunctionType
from typing import Any

from sweeper.errors import ConfigError
from sweeper.objective import blame, reach
from sweeper.objective.modules import SCRIPT, goes_by_value
from sweeper.objective.pickler import Call, Namespace, ObjectivePickler, why_unsendable
from sweeper_workers.libraries import is_library_file
from sweeper_workers.trial import loading

Definition = tuple[Any, str, Any]
"""A dictionary of the trial's, a key, and the value to put there."""

_MODULE_ATTRIBUTES = ("__file__", "__doc__", "__package__", "__path__")


def pack(objective: Any, arguments: Mapping[str, Any], path: Path) -> None:
    """Write the objective and its arguments, and then the definitions that go with them."""
    home = loading.globals_of(objective)
    script = home if home.get("__name__") in SCRIPT else vars(sys.modules["__main__"])
    stream = io.BytesIO()
    pickler = ObjectivePickler(stream, script)
    if _imports_its_module(objective):
        pickler.link(home, Call(vars, Call(importlib.import_module, home["__name__"])))
    try:
        pickler.dump((objective, dict(arguments)))
    except Exception as error:
        raise ConfigError(blame.explain(objective, arguments, script, error)) from None
    for definition in _Definitions(pickler, objective):
        pickler.dump(definition)
    with path.open("wb") as file:
        loading.write_parcel(file, [stream.getbuffer(), *(b.raw() for b in pickler.buffers)])


def _imports_its_module(objective: Any) -> bool:
    """Then a lambda or closure of that module must share its globals, and not have a copy."""
    name = loading.globals_of(objective).get("__name__")
    if name not in sys.modules or goes_by_value(name):
        return False
    return any("<" not in function.__qualname__ for function in reach.functions_reached(objective))


class _Definitions:
    """What a trial may need although no function names it.

    Each is left out if it cannot be sent. The least likely to fail in the trial come first.
    """

    def __init__(self, pickler: ObjectivePickler, objective: Any) -> None:
        self._pickler = pickler
        self._objective = objective
        self._offered: set[tuple[int, str]] = set()

    def __iter__(self) -> Iterator[Definition]:
        yield from self._source_lines()
        yield from self._set_after_import()
        offered = None
        while offered != len(self._offered):  # What one round sends may call for more.
            offered = len(self._offered)
            for namespace in list(self._pickler.namespaces.values()):
                yield from self._offer(namespace, self._wanted(namespace))

    def _source_lines(self) -> Iterator[Definition]:
        """For tracebacks and `inspect`: a notebook has no file, and a script may be edited."""
        cache = Call(getattr, linecache, "cache")
        for file in dict.fromkeys(f.__code__.co_filename for f in self._functions()):
            if not is_library_file(file) and (lines := linecache.getlines(file)):
                yield cache, file, (sum(map(len, lines)), None, lines, file)

    def _set_after_import(self) -> Iterator[Definition]:
        """A trial imports the objective's module afresh, and never calls its `main` or `setup`."""
        if not _imports_its_module(self._objective):
            return
        home = loading.globals_of(self._objective)
        reached = reach.functions_reached(self._objective)
        own = [f for f in home.values() if type(f) is FunctionType and f.__globals__ is home]
        assigned = {name for f in own for name in reach.globals_assigned(f.__code__)}
        read = [name for f in reached for name in reach.globals_read(f.__code__)]
        yield from self._offer(home, [name for name in read if name in assigned])

    def _wanted(self, namespace: Namespace) -> list[str]:
        codes = [f.__code__ for f in self._functions() if f.__globals__ is namespace]
        items = list(namespace.items())
        names = [*_MODULE_ATTRIBUTES]
        # Pickle finds a class or function by its name, to save it and to load it.
        names += [name for name, value in items if id(value) in self._pickler.by_value]
        names += [name for code in codes for name in reach.globals_read(code)]
        names += [name for code in codes for name in reach.names_in_queries(code)]
        names += [name for name, value in items if _is_class_of(namespace, value)]
        if id(namespace) in self._pickler.exposed or any(map(reach.looks_up_names, codes)):
            names += [name for name, _ in items if not _is_the_interpreters(name, namespace)]
        return names

    def _offer(self, namespace: Namespace, names: list[str]) -> Iterator[Definition]:
        sent = self._ids_sent()
        for name in names:
            if name in namespace and (id(namespace), name) not in self._offered:
                self._offered.add((id(namespace), name))
                if not why_unsendable(namespace[name], self._pickler.script, sent):
                    yield self._pickler.counterpart(namespace), name, namespace[name]

    def _ids_sent(self) -> set[int]:
        """So that large data is not pickled once more for each definition that uses it."""
        return self._pickler.by_value.keys() | {
            id(function.__globals__.get(name))
            for function in self._functions()
            for name in reach.globals_loaded(function.__code__)
        }

    def _functions(self) -> list[FunctionType]:
        return [value for value in self._pickler.by_value.values() if type(value) is FunctionType]


def _is_class_of(namespace: Namespace, value: Any) -> bool:
    return issubclass(type(value), type) and value.__module__ == namespace.get("__name__")


def _is_the_interpreters(name: str, namespace: Namespace) -> bool:
    """IPython keeps its history, and every result that it has shown, among the user's globals."""
    of_ipython = name.startswith("_") or name in (
        "In",
        "Out",
        "get_ipython",
        "exit",
        "quit",
        "open",
    )
    return name.startswith("__") or ("get_ipython" in namespace and of_ipython)
