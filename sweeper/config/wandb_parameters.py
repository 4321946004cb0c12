"""Reads one entry of a W&B file's `parameters` into a dimension, with W&B's meaning.

For the distributions that Optuna lacks, the sampler draws from a plain range, and the dimension
maps the draw to the real value.
"""

from __future__ import annotations

import json
import math
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from decimal import Decimal
from itertools import accumulate, pairwise
from statistics import NormalDist
from typing import Any

from optuna.distributions import FloatDistribution

from sweeper.config import readers
from sweeper.config.readers import Invalid, Mistakes, suggestion
from sweeper.config.space import Choices, Dimension, Floats
from sweeper.config.space_readers import range_up_to, read_choices, read_dimension

Warn = Callable[[str], None]
"""Takes a warning about what is being read."""

_BOUNDS = ("min", "max")
_KEYS_OF: dict[str, tuple[str, ...]] = {
    "constant": ("value",),
    "categorical": ("values", "probabilities"),
    "categorical_w_probabilities": ("values", "probabilities"),
    "int_uniform": _BOUNDS,
    "uniform": _BOUNDS,
    "log_uniform": _BOUNDS,
    "log_uniform_values": _BOUNDS,
    "inv_log_uniform": _BOUNDS,
    "inv_log_uniform_values": _BOUNDS,
    "normal": ("mu", "sigma"),
    "log_normal": ("mu", "sigma"),
    "beta": ("a", "b"),
}
_KEYS_OF |= {
    f"q_{law}": (*_KEYS_OF[law], "q")
    for law in ("uniform", "log_uniform", "log_uniform_values", "normal", "log_normal", "beta")
}
_KEYS = ("distribution", *dict.fromkeys(key for keys in _KEYS_OF.values() for key in keys))

_OPTIONAL = {"probabilities": None, "mu": 0, "sigma": 1, "a": 1, "b": 1, "q": 1.0}
_MAX_EXPONENT = 700

_MARK = "wandb"
"""The key under which the plain form names a distribution of W&B's."""

_TAIL = 1e-9
"""Quantiles stop this short of 0 and 1, where a normal law is infinite: at about 6 sigma."""


@dataclass(frozen=True)
class Weighted(Dimension):
    """Each choice has a share of the range from 0 to 1."""

    values: tuple[Any, ...]
    weights: tuple[float, ...]
    is_derived = True

    @property
    def distribution(self) -> FloatDistribution:
        return FloatDistribution(0, 1)

    def value_of(self, drawn: float) -> Any:
        return self.values[bisect_right(self._edges()[1:-1], drawn)]

    def read(self, value: Any) -> float:
        equal = [index for index, each in enumerate(self.values) if each == value]
        if not equal:
            raise readers.expected(f"one of {list(self.values)}", value)
        return self.points()[max(equal, key=lambda at: type(self.values[at]) is type(value))]

    def points(self) -> Sequence[float]:
        return [(low + high) / 2 for low, high in pairwise(self._edges())]

    def _plain_values(self) -> dict[str, Any]:
        values = readers.data(self.values)
        return {_MARK: "categorical", "values": values, "probabilities": list(self.weights)}

    def _edges(self) -> list[float]:
        total = sum(self.weights)
        return [edge / total for edge in accumulate(self.weights, initial=0.0)]


@dataclass(frozen=True)
class Rounded(Dimension):
    """The multiple of `q` that is nearest to a draw, even if that is out of its bounds."""

    base: Floats | Quantiles
    q: int | float
    is_derived = True

    @property
    def distribution(self) -> FloatDistribution:
        return self.base.distribution

    def value_of(self, drawn: float) -> int | float:
        # In decimals, so that three times 0.1 is 0.3.
        return type(self.q)(round(self.base.value_of(drawn) / self.q) * Decimal(str(self.q)))

    def read(self, value: Any) -> float:
        number, bounds = readers.number(value), self.distribution
        low, high = self.base.value_of(bounds.low), self.base.value_of(bounds.high)
        drawn = self.base.read(min(max(number, low), high))
        if self.value_of(drawn) != number:
            raise readers.expected(f"a multiple of {self.q} from about {low:g} to {high:g}", value)
        return drawn

    def points(self) -> None:
        return None

    def _plain_values(self) -> dict[str, Any]:
        if isinstance(base := self.base, Quantiles):
            return base._plain_values() | {_MARK: f"q_{base.law}", "q": self.q}
        law = "q_log_uniform_values" if base.log else "q_uniform"
        return {_MARK: law, "min": base.low, "max": base.high, "q": self.q}


@dataclass(frozen=True)
class Quantiles(Dimension):
    """A `normal`, `log_normal` or `beta` law, whose `shape` is mu and sigma, or a and b."""

    law: str
    shape: tuple[float, float]
    is_derived = True

    @property
    def distribution(self) -> FloatDistribution:
        return FloatDistribution(_TAIL, 1 - _TAIL)

    def value_of(self, drawn: float) -> float:
        if self.law == "beta":
            from scipy.special import betaincinv

            value = float(betaincinv(*self.shape, drawn))
        else:
            value = NormalDist(*self.shape).inv_cdf(drawn)
        # Rounded, so that a value which the user gave comes back from its quantile as it was.
        return float(f"{math.exp(value) if self.law == 'log_normal' else value:.10g}")

    def read(self, value: Any) -> float:
        number = float(readers.number(value))
        low, high = self.value_of(_TAIL), self.value_of(1 - _TAIL)
        with suppress(ValueError):
            if low <= number <= high:
                return min(max(self._quantile_of(float(f"{number:.10g}")), _TAIL), 1 - _TAIL)
        raise readers.expected(f"a number from {low:g} to {high:g}", value)

    def points(self) -> None:
        return None

    def _plain_values(self) -> dict[str, Any]:
        names = ("a", "b") if self.law == "beta" else ("mu", "sigma")
        return {_MARK: self.law, **dict(zip(names, self.shape, strict=True))}

    def _quantile_of(self, value: float) -> float:
        if self.law == "beta":
            from scipy.special import betainc

            return float(betainc(*self.shape, value))
        return NormalDist(*self.shape).cdf(math.log(value) if self.law == "log_normal" else value)


def read_any_dimension(value: Any) -> Dimension:
    """An entry of `space`, which in the plain form of a W&B file may be one of W&B's laws."""
    if isinstance(value, Mapping) and _MARK in value:
        entry = {"distribution" if key == _MARK else key: each for key, each in value.items()}
        return read_parameter(entry, _refuse, grid=False)
    return read_dimension(value)


def _refuse(remark: str) -> None:
    raise Invalid(remark)


def read_parameter(entry: Any, remark: Warn, *, grid: bool) -> Dimension:
    law = _law_of(entry, remark)
    given = _read_keys(entry, law, remark)
    if law == "constant":
        return Choices((given["value"],))
    if "values" in given:
        if not isinstance(entry["values"], list | tuple):
            remark(
                f"`values` is no list, so every trial gets {given['values'][0]!r}; write several as"
                " `values: [a, b]`, or a constant as `value`"
            )
        return _choices(given["values"], given["probabilities"], remark, grid)
    if law == "int_uniform":
        if "distribution" not in entry and (given["min"], given["max"]) == (0, 1):
            remark("takes only 0 and 1, as both bounds are integers; for fractions write 1.0")
        low, high = _bounds(given)
        if (low, high) != (int(low), int(high)):
            raise Invalid("`min` and `max` must be whole numbers; for fractions use `uniform`")
        return read_dimension({"low": low, "high": high, "type": "int"})
    if grid and law != "q_uniform":
        raise Invalid(f"a grid cannot take `{law}`; list `values`, or use `q_uniform`")
    if grid:
        (low, high), step = _bounds(given), given["q"]
        return read_dimension(range_up_to(low, high, step, whole=isinstance(low + step, int)))
    base = _continuous(law.removeprefix("q_"), given, remark)
    low, high = base.value_of(base.distribution.low), base.value_of(base.distribution.high)
    if not math.isfinite((abs(low) + abs(high)) / min(given.get("q", 1), 1)):
        raise Invalid(f"overflows; give less extreme numbers for {', '.join(_KEYS_OF[law])}")
    return Rounded(base, given["q"]) if "q" in given else base


def _law_of(entry: Any, remark: Warn) -> str:
    if not isinstance(entry, Mapping):
        form = "values: [...]" if isinstance(entry, list) else "value: ..."
        raise Invalid(f"must be a mapping; write `{form}` under the name")
    if entry.get("distribution") is not None:
        mistakes = Mistakes()
        with mistakes.under("distribution"):
            law = readers.word(*_KEYS_OF)(entry["distribution"])
        mistakes.raise_if_any()
        if "values" not in entry or entry.keys() & {*_KEYS_OF[law]}:
            return law
        remark(f"`distribution: {law}` is ignored, and one of the `values` is drawn")
    if "value" in entry:
        return "constant"
    if "values" in entry:
        return "categorical"
    if entry.keys() & {*_BOUNDS}:
        whole = all(isinstance(readers.as_number(entry.get(key)), int) for key in _BOUNDS)
        return "int_uniform" if whole else "uniform"
    if any(isinstance(each, Mapping) for each in entry.values()):
        raise Invalid("looks like a group; put its members under a key `parameters`")
    raise Invalid("needs `value`, `values`, `min` and `max`, or a `distribution`")


def _positive(value: object) -> int | float:
    if (number := readers.number(value)) <= 0:
        raise readers.expected("above 0", value)
    return number


_READERS: dict[str, readers.Reader[Any]] = {
    "value": readers.data,
    "values": readers.several(readers.data),
    "probabilities": readers.several(readers.real(0, 1)),
    **dict.fromkeys(("min", "max", "mu"), readers.number),
    **dict.fromkeys(("sigma", "a", "b", "q"), _positive),
}


def _read_keys(entry: Mapping[str, Any], law: str, remark: Warn) -> dict[str, Any]:
    keys, mistakes = _KEYS_OF[law], Mistakes()
    given: dict[str, Any] = {key: _OPTIONAL[key] for key in keys if key in _OPTIONAL}
    for key in keys:
        with mistakes.under(key):
            if key in entry and not (key in given and entry[key] is None):
                given[key] = _READERS[key](entry[key])
            elif key not in given:
                raise Invalid(f"is missing; `{law}` needs it")
    mistakes.raise_if_any()
    for key in entry:
        if key not in _KEYS:
            remark(f"the unknown key `{key}` is ignored; {suggestion(key, keys)}")
        elif key not in (*keys, "distribution"):
            rounds = key == "q" and f"q_{law.removeprefix('int_')}" in _KEYS_OF
            fix = f"; to round, use `q_{law.removeprefix('int_')}`" if rounds else ""
            remark(f"`{key}` is ignored, as `{law}` does not take it{fix}")
    return given


def _choices(
    values: tuple[Any, ...], weights: tuple[float, ...] | None, remark: Warn, grid: bool
) -> Dimension:
    if weights is not None and grid:
        remark("`probabilities` is ignored, as a grid runs every value")
    if weights is None or grid:
        weights = (1 / max(len(values), 1),) * len(values)
    if not values:
        raise Invalid("`values` is empty; list at least one")
    if len(weights) != len(values):
        raise Invalid(f"has {len(values)} `values` but {len(weights)} `probabilities`; match them")
    if not math.isclose(sum(weights), 1, abs_tol=1e-4):
        raise Invalid(f"`probabilities` must add up to 1 (they make {sum(weights):g})")
    shares: dict[str, float] = defaultdict(float)
    for value, weight in zip(values, weights, strict=True):
        if weight:
            shares[json.dumps(value)] += weight
    values = tuple(map(json.loads, shares))
    if grid or len(set(shares.values())) == 1:
        with suppress(Invalid):  # Optuna cannot tell 0 from false among its choices.
            return Choices(read_choices(values))
    return Weighted(values, tuple(shares.values()))


def _bounds(given: Mapping[str, Any]) -> tuple[Any, Any]:
    low, high = given["min"], given["max"]
    if low >= high:
        fix = "swap them" if low > high else f"for a constant write `value: {low}`"
        raise Invalid(f"`min` ({low}) must be below `max` ({high}); {fix}")
    return low, high


def _continuous(law: str, given: Mapping[str, Any], remark: Warn) -> Floats | Quantiles:
    if "min" not in given:
        first, second = (float(given[key]) for key in _KEYS_OF[law])
        if law == "log_normal" and abs(first) + 7 * second > _MAX_EXPONENT:
            raise Invalid("overflows; `mu` and `sigma` describe the logarithm of the value")
        return Quantiles(law, (first, second))
    low, high = map(float, _bounds(given))
    if law == "uniform":
        return Floats(low, high)
    if law.endswith("_values"):
        if low <= 0:
            raise Invalid(f"`min` must be above 0 for `{law}` (got {given['min']})")
        return Floats(low, high, log=True)
    exponents = f"the bounds of `{law}` are exponents; if they are values, use `{law}_values`"
    if max(-low, high) > _MAX_EXPONENT:
        raise Invalid(f"overflows, as {exponents}")
    ends = sorted(math.exp(-bound if law.startswith("inv") else bound) for bound in (low, high))
    if 0 < low < high <= 1:
        remark(f"lies from {ends[0]:g} to {ends[1]:g}, as {exponents}")
    return Floats(ends[0], ends[1], log=True)
