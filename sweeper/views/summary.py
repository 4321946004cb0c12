"""The closing summary: the best result, what went wrong, where the files are, and advice."""

from __future__ import annotations

import sys
from collections import Counter
from collections.abc import Iterator, Sequence

from rich.cells import cell_len
from rich.text import Text

from sweeper.study.layout import shown
from sweeper.study.snapshot import StudySnapshot, TrialSnapshot
from sweeper.views import advice, lines
from sweeper.views.events import Event, SweepEnded
from sweeper.views.exports import BEST_JSON, BEST_LINK, TRIALS_CSV
from sweeper.views.failures import group_failures
from sweeper.views.ranking import Leaders, leaders_of
from sweeper.views.streams import size_of, write_lines
from sweeper.views.text import counted, one_line, printable, show_params, show_value, show_values

_MOST_LISTED = 10
_FILES = {
    BEST_JSON: "the best values and parameters",
    TRIALS_CSV: "a row for each trial",
    "report.html": "plots, for a browser",
    "trials/": "each trial's log, metrics and files",
}


class SummaryView:
    def show(self, event: Event) -> None:
        if isinstance(event, SweepEnded):
            # Sets it off from the progress lines, where both streams go to one place.
            write_lines([Text()] * sys.stdout.isatty(), sys.stdout)
            print_summary(event.study)

    def close(self) -> None:
        pass


def print_summary(study: StudySnapshot) -> None:
    width = min(size_of(sys.stdout).columns, 120) - 1
    leaders = leaders_of(study)
    summary = list(_heading(study))
    for section in (
        _result(study, leaders, width),
        _failures(study, width),
        _advice(study, leaders.best, width),
        _files(study),
    ):
        if section_lines := list(section):
            summary += [Text(), *section_lines]
    write_lines(summary, sys.stdout)


def _heading(study: StudySnapshot) -> Iterator[Text]:
    short = study.n_trials is not None and study.spent < study.n_trials
    count = f"{study.spent} of {study.n_trials} trials" if short else counted(study.spent, "trial")
    yield Text.assemble((f"{one_line(study.name)} {study.state}", "bold"), f" after {count}")
    if study.trials:
        yield Text("  ") + lines.tally(Counter(trial.outcome for trial in study.trials))


def _result(study: StudySnapshot, leaders: Leaders, width: int) -> Iterator[Text]:
    if best := leaders.best:
        value = show_values(best.values or (), 6)
        yield Text.assemble(
            ("Best value: ", "bold"), (value, "bold green"), f", in trial {best.number}"
        )
        settled = {**best.params, **lines.rung_of(best)}
        yield from _aligned([(one_line(name), show_value(v, 6)) for name, v in settled.items()])
    elif front := sorted(leaders.front, key=lambda trial: leaders.losses(trial) or ()):
        directions = ", ".join(study.directions)
        yield Text.assemble(
            ("Pareto front: ", "bold"), f"{counted(len(front), 'trial')} ({directions})"
        )
        # Evenly spaced along the front, with both of its ends.
        places = {round(n * (len(front) - 1) / (_MOST_LISTED - 1)) for n in range(_MOST_LISTED)}
        listed = [front[place] for place in sorted(places)]
        for line in _aligned(
            [
                (f"trial {t.number}", show_values(t.values or ()), show_params(t.params))
                for t in listed
            ]
        ):
            yield lines.cropped(line, width)
        if len(front) > len(listed):
            yield Text(f"  and {len(front) - len(listed)} more, in {BEST_JSON}", "dim")
    elif any(trial.values for trial in study.trials):
        yield Text("Every trial that completed broke a constraint.", "yellow")
    else:
        yield Text("No trial completed.", "yellow")


def _failures(study: StudySnapshot, width: int) -> Iterator[Text]:
    groups = group_failures(study.trials)
    if groups:
        yield Text("Failures", "bold")
    for group in groups[:_MOST_LISTED]:
        example, count = group.example, len(group.trials)
        line = Text.assemble(
            "  ",
            (f"{count} × {group.outcome}", lines.style_of(group.outcome)),
            f", {'such as' if count > 1 else 'in'} trial {example.number}",
            f": {one_line(example.record.reason)}" if example.record.reason else "",
        )
        # In a file, a reason stays on one line, where `grep` finds it.
        yield from lines.wrapped(line, width, 4) if sys.stdout.isatty() else [line]
        for pointer in lines.where_to_look(example, study, width - 2):
            yield Text("  ") + pointer
    if others := groups[_MOST_LISTED:]:
        count = sum(len(group.trials) for group in others)
        yield Text(f"  and {count} more with other causes, in {TRIALS_CSV}", "dim")


def _advice(study: StudySnapshot, best: TrialSnapshot | None, width: int) -> Iterator[Text]:
    hints: list[str] = []
    if best:
        stored = {trial.number: trial for trial in study.study.get_trials(deepcopy=False)}
        hints += advice.on_ranges(best, stored[best.number].distributions, len(study.trials))
    hints += advice.on_memory(study.trials, study.settings)
    hints += advice.on_gpu_sharing(study.trials, study.settings)
    if hints:
        yield Text("Advice", "bold")
    for hint in hints:
        yield from lines.wrapped(Text(f"  - {hint}"), width, 4)


def _files(study: StudySnapshot) -> Iterator[Text]:
    folder = study.folder.path
    yield Text.assemble(("Files", "bold"), f" in {printable(shown(folder))}")
    described = {f"{BEST_LINK}/": "what the best trial saved in trial.dir", **_FILES}
    yield from _aligned([entry for entry in described.items() if (folder / entry[0]).exists()])


def _aligned(rows: Sequence[Sequence[str]]) -> Iterator[Text]:
    widths = [max(map(cell_len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        cells = (
            cell + " " * (wide - cell_len(cell)) for cell, wide in zip(row, widths, strict=True)
        )
        yield Text(f"  {'  '.join(cells)}".rstrip())
