"""Passes events to the views. A view that fails gives a warning, and the sweep goes on."""

from __future__ import annotations

import threading
from collections import defaultdict, deque

from sweeper.errors import FolderLost
from sweeper.views import events
from sweeper.views.event_lines import trial_ended
from sweeper.views.events import Event, Notice, View

_FREQUENT = events.Measured, events.MemoryUsed
_LONGEST_BACKLOG = 100_000


class EventBus:
    """Passes each event to the display and to the other views.

    The display gets its events on a thread of its own, because a terminal can block.
    """

    def __init__(self, display: View) -> None:
        self.views: defaultdict[str, list[View]] = defaultdict(list)
        """By study, its views beside the display. They are called on the thread that owns it."""
        self._display = display
        self._displayed: str | None = None
        self._failed: list[View] = []
        self._backlog: deque[Event] = deque()
        self._wake = threading.Event()
        self._thread: threading.Thread | None = None

    def show(self, study: str, event: Event) -> None:
        """Pass the event to every view of that study. The display follows the latest to begin."""
        if isinstance(event, events.SweepBegan):
            self._displayed = study
        if isinstance(event, events.SweepEnded):  # The summary must come after all other lines.
            self._stop_thread()
        self.display(event, study)
        if isinstance(event, events.SweepBegan) and not self._thread:
            self._thread = threading.Thread(target=self._feed, name="sweeper-display", daemon=True)
            self._thread.start()
        self.show_beside_display(study, event)

    def show_beside_display(self, study: str, event: Event) -> None:
        for view in self.views[study]:
            self._tell(view, event)

    def display(self, event: Event, study: str | None = None) -> None:
        """Pass the event to the display alone. While the sweep runs, any thread may call this."""
        if study not in (None, self._displayed) and not isinstance(event, Notice):
            if not isinstance(event, events.TrialEnded):
                return
            event = Notice(trial_ended(event.trial).plain, warning=False)
        if not self._thread:
            self._tell(self._display, event)
        elif not isinstance(event, _FREQUENT):
            self._backlog.append(event)
            self._wake.set()
        elif len(self._backlog) < _LONGEST_BACKLOG:
            self._backlog.append(event)

    def warn(self, text: str) -> None:
        self.display(Notice(text))

    def close(self) -> None:
        self._stop_thread()
        views = [view for study in list(self.views) for view in self.views.pop(study)]
        for view in (*reversed(views), self._display):  # The display shows the others' errors.
            try:
                view.close()
            except Exception as error:
                self._warn_of_failure(view, error)

    def _feed(self) -> None:
        while self._thread:
            self._wake.wait(0.2)
            self._wake.clear()
            self._drain()

    def _drain(self) -> None:
        while self._backlog:
            self._tell(self._display, self._backlog.popleft())

    def _stop_thread(self) -> None:
        thread, self._thread = self._thread, None
        if thread:
            self._wake.set()
            thread.join()
            self._drain()

    def _tell(self, view: View, event: Event) -> None:
        try:
            view.show(event)
        except Exception as error:
            self._warn_of_failure(view, error)

    def _warn_of_failure(self, view: View, error: Exception) -> None:
        if view not in self._failed and not isinstance(error, FolderLost):
            self._failed.append(view)
            name = type(view).__name__.removesuffix("View").lower()
            self.warn(f"could not update the {name}: {type(error).__name__}: {error}")
