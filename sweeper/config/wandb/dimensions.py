"""The laws that Optuna lacks. The sampler draws from a plain range, which maps to real values."""

from __future__ import annotations

import math
from bisect import bisect_right
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from decimal import Decimal
from itertools import accumulate, pairwise
from statistics import NormalDist
from typing import Any

from optuna.distributions import FloatDistribution

from sweeper.config import readers
from sweeper.config.space import Dimension, Floats

MARK = "wandb"
"""The key under which the plain form names such a law."""

_TAIL = 1e-9
"""Quantiles stop this short of 0 and 1, where a normal law is infinite: at about 6 sigma."""


@dataclass(frozen=True)
class Weighted(Dimension):
    """Each choice has a share of the range from 0 to 1."""

    values: tuple[Any, ...]
    weights: tuple[float, ...]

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

    def to_plain(self) -> dict[str, Any]:
        values = readers.data(self.values)
        return {MARK: "categorical", "values": values, "probabilities": list(self.weights)}

    def _edges(self) -> list[float]:
        total = sum(self.weights)
        return [edge / total for edge in accumulate(self.weights, initial=0.0)]


@dataclass(frozen=True)
class Rounded(Dimension):
    """The multiple of `q` that is nearest to a draw, even if that is out of its bounds."""

    base: Floats | Quantiles
    q: int | float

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

    def to_plain(self) -> dict[str, Any]:
        if isinstance(base := self.base, Quantiles):
            return base.to_plain() | {MARK: f"q_{base.law}", "q": self.q}
        law = "q_log_uniform_values" if base.log else "q_uniform"
        return {MARK: law, "min": base.low, "max": base.high, "q": self.q}


@dataclass(frozen=True)
class Quantiles(Dimension):
    """A `normal`, `log_normal` or `beta` law, whose `shape` is mu and sigma, or a and b."""

    law: str
    shape: tuple[float, float]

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

    def to_plain(self) -> dict[str, Any]:
        names = ("a", "b") if self.law == "beta" else ("mu", "sigma")
        return {MARK: self.law, **dict(zip(names, self.shape, strict=True))}

    def _quantile_of(self, value: float) -> float:
        if self.law == "beta":
            from scipy.special import betainc

            return float(betainc(*self.shape, value))
        return NormalDist(*self.shape).cdf(math.log(value) if self.law == "log_normal" else value)
