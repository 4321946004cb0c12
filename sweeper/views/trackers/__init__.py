"""Mirrors a sweep to TensorBoard and MLflow. See docs/tracking.md."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from importlib.util import find_spec
from typing import TYPE_CHECKING

from sweeper.errors import ConfigError

if TYPE_CHECKING:
    from sweeper.config.settings import Tracker
    from sweeper.views.events import View


def tracker_views(track: Iterable[Tracker], warn: Callable[[str], None]) -> list[View]:
    """One view for each tracker. `warn` is called from other threads too."""
    # Senders import this package as well, and have no use for Optuna.
    from sweeper.views.trackers.view import TrackerView

    views: list[View] = []
    for tracker in track:
        library = find_spec(tracker.name)
        # A mere folder of that name, such as one of logs, is found too, but has no origin.
        if library is None or library.origin is None:
            raise ConfigError(f"track: {tracker.name} is not installed: pip install {tracker.name}")
        views.append(TrackerView(tracker, warn))
    return views
