"""What `sweep explain` prints, and its few lines in the summary."""

from __future__ import annotations

import shlex
import sys
from collections.abc import Iterator, Sequence

from rich.text import Text

from sweeper.access.snapshot import StudySnapshot
from sweeper.analysis.effects import Effect
from sweeper.analysis.explanation import Explanation, good_of, percent
from sweeper.formatting import counted, one_line, printable
from sweeper.study.layout import shown
from sweeper.views import event_lines
from sweeper.views.console import size_of, write_lines
from sweeper_workers.protocol.job import HYDRA_APPLICATION


def summary_lines(study: StudySnapshot, width: int) -> Iterator[Text]:
    """Nothing for a study that is too small to tell, or that has no one explanation."""
    if len(study.directions) > 1 or study.folder.is_confirmation or study.settings.get("compare"):
        return
    if (explanation := Explanation(study)).has_enough_trials:
        findings = filter(None, (explanation.what_matters(), explanation.too_narrow()))
        for line in (" ".join(findings), explanation.more_budget()):
            yield from event_lines.wrapped(Text(line), width, 2)
        folder = printable(shlex.quote(shown(study.folder.path)))
        yield Text(f"For the details and the next sweep's space: sweep explain {folder}")


def print_explanation(
    study: StudySnapshot, explanation: Explanation, predicted: Sequence[str]
) -> None:
    width = min(size_of(sys.stdout).columns, 100) - 1

    def paragraph(*sentences: str | None) -> list[Text]:
        texts = (Text(printable(each)) for each in sentences if each)
        return [line for text in texts for line in event_lines.wrapped(text, width, 2)]

    findings = explanation.what_matters(), explanation.too_narrow(), explanation.more_budget()
    sections = [paragraph(*findings)]
    if explanation.has_enough_trials:
        rows = [_row(name, effect) for name, effect in explanation.parameters.items()]
        heading, *lines = event_lines.aligned([("parameter", "importance", "good"), *rows])
        sections += [[Text(heading.plain, "bold"), *lines], paragraph(_basis(study, explanation))]
    sections.append(paragraph(*predicted))
    if space := list(explanation.next_space()):
        sections.append([Text(_how_to_go_on(study), "dim"), *map(Text, space)])
    write_lines([line for each in sections if each for line in (Text(), *each)][1:], sys.stdout)


def _row(name: str, effect: Effect) -> tuple[str, str, str]:
    share, importance = effect.importance, "cannot tell"
    if share:
        importance = f"{percent(share.middle)} ({percent(share.low)} to {percent(share.high)})"
    return one_line(name, 100), importance, good_of(effect)


def _basis(study: StudySnapshot, explanation: Explanation) -> str:
    used = [trial for trial in study.trials if trial.number in explanation.results]
    failed = sum(abs(explanation.results[trial.number]) == float("inf") for trial in used)
    predicted = len(used) - failed - sum(bool(t.values and t.feasible) for t in used)
    return (
        f"From {counted(len(used), 'trial')}"
        + f", {predicted} of them unfinished and predicted" * bool(predicted)
        + f", with {failed} that failed counted as the worst" * bool(failed)
        + ". Importance is the share of the differences between results that a parameter explains."
        " Good is what cannot be told from the best. Brackets hold 90% intervals."
    )


def _how_to_go_on(study: StudySnapshot) -> str:
    where = "give Sweeper this as `space`" if study.in_python else "put this in the config"
    if str(study.settings.get("objective")).endswith(HYDRA_APPLICATION):
        where = "put these entries in hydra.sweeper.params"
    limit = "budget" if study.budget else "n_trials"
    kept = " It still holds your defaults." * bool(study.settings.get("defaults"))
    return f"# For the next sweep, {where} and raise `{limit}`.{kept}"
