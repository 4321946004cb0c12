"""What the frameworks' callbacks share: they pass each fit on to the trial that runs it.

A trial may run several fits, such as folds. Their steps follow each other. Only the first fit has
its checkpoints marked, because fits often write to the same paths, so a trial that is interrupted
in a later fit starts over.
"""

from __future__ import annotations

import contextlib
import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from sweeper.integrations._seeds import doubt_fixed_seed
from sweeper_workers.protocol.messages import NameMetric, SetSystemAttr
from sweeper_workers.trial.checkpoints import Checkpoints
from sweeper_workers.trial.client import Client, current_client, rank
from sweeper_workers.trial.plain import number
from sweeper_workers.trial.trial import current_trial

_MOST_FITS = "sweeper_most_fits"


@dataclass
class _Fits:
    """What the fits of one attempt have done so far, on one rank."""

    count: int = 0
    last_report: int = -1
    end: int = 0
    """The trial's step at which the next fit begins."""
    starts: list[int] = field(default_factory=list)
    """The trial's steps at which fits began. A fit that is tried again begins at the same one."""
    resumed_from: str | None = None
    """The name of the trial's checkpoint from which the first fit went on."""


class Reporter:
    """Passes the metrics and checkpoints of a callback's fits on to the current trial.

    It holds no trial, so that a framework can pickle it for the ranks that it spawns.
    """

    def __init__(self, metric: str) -> None:
        if not isinstance(metric, str):
            raise TypeError(
                'SweeperCallback takes the name of a metric, as in SweeperCallback("val_loss");'
                " it finds the trial by itself"
            )
        self.metric = metric
        self._seen: set[str] = set()
        self._fits = _Fits()
        self._shift = 0
        """What turns a step of this fit into a step of the trial."""

    def begin(self, checkpoint: str | None, seed: int, seed_fix: str) -> None:
        """A fit begins. `checkpoint` is the name of the file or folder that it goes on from."""
        if not (client := current_client()):
            return
        record, checkpoints = _fit_record(client), _checkpoints(client)
        fits = self._fits = _Fits(**json.loads(record.read_text())) if record.exists() else _Fits()
        fits.count += 1
        fits.starts = sorted({*fits.starts, fits.end})
        self._shift = fits.end
        if fits.count == 1 and (last := checkpoints.last) and last.name == checkpoint:
            fits.resumed_from = checkpoint
        self._save(client)
        if rank():
            return
        client.connection.ask(NameMetric(name=self.metric))
        if fits.count == 1:
            doubt_fixed_seed(client, seed, seed_fix)
            return
        checkpoints.forget_marked()
        if checkpoint and checkpoint == fits.resumed_from:
            client.doubt(
                f"fit {fits.count} goes on from `{checkpoint}`, the checkpoint of the first fit\n"
                "  Pass `trial.last_checkpoint` itself to each fit, not a value read earlier."
            )

    @property
    def counts_samples(self) -> bool:
        """False outside a sweep, and in a study that began with optimizer steps."""
        client = current_client()
        return bool(client and not client.assignment.counts_optimizer_steps)

    def plan(self, first: int, last: int | None, *, in_samples: bool) -> None:
        """The fit is to train between these steps of its own. Sets the trial's length from that.

        A later fit may go on counting where the one before it ended, and not from 0. The fits still
        to come are taken to be as many as other trials had, and as long as this one.
        """
        if not (client := current_client()):
            return
        fits = self._fits
        if fits.count > 1:
            self._shift = fits.end - first
        if rank():
            return
        most = client.read("study_system_attrs").get(_MOST_FITS, 1)
        if (to_come := most - len(fits.starts)) < 0:
            client.connection.ask(SetSystemAttr(of="study", key=_MOST_FITS, value=len(fits.starts)))
        if not last:
            client.set_max_step(None)
            return
        end = last + self._shift
        given = client.assignment.budget_max_step
        if in_samples and fits.count == 1 and given not in (None, end):
            client.doubt(
                f"`max_step` gives {given}, but SweeperCallback counts samples, and this fit has"
                f" {end}\n  The budget would be counted in the wrong unit.\n"
                "  Remove `max_step`: the callback gives each trial its length."
            )
        client.set_max_step(end + max(to_come, 0) * (end - fits.end) or None)

    def log(self, metrics: Mapping[str, Any], step: int) -> None:
        """Store those of the metrics that are numbers."""
        if (client := current_client()) and (numbers := _numbers(metrics)):
            self._seen.update(numbers)
            client.log(numbers, max(step + self._shift, 0))

    def judge(self, metrics: Mapping[str, Any], step: int, *, alone: bool = False) -> bool:
        """Report the metric if it is there, and say whether to prune.

        `alone` is for a rank that passes the answer to the others itself.
        """
        client, step = current_client(), step + self._shift
        if not client or len(client.assignment.directions) > 1:
            return False
        if self.metric not in metrics or step <= self._fits.last_report:
            return False
        # A fit that raises an exception never reaches `finish`, and the next fit may still run.
        self._fits.last_report = self._fits.end = step
        self._save(client)
        client.report(metrics[self.metric], step)
        return client.should_prune(alone=alone)

    def mark_checkpoint(self, path: str | Path) -> None:
        if self._fits.count == 1 and (trial := current_trial()):
            trial.mark_checkpoint(path)

    def finish(self, step: int, metrics: Mapping[str, Any], *, has_evaluated: bool) -> None:
        """The fit has ended after this many of its steps, with these as its last metrics."""
        if not (client := current_client()):
            return
        self._fits.end = max(self._fits.end, step + self._shift)
        self._save(client)
        self._seen.update(metrics)
        if rank() or self.metric in self._seen or len(client.assignment.directions) > 1:
            return
        # Only this fit may lack the metric: it is short, or has gone on from its last checkpoint.
        if client.read("reports") or any(t.intermediate_values for t in client.read("trials")):
            return
        missing = f"SweeperCallback never saw `{self.metric}`, so no trial can be stopped early"
        seen = ", ".join(sorted(self._seen)) or "none"
        if has_evaluated:
            client.doubt(
                f"{missing}\n  The metrics were: {seen}.\n"
                '  Name one that the fit logs: SweeperCallback("NAME")'
            )
        client.warn(f"{missing}; the metrics were: {seen}", key=f"never saw {self.metric}")

    def _save(self, client: Client) -> None:
        record = _fit_record(client)
        record.parent.mkdir(parents=True, exist_ok=True)
        record.write_text(json.dumps(asdict(self._fits)))


def _checkpoints(client: Client) -> Checkpoints:
    return Checkpoints(Path(client.assignment.checkpoints))


def _fit_record(client: Client) -> Path:
    return _checkpoints(client).fit_record(client.assignment.attempt, rank() or 0)


def _numbers(metrics: Mapping[str, Any]) -> dict[str, float]:
    numbers = {}
    for name, value in metrics.items():
        with contextlib.suppress(TypeError):
            numbers[name] = number(value, name)
    return numbers
