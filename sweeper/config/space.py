"""A declared search space: its dimensions, the conditions between them, and a trial's draws.

A parameter with `when` exists in a trial only if each parameter named there, its parents, exists
and has one of the listed values.
"""

from __future__ import annotations

import math
import warnings
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from decimal import Decimal
from typing import Any, ClassVar, TypeGuard

from optuna.distributions import (
    BaseDistribution,
    CategoricalDistribution,
    FloatDistribution,
    IntDistribution,
)

from sweeper.config import readers
from sweeper.config.readers import Invalid, Mistakes, shown

_MOST_POINTS_OF_A_CASE = 100_000


@dataclass(frozen=True)
class Dimension(ABC):
    """One parameter: what the sampler draws, and what the trial gets for it."""

    when: Mapping[str, tuple[Any, ...]] = field(default_factory=dict, kw_only=True, hash=False)
    """For each parent, the values with which this parameter exists."""
    is_derived: ClassVar[bool] = False
    """Whether the real value is computed from the drawn one, as in some of W&B's distributions."""

    @property
    @abstractmethod
    def distribution(self) -> BaseDistribution: ...

    def given(self, drawn: Mapping[str, Any]) -> Dimension:
        """The dimension as it is for a trial whose parents have drawn this."""
        return self

    def value_of(self, drawn: Any) -> Any:
        """The real value for what the sampler drew."""
        return drawn

    @abstractmethod
    def read(self, value: Any) -> Any:
        """A value that the user gave, as the sampler would draw it. Raises `Invalid`."""

    @abstractmethod
    def points(self) -> Sequence[Any] | None:
        """What a grid draws. None if the dimension is continuous."""

    def gives(self, drawn: Any, value: Any) -> bool:
        """Whether the trial gets this value for what the sampler drew."""
        return bool(self.value_of(drawn) == value)

    def to_plain(self) -> Any:
        """The dimension as a config spells it."""
        plain = self._plain_values()
        if not self.when:
            return plain
        keys = {"choices": plain} if isinstance(plain, list) else plain
        return keys | {"when": readers.data(self.when)}

    @abstractmethod
    def _plain_values(self) -> Any:
        """The choices or the range as a config spells them."""


Space = Mapping[str, Dimension]


@dataclass(frozen=True)
class Choices(Dimension):
    """A list of values, of any type that JSON has."""

    values: tuple[Any, ...]

    @property
    def distribution(self) -> CategoricalDistribution:
        with warnings.catch_warnings():
            # Optuna warns of lists and mappings, which its storages do keep.
            warnings.simplefilter("ignore")
            return CategoricalDistribution(self.values)

    def read(self, value: Any) -> Any:
        spellings = [readers.data(value)]
        with suppress(Invalid):
            spellings.append(readers.number(value))
        for spelling in spellings:
            if spelling in self.values:
                return self.values[self.values.index(spelling)]
        raise readers.expected(f"one of the choices in `space`, {shown(list(self.values))}", value)

    def points(self) -> Sequence[Any]:
        return self.values

    def _plain_values(self) -> Any:
        return readers.data(self.values)


@dataclass(frozen=True)
class Integers(Dimension):
    """A range of whole numbers, with both bounds included."""

    low: int
    high: int
    log: bool = False
    step: int = 1

    @property
    def distribution(self) -> IntDistribution:
        return IntDistribution(self.low, self.high, log=self.log, step=self.step)

    def read(self, value: Any) -> int:
        number = readers.number(value)
        if number != int(number) or int(number) not in self.points():
            steps = f" in steps of {self.step}" if self.step != 1 else ""
            raise readers.expected(f"a whole number from {self.low} to {self.high}{steps}", value)
        return int(number)

    def points(self) -> range:
        return range(self.low, self.high + 1, self.step)

    def _plain_values(self) -> dict[str, Any]:
        return _plain_range(self, "int", self.step if self.step != 1 else None)


@dataclass(frozen=True)
class Floats(Dimension):
    """A range of real numbers, continuous unless it has a `step`."""

    low: float
    high: float
    log: bool = False
    step: float | None = None

    @property
    def distribution(self) -> FloatDistribution:
        with warnings.catch_warnings():
            # Optuna warns when it brings `high` down to the last step that fits.
            warnings.simplefilter("ignore")
            return FloatDistribution(self.low, self.high, log=self.log, step=self.step)

    def read(self, value: Any) -> float:
        number = float(readers.number(value))
        index = (number - self.low) / self.step if self.step else 0.0
        if not self.low <= number <= self.high or abs(index - round(index)) >= 1e-8:
            steps = f" in steps of {self.step}" if self.step else ""
            raise readers.expected(f"a number from {self.low} to {self.high}{steps}", value)
        return number

    def gives(self, drawn: Any, value: Any) -> bool:
        # Optuna draws three steps of 0.1 as 0.30000000000000004.
        return bool(abs(drawn - value) <= (self.step or 0) / 4)

    def points(self) -> Sequence[float] | None:
        if self.step:
            return _Steps(self.low, self.high, self.step)
        return (self.low,) if self.low == self.high else None

    def _plain_values(self) -> dict[str, Any]:
        return _plain_range(self, "float", self.step)


class _Steps(Sequence[float]):
    """A `range` of floats. It counts in decimals, so that three steps of 0.1 make 0.3."""

    def __init__(self, low: float, high: float, step: float) -> None:
        self._low, self._step = Decimal(str(low)), Decimal(str(step))
        self._indices = range(int((Decimal(str(high)) - self._low) // self._step) + 1)

    def __len__(self) -> int:
        return len(self._indices)

    def __getitem__(self, index: int | slice) -> Any:
        if isinstance(index, slice):
            return [self[each] for each in self._indices[index]]
        return float(self._low + self._indices[index] * self._step)


@dataclass(frozen=True)
class Cases(Dimension):
    """A parameter whose range depends on a parent, as when Hydra's options each bring their own.

    Optuna allows a name only one kind of distribution. So the sampler draws a place from 0 to 1,
    and the range of the case that holds gives the real value. `given` chooses that case.
    """

    parent: str
    cases: tuple[Dimension, ...]
    """The `when` of each has the parent's values for which it holds."""
    chosen: Dimension | None = None
    is_derived = True

    @property
    def distribution(self) -> FloatDistribution:
        return FloatDistribution(0, 1)

    def given(self, drawn: Mapping[str, Any]) -> Dimension:
        for case in self.cases:
            if self.parent in drawn and drawn[self.parent] in case.when[self.parent]:
                return replace(self, chosen=case)
        return self

    def value_of(self, drawn: float) -> Any:
        if not _is_scaled(case := self._case):
            points = case.points() or ()
            return points[min(int(drawn * len(points)), len(points) - 1)]
        low, high = _scaled(case, case.low), _scaled(case, case.high)
        value = low + drawn * (high - low)
        # Rounding lets a value that the user gave come back exactly.
        value = float(f"{math.exp(value) if case.log else value:.12g}")
        return min(max(round(value) if isinstance(case, Integers) else value, case.low), case.high)

    def read(self, value: Any) -> float:
        return _place_in(self._case, self._case.read(value))

    def points(self) -> Sequence[float] | None:
        places: list[float] = []
        for case in [self.chosen] if self.chosen else self.cases:
            points = case.points()
            if points is None or len(points) > _MOST_POINTS_OF_A_CASE:
                return None
            places += [_place_in(case, point) for point in points]
        return places

    @property
    def _case(self) -> Dimension:
        if not self.chosen:
            values = " or ".join(map(shown, self.when[self.parent]))
            raise Invalid(f"its range depends on `{self.parent}`; set that too, to {values}")
        return self.chosen

    def _plain_values(self) -> dict[str, Any]:
        return {"by": self.parent, "cases": [case.to_plain() for case in self.cases]}


def _place_in(case: Dimension, value: Any) -> float:
    if _is_scaled(case):
        low, high = _scaled(case, case.low), _scaled(case, case.high)
        return (_scaled(case, value) - low) / (high - low or 1)
    points = case.points() or ()
    if isinstance(case, Floats) and case.step:
        return (round(float(value - case.low) / case.step) + 0.5) / len(points)
    return (points.index(value) + 0.5) / len(points)


def _is_scaled(dimension: Dimension) -> TypeGuard[Integers | Floats]:
    """Whether it is drawn along a scale, and not as one of equally likely points."""
    if isinstance(dimension, Floats):
        return not dimension.step
    return isinstance(dimension, Integers) and dimension.log


def _scaled(bounds: Integers | Floats, value: float) -> float:
    return math.log(value) if bounds.log else value


def _plain_range(bounds: Integers | Floats, kind: str, step: float | None) -> dict[str, Any]:
    plain = {"low": bounds.low, "high": bounds.high, "type": kind}
    return plain | ({"log": True} if bounds.log else {}) | ({"step": step} if step else {})


def parents_first(space: Space) -> list[str]:
    """The names in their declared order, except that a parent is moved before its children."""
    ordered: dict[str, None] = {}
    stack = list(reversed(list(space)))
    while stack:
        if waiting := [parent for parent in space[stack[-1]].when if parent not in ordered]:
            stack += reversed(waiting)
        else:
            ordered.setdefault(stack.pop())
    return list(ordered)


def requirements(space: Space) -> dict[str, dict[str, list[Any]]]:
    """For each parameter, the values that its parents and their parents must have."""
    found: dict[str, dict[str, list[Any]]] = {}
    for name in parents_first(space):
        when = space[name].when
        needs = found[name] = {}
        for condition in (when, *(found[parent] for parent in when)):
            for parent, allowed in condition.items():
                needs[parent] = [value for value in needs.get(parent, allowed) if value in allowed]
    return found


def optional_names(space: Space) -> set[str]:
    """The parameters that some trials do not have."""
    return {
        name
        for name, needs in requirements(space).items()
        for parent, allowed in needs.items()
        if not all(_is_among(space[parent], at, allowed) for at in space[parent].points() or ())
    }


def _is_among(dimension: Dimension, drawn: Any, values: Sequence[Any]) -> bool:
    return any(dimension.gives(drawn, value) for value in values)


def exists(space: Space, name: str, drawn: Mapping[str, Any]) -> bool:
    """Whether a trial whose parents have drawn this has the parameter."""
    return all(
        parent in drawn and _is_among(space[parent], drawn[parent], allowed)
        for parent, allowed in space[name].when.items()
    )


def draw_params(space: Space, draw: Callable[[str], Any]) -> dict[str, Any]:
    """Call `draw` for each parameter that exists in a trial, parents first. Returns the draws."""
    drawn: dict[str, Any] = {}
    for name in parents_first(space):
        if exists(space, name, drawn):
            drawn[name] = draw(name)
    return drawn


def middle_of(dimension: Dimension) -> Any:
    """What the sampler would draw halfway along the range, or through the choices."""
    distribution = dimension.distribution
    if isinstance(distribution, CategoricalDistribution):
        choices: list[Any] = list(distribution.choices)
        with suppress(TypeError):
            choices = sorted(choices)
        return choices[(len(choices) - 1) // 2]
    assert isinstance(distribution, IntDistribution | FloatDistribution)
    low, high, step = distribution.low, distribution.high, distribution.step
    middle = math.sqrt(low * high) if distribution.log else (low + high) / 2
    return low + round((middle - low) / step) * step if step else middle


def real_values(space: Space, drawn: Mapping[str, Any]) -> dict[str, Any]:
    """What a trial gets for these draws. A name that the space lacks keeps its value."""
    return {n: space[n].given(drawn).value_of(v) if n in space else v for n, v in drawn.items()}


def read_params(space: Space, params: Mapping[str, Any]) -> dict[str, Any]:
    """Parameters that the user chose, as the sampler would draw them. Raises `Invalid`.

    A parent that is left out is added if only one of its values would do. A name that the space
    lacks is let through, since the objective may suggest it.
    """
    mistakes, read = Mistakes(), dict(params)
    declared = [name for name in params if name in space]
    for name in declared:
        with mistakes.under(name):
            read[name] = space[name].given(params).read(params[name])
    mistakes.raise_if_any()
    needs = requirements(space)
    for name in declared:
        for parent, allowed in needs[name].items():
            if len(allowed) == 1:
                read.setdefault(parent, space[parent].read(allowed[0]))
    for name in declared:
        for parent, allowed in needs[name].items():
            dimension = space[parent]
            options = [read[parent]] if parent in read else dimension.points() or ()
            if not all(_is_among(dimension, option, allowed) for option in options):
                fix = "remove it" if parent in read else f"set `{parent}` too"
                values = " or ".join("null" if each is None else shown(each) for each in allowed)
                mistakes.add((name,), f"exists only when `{parent}` is {values}; {fix}")
    mistakes.raise_if_any()
    return read
