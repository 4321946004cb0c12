"""Hyperparameter sweeps for PyTorch, with a fresh process for every trial."""

# Every trial imports this package too, so its names are loaded only when they are used.

import importlib as _importlib
import os as _os
import typing as _typing

if _typing.TYPE_CHECKING:
    from sweeper.access.reading import load_metrics
    from sweeper.analysis.answer import load_study
    from sweeper.analysis.explanation import explain
    from sweeper.api import Sweeper
    from sweeper.errors import ConfigError, SweeperError, SweepFailed
    from sweeper_workers.trial.trial import Trial

__all__ = [
    "ConfigError",
    "SweepFailed",
    "Sweeper",
    "SweeperError",
    "Trial",
    "current_trial",
    "explain",
    "load_metrics",
    "load_study",
]

_HOMES = {
    "ConfigError": "sweeper.errors",
    "SweepFailed": "sweeper.errors",
    "Sweeper": "sweeper.api",
    "SweeperError": "sweeper.errors",
    "Trial": "sweeper_workers.trial.trial",
    "explain": "sweeper.analysis.explanation",
    "load_metrics": "sweeper.access.reading",
    "load_study": "sweeper.analysis.answer",
}


def current_trial() -> "Trial | None":
    """The live trial, anywhere inside a trial's processes. None outside a sweep."""
    if "SWEEPER_TRIAL" not in _os.environ:
        return None
    from sweeper_workers.trial import trial

    return trial.current_trial()


def __dir__() -> list[str]:
    return __all__


if not _typing.TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        if name not in _HOMES:
            raise AttributeError(f"module 'sweeper' has no attribute {name!r}")
        return getattr(_importlib.import_module(_HOMES[name]), name)
