"""A command as the objective: reads its arguments and its metric, and finds torchrun in it."""

from __future__ import annotations

import re
import shlex
from collections.abc import Iterable, Mapping, Sequence
from itertools import pairwise
from pathlib import PurePath
from typing import Any

from sweeper.config import readers
from sweeper.config.readers import Invalid, Mistake
from sweeper_workers.command.placeholders import names_used
from sweeper_workers.protocol.job import Metric

TRIAL_PLACEHOLDERS = ("trial_dir", "trial_number", "seed")
BATCH_PLACEHOLDERS = ("micro_batch", "grad_accum")

_OPERATOR = re.compile(r"\|[|&]?|&&?|;|<|[12&]?>>?(&[12]|/\S+)?")
_ASSIGNMENT = re.compile(r"[A-Za-z_]\w*=")
_CONTINUATION = re.compile(r"(?<=\s)\\\s")
_PORT = re.compile(r"--master[-_]port(=\d+)?$")
_PROCESSES = re.compile(r"--nproc(?:[-_]per[-_]node)?[= ]([1-9]\d{0,5})")


def read_command(value: object) -> tuple[str, ...]:
    arguments = _split(value) if isinstance(value, str) else readers.several(_argument)(value)
    if not arguments or not arguments[0]:
        raise Invalid("is empty; write the program and its arguments, as in `python train.py`")
    if operator := next(filter(_OPERATOR.fullmatch, arguments), None):
        raise Invalid(
            f"`{operator}` needs a shell, and commands run without one; put the line in a script"
            " and run that (a trial's output is saved in any case)"
        )
    if assignment := _ASSIGNMENT.match(arguments[0]):
        raise Invalid(f"`{assignment[0]}...` needs a shell; set the variable under `env`")
    return arguments


def _split(line: str) -> tuple[str, ...]:
    # YAML has often folded a continued line's newline into a space already.
    lexer = shlex.shlex(_CONTINUATION.sub("", readers.text(line)), posix=True)
    lexer.whitespace_split, lexer.commenters = True, ""
    lexer.whitespace += "\xa0"  # As in a line that was copied from a web page.
    try:
        return tuple(lexer)
    except ValueError as error:
        raise Invalid(f"cannot be split ({str(error).lower()}); mend it, or write a list") from None


def _argument(value: object) -> str:
    if isinstance(value, Mapping) and list(value.values()) == [None]:
        # To YAML, an unquoted {lr} is a mapping.
        return f"{{{next(iter(value))}}}"
    return readers.text(value)


def _pattern(value: object) -> str:
    try:
        groups = re.compile(pattern := readers.text(value)).groups
    except (re.error, OverflowError, RecursionError) as error:
        raise Invalid(f"is not a regular expression: {error}") from None
    if groups != 1:
        raise Invalid(f"must have one group, around the number, as in 'loss (\\S+)' (has {groups})")
    return pattern


METRIC_KEYS: dict[str, readers.Reader[Any]] = {
    "name": readers.label,
    "pattern": _pattern,
    "step": readers.label,
    "reduce": readers.word("last", "best", "mean"),
    "window": readers.whole(1),
    "file": readers.label,
}


def read_metric(value: object) -> Metric:
    hints = {"goal": "set `direction` at the top level", "regex": "use `pattern`"}
    given = readers.fields(readers.named(value), METRIC_KEYS, required=("name",), hints=hints)
    is_mean = given.get("reduce") == "mean"
    if "window" in given and not is_mean:
        raise Invalid(Mistake(("window",), "goes only with `reduce: mean`; add that"))
    if "file" in given and is_mean:
        message = "`file` holds one value, which has no mean; remove one of them"
        raise Invalid(Mistake(("reduce",), message))
    return Metric(**given)


def read_micro_batch_of(value: object) -> str | int:
    if isinstance(value, str) and not value.strip().isdecimal():
        return readers.label(value)
    return readers.whole(1)(value)


def placeholders_of(arguments: Sequence[str], parameters: Iterable[str] = ()) -> set[str]:
    """The names that the arguments ask for. A flag counts as the name that it stands for."""
    return names_used(arguments, [*parameters, *TRIAL_PLACEHOLDERS, *BATCH_PLACEHOLDERS])


def names_a_port(arguments: Sequence[str]) -> bool:
    return any(_PORT.match(argument) for argument in arguments)


def torchrun_ranks(arguments: Sequence[str]) -> int | None:
    """How many processes torchrun starts, where it is given a number. None for other commands."""
    modules = {("-m", "torch.distributed.run"), ("-m", "torch.distributed.launch")}
    pairs = list(pairwise(arguments))
    if modules.isdisjoint(pairs) and "torchrun" not in (PurePath(each).name for each in arguments):
        return None
    options = (*arguments, *map(" ".join, pairs))
    return next((int(match[1]) for match in map(_PROCESSES.fullmatch, options) if match), 1)
