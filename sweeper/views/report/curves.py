"""Learning curves, thinned so that neither the report's size nor its cost grows with the study."""

from __future__ import annotations

import math
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Mapping, Sequence
from itertools import chain, islice, zip_longest
from pathlib import Path
from typing import Any

from sweeper.access.snapshot import StudySnapshot, TrialSnapshot
from sweeper.analysis.results import Leaders, leaders_of
from sweeper.study.layout import file_size
from sweeper.study.metrics import REPORTED, Measurement

MOST_TRIALS = 100
MOST_METRICS = 12
MOST_POINTS = 150
MOST_BYTES = 256_000_000
"""No further trial's metrics.jsonl is opened once this much has been gone through."""

_Curve = Mapping[int, float]


def learning_curves(study: StudySnapshot) -> list[dict[str, Any]]:
    """For each metric, a line for each chosen trial, and a note on what is left out."""
    measured = [trial for trial in study.trials if trial.last_step is not None or _size(trial)]
    chosen = _chosen(measured, leaders_of(study))
    lines: dict[str, list[dict[str, Any]]] = defaultdict(list)
    every_name: set[str] = set()
    allowance, unread = MOST_BYTES, 0
    for trial in chosen:
        curves = _curves_of(trial, with_logged=allowance > 0)
        if size := _size(trial):
            unread += allowance <= 0
            allowance -= size
        every_name.update(curves)
        for name, curve in curves.items():
            if name in lines or len(lines) < MOST_METRICS or name == REPORTED:
                lines[name].append({"number": trial.number, **_thinned(curve)})

    def note(name: str) -> str:
        trials = len(chosen) - (0 if name == REPORTED else unread)
        left_out = []
        if trials < len(measured):
            left_out.append(f"{trials:,} of {len(measured):,} trials (the best, and a sample)")
        if len(lines) < len(every_name):
            left_out.append(f"the first {len(lines)} of {len(every_name):,} metrics")
        if any(len(line["steps"]) == MOST_POINTS for line in lines[name]):
            left_out.append(f"at most {MOST_POINTS} evenly spaced points of each curve")
        rest = "Each trial's metrics.jsonl has everything."
        return f"Shown: {'; '.join(left_out)}. {rest}" if left_out else ""

    names = sorted(lines, key=lambda name: name != REPORTED)
    return [{"name": name, "lines": lines[name], "note": note(name)} for name in names]


def trial_curves(trial: TrialSnapshot) -> list[dict[str, Any]]:
    """A line for each metric of one trial."""
    curves = _curves_of(trial, with_logged=True)
    names = sorted(curves, key=lambda name: name != REPORTED)
    return [{"name": name, "number": trial.number, **_thinned(curves[name])} for name in names]


def _curves_of(trial: TrialSnapshot, *, with_logged: bool) -> dict[str, _Curve]:
    logged = _logged(trial.folder.metrics) if with_logged and trial.folder and _size(trial) else {}
    return {**logged, **({REPORTED: trial.reports} if trial.reports else {})}


def _chosen(measured: Sequence[TrialSnapshot], leaders: Leaders) -> list[TrialSnapshot]:
    """The best trials and a sample of all, by turns, so that any first few hold some of each."""
    front = {trial.number for trial in leaders.front}
    best = sorted(measured, key=lambda t: (t.number not in front, leaders.losses(t) or (math.inf,)))
    turns = chain.from_iterable(zip_longest(best, _spread(measured, MOST_TRIALS // 2)))
    return list(islice({trial.number: trial for trial in turns if trial}.values(), MOST_TRIALS))


def _size(trial: TrialSnapshot) -> int:
    return file_size(trial.folder.metrics) if trial.folder else 0


def _logged(path: Path) -> Mapping[str, _Curve]:
    """Points from the whole length of each curve in a metrics file.

    Parsing is the cost, so only a sample of lines is parsed. The lines are first grouped by their
    first metric and their number of metrics, so that a rarely logged metric keeps its points.
    """
    groups: dict[tuple[bytes, int], list[int]] = defaultdict(list)
    curves: dict[str, dict[int, float]] = defaultdict(dict)
    with path.open("rb") as file:
        offset = 0
        for line in file:
            if line.endswith(b"}\n"):  # Otherwise the line is still being written.
                start = line.find(b"{", 1)
                groups[line[start : line.find(b'":', start)], line.count(b":")].append(offset)
            offset += len(line)
        sample = []
        groups_with: dict[str, dict[int, list[int]]] = defaultdict(dict)
        for offsets in groups.values():
            for offset in _spread(offsets, MOST_POINTS):
                file.seek(offset)
                if not (measurement := Measurement.from_line(file.readline())):
                    continue
                sample.append((offset, measurement))
                for name in measurement.metrics if measurement.step is None else ():
                    groups_with[name][offsets[0]] = offsets
    for offset, measurement in sorted(sample, key=lambda pair: pair[0]):
        for name, value in measurement.metrics.items():
            step = measurement.step
            if step is None:  # The values that were logged before this one are counted.
                step = sum(bisect_left(each, offset) for each in groups_with[name].values())
            curves[name][step] = value
    return curves


def _thinned(curve: _Curve) -> dict[str, Any]:
    steps = _spread(sorted(curve), MOST_POINTS)
    values = [float(f"{curve[step]:.6g}") if math.isfinite(curve[step]) else None for step in steps]
    return {"steps": steps, "values": values}


def _spread(items: Sequence[Any], count: int) -> Sequence[Any]:
    """At most `count` items at even distances, with the first and the last."""
    if len(items) <= count:
        return items
    return [items[i * (len(items) - 1) // (count - 1)] for i in range(count)]
