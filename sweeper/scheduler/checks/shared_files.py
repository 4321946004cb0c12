"""Stops a sweep whose trials take up each other's checkpoints through a fixed path."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from sweeper.access.snapshot import TrialSnapshot
from sweeper.config.settings import Settings
from sweeper.errors import Doubt
from sweeper.scheduler import messages as m
from sweeper.scheduler import policy as p
from sweeper.scheduler.specs import TrialId
from sweeper.scheduler.states import Attempt
from sweeper_workers.protocol.messages import FileRead, FilesUsed

_CHECKPOINT = re.compile(
    r"(?i)(^|/)checkpoint-\d+/[^/]*$|(?<![a-z])(last|latest|resume|best|ckpt|checkpoint"
    r"|(epoch|step|iter)[=_-]?\d+|\d+_steps)(?![a-z])[^/]*$"
)
"""What training writes as it goes. A download, such as checkpoints/resnet.pth, does not match."""
_MODEL = re.compile(r"(?i)(model|weights|policy|agent)[^/]*$|\.zip$")


class SharedFiles(p.Policy):
    """A cache that is written once, and a log that is added to, are read by every trial too."""

    def __init__(self, settings: Settings, trials: Sequence[TrialSnapshot], began: float) -> None:
        """`began` is the present time, in seconds since 1970."""
        self._settings = settings
        own = [trial for trial in trials if trial.folder]
        self._first_start = min([began, *(t.started.timestamp() for t in own if t.started)])
        self._results = {trial.values for trial in own if trial.values}
        self._readers: dict[str, tuple[TrialId, float]] = {}
        """By checkpoint: the latest trial that has read it, and when that trial ended."""
        self._models: dict[TrialId, str] = {}
        """The trials that have read a model that an earlier trial may have trained."""
        self._downloads: set[str] = set()
        """Files that the trial which wrote them has read too, as it would read a download."""

    def hear(self, news: p.News, sweep: p.Sweep) -> Iterator[m.Failed]:
        if "shared_files" in self._settings.ignore_doubts:
            return
        match news:
            case p.Asked(attempt, FilesUsed(reads=reads)) if attempt.trial:
                for read in reads:
                    yield from map(m.Failed, self._check(read, attempt, sweep.now))
            case m.TrialStored(id, trial) if trial.values:
                path = self._models.pop(id, None)
                if path and trial.values in self._results and len(trial.reports) <= 1:
                    seen = f"{id} read {path}, and gave an earlier trial's result without training"
                    yield m.Failed(self._doubt(seen, path, [id]))
                self._results.add(trial.values)

    def _check(self, read: FileRead, attempt: Attempt, now: float) -> Iterator[Doubt]:
        assert attempt.trial
        id, path = attempt.trial.id, read.path
        is_of_a_trial = read.is_inherited and read.written >= self._first_start
        if read.is_inherited and read.is_replaced:
            seen = f"{id} read {path}, which was there before it, and then wrote it anew"
            yield self._doubt(seen, path, [id])
        elif _CHECKPOINT.search(path):
            other, ended = self._readers.get(path, (id, now))
            self._readers[path] = id, now
            if is_of_a_trial:
                yield self._doubt(f"{id} read {path}, which an earlier trial wrote", path, [id])
            elif not read.is_inherited and other != id and ended > attempt.started:
                seen = f"{other} and {id} ran side by side, and both wrote and read {path}"
                yield self._doubt(seen, path, [other, id])
        elif not read.is_inherited:
            self._downloads.add(path)
        elif is_of_a_trial and _MODEL.search(path) and path not in self._downloads:
            self._models[id] = path

    def _doubt(self, seen: str, path: str, trials: list[TrialId]) -> Doubt:
        settings = self._settings
        if settings.base_config:
            how = "the key for that folder in its config:\n  derived: {output_dir: trial_dir}"
        elif settings.command:
            how = "the script's flag for that folder in `command`:\n  --output-dir {trial_dir}"
        else:
            how = f'`trial.dir`:\n  trial.dir / "{Path(path).name}"'
        fix = f"So trials feed on each other. Give each a folder of its own, through {how}"
        return Doubt(f"{seen}\n{fix}", trials, guess="shared_files")
