"""The study as the JSON from which the page's scripts draw the report and the live page.

Optuna's own plots are not used. Importing them takes over a second at the end of every sweep (more
with scikit-learn), they pass users' text to Plotly as markup, they show what the sampler drew and
not what the objective saw, and they would draw a trial that ran out of memory as merely pruned.
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import asdict, astuple
from datetime import datetime
from itertools import islice
from typing import Any

from sweeper.access.snapshot import StudySnapshot, TrialSnapshot
from sweeper.analysis.advice import advice_of
from sweeper.analysis.answer import Answer
from sweeper.analysis.effects import Effect
from sweeper.analysis.explanation import Explanation, good_of
from sweeper.analysis.results import FailureGroup, attributes_of, group_failures
from sweeper.analysis.verdict import read_confirmed
from sweeper.formatting import one_line, printable
from sweeper.search.points import count_choices
from sweeper.study.record import CONFIRMS
from sweeper.views.comparison import comparison_data
from sweeper.views.report.curves import learning_curves
from sweeper.views.status import pending_jobs

MOST_COLUMNS = 20
"""Of user attributes, and of logged metrics."""
MOST_CAUSES = 50
MOST_NUMBERS = 20
LONGEST_TEXT = 300
LONGEST_TRACEBACK = 20_000


def report_data(study: StudySnapshot) -> dict[str, Any]:
    """All the parts at once. The live page gets each of them when it changes."""
    return {
        **progress_data(study),
        **results_data(study),
        "now": wall_clock(datetime.now()),
        "trials": [trial_row(trial) for trial in study.trials],
        "logged": [row for row in map(logged_row, study.trials) if row[1]],
        "curves": learning_curves(study),
        "explanations": explanation_data(study),
        "confirmed": confirmed_data(study),
        "compared": comparison_data(study),
    }


def progress_data(study: StudySnapshot) -> dict[str, Any]:
    """What costs little to find out, and may change with no trial changing."""
    count = len(study.directions)
    names = study.study.metric_names or (
        ["value"] if count == 1 else [f"value {index}" for index in range(count)]
    )
    return {
        "name": study.name,
        "state": study.state,
        "spent": study.spent,
        "nTrials": study.n_trials and max(study.n_trials, study.spent),
        "budget": asdict(study.budget) if study.budget else None,
        "queue": pending_jobs(study),
        "objectives": [
            {"name": name, "direction": direction}
            for name, direction in zip(names, study.directions, strict=True)
        ],
    }


def results_data(study: StudySnapshot) -> dict[str, Any]:
    """What follows from all the trials together."""
    groups = group_failures(study.trials)
    on_log_scale = {
        name
        for trial in study.trials
        for name, distribution in trial.stored.distributions.items()
        if getattr(distribution, "log", False)
    }
    answer = Answer(study)
    return {
        "answer": _answer(answer),
        "leaders": [trial.number for trial in answer.front],
        "advice": list(advice_of(study, answer)),
        "logScale": sorted(on_log_scale),
        "failures": [_failure(group) for group in groups[:MOST_CAUSES]],
        "rarerCauses": len(groups[MOST_CAUSES:]),
    }


def explanation_data(study: StudySnapshot) -> list[dict[str, Any]]:
    """One for each objective, and none for the runs of a confirmation."""
    count = 0 if study.folder.is_confirmation else len(study.directions)
    return [_explanation(Explanation(study, index)) for index in range(count)]


def _explanation(explanation: Explanation) -> dict[str, Any]:
    return {
        "whatMatters": explanation.what_matters(),
        "tooNarrow": explanation.too_narrow(),
        "moreBudget": explanation.more_budget(),
        "space": "\n".join(explanation.next_space()) if explanation.has_enough_trials else None,
        "parameters": [_parameter(*each) for each in explanation.parameters.items()],
    }


def _parameter(name: str, effect: Effect) -> dict[str, Any]:
    """An estimate is a list of its low end, its middle and its high end."""
    is_range = not count_choices(effect.distribution)
    return {
        "name": name,
        "importance": effect.importance and astuple(effect.importance),
        "isRange": is_range,
        "good": good_of(effect) if effect.matters else None,
        "goodRange": effect.good if effect.matters and is_range else None,
        "curve": [[cell(value), *map(cell, astuple(result))] for value, result in effect.curve],
    }


def _answer(answer: Answer) -> dict[str, Any] | None:
    """What to use. None with no result, or with several objectives."""
    if not (best := answer.best):
        return None
    return {
        "number": best.trial.number,
        "isDefaults": best.is_defaults,
        "params": _cells(best.trial.params),
        "value": cell(best.value),
        "interval": best.interval and [cell(end) for end in best.interval],
        "seeds": best.seeds,
        "verdict": answer.verdict and answer.verdict.result.comparison.verdict,
    }


def confirmed_data(study: StudySnapshot) -> dict[str, Any] | None:
    if not (confirmed := read_confirmed(study)):
        return None
    more = {"sentences": confirmed.sentences(), "defaults": confirmed.plan.defaults}
    return {**confirmed.to_json(), **more}


def trial_row(trial: TrialSnapshot) -> dict[str, Any]:
    has_log = trial.folder and trial.record.attempts
    row = {
        "number": trial.number,
        "outcome": trial.outcome.value,
        "values": trial.values and [cell(value) for value in trial.values],
        "infeasible": (trial.values and not trial.feasible) or None,
        "params": _cells(trial.params),
        "attributes": _cells(attributes_of(trial), MOST_COLUMNS) or None,
        "step": trial.last_step,
        "report": None if trial.values or trial.last_report is None else cell(trial.last_report),
        "started": trial.started and wall_clock(trial.started),
        "ended": trial.ended and wall_clock(trial.ended),
        "seconds": (seconds := trial.seconds) and round(seconds, 3),
        "attempts": trial.record.attempts or None,
        "finalist": (finalist := trial.user_attrs.get(CONFIRMS)),
        "seed": None if finalist is None else trial.record.seed,
        "resumed": trial.was_resumed or None,
        "frozenMemory": trial.frozen_memory,
        "hostMemory": trial.record.peak_host_memory,
        "gpuMemory": trial.record.peak_gpu_memory,
        "reason": trial.record.reason and cell(trial.record.reason),
        # The link is relative to the report, so that it holds wherever the folder is moved.
        "log": f"trials/{trial.number:04d}/output.log" if has_log else None,
    }
    return {key: value for key, value in row.items() if value is not None}


def logged_row(trial: TrialSnapshot) -> tuple[int, dict[str, float | str]]:
    return trial.number, _cells(trial.logged, MOST_COLUMNS)


def cell(value: object) -> float | str:
    """A number that JavaScript holds exactly, or else text."""
    if isinstance(value, float) and math.isfinite(value):
        return value
    if type(value) is int and abs(value) <= 2**53:
        return value
    return one_line(str(value), LONGEST_TEXT)


def wall_clock(moment: datetime) -> int:
    """Milliseconds as if local time were UTC, because Plotly shows dates in UTC."""
    return round((moment.replace(tzinfo=None) - datetime(1970, 1, 1)).total_seconds() * 1000)


def _cells(values: Mapping[str, Any], most: int | None = None) -> dict[str, float | str]:
    return {name: cell(value) for name, value in islice(values.items(), most)}


def _failure(group: FailureGroup) -> dict[str, Any]:
    record = group.example.record
    evidence = record.traceback or record.reason or "No reason was recorded."
    return {
        "outcome": group.outcome.value,
        "reason": printable(record.reason or ""),
        "count": len(group.trials),
        "numbers": [trial.number for trial in group.trials[:MOST_NUMBERS]],
        "example": group.example.number,
        "evidence": printable(evidence[-LONGEST_TRACEBACK:]),
    }
