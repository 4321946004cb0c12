"""Gathers the notes that `sweeper_watch` takes in a trial's processes, and says what they show."""

from __future__ import annotations

import contextlib
import json
import os
import re
from collections.abc import Collection
from datetime import datetime
from pathlib import Path
from typing import Any

from sweeper_workers.command.site import sweeper_watch
from sweeper_workers.command.site.sweeper_watch import STATE, digest_of, sample_of
from sweeper_workers.protocol.messages import Assignment, FileRead, FilesUsed
from sweeper_workers.trial.client import Client

_LOG = re.compile(r"(?i)(log|result|history|summary|runs|leaderboard|score|metric|\.[ct]sv$)[^/]*$")
_READS_ARGUMENTS_ITSELF = re.compile(rb"\b(argv|from_cli|fire|click|typer|absl|docopt|tyro)\b")
_MOST_READS = 200


class Findings:
    """For one attempt. Only rank 0 takes notes, since the other ranks read what it writes."""

    def __init__(self, folder: str, rank: int) -> None:
        self.feed = feed = Path(folder, f"{os.urandom(8).hex()}.notes")
        self.variables = {sweeper_watch.FEED_VARIABLE: "" if rank else str(feed)}
        feed.touch()
        self._began = feed.stat().st_mtime  # The disk's clock may differ from this machine's.
        self._notes: list[dict[str, Any]] = []

    def send(self, client: Client) -> None:
        """Call it once the script has ended, however it did."""
        with contextlib.suppress(OSError, ValueError):
            self._notes = list(map(json.loads, self.feed.read_bytes().splitlines()))
        self.feed.unlink(missing_ok=True)
        if (used := self._files_used(client.assignment)).modules or used.reads:
            client.connection.tell(used)

    def _files_used(self, assignment: Assignment) -> FilesUsed:
        began = self._began
        if assignment.attempt > 1 and assignment.started:  # Its earlier attempts wrote files too.
            began = min(began, datetime.fromisoformat(assignment.started).timestamp())
        # A module that was written during the trial is generated, and not the user's code.
        modules = {
            n["module"]: n["digest"]
            for n in self._notes
            if n.get("written", began) < began and "module" in n
        }
        first = {note["read"]: note for note in reversed(self._notes) if "read" in note}
        reads = (_as_read(note, began) for note in first.values() if _may_hold_state(note))
        likeliest = sorted(reads, key=lambda read: (not read.is_replaced, -read.written))
        return FilesUsed(modules=modules, reads=tuple(likeliest[:_MOST_READS]))

    def ignored_flags(self, flags: Collection[str]) -> list[str]:
        """Those that the script's parsers all left over, in a list that it never looked at."""
        parsed = [note for note in self._notes if "left" in note]
        last = [note["left"] for note in parsed if note["process"] == parsed[-1]["process"]]
        names = [{word.partition("=")[0] for word in left} for left in last]
        ignored = sorted(set(flags).intersection(*names)) if names else []
        for module in (note["module"] for note in self._notes if ignored and "module" in note):
            with contextlib.suppress(OSError):
                if _READS_ARGUMENTS_ITSELF.search(Path(module).read_bytes()):
                    return []
        return ignored


def _may_hold_state(note: dict[str, Any]) -> bool:
    """A counter or a table of results is rewritten by every trial, and changes no training."""
    path = _shown(note["read"])
    if _LOG.search(path) and not STATE.search(os.path.basename(path)):
        return False
    return bool(note["has_fractions"] or STATE.search(path))


def _as_read(note: dict[str, Any], began: float) -> FileRead:
    """A log that has been added to still begins as it did, but for its closing brackets."""
    path, is_replaced = note["read"], False
    with contextlib.suppress(OSError):
        if os.stat(path).st_mtime != note["written"]:
            is_replaced = digest_of(sample_of(path, note["kept"])) != note["digest"]
            is_replaced |= sample_of(path, note["kept"] + 1)[-2:].isdigit()  # A number goes on.
    written = note["written"]
    return FileRead(
        path=_shown(path), written=written, is_inherited=written < began, is_replaced=is_replaced
    )


def _shown(path: str) -> str:
    return path.removeprefix(os.getcwd() + os.sep)
