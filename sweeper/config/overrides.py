"""Puts a value at a dotted key, such as `space.lr.high`."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from sweeper.config.mistakes import Invalid, KeyPath
from sweeper.config.readers import MAX_DEPTH
from sweeper.config.space import RANGE_KEYS, Dimension

_DEFAULT_NAMES: dict[KeyPath, str] = {("sampler",): "tpe", ("pruner",): "median"}
_NAMED = ("sampler", "pruner", "metric", "track")
_FLAT = ("env", "fallbacks", "enqueue")


def override(values: Mapping[str, Any], key: str, value: Any) -> tuple[dict[str, Any], KeyPath]:
    """A copy of the values with the key set, and the path that the key stood for."""
    parts = key.split(".")
    if not all(parts) or len(parts) > MAX_DEPTH:
        raise Invalid("is not a key; write one such as `n_trials` or `space.lr.high`")
    return _put(values, parts, value, ())


def _put(container: Any, parts: list[str], value: Any, path: KeyPath) -> tuple[Any, KeyPath]:
    if not parts:
        return value, path
    container = _opened(container, path)
    step: str | int
    if isinstance(container, dict):
        length = _name_length(container, parts, path)
        step, parts = ".".join(parts[:length]), parts[length:]
        inner = container.get(step)
    elif parts[0] in map(str, range(len(container))):
        step, parts = int(parts[0]), parts[1:]
        inner = container[step]
    elif len(container) == 1 and path[0] in _NAMED:
        step, inner = 0, container[0]
    else:
        raise Invalid(f"`{path[-1]}` is a list with no item `{parts[0]}`; set it whole")
    container[step], path = _put(inner, parts, value, (*path, step))
    return container, path


def _opened(container: Any, path: KeyPath) -> Any:
    """A copy that can take a key, with short forms written out."""
    if isinstance(container, Dimension):
        container = container.to_plain()
    if container is None:
        container = _DEFAULT_NAMES.get(path, {})
    if isinstance(container, Mapping):
        return dict(container)
    if isinstance(container, list | tuple):
        return list(container)
    if isinstance(container, str) and path[0] in _NAMED:
        return {"name": container}
    raise Invalid(f"`{path[-1]}` has no keys of its own; set it whole")


def _name_length(container: Mapping[str, Any], parts: list[str], path: KeyPath) -> int:
    """How many of the parts make the next name, since names may hold dots themselves."""
    if path and path[0] in _FLAT:
        return len(parts)
    if path == ("space",):
        is_field = len(parts) > 1 and (parts[-1] in RANGE_KEYS or ".".join(parts[:-1]) in container)
        return len(parts) - (is_field and ".".join(parts) not in container)
    lengths = range(len(parts), 0, -1)
    return next((length for length in lengths if ".".join(parts[:length]) in container), 1)
