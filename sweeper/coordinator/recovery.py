"""Takes up the trials that earlier runs left unfinished, as after a kill."""

from __future__ import annotations

from sweeper.coordinator.trial_requests import OpenTrial
from sweeper.storage import internals
from sweeper.study.metrics import REPORTED, read_measurements
from sweeper.study.record import AttemptSummary, Outcome, Record


def recover(trial: OpenTrial, record: Record, *, has_budget: bool) -> Record:
    """The record with which the trial waits in this run. Only a budget leaves trials paused."""
    if record.outcome is Outcome.RUNNING and len(trial.live.study.directions) == 1:
        record = _with_last_attempt(trial, record)
    is_paused = record.outcome is Outcome.PAUSED and has_budget
    return record if is_paused else record.but(outcome=Outcome.INTERRUPTED)


def _with_last_attempt(trial: OpenTrial, record: Record) -> Record:
    """Store the reports that only metrics.jsonl has, since that file is ahead of the storage."""
    reports = [
        (line.step, line.metrics[REPORTED], line.time)
        for line in read_measurements(trial.folder.metrics)
        if line.reported and line.attempt == record.attempts and line.step is not None
    ]
    known = trial.so_far.intermediate_values
    missing = {step: value for step, value, _ in reversed(reports) if step not in known}
    internals.add_reports_and_attrs(trial.live, dict(sorted(missing.items())))
    if not reports or len(record.history) >= record.attempts:
        return record
    span = reports[-1][2] - reports[0][2]
    pace = span / max(1, len(reports) - 1)
    summary = AttemptSummary(
        outcome=Outcome.INTERRUPTED,
        seconds=pace + span,
        first_step=reports[0][0],
        last_step=max(step for step, _, _ in reports),
        first_report=pace,
        last_report=pace + span,
    )
    return record.but(history=(*record.history, summary))
