"""The expressions in a config: a small part of Python that can run no other code."""

from __future__ import annotations

import ast
import math
import os
import re
import sys
import warnings
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from graphlib import TopologicalSorter
from pathlib import Path
from typing import Any

import simpleeval

from sweeper.config import readers
from sweeper.config.readers import Invalid

_LONGEST = 2000
_FORMAT = re.compile(r"(?:\D|\d{1,3}(?!\d))*")
"""A format whose width and precision are small enough to write."""
_SYNTAX = (
    *(ast.Constant, ast.Name, ast.Load, ast.List, ast.Tuple, ast.Subscript, ast.Call),
    *(ast.UnaryOp, ast.BinOp, ast.BoolOp, ast.Compare, ast.IfExp, ast.boolop, ast.cmpop),
    *(ast.UAdd, ast.USub, ast.Not, ast.JoinedStr, ast.FormattedValue),
    *(ast.Add, ast.Sub, ast.Mult, ast.Div, ast.FloorDiv, ast.Mod, ast.Pow),
)


class TooLarge(Invalid):
    """A value would take too much time or memory to work out."""


class Absent(Exception):
    """An expression needs a parameter that this trial does not have."""


def _power(base: Any, exponent: Any) -> Any:
    math.pow(base, exponent)  # This overflows at once, where a power of integers might never end.
    return base**exponent


def _remainder(left: Any, right: Any) -> Any:
    if isinstance(left, str):
        raise TypeError("`%` is for numbers; write text as an f-string")
    return left % right


def _round(number: float, digits: int | None = None) -> float:
    if digits is not None and abs(digits) > sys.float_info.max_10_exp:
        raise OverflowError
    return round(number, digits)


_OPERATORS = simpleeval.DEFAULT_OPERATORS | {ast.Pow: _power, ast.Mod: _remainder}
_FUNCTIONS: dict[str, Callable[..., Any]] = {
    **{each.__name__: each for each in (min, max, abs, int, float)},
    **{name: getattr(math, name) for name in ("ceil", "floor", "sqrt", "log", "exp")},
    "round": _round,
}
_CALLABLE = (*_FUNCTIONS, "exists")


def spelling_of(name: str) -> str:
    """How an expression names a parameter, such as Hydra's `+model.depth` or `batch-size`."""
    return name.lstrip("+").replace("-", "_")


@dataclass(frozen=True)
class Expression:
    """An expression that has been checked for its syntax, but not yet for its names."""

    text: str
    tree: ast.expr = field(compare=False, repr=False)
    names: frozenset[str] = field(compare=False)
    reads_disk: bool = field(compare=False)

    def evaluate(self, values: Mapping[str, Any], cwd: Path = Path()) -> Any:
        """Raises `Absent` if it needs a name that `values` lacks, and `Invalid` if it fails."""
        evaluator = simpleeval.EvalWithCompoundTypes(
            _OPERATORS,
            _FUNCTIONS | {"exists": lambda path: os.path.exists(cwd / path)},
            {spelling_of(name): value for name, value in values.items()},
        )
        try:
            value = evaluator.eval(self.text, self.tree)
            if isinstance(value, int | float) and not math.isfinite(value):
                raise OverflowError
            return readers.data(value)
        except simpleeval.NameNotDefined:
            raise Absent from None
        except (OverflowError, simpleeval.IterableTooLong):
            raise TooLarge(f"`{self.text}` gives a value that is too large") from None
        except (ArithmeticError, LookupError, TypeError, ValueError, RecursionError) as error:
            raise Invalid(f"`{self.text}` cannot be worked out: {error}") from None


class _JoinDots(ast.NodeTransformer):
    """Reads `model.depth` as one name, so that no attribute of a value is ever looked up."""

    def visit_Attribute(self, node: ast.Attribute) -> ast.expr:
        owner = self.visit(node.value)
        return ast.Name(f"{owner.id}.{node.attr}", node.ctx) if type(owner) is ast.Name else node


def read_expression(value: object) -> Expression:
    text = readers.label(value) if isinstance(value, str) else repr(readers.data(value))
    if len(text) > _LONGEST:
        raise Invalid(f"is longer than {_LONGEST} characters; split it into several values")
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # Python warns of the backslashes in a Windows path.
            tree = _JoinDots().visit(ast.parse(f"({text}\n)", mode="eval").body)
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        raise Invalid(
            f"{readers.shown(text)} is not an expression; write it as in Python, such as"
            ' `lr / 10` or `trial_dir + "/out"`'
        ) from None
    nodes = list(ast.walk(tree))
    for node in nodes:
        _check(node)
    called = [node.func for node in nodes if isinstance(node, ast.Call)]
    names = frozenset(n.id for n in nodes if isinstance(n, ast.Name) and n not in called)
    return Expression(text, tree, names, any(ast.unparse(each) == "exists" for each in called))


def _check(node: ast.AST) -> None:
    if isinstance(node, ast.Call) and (name := ast.unparse(node.func)) not in _CALLABLE:
        raise Invalid(f"`{name}` cannot be called; {readers.suggestion(name, _CALLABLE)}")
    if isinstance(node, ast.BitXor):
        raise Invalid("`^` is not a power; write `**`")
    is_allowed = isinstance(node, _SYNTAX)
    if isinstance(node, ast.FormattedValue):
        parts = ast.walk(node.format_spec) if node.format_spec else ()
        is_allowed = node.conversion == -1 and all(map(_is_plain_format, parts))
    if not is_allowed:
        raise Invalid(
            f"`{ast.unparse(node) or type(node).__name__}` is not allowed; an expression has only"
            " arithmetic, comparisons, `a if c else b`, f-strings and a few functions"
        )


def _is_plain_format(node: ast.AST) -> bool:
    if isinstance(node, ast.Constant):
        return bool(_FORMAT.fullmatch(str(node.value)))
    return isinstance(node, ast.JoinedStr)


def in_order(derived: Mapping[str, Expression]) -> list[str]:
    """The names, each after those that it needs. Raises `graphlib.CycleError`."""
    by_spelling = {spelling_of(name): name for name in derived}
    needs = {
        name: [by_spelling[each] for each in sorted(expression.names & by_spelling.keys())]
        for name, expression in derived.items()
    }
    if "seed" in needs.get("seed", ()):  # `seed: seed` passes the trial's own seed on.
        needs["seed"].remove("seed")
    return list(TopologicalSorter(needs).static_order())


def needed_by(expressions: Iterable[Expression], derived: Mapping[str, Expression]) -> set[str]:
    """All the names that the expressions use, directly or through derived values."""
    by_spelling = {spelling_of(name): expression for name, expression in derived.items()}
    found: set[str] = set()
    waiting = list(expressions)
    while waiting:
        new = waiting.pop().names - found
        found |= new
        waiting += (by_spelling[name] for name in new & by_spelling.keys())
    return found


def derive(
    derived: Mapping[str, Expression], values: Mapping[str, Any], cwd: Path = Path()
) -> dict[str, Any]:
    """The derived values. One that needs an absent parameter is absent too. Raises `Invalid`."""
    found: dict[str, Any] = {}
    for name in in_order(derived):
        try:
            with suppress(Absent):
                found[name] = derived[name].evaluate({**values, **found}, cwd)
        except Invalid as invalid:
            raise type(invalid)(invalid.mistakes[0]._replace(path=("derived", name))) from None
    return {name: found[name] for name in derived if name in found}


def evaluate_for(
    expression: Expression, params: Mapping[str, Any], derived: Mapping[str, Expression]
) -> Any:
    """The value for these parameters, before there is a trial. Raises `Absent` or `Invalid`."""
    needed = needed_by([expression], derived)
    used = {name: each for name, each in derived.items() if spelling_of(name) in needed}
    return expression.evaluate({**params, **derive(used, params)})


@dataclass(frozen=True)
class Requirements:
    """The expressions of `require`, with the derived values that they may name."""

    expressions: tuple[Expression, ...] = ()
    derived: Mapping[str, Expression] = field(default_factory=dict)

    def first_unmet(self, params: Mapping[str, Any]) -> Expression | None:
        """An expression holds if it needs an absent parameter. It does not if it fails."""
        for expression in self.expressions:
            try:
                if not self.value_of(expression, params):
                    return expression
            except Invalid:
                return expression
        return None

    def value_of(
        self, expression: Expression, params: Mapping[str, Any], if_absent: bool | None = True
    ) -> Any:
        try:
            return evaluate_for(expression, params, self.derived)
        except Absent:
            return if_absent
