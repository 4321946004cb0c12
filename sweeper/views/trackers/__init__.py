"""Mirrors a sweep to TensorBoard, MLflow and W&B. See docs/tracking.md."""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Iterable, Mapping
from importlib.util import find_spec
from typing import TYPE_CHECKING

from sweeper.errors import ConfigError

if TYPE_CHECKING:
    from sweeper.config.setting_readers import Tracker
    from sweeper.views.events import View


def tracker_views(
    track: Iterable[Tracker], warn: Callable[[str], None], env: Mapping[str, str]
) -> list[View]:
    """One view for each tracker. `warn` is called from other threads too. `env` is the setting."""
    # Senders import this package as well, and have no use for Optuna.
    from sweeper.views.trackers.view import TrackerView

    views: list[View] = []
    for tracker in track:
        library = find_spec(tracker.name)
        # A mere folder of that name, such as one of logs, is found too, but has no origin.
        if library is None or library.origin is None:
            raise ConfigError(f"track: {tracker.name} is not installed: pip install {tracker.name}")
        views.append(TrackerView(tracker, warn, env))
    return views


def wandb_variables(track: Iterable[Tracker], study: str, env: Mapping[str, str]) -> dict[str, str]:
    """The sender and the trials both get these, so that all their W&B runs are in one place."""
    for tracker in track:
        if tracker.name == "wandb":
            project = os.getenv("WANDB_PROJECT") or re.sub("[#?%:]", "-", study)[:128]
            named = {"WANDB_PROJECT": tracker.project, "WANDB_ENTITY": tracker.entity}
            return (
                {"WANDB_PROJECT": project, "WANDB_RUN_GROUP": study}
                | {name: value for name, value in env.items() if name.startswith("WANDB_")}
                | {name: value for name, value in named.items() if value}
            )
    return {}
