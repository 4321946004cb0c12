"""Checks `derived`, `require` and `max_step` against the space, before any trial is run."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping
from graphlib import CycleError
from itertools import filterfalse, islice
from typing import Any

from optuna.samplers import BruteForceSampler, RandomSampler

from sweeper.config.algorithms import innermost_sampler
from sweeper.config.draft import Draft
from sweeper.config.expressions import (
    Expression,
    TooLarge,
    derive,
    in_order,
    needed_by,
    spelling_of,
)
from sweeper.config.readers import Invalid, KeyPath, Mistakes, closest
from sweeper.config.settings import Settings
from sweeper.config.space import draw_params, real_values, requirements

_OF_THE_TRIAL = {"trial_dir": "trial", "trial_number": 1, "seed": 1}
"""The names that every expression may use, each with a value that stands in for a trial's."""
DRAWS_FOR_REQUIRE = 10_000
_DRAWS_FOR_DERIVED = 30
_ONLY_PARAMETERS = (
    "is checked before there is a trial, so it can use only parameters; remove the rest"
)


def check_expressions(draft: Draft) -> None:
    settings, space, mistakes = draft.settings, draft.space, draft.mistakes
    before, derived = len(mistakes), settings.derived
    declared = [*draft.parameters, *draft.names_under("derived")]
    known = [*map(spelling_of, declared), *_OF_THE_TRIAL]
    for path, expression in _by_path(settings):
        for name in sorted(expression.names - {*known}):
            mistakes.add(path, f"`{name}` is not known; {_fix_for(name, known)}")
    for name in derived.keys() & {*space, *settings.fallbacks, "trial_dir", "trial_number"}:
        mistakes.add(("derived", name), "already names something else; rename one of the two")
    try:
        in_order(derived)
    except CycleError as error:
        cycle = error.args[1][::-1]
        mistakes.add(("derived", cycle[0]), f"is a cycle ({' needs '.join(cycle)}); break it")
    for check in _check_require, _check_derived, _check_max_step:
        if len(mistakes) == before and {*declared} <= {*space, *derived}:
            check(settings, mistakes)


def _by_path(settings: Settings) -> Iterator[tuple[KeyPath, Expression]]:
    yield from ((("derived", name), each) for name, each in settings.derived.items())
    yield from ((("require", index), each) for index, each in enumerate(settings.require))
    if isinstance(settings.max_step, Expression):
        yield ("max_step",), settings.max_step


def _fix_for(name: str, known: Collection[str]) -> str:
    if name.lower() in ("true", "false", "null"):
        return "write True, False or None, as in Python"
    if match := closest(name, known):
        return f"did you mean `{match}`?"
    return f"declare it in `space` or `derived`, or for text put it in quotes: \"'{name}'\""


def _random_params(settings: Settings, *expressions: Expression) -> Iterator[dict[str, Any]]:
    """The same draws each time, of only the expressions' parameters and their parents."""
    space, needed = settings.space, needed_by(expressions, settings.derived)
    names = {name for name in space if spelling_of(name) in needed}
    names |= {parent for name in names for parent in requirements(space)[name]}
    part = {name: each for name, each in space.items() if name in names}
    distributions = {name: each.distribution for name, each in part.items()}
    sampler: Any = RandomSampler(0)
    while True:
        drawn = draw_params(
            part, lambda name: sampler.sample_independent(None, None, name, distributions[name])
        )
        yield real_values(part, drawn)


def _needs_a_trial(settings: Settings, expression: Expression) -> bool:
    space, derived = settings.space, settings.derived
    needed = needed_by([expression], derived)
    used = (expression, *(e for name, e in derived.items() if spelling_of(name) in needed))
    return bool(needed & _OF_THE_TRIAL.keys() - {*space}) or any(each.reads_disk for each in used)


def _check_require(settings: Settings, mistakes: Mistakes) -> None:
    required, before = settings.requirements, len(mistakes)
    if not required.expressions:
        return
    if isinstance(innermost_sampler(settings.sampler), BruteForceSampler):
        mistakes.add("require", "cannot go with a BruteForceSampler; use `sampler: grid`")
    for index, expression in enumerate(required.expressions):
        if _needs_a_trial(settings, expression):
            mistakes.add(("require", index), _ONLY_PARAMETERS)
            continue
        sample = list(islice(_random_params(settings, expression), _DRAWS_FOR_DERIVED))
        failures = [_failure_of(required.value_of, expression, params) for params in sample]
        if failure := _worth_refusing(failures):
            mistakes.add(("require", index), failure.mistakes[0].message)
            continue
        sound = (params for params, failed in zip(sample, failures, strict=True) if not failed)
        kinds = {type(required.value_of(expression, params, None)) for params in sound}
        if bool not in kinds and kinds - {type(None)}:
            message = f"is no condition; compare it, as in `{expression.text} == 0`"
            mistakes.add(("require", index), f"`{expression.text}` {message}")
    if len(mistakes) > before:
        return
    draws = _random_params(settings, *required.expressions)
    for params in islice(draws, DRAWS_FOR_REQUIRE):
        if not (unmet := required.first_unmet(params)):
            return
    assert unmet
    mistakes.add(
        ("require", required.expressions.index(unmet)),
        f"none of {DRAWS_FOR_REQUIRE:,} random draws meets all of `require`; mend `{unmet.text}`,"
        " or work one of its parameters out from the others under `derived`",
    )


def _check_derived(settings: Settings, mistakes: Mistakes) -> None:
    if derived := settings.derived:
        sample = _allowed_params(settings, *derived.values())
        failures = [_failure_of(derive, derived, _OF_THE_TRIAL | params) for params in sample]
        if failure := _worth_refusing(failures):
            mistakes += failure.mistakes


def _check_max_step(settings: Settings, mistakes: Mistakes) -> None:
    if not isinstance(expression := settings.max_step, Expression):
        return
    if _needs_a_trial(settings, expression):
        mistakes.add("max_step", _ONLY_PARAMETERS)
        return
    try:
        for params in _allowed_params(settings, expression):
            settings.checked_max_step_for(params)
    except Invalid as invalid:
        mistakes.add("max_step", invalid.mistakes[0].message)


def _allowed_params(settings: Settings, *expressions: Expression) -> Iterator[dict[str, Any]]:
    """A few draws for these expressions that meet `require`."""
    draws = _random_params(settings, *expressions, *settings.require)
    allowed = filterfalse(settings.requirements.first_unmet, islice(draws, 1000))
    return islice(allowed, _DRAWS_FOR_DERIVED)


def _failure_of(function: Any, what: object, params: Mapping[str, Any]) -> Invalid | None:
    try:
        function(what, params)
    except Invalid as invalid:
        return invalid
    return None


def _worth_refusing(failures: list[Invalid | None]) -> Invalid | None:
    """An expression may fail for a few values, as on a division by zero, but not for all."""
    too_large = (each for each in failures if isinstance(each, TooLarge))
    return next(too_large, failures[0] if failures and all(failures) else None)
