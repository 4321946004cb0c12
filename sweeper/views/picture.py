"""The picture of a running sweep: its progress, the best so far, and a row for each trial."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from rich.cells import cell_len
from rich.text import Text

from sweeper.study.metrics import REPORTED
from sweeper.views import lines
from sweeper.views.board import Board, Row
from sweeper.views.text import (
    counted,
    one_line,
    show_duration,
    show_params,
    show_size,
    show_value,
    show_values,
    sparkline,
)

_NOTABLE_SILENCE = 10
_LONG_SILENCE = 60
_STYLES = {"trial": "bold", "trend": "cyan", "silent": "yellow"}
_LEFT_ALIGNED = ("metric", "trend", "gpu")


def draw(board: Board, now: float, width: int, height: int) -> list[Text]:
    picture = [_progress(board, now, width), *_standing(board)]
    picture += _table(board, now, width, height - len(picture))
    return [lines.cropped(line, width) for line in picture[:height]]


def _progress(board: Board, now: float, width: int) -> Text:
    total, left = board.n_trials, board.time_left(now)
    facts = [f"{board.spent}/{total} trials" if total else counted(board.spent, "trial")]
    shares = [board.spent / total] if total else []
    if board.began is not None:
        facts.append(show_duration(now - board.began))
        if board.timeout:
            shares.append((now - board.began) / board.timeout)
    if left is not None and left >= 1:
        facts.append(f"about {show_duration(left)} left")
    name = one_line(board.name, max(8, width // 4))
    line = Text.assemble((name, "bold"), "  ")
    # Room for the longest facts is set aside, so that the bar keeps its length as they change.
    length = min(60, width - cell_len(name) - 38 - 2 * len(str(total)))
    if shares and length > 4:
        filled = int(length * min(1, max(shares)))
        line.append("━" * filled, "green").append("─" * (length - filled), "dim").append("  ")
    return line.append(", ".join(facts))


def _standing(board: Board) -> Iterator[Text]:
    if board.outcomes:
        yield lines.tally(board.outcomes)
    if best := board.leaders.best:
        yield Text.assemble(
            (f"best {show_values(best.values or ())}", "bold"),
            f" in trial {best.number}  ",
            (show_params(best.params), "dim"),
        )
    elif front := board.leaders.front:
        points = "  ".join(f"({show_values(trial.values or (), 3)})" for trial in front[-12:])
        yield Text.assemble((f"{len(front)} on the Pareto front  ", "bold"), (points, "dim"))


def _table(board: Board, now: float, width: int, height: int) -> list[Text]:
    rows = list(board.rows.values())
    if not rows:
        return []
    room = height - 2
    listed = rows
    if len(rows) > room:
        # A trial that may be stuck is the last to be left out.
        listed = sorted(rows, key=lambda row: now - row.heard < _LONG_SILENCE)[: max(0, room - 1)]
    listed.sort(key=lambda row: row.trial.number)
    trend = min(board.longest_curve, 8 if width < 100 else 24)
    heading, *body = _columns([_cells(row, now, trend) for row in listed])
    params = [show_params({**row.params, **_lowered(row)}) for row in listed]
    too_long = heading.cell_len + max(map(cell_len, params), default=0) > width
    table = [Text(), heading]
    if too_long and 2 * len(listed) <= room:
        for line, text in zip(body, params, strict=True):
            table += [line, Text(f"       {text}", "dim")]
    else:
        heading.append("parameters" if any(params) else "")
        table += [line.append(text, "dim") for line, text in zip(body, params, strict=True)]
    if len(listed) < len(rows):
        table.append(Text(f"  and {len(rows) - len(listed)} more running", "dim"))
    return table


def _lowered(row: Row) -> dict[str, object]:
    """The fallbacks that the trial has come down to."""
    return {ladder.name: ladder.value for ladder in row.trial.record.rung if ladder.position}


def _cells(row: Row, now: float, trend: int) -> dict[str, str]:
    record, silence = row.trial.record, now - row.heard
    gpus = ",".join(one_line(gpu, 8) for gpu in record.gpus)
    # Once any trial has reported, these columns keep their room, so that the table holds still.
    blank = " " * bool(trend)
    return {
        "trial": str(row.trial.number),
        "attempt": str(record.attempts) if record.attempts > 1 else "",
        "time": show_duration(now - row.began),
        "step": blank if row.step is None else str(row.step),
        "metric": "" if row.metric in (None, REPORTED) else one_line(str(row.metric), 12),
        "value": show_value(row.curve[-1]).rjust(7) if row.curve else blank * 7,
        "trend": sparkline(list(row.curve)[-trend:]).ljust(trend),
        "memory": show_size(row.host_memory) if row.host_memory else " ",
        "gpu": f"{gpus} {show_size(row.gpu_memory) if row.gpu_memory else ''}".strip(),
        "silent": show_duration(silence) if silence >= _NOTABLE_SILENCE else "",
    }


def _columns(rows: Sequence[dict[str, str]]) -> list[Text]:
    """A heading and the rows, aligned. A column that is empty throughout takes no room."""
    names = [name for name in (rows[0] if rows else ()) if any(row[name] for row in rows)]
    widths = {name: max(len(name), *(cell_len(row[name]) for row in rows)) for name in names}

    def padded(name: str, cell: str) -> str:
        space = " " * (widths[name] - cell_len(cell))
        return f"{cell}{space}  " if name in _LEFT_ALIGNED else f"{space}{cell}  "

    heading = Text("".join(padded(name, name) for name in names), "dim")
    return [heading] + [
        Text.assemble(*((padded(name, row[name]), _STYLES.get(name, "")) for name in names))
        for row in rows
    ]
