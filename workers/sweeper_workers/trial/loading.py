"""Loads the objective: by importing it, or from the pickle that the coordinator packed."""

from __future__ import annotations

import functools
import importlib
import importlib.machinery
import importlib.util
import mmap
import pickle
import struct
import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from types import CodeType, ModuleType
from typing import Any, BinaryIO

from sweeper_workers.protocol.job import HYDRA_APPLICATION, Pickled, Reference

PICKLE_VARIABLE = "SWEEPER_OBJECTIVE_PICKLE"
_ALIGNMENT = 64


@dataclass
class Loaded:
    call: Callable[[Any], Any]
    namespace: dict[str, Any]
    """The objective's globals."""


def load(objective: Reference | Pickled) -> Loaded:
    if isinstance(objective, Pickled):
        function, arguments = _adopt_script(objective.path)
    else:
        function = _resolve(objective)
        _, arguments = unpack(objective.arguments) if objective.arguments else (None, {})
    if not callable(function):
        raise TypeError(f"the objective must be a function, not {type(function).__name__}")
    return Loaded(functools.partial(function, **arguments), globals_of(function))


def innermost(objective: Any) -> Any:
    """The function behind partials, methods, decorators and callable objects."""
    for _ in range(100):
        if isinstance(objective, functools.partial):
            objective = objective.func
        elif inner := getattr(objective, "__wrapped__", getattr(objective, "__func__", None)):
            objective = inner
        elif not hasattr(objective, "__code__") and hasattr(type(objective).__call__, "__code__"):
            objective = type(objective).__call__
        else:
            break
    return objective


def globals_of(objective: Any) -> dict[str, Any]:
    namespace: dict[str, Any] = getattr(innermost(objective), "__globals__", {})
    return namespace


def _resolve(reference: Reference) -> Any:
    if reference.attribute == HYDRA_APPLICATION:
        from sweeper_workers.trial.hydra_app import run_application  # Hydra is optional.

        return functools.partial(run_application, reference)
    module = (
        _import_file(reference) if reference.file else importlib.import_module(reference.module)
    )
    try:
        return functools.reduce(getattr, reference.attribute.split("."), module)
    except AttributeError:
        defined = [
            name
            for name, value in vars(module).items()
            if callable(value) and getattr(value, "__module__", None) == module.__name__
        ]
        raise AttributeError(
            f"{reference.file or reference.module} has no `{reference.attribute}`; "
            f"it defines: {', '.join(defined) or 'no function'}"
        ) from None


def _import_file(reference: Reference) -> ModuleType:
    assert reference.file
    name = reference.module
    if loaded := sys.modules.get(name):
        if getattr(loaded, "__file__", None) == reference.file:
            return loaded
        name = f"{name}_objective"  # The file is named like a module that is in use.
    loader = importlib.machinery.SourceFileLoader(name, reference.file)
    spec = importlib.util.spec_from_file_location(name, reference.file, loader=loader)
    assert spec
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    # Cached bytecode would miss an edit that kept the file's size and its second.
    exec(_compiled(Path(reference.file).read_bytes(), reference.file), vars(module))
    return module


def compile_ahead(objective: object) -> None:
    """This runs none of the user's code, and its result is used only if the file stays as it is."""
    if isinstance(objective, Reference) and objective.file:
        _compiled(Path(objective.file).read_bytes(), objective.file)


@functools.lru_cache(maxsize=1)
def _compiled(source: bytes, file: str) -> CodeType:
    return compile(source, file, "exec", dont_inherit=True)


def _adopt_script(path: str) -> tuple[Any, dict[str, Any]]:
    """Unpack the pickle, and have this process's spawned children do the same.

    They would otherwise run the script again: but a notebook has no file, a script may have no
    guard, and what it defines under one would be missing.
    """
    contents = unpack(path)
    spec = importlib.machinery.ModuleSpec("sweeper_workers.trial.main_again", None)
    sys.modules["__main__"].__spec__ = spec
    return contents


_script_globals: dict[str, Any] = {}


def script_globals() -> dict[str, Any]:
    """What the functions of the user's script get as their globals when they are unpickled."""
    return _script_globals


def unpack(path: str, namespace: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
    """Put what the script defined into `namespace`. Returns the objective and its arguments."""
    global _script_globals
    _script_globals = vars(sys.modules["__main__"]) if namespace is None else namespace
    with open(path, "rb") as file:
        # Arrays are views of this private mapping: shared by all trials until one writes.
        mapping = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY)
    pickles, *buffers = _parts(memoryview(mapping))
    mapping.seek(_ALIGNMENT)
    unpickler = pickle.Unpickler(mapping, buffers=buffers)
    objective, arguments = unpickler.load()
    try:
        while mapping.tell() < _ALIGNMENT + len(pickles):
            home, name, value = unpickler.load()
            home[name] = value
    except Exception as error:  # The objective may well have no use for the rest.
        print(f"sweeper: not all that the script defines was loaded: {error!r}", file=sys.stderr)
    return objective, arguments


def _parts(view: memoryview) -> Iterator[memoryview]:
    position = 0
    while position < len(view):
        (size,) = struct.unpack_from("<Q", view, position)
        yield view[position + _ALIGNMENT : position + _ALIGNMENT + size]
        position += _ALIGNMENT + size + -size % _ALIGNMENT


def write_parts(file: BinaryIO, parts: Sequence[memoryview]) -> None:
    """The pickles, then their out-of-band buffers, each aligned behind its size."""
    for part in parts:
        file.write(struct.pack("<Q", part.nbytes).ljust(_ALIGNMENT, b"\0"))
        file.write(part)
        file.write(bytes(-part.nbytes % _ALIGNMENT))


# What a pickle calls, as it is unpickled, to rebuild things that pickle alone cannot.


def module_named(name: str) -> ModuleType:
    """An empty module in place of one that cannot be imported. The pickle then fills it."""
    if name == "__mp_main__":
        name = "__main__"
    if name not in sys.modules:
        spec = importlib.machinery.ModuleSpec(name, None)
        module = sys.modules[name] = importlib.util.module_from_spec(spec)
        parent, _, child = name.rpartition(".")
        if parent in sys.modules:
            setattr(sys.modules[parent], child, module)
    return sys.modules[name]


def named_class(qualified_name: str, make: Callable[..., type], arguments: Any) -> type:
    """cloudpickle forgets that one class is inside another, and pickle then cannot find it."""
    made = make(*arguments)
    made.__qualname__ = qualified_name
    return made


def cached_function(function: Callable[..., Any], parameters: dict[str, Any]) -> Any:
    return functools.lru_cache(**parameters)(function)


def storage(torch: Any, memory: memoryview) -> Any:
    return torch.frombuffer(memory, dtype=torch.uint8).untyped_storage()


def typed_storage(kind: Any, untyped: Any, dtype: Any) -> Any:
    return kind(wrap_storage=untyped, dtype=dtype, _internal=True)


class StudyByName:
    """A study that the objective refers to: the live one if it is being swept, or else a copy."""

    def __init__(self, name: str, pickled: bytes) -> None:
        self._name, self._pickled = name, pickled

    def __reduce__(self) -> tuple[Any, tuple[bytes]]:
        """A backup must hold the study as it is now, and not as it was when the sweep began."""
        return pickle.loads, (pickle.dumps(self._study),)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._study, name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name.startswith("_"):
            super().__setattr__(name, value)
        else:
            setattr(self._study, name, value)

    @property  # type: ignore[misc]
    def __class__(self) -> Any:
        """Optuna's artifacts and plots ask `isinstance` whether they were given a study."""
        return importlib.import_module("optuna").Study

    @functools.cached_property
    def _study(self) -> Any:
        from sweeper_workers.trial.trial import current_trial

        trial = current_trial()
        if trial and trial.study.study_name == self._name:
            return trial.study
        return pickle.loads(self._pickled)
