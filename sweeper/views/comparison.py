"""The result of `compare`, for the terminal and for the page."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

from rich.text import Text

from sweeper.access.snapshot import StudySnapshot
from sweeper.analysis.answer import Answer
from sweeper.analysis.compared_values import Compared, Row
from sweeper.analysis.results import jsonable
from sweeper.formatting import counted, one_line, show_params
from sweeper.views import event_lines


def comparison_lines(answer: Answer, width: int) -> Iterator[Text]:
    """The table, what qualifies it, and last the sentence for a report."""
    if not (compared := answer.compared):
        return
    seeds = f" on {counted(compared.seeds, 'fresh seed')}" * bool(compared.seeds)
    yield Text(f"Comparison of {one_line(compared.by)}{seeds}", "bold")
    headings, *rows = event_lines.aligned(compared.table())
    headings.stylize("dim")
    yield from (headings, *rows)
    if tuned := [(row.name, show_params(row.params)) for row in compared.rows if row.params]:
        yield Text("Tuned settings", "bold")
        for line in event_lines.aligned(tuned):
            yield from event_lines.wrapped(line, width, 4)
    yield from (Text(f"  {each}") for each in _trends(compared))
    yield from (Text(), *map(Text, _notes(answer, compared)))
    yield Text(compared.sentence(), "bold")


def comparison_data(study: StudySnapshot) -> dict[str, Any] | None:
    """What comparison.js draws. None without `compare`."""
    answer = Answer(study) if study.settings.get("compare") else None
    if not (answer and (compared := answer.compared)):
        return None
    return {
        "by": one_line(compared.by),
        "unit": compared.unit,
        "baseline": compared.baseline.name,
        "table": compared.table(),
        "sentence": compared.sentence(),
        "notes": [*_trends(compared), *_notes(answer, compared)],
        "values": [_value_data(row) for row in compared.rows],
    }


def _value_data(row: Row) -> dict[str, Any]:
    told = row.to_json()
    progress = [(spent, trial.values, trial.number) for spent, trial in row.tuning.progress()]
    return {
        **{key: told[key] for key in ("number", "spent", "gain", "verdict", "undertuned")},
        "name": row.name,
        "settings": show_params(row.params),
        "progress": jsonable(progress),
    }


def _trends(compared: Compared) -> Sequence[str]:
    """Where the values are numbers, how each best setting moves with them."""
    if not all(type(row.tuning.value) in (int, float) for row in compared.rows):
        return []
    from sweeper.analysis.scaling import trends  # It imports scipy, which is slow.

    return trends(compared.study, compared.by).sentences


def _notes(answer: Answer, compared: Compared) -> Iterator[str]:
    yield from compared.caveats()
    if confirmed := answer.confirmed:
        yield from confirmed.sentences()[bool(confirmed.compared) :]
