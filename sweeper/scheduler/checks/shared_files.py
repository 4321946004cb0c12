"""Stops a sweep whose trials take up each other's checkpoints through a fixed path."""

from __future__ import annotations

import math
import re
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from sweeper.access.snapshot import TrialSnapshot
from sweeper.config.settings import Settings
from sweeper.errors import Doubt
from sweeper.scheduler import messages as m
from sweeper.scheduler import policy as p
from sweeper.scheduler.specs import TrialId
from sweeper.scheduler.states import Attempt
from sweeper_workers.protocol.messages import FileRead, FilesUsed, Report

_OF_A_TRAINING = re.compile(
    r"(?i)(^|/)checkpoint-\d+/[^/]*$|(?<![a-z])(last|latest|resume|best"
    r"|(epoch|step|iter|ckpt|checkpoint)[=_-]?\d+|\d+_steps)(?![a-z])[^/]*$"
)
"""What training writes as it goes. A download, such as checkpoints/resnet.pth, does not match."""
_CHECKPOINT = re.compile(r"(?i)(?<![a-z])(ckpt|checkpoint)(?![a-z])[^/]*$")
"""A training may have written such a file, but pretrained weights have these names too."""
_MODEL = re.compile(r"(?i)(model|weights|policy|agent)[^/]*$")
_ARCHIVE = ".zip"
"""Stable-Baselines3 saves a model as one, but a dataset often comes as one too."""


@dataclass
class _SetUp:
    """The time before a trial's first report, in seconds since 1970."""

    start: float
    end: float = math.inf
    precedes_training: bool = False
    """Further reports have followed, so the first was not the trial's result."""


class SharedFiles(p.Policy):
    """A cache that is written once, and a log that is added to, are read by every trial too."""

    def __init__(self, settings: Settings, trials: Sequence[TrialSnapshot], began: float) -> None:
        """`began` is the present time, in seconds since 1970."""
        self._settings = settings
        own = [trial for trial in trials if trial.folder]
        self._first_start = min([began, *(t.started.timestamp() for t in own if t.started)])
        self._results = {trial.values for trial in own if trial.values}
        self._readers: dict[str, tuple[TrialId, float]] = {}
        """By checkpoint or model: the latest trial that has read it, and when that trial ended."""
        self._models: dict[TrialId, str] = {}
        """The trials that have read a model that an earlier trial may have trained."""
        self._downloads: set[str] = set()
        """Files that the trial which wrote them has read too, as it would read a download."""
        self._clock_offset = began - time.monotonic()
        self._set_ups: dict[str | int, _SetUp] = {}
        """By an attempt's token, or by the number of an earlier run's trial."""
        last_complete = max((trial.number for trial in own if trial.values), default=0)
        for t in own:
            if t.started and t.record.history:
                start = t.started.timestamp()
                # A later trial that completed has found nothing wrong with this one's files.
                is_clear = len(t.reports) > 1 or t.number < last_complete
                end = start + (t.record.history[0].first_report or t.record.history[0].seconds)
                self._set_ups[t.number] = _SetUp(start, end, is_clear)

    def hear(self, news: p.News, sweep: p.Sweep) -> Iterator[m.Failed]:
        now = sweep.now + self._clock_offset
        match news:
            case m.Assigned(token):
                self._set_ups[token] = _SetUp(now)
            case p.Asked(attempt, Report()) if set_up := self._set_ups.get(attempt.token):
                set_up.precedes_training = set_up.end < math.inf
                set_up.end = min(set_up.end, now)
            case m.Exited(how) if set_up := self._set_ups.get(how.token):
                set_up.end = min(set_up.end, now)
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
        if read.is_inherited and read.is_replaced:
            seen = f"{id} read {path}, which was there before it, and then wrote it anew"
            yield self._doubt(seen, path, [id])
            return
        is_checkpoint = _OF_A_TRAINING.search(path) or (
            _CHECKPOINT.search(path) and not self._is_download(read)
        )
        if not read.is_inherited:
            self._downloads.add(path)
            if is_checkpoint or (_MODEL.search(path) and not self._is_download(read)):
                other, ended = self._readers.get(path, (id, now))
                self._readers[path] = id, now
                if other != id and ended > attempt.started:
                    seen = f"{other} and {id} ran side by side, and both wrote and read {path}"
                    yield self._doubt(seen, path, [other, id])
        elif read.written < self._first_start:
            return
        elif is_checkpoint:
            yield self._doubt(f"{id} read {path}, which an earlier trial wrote", path, [id])
        elif _CHECKPOINT.search(path):
            # Once results have differed, equal ones are a tie, and no sign of a skipped training.
            if len(self._results) == 1:
                self._models[id] = path
        elif (_MODEL.search(path) or path.endswith(_ARCHIVE)) and path not in self._downloads:
            self._models[id] = path

    def _is_download(self, read: FileRead) -> bool:
        """It is from before a trial's first report, and that trial read it or went on to train."""
        was_read_back = read.is_inherited and read.path in self._downloads
        return any(
            each.start <= read.written <= each.end
            for each in self._set_ups.values()
            if each.precedes_training or was_read_back
        )

    def _doubt(self, seen: str, path: str, trials: list[TrialId]) -> Doubt:
        settings = self._settings
        if settings.base_config:
            how = "the key for that folder in its config:\n  derived: {output_dir: trial_dir}"
        elif settings.command:
            how = "the script's flag for that folder in `command`:\n  --output-dir {trial_dir}"
        else:
            how = f'`trial.dir`:\n  trial.dir / "{Path(path).name}"'
        fix = f"So trials feed on each other. Give each a folder of its own, through {how}"
        other = "If it is a download that is never written again, start the study anew."
        return Doubt(f"{seen}\n{fix}\n{other}", trials)
