"""Tells a W&B sweep file from a config, and reads it by W&B's version of YAML."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from sweeper.config.document import Document
from sweeper.config.mistakes import KeyPath

TELLING_KEYS = ("method", "parameters", "program", "run_cap", "early_terminate")


def as_sweep_file(document: Document) -> Document | None:
    """The document as W&B reads it, or None if it is a config of Sweeper's own."""
    root: KeyPath = ("sweep",) if _is_sweep(document.values.get("sweep")) else ()
    values = document.values["sweep"] if root else document.values
    if not _is_sweep(values):
        return None
    lines = {path[len(root) :]: line for path, line in document.lines.items() if path != root}
    if "parameters" in values:
        path = (*root, "parameters")
        values = values | {"parameters": _with_truths(values["parameters"], path, document)}
    return replace(document, values=values, lines=lines)


def _is_sweep(values: object) -> bool:
    if not isinstance(values, Mapping) or values.keys() & {"objective", "space"}:
        return False
    return len(values.keys() & {*TELLING_KEYS}) >= 2


def _with_truths(value: Any, path: KeyPath, document: Document) -> Any:
    if isinstance(value, dict):
        return {key: _with_truths(each, (*path, key), document) for key, each in value.items()}
    if isinstance(value, list):
        return [_with_truths(each, (*path, at), document) for at, each in enumerate(value)]
    return document.old_truths.get(path, value)
