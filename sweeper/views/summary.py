"""The closing summary: the best result, what went wrong, advice, and where the files are."""

from __future__ import annotations

import shlex
import sys
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from rich.text import Text

from sweeper.access.snapshot import StudySnapshot, TrialSnapshot
from sweeper.analysis.advice import advice_of
from sweeper.analysis.answer import Answer, Result, basis_of
from sweeper.analysis.finalists import way_to_confirm, without_seeds
from sweeper.analysis.results import Leaders, group_failures
from sweeper.analysis.verdict import Confirmed
from sweeper.formatting import (
    counted,
    one_line,
    printable,
    show_params,
    show_value,
    show_values,
)
from sweeper.study.layout import shown
from sweeper.views import event_lines, explanation
from sweeper.views.comparison import comparison_lines
from sweeper.views.console import size_of, write_lines
from sweeper.views.events import Event, SweepEnded
from sweeper.views.exports import BEST_JSON, BEST_LINK, TRIALS_CSV

_MOST_LISTED = 10
_FILES = {
    f"{BEST_LINK}/": "the files that the best trial saved",
    BEST_JSON: "the best values and parameters",
    TRIALS_CSV: "a row for each trial",
    "report.html": "plots, for a browser",
    "trials/": "each trial's log, metrics and files",
}


class SummaryView:
    """Prints the summary when the sweep ends."""

    def show(self, event: Event) -> None:
        if isinstance(event, SweepEnded):
            # In a terminal, an empty line sets the summary off from the progress lines.
            write_lines([Text()] * sys.stdout.isatty(), sys.stdout)
            print_summary(event.study)

    def close(self) -> None:
        pass


def print_summary(study: StudySnapshot) -> None:
    width, answer = _width(), Answer(study)
    confirmed = answer.confirmed
    summary = list(_heading(study))
    for section in (
        _result(study, answer, width),
        _doubt(study),
        explanation.summary_lines(study, width),
        _failures(study, width),
        _advice(study, answer, width),
        _files(study, answer),
        () if confirmed else _how_to_confirm(study, answer),
        _confirmation(answer, width),
    ):
        if section_lines := list(section):
            summary += [Text(), *section_lines]
    write_lines(summary, sys.stdout)


def print_confirmation(confirmed: Confirmed) -> None:
    study, width = confirmed.study, _width()
    answer, summary = Answer(study), [Text()] * sys.stdout.isatty()
    summary += [*_result(study, answer, width), Text(), *_files(study, answer), Text()]
    write_lines([*summary, *_confirmation(answer, width)], sys.stdout)


def _width() -> int:
    return min(size_of(sys.stdout).columns, 120) - 1


def _fitted(line: Text, width: int) -> Iterable[Text]:
    """In a file, the line stays whole, so that `grep` finds it."""
    return event_lines.wrapped(line, width, 4) if sys.stdout.isatty() else [line]


def _heading(study: StudySnapshot) -> Iterator[Text]:
    short = study.n_trials is not None and study.spent < study.n_trials
    count = f"{study.spent} of {study.n_trials} trials" if short else counted(study.spent, "trial")
    if study.budget:
        count = (
            f"{event_lines.budget_spent(study.budget)}, in {counted(len(study.trials), 'trial')}"
        )
    yield Text.assemble((f"{one_line(study.name)} {study.state}", "bold"), f" after {count}")
    if study.trials:
        yield Text("  ") + event_lines.tally(Counter(trial.outcome for trial in study.trials))


def _result(study: StudySnapshot, answer: Answer, width: int) -> Iterator[Text]:
    losses = Leaders(study.directions).losses
    if best := answer.best:
        yield from _best(best, answer.verdict, study)
    elif front := sorted(answer.front, key=lambda trial: losses(trial) or ()):
        directions = ", ".join(study.directions)
        yield Text.assemble(
            ("Pareto front: ", "bold"), f"{counted(len(front), 'trial')} ({directions})"
        )
        # Evenly spaced along the front, with both of its ends.
        places = {round(n * (len(front) - 1) / (_MOST_LISTED - 1)) for n in range(_MOST_LISTED)}
        listed = [front[place] for place in sorted(places)]
        for line in event_lines.aligned(
            [
                (f"trial {t.number}", show_values(t.values or ()), show_params(t.params))
                for t in listed
            ]
        ):
            yield from _fitted(line, width)
        if len(front) > len(listed):
            yield Text(f"  and {len(front) - len(listed)} more, in {BEST_JSON}", "dim")
    elif study.doubts_direction:
        yield Text("No trial is the best until `direction` is set.", "yellow")
    elif any(trial.values for trial in study.trials):
        yield Text("Every trial that completed broke a constraint.", "yellow")
    else:
        yield Text("No trial completed.", "yellow")


def _best(best: Result, verdict: Confirmed | None, study: StudySnapshot) -> Iterator[Text]:
    trial, value = best.trial, show_value(best.value, 6)
    if verdict and best.candidate and best.seeds:
        value = verdict.score_of(best.candidate)
    where = "with your defaults" if verdict and best.is_defaults else f"in trial {trial.number}"
    where += ", which was resumed from a checkpoint" * (trial.was_resumed and not verdict)
    yield Text.assemble(("Best value: ", "bold"), (value, "bold green"), f", {where}")
    yield from _parameters(trial, without_seeds(trial, study) if verdict else trial.params)
    if not best.seeds:
        yield Text(f"This value is from {basis_of(best.to_json())}.")
    if not verdict:
        yield from _against_defaults(trial, study)
    if not study.folder.is_confirmation:
        folder = printable(shlex.quote(shown(study.folder.path)))
        yield Text(f"To train it again without Sweeper: sweep show {folder}")


def _doubt(study: StudySnapshot) -> Iterator[Text]:
    if study.doubt:
        yield Text("Stopped on a doubt", "bold")
        yield from (Text(f"  {printable(line)}") for line in study.doubt.splitlines())


def _confirmation(answer: Answer, width: int) -> Iterator[Text]:
    """A row for each candidate, then the verdict and any caveats."""
    if (comparison := list(comparison_lines(answer, width))) or not (confirmed := answer.confirmed):
        yield from comparison
        return
    result = confirmed.result
    yield Text(f"Confirmation on {counted(len(result.seeds), 'fresh seed')}", "bold")
    rows = [
        (
            confirmed.name_of(each),
            confirmed.score_of(each) + ", then dropped" * each.dropped,
            show_params(confirmed.params_of(each)),
        )
        for each in result.candidates
    ]
    for line in event_lines.aligned(rows):
        yield from _fitted(line, width)
    verdict, *others = confirmed.sentences()
    yield Text()
    is_better = confirmed.holds and result.comparison.verdict == "better"
    yield Text(verdict, "bold green" if is_better else "bold")
    yield from map(Text, others)


def _how_to_confirm(study: StudySnapshot, answer: Answer) -> Iterator[Text]:
    if answer.best and not study.folder.is_confirmation:
        begun = study.folder.confirmation.manifest.exists()
        if study.state == "interrupted" and not begun:
            return  # The search comes first.
        if begun and study.settings.get("confirm") and study.state != "finished":
            yield Text("The confirmation is unfinished, and goes on when the sweep does.")
            return
        why = "The confirmation is unfinished. To go on"
        why = why if begun else "One seed may be luck. To rerun the best on fresh seeds"
        yield Text(f"{why}: {way_to_confirm(study)}")


def _against_defaults(best: TrialSnapshot, study: StudySnapshot) -> Iterator[Text]:
    if trial := study.defaults:
        if trial.number == best.number:
            yield Text("These are your defaults: no trial that completed did better.")
        elif trial.values:
            yield Text(
                f"Your defaults gave {show_values(trial.values, 6)}, in trial {trial.number}."
            )
        else:
            yield Text(f"Your defaults, in trial {trial.number}, have no value: {trial.outcome}.")
    elif study.settings.get("defaults") and (trial := study.latest_of_defaults):
        why = one_line(study.why_not_the_defaults(trial) or "")
        yield Text(f"Trial {trial.number} was only a starting point: {why}.")


def _parameters(trial: TrialSnapshot, params: Mapping[str, Any]) -> Iterator[Text]:
    own = dict.fromkeys(trial.record.omitted, "the script's own")
    settled = {**params, **own, **event_lines.rung_of(trial)}
    return event_lines.aligned([(one_line(name), show_value(v, 6)) for name, v in settled.items()])


def _failures(study: StudySnapshot, width: int) -> Iterator[Text]:
    groups = group_failures(study.trials)
    if groups:
        yield Text("Failures", "bold")
    for group in groups[:_MOST_LISTED]:
        example, count = group.example, len(group.trials)
        line = Text.assemble(
            "  ",
            (f"{count} × {group.outcome}", event_lines.style_of(group.outcome)),
            f", {'such as' if count > 1 else 'in'} trial {example.number}",
            f": {one_line(example.record.reason)}" if example.record.reason else "",
        )
        yield from _fitted(line, width)
        for pointer in event_lines.where_to_look(example, study, width - 2):
            yield Text("  ") + pointer
    if others := groups[_MOST_LISTED:]:
        count = sum(len(group.trials) for group in others)
        yield Text(f"  and {count} more with other causes, in {TRIALS_CSV}", "dim")


def _advice(study: StudySnapshot, answer: Answer, width: int) -> Iterator[Text]:
    hints = list(advice_of(study, answer))
    if hints:
        yield Text("Advice", "bold")
    for hint in hints:
        yield from event_lines.wrapped(Text(f"  - {hint}"), width, 4)


def _files(study: StudySnapshot, answer: Answer) -> Iterator[Text]:
    folder = study.folder.path
    yield Text.assemble(("Files", "bold"), f" in {printable(shown(folder))}")
    files = dict(_FILES)
    if any((folder / BEST_LINK).glob("*")):
        files[f"{BEST_LINK}/"] += ", on the best of its fresh seeds" if answer.verdict else ""
    else:
        own = "{trial_dir}" if study.settings.get("command") else "trial.dir"
        files[f"{BEST_LINK}/"] = f"empty; a model saved outside {own} may be another trial's"
    yield from event_lines.aligned([each for each in files.items() if (folder / each[0]).exists()])
