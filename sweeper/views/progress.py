"""The views that show a sweep, or a single trial, while it runs."""

from __future__ import annotations

import sys
import threading
import time

from rich.text import Text

from sweeper.study.snapshot import TrialSnapshot
from sweeper.views import events, lines
from sweeper.views.board import Board
from sweeper.views.events import Event, View
from sweeper.views.picture import draw
from sweeper.views.screens import NotebookScreen, Screen, in_notebook
from sweeper.views.streams import is_terminal
from sweeper.views.tail import Tail
from sweeper.views.terminal import TerminalScreen
from sweeper.views.text import printable
from sweeper.views.ticker import Ticker


def progress_view(*, quiet: bool, show_output: bool) -> View:
    """The live display in a terminal or a notebook, and plain lines anywhere else."""
    if quiet:
        screen = Screen()
    elif in_notebook():
        screen = NotebookScreen()
    else:
        screen = TerminalScreen() if is_terminal(sys.stderr) else Screen()
    return ProgressView(screen, quiet=quiet, show_output=show_output)


def echo_view() -> View:
    """One trial's output as it comes, as if it ran in the foreground."""
    return EchoView()


class ProgressView:
    """Lines are written as their events come. The picture and the logs are left to a thread."""

    _board: Board

    def __init__(self, screen: Screen, *, quiet: bool, show_output: bool) -> None:
        self._screen = screen
        self._quiet = quiet
        self._show_output = show_output
        self._has_picture = screen.room() is not None
        self._tails: dict[int, Tail] = {}
        self._ticker = Ticker(self._tick, 0.25)
        self._open = False
        self._next_paint = 0.0
        # Two locks, so that a report never waits for a disk or a terminal.
        self._board_lock = threading.Lock()
        self._screen_lock = threading.Lock()

    def show(self, event: Event) -> None:
        self._ticker.check()
        if isinstance(event, events.SweepBegan):
            self._begin(event)
        elif isinstance(event, events.SweepEnded):
            self.close()
        elif self._open:
            with self._board_lock:
                self._board.apply(event)
        if not isinstance(event, events.Measured | events.MemoryUsed | events.ParamsDrawn):
            with self._screen_lock:
                self._follow(event)
                self._say(event)
            self._next_paint = 0

    def close(self) -> None:
        if not self._open:
            return
        self._open = False
        self._ticker.stop()
        try:
            for number in list(self._tails):
                self._echo(number, last=True)
            self._board.rows.clear()
            self._paint()
        finally:
            self._screen.close()

    def _begin(self, event: events.SweepBegan) -> None:
        self._board = Board(event.study, began=time.time())
        self._screen.open()
        self._open = True
        if self._has_picture or self._show_output:
            self._ticker.start()

    def _follow(self, event: Event) -> None:
        match event:
            case events.AttemptBegan(trial) if self._show_output:
                if tail := Tail.of_attempt(trial):
                    self._tails[trial.number] = tail
            case events.AttemptEnded(trial) | events.TrialEnded(trial):
                self._echo(trial.number, last=True)

    def _say(self, event: Event) -> None:
        match event:
            case events.Notice(warning=warning) if warning or not self._quiet:
                self._screen.announce([lines.notice(event)])
            case _ if self._quiet:
                pass
            case events.SweepBegan(study):
                self._screen.tell([lines.sweep_began(study)])
            case events.AttemptBegan(trial) if not self._has_picture:
                self._screen.tell([lines.attempt_began(trial)])
            case events.AttemptEnded():
                self._screen.tell([lines.attempt_ended(event)])
            case events.TrialEnded(trial):
                self._screen.tell(self._ending(trial))

    def _ending(self, trial: TrialSnapshot) -> list[Text]:
        board, room = self._board, self._screen.room()
        line = lines.trial_ended(trial, leads=trial.number in board.leaders)
        if room is None:
            line.append(f" [{board.spent}/{board.n_trials}]" if board.n_trials else "")
            return [line, *lines.where_to_look(trial, board.study)]
        width, _ = room
        if trial.outcome.is_failure:
            return [
                *lines.wrapped(line, width, 2),
                *lines.where_to_look(trial, board.study, width),
            ]
        return [lines.cropped(line, width)]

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
            for row in list(self._board.rows.values()):
                row.notice_output()
            with self._board_lock:
                picture = draw(self._board, time.time(), *room)
            with self._screen_lock:
                self._screen.paint(picture)


class EchoView:
    def __init__(self) -> None:
        self._screen = Screen()
        self._tail: Tail | None = None
        self._mid_line = False
        self._lock = threading.Lock()
        self._ticker = Ticker(self._tick, 0.05)

    def show(self, event: Event) -> None:
        self._ticker.check()
        match event:
            case events.SweepBegan():
                self._ticker.start()
            case events.AttemptBegan(trial):
                self._tail = Tail.of_attempt(trial)
            case events.AttemptEnded():
                self._say(lines.attempt_ended(event))
            case events.Notice():
                self._say(lines.notice(event))
            case events.TrialEnded():
                self._say()

    def close(self) -> None:
        self._ticker.stop()
        self._say()

    def _say(self, *said: Text) -> None:
        """Comes after all the output so far, on a line of its own."""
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
