"""Spells any value of a setting as JSON, for study.json and for comparing two runs."""

from __future__ import annotations

import hashlib
import inspect
import os
import re
from collections.abc import Mapping
from typing import Any

from optuna.pruners import BasePruner
from optuna.samplers import BaseSampler
from optuna.storages import BaseStorage

from sweeper.config.algorithms import Choice
from sweeper.config.expressions import Expression
from sweeper.config.readers import MAX_DEPTH
from sweeper.config.secrets import hide_password
from sweeper.config.setting_readers import BudgetSize
from sweeper.config.space import Dimension

_ADDRESS = re.compile(r"0x[0-9a-fA-F]{6,}")


def plain(value: Any, around: tuple[int, ...] = ()) -> Any:
    """A value as JSON can hold it, the same on every run and with no passwords.

    `around` has the ids of the containers around the value, to stop at one that holds itself.
    """
    if id(value) in around or len(around) > MAX_DEPTH:
        return "..."
    around = (*around, id(value))
    match value:
        case None | bool() | int() | float():
            return value
        case str() | os.PathLike():
            return hide_password(os.fsdecode(value))
        case Expression():
            return value.text
        case BudgetSize() | Choice() | Dimension():
            return value.to_plain()
        case BaseSampler() | BasePruner() | BaseStorage():
            return type(value).__name__
        case Mapping():
            return {str(plain(key)): plain(item, around) for key, item in value.items()}
        case list() | tuple():
            return [plain(item, around) for item in value]
        case set() | frozenset():
            return sorted((plain(item, around) for item in value), key=repr)
    return _description(value)


def _description(value: object) -> str:
    if inspect.isclass(value) or inspect.isfunction(value):
        return f"<{value.__module__}.{value.__qualname__}>"
    try:
        text = _ADDRESS.sub("", repr(value))
    except Exception:
        text = ""
    # A digest shows a change, and unlike the text is short and gives no secret away.
    digest = hashlib.sha256(text.encode(errors="replace")).hexdigest()[:8]
    return f"<{type(value).__qualname__} {digest}>"
