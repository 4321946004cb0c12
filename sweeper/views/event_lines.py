"""The line of text for each event of a sweep, and how a line is fitted to a width."""

from __future__ import annotations

import shlex
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from rich.cells import cell_len, chop_cells
from rich.text import Text

from sweeper.access.snapshot import BudgetUse, StudySnapshot, TrialSnapshot
from sweeper.formatting import (
    counted,
    one_line,
    printable,
    show_duration,
    show_params,
    show_value,
    show_values,
)
from sweeper.study.layout import shown
from sweeper.study.record import CONFIRMS, Outcome
from sweeper.views.events import AttemptEnded, Notice


def style_of(outcome: Outcome) -> str:
    if outcome.is_failure:
        return "red" if outcome.is_fault else "yellow"
    return "green" if outcome is Outcome.COMPLETE else "blue"


def cropped(line: Text, width: int) -> Text:
    """Cut between words, because the first half of `3.4e-05` would mislead."""
    if line.cell_len <= width:
        return line
    return _split(line, width - 2)[0].append(" …", "dim")


def aligned(rows: Sequence[Sequence[str]], indent: int = 2) -> Iterator[Text]:
    """The rows as lines, with each column as wide as its widest cell."""
    widths = [max(map(cell_len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        cells = (
            cell + " " * (wide - cell_len(cell)) for cell, wide in zip(row, widths, strict=True)
        )
        yield Text((" " * indent + "  ".join(cells)).rstrip())


def wrapped(line: Text, width: int, indent: int) -> Iterator[Text]:
    margin = Text()
    while line.cell_len > (room := max(20, width - len(margin))):
        head, line = _split(line, room)
        yield margin + head
        margin = Text(" " * indent)
    yield margin + line


def _split(line: Text, width: int) -> tuple[Text, Text]:
    fitting = len(chop_cells(line.plain[: width + 1], max(1, width))[0])
    space = line.plain.rfind(" ", fitting // 2, fitting + 1)
    return (line[:fitting], line[fitting:]) if space < 0 else (line[:space], line[space + 1 :])


def rung_of(trial: TrialSnapshot) -> dict[str, Any]:
    return {ladder.name: ladder.value for ladder in trial.record.rung}


def tally(outcomes: Mapping[Outcome, int]) -> Text:
    return Text(", ").join(
        Text(f"{outcomes[outcome]} {outcome}", style_of(outcome))
        for outcome in Outcome
        if outcomes.get(outcome)
    )


def budget_spent(budget: BudgetUse) -> str:
    """Such as "7.2 of 10 trainings" or "1h05m of 8h00m"."""
    is_time = budget.unit == "seconds"
    spent = show_duration(round(budget.spent)) if is_time else f"{budget.spent:.1f}"
    return f"{spent} of {_amount(budget.total, budget.unit)}"


def _amount(amount: float, unit: str) -> str:
    if unit == "seconds":
        return show_duration(round(amount))
    return f"{round(amount, 2):g} training{'s' * (amount != 1)}"


def sweep_began(study: StudySnapshot) -> Text:
    plan = "trials" if study.n_trials is None else counted(study.n_trials, "trial")
    done = f", {study.spent} done" if study.spent else ""
    if budget := study.budget:
        plan = f"a budget of {_amount(budget.total, budget.unit)}{_terms_of(study)}"
        done = f", {_amount(budget.spent, budget.unit)} spent" if budget.spent else ""
    where = one_line(shown(study.folder.path), 4096)
    return Text.assemble((one_line(study.name), "bold"), f": {plan} in {where}{done}")


def _terms_of(study: StudySnapshot) -> str:
    """What one training is, and whether the budget covers the confirmation."""
    assert study.budget
    settings, terms = study.settings, []
    if study.budget.unit == "trainings":
        first = "`defaults`" if settings.get("defaults") else "the first trial"
        if study.max_step:
            terms.append(f"each to step {study.max_step:,}")
        else:
            middle = settings.get("max_step") and not settings.get("defaults")
            terms.append(f"each as long as {'the middle of the space' if middle else first}")
    if settings.get("confirm"):
        terms.append("confirmation " + ("on top" if terms else "included"))
    return f" ({'; '.join(terms)})" if terms else ""


def _name_of(trial: TrialSnapshot) -> str:
    if (finalist := trial.user_attrs.get(CONFIRMS)) is None:
        return f"trial {trial.number}"
    return f"run {trial.number} (trial {finalist} on seed {trial.record.seed})"


def attempt_began(trial: TrialSnapshot, *, is_thawed: bool = False) -> Text:
    record = trial.record
    line = f"{_name_of(trial)} {'goes on' if is_thawed else 'started'}"
    if record.place:
        line += f" in {one_line(record.place)}"
    if record.gpus:
        line += f" on GPU {one_line(','.join(record.gpus))}"
    if record.attempts > 1:
        line += f", attempt {record.attempts}"
    return Text(line)


def attempt_ended(event: AttemptEnded) -> Text:
    if event.trial.outcome is Outcome.PAUSED:
        return trial_ended(event.trial)
    return Text.assemble(f"{_name_of(event.trial)}: ", (one_line(event.why), "yellow"))


def trial_ended(trial: TrialSnapshot, *, leads: bool = False) -> Text:
    line = Text.assemble(f"{_name_of(trial)} ", (str(trial.outcome), style_of(trial.outcome)))
    leads = leads and CONFIRMS not in trial.user_attrs  # There, one seed's value decides nothing.
    if trial.values is not None:
        line.append(": ").append(show_values(trial.values), "bold" if leads else "")
        line.append(", resumed" * trial.was_resumed, "dim")
        if leads:
            line.append(", new best" if len(trial.values) == 1 else ", on the front", "bold")
        elif not trial.feasible:
            line.append(", but breaks a constraint", "yellow")
    elif trial.outcome in (Outcome.PRUNED, Outcome.PAUSED) and trial.last_report is not None:
        line.append(f": {show_value(trial.last_report, 5)} at step {trial.last_step}")
    elif trial.record.reason:
        line.append(f": {one_line(trial.record.reason)}")
    if trial.params:
        line.append(f" ({show_params(trial.params)})", "dim")
    return line


def where_to_look(
    trial: TrialSnapshot, study: StudySnapshot, width: int | None = None
) -> list[Text]:
    """A failed trial's log, and how to run it again: on one line, if that fits."""
    if trial.folder is None or not trial.outcome.is_failure:
        return []
    log = f"log: {printable(shown(trial.folder.log))}"
    again = f"again: {printable(_way_to_try(study, trial.number))}"
    both = f"{log}    {again}"
    parts = [both] if width is None or len(both) + 2 <= width else [log, again]
    return [Text(f"  {part}", "dim") for part in parts]


def _way_to_try(study: StudySnapshot, number: int) -> str:
    folder = shown(study.folder.path)
    if study.in_python:
        return f"Sweeper(..., dir={folder!r}).try_trial({number})"
    return f"sweep try {shlex.quote(folder)} {number}"


def notice(event: Notice) -> Text:
    return Text.assemble(("warning: " if event.warning else "", "yellow"), printable(event.text))
