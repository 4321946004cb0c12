"""What a user could change to get more from the next sweep. For ranges, see explanation.py."""

from __future__ import annotations

import math
import statistics
from collections.abc import Iterator, Mapping, Sequence
from itertools import pairwise
from typing import Any

from sweeper.access.snapshot import StudySnapshot, TrialSnapshot
from sweeper.analysis.answer import Answer
from sweeper.config.readers import show_size
from sweeper.formatting import counted, one_line, show_params, show_value
from sweeper.study.record import Outcome

_HEADROOM = 1.1
_LONG_CURVE = 40


def advice_of(study: StudySnapshot, answer: Answer) -> Iterator[str]:
    if answer.best:
        results = [trial for trial in study.trials if trial.values]
        if len(results) > 1 and len({trial.values for trial in results}) == 1:
            yield (
                f"All {counted(len(results), 'trial')} gave the same value, so none is better than"
                " another: check that the script uses its parameters, or widen their ranges."
            )
        if len({trial.record.source for trial in results} - {None}) > 1:
            yield (
                "The code was edited between trials, so their values may not compare. A"
                " confirmation runs the finalists on one version."
            )
        yield from _advice_on_narrowing(answer.best.trial, study)
        yield from _advice_on_noise(results, study.settings)
    yield from advice_on_memory(study.trials, study.settings)
    yield from advice_on_gpu_sharing(study.trials, study.settings)


def _advice_on_narrowing(best: TrialSnapshot, study: StudySnapshot) -> Iterator[str]:
    ranges: Mapping[str, Any] = study.present_ranges
    outside = {
        name: best.params[name]
        for name, value in best.drawn.items()
        if name in ranges and not ranges[name].low <= value <= ranges[name].high
    }
    if outside:
        yield (
            f"The answer is from before the space was narrowed, and has {show_params(outside)}."
            " If that is now ruled out, start a new study, with this one as its `warm_start`."
        )


def _advice_on_noise(
    results: Sequence[TrialSnapshot], settings: Mapping[str, Any]
) -> Iterator[str]:
    """For results that are one last value of a long curve, which jumps as much as they differ."""
    metrics = list(settings.get("metric") or ())
    if len(metrics) != 1 or metrics[0].get("reduce", "last") != "last" or metrics[0].get("file"):
        return
    curves = [[*trial.reports.values()] for trial in results if len(trial.reports) >= _LONG_CURVE]
    if len(curves) < 3:
        return
    ends = (curve[-_LONG_CURVE // 2 :] for curve in curves)
    jump = statistics.median(abs(b - a) for end in ends for a, b in pairwise(end))
    lasts = sorted(curve[-1] for curve in curves)
    if jump > (lasts[-1] - lasts[0]) / 10:
        yield (
            f"Near its end, {one_line(metrics[0]['name'])} jumps by about {show_value(jump, 2)}"
            " from one value to the next, so each result is partly luck. In a new study, set"
            " `reduce: mean` under `metric`."
        )


def advice_on_memory(trials: Sequence[TrialSnapshot], settings: Mapping[str, Any]) -> Iterator[str]:
    lost = sum(max(len(trial.record.misfits), trial.outcome.is_out_of_memory) for trial in trials)
    if lost < 2:
        return
    remedies = []
    if any(trial.outcome.is_out_of_memory for trial in trials):
        used = {ladder.kind for trial in trials for ladder in trial.record.rung}
        command = settings.get("command")
        if "micro_batch" not in used and not settings.get("micro_batch_of"):
            how = "`micro_batch_of`" if command else "trial.micro_batch(batch_size)"
            remedies.append(f"With {how}, such a trial starts again on a smaller batch.")
        if "fallback" not in used and not settings.get("fallbacks"):
            how = "`fallbacks`" if command else "trial.fallback(name, choices)"
            remedies.append(f"With {how}, it can turn to gradient checkpointing or the like.")
    if not settings.get("memory_grows_with"):
        remedies.append("With `memory_grows_with`, what is known not to fit is not tried again.")
    if remedies:
        yield " ".join([f"Trials ran out of memory {lost} times.", *remedies])


def advice_on_gpu_sharing(
    trials: Sequence[TrialSnapshot], settings: Mapping[str, Any]
) -> Iterator[str]:
    records = [trial.record for trial in trials]
    peak = max((record.peak_gpu_memory or 0 for record in records), default=0)
    capacity = min((record.gpu_capacity for record in records if record.gpu_capacity), default=0)
    # A trial that ran out needed more than its peak shows.
    ran_out = any(misfit.on_gpu for record in records for misfit in record.misfits)
    ran_out |= any(trial.outcome is Outcome.GPU_OOM for trial in trials)
    if not peak or not capacity or ran_out or any(len(record.gpus) > 1 for record in records):
        return
    if settings.get("gpus_per_trial") == "auto":
        return
    holds = 100 // math.ceil(100 * peak * _HEADROOM / capacity)
    if holds > max(1, int(1 / (settings.get("gpus_per_trial") or 1))):
        used, total = show_size(peak, "compact"), show_size(capacity, "compact")
        yield (
            f"No trial used more than {used} of the GPU's {total}, so "
            f"a GPU would hold {holds} trials: set `gpus_per_trial: {100 // holds / 100:g}` "
            "and `n_jobs: auto`, or let `gpus_per_trial: auto` find what is fastest."
        )
