"""Reads a result from the JSON file that `metric.file` names."""

from __future__ import annotations

import contextlib
import json
from pathlib import Path

from sweeper_workers.command.reading.missing_values import MAX_NAMES, MetricNotFound
from sweeper_workers.trial import plain


class MetricFile:
    """Make it before the command starts, so that what the command did not write is known."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._old_state = self._state()
        self.existed = bool(self._old_state)

    def is_unchanged(self) -> bool:
        return self._state() == self._old_state

    def read(self, name: str) -> float:
        path = self.path
        try:
            value = json.loads(path.read_bytes())
        except (OSError, ValueError) as why:
            raise MetricNotFound(f"cannot read {name} from the metric file {path}: {why}") from None
        if isinstance(value, dict):  # Otherwise the file holds the number alone.
            for key in [name] if name in value else name.split("."):
                if not (isinstance(value, dict) and key in value):
                    has = list(value)[:MAX_NAMES] if isinstance(value, dict) else ()
                    names = ", ".join(has) or "nothing there"
                    raise MetricNotFound(f"the metric file {path} has no {name}; it has {names}")
                value = value[key]
        return plain.number(value, f"{name} in {path}")

    def _state(self) -> tuple[int, ...] | None:
        """What changes when the file is written, even with the same content."""
        with contextlib.suppress(OSError):
            status = self.path.stat()
            return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns
        return None
