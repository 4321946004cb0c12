"""The views that show a sweep, or a single trial, while it runs."""

from __future__ import annotations

import codecs
import re
import sys
import threading
import time
from collections.abc import Callable
from pathlib import Path

from rich.text import Text

from sweeper.access.snapshot import TrialSnapshot
from sweeper.config.readers import show_size
from sweeper.formatting import printable
from sweeper.study.layout import shown
from sweeper.views import event_lines, events
from sweeper.views.console import NotebookScreen, Screen, TerminalScreen, in_notebook, is_terminal
from sweeper.views.events import Event, View
from sweeper.views.live_display import DisplayState, draw
from sweeper.views.periodic import PeriodicThread


def progress_view(*, quiet: bool, show_output: bool) -> View:
    """The live display in a terminal or a notebook, and plain lines anywhere else."""
    screen: type[Screen] = Screen
    if not quiet and (in_notebook() or is_terminal(sys.stderr)):
        screen = NotebookScreen if in_notebook() else TerminalScreen
    return ProgressView(screen, quiet=quiet, show_output=show_output)


class ProgressView:
    """Writes a line for each event. A thread redraws the live display and echoes trials' logs."""

    _state: DisplayState

    def __init__(
        self, make_screen: Callable[[], Screen], *, quiet: bool, show_output: bool
    ) -> None:
        self._make_screen = make_screen
        self._screen = screen = make_screen()
        self._quiet = quiet
        self._show_output = show_output
        self._has_display = screen.room() is not None
        self._tails: dict[int, LogTail] = {}
        self._thread = PeriodicThread(self._tick, 0.25)
        self._open = False
        self._next_paint = 0.0
        # Two locks, so that a report never waits for a disk or a terminal.
        self._state_lock = threading.Lock()
        self._screen_lock = threading.Lock()

    def show(self, event: Event) -> None:
        self._thread.check()
        if isinstance(event, events.SweepBegan):
            self._begin(event)
        elif isinstance(event, events.SweepEnded):
            self.close()
        elif self._open:
            with self._state_lock:
                self._state.apply(event)
        if not isinstance(
            event, events.Measured | events.MemoryUsed | events.ParamsDrawn | events.BudgetSpent
        ):
            with self._screen_lock:
                self._follow(event)
                self._say(event)
            self._next_paint = 0

    def close(self) -> None:
        if not self._open:
            return
        self._open = False
        self._thread.stop()
        try:
            for number in list(self._tails):
                self._echo(number, last=True)
            self._state.rows.clear()
            self._paint()
        finally:
            self._screen.close()

    def _begin(self, event: events.SweepBegan) -> None:
        if self._open:  # A confirmation follows the search, below its last picture.
            self.close()
            self._screen, self._thread = self._make_screen(), PeriodicThread(self._tick, 0.25)
        self._state = DisplayState(event.study, began=time.time())
        self._screen.open()
        self._open = True
        if self._has_display or self._show_output:
            self._thread.start()

    def _follow(self, event: Event) -> None:
        match event:
            case events.AttemptBegan(trial) if self._show_output:
                if tail := LogTail.of_attempt(event):
                    self._tails[trial.number] = tail
            case events.AttemptEnded(trial) | events.TrialEnded(trial):
                self._echo(trial.number, last=True)

    def _say(self, event: Event) -> None:
        match event:
            case events.Notice(warning=warning) if warning or not self._quiet:
                self._screen.announce([event_lines.notice(event)])
            case _ if self._quiet:
                pass
            case events.SweepBegan(study):
                self._screen.tell([event_lines.sweep_began(study)])
            case events.AttemptBegan(trial) if not self._has_display:
                self._screen.tell([event_lines.attempt_began(trial, is_thawed=event.is_thawed)])
            case events.AttemptEnded():
                self._screen.tell([event_lines.attempt_ended(event)])
            case events.TrialEnded(trial):
                self._screen.tell(self._ending(trial))

    def _ending(self, trial: TrialSnapshot) -> list[Text]:
        state, room = self._state, self._screen.room()
        line = event_lines.trial_ended(trial, leads=trial.number in state.answer)
        if room is None:
            line.append(f" [{state.spent}/{state.total}]" if state.total else "")
            return [line, *event_lines.where_to_look(trial, state.study)]
        width, _ = room
        if trial.outcome.is_failure:
            return [
                *event_lines.wrapped(line, width, 2),
                *event_lines.where_to_look(trial, state.study, width),
            ]
        return [event_lines.cropped(line, width)]

    def _tick(self) -> None:
        for number in list(self._tails):
            with self._screen_lock:
                self._echo(number)
        if time.monotonic() >= self._next_paint:
            self._next_paint = time.monotonic() + 0.9
            self._paint()

    def _echo(self, number: int, *, last: bool = False) -> None:
        tail = self._tails.pop(number, None) if last else self._tails.get(number)
        if tail and (output := tail.read_lines(f"[{number}] ", last=last)):
            self._screen.echo(output)

    def _paint(self) -> None:
        if room := self._screen.room():
            for row in list(self._state.rows.values()):
                row.notice_output()
            with self._state_lock:
                frame = draw(self._state, time.time(), *room)
            with self._screen_lock:
                self._screen.paint(frame)


class EchoView:
    """Shows one trial's output as it comes, for `sweep try`."""

    def __init__(self) -> None:
        self._screen = Screen()
        self._tail: LogTail | None = None
        self._mid_line = False
        self._lock = threading.Lock()
        self._thread = PeriodicThread(self._tick, 0.05)

    def show(self, event: Event) -> None:
        self._thread.check()
        match event:
            case events.SweepBegan():
                self._thread.start()
            case events.AttemptBegan():
                self._tail = LogTail.of_attempt(event)
            case events.AttemptEnded():
                self._say(event_lines.attempt_ended(event))
            case events.Notice():
                self._say(event_lines.notice(event))
            case events.TrialEnded():
                self._say()

    def close(self) -> None:
        self._thread.stop()
        self._say()

    def _say(self, *said: Text) -> None:
        """Writes lines after all of the trial's output so far, starting on a new line."""
        self._tick()
        with self._lock:
            self._screen.echo("\n" * self._mid_line)
            self._mid_line = False
            self._screen.announce(said)

    def _tick(self) -> None:
        with self._lock:
            if self._tail and (output := self._tail.read()):
                # A progress bar may redraw its own line.
                self._screen.echo("\r".join(map(printable, output.split("\r"))))
                self._mid_line = not output.endswith("\n")


BACKLOG = 2**20
"""The most bytes of a log that one read returns. Older output is left out, with a note."""
_LONGEST_LINE = 2**16
# As on a terminal, a progress bar's latest state takes the place of the earlier ones.
_OVERWRITTEN = re.compile(r"^[^\n]*\r(?=[^\r\n])|\r(?=\r)", re.MULTILINE)


class LogTail:
    """Follows a trial's output.log, at a bounded cost however much the log holds."""

    def __init__(self, path: Path, position: int) -> None:
        self._path = path
        self._position = position
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._unfinished = ""

    @classmethod
    def of_attempt(cls, began: events.AttemptBegan) -> LogTail | None:
        folder = began.trial.folder
        return cls(folder.log, began.earlier_output) if folder else None

    def read(self) -> str:
        """What is new, as the trial wrote it."""
        try:
            size = self._path.stat().st_size
            if size == self._position:
                return ""
            start = max(self._position if size > self._position else 0, size - BACKLOG)
            with self._path.open("rb") as file:
                file.seek(start)
                data = file.read(size - start)
        except OSError:
            return ""
        missed, self._position = start - self._position, start + len(data)
        text = self._decoder.decode(data)
        if missed > 0:
            return f"\n[{show_size(missed, 'compact')} left out: see {shown(self._path)}]\n{text}"
        return text

    def read_lines(self, prefix: str, *, last: bool = False) -> str:
        """The whole lines that are new, printable and each behind `prefix`."""
        text = _OVERWRITTEN.sub("", self._unfinished + self.read())
        whole, newline, self._unfinished = text.rpartition("\n")
        whole += newline
        if self._unfinished and (last or len(self._unfinished) > _LONGEST_LINE):
            whole, self._unfinished = f"{whole}{self._unfinished}\n", ""
        return whole and prefix + printable(whole)[:-1].replace("\n", f"\n{prefix}") + "\n"
