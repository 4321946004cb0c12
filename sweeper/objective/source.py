"""Which code the objective is: its name, its files, and a hash that shows when it has changed.

All of it is worked out without importing the user's modules.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
import os
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path
from types import CodeType
from typing import Any

from sweeper.objective import bytecode
from sweeper_workers.command.site.sweeper_watch import digest_of
from sweeper_workers.libraries import is_library_file, top_of
from sweeper_workers.protocol.job import Command, Reference
from sweeper_workers.trial.loading import globals_of, innermost

# `python -m` runs these packages only to start the user's code.
_LAUNCHERS = ("accelerate", "deepspeed", "torch")

_SCRIPT_SUFFIXES = (".py", ".sh", ".bash", ".r", ".jl", ".lua", ".pl", ".rb", ".js")

SCRIPT = ("__main__", "__mp_main__")


def identity_of(objective: Any) -> str:
    """A name that stays the same from run to run, such as `__main__:objective`.

    A callable object is named after its class.
    """
    while isinstance(objective, functools.partial):
        objective = objective.func
    named = objective if hasattr(objective, "__qualname__") else type(objective)
    return f"{getattr(named, '__module__', None) or '__main__'}:{named.__qualname__}"


def own_packages(objective: Any | Reference | Command) -> tuple[str, ...]:
    """The objective's top-level package, which is the user's code even if it is installed."""
    if isinstance(objective, Command):
        modules = _modules_run_by(objective)
    elif isinstance(objective, Reference):
        modules = [] if objective.file else [objective.module]
    else:
        modules = [identity_of(objective).partition(":")[0]]
    return tuple(top_of(module) for module in modules if module not in SCRIPT)


def _modules_run_by(command: Command) -> list[str]:
    named = (after for flag, after in itertools.pairwise(command.arguments) if flag == "-m")
    modules = (name for name in named if all(part.isidentifier() for part in name.split(".")))
    return [module for module in modules if top_of(module) not in _LAUNCHERS][:1]


class Source:
    """Hashes the objective's files, and reads them again only when they have been touched.

    The modules that trials turn out to import count as far as they differ from what was first
    seen of them. So learning of a module leaves the version as it is, and editing it does not.
    """

    def __init__(
        self, objective: Any | Reference | Command, cwd: Path, modules: Mapping[str, str] = {}
    ) -> None:
        self.modules = dict(modules)
        """By its path from `cwd`, the digest that each of the user's modules first had."""
        self.on_learned: Callable[[Mapping[str, str]], None] = lambda modules: None
        self._cwd = cwd
        self._files = _files_of(objective, cwd)
        self._stamps: list[tuple[int, ...] | None] = []
        self._version: str | None = None
        self._code: list[bytes] = []
        if not self._files and not isinstance(objective, Reference | Command):
            self._code = sorted(map(_fingerprint, _code_of(objective)))
            self._version = _digest(self._code)

    def learn(self, modules: Mapping[str, str]) -> None:
        known = {*self.modules, *(os.path.relpath(file, self._cwd) for file in self._files)}
        named = {os.path.relpath(path, self._cwd): digest for path, digest in modules.items()}
        if new := {path: digest for path, digest in named.items() if path not in known}:
            self.modules |= new
            self.on_learned(self.modules)

    def version(self) -> str | None:
        """A short hash of what the next attempt would run, or None if that cannot be read."""
        modules = {self._cwd / path: first for path, first in sorted(self.modules.items())}
        if (stamps := [_stamp(file) for file in (*self._files, *modules)]) != self._stamps:
            self._stamps = stamps
            now = {file: digest_of(_contents(file)) for file in modules}
            edits = (now[file].encode() for file, first in modules.items() if now[file] != first)
            self._version = _digest((*self._code, *map(_contents, self._files), *edits))
        return self._version


def _files_of(objective: Any, cwd: Path) -> list[Path]:
    """The files that trials read. An objective that is sent by value has none."""
    if isinstance(objective, Command):
        scripts = [cwd / a for a in objective.arguments if a.lower().endswith(_SCRIPT_SUFFIXES)]
        names = [f"{name}{end}" for name in _modules_run_by(objective) for end in ("", ".__main__")]
        modules = [file_of(Reference(module=name, attribute=""), cwd) for name in names]
        base_config = [Path(objective.base_config)] if objective.base_config else []
        return [*scripts, *filter(None, modules), *base_config]
    if isinstance(objective, Reference):
        return list(filter(None, [file_of(objective, cwd)]))
    namespace = globals_of(objective)
    is_local = "<" in getattr(innermost(objective), "__qualname__", "")
    if is_local or not namespace.get("__file__") or goes_by_value(namespace["__name__"]):
        return []
    return [cwd / namespace["__file__"]]


def _code_of(objective: Any) -> list[CodeType]:
    functions = bytecode.functions_reached(objective)
    return [code for function in functions for code in bytecode.nested(function.__code__)]


def _fingerprint(code: CodeType) -> bytes:
    """The code without its file and line numbers, which differ each time that a cell is run."""
    constants = [
        sorted(map(repr, constant)) if isinstance(constant, frozenset) else constant
        for constant in code.co_consts
        if not isinstance(constant, CodeType)
    ]
    return code.co_code + ascii((code.co_name, code.co_names, constants)).encode()


def _stamp(file: Path) -> tuple[int, ...] | None:
    with contextlib.suppress(OSError, ValueError):
        status = file.stat()
        return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns
    return None


def _contents(file: Path) -> bytes:
    with contextlib.suppress(OSError, ValueError):
        return file.read_bytes()
    return b""


def _digest(parts: Iterable[bytes]) -> str | None:
    joined = b"".join(parts)
    return digest_of(joined) if joined else None


def file_of(reference: Reference, cwd: Path) -> Path | None:
    if reference.file:
        return cwd / reference.file
    spec = _find(reference.module, [str(cwd), *sys.path])
    return Path(spec.origin) if spec and spec.origin and spec.has_location else None


def goes_by_value(name: str) -> bool:
    """Whether a trial cannot import this loaded module, or would start a sweep by doing so."""
    if name in SCRIPT:
        return True
    if (module := sys.modules.get(name)) is None:
        return False
    parent = name.rpartition(".")[0]
    spec = getattr(module, "__spec__", None)
    if getattr(spec, "_initializing", False) or (parent and goes_by_value(parent)):
        return True
    top = top_of(name)
    if top in sys.stdlib_module_names or is_library_file(_loaded_file(top) or ""):
        return False
    if parent and not _loaded_file(name):
        return False  # Its package created the module, and will do so in the trial too.
    found = _find(name, sys.path)
    return found is None or (found.has_location and not _same(found.origin, _loaded_file(name)))


def _loaded_file(name: str) -> str | None:
    file: str | None = getattr(sys.modules.get(name), "__file__", None)
    return file


def _same(one: str | None, other: str | None) -> bool:
    return bool(one and other and Path(one).resolve() == Path(other).resolve())


def _find(name: str, path: Sequence[str]) -> ModuleSpec | None:
    """Like `importlib.util.find_spec`, but ignores what is loaded and imports no parent."""
    top, *inner = name.split(".")
    finders = (f for f in sys.meta_path if f is not PathFinder and hasattr(f, "find_spec"))
    others = (finder.find_spec(top, None) for finder in finders)
    spec = PathFinder.find_spec(top, list(path)) or next(filter(None, others), None)
    for part in inner:
        if not (spec and spec.submodule_search_locations):
            return None
        spec = PathFinder.find_spec(part, list(spec.submodule_search_locations))
    return spec
