"""Finds the variable that keeps an objective from being sent."""

from __future__ import annotations

import functools
import os
import reprlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from types import FunctionType, MethodType
from typing import Any

from sweeper.objective import reach
from sweeper.objective.pickler import Namespace, why_unsendable
from sweeper.objective.reducers import Unsendable
from sweeper_workers.libraries import is_library_file

_MAX_DEPTH = 30


@dataclass(frozen=True)
class _Suspect:
    value: Any
    name: str
    user: FunctionType | None = None
    """The function that refers to it."""

    def part(self, suffix: str, value: Any) -> _Suspect:
        return replace(self, value=value, name=self.name + suffix)


def explain(
    objective: Any, arguments: Mapping[str, Any], script: Namespace, error: Exception
) -> str:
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
    """Its own variables would mean nothing to the user."""
    return "__wrapped__" in vars(function) and is_library_file(function.__code__.co_filename)


def _variables(function: FunctionType) -> dict[str, Any]:
    code, namespace = function.__code__, function.__globals__
    names = (*reach.globals_read(code), *reach.globals_assigned(code))
    parameters = reversed(code.co_varnames[: code.co_argcount])
    defaults = dict(zip(parameters, reversed(function.__defaults__ or ()), strict=False))
    used = {name: namespace[name] for name in names if name in namespace}
    return used | reach.closure_of(function) | defaults | (function.__kwdefaults__ or {})


def _entries(suspect: _Suspect) -> Iterator[_Suspect]:
    items: Any = ()
    if isinstance(suspect.value, dict):
        items = suspect.value.items()
    elif isinstance(suspect.value, list | tuple):
        items = enumerate(suspect.value)
    for key, item in items:
        if not isinstance(item, str | bytes | int | float):
            yield suspect.part(f"[{reprlib.repr(key)}]", item)
