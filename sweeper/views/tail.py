"""Following a trial's output.log, at a bounded cost however much it holds."""

from __future__ import annotations

import codecs
import re
from contextlib import suppress
from pathlib import Path

from sweeper.study.layout import shown
from sweeper.study.snapshot import TrialSnapshot
from sweeper.views.text import printable, show_size

BACKLOG = 2**20
"""Of more bytes than this since the last look, only the last are shown."""
_LONGEST_LINE = 2**16
# As on a terminal, a progress bar's latest state takes the place of the earlier ones.
_OVERWRITTEN = re.compile(r"^[^\n]*\r(?=[^\r\n])|\r(?=\r)", re.MULTILINE)


class Tail:
    def __init__(self, path: Path, position: int) -> None:
        self._path = path
        self._position = position
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._unfinished = ""

    @classmethod
    def of_attempt(cls, trial: TrialSnapshot) -> Tail | None:
        if trial.folder is None:
            return None
        position = 0
        if trial.record.attempts > 1:
            with suppress(OSError):
                position = trial.folder.log.stat().st_size
        return cls(trial.folder.log, position)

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
            return f"\n[{show_size(missed)} left out: see {shown(self._path)}]\n{text}"
        return text

    def read_lines(self, prefix: str, *, last: bool = False) -> str:
        """The whole lines that are new, printable and each behind `prefix`."""
        text = _OVERWRITTEN.sub("", self._unfinished + self.read())
        whole, newline, self._unfinished = text.rpartition("\n")
        whole += newline
        if self._unfinished and (last or len(self._unfinished) > _LONGEST_LINE):
            whole, self._unfinished = f"{whole}{self._unfinished}\n", ""
        return whole and prefix + printable(whole)[:-1].replace("\n", f"\n{prefix}") + "\n"
