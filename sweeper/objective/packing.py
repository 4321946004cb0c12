"""Packs an objective that is a Python object into the file that each trial loads.

If it cannot be pickled, the error names the variable that is in the way.
"""

from __future__ import annotations

import functools
import importlib
import io
import linecache
import os
import reprlib
import sys
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from types import FunctionType, MethodType
from typing import Any

from sweeper.errors import ConfigError
from sweeper.objective import bytecode
from sweeper.objective.pickler import Call, Namespace, ObjectivePickler, Unsendable, why_unsendable
from sweeper.objective.source import SCRIPT, goes_by_value
from sweeper_workers.libraries import is_library_file
from sweeper_workers.trial import loading

Definition = tuple[Any, str, Any]
"""A dictionary of the trial's, a key, and the value to put there."""

_MODULE_ATTRIBUTES = ("__file__", "__doc__", "__package__", "__path__")
_OF_IPYTHON = ("In", "Out", "get_ipython", "exit", "quit", "open")
_MAX_DEPTH = 30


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
        raise ConfigError(_explain_failure(objective, arguments, script, error)) from None
    for definition in _Definitions(pickler, objective):
        pickler.dump(definition)
    with path.open("wb") as file:
        loading.write_parts(file, [stream.getbuffer(), *(b.raw() for b in pickler.buffers)])


def _imports_its_module(objective: Any) -> bool:
    """Whether a trial imports the objective's module.

    If so, a lambda or closure from that module must share its globals, and not have a copy.
    """
    name = loading.globals_of(objective).get("__name__")
    if name not in sys.modules or goes_by_value(name):
        return False
    return any(
        "<" not in function.__qualname__ for function in bytecode.functions_reached(objective)
    )


class _Definitions:
    """The globals and source lines that a trial may need although cloudpickle does not send them.

    A definition is left out if it cannot be pickled. Those least likely to fail in the trial come
    first.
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
        """The source for tracebacks and `inspect`, as the file may change or not exist."""
        cache = Call(getattr, linecache, "cache")
        for file in dict.fromkeys(f.__code__.co_filename for f in self._functions()):
            if not is_library_file(file) and (lines := linecache.getlines(file)):
                yield cache, file, (sum(map(len, lines)), None, lines, file)

    def _set_after_import(self) -> Iterator[Definition]:
        """The globals that the module's functions have set, which a fresh import would lack."""
        if not _imports_its_module(self._objective):
            return
        home = loading.globals_of(self._objective)
        reached = bytecode.functions_reached(self._objective)
        own = [f for f in home.values() if type(f) is FunctionType and f.__globals__ is home]
        assigned = {name for f in own for name in bytecode.globals_assigned(f.__code__)}
        read = [name for f in reached for name in bytecode.globals_read(f.__code__)]
        yield from self._offer(home, [name for name in read if name in assigned])

    def _wanted(self, namespace: Namespace) -> list[str]:
        codes = [f.__code__ for f in self._functions() if f.__globals__ is namespace]
        items = list(namespace.items())
        names = [*_MODULE_ATTRIBUTES]
        # Pickle finds a class or function by its name, to save it and to load it.
        names += [name for name, value in items if id(value) in self._pickler.by_value]
        names += [name for code in codes for name in bytecode.globals_read(code)]
        names += [name for code in codes for name in bytecode.names_in_queries(code)]
        names += [name for name, value in items if _is_class_of(namespace, value)]
        if id(namespace) in self._pickler.exposed or any(map(bytecode.looks_up_names, codes)):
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
        """The objects already sent, so that probing a definition does not pickle them again."""
        return self._pickler.by_value.keys() | {
            id(function.__globals__.get(name))
            for function in self._functions()
            for name in bytecode.globals_loaded(function.__code__)
        }

    def _functions(self) -> list[FunctionType]:
        return [value for value in self._pickler.by_value.values() if type(value) is FunctionType]


def _is_class_of(namespace: Namespace, value: Any) -> bool:
    return issubclass(type(value), type) and value.__module__ == namespace.get("__name__")


def _is_the_interpreters(name: str, namespace: Namespace) -> bool:
    """IPython keeps its history, and every result that it has shown, among the user's globals."""
    of_ipython = name.startswith("_") or name in _OF_IPYTHON
    return name.startswith("__") or ("get_ipython" in namespace and of_ipython)


@dataclass(frozen=True)
class _Suspect:
    """A value that may be the one that cannot be pickled, with its name in the user's code."""

    value: Any
    name: str
    user: FunctionType | None = None
    """The function that refers to it."""

    def part(self, suffix: str, value: Any) -> _Suspect:
        return replace(self, value=value, name=self.name + suffix)


def _explain_failure(
    objective: Any, arguments: Mapping[str, Any], script: Namespace, error: Exception
) -> str:
    """Follow the references that cannot be pickled down to the last, and describe that one."""
    culprit = _Suspect(objective, "objective")
    suspects = iter([culprit, *_entries(_Suspect(arguments, "objective_args"))])
    # Whatever refers back to an object on the path would fail too, through no fault of its own.
    path: set[int] = set()
    for _ in range(_MAX_DEPTH):
        errors = ((s, why_unsendable(s.value, script, path)) for s in suspects)
        if not (failing := next(((s, why) for s, why in errors if why), None)):
            break
        culprit, error = failing
        path.add(id(culprit.value))
        suspects = _parts(culprit)
    return _message(culprit, error)


def _message(culprit: _Suspect, error: Exception) -> str:
    kind = type(culprit.value)
    if isinstance(error, Unsendable):
        what, fix = error.what, error.fix
    else:
        what = f"of type {kind.__name__}, which cannot be pickled ({error})"
        what = "a lock" if kind.__name__.lower() in ("lock", "rlock", "semlock") else what
        fix = "Create it inside the objective, or in a module that the objective imports"
    used = ""
    if culprit.user:
        code = culprit.user.__code__
        place = f"{os.path.basename(code.co_filename)}:{code.co_firstlineno}"
        used = f", which {code.co_name} ({place}) uses,"
    return f"the objective cannot be sent to the trials: `{culprit.name}`{used} is {what}. {fix}."


def _parts(suspect: _Suspect) -> Iterator[_Suspect]:
    value = suspect.value
    if isinstance(value, FunctionType) and _is_a_librarys_wrapper(value):
        yield replace(suspect, value=vars(value)["__wrapped__"])
        return
    if isinstance(value, FunctionType):
        yield from (_Suspect(part, name, value) for name, part in _variables(value).items())
    elif isinstance(value, MethodType):
        yield _Suspect(value.__self__, "self", getattr(value, "__func__", None))
        yield replace(suspect, value=value.__func__)
    elif isinstance(value, functools.partial):
        yield replace(suspect, value=value.func)
        yield from _entries(suspect.part(".args", value.args))
        yield from _entries(suspect.part(".keywords", value.keywords))
    elif isinstance(value, staticmethod | classmethod):
        yield replace(suspect, value=value.__func__)
    elif isinstance(value, type):
        yield from (_Suspect(base, base.__name__) for base in value.__bases__)
    else:
        yield _Suspect(type(value), type(value).__name__)
        yield from _entries(suspect)
    for name, part in getattr(value, "__dict__", {}).items():
        if name != "_abc_impl":  # cloudpickle sends this in its own way.
            yield suspect.part(f".{name}", part)


def _is_a_librarys_wrapper(function: FunctionType) -> bool:
    """Whether it is a library's decorator, whose variables would mean nothing to the user."""
    return "__wrapped__" in vars(function) and is_library_file(function.__code__.co_filename)


def _variables(function: FunctionType) -> dict[str, Any]:
    code, namespace = function.__code__, function.__globals__
    names = (*bytecode.globals_read(code), *bytecode.globals_assigned(code))
    parameters = reversed(code.co_varnames[: code.co_argcount])
    defaults = dict(zip(parameters, reversed(function.__defaults__ or ()), strict=False))
    used = {name: namespace[name] for name in names if name in namespace}
    return used | bytecode.closure_of(function) | defaults | (function.__kwdefaults__ or {})


def _entries(suspect: _Suspect) -> Iterator[_Suspect]:
    items: Any = ()
    if isinstance(suspect.value, dict):
        items = suspect.value.items()
    elif isinstance(suspect.value, list | tuple):
        items = enumerate(suspect.value)
    for key, item in items:
        if not isinstance(item, str | bytes | int | float):
            yield suspect.part(f"[{reprlib.repr(key)}]", item)
