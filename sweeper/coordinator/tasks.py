"""Does the scheduler's tasks, one at a time, on the thread that owns the studies."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

from sweeper.coordinator.signal_queue import DrawInterrupted
from sweeper.coordinator.trial_store import CallbackError, TrialStore
from sweeper.errors import StorageError
from sweeper.scheduler import messages as m
from sweeper.scheduler.run_state import DISMISSAL
from sweeper.study.layout import StudyFolder
from sweeper_workers.protocol.messages import Reply


class Tasks:
    """Each method returns the events for the scheduler, and raises nothing."""

    def __init__(self, folder: StudyFolder) -> None:
        self.folder = folder
        self.stores: dict[str, TrialStore] = {}
        """By study. A task may add one."""
        self.is_halting = False
        """The loop sets this, so that tasks that are already queued draw nothing more."""
        self._is_lost = False
        self._events: list[m.Event] = []

    @property
    def is_drawing(self) -> bool:
        return any(store.drawing.is_drawing for store in list(self.stores.values()))

    def begin(self) -> list[m.Event]:
        with self._guarded():
            for store in self.stores.values():
                store.begin()
        return self._take_events()

    def perform(self, task: m.Task | m.AskPruner) -> list[m.Event]:
        reply = None
        if not self._is_lost:
            with self._guarded():
                self.folder.check_not_lost()
                reply = self._do(task)
        if isinstance(task, m.AskPruner):
            return [*self._take_events(), m.PrunerAnswered(task.request, reply or DISMISSAL)]
        return [*self._take_events(), m.TaskDone(task, reply)]

    def catch_up(self) -> list[m.Event]:
        """Use a moment with no task to store reports, and to see what others have changed."""
        for store in () if self._is_lost else self.stores.values():
            with self._guarded():
                store.catch_up()
        return self._take_events()

    def _do(self, task: m.Task | m.AskPruner) -> Reply | None:
        for store in self.stores.values():
            store.save_reports()
        match task:
            case m.Call(function):
                self._events += function()
            case m.FollowSteering(settings):
                for store in self.stores.values():
                    store.follow(settings)
            case m.AssignTrial() if self.is_halting:
                pass
            case m.StudyTask(study) | m.AskPruner(trial=(study, _)):
                return self.stores[study].perform(task)
        return None

    @contextlib.contextmanager
    def _guarded(self) -> Iterator[None]:
        """Turns whatever goes wrong into an event."""
        try:
            yield
        except DrawInterrupted:
            pass
        except BaseException as raised:
            error = raised
            if isinstance(raised, CallbackError):
                error = raised.args[0]
            elif isinstance(raised, OSError):
                error = self.folder.explain(raised)
            self.is_halting = True
            self._is_lost |= isinstance(error, StorageError)
            self._events.append(m.Failed(error))

    def _take_events(self) -> list[m.Event]:
        taken: list[m.Event] = []
        for events in (*(store.events for store in self.stores.values()), self._events):
            taken += events
            events.clear()
        return taken
