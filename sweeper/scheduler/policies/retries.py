"""Runs a trial again: for `retries`, after a loss, with less memory, or for `--retry-failed`."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace

from sweeper.access.snapshot import StudySnapshot
from sweeper.config.settings import Settings
from sweeper.diagnosis import Verdict
from sweeper.resources.ladders import next_rung
from sweeper.scheduler import messages as m
from sweeper.scheduler import policy as p
from sweeper.scheduler.policies.defaults import defaults_are_due, defaults_spec
from sweeper.scheduler.specs import TrialSpec
from sweeper.scheduler.states import MAX_RESTARTS, Attempt, Cut, with_verdict
from sweeper.study.record import Misfit, Outcome, Record, Rung

MAX_LOSSES = 3
"""A trial that loses its supervisor or its machine this often is taken to be the cause."""
MAX_BLIND_CONTINUATIONS = 20
"""For a trial that reports no steps, so that there is no telling whether it gets further."""


def repeats_of_failed(settings: Settings, study: StudySnapshot) -> Iterator[TrialSpec]:
    """A new trial for each that has failed, with its parameters."""
    retriable = study.retriable
    present = None if defaults_are_due(settings, study) else study.latest_of_defaults
    for trial in (trial for trial in study.trials if trial.number in retriable):
        is_defaults = settings.defaults and trial is present
        spec = defaults_spec(settings) if is_defaults else TrialSpec("retry")
        yield replace(
            spec,
            params=spec.params if is_defaults else {**trial.fixed, **trial.drawn},
            real_values=trial.real_floats,
            omitted=trial.record.omitted,
            replaces=trial.number,
        )


@dataclass
class Retries(p.Policy):
    """Says what follows an attempt. Every way of running again has a limit."""

    retries: int
    is_command: bool = False

    def hear(self, news: p.News, sweep: p.Sweep) -> tuple[()]:
        if isinstance(news, m.Steered):
            self.retries = news.settings.retries
        return ()

    def review(self, end: p.AttemptEnd, sweep: p.Sweep) -> p.Rerun | Record | None:
        attempt, ending, record = end.attempt, end.ending, end.record
        if not (record and attempt.trial):
            return None
        if isinstance(ending, Cut):
            return _after_cut(record, ending, attempt.trial.restarts + 1)
        told = f"{ending.outcome}: {ending.reason}"
        if ending.outcome.is_out_of_memory and not ending.crowded:
            return self._recover(record, ending, attempt, told)
        if ending.outcome.is_fault and record.retries < self.retries:
            why = f"{told}; retry {record.retries + 1} of {self.retries}"
            return p.Rerun(record.but(retries=record.retries + 1), why)
        if ending.crowded and (rung := next_rung(record.rung)):
            return p.Rerun(self._on_rung(record, rung), f"{told}; again with less")
        return None

    def _recover(
        self, record: Record, verdict: Verdict, attempt: Attempt, told: str
    ) -> p.Rerun | Record:
        step = attempt.progress.last_step
        if attempt.checkpointed and _got_further(record, step):
            record = record.but(continuations=record.continuations + 1, furthest_step=step)
            return p.Rerun(record, f"{told}; going on from its checkpoint")
        on_gpu = verdict.outcome is Outcome.GPU_OOM
        capacity = attempt.room.gpu if on_gpu else attempt.room.host
        misfit = Misfit(rung=record.rung, on_gpu=on_gpu, capacity=capacity)
        record = record.but(misfits=(*record.misfits, misfit))
        if rung := next_rung(record.rung):
            values = ", ".join(f"{ladder.name}={ladder.value}" for ladder in rung)
            return p.Rerun(self._on_rung(record, rung), f"{told}; again with {values}")
        return with_verdict(record, verdict)

    def _on_rung(self, record: Record, rung: Rung) -> Record:
        """A command must not resume from the files that it wrote under other settings."""
        return record.but(rung=rung, starts_over=self.is_command)


def _after_cut(record: Record, cut: Cut, in_a_row: int) -> p.Rerun | Record:
    if cut is Cut.LOST and record.losses + 1 >= MAX_LOSSES:
        reason = f"{cut.value} {MAX_LOSSES} times"
    elif cut in (Cut.STALE, Cut.PREEMPTED, Cut.STARTS_OVER) and in_a_row >= MAX_RESTARTS:
        reason = f"{cut.value} {MAX_RESTARTS} times in a row"
    elif cut is Cut.OUTLASTED and in_a_row >= MAX_LOSSES:
        fix = "raise `slurm.time`, or save checkpoints more often"
        reason = f"{cut.value} without getting further; {fix}"
    else:
        losses, starts_over = record.losses + (cut is Cut.LOST), cut is Cut.STARTS_OVER
        return p.Rerun(record.but(losses=losses, starts_over=starts_over), cut.value)
    return with_verdict(record, Verdict(Outcome.CRASH, reason=reason, cause=reason))


def _got_further(record: Record, step: int | None) -> bool:
    if step is None:
        return record.furthest_step is None and record.continuations < MAX_BLIND_CONTINUATIONS
    return record.furthest_step is None or step > record.furthest_step
