"""Reads the entries of `space`, and checks their conditions against each other."""

from __future__ import annotations

import json
import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from decimal import Decimal
from graphlib import CycleError, TopologicalSorter
from typing import Any

from optuna.distributions import CategoricalDistribution, FloatDistribution, IntDistribution

from sweeper.config import readers
from sweeper.config.readers import Invalid, Mistake, Mistakes, shown, suggestion
from sweeper.config.space import Cases, Choices, Dimension, Floats, Integers, Space, requirements

RANGE_KEYS: dict[str, readers.Reader[Any]] = {
    "low": readers.number,
    "high": readers.number,
    "log": readers.boolean,
    "step": readers.number,
    "type": readers.word("int", "float", aliases={"integer": "int"}),
}
_HINTS = {
    "min": "use `low`",
    "max": "use `high`",
    "values": "write the choices as a bare list, as in `batch_size: [16, 32]`, or use `choices`",
    "distribution": "use `log: true` or `type`",
}


def read_dimension(value: Any) -> Dimension:
    match value:
        case Dimension():
            return value
        case CategoricalDistribution():
            return Choices(read_choices(value.choices))
        case IntDistribution() | FloatDistribution():
            kind = "int" if isinstance(value, IntDistribution) else "float"
            bounds = {key: getattr(value, key) for key in ("low", "high", "log", "step")}
            return _read_range(bounds | {"type": kind})
        case range() if value:
            low, high = sorted((value[0], value[-1]))
            return _read_range({"low": low, "high": high, "step": abs(value.step), "type": "int"})
        case Mapping() if "cases" in value:
            return _read_cases(value)
        case Mapping() if "choices" in value:
            hints = dict.fromkeys(RANGE_KEYS, "it belongs to a range, and cannot go with `choices`")
            given = readers.fields(value, _LIST_KEYS, required=("choices",), hints=hints)
            return Choices(given["choices"], when=given.get("when", {}))
        case Mapping():
            return _read_range(value)
    return Choices(read_choices(value))


def _read_cases(value: Mapping[Any, Any]) -> Dimension:
    """The form that the Hydra plugin writes, and in which a study stores it."""
    known = {"by": readers.text, "cases": readers.several(read_dimension), "when": _read_when}
    given = readers.fields(value, known, required=("by", "cases"))
    parent, cases = given["by"], given["cases"]
    if not cases or any([*case.when] != [parent] or isinstance(case, Cases) for case in cases):
        raise Invalid("each of `cases` needs a `when` on the one parameter that `by` names")
    allowed = tuple(each for case in cases for each in case.when[parent])
    return Cases(parent, cases, when={**given.get("when", {}), parent: allowed})


def _read_allowed(value: Any) -> tuple[Any, ...]:
    if not (allowed := readers.several(readers.data)(readers.data(value))):
        raise Invalid("lists no value, so the parameter would never exist; list at least one")
    return allowed


_read_when = readers.mapping(_read_allowed)


def read_choices(value: Any) -> tuple[Any, ...]:
    choices = readers.data(list(value) if isinstance(value, range) else value)
    if not isinstance(choices, list):
        raise readers.expected("a list such as [16, 32], or a range {low: 1, high: 4}", value)
    if not choices:
        raise Invalid("has no choices; list at least one")
    seen = set()
    for choice in choices:
        # Optuna finds a choice by equality, for which 1, 1.0 and true are the same.
        key = (json.dumps(choice, sort_keys=True),) if isinstance(choice, list | dict) else choice
        if key in seen:
            raise Invalid(f"{shown(choice)} equals an earlier choice; keep one of the two")
        seen.add(key)
    return tuple(choices)


_LIST_KEYS: dict[str, readers.Reader[Any]] = {"choices": read_choices, "when": _read_when}


def _read_range(value: Mapping[Any, Any]) -> Dimension:
    mistakes = Mistakes()
    known = RANGE_KEYS | _LIST_KEYS  # With `choices`, a misspelling of that gets its suggestion.
    # A misspelt bound is one mistake, not an unknown key and a missing one.
    required = ("low", "high") if value.keys() <= known.keys() else ()
    given = readers.fields(value, known, mistakes, required=required, hints=_HINTS)
    if not given.keys() >= {"low", "high"}:
        raise Invalid(*mistakes)
    low, high, log, step = given["low"], given["high"], given.get("log", False), given.get("step")
    numbers = (low, high, step or 1)
    written_whole = all(isinstance(each, int) for each in numbers)
    whole = given.get("type", "int" if written_whole else "float") == "int"

    def check(holds: bool, message: str) -> None:
        if not holds:
            mistakes.add((), message)

    check(low <= high, f"`low` ({low}) must not be above `high` ({high}); swap them")
    check(not log or low > 0, f"`low` must be above 0 when `log` is true (got {low})")
    check(step is None or step > 0, f"`step` must be above 0 (got {step})")
    check(not log or not step or (whole and step == 1), "`log` cannot go with `step`; remove one")
    check(
        "type" in value or log or not (whole and (low, high) == (0, 1)),
        "0 to 1 could be two integers or any fraction; add `type: float` or `type: int`",
    )
    check(
        not whole or all(each == int(each) for each in numbers),
        "`low`, `high` and `step` must be whole numbers with `type: int`",
    )
    check(
        not (whole or step) or max(abs(low), abs(high)) <= readers.MAX_WHOLE * abs(step or 1),
        "has more steps than Optuna can tell apart; narrow it, or use `type: float` with no `step`",
    )
    mistakes.raise_if_any()
    when = given.get("when", {})
    if whole:
        steps = range(int(low), int(high) + 1, int(step or 1))
        return Integers(steps[0], steps[-1], log, steps.step, when=when)
    return Floats(float(low), float(high), log, float(step) if step else None, when=when)


def range_up_to(start: float, stop: float, step: float, *, whole: bool) -> dict[str, Any]:
    """As a config spells it, a range that leaves out `stop`, as those of Hydra and W&B do.

    It counts in decimals, so that three steps of 0.1 make 0.3.
    """
    first, end, stride = (Decimal(str(number)) for number in (start, stop, step))
    last = first + stride * (math.ceil((end - first) / stride) - 1)
    kind = int if whole else float
    low, high = sorted((kind(first), kind(last)))
    return {"low": low, "high": high, "step": abs(kind(step)), "type": kind.__name__}


def link_conditions(space: Space) -> dict[str, Dimension]:
    """Check each `when` against its parents. Returns the space with the values in their types."""
    mistakes, linked = Mistakes(), {}
    for name, dimension in space.items():
        when = {}
        for parent, allowed in dimension.when.items():
            with mistakes.under(name, "when", parent):
                when[parent] = _values_of_parent(space, parent, allowed)
        linked[name] = replace(dimension, when=when)
    try:
        TopologicalSorter({name: each.when for name, each in linked.items()}).prepare()
    except CycleError as error:
        cycle = error.args[1][::-1]
        message = f"is a cycle ({' needs '.join(cycle)}); remove one of these conditions"
        raise Invalid(*mistakes, Mistake((cycle[0], "when"), message)) from None
    for name, needs in requirements(linked).items():
        for parent in (parent for parent, allowed in needs.items() if not allowed):
            message = f"never holds, as no value of `{parent}` suits all of the parents; mend one"
            mistakes.add((name, "when"), message)
    mistakes.raise_if_any()
    return linked


def _values_of_parent(space: Space, name: str, values: Sequence[Any]) -> tuple[Any, ...]:
    if (parent := space.get(name)) is None:
        raise Invalid(f"is not in `space`; {suggestion(name, space)}")
    if isinstance(parent, Cases):
        raise Invalid(f"has a range that depends on `{parent.parent}`; name that one here instead")
    if parent.points() is None:
        raise Invalid("is continuous, so it never takes one given value; add `step` to it")
    return tuple(parent.value_of(parent.read(value)) for value in values)
