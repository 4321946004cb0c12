"""`--detach`: the same command again, in a process that does not need the terminal.

The first process passes on what the second prints, until that one says over the same pipe where its
log is, and then that the sweep is under way. If the second ends before that, its log says why.
"""

from __future__ import annotations

import json
import os
import shlex
import subprocess
import sys
import threading
from contextlib import suppress
from pathlib import Path
from typing import NoReturn

from sweeper.formatting import printable
from sweeper.study.layout import StudyFolder, shown
from sweeper.views import events

_QUEUE_PATIENCE = 10.0
_VARIABLE = "SWEEPER_DETACHED"
_LOG, _UNDER_WAY = b"\0log ", b"\0under way\n"


def detach_process() -> DetachedView:
    """Returns only in the detached process. The first exits, with the status to report."""
    if os.environ.pop(_VARIABLE, None):
        return DetachedView()
    sweep = subprocess.Popen(
        [sys.executable, *sys.orig_argv[1:]],
        env={**os.environ, _VARIABLE: "1"},
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        start_new_session=True,
        creationflags=getattr(subprocess, "DETACHED_PROCESS", 0),
    )
    try:
        _wait_until_under_way(sweep)
    except KeyboardInterrupt:
        sweep.terminate()
        sweep.wait()
        raise


def _wait_until_under_way(sweep: subprocess.Popen[bytes]) -> NoReturn:
    folder, start = None, 0
    for line in sweep.stdout or ():
        if line == _UNDER_WAY:
            break
        if line.startswith(_LOG):
            path, start = json.loads(line.removeprefix(_LOG))
            folder = StudyFolder(Path(path))
        else:
            sys.stderr.buffer.write(line)
    else:
        sweep.wait()
    if folder:
        with suppress(OSError), folder.sweep_log.open("rb") as log:
            log.seek(start)
            sys.stderr.buffer.write(log.read())
    sys.stderr.flush()
    if (status := sweep.returncode) is not None or not folder:
        sys.exit(status if status is not None and status >= 0 else 128 - (status or 0))
    where = printable(shlex.quote(shown(folder.path)))
    print(
        f"The sweep goes on without this terminal, as process {sweep.pid}.\n"
        f"  its log    {printable(shown(folder.sweep_log))}\n"
        f"  to watch   sweep status {where} --watch\n"
        f"             sweep ui {printable(shlex.quote(shown(folder.path.parent)))}\n"
        f"  to stop    sweep stop {where}"
    )
    sys.exit(0)


class DetachedView:
    """Sends all output to the study's sweep.log, and tells the first process how far it is."""

    def __init__(self) -> None:
        self._pipe = os.dup(1)
        self._is_under_way = threading.Event()
        self._has_log = False

    def show(self, event: events.Event) -> None:
        if isinstance(event, events.SweepBegan) and not self._has_log:
            folder, self._has_log = event.study.folder, True
            sys.stdout.flush()
            sys.stderr.flush()
            with folder.sweep_log.open("ab") as log:
                os.dup2(log.fileno(), 1)
                os.dup2(log.fileno(), 2)
                self._tell(_LOG + json.dumps([str(folder.path), log.tell()]).encode() + b"\n")
            threading.Thread(target=self._watch_queue, args=[folder], daemon=True).start()
        # No trial begins before the objective has been imported.
        elif isinstance(event, events.AttemptBegan):
            self._tell(_UNDER_WAY)
            self._is_under_way.set()

    def close(self) -> None:
        """The pipe stays open, because a confirmation may follow the search in this process."""

    def _watch_queue(self, folder: StudyFolder) -> None:
        """A cluster's queue may hold the first job for hours, and nobody would wait for that."""
        while not self._is_under_way.wait(_QUEUE_PATIENCE):
            with suppress(OSError):
                if folder.queue.stat().st_size:
                    self._tell(_UNDER_WAY)
                    self._is_under_way.set()

    def _tell(self, line: bytes) -> None:
        if not self._is_under_way.is_set():
            with suppress(OSError):  # The terminal may have closed already.
                os.write(self._pipe, line)
