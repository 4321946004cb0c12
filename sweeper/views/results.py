"""Results as plain values, for `sweep status --json` and the files."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

from sweeper.study.snapshot import TrialSnapshot


def jsonable(value: Any) -> Any:
    """What JSON has no form for, such as NaN or a class among the choices, becomes a string."""
    if isinstance(value, Mapping):
        return {str(key): jsonable(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [jsonable(item) for item in value]
    if isinstance(value, float):
        return value if math.isfinite(value) else str(value)
    return value if value is None or isinstance(value, int | str) else str(value)


def attributes_of(trial: TrialSnapshot) -> dict[str, Any]:
    """The user's own, without those that repeat the outcome for optuna-dashboard."""
    return {k: value for k, value in trial.user_attrs.items() if not k.startswith("sweeper_")}


def result_json(trial: TrialSnapshot) -> Any:
    return jsonable({"number": trial.number, "values": trial.values, "params": trial.params})
