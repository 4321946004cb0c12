"""What a parcel calls, as it is unpickled, to rebuild things that pickle alone cannot."""

from __future__ import annotations

import functools
import importlib.machinery
import importlib.util
import pickle
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any


def module_named(name: str) -> ModuleType:
    """An empty module in place of one that cannot be imported. The parcel then fills it."""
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

    def __reduce__(self) -> tuple[Any, tuple[str, bytes]]:
        return type(self), (self._name, self._pickled)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._study, name)

    @functools.cached_property
    def _study(self) -> Any:
        from sweeper_workers.trial.trial import current_trial

        trial = current_trial()
        if trial and trial.study.study_name == self._name:
            return trial.study
        return pickle.loads(self._pickled)
