"""Makes a trial's stored state agree with its metrics.jsonl, after a kill or a new start."""

from __future__ import annotations

import optuna

from sweeper.coordinator.trial_requests import OpenTrial
from sweeper.storage import amending, internals
from sweeper.study.metrics import latest_reports
from sweeper.study.record import AttemptSummary, Outcome, Record


def recover(trial: OpenTrial, record: Record, *, has_budget: bool) -> Record:
    """The record with which the trial waits in this run. Only a budget leaves trials paused."""
    if record.outcome is Outcome.RUNNING and len(trial.live.study.directions) == 1:
        record = _with_last_attempt(trial, record)
    is_paused = record.outcome is Outcome.PAUSED and has_budget
    outcome = Outcome.PAUSED if is_paused else Outcome.INTERRUPTED
    return record.but(outcome=outcome, frozen_memory=None)


def drop_replaced_reports(study: optuna.Study, trial: OpenTrial) -> None:
    """An earlier attempt may have reported steps that the last one never came to."""
    if latest := latest_reports(trial.folder.metrics):
        stale = {step for step in trial.so_far.intermediate_values if step >= min(latest)}
        amending.drop_reports(study, internals.id_of(trial.live), stale - latest.keys())


def _with_last_attempt(trial: OpenTrial, record: Record) -> Record:
    """Store the reports that only metrics.jsonl has, since that file is ahead of the storage."""
    latest = latest_reports(trial.folder.metrics)
    reports = {step: line for step, line in latest.items() if line.attempt == record.attempts}
    known = trial.so_far.intermediate_values
    news = {s: line.value for s, line in reports.items() if repr(known.get(s)) != repr(line.value)}
    internals.add_reports_and_attrs(trial.live, dict(sorted(news.items())))
    has_summary = sum(not each.is_thawed for each in record.history) >= record.attempts
    if has_summary:  # Only what it reported after a thaw is missing.
        summed = (record.history[-1].last_step or 0) if record.was_paused_last else float("inf")
        reports = {step: line for step, line in reports.items() if step > summed}
    if not reports:
        return record
    times = [line.time for line in reports.values()]
    span = times[-1] - times[0]
    pace = span / max(1, len(times) - 1)
    summary = AttemptSummary(
        outcome=Outcome.INTERRUPTED,
        seconds=pace + span,
        first_step=next(iter(reports)),
        last_step=max(reports),
        first_report=pace,
        last_report=pace + span,
        is_thawed=has_summary,
    )
    return record.but(history=(*record.history, summary))
